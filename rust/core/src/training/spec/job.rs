//! Everything about a training run except its layout.

use serde::Deserialize;

use super::constants::Constants;
use super::constraints::{Constraints, TrainsMtp};
use super::layout::{Degrees, Recompute};
use super::method::Method;
use super::runtime::{
    CpCommType, CudaGraphs, Dispatcher, PackedPadding, Precision, RecomputedModule, RecomputedModules,
    RuntimeConfig,
};
use super::samples::Samples;
use super::tuning::Role;
use crate::arithmetic::gcd;
use crate::batches::forecast::{Filling, Waits};
use crate::hardware::Gpu;
use crate::model::{Model, Part, Route, keys_seen};

/// The share of a node's RAM that offloading may take. The rest is for the system, the processes and their data.
const USABLE_HOST_SHARE: f64 = 0.9;
/// What each doubling of `ep` adds to the busiest rank's tokens, which are a mean over half as many experts. An
/// allowance, not a measurement.
const IMBALANCE_PER_DOUBLING: f64 = 0.04;

/// The settings that only some layouts can use. None makes a layer slower or larger, so bounds may assume them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Speedups {
    /// Whether the experts' traffic runs beside another micro-batch's work.
    pub overlap_ep: bool,
    /// What is graphed.
    pub cuda_graphs: CudaGraphs,
    /// Whether pointwise operations are fused, which under a V they are not: `torch.compile` makes a layer's backward
    /// pass one function, which both halves of a split pass would run whole.
    pub fused_pointwise: bool,
}

