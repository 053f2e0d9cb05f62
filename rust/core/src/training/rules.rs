//! Which layouts a framework accepts.
//!
//! What differs between frameworks is data. The checks come in groups that each read only a few fields, so
//! that the search can refuse a whole branch at once; a single estimate runs the same checks in a row.

use serde::Deserialize;

use super::job::Job;
use super::layout::{Degrees, Recompute, Schedule};
use super::recipe::CpCommType;
use super::refusal::Rule;

/// The most stages, and the most chunks, that a layout may have.
pub const MOST_STAGES: u64 = 512;
/// The most stages times chunks.
const MOST_SLOTS: u64 = 4096;
/// The first and the last, which have work without a layer.
pub const END_SLOTS: u64 = 2;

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
    /// The first k layers of every slot.
    OneCount,
    /// A count for each slot.
    PerSlot,
}

/// Who decides where the layers go.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "kebab-case")]
pub enum StageSplit {
    /// The user; any slot may be empty.
    Free,
    /// The user; only the first and last slot may be empty.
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
pub struct Rules {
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
    /// Its ZeRO stages. The first is the usual one.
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
    /// Whether interleaving on two stages needs overlapped messages, and so has them whatever the recipe says.
    pub two_stages_need_overlap: bool,
    /// The fewest micro-batches in a pipeline.
    pub least_micro_batches: LeastMicroBatches,
    /// The rounds of an interleaved pipeline.
    pub rounds: Rounds,
    /// Who places the layers.
    pub stage_split: StageSplit,
    /// Whether there may be more slots than layers, so that the embedding and the loss have their own.
    pub slots_for_the_ends: bool,
    /// Whether `tp` must divide the vocabulary as it is.
    pub splits_whole_vocab: bool,
    /// Each context rank cuts its part of a row into this many equal pieces for the loss.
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
    /// Where it trains multi-token prediction.
    #[serde(default)]
    pub trains_mtp: TrainsMtp,
}

/// Passes, or names the first rule that is broken.
pub type Verdict = Result<(), Rule>;

fn require(holds: bool, rule: Rule) -> Verdict {
    if holds { Ok(()) } else { Err(rule) }
}

/// Every check on the scalar fields.
pub fn check(job: &Job, degrees: &Degrees) -> Verdict {
    [mesh, sequence, experts, sharding, batch, chunks, recompute]
        .iter()
        .try_for_each(|group| group(job, degrees))
}

/// Reads `tp`, `cp`, `pp` and `dp`.
pub fn mesh(job: &Job, degrees: &Degrees) -> Verdict {
    let (rules, &Degrees { tp, cp, pp, dp, .. }) = (&job.rules, degrees);
    require([tp, cp, pp, dp].into_iter().try_fold(1, u64::checked_mul) == Some(job.gpus), Rule::GpuCount)?;
    require(tp == 1 || rules.tensor, Rule::NoTensor)?;
    require(cp == 1 || rules.context, Rule::NoContext)?;
    require(tp == 1 || cp == 1 || rules.tensor_with_context, Rule::TensorContext)?;
    require(pp == 1 || !rules.schedules.is_empty(), Rule::NoPipeline)?;
    for layer in job.model.all_layer_kinds() {
        let kv_heads = layer.attention.kv_heads;
        require(layer.attention.heads.is_multiple_of(tp), Rule::Heads)?;
        require(
            kv_heads.is_multiple_of(tp) || rules.copies_kv_heads && tp.is_multiple_of(kv_heads),
            Rule::KvHeads,
        )?;
        require(layer.mlp_width.is_multiple_of(tp), Rule::MlpWidth)?;
    }
    require(!rules.splits_whole_vocab || job.model.vocab.is_multiple_of(tp), Rule::Vocab)?;
    require(cp == 1 || job.seq_len.is_multiple_of(2 * cp), Rule::ContextLength)?;
    require(cp == 1 || job.seq_len.is_multiple_of(rules.loss_pieces * cp), Rule::LossPieces)?;
    require(cp == 1 || !job.recipe.attention.stores_scores(), Rule::ContextKernel)?;
    require(
        cp == 1 || job.recipe.cp_comm_type != CpCommType::A2a || job.cp_divides_heads(degrees),
        Rule::ContextHeads,
    )?;
    require(pp == 1 || !job.model.tied || rules.tied_with_pipeline, Rule::TiedPipeline)?;
    require(job.global_batch.is_multiple_of(dp), Rule::Batch)
}

/// Reads `tp`, `cp` and `sequence_parallel`.
pub fn sequence(job: &Job, degrees: &Degrees) -> Verdict {
    let (rules, &Degrees { tp, cp, .. }) = (&job.rules, degrees);
    if !degrees.sequence_parallel {
        return require(
            tp == 1 || !rules.experts_need_sequence || !job.has_experts(),
            Rule::ExpertsNeedSequence,
        );
    }
    require(rules.sequence, Rule::NoSequence)?;
    require(tp > 1, Rule::SequenceNeedsTensor)?;
    require(job.seq_len.is_multiple_of(if cp > 1 { 2 * cp * tp } else { tp }), Rule::SequenceLength)
}

/// Reads the mesh, `ep` and `expert_tp`.
pub fn experts(job: &Job, degrees: &Degrees) -> Verdict {
    let &Degrees { ep, expert_tp, .. } = degrees;
    if !job.has_experts() {
        return require(ep == 1 && expert_tp == 1, Rule::NoExperts);
    }
    require(ep == 1 || job.rules.expert, Rule::NoExpertParallel)?;
    require(job.rules.free_expert_tp || expert_tp == usual_expert_tp(job, degrees), Rule::FixedExpertTensor)?;
    require(
        job.rules.experts_over_context || (degrees.dp * degrees.tp).is_multiple_of(ep),
        Rule::ExpertContext,
    )?;
    for experts in job.experts() {
        require(experts.count.is_multiple_of(ep), Rule::ExpertCount)?;
        require(experts.width.is_multiple_of(expert_tp), Rule::ExpertWidth)?;
    }
    require(degrees.stage_gpus().is_multiple_of(ep * expert_tp), Rule::ExpertMesh)
}

/// Reads the mesh, `ep`, `expert_tp`, `zero` and `dp_shard`.
pub fn sharding(job: &Job, degrees: &Degrees) -> Verdict {
    let (rules, &Degrees { tp, cp, pp, dp, ep, zero, dp_shard, .. }) = (&job.rules, degrees);
    require(rules.zero.contains(&zero), Rule::ZeroStage)?;
    require(pp == 1 || zero <= rules.zero_with_pipeline, Rule::ZeroPipeline)?;
    let replicates = dp > 1 && dp_shard == 1;
    let suits_tensor = zero <= rules.zero_with_tensor && (rules.replicates_with_tensor || !replicates);
    require(tp * cp == 1 || suits_tensor, Rule::ZeroTensor)?;
    require(cp == 1 || zero > 0 || !rules.context_needs_zero, Rule::ContextShards)?;
    require(dp == 1 || zero == 0 || !rules.zero_needs_one_replica, Rule::ZeroReplicas)?;
    let hybrid = rules.hybrid_from_zero.is_some_and(|least| zero >= least) && dp.is_multiple_of(dp_shard);
    require(hybrid || dp_shard == usual_dp_shard(degrees), Rule::ShardGroup)?;
    require(!rules.offloads_only_shards || dp_shard * cp > 1, Rule::OffloadShards)?;
    let confined = zero > 0 || rules.experts_within_shards;
    require(!confined || (dp_shard * cp * tp).is_multiple_of(ep * degrees.expert_tp), Rule::ExpertShards)
}

/// Reads the mesh and `micro_batch`.
pub fn batch(job: &Job, degrees: &Degrees) -> Verdict {
    require(job.global_batch.is_multiple_of(degrees.dp * degrees.micro_batch), Rule::Batch)?;
    let least = match job.rules.least_micro_batches {
        LeastMicroBatches::One => 1,
        LeastMicroBatches::StagesLessOne => degrees.pp - 1,
        LeastMicroBatches::Stages => degrees.pp,
    };
    require(degrees.micro_batches(job.global_batch) >= least, Rule::FewMicroBatches)
}

/// Reads the mesh, `micro_batch`, `vpp` and `schedule`.
pub fn chunks(job: &Job, degrees: &Degrees) -> Verdict {
    let &Degrees { pp, vpp, schedule, .. } = degrees;
    require((vpp > 1) == (schedule == Schedule::Interleaved), Rule::ScheduleChunks)?;
    if pp == 1 {
        return require(schedule == Schedule::OneForwardOneBackward, Rule::ScheduleNeedsPipeline);
    }
    require(job.rules.schedules.contains(&schedule), Rule::NoSchedule)?;
    if vpp == 1 {
        return Ok(());
    }
    let micro_batches = degrees.micro_batches(job.global_batch);
    let divisor = if job.rules.rounds == Rounds::OfStages { pp } else { (micro_batches / pp).max(1) };
    require(micro_batches >= pp && micro_batches.is_multiple_of(divisor), Rule::Rounds)
}

/// Reads `pp` and `vpp`. Unless the user has `placed` the layers, only the embedding and the loss have a slot without
/// one, and only on a stage that has other slots.
pub fn slots(job: &Job, degrees: &Degrees, placed: bool) -> Verdict {
    let most = match (job.rules.slots_for_the_ends, placed) {
        (false, _) => job.layers() + job.mtp_layers(degrees) * u64::from(placed),
        (true, false) => job.layers() + if degrees.vpp > 1 { END_SLOTS } else { 0 },
        (true, true) => u64::MAX,
    };
    require(degrees.pp <= MOST_STAGES && degrees.pp * degrees.vpp <= most.min(MOST_SLOTS), Rule::Slots)
}

/// Reads `recompute`.
pub fn recompute(job: &Job, degrees: &Degrees) -> Verdict {
    require(job.rules.recompute.contains(&degrees.recompute), Rule::NoRecompute)
}

/// The `expert_tp` that the framework takes when none is given.
pub fn usual_expert_tp(job: &Job, degrees: &Degrees) -> u64 {
    if job.has_experts() && job.rules.splits_experts && (job.rules.free_expert_tp || degrees.ep == 1) {
        degrees.tp
    } else {
        1
    }
}

/// The `dp_shard` that every framework takes when none is given.
pub fn usual_dp_shard(degrees: &Degrees) -> u64 {
    if degrees.zero == 0 { 1 } else { degrees.dp }
}
