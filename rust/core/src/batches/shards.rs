//! An epoch in shards, each planned by itself, so that the first batch comes at once and memory stays small.
//!
//! Each epoch deals the packing's rows at random to shards of whole steps, which adds no row. That is the sampler's
//! algorithm 2. With one shard it is algorithm 1. Saved states resume by both: see [`super::epoch`].

use std::ops::Range;

use memchr::memchr_iter;

use super::cost::CostModel;
use super::epoch::{Epoch, Packed, Settings, Share, plan_rows};
use crate::cancel::{Cancel, Cancelled};
use crate::parallel;
use crate::partition::budgets::Budgets;
use crate::random::Random;

/// A shard of this many samples is planned in some 10 ms, mostly within the cache.
const LEAST_SAMPLES: usize = 1 << 17;
/// Samples mix mostly with those of their own length, so a shard needs several of each.
const SAMPLES_A_LENGTH: usize = 16;
/// The shard of a sample that has no row. A byte names a shard, so this is also the most that there can be.
const NO_SHARD: u8 = u8::MAX;

/// Where the cost of a sample comes from.
#[derive(Clone, Copy, Debug)]
pub enum Costs<'a> {
    /// One for each.
    Given(&'a [f64]),
    /// From its tokens. Rounding is work too.
    Model(&'a CostModel),
}

/// All the samples, and a valid packing of them.
#[derive(Clone, Copy, Debug)]
pub struct Dataset<'a> {
    /// Of each. One that is too long takes just a full row.
    pub tokens: &'a [u32],
    /// The tokens in a row, of which `multiple` may leave some unused.
    pub capacity: u32,
    /// Each sample is rounded up to a multiple of this.
    pub multiple: u32,
    /// Of each sample.
    pub costs: Costs<'a>,
    /// The other limits on a row.
    pub budgets: Budgets<'a>,
    /// The row of each. A sample whose row is not below `rows` is left out.
    pub row_of: &'a [u32],
    /// The number of rows.
    pub rows: usize,
}

/// How one epoch is cut.
#[derive(Clone, Debug)]
pub struct Shards {
    of_row: Vec<u8>,
    of_sample: Vec<u8>,
    /// The samples that have a row.
    samples: usize,
    /// The first round of each, and then where the last one ends.
    pub first_rounds: Vec<usize>,
    settings: Settings,
    random: Option<Random>,
}

/// The shards for so many samples of so many different lengths. Each has a whole window to match rows in.
pub fn shard_count(samples: usize, lengths: usize, settings: &Settings) -> usize {
    let by_samples = samples / LEAST_SAMPLES.max(SAMPLES_A_LENGTH * lengths);
    by_samples.min(settings.rounds / window_of_steps(settings)).clamp(1, NO_SHARD.into())
}

/// The rounds of the whole steps in a window. Shards end at multiples of this, since shorter windows balance worse.
fn window_of_steps(settings: &Settings) -> usize {
    (settings.window / settings.batches_per_step).max(1) * settings.batches_per_step
}

impl Shards {
    /// Deals the rows to `count` shards, which is 1 or the [`shard_count`].
    pub fn new(dataset: &Dataset, settings: &Settings, count: usize, epoch: u64) -> Self {
        let window = window_of_steps(settings);
        let first_round = |shard: usize| settings.rounds / window * shard / count * window;
        let first_rounds: Vec<usize> = (0..count).map(first_round).chain([settings.rounds]).collect();
        // The rows that are split to make whole steps, or left out, are spread over all shards.
        let mut of_row = Vec::with_capacity(dataset.rows);
        for (shard, &end) in (0..=NO_SHARD).zip(&first_rounds[1..]) {
            of_row.resize((dataset.rows * end).checked_div(settings.rounds).unwrap_or(dataset.rows), shard);
        }
        let random = settings.seed.map(|seed| Random::new(seed, epoch));
        match &random {
            _ if count == 1 => {}
            Some(random) => random.fork(NO_SHARD.into()).shuffle(&mut of_row),
            None => of_row = by_first_sample(&of_row, dataset.row_of),
        }
        let shard_of = |&row: &u32| of_row.get(row as usize).copied().unwrap_or(NO_SHARD);
        let of_sample: Vec<u8> = dataset.row_of.iter().map(shard_of).collect();
        let mut sizes = [0_usize; 1 << u8::BITS];
        for &shard in &of_sample {
            sizes[usize::from(shard)] += 1;
        }

        let samples = of_sample.len() - sizes[usize::from(NO_SHARD)];
        let repeats = |rounds: usize, samples| (rounds * settings.round_rows()).saturating_sub(samples);
        let in_shards =
            first_rounds.windows(2).zip(sizes).map(|(ends, size)| repeats(ends[1] - ends[0], size));
        if in_shards.sum::<usize>() > repeats(settings.rounds, samples) {
            // Nearly every row is one sample, and a shard would repeat some while another has rows to split.
            return Self::new(dataset, settings, 1, epoch);
        }
        Self { of_row, of_sample, samples, first_rounds, settings: *settings, random }
    }

