//! How full the rows of an epoch will be, and how long its ranks will wait, without planning the epoch.
//!
//! The fill is that of the real packing. For the wait, a cross-section of the samples is packed, mixed and sorted into
//! rounds as an epoch's are. The real balancer then runs on a fixed sample of those rounds, each drawn in proportion to
//! its wait before balancing, which is the most that it can have after.

use super::cost::CostModel;
use super::epoch::{Epoch, Packed, Settings, TOLERANCE, USUAL_WINDOW, work_a_sample};
use super::mixing::mix;
use crate::cancel::Cancel;
use crate::partition::budgets::Budgets;
use crate::partition::groups::Groups;
use crate::partition::packing::{Effort, Rules, count_bins, pack};
use crate::random::Random;

/// The samples in a cross-section.
const SECTION: u64 = 40_000;
/// The rounds that are balanced.
const DRAWS: usize = 16;
/// A larger round is stood for by fewer ranks over the same range of costs.
const MOST_ROUND_ROWS: usize = 1024;
const MOST_BATCH_ROWS: usize = 64;
const MOST_BALANCED_SAMPLES: usize = 2048;
/// The rows that are dealt as they come, for the baseline.
const DEALT_ROWS: usize = 1 << 14;
/// Equal loads may differ by this share, from the order of their sums.
const ROUNDING: f64 = 1e-12;

/// Each length that occurs, rising, with its count. None is longer than a row.
pub type Histogram = [(u32, u32)];

/// A dataset packed into steps.
#[derive(Clone, Copy, Debug)]
pub struct Filling {
    /// The share of the rows' room that real tokens take.
    pub fill: f64,
    /// The steps of an epoch.
    pub steps: u64,
    /// The rows that they run.
    pub rows: u64,
    bins: u64,
    step_rows: u64,
    capacity: u32,
    multiple: u32,
}

/// The time that waiting for the slowest rank adds, as a share of the time with no waiting.
#[derive(Clone, Copy, Debug, Default)]
pub struct Waits {
    /// With the sampler's balancing.
    pub balanced: f64,
    /// Had the rows been dealt as they came.
    pub as_they_come: f64,
}

/// Rows like those of an epoch.
#[derive(Debug)]
pub struct Section {
    filling: Filling,
    samples: u64,
    sizes: Vec<u32>,
    costs: Vec<f64>,
    rows: Groups,
    /// Each row with its cost: in a random order, and by falling cost.
    shuffled: Vec<(u32, f64)>,
    sorted_rows: Vec<(u32, f64)>,
}

fn rules(capacity: u32, multiple: u32) -> Rules<'static> {
    Rules { multiple, ..Rules::plain(capacity, Budgets::default()) }
}

impl Filling {
    /// For steps of `step_rows` rows of `capacity` tokens, which `multiple` divides. There is at least one sample.
    pub fn new(histogram: &Histogram, capacity: u32, multiple: u32, step_rows: u64) -> Self {
        let bins = u64::from(count_bins(histogram, &rules(capacity, multiple)));
        let steps = bins.div_ceil(step_rows);
        let tokens: u64 = histogram.iter().map(|&(length, count)| u64::from(length) * u64::from(count)).sum();
        // Rows are split until they make whole steps, and repeated once each has a single sample.
        let distinct_rows = (steps * step_rows).min(samples(histogram));
        let fill = tokens as f64 / (distinct_rows as f64 * f64::from(capacity));
        Self { fill, steps, rows: steps * step_rows, bins, step_rows, capacity, multiple }
    }

