//! Micro-batches one after another, each filled up to a finishing time. A beam search chooses those times.
//!
//! A sample's height is its time in its least group. Groups are opened roughly tallest first, so that a micro-batch has
//! groups of like height, each at the least size that meets the time. The longest samples that fit then fill it up.

use std::cmp::Reverse;

use super::Step;
use super::schedule::{Group, Schedule};
use crate::cancel::{Cancel, Cancelled};

/// Filling a wide group costs most traffic, so it gets an earlier pick: a height counts times this power of the size.
/// On Mooncake's lengths, a step is 0.7 points longer with 0, and 0.15 with 1, which is nearly longest first.
const WIDTH_POWER: f64 = 0.4;
/// Each state of the beam places every sample about this often.
const PASSES: usize = 16;
/// Fewer get as much work as this many.
const FEW_SAMPLES: usize = 128;
/// The most finishing times that a state tries.
const MOST_TRIES: u32 = 64;
/// The samples times the width of the beam, if that is within [`WIDTHS`].
const BEAM_SAMPLES: usize = 1536;
const WIDTHS: (usize, usize) = (2, 16);
/// Costs that are given need not fall with the length, so a search by length may land this many samples too soon.
const MOST_SKIPPED: usize = 32;
/// Openers that wait for the next micro-batch. Without a limit, a long step could take time in its square.
const MOST_PASSED_OVER: usize = 1024;
/// Its multiples spread evenly over 0 to 1, however few are taken.
const GOLDEN: f64 = 0.618_033_988_749_895;

/// The samples in the two orders that filling needs.
pub struct Pool<'a> {
    step: &'a Step<'a>,
    /// By length. A sample's place is its index here.
    pub falling: Vec<u32>,
    /// The tokens and the cost at each place.
    items: Vec<(f64, f64)>,
    /// The work in its least group at each place.
    least_work: Vec<f64>,
    /// Places, in the order in which they open groups.
    openers: Vec<usize>,
}

/// How a micro-batch is filled.
#[derive(Clone, Copy)]
struct Choice {
    /// No group is smaller, unless too few ranks are free.
    least: usize,
    finish: f64,
}

/// First-fit decreasing into the widest groups, with no thought for time.
const PACK: Choice = Choice { least: usize::MAX, finish: f64::INFINITY };

/// What is left after some micro-batches.
#[derive(Clone)]
struct Rest {
    /// A bit for each place.
    is_left: Vec<u64>,
    /// The first of the openers that is left.
    next_opener: usize,
    samples: usize,
    tokens: f64,
    least_work: f64,
    /// The time of those micro-batches.
    spent: f64,
    /// Where the search keeps the last of their choices.
    history: Option<usize>,
}

impl Rest {
    fn has(&self, place: usize) -> bool {
        self.is_left[place / 64] >> (place % 64) & 1 == 1
    }

    /// The first place from this one on.
    fn first_from(&self, place: usize) -> Option<usize> {
        let (mut word, mut bits) = (place / 64, self.is_left.get(place / 64)? & u64::MAX << (place % 64));
        while bits == 0 {
            word += 1;
            bits = *self.is_left.get(word)?;
        }
        Some(64 * word + bits.trailing_zeros() as usize)
    }
}

impl<'a> Pool<'a> {
    pub fn new(step: &'a Step<'a>) -> Self {
        let mut falling: Vec<u32> = step.samples().collect();
        falling.sort_by_key(|&sample| Reverse((step.tokens(sample), step.work(sample, 1).to_bits())));
        let items =
            falling.iter().map(|&sample| (step.tokens(sample) as f64, step.work(sample, 1))).collect();
        let least_work: Vec<f64> =
            falling.iter().map(|&sample| step.work(sample, step.least_size(sample))).collect();
        let mut openers: Vec<usize> = (0..falling.len()).collect();
        let weight = |place: usize| libm::pow(step.least_size(falling[place]) as f64, WIDTH_POWER - 1.0);
        openers.sort_by_cached_key(|&place| Reverse((least_work[place] * weight(place)).to_bits()));
        Self { step, falling, items, least_work, openers }
    }

    fn all(&self) -> Rest {
        Rest {
            is_left: self.falling.chunks(64).map(|places| u64::MAX >> (64 - places.len())).collect(),
            next_opener: 0,
            samples: self.falling.len(),
            tokens: self.items.iter().map(|&(tokens, _)| tokens).sum(),
            least_work: self.least_work.iter().sum(),
            spent: 0.0,
            history: None,
        }
    }

