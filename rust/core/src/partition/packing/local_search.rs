//! Doing without one bin after another, by local search.
//!
//! The emptiest bin is tipped into a pool. Any bin may then trade a few of its items for a few from the pool, if
//! that raises the worth of what it holds. An item is worth its size at first. When no trade is left, whatever is
//! still in the pool gains worth, until it displaces items that are easier to place. An empty pool is a packing
//! with one bin fewer. The pool is that of Buljubašić and Vasquez (2016), with rising worth in place of tabu.

use super::instance::{Instance, Pattern, Solution};
use crate::cancel::Cancelled;
use crate::random::Random;
use crate::work::Work;

/// The most items in the bins that take part. The emptiest bins are the ones that do.
const MOST_ITEMS: usize = 8192;
/// Trades are made up from this many items of a bin or of the pool.
const MOST_TRADED_FROM: usize = 12;
const NONE: u32 = u32::MAX;

/// Up to three items that move together.
#[derive(Clone, Copy)]
struct Bundle {
    worth: f64,
    size: u32,
    count: u32,
    items: [u32; 3],
}

impl Bundle {
    const EMPTY: Self = Self { worth: 0.0, size: 0, count: 0, items: [NONE; 3] };

    fn items(&self) -> &[u32] {
        &self.items[..self.count as usize]
    }
}

struct Bin {
    items: Vec<u32>,
    room: u32,
    /// What it could give up, by rising worth.
    bundles: Vec<Bundle>,
}

struct Search<'a> {
    instance: &'a Instance,
    class_of: Vec<u32>,
    worth: Vec<f64>,
    bins: Vec<Bin>,
    pool: Vec<u32>,
    /// What the pool could give, by falling worth.
    offers: Vec<Bundle>,
    random: Random,
}

/// A solution with as few bins as `work` finds, and no fewer than `lower_bound`.
pub fn remove_bins(
    instance: &Instance,
    solution: &Solution,
    lower_bound: u32,
    work: &mut Work,
) -> Result<Solution, Cancelled> {
    let mut kept = solution.patterns();
    kept.sort_by_cached_key(|pattern| std::cmp::Reverse(instance.size_of(pattern)));
    let mut search = Search::among_the_last(instance, &mut kept);
    let mut best = search.contents();
    for _ in lower_bound..solution.bins {
        if search.bins.len() < 2 || !search.do_without_a_bin(work)? {
            break;
        }
        best = search.contents();
        work.spend(20 * search.class_of.len());
    }
    kept.extend(best);
    Ok(Solution::new(kept))
}

impl<'a> Search<'a> {
    /// Takes its bins from the end of `patterns`.
    fn among_the_last(instance: &'a Instance, patterns: &mut Vec<Pattern>) -> Self {
        let (class_of, worth, bins, pool, offers) = Default::default();
        let mut search = Self { instance, class_of, worth, bins, pool, offers, random: Random::new(0, 0) };
        while let Some(pattern) = patterns.last_mut() {
            let first = search.class_of.len();
            if first + pattern.items().count() > MOST_ITEMS {
                break;
            }
            search.class_of.extend(pattern.items());
            search.worth.extend(pattern.items().map(|class| f64::from(instance.sizes[class as usize])));
            let bin = search.bin((first as u32..search.class_of.len() as u32).collect());
            search.bins.push(bin);
            pattern.bins -= 1;
            patterns.pop_if(|pattern| pattern.bins == 0);
        }
        search
    }

    fn contents(&self) -> Vec<Pattern> {
        let classes = |bin: &Bin| bin.items.iter().map(|&item| self.class_of[item as usize]).collect();
        self.bins.iter().map(|bin| Pattern::new(1, classes(bin))).collect()
    }

    fn size(&self, item: u32) -> u32 {
        self.instance.sizes[self.class_of[item as usize] as usize]
    }

    fn bin(&mut self, mut items: Vec<u32>) -> Bin {
        let room = self.instance.capacity - items.iter().map(|&item| self.size(item)).sum::<u32>();
        Bin { bundles: self.bundles(&mut items), items, room }
    }

