//! The time of one step of the engine.
//!
//! A kernel's time is the root of the squares of its reading and its arithmetic, which is a roofline with a round
//! corner. Kernels whose two terms are in the same ratio add up inside the root, so the operators are folded once for a
//! layout into a few sums, and a step takes some tens of nanoseconds.

use serde::Serialize;

use super::memory::{STATE_BYTES, kv_share, slice};
use super::spec::{Job, Replica, Weights, counted_layers};
use crate::hardware::links::{Fabric, Group};
use crate::hardware::{Architecture, Gpu};
use crate::model::{Attention, Block, Op, Pointwise, Route, Tensor, keys_seen};

/// The share of the datasheet's rate that the best matmul reaches, where none has been published.
const USUAL_MATMUL: f64 = 0.75;
/// Links that are slower than this are PCIe, where a message goes through the host.
const MOST_PCIE_BYTES_PER_S: f64 = 100e9;
/// How much longer a message takes there, or over the network.
const SLOW_MESSAGE: f64 = 4.0;
const NETWORK_EFFICIENCY: f64 = 0.8;
/// The tokens up to which engines replay a step from a CUDA graph.
const GRAPH_TOKENS: f64 = 512.0;
/// Of the load of an expert, whose mean is 1.
const POPULARITY_VARIANCE: f64 = 0.5;
/// The share of the matmul rate that a chunked scan reaches, as in training.
const SCAN_EFFICIENCY: f64 = 0.3;

/// What the ranks run together.
#[derive(Clone, Copy, Debug)]
pub struct Batch {
    /// The sequences that decode on the busiest attention rank.
    pub decodes: f64,
    /// The tokens that it prefills.
    pub chunk: f64,
    /// What attention takes for each of those.
    pub attention_s: f64,
    /// The tokens of all ranks, which meet in the experts.
    pub all_tokens: f64,
}

/// The parts of a step.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Step {
    /// With the pointwise kernels between them.
    pub matmul_s: f64,
    pub experts_s: f64,
    pub attention_s: f64,
    pub communication_s: f64,
    /// Launches, the scheduler and the sampler.
    pub overhead_s: f64,
}

impl Step {
    pub fn total_s(&self) -> f64 {
        self.matmul_s + self.experts_s + self.attention_s + self.communication_s + self.overhead_s
    }
}

/// Matrices of one format.
#[derive(Clone, Copy, Debug, Default)]
struct Matmuls {
    read_s: f64,
    /// The arithmetic for one token.
    token_s: f64,
}

/// All the layers with one kind of routed experts.
#[derive(Clone, Copy, Debug)]
struct Experts {
    route: Route,
    layers: f64,
    /// Of one GPU's slice of one expert in each layer.
    each: Matmuls,
    /// The logarithm of the chance that a token passes an expert by.
    log_missed: f64,
}

/// A layout's operators, folded.
#[derive(Clone, Debug)]
pub struct Costs {
    /// In 16 bits, and in the job's format.
    dense: [Matmuls; 2],
    head: Matmuls,
    experts: Vec<Experts>,
    /// The activations that are read and written for a token.
    pointwise_s: f64,
    /// Attention and recurrence, for a sequence that decodes.
    decode_s: f64,
    /// The same for a token that is prefilled, by the bin of its prompt.
    pub prefill_s: Vec<f64>,
    launches_s: f64,
    eager_s: f64,
    host_s: f64,
    sequence_s: f64,
    all_reduces: f64,
    stream_bytes: f64,
    tp_group: Group,
    /// The GPUs of a stage.
    stage_group: Group,
    stages: Group,
    replica: Replica,
    /// The busiest of `ep` ranks lies this many standard deviations above the mean.
    extreme: f64,
    /// Its tokens over the mean, as in training.
    imbalance: f64,
    /// The time of a pipeline whose stages are all as slow as its fullest, over that of the layers.
    stretch: f64,
}

/// What a GPU reaches.
struct Rates<'a> {
    job: &'a Job,
    gpu: &'a Gpu,
    tp: u64,
}

