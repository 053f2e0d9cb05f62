//! Dynamic context parallelism: in each micro-batch of a step, the ranks form groups of several sizes.
//!
//! A group of `c` ranks holds `c * seq_len` tokens, and a sample of `n` takes `(cost + traffic * n * (c - 1)) / c`
//! there. The step is the sum of each micro-batch's slowest group. This is shelf packing with mouldable items: a beam
//! search chooses each micro-batch's finishing time, exchanges refine it, and a few samples are searched exactly.

mod beam;
mod exact;
mod exchange;
mod schedule;

use serde::Deserialize;

pub use self::schedule::{Group, Schedule};
use crate::cancel::{Cancel, Cancelled};

/// The search stops this near the bound, as a share of it.
const TOLERANCE: f64 = 1e-4;
/// A gain smaller than this share could be rounding.
const ROUNDING: f64 = 1e-12;

/// The ranks, and the limits on a step.
#[derive(Clone, Debug, Deserialize)]
pub struct Rules {
    /// The smallest size divides them.
    pub ranks: usize,
    /// The sizes that a group may have, rising. Each divides the next, so groups that stand largest first are aligned.
    pub group_sizes: Vec<usize>,
    /// The most tokens on a rank.
    pub seq_len: u64,
    /// The cost of a token for each further rank of its group.
    pub traffic: f64,
    /// The most micro-batches. With none, one more than the tokens need, or as many as it takes.
    pub max_count: Option<usize>,
    /// The number of micro-batches is a multiple of this.
    pub count_multiple: usize,
}

/// The samples of a step: at least one, and each of which fits the largest group.
#[derive(Clone, Copy, Debug)]
pub struct Step<'a> {
    /// The tokens of each.
    pub lengths: &'a [u32],
    /// The cost of each.
    pub costs: &'a [f64],
    /// What they run on.
    pub rules: &'a Rules,
}

/// A schedule, and what it is to be compared with.
#[derive(Clone, Debug)]
pub struct Planned {
    /// In each micro-batch, the largest groups come first.
    pub schedule: Schedule,
    /// No schedule takes less time.
    pub lower_bound: f64,
    /// The time if every group had the size that the longest sample needs, and nobody waited.
    pub baseline: f64,
}

impl Step<'_> {
    fn tokens(&self, sample: u32) -> u64 {
        self.lengths[sample as usize].into()
    }

    /// The time of a sample in a group of this size, summed over its ranks.
    fn work(&self, sample: u32, size: usize) -> f64 {
        self.costs[sample as usize]
            + self.rules.traffic * f64::from(self.lengths[sample as usize]) * (size - 1) as f64
    }

    fn capacity(&self, size: usize) -> u64 {
        size as u64 * self.rules.seq_len
    }

    fn samples(&self) -> std::ops::Range<u32> {
        0..self.lengths.len() as u32
    }

    /// The sizes that hold a sample, rising.
    fn sizes_for(&self, sample: u32) -> impl Iterator<Item = usize> {
        self.rules.group_sizes.iter().copied().filter(move |&size| self.tokens(sample) <= self.capacity(size))
    }

    fn least_size(&self, sample: u32) -> usize {
        self.sizes_for(sample).next().unwrap_or(self.rules.ranks)
    }

    /// The largest size of at most `ranks`.
    fn largest_size(&self, ranks: usize) -> usize {
        self.rules.group_sizes.iter().copied().rfind(|&size| size <= ranks).unwrap_or(ranks)
    }

    /// The micro-batches that the tokens need.
    fn least_count(&self) -> usize {
        let tokens: u64 = self.samples().map(|sample| self.tokens(sample)).sum();
        tokens.div_ceil(self.capacity(self.rules.ranks)) as usize
    }

    /// The step if every sample ran in its least group of at least `size`, and nobody waited.
    fn floor(&self, size: usize) -> f64 {
        let work = self.samples().map(|sample| self.work(sample, self.least_size(sample).max(size)));
        work.sum::<f64>() / self.rules.ranks as f64
    }

    /// The time of a sample that has a group to itself, of the size that suits it best.
    fn least_time(&self, sample: u32) -> f64 {
        self.sizes_for(sample).map(|size| self.work(sample, size) / size as f64).fold(f64::INFINITY, f64::min)
    }

    fn lower_bound(&self) -> f64 {
        self.samples().map(|sample| self.least_time(sample)).fold(self.floor(1), f64::max)
    }

    /// The best schedule that was found, unless none was.
    ///
    /// # Errors
    /// If the work is cancelled.
    pub fn plan(&self, cancel: &Cancel) -> Result<Option<Planned>, Cancelled> {
        let count_multiple = self.rules.count_multiple;
        let pool = beam::Pool::new(self);
        // The widest groups pack tokens best, and without traffic nothing beats them.
        let packed = pool.pack(cancel)?;
        let count = match self.rules.max_count {
            Some(most) => most - most % count_multiple,
            None => (self.least_count() + 1).max(packed.batches.len()).next_multiple_of(count_multiple),
        };
        let mut best = Some(packed)
            .filter(|packed| packed.batches.len() <= count)
            .and_then(|packed| packed.completed(self));
        let mut lower_bound = self.lower_bound();
        let time = |best: &Option<Schedule>| best.as_ref().map_or(f64::INFINITY, Schedule::time);
        let floor = self.floor(1);
        for &least in &self.rules.group_sizes {
            // Wider groups wait less, but seldom by enough to pay for traffic that takes a fifth of the gap.
            let is_too_wide = 5.0 * (self.floor(least) - floor) > time(&best) - floor;
            if is_too_wide || time(&best) <= lower_bound * (1.0 + TOLERANCE) {
                break;
            }
            if let Some(mut found) =
                pool.search(least, count, cancel)?.and_then(|found| found.completed(self))
            {
                exchange::refine(self, &pool.falling, &mut found, cancel)?;
                if found.time() < time(&best) {
                    best = Some(found);
                }
            }
        }
        let is_optimal = time(&best) <= lower_bound * (1.0 + ROUNDING)
            || exact::search(self, &pool.falling, count, &mut best);
        Ok(best.map(|mut schedule| {
            schedule.put_in_order(self);
            lower_bound = if is_optimal { schedule.time() } else { lower_bound.min(schedule.time()) };
            let fixed_size = pool.falling.first().map_or(1, |&longest| self.least_size(longest));
            Planned { schedule, lower_bound, baseline: self.floor(fixed_size) }
        }))
    }
}
