//! A parallel layout.

use serde::{Deserialize, Serialize};

use super::devices::StageDevices;

/// How much of a layer's forward pass is done again instead of kept.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "lowercase")]
pub enum Recompute {
    /// Everything is kept.
    None,
    /// What [`Selective`](super::runtime::Selective) names.
    Selective,
    /// Only the layer's input is kept.
    Full,
}

/// The order in which a pipeline runs its micro-batches.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "lowercase")]
pub enum Schedule {
    /// One forward, one backward, with one chunk a stage.
    #[serde(rename = "1f1b")]
    OneForwardOneBackward,
    /// The same with several chunks a stage.
    Interleaved,
    /// All forwards, then all backwards.
    Gpipe,
    /// Zero bubble, with two chunks a stage laid in a V, and the weights' gradients in passes of their own.
    Zbv,
    /// The same V, with such passes only at the start and the end of a step.
    Dualpipev,
}

/// Every choice of a layout except where the layers go. Ranks are numbered with `tp` innermost, then `cp`,
/// `dp` and `pp`; the experts of a stage are laid over its ranks as `expert_tp`, `ep`, then their copies.
#[derive(Clone, Copy, Debug, Serialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct Degrees {
    /// Tensor parallelism.
    pub tp: u64,
    /// Context parallelism.
    pub cp: u64,
    /// Pipeline stages.
    pub pp: u64,
    /// Data parallelism.
    pub dp: u64,
    /// Expert parallelism.
    pub ep: u64,
    /// Tensor parallelism inside each routed expert.
    pub expert_tp: u64,
    /// Rows in a micro-batch.
    pub micro_batch: u64,
    /// Chunks on each stage.
    pub vpp: u64,
    /// The pipeline's schedule.
    pub schedule: Schedule,
    /// The ZeRO stage.
    pub zero: u64,
    /// How many of the `dp` ranks share one copy of what ZeRO shards.
    pub dp_shard: u64,
    /// Whether the work between tensor-parallel blocks is split by token.
    pub sequence_parallel: bool,
    /// The kind of recomputation.
    pub recompute: Recompute,
    /// The type of GPU that each stage has.
    pub devices: StageDevices,
}

/// A count for each virtual stage, as `[chunk][stage]`. Virtual stages follow the model's order row by row, but for the
/// second row of a V, which is read backwards.
pub type StageCounts = Vec<Vec<u64>>;

/// A complete layout.
#[derive(Clone, Debug, Serialize, PartialEq, Eq)]
pub struct Layout {
    /// Its scalar choices.
    #[serde(flatten)]
    pub degrees: Degrees,
    /// Layers in each virtual stage.
    pub layer_counts: StageCounts,
    /// How many of each virtual stage's first layers are fully recomputed.
    pub recompute_counts: StageCounts,
}

impl Recompute {
    /// Every kind, cheapest first.
    pub const ALL: [Self; 3] = [Self::None, Self::Selective, Self::Full];

    /// The name that users write.
    pub fn name(self) -> &'static str {
        ["none", "selective", "full"][self as usize]
    }
}

impl Schedule {
    /// The name that users write.
    pub fn name(self) -> &'static str {
        ["1f1b", "interleaved", "gpipe", "zbv", "dualpipev"][self as usize]
    }

    /// Whether the model runs down the stages in the first chunk, and back up in the second.
    pub fn is_v(self) -> bool {
        matches!(self, Self::Zbv | Self::Dualpipev)
    }

    /// Whether it can have so many chunks a stage.
    pub fn takes(self, vpp: u64) -> bool {
        if self.is_v() { vpp == 2 } else { (vpp > 1) == (self == Self::Interleaved) }
    }

    /// The default schedule for a number of chunks.
    pub fn baseline(vpp: u64) -> Self {
        if vpp > 1 { Self::Interleaved } else { Self::OneForwardOneBackward }
    }
}

impl Degrees {
    /// The layout of one GPU, from which others are built field by field.
    pub const SINGLE: Self = Self {
        tp: 1,
        cp: 1,
        pp: 1,
        dp: 1,
        ep: 1,
        expert_tp: 1,
        micro_batch: 1,
        vpp: 1,
        schedule: Schedule::OneForwardOneBackward,
        zero: 0,
        dp_shard: 1,
        sequence_parallel: false,
        recompute: Recompute::None,
        devices: StageDevices::ALIKE,
    };

    /// GPUs in one pipeline stage.
    pub fn stage_gpus(&self) -> u64 {
        self.tp * self.cp * self.dp
    }

    /// Whether gradients are sharded as they are made, which a pipeline does not do.
    pub fn is_fsdp(&self) -> bool {
        self.zero >= 2 && self.pp == 1
    }

    /// The virtual stage that ends the model, numbered `chunk * pp + stage`.
    pub fn last_virtual_stage(&self) -> usize {
        (if self.schedule.is_v() { self.pp } else { self.pp * self.vpp - 1 }) as usize
    }

    /// What a packed sample's tokens are rounded up to, so that the context ranks can each take two pieces of it.
    pub fn sample_multiple(&self) -> u64 {
        let pieces = if self.cp > 1 { 2 * self.cp } else { 1 };
        pieces * if self.cp > 1 && self.sequence_parallel { self.tp } else { 1 }
    }

    /// Micro-batches in a step. Rounded up, since a logged run need not divide evenly.
    pub fn micro_batches(&self, global_batch: u64) -> u64 {
        global_batch.div_ceil(self.dp * self.micro_batch)
    }
}
