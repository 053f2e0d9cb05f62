//! Stopping long work from another thread.

use std::sync::atomic::{AtomicBool, Ordering};

/// A flag that long work polls. Only the calling thread sees signals, so it is the one that sets this.
#[derive(Debug, Default)]
pub struct Cancel(AtomicBool);

/// The work was stopped before it finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cancelled")]
pub struct Cancelled;

impl Cancel {
    /// Asks the work to stop.
    pub fn set(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Polls the flag.
    ///
    /// # Errors
    /// Once the flag is set.
    pub fn check(&self) -> Result<(), Cancelled> {
        if self.0.load(Ordering::Relaxed) { Err(Cancelled) } else { Ok(()) }
    }
}