impl Rates<'_> {
    fn matmul_flops(&self) -> f64 {
        self.gpu.matmul_flops.unwrap_or(USUAL_MATMUL * self.gpu.peak_flops)
    }

    /// How many times narrower than 16 bits its arithmetic is. A GPU that lacks the format widens the weights.
    fn halvings(&self, format: Weights) -> u8 {
        match format {
            Weights::Fp8 if self.gpu.fp8_flops.is_some() => 1,
            Weights::Nvfp4 | Weights::Mxfp4 if self.gpu.fp4_flops.is_some() => 2,
            _ => 0,
        }
    }

    fn matmuls(&self, weights: f64, format: Weights) -> Matmuls {
        let constants = &self.job.constants;
        let halvings = self.halvings(format);
        let is_widened = format != Weights::Bf16 && halvings == 0;
        let gain = if is_widened {
            constants.weight_only_efficiency
        } else {
            libm::pow(constants.narrow_gain, halvings.into())
        };
        Matmuls {
            read_s: self.stream_s(weights * format.bytes())
                / if is_widened { constants.weight_only_streaming } else { 1.0 },
            token_s: 2.0 * weights / (self.matmul_flops() * constants.matmul_efficiency * gain),
        }
    }

    fn stream_s(&self, bytes: f64) -> f64 {
        bytes / (self.gpu.memory_bytes_per_s * self.job.constants.weight_efficiency)
    }

    fn attention_s(&self, multiplies: f64) -> f64 {
        2.0 * multiplies / (self.matmul_flops() * self.job.constants.attention_efficiency)
    }

    /// The attention of a layer, and its indexer, each with the share of its heads on one GPU.
    fn attentions<'a>(&self, block: &'a Block) -> impl Iterator<Item = (&'a Attention, f64)> + use<'a> {
        let tp = self.tp as f64;
        block.ops.iter().filter_map(move |operator| match &operator.op {
            Op::Attention(own) => Some((own, 1.0 / tp)),
            Op::Index(own) => Some((own, 1.0)),
            _ => None,
        })
    }

    /// For one sequence with so many tokens behind it.
    fn decode_s(&self, block: &Block, context: f64) -> f64 {
        let read_s = |bytes| bytes / (self.gpu.memory_bytes_per_s * self.job.constants.cache_efficiency);
        let of_attention = self.attentions(block).map(|(own, heads)| {
            // Latent attention decodes in its absorbed form: every head reads the latent as both key and value.
            let (entry, multiplies) = match own.cached {
                (latent, 0) if latent > 0 && own.value_dim > 0 => (latent, 2 * own.heads * latent),
                _ => (own.kv_heads * (own.key_dim + own.value_dim), own.multiplies_per_pair()),
            };
            let bytes = entry as f64 * kv_share(own, self.tp) * self.job.kv_bytes;
            let keys = own.keys_seen(|window| keys_seen(window, context, false));
            keys * rounded(read_s(bytes), self.attention_s(heads * multiplies as f64))
        });
        let state = block.scan.map_or(0.0, |scan| scan.state() as f64 / self.tp as f64);
        of_attention.sum::<f64>() + read_s(2.0 * STATE_BYTES * state)
    }

    /// For each of the last `fresh` tokens of a prompt.
    fn prefill_s(&self, block: &Block, prompt: f64, fresh: f64) -> f64 {
        let of_attention = self.attentions(block).map(|(own, heads)| {
            let pairs =
                |tokens: f64| tokens * own.keys_seen(|window| keys_seen(window, tokens.max(1.0), true));
            self.attention_s(heads * own.multiplies_per_pair() as f64)
                * (pairs(prompt) - pairs(prompt - fresh))
        });
        let scan_flops = block.scan.map_or(0.0, |scan| scan.flops_per_token() / self.tp as f64);
        of_attention.sum::<f64>() / fresh + scan_flops / (SCAN_EFFICIENCY * self.matmul_flops())
    }

    /// The values that a pointwise kernel reads and writes for a token.
    fn pointwise_values(&self, kind: Pointwise, tensor: Tensor) -> f64 {
        let tp = self.tp as f64;
        let width = match tensor {
            Tensor::Stream(width) => width as f64,
            Tensor::Columns(width) => width as f64 / tp,
            Tensor::Heads(heads, width) => (heads as f64 / tp).max(1.0) * width as f64,
            Tensor::Dispatched(route) => (route.top_k * route.width) as f64,
            Tensor::InExperts(route) => (route.top_k * route.expert_width) as f64 / tp,
        };
        match kind {
            Pointwise::Dropout => 0.0,
            Pointwise::Swiglu | Pointwise::Gate | Pointwise::GatedNorm => 3.0 * width,
            _ => 2.0 * width,
        }
    }

    fn group(&self, size: u64, stride: u64) -> Group {
        let (gpu, constants) = (self.gpu, &self.job.constants);
        let local = size.min((gpu.scale_up_domain / stride).max(1));
        let is_slow = local < size || gpu.scale_up_bytes_per_s <= MOST_PCIE_BYTES_PER_S;
        let fabric = Fabric {
            scale_up_efficiency: constants.link_efficiency,
            network_efficiency: NETWORK_EFFICIENCY,
            congestion: 0.0,
            nic_exponent: 1.0,
            message_s: constants.message_s * if is_slow { SLOW_MESSAGE } else { 1.0 },
        };
        Group::on(gpu, &fabric, size, local)
    }
}

