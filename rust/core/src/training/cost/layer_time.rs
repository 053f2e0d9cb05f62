//! The time of one layer for one micro-batch.
//!
//! Pointwise kernels are counted as the activations that they read and write, in multiples of the tensor
//! that they work on. A layer takes the longer of the GPU's time and the time that the host needs to launch it.

use super::adapters::AdapterCost;
use super::kernels::{FwdBwd, Gemm};
use super::local_shape::LocalShape;
use crate::model::{Attention, Block, Linear, Matrix, Op, Part, Pointwise, Route, Scan, Split, Tensor};
use crate::training::spec::layout::Recompute;
use crate::training::spec::runtime::{
    AttentionKernel, CpCommType, CudaGraphs, Dispatcher, RecomputedModule, Selective,
};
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
/// A grouped product leaves its bias, and that gradient, to kernels of their own.
const BIAS: FwdBwd = FwdBwd::new(2.0, 1.0);
const COPY: FwdBwd = FwdBwd::new(2.0, 2.0);
/// A short convolution with its activation. Backward, it reads its input again.
const CONVOLUTION: FwdBwd = FwdBwd::new(2.0, 3.0);
/// The streams are normed, weighed into a block's input, and mixed with each other.
const MIX_STREAMS: FwdBwd = FwdBwd::new(4.0, 8.0);
/// A scan's backward pass rebuilds the state of each chunk, and then does twice the forward work.
const SCAN_PASSES: FwdBwd = FwdBwd::new(1.0, 3.0);
/// Both products touch the scores, and one kernel normalizes them.
const FUSED_SOFTMAX: FwdBwd = FwdBwd::new(4.0, 7.0);
/// Scaling, masking and the casts around an fp32 softmax are kernels of their own.
const PLAIN_SOFTMAX: FwdBwd = FwdBwd::new(10.0, 13.0);
/// A flash kernel skips masked work only in whole blocks of 128 keys, and takes about three more to load
/// its queries and write its results. That is why its rate falls on short sequences.
const FLASH_OVERHEAD_KEYS: f64 = 512.0;
/// The newest kernels hide a score's exponential behind its products, which heads narrower than 96 are too
/// short for: they cost what that width would.
const SOFTMAX_BOUND_FLOPS: f64 = 4.0 * 96.0;
/// Flash kernels form the scores again in the backward pass: five products against two.
const FLASH_BACKWARD: f64 = 2.5;
/// Each expert's tokens fill their last tile of 128 by half, on average.
const EXPERT_PADDING: f64 = 64.0;
/// Scoring, choosing and counting tokens have fixed shapes. Sorting, sending and weighing them have not.
const ROUTER_LAUNCHES: f64 = 20.0;
const DISPATCH_LAUNCHES: f64 = 20.0;

/// Seconds for one micro-batch, forward and backward together. Traffic counts only where it is exposed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TimeBreakdown {
    /// The part of the total that is the forward pass.
    pub forward_s: f64,
    pub compute_s: f64,
    pub recompute_s: f64,
    pub launch_s: f64,
    pub tp_s: f64,
    pub cp_s: f64,
    pub ep_s: f64,
}

impl TimeBreakdown {
    pub fn total_s(&self) -> f64 {
        self.compute_s + self.recompute_s + self.launch_s + self.tp_s + self.cp_s + self.ep_s
    }

    pub fn passes(&self) -> FwdBwd {
        FwdBwd::new(self.forward_s, self.total_s() - self.forward_s)
    }
}

/// A layer's times, before the choice of recomputation.
pub struct LayerTime {
    compute: FwdBwd,
    tp: FwdBwd,
    cp: FwdBwd,
    ep: FwdBwd,
    launch: FwdBwd,
    /// Waiting, with an empty queue, for the host to read how many tokens each expert has.
    routing: FwdBwd,
    selective_s: f64,
    full_s: f64,
    /// The part of the backward pass that makes the weights' gradients.
    pub weights_s: f64,
    has_backward: bool,
    /// Forward passes, recomputation apart.
    forwards: f64,
}

