//! Batches for every rank from a packing: a whole epoch's, or those of one of its [shards](super::shards).
//!
//! Rows are split until they make whole steps, mixed afresh and shuffled. Within each window of rounds, rows of like
//! cost then share a round, and trade samples until its ranks finish together. Saved sampler states resume into
//! this very order: see "Rules that are easy to break" in `docs/architecture.md` before changing anything it calls.

use serde::Deserialize;

use super::mixing::mix;
use super::rounds::Objective;
use crate::cancel::{Cancel, Cancelled};
use crate::partition::balancing::{Problem, Solver};
use crate::partition::budgets::Budgets;
use crate::partition::groups::Groups;
use crate::random::Random;
use crate::search_budget::SearchBudget;

/// A round whose slowest rank is this near the mean is left alone.
pub(super) const TOLERANCE: f64 = 1e-3;
/// The sampler's default for [`Settings::window`].
pub(super) const USUAL_WINDOW: u64 = 64;
/// An epoch has millions of rounds to get through before training can start.
const WORK_A_SAMPLE: u64 = 400;
/// What a small dataset may take instead, in all.
const WORK_AN_EPOCH: u64 = 200_000_000;

/// How an epoch is cut into batches.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Settings {
    /// The most tokens in a row.
    pub capacity: u32,
    /// The most samples in a row.
    pub max_samples: usize,
    /// Data-parallel ranks.
    pub ranks: usize,
    /// Rows in one rank's batch.
    pub rows_per_batch: usize,
    /// Rounds in one optimizer step.
    pub batches_per_step: usize,
    /// Rounds in the epoch. Each is one batch on each rank.
    pub rounds: usize,
    /// The most rounds among which rows are matched by cost.
    pub window: usize,
    /// Without one, nothing is mixed or shuffled.
    pub seed: Option<u64>,
}

impl Settings {
    /// The rows in one round.
    pub fn round_rows(&self) -> usize {
        self.ranks * self.rows_per_batch
    }
}

/// The epoch that some rows are a shard of. Its shards share the work that it may take.
#[derive(Clone, Copy, Debug)]
pub(super) struct Share {
    pub shards: usize,
    pub epoch_samples: usize,
}

/// The samples, and a valid packing of them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Packed<'a> {
    /// The room that each takes in a row.
    pub sizes: &'a [u32],
    /// The cost of each.
    pub costs: &'a [f64],
    /// The other limits on a row.
    pub budgets: Budgets<'a>,
    /// The row of each.
    pub row_of: &'a [u32],
    /// The number of rows.
    pub rows: usize,
}

/// The batches of an epoch, round by round and rank by rank.
#[derive(Clone, Debug, Default)]
pub struct Epoch {
    /// The samples of each, row after row.
    pub batches: Groups,
    /// The cost of each.
    pub loads: Vec<f64>,
    /// The sum over rounds of the largest load, had the same rows been dealt as they came.
    pub unbalanced_makespan: f64,
    /// The real tokens in the batches.
    pub tokens: u64,
    /// Those of them that are past the end of a row.
    pub overflow: u64,
}

impl Epoch {
    /// These batches, and then the later ones.
    pub(super) fn followed_by(mut self, later: Self) -> Self {
        let before = self.batches.order.len() as u32;
        self.batches.offsets.extend(later.batches.offsets[1..].iter().map(|end| before + end));
        self.batches.order.extend(later.batches.order);
        self.loads.extend(later.loads);
        self.unbalanced_makespan += later.unbalanced_makespan;
        self.tokens += later.tokens;
        self.overflow += later.overflow;
        self
    }

    /// The time that waiting for the slowest rank adds, as a share of the time with none: as planned, and unbalanced.
    pub fn imbalances(&self, ranks: usize) -> [f64; 2] {
        let ideal = self.loads.iter().sum::<f64>() / ranks as f64;
        [Objective::Makespan.score(&self.loads, ranks), self.unbalanced_makespan]
            .map(|makespan| if ideal > 0.0 { (makespan / ideal - 1.0).max(0.0) } else { 0.0 })
    }

    /// The share of the room in `rows` rows that real tokens take. A sample that overflows widens its row.
    pub fn efficiency(&self, rows: u64, capacity: u32) -> f64 {
        let room = rows * u64::from(capacity) + self.overflow;
        if room == 0 { 1.0 } else { self.tokens as f64 / room as f64 }
    }
}

