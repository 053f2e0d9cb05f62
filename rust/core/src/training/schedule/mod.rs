//! Pipeline schedules: how long they take on unequal slots, and what each stage holds meanwhile.
//!
//! GPipe, 1F1B and interleaved 1F1B (Narayanan et al., arXiv 2104.04473) are one order with different
//! warm-ups: a stage runs some forwards, then alternates, then drains. Forwards visit the chunks in rounds
//! of micro-batches, and backwards visit them in reverse. Slots are numbered `chunk * stages + stage`.

use std::collections::VecDeque;

use super::cost::kernels::Passes;
use super::layout::{Degrees, Schedule};

/// A long step is simulated for this many rounds and for half as many, and extended at the rate between.
/// On slots that differ by up to two times, that is 0.1% from the full simulation on average and 2% at worst.
const SIMULATED_ROUNDS: u64 = 4;

/// The order of work in one step.
#[derive(Clone, Copy, Debug)]
pub struct Pipeline {
    stages: u64,
    chunks: u64,
    micro_batches: u64,
    /// Micro-batches that pass one chunk before the stage turns to the next.
    round: u64,
    schedule: Schedule,
}

impl Pipeline {
    pub fn new(degrees: &Degrees, micro_batches: u64) -> Self {
        let stages = degrees.pp;
        let rounds = (micro_batches / stages).max(1);
        let round = if degrees.vpp > 1 && micro_batches.is_multiple_of(rounds) {
            micro_batches / rounds
        } else {
            stages
        };
        Self { stages, chunks: degrees.vpp, micro_batches, round, schedule: degrees.schedule }
    }

    /// Forwards that a stage has run when its first backward starts.
    pub fn in_flight(&self, stage: usize) -> u64 {
        let later = self.stages - 1 - stage as u64;
        let all = self.micro_batches * self.chunks;
        match self.schedule {
            Schedule::Gpipe => all,
            _ if self.chunks == 1 => all.min(later + 1),
            _ => all.min(2 * later + (self.chunks - 1) * self.round + 1),
        }
    }

    /// The most that a stage holds at once, when each forward of a chunk keeps `kept(chunk)`.
    pub fn peak_held(&self, stage: usize, kept: impl Fn(usize) -> f64) -> f64 {
        let (warmup, round, chunks) = (self.in_flight(stage), self.round, self.chunks);
        if chunks == 1 {
            return warmup as f64 * kept(0);
        }
        let forward = |index: u64| kept((index / round % chunks) as usize);
        let backward = |index: u64| kept((chunks - 1 - index / round % chunks) as usize);
        let mut held: f64 =
            (0..warmup).step_by(round as usize).map(|at| round.min(warmup - at) as f64 * forward(at)).sum();
        // The sum moves in a straight line until either direction changes chunk, and repeats after a cycle.
        let (mut peak, mut done) = (held, 0);
        let steady = (self.micro_batches * chunks - warmup).min(round * chunks);
        while done < steady {
            let run = (round - done % round).min(round - (warmup + done) % round).min(steady - done);
            held += run as f64 * (forward(warmup + done) - backward(done));
            peak = peak.max(held);
            done += run;
        }
        peak
    }

    /// A time that [`Self::step_s`] is never below: a stage's own work, after the first micro-batch has
    /// reached it and before the last has left.
    pub fn least_s(&self, slots: &[Passes], delay_s: f64) -> f64 {
        let (mut upstream_s, mut least_s) = (0.0, 0.0_f64);
        for stage in 0..self.stages as usize {
            least_s = least_s.max(upstream_s + self.micro_batches as f64 * self.stage_s(slots, stage));
            upstream_s += slots[stage].total() + 2.0 * delay_s;
        }
        least_s
    }

