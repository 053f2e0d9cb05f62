//! The search over pipelines whose stages have different types of GPU.
//!
//! Every stage has the same `tp * cp * dp` GPUs, of one type. Each type of the job takes one run of stages, as many as
//! it has GPUs for or fewer, and the runs come in any order. The bound on an arrangement's time is that of its stages
//! sharing the work exactly by their speeds. Layouts that pass it are forecast and balanced as on one type. A last walk
//! then tries every layer split of every layout that the bound leaves, for as long as its work lasts.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::ROUNDING;
use super::balancing::{Balancing, Hope};
use super::goals::{Fastest, Goal};
use super::space::{Census, Choices, Mesh, Space, allows};
use super::throughput_bound::{Layers, Speeds, ThroughputBound};
use crate::arithmetic::divisors;
use crate::cancel::{Cancel, Cancelled};
use crate::search_budget::SearchBudget;
use crate::training::cost::block::{BlockCost, BlockCosts};
use crate::training::cost::memory::least_bytes;
use crate::training::legality::MOST_STAGES;
use crate::training::pipeline::balance::{Balancer, Found, balanced_step_s, mean_fit_s};
use crate::training::pipeline::hardware::StageHardware;
use crate::training::pipeline::layer_split::LayerSplit;
use crate::training::spec::devices::StageDevices;
use crate::training::spec::job::Job;
use crate::training::spec::layout::{Degrees, Recompute};

/// With less work than this for each legal layout, a proof is not begun.
const LEAST_PROOF_WORK: u64 = 1000;
/// A layout whose forecast is this far behind is not tried with its types in another order.
const ORDER_GAIN: f64 = 1.02;
/// One size of stage may take this part of the forecasts' work that is left, or else this much, so that every
/// size has its fullest arrangements tried.
const STAGE_SHARE: u64 = 4;
const LEAST_STAGE_WORK: u64 = 1_000_000;
const HOPES_AT_ONCE: usize = 64;
/// Keeps the parts that are remembered to a few tens of megabytes.
const MOST_REMEMBERED: usize = 4096;

type Bounded<'a> = (Degrees, Rc<ThroughputBound<'a>>);

/// What a walk does with a layout that the bound leaves.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pass {
    /// Forecasts it, if it uses as many stages as there are GPUs for. That gives the next walk good bounds.
    Fullest,
    /// Forecasts it.
    All,
    /// Tries every layer split.
    Proof,
}

/// A search and what it has found.
pub struct Mixed<'a> {
    job: &'a Job,
    layers: &'a Layers,
    choices: &'a Choices,
    cancel: &'a Cancel,
    /// The job on the GPUs of the arrangement in hand, for the rules.
    sized: Job,
    bounds: BTreeMap<Degrees, Rc<ThroughputBound<'a>>>,
    layer_splits: BTreeMap<(u64, u64), Rc<LayerSplit>>,
    pass: Pass,
    proof: SearchBudget<'a>,
    /// What the size of stage in hand may still spend on forecasts.
    stage_work: u64,
    pub goal: Fastest<'a>,
    pub balancing: Balancing<'a>,
    /// Of the arrangements that were not ruled out whole.
    pub census: Census,
    /// Whether no layout is faster than the first, with any layer split.
    pub is_proved: bool,
}

impl<'a> Mixed<'a> {
    /// Fills the ranking of `goal`.
    pub fn run(
        job: &'a Job,
        layers: &'a Layers,
        choices: &'a Choices,
        goal: Fastest<'a>,
        cancel: &'a Cancel,
    ) -> Result<Self, Cancelled> {
        let mut search = Self {
            job,
            layers,
            choices,
            cancel,
            sized: job.clone(),
            bounds: BTreeMap::new(),
            layer_splits: BTreeMap::new(),
            pass: Pass::Fullest,
            proof: SearchBudget::new(choices.effort.proof_work(), cancel),
            stage_work: 0,
            goal,
            balancing: Balancing::new(job, &choices.split_options, choices.effort, cancel),
            census: Census::default(),
            is_proved: true,
        };
        search.walk(Pass::Fullest)?;
        if choices.is_baseline {
            search.is_proved = false;
            return Ok(search);
        }
        search.walk(Pass::All)?;
        search.balancing.finish(&mut search.goal)?;
        search.is_proved = search.census.legal <= u128::from(choices.effort.proof_work() / LEAST_PROOF_WORK);
        if search.is_proved {
            search.walk(Pass::Proof)?;
        }
        search.is_proved &= search.proof.remains()?;
        Ok(search)
    }

