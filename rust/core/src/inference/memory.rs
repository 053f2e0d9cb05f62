//! What the fullest GPU of a replica holds: weights, the engine's working memory, and in the rest the KV cache.

use serde::Serialize;

use super::spec::{Job, Replica, counted_layers};
use crate::hardware::Gpu;
use crate::model::{Attention, Op, Split, VisionTower};

const MIB: f64 = (1 << 20) as f64;
/// The CUDA context's workspaces, and those of NCCL. From vLLM's start-up logs.
const CONTEXT_BYTES: f64 = 150.0 * MIB;
const COMMUNICATOR_BYTES: f64 = 500.0 * MIB;
/// Of a GPU's memory. Start-up logs differ from the estimate of the cache by about this much.
const SAFE_MARGIN: f64 = 0.03;
/// Engines keep a recurrence's state in fp32.
pub const STATE_BYTES: f64 = 4.0;

/// The parts of one GPU's memory.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Memory {
    pub weight_bytes: u64,
    /// Activations, logits and workspaces.
    pub reserve_bytes: u64,
    pub kv_bytes: u64,
    /// How much more the weights and the longest request need.
    pub short_bytes: u64,
    /// The same with a margin, without which a plan might not start.
    #[serde(skip)]
    pub unsafe_bytes: u64,
}

/// What the widths of a replica decide, whatever its batch limits.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    weight_bytes: f64,
    /// The activations of one token, in the widest layer.
    token_bytes: f64,
    longest_bytes: f64,
    /// The cache of a running request, on average.
    pub running_bytes: f64,
    /// The cache of a whole request, over its tokens.
    pub bytes_a_token: f64,
    /// The cache of a prompt.
    pub prompt_bytes: f64,
}

/// The share of an attention's keys and values on one GPU. Each has at least one head, so a latent is on all of them.
pub fn kv_share(attention: &Attention, tp: u64) -> f64 {
    let is_latent = attention.cached.0 > 0 && attention.cached.1 == 0;
    if is_latent { 1.0 } else { 1.0 / tp.min(attention.kv_heads) as f64 }
}

/// The share of a matrix on one GPU.
pub fn slice(split: Split, tp: u64) -> f64 {
    if split == Split::Whole { 1.0 } else { 1.0 / tp as f64 }
}

impl Footprint {
    pub fn new(job: &Job, replica: &Replica) -> Self {
        let (model, traffic, tp) = (&job.model, &job.traffic, replica.tp as f64);
        let stage = replica.stage_share(model);
        let (mut layer_bytes, mut widest) = (0.0, 0.0_f64);
        for (block, count) in counted_layers(model) {
            layer_bytes += count * 2.0 * block.vector_parameters as f64;
            for operator in block.ops.iter() {
                let Op::Linear(linear) = &operator.op else { continue };
                let ((copies, passed), matrix) = (linear.copies(), linear.matrix);
                let share = slice(matrix.split, replica.tp);
                let held = if linear.route.is_some() { share / replica.dp as f64 } else { share };
                let each = job.weights.of(operator.part, model).bytes() * matrix.size() as f64;
                layer_bytes += count * copies as f64 * held * (each + 2.0 * linear.expert_biases as f64);
                widest = widest.max(passed as f64 * (matrix.rows + matrix.columns) as f64 * share);
            }
        }
        let tables = if model.tied || replica.pp > 1 { 1 } else { 2 };
        let sliced = tables * model.vocab * model.hidden
            + model.lookup_parameters
            + model.vision.as_ref().map_or(0, VisionTower::parameters);

        let caches: Vec<_> = counted_layers(model)
            .map(|(block, count)| {
                (block.cache(), block.attention.map_or(0.0, |own| kv_share(&own, replica.tp)), count)
            })
            .collect();
        let held_bytes = |tokens: f64| -> f64 {
            let of_kind = caches.iter().map(|&(cache, share, count)| {
                let near = cache.window.map_or(tokens, |window| tokens.min(window as f64));
                let values = near * share * (cache.keys + cache.values) as f64
                    + tokens / cache.stride as f64 * cache.extra as f64;
                let recurrent = STATE_BYTES * cache.state as f64 + 2.0 * (cache.taps * cache.channels) as f64;
                count * (values * job.kv_bytes + recurrent / tp)
            });
            stage * of_kind.sum::<f64>()
        };
        let prompt_bytes = traffic.mean(|bin| held_bytes(bin.input_tokens));
        let answered = if job.engine.reserves_output { 2.0 } else { 1.0 };
        let running_bytes =
            traffic.running_mean(|bin| held_bytes(bin.input_tokens + answered * bin.written_tokens()));
        Self {
            weight_bytes: stage * layer_bytes + 2.0 * sliced as f64 / tp,
            // A product's input and output, and the residual stream with its copies.
            token_bytes: 2.0 * (1.5 * widest + 4.0 * model.hidden as f64),
            longest_bytes: held_bytes(traffic.longest_tokens as f64),
            running_bytes,
            bytes_a_token: traffic.mean(|bin| held_bytes(bin.input_tokens + bin.output_tokens))
                / traffic.mean(|bin| bin.input_tokens + bin.output_tokens),
            prompt_bytes,
        }
    }

    /// The engine sizes its cache after a trial of its largest step, and then of its sampler.
    pub fn memory(&self, job: &Job, gpu: &Gpu, replica: &Replica) -> Memory {
        let sampler_bytes = job.engine.logit_bytes * (replica.max_sequences * job.model.vocab) as f64;
        let reserve_bytes = sampler_bytes.max(self.token_bytes * replica.max_batch_tokens as f64)
            + if replica.gpus() > 1 { COMMUNICATOR_BYTES } else { CONTEXT_BYTES };
        let (total, share, used) =
            (gpu.memory_bytes as f64, job.memory_utilization, self.weight_bytes + reserve_bytes);
        let room = if job.engine.shares_what_is_free { share * (total - used) } else { share * total - used };
        Memory {
            weight_bytes: self.weight_bytes as u64,
            reserve_bytes: reserve_bytes as u64,
            kv_bytes: room as u64,
            short_bytes: (self.longest_bytes - room).ceil() as u64,
            unsafe_bytes: (self.longest_bytes + SAFE_MARGIN * total - room).ceil() as u64,
        }
    }
}
