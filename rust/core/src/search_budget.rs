//! Searches are bounded by work done and never by the clock, so that they end alike on every machine.

use crate::cancel::{Cancel, Cancelled};

/// An allowance of work, in steps of roughly a nanosecond.
#[derive(Debug)]
pub struct SearchBudget<'a> {
    left: u64,
    cancel: &'a Cancel,
}

impl<'a> SearchBudget<'a> {
    /// An allowance of `steps`.
    pub fn new(steps: u64, cancel: &'a Cancel) -> Self {
        Self { left: steps, cancel }
    }

    /// Counts work that has been done.
    pub fn spend(&mut self, steps: usize) {
        self.left = self.left.saturating_sub(steps as u64);
    }

    /// The steps that are left.
    pub fn left(&self) -> u64 {
        self.left
    }

    /// Whether to go on.
    ///
    /// # Errors
    /// Once the work is cancelled.
    pub fn remains(&self) -> Result<bool, Cancelled> {
        self.cancel.check().map(|()| self.left > 0)
    }
}
