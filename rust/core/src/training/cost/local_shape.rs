//! One GPU's share of one micro-batch.

use super::kernels::Rates;
use super::network::Group;
use crate::model::{
    Attention, Block, Linear, Matrix, Op, Operator, Part, Pointwise, Route, Scan, Split, Tensor, keys_seen,
};
use crate::training::spec::job::{Job, Rows, Speedups};
use crate::training::spec::layout::Degrees;
use crate::training::spec::runtime::{CpCommType, Dispatcher, RecomputedModule, RecomputedModules};
use crate::training::spec::tuning::{Adapter, Role};

/// The tokens that a scan takes at once.
const SCAN_CHUNK: f64 = 64.0;

/// What tensor, context and expert parallelism leave to one GPU. It does not depend on the pipeline or on
/// data parallelism, so the search estimates it once for all of those.
#[derive(Clone, Copy)]
pub struct LocalShape<'a> {
    pub job: &'a Job,
    pub rates: Rates,
    /// What training does with the part that is being estimated.
    pub role: Role,
    /// The width of the residual stream.
    pub hidden: u64,
    /// The length of a sequence, before context parallelism.
    pub row_len: f64,
    /// Whether a token sees only earlier ones.
    pub causal: bool,
    /// What the samples of a sequence are rounded up to.
    pub sample_multiple: u64,
    /// Tokens inside a tensor-parallel block.
    pub tokens: f64,
    /// Tokens between those blocks: fewer under sequence parallelism.
    pub stream_tokens: f64,
    pub tp: f64,
    pub cp: f64,
    pub ep: f64,
    pub expert_tp: f64,
    pub sequence_parallel: bool,
    pub overlaps_tp: bool,
    /// Whether the weights' gradients can have a pass of their own.
    pub splits_backward: bool,
    pub speedups: Speedups,
    pub dispatcher: Dispatcher,
    pub recomputed: RecomputedModules,
    pub expert_imbalance: f64,
    pub cp_comm_type: CpCommType,
    /// The context-parallel ranks that trade tokens for heads, and those that pass keys round a ring.
    pub cp_all_to_all: Group,
    pub cp_ring: Group,
    pub tp_group: Group,
    pub cp_group: Group,
    pub ep_group: Group,
    pub expert_tp_group: Group,
}

impl<'a> LocalShape<'a> {
    /// The language model's shape.
    pub fn new(job: &'a Job, degrees: &Degrees, speedups: Speedups) -> Self {
        Self::of_rows(job, degrees, speedups, job.micro_batch_rows(degrees)[0])
    }

    /// The same for a micro-batch of these sequences.
    pub fn of_rows(job: &'a Job, degrees: &Degrees, speedups: Speedups, rows: Rows) -> Self {
        let &Degrees { tp, cp, ep, expert_tp, sequence_parallel, .. } = degrees;
        let tokens = rows.count * job.runtime.post.sequences() * rows.len / cp as f64;
        let (cp_comm_type, trading) = (job.cp_comm_type(degrees), job.cp_all_to_all(degrees));
        let ring = if cp_comm_type == CpCommType::AllGather { 1 } else { cp / trading };
        Self {
            job,
            rates: Rates::new(job),
            role: Role::Trained,
            hidden: job.model.hidden,
            row_len: rows.len,
            causal: true,
            sample_multiple: degrees.sample_multiple(),
            tokens,
            stream_tokens: if sequence_parallel { tokens / tp as f64 } else { tokens },
            tp: tp as f64,
            cp: cp as f64,
            ep: ep as f64,
            expert_tp: expert_tp as f64,
            sequence_parallel,
            splits_backward: degrees.schedule.is_v(),
            overlaps_tp: job.overlaps_tp(degrees),
            speedups,
            dispatcher: job.fallback_dispatcher(degrees).unwrap_or(job.runtime.dispatcher),
            recomputed: job.recomputed_modules(),
            expert_imbalance: job.expert_imbalance(ep),
            cp_comm_type,
            cp_all_to_all: Group::new(job, trading, tp),
            cp_ring: Group::new(job, ring, tp * trading),
            tp_group: Group::new(job, tp, 1),
            cp_group: Group::new(job, cp, tp),
            ep_group: Group::new(job, ep, expert_tp),
            expert_tp_group: Group::new(job, expert_tp, 1),
        }
    }

    /// The shape of a vision tower `hidden` wide. Context-parallel ranks share out whole images.
    pub fn for_images(&self, hidden: u64) -> Self {
        let patches = self.job.image_patches as f64;
        let (tokens, alone) = (self.tokens * patches / self.row_len, Group::new(self.job, 1, 1));
        Self {
            hidden,
            role: self.job.vision_role(),
            row_len: patches,
            causal: false,
            tokens,
            stream_tokens: tokens * self.stream_tokens / self.tokens,
            cp: 1.0,
            cp_comm_type: CpCommType::P2p,
            cp_group: alone,
            cp_all_to_all: alone,
            cp_ring: alone,
            ..*self
        }
    }

