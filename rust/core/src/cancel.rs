//! Stopping long work from another thread, and seeing how far it has got.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

/// A flag that long work polls. Only the calling thread sees signals, so it is the one that sets this.
#[derive(Debug, Default)]
pub struct Cancel {
    is_set: AtomicBool,
    expected: AtomicUsize,
    done: AtomicUsize,
}

/// The work was stopped before it finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cancelled")]
pub struct Cancelled;

impl Cancel {
    /// Asks the work to stop.
    pub fn set(&self) {
        self.is_set.store(true, Ordering::Relaxed);
    }

    /// Announces so many more steps of the work.
    pub fn expect(&self, steps: usize) {
        self.expected.fetch_add(steps, Ordering::Relaxed);
    }

    /// Counts so many of those as done.
    pub fn advance(&self, steps: usize) {
        self.done.fetch_add(steps, Ordering::Relaxed);
    }

    /// The steps that are done, and those announced.
    pub fn progress(&self) -> (usize, usize) {
        (self.done.load(Ordering::Relaxed), self.expected.load(Ordering::Relaxed))
    }

    /// Polls the flag.
    ///
    /// # Errors
    /// Once the flag is set.
    pub fn check(&self) -> Result<(), Cancelled> {
        if self.is_set.load(Ordering::Relaxed) { Err(Cancelled) } else { Ok(()) }
    }
}
