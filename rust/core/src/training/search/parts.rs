//! The parts of layouts that differ only in their pipeline, sharding and recomputation.

use std::cell::OnceCell;

use crate::training::cost::block::BlockCosts;
use crate::training::spec::job::Job;
use crate::training::spec::layout::Degrees;
use crate::training::spec::runtime::CudaGraphs;

/// Each set has one for every type of GPU.
pub struct Parts {
    /// With every speedup, which bounds them all.
    pub best: Vec<BlockCosts>,
    /// With fewer: none, the overlap alone, and CUDA graphs alone. Then under a V.
    lesser: [OnceCell<Vec<BlockCosts>>; 4],
}

impl Parts {
    pub fn new(job: &Job, degrees: &Degrees) -> Self {
        let best = job.on_each_type().iter().map(|own| BlockCosts::at_best(own, degrees)).collect();
        Self { best, lesser: Default::default() }
    }

    /// Those of one layout.
    pub fn of(&self, job: &Job, degrees: &Degrees) -> &[BlockCosts] {
        let speedups = job.speedups(degrees);
        let lesser = match speedups.cuda_graphs {
            _ if degrees.schedule.is_v() => 3,
            _ if speedups == job.best_speedups(degrees) => return &self.best,
            CudaGraphs::None => speedups.overlap_ep.into(),
            _ => 2,
        };
        self.lesser[lesser]
            .get_or_init(|| job.on_each_type().iter().map(|own| BlockCosts::new(own, degrees)).collect())
    }
}

/// The same parts with the whole batch as one micro-batch, which no smaller one beats in time for each sequence: every
/// term is a fixed cost plus one for each token. `None` under a trainer's own loader, where a larger one pads more.
pub fn in_one_piece(job: &Job, degrees: &Degrees) -> Option<Degrees> {
    job.runtime.packing.is_none().then_some(Degrees { micro_batch: job.global_batch, ..*degrees })
}
