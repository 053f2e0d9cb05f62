//! Regrouping the samples of one round, or of a window of several, under hard limits.
//!
//! A round is one slot on each rank. Its ranks wait for each other, so a window costs the sum over its rounds.

use serde::Deserialize;

use crate::cancel::{Cancel, Cancelled};
use crate::partition::balancing::{Balanced, Layout, Problem, Solver, Timing};
use crate::partition::groups::Groups;
use crate::partition::packing::{Effort, Fault, Rules, pack};
use crate::search_budget::SearchBudget;

/// Refinement stops this near the bound. No cost model is as good as that.
const TOLERANCE: f64 = 1e-4;
/// What each refinement may take. It runs between two training steps.
const LEAST_WORK: u64 = 100_000;
const WORK_A_SAMPLE: u64 = 1000;

/// What makes one round better than another. Lower is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Objective {
    /// The largest load.
    Makespan,
    /// The mean of (load / mean load - 1)^2.
    Balance,
}

impl Objective {
    /// The score of the rounds of `ranks` slots that have these loads.
    pub fn score(self, loads: &[f64], ranks: usize) -> f64 {
        loads.chunks(ranks).map(|round| self.of_round(round)).sum()
    }

    fn of_round(self, loads: &[f64]) -> f64 {
        let largest = loads.iter().copied().fold(0.0, f64::max);
        if self == Self::Makespan || largest == 0.0 {
            return largest;
        }
        let shares = loads.iter().map(|load| load / largest);
        let mean = shares.clone().sum::<f64>() / loads.len() as f64;
        shares.map(|share| (share / mean - 1.0) * (share / mean - 1.0)).sum::<f64>() / loads.len() as f64
    }
}

/// The built-in algorithms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Algorithm {
    /// LPT alone.
    Lpt,
    /// LPT, and exchanges after it.
    Refined,
    /// As that, and it goes on to even out the slots that do not set the makespan.
    Even,
}

/// A valid assignment with no thought for cost, with no bin empty: bins are filled in the order of the samples if
/// that fits, and else packed tightly. There are at least as many samples as bins. Failing that, the fewest bins
/// that were found.
///
/// # Errors
/// If the work is cancelled.
pub fn unbalanced(problem: &Problem, cancel: &Cancel) -> Result<Result<Vec<u32>, u32>, Fault> {
    let mut bin_of = in_order(problem);
    let mut bins = bin_of.last().map_or(0, |last| last + 1);
    for effort in [Effort::Default, Effort::Brief, Effort::Thorough] {
        if bins as usize > problem.bins() {
            bins = pack(
                problem.tokens,
                &Rules::plain(problem.capacity, problem.budgets),
                effort,
                &mut bin_of,
                cancel,
            )?
            .bins;
        }
    }
    if bins as usize > problem.bins() {
        return Ok(Err(bins));
    }
    let mut groups = Groups::of(&bin_of, bins as usize);
    groups.split_to(problem.bins(), problem.tokens);
    Ok(Ok(groups.group_of(bin_of.len())))
}

fn in_order(problem: &Problem) -> Vec<u32> {
    let budgets = problem.budgets;
    let (mut bin, mut tokens, mut used) = (0, 0, vec![0.0; budgets.caps.len()]);
    let place = |(sample, &more): (u32, &u32)| {
        tokens += more;
        used.iter_mut().zip(budgets.of(sample)).for_each(|(used, more)| *used += more);
        if tokens > problem.capacity || used.iter().zip(budgets.caps).any(|(used, cap)| used > cap) {
            (bin, tokens) = (bin + 1, more);
            used.copy_from_slice(budgets.of(sample));
        }
        bin
    };
    (0..).zip(problem.tokens).map(place).collect()
}

