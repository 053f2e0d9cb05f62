//! A transformer as a list of layers, and its parameter counts.
//!
//! Matrices are counted here from their shapes. Norm scales, biases and the like differ by family and
//! cost nothing to run, so the reader of a config hands them over as a number.

use serde::Deserialize;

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
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct VisionTower {
    /// Its number of layers.
    pub depth: u64,
    /// Its hidden width.
    pub hidden: u64,
    /// The layer that it repeats. The window is the patches of one image.
    pub layer: Layer,
    /// Patch and position embeddings, last norms and the projector into the language model.
    pub other_parameters: u64,
}

/// A decoder-only language model.
#[derive(Clone, Debug, Deserialize)]
pub struct Model {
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
    pub layer_kinds: Vec<Layer>,
    /// For each layer in order, its index in `layer_kinds`.
    pub layer_order: Vec<usize>,
    /// Multi-token-prediction depths. Each is a copy of the last layer behind a joining projection.
    pub mtp_layers: u64,
    /// Set for a vision-language model.
    pub vision: Option<VisionTower>,
}

/// A weight matrix, as tensor parallelism sees it.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    /// Input width.
    pub rows: u64,
    /// Output width.
    pub columns: u64,
    /// Which side tensor parallelism divides.
    pub split: Split,
}

/// How tensor parallelism divides a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    /// By output: every rank reads the whole input.
    Columns,
    /// By input: the outputs are summed over the ranks.
    Rows,
    /// Not at all: every rank holds a copy.
    Whole,
}

/// A matrix as a checkpoint stores it. Families fuse different ones, so some of these overlap.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "kebab-case")]
#[expect(missing_docs, reason = "each names its projection")]
pub enum Module {
    Query,
    Key,
    Value,
    QueryKeyValue,
    QueryDown,
    QueryUp,
    KeyValueDown,
    KeyValueUp,
    Output,
    Gate,
    Up,
    GateUp,
    Down,
    Router,
    ExpertsUp,
    ExpertsDown,
}

impl Module {
    /// Whether each routed expert has one.
    pub fn is_routed(self) -> bool {
        matches!(self, Self::ExpertsUp | Self::ExpertsDown)
    }
}

impl Matrix {
    /// Its number of weights.
    pub fn size(self) -> u64 {
        self.rows * self.columns
    }
}

/// The two matrix products of an MLP. A gate is fused with the first.
pub fn mlp_matrices(hidden: u64, width: u64, gated: bool) -> [Matrix; 2] {
    [
        Matrix { rows: hidden, columns: width * (1 + u64::from(gated)), split: Split::Columns },
        Matrix { rows: width, columns: hidden, split: Split::Rows },
    ]
}

/// The mean number of keys that a query attends to, in a row of `row_len` tokens.
pub fn keys_seen(window: Option<u64>, row_len: f64, causal: bool) -> f64 {
    let window = window.map_or(row_len, |window| row_len.min(window as f64));
    if causal { window - window * window / (2.0 * row_len) } else { window }
}

impl Attention {
    fn matrices(&self, hidden: u64) -> [Matrix; 5] {
        let matrix = |rows, columns, split| Matrix { rows, columns, split };
        let absent = matrix(0, 0, Split::Whole);
        let queries = self.heads * self.head_dim;
        let output = matrix(self.heads * self.value_dim, hidden, Split::Rows);
        let Some(Latent { q_rank, kv_rank, rope_dim }) = self.latent else {
            let keys_and_values = self.kv_heads * (self.head_dim + self.value_dim);
            return [
                matrix(hidden, queries + keys_and_values, Split::Columns),
                output,
                absent,
                absent,
                absent,
            ];
        };
        [
            matrix(hidden, q_rank, Split::Whole),
            matrix(if q_rank == 0 { hidden } else { q_rank }, queries, Split::Columns),
            matrix(hidden, kv_rank + rope_dim, Split::Whole),
            matrix(kv_rank, self.heads * (self.head_dim - rope_dim + self.value_dim), Split::Columns),
            output,
        ]
    }

    /// Multiply-adds for one query and one key: the score, and the weighted value.
    pub fn multiplies_per_pair(&self) -> u64 {
        self.heads * (self.head_dim + self.value_dim)
    }

    /// The matrices that widen the latents into queries, keys and values.
    pub fn up_projections(&self) -> impl Iterator<Item = Matrix> + use<> {
        let is_latent = self.latent.is_some();
        // With no hidden width, only the matrices that read a latent have any size.
        self.matrices(0).into_iter().filter(move |m| is_latent && m.size() > 0)
    }
}

impl Layer {
    /// The matrices that every token passes: attention, the dense or shared MLP, and the router.
    pub fn matrices(&self, hidden: u64) -> impl Iterator<Item = Matrix> + use<> {
        let (mlp, router) = (mlp_matrices(hidden, self.mlp_width, self.gated), self.router(hidden));
        self.attention.matrices(hidden).into_iter().chain(mlp).chain([router]).filter(|m| m.size() > 0)
    }