    /// The same for a trainer that packs `window` samples at a time by best fit, and leaves its last step short.
    pub fn in_windows(
        histogram: &Histogram,
        capacity: u32,
        multiple: u32,
        step_rows: u64,
        window: u64,
    ) -> Self {
        let mut sizes = cross_section(histogram, multiple);
        Random::new(0, 0).shuffle(&mut sizes);
        let bins_of = |window: &mut [u32]| {
            window.sort_unstable();
            let counts: Vec<_> = window.chunk_by(u32::eq).map(|run| (run[0], run.len() as u32)).collect();
            u64::from(count_bins(&counts, &rules(capacity, multiple)))
        };
        let found: u64 = sizes.chunks_mut(window.max(1) as usize).map(bins_of).sum();
        let bins = (found * samples(histogram)).div_ceil(sizes.len() as u64);
        let steps = bins.div_ceil(step_rows);
        let tokens: u64 = histogram.iter().map(|&(length, count)| u64::from(length) * u64::from(count)).sum();
        let fill = (tokens as f64 / (bins as f64 * f64::from(capacity))).min(1.0);
        Self { fill, steps, rows: bins, bins, step_rows, capacity, multiple }
    }
}

/// The sizes of up to [`SECTION`] samples that are spread as all are, rising.
fn cross_section(histogram: &Histogram, multiple: u32) -> Vec<u32> {
    let samples = samples(histogram);
    let (taken, mut passed, mut sizes) = (samples.min(SECTION), 0, Vec::new());
    for &(length, count) in histogram {
        passed += u64::from(count);
        let due = (2 * passed * taken + samples) / (2 * samples);
        sizes.resize(due as usize, length.next_multiple_of(multiple));
    }
    sizes
}

fn samples(histogram: &Histogram) -> u64 {
    histogram.iter().map(|&(_, count)| u64::from(count)).sum()
}

impl Section {
    /// A cross-section of the dataset that `filling` is of.
    pub fn new(histogram: &Histogram, filling: Filling, cost: &CostModel) -> Self {
        let (samples, cancel) = (samples(histogram), &Cancel::default());
        let sizes = cross_section(histogram, filling.multiple);
        let mut row_of = vec![0; sizes.len()];
        let packing =
            pack(&sizes, &rules(filling.capacity, filling.multiple), Effort::Default, &mut row_of, cancel);
        let bins = packing.map_or(1, |packing| packing.bins as usize);
        let mut rows = Groups::of(&row_of, bins);
        let split = filling.rows as f64 / filling.bins as f64;
        rows.split_to(((bins as f64 * split).round() as usize).min(sizes.len()), &sizes);

        let (mut row_of, random) = (rows.group_of(sizes.len()), &mut Random::new(0, 0));
        if mix(&mut row_of, rows.count(), (&sizes, filling.capacity, Budgets::default()), 1, random, cancel)
            .is_ok()
        {
            rows = Groups::of(&row_of, rows.count());
        }
        let costs: Vec<f64> = sizes.iter().map(|&size| cost.of_sample(size.into(), 0.0, &[])).collect();
        let cost_of = |row: &[u32]| row.iter().map(|&sample| costs[sample as usize]).sum();
        let mut shuffled: Vec<(u32, f64)> = (0..).zip(rows.iter().map(cost_of)).collect();
        random.shuffle(&mut shuffled);
        let sorted_rows = by_falling_cost(&shuffled);
        Self { filling, samples, sizes, costs, rows, shuffled, sorted_rows }
    }

    /// The waits of so many ranks, with so many rows in each batch. Those divide a step.
    pub fn waits(&self, ranks: u64, rows_per_batch: u64) -> Waits {
        if ranks == 1 {
            return Waits::default();
        }
        let rounds = self.filling.steps * (self.filling.step_rows / (ranks * rows_per_batch));
        let batch = (rows_per_batch as usize).min(MOST_BATCH_ROWS);
        let share = |wait: f64| if wait > ROUNDING { wait } else { 0.0 };
        Waits {
            balanced: share(self.balanced(rounds, (ranks as usize).min(MOST_ROUND_ROWS / batch), batch)),
            as_they_come: share(self.as_they_come((ranks as usize).min(DEALT_ROWS / batch), batch)),
        }
    }

    fn as_they_come(&self, ranks: usize, batch: usize) -> f64 {
        let random = &mut Random::new(0, 1);
        let mut draw = || (0..batch).map(|_| self.shuffled[random.below(self.shuffled.len())].1).sum::<f64>();
        let (mut slowest, mut all) = (0.0, 0.0);
        for _ in 0..DEALT_ROWS / (ranks * batch) {
            let loads: Vec<f64> = (0..ranks).map(|_| draw()).collect();
            slowest += loads.iter().copied().fold(0.0, f64::max);
            all += loads.iter().sum::<f64>();
        }
        slowest * ranks as f64 / all - 1.0
    }

