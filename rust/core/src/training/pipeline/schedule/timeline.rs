//! Every pass of a step, with its start and its end.

use serde::Deserialize;

use super::Pipeline;
use super::v::Work;
use crate::training::cost::block::Deferred;
use crate::training::cost::kernels::FwdBwd;
use crate::training::spec::layout::{Degrees, Schedule};
use crate::training::violation::{Illegal, Violation};

/// A timeline takes 32 bytes a pass.
const MOST_PASSES: u64 = 1 << 23;

/// A pipeline whose times are known.
#[derive(Clone, Debug, Deserialize)]
pub struct Timed {
    /// Seconds for each virtual stage, as `[chunk][stage]`, with no row empty.
    pub forward_s: Vec<Vec<f64>>,
    /// The same shape. In a V, half of it is for the weights' gradients.
    pub backward_s: Vec<Vec<f64>>,
    /// At least one.
    pub micro_batches: u64,
    /// The order of work.
    pub schedule: Schedule,
    /// How long a message between stages is on its way.
    pub delay_s: f64,
}

/// A step, pass by pass. Each stage's passes are in the order in which it runs them.
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    /// When the last pass ends.
    pub end_s: f64,
    /// For each stage, the most forwards whose backward has yet to run.
    pub in_flight: Vec<u64>,
    /// For each pass in turn: its stage, chunk and micro-batch, and 1 if it is a forward.
    pub passes: Vec<u32>,
    /// For each pass in turn: its start and its end.
    pub times_s: Vec<f64>,
}

impl Timed {
    /// Runs the whole step.
    ///
    /// # Errors
    /// If the schedule cannot order these micro-batches, or they are too many to list.
    pub fn timeline(&self) -> Result<Timeline, Illegal> {
        let (pp, vpp) = (self.forward_s[0].len() as u64, self.forward_s.len() as u64);
        let degrees = Degrees { pp, vpp, schedule: self.schedule, ..Degrees::SINGLE };
        let times = self.forward_s.iter().flatten().zip(self.backward_s.iter().flatten());
        let virtual_stages: Vec<FwdBwd> =
            times.map(|(&forward, &backward)| FwdBwd::new(forward, backward)).collect();
        let deferred: Vec<_> =
            virtual_stages.iter().map(|own| Deferred { seconds: own.backward / 2.0, bytes: 0.0 }).collect();
        Pipeline::new(&degrees, self.micro_batches).timeline(
            &virtual_stages,
            &deferred,
            if pp > 1 { self.delay_s } else { 0.0 },
        )
    }
}

impl Pipeline {
    pub(in crate::training) fn timeline(
        &self,
        virtual_stages: &[FwdBwd],
        deferred: &[Deferred],
        delay_s: f64,
    ) -> Result<Timeline, Illegal> {
        let &Self { stages, micro_batches, round, .. } = self;
        if self.schedule == Schedule::Dualpipev && micro_batches < 2 * stages {
            return Err(Illegal(format!(
                "{}: {} would do",
                Violation::PairedMicroBatches.plain_statement(),
                2 * stages
            )));
        }
        if self.schedule == Schedule::Interleaved && !micro_batches.is_multiple_of(round) {
            return Err(Illegal(format!(
                "interleaving needs equal rounds of at least one micro-batch a stage, and {micro_batches} on \
                 {stages} stages make none: {} would do",
                micro_batches.next_multiple_of(stages)
            )));
        }
        if self.passes() > MOST_PASSES {
            return Err(Illegal(format!(
                "a timeline has at most 2^{} passes, and {micro_batches} micro-batches make {}",
                MOST_PASSES.ilog2(),
                self.passes()
            )));
        }
        let (all, stages) = (self.passes() as usize, stages as usize);
        let (mut passes, mut times_s) = (vec![0; 4 * all], vec![0.0; 2 * all]);
        let mut next: Vec<usize> = (0..all).step_by(all / stages).collect();
        let mut record = |fields @ [stage, ..]: [usize; 4], span_s: [f64; 2]| {
            let at = next[stage];
            next[stage] += 1;
            passes[4 * at..][..4].copy_from_slice(&fields.map(|field| field as u32));
            times_s[2 * at..][..2].copy_from_slice(&span_s);
        };
        let end_s = match self.v() {
            Some(v) => v.simulate(virtual_stages, deferred, delay_s, |stage, pass, span_s| {
                record([stage, pass.chunk, pass.micro_batch, (pass.work == Work::Forward).into()], span_s);
            }),
            None => self.simulate(virtual_stages, delay_s, |pass| {
                let own = virtual_stages[pass.virtual_stage];
                let duration_s = if pass.forward { own.forward } else { own.backward };
                let fields = [
                    pass.stage,
                    pass.virtual_stage / stages,
                    self.micro_batch_of(pass.nth),
                    pass.forward.into(),
                ];
                record(fields, [pass.start_s, pass.start_s + duration_s]);
            }),
        };
        Ok(Timeline {
            end_s,
            in_flight: (0..stages).map(|stage| self.peak_held(stage, |_| 1.0, |_| 0.0) as u64).collect(),
            passes,
            times_s,
        })
    }
}
