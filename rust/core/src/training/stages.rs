//! A model laid over a pipeline: the memory of each stage and the time of a step.

use serde::Serialize;

use super::cost::kernels::Passes;
use super::cost::network::Group;
use super::cost::part::{Part, Parts};
use super::cost::replicas::{Replicas, Synchronisation};
use super::cost::states::Sharding;
use super::job::Job;
use super::layout::{Degrees, Recompute, Schedule};
use super::memory::{Memory, Reserve};
use super::placement::{Placement, Share};
use super::schedule::Pipeline;

/// Where the time of a step goes, on the busiest stage. Traffic counts only where it is exposed.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Time {
    compute_s: f64,
    recompute_s: f64,
    launch_s: f64,
    tp_s: f64,
    cp_s: f64,
    ep_s: f64,
    pp_s: f64,
    dp_s: f64,
    bubble_s: f64,
    optimizer_s: f64,
}

/// The cost of every slot and stage. It holds for any ZeRO stage, so the search shares it among them.
pub struct Stages<'a> {
    job: &'a Job,
    parts: &'a Parts,
    pipeline: Pipeline,
    micro_batches: f64,
    /// Micro-batches whose logits are held at once.
    logits_in_flight: f64,
    reserve: Reserve,
    /// What each slot keeps for one micro-batch.
    kept_bytes: Vec<f64>,
    /// Each slot's work, with the sending of its result.
    passes: Vec<Passes>,
    stages: Vec<Part>,
    /// What one message between stages costs its sender, and how much later it arrives.
    send_s: f64,
    delay_s: f64,
    /// Summing the gradient of an embedding that both end stages hold.
    shared_embedding_s: f64,
}

/// The times of one layout, ready for its schedule to be run.
pub struct Timing<'a> {
    stages: &'a Stages<'a>,
    synchronisation: Vec<Synchronisation>,
    slots: Vec<Passes>,
    /// The traffic and optimizer step of the stage that takes longest over them.
    closing: Synchronisation,
}

impl<'a> Stages<'a> {
    pub fn new(job: &'a Job, parts: &'a Parts, placement: &Placement, degrees: &Degrees) -> Self {
        let (count, recompute) = (degrees.pp as usize, degrees.recompute);
        let layer = |share: &Share| {
            let spared = recompute == Recompute::Full && !share.first;
            &parts.layers[share.kind][if spared { Recompute::None } else { recompute }]
        };
        let mut stages = vec![Part::default(); count];
        stages[0] = parts.front[recompute];
        stages[count - 1] += parts.back[recompute];
        for share in &placement.by_stage {
            stages[share.place] += layer(share).times(share.layers);
        }

        // One stage holds a tied matrix once. Multi-token prediction needs the embedding on the last stage too.
        let (tied, predicts_further) = (job.model.tied, job.model.mtp_layers > 0);
        let copies = if count == 1 { -f64::from(tied) } else { f64::from(predicts_further && !tied) };
        stages[count - 1].dense_parameters += copies * parts.head_parameters;
        stages[count - 1].vocab_parameters += copies * parts.head_parameters;

        let neighbours = Group::new(job, degrees.pp, degrees.stage_gpus());
        let message_s = neighbours.shift_s(parts.boundary_bytes);
        let hidden =
            if job.recipe.overlap_pp && degrees.vpp > 1 { job.constants.overlap.min(1.0) } else { 0.0 };
        let send_s = message_s * (1.0 - hidden);
        let (mut passes, mut kept_bytes) =
            (vec![Passes::new(send_s, send_s); placement.slots()], vec![0.0; placement.slots()]);
        let mut add = |slot: usize, part: &Part, times: f64| {
            passes[slot] = passes[slot] + part.busy.passes() * times;
            kept_bytes[slot] += part.kept_bytes * times;
        };
        add(0, &parts.front[recompute], 1.0);
        add(placement.slots() - 1, &parts.back[recompute], 1.0);
        for share in &placement.by_slot {
            add(share.place, layer(share), share.layers);
        }

        let shared_bytes = parts.head_parameters * job.recipe.gradient_bytes();
        let micro_batches = degrees.micro_batches(job.global_batch);
        Self {
            job,
            parts,
            pipeline: Pipeline::new(degrees, micro_batches),
            micro_batches: micro_batches as f64,
            logits_in_flight: if degrees.schedule == Schedule::Gpipe { micro_batches as f64 } else { 1.0 },
            reserve: Reserve::new(job, degrees),
            passes,
            kept_bytes,
            stages,
            send_s,
            delay_s: message_s * hidden,
            shared_embedding_s: if tied || predicts_further { neighbours.shift_s(shared_bytes) } else { 0.0 },
        }
    }

