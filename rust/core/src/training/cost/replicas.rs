//! The time that data parallelism costs a stage: its traffic, and the optimizer's step.

use super::kernels::{Passes, Rates};
use super::network::Group;
use super::part::Part;
use super::states::{Holders, Sharding};
use crate::training::job::Job;
use crate::training::layout::Degrees;

/// For each parameter a step clips and clears the gradient, and reads and writes the moments and weights.
const OPTIMIZER_TRAFFIC_BYTES: f64 = 48.0;

/// The groups of one set of [`Holders`]: the shards of one copy, and the copies of one shard.
#[derive(Clone, Copy)]
struct Groups {
    shards: f64,
    within: Group,
    across: Group,
}

impl Groups {
    fn new(job: &Job, Holders { ranks, shards, stride }: Holders) -> Self {
        Self {
            shards: shards as f64,
            within: Group::new(job, shards, stride),
            across: Group::new(job, ranks / shards, stride * shards),
        }
    }
}

/// Exposed data-parallel traffic and the optimizer's step, for one stage.
#[derive(Clone, Copy, Debug, Default)]
pub struct Synchronisation {
    /// Paid with every micro-batch.
    pub each_micro_batch: Passes,
    /// Paid once a step.
    pub traffic_s: f64,
    pub optimizer_s: f64,
}

/// The data-parallel side of a layout.
#[derive(Clone, Copy)]
pub struct Replicas<'a> {
    job: &'a Job,
    rates: Rates,
    sharding: Sharding,
    dense: Groups,
    experts: Groups,
    chunks: f64,
    stages: f64,
}

impl<'a> Replicas<'a> {
    pub fn new(job: &'a Job, degrees: &Degrees) -> Self {
        let sharding = Sharding::new(degrees);
        Self {
            job,
            rates: Rates::new(job),
            sharding,
            dense: Groups::new(job, sharding.dense),
            experts: Groups::new(job, sharding.experts),
            chunks: degrees.vpp as f64,
            stages: degrees.pp as f64,
        }
    }

    /// The same with another number of chunks.
    pub fn chunked(&self, vpp: u64) -> Self {
        Self { chunks: vpp as f64, ..*self }
    }

    pub fn sharding(&self) -> Sharding {
        self.sharding
    }

    pub fn synchronisation(&self, stage: &Part) -> Synchronisation {
        let (recipe, work) = (&self.job.recipe, stage.busy.passes());
        let classes = [(&self.dense, stage.dense_parameters), (&self.experts, stage.expert_parameters)];
        let within_s = |bytes: f64| -> f64 {
            classes.iter().map(|(groups, count)| groups.within.gathers_s(count * bytes, stage.units)).sum()
        };
        let gradient = if recipe.all_reduces_gradients { 4.0 } else { recipe.gradient_bytes() };
        let gather_s = within_s(recipe.element_bytes());
        let scatter_s = within_s(gradient) * if recipe.all_reduces_gradients { 2.0 } else { 1.0 };
        let across_s: f64 = classes
            .iter()
            .map(|(groups, count)| {
                2.0 * groups.across.gathers_s(count / groups.shards * gradient, stage.units)
            })
            .sum();

        let (each, once) = if self.sharding.gathers_weights {
            (Passes::new(gather_s, gather_s + scatter_s), Passes::new(0.0, across_s))
        } else if self.sharding.scatters_gradients && recipe.cast_on_gather {
            // FSDP frees the gathered weights after every backward pass.
            (Passes::new(gather_s, scatter_s), Passes::new(0.0, across_s))
        } else if self.sharding.scatters_gradients {
            (Passes::new(0.0, scatter_s), Passes::new(gather_s, across_s))
        } else {
            (Passes::default(), Passes::new(gather_s, scatter_s + across_s))
        };
        let (each, once) = if recipe.always_sums_replicas && self.stages < 2.0 {
            (each + Passes::new(0.0, across_s), once.beyond(Passes::new(0.0, across_s)))
        } else {
            (each, once)
        };
        let hidden = if recipe.overlap_dp { self.job.constants.overlap } else { 0.0 };
        // Once-a-step traffic has one micro-batch to hide behind for the first chunk, and a round of them
        // for each other chunk. Traffic of every micro-batch has already used part of that time.
        let (chunk, free) = (once * (1.0 / self.chunks), work.beyond(each) * (1.0 / self.chunks));
        let once =
            chunk.exposed(free, hidden) + chunk.exposed(free * self.stages, hidden) * (self.chunks - 1.0);
        Synchronisation {
            each_micro_batch: each.exposed(work, hidden),
            traffic_s: once.total(),
            optimizer_s: self.rates.stream_s(self.sharding.owned(stage) * OPTIMIZER_TRAFFIC_BYTES),
        }
    }
}
