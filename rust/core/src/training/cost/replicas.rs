//! The time that data parallelism costs a stage: its traffic, and the optimizer's step, wherever that runs.

use super::block::BlockCost;
use super::kernels::{FwdBwd, Rates};
use super::network::Group;
use super::states::{Holders, Sharding};
use super::weights::moment_bytes;
use crate::training::spec::job::Job;
use crate::training::spec::layout::Degrees;
use crate::training::spec::tuning::{Offload, Optimizer};

/// For each parameter a step clips and clears the gradient, and reads and writes the weights. The moments, which it
/// also reads and writes, come on top.
const OPTIMIZER_TRAFFIC_BYTES: f64 = 32.0;
/// Muon's five Newton-Schulz steps each multiply a weight by about 2.5 times the shorter side of its matrix.
const MUON_MULTIPLIES: f64 = 12.5;
/// Adam on the host reads four fp32 values, and writes three and a 16-bit weight. 100 GB/s of memory is an allowance.
const HOST_ADAM_S: f64 = 30.0 / 100e9;
/// The share of a host link that copies from pinned memory reach. An allowance, not a measurement.
const HOST_LINK_SHARE: f64 = 0.8;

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
pub struct Synchronization {
    /// Paid with every micro-batch, by each chunk.
    pub each_micro_batch: FwdBwd,
    /// The part of that which is copying to and from the host.
    pub each_offload_s: f64,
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
    overlaps: bool,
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
            overlaps: job.overlaps_dp(degrees) && (degrees.zero > 0 || !job.runtime.overlap_dp_needs_zero),
        }
    }

    /// The same with another number of chunks.
    pub fn chunked(&self, vpp: u64) -> Self {
        Self { chunks: vpp as f64, ..*self }
    }

    pub fn job(&self) -> &'a Job {
        self.job
    }

    pub fn sharding(&self) -> Sharding {
        self.sharding
    }

    pub fn synchronization(&self, stage: &BlockCost) -> Synchronization {
        let (runtime, work) = (&self.job.runtime, stage.time.passes());
        let classes = [(&self.dense, stage.held.dense), (&self.experts, stage.held.experts)];
        let within_s = |bytes: f64| -> f64 {
            classes.iter().map(|(groups, count)| groups.within.gathers_s(count * bytes, stage.units)).sum()
        };
        let gradient = if runtime.all_reduces_gradients { 4.0 } else { runtime.gradient_bytes() };
        let gather_s = within_s(runtime.element_bytes()) + self.frozen_gather_s(stage);
        let scatter_s = within_s(gradient) * if runtime.all_reduces_gradients { 2.0 } else { 1.0 };
        let across_s: f64 = classes
            .iter()
            .map(|(groups, count)| {
                2.0 * groups.across.gathers_s(count / groups.shards * gradient, stage.units)
            })
            .sum();

        let (each, once) = if self.sharding.gathers_weights {
            (FwdBwd::new(gather_s, gather_s + scatter_s), FwdBwd::new(0.0, across_s))
        } else if self.sharding.scatters_gradients && runtime.cast_on_gather {
            // FSDP frees the gathered weights after every backward pass.
            (FwdBwd::new(gather_s, scatter_s), FwdBwd::new(0.0, across_s))
        } else if self.sharding.scatters_gradients {
            (FwdBwd::new(0.0, scatter_s), FwdBwd::new(gather_s, across_s))
        } else {
            (FwdBwd::default(), FwdBwd::new(gather_s, scatter_s + across_s))
        };
        let each = FwdBwd::new(runtime.post.forwards() * each.forward, each.backward);
        let (each, once) = if runtime.always_sums_replicas && self.stages < 2.0 {
            (each + FwdBwd::new(0.0, across_s), once.beyond(FwdBwd::new(0.0, across_s)))
        } else {
            (each, once)
        };
        let hidden = if self.overlaps { self.job.constants.overlap } else { 0.0 };
        // Once-a-step traffic has one micro-batch to hide behind for the first chunk, and a round of them
        // for each other chunk. Traffic of every micro-batch has already used part of that time.
        let (chunk, free) = (once * (1.0 / self.chunks), work.beyond(each) * (1.0 / self.chunks));
        let once =
            chunk.exposed(free, hidden) + chunk.exposed(free * self.stages, hidden) * (self.chunks - 1.0);
        let (mut copies, optimizer_s) = match runtime.tuning.offload {
            Offload::None => (FwdBwd::default(), self.optimizer_s(stage)),
            _ => self.offloaded(stage, hidden),
        };
        if stage.offloaded_bytes > 0.0 {
            // Copy engines take no cores, so all that fits beside the work is free.
            copies += (FwdBwd::new(1.0, 1.0) * self.copy_s(stage.offloaded_bytes)).beyond(work)
                * (1.0 / self.chunks);
        }
        Synchronization {
            each_micro_batch: each.exposed(work, hidden) + copies,
            each_offload_s: copies.total(),
            traffic_s: once.total(),
            optimizer_s,
        }
    }

    /// Frozen weights travel in the calls that gather the trained ones.
    fn frozen_gather_s(&self, stage: &BlockCost) -> f64 {
        if stage.held.frozen_bytes() == 0.0 || !self.sharding.shards_frozen(&self.job.runtime) {
            return 0.0;
        }
        self.dense.within.gathers_s(stage.held.frozen_dense_bytes, 0.0)
            + self.experts.within.gathers_s(stage.held.frozen_expert_bytes, 0.0)
    }

    fn optimizer_s(&self, stage: &BlockCost) -> f64 {
        let (tuning, owned) = (&self.job.runtime.tuning, self.sharding.owned(stage));
        let traffic_s = self.rates.stream_s(owned * (OPTIMIZER_TRAFFIC_BYTES + 2.0 * moment_bytes(tuning)));
        if tuning.optimizer != Optimizer::Muon {
            return traffic_s;
        }
        let hidden = self.job.model.hidden;
        let expert_side = self.job.experts().map(|route| route.expert_width).fold(hidden, u64::min);
        // Each tensor-parallel rank orthogonalizes the whole matrix.
        let sides = (hidden * self.sharding.dense.stride) as f64 * stage.held.dense / self.dense.shards
            + expert_side as f64 * stage.held.experts / self.experts.shards;
        traffic_s + self.rates.without_fp8().arithmetic_s(MUON_MULTIPLIES, sides)
    }

    fn copy_s(&self, bytes: f64) -> f64 {
        bytes / (self.job.runtime.tuning.host_link_bytes_per_s.unwrap_or(f64::INFINITY) * HOST_LINK_SHARE)
    }

    /// The copies that every micro-batch waits for, and the step on the host with its own copies.
    fn offloaded(&self, stage: &BlockCost, hidden: f64) -> (FwdBwd, f64) {
        let (job, runtime, owned) = (self.job, &self.job.runtime, self.sharding.owned(stage));
        let copy_s = |bytes| self.copy_s(bytes);
        let (weights_s, gradients_s) =
            (copy_s(owned * runtime.element_bytes()), copy_s(owned * runtime.gradient_bytes()));
        let (mut each, mut once_s) = (FwdBwd::default(), 0.0);
        if self.sharding.gathers_weights && runtime.tuning.offload == Offload::Parameters {
            // FSDP casts its fp32 shard only once that is on the GPU.
            let trained_s = if runtime.cast_on_gather { copy_s(4.0 * owned) } else { weights_s };
            let fetch_s = trained_s + copy_s(self.sharding.owned_frozen_bytes(stage));
            each = FwdBwd::new(fetch_s, fetch_s).exposed(stage.time.passes(), hidden);
        } else {
            once_s += weights_s;
        }
        if self.sharding.scatters_gradients {
            // The sum so far comes to the GPU and goes back, or the host adds to it in about that time.
            each.backward += 2.0 * gradients_s;
        } else {
            once_s += gradients_s;
        }
        // The GPUs of a node share one host.
        (each, once_s + owned * job.gpus.min(job.gpu.gpus_per_node) as f64 * HOST_ADAM_S)
    }
}