/// The sequences of a micro-batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rows {
    /// How many there are.
    pub count: f64,
    /// Their tokens, with any padding.
    pub len: f64,
}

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
    /// The samples that are packed into the sequences. Without them, a sequence is one full sample.
    #[serde(default)]
    pub samples: Option<Samples>,
    /// The real tokens in all of them, where a sample is a pair and has the length of its longer sequence.
    #[serde(default)]
    pub pair_tokens: Option<f64>,
    /// The GPU's memory, of which a search lowers [`Gpu::memory_bytes`] by its margin.
    #[serde(default)]
    pub card_bytes: f64,
    /// Where attention stops at the ends of samples that are not known, their usual length.
    #[serde(default)]
    pub sample_tokens: Option<u64>,
    /// The groups that the experts form, and how many of them a token may choose from, if that is limited.
    #[serde(default)]
    pub expert_groups: Option<(u64, u64)>,
    /// Tokens in a sequence.
    pub seq_len: u64,
    /// Sequences in a step.
    pub global_batch: u64,
    /// Patches that the vision tower encodes for each sequence.
    pub image_patches: u64,
    /// How the framework runs a step.
    pub runtime: RuntimeConfig,
    /// What the framework accepts.
    pub constraints: Constraints,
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
    pub(in crate::training) fn on_each_type(&self) -> &[Self] {
        if self.types.is_empty() { std::slice::from_ref(self) } else { &self.types }
    }

    /// The RAM that one GPU may offload to: its share of the node's.
    pub(in crate::training) fn host_capacity_bytes(&self) -> f64 {
        USABLE_HOST_SHARE * self.gpu.host_memory_bytes as f64 / self.gpus.min(self.gpu.gpus_per_node) as f64
    }

    /// The depths of multi-token prediction that this layout trains.
    pub fn mtp_layers(&self, degrees: &Degrees) -> u64 {
        match self.constraints.trains_mtp {
            TrainsMtp::Always => self.model.mtp_layers,
            TrainsMtp::WithoutPpAndCp if degrees.pp * degrees.cp == 1 => self.model.mtp_layers,
            _ => 0,
        }
    }

    /// Of a group of `size` ranks that lie `stride` apart, those that share a scale-up domain, in its worst-placed
    /// part.
    pub fn ranks_sharing_a_domain(&self, size: u64, stride: u64) -> u64 {
        let (domain, span) = (self.gpu.scale_up_domain, size * stride);
        if self.gpus <= domain {
            size
        } else if domain > self.gpu.gpus_per_node {
            // In a rack, schedulers place whole blocks and leave the odd nodes spare: 64 of 72 GPUs, say.
            (1..=size.min(domain / stride)).rfind(|&ranks| size.is_multiple_of(ranks)).unwrap_or(1)
        } else {
            // Nodes fill in rank order, so some group is cut wherever its span and the node do not line up.
            (gcd(span, domain) / stride).max(1)
        }
    }

    /// Whether this layout's tensor-parallel traffic runs beside the products. Transformer Engine's buffers for that
    /// are mapped between GPUs, so the group must lie within one scale-up domain.
    pub fn overlaps_tp(&self, degrees: &Degrees) -> bool {
        self.runtime.overlap_tp
            && degrees.sequence_parallel
            && self.ranks_sharing_a_domain(degrees.tp, 1) >= degrees.tp
    }

    /// Whether this layout is run with data-parallel traffic beside computation.
    pub fn overlaps_dp(&self, degrees: &Degrees) -> bool {
        self.runtime.overlap_dp || degrees.is_fsdp() && self.constraints.fsdp_always_overlaps
    }

    /// Whether this layout's stages send while they compute. Only an interleaved pipeline can.
    pub fn overlaps_pp(&self, degrees: &Degrees) -> bool {
        degrees.vpp > 1
            && (self.runtime.overlap_pp || degrees.pp == 2 && self.constraints.two_stages_need_overlap)
    }

    /// The most that a layout with this `ep` and `expert_tp` can have.
    pub fn best_speedups(&self, degrees: &Degrees) -> Speedups {
        let leaves_experts = self.constraints.graphs_only_whole_experts && degrees.expert_tp > 1;
        Speedups {
            overlap_ep: self.runtime.overlap_ep && degrees.ep > 1,
            cuda_graphs: match self.runtime.cuda_graphs {
                CudaGraphs::Full if leaves_experts => CudaGraphs::Partial,
                stated => stated,
            },
            fused_pointwise: self.runtime.fused_pointwise,
        }
    }

    /// What takes the place of a dispatcher that has no kernel for this layout's experts.
    pub fn fallback_dispatcher(&self, degrees: &Degrees) -> Option<Dispatcher> {
        let (able, ranks) = (&self.constraints.dispatcher_ranks, degrees.ep * degrees.expert_tp);
        (ranks > 1 && !able.is_empty() && !able.contains(&ranks)).then_some(Dispatcher::Alltoall)
    }

    /// What this layout has. Megatron allows neither with full recomputation. The overlap pairs one micro-batch's
    /// forward pass with another's backward pass, which a pipeline does only when it is interleaved.
    #[inline]
    pub fn speedups(&self, degrees: &Degrees) -> Speedups {
        if degrees.recompute == Recompute::Full || degrees.schedule.is_v() {
            let fused_pointwise = self.runtime.fused_pointwise && !degrees.schedule.is_v();
            return Speedups { overlap_ep: false, cuda_graphs: CudaGraphs::None, fused_pointwise };
        }
        let best = self.best_speedups(degrees);
        let has_pairs = || degrees.vpp > 1 || degrees.pp == 1 && degrees.micro_batches(self.global_batch) > 1;
        let overlap_ep = best.overlap_ep && has_pairs();
        let is_excluded = overlap_ep && degrees.is_fsdp() && self.constraints.fsdp_overlap_excludes_graphs;
        let cuda_graphs = match best.cuda_graphs {
            CudaGraphs::Partial if is_excluded => CudaGraphs::None,
            kept => kept,
        };
        Speedups { overlap_ep, cuda_graphs, ..best }
    }

    /// Tokens on the busiest of `ep` ranks over the mean.
    pub fn expert_imbalance(&self, ep: u64) -> f64 {
        let allowance = || 1.0 + IMBALANCE_PER_DOUBLING * libm::log2(ep as f64);
        if ep == 1 { 1.0 } else { self.runtime.expert_imbalance.unwrap_or_else(allowance).min(ep as f64) }
    }

    /// How many of the context-parallel ranks trade tokens for heads. The rest of `cp` is a ring or a gather.
    pub fn cp_all_to_all(&self, degrees: &Degrees) -> u64 {
        match self.cp_comm_type(degrees) {
            CpCommType::A2a => degrees.cp,
            CpCommType::A2aAndP2p => {
                let near = gcd(self.ranks_sharing_a_domain(degrees.cp, degrees.tp), degrees.cp);
                let allowed =
                    |&cp: &u64| near.is_multiple_of(cp) && self.cp_divides_heads(&Degrees { cp, ..*degrees });
                (1..=near).rfind(allowed).unwrap_or(1)
            }
            _ => 1,
        }
    }

    /// Whether an all-to-all can share out each rank's key heads. cuDNN's kernel also wants an even number of them.
    pub(in crate::training) fn cp_divides_heads(&self, &Degrees { tp, cp, .. }: &Degrees) -> bool {
        let mut kv_heads = self.model.layer_kinds.iter().filter_map(|layer| Some(layer.attention?.kv_heads));
        kv_heads.all(|heads| heads.is_multiple_of(tp * cp) && heads.is_multiple_of(tp * 2))
    }

    /// The traffic of this layout's context parallelism, with any choice made.
    pub fn cp_comm_type(&self, degrees: &Degrees) -> CpCommType {
        match self.runtime.cp_comm_type {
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
    pub fn experts(&self) -> impl Iterator<Item = Route> {
        self.model.layer_kinds.iter().chain(&self.model.mtp_block).filter_map(|layer| layer.route)
    }

    /// The same job with no routed experts, for bounds.
    pub(in crate::training) fn without_experts(&self) -> Self {
        let mut job = self.clone();
        let layers = job.model.layer_kinds.iter_mut().chain(&mut job.model.mtp_block);
        layers.for_each(|layer| *layer = layer.without(Part::Experts));
        job
    }

    /// Whether any layer has routed experts.
    pub fn has_experts(&self) -> bool {
        self.experts().next().is_some()
    }

    /// What [`Selective::Modules`](super::runtime::Selective) runs again. Unless the user has said, that is the cheap
    /// modules of experts and latent attention, or else the attention core, which saves memory only if its scores are
    /// written out.
    pub fn recomputed_modules(&self) -> RecomputedModules {
        use RecomputedModule::{CoreAttn, Layernorm, MlaUpProj, MoeAct};
        let mut ops = self.model.layer_kinds.iter().flat_map(|layer| layer.ops.iter());
        if self.runtime.recompute_modules != RecomputedModules::default() {
            self.runtime.recompute_modules
        } else if self.runtime.attention.stores_scores() || !ops.any(|operator| operator.is_rerun) {
            RecomputedModules::of(&[CoreAttn])
        } else {
            RecomputedModules::of(&[Layernorm, MoeAct, MlaUpProj])
        }
    }

    /// A number that every legal `tp` divides.
    pub fn tp_multiple(&self) -> u64 {
        self.model
            .layers()
            .filter_map(|layer| layer.attention.map(|own| own.heads).or(layer.scan.map(|own| own.heads)))
            .last()
            .unwrap_or(self.model.hidden)
    }

    /// The GPU's peak in the format of the layers' products, or in the nearest one that it has.
    pub fn peak_flops(&self) -> f64 {
        let fp4 = self.gpu.fp4_flops.filter(|_| self.runtime.precision == Precision::Nvfp4);
        let fp8 = self.gpu.fp8_flops.filter(|_| self.runtime.is_low_precision());
        fp4.or(fp8).unwrap_or(self.gpu.peak_flops)
    }

    /// The mean number of keys that a token attends to, if samples are rounded up to `multiple`.
    pub fn keys_seen(&self, window: Option<u64>, multiple: u64) -> f64 {
        let all_alike =
            || keys_seen(window, self.seq_len.min(self.sample_tokens.unwrap_or(u64::MAX)) as f64, true);
        self.samples.as_ref().map_or_else(all_alike, |samples| samples.keys_seen(window, multiple))
    }

    /// Tokens in a step.
    pub fn step_tokens(&self) -> f64 {
        self.global_batch as f64 * self.seq_len as f64 * self.runtime.post.sequences()
    }
}

/// What is trained.
impl Job {
    /// Whether the token and position embeddings are updated.
    pub fn trains_embeddings(&self) -> bool {
        !(self.runtime.tuning.adapts() || self.runtime.tuning.freeze.embeddings)
    }

    /// Whether the head's matrix is updated.
    pub fn trains_head(&self) -> bool {
        let tuning = &self.runtime.tuning;
        if self.model.tied { self.trains_embeddings() } else { !(tuning.adapts() || tuning.freeze.head) }
    }

    /// The role of the vision tower.
    pub fn vision_role(&self) -> Role {
        let tuning = &self.runtime.tuning;
        if tuning.adapts() || tuning.freeze.vision { Role::ForwardOnly } else { Role::Trained }
    }

    /// The role of the layers of one kind.
    pub fn role_of(&self, kind: usize) -> Role {
        let tuning = &self.runtime.tuning;
        if !self.model.layer_order.iter().take(tuning.freeze_layers).any(|&frozen| frozen == kind) {
            return if tuning.adapts() { Role::Adapted } else { Role::Trained };
        }
        let trains_vision = self.model.vision.is_some() && self.vision_role() == Role::Trained;
        // A reentrant checkpoint finds its parameters only if a gradient is asked of the embeddings' output.
        let is_reentrant = !self.runtime.stops_recompute_early;
        if self.trains_embeddings() || trains_vision || is_reentrant {
            Role::Frozen
        } else {
            Role::ForwardOnly
        }
    }
}

/// What the user's samples do to a step.
impl Job {
    pub(in crate::training) fn filling(&self, degrees: &Degrees) -> Option<Filling> {
        let window = self.runtime.packing.map(|_| self.runtime.packing_window);
        let packed = self.samples.as_ref().filter(|_| self.padded().is_none());
        packed.map(|samples| samples.filling(self.seq_len, self.global_batch, degrees, window))
    }

    /// The samples, if each has a sequence of its own.
    pub(in crate::training) fn padded(&self) -> Option<&Samples> {
        self.samples.as_ref().filter(|_| self.runtime.packing == Some(false))
    }

    /// The sequences of an epoch, under a trainer's own loader, which leaves the last step short.
    #[inline]
    fn loaded_rows(&self) -> Option<u64> {
        let samples =
            self.samples.as_ref().filter(|_| self.runtime.packing.is_some() && self.prompts().is_none())?;
        Some(self.filling(&Degrees::SINGLE).map_or_else(|| samples.count(), |filling| filling.rows))
    }

    /// The sequences of the mean step.
    pub(in crate::training) fn step_rows(&self) -> f64 {
        let mean = |rows: u64| rows as f64 / rows.div_ceil(self.global_batch) as f64;
        self.loaded_rows().map_or(self.global_batch as f64, mean)
    }

    /// The micro-batches of the mean step. A pipeline runs only whole steps.
    #[inline]
    pub(in crate::training) fn mean_micro_batches(&self, degrees: &Degrees) -> f64 {
        let mean = |rows: u64| degrees.micro_batches(rows) as f64 / rows.div_ceil(self.global_batch) as f64;
        self.loaded_rows()
            .filter(|_| degrees.pp == 1)
            .map_or_else(|| degrees.micro_batches(self.global_batch) as f64, mean)
    }

    /// The mean micro-batch, which sets the time, and the largest, which sets the memory.
    pub(in crate::training) fn micro_batch_rows(&self, degrees: &Degrees) -> [Rows; 2] {
        let (size, seq_len, rows) = (degrees.micro_batch, self.seq_len as f64, self.loaded_rows());
        // On several GPUs, Accelerate fills the last micro-batches with the epoch's first sequences.
        let (count, most_count) = match rows.filter(|_| self.gpus == 1) {
            Some(rows) => (rows as f64 / rows.div_ceil(size) as f64, rows.min(size) as f64),
            None => (size as f64, size as f64),
        };
        let (len, most_len) =
            match (self.padded(), self.samples.as_ref().zip(rows), self.runtime.packed_padding) {
                // GRPO pads all that it generates at once.
                (Some(samples), ..) => {
                    samples.longest_of(self.prompts().unwrap_or(size), self.runtime.pad_multiple)
                }
                (_, None, _) | (.., PackedPadding::Full) => (seq_len, seq_len),
                (_, Some((samples, rows)), padding) => {
                    // Best fit leaves its sequences about equally full but for the last, which is padded beside another.
                    let is_padded = padding == PackedPadding::Longest && size > 1;
                    let (tokens, sharing) = (samples.tokens(), (rows - u64::from(is_padded)).max(1));
                    (seq_len.min(tokens / sharing as f64), seq_len.min(tokens))
                }
            };
        [Rows { count, len }, Rows { count: most_count, len: most_len }]
    }

    /// Under GRPO, those of a step.
    fn prompts(&self) -> Option<u64> {
        let post = &self.runtime.post;
        (post.method == Method::Grpo).then(|| (self.global_batch / post.generations.max(1)).max(1))
    }

    /// With samples, the steps of an epoch. GRPO drops those that do not fill a step.
    pub(in crate::training) fn epoch_steps(&self, degrees: &Degrees) -> Option<u64> {
        let Some(samples) = self.padded() else { return Some(self.filling(degrees)?.steps) };
        let count = samples.count();
        let of_grpo = |prompts: u64| (count / prompts).max(1) * self.runtime.post.reuses();
        Some(self.prompts().map_or(count.div_ceil(self.global_batch), of_grpo))
    }

    /// The real tokens in the mean step.
    pub(in crate::training) fn real_tokens(&self, degrees: &Degrees) -> f64 {
        let Some(samples) = self.padded() else {
            return self.step_tokens() * self.fill(degrees) * (self.step_rows() / self.global_batch as f64);
        };
        let tokens = self.pair_tokens.unwrap_or_else(|| samples.tokens());
        match self.prompts() {
            Some(_) => tokens / samples.count() as f64 * self.global_batch as f64,
            None => tokens / samples.count().div_ceil(self.global_batch) as f64,
        }
    }

    pub(in crate::training) fn waits(&self, degrees: &Degrees) -> Option<Waits> {
        if let Some(samples) = self.padded() {
            let longest = |count| samples.longest_of(count, self.runtime.pad_multiple).0;
            let wait = longest(degrees.dp * degrees.micro_batch) / longest(degrees.micro_batch) - 1.0;
            // Unsharded ranks meet only once a step, over which their micro-batches even out.
            let apart = if degrees.zero < 2 { self.mean_micro_batches(degrees) } else { 1.0 };
            let wait = if self.prompts().is_some() { 0.0 } else { wait.max(0.0) / apart.sqrt() };
            return Some(Waits { balanced: wait, as_they_come: wait });
        }
        let is_balanced = self.runtime.packing.is_none();
        Some(self.samples.as_ref()?.waits(&self.model, self.filling(degrees)?, degrees, is_balanced))
    }

    /// The share of a step's tokens that are real.
    pub(in crate::training) fn fill(&self, degrees: &Degrees) -> f64 {
        let Some(samples) = self.padded() else { return self.packed_fill(degrees) };
        let mean = self.pair_tokens.unwrap_or_else(|| samples.tokens()) / samples.count() as f64;
        (mean / (self.micro_batch_rows(degrees)[0].len * self.runtime.post.sequences())).min(1.0)
    }

    /// Padding is in the time of a step already, and leaves its real tokens as they are.
    fn packed_fill(&self, degrees: &Degrees) -> f64 {
        self.filling(degrees).map_or(1.0, |filling| filling.fill)
    }

    /// What waiting for the slowest rank adds to a step, as a share of it.
    pub(in crate::training) fn imbalance(&self, degrees: &Degrees) -> f64 {
        self.waits(degrees).map_or(0.0, |waits| waits.balanced)
    }

    /// The time for a step's worth of real tokens, over that of a step with no waiting. It is at least 1.
    pub(in crate::training) fn stretch(&self, degrees: &Degrees) -> f64 {
        (1.0 + self.imbalance(degrees)) / self.packed_fill(degrees)
    }

    /// No more than that, and found without running the balancer.
    pub(in crate::training) fn least_stretch(&self, degrees: &Degrees) -> f64 {
        let Some(samples) = &self.samples else { return 1.0 };
        (1.0 + samples.known_waits(degrees).map_or(0.0, |waits| waits.balanced)) / self.packed_fill(degrees)
    }
}
