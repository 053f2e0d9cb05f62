//! What is to be balanced, and under which limits.

use super::item::{Item, sort_by_rank};
use crate::partition::budgets::Budgets;

/// Items with costs, to go into slots that work side by side. A slot has one bin or more, and limits hold for
/// each bin. Bins are numbered slot by slot.
#[derive(Clone, Copy, Debug)]
pub struct Problem<'a> {
    /// Finite and not negative.
    pub costs: &'a [f64],
    /// Of each item, none above `capacity`. Empty if there is no cap.
    pub tokens: &'a [u32],
    /// The most tokens in a bin.
    pub capacity: u32,
    /// The other limits on a bin.
    pub budgets: Budgets<'a>,
    /// The fewest items in a bin.
    pub min_items: usize,
    /// The most.
    pub max_items: usize,
    /// What a bin adds for each number of unused tokens, from 0 to `capacity`. Empty if that is nothing.
    pub padding: &'a [f64],
    /// The number of slots.
    pub slots: usize,
    /// The bins in each.
    pub bins_per_slot: usize,
}

/// How long slots with given loads take.
#[derive(Clone, Copy, Debug)]
pub enum Timing<'a> {
    /// All work side by side. There is a speed for every slot, or none.
    Speeds(&'a [f64]),
    /// They work in rounds of this many, one round after another, and the heaviest share a round.
    Rounds(usize),
}

impl Timing<'_> {
    /// The time until the last has finished.
    pub fn of(self, loads: &[f64]) -> f64 {
        match self {
            Self::Speeds(_) => {
                loads.iter().enumerate().map(|(slot, load)| load / self.speed(slot)).fold(0.0, f64::max)
            }
            Self::Rounds(ranks) => {
                let mut falling = loads.to_vec();
                falling.sort_unstable_by(|a, b| b.total_cmp(a));
                falling.iter().step_by(ranks).sum()
            }
        }
    }

    pub(super) fn speed(self, slot: usize) -> f64 {
        match self {
            Self::Speeds(speeds) => speeds.get(slot).copied().unwrap_or(1.0),
            Self::Rounds(_) => 1.0,
        }
    }
}

impl<'a> Problem<'a> {
    /// One bin a slot and no limits, except that no slot is empty unless one has to be.
    pub fn new(costs: &'a [f64], slots: usize) -> Self {
        Self {
            costs,
            tokens: &[],
            capacity: u32::MAX,
            budgets: Budgets::default(),
            min_items: (costs.len() >= slots).into(),
            max_items: usize::MAX,
            padding: &[],
            slots,
            bins_per_slot: 1,
        }
    }

    /// The number of bins.
    pub fn bins(&self) -> usize {
        self.slots * self.bins_per_slot
    }

    /// The bins of one slot.
    pub fn bins_of(&self, slot: usize) -> std::ops::Range<usize> {
        slot * self.bins_per_slot..(slot + 1) * self.bins_per_slot
    }

    /// What a bin adds for the room that `tokens` leave.
    pub(super) fn padding_cost(&self, tokens: u32) -> f64 {
        self.padding.get((self.capacity - tokens) as usize).copied().unwrap_or(0.0)
    }

    /// The items in the order of [`Item::rank`].
    pub(super) fn falling(&self) -> Vec<Item> {
        // Adding zero turns -0 into 0, whose bits sort first.
        let item =
            |(id, cost): (u32, &f64)| Item { cost: cost + 0.0, tokens: self.tokens_of(id as usize), id };
        let mut items: Vec<Item> = (0..).zip(self.costs).map(item).collect();
        sort_by_rank(&mut items);
        items
    }

    fn tokens_of(&self, item: usize) -> u32 {
        self.tokens.get(item).copied().unwrap_or(0)
    }

    /// The load of each slot under a valid assignment. Costs are summed in the order of the items.
    pub fn loads(&self, bin_of: &[u32]) -> Vec<f64> {
        let mut bins = vec![(0.0, 0); self.bins()];
        for (item, (&bin, cost)) in bin_of.iter().zip(self.costs).enumerate() {
            bins[bin as usize].0 += cost;
            bins[bin as usize].1 += self.tokens_of(item);
        }
        let load =
            |slot: &[(f64, u32)]| slot.iter().map(|&(cost, tokens)| cost + self.padding_cost(tokens)).sum();
        bins.chunks(self.bins_per_slot).map(load).collect()
    }
}
