//! How a framework runs a step: the settings that change the cost of a layout but not its legality.

use serde::{Deserialize, Serialize};

use super::method::PostTraining;
use super::tuning::Tuning;

/// The number format of training.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// Mixed precision with bfloat16.
    Bf16,
    /// Mixed precision with float16.
    Fp16,
    /// As bf16, with the layers' matrix products in eight bits.
    Fp8,
    /// As fp8, with a scale for every 32 values.
    Mxfp8,
    /// As bf16, with those products in four bits.
    Nvfp4,
    /// No mixed precision.
    Fp32,
}

/// How an fp8 tensor is scaled, by Transformer Engine's names.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Fp8Recipe {
    /// By its own largest value, which takes a pass of its own.
    #[default]
    Tensorwise,
    /// By the largest values of earlier steps.
    Delayed,
    /// In blocks of 128, whose scales the product applies outside the tensor cores.
    Blockwise,
    /// In blocks of 32, once by rows and once by columns.
    Mxfp8,
}

/// What is captured in CUDA graphs, and so costs the host almost nothing to launch.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum CudaGraphs {
    /// Nothing.
    #[default]
    None,
    /// Each layer without its routed experts, whose shapes change.
    Partial,
    /// The whole step.
    Full,
}

/// What Megatron's selective recomputation can run again.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "the names of `--recompute-modules`")]
pub enum RecomputedModule {
    Layernorm,
    MoeAct,
    MlaUpProj,
    CoreAttn,
    Mlp,
    Moe,
    SharedExperts,
    Gdn,
}

/// A set of those.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(from = "Vec<RecomputedModule>")]
pub struct RecomputedModules(u8);

impl RecomputedModules {
    /// The set of these.
    pub fn of(modules: &[RecomputedModule]) -> Self {
        Self(modules.iter().fold(0, |set, &module| set | 1 << module as u8))
    }

    /// Whether it is in the set.
    pub fn has(self, module: RecomputedModule) -> bool {
        self.0 >> module as u8 & 1 == 1
    }
}

impl From<Vec<RecomputedModule>> for RecomputedModules {
    fn from(modules: Vec<RecomputedModule>) -> Self {
        Self::of(&modules)
    }
}

/// The attention kernel.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "kebab-case")]
pub enum AttentionKernel {
    /// Scores are written out, then scaled, masked and normalized by separate kernels.
    Plain,
    /// Scores are written out, and one kernel does the rest.
    FusedSoftmax,
    /// FlashAttention.
    Flash1,
    /// FlashAttention-2, which is also PyTorch's own.
    Flash2,
    /// A kernel written for the GPU's generation: cuDNN, FlashAttention-3 and later, or AMD's own.
    Flash3,
}

/// How the cross-entropy loss treats the logits.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Loss {
    /// Cast to fp32, with separate softmax and gradient tensors.
    Plain,
    /// One kernel that works in place.
    Fused,
    /// On one piece of the sequence at a time.
    Chunked,
}

/// The format in which gradients are accumulated and reduced.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum GradPrecision {
    /// Sixteen bits.
    #[serde(alias = "bf16", alias = "fp16")]
    Half,
    /// Thirty-two bits.
    Fp32,
}

/// What `recompute="selective"` recomputes.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Selective {
    /// [`Job::recomputed_modules`](super::job::Job).
    Modules,
    /// Everything except attention and every second matrix product.
    Operators,
}

/// How tokens reach their experts.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Dispatcher {
    /// A copy for each expert is sorted by rank, exchanged, and sorted again by expert.
    Alltoall,
    /// One copy for each rank, and one for each node on the way, sorted only on arrival. `HybridEP` does the same.
    #[serde(alias = "hybridep")]
    Deepep,
}

/// How context-parallel ranks reach each other's keys and values, by Transformer Engine's names.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum CpCommType {
    /// They go round a ring, beside attention.
    #[default]
    P2p,
    /// Ulysses: an all-to-all gives each rank the whole sequence for some of the heads.
    A2a,
    /// Every rank gathers all of them before attention.
    AllGather,
    /// The all-to-all in a layout whose heads allow it, and else the gather.
    A2aOrAllGather,
    /// The all-to-all within a scale-up domain, as far as the heads allow, and a ring across.
    #[serde(rename = "a2a+p2p")]
    A2aAndP2p,
}

/// How long a framework's own loader makes the sequences that it has packed.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum PackedPadding {
    /// As long as they may be.
    #[default]
    Full,
    /// As the longest of their micro-batch.
    Longest,
    /// As their samples.
    None,
}

