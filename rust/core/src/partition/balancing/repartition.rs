//! Dealing two nearly full bins afresh.
//!
//! When there is almost no room, hardly any small exchange fits. So the two bins are pooled and dealt by falling
//! cost, each item to the side that finishes sooner. A subset-sum table of the items still to come rules out any
//! choice after which the two could not both fit. The method is the repair step of hyper-parallel's planner.

use super::assignment::Bin;
use super::exchange::Pair;
use super::item::Item;
use crate::search_budget::SearchBudget;

/// 8 MiB.
const MOST_WORDS: usize = 1 << 20;

/// For each item, the sums of tokens that it and those after it can make, as bits.
struct Sums {
    words: usize,
    bits: Vec<u64>,
}

impl Sums {
    fn new(items: &[Item], words: usize) -> Self {
        let mut bits = vec![0; words * (items.len() + 1)];
        bits[words * items.len()] = 1;
        for (at, item) in items.iter().enumerate().rev() {
            let (with, without) = bits[at * words..][..2 * words].split_at_mut(words);
            with.copy_from_slice(without);
            let (whole, part) = (item.tokens as usize / 64, item.tokens % 64);
            with[whole..].iter_mut().zip(&*without).for_each(|(word, from)| *word |= from << part);
            with[whole + 1..]
                .iter_mut()
                .zip(&*without)
                .for_each(|(word, from)| *word |= from >> 1 >> (63 - part));
        }
        Self { words, bits }
    }

    /// Whether the items from `first` on can make any sum from `least` to `most`.
    fn reach(&self, first: usize, least: u32, most: u32) -> bool {
        let (from, to) = (least as usize / 64, most as usize / 64);
        (from..=to).any(|word| {
            let low = if word == from { u64::MAX << (least % 64) } else { u64::MAX };
            let high = if word == to { u64::MAX >> (63 - most % 64) } else { u64::MAX };
            self.bits[first * self.words + word] & low & high != 0
        })
    }
}

impl Pair<'_> {
    /// The two bins dealt afresh, if that helps.
    pub fn repartition(&self, work: &mut SearchBudget) -> Option<[Bin; 2]> {
        let (problem, sides) = (self.problem, [self.late, self.early]);
        let mut pool = [self.late.bin.items(), self.early.bin.items()].concat();
        let (capacity, words) = (problem.capacity, problem.capacity as usize / 64 + 1);
        // The first side has to end with at least this much, for the second to fit.
        let least = (self.late.bin.tokens + self.early.bin.tokens).saturating_sub(capacity);
        let tight = pool.iter().all(|item| item.tokens > capacity - least);
        if !tight || words * (pool.len() + 1) > MOST_WORDS {
            return None;
        }
        work.spend(200 + words * pool.len());
        pool.sort_unstable_by_key(Item::rank);
        let sums = Sums::new(&pool, words);

        let (mut dealt, mut costs, mut tokens) = ([Vec::new(), Vec::new()], [0.0; 2], [0_u32; 2]);
        for (at, item) in pool.iter().enumerate() {
            let leaves_a_way = |side: usize| {
                let first = tokens[0] + if side == 0 { item.tokens } else { 0 };
                first <= capacity && sums.reach(at + 1, least.saturating_sub(first), capacity - first)
            };
            let finish = |side: usize| (sides[side].others + costs[side] + item.cost) * sides[side].slowness;
            let sooner = usize::from(finish(1) < finish(0));
            let side = if leaves_a_way(sooner) { sooner } else { 1 - sooner };
            dealt[side].push(*item);
            costs[side] += item.cost;
            tokens[side] += item.tokens;
        }
        let helps = |side: usize| {
            sides[side].finish(problem, costs[side], tokens[side]) < self.to_beat
                && (problem.min_items..=problem.max_items).contains(&dealt[side].len())
                && problem.budgets.admit(dealt[side].iter().map(|item| item.id))
        };
        (helps(0) && helps(1)).then(|| dealt.map(Bin::new))
    }
}
