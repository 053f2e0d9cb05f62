//! What a framework accepts, as data. `training::legality` applies it.

use serde::Deserialize;

use super::layout::{Recompute, Schedule};

/// The fewest micro-batches that a pipeline takes.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "kebab-case")]
pub enum LeastMicroBatches {
    /// Any number.
    One,
    /// One for each stage but the last.
    StagesLessOne,
    /// One for each stage.
    Stages,
}

/// How an interleaved pipeline groups its micro-batches.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "kebab-case")]
pub enum Rounds {
    /// In rounds of one for each stage.
    OfStages,
    /// In as many equal rounds as have at least one for each stage.
    Equal,
}

/// How finely recomputation can be stated.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "kebab-case")]
pub enum RecomputeCounts {
    /// One policy for the whole model.
    AllOrNone,
    /// The first k layers of every virtual stage.
    OneCount,
    /// A count for each virtual stage.
    PerVirtualStage,
}

/// Who decides where the layers go.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "kebab-case")]
pub enum StageSplit {
    /// The user; any virtual stage may be empty.
    Free,
    /// The user; only the first and last virtual stage may be empty.
    EmptyEnds,
    /// The framework, by the cumulative size of the layers and the head.
    BySize,
}

/// Where a model's multi-token-prediction layers are trained. Elsewhere they are left out.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "kebab-case")]
pub enum TrainsMtp {
    /// In every layout.
    #[default]
    Always,
    /// Without pipeline or context parallelism.
    WithoutPpAndCp,
    /// In none.
    Never,
}

/// One framework's limits, at one version.
#[derive(Clone, Debug, Deserialize)]
pub struct Constraints {
    /// Whether it has tensor parallelism.
    pub tensor: bool,
    /// Whether it has sequence parallelism.
    pub sequence: bool,
    /// Whether it has context parallelism.
    pub context: bool,
    /// Whether it has those two together.
    pub tensor_with_context: bool,
    /// Whether it has expert parallelism.
    pub expert: bool,
    /// Its pipeline schedules; empty if it has no pipeline.
    pub schedules: Vec<Schedule>,
    /// Its ZeRO stages. The first is the default one.
    pub zero: Vec<u64>,
    /// The highest ZeRO stage that works with a pipeline.
    pub zero_with_pipeline: u64,
    /// The highest ZeRO stage that works with tensor or context parallelism on this GPU.
    pub zero_with_tensor: u64,
    /// The lowest ZeRO stage at which shard groups may be smaller than `dp`.
    pub hybrid_from_zero: Option<u64>,
    /// Whether tensor or context parallelism works beside plain replication, without ZeRO.
    pub replicates_with_tensor: bool,
    /// Its kinds of recomputation.
    pub recompute: Vec<Recompute>,
    /// How finely it states full recomputation.
    pub recompute_counts: RecomputeCounts,
    /// Whether `tp` may exceed the key heads, which are then copied.
    pub copies_kv_heads: bool,
    /// Whether `expert_tp` is a setting. If not, experts follow `tp` until `ep` takes over.
    pub free_expert_tp: bool,
    /// Whether an expert can be split over ranks at all.
    pub splits_experts: bool,
    /// Whether `ep` may take in context-parallel ranks.
    pub experts_over_context: bool,
    /// Whether experts must be spread within one shard group even without ZeRO, where that group is one rank.
    pub experts_within_shards: bool,
    /// Whether experts under tensor parallelism need sequence parallelism.
    pub experts_need_sequence: bool,
    /// Whether tied embeddings can be split over a pipeline.
    pub tied_with_pipeline: bool,
    /// Whether interleaving on two stages needs overlapped messages, and so has them whatever the runtime config says.
    pub two_stages_need_overlap: bool,
    /// The fewest micro-batches in a pipeline.
    pub least_micro_batches: LeastMicroBatches,
    /// The rounds of an interleaved pipeline.
    pub rounds: Rounds,
    /// Who places the layers.
    pub stage_split: StageSplit,
    /// Whether there may be more virtual stages than layers, so that the embedding and the loss have their own.
    pub virtual_stages_for_the_ends: bool,
    /// Whether `tp` must divide the vocabulary as it is.
    pub splits_whole_vocab: bool,
    /// Each context rank cuts its part of a sequence into this many equal pieces for the loss.
    pub loss_pieces: u64,
    /// The vocabulary is padded to this times `tp`.
    pub vocab_multiple: u64,
    /// Whether the job's offloading works only on a model that is sharded over several GPUs.
    #[serde(default)]
    pub offloads_only_shards: bool,
    /// Whether context parallelism is refused without ZeRO, even where there is only one replica.
    #[serde(default)]
    pub context_needs_zero: bool,
    /// Whether several replicas are refused with ZeRO.
    #[serde(default)]
    pub zero_needs_one_replica: bool,
    /// Whether sparse attention is a mask on full attention, which then saves no work.
    #[serde(default)]
    pub masks_sparse_attention: bool,
    /// The values of `ep` x `expert_tp` that the dispatcher has kernels for, if not all. Others take the all-to-all.
    #[serde(default)]
    pub dispatcher_ranks: Vec<u64>,
    /// Whether experts that `expert_tp` splits are left out of a graph of the whole step.
    #[serde(default)]
    pub graphs_only_whole_experts: bool,
    /// Whether its FSDP, which is ZeRO from stage 2, overlaps its traffic whatever the runtime config says.
    #[serde(default)]
    pub fsdp_always_overlaps: bool,
    /// Whether that FSDP has no partial CUDA graphs beside the overlap of the experts' traffic.
    #[serde(default)]
    pub fsdp_overlap_excludes_graphs: bool,
    /// Where it trains multi-token prediction.
    #[serde(default)]
    pub trains_mtp: TrainsMtp,
}