    /// Plans these shards of the dataset that was dealt, and joins them.
    ///
    /// # Errors
    /// If the work is cancelled.
    pub fn plan(&self, dataset: &Dataset, shards: Range<usize>, cancel: &Cancel) -> Result<Epoch, Cancelled> {
        let planned = parallel::try_map(shards, |shard| self.plan_one(dataset, shard, cancel))?;
        Ok(planned.into_iter().reduce(Epoch::followed_by).unwrap_or_default())
    }

    fn plan_one(&self, dataset: &Dataset, shard: usize, cancel: &Cancel) -> Result<Epoch, Cancelled> {
        cancel.check()?;
        let members: Vec<u32> = memchr_iter(shard as u8, &self.of_sample).map(|at| at as u32).collect();
        let gather =
            |column: &[u32]| members.iter().map(|&sample| column[sample as usize]).collect::<Vec<_>>();
        let (tokens, mut row_of) = (gather(dataset.tokens), gather(dataset.row_of));
        let rows = renumber(&mut row_of, &self.of_row, shard as u8);
        let capacity = self.settings.capacity;
        let sizes: Vec<u32> =
            tokens.iter().map(|tokens| capacity.min(*tokens).next_multiple_of(dataset.multiple)).collect();
        let costs: Vec<f64> = match dataset.costs {
            Costs::Given(costs) => members.iter().map(|&sample| costs[sample as usize]).collect(),
            Costs::Model(model) => {
                let cost =
                    |(&size, &tokens): (&u32, &u32)| model.of_sample(size.max(tokens).into(), 0.0, &[]);
                sizes.iter().zip(&tokens).map(cost).collect()
            }
        };
        let footprints = dataset.budgets.gather(members.iter().copied());
        let budgets = Budgets { footprints: &footprints, ..dataset.budgets };

        let count = self.first_rounds.len() - 1;
        let random =
            self.random.as_ref().map(|all| if count == 1 { all.clone() } else { all.fork(shard as u64) });
        let mut planned = plan_rows(
            &Packed { sizes: &sizes, costs: &costs, budgets, row_of: &row_of, rows },
            &Settings { rounds: self.first_rounds[shard + 1] - self.first_rounds[shard], ..self.settings },
            Share { shards: count, epoch_samples: self.samples },
            random,
            cancel,
        )?;
        for sample in &mut planned.batches.order {
            planned.tokens += u64::from(tokens[*sample as usize]);
            planned.overflow += u64::from(tokens[*sample as usize].saturating_sub(dataset.capacity));
            *sample = members[*sample as usize];
        }
        Ok(planned)
    }
}

/// Gives out `shards` to the rows as their samples come, so that an unshuffled epoch keeps the order of the data.
fn by_first_sample(shards: &[u8], row_of: &[u32]) -> Vec<u8> {
    let (mut of_row, mut coming) = (vec![NO_SHARD; shards.len()], shards.iter().copied());
    for &row in row_of {
        if let Some(shard @ &mut NO_SHARD) = of_row.get_mut(row as usize) {
            *shard = coming.next().unwrap_or(0);
        }
    }
    of_row
}

/// Numbers a shard's rows from 0 in their order, and returns how many it has.
fn renumber(row_of: &mut [u32], shard_of_row: &[u8], shard: u8) -> usize {
    // For each 32 rows, which are the shard's, and how many it has before them. A number for each would miss the cache.
    let (mut blocks, mut rows) = (vec![(0_u32, 0_u32); shard_of_row.len().div_ceil(32)], 0);
    for row in memchr_iter(shard, shard_of_row) {
        let (members, before) = &mut blocks[row / 32];
        *before = if *members == 0 { rows } else { *before };
        *members |= 1 << (row % 32);
        rows += 1;
    }
    for row in row_of {
        let (members, before) = blocks[*row as usize / 32];
        *row = before + (members & ((1 << (*row % 32)) - 1)).count_ones();
    }
    rows as usize
}