/// The settings of one run.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct RuntimeConfig {
    /// The number format.
    pub precision: Precision,
    /// How fp8 is scaled.
    #[serde(default)]
    pub fp8_recipe: Fp8Recipe,
    /// What is graphed, in a layout that allows it.
    #[serde(default)]
    pub cuda_graphs: CudaGraphs,
    /// What [`Selective::Modules`] runs again, if the user has said.
    #[serde(default)]
    pub recompute_modules: RecomputedModules,
    /// Whether layers are Transformer Engine's modules.
    #[serde(default)]
    pub transformer_engine: bool,
    /// Whether a chunked loss takes pieces of a bounded size, as Liger Kernel's does.
    #[serde(default)]
    pub fuses_linear_loss: bool,
    /// Whether it takes TRL's tiles, each of which the backward pass forms again.
    #[serde(default)]
    pub tiles_loss: bool,
    /// Whether weights that are trained in fp32 and not sharded have no 16-bit copy between steps.
    #[serde(default)]
    pub autocasts: bool,
    /// Whether the framework's own loader packs the samples, or pads them. `None` under our sampler.
    #[serde(default)]
    pub packing: Option<bool>,
    /// The samples that it packs at a time.
    #[serde(default)]
    pub packing_window: u64,
    /// How it pads what it has packed.
    #[serde(default)]
    pub packed_padding: PackedPadding,
    /// What it rounds the longest sample of a micro-batch up to.
    #[serde(default)]
    pub pad_multiple: u64,
    /// Whether Adam's step makes a copy of one moment, as the unfused one in `PyTorch` does.
    #[serde(default)]
    pub optimizer_copies: bool,
    /// The attention kernel.
    pub attention: AttentionKernel,
    /// The loss kind.
    pub loss: Loss,
    /// The gradient format.
    pub grad_precision: GradPrecision,
    /// The experts' dispatcher.
    pub dispatcher: Dispatcher,
    /// Whether a GPU's experts run as one grouped product, or one after another.
    pub grouped_experts: bool,
    /// The traffic of context parallelism.
    #[serde(default)]
    pub cp_comm_type: CpCommType,
    /// The meaning of selective recomputation.
    pub selective: Selective,
    /// Whether a norm is one kernel.
    pub fused_norm: bool,
    /// Whether rotary embedding and the activation function are one kernel each.
    pub fused_pointwise: bool,
    /// Whether sharded weights exist in fp32 only and are cast when gathered, as in PyTorch's FSDP.
    pub cast_on_gather: bool,
    /// Whether recomputation stops before a layer's last product, whose result the backward pass does not need.
    pub stops_recompute_early: bool,
    /// Whether multi-token prediction is recomputed only when every layer is.
    pub spares_further_predictions: bool,
    /// Whether sequence parallelism holds the two gathered inputs of a layer, or gathers them again.
    pub holds_gathered_inputs: bool,
    /// Whether every tensor-parallel rank gathers all the logits and computes the whole loss.
    pub gathers_logits: bool,
    /// Whether a fused loss keeps an fp32 copy of the logits in their place.
    pub upcasts_logits: bool,
    /// Whether ZeRO-1 all-reduces the gradients in fp32, where scattering them would do.
    pub all_reduces_gradients: bool,
    /// Whether, without a pipeline, replicas sum their gradients after every micro-batch and not once a step.
    pub always_sums_replicas: bool,
    /// Whether tensor-parallel ranks that hold the same activation each send the next stage only a piece.
    pub scatters_messages: bool,
    /// Whether data-parallel traffic runs beside computation.
    pub overlap_dp: bool,
    /// Whether that takes ZeRO.
    #[serde(default)]
    pub overlap_dp_needs_zero: bool,
    /// Whether tensor-parallel traffic runs beside the matrix products. See [`Job::overlaps_tp`](super::job::Job).
    pub overlap_tp: bool,
    /// Whether context-parallel traffic runs beside attention.
    pub overlap_cp: bool,
    /// Whether the experts' traffic runs beside another micro-batch's computation, in a layout that allows it.
    pub overlap_ep: bool,
    /// Whether an interleaved pipeline sends while it computes.
    pub overlap_pp: bool,
    /// Tokens on the busiest expert-parallel rank over the mean, if the user has said.
    pub expert_imbalance: Option<f64>,
    /// What is trained, and how.
    #[serde(flatten)]
    pub tuning: Tuning,
    /// What it learns from.
    #[serde(flatten)]
    pub post: PostTraining,
}

impl AttentionKernel {
    /// Whether the score matrix is written to memory.
    pub fn stores_scores(self) -> bool {
        matches!(self, Self::Plain | Self::FusedSoftmax)
    }
}

impl RuntimeConfig {
    /// Whether the layers' products are in fewer than sixteen bits.
    pub fn is_low_precision(&self) -> bool {
        matches!(self.precision, Precision::Fp8 | Precision::Mxfp8 | Precision::Nvfp4)
    }

    /// Bytes of one activation or working weight.
    pub fn element_bytes(&self) -> f64 {
        if self.precision == Precision::Fp32 { 4.0 } else { 2.0 }
    }

    /// Bytes of one accumulated gradient.
    pub fn gradient_bytes(&self) -> f64 {
        if self.grad_precision == GradPrecision::Fp32 { 4.0 } else { self.element_bytes() }
    }
}