    /// The least size at which a sample meets the time, or else the largest of at most `free` ranks.
    fn size_for(&self, sample: u32, choice: Choice, free: usize) -> Option<usize> {
        let mut found = None;
        for size in self.step.sizes_for(sample).take_while(|&size| size <= free) {
            found = Some(size);
            if size >= choice.least && self.step.work(sample, size) <= choice.finish * size as f64 {
                break;
            }
        }
        found
    }

    /// Takes one micro-batch out of `rest`, and tells `put` of each sample and of the size of any group that it opens.
    fn fill(&self, rest: &mut Rest, choice: Choice, mut put: impl FnMut(u32, Option<usize>)) {
        let (step, mut free, mut slowest) = (self.step, self.step.rules.ranks, 0.0_f64);
        let mut passed_over = 0;
        for &opener in &self.openers[rest.next_opener..] {
            if free == 0 || rest.samples == 0 || passed_over > MOST_PASSED_OVER {
                break;
            }
            if !rest.has(opener) {
                continue;
            }
            let (sample, finish) = (self.falling[opener], choice.finish.max(slowest));
            // One that is too tall for the ranks still free waits for the next micro-batch, unless it is the first.
            let is_timely =
                |&size: &usize| free == step.rules.ranks || step.work(sample, size) <= finish * size as f64;
            let Some(size) = self.size_for(sample, choice, free).filter(is_timely) else {
                passed_over += 1;
                continue;
            };
            let (traffic, most_work) = (step.rules.traffic * (size - 1) as f64, finish * size as f64);
            let (mut room, mut work) = (step.capacity(size) as f64, 0.0);
            let (mut next, mut opened) = (Some(opener), Some(size));
            while let Some(place) = next {
                let (tokens, cost) = self.items[place];
                (room, work) = (room - tokens, work + cost + traffic * tokens);
                rest.is_left[place / 64] ^= 1 << (place % 64);
                (rest.samples, rest.tokens) = (rest.samples - 1, rest.tokens - tokens);
                rest.least_work -= self.least_work[place];
                put(self.falling[place], opened.take());
                next = self.longest(rest, |&(tokens, cost)| {
                    (tokens - room).max(work + cost + traffic * tokens - most_work) > 0.0
                });
            }
            (free, slowest) = (free - size, slowest.max(work / size as f64));
        }
        rest.next_opener +=
            self.openers[rest.next_opener..].iter().take_while(|&&place| !rest.has(place)).count();
        rest.spent += slowest;
    }

    /// The first place that is left and fits.
    fn longest(&self, rest: &Rest, is_too_much: impl Fn(&(f64, f64)) -> bool) -> Option<usize> {
        if self.items.last().is_none_or(&is_too_much) {
            return None;
        }
        let first = rest.first_from(self.items.partition_point(&is_too_much));
        let later = std::iter::successors(first, |&place| rest.first_from(place + 1));
        later.take(MOST_SKIPPED).find(|&place| !is_too_much(&self.items[place]))
    }

    fn after(&self, rest: &Rest, choice: Choice) -> Rest {
        let mut after = rest.clone();
        self.fill(&mut after, choice, |_, _| ());
        after
    }

    fn groups(&self, rest: &mut Rest, choice: Choice) -> Vec<Group> {
        let mut groups: Vec<(usize, Vec<u32>)> = Vec::new();
        self.fill(rest, choice, |sample, opened| match (opened, groups.last_mut()) {
            (None, Some((_, samples))) => samples.push(sample),
            _ => groups.extend(opened.map(|size| (size, vec![sample]))),
        });
        groups.into_iter().map(|(size, samples)| Group::new(self.step, size, samples)).collect()
    }

    /// The schedule in which every micro-batch is packed.
    pub fn pack(&self, cancel: &Cancel) -> Result<Schedule, Cancelled> {
        let (mut rest, mut schedule) = (self.all(), Schedule::default());
        while rest.samples > 0 {
            cancel.check()?;
            schedule.batches.push(self.groups(&mut rest, PACK));
        }
        Ok(schedule)
    }