    fn router(&self, hidden: u64) -> Matrix {
        Matrix { rows: hidden, columns: self.experts.map_or(0, |e| e.count), split: Split::Whole }
    }

    /// Every module that a checkpoint of some family could have for this layer, with its shape.
    pub fn modules(&self, hidden: u64) -> impl Iterator<Item = (Module, Matrix)> + use<> {
        let Attention { heads, kv_heads, head_dim, value_dim, latent, .. } = self.attention;
        let widening = |columns| Matrix { rows: hidden, columns, split: Split::Columns };
        let [first, second, third, fourth, fifth] = self.attention.matrices(hidden);
        let attention = match latent {
            None => [
                (Module::Query, widening(heads * head_dim)),
                (Module::Key, widening(kv_heads * head_dim)),
                (Module::Value, widening(kv_heads * value_dim)),
                (Module::QueryKeyValue, first),
                (Module::Output, second),
            ],
            Some(Latent { q_rank, .. }) => [
                (Module::QueryDown, first),
                (if q_rank == 0 { Module::Query } else { Module::QueryUp }, second),
                (Module::KeyValueDown, third),
                (Module::KeyValueUp, fourth),
                (Module::Output, fifth),
            ],
        };
        let [gate_up, down] = mlp_matrices(hidden, self.mlp_width, self.gated);
        let [experts_up, experts_down] =
            mlp_matrices(hidden, self.experts.map_or(0, |e| e.width), self.gated);
        let mlp = [
            (Module::Gate, widening(self.mlp_width * u64::from(self.gated))),
            (Module::Up, widening(self.mlp_width)),
            (Module::GateUp, gate_up),
            (Module::Down, down),
            (Module::Router, self.router(hidden)),
            (Module::ExpertsUp, experts_up),
            (Module::ExpertsDown, experts_down),
        ];
        attention.into_iter().chain(mlp).filter(|(_, matrix)| matrix.size() > 0)
    }

    /// Parameters of one routed expert; 0 in a dense layer.
    pub fn expert_parameters(&self, hidden: u64) -> u64 {
        let Some(experts) = self.experts else { return 0 };
        let with_bias = |m: &Matrix| m.size() + if experts.bias { m.columns } else { 0 };
        mlp_matrices(hidden, experts.width, self.gated).iter().map(with_bias).sum()
    }

    /// The weights in the matrices of the routed experts that one token visits.
    pub fn routed_weights(&self, hidden: u64) -> u64 {
        let Some(experts) = self.experts else { return 0 };
        experts.top_k * mlp_matrices(hidden, experts.width, self.gated).map(Matrix::size).iter().sum::<u64>()
    }

    /// Multiply-adds for one token in the matrices that it passes.
    pub fn multiplies_per_token(&self, hidden: u64) -> u64 {
        self.matrices(hidden).map(Matrix::size).sum::<u64>() + self.routed_weights(hidden)
    }

    /// All parameters, and those that one token uses.
    pub fn parameters(&self, hidden: u64) -> (u64, u64) {
        let common = self.matrices(hidden).map(Matrix::size).sum::<u64>() + self.vector_parameters;
        let (count, top_k) = self.experts.map_or((0, 0), |e| (e.count, e.top_k));
        let expert = self.expert_parameters(hidden);
        (common + count * expert, common + top_k * expert)
    }
}

impl VisionTower {
    /// All its parameters, the projector's included.
    pub fn parameters(&self) -> u64 {
        self.depth * self.layer.parameters(self.hidden).0 + self.other_parameters
    }
}

/// A model's parameter counts. Multi-token prediction is left out, as published counts leave it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counts {
    /// Every parameter, tied ones once.
    pub total: u64,
    /// The total less the routed experts that a token does not visit.
    pub active: u64,
    /// The part of the total that belongs to the vision tower.
    pub vision: u64,
}

impl Model {
    /// The layers in order.
    pub fn layers(&self) -> impl Iterator<Item = &Layer> {
        self.layer_order.iter().map(|&kind| &self.layer_kinds[kind])
    }

    /// The distinct layers, the vision tower's included.
    pub fn all_layer_kinds(&self) -> impl Iterator<Item = &Layer> {
        self.layer_kinds.iter().chain(self.vision.as_ref().map(|tower| &tower.layer))
    }

    /// Counts the parameters.
    pub fn counts(&self) -> Counts {
        let vision = self.vision.map_or(0, |tower| tower.parameters());
        let embedding_rows = self.vocab * (2 - u64::from(self.tied)) + self.learned_positions;
        let outside = embedding_rows * self.hidden + self.other_parameters + vision;
        let (total, active) = self
            .layers()
            .map(|layer| layer.parameters(self.hidden))
            .fold((outside, outside), |sum, layer| (sum.0 + layer.0, sum.1 + layer.1));
        Counts { total, active, vision }
    }
}
