//! The activations that one layer keeps for its backward pass, for one micro-batch.
//!
//! Counted tensor by tensor, after Korthikanti et al., arXiv 2205.05198, with gating, grouped and latent
//! attention and experts added.

use super::adapters::AdapterCost;
use super::local_shape::LocalShape;
use crate::model::{Attention, Block, Linear, Op, Part, Pointwise, Scan, Tensor};
use crate::training::spec::layout::Recompute;
use crate::training::spec::runtime::{AttentionKernel, CpCommType, Precision, RecomputedModule, Selective};
use crate::training::spec::tuning::{Quantization, Role};

/// A layer's activations in bytes, before the choice of recomputation.
pub struct LayerMemory {
    input: f64,
    everything: f64,
    selective: f64,
    /// The gradients that are alive together in the widest part of the backward pass.
    backward: f64,
    /// The most that stays on the GPU, where the rest is offloaded.
    resident: f64,
}

/// The bytes of one operator.
#[derive(Default)]
struct Saved {
    /// Kept for the backward pass.
    all: f64,
    /// The part of that which is its input.
    input: f64,
    /// Kept when all but attention and every second product is recomputed.
    by_operators: f64,
    /// The gradients that its backward pass needs on top.
    backward: f64,
}

impl LayerMemory {
    pub fn new(shape: &LocalShape, layer: &Block, adapters: &AdapterCost) -> Self {
        let (runtime, element) = (&shape.job.runtime, shape.job.runtime.element_bytes());
        let (mut everything, mut rerun, mut by_operators, mut by_part) =
            (adapters.kept_bytes, 0.0, 0.0, [0.0; 3]);
        let mut offloadable = 0.0;
        for operator in layer.ops.iter() {
            let saved = match &operator.op {
                Op::Linear(linear) => of_linear(shape, linear),
                Op::Attention(attention) => of_attention(shape, attention),
                Op::Index(scores) => of_index(shape, scores),
                Op::Scan(scan) => of_scan(shape, scan),
                &Op::Pointwise(kind, tensor) => of_pointwise(shape, kind, shape.elements(tensor)),
                &Op::Route(route) => {
                    let bytes = shape.elements(Tensor::Dispatched(route)) * element;
                    // Fused experts weigh a token inside the activation. Otherwise their output is kept, to be weighed.
                    Saved {
                        all: if shape.speedups.fused_pointwise { 0.0 } else { bytes },
                        input: 0.0,
                        by_operators: bytes,
                        backward: bytes,
                    }
                }
            };
            everything += saved.all;
            by_operators += saved.by_operators;
            by_part[operator.part as usize] += saved.backward;
            let is_offloadable =
                operator.part == Part::Experts || operator.part == Part::Mixer && layer.attention.is_some();
            offloadable += if is_offloadable { saved.all } else { 0.0 };
            let input_if =
                |module| if operator.saves_rerun && shape.recomputed.has(module) { saved.input } else { 0.0 };
            rerun += match &operator.op {
                Op::Linear(Linear { saves: Some((Tensor::Stream(_), _)), .. }) => {
                    input_if(RecomputedModule::Layernorm)
                }
                _ if shape.reruns_module(layer, operator) => saved.all,
                Op::Attention(attention) if shape.recomputed.has(RecomputedModule::CoreAttn) => {
                    input_if(RecomputedModule::MlaUpProj) + shape.scores(attention) * score_bytes(shape)
                }
                Op::Attention(_) => input_if(RecomputedModule::MlaUpProj),
                _ => input_if(RecomputedModule::MoeAct),
            };
        }
        let backward = by_part.into_iter().fold(0.0, f64::max) + adapters.working_bytes;
        if shape.role == Role::ForwardOnly {
            // Its forward pass has tensors as wide.
            return Self { input: 0.0, everything: 0.0, selective: 0.0, backward, resident: 0.0 };
        }
        let selective =
            if runtime.selective == Selective::Operators { by_operators } else { everything - rerun };
        let input = shape.elements(Tensor::Stream(layer.stream_width)) * element;
        let (resident, fetched_ahead) = match (runtime.tuning.activation_offload, runtime.transformer_engine)
        {
            (false, _) => (f64::INFINITY, 0.0),
            // Megatron offloads inside attention and the routed experts only.
            (true, true) => (input.max(everything - offloadable), input),
            (true, false) => (0.0, input),
        };
        Self { input, everything, selective, backward: backward + fetched_ahead, resident }
    }

    fn saved_bytes(&self, recompute: Recompute) -> f64 {
        match recompute {
            Recompute::None => self.everything,
            Recompute::Selective => self.selective.min(self.everything),
            Recompute::Full => self.input,
        }
    }

    /// Bytes kept on the GPU from the forward pass until the backward pass.
    pub fn kept_bytes(&self, recompute: Recompute) -> f64 {
        self.saved_bytes(recompute).min(self.resident)
    }

    /// The same on the host.
    pub fn offloaded_bytes(&self, recompute: Recompute) -> f64 {
        self.saved_bytes(recompute) - self.kept_bytes(recompute)
    }

    /// Bytes needed on top while this layer's backward pass runs.
    pub fn working_bytes(&self, recompute: Recompute) -> f64 {
        self.everything - self.kept_bytes(recompute) + self.backward
    }
}

