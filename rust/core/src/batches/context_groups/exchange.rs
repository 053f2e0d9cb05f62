//! Exchanges that hasten each micro-batch's slowest group, and delay no micro-batch.
//!
//! The slowest gives a sample to another group, perhaps for one a little shorter. That group may be in any
//! micro-batch where it would otherwise wait.

use super::schedule::{Group, Schedule, slowest};
use super::{ROUNDING, Step};
use crate::cancel::{Cancel, Cancelled};
use crate::search_budget::SearchBudget;

const WORK_A_SAMPLE: u64 = 1000;
/// A sample is offered for each of this many that are next shorter.
const NEIGHBOURS: usize = 48;

struct Exchanges<'a> {
    step: &'a Step<'a>,
    falling: &'a [u32],
    batches: &'a mut [Vec<Group>],
    /// When each micro-batch finishes.
    finishes: Vec<f64>,
    /// For each sample, its index in `falling`, its micro-batch and its group there.
    places: Vec<(usize, usize, usize)>,
}

/// `falling` has the samples by length.
pub fn refine(
    step: &Step,
    falling: &[u32],
    schedule: &mut Schedule,
    cancel: &Cancel,
) -> Result<(), Cancelled> {
    let mut places = vec![(0, 0, 0); falling.len()];
    for (batch, groups) in schedule.batches.iter().enumerate() {
        for (at, group) in groups.iter().enumerate() {
            group.samples.iter().for_each(|&sample| places[sample as usize] = (0, batch, at));
        }
    }
    falling.iter().enumerate().for_each(|(place, &sample)| places[sample as usize].0 = place);
    let finishes = schedule.batches.iter().map(|groups| slowest(groups)).collect();
    let mut exchanges = Exchanges { step, falling, batches: &mut schedule.batches, finishes, places };
    let mut work = SearchBudget::new(WORK_A_SAMPLE * falling.len().max(256) as u64, cancel);
    let mut has_gained = true;
    while std::mem::take(&mut has_gained) {
        for batch in 0..exchanges.batches.len() {
            has_gained |= work.remains()? && exchanges.relieve(batch, &mut work);
        }
    }
    Ok(())
}

impl Exchanges<'_> {
    /// Makes the best exchange for a micro-batch's slowest group, and returns whether there was one.
    fn relieve(&mut self, batch: usize, work: &mut SearchBudget) -> bool {
        let (step, groups) = (self.step, &self.batches[batch]);
        let Some((at, late)) = groups.iter().enumerate().max_by_key(|(_, group)| group.time.to_bits()) else {
            return false;
        };
        let (mut best, mut most_gain) = (None, late.time * ROUNDING);
        let mut offer = |given: u32, taken: Option<u32>, (other_batch, other): (usize, usize)| {
            let early = &self.batches[other_batch][other];
            let change = |size: usize| {
                (step.work(given, size) - taken.map_or(0.0, |taken| step.work(taken, size))) / size as f64
            };
            let tokens = step.tokens(given) - taken.map_or(0, |taken| step.tokens(taken));
            let slack = self.finishes[other_batch] - early.time - change(early.size);
            let gain = change(late.size).min(slack);
            if gain > most_gain
                && early.tokens + tokens <= step.capacity(early.size)
                && (other_batch, other) != (batch, at)
            {
                (best, most_gain) = (Some((given, taken, other_batch, other)), gain);
            }
        };
        for &given in &late.samples {
            for &taken in self.falling[self.places[given as usize].0 + 1..].iter().take(NEIGHBOURS) {
                let (_, other_batch, other) = self.places[taken as usize];
                offer(given, Some(taken), (other_batch, other));
            }
        }
        if let Some(&shortest) =
            late.samples.iter().min_by_key(|&&sample| step.tokens(sample)).filter(|_| late.samples.len() > 1)
        {
            (0..groups.len()).for_each(|other| offer(shortest, None, (batch, other)));
        }
        work.spend(50 + 5 * (NEIGHBOURS * late.samples.len() + groups.len()));
        let Some((given, taken, other_batch, other)) = best else { return false };
        self.carry(given, other_batch, other);
        if let Some(taken) = taken {
            self.carry(taken, batch, at);
        }
        for changed in [batch, other_batch] {
            self.finishes[changed] = slowest(&self.batches[changed]);
        }
        true
    }

    fn carry(&mut self, sample: u32, batch: usize, at: usize) {
        let (place, old_batch, old) = self.places[sample as usize];
        self.places[sample as usize] = (place, batch, at);
        self.batches[old_batch][old].samples.retain(|&other| other != sample);
        self.batches[old_batch][old].measure(self.step);
        self.batches[batch][at].samples.push(sample);
        self.batches[batch][at].measure(self.step);
    }
}
