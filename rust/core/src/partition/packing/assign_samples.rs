//! The second pass over the samples: each takes the next bin that has a place for its class.

use super::instance::Run;

/// The class, and the bin, of a sample that is dropped. As a signed number it is -1.
pub const DROPPED: u32 = u32::MAX;

/// The bins that a class is being dealt to. It is apart from the rest of its state to keep the hot loop in cache.
#[derive(Clone, Copy, Default)]
struct Cursor {
    next: u32,
    end: u32,
}

pub struct Dealer {
    cursors: Vec<Cursor>,
    /// For each class, its current run. A run is gone through once for each of its copies.
    current: Vec<usize>,
    runs: Vec<Run>,
}

impl Dealer {
    pub fn new(runs: Vec<Run>, classes: usize) -> Self {
        let mut current = vec![0; classes];
        for (at, run) in runs.iter().enumerate().rev() {
            current[run.class as usize] = at;
        }
        Self { cursors: vec![Cursor::default(); classes], current, runs }
    }

    /// Writes a bin for each class.
    pub fn deal(&mut self, classes: impl Iterator<Item = u32>, bin_of: &mut [u32]) {
        let Self { cursors, current, runs } = self;
        let cursors = cursors.as_mut_slice();
        for (bin, class) in bin_of.iter_mut().zip(classes) {
            let Some(cursor) = cursors.get_mut(class as usize) else {
                *bin = DROPPED;
                continue;
            };
            if cursor.next == cursor.end {
                *cursor = next_round(runs, &mut current[class as usize]);
            }
            *bin = cursor.next;
            cursor.next += 1;
        }
    }
}

#[cold]
fn next_round(runs: &mut [Run], current: &mut usize) -> Cursor {
    // Runs give out only if another thread changed the lengths between the passes.
    let Some(run) = runs.get_mut(*current) else { return Cursor { next: 0, end: 1 } };
    run.copies -= 1;
    *current += usize::from(run.copies == 0);
    Cursor { next: run.first, end: run.first + run.bins }
}
