//! Which layouts a framework accepts.
//!
//! What differs between frameworks is data. The checks come in groups that each read only a few fields, so
//! that the search can refuse a whole branch at once; a single estimate runs the same checks in a row.

use crate::training::spec::constraints::{LeastMicroBatches, Rounds};
use crate::training::spec::job::Job;
use crate::training::spec::layout::{Degrees, Recompute, Schedule};
use crate::training::spec::runtime::{CpCommType, CudaGraphs, Loss, Precision};
use crate::training::violation::Violation;

/// The most stages, and the most chunks, that a layout may have.
pub const MOST_STAGES: u64 = 512;
/// The most stages times chunks.
const MOST_VIRTUAL_STAGES: u64 = 4096;
/// The first and the last, which have work without a layer.
pub const END_VIRTUAL_STAGES: u64 = 2;

/// Passes, or names the first rule that is broken.
pub type Verdict = Result<(), Violation>;

fn require(holds: bool, rule: Violation) -> Verdict {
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
    let (constraints, &Degrees { tp, cp, pp, dp, .. }) = (&job.constraints, degrees);
    require(
        [tp, cp, pp, dp].into_iter().try_fold(1, u64::checked_mul) == Some(job.gpus),
        Violation::GpuCount,
    )?;
    require(tp == 1 || constraints.tensor, Violation::NoTensor)?;
    require(cp == 1 || constraints.context, Violation::NoContext)?;
    require(tp == 1 || cp == 1 || constraints.tensor_with_context, Violation::TensorContext)?;
    require(pp == 1 || !constraints.schedules.is_empty(), Violation::NoPipeline)?;
    for layer in job.model.all_layer_kinds() {
        let (heads, kv_heads) = layer.attention.map_or((tp, tp), |own| (own.heads, own.kv_heads));
        require(heads.is_multiple_of(tp), Violation::Heads)?;
        require(
            kv_heads.is_multiple_of(tp) || constraints.copies_kv_heads && tp.is_multiple_of(kv_heads),
            Violation::KvHeads,
        )?;
        require(layer.mlp_width.is_multiple_of(tp), Violation::MlpWidth)?;
        require(tp == 1 || layer.attention.is_none_or(|own| own.stride == 1), Violation::PooledTensor)?;
        if let Some(scan) = layer.scan {
            // Context parallelism is an all-to-all over its heads.
            let key_ways = if scan.copies_keys { tp } else { tp * cp };
            let shares_keys =
                scan.key_heads.is_multiple_of(tp * cp) || (tp * cp).is_multiple_of(scan.key_heads);
            require(scan.heads.is_multiple_of(tp * cp), Violation::ScanHeads)?;
            require(scan.key_heads.is_multiple_of(key_ways) && shares_keys, Violation::ScanKeyHeads)?;
        }
    }
    require(!constraints.splits_whole_vocab || job.model.vocab.is_multiple_of(tp), Violation::Vocab)?;
    require(cp == 1 || job.seq_len.is_multiple_of(2 * cp), Violation::ContextLength)?;
    require(cp == 1 || job.seq_len.is_multiple_of(constraints.loss_pieces * cp), Violation::LossPieces)?;
    require(cp == 1 || !job.runtime.attention.stores_scores(), Violation::ContextKernel)?;
    require(
        cp == 1 || job.runtime.cp_comm_type != CpCommType::A2a || job.cp_divides_heads(degrees),
        Violation::ContextHeads,
    )?;
    require(pp == 1 || !job.model.tied || constraints.tied_with_pipeline, Violation::TiedPipeline)?;
    require(job.global_batch.is_multiple_of(dp), Violation::Batch)
}

/// Reads `tp`, `cp` and `sequence_parallel`.
pub fn sequence(job: &Job, degrees: &Degrees) -> Verdict {
    let (constraints, &Degrees { tp, cp, .. }) = (&job.constraints, degrees);
    if !degrees.sequence_parallel {
        return require(
            tp == 1 || !constraints.experts_need_sequence || !job.has_experts(),
            Violation::ExpertsNeedSequence,
        );
    }
    require(constraints.sequence, Violation::NoSequence)?;
    require(tp > 1, Violation::SequenceNeedsTensor)?;
    require(job.seq_len.is_multiple_of(if cp > 1 { 2 * cp * tp } else { tp }), Violation::SequenceLength)
}

/// Reads the mesh, `ep` and `expert_tp`.
pub fn experts(job: &Job, degrees: &Degrees) -> Verdict {
    let &Degrees { ep, expert_tp, .. } = degrees;
    if !job.has_experts() {
        return require(ep == 1 && expert_tp == 1, Violation::NoExperts);
    }
    require(ep == 1 || job.constraints.expert, Violation::NoExpertParallel)?;
    require(
        job.constraints.free_expert_tp || expert_tp == default_expert_tp(job, degrees),
        Violation::FixedExpertTensor,
    )?;
    require(
        job.constraints.experts_over_context || (degrees.dp * degrees.tp).is_multiple_of(ep),
        Violation::ExpertContext,
    )?;
    for route in job.experts() {
        require(route.experts.is_multiple_of(ep), Violation::ExpertCount)?;
        require(route.expert_width.is_multiple_of(expert_tp), Violation::ExpertWidth)?;
    }
    require(degrees.stage_gpus().is_multiple_of(ep * expert_tp), Violation::ExpertMesh)
}

