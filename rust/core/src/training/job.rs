//! Everything about a training run except its layout.

use serde::Deserialize;

use super::constants::Constants;
use super::cost::network::Group;
use super::data::Data;
use super::layout::Degrees;
use super::recipe::{CpCommType, Precision, Recipe};
use super::rules::{Rules, TrainsMtp};
use crate::hardware::Gpu;
use crate::model::{Experts, Layer, Model, keys_seen};

/// The share of a node's RAM that offloading may take. The rest is for the system, the processes and their data.
const USABLE_HOST_SHARE: f64 = 0.9;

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

    /// The RAM that one GPU may offload to: its share of the node's.
    pub(super) fn host_capacity_bytes(&self) -> f64 {
        USABLE_HOST_SHARE * self.gpu.host_memory_bytes as f64 / self.gpus.min(self.gpu.gpus_per_node) as f64
    }

    /// The depths of multi-token prediction that this layout trains.
    pub fn mtp_layers(&self, degrees: &Degrees) -> u64 {
        match self.rules.trains_mtp {
            TrainsMtp::Always => self.model.mtp_layers,
            TrainsMtp::WithoutPpAndCp if degrees.pp * degrees.cp == 1 => self.model.mtp_layers,
            _ => 0,
        }
    }

    /// Whether this layout's tensor-parallel traffic runs beside the products. Transformer Engine's buffers for that
    /// are mapped between GPUs, so the group must lie within one scale-up domain.
    pub fn overlaps_tp(&self, degrees: &Degrees) -> bool {
        self.recipe.overlap_tp && degrees.sequence_parallel && Group::is_local(self, degrees.tp)
    }

    /// Whether this layout's stages send while they compute. Only an interleaved pipeline can.
    pub fn overlaps_pp(&self, degrees: &Degrees) -> bool {
        degrees.vpp > 1 && (self.recipe.overlap_pp || degrees.pp == 2 && self.rules.two_stages_need_overlap)
    }

    /// Whether an all-to-all can share out each rank's key heads. cuDNN's kernel also wants an even number of them.
    pub(super) fn cp_divides_heads(&self, &Degrees { tp, cp, .. }: &Degrees) -> bool {
        let mut kv_heads = self.model.layer_kinds.iter().map(|layer| layer.attention.kv_heads);
        kv_heads.all(|heads| heads.is_multiple_of(tp * cp) && heads.is_multiple_of(tp * 2))
    }

    /// The traffic of this layout's context parallelism, with any choice made.
    pub fn cp_comm_type(&self, degrees: &Degrees) -> CpCommType {
        match self.recipe.cp_comm_type {
            _ if degrees.cp == 1 => CpCommType::P2p,
            CpCommType::A2aOrAllGather if self.cp_divides_heads(degrees) => CpCommType::A2a,
            CpCommType::A2aOrAllGather => CpCommType::AllGather,
            stated => stated,
        }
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