/// The operators of a layer, summed by what each hides behind and by what recomputation repeats.
#[derive(Default)]
struct Sums {
    /// The products outside the routed experts, which tensor-parallel traffic can run beside.
    dense: FwdBwd,
    routed: FwdBwd,
    attention: FwdBwd,
    pointwise: FwdBwd,
    sorting: FwdBwd,
    /// Sums with the residual stream: two in a plain layer.
    residuals: f64,
    /// Each ends with a product that is split by rows.
    tp_blocks: f64,
    expert_tp: FwdBwd,
    cp: FwdBwd,
    ep: FwdBwd,
    /// The operations that the host issues in one pass.
    launches: f64,
    /// Those of them that are for the routed experts.
    expert_launches: f64,
    rerun_s: f64,
}

impl LayerTime {
    pub fn new(shape: &LocalShape, layer: &Block, adapters: &AdapterCost) -> Self {
        let (job, mut sums) = (shape.job, Sums::default());
        for operator in layer.ops.iter() {
            let launched = sums.launches;
            let own = match &operator.op {
                Op::Linear(linear) => sums.add_linear(shape, linear),
                Op::Attention(attention) => sums.add_attention(shape, attention),
                Op::Index(scores) => sums.add_index(shape, scores),
                Op::Scan(scan) => sums.add_scan(shape, scan),
                &Op::Pointwise(kind, tensor) => sums.add_pointwise(shape, kind, tensor),
                &Op::Route(route) => sums.add_route(shape, route),
            };
            let is_rerun = match operator.op {
                _ if shape.reruns_module(layer, operator) => true,
                Op::Attention(_) => shape.recomputed.has(RecomputedModule::CoreAttn),
                Op::Linear(_) => operator.is_rerun && shape.recomputed.has(RecomputedModule::MlaUpProj),
                _ if operator.part == Part::Experts => {
                    operator.is_rerun && shape.recomputed.has(RecomputedModule::MoeAct)
                }
                _ => operator.is_rerun && shape.recomputed.has(RecomputedModule::Layernorm),
            };
            sums.rerun_s += if is_rerun { own.forward } else { 0.0 };
            sums.expert_launches +=
                if operator.part == Part::Experts { sums.launches - launched } else { 0.0 };
        }
        let products = sums.dense + sums.routed;
        let selective_s = match job.runtime.selective {
            Selective::Operators => products.forward / 2.0 + sums.pointwise.forward,
            Selective::Modules if shape.recomputed.has(RecomputedModule::Moe) => {
                sums.rerun_s + sums.ep.forward + sums.expert_tp.forward
            }
            Selective::Modules => sums.rerun_s,
        };
        let compute = products + sums.attention + sums.pointwise + sums.sorting + adapters.compute;
        // An adapter runs after its module, and needs what it saved. So does the weighing of experts.
        let is_skipped =
            |last: &&Linear| job.runtime.stops_recompute_early && last.route.is_none() && !shape.adapts(last);
        let skipped_s = layer
            .linears()
            .next_back()
            .filter(is_skipped)
            .map_or(0.0, |last| linear(shape, last.matrix).forward);

        // Each block gathers its input and scatters its output, in each direction.
        let tp_s = 2.0 * sums.tp_blocks * shape.stream_gather_s();
        let (constants, only_if) = (&job.constants, |value: f64, applies: bool| value * f64::from(applies));
        let each_block =
            if shape.speedups.fused_pointwise { 3.0 } else { 6.0 } + if shape.tp > 1.0 { 4.0 } else { 0.0 };
        let (launches, reads_counts) = match shape.speedups.cuda_graphs {
            CudaGraphs::None => (sums.launches + sums.residuals * each_block + adapters.launches, true),
            CudaGraphs::Partial => (1.0 + (sums.expert_launches - ROUTER_LAUNCHES).max(0.0), true),
            CudaGraphs::Full => (0.0, false),
        };
        let each_s =
            if job.runtime.transformer_engine { constants.launch_s } else { constants.launch_eager_s };
        Self {
            compute,
            weights_s: (products.backward - products.forward).max(0.0),
            full_s: compute.forward - skipped_s,
            tp: FwdBwd::new(tp_s, tp_s).exposed(sums.dense, only_if(constants.overlap_tp, shape.overlaps_tp))
                + sums.expert_tp,
            cp: sums.cp,
            ep: sums.ep.exposed(compute, only_if(constants.overlap_ep, shape.speedups.overlap_ep)),
            launch: FwdBwd::new(1.0, 1.0) * (launches * each_s),
            routing: FwdBwd::new(only_if(constants.routing_s, reads_counts && layer.route.is_some()), 0.0),
            selective_s,
            has_backward: shape.role != Role::ForwardOnly,
            forwards: job.runtime.post.forwards(),
        }
    }

