//! Local search and the exact programme in turn, each of which helps the other.
//!
//! A short search gives a plan good enough to prune with, and most small fleets are then solved in a few
//! milliseconds. The others get a long search and a second attempt at a proof, and then branching raises their bound
//! and gives better starts.

use super::anneal::{Schedule, anneal, rounded};
use super::bound::{Blend, Bound, branch};
use super::exact::exhaust;
use super::goal::{Goal, ROUNDING};
use super::metrics::Metric;
use super::plan::Found;
use super::problem::Problem;
use crate::cancel::{Cancel, Cancelled};
use crate::parallel;
use crate::search_budget::SearchBudget;

/// How hot the walks start, in turn. On random fleets no one heat was best, and a mix missed least.
const HEATS: [f64; 4] = [0.01, 0.03, 0.003, 0.09];
/// The heat of the last walk, which goes on from the best plan.
const POLISH: (f64, f64) = (0.002, 0.000_02);
/// How many relaxed plans are rounded to find each walk's start.
const BLENDS: usize = 4;
/// A plan that is this near to its bound is not worth branching for.
const NEAR: f64 = 0.01;
/// A quick search's plan that is further than this from its bound gets the long search after all.
const WIDE: f64 = 0.08;

/// The work of one search and one attempt at a proof.
#[derive(Clone, Copy)]
struct Round {
    bounding: u64,
    walks: u64,
    /// Of each walk. A step takes about half a microsecond.
    steps: u64,
    proving: u64,
    branching: u64,
    /// A walk ends once it is this near to the bound.
    near: f64,
}

impl Round {
    const SHORT: Self =
        Self { bounding: 1_000_000, walks: 2, steps: 1_200, proving: 2_000_000, branching: 0, near: 0.0 };

    /// Larger plans have more to choose, up to where a default search takes about a second.
    fn long(problem: &Problem, gpus: f64, effort: u64) -> Self {
        let size = (gpus as u64).clamp(64, 384);
        // Plans that keep up with playback have twice the groups, so their steps take twice as long.
        let keeps_up = problem.workflow.checks_units() && problem.goal.reads(&[Metric::TtffS]);
        Self {
            bounding: effort * size * 100_000,
            walks: 8 * effort.isqrt(),
            steps: effort.isqrt() * size * if keeps_up { 150 } else { 300 },
            proving: effort * 30_000_000,
            // Small plans have the widest gaps, and the time that their walks leave.
            branching: effort * (560 - size) * 1_000_000,
            near: 0.0,
        }
    }

    /// A fifth of the work of [`Self::long`]. A point of the podcast's frontier then costs up to 4% more.
    fn quick(problem: &Problem, gpus: f64) -> Self {
        let long = Self::long(problem, gpus, 1);
        Self {
            bounding: long.bounding / 4,
            walks: long.walks / 2,
            steps: long.steps / 3,
            proving: long.proving / 30,
            branching: long.branching / 8,
            near: NEAR,
        }
    }
}

/// A plan with a bound.
#[derive(Clone, Debug)]
pub struct Solved {
    pub best: Found,
    /// Equal to the plan's value if that is proved optimal, and infinite if no plan keeps the limits.
    pub lower_bound: f64,
}

impl Solved {
    pub fn new(best: Found, lower_bound: f64) -> Self {
        let is_met = best.score.is_feasible() && lower_bound >= best.score.value * (1.0 - 2.0 * ROUNDING);
        Self { lower_bound: if is_met { best.score.value } else { lower_bound }, best }
    }

    fn is_within(&self, gap: f64) -> bool {
        self.lower_bound.is_infinite()
            || (self.best.score.is_feasible() && self.lower_bound >= self.best.score.value * (1.0 - gap))
    }
}

/// A plan that was found in another way, with a bound.
pub fn bounded(problem: &Problem, best: Found, effort: u64, cancel: &Cancel) -> Result<Solved, Cancelled> {
    let work = &mut SearchBudget::new(Round::long(problem, 0.0, effort).bounding, cancel);
    Ok(Solved::new(best, Bound::new(problem, work)?.value))
}

/// A short search from `start`, which solves most small fleets, and from which the others go on.
pub fn begin(problem: &Problem, start: &Found, cancel: &Cancel) -> Result<Solved, Cancelled> {
    run(problem, start, Solved::new(start.clone(), 0.0), Round::SHORT, cancel)
}

/// How much more work a search gets.
#[derive(Clone, Copy)]
pub enum Effort {
    /// For one plan among many, which gets the long search only if a quick one leaves a wide gap.
    Quick,
    /// So many times the default.
    Full(u64),
}

/// The best plan found from `start`, and from what [`begin`] found.
pub fn finish(
    problem: &Problem,
    start: &Found,
    mut solved: Solved,
    effort: Effort,
    cancel: &Cancel,
) -> Result<Solved, Cancelled> {
    let gpus = solved.best.metrics.gpus;
    let rounds = match effort {
        Effort::Quick => vec![(Round::quick(problem, gpus), 0.0), (Round::long(problem, gpus, 1), WIDE)],
        Effort::Full(times) => vec![(Round::long(problem, gpus, times), 0.0)],
    };
    for (round, gap) in rounds {
        if !solved.is_within(gap) {
            solved = run(problem, start, solved, round, cancel)?;
        }
    }
    Ok(solved)
}

