//! The search for the fastest layouts that fit.
//!
//! With the layers where they usually lie it is exact: the result is what estimating every layout of the grid would
//! give. Balancing only adds faster layer splits to those.

mod balancing;
mod baseline;
mod goals;
mod mixed;
#[cfg(test)]
mod mixed_tests;
mod parts;
mod shortfall;
mod space;
mod split_options;
#[cfg(test)]
mod tests;
mod throughput_bound;
mod walk;

use std::cmp::Reverse;

use serde::Serialize;

pub use self::balancing::Effort;
use self::goals::{FIRST_RANKS, Fastest, Goal, Smallest};
use self::mixed::Mixed;
pub use self::shortfall::Remedy;
pub use self::space::Choices;
use self::space::{Census, allows};
pub use self::split_options::SplitOptions;
use self::walk::Walk;
use crate::cancel::{Cancel, Cancelled};
use crate::parallel;
use crate::training::estimate::{Estimate, LayoutCost, RunBudget};
use crate::training::pipeline::balance::Found;
use crate::training::pipeline::layer_split::{GivenCounts, LayerSplit};
use crate::training::pipeline::offsets::Tuned;
use crate::training::spec::job::Job;
use crate::training::spec::layout::{Degrees, Recompute, Schedule};
use crate::training::violation::Illegal;

/// A bound and the cost that it bounds add the same terms in different orders, so they may differ by rounding.
const ROUNDING: f64 = 1.0 - 1e-9;

/// Layouts that one rule kept out of the ranking.
#[derive(Clone, Debug, Serialize)]
pub struct Rejection {
    /// The rule's name.
    pub rule: &'static str,
    /// How many it refused.
    pub count: u128,
    /// What it asks for.
    pub reason: String,
}

/// How well the best layout's stages are balanced.
#[derive(Clone, Debug, Serialize)]
pub struct Balance {
    /// The same layout with its layers split evenly, if the search was free to move them.
    pub even: Option<Estimate>,
    /// No layer split that the search was free to choose makes that layout faster.
    pub lower_bound_s: f64,
    /// A faster layout that needs a recompute count for each virtual stage, where the framework cannot state that.
    pub per_slot_recompute: Option<Estimate>,
}

/// What a search found.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "outcome", rename_all = "snake_case")]
pub enum Outcome {
    /// Something fits.
    Ranked {
        /// The fastest layouts, best first.
        candidates: Vec<Estimate>,
        /// The rule of thumb's layout, if it finds one.
        baseline: Option<Box<Estimate>>,
        /// More about the first.
        balance: Box<Balance>,
        /// How many layouts the framework accepts.
        legal: u128,
        /// What became of the rest, most common first.
        rejected: Vec<Rejection>,
        /// On several types of GPU, whether no other layout is faster than the first, with any layer split.
        is_proved: bool,
    },
    /// There are legal layouts, but none fits.
    Infeasible {
        /// On one type of GPU, the one that needs least memory.
        nearest: Option<Box<Estimate>>,
    },
    /// Every layout breaks a constraint on this many GPUs.
    NothingLegal {
        /// On one type of GPU, the rule that stopped those that came closest.
        reason: Option<String>,
    },
    /// The choices contradict the job or each other.
    Contradiction {
        /// How.
        reason: String,
    },
}

/// A job on one set of GPU types, with what its search may choose.
pub type Attempt = (Job, RunBudget, Choices);

