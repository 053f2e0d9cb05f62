//! A model laid over a pipeline: the memory of each stage and the time of a step.

use serde::Serialize;

use crate::training::cost::block::{BlockCost, BlockCosts, Deferred};
use crate::training::cost::generation::Generation;
use crate::training::cost::kernels::FwdBwd;
use crate::training::cost::layer_time::TimeBreakdown;
use crate::training::cost::memory::{Memory, Reserve};
use crate::training::cost::network::Group;
use crate::training::cost::replicas::{Replicas, Synchronization};
use crate::training::cost::states::Sharding;
use crate::training::cost::weights::moment_bytes;
use crate::training::pipeline::layer_split::{LayerSplit, Share};
use crate::training::pipeline::schedule::Pipeline;
use crate::training::spec::job::Job;
use crate::training::spec::layout::{Degrees, Recompute, Schedule};
use crate::training::spec::tuning::Offload;

/// Where the time of a step goes, on the busiest stage. Traffic counts only where it is exposed.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct StepTime {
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
    /// Writing the completions.
    pub generation_s: f64,
    /// Waiting for the rank with the costliest sequences.
    pub imbalance_s: f64,
}

/// The cost of every virtual stage and stage. It holds for any ZeRO stage, so the search shares it among them.
pub struct Stages<'a> {
    job: &'a Job,
    parts: &'a BlockCosts,
    pipeline: Pipeline,
    /// Those of the mean step. Where that is no whole number, the pipeline has the next, and each takes this share
    /// of its time.
    micro_batches: f64,
    share: f64,
    /// Micro-batches whose logits are held at once.
    logits_in_flight: f64,
    reserve: Reserve,
    is_one_pass: bool,
    generation: Generation,
    /// What each virtual stage keeps for one micro-batch.
    kept_bytes: Vec<f64>,
    /// Each virtual stage's work, with the sending of its result.
    passes: Vec<FwdBwd>,
    /// Under a V, what each virtual stage's backward pass leaves for later.
    deferred: Vec<Deferred>,
    stages: Vec<BlockCost>,
    /// The one with the head.
    last_stage: usize,
    /// What one message between stages costs its sender, and how much later it arrives.
    send_s: f64,
    delay_s: f64,
    /// Summing the gradient of an embedding that both end stages hold.
    shared_embedding_s: f64,
}

/// The times of one layout, ready for its schedule to be run.
pub struct Timing<'a> {
    stages: &'a Stages<'a>,
    synchronization: Vec<Synchronization>,
    virtual_stages: Vec<FwdBwd>,
    /// The traffic and optimizer step of the stage that takes longest over them.
    closing: Synchronization,
}

/// A virtual stage and its stage as they were, for [`Stages::undo`].
pub struct Before(usize, BlockCost, FwdBwd, f64);

impl<'a> Stages<'a> {
    pub fn new(job: &'a Job, parts: &'a BlockCosts, layer_split: &LayerSplit, degrees: &Degrees) -> Self {
        Self::unlike(job, |_| parts, layer_split, degrees)
    }

    /// The same where stages have GPUs of different types. `parts_on` takes a virtual stage, of which the first are the
    /// stages.
    pub fn unlike(
        job: &'a Job,
        parts_on: impl Fn(usize) -> &'a BlockCosts,
        layer_split: &LayerSplit,
        degrees: &Degrees,
    ) -> Self {
        let layer = |share: &Share| {
            let spared = degrees.recompute == Recompute::Full && !share.first;
            &parts_on(share.place).layers[share.kind]
                [if spared { Recompute::None } else { degrees.recompute }]
        };
        let spared = degrees.recompute == Recompute::Full
            && job.runtime.spares_further_predictions
            && layer_split.counts() != layer_split.recomputable();
        let back = &parts_on(degrees.last_virtual_stage()).back
            [if spared { Recompute::None } else { degrees.recompute }];
        let mut stages = Self::without_layers(job, parts_on(0), back, degrees);
        for share in &layer_split.by_stage {
            stages.stages[share.place] += layer(share).times(share.layers);
        }
        for share in &layer_split.by_virtual_stage {
            stages.add_to_virtual_stage(share.place, layer(share), share.layers);
        }
        if degrees.schedule.is_v() {
            stages.defer(layer_split, degrees);
        }
        stages
    }

