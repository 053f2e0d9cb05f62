//! Pipeline schedules: how long they take on unequal virtual stages, and what each stage holds meanwhile.
//!
//! GPipe, 1F1B and interleaved 1F1B (Narayanan et al., arXiv 2104.04473) are one order with different
//! warm-ups: a stage runs some forwards, then alternates, then drains. Forwards visit the chunks in rounds
//! of micro-batches, and backwards visit them in reverse. Virtual stages are numbered `chunk * stages + stage`.
//! The schedules that lay their chunks in a V have [a module](v) of their own.

pub mod timeline;
mod v;

use self::v::V;
use crate::training::cost::block::Deferred;
use crate::training::cost::kernels::FwdBwd;
use crate::training::spec::layout::{Degrees, Schedule};

/// A long step is simulated for this many rounds and for half as many, and extended at the rate between.
const SIMULATED_ROUNDS: u64 = 8;
/// A small pipeline gets as many rounds as make this many passes, since it can take long to settle and costs little.
const SIMULATED_PASSES: u64 = 4096;

/// The order of work in one step.
#[derive(Clone, Copy, Debug)]
pub(in crate::training) struct Pipeline {
    stages: u64,
    chunks: u64,
    micro_batches: u64,
    /// Micro-batches that pass one chunk before the stage turns to the next. At least one for each stage.
    round: u64,
    schedule: Schedule,
}

impl Pipeline {
    pub fn new(degrees: &Degrees, micro_batches: u64) -> Self {
        let stages = degrees.pp;
        let rounds = micro_batches / stages;
        let equal =
            degrees.schedule == Schedule::Interleaved && rounds > 0 && micro_batches.is_multiple_of(rounds);
        let round = if equal { micro_batches / rounds } else { stages };
        Self { stages, chunks: degrees.vpp, micro_batches, round, schedule: degrees.schedule }
    }