/// The gradients of a layer's products and norms, which wait for the weights' pass when the backward pass is split.
#[cold]
pub fn output_gradient_bytes(shape: &LocalShape, layer: &Block) -> f64 {
    let elements = layer.ops.iter().map(|operator| match &operator.op {
        Op::Linear(linear) => {
            let tokens =
                linear.route.map_or(shape.tokens_through(linear.matrix), |route| shape.routed(route));
            tokens * LocalShape::part(linear.matrix, shape.ways_and_copies(linear).0).1
        }
        &Op::Pointwise(Pointwise::LayerNorm | Pointwise::RmsNorm, tensor) => shape.elements(tensor),
        _ => 0.0,
    });
    elements.sum::<f64>() * shape.job.runtime.element_bytes()
}

/// A product keeps its input for the gradient of its weights, or of an adapter that reads the same.
fn of_linear(shape: &LocalShape, linear: &Linear) -> Saved {
    let (runtime, Some((tensor, readers))) = (&shape.job.runtime, linear.saves) else {
        return Saved::default();
    };
    // An 8-bit product holds on to its input, though it never reads it again. Routed experts are not quantized.
    let is_int8 = runtime.tuning.quantization == Quantization::Int8 && linear.route.is_none();
    if !(shape.role == Role::Trained || is_int8 || runtime.tuning.targets(shape.role).meets(readers)) {
        return Saved::default();
    }
    let elements = match tensor {
        Tensor::Stream(width) if runtime.holds_gathered_inputs => shape.tokens * width as f64,
        _ => shape.elements(tensor),
    };
    // Transformer Engine keeps an fp8 product's input as it multiplied it; PyTorch keeps it uncast.
    let is_cast = runtime.is_low_precision() && !runtime.cast_on_gather;
    let input = elements * if is_cast { 1.0 } else { runtime.element_bytes() };
    Saved { all: input, input, ..Saved::default() }
}

fn of_attention(shape: &LocalShape, attention: &Attention) -> Saved {
    let element = shape.job.runtime.element_bytes();
    let [queries, keys, values, output] = attention.tensors().map(|tensor| shape.elements(tensor) * element);
    let (input, scores) = (queries + keys + values, shape.scores(attention) * score_bytes(shape));
    // The whole sequence's keys and values, and their gradients.
    let gathered =
        if shape.cp_comm_type == CpCommType::AllGather { 2.0 * (keys + values) * shape.cp } else { 0.0 };
    // The place of each key that an indexer picked, in 32 bits.
    let picked = attention.top_k.map_or(0.0, |top_k| 4.0 * shape.tokens * shape.row_len.min(top_k as f64));
    Saved {
        all: input + output + scores + picked,
        input,
        by_operators: queries + values + output,
        backward: input + 2.0 * scores + gathered,
    }
}

/// It saves nothing, but holds fp32 scores while it runs: those of every head, unless one kernel sums them.
fn of_index(shape: &LocalShape, scores: &Attention) -> Saved {
    let is_fused =
        !(shape.job.constraints.masks_sparse_attention || shape.job.runtime.attention.stores_scores());
    let heads = if is_fused { scores.heads.min(1) } else { scores.heads };
    Saved {
        backward: 4.0 * heads as f64 * shape.tokens * shape.row_len / scores.stride as f64,
        ..Saved::default()
    }
}

/// The backward pass rebuilds the state of each chunk, beside its gradient.
fn of_scan(shape: &LocalShape, scan: &Scan) -> Saved {
    let element = shape.job.runtime.element_bytes();
    let [queries, keys, values, output] = scan.tensors().map(|tensor| shape.elements(tensor) * element);
    let input = queries + keys + values;
    Saved {
        all: input + shape.elements(Tensor::Heads(scan.heads, scan.saved)) * element,
        input,
        by_operators: input + output,
        backward: input + output + 2.0 * shape.chunk_states(scan) * element,
    }
}

fn of_pointwise(shape: &LocalShape, kind: Pointwise, elements: f64) -> Saved {
    let bytes = elements * shape.job.runtime.element_bytes();
    let keeping = |all| Saved { all, ..Saved::default() };
    let activation =
        |inputs: f64| Saved { all: inputs * bytes, input: 0.0, by_operators: bytes, backward: 3.0 * bytes };
    match kind {
        Pointwise::LayerNorm | Pointwise::RmsNorm if shape.fuses(kind) => keeping(bytes),
        // Its input in fp32, and the normalized tensor for the gradient of its scale.
        Pointwise::LayerNorm | Pointwise::RmsNorm => {
            keeping(4.0 * elements + if shape.role == Role::Trained { bytes } else { 0.0 })
        }
        // The latent before and after, whoever reads it. A gate and what it multiplies, or else their product.
        Pointwise::LatentNorm | Pointwise::Gate | Pointwise::GatedNorm => keeping(2.0 * bytes),
        Pointwise::Convolution(_) => keeping(bytes),
        Pointwise::MixStreams => Saved { all: bytes, input: 0.0, by_operators: bytes, backward: bytes },
        Pointwise::Rotary => keeping(0.0),
        Pointwise::Residual => Saved { by_operators: bytes, ..Saved::default() },
        Pointwise::Dropout => keeping(elements),
        Pointwise::Gelu => activation(1.0),
        Pointwise::Swiglu => activation(if shape.speedups.fused_pointwise { 2.0 } else { 3.0 }),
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