    pub fn time(&self, recompute: Recompute) -> TimeBreakdown {
        let (recompute_s, forwards) = match if self.has_backward { recompute } else { Recompute::None } {
            Recompute::None => (0.0, self.forwards),
            Recompute::Selective => (self.selective_s, self.forwards),
            Recompute::Full => (self.full_s, self.forwards + 1.0),
        };
        let on_gpu = self.compute + self.tp + self.cp + self.ep;
        let waiting = self.launch.beyond(on_gpu) + self.routing;
        let backwards = f64::from(self.has_backward);
        let repeated = |passes: FwdBwd| forwards * passes.forward + backwards * passes.backward;
        TimeBreakdown {
            forward_s: self.forwards * (on_gpu.forward + waiting.forward),
            compute_s: self.forwards * self.compute.forward + backwards * self.compute.backward,
            recompute_s,
            launch_s: repeated(waiting),
            tp_s: repeated(self.tp),
            cp_s: repeated(self.cp),
            ep_s: repeated(self.ep),
        }
    }
}

/// Each method returns the operator's own computation.
impl Sums {
    fn add_linear(&mut self, shape: &LocalShape, op: &Linear) -> FwdBwd {
        self.launches += if shape.job.runtime.is_low_precision() { 2.0 } else { 1.0 };
        let Some(route) = op.route else {
            let own = linear(shape, op.matrix);
            self.dense += own;
            self.tp_blocks += f64::from(op.matrix.split == Split::Rows);
            return own;
        };
        let (ways, copies) = shape.ways_and_copies(op);
        let (inputs, outputs) = LocalShape::part(op.matrix, ways);
        let (tokens, trained) =
            (shape.routed(route) + EXPERT_PADDING * copies, shape.role == Role::Trained || shape.adapts(op));
        let own = shape.rates.linear(Gemm { tokens, inputs, outputs, copies, trained })
            * shape.job.constants.grouped_efficiency.min(1.0).recip()
            + shape.rates.pointwise(BIAS * (shape.routed(route) * op.expert_biases as f64 / ways));
        self.routed += own;
        own
    }

    fn add_attention(&mut self, shape: &LocalShape, attention: &Attention) -> FwdBwd {
        let elements @ [queries, keys, values, output] =
            attention.tensors().map(|tensor| shape.elements(tensor));
        // Ring attention merges one partial output for each further rank.
        let further = shape.cp_ring.size - 1.0;
        let (mut context, mut launches) = (RESIDUAL * (output * further), 4.0 * further);
        // What arrives otherwise is put back into the order of the sequence.
        if shape.cp_comm_type == CpCommType::AllGather {
            (context, launches) = (COPY * ((keys + values) * shape.cp), 12.0);
        } else if shape.cp_all_to_all.size > 1.0 {
            (context, launches) = (context + COPY * (queries + keys + values + output), launches + 12.0);
        }
        let own = attention_kernel(shape, attention);
        self.attention += own;
        self.pointwise += shape.rates.pointwise(COPY * (queries + keys + values) + context);
        self.cp += context_traffic(shape, elements, own);
        self.launches += launches;
        own
    }

