//! Doing without one bin after another, by tabu search.
//!
//! The three emptiest bins are tipped into a pool. Each step makes the trade between the pool and a bin that leaves
//! least in the pool, and in the most pieces, even if that is more than before. An item that has just gone into a
//! bin must stay there for a while. Once the pool fits in two bins, the packing has one fewer. The method follows
//! Buljubašić and Vasquez's consistent neighbourhood search (2016).

use super::instance::{Instance, Pattern, Solution};
use crate::cancel::Cancelled;
use crate::random::Random;
use crate::search_budget::SearchBudget;

/// The most items in the bins that take part. The emptiest bins are the ones that do.
const MOST_ITEMS: usize = 8192;
/// Trades are made up from this many items of a bin or of the pool.
const MOST_TRADED_FROM: usize = 12;
/// From this many items or fewer, trades may be of three. Above, there would be too many of them.
const FEW_IN_A_BIN: usize = 5;
const FEW_IN_THE_POOL: usize = 9;
/// How hard to look for a way to put the pool into two bins.
const MOST_SPLITS: u32 = 2000;

/// Up to three items that move together.
#[derive(Clone, Copy, Default)]
struct Bundle {
    size: u32,
    count: u32,
    /// Falling in size.
    items: [u32; 3],
    /// The step from which all of them may leave their bin.
    free_from: u32,
}

impl Bundle {
    fn items(&self) -> &[u32] {
        &self.items[..self.count as usize]
    }
}

#[derive(Clone, Copy)]
struct Item {
    class: u32,
    size: u32,
    /// How often it has gone into a bin. The more often, the longer it has to stay.
    moves: u32,
    free_from: u32,
}

struct Bin {
    items: Vec<u32>,
    room: u32,
    /// What it could give up, by rising size.
    bundles: Vec<Bundle>,
}

struct Search<'a> {
    instance: &'a Instance,
    items: Vec<Item>,
    bins: Vec<Bin>,
    step: u32,
    random: Random,
}

/// A solution with as few bins as `work` finds, and no fewer than `lower_bound`.
pub fn remove_bins(
    instance: &Instance,
    solution: &Solution,
    lower_bound: u32,
    work: &mut SearchBudget,
) -> Result<Solution, Cancelled> {
    let mut kept = solution.patterns();
    kept.sort_by_cached_key(|pattern| std::cmp::Reverse(instance.size_of(pattern)));
    let mut search = Search::among_the_last(instance, &mut kept);
    let mut best = search.contents();
    for _ in lower_bound..solution.bins {
        if search.bins.len() < 3 || !search.do_without_a_bin(work)? {
            break;
        }
        best = search.contents();
        work.spend(20 * search.items.len());
    }
    kept.extend(best);
    Ok(Solution::new(kept))
}

impl<'a> Search<'a> {
    /// Takes its bins from the end of `patterns`.
    fn among_the_last(instance: &'a Instance, patterns: &mut Vec<Pattern>) -> Self {
        let mut search =
            Self { instance, items: Vec::new(), bins: Vec::new(), step: 0, random: Random::new(0, 0) };
        while let Some(pattern) = patterns.last_mut() {
            let first = search.items.len();
            if first + pattern.items().count() > MOST_ITEMS {
                break;
            }
            let item =
                |class: u32| Item { class, size: instance.sizes[class as usize], moves: 0, free_from: 0 };
            search.items.extend(pattern.items().map(item));
            let bin = search.bin((first as u32..search.items.len() as u32).collect());
            search.bins.push(bin);
            pattern.bins -= 1;
            patterns.pop_if(|pattern| pattern.bins == 0);
        }
        search
    }

    fn classes(&self, items: &[u32]) -> impl Iterator<Item = u32> + Clone {
        items.iter().map(|&item| self.items[item as usize].class)
    }

    fn size_of(&self, items: &[u32]) -> u64 {
        items.iter().map(|&item| u64::from(self.items[item as usize].size)).sum()
    }

    fn contents(&self) -> Vec<Pattern> {
        let filled = self.bins.iter().filter(|bin| !bin.items.is_empty());
        filled.map(|bin| Pattern::new(1, self.classes(&bin.items).collect())).collect()
    }

    fn bin(&mut self, mut items: Vec<u32>) -> Bin {
        let room = self.instance.capacity - self.size_of(&items) as u32;
        Bin { bundles: self.bundles(&mut items, FEW_IN_A_BIN), items, room }
    }

    /// The bundles that fit in a bin, by rising size. They are pairs at most, unless the items are `few`.
    fn bundles(&mut self, items: &mut [u32], few: usize) -> Vec<Bundle> {
        if items.len() > MOST_TRADED_FROM {
            self.random.shuffle(items);
        }
        let most = if items.len() <= few { 3 } else { 2 };
        let traded = items.len().min(MOST_TRADED_FROM);
        items[..traded].sort_unstable_by_key(|&item| (self.items[item as usize].class, item));
        let mut bundles = vec![Bundle::default()];
        for &item in &items[..traded] {
            let Item { size, free_from, .. } = self.items[item as usize];
            for at in 0..bundles.len() {
                let mut bundle = bundles[at];
                if bundle.count < most && bundle.size + size <= self.instance.capacity {
                    bundle.items[bundle.count as usize] = item;
                    (bundle.size, bundle.count) = (bundle.size + size, bundle.count + 1);
                    bundle.free_from = bundle.free_from.max(free_from);
                    bundles.push(bundle);
                }
            }
        }
        // Of two with one size, a bin would rather give the one in more pieces, and the pool that in fewer.
        bundles.sort_by_key(|bundle| (bundle.size, std::cmp::Reverse(bundle.count)));
        bundles
    }

