//! Partial plans, of which only those are kept that no other with the same GPUs equals or beats.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

use crate::serving::metrics::{Metric, Outcome};
use crate::serving::problem::Problem;

/// The totals that the goal reads, with zero for the others. Less is never worse in any.
pub type Merits = [f64; 7];

/// Picks an outcome's merits.
#[derive(Clone, Copy)]
pub struct Judge {
    first: bool,
    playback: bool,
    energy: bool,
    between_frames: bool,
    /// A first unit that is whole before this never decides the time to first frame.
    least_first_unit_s: f64,
}

impl Judge {
    pub fn new(problem: &Problem) -> Self {
        let reads = |metrics: &[Metric]| problem.goal.reads(metrics);
        Self {
            first: problem.workflow.overlap || reads(&[Metric::FirstChunkS]),
            playback: reads(&[Metric::TtffS]),
            energy: reads(&[Metric::EnergyJ]),
            between_frames: reads(&[Metric::TbfS]),
            least_first_unit_s: problem.least_first_unit_s(problem.fleet),
        }
    }

    pub fn merits(self, outcome: &Outcome) -> Merits {
        let only = |is_read: bool, total: f64| if is_read { total } else { 0.0 };
        [
            outcome.time_s,
            only(self.first, outcome.first_s),
            only(self.playback, outcome.lag_s),
            only(self.playback, outcome.first_unit_s.max(self.least_first_unit_s)),
            only(self.energy, outcome.work_j),
            only(self.energy, outcome.idle_w),
            only(self.between_frames, outcome.time_s - outcome.first_s),
        ]
    }
}

pub fn covers(a: &Merits, b: &Merits) -> bool {
    a.iter().zip(b).all(|(a, b)| a <= b)
}

/// The GPUs of each type as the fields of one number, so that two counts add in one step and a sum that is
/// over the fleet sets the spare top bit of its field.
pub struct Tally {
    /// The lowest bit of each type's field, and the field's width.
    fields: Vec<(u32, u32)>,
    top_bits: u128,
    fleet: u128,
}

impl Tally {
    /// None if the fleet is too large to count so.
    pub fn new(fleet: &[u64]) -> Option<Self> {
        let (mut tally, mut bit) = (Self { fields: Vec::new(), top_bits: 0, fleet: 0 }, 0);
        for &count in fleet {
            let width = (2 * count).checked_ilog2().map_or(0, |bits| bits + 2);
            tally.fields.push((bit, width));
            if width > 0 {
                tally.top_bits |= 1_u128.checked_shl(bit + width - 1)?;
                tally.fleet |= u128::from(count) << bit;
            }
            bit += width;
        }
        (bit < 128).then_some(tally)
    }

    pub fn of(&self, gpu: usize, count: u64) -> u128 {
        u128::from(count) << self.fields[gpu].0
    }

    pub fn count(&self, gpus: u128, gpu: usize) -> u64 {
        let (bit, width) = self.fields[gpu];
        (gpus >> bit) as u64 & ((1 << width) - 1)
    }

    /// Whether `a` has no more of any type than `b`.
    pub fn is_within(&self, a: u128, b: u128) -> bool {
        ((b | self.top_bits) - a) & self.top_bits == self.top_bits
    }

    pub fn fits(&self, gpus: u128) -> bool {
        self.is_within(gpus, self.fleet)
    }
}

/// Some stages, or one, with GPUs given.
#[derive(Clone, Copy, Debug)]
pub struct Partial {
    pub gpus: u128,
    pub outcome: Outcome,
    /// What it pays above the floors of the cut.
    pub waste: f64,
    /// Two indices by which its maker finds its groups again.
    pub source: (u32, u32),
}

pub struct Front {
    judge: Judge,
    /// Indices into `partials`, by their GPUs.
    rivals: HashMap<u128, Vec<u32>, BuildHasherDefault<Multiplier>>,
    partials: Vec<Partial>,
}

impl Front {
    pub fn new(judge: Judge) -> Self {
        Self { judge, rivals: HashMap::default(), partials: Vec::new() }
    }

    /// Returns whether it was kept, and how many it was compared with.
    pub fn offer(&mut self, partial: Partial) -> (bool, usize) {
        let (merits, rivals) =
            (self.judge.merits(&partial.outcome), self.rivals.entry(partial.gpus).or_default());
        let of = |&rival: &u32| self.judge.merits(&self.partials[rival as usize].outcome);
        let compared = rivals.len();
        if rivals.iter().any(|rival| covers(&of(rival), &merits)) {
            return (false, compared);
        }
        rivals.retain(|rival| !covers(&merits, &of(rival)));
        rivals.push(self.partials.len() as u32);
        self.partials.push(partial);
        (true, 2 * compared)
    }

    /// How many have been kept at some time.
    pub fn size(&self) -> usize {
        self.partials.len()
    }

    /// The survivors, least wasteful first.
    pub fn into_sorted(self) -> Vec<Partial> {
        let mut kept: Vec<u32> = self.rivals.into_values().flatten().collect();
        let waste = |index: u32| self.partials[index as usize].waste;
        kept.sort_unstable_by(|&a, &b| waste(a).total_cmp(&waste(b)).then(a.cmp(&b)));
        kept.into_iter().map(|index| self.partials[index as usize]).collect()
    }
}

/// The default hash would take longer than the rest of an offer.
#[derive(Default)]
struct Multiplier(u64);

impl Hasher for Multiplier {
    fn finish(&self) -> u64 {
        self.0.rotate_left(26)
    }

    fn write(&mut self, bytes: &[u8]) {
        for chunk in bytes.chunks(8) {
            let mut word = [0; 8];
            word[..chunk.len()].copy_from_slice(chunk);
            self.0 = (self.0 ^ u64::from_le_bytes(word)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        }
    }
}