/// The first of the `margins` (shares of memory to keep free, widest first) that any attempt can leave, and each one's
/// outcome with it. Every set of types has a search of its own, so that adding a type cannot take a plan away.
///
/// # Errors
/// If cancelled.
pub fn search_each(
    attempts: &[Attempt],
    margins: &[f64],
    top: usize,
    cancel: &Cancel,
) -> Result<(f64, Vec<Outcome>), Cancelled> {
    let leaving = |&headroom_share: &f64| {
        // Sets of several types take longest, so they are begun first.
        let mut in_turn: Vec<_> = attempts.iter().enumerate().collect();
        in_turn.sort_by_key(|(_, (job, _, choices))| Reverse((job.types.len(), !choices.is_baseline)));
        let mut outcomes = parallel::try_map(in_turn, |(at, (job, budget, choices))| {
            let top = if choices.is_baseline { 1 } else { top };
            Ok((at, search(job, budget, &Choices { headroom_share, ..choices.clone() }, top, cancel)?))
        })?;
        outcomes.sort_by_key(|&(at, _)| at);
        Ok((headroom_share, outcomes.into_iter().map(|(_, outcome)| outcome).collect::<Vec<_>>()))
    };
    // A baseline has no say in the margin.
    let any = |found: &(f64, Vec<Outcome>), test: fn(&Outcome) -> bool| {
        found.1.iter().zip(attempts).any(|(outcome, (.., choices))| !choices.is_baseline && test(outcome))
    };
    let has_plan = |found: &(f64, Vec<Outcome>)| any(found, |each| matches!(each, Outcome::Ranked { .. }));
    let widest = leaving(&margins[0])?;
    let [_, between @ .., narrowest] = margins else { return Ok(widest) };
    if has_plan(&widest) || !any(&widest, |each| matches!(each, Outcome::Infeasible { .. })) {
        return Ok(widest);
    }
    // A job that misses the widest margin seldom fits at all, so that is settled before the others are tried.
    let narrowest = leaving(narrowest)?;
    for margin in between.iter().filter(|_| has_plan(&narrowest)) {
        if let Some(found) = Some(leaving(margin)?).filter(has_plan) {
            return Ok(found);
        }
    }
    Ok(narrowest)
}

/// Ranks the `top` fastest layouts that fit, among those that `choices` allows.
///
/// # Errors
/// If cancelled.
pub fn search(
    job: &Job,
    budget: &RunBudget,
    choices: &Choices,
    top: usize,
    cancel: &Cancel,
) -> Result<Outcome, Cancelled> {
    match settled(job, choices) {
        Err(Illegal(reason)) => Ok(Outcome::Contradiction { reason }),
        Ok(choices) if job.types.is_empty() => on_one_type(job, budget, &choices, top, cancel),
        Ok(choices) => on_several_types(job, budget, &choices, top, cancel),
    }
}

/// The numbers of GPUs on which a job that does not fit would.
///
/// # Errors
/// If cancelled.
pub fn fewest_gpus(job: &Job, choices: &Choices, cancel: &Cancel) -> Result<Remedy, Cancelled> {
    let Ok(choices) = &settled(job, choices) else { return Ok(Remedy::default()) };
    shortfall::remedy(&with_headroom(job, choices), choices, cancel)
}

fn on_one_type(
    job: &Job,
    budget: &RunBudget,
    choices: &Choices,
    top: usize,
    cancel: &Cancel,
) -> Result<Outcome, Cancelled> {
    let costed = |degrees, layer_split| Estimate::new(job, budget, degrees, layer_split);
    let estimate = |found: Found| costed(found.degrees, found.layer_split);
    let (whole, job) = (job, &with_headroom(job, choices));
    let promising = &promising(choices);
    let rank = |goal| -> Result<_, Cancelled> {
        let mut walk = Walk::run(job, promising, goal, cancel)?.over(choices)?;
        walk.settle(usize::MAX)?;
        let least_s = walk.balancing.finish(&mut walk.goal)?;
        Ok((walk, least_s))
    };
    let (mut walk, mut least_s) = rank(Fastest::new(job, FIRST_RANKS))?;
    if walk.goal.ranked.is_empty() {
        let Some(nearest) = Walk::run(job, choices, Smallest::default(), cancel)?.goal.0 else {
            return Ok(Outcome::NothingLegal { reason: Some(nothing_legal(job, choices, &walk.census)) });
        };
        if nearest.peak_bytes > job.gpu.memory_bytes {
            return Ok(Outcome::Infeasible { nearest: Some(estimate(nearest).into()) });
        }
        // It fits so narrowly that only the layer split with least memory was found to.
        walk.goal.offer(Found {
            step_s: LayoutCost::placed(job, &nearest.degrees, nearest.layer_split.clone()).step_s,
            ..nearest
        });
        least_s = walk.balancing.finish(&mut walk.goal)?;
    }
    let best = &walk.goal.ranked[0];
    let baseline = |degrees: Degrees| LayerSplit::new(job, &degrees, &GivenCounts::default());
    let balance = Balance {
        per_slot_recompute: walk.balancing.wished(best)?.map(estimate),
        ..Balance::new(whole, budget, choices, best, least_s)
    };
    let baseline = baseline::rule_of_thumb(job).map(|degrees| costed(degrees, baseline(degrees)));
    while walk.goal.is_short_of(top) {
        walk = rank(walk.goal.extended())?.0;
    }
    walk.goal.ranked.truncate(top);
    Ok(Outcome::Ranked {
        rejected: rejections(
            &walk.census,
            walk.census.legal - walk.goal.ranked.len() as u128,
            walk.too_large,
        ),
        legal: walk.census.legal,
        candidates: walk.goal.ranked.into_iter().map(estimate).collect(),
        baseline: baseline.map(Box::new),
        balance: balance.into(),
        is_proved: false,
    })
}

