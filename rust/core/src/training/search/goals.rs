//! What a walk over the grid is looking for.

use crate::training::balance::Found;
use crate::training::layout::Degrees;

/// Keeps the best layouts that it is offered, and says what could still interest it. Ties go to the
/// layout that sorts first, so the result does not depend on the order of the walk.
pub trait Goal {
    /// Whether time matters. If not, no schedule is run, and every time offered is zero.
    const TIMED: bool;

    /// No layout that needs more memory than this is wanted.
    fn most_bytes(&self) -> u64;

    /// No layout that is slower than this is wanted.
    fn most_s(&self) -> f64 {
        f64::INFINITY
    }

    /// The same, for the variants of one layout.
    fn most_s_for(&self, _degrees: &Degrees) -> f64 {
        self.most_s()
    }

    /// Takes a layout within [`Self::most_bytes`].
    fn offer(&mut self, found: Found);

    /// Whether the walk can stop.
    fn is_met(&self) -> bool {
        false
    }
}

/// The fastest layouts that fit. Those that split the work alike are variants of one another (they differ in
/// chunks, ZeRO stage or recomputation, say), and only the fastest variant is kept.
pub struct Fastest {
    wanted: usize,
    capacity_bytes: u64,
    /// Fastest first.
    pub ranked: Vec<Found>,
}

fn split(degrees: &Degrees) -> (u64, u64, u64, u64, u64) {
    (degrees.tp, degrees.cp, degrees.pp, degrees.ep, degrees.micro_batch)
}

impl Fastest {
    pub fn new(wanted: usize, capacity_bytes: u64) -> Self {
        Self { wanted, capacity_bytes, ranked: Vec::new() }
    }

    fn variant_of(&self, degrees: &Degrees) -> Option<usize> {
        self.ranked.iter().position(|kept| split(&kept.degrees) == split(degrees))
    }
}

impl Goal for Fastest {
    const TIMED: bool = true;

    fn most_bytes(&self) -> u64 {
        self.capacity_bytes
    }

    fn most_s(&self) -> f64 {
        self.ranked.get(self.wanted - 1).map_or(f64::INFINITY, |last| last.step_s)
    }

    fn most_s_for(&self, degrees: &Degrees) -> f64 {
        self.variant_of(degrees).map_or(self.most_s(), |index| self.ranked[index].step_s)
    }

    fn offer(&mut self, found: Found) {
        if let Some(index) = self.variant_of(&found.degrees) {
            if self.ranked[index].key() <= found.key() {
                return;
            }
            self.ranked.remove(index);
        }
        self.ranked.insert(self.ranked.partition_point(|kept| kept.key() < found.key()), found);
        self.ranked.truncate(self.wanted);
    }
}

/// The layout that needs least memory.
#[derive(Default)]
pub struct Smallest(pub Option<Found>);

impl Goal for Smallest {
    const TIMED: bool = false;

    fn most_bytes(&self) -> u64 {
        self.0.as_ref().map_or(u64::MAX, |found| found.peak_bytes)
    }

    fn offer(&mut self, found: Found) {
        self.0 = self.0.take().into_iter().chain([found]).min_by_key(Found::key);
    }
}

/// Any layout that fits.
pub struct AnyFit {
    pub capacity_bytes: u64,
    pub found: bool,
}

impl Goal for AnyFit {
    const TIMED: bool = false;

    fn most_bytes(&self) -> u64 {
        self.capacity_bytes
    }

    fn offer(&mut self, _: Found) {
        self.found = true;
    }

    fn is_met(&self) -> bool {
        self.found
    }
}