    /// A time that no ZeRO stage can beat.
    pub fn least_s(&self) -> f64 {
        self.pipeline.least_s(&self.passes, self.delay_s)
    }

    /// The memory of each stage.
    pub fn memory(&self, sharding: &Sharding) -> impl Iterator<Item = Memory> {
        let count = self.stages.len();
        self.stages.iter().enumerate().map(move |(index, stage)| {
            let last = f64::from(index + 1 == count);
            let states = sharding.states(&self.job.recipe, stage, last * self.parts.head_parameters);
            let logits =
                last * (self.logits_in_flight * self.parts.logits_kept_bytes + self.parts.loss_working_bytes);
            let mut memory = Memory {
                weights: states.weights,
                gradients: states.gradients,
                optimizer: states.optimizer,
                activations: self.pipeline.peak_held(index, |chunk| self.kept_bytes[chunk * count + index]),
                logits,
                // The logits are gone by the time that the first layer's backward pass starts.
                workspace: states.workspace + (stage.working_bytes - logits).max(0.0),
                runtime: self.reserve.runtime_bytes,
                fragmentation: 0.0,
            };
            memory.fragmentation = self.reserve.fragmentation * memory.transient();
            memory
        })
    }

    /// The memory of the fullest stage, or `None` as soon as one needs more than `most_bytes`.
    pub fn peak_within(&self, sharding: &Sharding, most_bytes: u64) -> Option<u64> {
        let mut totals = self.memory(sharding).map(|memory| memory.total());
        totals.try_fold(0, |peak, total| (total <= most_bytes).then_some(peak.max(total)))
    }

    pub fn timing(&'a self, replicas: &Replicas) -> Timing<'a> {
        let synchronisation: Vec<_> =
            self.stages.iter().map(|stage| replicas.synchronisation(stage)).collect();
        let slots = self.passes.iter().zip(synchronisation.iter().cycle());
        let closing_s = |stage: &Synchronisation| stage.traffic_s + stage.optimizer_s;
        let slowest = synchronisation.iter().max_by(|a, b| closing_s(a).total_cmp(&closing_s(b)));
        let mut closing = slowest.copied().unwrap_or_default();
        closing.traffic_s += self.shared_embedding_s;
        Timing {
            stages: self,
            slots: slots.map(|(slot, stage)| *slot + stage.each_micro_batch).collect(),
            synchronisation,
            closing,
        }
    }
}

impl Timing<'_> {
    fn closing_s(&self) -> f64 {
        self.closing.traffic_s + self.closing.optimizer_s
    }

    /// A time that [`Self::step_s`] is never below, found without running the schedule.
    pub fn least_s(&self) -> f64 {
        self.stages.pipeline.least_s(&self.slots, self.stages.delay_s) + self.closing_s()
    }

    pub fn step_s(&self) -> f64 {
        self.stages.pipeline.step_s(&self.slots, self.stages.delay_s) + self.closing_s()
    }

    /// Divides `step_s` into its terms.
    pub fn breakdown(&self, step_s: f64) -> Time {
        let Stages { stages, micro_batches, send_s, .. } = self.stages;
        let busiest =
            (0..stages.len()).max_by(|&a, &b| stages[a].busy.total_s().total_cmp(&stages[b].busy.total_s()));
        let busiest = busiest.unwrap_or(0);
        let busy = stages[busiest].times(*micro_batches).busy;
        let pp_s = micro_batches * 2.0 * send_s * (self.slots.len() / stages.len()) as f64;
        let dp_s =
            micro_batches * self.synchronisation[busiest].each_micro_batch.total() + self.closing.traffic_s;
        let idle_s = step_s - busy.total_s() - pp_s - dp_s - self.closing.optimizer_s;
        Time {
            compute_s: busy.compute_s,
            recompute_s: busy.recompute_s,
            launch_s: busy.launch_s,
            tp_s: busy.tp_s,
            cp_s: busy.cp_s,
            ep_s: busy.ep_s,
            pp_s,
            dp_s,
            bubble_s: if stages.len() == 1 { 0.0 } else { idle_s.max(0.0) },
            optimizer_s: self.closing.optimizer_s,
        }
    }
}
