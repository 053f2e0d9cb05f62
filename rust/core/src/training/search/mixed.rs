//! The search over pipelines whose stages have different types of GPU.
//!
//! Every stage has the same `tp * cp * dp` GPUs, of one type. Each type of the job takes one run of stages, as many as
//! it has GPUs for or fewer, and the runs come in any order. The bound on a team's time is that of its stages sharing
//! the work exactly by their speeds. Layouts that pass it are forecast and balanced as on one type. A last walk then
//! tries every placement of every layout that the bound leaves, for as long as its work lasts.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::balancing::{Balancing, Hope};
use super::goals::{Fastest, Goal};
use super::space::{Census, Choices, Mesh, Space, allows};
use crate::arithmetic::divisors;
use crate::cancel::{Cancel, Cancelled};
use crate::training::balance::{Balancer, Found, glance_s, hoped_s};
use crate::training::cost::part::{Busy, Part, Parts};
use crate::training::job::Job;
use crate::training::layout::{Degrees, Recompute};
use crate::training::memory::least_bytes;
use crate::training::rules::MOST_STAGES;
use crate::training::team::{Hosts, Team};
use crate::work::Work;

/// A bound and the cost that it bounds add the same terms in different orders.
const ROUNDING: f64 = 1.0 - 1e-9;
const HOPES_AT_ONCE: usize = 64;
/// Keeps the parts that are remembered to a few tens of megabytes.
const MOST_REMEMBERED: usize = 4096;

/// The parts of one way to split a stage's work, on each type.
struct Split {
    parts: Vec<Parts>,
    /// For each kind of recomputation: the whole model, and how fast each type is at it.
    wholes: [(Part, Vec<f64>); 3],
}

impl Split {
    fn new(job: &Job, degrees: &Degrees) -> Self {
        let parts = Hosts::parts(job, degrees);
        let whole = |recompute: Recompute| {
            let mut whole = Part::default();
            let mut pieces = Vec::new();
            let mut add = |piece: &dyn Fn(&Parts) -> Part| {
                whole += piece(&parts[0]);
                pieces.push(parts.iter().map(|own| piece(own).busy.total_s()).collect::<Vec<_>>());
            };
            add(&|own| own.front[recompute]);
            add(&|own| own.back[recompute]);
            for kind in 0..job.model.layer_kinds.len() {
                let count = job.model.layer_order.iter().filter(|&&each| each == kind).count();
                add(&|own| own.layers[kind][recompute].times(count as f64));
            }
            (whole, speeds(&pieces))
        };
        Self { wholes: Recompute::ALL.map(whole), parts }
    }

    /// No stage of the team is busy for less with a micro-batch than this, if all are equally busy.
    fn stage_s(&self, team: impl Iterator<Item = (usize, u64)>, recompute: Recompute) -> f64 {
        let speeds = &self.wholes[recompute as usize].1;
        ROUNDING / team.map(|(kind, stages)| stages as f64 * speeds[kind]).sum::<f64>()
    }

    /// The whole model, with the time that it takes on the team's mean stage.
    fn on_average(&self, team: Team, recompute: Recompute) -> Part {
        let compute_s = self.stage_s(team.runs(), recompute) * team.stages() as f64;
        Part { busy: Busy { compute_s, ..Busy::default() }, ..self.wholes[recompute as usize].0 }
    }
}

/// The most whole models that each type does in a second, from the seconds of each piece on each type. A type may be
/// better at some pieces than at others, so each piece counts where it is the least share of the whole.
fn speeds(pieces: &[Vec<f64>]) -> Vec<f64> {
    let whole_s: Vec<f64> =
        (0..pieces[0].len()).map(|kind| pieces.iter().map(|piece| piece[kind]).sum()).collect();
    let least_share =
        |piece: &Vec<f64>| piece.iter().zip(&whole_s).map(|(own, all)| own / all).fold(1.0, f64::min);
    let shares: f64 = pieces.iter().map(least_share).sum();
    whole_s.iter().map(|all| 1.0 / (all * shares)).collect()
}

