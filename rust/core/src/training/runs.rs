//! Pricing runs that someone logged. No rule refuses them: they happened.

use serde::{Deserialize, Serialize};

use super::estimate::Priced;
use super::job::Job;
use super::layout::{Degrees, Layout, Schedule};
use super::request::Request;
use super::rules;
use super::stages::{Memory, Time};

/// What people try when they tune a run.
const USUAL_MICRO_BATCHES: [u64; 4] = [1, 2, 4, 8];
const USUAL_CHUNKS: [u64; 4] = [1, 2, 4, 8];

/// Which memory reading a log holds.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum PeakKind {
    /// The tensors of the fullest rank.
    AllocatedMax,
    /// The allocator's blocks on the fullest rank.
    ReservedMax,
    /// The allocator's blocks on the first rank.
    ReservedRank0,
    /// Everything on the fullest GPU.
    DeviceMax,
}

/// One logged run.
#[derive(Clone, Debug, Deserialize)]
pub struct Run {
    /// What ran.
    pub job: Job,
    /// Its layout, as far as the log says.
    pub layout: Request,
    /// The reading to predict; with none, the memory that the run needs.
    pub peak_kind: Option<PeakKind>,
}

/// What a run should have measured.
#[derive(Clone, Debug, Serialize)]
pub struct Prediction {
    /// The layout that was priced.
    pub layout: Layout,
    /// Seconds for one step.
    pub step_s: f64,
    /// The reading of the run's kind.
    pub peak_bytes: f64,
    /// The memory that it needs, whatever the reading.
    pub needed_bytes: u64,
    /// Whether that is within the GPU's memory.
    pub fits: bool,
    /// Where its time goes.
    pub time: Time,
}

impl Run {
    /// Prices the run.
    pub fn predict(&self) -> Prediction {
        self.predict_as(self.degrees())
    }

    /// The run's layout. People tune before they publish, so where the log is silent on the micro-batch or
    /// the chunks, this takes the fastest usual values, passing over larger micro-batches that do not fit.
    pub(super) fn degrees(&self) -> Degrees {
        let (job, given) = (&self.job, &self.layout);
        let mut stated = given.filled(job);
        // Logs that give ep and not expert_tp come from stacks that lay experts over all of a stage's ranks.
        if given.expert_tp.is_none() && stated.ep > 1 {
            stated.expert_tp = 1;
        }
        let mut tried = vec![stated];
        if given.micro_batch.is_none() {
            let larger =
                USUAL_MICRO_BATCHES[1..].iter().map(|&micro_batch| Degrees { micro_batch, ..stated });
            tried.extend(larger.filter(|degrees| rules::batch(job, degrees).is_ok()));
        }
        if given.vpp.is_none() {
            let chunked = |vpp| move |degrees| Degrees { vpp, schedule: Schedule::usual(vpp), ..degrees };
            let all: Vec<_> =
                USUAL_CHUNKS[1..].iter().flat_map(|&vpp| tried.iter().copied().map(chunked(vpp))).collect();
            tried.extend(
                all.into_iter().filter(|d| d.pp * d.vpp <= job.layers() && rules::chunks(job, d).is_ok()),
            );
        }
        if tried.len() == 1 {
            return stated;
        }
        let priced = tried.into_iter().map(|degrees| self.predict_as(degrees));
        let over = |run: &Prediction| !run.fits && run.layout.degrees.micro_batch > stated.micro_batch;
        priced
            .min_by(|a, b| over(a).cmp(&over(b)).then(a.step_s.total_cmp(&b.step_s)))
            .map_or(stated, |run| run.layout.degrees)
    }

    pub(super) fn predict_as(&self, degrees: Degrees) -> Prediction {
        let priced = Priced::new(&self.job, &degrees, &self.layout.counts);
        let needed_bytes = priced.peak_bytes();
        let ranks = if self.peak_kind == Some(PeakKind::ReservedRank0) {
            &priced.memory[..1]
        } else {
            &priced.memory
        };
        Prediction {
            layout: priced.placement.layout(degrees),
            step_s: priced.step_s,
            peak_bytes: ranks.iter().map(|memory| self.reading(memory)).fold(0.0, f64::max),
            needed_bytes,
            fits: needed_bytes <= self.job.gpu.memory_bytes,
            time: priced.time,
        }
    }

    fn reading(&self, memory: &Memory) -> f64 {
        match self.peak_kind {
            Some(PeakKind::AllocatedMax) => memory.allocated(),
            Some(PeakKind::ReservedMax | PeakKind::ReservedRank0) => {
                memory.allocated() + memory.fragmentation
            }
            Some(PeakKind::DeviceMax) | None => memory.total() as f64,
        }
    }
}