    /// A schedule of at most `count` micro-batches, in which some ranks may have no group yet.
    pub fn search(&self, least: usize, count: usize, cancel: &Cancel) -> Result<Option<Schedule>, Cancelled> {
        let (ranks, samples) = (self.step.rules.ranks as f64, self.falling.len());
        let width = (BEAM_SAMPLES / samples).clamp(WIDTHS.0, WIDTHS.1);
        let (mut beam, mut history, mut best) = (vec![self.all()], Vec::new(), None::<Rest>);
        let likely_count = count.min(2 * self.step.least_count());
        let mut keep = |choice: Choice, mut rest: Rest| {
            history.push((choice, rest.history.replace(history.len())));
            rest
        };
        for left in (0..count).rev() {
            cancel.check()?;
            let quota = PASSES * samples.max(FEW_SAMPLES) * width / beam.len() / likely_count;
            let mut next = Vec::new();
            for rest in &beam {
                if let Some((choice, end)) = self.last(rest, least)
                    && best.as_ref().is_none_or(|best| end.spent < best.spent)
                {
                    best = Some(keep(choice, end));
                }
                next.extend(self.successors(rest, least, left, quota));
            }
            let to_beat = best.as_ref().map_or(f64::INFINITY, |best| best.spent);
            next.retain(|(.., rest)| rest.spent + rest.least_work / ranks < to_beat);
            next.sort_by(|one, other| one.0.total_cmp(&other.0));
            next.dedup_by_key(|(estimate, ..)| estimate.to_bits());
            beam = next.into_iter().take(width).map(|(_, choice, rest)| keep(choice, rest)).collect();
            if beam.is_empty() {
                break;
            }
        }
        Ok(best.map(|end| {
            let chosen: Vec<usize> = std::iter::successors(end.history, |&at| history[at].1).collect();
            let mut rest = self.all();
            Schedule {
                batches: chosen.iter().rev().map(|&at| self.groups(&mut rest, history[at].0)).collect(),
            }
        }))
    }

    /// Ways to fill a micro-batch that `left` more follow, each with an estimate of the whole step. They are tried
    /// until about `quota` samples have been placed.
    fn successors(&self, rest: &Rest, least: usize, left: usize, quota: usize) -> Vec<(f64, Choice, Rest)> {
        let (step, mut found, mut placed) = (self.step, Vec::new(), 0);
        let (ranks, capacity) = (step.rules.ranks as f64, step.capacity(step.rules.ranks) as f64);
        let opener = self.openers[rest.next_opener];
        let height = self.least_work[opener] / step.least_size(self.falling[opener]) as f64;
        // From nearly an even share of the work or half the first height, to that height or well past a full batch.
        let even = rest.least_work / ranks / (left + 1) as f64;
        let brimful = rest.least_work / ranks * (capacity / rest.tokens).min(1.0);
        let (low, high) = ((0.8 * even).max(0.45 * height), (1.5 * brimful).max(height));
        let finishes = (0..MOST_TRIES).map(|at| high - (high - low) * (f64::from(at) * GOLDEN).fract());
        let choices = [PACK].into_iter().chain(finishes.map(|finish| Choice { least, finish }));
        for (at, choice) in choices.enumerate().take_while(|_| left > 0) {
            if at > 3 && placed > quota {
                break;
            }
            let after = self.after(rest, choice);
            placed += rest.samples - after.samples + 4;
            let fill = after.tokens / (left as f64 * capacity);
            if fill <= 1.0 && after.samples > 0 {
                // The fuller the micro-batches to come must be, the less their groups can be matched.
                let waste = 0.001 * fill * fill / (1.001 - fill);
                found.push((after.spent + after.least_work / ranks * (1.0 + waste), choice, after));
            }
        }
        found
    }

    /// A micro-batch that leaves nothing, at about the least finishing time that does.
    fn last(&self, rest: &Rest, least: usize) -> Option<(Choice, Rest)> {
        let ranks = self.step.rules.ranks;
        if rest.tokens > self.step.capacity(ranks) as f64 {
            return None;
        }
        let ending =
            |choice: Choice| Some((choice, self.after(rest, choice))).filter(|(_, end)| end.samples == 0);
        let opener = self.falling[self.openers[rest.next_opener]];
        let mut low = (rest.least_work / ranks as f64).max(self.step.least_time(opener));
        for growth in [1.04, 1.1, 1.25, 1.6, 3.0, 10.0] {
            let Some(mut best) = ending(Choice { least, finish: low * growth }) else {
                low *= growth;
                continue;
            };
            for _ in 0..3 {
                let finish = f64::midpoint(low, best.0.finish);
                match ending(Choice { least, finish }) {
                    Some(sooner) => best = sooner,
                    None => low = finish,
                }
            }
            return Some(best);
        }
        ending(PACK)
    }
}