    fn balanced(&self, rounds: u64, ranks: usize, batch: usize) -> f64 {
        let windows = rounds.div_ceil(USUAL_WINDOW);
        let window_rows = rounds.div_ceil(windows) as usize * ranks * batch;
        let sorted: Vec<(u32, f64)> = if window_rows >= self.sorted_rows.len() {
            (0..window_rows).map(|at| self.sorted_rows[at * self.sorted_rows.len() / window_rows]).collect()
        } else {
            self.shuffled.chunks_exact(window_rows).take(windows as usize).flat_map(by_falling_cost).collect()
        };
        let rounds: Vec<&[(u32, f64)]> = sorted.chunks(ranks * batch).collect();
        let before: Vec<f64> = rounds.iter().map(|round| dealt_wait(round, ranks)).collect();
        let busy = sorted.iter().map(|row| row.1).sum::<f64>() / ranks as f64;
        let all: f64 = before.iter().sum();
        if all <= TOLERANCE * busy {
            return all / busy;
        }
        let (mut passed, mut drawn, mut kept) = (0.0, 0, 0.0);
        for (round, wait) in rounds.iter().zip(before) {
            passed += wait;
            let due = ((passed / all * DRAWS as f64).round() as usize).min(DRAWS);
            if due > drawn {
                kept += (due - drawn) as f64 * self.share_kept(round, ranks, batch);
                drawn = due;
            }
        }
        kept / DRAWS as f64 * all / busy
    }

    /// How much of a round's wait the balancer leaves.
    fn share_kept(&self, round: &[(u32, f64)], ranks: usize, batch: usize) -> f64 {
        let samples: usize = round.iter().map(|&(row, _)| self.rows.get(row as usize).len()).sum();
        let ranks = ranks.min((ranks * MOST_BALANCED_SAMPLES / samples).max(2));
        let last = ranks * batch - 1;
        let thinned: Vec<(u32, f64)> = (0..=last).map(|at| round[at * (round.len() - 1) / last]).collect();
        let rows: Vec<(&[u32], f64)> =
            thinned.iter().map(|&(row, cost)| (self.rows.get(row as usize), cost)).collect();
        let packed = Packed {
            sizes: &self.sizes,
            costs: &self.costs,
            budgets: Budgets::default(),
            row_of: &[],
            rows: 0,
        };
        let settings = Settings {
            capacity: self.filling.capacity,
            max_samples: i32::MAX as usize,
            ranks,
            rows_per_batch: batch,
            batches_per_step: 1,
            rounds: 1,
            window: 1,
            seed: None,
        };
        let mut balanced = Epoch::default();
        let work = work_a_sample(self.samples);
        if balanced.add_round(&rows, 0, &packed, &settings, work, &Cancel::default()).is_err() {
            return 1.0;
        }
        // With one batch for each row that is dealt, `dealt_wait` gives the wait of the loads as they are.
        let loads: Vec<(u32, f64)> = (0..).zip(balanced.loads).collect();
        (dealt_wait(&loads, ranks) / dealt_wait(&thinned, ranks)).min(1.0)
    }
}

fn by_falling_cost(rows: &[(u32, f64)]) -> Vec<(u32, f64)> {
    let mut rows = rows.to_vec();
    rows.sort_by(|a, b| b.1.total_cmp(&a.1));
    rows
}

/// The slowest rank's load less the mean, when rows are dealt to and fro.
fn dealt_wait(round: &[(u32, f64)], ranks: usize) -> f64 {
    let mut loads = vec![0.0; ranks];
    for (lap, rows) in round.chunks(ranks).enumerate() {
        for (place, row) in rows.iter().enumerate() {
            loads[if lap % 2 == 0 { place } else { ranks - 1 - place }] += row.1;
        }
    }
    (loads.iter().copied().fold(0.0, f64::max) - loads.iter().sum::<f64>() / ranks as f64).max(0.0)
}