    /// Only the ends of the model, with this for its `back`. Time and memory never fall as layers are added.
    pub fn without_layers(job: &'a Job, parts: &'a BlockCosts, back: &BlockCost, degrees: &Degrees) -> Self {
        let (count, virtual_stages) = (degrees.pp as usize, (degrees.pp * degrees.vpp) as usize);
        let front = &parts.front[degrees.recompute];
        let mut stages = vec![BlockCost::default(); count];
        stages[0] = *front;
        let last_stage = if degrees.schedule.is_v() { 0 } else { count - 1 };
        stages[last_stage] += *back;

        // One stage holds a tied matrix once. Multi-token prediction needs the embedding on the last stage too.
        let (tied, predicts_further) = (job.model.tied, job.mtp_layers(degrees) > 0);
        let copies = if count == 1 { -f64::from(tied) } else { f64::from(predicts_further && !tied) };
        if copies != 0.0 {
            stages[last_stage] += parts.embedding.times(copies);
        }

        let neighbours = Group::of_stages(job, degrees);
        let message_s = neighbours.shift_s(parts.boundary_bytes);
        let hidden = if job.overlaps_pp(degrees) { job.constants.overlap.min(1.0) } else { 0.0 };
        let send_s = message_s * (1.0 - hidden);
        let shared_bytes = parts.embedding.held.dense * job.runtime.gradient_bytes();
        let mean = job.mean_micro_batches(degrees);
        let micro_batches = mean.ceil() as u64;
        let mut ends = Self {
            job,
            parts,
            pipeline: Pipeline::new(degrees, micro_batches),
            micro_batches: mean,
            share: mean / micro_batches as f64,
            logits_in_flight: if degrees.schedule == Schedule::Gpipe { micro_batches as f64 } else { 1.0 },
            reserve: Reserve::new(job, degrees),
            is_one_pass: degrees.pp * micro_batches == 1,
            generation: Generation::new(job, degrees),
            passes: vec![FwdBwd::new(send_s, send_s); virtual_stages],
            kept_bytes: vec![0.0; virtual_stages],
            deferred: Vec::new(),
            stages,
            last_stage,
            send_s,
            delay_s: message_s * hidden,
            shared_embedding_s: if tied || predicts_further { neighbours.shift_s(shared_bytes) } else { 0.0 },
        };
        ends.add_to_virtual_stage(0, front, 1.0);
        ends.add_to_virtual_stage(degrees.last_virtual_stage(), back, 1.0);
        ends
    }

    #[cold]
    fn defer(&mut self, layer_split: &LayerSplit, degrees: &Degrees) {
        self.deferred = vec![Deferred::default(); self.passes.len()];
        self.deferred[degrees.last_virtual_stage()] = self.parts.back.deferred;
        for share in &layer_split.by_virtual_stage {
            let (sum, each) = (&mut self.deferred[share.place], self.parts.layers[share.kind].deferred);
            sum.seconds += each.seconds * share.layers;
            sum.bytes += each.bytes * share.layers;
        }
    }

    fn add_to_virtual_stage(&mut self, virtual_stage: usize, part: &BlockCost, times: f64) {
        self.passes[virtual_stage] += part.time.passes() * times;
        self.kept_bytes[virtual_stage] += part.kept_bytes * times;
    }

    /// Adds a part to a virtual stage and to its stage.
    pub fn add(&mut self, virtual_stage: usize, part: &BlockCost) -> Before {
        let stage = virtual_stage % self.stages.len();
        let before = Before(
            virtual_stage,
            self.stages[stage],
            self.passes[virtual_stage],
            self.kept_bytes[virtual_stage],
        );
        self.stages[stage] += *part;
        self.add_to_virtual_stage(virtual_stage, part, 1.0);
        before
    }

    pub fn undo(&mut self, &Before(virtual_stage, stage, passes, kept_bytes): &Before) {
        let index = virtual_stage % self.stages.len();
        (self.stages[index], self.passes[virtual_stage], self.kept_bytes[virtual_stage]) =
            (stage, passes, kept_bytes);
    }

    pub fn pipeline(&self) -> &Pipeline {
        &self.pipeline
    }

    /// Each virtual stage's work, with the sending of its result.
    pub fn passes(&self) -> &[FwdBwd] {
        &self.passes
    }

    pub fn deferred(&self) -> &[Deferred] {
        &self.deferred
    }