/// What a walk does with a layout that the bound leaves.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pass {
    /// Forecasts it, if it uses as many stages as there are GPUs for. That gives the next walk good bounds.
    Fullest,
    /// Forecasts it.
    All,
    /// Tries every placement.
    Proof,
}

/// A search and what it has found.
pub struct Mixed<'a> {
    job: &'a Job,
    choices: &'a Choices,
    cancel: &'a Cancel,
    /// The job on the GPUs of the team in hand, for the rules.
    sized: Job,
    splits: BTreeMap<Degrees, Rc<Split>>,
    pass: Pass,
    proof: Work<'a>,
    pub goal: Fastest<'a>,
    pub balancing: Balancing<'a>,
    /// Of the teams that were not ruled out whole.
    pub census: Census,
    /// Whether no layout is faster than the first, with any placement.
    pub is_proved: bool,
}

impl<'a> Mixed<'a> {
    /// Ranks the `top` fastest.
    pub fn run(
        job: &'a Job,
        choices: &'a Choices,
        top: usize,
        cancel: &'a Cancel,
    ) -> Result<Self, Cancelled> {
        let mut search = Self {
            job,
            choices,
            cancel,
            sized: job.clone(),
            splits: BTreeMap::new(),
            pass: Pass::Fullest,
            proof: Work::new(choices.effort.proof_work(), cancel),
            goal: Fastest::new(job, top),
            balancing: Balancing::new(job, &choices.placing, choices.effort, cancel),
            census: Census::default(),
            is_proved: true,
        };
        search.walk(Pass::Fullest)?;
        search.walk(Pass::All)?;
        search.balancing.finish(&mut search.goal)?;
        search.walk(Pass::Proof)?;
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
        for cp in allowed(&choices.cp, job.seq_len) {
            for tp in allowed(&choices.tp, job.last_layer().attention.heads) {
                for &dp in replicas.iter().rev().filter(|&&dp| tp * cp * dp <= fewest) {
                    self.with_stage(Degrees { tp, cp, dp, ..Degrees::SINGLE })?;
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

    /// The slowest step that is of interest.
    fn most_s(&self, degrees: &Degrees) -> f64 {
        if self.pass == Pass::Proof { self.goal.to_lead_s(degrees) } else { self.goal.most_s_for(degrees) }
    }

    fn least_s(&self, split: &Split, team: impl Iterator<Item = (usize, u64)>, degrees: &Degrees) -> f64 {
        degrees.micro_batches(self.job.global_batch) as f64 * split.stage_s(team, Recompute::None)
    }

    /// Every team of stages of this size.
    fn with_stage(&mut self, stage: Degrees) -> Result<(), Cancelled> {
        let most: Vec<u64> =
            self.job.types.iter().map(|own| (own.gpus / stage.stage_gpus()).min(MOST_STAGES)).collect();
        // One stage has every way to split its work that a pipeline has.
        let single = Choices { vpp: None, schedule: None, ..self.choices.clone() };
        let Some(mesh) = self.mesh(stage, &single) else { return Ok(()) };
        let mut splits = Vec::new();
        for &(micro_batch, _) in &mesh.batches.legal {
            self.cancel.check()?;
            for &sequence_parallel in &mesh.sequence.legal {
                for &((ep, expert_tp), _) in &mesh.experts.legal {
                    let degrees = Degrees { ep, expert_tp, micro_batch, sequence_parallel, ..stage };
                    let split = self.split(&degrees);
                    if self.least_s(&split, most.iter().copied().enumerate(), &degrees)
                        <= self.most_s(&degrees)
                    {
                        splits.push((degrees, split));
                    }
                }
            }
        }
        self.with_counts(&mut most.clone(), 0, &splits)?;
        Ok(())
    }

    fn split(&mut self, degrees: &Degrees) -> Rc<Split> {
        if self.splits.len() > MOST_REMEMBERED {
            self.splits.clear();
        }
        let (job, proof) = (self.job, &mut self.proof);
        proof.spend(if self.pass == Pass::Proof { 2000 } else { 0 });
        Rc::clone(
            self.splits
                .entry(Degrees { dp: 1, ..*degrees })
                .or_insert_with(|| Rc::new(Split::new(job, degrees))),
        )
    }

    /// Tries `counts` and all with fewer stages of the types from `kind` on. Returns false if the bound rules them out.
    fn with_counts(
        &mut self,
        counts: &mut [u64],
        kind: usize,
        splits: &[(Degrees, Rc<Split>)],
    ) -> Result<bool, Cancelled> {
        let may_rank = |(degrees, split): &&(Degrees, Rc<Split>)| {
            self.least_s(split, counts.iter().copied().enumerate(), degrees) <= self.most_s(degrees)
        };
        let splits: Vec<_> = splits.iter().filter(may_rank).cloned().collect();
        if splits.is_empty() || self.pass == Pass::Proof && !self.proof.remains()? {
            return Ok(false);
        }
        let Some(&most) = counts.get(kind) else {
            self.with_team(counts, &splits)?;
            return Ok(true);
        };
        // The later types need a stage each.
        let others = counts[..kind].iter().sum::<u64>() + (counts.len() - kind - 1) as u64;
        let room = (self.job.layers() + self.job.model.mtp_layers).min(MOST_STAGES).saturating_sub(others);
        let fewest = if self.pass == Pass::Fullest { most.saturating_sub(1).max(1) } else { 1 };
        for count in (fewest..=most.min(room)).rev() {
            counts[kind] = count;
            if !self.with_counts(counts, kind + 1, &splits)? {
                break;
            }
        }
        counts[kind] = most;
        Ok(true)
    }

    fn with_team(&mut self, counts: &[u64], splits: &[(Degrees, Rc<Split>)]) -> Result<(), Cancelled> {
        let (choices, pp) = (self.choices, counts.iter().sum());
        let wanted = |team: &Team| choices.team.is_none_or(|pinned| pinned == *team);
        let teams: Vec<Team> = orders(counts).into_iter().filter(wanted).collect();
        if teams.is_empty() || !allows(choices.pp.as_ref(), pp) {
            return Ok(());
        }
        let Degrees { tp, cp, dp, .. } = splits[0].0;
        let Some(mesh) = self.mesh(Degrees { tp, cp, dp, pp, ..Degrees::SINGLE }, choices) else {
            return Ok(());
        };
        for (degrees, split) in splits {
            self.cancel.check()?;
            for &recompute in &mesh.recompute.legal {
                let kept_bytes = |kind: Recompute| split.wholes[kind as usize].0.kept_bytes;
                let in_vain =
                    recompute == Recompute::Selective && kept_bytes(recompute) >= kept_bytes(Recompute::None);
                if !(in_vain && mesh.recompute.legal.contains(&Recompute::None)) {
                    self.with_split(
                        &Degrees { pp, recompute, team: teams[0], ..*degrees },
                        split,
                        &mesh,
                        &teams,
                    )?;
                }
            }
            if self.balancing.newest() >= HOPES_AT_ONCE {
                self.balancing.place_the_best(&mut self.goal)?;
            }
        }
        self.balancing.place_the_best(&mut self.goal)
    }

    fn with_split(
        &mut self,
        degrees: &Degrees,
        split: &Split,
        mesh: &Mesh,
        teams: &[Team],
    ) -> Result<(), Cancelled> {
        let (job, team) = (self.job, degrees.team);
        let shardings =
            mesh.experts.legal.iter().find(|(spread, _)| *spread == (degrees.ep, degrees.expert_tp));
        let chunkings = mesh.batches.legal.iter().find(|(size, _)| *size == degrees.micro_batch);
        let (Some((_, shardings)), Some((_, chunkings))) = (shardings, chunkings) else { return Ok(()) };
        let recomputed = split.on_average(team, degrees.recompute);
        let may_spare = degrees.recompute == Recompute::Full && self.choices.placing.spares_layers();
        let spared = if may_spare { split.on_average(team, Recompute::None) } else { recomputed };
        let least = Part {
            busy: spared.busy,
            working_bytes: spared.working_bytes.min(recomputed.working_bytes),
            ..recomputed
        };
        let least_s =
            degrees.micro_batches(job.global_batch) as f64 * least.busy.total_s() / degrees.pp as f64;
        let lacking = |(kind, stages): (usize, u64)| {
            (job.most_memory_bytes() - job.types[kind].gpu.memory_bytes) * stages
        };
        let mean_bytes =
            job.gpu.memory_bytes.saturating_sub(team.runs().map(lacking).sum::<u64>() / degrees.pp);

        for &(zero, dp_shard) in shardings {
            let degrees = Degrees { zero, dp_shard, ..*degrees };
            if least_bytes(job, &split.parts[0], &least, &degrees) * ROUNDING > job.gpu.memory_bytes as f64 {
                continue;
            }
            // Sharding the optimizer costs no more traffic than not to, and leaves more room.
            let is_outdone = zero == 0 && shardings.iter().any(|&(zero, _)| zero == 1);
            let whole_s = glance_s(job, &degrees, mean_bytes, &spared, &recomputed).filter(|_| !is_outdone);
            for &(vpp, schedule) in chunkings {
                let degrees = Degrees { vpp, schedule, ..degrees };
                let most_s = self.most_s(&degrees);
                let has_hope =
                    |whole_s| hoped_s(job, &degrees, whole_s) <= most_s * self.choices.effort.margin();
                if least_s <= most_s && (self.pass == Pass::Proof || whole_s.is_some_and(has_hope)) {
                    for &team in teams {
                        self.with_layout(Degrees { team, ..degrees }, &split.parts)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn with_layout(&mut self, degrees: Degrees, parts: &[Parts]) -> Result<(), Cancelled> {
        if self.pass == Pass::Proof && !self.proof.remains()? {
            return Ok(());
        }
        let (job, placing, most_s) = (self.job, &self.choices.placing, self.most_s(&degrees));
        let (usual, hosts) = (placing.usual(job, degrees.pp, degrees.vpp), Hosts::new(job, parts, &degrees));
        let stages = hosts.stages(&usual, &degrees);
        let Some(freedom) = placing.freedom(job, &degrees, job.rules.recompute_counts) else {
            let timing = hosts.timing(&stages);
            let fits = hosts.peak_within(&stages, degrees.pp as usize, job.gpu.memory_bytes);
            self.proof.spend(if self.pass == Pass::Proof { 5000 } else { 0 });
            if let Some(peak_bytes) = fits.filter(|_| timing.least_s() <= most_s) {
                self.goal.offer(Found {
                    step_s: timing.step_s(),
                    peak_bytes,
                    degrees,
                    placement: usual.clone(),
                });
            }
            return Ok(());
        };
        let balancer = Balancer::new(job, hosts, degrees, freedom, &usual);
        if self.pass == Pass::Proof {
            return self.prove(
                &balancer,
                Found { step_s: most_s.min(1e30), peak_bytes: 0, degrees, placement: usual.clone() },
            );
        }
        let hoped_most_s = most_s * self.choices.effort.margin();
        let forecast = balancer.forecast(&stages, hoped_most_s);
        let shares = forecast
            .and_then(|forecast| forecast.fastest(freedom.redo, forecast.hopeful(job.gpu.memory_bytes)));
        if shares.as_ref().is_some_and(|shares| shares.step_s <= hoped_most_s) {
            self.balancing.hope(Hope { degrees, freedom, shares });
        }
        Ok(())
    }

    /// Offers the best placement that beats `bar`, if there is one.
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

/// The teams with so many stages of each type, in every order.
fn orders(counts: &[u64]) -> Vec<Team> {
    let mut orders = vec![Vec::new()];
    for run in (0..).zip(counts.iter().map(|&count| count as u16)) {
        let inserted = |order: &Vec<(u16, u16)>, at: usize| [&order[..at], &[run], &order[at..]].concat();
        orders =
            orders.iter().flat_map(|order| (0..=order.len()).map(move |at| inserted(order, at))).collect();
    }
    orders.into_iter().map(Team::from).collect()
}
