//! The rules that can refuse a layout, and their words.

use crate::model::Block;
use crate::training::spec::job::Job;
use crate::training::spec::layout::Degrees;

macro_rules! constraints {
    ($($variant:ident $name:literal $statement:literal,)*) => {
        /// A reason to refuse a layout. Later ones are checked later.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Violation { $(#[doc = $statement] $variant),* }

        impl Violation {
            /// Its name in a plan.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            /// What it asks for.
            pub fn statement(self) -> &'static str {
                match self { $(Self::$variant => $statement),* }
            }
        }
    };
}

constraints! {
    GpuCount "gpu-count" "`dp` x `tp` x `cp` x `pp` must equal the number of GPUs",
    NoTensor "no-tensor-parallel" "the framework has no tensor parallelism for this model and these settings",
    NoContext "no-context-parallel" "the framework has no context parallelism for this model and these settings",
    TensorContext "tensor-context" "the framework cannot combine `tp` with `cp`",
    NoPipeline "no-pipeline" "the framework has no pipeline parallelism for this model",
    Heads "heads" "`tp` must divide the attention heads",
    KvHeads "kv-heads" "`tp` must divide the key heads, or be a multiple where the framework copies them",
    MlpWidth "mlp-width" "`tp` must divide the MLP width",
    PooledTensor "compressed-attention" "compressed attention has no tensor parallelism",
    ScanHeads "recurrent-heads" "`tp` x `cp` must divide the heads of the recurrent layers",
    ScanKeyHeads "recurrent-key-heads" "`tp` x `cp` must divide the key heads of the recurrent layers, though `cp` may copy Mamba's groups",
    Vocab "vocab" "in this framework `tp` must divide the vocabulary",
    ContextLength "context-length" "2 x `cp` must divide the sequence length",
    LossPieces "loss-pieces" "`cp` times the pieces of the chunked loss must divide the sequence length",
    ContextKernel "context-kernel" "context parallelism needs a flash attention kernel",
    ContextHeads "context-heads" "in all-to-all context parallelism, which attention sinks need, `tp` x `cp` must divide the key heads",
    TiedPipeline "tied-pipeline" "the framework cannot split tied embeddings over a pipeline",
    VirtualStages "slots" "`pp` x `vpp` must not exceed the number of layers (plus 2 with `vpp` above 1, where the framework allows)",
    Batch "batch" "`dp` x `micro_batch` must divide the global batch",
    NoSequence "no-sequence-parallel" "the framework has no sequence parallelism",
    SequenceNeedsTensor "sequence-needs-tp" "sequence parallelism needs `tp` above 1",
    SequenceLength "sequence-length" "with sequence parallelism `tp` (times 2 x `cp`, if used) must divide the sequence length",
    ExpertsNeedSequence "experts-need-sequence" "experts with `tp` above 1 need sequence parallelism",
    NoExperts "no-experts" "`ep` and `expert_tp` must be 1 for a model without experts",
    NoExpertParallel "no-expert-parallel" "the framework has no expert parallelism with these settings",
    FixedExpertTensor "fixed-expert-tp" "in this framework `expert_tp` is 1, or where it splits experts at all, `tp` when `ep` is 1",
    ExpertContext "expert-context" "in this framework `ep` must divide `dp` x `tp`",
    ExpertCount "expert-count" "`ep` must divide the number of experts",
    ExpertWidth "expert-width" "`expert_tp` must divide the experts' width",
    ExpertMesh "expert-mesh" "`ep` x `expert_tp` must divide the GPUs of a stage",
    ZeroStage "zero-stage" "the framework does not have this ZeRO stage with these settings",
    ZeroPipeline "zero-pipeline" "the framework cannot use this ZeRO stage with a pipeline",
    ZeroTensor "zero-tensor" "in this framework, on this GPU, this ZeRO stage does not go with `tp` or `cp`",
    ContextShards "context-shards" "this framework shards the model over the `cp` ranks, so `zero` must be 2 or 3",
    ZeroReplicas "zero-replicas" "this framework cannot reduce fp32 gradients under ZeRO, so with `dp` above 1 `zero` must be 0",
    ShardGroup "shard-group" "`dp_shard` must be 1 without ZeRO and `dp` with it, or divide `dp` where the framework has hybrid sharding",
    OffloadShards "offload-shards" "this framework offloads only a model that is sharded over several GPUs, but deepspeed can on one",
    ExpertShards "expert-shards" "`ep` x `expert_tp` must divide `dp_shard` x `cp` x `tp`",
    FewMicroBatches "few-micro-batches" "the framework needs enough micro-batches to fill its pipeline",
    ScheduleChunks "schedule-chunks" "`vpp` is above 1 with the interleaved schedule, 2 with zbv and dualpipev, and else 1",
    ScheduleNeedsPipeline "schedule-needs-pp" "`vpp` and schedules need `pp` above 1",
    NoSchedule "no-schedule" "the framework does not have this schedule",
    Rounds "rounds" "interleaving needs the micro-batches of a step to form whole rounds of the stages",
    UncompiledSchedule "uncompiled-schedule" "zbv and dualpipev run uncompiled, so they need bf16, flash attention, one type of GPU and no `cp`",
    SplitLoss "split-loss" "zbv and dualpipev need the plain loss, since under the chunked one the last norm loses gradients",
    PairedMicroBatches "paired-micro-batches" "dualpipev needs two micro-batches for each stage",
    NoRecompute "no-recompute" "the framework does not have this kind of recomputation",
    SplitRecompute "split-recompute" "zbv and dualpipev go with no recomputation, which PyTorch would refuse or repeat for every weight",
}

