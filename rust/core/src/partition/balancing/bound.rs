//! What no assignment can beat.

use super::item::Item;
use super::problem::Problem;

/// The least that all slots carry together, padding included.
pub fn total_load(problem: &Problem) -> f64 {
    let costs: f64 = problem.costs.iter().sum();
    if problem.padding.is_empty() {
        return costs;
    }
    let tokens: u64 = problem.tokens.iter().copied().map(u64::from).sum();
    let unused = (problem.bins() as u64 * u64::from(problem.capacity)).saturating_sub(tokens);
    // No bin has more room than all of them have.
    let rates = (1..=unused as usize).zip(&problem.padding[1..]).map(|(tokens, cost)| cost / tokens as f64);
    costs + unused as f64 * rates.reduce(f64::min).unwrap_or(0.0)
}

/// A bound on the latest finish. `speeds` has one for every slot, or is empty.
pub fn makespan(problem: &Problem, falling: &[Item], speeds: &[f64]) -> f64 {
    let total = total_load(problem);
    let cost_of = |items: &[Item]| items.iter().map(|item| item.cost).sum::<f64>();
    if !speeds.is_empty() {
        // The k costliest items can at best have the k fastest slots to themselves.
        let mut fastest = speeds.to_vec();
        fastest.sort_by(|a, b| b.total_cmp(a));
        let (mut cost, mut speed, mut bound) = (0.0, 0.0, total / speeds.iter().sum::<f64>());
        for (item, one) in falling.iter().zip(&fastest) {
            (cost, speed) = (cost + item.cost, speed + one);
            bound = bound.max(cost / speed);
        }
        let slowest_share = cost_of(&falling[falling.len() - problem.min_items..]);
        return bound.max(slowest_share / fastest[fastest.len() - 1]);
    }

    let whole =
        problem.padding.is_empty() && total < 9e15 && problem.costs.iter().all(|&c| c <= c as u64 as f64);
    let mean = if whole {
        (total as u64).div_ceil(problem.slots as u64) as f64
    } else {
        total / problem.slots as f64
    };
    // The costliest item shares its slot with at least the cheapest ones.
    let companions = (problem.min_items * problem.bins_per_slot).saturating_sub(1);
    let costliest =
        falling.first().map_or(0.0, |item| item.cost + cost_of(&falling[falling.len() - companions..]));
    // Of the k * slots + 1 costliest items, some slot has k + 1.
    let crowded = (1..=8).filter_map(|k| falling.get(k * problem.slots - k..=k * problem.slots)).map(cost_of);
    crowded.fold(mean.max(costliest), f64::max)
}

/// A bound on the sum of the makespans of rounds of `ranks` slots.
///
/// Costly items may share a slot, so one sets the height of a round only once it and those above it are more than
/// the rounds before can hold.
pub fn window(problem: &Problem, falling: &[Item], ranks: usize) -> f64 {
    let (round_bins, capacity) = ((ranks * problem.bins_per_slot) as u64, u64::from(problem.capacity));
    let (mut tokens, mut over_half, mut rounds, mut heights) = (0, 0, 0, 0.0);
    for (at, item) in falling.iter().enumerate() {
        tokens += u64::from(item.tokens);
        over_half += u64::from(2 * u64::from(item.tokens) > capacity);
        // The items after this one are too few for the bins that those so far leave empty.
        let opened = (problem.bins() * problem.min_items.min(1)).saturating_sub(falling.len() - at - 1);
        if tokens.div_ceil(capacity).max(over_half).max(opened as u64).max(1) > rounds * round_bins {
            (rounds, heights) = (rounds + 1, heights + item.cost);
        }
    }
    heights.max(total_load(problem) / ranks as f64)
}

/// The load of each round of `ranks` slots if the costliest items had a slot each and other work could be poured: a
/// round is as high as its costliest item, and the rest share one level.
pub fn round_levels(problem: &Problem, falling: &[Item], ranks: usize) -> Vec<f64> {
    let mut rest = total_load(problem) / ranks as f64;
    let level = |(round, left): (usize, usize)| {
        let level = falling.get(round * ranks).map_or(0.0, |item| item.cost).max(rest / left as f64);
        rest = (rest - level).max(0.0);
        level
    };
    (1..=problem.slots / ranks).rev().enumerate().map(level).collect()
}
