//! Going on from a greedy packing toward the optimum, until it meets the bound or the work is spent.
//!
//! A short local search settles most small problems. The pattern programme then raises the bound, and settles
//! large ones, where a local search could only nibble. A longer local search takes what is left.

use super::greedy;
use super::instance::{Instance, Solution};
use super::local_search::remove_bins;
use super::pattern_lp::Relaxation;
use crate::cancel::{Cancel, Cancelled};
use crate::search_budget::SearchBudget;

// The work that each stage may take. `docs/performance/batches.md` has what they reach together.
const BRIEF_SEARCH: u64 = 1_000_000;
const SHORT_SEARCH: u64 = 20_000_000;
const PROGRAMME: u64 = 3_000_000_000;
const LONG_SEARCH: u64 = 200_000_000;

/// The best solution that a very short local search finds.
pub fn briefly(
    instance: &Instance,
    best: Solution,
    bound: u32,
    cancel: &Cancel,
) -> Result<Solution, Cancelled> {
    if best.bins == bound {
        Ok(best)
    } else {
        remove_bins(instance, &best, bound, &mut SearchBudget::new(BRIEF_SEARCH, cancel))
    }
}

/// The best solution found, and the best bound.
pub fn improve(
    instance: &Instance,
    mut best: Solution,
    mut bound: u32,
    cancel: &Cancel,
) -> Result<(Solution, u32), Cancelled> {
    if best.bins > bound {
        best = remove_bins(instance, &best, bound, &mut SearchBudget::new(SHORT_SEARCH, cancel))?;
    }
    if best.bins > bound {
        let work = &mut SearchBudget::new(PROGRAMME, cancel);
        let relaxation = Relaxation::solve(instance, work)?;
        bound = bound.max(relaxation.lower_bound(instance, work));
        if instance.budgets().is_empty() {
            best = dive(instance, relaxation, best, bound, work, cancel)?;
        }
    }
    if best.bins > bound {
        best = remove_bins(instance, &best, bound, &mut SearchBudget::new(LONG_SEARCH, cancel))?;
    }
    Ok((best, bound))
}

/// Fixes the bins that the programme is surest of and solves it again for the rest, trying a greedy finish at
/// each step.
fn dive(
    instance: &Instance,
    mut relaxation: Relaxation,
    mut best: Solution,
    bound: u32,
    work: &mut SearchBudget,
    cancel: &Cancel,
) -> Result<Solution, Cancelled> {
    let (mut rest, mut fixed, mut fixed_bins) = (instance.clone(), Vec::new(), 0);
    // It goes on while the programme, give or take its rounding, still promises a bin fewer.
    while best.bins > bound && f64::from(fixed_bins) + relaxation.bins() <= f64::from(best.bins) - 0.99 {
        let taken = relaxation.take_bins(&mut rest);
        fixed_bins += taken.iter().map(|pattern| pattern.bins).sum::<u32>();
        fixed.extend(taken);
        let finish = greedy(&rest, cancel)?;
        if fixed_bins + finish.bins < best.bins {
            best = Solution::new([fixed.clone(), finish.patterns()].concat());
        }
        if finish.bins <= 1 || best.bins == bound || !work.remains()? {
            break;
        }
        relaxation = Relaxation::solve(&rest, work)?;
    }
    Ok(best)
}