    /// The adapters of a product in this role.
    pub fn adapters<'l>(&self, linear: &'l Linear) -> impl Iterator<Item = Adapter> + use<'l> {
        self.job.runtime.tuning.adapters(linear, self.role)
    }

    /// Whether a product in this role has any.
    pub fn adapts(&self, linear: &Linear) -> bool {
        self.role == Role::Adapted && self.adapters(linear).next().is_some()
    }

    /// The elements of a tensor on this GPU.
    #[inline]
    pub fn elements(&self, tensor: Tensor) -> f64 {
        match tensor {
            Tensor::Stream(width) => self.stream_tokens * width as f64,
            Tensor::Columns(width) => self.tokens * width as f64 / self.tp,
            Tensor::Heads(count, width) => (count as f64 / self.tp).max(1.0) * width as f64 * self.tokens,
            Tensor::Dispatched(route) => self.routed(route) * route.width as f64,
            Tensor::InExperts(route) => self.routed(route) * route.expert_width as f64 / self.expert_tp,
        }
    }

    /// How many ranks share a product's matrix, and how many copies of it this GPU has.
    pub fn ways_and_copies(&self, linear: &Linear) -> (f64, f64) {
        linear.route.map_or((self.tp, 1.0), |route| (self.expert_tp, route.experts as f64 / self.ep))
    }

    /// The tokens that pass a matrix outside the routed experts.
    pub fn tokens_through(&self, matrix: Matrix) -> f64 {
        if matrix.split == Split::Whole { self.stream_tokens } else { self.tokens }
    }

    /// Elements of the residual stream on this GPU.
    pub fn stream(&self) -> f64 {
        self.stream_tokens * self.hidden as f64
    }

    /// One gather or scatter of the residual stream among the tensor-parallel ranks.
    pub fn stream_gather_s(&self) -> f64 {
        self.tp_group.gather_s(self.tokens * self.hidden as f64 * self.job.runtime.element_bytes())
    }

    /// Whether a norm is one kernel.
    pub fn fuses(&self, norm: Pointwise) -> bool {
        self.job.runtime.fused_norm || norm == Pointwise::LayerNorm
    }

    /// The attention kernels that one layer runs in turn: one for each step of a ring, and after a gather one for each
    /// of the rank's two pieces of the sequence.
    pub fn attention_steps(&self) -> f64 {
        if self.cp_comm_type == CpCommType::AllGather { 2.0 } else { self.cp_ring.size }
    }

    /// Whether selective recomputation runs the whole module that this operator is in again.
    pub fn reruns_module(&self, layer: &Block, operator: &Operator) -> bool {
        use RecomputedModule::{Gdn, Mlp, Moe, SharedExperts};
        let has = |module| self.recomputed.has(module);
        let is_inside = !matches!(operator.op, Op::Pointwise(_, Tensor::Stream(_)));
        is_inside
            && match operator.part {
                Part::Mixer => has(Gdn) && layer.scan.is_some(),
                Part::Mlp if layer.route.is_none() => has(Mlp),
                Part::Mlp => has(Moe) || has(SharedExperts),
                Part::Experts => has(Moe),
            }
    }

    /// Query heads on this GPU.
    pub fn heads(&self, attention: &Attention) -> f64 {
        attention.heads as f64 / self.tp
    }

    /// The mean number of keys that a token attends to.
    pub fn keys_seen(&self, attention: &Attention) -> f64 {
        if self.causal {
            let top_k = attention.top_k.filter(|_| !self.job.constraints.masks_sparse_attention);
            Attention { top_k, ..*attention }.keys_seen(|window| match self.job.padded() {
                Some(_) => keys_seen(window, self.row_len, true),
                None => self.job.keys_seen(window, self.sample_multiple),
            })
        } else {
            keys_seen(attention.window, self.row_len, false)
        }
    }

    /// Elements of the full score matrix on this GPU.
    pub fn scores(&self, attention: &Attention) -> f64 {
        let image_len = attention.window.filter(|_| !self.causal).map_or(f64::MAX, |window| window as f64);
        let pooled = if attention.stride > 1 { self.row_len / attention.stride as f64 } else { 0.0 };
        self.tokens * self.heads(attention) * (self.row_len.min(image_len) + pooled)
    }

    /// Elements of the states that a scan writes out on this GPU, one for each chunk.
    pub fn chunk_states(&self, scan: &Scan) -> f64 {
        self.tokens / SCAN_CHUNK * scan.state() as f64 / self.tp
    }

    /// The input and output width of this GPU's part of a matrix, split `ways` ways.
    pub fn part(matrix: Matrix, ways: f64) -> (f64, f64) {
        let (rows, columns) = (matrix.rows as f64, matrix.columns as f64);
        match matrix.split {
            Split::Columns => (rows, columns / ways),
            Split::Rows => (rows / ways, columns),
            Split::Whole => (rows, columns),
        }
    }

    /// Token copies that this GPU sends to experts.
    pub fn dispatched(&self, route: Route) -> f64 {
        self.stream_tokens * route.top_k as f64
    }

    /// Token copies that the busiest GPU's experts work on.
    pub fn routed(&self, route: Route) -> f64 {
        // Without sequence parallelism the ranks of an expert already hold the same tokens.
        let gathered_from =
            if self.sequence_parallel { self.expert_tp } else { (self.expert_tp / self.tp).max(1.0) };
        self.dispatched(route) * gathered_from * self.expert_imbalance
    }
}
