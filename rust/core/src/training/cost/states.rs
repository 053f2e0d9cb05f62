//! Weights, gradients and optimizer state under ZeRO.
//!
//! Bytes follow Rajbhandari et al., arXiv 1910.02054. Context-parallel ranks hold the same
//! weights, so they shard with the data-parallel ones. Routed experts have fewer copies, and shard apart.

use std::mem::take;

use super::block::BlockCost;
use super::weights::{NF4_SCALE_SHARE, moment_bytes};
use crate::training::spec::layout::Degrees;
use crate::training::spec::runtime::{Precision, RuntimeConfig};
use crate::training::spec::tuning::{Offload, Optimizer, Quantization, StatePrecision};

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

/// A stage's model states on one GPU, in bytes. The first three are linear in its parameters.
#[derive(Clone, Copy, Debug)]
pub struct States {
    pub weights: f64,
    pub gradients: f64,
    pub optimizer: f64,
    /// Whole copies of the few layers in use.
    pub in_use: f64,
    /// Gradients that are not yet accumulated.
    pub on_their_way: f64,
    /// What is offloaded, and so is in none of the above.
    pub host: f64,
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
    pub fn owned(&self, stage: &BlockCost) -> f64 {
        stage.held.dense / self.dense.shards as f64 + stage.held.experts / self.experts.shards as f64
    }

    /// Whether a step of one pass, with no pipeline, has no gradients until it goes backward. FSDP and plain autograd
    /// make them as they go, where others keep buffers.
    pub fn makes_gradients_late(&self, runtime: &RuntimeConfig) -> bool {
        runtime.cast_on_gather && (self.scatters_gradients || self.dense.ranks == 1)
    }

    /// Whether frozen weights are sharded, and so gathered. Only FSDP does that below ZeRO-3.
    pub fn shards_frozen(&self, runtime: &RuntimeConfig) -> bool {
        self.gathers_weights || runtime.cast_on_gather && self.zero >= 2
    }

    /// One GPU's shard of the frozen weights.
    pub fn owned_frozen_bytes(&self, stage: &BlockCost) -> f64 {
        stage.held.frozen_dense_bytes / self.dense.shards as f64
            + stage.held.frozen_expert_bytes / self.experts.shards as f64
    }

    fn frozen_bytes(&self, runtime: &RuntimeConfig, stage: &BlockCost) -> f64 {
        let whole = stage.held.frozen_bytes();
        if whole == 0.0 || !self.shards_frozen(runtime) {
            return whole;
        }
        let owned = self.owned_frozen_bytes(stage);
        match (self.gathers_weights, runtime.tuning.quantization) {
            (true, Quantization::Nf4) => {
                owned
                    + NF4_SCALE_SHARE * stage.held.frozen_dense_bytes * (1.0 - 1.0 / self.dense.shards as f64)
            }
            (true, _) => owned,
            // The shard stays beside the gathered copy.
            (false, _) => whole + if self.dense.shards > 1 { owned } else { 0.0 },
        }
    }

    /// A second copy of the model. With adapters, the first serves with those switched off.
    fn reference_bytes(&self, runtime: &RuntimeConfig, stage: &BlockCost) -> f64 {
        if !runtime.post.reference || runtime.tuning.adapts() {
            return 0.0;
        }
        let is_wide = runtime.tuning.state_precision == StatePrecision::Fp32;
        let parameters = if self.shards_frozen(runtime) { self.owned(stage) } else { stage.held.trained() };
        parameters * if is_wide { MASTER_BYTES } else { runtime.element_bytes() }
            + self.frozen_bytes(runtime, stage)
    }

    /// With nothing to shard over, the export runs without FSDP, and autocast copies the weights.
    pub fn runs_without_fsdp(&self, runtime: &RuntimeConfig) -> bool {
        runtime.cast_on_gather
            && self.dense.shards * self.dense.stride == 1
            && runtime.tuning.offload == Offload::None
    }

