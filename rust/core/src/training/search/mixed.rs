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
use super::parts::{Parts, in_one_piece};
use super::space::{Census, Choices, Mesh, Space, allows};
use super::throughput_bound::{Layers, ModelRates, Speeds, ThroughputBound};
use crate::arithmetic::divisors;
use crate::cancel::{Cancel, Cancelled};
use crate::search_budget::SearchBudget;
use crate::training::cost::block::BlockCost;
use crate::training::cost::memory::least_bytes;
use crate::training::legality::MOST_STAGES;
use crate::training::pipeline::balance::{Balancer, Found, balanced_step_s, mean_fit_s};
use crate::training::pipeline::hardware::StageHardware;
use crate::training::pipeline::layer_split::LayerSplit;
use crate::training::spec::devices::StageDevices;
use crate::training::spec::job::Job;
use crate::training::spec::layout::{Degrees, Recompute, Schedule};
use crate::training::violation::Violation;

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

/// The layouts of one arrangement that share their parts.
struct Branch<'a> {
    parts: &'a Parts,
    shardings: &'a [(u64, u64)],
    chunkings: &'a [(u64, Schedule)],
    /// The orders of its types.
    teams: &'a [StageDevices],
}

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
    /// The rates of the whole batch as one micro-batch, by `tp`, `cp`, `ep`, `expert_tp` and sequence parallelism.
    in_one_piece: BTreeMap<[u64; 5], ModelRates>,
    layer_splits: BTreeMap<(u64, u64), Rc<LayerSplit>>,
    /// Those of the size of stage in hand, by `pp`. Many arrangements have as many stages.
    meshes: BTreeMap<u64, Result<Rc<Mesh>, Violation>>,
    pass: Pass,
    proof: SearchBudget<'a>,
    /// What the size of stage in hand may still spend on forecasts.
    stage_work: u64,
    /// The most stages of that size that each type has GPUs for.
    most_stages: Vec<u64>,
    /// Whether the first walk had the work for all of its arrangements, so that the second can pass over them.
    has_fullest: bool,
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
            in_one_piece: BTreeMap::new(),
            layer_splits: BTreeMap::new(),
            meshes: BTreeMap::new(),
            pass: Pass::Fullest,
            proof: SearchBudget::new(choices.effort.proof_work(), cancel),
            stage_work: 0,
            most_stages: Vec::new(),
            has_fullest: true,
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
                    self.has_fullest &= pass != Pass::Fullest || self.stage_work > 0;
                    work = work.saturating_sub(allowance - self.stage_work);
                    if pass == Pass::Proof && !self.proof.remains()? {
                        return Ok(());
                    }
                }
            }
        }
        Ok(())
    }

    fn mesh(&mut self, degrees: Degrees, choices: &Choices) -> Option<Rc<Mesh>> {
        self.sized.gpus = degrees.stage_gpus() * degrees.pp;
        let lay_out = || Space::new(&self.sized, choices).mesh(degrees).map(Rc::new);
        let mesh = self.meshes.entry(degrees.pp).or_insert_with(lay_out).clone();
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
        self.meshes.clear();
        // One stage has every way to split its work that a pipeline has.
        let single = Choices { vpp: None, schedule: None, ..self.choices.clone() };
        let Some(mesh) = self.mesh(stage, &single) else { return Ok(()) };
        let mut variants = Vec::new();
        for &sequence_parallel in &mesh.sequence.legal {
            let spread =
                |&((ep, expert_tp), _): &(_, _)| Degrees { ep, expert_tp, sequence_parallel, ..stage };
            variants.extend(mesh.experts.legal.iter().map(spread));
        }
        variants.retain(|degrees| self.may_rank_in_one_piece(degrees, &most));
        let mut bounds = Vec::new();
        for &(micro_batch, _) in &mesh.batches.legal {
            self.cancel.check()?;
            let may_pay = [false, true].map(|sequence_parallel| {
                let batch = Degrees { micro_batch, sequence_parallel, ..stage };
                let bare = || self.layers.with_bare_experts(self.job, &batch);
                variants.iter().any(|degrees| degrees.sequence_parallel == sequence_parallel)
                    && bare().is_none_or(|speeds| self.may_rank(&speeds, &most, &batch))
            });
            variants.retain(|&degrees| {
                if !may_pay[usize::from(degrees.sequence_parallel)] {
                    return true;
                }
                let degrees = Degrees { micro_batch, ..degrees };
                let bound = self.bound(&degrees);
                // Larger micro-batches come later, and need more memory still.
                let may_fit = self.may_fit(&degrees, &bound, most.iter().sum());
                if may_fit && self.may_rank(bound.speeds(Recompute::None), &most, &degrees) {
                    bounds.push((degrees, bound));
                }
                may_fit
            });
        }
        self.most_stages.clone_from(&most);
        self.with_counts(&mut most.clone(), 0, &bounds.iter().collect::<Vec<_>>())
    }

    /// False if these parts are too slow on so many stages of each type, whatever their micro-batch.
    fn may_rank_in_one_piece(&mut self, degrees: &Degrees, counts: &[u64]) -> bool {
        let Some(whole) = in_one_piece(self.job, degrees) else { return true };
        let key = [whole.tp, whole.cp, whole.ep, whole.expert_tp, whole.sequence_parallel.into()];
        let rates = || ThroughputBound::new(self.job, self.layers, &whole).speeds(Recompute::None).models;
        let least_s = self.in_one_piece.entry(key).or_insert_with(rates).shared_s(counts) / degrees.dp as f64;
        least_s <= self.goal.most_s()
    }

    /// False if no forecast is expected to fit, on up to `pp` of the largest GPUs with all recomputed. Until a layout
    /// has been ranked all are gone through, so that the census can tell why none is.
    fn may_fit(&self, degrees: &Degrees, bound: &ThroughputBound, pp: u64) -> bool {
        let leanest = Degrees { pp, zero: 1, dp_shard: degrees.dp, recompute: Recompute::Full, ..*degrees };
        let whole = bound.whole(Recompute::Full);
        self.pass == Pass::Proof
            || self.goal.ranked.is_empty()
            || mean_fit_s(self.job, &leanest, self.job.gpu.memory_bytes, &whole, &whole).is_some()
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
        let is_fullest = counts.iter().zip(&self.most_stages).all(|(count, most)| count + 1 >= *most);
        if self.pass == Pass::All && is_fullest && self.has_fullest {
            return Ok(());
        }
        for (degrees, bound) in bounds {
            self.cancel.check()?;
            let degrees = Degrees { pp, devices: teams[0], ..*degrees };
            let shardings =
                mesh.experts.legal.iter().find(|(spread, _)| *spread == (degrees.ep, degrees.expert_tp));
            let chunkings = mesh.batches.legal.iter().find(|(size, _)| *size == degrees.micro_batch);
            let (Some((_, shardings)), Some((_, chunkings))) = (shardings, chunkings) else { continue };
            // Recomputation only adds time, and the most chunks leave the least bubble.
            let vpp = chunkings.iter().map(|&(vpp, _)| vpp).max().unwrap_or(1);
            let speeds = bound.speeds(Recompute::None);
            let has_hope = |stage_s: f64| self.has_hope(&Degrees { vpp, ..degrees }, stage_s * pp as f64);
            if self.pass == Pass::Proof
                || has_hope(speeds.shared_s(counts)) && has_hope(speeds.stage_s(counts))
            {
                let plain = bound.on(counts, Recompute::None);
                for &recompute in &mesh.recompute.legal {
                    let recomputed =
                        if recompute == Recompute::None { plain } else { bound.on(counts, recompute) };
                    let is_in_vain = recompute == Recompute::Selective && !recomputed.keeps_less_than(&plain);
                    if !(is_in_vain && mesh.recompute.legal.contains(&Recompute::None)) {
                        let branch = Branch { parts: &bound.parts, shardings, chunkings, teams: &teams };
                        self.with_recomputation(
                            &Degrees { recompute, ..degrees },
                            &plain,
                            &recomputed,
                            &branch,
                        )?;
                    }
                }
            }
            if self.balancing.newest() >= HOPES_AT_ONCE {
                self.balancing.place_the_best(&mut self.goal)?;
            }
        }
        self.balancing.place_the_best(&mut self.goal)
    }

    /// Whether a layout is worth a forecast, if a micro-batch takes `whole_s` through the whole model.
    fn has_hope(&self, degrees: &Degrees, whole_s: f64) -> bool {
        balanced_step_s(self.job, degrees, whole_s) <= self.most_s(degrees) * self.choices.effort.margin()
    }

    /// The whole model on this arrangement is `plain` with nothing recomputed, and else `recomputed`.
    fn with_recomputation(
        &mut self,
        degrees: &Degrees,
        plain: &BlockCost,
        &recomputed: &BlockCost,
        &Branch { parts, shardings, chunkings, teams }: &Branch,
    ) -> Result<(), Cancelled> {
        let (job, devices) = (self.job, degrees.devices);
        let may_spare = degrees.recompute == Recompute::Full && self.choices.split_options.spares_layers();
        let spared = if may_spare { *plain } else { recomputed };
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
                || least_bytes(job, &parts.best[0], &least, &degrees) * ROUNDING > job.gpu.memory_bytes as f64
            {
                continue;
            }
            let chunked = Degrees { vpp: 2, ..degrees };
            let chunked_s = whole_s.and_then(|_| mean_fit_s(job, &chunked, mean_bytes, &spared, &recomputed));
            for &(vpp, schedule) in chunkings {
                let degrees = Degrees { vpp, schedule, ..degrees };
                let whole_s = if vpp > 1 { chunked_s } else { whole_s };
                let has_hope = |whole_s| self.has_hope(&degrees, whole_s);
                if (self.pass == Pass::Proof || whole_s.is_some_and(has_hope))
                    && least_s <= self.most_s(&degrees)
                {
                    for &devices in teams {
                        if !self.with_layout(Degrees { devices, ..degrees }, parts)? {
                            break;
                        }
                    }
                }
            }
        }
        Ok(())
    }

    /// Returns whether the other orders of its arrangement are worth trying.
    fn with_layout(&mut self, degrees: Degrees, parts: &Parts) -> Result<bool, Cancelled> {
        if !self.has_work()? {
            return Ok(false);
        }
        self.spend_on_forecasts(2000 + degrees.pp * (400 + 40 * degrees.vpp));
        let (job, most_s) = (self.job, self.most_s(&degrees));
        let parts = parts.of(job, &degrees);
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
