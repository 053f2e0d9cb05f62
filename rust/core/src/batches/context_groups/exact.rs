//! Branch and bound for a few samples: each in turn joins a group, or opens one of any size in any micro-batch.

use super::schedule::{Group, Schedule};
use super::{ROUNDING, Step};

/// Past these, a search that is bounded as this one is would seldom end or gain.
const MOST_SAMPLES: usize = 10;
const MOST_TRIALS: u32 = 50_000;

struct Search<'a> {
    step: &'a Step<'a>,
    count: usize,
    partial: Schedule,
    best: &'a mut Option<Schedule>,
    to_beat: f64,
    trials: u32,
}

/// Replaces `best` with any better schedule of at most `count` micro-batches. Returns whether none is better still.
pub fn search(step: &Step, falling: &[u32], count: usize, best: &mut Option<Schedule>) -> bool {
    let to_beat = best.as_ref().map_or(f64::INFINITY, |best| best.time() * (1.0 - ROUNDING));
    let mut search = Search { step, count, partial: Schedule::default(), best, to_beat, trials: 0 };
    falling.len() <= MOST_SAMPLES && search.place(falling)
}

impl Search<'_> {
    fn free(&self, batch: usize) -> usize {
        self.step.rules.ranks - self.partial.batches[batch].iter().map(|group| group.size).sum::<usize>()
    }

    /// Returns false if the search was cut short.
    fn place(&mut self, samples: &[u32]) -> bool {
        let (step, opened, time) = (self.step, self.partial.batches.len(), self.partial.time());
        let unfilled = (0..opened).filter(|&batch| self.free(batch) > 0).count();
        self.trials += 1;
        if time >= self.to_beat
            || unfilled + opened.next_multiple_of(step.rules.count_multiple) - opened > samples.len()
        {
            return true;
        }
        let Some((&sample, later)) = samples.split_first() else {
            (*self.best, self.to_beat) = (Some(self.partial.clone()), time * (1.0 - ROUNDING));
            return true;
        };
        for batch in 0..self.count.min(opened + 1) {
            self.partial.batches.resize(opened.max(batch + 1), Vec::new());
            for at in 0..self.partial.batches[batch].len() {
                let before = self.partial.batches[batch][at].clone();
                if before.tokens + step.tokens(sample) <= step.capacity(before.size) {
                    self.partial.batches[batch][at].samples.push(sample);
                    self.partial.batches[batch][at].measure(step);
                    if !self.place(later) {
                        return false;
                    }
                    self.partial.batches[batch][at] = before;
                }
            }
            let free = self.free(batch);
            for size in step.sizes_for(sample).take_while(|&size| size <= free) {
                self.partial.batches[batch].push(Group::new(step, size, vec![sample]));
                if self.trials > MOST_TRIALS || !self.place(later) {
                    return false;
                }
                self.partial.batches[batch].pop();
            }
        }
        self.partial.batches.truncate(opened);
        true
    }
}