    /// The same, if it is a V.
    fn v(&self) -> Option<V> {
        let is_dual = self.schedule == Schedule::Dualpipev;
        self.schedule.is_v().then_some(V {
            stages: self.stages as usize,
            micro_batches: self.micro_batches as usize,
            is_dual,
        })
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

    /// The most that a stage holds at once, when each forward of a chunk keeps `kept(chunk)`, and a split backward pass
    /// adds `waiting(chunk)`.
    pub fn peak_held(
        &self,
        stage: usize,
        kept: impl Fn(usize) -> f64,
        waiting: impl Fn(usize) -> f64,
    ) -> f64 {
        if let Some(v) = self.v() {
            return v.peak_held(stage, kept, waiting);
        }
        let (warmup, round, chunks) = (self.in_flight(stage), self.round, self.chunks);
        if chunks == 1 {
            return warmup as f64 * kept(0);
        }
        // Each direction has a chunk, and a number of passes before it turns to the next.
        let (last, next) =
            (chunks as usize - 1, |chunk: usize| if chunk + 1 < chunks as usize { chunk + 1 } else { 0 });
        let (mut held, mut forward, mut left) = (0.0, 0, warmup);
        while left >= round {
            (held, forward, left) = (held + round as f64 * kept(forward), next(forward), left - round);
        }
        held += left as f64 * kept(forward);
        // The sum moves in a straight line until either direction changes chunk, and repeats after a cycle.
        let (mut peak, mut steady) = (held, (self.micro_batches * chunks - warmup).min(round * chunks));
        for backward in (0..=last).rev() {
            for (run, forward) in [(round - left, forward), (left, next(forward))] {
                let run = run.min(steady);
                held += run as f64 * (kept(forward) - kept(backward));
                (peak, steady) = (if held > peak { held } else { peak }, steady - run);
            }
            forward = next(forward);
        }
        peak
    }

    /// A time that [`Self::step_s`] is never below: a stage's own work, after the first micro-batch has
    /// reached it and before the last has left. In a V, a stage can work until the end.
    pub fn least_s(&self, virtual_stages: &[FwdBwd], delay_s: f64) -> f64 {
        let (mut upstream_s, mut least_s) = (0.0, 0.0_f64);
        for stage in 0..self.stages as usize {
            least_s =
                least_s.max(upstream_s + self.micro_batches as f64 * self.stage_s(virtual_stages, stage));
            let own = virtual_stages[stage];
            upstream_s +=
                if self.schedule.is_v() { own.forward + delay_s } else { own.total() + 2.0 * delay_s };
        }
        least_s
    }

    /// The time of a step, when a message between stages arrives `delay_s` after it is sent.
    pub fn step_s(&self, virtual_stages: &[FwdBwd], deferred: &[Deferred], delay_s: f64) -> f64 {
        let end_s = |sample: Self| match sample.v() {
            Some(v) => v.simulate(virtual_stages, deferred, delay_s, |_, _, _| {}),
            None => sample.simulate(virtual_stages, delay_s, |_| {}),
        };
        let simulated = self.samples().map(|(sample, factor)| factor * end_s(sample));
        simulated.sum::<f64>().max(self.least_s(virtual_stages, delay_s))
    }

    /// [`Self::step_s`], and how many forwards and backwards of each virtual stage lie on the chain of passes that sets
    /// it.
    pub fn critical_path(&self, virtual_stages: &[FwdBwd], delay_s: f64) -> (f64, Vec<FwdBwd>) {
        let mut path = vec![FwdBwd::default(); virtual_stages.len()];
        let simulated = self
            .samples()
            .map(|(sample, factor)| factor * sample.trace(virtual_stages, delay_s, factor, &mut path));
        (simulated.sum::<f64>().max(self.least_s(virtual_stages, delay_s)), path)
    }

    /// How many passes are run to find the time of a step.
    pub fn simulated_passes(&self) -> u64 {
        self.samples().map(|(sample, _)| sample.passes()).sum()
    }

    /// The forwards and backwards of a step, on all stages. In a V, a backward counts as two.
    pub fn passes(&self) -> u64 {
        (2 + u64::from(self.schedule.is_v())) * self.micro_batches * self.chunks * self.stages
    }

    pub fn micro_batches(&self) -> u64 {
        self.micro_batches
    }

    /// The steps that are simulated, each with the factor of its time in that of this step.
    fn samples(&self) -> impl Iterator<Item = (Self, f64)> {
        let cheap = SIMULATED_PASSES / (2 * self.round * self.chunks * self.stages);
        let long = SIMULATED_ROUNDS.max(cheap.next_multiple_of(2)) * self.round;
        let whole_rounds =
            self.schedule != Schedule::Interleaved || self.micro_batches.is_multiple_of(self.round);
        let beyond = (self.micro_batches as f64 - long as f64) / (long / 2) as f64;
        let samples = if self.stages == 1 {
            [None, None]
        } else if whole_rounds && self.micro_batches <= long + long / 2 {
            [Some((self.micro_batches, 1.0)), None]
        } else {
            [Some((long, 1.0 + beyond)), Some((long / 2, -beyond))]
        };
        samples.into_iter().flatten().map(|(micro_batches, factor)| (Self { micro_batches, ..*self }, factor))
    }

    /// Simulates, and adds `factor` to `path` for each pass on the way back from the last to the first.
    fn trace(&self, virtual_stages: &[FwdBwd], delay_s: f64, factor: f64, path: &mut [FwdBwd]) -> f64 {
        let (stages, round) = (self.stages as usize, self.round as usize);
        let id = |stage: usize, forward: bool, nth: usize| {
            ((nth * stages + stage) * 2 + usize::from(forward)) as u32
        };
        // For each pass, its virtual stage and the pass whose end let it start.
        let mut causes = vec![(0, u32::MAX); self.passes() as usize];
        let mut latest = vec![u32::MAX; stages];
        let step_s = self.simulate(
            virtual_stages,
            delay_s,
            |Pass { stage, virtual_stage, forward, nth, waited, .. }| {
                let sender = match (forward, stage) {
                    (true, 0) => id(stages - 1, true, nth.saturating_sub(round)),
                    (true, _) => id(stage - 1, true, nth),
                    (false, _) if stage + 1 == stages => id(0, false, nth.saturating_sub(round)),
                    (false, _) => id(stage + 1, false, nth),
                };
                let own = id(stage, forward, nth);
                let before = std::mem::replace(&mut latest[stage], own);
                causes[own as usize] = (virtual_stage as u32, if waited { sender } else { before });
            },
        );
        let mut at = latest[0] as usize;
        while let Some(&(virtual_stage, cause)) = causes.get(at) {
            let passes = &mut path[virtual_stage as usize];
            *(if at % 2 == 1 { &mut passes.forward } else { &mut passes.backward }) += factor;
            at = cause as usize;
        }
        step_s
    }

    /// The micro-batch of a stage's nth forward, or of its nth backward.
    fn micro_batch_of(&self, nth: usize) -> usize {
        let round = self.round as usize;
        nth / (round * self.chunks as usize) * round + nth % round
    }

    /// What one micro-batch takes on a stage.
    pub fn stage_s(&self, virtual_stages: &[FwdBwd], stage: usize) -> f64 {
        virtual_stages[stage..]
            .iter()
            .step_by(self.stages as usize)
            .map(|virtual_stage| virtual_stage.total())
            .sum()
    }

    /// The tick of a stage's first backward, if a stage's nth forward is at tick `stage + n`.
    fn first_backward_tick(&self, stage: usize) -> usize {
        let last = self.stages as usize - 1;
        match self.schedule {
            Schedule::Gpipe => 2 * last - stage + (self.micro_batches * self.chunks) as usize - 1,
            _ if self.chunks == 1 => last,
            _ => 2 * last - stage + ((self.chunks - 1) * self.round) as usize,
        }
    }

    /// Runs every operation. Ticks are not times: they are an order in which each operation comes after the
    /// one that it waits for, when a tick runs a forward on each stage, and then a backward on each.
    fn simulate(&self, virtual_stages: &[FwdBwd], delay_s: f64, mut watch: impl FnMut(Pass)) -> f64 {
        let (stages, round) = (self.stages as usize, self.round as usize);
        let (all, last, count) =
            ((self.micro_batches * self.chunks) as usize, stages - 1, virtual_stages.len());
        let worker = |stage: usize| {
            let (forward, backward) = (stage, count - stages + stage);
            let duration_s = [virtual_stages[backward].backward, virtual_stages[forward].forward];
            Worker { clock_s: 0.0, virtual_stage: [backward, forward], duration_s, ready_s: [0.0; 2] }
        };
        let mut workers: Vec<_> = (0..stages).map(worker).collect();
        // A message from one end of the pipeline to the next chunk at the other end waits for a round.
        let (mut forward_wraps_s, mut backward_wraps_s) = (vec![0.0; all + round], vec![0.0; all + round]);
        // A stage's nth backward is a tick after the next stage's, except in 1F1B, where it is in the same tick.
        let first_backward = self.first_backward_tick(last);
        let is_staggered = self.first_backward_tick(0) > first_backward;
        // How far from its end of the pipeline the stage is whose round has just ended, if there is one.
        let (mut forward_turn, mut backward_turn) = (0, 0);

        for tick in 0..self.first_backward_tick(0) + all {
            let (first, end) = ((tick + 1).saturating_sub(all), stages.min(tick + 1));
            if first < end {
                if first == 0 {
                    workers[0].ready_s[1] = forward_wraps_s[tick];
                }
                if forward_turn < stages && tick >= round {
                    workers[forward_turn].turn(true, stages, virtual_stages);
                }
                forward_turn = if forward_turn + 1 < round { forward_turn + 1 } else { 0 };
                let mut sent_s = workers[first].ready_s[1];
                for (worker, stage) in workers[first..end].iter_mut().zip(first..) {
                    let ready_s = std::mem::replace(&mut worker.ready_s[1], sent_s);
                    sent_s = worker.run(stage, true, tick - stage, ready_s, &mut watch) + delay_s;
                }
                if end < stages {
                    workers[end].ready_s[1] = sent_s;
                } else if workers[last].virtual_stage[1] + 1 < count {
                    forward_wraps_s[tick - last + round] = sent_s;
                }
            }

            let Some(tick) = tick.checked_sub(first_backward) else { continue };
            // As above, but counted from the last stage.
            let (first, end) = if is_staggered {
                ((tick + 1).saturating_sub(all), stages.min(tick + 1))
            } else {
                (0, stages)
            };
            if first == 0 {
                workers[last].ready_s[0] = backward_wraps_s[tick];
            }
            if backward_turn < stages && tick >= round {
                workers[last - backward_turn].turn(false, stages, virtual_stages);
            }
            backward_turn = if backward_turn + 1 < round { backward_turn + 1 } else { 0 };
            let mut sent_s = workers[last - first].ready_s[0];
            for (worker, back) in workers[stages - end..stages - first].iter_mut().rev().zip(first..) {
                let (ready_s, nth) = if is_staggered {
                    (std::mem::replace(&mut worker.ready_s[0], sent_s), tick - back)
                } else {
                    (sent_s, tick)
                };
                sent_s = worker.run(last - back, false, nth, ready_s, &mut watch) + delay_s;
            }
            if end < stages {
                workers[last - end].ready_s[0] = sent_s;
            } else if workers[0].virtual_stage[0] > 0 {
                backward_wraps_s[tick - last + round] = sent_s;
            }
        }
        workers[0].clock_s
    }
}

/// One forward or backward of one virtual stage, as a simulation starts it.
#[derive(Clone, Copy)]
struct Pass {
    stage: usize,
    virtual_stage: usize,
    forward: bool,
    /// Its number among the stage's passes in that direction.
    nth: usize,
    start_s: f64,
    /// Whether the stage stood idle for its input.
    waited: bool,
}

/// One stage in a simulation. Each pair is for its next backward, and then its next forward.
struct Worker {
    clock_s: f64,
    virtual_stage: [usize; 2],
    duration_s: [f64; 2],
    /// When the input arrives.
    ready_s: [f64; 2],
}

impl Worker {
    /// Forwards go on to the next chunk, and backwards to the one before.
    fn turn(&mut self, forward: bool, stages: usize, virtual_stages: &[FwdBwd]) {
        let (way, count) = (usize::from(forward), virtual_stages.len());
        let next = self.virtual_stage[way] + if forward { stages } else { count - stages };
        self.virtual_stage[way] = if next < count { next } else { next - count };
        let passes = virtual_stages[self.virtual_stage[way]];
        self.duration_s[way] = if forward { passes.forward } else { passes.backward };
    }

    /// Returns when the pass ends.
    fn run(
        &mut self,
        stage: usize,
        forward: bool,
        nth: usize,
        ready_s: f64,
        watch: &mut impl FnMut(Pass),
    ) -> f64 {
        let (way, waited) = (usize::from(forward), ready_s > self.clock_s);
        // Not `max`, which is slower for its care of NaN.
        let start_s = if waited { ready_s } else { self.clock_s };
        watch(Pass { stage, virtual_stage: self.virtual_stage[way], forward, nth, start_s, waited });
        self.clock_s = self.duration_s[way] + start_s;
        self.clock_s
    }
}

#[cfg(test)]
mod tests;