    /// Every tensor-parallel rank scores with all the heads. Sorting the scores moves them in fp32.
    fn add_index(&mut self, shape: &LocalShape, scores: &Attention) -> FwdBwd {
        if scores.heads == 0 {
            return FwdBwd::default();
        }
        let (pairs, rates) = (shape.tokens * shape.keys_seen(scores), &shape.rates);
        let scoring_s = rates.attention_s(2.0 * pairs * scores.multiplies_per_pair() as f64);
        let own = FwdBwd::new(scoring_s + rates.stream_s(8.0 * pairs), 0.0);
        self.attention += own;
        self.launches += 8.0;
        own
    }

    /// It writes the state of each chunk, and reads it back. Context parallelism trades its tokens for heads and back.
    fn add_scan(&mut self, shape: &LocalShape, scan: &Scan) -> FwdBwd {
        let (job, rates) = (shape.job, &shape.rates.without_fp8());
        let [queries, keys, values, output] = scan.tensors().map(|tensor| shape.elements(tensor));
        let (inputs, saved) =
            (queries + keys + values, shape.elements(Tensor::Heads(scan.heads, scan.saved)));
        let traffic = inputs + output + 2.0 * (saved + shape.chunk_states(scan));
        let arithmetic_s = rates.arithmetic_s(shape.tokens / shape.tp, scan.flops_per_token() / 2.0);
        let own = (rates.pointwise(SCAN_PASSES * traffic) + SCAN_PASSES * arithmetic_s) * rates.scan_slowdown;
        self.pointwise += own;
        // Its kernels are launched together, by one function of the autograd graph.
        self.launches += 4.0;
        if shape.cp > 1.0 {
            // The gate, which is as wide as the output, travels with the inputs.
            let exchange_s =
                |elements: f64| shape.cp_group.all_to_all_s(elements * job.runtime.element_bytes());
            self.cp += FwdBwd::new(1.0, 1.0) * (exchange_s(inputs + output) + exchange_s(output));
            self.pointwise += rates.pointwise(COPY * (inputs + 2.0 * output));
            self.launches += 12.0;
        }
        own
    }

    /// The launches of a plain layer's kernels are counted with its blocks, but for those of norms.
    fn add_pointwise(&mut self, shape: &LocalShape, kind: Pointwise, tensor: Tensor) -> FwdBwd {
        let (traffic, launches) = match (kind, shape.speedups.fused_pointwise) {
            (Pointwise::LayerNorm | Pointwise::RmsNorm, _) if shape.fuses(kind) => (FUSED_NORM, 1.0),
            (Pointwise::LayerNorm | Pointwise::RmsNorm, _) => (UNFUSED_NORM, 4.0),
            (Pointwise::LatentNorm, _) => (FwdBwd::default(), 0.0),
            (Pointwise::Rotary, true) => (FUSED_ROTARY, 0.0),
            (Pointwise::Rotary, false) => (UNFUSED_ROTARY, 0.0),
            (Pointwise::Residual, _) => (RESIDUAL, 0.0),
            (Pointwise::Dropout, _) => (DROPOUT, 0.0),
            (Pointwise::Gelu, _) => (GELU, 0.0),
            (Pointwise::Swiglu, true) => (FUSED_SWIGLU, 0.0),
            (Pointwise::Swiglu, false) => (UNFUSED_SWIGLU, 0.0),
            (Pointwise::Gate, true) => (FUSED_SWIGLU, 1.0),
            (Pointwise::Gate, false) => (UNFUSED_SWIGLU, 2.0),
            (Pointwise::GatedNorm, _) => (FUSED_SWIGLU * shape.rates.scan_slowdown, 1.0),
            (Pointwise::Convolution(_), _) => (CONVOLUTION * shape.rates.scan_slowdown, 1.0),
            (Pointwise::MixStreams, _) => (MIX_STREAMS, 12.0),
        };
        self.residuals += f64::from(kind == Pointwise::Residual);
        let own = shape.rates.pointwise(traffic * shape.elements(tensor));
        self.pointwise += own;
        self.launches += launches;
        own
    }