/// Reads the mesh, `ep`, `expert_tp`, `zero` and `dp_shard`.
pub fn sharding(job: &Job, degrees: &Degrees) -> Verdict {
    let (constraints, &Degrees { tp, cp, pp, dp, ep, zero, dp_shard, .. }) = (&job.constraints, degrees);
    require(constraints.zero.contains(&zero), Violation::ZeroStage)?;
    require(pp == 1 || zero <= constraints.zero_with_pipeline, Violation::ZeroPipeline)?;
    let replicates = dp > 1 && dp_shard == 1;
    let suits_tensor =
        zero <= constraints.zero_with_tensor && (constraints.replicates_with_tensor || !replicates);
    require(tp * cp == 1 || suits_tensor, Violation::ZeroTensor)?;
    require(cp == 1 || zero > 0 || !constraints.context_needs_zero, Violation::ContextShards)?;
    require(dp == 1 || zero == 0 || !constraints.zero_needs_one_replica, Violation::ZeroReplicas)?;
    let hybrid =
        constraints.hybrid_from_zero.is_some_and(|least| zero >= least) && dp.is_multiple_of(dp_shard);
    require(hybrid || dp_shard == default_dp_shard(degrees), Violation::ShardGroup)?;
    require(!constraints.offloads_only_shards || dp_shard * cp > 1, Violation::OffloadShards)?;
    let confined = zero > 0 || constraints.experts_within_shards;
    require(!confined || (dp_shard * cp * tp).is_multiple_of(ep * degrees.expert_tp), Violation::ExpertShards)
}

/// Reads the mesh and `micro_batch`.
pub fn batch(job: &Job, degrees: &Degrees) -> Verdict {
    require(job.global_batch.is_multiple_of(degrees.dp * degrees.micro_batch), Violation::Batch)?;
    let least = match job.constraints.least_micro_batches {
        LeastMicroBatches::One => 1,
        LeastMicroBatches::StagesLessOne => degrees.pp - 1,
        LeastMicroBatches::Stages => degrees.pp,
    };
    require(degrees.micro_batches(job.global_batch) >= least, Violation::FewMicroBatches)
}

/// Reads the mesh, `micro_batch`, `vpp` and `schedule`.
pub fn chunks(job: &Job, degrees: &Degrees) -> Verdict {
    let &Degrees { pp, vpp, schedule, .. } = degrees;
    require(schedule.takes(vpp), Violation::ScheduleChunks)?;
    if pp == 1 {
        return require(schedule == Schedule::OneForwardOneBackward, Violation::ScheduleNeedsPipeline);
    }
    require(job.constraints.schedules.contains(&schedule), Violation::NoSchedule)?;
    if vpp == 1 {
        return Ok(());
    }
    let micro_batches = degrees.micro_batches(job.global_batch);
    if schedule.is_v() {
        // `FlexAttention` has to be compiled, and the other kernel takes no `cp`. Uncompiled casts would undo fp8's gain.
        let runtime = &job.runtime;
        let has_kernels = runtime.precision == Precision::Bf16 && !runtime.attention.stores_scores();
        let is_eager = runtime.cuda_graphs == CudaGraphs::None;
        require(
            has_kernels && is_eager && degrees.cp == 1 && job.types.is_empty(),
            Violation::UncompiledSchedule,
        )?;
        require(runtime.loss != Loss::Chunked, Violation::SplitLoss)?;
        return require(schedule == Schedule::Zbv || micro_batches >= 2 * pp, Violation::PairedMicroBatches);
    }
    let divisor = if job.constraints.rounds == Rounds::OfStages { pp } else { (micro_batches / pp).max(1) };
    require(micro_batches >= pp && micro_batches.is_multiple_of(divisor), Violation::Rounds)
}

/// Reads `pp` and `vpp`. Unless the user has `placed` the layers, only the embedding and the loss have a virtual stage
/// without one, and only on a stage that has other virtual stages.
pub fn virtual_stages(job: &Job, degrees: &Degrees, placed: bool) -> Verdict {
    let most = match (job.constraints.virtual_stages_for_the_ends, placed) {
        (false, _) => job.layers() + job.mtp_layers(degrees) * u64::from(placed),
        (true, false) => job.layers() + if degrees.vpp > 1 { END_VIRTUAL_STAGES } else { 0 },
        (true, true) => u64::MAX,
    };
    require(
        degrees.pp <= MOST_STAGES && degrees.pp * degrees.vpp <= most.min(MOST_VIRTUAL_STAGES),
        Violation::VirtualStages,
    )
}

/// Reads `recompute` and `schedule`.
pub fn recompute(job: &Job, degrees: &Degrees) -> Verdict {
    require(job.constraints.recompute.contains(&degrees.recompute), Violation::NoRecompute)?;
    require(!degrees.schedule.is_v() || degrees.recompute == Recompute::None, Violation::SplitRecompute)
}

/// The `expert_tp` that the framework takes when none is given.
pub fn default_expert_tp(job: &Job, degrees: &Degrees) -> u64 {
    if job.has_experts()
        && job.constraints.splits_experts
        && (job.constraints.free_expert_tp || degrees.ep == 1)
    {
        degrees.tp
    } else {
        1
    }
}

/// The `dp_shard` that every framework takes when none is given.
pub fn default_dp_shard(degrees: &Degrees) -> u64 {
    if degrees.zero == 0 { 1 } else { degrees.dp }
}
