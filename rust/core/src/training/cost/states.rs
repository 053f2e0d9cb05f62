//! Weights, gradients and optimizer state under ZeRO.
//!
//! Bytes follow Rajbhandari et al., arXiv 1910.02054, with Adam. Context-parallel ranks hold the same
//! weights, so they shard with the data-parallel ones. Routed experts have fewer copies, and shard apart.

use super::part::Part;
use crate::training::layout::Degrees;
use crate::training::recipe::{Precision, Recipe};

/// Adam's two moments.
const MOMENT_BYTES: f64 = 8.0;
const MASTER_BYTES: f64 = 4.0;

/// The ranks that hold the same parameters.
#[derive(Clone, Copy, Debug)]
pub struct Holders {
    pub ranks: u64,
    /// How many of them share one copy of what is sharded.
    pub shards: u64,
    /// How far apart their ranks lie.
    pub stride: u64,
}

/// How a layout shards its model states.
#[derive(Clone, Copy, Debug)]
pub struct Sharding {
    pub dense: Holders,
    pub experts: Holders,
    zero: u64,
    /// Whether gradients are reduced with each micro-batch. A pipeline would pay for that on its critical
    /// path, so frameworks keep a stage's gradients and weights whole through the step instead.
    pub scatters_gradients: bool,
    /// Whether weights are gathered for each pass.
    pub gathers_weights: bool,
}

/// A stage's model states on one GPU, in bytes. All but `workspace` are linear in its parameters.
#[derive(Clone, Copy, Debug)]
pub struct States {
    pub weights: f64,
    pub gradients: f64,
    pub optimizer: f64,
    /// Whole copies of the few layers in use, and gradients that are not yet accumulated.
    pub workspace: f64,
}

impl Sharding {
    pub fn new(degrees: &Degrees) -> Self {
        let &Degrees { tp, cp, pp, dp, zero, dp_shard, .. } = degrees;
        let shards = if zero == 0 { 1 } else { dp_shard * cp };
        let stride = degrees.ep * degrees.expert_tp;
        let ranks = (degrees.stage_gpus() / stride).max(1);
        let expert_shards = if zero == 0 { 1 } else { (shards * tp / stride).clamp(1, ranks) };
        Self {
            dense: Holders { ranks: dp * cp, shards, stride: tp },
            experts: Holders { ranks, shards: expert_shards, stride },
            zero,
            scatters_gradients: zero >= 2 && pp == 1,
            gathers_weights: zero == 3 && pp == 1,
        }
    }

    /// The parameters whose optimizer state one GPU owns.
    pub fn owned(&self, stage: &Part) -> f64 {
        stage.dense_parameters / self.dense.shards as f64
            + stage.expert_parameters / self.experts.shards as f64
    }

    /// The states of a stage that holds `head_parameters` of the head's matrix.
    pub fn states(&self, recipe: &Recipe, stage: &Part, head_parameters: f64) -> States {
        // An fp8 weight is held plain and transposed, which takes what one 16-bit copy does.
        let (element, gradient) = (recipe.element_bytes(), recipe.gradient_bytes());
        let (whole, owned) = (stage.dense_parameters + stage.expert_parameters, self.owned(stage));
        let master = if recipe.precision == Precision::Fp32 { 0.0 } else { MASTER_BYTES };

        let (weights, optimizer, in_use) = if self.gathers_weights {
            // The layer in use, the one fetched ahead, and the two ends, which stay gathered.
            let in_use = (2.0 * stage.largest_layer + stage.vocab_parameters) * element;
            let (weight, master) =
                if recipe.cast_on_gather { (MASTER_BYTES, 0.0) } else { (element, master) };
            (owned * weight, owned * (master + MOMENT_BYTES), in_use)
        } else {
            (whole * element, owned * (master + MOMENT_BYTES), 0.0)
        };
        let (gradients, on_their_way) = if self.scatters_gradients {
            (owned * gradient, stage.largest_layer.max(head_parameters) * gradient)
        } else {
            // Accumulating in fp32 keeps one 16-bit gradient of each shape, for autograd to hand over.
            let handed_over =
                if gradient > element { (stage.largest_shapes + head_parameters) * element } else { 0.0 };
            ((whole + if self.zero >= 2 { owned } else { 0.0 }) * gradient, handed_over)
        };
        States { weights, gradients, optimizer, workspace: in_use + on_their_way }
    }
}