    /// The time of a step, when a message between stages arrives `delay_s` after it is sent.
    pub fn step_s(&self, slots: &[Passes], delay_s: f64) -> f64 {
        let least_s = self.least_s(slots, delay_s);
        if self.stages == 1 {
            return least_s;
        }
        let simulate = |micro_batches| Self { micro_batches, ..*self }.simulate(slots, delay_s);
        let whole_rounds = self.chunks == 1 || self.micro_batches.is_multiple_of(self.round);
        let long = SIMULATED_ROUNDS * self.round;
        if whole_rounds && self.micro_batches <= long + long / 2 {
            return simulate(self.micro_batches).max(least_s);
        }
        let long_s = simulate(long);
        let each_s = (long_s - simulate(long / 2)) / (long / 2) as f64;
        (long_s + (self.micro_batches as f64 - long as f64) * each_s).max(least_s)
    }

    fn stage_s(&self, slots: &[Passes], stage: usize) -> f64 {
        slots[stage..].iter().step_by(self.stages as usize).map(|slot| slot.total()).sum()
    }

    /// Runs every stage as far as its messages allow, until all are done. Messages arrive in the order in
    /// which they are needed, so a queue for each stage and direction is all the state there is.
    fn simulate(&self, slots: &[Passes], delay_s: f64) -> f64 {
        let (stages, last_slot) = (self.stages as usize, slots.len() - 1);
        let all = self.micro_batches * self.chunks;
        let mut workers: Vec<Worker> = (0..stages).map(|stage| Worker::new(self.in_flight(stage))).collect();
        let mut runnable = vec![0];
        while let Some(stage) = runnable.pop() {
            let (next, previous) = ((stage + 1) % stages, (stage + stages - 1) % stages);
            loop {
                let worker = &mut workers[stage];
                let forward = worker.forwards.done < all.min(worker.backwards.done + worker.in_flight);
                if !forward && worker.backwards.done == all {
                    break;
                }
                let direction = if forward { &mut worker.forwards } else { &mut worker.backwards };
                let chunk = if forward { direction.chunk } else { self.chunks - 1 - direction.chunk };
                let slot = chunk as usize * stages + stage;
                let (source, sink) = if forward { (0, last_slot) } else { (last_slot, 0) };
                let Some(ready_s) = (if slot == source { Some(0.0) } else { direction.inbox.pop_front() })
                else {
                    worker.waiting = true;
                    break;
                };
                direction.advance(self);
                worker.clock_s = worker.clock_s.max(ready_s)
                    + if forward { slots[slot].forward } else { slots[slot].backward };
                if slot != sink {
                    let (arrival_s, to) = (worker.clock_s + delay_s, if forward { next } else { previous });
                    let receiver = &mut workers[to];
                    if forward { &mut receiver.forwards } else { &mut receiver.backwards }
                        .inbox
                        .push_back(arrival_s);
                    if std::mem::take(&mut receiver.waiting) {
                        runnable.push(to);
                    }
                }
            }
        }
        debug_assert!(workers.iter().all(|worker| worker.backwards.done == all), "{self:?} deadlocks");
        workers[0].clock_s
    }
}

struct Worker {
    clock_s: f64,
    in_flight: u64,
    waiting: bool,
    forwards: Direction,
    backwards: Direction,
}

impl Worker {
    fn new(in_flight: u64) -> Self {
        Self {
            clock_s: 0.0,
            in_flight,
            waiting: true,
            forwards: Direction::default(),
            backwards: Direction::default(),
        }
    }
}

/// A stage's progress through its forwards, or its backwards.
#[derive(Default)]
struct Direction {
    done: u64,
    chunk: u64,
    done_in_round: u64,
    inbox: VecDeque<f64>,
}

impl Direction {
    fn advance(&mut self, pipeline: &Pipeline) {
        self.done += 1;
        self.done_in_round += 1;
        if self.done_in_round == pipeline.round {
            self.done_in_round = 0;
            self.chunk = if self.chunk + 1 == pipeline.chunks { 0 } else { self.chunk + 1 };
        }
    }
}

#[cfg(test)]
mod tests;
