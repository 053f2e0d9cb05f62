//! The time of one layer for one micro-batch.
//!
//! Pointwise kernels are counted as the activations that they read and write, in multiples of the tensor
//! that they work on. A layer takes the longer of the GPU's time and the time that the host needs to launch it.

use super::adapters::AdapterCost;
use super::block::TimeBreakdown;
use super::kernels::{FwdBwd, Linear};
use super::local_shape::{LocalShape, separate_norms};
use crate::model::{Experts, Layer, Matrix, Module, Split, mlp_matrices};
use crate::training::spec::layout::Recompute;
use crate::training::spec::runtime::{AttentionKernel, CpCommType, Dispatcher, Precision, Selective};
use crate::training::spec::tuning::Role;

const FUSED_NORM: FwdBwd = FwdBwd::new(2.0, 3.0);
/// Cast up, square, average, scale, cast down and weigh, mostly in fp32.
const UNFUSED_NORM: FwdBwd = FwdBwd::new(18.0, 42.0);
const RESIDUAL: FwdBwd = FwdBwd::new(3.0, 3.0);
const DROPOUT: FwdBwd = FwdBwd::new(2.5, 2.5);
const FUSED_ROTARY: FwdBwd = FwdBwd::new(2.0, 2.0);
const UNFUSED_ROTARY: FwdBwd = FwdBwd::new(10.0, 10.0);
const GELU: FwdBwd = FwdBwd::new(2.0, 3.0);
const FUSED_SWIGLU: FwdBwd = FwdBwd::new(3.0, 5.0);
const UNFUSED_SWIGLU: FwdBwd = FwdBwd::new(5.0, 9.0);
const COPY: FwdBwd = FwdBwd::new(2.0, 2.0);
/// Both products touch the scores, and one kernel normalizes them.
const FUSED_SOFTMAX: FwdBwd = FwdBwd::new(4.0, 7.0);
/// Scaling, masking and the casts around an fp32 softmax are kernels of their own.
const PLAIN_SOFTMAX: FwdBwd = FwdBwd::new(10.0, 13.0);
/// A flash kernel skips masked work only in whole blocks of 128 keys, and takes about three more to load
/// its queries and write its results. That is why its rate falls on short rows.
const FLASH_OVERHEAD_KEYS: f64 = 512.0;
/// The newest kernels hide a score's exponential behind its products, which heads narrower than 96 are too
/// short for: they cost what that width would.
const SOFTMAX_BOUND_FLOPS: f64 = 4.0 * 96.0;
/// Flash kernels form the scores again in the backward pass: five products against two.
const FLASH_BACKWARD: f64 = 2.5;
/// Each expert's tokens fill their last tile of 128 by half, on average.
const EXPERT_PADDING: f64 = 64.0;

/// A layer's times, before the choice of recomputation.
pub struct LayerTime {
    compute: FwdBwd,
    tp: FwdBwd,
    cp: FwdBwd,
    ep: FwdBwd,
    launch: FwdBwd,
    selective_s: f64,
    full_s: f64,
    has_backward: bool,
}

impl LayerTime {
    pub fn new(shape: &LocalShape, layer: &Layer, adapters: &AdapterCost) -> Self {
        let linears: FwdBwd = layer.matrices(shape.hidden).map(|matrix| linear(shape, matrix)).sum();
        let attention = attention(shape, layer);
        let norms = shape.rates.pointwise(norm(shape, layer) * (layer.norms as f64 * shape.stream()));
        let pointwise = norms + shape.rates.pointwise(other_pointwise(shape, layer));
        let routed = layer.experts.map(|experts| Routed::new(shape, layer, experts)).unwrap_or_default();

        let selective_s = match shape.job.runtime.selective {
            Selective::Operators => {
                (linears + routed.products).forward / 2.0 + (pointwise + routed.activation).forward
            }
            Selective::Modules if shape.job.selective_is_attention() => attention.forward,
            Selective::Modules => {
                let up_projections = layer.attention.up_projections().map(|matrix| linear(shape, matrix));
                let norms = norms * (separate_norms(layer) / layer.norms.max(1) as f64);
                (norms + routed.activation + up_projections.sum()).forward
            }
        };
        let compute = linears
            + attention
            + pointwise
            + routed.products
            + routed.activation
            + routed.sorting
            + adapters.compute;
        let [_, last_product] = mlp_matrices(shape.hidden, layer.mlp_width, layer.gated);
        // An adapter runs after its module, and needs what it saved.
        let stops_early =
            shape.job.runtime.stops_recompute_early && layer.experts.is_none() && !shape.adapts(Module::Down);
        Self {
            compute,
            full_s: compute.forward - if stops_early { linear(shape, last_product).forward } else { 0.0 },
            tp: tensor_traffic(shape, layer, linears) + routed.tp,
            cp: context_traffic(shape, layer, attention),
            ep: routed.ep.exposed(
                compute,
                if shape.job.runtime.overlap_ep { shape.job.constants.overlap_tp } else { 0.0 },
            ),
            launch: FwdBwd::new(1.0, 1.0)
                * ((launches(shape, layer) + adapters.launches) * shape.job.constants.launch_s),
            selective_s,
            has_backward: shape.role != Role::ForwardOnly,
        }
    }