    /// Returns false if the work ran out first.
    fn do_without_a_bin(&mut self, work: &mut SearchBudget) -> Result<bool, Cancelled> {
        let mut bins = std::mem::take(&mut self.bins);
        bins.sort_by_cached_key(|bin| (!bin.items.iter().any(|&item| self.is_large(item)), bin.room));
        self.bins = bins;
        let mut pool: Vec<u32> = self.bins.drain(self.bins.len() - 3..).flat_map(|bin| bin.items).collect();
        let mut least = u64::MAX;
        while work.remains()? {
            if let Some(halves) = self.in_two_bins(&mut pool, work) {
                let halves = halves.map(|items| self.bin(items));
                self.bins.extend(halves);
                return Ok(true);
            }
            self.step += 1;
            if self.size_of(&pool) < least {
                least = self.size_of(&pool);
                self.items.iter_mut().for_each(|item| item.moves = 0);
                work.spend(self.items.len());
            }
            let offers = self.bundles(&mut pool, FEW_IN_THE_POOL);
            work.spend(100 + 25 * offers.len());
            let Some((bin, given, taken)) = self.best_trade(&offers[1..], work) else { continue };
            for &item in taken.items() {
                let item = &mut self.items[item as usize];
                item.moves += 1;
                // A stay of a fixed length would let the search go round in a cycle.
                item.free_from = self.step + 1 + 2 * item.moves + self.random.below(3) as u32;
            }
            let mut items = std::mem::take(&mut self.bins[bin].items);
            items.retain(|item| !given.items().contains(item));
            items.extend(taken.items());
            self.bins[bin] = self.bin(items);
            work.spend(100 + 25 * self.bins[bin].bundles.len());
            pool.retain(|item| !taken.items().contains(item));
            pool.extend(given.items());
        }
        Ok(false)
    }

    /// The bin that makes the best trade, what it gives, and what it takes. `offers` rise in size.
    fn best_trade(&mut self, offers: &[Bundle], work: &mut SearchBudget) -> Option<(usize, Bundle, Bundle)> {
        let (mut best, mut best_gain, mut steps) = (None, (i64::MIN, 0), 0);
        let start = self.random.below(self.bins.len().max(1));
        for at in (start..self.bins.len()).chain(0..start) {
            let bin = &self.bins[at];
            steps += 2;
            if i64::from(bin.room) < best_gain.0 {
                continue;
            }
            let mut fitting = 0;
            for given in bin.bundles.iter().filter(|given| self.may_leave(given)) {
                while fitting < offers.len() && offers[fitting].size <= bin.room + given.size {
                    fitting += 1;
                }
                let gain = |taken: &Bundle| {
                    (
                        i64::from(taken.size) - i64::from(given.size),
                        i64::from(given.count) - i64::from(taken.count),
                    )
                };
                let mut better = offers[..fitting].iter().rev().take_while(|taken| gain(taken) > best_gain);
                if let Some(taken) = better.find(|taken| {
                    steps += 10 + self.instance.caps.len() * bin.items.len();
                    self.allows(bin, given, taken)
                }) {
                    (best, best_gain) = (Some((at, *given, *taken)), gain(taken));
                }
            }
            steps += 4 * bin.bundles.len() + fitting;
        }
        work.spend(steps);
        best
    }

    /// An item over half a bin needs a bin of its own whatever happens, so it is no use in the pool.
    fn is_large(&self, item: u32) -> bool {
        self.items[item as usize].size > self.instance.capacity / 2
    }

    fn may_leave(&self, bundle: &Bundle) -> bool {
        bundle.free_from <= self.step && !bundle.items().first().is_some_and(|&item| self.is_large(item))
    }

    /// Whether a trade changes what it moves, and keeps to the limits other than size.
    fn allows(&self, bin: &Bin, given: &Bundle, taken: &Bundle) -> bool {
        let after = bin.items.iter().filter(|item| !given.items().contains(item)).chain(taken.items());
        self.classes(given.items()).all(|class| self.classes(taken.items()).all(|other| other != class))
            && bin.items.len() as u32 - given.count + taken.count <= self.instance.max_items
            && self.instance.budgets().admit(after.map(|&item| self.items[item as usize].class))
    }

    fn in_two_bins(&self, pool: &mut [u32], work: &mut SearchBudget) -> Option<[Vec<u32>; 2]> {
        let Instance { capacity, max_items, .. } = *self.instance;
        if self.size_of(pool) > 2 * u64::from(capacity) || pool.len() as u64 > 2 * u64::from(max_items) {
            return None;
        }
        pool.sort_unstable_by_key(|&item| (self.items[item as usize].class, item));
        // Depth first, largest item first. `sides` says where each item so far went.
        let (mut halves, mut fills) = ([Vec::new(), Vec::new()], [0, 0]);
        let (mut sides, mut side) = (Vec::<usize>::new(), 0);
        for _ in 0..MOST_SPLITS as usize + 2 * pool.len() {
            work.spend(5 + self.instance.caps.len() * sides.len() / 2);
            let Some(&item) = pool.get(sides.len()) else { return Some(halves) };
            if side == 2 {
                side = sides.pop().filter(|_| !sides.is_empty())?;
                fills[side] -= self.items[halves[side].pop()? as usize].size;
                side += 1;
                continue;
            }
            let Item { class, size, .. } = self.items[item as usize];
            if fills[side] + size <= capacity
                && halves[side].len() < max_items as usize
                && self.instance.budgets().admit(self.classes(&halves[side]).chain([class]))
            {
                halves[side].push(item);
                fills[side] += size;
                sides.push(std::mem::take(&mut side));
            } else {
                side += 1;
            }
        }
        None
    }
}
