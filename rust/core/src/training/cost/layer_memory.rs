//! The activations that one layer keeps for its backward pass, for one micro-batch.
//!
//! Counted tensor by tensor, after Korthikanti et al., arXiv 2205.05198, with gating, grouped and latent
//! attention and experts added.

use super::adapters::{AdapterCost, KeptInputs};
use super::local_shape::{LocalShape, separate_norms};
use crate::model::{Experts, Layer};
use crate::training::spec::layout::Recompute;
use crate::training::spec::runtime::{AttentionKernel, CpCommType, Precision, Selective};
use crate::training::spec::tuning::Role;

/// A layer's activations in bytes, before the choice of recomputation.
pub struct LayerMemory {
    input: f64,
    everything: f64,
    selective: f64,
    /// The gradients that are alive together in the widest part of the backward pass.
    backward: f64,
}

impl LayerMemory {
    pub fn new(shape: &LocalShape, layer: &Layer, adapters: &AdapterCost) -> Self {
        let (runtime, attention) = (&shape.job.runtime, &layer.attention);
        let element = runtime.element_bytes();
        // Transformer Engine keeps an fp8 product's input as it multiplied it; PyTorch keeps it uncast.
        let product_input =
            if runtime.precision == Precision::Fp8 && !runtime.cast_on_gather { 1.0 } else { element };
        let stream = shape.stream();
        let [queries, keys, values, output] = shape.attention_tensors(attention);
        let qkv = (queries + keys + values) * element;

        // An unfused norm keeps its input in fp32, and the normalized tensor for the gradient of its scale.
        let normalized = if shape.role == Role::Trained { element } else { 0.0 };
        let norm_input = if shape.fuses_norms(layer) { element } else { 4.0 + normalized };
        let inputs = KeptInputs::new(shape, layer);
        let block_inputs =
            if runtime.holds_gathered_inputs { shape.tokens * shape.hidden as f64 } else { stream };
        let norm_outputs = (inputs.attention + inputs.mlp) * block_inputs * product_input;
        let norms = layer.norms as f64 * stream * norm_input
            + if attention.qk_norm { (queries + keys) * norm_input } else { 0.0 }
            + norm_outputs;
        let ranks = attention.latent.map_or(0, |latent| latent.q_rank + latent.kv_rank);
        let latents = 2.0 * shape.stream_tokens * ranks as f64 * element;
        let masks = if shape.job.model.dropout { 2.0 * stream } else { 0.0 };
        let scores = shape.scores(attention) * score_bytes(shape);

        let dense_width = shape.tokens * layer.mlp_width as f64 / shape.tp;
        let (routed_width, routed_stream) =
            layer.experts.map_or((0.0, 0.0), |experts| routed(shape, experts));
        let width = dense_width + routed_width;
        let before_activation = match (layer.gated, runtime.fused_pointwise) {
            (false, _) => 1.0,
            (true, true) => 2.0,
            (true, false) => 3.0,
        };
        // Fused experts weigh a token inside the activation. Otherwise their output is kept, to be weighed.
        let expert_outputs = if runtime.fused_pointwise { 0.0 } else { routed_stream * element };
        let mlp = width * before_activation * element
            + (dense_width * inputs.down + routed_width * inputs.experts_down) * product_input
            + routed_stream * inputs.experts_up * product_input
            + expert_outputs;

        let everything =
            norms + latents + qkv + output * element + scores + masks + mlp + adapters.kept_bytes;
        let selective = match runtime.selective {
            // The input, queries, values, attention's output, and one product of each MLP half.
            Selective::Operators => {
                (2.0 * stream + queries + values + output + width + routed_stream) * element
            }
            Selective::Modules if runtime.attention.stores_scores() => everything - scores,
            Selective::Modules => {
                let latent = if attention.latent.is_some() { qkv } else { 0.0 };
                everything
                    - separate_norms(layer) / 2.0 * norm_outputs
                    - routed_width * inputs.experts_down * product_input
                    - latent
            }
        };
        let widest = (3.0 * dense_width).max(3.0 * routed_width + routed_stream) * element;
        // The whole sequence's keys and values, and their gradients.
        let gathers = f64::from(shape.cp_comm_type == CpCommType::AllGather);
        let gathered = gathers * 2.0 * (keys + values) * shape.cp * element;
        let backward = widest.max(qkv + 2.0 * scores + gathered) + adapters.working_bytes;
        if shape.role == Role::ForwardOnly {
            // Its forward pass has tensors as wide.
            return Self { input: 0.0, everything: 0.0, selective: 0.0, backward };
        }
        Self { input: stream * element, everything, selective, backward }
    }

    /// Bytes kept from the forward pass until the backward pass.
    pub fn kept_bytes(&self, recompute: Recompute) -> f64 {
        match recompute {
            Recompute::None => self.everything,
            Recompute::Selective => self.selective.min(self.everything),
            Recompute::Full => self.input,
        }
    }

    /// Bytes needed on top while this layer's backward pass runs.
    pub fn working_bytes(&self, recompute: Recompute) -> f64 {
        self.everything - self.kept_bytes(recompute) + self.backward
    }
}

/// Bytes kept for each attention score.
fn score_bytes(shape: &LocalShape) -> f64 {
    let runtime = &shape.job.runtime;
    let dropout = f64::from(shape.job.model.dropout);
    match (runtime.attention, runtime.precision) {
        (AttentionKernel::Flash1 | AttentionKernel::Flash2 | AttentionKernel::Flash3, _) => 0.0,
        // The softmax's output; with dropout also a mask and the masked copy.
        (_, Precision::Fp32) => 4.0 + 5.0 * dropout,
        // The softmax's output in fp32, and the 16-bit copy that the product reads.
        (AttentionKernel::Plain, _) => 6.0 + dropout,
        // Korthikanti's figure. It includes dropout, which stacks with this kernel apply by default.
        (AttentionKernel::FusedSoftmax, _) => 5.0,
    }
}

/// Elements across the experts' width, and across the hidden width of the token copies that they read.
fn routed(shape: &LocalShape, experts: Experts) -> (f64, f64) {
    let tokens = shape.routed(experts);
    (tokens * experts.width as f64 / shape.expert_tp, tokens * shape.hidden as f64)
}