    pub fn time(&self, recompute: Recompute) -> TimeBreakdown {
        let (recompute_s, forwards) = match if self.has_backward { recompute } else { Recompute::None } {
            Recompute::None => (0.0, 1.0),
            Recompute::Selective => (self.selective_s, 1.0),
            Recompute::Full => (self.full_s, 2.0),
        };
        let on_gpu = self.compute + self.tp + self.cp + self.ep;
        let waiting = self.launch.beyond(on_gpu);
        let backwards = f64::from(self.has_backward);
        let repeated = |passes: FwdBwd| forwards * passes.forward + backwards * passes.backward;
        TimeBreakdown {
            forward_s: on_gpu.forward + waiting.forward,
            compute_s: self.compute.forward + backwards * self.compute.backward,
            recompute_s,
            launch_s: repeated(waiting),
            tp_s: repeated(self.tp),
            cp_s: repeated(self.cp),
            ep_s: repeated(self.ep),
        }
    }
}

pub fn linear(shape: &LocalShape, matrix: Matrix) -> FwdBwd {
    let (inputs, outputs) = LocalShape::part(matrix, shape.tp);
    let tokens = if matrix.split == Split::Whole { shape.stream_tokens } else { shape.tokens };
    shape.rates.linear(Linear { tokens, inputs, outputs, copies: 1.0, trained: shape.role == Role::Trained })
}

fn norm(shape: &LocalShape, layer: &Layer) -> FwdBwd {
    if shape.fuses_norms(layer) { FUSED_NORM } else { UNFUSED_NORM }
}

fn activation(shape: &LocalShape, layer: &Layer) -> FwdBwd {
    match (layer.gated, shape.job.runtime.fused_pointwise) {
        (false, _) => GELU,
        (true, true) => FUSED_SWIGLU,
        (true, false) => UNFUSED_SWIGLU,
    }
}

fn other_pointwise(shape: &LocalShape, layer: &Layer) -> FwdBwd {
    let job = shape.job;
    let [queries, keys, values, output] = shape.attention_tensors(&layer.attention);
    let residual = if job.model.dropout { RESIDUAL + DROPOUT } else { RESIDUAL };
    let rotary = match (job.model.learned_positions > 0, job.runtime.fused_pointwise) {
        (true, _) => FwdBwd::default(),
        (false, true) => FUSED_ROTARY,
        (false, false) => UNFUSED_ROTARY,
    };
    let qk_norm = if layer.attention.qk_norm { norm(shape, layer) } else { FwdBwd::default() };
    let context = match shape.cp_comm_type {
        // Ring attention merges one partial output for each further rank.
        CpCommType::P2p => RESIDUAL * (output * (shape.cp - 1.0)),
        // What arrives is put back into the order of the sequence.
        CpCommType::A2a => COPY * (queries + keys + values + output),
        _ => COPY * ((keys + values) * shape.cp),
    };
    residual * (2.0 * shape.stream())
        + (rotary + qk_norm) * (queries + keys)
        + COPY * (queries + keys + values)
        + context
        + activation(shape, layer) * (shape.tokens * layer.mlp_width as f64 / shape.tp)
}

fn attention(shape: &LocalShape, layer: &Layer) -> FwdBwd {
    let attention = &layer.attention;
    let pair_flops = 2.0 * (attention.head_dim + attention.value_dim) as f64;
    let softmax = match shape.job.runtime.attention {
        AttentionKernel::Plain => PLAIN_SOFTMAX,
        AttentionKernel::FusedSoftmax => FUSED_SOFTMAX,
        kernel => {
            let keys = shape.keys_seen(attention) + FLASH_OVERHEAD_KEYS * shape.attention_steps();
            let pairs = shape.tokens * shape.heads(attention) * keys;
            let least_flops = if kernel == AttentionKernel::Flash3 { SOFTMAX_BOUND_FLOPS } else { 0.0 };
            return FwdBwd::new(1.0, FLASH_BACKWARD)
                * shape.rates.attention_s(pairs * pair_flops.max(least_flops));
        }
    };
    let scores = shape.scores(attention);
    let traffic = if shape.job.model.dropout { softmax + DROPOUT } else { softmax };
    FwdBwd::new(1.0, 2.0) * shape.rates.attention_s(scores * pair_flops)
        + shape.rates.pointwise(traffic * scores)
}

/// Each block (attention, MLP) gathers its input and scatters its output, in each direction.
fn tensor_traffic(shape: &LocalShape, layer: &Layer, linears: FwdBwd) -> FwdBwd {
    let job = shape.job;
    let blocks = if layer.mlp_width > 0 { 2.0 } else { 1.0 };
    let traffic_s = 2.0 * blocks * shape.stream_gather_s();
    let hidden = if shape.overlaps_tp { job.constants.overlap_tp } else { 0.0 };
    FwdBwd::new(traffic_s, traffic_s).exposed(linears, hidden)
}

