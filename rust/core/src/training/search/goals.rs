//! What a walk over the grid is looking for.

use crate::training::layout::Degrees;

/// Keeps the best layouts that it is offered, and says what could still interest it. Ties go to the
/// layout that sorts first, so the result does not depend on the order of the walk.
pub trait Goal {
    /// Whether time matters; if not, no schedule is run.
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
    fn offer(&mut self, degrees: Degrees, step_s: f64, peak_bytes: u64);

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
    /// Step time, memory and layout, fastest first.
    pub ranked: Vec<(f64, u64, Degrees)>,
}

fn split(degrees: &Degrees) -> (u64, u64, u64, u64, u64) {
    (degrees.tp, degrees.cp, degrees.pp, degrees.ep, degrees.micro_batch)
}

impl Fastest {
    pub fn new(wanted: usize, capacity_bytes: u64) -> Self {
        Self { wanted, capacity_bytes, ranked: Vec::new() }
    }

    fn variant_of(&self, degrees: &Degrees) -> Option<usize> {
        self.ranked.iter().position(|(_, _, kept)| split(kept) == split(degrees))
    }
}

impl Goal for Fastest {
    const TIMED: bool = true;

    fn most_bytes(&self) -> u64 {
        self.capacity_bytes
    }

    fn most_s(&self) -> f64 {
        self.ranked.get(self.wanted - 1).map_or(f64::INFINITY, |last| last.0)
    }

    fn most_s_for(&self, degrees: &Degrees) -> f64 {
        self.variant_of(degrees).map_or(self.most_s(), |index| self.ranked[index].0)
    }

    fn offer(&mut self, degrees: Degrees, step_s: f64, peak_bytes: u64) {
        let offered = (step_s, peak_bytes, degrees);
        if let Some(index) = self.variant_of(&degrees) {
            if self.ranked[index] <= offered {
                return;
            }
            self.ranked.remove(index);
        }
        self.ranked.insert(self.ranked.partition_point(|kept| *kept < offered), offered);
        self.ranked.truncate(self.wanted);
    }
}

/// The layout that needs least memory.
#[derive(Default)]
pub struct Smallest(pub Option<(u64, Degrees)>);

impl Goal for Smallest {
    const TIMED: bool = false;

    fn most_bytes(&self) -> u64 {
        self.0.map_or(u64::MAX, |(bytes, _)| bytes)
    }

    fn offer(&mut self, degrees: Degrees, _: f64, peak_bytes: u64) {
        self.0 = Some(self.0.map_or((peak_bytes, degrees), |kept| kept.min((peak_bytes, degrees))));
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

    fn offer(&mut self, _: Degrees, _: f64, _: u64) {
        self.found = true;
    }

    fn is_met(&self) -> bool {
        self.found
    }
}
