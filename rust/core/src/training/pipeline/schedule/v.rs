//! ZBV (Qi et al., arXiv 2401.10241) and `DualPipeV` (after DeepSeek-V3, arXiv 2412.19437), in the order that PyTorch's
//! `pipelining` gives them.
//!
//! The model runs down the stages in chunk 0 and back up in chunk 1, so the first stage has both its ends. A backward
//! pass is split: its inputs' gradients come first, since another stage waits for them, and its weights' gradients can
//! fill a gap later. PyTorch runs the two halves of a `DualPipeV` pair one after the other, and sends after both.

use std::collections::VecDeque;

use self::Work::{Forward, Inputs, Weights};
use crate::training::cost::block::Deferred;
use crate::training::cost::kernels::FwdBwd;

/// What a pass computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Forward,
    /// The gradients of its inputs.
    Inputs,
    Weights,
}

/// One pass of one stage.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    pub work: Work,
    pub chunk: usize,
    pub micro_batch: usize,
    /// Whether its result is sent only after the stage's next pass.
    is_joined: bool,
}

/// The order of work in one step. `DualPipeV` has at least two micro-batches for each stage.
#[derive(Clone, Copy, Debug)]
pub struct V {
    pub stages: usize,
    pub micro_batches: usize,
    pub is_dual: bool,
}

/// A stage's passes, as they are listed.
#[derive(Default)]
struct Order {
    passes: Vec<Pass>,
    /// How many there are so far, by work and chunk.
    counts: [[usize; 2]; 3],
}

impl Order {
    /// Passes whose results are sent together.
    fn joined(&mut self, passes: &[(Work, usize)]) {
        for (index, &(work, chunk)) in passes.iter().enumerate() {
            let count = &mut self.counts[work as usize][chunk];
            self.passes.push(Pass { work, chunk, micro_batch: *count, is_joined: index + 1 < passes.len() });
            *count += 1;
        }
    }

    fn repeat(&mut self, times: usize, passes: &[(Work, usize)]) {
        passes.iter().cycle().take(times * passes.len()).for_each(|&pass| self.joined(&[pass]));
    }

    /// A backward pass that is not split.
    fn backward(&mut self, chunk: usize) {
        self.joined(&[(Inputs, chunk), (Weights, chunk)]);
    }

    /// One chunk's forward pass with the other's backward pass.
    fn pair(&mut self, forward: usize) {
        self.joined(&[(Forward, forward), (Inputs, 1 - forward), (Weights, 1 - forward)]);
    }
}

impl V {
    fn order(self, stage: usize) -> Vec<Pass> {
        let mut passes =
            if self.is_dual { self.dual_order(stage) } else { self.zero_bubble_order(stage) }.passes;
        passes.retain(|pass| pass.micro_batch < self.micro_batches);
        passes
    }

    /// A step that is too short to fill the pipeline has the order of one that just does.
    fn zero_bubble_order(self, stage: usize) -> Order {
        let (mut order, rest) = (Order::default(), self.stages - stage);
        let all = self.micro_batches.max(2 * self.stages - 1);
        order.repeat(2 * rest - 1, &[(Forward, 0)]);
        order.repeat(stage, &[(Forward, 1), (Forward, 0)]);
        order.repeat(rest, &[(Forward, 1), (Inputs, 1), (Weights, 1)]);
        let steady = [(Forward, 0), (Inputs, 0), (Weights, 0), (Forward, 1), (Inputs, 1), (Weights, 1)];
        let with_forward = all + 1 + stage - 2 * self.stages;
        order.repeat(with_forward, &steady);
        order.repeat(rest - 1, &steady[1..]);
        order.repeat(stage, &[(Inputs, 0), (Inputs, 1)]);
        order.repeat(rest, &[(Inputs, 0), (Weights, 0)]);
        order.repeat(stage, &[(Weights, 1)]);
        order.repeat(stage, &[(Weights, 0)]);
        order
    }