/// In the backward pass, keys and values travel again with their gradients. An all-to-all moves only the gradients.
fn context_traffic(shape: &LocalShape, layer: &Layer, attention: FwdBwd) -> FwdBwd {
    let job = shape.job;
    let tensors = shape.attention_tensors(&layer.attention).map(|size| size * job.runtime.element_bytes());
    let [_, keys, values, _] = tensors;
    match shape.cp_comm_type {
        CpCommType::P2p => {
            let ring_s = (shape.cp - 1.0) * shape.cp_group.shift_s(keys + values);
            let hidden = if job.runtime.overlap_cp { job.constants.overlap } else { 0.0 };
            FwdBwd::new(ring_s, 2.0 * ring_s).exposed(attention, hidden)
        }
        CpCommType::A2a => {
            FwdBwd::new(1.0, 1.0)
                * tensors.iter().map(|&bytes| shape.cp_group.all_to_all_s(bytes)).sum::<f64>()
        }
        _ => FwdBwd::new(1.0, 2.0) * shape.cp_group.gathers_s((keys + values) * shape.cp, 2.0),
    }
}

/// The operations that the host issues in one pass.
fn launches(shape: &LocalShape, layer: &Layer) -> f64 {
    let runtime = &shape.job.runtime;
    let count = |present: bool, operations: f64| if present { operations } else { 0.0 };
    let products = layer.matrices(shape.hidden).count() as f64 + count(layer.experts.is_some(), 2.0);
    let norms = layer.norms as f64 + count(layer.attention.qk_norm, 2.0);
    products * if runtime.precision == Precision::Fp8 { 2.0 } else { 1.0 }
        + norms * if shape.fuses_norms(layer) { 1.0 } else { 4.0 }
        + if runtime.fused_pointwise { 6.0 } else { 12.0 }
        + count(shape.tp > 1.0, 8.0)
        + if shape.cp_comm_type == CpCommType::P2p { 4.0 * (shape.cp - 1.0) } else { 12.0 }
        + count(layer.experts.is_some(), 40.0)
        // Each expert's slice of the tokens, two products, the activation and the weighing.
        + count(!runtime.grouped_experts, 5.0 * layer.experts.map_or(0.0, |experts| experts.count as f64 / shape.ep))
}

/// The arithmetic of a layer's routed experts, which no way of spreading them can reduce.
pub fn least_routed_s(shape: &LocalShape, layer: &Layer) -> f64 {
    let weights = layer.routed_weights(shape.hidden) as f64;
    let tuning = &shape.job.runtime.tuning;
    let cheapest =
        if tuning.freeze_layers > 0 { Role::ForwardOnly } else { Role::trained_if(!tuning.adapts()) };
    (1.0 + cheapest.backward_products()) * shape.rates.arithmetic_s(shape.tokens / shape.tp, weights)
}

/// The routed experts of a layer.
#[derive(Default)]
struct Routed {
    products: FwdBwd,
    activation: FwdBwd,
    sorting: FwdBwd,
    tp: FwdBwd,
    ep: FwdBwd,
}

impl Routed {
    fn new(shape: &LocalShape, layer: &Layer, experts: Experts) -> Self {
        let (routed, copies) = (shape.routed(experts), experts.count as f64 / shape.ep);
        let product = |(matrix, module)| {
            let trained = shape.role == Role::Trained || shape.adapts(module);
            let (inputs, outputs) = LocalShape::part(matrix, shape.expert_tp);
            shape.rates.linear(Linear {
                tokens: routed + EXPERT_PADDING * copies,
                inputs,
                outputs,
                copies,
                trained,
            })
        };
        let hidden = shape.hidden as f64;
        let token_bytes = hidden * shape.job.runtime.element_bytes();
        let (sent_bytes, top_k) = (routed / shape.expert_tp * token_bytes, experts.top_k as f64);
        let (exchange_s, sorted) = match shape.job.runtime.dispatcher {
            Dispatcher::Alltoall if shape.ep > 1.0 => {
                (shape.ep_group.all_to_all_s(sent_bytes), shape.dispatched(experts) + routed)
            }
            _ => (shape.ep_group.multicast_s(sent_bytes / top_k, top_k), routed),
        };
        let there_and_back = FwdBwd::new(2.0, 2.0);
        Self {
            products: mlp_matrices(shape.hidden, experts.width, layer.gated)
                .into_iter()
                .zip([Module::ExpertsUp, Module::ExpertsDown])
                .map(product)
                .sum(),
            activation: shape
                .rates
                .pointwise(activation(shape, layer) * (routed * experts.width as f64 / shape.expert_tp)),
            sorting: shape.rates.pointwise(COPY * (2.0 * sorted * hidden)),
            tp: there_and_back * shape.expert_tp_group.gather_s(routed * token_bytes),
            ep: there_and_back * exchange_s,
        }
    }
}