    /// The bundles that fit in a bin, by rising worth.
    fn bundles(&mut self, items: &mut [u32]) -> Vec<Bundle> {
        if items.len() > MOST_TRADED_FROM {
            self.random.shuffle(items);
        }
        let most = if items.len() <= crate::tune("TRIPLES", 5.0) as usize { 3 } else { 2 };
        let mut bundles = vec![Bundle::EMPTY];
        for &item in items.iter().take(MOST_TRADED_FROM) {
            for at in 0..bundles.len() {
                let mut bundle = bundles[at];
                bundle.size += self.size(item);
                if bundle.count < most && bundle.size <= self.instance.capacity {
                    bundle.worth += self.worth[item as usize];
                    bundle.items[bundle.count as usize] = item;
                    bundle.count += 1;
                    bundles.push(bundle);
                }
            }
        }
        bundles.sort_by(|a, b| a.worth.total_cmp(&b.worth));
        bundles
    }

    fn renew_offers(&mut self, work: &mut Work) {
        let mut pool = std::mem::take(&mut self.pool);
        self.offers = self.bundles(&mut pool);
        self.offers.reverse();
        self.offers.pop();
        self.pool = pool;
        work.spend(100 + 40 * self.offers.len());
    }

    /// Returns false if the work ran out with items still in the pool.
    fn do_without_a_bin(&mut self, work: &mut Work) -> Result<bool, Cancelled> {
        let emptiest = (0..self.bins.len()).max_by_key(|&bin| self.bins[bin].room).unwrap_or(0);
        self.pool = self.bins.swap_remove(emptiest).items;
        self.renew_offers(work);
        while !self.pool.is_empty() {
            if !work.remains()? {
                return Ok(false);
            }
            if let Some((bin, given, taken)) = self.best_trade(work) {
                let mut items = std::mem::take(&mut self.bins[bin].items);
                items.retain(|item| !given.items().contains(item));
                items.extend(taken.items());
                self.bins[bin] = self.bin(items);
                work.spend(100 + 40 * self.bins[bin].bundles.len());
                self.pool.retain(|item| !taken.items().contains(item));
                self.pool.extend(given.items());
            } else {
                self.raise_worth();
            }
            self.renew_offers(work);
        }
        Ok(true)
    }

    fn raise_worth(&mut self) {
        let rise = crate::tune("RISE", 0.05);
        let additive = crate::tune("ADD", 0.0) > 0.0;
        for at in 0..self.pool.len() {
            let item = self.pool[at];
            let base = if additive { f64::from(self.size(item)) } else { self.worth[item as usize] };
            self.worth[item as usize] += base * rise * self.random.fraction();
        }
    }

    /// The bin that gains most by a trade, what it gives, and what it takes.
    fn best_trade(&mut self, work: &mut Work) -> Option<(usize, Bundle, Bundle)> {
        let (mut best, mut best_gain, mut steps) = (None, 0.0, 0);
        let start = self.random.below(self.bins.len());
        let first = crate::tune("FIRST", 0.0) > 0.0;
        let richest = self.offers[0].worth;
        for at in (start..self.bins.len()).chain(0..start) {
            let bin = &self.bins[at];
            for given in &bin.bundles {
                // Rounding must not pass for gain, or two items could swap for ever.
                let to_beat = given.worth * (1.0 + 1e-12) + best_gain;
                if richest <= to_beat {
                    break;
                }
                let mut richer =
                    self.offers.iter().take_while(|offer| offer.worth > to_beat).inspect(|_| steps += 2);
                if let Some(taken) =
                    richer.find(|o| o.size <= bin.room + given.size && self.admits(bin, given, o))
                {
                    (best, best_gain) = (Some((at, *given, *taken)), taken.worth - given.worth);
                }
                steps += 4;
            }
            steps += 4;
            if first && best.is_some() {
                break;
            }
        }
        work.spend(steps);
        best
    }

    /// Whether a trade keeps to the limits other than size.
    fn admits(&self, bin: &Bin, given: &Bundle, taken: &Bundle) -> bool {
        let after = bin.items.iter().filter(|item| !given.items().contains(item)).chain(taken.items());
        bin.items.len() as u32 - given.count + taken.count <= self.instance.max_items
            && self.instance.budgets().admit(after.map(|&item| self.class_of[item as usize]))
    }
}