    fn walk(&mut self, pass: Pass) -> Result<(), Cancelled> {
        let (job, choices) = (self.job, self.choices);
        self.pass = pass;
        let fewest = job.types.iter().map(|own| own.gpus).min().unwrap_or(0);
        let allowed = |chosen: &Option<Vec<u64>>, whole: u64| {
            divisors(whole)
                .into_iter()
                .filter(|&size| size <= fewest && allows(chosen.as_ref(), size))
                .collect::<Vec<_>>()
        };
        let replicas = allowed(&choices.dp, job.global_batch);
        let mut work = choices.effort.forecast_work();
        for cp in allowed(&choices.cp, job.seq_len) {
            for tp in allowed(&choices.tp, job.tp_multiple()) {
                for &dp in replicas.iter().rev().filter(|&&dp| tp * cp * dp <= fewest) {
                    let allowance = (work / STAGE_SHARE).max(LEAST_STAGE_WORK);
                    self.stage_work = allowance;
                    self.with_stage(Degrees { tp, cp, dp, ..Degrees::SINGLE })?;
                    work = work.saturating_sub(allowance - self.stage_work);
                    if pass == Pass::Proof && !self.proof.remains()? {
                        return Ok(());
                    }
                }
            }
        }
        Ok(())
    }

    fn mesh(&mut self, degrees: Degrees, choices: &Choices) -> Option<Mesh> {
        self.sized.gpus = degrees.stage_gpus() * degrees.pp;
        let mesh = Space::new(&self.sized, choices).mesh(degrees);
        if self.pass == Pass::All && degrees.pp > 1 {
            match &mesh {
                Ok(mesh) => self.census.add(mesh),
                &Err(rule) => self.census.refuse_mesh(rule, degrees),
            }
        }
        mesh.ok()
    }

    fn spend_on_proof(&mut self, steps: usize) {
        self.proof.spend(if self.pass == Pass::Proof { steps } else { 0 });
    }

    fn spend_on_forecasts(&mut self, steps: u64) {
        self.stage_work = self.stage_work.saturating_sub(steps);
    }

    fn has_work(&self) -> Result<bool, Cancelled> {
        if self.pass == Pass::Proof { self.proof.remains() } else { Ok(self.stage_work > 0) }
    }

    fn baseline(&mut self, degrees: &Degrees) -> Rc<LayerSplit> {
        if self.layer_splits.len() > MOST_REMEMBERED / 16 {
            self.layer_splits.clear();
        }
        let place = || Rc::new(self.choices.split_options.baseline(self.job, degrees));
        Rc::clone(self.layer_splits.entry((degrees.pp, degrees.vpp)).or_insert_with(place))
    }

    /// The slowest step that is of interest.
    fn most_s(&self, degrees: &Degrees) -> f64 {
        if self.pass == Pass::Proof { self.goal.to_lead_s(degrees) } else { self.goal.most_s_for(degrees) }
    }

    /// Whether so many stages of each type pass the bound.
    fn may_rank(&self, speeds: &Speeds, counts: &[u64], degrees: &Degrees) -> bool {
        let (micro_batches, most_s) =
            (degrees.micro_batches(self.job.global_batch) as f64, self.most_s(degrees));
        micro_batches * speeds.shared_s(counts) <= most_s && micro_batches * speeds.stage_s(counts) <= most_s
    }

    /// Every arrangement of stages of this size.
    fn with_stage(&mut self, stage: Degrees) -> Result<(), Cancelled> {
        let most: Vec<u64> =
            self.job.types.iter().map(|own| (own.gpus / stage.stage_gpus()).min(MOST_STAGES)).collect();
        // One stage has every way to split its work that a pipeline has.
        let single = Choices { vpp: None, schedule: None, ..self.choices.clone() };
        let Some(mesh) = self.mesh(stage, &single) else { return Ok(()) };
        let mut bounds = Vec::new();
        for &(micro_batch, _) in &mesh.batches.legal {
            self.cancel.check()?;
            for &sequence_parallel in &mesh.sequence.legal {
                let batch = Degrees { micro_batch, sequence_parallel, ..stage };
                let bare = self.layers.with_bare_experts(self.job, &batch);
                if bare.is_some_and(|speeds| !self.may_rank(&speeds, &most, &batch)) {
                    continue;
                }
                for &((ep, expert_tp), _) in &mesh.experts.legal {
                    let degrees = Degrees { ep, expert_tp, ..batch };
                    let bound = self.bound(&degrees);
                    if self.may_rank(bound.speeds(Recompute::None), &most, &degrees) {
                        bounds.push((degrees, bound));
                    }
                }
            }
        }
        self.with_counts(&mut most.clone(), 0, &bounds.iter().collect::<Vec<_>>())
    }

