//! The time and memory in which GRPO writes a step's completions. No measured run stands behind them.
//!
//! Each GPU decodes its sequences together until the longest ends, which is taken to be at the limit. A token reads the
//! weights once, and the cache of every sequence.

use super::kernels::Rates;
use crate::model::Block;
use crate::training::spec::job::Job;
use crate::training::spec::layout::Degrees;
use crate::training::spec::method::{Method, VllmMode};

/// The factors of the time between which it is likely to lie. Completions may all end early.
pub const LIKELY_RANGE: (f64, f64) = (0.3, 3.0);
/// TRL's default.
const USUAL_SHARE: f64 = 0.3;
/// vLLM's own activations and CUDA graphs. An allowance.
const ENGINE_BYTES: f64 = (1_u64 << 30) as f64;
/// The operations that `generate` issues for a token in each layer, which it waits for.
const LAYER_LAUNCHES: f64 = 30.0;

/// What generating costs one GPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct Generation {
    /// In the mean step.
    pub seconds: f64,
    /// Held all the time.
    pub resident_bytes: f64,
    /// Held only between the passes of training.
    pub passing_bytes: f64,
    /// vLLM's share of the GPU: the stated one, or else the usual one or the least twentieth that will do.
    pub vllm_share: Option<f64>,
    /// Whether that share has no room for the weights and one sequence.
    pub is_starved: bool,
}

impl Generation {
    #[inline]
    pub fn new(job: &Job, degrees: &Degrees) -> Self {
        if job.runtime.post.method == Method::Grpo { Self::of_grpo(job, degrees) } else { Self::default() }
    }

    fn of_grpo(job: &Job, degrees: &Degrees) -> Self {
        let (post, element, rates) = (&job.runtime.post, job.runtime.element_bytes(), Rates::new(job));
        let layers = job.model.layers().map(Block::parameters);
        let (all, active) = layers.fold((0, 0), |sum, own| (sum.0 + own.0, sum.1 + own.1));
        let head = job.model.vocab * job.model.hidden;
        let weights_bytes = (all + head * if job.model.tied { 1 } else { 2 }) as f64 * element;
        let cache_bytes = |tokens: f64| job.model.cached_values(tokens as u64) as f64 * element;
        let [typical, longest] = job.micro_batch_rows(degrees).map(|rows| rows.len);
        let (sequences, written) = (job.global_batch.div_ceil(degrees.dp) as f64, post.completion_len as f64);

        let least_share = (weights_bytes + ENGINE_BYTES + cache_bytes(longest)) / job.card_bytes;
        let vllm_share = post.vllm_share.unwrap_or(USUAL_SHARE.max((20.0 * least_share).ceil() / 20.0));
        let is_colocated = post.uses_vllm() && post.vllm_mode != VllmMode::Server;
        let vllm_bytes = if is_colocated { vllm_share * job.card_bytes } else { 0.0 };
        let room = ((vllm_bytes - weights_bytes - ENGINE_BYTES) / cache_bytes(typical)).floor().max(1.0);
        let at_once = if is_colocated { sequences.min(room) } else { sequences };

        // Together, the tokens reach more experts than one does.
        let read = (active as f64 * at_once).min(all as f64) + head as f64;
        let token_s = rates
            .stream_s(read * element + at_once * cache_bytes((typical - written / 2.0).max(1.0)))
            .max(rates.arithmetic_s(at_once, (active + head) as f64));
        let launch_s = job.layers() as f64 * LAYER_LAUNCHES * job.constants.launch_eager_s;
        let token_s = if post.uses_vllm() { token_s } else { token_s.max(launch_s) };
        let prefill_s = rates.arithmetic_s(sequences * (typical - written).max(0.0), active as f64);
        let (resident_bytes, passing_bytes) = match post.vllm_mode {
            _ if !post.uses_vllm() => (0.0, sequences * cache_bytes(longest)),
            VllmMode::Sleep => (0.0, vllm_bytes),
            _ => (vllm_bytes, 0.0),
        };
        Self {
            seconds: (prefill_s + (sequences / at_once).ceil() * written * token_s) / post.reuses() as f64,
            resident_bytes,
            passing_bytes,
            vllm_share: Some(vllm_share),
            is_starved: is_colocated && vllm_share < least_share,
        }
    }
}