/// Rows that `settings.rounds` has no place for are left out, and where it has more places than there are samples,
/// some are repeated. Without `random`, nothing is mixed or shuffled.
pub(super) fn plan_rows(
    packed: &Packed,
    settings: &Settings,
    share: Share,
    mut random: Option<Random>,
    cancel: &Cancel,
) -> Result<Epoch, Cancelled> {
    let round_rows = settings.round_rows();
    let mut rows = Groups::of(packed.row_of, packed.rows);
    rows.split_to(settings.rounds * round_rows, packed.sizes);
    let mut sequence: Vec<u32> = (0..rows.count() as u32).collect();
    if let Some(random) = &mut random {
        let (mut row_of, count) = (rows.group_of(packed.sizes.len()), rows.count());
        drop(rows);
        mix(
            &mut row_of,
            count,
            (packed.sizes, settings.capacity, packed.budgets),
            share.shards,
            random,
            cancel,
        )?;
        rows = Groups::of(&row_of, count);
        random.shuffle(&mut sequence);
    } else {
        sequence.sort_by_key(|&row| rows.get(row as usize)[0]);
    }

    let cost_of = |row: &[u32]| row.iter().map(|&sample| packed.costs[sample as usize]).sum::<f64>();
    let mut coming = sequence.iter().cycle().map(|&row| rows.get(row as usize));
    let work_a_sample = work_a_sample(share.epoch_samples as u64);
    let mut planned = Epoch::default();
    planned.batches.order.reserve(rows.order.len());
    // Windows are of one size, since a short one at the end would be the worst balanced.
    let windows = settings.rounds.div_ceil(settings.window);
    for window in 0..windows {
        let rounds = settings.rounds * (window + 1) / windows - settings.rounds * window / windows;
        let mut window: Vec<(&[u32], f64)> =
            coming.by_ref().take(rounds * round_rows).map(|row| (row, cost_of(row))).collect();
        let loads: Vec<f64> =
            window.chunks(settings.rows_per_batch).map(|batch| batch.iter().map(|row| row.1).sum()).collect();
        planned.unbalanced_makespan += Objective::Makespan.score(&loads, settings.ranks);
        if settings.ranks > 1 {
            window.sort_by(|a, b| b.1.total_cmp(&a.1));
        }
        let mut rounds: Vec<&[(&[u32], f64)]> = window.chunks(round_rows).collect();
        if let Some(random) = &mut random {
            random.shuffle(&mut rounds);
        }
        for round in rounds {
            // Else the first rank would always have the costliest row.
            let turn = random.as_mut().map_or(0, |random| random.below(settings.ranks));
            planned.add_round(round, turn, packed, settings, work_a_sample, cancel)?;
        }
    }
    Ok(planned)
}

/// What balancing may take for each of an epoch's samples.
pub(super) fn work_a_sample(samples: u64) -> u64 {
    WORK_A_SAMPLE.max(WORK_AN_EPOCH / samples.max(1)).min(50 * WORK_A_SAMPLE)
}

impl Epoch {
    /// Balances one round. Its rows come by falling cost, and are first dealt to and fro from rank `turn`.
    pub(super) fn add_round(
        &mut self,
        round: &[(&[u32], f64)],
        turn: usize,
        packed: &Packed,
        settings: &Settings,
        work_a_sample: u64,
        cancel: &Cancel,
    ) -> Result<(), Cancelled> {
        cancel.check()?;
        let &Settings { ranks, rows_per_batch, .. } = settings;
        let batches = (0..ranks).map(|rank| {
            let place = if rank < turn { rank + ranks - turn } else { rank - turn };
            (0..rows_per_batch)
                .map(move |lap| round[lap * ranks + if lap % 2 == 0 { place } else { ranks - 1 - place }])
        });
        let first = self.loads.len();
        self.loads.extend(batches.clone().map(|rows| rows.map(|(_, cost)| cost).sum::<f64>()));
        let loads = &mut self.loads[first..];
        let enough = loads.iter().sum::<f64>() / ranks as f64 * (1.0 + TOLERANCE);
        if loads.iter().all(|&load| load <= enough) {
            for rows in batches {
                self.batches.push(rows.flat_map(|(row, _)| row).copied());
            }
            return Ok(());
        }

        let (mut samples, mut bin_of) = (Vec::new(), Vec::new());
        for (at, &(row, _)) in round.iter().enumerate() {
            let (lap, place) = (at / ranks, at % ranks);
            let rank = (turn + if lap % 2 == 0 { place } else { ranks - 1 - place }) % ranks;
            samples.extend_from_slice(row);
            bin_of.resize(samples.len(), (rank * rows_per_batch + lap) as u32);
        }
        let costs: Vec<f64> = samples.iter().map(|&sample| packed.costs[sample as usize]).collect();
        let tokens: Vec<u32> = samples.iter().map(|&sample| packed.sizes[sample as usize]).collect();
        let footprints = packed.budgets.gather(samples.iter().copied());
        let problem = Problem {
            tokens: &tokens,
            capacity: settings.capacity,
            budgets: Budgets { footprints: &footprints, ..packed.budgets },
            max_items: settings.max_samples,
            bins_per_slot: rows_per_batch,
            ..Problem::new(&costs, ranks)
        };
        let solver = Solver::new(&problem);
        let mut layout = solver.layout(&bin_of);
        let work = &mut SearchBudget::new(work_a_sample * samples.len() as u64, cancel);
        layout.refine(0..ranks, &[], solver.lower_bound(&[]) * (1.0 + TOLERANCE), work)?;
        loads.copy_from_slice(layout.loads());
        let rows = Groups::of(&layout.bin_of(), round.len());
        for rank in 0..ranks {
            let batch =
                rows.range(rank * rows_per_batch).start..rows.range((rank + 1) * rows_per_batch - 1).end;
            self.batches.push(rows.order[batch].iter().map(|&at| samples[at as usize]));
        }
        Ok(())
    }
}