fn rounded(read_s: f64, arithmetic_s: f64) -> f64 {
    (read_s * read_s + arithmetic_s * arithmetic_s).sqrt()
}

/// The share of the experts that none of so many tokens picks. Popularity is taken to follow a gamma distribution.
fn missed_by(tokens: f64, log_missed: f64) -> f64 {
    let others =
        libm::log1p(-POPULARITY_VARIANCE * (tokens - 1.0).max(0.0) * log_missed) / POPULARITY_VARIANCE;
    libm::exp(log_missed * tokens.min(1.0) - others)
}

impl Matmuls {
    fn add(&mut self, other: Self) {
        self.read_s += other.read_s;
        self.token_s += other.token_s;
    }

    fn time_s(&self, tokens: f64) -> f64 {
        rounded(self.read_s, tokens * self.token_s)
    }
}

impl Costs {
    pub fn new(job: &Job, gpu: &Gpu, replica: &Replica) -> Self {
        let (model, traffic, constants, &Replica { tp, pp, dp, ep, .. }) =
            (&job.model, &job.traffic, &job.constants, replica);
        let rates = Rates { job, gpu, tp };
        let (mut dense, mut experts) = ([Matmuls::default(); 2], Vec::new());
        let (mut values, mut kernels, mut all_reduces, mut decode_s) = (0.0, 0.0, 0.0, 0.0);
        let mut prefill_s = vec![0.0; traffic.bins.len()];
        for (block, layers) in counted_layers(model) {
            let mut each = Matmuls::default();
            for operator in block.ops.iter() {
                kernels += layers;
                match &operator.op {
                    Op::Linear(linear) if linear.route.is_some() => {
                        let weights = layers * (linear.matrix.size() * ep) as f64 / (tp * dp) as f64;
                        each.add(rates.matmuls(weights, job.weights));
                    }
                    Op::Linear(linear) => {
                        let format = job.weights.of(operator.part, model);
                        // One more kernel narrows its input.
                        kernels += if rates.halvings(format) > 0 { layers } else { 0.0 };
                        let weights = layers * linear.matrix.size() as f64 * slice(linear.matrix.split, tp);
                        dense[usize::from(format != Weights::Bf16)].add(rates.matmuls(weights, format));
                    }
                    &Op::Pointwise(kind, tensor) => {
                        values += layers * rates.pointwise_values(kind, tensor);
                        all_reduces += if kind == Pointwise::Residual { layers } else { 0.0 };
                    }
                    Op::Route(route) => {
                        kernels += layers * constants.routing_kernels;
                        // Slicing the experts does not divide this.
                        values += layers * constants.routing_passes * (route.top_k * route.width * dp) as f64
                            / ep as f64;
                    }
                    Op::Attention(_) | Op::Index(_) | Op::Scan(_) => {}
                }
            }
            if let Some(route) = block.route {
                each.token_s /= constants.expert_efficiency;
                let log_missed = libm::log1p(-(route.top_k as f64 / route.experts as f64).min(1.0 - 1e-9));
                experts.push(Experts { route, layers, each, log_missed });
            }
            decode_s += layers
                * traffic.running_mean(|bin| rates.decode_s(block, bin.input_tokens + bin.written_tokens()));
            for (time_s, bin) in prefill_s.iter_mut().zip(&traffic.bins) {
                *time_s += layers * rates.prefill_s(block, bin.input_tokens, traffic.fresh_tokens(bin));
            }
        }
        let host = if job.engine.is_compiled { constants.compiled_share } else { 1.0 };
        let vendor = if gpu.architecture == Architecture::Cdna { constants.amd_launches } else { 1.0 };
        Self {
            dense,
            head: rates.matmuls((model.vocab * model.hidden) as f64 / tp as f64, Weights::Bf16),
            experts,
            pointwise_s: rates.stream_s(2.0 * values),
            decode_s,
            prefill_s,
            launches_s: kernels * constants.kernel_s * vendor,
            eager_s: kernels * constants.eager_kernel_s,
            host_s: host * constants.step_s,
            sequence_s: host * constants.sequence_s,
            all_reduces,
            stream_bytes: 2.0 * model.hidden as f64,
            tp_group: rates.group(tp, 1),
            stage_group: rates.group(tp * dp, 1),
            stages: rates.group(pp, tp * dp),
            replica: *replica,
            extreme: (1.5 * libm::log(ep as f64)).sqrt(),
            imbalance: 1.0 + 0.04 * libm::log2(ep as f64),
            stretch: pp as f64 * replica.stage_share(model),
        }
    }

