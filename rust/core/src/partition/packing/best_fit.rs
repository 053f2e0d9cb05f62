//! Best-fit decreasing (Johnson, 1973) on the histogram.
//!
//! Bins in a row that have the same room are filled together, so the cost is O(runs log runs), and the runs
//! number a few for each class. The bins' sizes are exactly those that placing the items one by one gives.

use std::collections::BTreeMap;

use super::instance::{Instance, Run, Solution};
use crate::cancel::{Cancel, Cancelled};

/// Bins in a row that are alike so far.
#[derive(Clone, Copy)]
struct Open {
    room: u32,
    first: u32,
    bins: u32,
    /// How many more items each may take.
    places: u32,
}

/// Keeps to `max_items`, and takes no notice of budgets.
pub fn best_fit_decreasing(instance: &Instance, cancel: &Cancel) -> Result<Solution, Cancelled> {
    let smallest = instance.sizes.last().copied().unwrap_or(1);
    let key = |room: u32, first: u32| u64::from(room) << 32 | u64::from(first);
    let mut by_room: BTreeMap<u64, Open> = BTreeMap::new();
    let mut solution = Solution::default();
    for (class, (&size, &count)) in (0..).zip(instance.sizes.iter().zip(&instance.counts)) {
        cancel.check()?;
        let mut left = count;
        while left > 0 {
            let tightest = by_room.range(key(size, 0)..).next().map(|(&key, _)| key);
            let mut open = tightest.and_then(|key| by_room.remove(&key)).unwrap_or_else(|| {
                let places = instance.max_items;
                let bins = left.div_ceil((instance.capacity / size).min(places));
                solution.bins += bins;
                Open { room: instance.capacity, first: solution.bins - bins, bins, places }
            });
            // A bin that takes an item is the tightest for the next one too, until it can take no more.
            let most = (open.room / size).min(open.places);
            while left > 0 && open.bins > 0 {
                let copies = most.min(left);
                let bins = open.bins.min(left / copies);
                solution.runs.push(Run { class, first: open.first, bins, copies });
                let filled =
                    Open { room: open.room - copies * size, bins, places: open.places - copies, ..open };
                if filled.room >= smallest && filled.places > 0 {
                    by_room.insert(key(filled.room, filled.first), filled);
                }
                left -= bins * copies;
                (open.first, open.bins) = (open.first + bins, open.bins - bins);
            }
            if open.bins > 0 {
                by_room.insert(key(open.room, open.first), open);
            }
        }
    }
    Ok(solution)
}