/// Every layout has stages of every type.
fn on_several_types(
    job: &Job,
    budget: &RunBudget,
    choices: &Choices,
    top: usize,
    cancel: &Cancel,
) -> Result<Outcome, Cancelled> {
    let smaller = with_headroom(job, choices);
    let layers = throughput_bound::Layers::new(job, choices.split_options.is_even(job));
    let rank = |goal| -> Result<_, Cancelled> {
        let mut search = Mixed::run(&smaller, &layers, choices, goal, cancel)?;
        let least_s = search.balancing.finish(&mut search.goal)?;
        Ok((search, least_s))
    };
    let (mut search, least_s) =
        rank(Fastest::new(&smaller, if choices.is_baseline { 1 } else { FIRST_RANKS }))?;
    while search.goal.is_short_of(top) {
        search.goal = rank(search.goal.extended())?.0.goal;
    }
    search.goal.ranked.truncate(top);
    // It counts the layouts of those arrangements that were not ruled out whole.
    let (ranked, legal) = (search.goal.ranked, search.census.legal);
    let Some(best) = ranked.first() else {
        return Ok(if legal > 0 {
            Outcome::Infeasible { nearest: None }
        } else {
            Outcome::NothingLegal { reason: None }
        });
    };
    let estimate = |found: Found| Estimate::new(job, budget, found.degrees, found.layer_split);
    Ok(Outcome::Ranked {
        balance: Balance::new(job, budget, choices, best, least_s).into(),
        legal: legal.max(ranked.len() as u128),
        rejected: rejections(&Census::default(), legal.saturating_sub(ranked.len() as u128), 0),
        candidates: ranked.into_iter().map(estimate).collect(),
        baseline: None,
        is_proved: search.is_proved,
    })
}

impl Balance {
    fn new(job: &Job, budget: &RunBudget, choices: &Choices, best: &Found, least_s: Option<f64>) -> Self {
        Self {
            even: even(job, &choices.split_options, best)
                .map(|even| Estimate::new(job, budget, best.degrees, even)),
            lower_bound_s: least_s.unwrap_or(best.step_s) * (1.0 + job.imbalance(&best.degrees)),
            per_slot_recompute: None,
        }
    }
}

fn with_headroom(job: &Job, choices: &Choices) -> Job {
    let mut smaller =
        Job { types: job.types.iter().map(|own| with_headroom(own, choices)).collect(), ..job.clone() };
    let bytes = job.gpu.memory_bytes;
    let headroom_bytes = choices.headroom_bytes.max((bytes as f64 * choices.headroom_share).ceil() as u64);
    smaller.gpu.memory_bytes = bytes.saturating_sub(headroom_bytes).max(1);
    smaller
}

/// The even split of a layout whose layers were balanced, with as many recomputed in each virtual stage as in its most.
fn even(job: &Job, split_options: &SplitOptions, best: &Found) -> Option<LayerSplit> {
    split_options
        .freedom(job, &best.degrees, job.constraints.recompute_counts)
        .filter(|freedom| freedom.moves_layers)?;
    let counts = LayerSplit::new(job, &best.degrees, &GivenCounts::default()).counts().to_vec();
    let (held, redone) = (best.layer_split.counts(), best.layer_split.recomputable());
    let most = if held == redone { u64::MAX } else { best.layer_split.most_recomputable() };
    Some(LayerSplit::recomputing_first(job, best.degrees.pp as usize, counts, most))
}

/// A small part of the grid that is usually near the best. Walking it first gives the whole walk good bounds.
fn promising(choices: &Choices) -> Choices {
    Choices {
        micro_batch: choices.micro_batch.clone().or(Some(vec![1, 2])),
        vpp: choices.vpp.clone().or(Some(vec![1, 5])),
        ..choices.clone()
    }
}