    fn bound(&mut self, degrees: &Degrees) -> Rc<ThroughputBound<'a>> {
        if self.bounds.len() > MOST_REMEMBERED {
            self.bounds.clear();
        }
        let (job, layers) = (self.job, self.layers);
        self.spend_on_proof(2000);
        Rc::clone(
            self.bounds
                .entry(Degrees { dp: 1, ..*degrees })
                .or_insert_with(|| Rc::new(ThroughputBound::new(job, layers, degrees))),
        )
    }

    /// Tries `counts` and all with fewer stages of the types from `kind` on. `paces` pass the bound on `counts`.
    fn with_counts(
        &mut self,
        counts: &mut [u64],
        kind: usize,
        bounds: &[&Bounded<'a>],
    ) -> Result<(), Cancelled> {
        let Some(&most) = counts.get(kind) else { return self.with_team(counts, bounds) };
        // The later types need a stage each.
        let others = counts[..kind].iter().sum::<u64>() + (counts.len() - kind - 1) as u64;
        let room = (self.job.layers() + self.job.model.mtp_layers).min(MOST_STAGES).saturating_sub(others);
        let fewest = if self.pass == Pass::Fullest { most.saturating_sub(1).max(1) } else { 1 };
        for count in (fewest..=most.min(room)).rev() {
            counts[kind] = count;
            let mut left = bounds.to_vec();
            if count < most {
                left.retain(|(degrees, bound)| self.may_rank(bound.speeds(Recompute::None), counts, degrees));
            }
            if left.is_empty() || !self.has_work()? {
                break;
            }
            self.with_counts(counts, kind + 1, &left)?;
        }
        counts[kind] = most;
        Ok(())
    }

    fn with_team(&mut self, counts: &[u64], bounds: &[&Bounded<'a>]) -> Result<(), Cancelled> {
        let (choices, pp) = (self.choices, counts.iter().sum());
        let wanted = |devices: &StageDevices| choices.devices.is_none_or(|pinned| pinned == *devices);
        let teams: Vec<StageDevices> = orders(counts).into_iter().filter(wanted).collect();
        if teams.is_empty() || !allows(choices.pp.as_ref(), pp) {
            return Ok(());
        }
        self.spend_on_forecasts(10_000 + 2000 * bounds.len() as u64);
        let Degrees { tp, cp, dp, .. } = bounds[0].0;
        let Some(mesh) = self.mesh(Degrees { tp, cp, pp, dp, ..Degrees::SINGLE }, choices) else {
            return Ok(());
        };
        for (degrees, bound) in bounds {
            self.cancel.check()?;
            let plain = bound.on(teams[0], Recompute::None);
            for &recompute in &mesh.recompute.legal {
                let degrees = Degrees { pp, recompute, devices: teams[0], ..*degrees };
                self.with_pace(&degrees, bound, plain, &mesh, &teams)?;
            }
            if self.balancing.newest() >= HOPES_AT_ONCE {
                self.balancing.place_the_best(&mut self.goal)?;
            }
        }
        self.balancing.place_the_best(&mut self.goal)
    }

    /// `plain` is the model on this arrangement with nothing recomputed.
    fn with_pace(
        &mut self,
        degrees: &Degrees,
        bound: &ThroughputBound,
        plain: BlockCost,
        mesh: &Mesh,
        teams: &[StageDevices],
    ) -> Result<(), Cancelled> {
        let (job, devices) = (self.job, degrees.devices);
        let shardings =
            mesh.experts.legal.iter().find(|(spread, _)| *spread == (degrees.ep, degrees.expert_tp));
        let chunkings = mesh.batches.legal.iter().find(|(size, _)| *size == degrees.micro_batch);
        let (Some((_, shardings)), Some((_, chunkings))) = (shardings, chunkings) else { return Ok(()) };
        let recomputed =
            if degrees.recompute == Recompute::None { plain } else { bound.on(devices, degrees.recompute) };
        let may_spare = degrees.recompute == Recompute::Full && self.choices.split_options.spares_layers();
        let is_in_vain = degrees.recompute == Recompute::Selective && !recomputed.keeps_less_than(&plain);
        if is_in_vain && mesh.recompute.legal.contains(&Recompute::None) {
            return Ok(());
        }
        let spared = if may_spare { plain } else { recomputed };
        let least = BlockCost {
            time: spared.time,
            working_bytes: spared.working_bytes.min(recomputed.working_bytes),
            ..recomputed
        };
        let least_s =
            degrees.micro_batches(job.global_batch) as f64 * least.time.total_s() / degrees.pp as f64;
        if least_s > self.most_s(degrees) {
            return Ok(());
        }
        let lacking =
            |(kind, stages): (usize, u64)| (job.gpu.memory_bytes - job.types[kind].gpu.memory_bytes) * stages;
        let mean_bytes =
            job.gpu.memory_bytes.saturating_sub(devices.runs().map(lacking).sum::<u64>() / degrees.pp);

        for &(zero, dp_shard) in shardings {
            let degrees = Degrees { zero, dp_shard, ..*degrees };
            // Sharding the optimizer costs no more traffic than not to, and leaves more room.
            let is_outdone = zero == 0 && shardings.iter().any(|&(zero, _)| zero == 1);
            let whole_s =
                if is_outdone { None } else { mean_fit_s(job, &degrees, mean_bytes, &spared, &recomputed) };
            if whole_s.is_none() && self.pass != Pass::Proof
                || least_bytes(job, &bound.parts[0], &least, &degrees) * ROUNDING
                    > job.gpu.memory_bytes as f64
            {
                continue;
            }
            for &(vpp, schedule) in chunkings {
                let degrees = Degrees { vpp, schedule, ..degrees };
                let most_s = self.most_s(&degrees);
                let has_hope = |whole_s| {
                    balanced_step_s(job, &degrees, whole_s) <= most_s * self.choices.effort.margin()
                };
                if least_s <= most_s && (self.pass == Pass::Proof || whole_s.is_some_and(has_hope)) {
                    for &devices in teams {
                        if !self.with_layout(Degrees { devices, ..degrees }, &bound.parts)? {
                            break;
                        }
                    }
                }
            }
        }
        Ok(())
    }

    /// Returns whether the other orders of its arrangement are worth trying.
    fn with_layout(&mut self, degrees: Degrees, best_parts: &[BlockCosts]) -> Result<bool, Cancelled> {
        if !self.has_work()? {
            return Ok(false);
        }
        self.spend_on_forecasts(2000 + degrees.pp * (400 + 40 * degrees.vpp));
        let (job, most_s) = (self.job, self.most_s(&degrees));
        let lesser = (job.speedups(&degrees) != job.best_speedups(&degrees))
            .then(|| StageHardware::parts(job, &degrees));
        let parts = lesser.as_deref().unwrap_or(best_parts);
        let (baseline, hardware) = (self.baseline(&degrees), StageHardware::new(job, parts, &degrees));
        let stages = hardware.stages(&baseline, &degrees);
        let found =
            |step_s, peak_bytes| Found { step_s, peak_bytes, degrees, layer_split: (*baseline).clone() };
        let Some(freedom) =
            self.choices.split_options.freedom(job, &degrees, job.constraints.recompute_counts)
        else {
            self.spend_on_proof(5000);
            let timing = hardware.timing(&stages);
            if timing.least_s() <= most_s
                && let Some(peak_bytes) =
                    hardware.peak_within(&stages, degrees.pp as usize, job.gpu.memory_bytes)
            {
                self.goal.offer(found(timing.step_s(), peak_bytes));
            }
            return Ok(true);
        };
        let balancer = Balancer::new(job, hardware, degrees, freedom, &baseline);
        if self.pass == Pass::Proof {
            return self.prove(&balancer, found(most_s.min(1e30), 0)).map(|()| true);
        }
        let hoped_most_s = most_s * self.choices.effort.margin();
        let Some(forecast) = balancer.forecast(&stages, hoped_most_s * ORDER_GAIN) else { return Ok(false) };
        let shares = forecast.fastest(freedom.policy, forecast.hopeful(job.gpu.memory_bytes));
        if shares.as_ref().is_some_and(|shares| shares.step_s <= hoped_most_s) {
            self.balancing.hope(Hope { degrees, freedom, shares });
        }
        Ok(true)
    }

    /// Offers the best layer split that beats `bar`, if there is one.
    fn prove(&mut self, balancer: &Balancer, bar: Found) -> Result<(), Cancelled> {
        let bar_s = bar.step_s;
        let (found, least_s) = balancer.settled(Some(bar), &mut self.proof)?;
        self.is_proved &= found.as_ref().is_some_and(|found| least_s >= found.step_s);
        if let Some(found) = found.filter(|found| found.step_s < bar_s) {
            self.goal.offer(found);
        }
        Ok(())
    }
}

/// The arrangements with so many stages of each type, in every order.
fn orders(counts: &[u64]) -> Vec<StageDevices> {
    let mut orders = vec![Vec::new()];
    for run in (0..).zip(counts.iter().map(|&count| count as u16)) {
        let inserted = |order: &Vec<(u16, u16)>, at: usize| [&order[..at], &[run], &order[at..]].concat();
        orders =
            orders.iter().flat_map(|order| (0..=order.len()).map(move |at| inserted(order, at))).collect();
    }
    orders.into_iter().map(StageDevices::from).collect()
}
