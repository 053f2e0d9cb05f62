//! Everything about a training run except its layout.

use serde::Deserialize;

use super::constants::Constants;
use super::data::Data;
use super::recipe::{Precision, Recipe};
use super::rules::Rules;
use crate::hardware::Gpu;
use crate::model::{Experts, Layer, Model, keys_seen};

/// A model, a cluster, a batch and the software. Every size is positive and bounded by the caller.
#[derive(Clone, Debug, Deserialize)]
pub struct Job {
    /// What is trained.
    pub model: Model,
    /// The type of every GPU, or of several [`Self::types`] the one with most memory.
    pub gpu: Gpu,
    /// How many there are.
    pub gpus: u64,
    /// Where stages are on several types of GPU, the network bandwidth of the slowest.
    #[serde(skip)]
    pub slowest_nic_bytes_per_s: Option<f64>,
    /// With several types of GPU, the job on each alone. See [`Self::on_types`].
    #[serde(skip)]
    pub types: Vec<Job>,
    /// The samples that are packed into the rows. Without them, a row is one full sample.
    #[serde(default)]
    pub data: Option<Data>,
    /// Tokens in a row.
    pub seq_len: u64,
    /// Rows in a step.
    pub global_batch: u64,
    /// Patches that the vision tower encodes for each row.
    pub image_patches: u64,
    /// How the framework runs a step.
    pub recipe: Recipe,
    /// What the framework accepts.
    pub rules: Rules,
    /// The calibration.
    pub constants: Constants,
}

impl Job {
    /// The same job on several types of GPU, each with its count.
    pub fn on_types(&self, types: &[(Gpu, u64)]) -> Self {
        let alone = |&(gpu, gpus): &(Gpu, u64)| Self {
            gpu,
            gpus,
            slowest_nic_bytes_per_s: Some(gpu.nic_bytes_per_s),
            ..self.clone()
        };
        Self {
            gpu: types.iter().map(|own| own.0).max_by_key(|gpu| gpu.memory_bytes).unwrap_or(self.gpu),
            gpus: types.iter().map(|own| own.1).sum(),
            types: types.iter().map(alone).collect(),
            ..self.clone()
        }
    }

    /// The job on each of its types of GPU.
    pub(super) fn on_each_type(&self) -> &[Self] {
        if self.types.is_empty() { std::slice::from_ref(self) } else { &self.types }
    }

    /// The memory of the largest type, before any headroom.
    pub(super) fn most_memory_bytes(&self) -> u64 {
        self.on_each_type().iter().map(|own| own.gpu.memory_bytes).max().unwrap_or(0)
    }

    /// The number of layers, without multi-token prediction.
    pub fn layers(&self) -> u64 {
        self.model.layer_order.len() as u64
    }

    /// The routed experts of each kind of layer that has any.
    pub fn experts(&self) -> impl Iterator<Item = Experts> {
        self.model.layer_kinds.iter().filter_map(|layer| layer.experts)
    }

    /// The same job with no routed experts, for bounds.
    pub(super) fn without_experts(&self) -> Self {
        let mut job = self.clone();
        job.model.layer_kinds.iter_mut().for_each(|layer| layer.experts = None);
        job
    }

    /// Whether any layer has routed experts.
    pub fn has_experts(&self) -> bool {
        self.experts().next().is_some()
    }

    /// Whether [`Selective::Modules`](super::recipe::Selective) comes down to the attention core.
    pub fn selective_is_attention(&self) -> bool {
        let has_latents = self.model.layer_kinds.iter().any(|layer| layer.attention.latent.is_some());
        self.recipe.attention.stores_scores() || !(self.has_experts() || has_latents)
    }

    /// The layer that multi-token prediction repeats.
    pub fn last_layer(&self) -> &Layer {
        &self.model.layer_kinds[self.model.layer_order[self.model.layer_order.len() - 1]]
    }

    /// The GPU's fp8 peak, if the job runs in fp8 and the GPU has one.
    pub fn fp8_peak_flops(&self) -> Option<f64> {
        self.gpu.fp8_flops.filter(|_| self.recipe.precision == Precision::Fp8)
    }

    /// The mean number of keys that a token attends to, if samples are rounded up to `multiple`.
    pub fn keys_seen(&self, window: Option<u64>, multiple: u64) -> f64 {
        let whole_row = || keys_seen(window, self.seq_len as f64, true);
        self.data.as_ref().map_or_else(whole_row, |data| data.keys_seen(window, multiple))
    }

    /// Tokens in a step.
    pub fn step_tokens(&self) -> f64 {
        self.global_batch as f64 * self.seq_len as f64
    }
}