    /// The states of a stage that trains `head_parameters` of the head's matrix.
    #[inline]
    pub fn states(&self, runtime: &RuntimeConfig, stage: &BlockCost, head_parameters: f64) -> States {
        if self.runs_without_fsdp(runtime) {
            let unsharded = Self { zero: 0, scatters_gradients: false, gathers_weights: false, ..*self };
            return unsharded.states_as_laid_out(runtime, stage, head_parameters);
        }
        self.states_as_laid_out(runtime, stage, head_parameters)
    }

    fn states_as_laid_out(&self, runtime: &RuntimeConfig, stage: &BlockCost, head_parameters: f64) -> States {
        // An fp8 weight is held plain and transposed, which takes what one 16-bit copy does.
        let (element, gradient) = (runtime.element_bytes(), runtime.gradient_bytes());
        let (whole, owned) = (stage.held.trained(), self.owned(stage));
        let master = match runtime.tuning.state_precision {
            _ if runtime.precision == Precision::Fp32 => 0.0,
            StatePrecision::Bf16 if !runtime.transformer_engine => 0.0,
            // What a bf16 weight lacks of its master copy.
            StatePrecision::Bf16 if runtime.precision == Precision::Bf16 => MASTER_BYTES - element,
            _ => MASTER_BYTES,
        };

        let (trained, masters, in_use) = if self.gathers_weights {
            // The layer in use, the one fetched ahead, and the two ends, which stay gathered.
            let in_use = 2.0 * stage.largest_bytes + stage.vocab_parameters * element;
            let (weight, master) =
                if runtime.cast_on_gather { (master.max(element), 0.0) } else { (element, master) };
            (owned * weight, owned * master, in_use)
        } else if runtime.cast_on_gather && runtime.tuning.adapts() {
            // PEFT's adapters are in fp32, so the optimizer needs no copy of its own.
            (whole * element + owned * master, 0.0, 0.0)
        } else if runtime.is_low_precision() && self.zero == 0 && !runtime.cast_on_gather {
            // Only a distributed optimizer writes fp8 weights itself. Without one, the 16-bit weights stay beside them.
            (2.0 * whole * element, owned * master, 0.0)
        } else {
            (whole * element, owned * master, 0.0)
        };
        let (trained, masters, in_use) =
            if runtime.autocasts && runtime.cast_on_gather && self.zero == 0 && master > 0.0 {
                (whole * master, 0.0, whole * element)
            } else {
                (trained, masters, in_use)
            };
        let weights = trained + self.frozen_bytes(runtime, stage) + self.reference_bytes(runtime, stage);
        let mut optimizer = masters + owned * moment_bytes(&runtime.tuning);
        // FSDP takes torchao's 8-bit Adam, which makes no exception for the embedding.
        let is_torchao = runtime.tuning.optimizer == Optimizer::Adamw8bit
            && runtime.cast_on_gather
            && self.dense.shards > 1;
        if runtime.tuning.optimizer != Optimizer::Adamw && !is_torchao {
            optimizer += stage.held.extra_moment_bytes / self.dense.shards as f64;
        }
        let (gradients, on_their_way) = if self.scatters_gradients {
            (owned * gradient, stage.largest_layer.max(head_parameters) * gradient)
        } else {
            // Accumulating in fp32 keeps one 16-bit gradient of each shape, for autograd to hand over.
            let handed_over =
                if gradient > element { (stage.largest_shapes + head_parameters) * element } else { 0.0 };
            ((whole + if self.zero >= 2 { owned } else { 0.0 }) * gradient, handed_over)
        };
        let mut states = States { weights, gradients, optimizer, in_use, on_their_way, host: 0.0 };
        if runtime.tuning.offload != Offload::None {
            self.offload(runtime, owned, &mut states);
        }
        states
    }

    fn offload(&self, runtime: &RuntimeConfig, owned: f64, states: &mut States) {
        // The host's optimizer reads gradients in fp32. FSDP has no other copy of them.
        let is_fsdp = runtime.cast_on_gather && self.scatters_gradients;
        states.host = take(&mut states.optimizer) + if is_fsdp { 0.0 } else { owned * MASTER_BYTES };
        if self.scatters_gradients {
            states.host += take(&mut states.gradients);
        }
        if self.gathers_weights && runtime.tuning.offload == Offload::Parameters {
            states.host += take(&mut states.weights);
        }
    }
}