    /// What a message between stages costs its sender.
    pub fn send_s(&self) -> f64 {
        self.send_s
    }

    /// How long after it is sent a message between stages arrives.
    pub fn delay_s(&self) -> f64 {
        self.delay_s
    }

    /// A time that the end of a step takes wherever the layers go: that of the mean stage, with all the work to hide
    /// its traffic behind that it could use.
    pub fn least_closing_s(&self, replicas: &Replicas) -> f64 {
        let mut mean = BlockCost::default();
        for stage in &self.stages {
            mean += stage.times(1.0 / self.stages.len() as f64);
        }
        mean.time = TimeBreakdown { forward_s: 1e30, compute_s: 2e30, ..TimeBreakdown::default() };
        let closing = replicas.synchronization(&mean);
        closing.traffic_s + closing.optimizer_s + self.shared_embedding_s + self.generation.seconds
    }

    /// A time that no ZeRO stage can beat.
    pub fn least_s(&self) -> f64 {
        self.share * self.pipeline.least_s(&self.passes, self.delay_s)
    }

    /// The memory of each stage.
    pub fn memory(&self, sharding: &Sharding) -> impl Iterator<Item = Memory> {
        (0..self.stages.len()).map(|index| self.memory_of(sharding, index))
    }

    pub fn memory_of(&self, sharding: &Sharding, index: usize) -> Memory {
        let (count, stage) = (self.stages.len(), &self.stages[index]);
        let last = f64::from(index == self.last_stage);
        let states = sharding.states(&self.job.runtime, stage, last * self.parts.head.held.dense);
        let logits =
            last * (self.logits_in_flight * self.parts.logits_kept_bytes + self.parts.loss_working_bytes);
        let kept = |chunk| self.kept_bytes[chunk * count + index];
        let mut memory = Memory {
            weights: states.weights,
            gradients: states.gradients,
            optimizer: states.optimizer,
            activations: self
                .pipeline
                .peak_held(index, kept, |chunk| self.deferred[chunk * count + index].bytes),
            logits,
            // The logits are gone by the time that the first layer's backward pass starts.
            workspace: states.in_use + states.on_their_way + (stage.working_bytes - logits).max(0.0),
            runtime: self.reserve.runtime_bytes + self.generation.resident_bytes,
            fragmentation: 0.0,
            host: states.host,
        };
        if stage.offloaded_bytes > 0.0 {
            let chunks = (self.kept_bytes.len() / count) as f64;
            memory.host += self.pipeline.peak_held(index, |_| stage.offloaded_bytes / chunks, |_| 0.0);
        }
        let with_reserve = |at: Memory| {
            let fragmentation = self.reserve.fragmentation * at.transient();
            let generating = (self.generation.passing_bytes - at.transient() - fragmentation).max(0.0);
            Memory { fragmentation, runtime: at.runtime + generating, ..at }
        };
        let runtime = &self.job.runtime;
        let starts_without_gradients = self.is_one_pass && sharding.makes_gradients_late(runtime);
        if !(starts_without_gradients || runtime.optimizer_copies) {
            return with_reserve(memory);
        }
        // The peak is then where the backward pass starts, or where it has ended.
        let backward = states.on_their_way + stage.working_bytes;
        let is_copied = runtime.optimizer_copies && runtime.tuning.offload == Offload::None;
        let copy = if is_copied { sharding.owned(stage) * moment_bytes(&runtime.tuning) / 2.0 } else { 0.0 };
        let end = Memory {
            activations: 0.0,
            logits: 0.0,
            workspace: (states.in_use + backward).max(copy),
            ..memory
        };
        if starts_without_gradients {
            // During the loss, only the layer that is fetched ahead has been gathered.
            let gathers = sharding.gathers_weights && !sharding.runs_without_fsdp(runtime);
            let in_use = if gathers { stage.largest_bytes } else { 0.0 };
            let workspace = states.in_use - in_use + (in_use + backward - logits).max(0.0);
            memory = Memory { gradients: 0.0, workspace, ..memory };
        }
        std::cmp::max_by_key(with_reserve(end), with_reserve(memory), Memory::total)
    }

    /// The memory of the fullest stage, or `None` as soon as one needs more than `most_bytes`.
    pub fn peak_within(&self, sharding: &Sharding, most_bytes: u64) -> Option<u64> {
        let mut totals = self.memory(sharding).map(|memory| memory.need(self.job));
        totals.try_fold(0, |peak, total| (total <= most_bytes).then_some(peak.max(total)))
    }

