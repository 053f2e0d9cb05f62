//! Longest processing time first (Graham, 1969): each item, by falling cost, goes to the least loaded slot that
//! admits it. Ties go to the bin with least room, then to the first. Every bin gets one item before any gets two.
//!
//! The cost is O(items log bins). With a padding cost every bin is tried for every item, unless those are too many.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use super::item::Item;
use super::problem::Problem;
use crate::cancel::{Cancel, Cancelled};

/// Past this many pairs of an item and a bin, padding is left to the exchanges that follow.
const MOST_TRIALS: usize = 1 << 26;
/// A slot with no more bins than this is scanned sooner than they are kept in order.
const FEW_BINS: usize = 16;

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
        self.set(slot, u128::from(sortable(load)) << 64 | u128::from(room) << 32 | slot as u128);
    }

    fn first(&self) -> Option<usize> {
        (self.0[1] != Self::ABSENT).then_some(self.0[1] as u32 as usize)
    }
}

/// Bits that sort as the numbers do, negative ones too.
fn sortable(load: f64) -> u64 {
    load.to_bits() ^ ((load.to_bits() >> 63).wrapping_neg() | 1 << 63)
}

struct Filling<'a> {
    problem: &'a Problem<'a>,
    loads: Vec<f64>,
    rooms: Vec<u32>,
    /// Where slots have many bins: for each slot, the room and the number of those that may take more.
    by_room: Vec<BTreeSet<(u32, usize)>>,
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
    let mut state = Filling::new(problem, loads);
    let placed = if problem.padding.is_empty() || falling.len() * problem.bins() > MOST_TRIALS {
        let (openers, others) = falling.split_at(state.unopened);
        let opened = state.by_least_load(openers, cancel)?;
        let dealt = state.deal_while_free(others, cancel)?;
        opened && state.by_least_load(&others[dealt..], cancel)?
    } else {
        state.by_trial(falling, cancel)?
    };
    Ok(placed.then_some(state.bin_of))
}

/// For slots of one bin and of unequal speed: each item goes to the slot that would finish it first (Gonzalez, Ibarra
/// and Sahni, 1977).
pub fn earliest_finish(
    problem: &Problem,
    falling: &[Item],
    speeds: &[f64],
    cancel: &Cancel,
) -> Result<Option<Vec<u32>>, Cancelled> {
    let mut state = Filling::new(problem, vec![0.0; problem.slots]);
    let mut by_speed: Vec<usize> = (0..problem.slots).collect();
    by_speed.sort_by(|&a, &b| speeds[a].total_cmp(&speeds[b]));
    let (openers, others) = falling.split_at(state.unopened);
    for items in [openers, others] {
        // Of the slots of one speed, only the least loaded can be first.
        let entry = |&slot: &usize| Reverse((state.loads[slot].to_bits(), slot));
        let alike = by_speed.chunk_by(|&a, &b| speeds[a].total_cmp(&speeds[b]).is_eq());
        let mut heaps: Vec<BinaryHeap<_>> = alike.map(|slots| slots.iter().map(entry).collect()).collect();
        for item in items {
            cancel.check()?;
            let offers = heaps.iter_mut().filter_map(|heap| {
                while !state.takes_more(heap.peek()?.0.1) {
                    heap.pop();
                }
                let slot = heap.peek()?.0.1;
                Some((((state.loads[slot] + item.cost) / speeds[slot]).to_bits(), slot, heap))
            });
            let Some((_, slot, heap)) = offers.min_by_key(|offer| (offer.0, offer.1)) else {
                return Ok(None);
            };
            state.place(slot, item);
            state.loads[slot] += item.cost;
            if let Some(mut least) = heap.peek_mut() {
                least.0.0 = state.loads[slot].to_bits();
            }
        }
    }
    Ok(Some(state.bin_of))
}

