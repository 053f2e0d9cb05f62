//! The search for the fastest layouts that fit.
//!
//! It is exact: the result is what pricing every layout of the grid would give.

mod baseline;
mod goals;
mod shortfall;
mod space;
#[cfg(test)]
mod tests;
mod walk;

use serde::Serialize;

use self::goals::{Fastest, Smallest};
pub use self::shortfall::Remedy;
pub use self::space::Choices;
use self::space::{Census, allows};
use self::walk::Walk;
use super::estimate::{Estimate, Outlook};
use super::job::Job;
use super::layout::{Degrees, Recompute};
use super::placement::GivenCounts;
use super::refusal::Illegal;
use crate::cancel::{Cancel, Cancelled};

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

/// What a search found.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "outcome", rename_all = "lowercase")]
pub enum Outcome {
    /// Something fits.
    Ranked {
        /// The fastest layouts, best first.
        candidates: Vec<Estimate>,
        /// The rule of thumb's layout, if it finds one.
        baseline: Option<Box<Estimate>>,
        /// How many layouts the framework accepts.
        legal: u128,
        /// What became of the rest, most common first.
        rejected: Vec<Rejection>,
    },
    /// There are legal layouts, but none fits.
    Infeasible {
        /// The one that needs least memory.
        nearest: Box<Estimate>,
        /// Cluster sizes that would do.
        #[serde(flatten)]
        remedy: Remedy,
    },
}

/// Why a search has no outcome.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SearchError {
    /// No layout is legal.
    #[error(transparent)]
    Illegal(#[from] Illegal),
    /// It was stopped.
    #[error(transparent)]
    Cancelled(#[from] Cancelled),
}

/// Ranks the `top` fastest layouts that fit, among those that `choices` allows.
///
/// # Errors
/// If no layout is legal, naming the rule that stopped those that came closest; or if cancelled.
pub fn search(
    job: &Job,
    outlook: &Outlook,
    choices: &Choices,
    top: usize,
    cancel: &Cancel,
) -> Result<Outcome, SearchError> {
    let choices = &settled(job, choices)?;
    let estimate = |degrees| Estimate::new(job, outlook, degrees, &choices.counts);
    let scouted =
        Walk::run(job, &promising(choices), Fastest::new(top.max(1), job.gpu.memory_bytes), cancel)?.goal;
    let walk = Walk::run(job, choices, scouted, cancel)?;
    if walk.goal.ranked.is_empty() {
        let Some((_, nearest)) = Walk::run(job, choices, Smallest::default(), cancel)?.goal.0 else {
            return Err(nothing_legal(job, choices, &walk.census).into());
        };
        return Ok(Outcome::Infeasible {
            nearest: estimate(nearest).into(),
            remedy: shortfall::remedy(job, choices, cancel)?,
        });
    }
    let baseline = baseline::rule_of_thumb(job)
        .map(|degrees| Estimate::new(job, outlook, degrees, &GivenCounts::default()));
    Ok(Outcome::Ranked {
        candidates: walk.goal.ranked.iter().map(|&(_, _, degrees)| estimate(degrees)).collect(),
        baseline: baseline.map(Box::new),
        legal: walk.census.legal,
        rejected: rejections(&walk),
    })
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
    let Some((pp, vpp)) = choices.counts.shape() else { return Ok(choices) };
    if !allows(choices.pp.as_ref(), pp) || !allows(choices.vpp.as_ref(), vpp) {
        return Err(Illegal(format!(
            "the given counts are [chunk][stage] for pp={pp} and vpp={vpp}, which pp and vpp exclude"
        )));
    }
    (choices.pp, choices.vpp) = (Some(vec![pp]), Some(vec![vpp]));
    let kinds = choices.recompute.take().unwrap_or(Recompute::ALL.to_vec());
    let verdict = |&recompute: &Recompute| {
        choices.counts.check(job, &Degrees { pp, vpp, recompute, ..Degrees::SINGLE })
    };
    let legal: Vec<_> = kinds.iter().copied().filter(|kind| verdict(kind).is_ok()).collect();
    if legal.is_empty() {
        let likeliest =
            kinds.iter().find(|&&kind| Some(kind == Recompute::Full) == choices.counts.recomputes());
        likeliest.or(kinds.first()).map_or(Ok(()), verdict)?;
    }
    Ok(Choices { recompute: Some(legal), ..choices })
}

fn nothing_legal(job: &Job, choices: &Choices, census: &Census) -> Illegal {
    if let Some((_, rule, example)) = &census.furthest {
        return Illegal(format!("no layout is legal on {} GPUs: {}", job.gpus, rule.broken_by(job, example)));
    }
    let fields = [("dp", &choices.dp), ("tp", &choices.tp), ("cp", &choices.cp), ("pp", &choices.pp)];
    let stated = |(name, values): &(&str, &Option<Vec<u64>>)| {
        Some(format!(
            "{name}={}",
            values.as_ref()?.iter().map(u64::to_string).collect::<Vec<_>>().join(" or ")
        ))
    };
    let stated: Vec<_> = fields.iter().filter_map(stated).collect();
    Illegal(format!(
        "no layout is legal: dp x tp x cp x pp cannot make {} GPUs with {}",
        job.gpus,
        stated.join(", ")
    ))
}

fn rejections(walk: &Walk<Fastest>) -> Vec<Rejection> {
    let slower = walk.census.legal - walk.too_large - walk.goal.ranked.len() as u128;
    let by_rule =
        walk.census.refusals.iter().map(|(rule, &count)| (rule.name(), count, rule.plain_statement()));
    let mut rejections: Vec<_> = by_rule
        .chain([
            ("memory", walk.too_large, "does not fit in the GPU's memory".to_owned()),
            ("slower", slower, "cannot be faster than the ranked layouts, whether or not it fits".to_owned()),
        ])
        .filter(|&(_, count, _)| count > 0)
        .map(|(rule, count, reason)| Rejection { rule, count, reason })
        .collect();
    rejections.sort_by_key(|rejection| std::cmp::Reverse(rejection.count));
    rejections
}