/// [`begin`], then [`finish`].
pub fn solve(problem: &Problem, start: &Found, effort: Effort, cancel: &Cancel) -> Result<Solved, Cancelled> {
    finish(problem, start, begin(problem, start, cancel)?, effort, cancel)
}

/// Of the plans that are as fast as `best`, a cheap one. Where the time rests on only some of the GPUs, as the
/// time to a first chunk does, a search for speed alone leaves any number of others in use.
pub fn economize(problem: &Problem, best: Found, cancel: &Cancel) -> Result<Found, Cancelled> {
    let rests_on_all =
        !problem.workflow.overlap && best.metrics.gpus >= problem.fleet.iter().sum::<u64>() as f64;
    let metric = match problem.goal.factors[..] {
        [Metric::TtffS] if !rests_on_all || best.metrics.ttff_s <= best.metrics.lag_s => Metric::TtffS,
        [Metric::TimeS] if !rests_on_all => Metric::TimeS,
        _ => return Ok(best),
    };
    let is_priced =
        problem.workflow.gpus.iter().zip(problem.fleet).all(|(gpu, &n)| n == 0 || gpu.price_per_hour > 0.0);
    let factors = if is_priced { vec![Metric::Cost] } else { vec![Metric::TimeS, Metric::Gpus] };
    let limits = problem.goal.limits.iter().copied().chain([(metric, best.metrics[metric])]).collect();
    let thrifty = problem.aiming_at(Goal { factors, limits });
    let Some(start) = thrifty.found(&best.allocation).filter(|start| start.score.is_feasible()) else {
        return Ok(best);
    };
    let long = Round::long(&thrifty, start.metrics.gpus, 1);
    let round = if start.metrics.gpus > 64.0 {
        Round { walks: 2, proving: Round::SHORT.proving, branching: 0, ..long }
    } else {
        Round::SHORT
    };
    let cheapest = run(&thrifty, &start, Solved::new(start.clone(), 0.0), round, cancel)?.best;
    Ok(problem.found(&cheapest.allocation).unwrap_or(best))
}

fn run(
    problem: &Problem,
    start: &Found,
    before: Solved,
    round: Round,
    cancel: &Cancel,
) -> Result<Solved, Cancelled> {
    let bound = Bound::new(problem, &mut SearchBudget::new(round.bounding, cancel))?;
    let nearest: Vec<&Blend> = bound.blends.iter().rev().take(BLENDS).collect();
    let best = walk(problem, start, before.best, &nearest, bound.value / (1.0 - round.near), round, cancel)?;
    let searched = Solved::new(best, bound.value.max(before.lower_bound));
    if searched.is_within(0.0) {
        return Ok(searched);
    }
    let Solved { best, lower_bound } =
        prove(problem, &bound, searched, &mut SearchBudget::new(round.proving, cancel))?;
    let enough = if best.score.is_feasible() { best.score.value * (1.0 - NEAR) } else { f64::INFINITY };
    if lower_bound >= enough || round.branching == 0 {
        return Ok(Solved::new(best, lower_bound));
    }
    let leaves = branch(bound, enough, &mut SearchBudget::new(round.branching, cancel))?;
    let nearest: Vec<&Blend> = leaves.iter().filter_map(|leaf| leaf.blends.last()).take(BLENDS).collect();
    let lower_bound = lower_bound.max(leaves[0].value);
    let round = Round { walks: round.walks / 2, steps: round.steps / 2, ..round };
    let best = walk(problem, start, best, &nearest, lower_bound / (1.0 - NEAR), round, cancel)?;
    Ok(Solved::new(best, lower_bound))
}

/// The best of `best` and the plans on some walks, which start from `blends` and end early at `enough`.
fn walk(
    problem: &Problem,
    start: &Found,
    mut best: Found,
    blends: &[&Blend],
    enough: f64,
    round: Round,
    cancel: &Cancel,
) -> Result<Found, Cancelled> {
    let enough = enough * (1.0 + ROUNDING);
    let walked = parallel::try_map((0..round.walks).zip(HEATS.into_iter().cycle()), |(walk, heat)| {
        let (mut from, seed) = (start.clone(), round.steps + walk);
        for (blend, draw) in blends.iter().zip(BLENDS as u64 * seed..) {
            from.improve(rounded(problem, blend, draw));
        }
        let schedule = Schedule { steps: round.steps, heat: (heat, 0.003 * heat.sqrt()), seed };
        anneal(problem, &from, schedule, enough, cancel)
    })?;
    for found in walked {
        best.improve(Some(found));
    }
    let schedule = Schedule { steps: round.steps * round.walks / 4, heat: POLISH, seed: 0 };
    anneal(problem, &best, schedule, enough, cancel)
}

/// Tries every plan that could be better, if the work allows.
pub fn prove(
    problem: &Problem,
    bound: &Bound,
    solved: Solved,
    work: &mut SearchBudget,
) -> Result<Solved, Cancelled> {
    let Solved { mut best, lower_bound } = solved;
    let ceiling = if best.score.is_feasible() { best.score.value * (1.0 - ROUNDING) } else { f64::INFINITY };
    let Some((cut, slack)) = bound.slack(&best.metrics, ceiling) else {
        return Ok(Solved::new(best, ceiling));
    };
    let Some(exhausted) = exhaust(problem, cut, slack, work)? else {
        return Ok(Solved::new(best, lower_bound));
    };
    best.improve(exhausted.best);
    Ok(Solved::new(best, lower_bound.max(exhausted.least.min(ceiling))))
}