    fn add_route(&mut self, shape: &LocalShape, route: Route) -> FwdBwd {
        let (runtime, routed, width) = (&shape.job.runtime, shape.routed(route), route.width as f64);
        let token_bytes = width * runtime.element_bytes();
        let (sent_bytes, top_k) = (routed / shape.expert_tp * token_bytes, route.top_k as f64);
        let (exchange_s, sorted) = match shape.dispatcher {
            Dispatcher::Alltoall if shape.ep > 1.0 => {
                (shape.ep_group.all_to_all_s(sent_bytes), shape.dispatched(route) + routed)
            }
            _ => (shape.ep_group.multicast_s(shape.job.expert_groups, sent_bytes / top_k, top_k), routed),
        };
        let (there_and_back, own) =
            (FwdBwd::new(2.0, 2.0), shape.rates.pointwise(COPY * (2.0 * sorted * width)));
        self.sorting += own;
        self.expert_tp += there_and_back * shape.expert_tp_group.gather_s(routed * token_bytes);
        self.ep += there_and_back * exchange_s;
        // Without grouping: each expert's slice of the tokens, two products, the activation and the weighing.
        self.launches += ROUTER_LAUNCHES
            + DISPATCH_LAUNCHES
            + if runtime.grouped_experts { 0.0 } else { 5.0 * route.experts as f64 / shape.ep };
        own
    }
}

/// A product outside the routed experts.
pub fn linear(shape: &LocalShape, matrix: Matrix) -> FwdBwd {
    let ((inputs, outputs), tokens) = (LocalShape::part(matrix, shape.tp), shape.tokens_through(matrix));
    shape.rates.linear(Gemm { tokens, inputs, outputs, copies: 1.0, trained: shape.role == Role::Trained })
}

fn attention_kernel(shape: &LocalShape, attention: &Attention) -> FwdBwd {
    let pair_flops = 2.0 * (attention.key_dim + attention.value_dim) as f64;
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

/// In the backward pass, keys and values travel again with their gradients. An all-to-all moves only the gradients.
fn context_traffic(shape: &LocalShape, elements: [f64; 4], attention: FwdBwd) -> FwdBwd {
    let job = shape.job;
    let tensors = elements.map(|size| size * job.runtime.element_bytes());
    let [_, keys, values, _] = tensors;
    if shape.cp_comm_type == CpCommType::AllGather {
        return FwdBwd::new(1.0, 2.0) * shape.cp_group.gathers_s((keys + values) * shape.cp, 2.0);
    }
    let ring_s = (shape.cp_ring.size - 1.0) * shape.cp_ring.shift_s(keys + values);
    let hidden = if job.runtime.overlap_cp { job.constants.overlap } else { 0.0 };
    let trading_s: f64 = tensors.iter().map(|&bytes| shape.cp_all_to_all.all_to_all_s(bytes)).sum();
    FwdBwd::new(ring_s, 2.0 * ring_s).exposed(attention, hidden) + FwdBwd::new(trading_s, trading_s)
}

/// The arithmetic of a layer's routed experts, which no way of spreading them can reduce.
pub fn least_routed_s(shape: &LocalShape, layer: &Block) -> f64 {
    let weights = layer.routed_multiplies() as f64;
    let tuning = &shape.job.runtime.tuning;
    let cheapest =
        if tuning.freeze_layers > 0 { Role::ForwardOnly } else { Role::trained_if(!tuning.adapts()) };
    (1.0 + cheapest.backward_products()) * shape.rates.arithmetic_s(shape.tokens / shape.tp, weights)
}
