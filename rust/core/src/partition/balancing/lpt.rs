//! Longest processing time first (Graham, 1969): each item, by falling cost, goes to the least loaded slot that
//! admits it. Ties go to the bin with least room, then to the first. Every bin gets one item before any gets two.
//!
//! The cost is O(items log slots). With a padding cost every bin is tried for every item.

use std::collections::BinaryHeap;

use super::problem::{Item, Problem};
use crate::cancel::{Cancel, Cancelled};

/// A tournament tree, whose root is the least of its keys. Unlike a heap it has no branch to mispredict.
struct Tournament(Vec<u128>);

impl Tournament {
    const ABSENT: u128 = u128::MAX;

    fn new(slots: usize) -> Self {
        Self(vec![Self::ABSENT; 2 * slots])
    }

    fn set(&mut self, slot: usize, mut key: u128) {
        let mut node = self.0.len() / 2 + slot;
        while node > 1 {
            self.0[node] = key;
            key = key.min(self.0[node ^ 1]);
            node /= 2;
        }
        self.0[1] = key;
    }

    fn enter(&mut self, slot: usize, load: f64, room: u32) {
        // These bits sort as the numbers do, negative ones too.
        let bits = load.to_bits() ^ ((load.to_bits() >> 63).wrapping_neg() | 1 << 63);
        self.set(slot, u128::from(bits) << 64 | u128::from(room) << 32 | slot as u128);
    }

    fn first(&self) -> Option<usize> {
        (self.0[1] != Self::ABSENT).then_some(self.0[1] as u32 as usize)
    }
}

struct Filling<'a> {
    problem: &'a Problem<'a>,
    loads: Vec<f64>,
    rooms: Vec<u32>,
    counts: Vec<usize>,
    /// For each bin in turn, what it has used of each budget.
    used: Vec<f64>,
    /// How many more items there are than it takes to bring every bin up to `min_items`.
    surplus: usize,
    /// How many bins are still to be given a first item.
    unopened: usize,
    bin_of: Vec<u32>,
}

/// The bin of each item, or none if an item fits nowhere. Slots start from `loads`.
pub fn lpt(
    problem: &Problem,
    falling: &[Item],
    loads: Vec<f64>,
    cancel: &Cancel,
) -> Result<Option<Vec<u32>>, Cancelled> {
    let bins = problem.bins();
    let mut filling = Filling {
        problem,
        loads,
        rooms: vec![problem.capacity; bins],
        counts: vec![0; bins],
        used: vec![0.0; bins * problem.budgets.caps.len()],
        surplus: falling.len() - bins * problem.min_items,
        unopened: bins * problem.min_items.min(1),
        bin_of: vec![0; falling.len()],
    };
    let placed = if problem.padding.is_empty() {
        let (openers, others) = falling.split_at(filling.unopened);
        filling.by_least_load(openers, cancel)? && filling.by_least_load(others, cancel)?
    } else {
        filling.by_trial(falling, cancel)?
    };
    Ok(placed.then_some(filling.bin_of))
}

impl Filling<'_> {
    fn takes_more(&self, bin: usize) -> bool {
        let count = self.counts[bin];
        if self.unopened > 0 {
            return count == 0;
        }
        count < self.problem.min_items || count < self.problem.max_items && self.surplus > 0
    }

    fn admits(&self, bin: usize, item: &Item) -> bool {
        let budgets = self.problem.budgets;
        let after = self.used[bin * budgets.caps.len()..]
            .iter()
            .zip(budgets.of(item.id))
            .map(|(used, more)| used + more);
        item.tokens <= self.rooms[bin]
            && self.takes_more(bin)
            && after.zip(budgets.caps).all(|(used, &cap)| used <= cap)
    }

    fn place(&mut self, bin: usize, item: &Item) {
        let budgets = self.problem.budgets;
        let used = self.used[bin * budgets.caps.len()..].iter_mut();
        used.zip(budgets.of(item.id)).for_each(|(used, more)| *used += more);
        self.surplus -= usize::from(self.counts[bin] >= self.problem.min_items);
        self.unopened = self.unopened.saturating_sub(1);
        self.rooms[bin] -= item.tokens;
        self.counts[bin] += 1;
        self.bin_of[item.id as usize] = bin as u32;
    }

    /// The most room in a bin of this slot that can take another item.
    fn room(&self, slot: usize) -> Option<u32> {
        self.problem.bins_of(slot).filter(|&bin| self.takes_more(bin)).map(|bin| self.rooms[bin]).max()
    }

    fn enter(&self, ready: &mut Tournament, slot: usize) {
        match self.room(slot) {
            Some(room) => ready.enter(slot, self.loads[slot], room),
            None => ready.set(slot, Tournament::ABSENT),
        }
    }

    fn by_least_load(&mut self, items: &[Item], cancel: &Cancel) -> Result<bool, Cancelled> {
        let mut ready = Tournament::new(self.problem.slots);
        (0..self.problem.slots).for_each(|slot| self.enter(&mut ready, slot));
        // Slots that an item was too long for wait, by their room, until one comes that they could take.
        let mut waiting: BinaryHeap<(u32, usize)> = BinaryHeap::new();
        for item in items {
            cancel.check()?;
            while let Some(&(_, slot)) = waiting.peek().filter(|&&(room, _)| room >= item.tokens) {
                waiting.pop();
                self.enter(&mut ready, slot);
            }
            loop {
                let Some(slot) = ready.first() else { return Ok(false) };
                let admitting = self.problem.bins_of(slot).filter(|&bin| self.admits(bin, item));
                if let Some(bin) = admitting.min_by_key(|&bin| self.rooms[bin]) {
                    self.place(bin, item);
                    self.loads[slot] += item.cost;
                    self.enter(&mut ready, slot);
                    break;
                }
                ready.set(slot, Tournament::ABSENT);
                waiting.extend(self.room(slot).map(|room| (room, slot)));
            }
        }
        Ok(true)
    }

    /// An item displaces padding, and so may even lighten a slot. It goes where the sum of squared loads ends
    /// least, which without padding is the least loaded slot.
    fn by_trial(&mut self, items: &[Item], cancel: &Cancel) -> Result<bool, Cancelled> {
        let problem = self.problem;
        self.loads
            .iter_mut()
            .for_each(|load| *load += problem.padding_cost(0) * problem.bins_per_slot as f64);
        for item in items {
            cancel.check()?;
            let trial = |bin: usize| {
                let room = self.rooms[bin] as usize;
                let more = item.cost + problem.padding[room - item.tokens as usize] - problem.padding[room];
                ((more * (2.0 * self.loads[bin / problem.bins_per_slot] + more), room), bin, more)
            };
            let trials = (0..problem.bins()).filter(|&bin| self.admits(bin, item)).map(trial);
            let Some((_, bin, more)) = trials.reduce(|best, next| if next.0 < best.0 { next } else { best })
            else {
                return Ok(false);
            };
            self.place(bin, item);
            self.loads[bin / problem.bins_per_slot] += more;
        }
        Ok(true)
    }
}
