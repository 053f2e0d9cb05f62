//! Lower bounds on the bins, in time linear in the classes.
//!
//! A dual feasible function maps sizes so that whatever fitted in a bin still does, and so the mapped total over
//! the mapped capacity is a bound. These are the staircases of Fekete and Schepers (2001), each after the step
//! that ignores items below a threshold and counts as full those that leave less room than it. With no
//! staircase that is Martello and Toth's L2.

use super::instance::Instance;

/// The k-th staircase bites where about k items fill a bin. Further ones seldom add to the plain sum.
const STAIRCASES: u64 = 8;

/// The bound from totals alone: of size, of items, and of each budget.
pub fn by_totals(instance: &Instance) -> u32 {
    let size: u64 = instance.classes().map(|(size, count)| size * count).sum();
    let by_budget = instance.caps.iter().enumerate().filter(|&(_, &cap)| cap > 0.0).map(|(budget, cap)| {
        let footprint = |class| instance.budgets().of(class)[budget];
        let (mut total, mut over_half) = (0.0, 0);
        for (class, &count) in (0..).zip(&instance.counts) {
            total += footprint(class) * f64::from(count);
            over_half += if footprint(class) > cap / 2.0 { count } else { 0 };
        }
        // Shrunk by more than the sum can have been rounded.
        let safely = 1.0 - (instance.counts.len() + 4) as f64 * f64::EPSILON;
        over_half.max((total / cap * safely).ceil() as u32)
    });
    let by_size =
        size.div_ceil(instance.capacity.into()).max(instance.items().div_ceil(instance.max_items.into()));
    by_budget.fold(by_size as u32, u32::max)
}

/// The best bound from the sizes.
pub fn by_sizes(instance: &Instance) -> u32 {
    let capacity = u64::from(instance.capacity);
    let staircases = (1..=STAIRCASES).map(|k| {
        // In units of 1 / (k (k + 1)) of a bin.
        best_threshold(instance, k * (k + 1), |size| {
            let steps = size * (k + 1) / capacity;
            steps * if steps * capacity == size * (k + 1) { k } else { k + 1 }
        })
    });
    // Under a cap on items, counting each as one place is such a function too.
    let places = instance.limits_items().then(|| best_threshold(instance, instance.max_items.into(), |_| 1));
    staircases.chain(places).fold(best_threshold(instance, capacity, |size| size), u64::max) as u32
}

/// The bound of one function, whose value for a whole bin is `full`, at its best threshold.
fn best_threshold(instance: &Instance, full: u64, value: impl Fn(u64) -> u64) -> u64 {
    let capacity = u64::from(instance.capacity);
    let mut total: u64 = instance.classes().map(|(size, count)| value(size) * count).sum();
    let mut best = total;
    let mut large = instance.classes().take_while(|&(size, _)| 2 * size > capacity).peekable();
    for (threshold, count) in instance.classes().rev().take_while(|&(size, _)| 2 * size <= capacity) {
        while let Some((size, count)) = large.next_if(|&(size, _)| size + threshold > capacity) {
            total += (full - value(size)) * count;
        }
        best = best.max(total);
        total -= value(threshold) * count;
    }
    let over_half = instance.classes().filter(|&(size, _)| 2 * size > capacity).map(|(_, count)| count).sum();
    best.div_ceil(full).max(over_half)
}