    pub fn timing(&'a self, replicas: &Replicas) -> Timing<'a> {
        self.timing_by(|_| replicas)
    }

    /// The same, given the replicas of each stage.
    pub fn timing_by<'r>(&'a self, replicas: impl Fn(usize) -> &'r Replicas<'r>) -> Timing<'a> {
        let mut synchronization: Vec<Synchronization> = Vec::with_capacity(self.stages.len());
        for (index, stage) in self.stages.iter().enumerate() {
            // Most stages are like the one before.
            let is_alike = |_: &&_| {
                std::ptr::eq(replicas(index - 1), replicas(index)) && self.stages[index - 1] == *stage
            };
            let alike = synchronization.last().filter(is_alike).copied();
            synchronization.push(alike.unwrap_or_else(|| replicas(index).synchronization(stage)));
        }
        let virtual_stages = self.passes.iter().zip(synchronization.iter().cycle());
        let closing_s = |stage: &Synchronization| stage.traffic_s + stage.optimizer_s;
        let slowest = synchronization.iter().max_by(|a, b| closing_s(a).total_cmp(&closing_s(b)));
        let mut closing = slowest.copied().unwrap_or_default();
        closing.traffic_s += self.shared_embedding_s;
        Timing {
            stages: self,
            virtual_stages: virtual_stages
                .map(|(virtual_stage, stage)| (*virtual_stage + stage.each_micro_batch) * self.share)
                .collect(),
            synchronization,
            closing,
        }
    }
}

impl Timing<'_> {
    /// Each virtual stage's work, with all the traffic that every micro-batch pays for.
    pub fn virtual_stages(&self) -> &[FwdBwd] {
        &self.virtual_stages
    }

    /// What lies between the last backward pass and the next step's first forward pass.
    pub fn closing_s(&self) -> f64 {
        self.closing.traffic_s + self.closing.optimizer_s + self.stages.generation.seconds
    }

    /// A time that [`Self::step_s`] is never below, found without running the schedule.
    pub fn least_s(&self) -> f64 {
        self.stages.pipeline.least_s(&self.virtual_stages, self.stages.delay_s) + self.closing_s()
    }

    pub fn step_s(&self) -> f64 {
        let Stages { pipeline, deferred, delay_s, .. } = self.stages;
        pipeline.step_s(&self.virtual_stages, deferred, *delay_s) + self.closing_s()
    }

    /// [`Self::step_s`], and how many of each virtual stage's passes it waits for.
    pub fn critical_path(&self) -> (f64, Vec<FwdBwd>) {
        let (pipeline_s, passes) =
            self.stages.pipeline.critical_path(&self.virtual_stages, self.stages.delay_s);
        (pipeline_s + self.closing_s(), passes)
    }

    /// Divides `step_s` into its terms.
    pub fn breakdown(&self, step_s: f64) -> StepTime {
        let Stages { stages, micro_batches, send_s, .. } = self.stages;
        let busiest =
            (0..stages.len()).max_by(|&a, &b| stages[a].time.total_s().total_cmp(&stages[b].time.total_s()));
        let busiest = busiest.unwrap_or(0);
        let time = stages[busiest].times(*micro_batches).time;
        let Synchronization { each_micro_batch, each_offload_s, .. } = self.synchronization[busiest];
        let chunks = (self.virtual_stages.len() / stages.len()) as f64;
        let pp_s = micro_batches * chunks * 2.0 * send_s;
        let dp_s =
            micro_batches * chunks * (each_micro_batch.total() - each_offload_s) + self.closing.traffic_s;
        let optimizer_s = micro_batches * chunks * each_offload_s + self.closing.optimizer_s;
        let generation_s = self.stages.generation.seconds;
        let idle_s = step_s - time.total_s() - pp_s - dp_s - optimizer_s - generation_s;
        StepTime {
            compute_s: time.compute_s,
            recompute_s: time.recompute_s,
            launch_s: time.launch_s,
            tp_s: time.tp_s,
            cp_s: time.cp_s,
            ep_s: time.ep_s,
            pp_s,
            dp_s,
            bubble_s: if stages.len() == 1 { 0.0 } else { idle_s.max(0.0) },
            optimizer_s,
            generation_s,
            imbalance_s: 0.0,
        }
    }
}