impl<'a> Filling<'a> {
    fn new(problem: &'a Problem<'a>, loads: Vec<f64>) -> Self {
        let (bins, items) = (problem.bins(), problem.costs.len());
        Self {
            problem,
            loads,
            rooms: vec![problem.capacity; bins],
            by_room: Vec::new(),
            counts: vec![0; bins],
            used: vec![0.0; bins * problem.budgets.caps.len()],
            surplus: items - bins * problem.min_items,
            unopened: bins * problem.min_items.min(1),
            bin_of: vec![0; items],
        }
    }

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
        if let Some(bins) = self.by_room.get(slot) {
            return bins.iter().rev().find(|&&(_, bin)| self.takes_more(bin)).map(|&(room, _)| room);
        }
        self.problem.bins_of(slot).filter(|&bin| self.takes_more(bin)).map(|bin| self.rooms[bin]).max()
    }

    /// Puts an item into the tightest bin of this slot that admits it, if any does.
    fn place_in(&mut self, slot: usize, item: &Item) -> bool {
        let Some(bins) = self.by_room.get(slot) else {
            let admitting = self.problem.bins_of(slot).filter(|&bin| self.admits(bin, item));
            return admitting.min_by_key(|&bin| self.rooms[bin]).map(|bin| self.place(bin, item)).is_some();
        };
        let Some(&(room, bin)) = bins.range((item.tokens, 0)..).find(|&&(_, bin)| self.admits(bin, item))
        else {
            return false;
        };
        self.place(bin, item);
        self.by_room[slot].remove(&(room, bin));
        if self.takes_more(bin) {
            self.by_room[slot].insert((self.rooms[bin], bin));
        }
        true
    }

    fn enter(&self, ready: &mut Tournament, slot: usize) {
        match self.room(slot) {
            Some(room) => ready.enter(slot, self.loads[slot], room),
            None => ready.set(slot, Tournament::ABSENT),
        }
    }

    /// What [`Self::by_least_load`] would do, for as long as no limit can come into play, and several times faster.
    /// Returns how many items that was.
    ///
    /// The slots are sorted, and take an item each for as long as the next is still lighter than those that just
    /// took one. Once costs are near each other, that is nearly all of them.
    fn deal_while_free(&mut self, items: &[Item], cancel: &Cancel) -> Result<usize, Cancelled> {
        let problem = self.problem;
        if !problem.tokens.is_empty() || !problem.budgets.is_empty() || problem.bins_per_slot > 1 {
            return Ok(0);
        }
        let mut rising: Vec<(u64, u32)> = self.loads.iter().map(|&load| sortable(load)).zip(0..).collect();
        let (mut dealt, mut laps) = (0, 0);
        // Where laps stay short, as they do for costs of zero, the tree is faster after all.
        while dealt < items.len() && laps <= 16 + 4 * dealt / problem.slots {
            laps += 1;
            cancel.check()?;
            rising.sort_unstable_by_key(|&(load, slot)| u128::from(load) << 64 | u128::from(slot));
            let mut lightest = (u64::MAX, 0);
            for (entry, item) in rising.iter_mut().zip(&items[dealt..]) {
                let slot = entry.1 as usize;
                if *entry > lightest {
                    break;
                }
                if !self.takes_more(slot) {
                    return Ok(dealt);
                }
                self.place(slot, item);
                self.loads[slot] += item.cost;
                entry.0 = sortable(self.loads[slot]);
                lightest = lightest.min(*entry);
                dealt += 1;
            }
        }
        Ok(dealt)
    }

    fn by_least_load(&mut self, items: &[Item], cancel: &Cancel) -> Result<bool, Cancelled> {
        if self.problem.bins_per_slot > FEW_BINS {
            let open = |slot| self.problem.bins_of(slot).filter(|&bin| self.takes_more(bin));
            let by_room = |slot| open(slot).map(|bin| (self.rooms[bin], bin)).collect();
            self.by_room = (0..self.problem.slots).map(by_room).collect();
        }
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
                if self.place_in(slot, item) {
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