/// The best regrouping that is found of the valid assignment `start`, with a bound on its score.
///
/// # Errors
/// If the work is cancelled.
pub fn regroup(
    problem: &Problem,
    ranks: usize,
    (objective, algorithm): (Objective, Algorithm),
    start: &[u32],
    cancel: &Cancel,
) -> Result<Balanced, Cancelled> {
    let solver = Solver::new(problem);
    let levels = solver.round_levels(ranks);
    let one_round = levels.len() == 1;
    let only_the_slowest = one_round && (objective, algorithm) == (Objective::Makespan, Algorithm::Refined);
    let window = Window { problem, solver: &solver, ranks, only_the_slowest, cancel };
    let bound = match objective {
        Objective::Makespan if one_round => solver.lower_bound(&[]),
        Objective::Makespan => solver.window_bound(ranks),
        Objective::Balance => 0.0,
    };
    let score = |layout: &Layout| objective.score(layout.loads(), ranks);

    // Where the costliest samples raise some rounds above the rest, the other slots of those rounds have time to
    // spare, and aiming each slot at its round's level puts that to use.
    let uneven = algorithm != Algorithm::Lpt && levels[0] > levels[levels.len() - 1] * (1.0 + TOLERANCE);
    let floor = levels[0] * TOLERANCE;
    let targets: Vec<f64> =
        levels.iter().flat_map(|&level| std::iter::repeat_n(level.max(floor), ranks)).collect();
    let aims: &[&[f64]] = if uneven { &[&targets, &[]] } else { &[&[]] };

    let mut best: Option<Layout> = None;
    for (aim, from_lpt) in
        [true, false].into_iter().flat_map(|from_lpt| aims.iter().map(move |&aim| (aim, from_lpt)))
    {
        if best.as_ref().is_some_and(|best| score(best) <= bound * (1.0 + TOLERANCE)) {
            break;
        }
        let Some(bin_of) = (if from_lpt { solver.lpt(aim, cancel)? } else { Some(start.to_vec()) }) else {
            continue;
        };
        let mut layout = solver.layout(&bin_of);
        if !one_round {
            layout.sort_slots();
        }
        if algorithm != Algorithm::Lpt {
            window.refine(&mut layout, aim, bound)?;
        }
        if algorithm != Algorithm::Lpt && objective == Objective::Makespan && !one_round {
            window.lower_rounds(&mut layout, bound)?;
        }
        if best.as_ref().is_none_or(|best| score(&layout) < score(best)) {
            best = Some(layout);
        }
    }
    // Sorting the slots into rounds can leave those less even than they came.
    let best = best.filter(|best| {
        objective == Objective::Makespan || score(best) <= objective.score(&problem.loads(start), ranks)
    });
    let bin_of = best.map_or_else(|| start.to_vec(), |best| best.bin_of());
    if objective == Objective::Makespan && algorithm != Algorithm::Lpt {
        if one_round {
            return Ok(solver.finish(bin_of, Timing::Speeds(&[]), bound, TOLERANCE));
        }
        let finished = solver.finish(bin_of, Timing::Rounds(ranks), bound, TOLERANCE);
        let mut layout = solver.layout(&finished.bin_of);
        layout.sort_slots();
        return Ok(Balanced { bin_of: layout.bin_of(), ..finished });
    }
    Ok(Balanced { lower_bound: bound.min(objective.score(&problem.loads(&bin_of), ranks)), bin_of })
}

struct Window<'a> {
    problem: &'a Problem<'a>,
    solver: &'a Solver<'a>,
    ranks: usize,
    only_the_slowest: bool,
    cancel: &'a Cancel,
}

impl Window<'_> {
    fn allowance(&self, samples: usize) -> SearchBudget<'_> {
        SearchBudget::new(LEAST_WORK + WORK_A_SAMPLE * samples as u64, self.cancel)
    }

    /// Takes each round's makespan as its slots' speed. An exchange then never lifts a slot above its round, and work
    /// flows from the slots that set a round's height to any that have time to spare.
    fn lower_rounds(&self, layout: &mut Layout, bound: f64) -> Result<(), Cancelled> {
        let work = &mut self.allowance(4 * self.problem.costs.len());
        let mut before = f64::INFINITY;
        loop {
            layout.sort_slots();
            let score = Objective::Makespan.score(layout.loads(), self.ranks);
            if score <= bound * (1.0 + TOLERANCE) || score >= before * (1.0 - TOLERANCE) || !work.remains()? {
                return Ok(());
            }
            before = score;
            let floor = score * f64::EPSILON;
            // Lower rounds count as a trifle later, so that filling a higher one to the brim is a gain too.
            let height =
                |round: usize| layout.loads()[round * self.ranks].max(floor) * (1.0 - 1e-9 * round as f64);
            let heights: Vec<f64> = (0..self.problem.slots).map(|slot| height(slot / self.ranks)).collect();
            layout.refine(0..self.problem.slots, &heights, bound / score * (1.0 + TOLERANCE), work)?;
        }
    }

    /// Refines all slots together, toward `targets` if there are any, and then each round by itself.
    fn refine(&self, layout: &mut Layout, targets: &[f64], bound: f64) -> Result<(), Cancelled> {
        let (slots, samples) = (self.problem.slots, self.problem.costs.len());
        let level = if !targets.is_empty() {
            1.0
        } else if self.only_the_slowest {
            bound
        } else {
            self.solver.round_levels(1)[slots - 1]
        };
        layout.refine(0..slots, targets, level * (1.0 + TOLERANCE), &mut self.allowance(samples))?;
        if slots > self.ranks {
            layout.sort_slots();
            for round in (0..slots).step_by(self.ranks).map(|first| first..first + self.ranks) {
                let mean = layout.loads()[round.clone()].iter().sum::<f64>() / self.ranks as f64;
                layout.refine(
                    round,
                    &[],
                    mean * (1.0 + TOLERANCE),
                    &mut self.allowance(samples * self.ranks / slots),
                )?;
            }
        }
        Ok(())
    }
}
