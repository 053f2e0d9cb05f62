//! The time of one layer for one micro-batch.
//!
//! Pointwise kernels are counted as the activations that they read and write, in multiples of the tensor
//! that they work on. A layer takes the longer of the GPU's time and the time that the host needs to launch it.

use super::adapters::Further;
use super::kernels::{Linear, Passes};
use super::part::Busy;
use super::slice::{Slice, separate_norms};
use crate::model::{Experts, Layer, Matrix, Module, Split, mlp_matrices};
use crate::training::layout::Recompute;
use crate::training::recipe::{AttentionKernel, CpCommType, Dispatcher, Precision, Selective};
use crate::training::tuning::Role;

const FUSED_NORM: Passes = Passes::new(2.0, 3.0);
/// Cast up, square, average, scale, cast down and weigh, mostly in fp32.
const UNFUSED_NORM: Passes = Passes::new(18.0, 42.0);
const RESIDUAL: Passes = Passes::new(3.0, 3.0);
const DROPOUT: Passes = Passes::new(2.5, 2.5);
const FUSED_ROTARY: Passes = Passes::new(2.0, 2.0);
const UNFUSED_ROTARY: Passes = Passes::new(10.0, 10.0);
const GELU: Passes = Passes::new(2.0, 3.0);
const FUSED_SWIGLU: Passes = Passes::new(3.0, 5.0);
const UNFUSED_SWIGLU: Passes = Passes::new(5.0, 9.0);
const COPY: Passes = Passes::new(2.0, 2.0);
/// Both products touch the scores, and one kernel normalizes them.
const FUSED_SOFTMAX: Passes = Passes::new(4.0, 7.0);
/// Scaling, masking and the casts around an fp32 softmax are kernels of their own.
const PLAIN_SOFTMAX: Passes = Passes::new(10.0, 13.0);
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
    compute: Passes,
    tp: Passes,
    cp: Passes,
    ep: Passes,
    launch: Passes,
    selective_s: f64,
    full_s: f64,
    has_backward: bool,
}

