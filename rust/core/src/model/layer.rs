//! A model as the reader of its config describes it.
//!
//! Matrices follow from these shapes. Norm scales, biases and the like differ by family and cost nothing to run, so the
//! reader hands them over as a number.

use serde::Deserialize;

use super::op::Block;

/// The low-rank projections of multi-head latent attention (MLA).
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Latent {
    /// Rank of the query projection; 0 when queries are projected directly.
    pub q_rank: u64,
    /// Rank of the joint key and value projection.
    pub kv_rank: u64,
    /// The part of `head_dim` that carries position, whose key all heads share.
    pub rope_dim: u64,
}

/// Self-attention: multi-head, grouped-query or latent.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Attention {
    /// Query heads.
    pub heads: u64,
    /// Key and value heads.
    pub kv_heads: u64,
    /// Width of a query or key head.
    pub head_dim: u64,
    /// Width of a value head.
    pub value_dim: u64,
    /// How many tokens one token can see, if limited.
    pub window: Option<u64>,
    /// Whether queries and keys are normalized.
    pub qk_norm: bool,
    /// Set for latent attention.
    pub latent: Option<Latent>,
}

/// The routed experts of a mixture-of-experts layer.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Experts {
    /// Routed experts in the layer.
    pub count: u64,
    /// Experts that each token visits.
    pub top_k: u64,
    /// MLP width of one expert.
    pub width: u64,
    /// Whether each expert matrix has a bias.
    pub bias: bool,
}

/// One transformer layer.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Layer {
    /// Its attention block.
    pub attention: Attention,
    /// Width of the MLP that every token passes: the dense MLP, or all shared experts together.
    pub mlp_width: u64,
    /// Whether MLPs have three matrices (SwiGLU) or two.
    pub gated: bool,
    /// Set for a mixture-of-experts layer.
    pub experts: Option<Experts>,
    /// Norms over the hidden width.
    pub norms: u64,
    /// Parameters outside the matrices and the routed experts.
    pub vector_parameters: u64,
}

/// An image encoder in front of the language model.
#[derive(Clone, Debug, Deserialize)]
pub struct VisionTower<L = Block> {
    /// Its number of layers.
    pub depth: u64,
    /// Its hidden width.
    pub hidden: u64,
    /// The layer that it repeats. The window is the patches of one image.
    pub layer: L,
    /// Patch and position embeddings, last norms and the projector into the language model.
    pub other_parameters: u64,
}

/// A decoder-only language model. It is described with [`Layer`]s, which are lowered to [`Block`]s as it is read.
#[derive(Clone, Debug, Deserialize)]
pub struct Model<L = Block> {
    /// Hidden width.
    pub hidden: u64,
    /// Vocabulary size.
    pub vocab: u64,
    /// Whether the output head shares the input embedding's matrix.
    pub tied: bool,
    /// Rows of a learned position embedding; 0 for rotary or no positions.
    pub learned_positions: u64,
    /// Whether training applies dropout.
    pub dropout: bool,
    /// Parameters outside the layers, the embeddings and the head's matrix: the last norm, a head bias.
    pub other_parameters: u64,
    /// The distinct layers.
    pub layer_kinds: Vec<L>,
    /// For each layer in order, its index in `layer_kinds`.
    pub layer_order: Vec<usize>,
    /// Multi-token-prediction depths. Each is a copy of the last layer behind a joining projection.
    pub mtp_layers: u64,
    /// Set for a vision-language model.
    pub vision: Option<VisionTower<L>>,
}

impl<L> Model<L> {
    /// The layers in order.
    pub fn layers(&self) -> impl Iterator<Item = &L> {
        self.layer_order.iter().map(|&kind| &self.layer_kinds[kind])
    }

    /// The distinct layers, the vision tower's included.
    pub fn all_layer_kinds(&self) -> impl Iterator<Item = &L> {
        self.layer_kinds.iter().chain(self.vision.as_ref().map(|tower| &tower.layer))
    }
}