    /// A pass through all the stages.
    pub fn step(&self, batch: Batch) -> Step {
        let Batch { decodes, chunk, all_tokens, .. } = batch;
        let (tokens, ep) = (decodes + chunk, self.replica.ep as f64);
        let (mut experts_s, mut exchange_s) = (0.0, 0.0);
        for &Experts { route, layers, each, log_missed } in &self.experts {
            // A step reads only the experts that its tokens pick, and waits for the rank that has most of them.
            let (local, missed) = (route.experts as f64 / ep, missed_by(all_tokens, log_missed));
            let picked = local * (1.0 - missed);
            let read = (picked + self.extreme * (picked * missed).sqrt()).min(local);
            let copies = all_tokens * route.top_k as f64 / ep * self.imbalance;
            experts_s += rounded(read * each.read_s, copies * each.token_s);
            if self.replica.dp > 1 {
                exchange_s += layers * 2.0 * self.exchange_s(route, tokens);
            }
        }
        let bytes = tokens * self.stream_bytes;
        let mut step = Step {
            matmul_s: self.stretch
                * (self.dense[0].time_s(tokens) + self.dense[1].time_s(tokens) + tokens * self.pointwise_s)
                + self.head.time_s(decodes),
            experts_s: self.stretch * experts_s,
            attention_s: self.stretch * (decodes * self.decode_s + chunk * batch.attention_s),
            communication_s: self.stretch
                * (self.all_reduces * 2.0 * self.tp_group.gather_s(bytes) + exchange_s)
                + (self.stages.size - 1.0) * self.stages.shift_s(bytes),
            overhead_s: self.stretch * self.launches_s,
        };
        // Beyond its graphs a step is no faster than the host launches it. A jump would let latency fall with load.
        let eager_s = self.eager_s * (chunk / GRAPH_TOKENS - 0.5).clamp(0.0, 1.0);
        step.overhead_s += (eager_s - step.total_s()).max(0.0) + self.host_s + decodes * self.sequence_s;
        step
    }

    /// Tokens go to their experts' ranks, or to all where every rank has a slice of each expert.
    fn exchange_s(&self, route: Route, tokens: f64) -> f64 {
        let bytes = 2.0 * tokens * route.width as f64;
        if self.replica.ep == 1 {
            return self.stage_group.gather_s(bytes * self.replica.dp as f64);
        }
        let reached = route.top_k.min(self.replica.ep) * self.replica.dp;
        self.stage_group.all_to_all_s(bytes * reached as f64 / self.replica.ep as f64)
    }
}