impl LayerTime {
    pub fn new(slice: &Slice, layer: &Layer, further: &Further) -> Self {
        let linears: Passes = layer.matrices(slice.hidden).map(|matrix| linear(slice, matrix)).sum();
        let attention = attention(slice, layer);
        let norms = slice.rates.pointwise(norm(slice, layer) * (layer.norms as f64 * slice.stream()));
        let pointwise = norms + slice.rates.pointwise(other_pointwise(slice, layer));
        let routed = layer.experts.map(|experts| Routed::new(slice, layer, experts)).unwrap_or_default();

        let selective_s = match slice.job.recipe.selective {
            Selective::Operators => {
                (linears + routed.products).forward / 2.0 + (pointwise + routed.activation).forward
            }
            Selective::Modules if slice.job.selective_is_attention() => attention.forward,
            Selective::Modules => {
                let up_projections = layer.attention.up_projections().map(|matrix| linear(slice, matrix));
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
            + further.compute;
        let [_, last_product] = mlp_matrices(slice.hidden, layer.mlp_width, layer.gated);
        // An adapter runs after its module, and needs what it saved.
        let stops_early =
            slice.job.recipe.stops_recompute_early && layer.experts.is_none() && !slice.adapts(Module::Down);
        Self {
            compute,
            full_s: compute.forward - if stops_early { linear(slice, last_product).forward } else { 0.0 },
            tp: tensor_traffic(slice, layer, linears) + routed.tp,
            cp: context_traffic(slice, layer, attention),
            ep: routed.ep.exposed(
                compute,
                if slice.job.recipe.overlap_ep { slice.job.constants.overlap_tp } else { 0.0 },
            ),
            launch: Passes::new(1.0, 1.0)
                * ((launches(slice, layer) + further.launches) * slice.job.constants.launch_s),
            selective_s,
            has_backward: slice.role != Role::ForwardOnly,
        }
    }

    pub fn busy(&self, recompute: Recompute) -> Busy {
        let (recompute_s, forwards) = match if self.has_backward { recompute } else { Recompute::None } {
            Recompute::None => (0.0, 1.0),
            Recompute::Selective => (self.selective_s, 1.0),
            Recompute::Full => (self.full_s, 2.0),
        };
        let on_gpu = self.compute + self.tp + self.cp + self.ep;
        let waiting = self.launch.beyond(on_gpu);
        let backwards = f64::from(self.has_backward);
        let repeated = |passes: Passes| forwards * passes.forward + backwards * passes.backward;
        Busy {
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

pub fn linear(slice: &Slice, matrix: Matrix) -> Passes {
    let (inputs, outputs) = Slice::part(matrix, slice.tp);
    let tokens = if matrix.split == Split::Whole { slice.stream_tokens } else { slice.tokens };
    slice.rates.linear(Linear { tokens, inputs, outputs, copies: 1.0, trained: slice.role == Role::Trained })
}

fn norm(slice: &Slice, layer: &Layer) -> Passes {
    if slice.fuses_norms(layer) { FUSED_NORM } else { UNFUSED_NORM }
}

fn activation(slice: &Slice, layer: &Layer) -> Passes {
    match (layer.gated, slice.job.recipe.fused_pointwise) {
        (false, _) => GELU,
        (true, true) => FUSED_SWIGLU,
        (true, false) => UNFUSED_SWIGLU,
    }
}

fn other_pointwise(slice: &Slice, layer: &Layer) -> Passes {
    let job = slice.job;
    let [queries, keys, values, output] = slice.attention_tensors(&layer.attention);
    let residual = if job.model.dropout { RESIDUAL + DROPOUT } else { RESIDUAL };
    let rotary = match (job.model.learned_positions > 0, job.recipe.fused_pointwise) {
        (true, _) => Passes::default(),
        (false, true) => FUSED_ROTARY,
        (false, false) => UNFUSED_ROTARY,
    };
    let qk_norm = if layer.attention.qk_norm { norm(slice, layer) } else { Passes::default() };
    let context = match slice.cp_comm_type {
        // Ring attention merges one partial output for each further rank.
        CpCommType::P2p => RESIDUAL * (output * (slice.cp - 1.0)),
        // What arrives is put back into the order of the sequence.
        CpCommType::A2a => COPY * (queries + keys + values + output),
        _ => COPY * ((keys + values) * slice.cp),
    };
    residual * (2.0 * slice.stream())
        + (rotary + qk_norm) * (queries + keys)
        + COPY * (queries + keys + values)
        + context
        + activation(slice, layer) * (slice.tokens * layer.mlp_width as f64 / slice.tp)
}

fn attention(slice: &Slice, layer: &Layer) -> Passes {
    let attention = &layer.attention;
    let pair_flops = 2.0 * (attention.head_dim + attention.value_dim) as f64;
    let softmax = match slice.job.recipe.attention {
        AttentionKernel::Plain => PLAIN_SOFTMAX,
        AttentionKernel::FusedSoftmax => FUSED_SOFTMAX,
        kernel => {
            let keys = slice.keys_seen(attention) + FLASH_OVERHEAD_KEYS * slice.attention_steps();
            let pairs = slice.tokens * slice.heads(attention) * keys;
            let least_flops = if kernel == AttentionKernel::Flash3 { SOFTMAX_BOUND_FLOPS } else { 0.0 };
            return Passes::new(1.0, FLASH_BACKWARD)
                * slice.rates.attention_s(pairs * pair_flops.max(least_flops));
        }
    };
    let scores = slice.scores(attention);
    let traffic = if slice.job.model.dropout { softmax + DROPOUT } else { softmax };
    Passes::new(1.0, 2.0) * slice.rates.attention_s(scores * pair_flops)
        + slice.rates.pointwise(traffic * scores)
}

/// Each block (attention, MLP) gathers its input and scatters its output, in each direction.
fn tensor_traffic(slice: &Slice, layer: &Layer, linears: Passes) -> Passes {
    let job = slice.job;
    let blocks = if layer.mlp_width > 0 { 2.0 } else { 1.0 };
    let traffic_s = 2.0 * blocks * slice.stream_gather_s();
    let hidden = if slice.overlaps_tp { job.constants.overlap_tp } else { 0.0 };
    Passes::new(traffic_s, traffic_s).exposed(linears, hidden)
}

/// In the backward pass, keys and values travel again with their gradients. An all-to-all moves only the gradients.
fn context_traffic(slice: &Slice, layer: &Layer, attention: Passes) -> Passes {
    let job = slice.job;
    let tensors = slice.attention_tensors(&layer.attention).map(|size| size * job.recipe.element_bytes());
    let [_, keys, values, _] = tensors;
    match slice.cp_comm_type {
        CpCommType::P2p => {
            let ring_s = (slice.cp - 1.0) * slice.cp_group.shift_s(keys + values);
            let hidden = if job.recipe.overlap_cp { job.constants.overlap } else { 0.0 };
            Passes::new(ring_s, 2.0 * ring_s).exposed(attention, hidden)
        }
        CpCommType::A2a => {
            Passes::new(1.0, 1.0)
                * tensors.iter().map(|&bytes| slice.cp_group.all_to_all_s(bytes)).sum::<f64>()
        }
        _ => Passes::new(1.0, 2.0) * slice.cp_group.gathers_s((keys + values) * slice.cp, 2.0),
    }
}

/// The operations that the host issues in one pass.
fn launches(slice: &Slice, layer: &Layer) -> f64 {
    let recipe = &slice.job.recipe;
    let count = |present: bool, operations: f64| if present { operations } else { 0.0 };
    let products = layer.matrices(slice.hidden).count() as f64 + count(layer.experts.is_some(), 2.0);
    let norms = layer.norms as f64 + count(layer.attention.qk_norm, 2.0);
    products * if recipe.precision == Precision::Fp8 { 2.0 } else { 1.0 }
        + norms * if slice.fuses_norms(layer) { 1.0 } else { 4.0 }
        + if recipe.fused_pointwise { 6.0 } else { 12.0 }
        + count(slice.tp > 1.0, 8.0)
        + if slice.cp_comm_type == CpCommType::P2p { 4.0 * (slice.cp - 1.0) } else { 12.0 }
        + count(layer.experts.is_some(), 40.0)
        // Each expert's slice of the tokens, two products, the activation and the weighing.
        + count(!recipe.grouped_experts, 5.0 * layer.experts.map_or(0.0, |experts| experts.count as f64 / slice.ep))
}

/// The arithmetic of a layer's routed experts, which no way of spreading them can reduce.
pub fn least_routed_s(slice: &Slice, layer: &Layer) -> f64 {
    let weights = layer.routed_weights(slice.hidden) as f64;
    let tuning = &slice.job.recipe.tuning;
    let cheapest =
        if tuning.freeze_layers > 0 { Role::ForwardOnly } else { Role::trained_if(!tuning.adapts()) };
    (1.0 + cheapest.backward_products()) * slice.rates.arithmetic_s(slice.tokens / slice.tp, weights)
}

/// The routed experts of a layer.
#[derive(Default)]
struct Routed {
    products: Passes,
    activation: Passes,
    sorting: Passes,
    tp: Passes,
    ep: Passes,
}

impl Routed {
    fn new(slice: &Slice, layer: &Layer, experts: Experts) -> Self {
        let (routed, copies) = (slice.routed(experts), experts.count as f64 / slice.ep);
        let product = |(matrix, module)| {
            let trained = slice.role == Role::Trained || slice.adapts(module);
            let (inputs, outputs) = Slice::part(matrix, slice.expert_tp);
            slice.rates.linear(Linear {
                tokens: routed + EXPERT_PADDING * copies,
                inputs,
                outputs,
                copies,
                trained,
            })
        };
        let hidden = slice.hidden as f64;
        let token_bytes = hidden * slice.job.recipe.element_bytes();
        let (sent_bytes, top_k) = (routed / slice.expert_tp * token_bytes, experts.top_k as f64);
        let (exchange_s, sorted) = match slice.job.recipe.dispatcher {
            Dispatcher::Alltoall if slice.ep > 1.0 => {
                (slice.ep_group.all_to_all_s(sent_bytes), slice.dispatched(experts) + routed)
            }
            _ => (slice.ep_group.multicast_s(sent_bytes / top_k, top_k), routed),
        };
        let there_and_back = Passes::new(2.0, 2.0);
        Self {
            products: mlp_matrices(slice.hidden, experts.width, layer.gated)
                .into_iter()
                .zip([Module::ExpertsUp, Module::ExpertsDown])
                .map(product)
                .sum(),
            activation: slice
                .rates
                .pointwise(activation(slice, layer) * (routed * experts.width as f64 / slice.expert_tp)),
            sorting: slice.rates.pointwise(COPY * (2.0 * sorted * hidden)),
            tp: there_and_back * slice.expert_tp_group.gather_s(routed * token_bytes),
            ep: there_and_back * exchange_s,
        }
    }
}
