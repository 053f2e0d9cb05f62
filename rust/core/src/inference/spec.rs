//! What is served, by which engine, on which replica.

use serde::{Deserialize, Serialize};

use super::traffic::Traffic;
use crate::hardware::Gpu;
use crate::model::{Block, Model, Part};

/// All that is the same for every GPU type and replica.
#[derive(Clone, Debug, Deserialize)]
pub struct Job {
    /// The model.
    pub model: Model,
    /// The lengths of its requests.
    pub traffic: Traffic,
    /// How its weights are stored.
    pub weights: Weights,
    /// The size of a cached key or value.
    pub kv_bytes: f64,
    /// The share of a GPU's memory that the engine may use.
    pub memory_utilization: f64,
    /// How the engine behaves.
    pub engine: Engine,
    /// The fitted constants.
    pub constants: Constants,
}

/// A type of GPU, with the engine's default batch limits on it.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Device {
    /// The GPU.
    pub gpu: Gpu,
    /// The default of [`Replica::max_sequences`].
    pub max_sequences: u64,
    /// The default of [`Replica::max_batch_tokens`].
    pub max_batch_tokens: u64,
}

/// Where engines differ.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Engine {
    /// Whether a step may both decode and prefill. If not, prefill goes first.
    pub mixes_steps: bool,
    /// Whether it admits a request only with room for the whole answer. If not, it preempts when the cache is full.
    pub reserves_output: bool,
    /// Whether its share of memory is of what the weights leave, and not of the whole.
    pub shares_what_is_free: bool,
    /// What its sampler holds for each logit of each sequence.
    pub logit_bytes: f64,
    /// Whether its scheduler and launches are compiled code.
    pub is_compiled: bool,
}

/// The formats of weights.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "kebab-case")]
#[expect(missing_docs, reason = "the formats' names")]
pub enum Weights {
    #[serde(alias = "fp16")]
    Bf16,
    Fp8,
    Nvfp4,
    Mxfp4,
    Int4,
}

impl Weights {
    /// For one weight, with its share of the scales.
    pub fn bytes(self) -> f64 {
        let bits = match self {
            Self::Bf16 => 16.0,
            Self::Fp8 => 8.0,
            Self::Nvfp4 => 4.5,
            Self::Mxfp4 | Self::Int4 => 4.25,
        };
        bits / 8.0
    }

    /// The format of one part of a layer. Published mixtures of experts in fp4 keep their attention in 16 bits.
    pub fn of(self, part: Part, model: &Model) -> Self {
        let is_spared = part == Part::Mixer && matches!(self, Self::Nvfp4 | Self::Mxfp4);
        if is_spared && has_experts(model) { Self::Bf16 } else { self }
    }
}

/// Whether any layer routes its tokens.
pub fn has_experts(model: &Model) -> bool {
    model.layer_kinds.iter().any(|block| block.route.is_some())
}

/// Each kind of layer, with how many there are.
pub fn counted_layers(model: &Model) -> impl Iterator<Item = (&Block, f64)> {
    let count = |kind| model.layer_order.iter().filter(|&&own| own == kind).count() as f64;
    model.layer_kinds.iter().enumerate().map(move |(kind, block)| (block, count(kind)))
}

/// Which phases of a request a replica runs.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    /// Both.
    Both,
    /// The prompt and the first token.
    Prefill,
    /// The rest, from a cache that it is sent.
    Decode,
}

/// One instance of the engine.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq)]
pub struct Replica {
    /// Tensor parallelism.
    pub tp: u64,
    /// Pipeline stages.
    pub pp: u64,
    /// Attention ranks, each with its own requests and cache.
    pub dp: u64,
    /// The groups that the experts are dealt to. Each expert is sliced over the rest of `tp` times `dp`.
    pub ep: u64,
    /// The most requests that run at once on an attention rank.
    pub max_sequences: u64,
    /// The most tokens in a step of one.
    pub max_batch_tokens: u64,
    /// Its phases.
    pub role: Role,
}

/// Why a replica cannot run a model.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say")]
pub enum Illegal {
    #[error("tp is {0}, which does not divide the model's {1} heads")]
    Heads(u64, u64),
    #[error("tp is {0}, but must divide the model's {1} KV heads or be a multiple of them")]
    KvHeads(u64, u64),
    #[error("the model's MLP width of {1} cannot be cut into {0} slices")]
    Width(u64, u64),
    #[error("pp is {0}, but the model has only {1} layers")]
    Stages(u64, u64),
    #[error("ep is {0}, but the model has no experts")]
    NoExperts(u64),
    #[error("ep is {0}, which does not divide the model's {1} experts")]
    Experts(u64, u64),
    #[error("ep is {0}, which does not divide tp x dp = {1}")]
    ExpertRanks(u64, u64),
    #[error("ep is {0}, but this engine takes only 1 or tp x dp = {1}")]
    PartlySpread(u64, u64),
}

impl Replica {
    /// Its GPUs.
    pub fn gpus(&self) -> u64 {
        self.tp * self.pp * self.dp
    }

    /// The share of the layers on its fullest stage.
    pub fn stage_share(&self, model: &Model) -> f64 {
        let layers = model.layer_order.len() as u64;
        layers.div_ceil(self.pp) as f64 / layers as f64
    }

    /// # Errors
    /// If its widths do not divide the model.
    pub fn check(&self, model: &Model) -> Result<(), Illegal> {
        let &Self { tp, pp, dp, ep, .. } = self;
        let require = |holds: bool, fault| if holds { Ok(()) } else { Err(fault) };
        let layers = model.layer_order.len() as u64;
        require(pp <= layers, Illegal::Stages(pp, layers))?;
        require(ep == 1 || has_experts(model), Illegal::NoExperts(ep))?;
        require((tp * dp).is_multiple_of(ep), Illegal::ExpertRanks(ep, tp * dp))?;
        for block in &model.layer_kinds {
            let of_attention = block.attention.map(|own| (own.heads, own.kv_heads));
            for (heads, shared) in
                of_attention.into_iter().chain(block.scan.map(|own| (own.heads, own.key_heads)))
            {
                require(heads.is_multiple_of(tp), Illegal::Heads(tp, heads))?;
                require(
                    shared.is_multiple_of(tp) || tp.is_multiple_of(shared),
                    Illegal::KvHeads(tp, shared),
                )?;
            }
            require(block.mlp_width.is_multiple_of(tp), Illegal::Width(tp, block.mlp_width))?;
            if let Some(route) = block.route {
                let slices = tp * dp / ep;
                require(route.experts.is_multiple_of(ep), Illegal::Experts(ep, route.experts))?;
                require(
                    route.expert_width.is_multiple_of(slices),
                    Illegal::Width(slices, route.expert_width),
                )?;
            }
        }
        Ok(())
    }
}

/// The fitted constants. Their values, priors and meanings are in `data/inference.json`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[expect(missing_docs, reason = "described beside their values")]
pub struct Constants {
    pub weight_efficiency: f64,
    pub matmul_efficiency: f64,
    pub narrow_gain: f64,
    pub weight_only_efficiency: f64,
    pub weight_only_streaming: f64,
    pub expert_efficiency: f64,
    pub cache_efficiency: f64,
    pub attention_efficiency: f64,
    pub kernel_s: f64,
    pub routing_kernels: f64,
    pub routing_passes: f64,
    pub amd_launches: f64,
    pub step_s: f64,
    pub sequence_s: f64,
    pub eager_kernel_s: f64,
    pub compiled_share: f64,
    pub message_s: f64,
    pub link_efficiency: f64,
    pub front_end_s: f64,
}
