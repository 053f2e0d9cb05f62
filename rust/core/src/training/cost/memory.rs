//! The terms of a GPU's memory, what is held back beside them, and a bound on their sum.

use serde::Serialize;

use crate::training::cost::block::{BlockCost, BlockCosts};
use crate::training::cost::states::Sharding;
use crate::training::spec::job::Job;
use crate::training::spec::layout::Degrees;
use crate::training::spec::runtime::CudaGraphs;

const GIB: f64 = (1_u64 << 30) as f64;
/// The CUDA context, loaded kernels and library workspaces of a process that has not yet communicated.
const CONTEXT_GIB: f64 = 1.0;
/// The pool of CUDA graphs, and their static inputs. An allowance.
const GRAPHS_GIB: f64 = 2.0;

/// The memory of one GPU of a stage at its peak, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    pub weights: f64,
    pub gradients: f64,
    pub optimizer: f64,
    pub activations: f64,
    pub logits: f64,
    /// Gathered weights, gradients on their way, and the layer whose backward pass is running.
    pub workspace: f64,
    /// The CUDA context and communication buffers.
    pub runtime: f64,
    /// What the allocator holds in blocks that no tensor fills.
    pub fragmentation: f64,
    /// What this GPU keeps in the host's memory. It is in no total.
    pub host: f64,
}

impl Memory {
    /// What comes and goes during a step, and so fragments the allocator's blocks.
    pub fn transient(&self) -> f64 {
        self.activations + self.logits + self.workspace
    }

    /// What tensors take.
    pub fn allocated(&self) -> f64 {
        self.weights + self.gradients + self.optimizer + self.transient()
    }

    /// What the GPU must have.
    pub fn total(&self) -> u64 {
        self.terms().iter().fold(0, |sum, &term| sum.saturating_add(term))
    }

    /// What a search compares with the GPU's memory: the total, or more than the GPU has if the host's RAM is too
    /// small. Like the total, it never falls as a layer is added.
    #[inline]
    pub fn need(&self, job: &Job) -> u64 {
        if self.host == 0.0 || self.host <= job.host_capacity_bytes() {
            return self.total();
        }
        self.total().saturating_add(job.gpu.memory_bytes).saturating_add(self.host as u64)
    }

    /// Every term in whole bytes, in the order of the fields.
    pub fn terms(&self) -> [u64; 7] {
        let Self {
            weights,
            gradients,
            optimizer,
            activations,
            logits,
            workspace,
            runtime,
            fragmentation,
            ..
        } = *self;
        [weights, gradients, optimizer, activations, logits, workspace, runtime + fragmentation]
            .map(|bytes| bytes as u64)
    }
}

/// The same as users see it.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct StageMemory {
    weights_bytes: u64,
    gradients_bytes: u64,
    optimizer_bytes: u64,
    activations_bytes: u64,
    logits_bytes: u64,
    workspace_bytes: u64,
    reserve_bytes: u64,
    total_bytes: u64,
    host_bytes: u64,
}

impl StageMemory {
    pub fn new(memory: &Memory) -> Self {
        let [weights, gradients, optimizer, activations, logits, workspace, reserve] = memory.terms();
        Self {
            weights_bytes: weights,
            gradients_bytes: gradients,
            optimizer_bytes: optimizer,
            activations_bytes: activations,
            logits_bytes: logits,
            workspace_bytes: workspace,
            reserve_bytes: reserve,
            total_bytes: memory.total(),
            host_bytes: memory.host as u64,
        }
    }
}

/// What a layout needs beyond its tensors.
#[derive(Clone, Copy, Debug)]
pub struct Reserve {
    /// The CUDA context and the buffers of each communicator.
    pub runtime_bytes: f64,
    /// A share of [`Memory::transient`].
    pub fragmentation: f64,
}

impl Reserve {
    pub fn new(job: &Job, degrees: &Degrees) -> Self {
        let constants = &job.constants;
        let groups = [degrees.dp, degrees.tp, degrees.cp, degrees.pp, degrees.ep, degrees.expert_tp];
        let communicators = groups.iter().filter(|&&size| size > 1).count();
        // Eager code makes temporaries of many sizes, and communication frees them out of order.
        let speedups = job.speedups(degrees);
        let scatters = !speedups.fused_pointwise && degrees.tp * degrees.pp > 1;
        let graphs_gib = if speedups.cuda_graphs == CudaGraphs::None { 0.0 } else { GRAPHS_GIB };
        Self {
            runtime_bytes: (CONTEXT_GIB + graphs_gib + communicators as f64 * constants.communicator_gib)
                * GIB,
            fragmentation: if scatters { constants.fragmentation_eager } else { constants.fragmentation },
        }
    }
}

/// Memory that the fullest stage needs wherever the layers go, given the `whole` model as one part.
pub fn least_bytes(job: &Job, parts: &BlockCosts, whole: &BlockCost, degrees: &Degrees) -> f64 {
    let once = BlockCost { held: whole.held + parts.head.held.times(-f64::from(job.model.tied)), ..*whole };
    let sharding = Sharding::new(degrees);
    let states = sharding.states(&job.runtime, &once, 0.0);
    // Every stage holds at least one micro-batch of all its layers, and the mean is no more than the most.
    let is_one_pass = degrees.pp == 1 && job.mean_micro_batches(degrees) <= 1.0;
    let gradients =
        if is_one_pass && sharding.makes_gradients_late(&job.runtime) { 0.0 } else { states.gradients };
    let mean = (states.weights + gradients + states.optimizer + whole.kept_bytes) / degrees.pp as f64;
    let passing = whole.working_bytes.max(parts.logits_kept_bytes + parts.loss_working_bytes);
    (mean + passing / degrees.pp as f64).max(passing) + Reserve::new(job, degrees).runtime_bytes
}
