//! Estimating runs that someone logged. No rule refuses them: they happened.

use serde::{Deserialize, Serialize};

use crate::training::cost::memory::Memory;
use crate::training::cost::totals::model_flops_per_token;
use crate::training::estimate::LayoutCost;
use crate::training::legality;
use crate::training::pipeline::layer_split::LayerSplit;
use crate::training::request::Request;
use crate::training::spec::job::Job;
use crate::training::spec::layout::{Degrees, Layout, Recompute, Schedule};

/// What people try when they tune a run.
const LARGER_MICRO_BATCHES: [u64; 3] = [2, 4, 8];
const MORE_CHUNKS: [u64; 3] = [2, 4, 8];
/// Offloading, leaner optimizers and our own error can explain a run that needs this much of its GPU's memory.
const PLAUSIBLE_OVERSHOOT: f64 = 1.3;

/// Chunks that seem not to fit are believed only if they are this many times faster than what does.
const WORTH_MAKING_ROOM: f64 = 1.2;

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
    /// How many layers of a virtual stage full recomputation applies to, if not all.
    #[serde(default)]
    pub recompute_layers: Option<u64>,
}

/// What a run should have measured.
#[derive(Clone, Debug, Serialize)]
pub struct Prediction {
    /// The layout that was estimated.
    pub layout: Layout,
    /// Seconds for one step.
    pub step_s: f64,
    /// The time of the model's arithmetic at the GPUs' peak, which no measurement can beat.
    pub least_step_s: f64,
    /// The reading of the run's kind.
    pub peak_bytes: f64,
    /// The memory that it needs, whatever the reading.
    #[serde(skip)]
    pub needed_bytes: u64,
    /// Whether that is within the GPU's memory.
    pub fits: bool,
}

impl Run {
    /// Estimates the run.
    pub fn predict(&self) -> Prediction {
        self.predict_as(self.degrees())
    }

    /// The run's layout. People tune before they publish, so what the log leaves open takes the best of
    /// the default values.
    pub(super) fn degrees(&self) -> Degrees {
        let mut stated = self.layout.filled(&self.job);
        // Logs that give ep and not expert_tp come from stacks that lay experts over all of a stage's ranks.
        if self.layout.expert_tp.is_none() && stated.ep > 1 {
            stated.expert_tp = 1;
        }
        self.tuned(self.made_to_fit(stated))
    }

    /// A run that is far too large without recomputation or ZeRO-3, and silent on them, must have used one.
    fn made_to_fit(&self, stated: Degrees) -> Degrees {
        let mut options = vec![stated];
        if self.layout.zero.is_none() && stated.pp == 1 {
            options.push(Degrees { zero: 3, dp_shard: self.layout.dp_shard.unwrap_or(stated.dp), ..stated });
        }
        if self.layout.recompute.is_none() {
            options = Recompute::ALL
                .iter()
                .flat_map(|&recompute| options.iter().map(move |&d| Degrees { recompute, ..d }))
                .collect();
        }
        let most_bytes = PLAUSIBLE_OVERSHOOT * self.job.gpu.memory_bytes as f64;
        let plausible = |degrees: &Degrees| {
            options.len() == 1 || self.predict_as(*degrees).needed_bytes as f64 <= most_bytes
        };
        options.iter().copied().find(plausible).unwrap_or(stated)
    }

    /// With the fastest default micro-batch and chunks, passing over larger micro-batches that do not fit.
    fn tuned(&self, stated: Degrees) -> Degrees {
        let job = &self.job;
        let mut options = vec![stated];
        if self.layout.micro_batch.is_none() {
            let larger = LARGER_MICRO_BATCHES.map(|micro_batch| Degrees { micro_batch, ..stated });
            options.extend(larger.into_iter().filter(|degrees| legality::batch(job, degrees).is_ok()));
        }
        if self.layout.vpp.is_none() {
            let chunked =
                |&degrees| MORE_CHUNKS.map(|vpp| Degrees { vpp, schedule: Schedule::Interleaved, ..degrees });
            let legal =
                |d: &Degrees| legality::virtual_stages(job, d, false).and(legality::chunks(job, d)).is_ok();
            let interleaved: Vec<_> = options.iter().flat_map(chunked).filter(legal).collect();
            options.extend(interleaved);
        }
        if options.len() == 1 {
            return stated;
        }
        let costed = options.into_iter().map(|degrees| self.predict_as(degrees));
        let usable = costed.filter(|run| run.fits || run.layout.degrees.micro_batch == stated.micro_batch);
        let score = |run: &Prediction| run.step_s * if run.fits { 1.0 } else { WORTH_MAKING_ROOM };
        usable.min_by(|a, b| score(a).total_cmp(&score(b))).map_or(stated, |run| run.layout.degrees)
    }

    pub(super) fn predict_as(&self, degrees: Degrees) -> Prediction {
        let mut layer_split = LayerSplit::new(&self.job, &degrees, &self.layout.counts);
        if let Some(most) = self.recompute_layers {
            let counts = layer_split.counts().to_vec();
            let recomputed = counts.iter().map(|&held| held.min(most)).collect();
            layer_split = LayerSplit::of(&self.job, degrees.pp as usize, counts, recomputed);
        }
        let costed = LayoutCost::placed(&self.job, &degrees, layer_split);
        let needed_bytes = costed.peak_bytes();
        let ranks = if self.peak_kind == Some(PeakKind::ReservedRank0) {
            &costed.memory[..1]
        } else {
            &costed.memory
        };
        let job = &self.job;
        let peak_flops = job.gpus as f64 * job.peak_flops();
        Prediction {
            layout: costed.layer_split.layout(degrees),
            step_s: costed.step_s,
            least_step_s: job.step_tokens() * model_flops_per_token(job, &degrees) / peak_flops,
            peak_bytes: ranks.iter().map(|memory| self.reading(memory)).fold(0.0, f64::max),
            needed_bytes,
            fits: needed_bytes <= self.job.gpu.memory_bytes,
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