/// A layout that cannot run. The text is one line that names the cause and the values.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Illegal(pub String);

impl Violation {
    /// The rule's words for a reader of plain text.
    pub fn plain_statement(self) -> String {
        self.statement().replace('`', "")
    }

    /// The rule, with the values that break it.
    pub fn broken_by(self, job: &Job, degrees: &Degrees) -> Illegal {
        Illegal(format!("{} ({}; rule {})", self.plain_statement(), self.values(job, degrees), self.name()))
    }

    fn values(self, job: &Job, degrees: &Degrees) -> String {
        let &Degrees { tp, cp, pp, dp, ep, expert_tp, micro_batch, vpp, zero, dp_shard, .. } = degrees;
        let Job { gpus, seq_len, global_batch, .. } = job;
        let of_layers = |size: fn(&Block) -> u64| distinct_sizes(job, size);
        let schedule = degrees.schedule.name();
        match self {
            Self::GpuCount if !gpus.is_multiple_of(tp * cp * pp) => {
                format!("tp={tp}, cp={cp}, pp={pp} on {gpus} GPUs")
            }
            Self::GpuCount => format!("dp={dp}, tp={tp}, cp={cp}, pp={pp} on {gpus} GPUs"),
            Self::NoTensor
            | Self::PooledTensor
            | Self::NoSequence
            | Self::SequenceNeedsTensor
            | Self::ExpertsNeedSequence => {
                format!("tp={tp}")
            }
            Self::NoContext | Self::ContextKernel => format!("cp={cp}"),
            Self::TensorContext => format!("tp={tp}, cp={cp}"),
            Self::NoPipeline | Self::TiedPipeline => format!("pp={pp}"),
            Self::Heads => {
                format!("tp={tp}, {} heads", of_layers(|layer| layer.attention.map_or(0, |own| own.heads)))
            }
            Self::KvHeads => format!(
                "tp={tp}, {} key heads",
                of_layers(|layer| layer.attention.map_or(0, |own| own.kv_heads))
            ),
            Self::ContextHeads => {
                format!(
                    "tp={tp}, cp={cp}, {} key heads",
                    of_layers(|layer| layer.attention.map_or(0, |own| own.kv_heads))
                )
            }
            Self::ScanHeads => {
                format!(
                    "tp={tp}, cp={cp}, {} heads",
                    of_layers(|layer| layer.scan.map_or(0, |own| own.heads))
                )
            }
            Self::ScanKeyHeads => {
                format!(
                    "tp={tp}, cp={cp}, {} key heads or groups",
                    of_layers(|layer| layer.scan.map_or(0, |own| own.key_heads))
                )
            }
            Self::Vocab => format!("tp={tp}, vocabulary {}", job.model.vocab),
            Self::LossPieces => format!("cp={cp}, {} pieces, seq_len={seq_len}", job.constraints.loss_pieces),
            Self::MlpWidth => format!("tp={tp}, width {}", of_layers(|layer| layer.mlp_width)),
            Self::ContextLength | Self::SequenceLength => format!("tp={tp}, cp={cp}, seq_len={seq_len}"),
            Self::VirtualStages => format!("pp={pp}, vpp={vpp}, {} layers", job.layers()),
            Self::Batch => {
                let next = global_batch.next_multiple_of(dp * micro_batch);
                format!("dp={dp}, micro_batch={micro_batch}, global_batch={global_batch}; {next} would do")
            }
            Self::NoExpertParallel => {
                format!("ep={ep}, precision={:?}", job.runtime.precision).to_lowercase()
            }
            Self::NoExperts | Self::FixedExpertTensor => {
                format!("ep={ep}, expert_tp={expert_tp}, tp={tp}")
            }
            Self::ExpertContext => format!("ep={ep}, dp={dp}, tp={tp}"),
            Self::ExpertCount => {
                format!(
                    "ep={ep}, {} experts",
                    of_layers(|layer| layer.route.map_or(0, |route| route.experts))
                )
            }
            Self::ExpertWidth => {
                format!(
                    "expert_tp={expert_tp}, width {}",
                    of_layers(|layer| layer.route.map_or(0, |route| route.expert_width))
                )
            }
            Self::ExpertMesh => {
                format!("ep={ep}, expert_tp={expert_tp}, {} GPUs a stage", degrees.stage_gpus())
            }
            Self::ZeroStage => format!("zero={zero}, it has {:?}", job.constraints.zero),
            Self::ZeroPipeline => format!("zero={zero}, pp={pp}"),
            Self::ZeroTensor | Self::ContextShards => format!("zero={zero}, tp={tp}, cp={cp}"),
            Self::ShardGroup | Self::OffloadShards | Self::ZeroReplicas => {
                format!("zero={zero}, dp_shard={dp_shard}, dp={dp}")
            }
            Self::ExpertShards => {
                format!("ep={ep}, expert_tp={expert_tp}, dp_shard={dp_shard}, cp={cp}, tp={tp}")
            }
            Self::FewMicroBatches | Self::Rounds | Self::PairedMicroBatches => {
                format!("{} micro-batches, pp={pp}", degrees.micro_batches(*global_batch))
            }
            Self::NoSchedule => {
                let known: Vec<_> =
                    job.constraints.schedules.iter().map(|schedule| schedule.name()).collect();
                format!("schedule={schedule}, it has {}", known.join(" and "))
            }
            Self::ScheduleChunks | Self::ScheduleNeedsPipeline => {
                format!("schedule={schedule}, pp={pp}, vpp={vpp}")
            }
            Self::SplitLoss => format!("schedule={schedule}"),
            Self::UncompiledSchedule => format!("schedule={schedule}, cp={cp}"),
            Self::NoRecompute | Self::SplitRecompute => format!("recompute={}", degrees.recompute.name()),
        }
    }
}

/// One size of the layers that have it, such as "8 and 16".
fn distinct_sizes(job: &Job, size: fn(&Block) -> u64) -> String {
    let mut sizes: Vec<u64> = job.model.all_layer_kinds().map(size).filter(|&size| size > 0).collect();
    sizes.sort_unstable();
    sizes.dedup();
    sizes.iter().map(u64::to_string).collect::<Vec<_>>().join(" and ")
}