    fn dual_order(self, stage: usize) -> Order {
        let (mut order, later) = (Order::default(), self.stages - 1 - stage);
        order.repeat(2 * later, &[(Forward, 0)]);
        order.repeat(stage + 1, &[(Forward, 0), (Forward, 1)]);
        order.repeat(later, &[(Inputs, 1), (Weights, 1), (Forward, 1)]);
        for round in 0..self.micro_batches + 1 + stage - 2 * self.stages {
            if round == 0 && later == 0 {
                order.repeat(1, &[(Forward, 0)]);
                order.backward(1);
            } else {
                order.pair(0);
            }
            order.pair(1);
        }
        for _ in 0..later {
            order.backward(1);
            order.pair(1);
        }
        // The chunks take turns, and the second half of these passes is split.
        let turns = || [1, 0].into_iter().cycle();
        turns().take(stage + 1).for_each(|chunk| order.backward(chunk));
        let mut waiting: VecDeque<usize> = turns().skip(stage + 1).take(stage + 1).collect();
        for &chunk in &waiting {
            order.repeat(1, &[(Inputs, chunk)]);
        }
        for _ in 0..later {
            waiting.push_back(0);
            order.repeat(1, &[(Weights, waiting.pop_front().unwrap_or(0)), (Inputs, 0)]);
        }
        for chunk in waiting {
            order.repeat(1, &[(Weights, chunk)]);
        }
        order
    }

    /// The most that a stage holds at once. A chunk's forward pass keeps `kept(chunk)` until its weights' pass, and a
    /// split backward pass adds `waiting(chunk)` until then.
    #[cold]
    pub fn peak_held(self, stage: usize, kept: impl Fn(usize) -> f64, waiting: impl Fn(usize) -> f64) -> f64 {
        // Further micro-batches only repeat the steady state.
        let short = Self { micro_batches: self.micro_batches.min(2 * self.stages + 1), ..self };
        let (mut held, mut peak, mut is_whole) = (0.0, 0.0_f64, false);
        for Pass { work, chunk, is_joined, .. } in short.order(stage) {
            held += match work {
                Forward => kept(chunk),
                Inputs if is_joined => 0.0,
                Inputs => waiting(chunk),
                Weights if is_whole => -kept(chunk),
                Weights => -kept(chunk) - waiting(chunk),
            };
            (peak, is_whole) = (peak.max(held), is_joined);
        }
        peak
    }

    /// Runs every pass, and shows `watch` its stage, and its start and end. Returns when the last one ends.
    #[cold]
    pub fn simulate(
        self,
        virtual_stages: &[FwdBwd],
        deferred: &[Deferred],
        delay_s: f64,
        mut watch: impl FnMut(usize, Pass, [f64; 2]),
    ) -> f64 {
        let (stages, last) = (self.stages, 2 * self.stages - 1);
        // A micro-batch goes through a chain of passes: forwards in the model's order, and then back.
        let link = |stage: usize, pass: &Pass| {
            let place = if pass.chunk == 0 { stage } else { last - stage };
            if pass.work == Forward { place } else { 2 * last + 1 - place }
        };
        let stage_of = |link: usize| (link % (last + 1)).min(last - link % (last + 1));
        // For each micro-batch, the link that may run next, and from when.
        let mut due = vec![(0, 0.0); self.micro_batches];
        let mut orders: Vec<_> = (0..stages).map(|stage| VecDeque::from(self.order(stage))).collect();
        let (mut clocks_s, mut unsent) = (vec![0.0_f64; stages], vec![Vec::new(); stages]);
        let mut woken = vec![0];
        while let Some(stage) = woken.pop() {
            let is_ready = |pass: &Pass, due: &[(usize, f64)]| {
                pass.work == Weights || due[pass.micro_batch].0 == link(stage, pass)
            };
            while let Some(&pass) = orders[stage].front().filter(|pass| is_ready(pass, &due)) {
                orders[stage].pop_front();
                let at = pass.chunk * stages + stage;
                let weights_s = deferred[at].seconds.min(virtual_stages[at].backward);
                let (ready_s, duration_s) = match pass.work {
                    Forward => (due[pass.micro_batch].1, virtual_stages[at].forward),
                    Inputs => (due[pass.micro_batch].1, virtual_stages[at].backward - weights_s),
                    Weights => (0.0, weights_s),
                };
                let start_s = clocks_s[stage].max(ready_s);
                clocks_s[stage] = start_s + duration_s;
                watch(stage, pass, [start_s, clocks_s[stage]]);
                unsent[stage].extend((pass.work != Weights).then_some(pass.micro_batch));
                if pass.is_joined {
                    continue;
                }
                for micro_batch in unsent[stage].drain(..) {
                    let next = due[micro_batch].0 + 1;
                    let is_near = stage_of(next) == stage;
                    due[micro_batch] = (next, clocks_s[stage] + if is_near { 0.0 } else { delay_s });
                    woken.extend((!is_near).then_some(stage_of(next)));
                }
            }
        }
        clocks_s.into_iter().fold(0.0, f64::max)
    }
}