/// `choices` with sorted values, and narrowed to what its matrices imply.
fn settled(job: &Job, choices: &Choices) -> Result<Choices, Illegal> {
    let mut choices = choices.clone();
    let Choices { tp, cp, pp, dp, ep, expert_tp, micro_batch, vpp, zero, dp_shard, .. } = &mut choices;
    for values in [tp, cp, pp, dp, ep, expert_tp, micro_batch, vpp, zero, dp_shard].into_iter().flatten() {
        values.sort_unstable();
        values.dedup();
    }
    if let Some(Tuned { layer_counts, .. }) = &choices.split_options.kept {
        let counts = GivenCounts { layer_counts: Some(layer_counts.clone()), recompute_counts: None };
        let (pp, vpp) = counts.shape().unwrap_or((1, 1));
        if allows(choices.pp.as_ref(), pp) && allows(choices.vpp.as_ref(), vpp) {
            let verdict = counts.check(job, &Degrees { pp, vpp, ..Degrees::SINGLE });
            verdict.map_err(|Illegal(text)| Illegal(text.replace("layer_counts", "the kept placement")))?;
        }
    }
    let Some((pp, vpp)) = choices.split_options.counts.shape() else { return Ok(choices) };
    if !allows(choices.pp.as_ref(), pp) || !allows(choices.vpp.as_ref(), vpp) {
        return Err(Illegal(format!(
            "the given counts are [chunk][stage] for pp={pp} and vpp={vpp}, which pp and vpp exclude"
        )));
    }
    (choices.pp, choices.vpp) = (Some(vec![pp]), Some(vec![vpp]));
    let kinds = choices.recompute.take().unwrap_or(Recompute::ALL.to_vec());
    let schedules = choices.schedule.clone().unwrap_or(vec![Schedule::baseline(vpp)]);
    let verdict = |&recompute: &Recompute| {
        let check = |&schedule: &Schedule| {
            choices
                .split_options
                .counts
                .check(job, &Degrees { pp, vpp, schedule, recompute, ..Degrees::SINGLE })
        };
        let mut taken = schedules.iter().filter(|schedule| schedule.takes(vpp));
        check(taken.next().unwrap_or(&Schedule::baseline(vpp))).and_then(|()| taken.try_for_each(check))
    };
    let legal: Vec<_> = kinds.iter().copied().filter(|kind| verdict(kind).is_ok()).collect();
    if legal.is_empty() {
        let likeliest = kinds
            .iter()
            .find(|&&kind| Some(kind == Recompute::Full) == choices.split_options.counts.recomputes());
        likeliest.or(kinds.first()).map_or(Ok(()), verdict)?;
    }
    Ok(Choices { recompute: Some(legal), ..choices })
}

fn nothing_legal(job: &Job, choices: &Choices, census: &Census) -> String {
    if let Some((_, rule, example)) = &census.furthest {
        return format!("no layout is legal on {} GPUs: {}", job.gpus, rule.broken_by(job, example));
    }
    let fields = [("dp", &choices.dp), ("tp", &choices.tp), ("cp", &choices.cp), ("pp", &choices.pp)];
    let stated = |(name, values): &(&str, &Option<Vec<u64>>)| {
        Some(format!(
            "{name}={}",
            values.as_ref()?.iter().map(u64::to_string).collect::<Vec<_>>().join(" or ")
        ))
    };
    let stated: Vec<_> = fields.iter().filter_map(stated).collect();
    format!("no layout is legal: dp x tp x cp x pp cannot make {} GPUs with {}", job.gpus, stated.join(", "))
}

fn rejections(census: &Census, unranked: u128, too_large: u128) -> Vec<Rejection> {
    let too_large = too_large.min(unranked);
    let by_rule = census.refusals.iter().map(|(rule, &count)| (rule.name(), count, rule.plain_statement()));
    let mut rejections: Vec<_> = by_rule
        .chain([
            ("memory", too_large, "does not fit in memory, with the headroom".to_owned()),
            (
                "slower",
                unranked - too_large,
                "is not faster than the ranked layouts, whether or not it fits".to_owned(),
            ),
        ])
        .filter(|&(_, count, _)| count > 0)
        .map(|(rule, count, reason)| Rejection { rule, count, reason })
        .collect();
    rejections.sort_by_key(|rejection| Reverse(rejection.count));
    rejections
}
