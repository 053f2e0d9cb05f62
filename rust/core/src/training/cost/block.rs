//! What a part of the model costs one GPU: a layer, an end of the model, or any run of them.

use std::ops::AddAssign;

use super::adapters::AdapterCost;
use super::kernels::{FwdBwd, Gemm};
use super::layer_memory::{LayerMemory, output_gradient_bytes};
use super::layer_time::{LayerTime, TimeBreakdown, linear};
use super::local_shape::LocalShape;
use super::weights::Weights;
use crate::model::{Block, Matrix, Split};
use crate::training::spec::job::{Job, Speedups};
use crate::training::spec::layout::{Degrees, Recompute};
use crate::training::spec::runtime::Loss;
use crate::training::spec::tuning::Role;

/// Pieces of a chunked loss, as in torchtitan's recipes.
const LOSS_CHUNKS: f64 = 8.0;
/// The tokens and the words of one of TRL's tiles.
const LOSS_TILE: (f64, f64) = (4096.0, 32768.0);
/// Reads and writes of the logits, in 16-bit elements: five fp32 kernels, or one fused kernel.
const PLAIN_LOSS_TRAFFIC: FwdBwd = FwdBwd::new(9.0, 11.0);
const FUSED_LOSS_TRAFFIC: FwdBwd = FwdBwd::new(3.0, 2.0);

/// The cost of a part on one GPU. Parts add up, except for what only one of them needs at a time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct BlockCost {
    pub time: TimeBreakdown,
    /// Layers and ends: the units in which weights are gathered and gradients reduced.
    pub units: f64,
    pub held: Weights,
    /// Parameters of the embedding and the head, trained or not.
    pub vocab_parameters: f64,
    /// Activations kept for each micro-batch in flight.
    pub kept_bytes: f64,
    /// The same on the host.
    pub offloaded_bytes: f64,
    /// The largest need of one layer's backward pass.
    pub working_bytes: f64,
    /// The trained parameters of the layer that has most.
    pub largest_layer: f64,
    /// The same with one of its experts.
    pub largest_shapes: f64,
    /// All the weights of the largest layer, as they are gathered.
    pub largest_bytes: f64,
}

impl BlockCost {
    /// `count` such parts in a row.
    #[inline]
    pub fn times(&self, count: f64) -> Self {
        if count == 0.0 {
            return Self::default();
        }
        let TimeBreakdown { forward_s, compute_s, recompute_s, launch_s, tp_s, cp_s, ep_s } = self.time;
        let [forward_s, compute_s, recompute_s, launch_s, tp_s, cp_s, ep_s] =
            [forward_s, compute_s, recompute_s, launch_s, tp_s, cp_s, ep_s].map(|seconds| seconds * count);
        Self {
            time: TimeBreakdown { forward_s, compute_s, recompute_s, launch_s, tp_s, cp_s, ep_s },
            units: self.units * count,
            held: self.held.times(count),
            vocab_parameters: self.vocab_parameters * count,
            kept_bytes: self.kept_bytes * count,
            offloaded_bytes: self.offloaded_bytes * count,
            ..*self
        }
    }

    /// Whether it keeps less than `other` for the backward pass.
    pub fn keeps_less_than(&self, other: &Self) -> bool {
        self.kept_bytes < other.kept_bytes || self.offloaded_bytes < other.offloaded_bytes
    }

    fn computing(passes: FwdBwd) -> Self {
        Self {
            time: TimeBreakdown {
                forward_s: passes.forward,
                compute_s: passes.total(),
                ..TimeBreakdown::default()
            },
            ..Self::default()
        }
    }
}

impl AddAssign for BlockCost {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        let (time, more) = (&mut self.time, other.time);
        time.forward_s += more.forward_s;
        time.compute_s += more.compute_s;
        time.recompute_s += more.recompute_s;
        time.launch_s += more.launch_s;
        time.tp_s += more.tp_s;
        time.cp_s += more.cp_s;
        time.ep_s += more.ep_s;
        self.units += other.units;
        self.held = self.held + other.held;
        self.vocab_parameters += other.vocab_parameters;
        self.kept_bytes += other.kept_bytes;
        self.offloaded_bytes += other.offloaded_bytes;
        // `f64::max` looks for NaN, which is several times the work in the search's innermost loop.
        let larger = |a: f64, b: f64| if a > b { a } else { b };
        self.working_bytes = larger(self.working_bytes, other.working_bytes);
        self.largest_layer = larger(self.largest_layer, other.largest_layer);
        self.largest_shapes = larger(self.largest_shapes, other.largest_shapes);
        self.largest_bytes = larger(self.largest_bytes, other.largest_bytes);
    }
}

/// A part under each kind of recomputation.
#[derive(Clone, Copy, Debug, Default)]
pub struct ByRecompute {
    costs: [BlockCost; 3],
    /// Under a V, which recomputes nothing.
    pub deferred: Deferred,
}

impl ByRecompute {
    fn new(part: impl Fn(Recompute) -> BlockCost) -> Self {
        Self { costs: Recompute::ALL.map(part), deferred: Deferred::default() }
    }

    fn layer(shape: &LocalShape, layer: &Block) -> Self {
        let (adapters, held) = (AdapterCost::new(shape, layer), Weights::layer(shape, layer));
        let (time, memory) =
            (LayerTime::new(shape, layer, &adapters), LayerMemory::new(shape, layer, &adapters));
        let expert = layer.route.map_or(0.0, |route| held.experts / (route.experts as f64 / shape.ep));
        let bytes = if shape.splits_backward { output_gradient_bytes(shape, layer) } else { 0.0 };
        let costs = Recompute::ALL.map(|recompute| BlockCost {
            time: time.time(recompute),
            units: 1.0,
            held,
            vocab_parameters: 0.0,
            kept_bytes: memory.kept_bytes(recompute),
            offloaded_bytes: memory.offloaded_bytes(recompute),
            working_bytes: memory.working_bytes(recompute),
            largest_layer: held.trained(),
            largest_shapes: held.dense + expert,
            largest_bytes: held.trained() * shape.job.runtime.element_bytes() + held.frozen_bytes(),
        });
        Self { costs, deferred: Deferred { seconds: time.weights_s, bytes } }
    }
}

impl std::ops::Index<Recompute> for ByRecompute {
    type Output = BlockCost;
    fn index(&self, recompute: Recompute) -> &BlockCost {
        &self.costs[recompute as usize]
    }
}

/// What a split backward pass leaves to the pass that makes the weights' gradients.
#[derive(Clone, Copy, Debug, Default)]
pub struct Deferred {
    pub seconds: f64,
    /// Held between the two, beside all that the forward pass kept.
    pub bytes: f64,
}

/// Every part of a model, for one choice of tensor, context and expert parallelism and micro-batch.
#[derive(Clone, Debug)]
pub struct BlockCosts {
    /// One for each kind of layer.
    pub layers: Vec<ByRecompute>,
    /// The embedding, and the vision tower.
    pub front: ByRecompute,
    /// Multi-token prediction, the head and the loss.
    pub back: ByRecompute,
    /// This GPU's part of the head's matrix, without its work.
    pub head: BlockCost,
    /// The same for the token embedding.
    pub embedding: BlockCost,
    /// Logits kept for each micro-batch between its loss and its backward pass.
    pub logits_kept_bytes: f64,
    /// What the loss needs on top while it runs.
    pub loss_working_bytes: f64,
    /// The activation that one stage sends to the next.
    pub boundary_bytes: f64,
}

impl BlockCosts {
    pub fn new(job: &Job, degrees: &Degrees) -> Self {
        Self::with(job, degrees, job.speedups(degrees))
    }

    /// The same with the most that any pipeline or recomputation leaves of the speedups.
    pub fn at_best(job: &Job, degrees: &Degrees) -> Self {
        Self::with(job, degrees, job.best_speedups(degrees))
    }

    fn with(job: &Job, degrees: &Degrees, speedups: Speedups) -> Self {
        let [mean, most] = job.micro_batch_rows(degrees);
        let mut costs = Self::of_shape(&LocalShape::of_rows(job, degrees, speedups, most), degrees);
        if mean != most {
            // A micro-batch takes the time of the mean one, and must have room for the largest.
            let usual = Self::of_shape(&LocalShape::of_rows(job, degrees, speedups, mean), degrees);
            let parts = costs.layers.iter_mut().chain([&mut costs.front, &mut costs.back]);
            for (part, usual) in parts.zip(usual.layers.iter().chain([&usual.front, &usual.back])) {
                part.costs.iter_mut().zip(usual.costs).for_each(|(own, usual)| own.time = usual.time);
            }
        }
        costs
    }

    fn of_shape(&shape: &LocalShape, degrees: &Degrees) -> Self {
        let (job, model) = (shape.job, &shape.job.model);
        let costed =
            |(kind, layer)| ByRecompute::layer(&LocalShape { role: job.role_of(kind), ..shape }, layer);
        let layers: Vec<_> = model.layer_kinds.iter().enumerate().map(costed).collect();
        let vocab = model.vocab.next_multiple_of(job.constraints.vocab_multiple * degrees.tp);
        let head = Matrix { rows: model.hidden, columns: vocab, split: Split::Columns };
        let [embedding, head_matrix] = [true, model.tied].map(|is_embedding| BlockCost {
            held: Weights::vocabulary(job, LocalShape::part(head, shape.tp), is_embedding),
            vocab_parameters: head.size() as f64 / shape.tp,
            ..BlockCost::default()
        });
        let logits = logits(&shape, head);
        let (kept, peak) = loss_bytes(&shape, head);
        // Gathered logits arrive as a list of pieces, which is then joined.
        let peak = peak
            + if job.runtime.gathers_logits && degrees.tp > 1 {
                2.0 * job.runtime.element_bytes()
            } else {
                0.0
            };
        let boundary_tokens =
            if job.runtime.scatters_messages { shape.tokens / shape.tp } else { shape.stream_tokens };
        let (depths, last) = (job.mtp_layers(degrees) as f64, model.layer_order[model.layer_order.len() - 1]);
        let own_block: Vec<_> = model.mtp_block.iter().map(|layer| costed((last, layer))).collect();
        let mtp_block = if own_block.is_empty() { &layers[last..=last] } else { &own_block };
        let stream_width = model.layer_kinds[last].stream_width as f64;
        Self {
            front: front(&shape, &embedding),
            back: back(&shape, head, &head_matrix, mtp_block, depths),
            layers,
            head: head_matrix,
            embedding,
            logits_kept_bytes: logits * kept * (1.0 + depths),
            loss_working_bytes: logits * (peak - kept),
            boundary_bytes: boundary_tokens * stream_width * job.runtime.element_bytes(),
        }
    }
}

/// The logits that one GPU computes the loss of.
fn logits(shape: &LocalShape, head: Matrix) -> f64 {
    shape.tokens * head.columns as f64 / if shape.job.runtime.gathers_logits { 1.0 } else { shape.tp }
}

/// The pieces of the sequence that the head and the loss take in turn. Liger Kernel's each have as many logits as the
/// whole has hidden values.
fn loss_pieces(shape: &LocalShape, head: Matrix) -> f64 {
    match shape.job.runtime.loss {
        Loss::Chunked if shape.job.runtime.fuses_linear_loss => {
            (head.columns.div_ceil(head.rows) as f64).min(shape.tokens)
        }
        Loss::Chunked if shape.job.runtime.tiles_loss => (shape.tokens / LOSS_TILE.0).ceil(),
        Loss::Chunked => LOSS_CHUNKS,
        _ => 1.0,
    }
}

/// Bytes for each logit: kept until the backward pass, and at the peak.
fn loss_bytes(shape: &LocalShape, head: Matrix) -> (f64, f64) {
    let (runtime, element) = (&shape.job.runtime, shape.job.runtime.element_bytes());
    // In fp32 the log-softmax, its gradient and the gradient that comes out of it. The `Trainer` has freed the logits.
    let plain = 12.0 + if runtime.fuses_linear_loss { 0.0 } else { element };
    match runtime.loss {
        Loss::Plain => (4.0, plain),
        Loss::Fused if runtime.upcasts_logits => (4.0, 4.0 + element),
        Loss::Fused => (element, 2.0 * element),
        Loss::Chunked if runtime.fuses_linear_loss => (0.0, 2.0 * element / loss_pieces(shape, head)),
        Loss::Chunked if runtime.tiles_loss => {
            let tile = shape.tokens.min(LOSS_TILE.0) * (head.columns as f64).min(LOSS_TILE.1);
            (0.0, plain * (tile / logits(shape, head)).min(1.0))
        }
        Loss::Chunked => (0.0, plain / LOSS_CHUNKS),
    }
}

/// An embedding or a head, with the one gather or scatter that tensor parallelism adds in each direction.
fn vocab_matrix(shape: &LocalShape, matrix: &BlockCost, compute: FwdBwd) -> BlockCost {
    let traffic_s = shape.stream_gather_s();
    let mut part = BlockCost::computing(compute);
    part.time.forward_s += traffic_s;
    part.time.tp_s = 2.0 * traffic_s;
    BlockCost { units: 1.0, time: part.time, ..*matrix }
}

fn front(shape: &LocalShape, matrix: &BlockCost) -> ByRecompute {
    let (job, model, runtime) = (shape.job, &shape.job.model, &shape.job.runtime);
    // The backward pass writes a dense gradient and adds it to the accumulated one.
    let gradient_bytes = matrix.held.dense * 2.0 * (runtime.element_bytes() + runtime.gradient_bytes());
    let mut embedding = vocab_matrix(shape, matrix, FwdBwd::new(0.0, shape.rates.stream_s(gradient_bytes)));
    let tables = (model.learned_positions * model.hidden + model.lookup_parameters) as f64;
    embedding.held = embedding.held + Weights::vectors(job, tables, job.trains_embeddings());
    let Some(tower) = &model.vision else { return ByRecompute::new(|_| embedding) };

    let trained = job.vision_role() == Role::Trained;
    embedding.held = embedding.held + Weights::vectors(job, tower.other_parameters as f64, trained);
    let layer = ByRecompute::layer(&shape.for_images(tower.hidden), &tower.layer);
    ByRecompute::new(|recompute| {
        let mut part = layer[recompute].times(tower.depth as f64);
        if shape.job.image_patches == 0 {
            part.time = TimeBreakdown::default();
        }
        part += embedding;
        part
    })
}

fn back(
    shape: &LocalShape,
    head: Matrix,
    matrix: &BlockCost,
    mtp_block: &[ByRecompute],
    depths: f64,
) -> ByRecompute {
    let (job, model, runtime) = (shape.job, &shape.job.model, &shape.job.runtime);
    let trained = !runtime.tuning.adapts();
    let shape = &LocalShape { rates: shape.rates.without_fp8(), role: Role::trained_if(trained), ..*shape };
    let is_tiled = runtime.loss == Loss::Chunked && runtime.tiles_loss;
    let is_fused = runtime.loss == Loss::Fused || runtime.loss == Loss::Chunked && runtime.fuses_linear_loss;
    let traffic = if is_fused { FUSED_LOSS_TRAFFIC } else { PLAIN_LOSS_TRAFFIC };
    let (logits, (inputs, outputs)) = (logits(shape, head), LocalShape::part(head, shape.tp));
    // Each piece reads the matrix again, and adds to its gradient.
    let copies = loss_pieces(shape, head);
    let product = Gemm { tokens: shape.tokens, inputs, outputs, copies, trained: job.trains_head() };
    let products = shape.rates.linear(product);
    let FwdBwd { forward, backward } = products + traffic * shape.rates.stream_s(2.0 * logits);
    let compute = FwdBwd::new(runtime.post.forwards() * forward, backward + f64::from(is_tiled) * forward);
    let mut prediction = vocab_matrix(shape, matrix, compute);
    if runtime.gathers_logits {
        let gather_s = shape.tp_group.gather_s(logits * runtime.element_bytes());
        prediction.time.forward_s += gather_s;
        prediction.time.tp_s += gather_s;
    }
    prediction.kept_bytes = 2.0 * shape.stream() * runtime.element_bytes();

    // Each further prediction joins the hidden state with an embedding, runs its layers, and shares the head.
    let join = Matrix { rows: 2 * model.hidden, columns: model.hidden, split: Split::Columns };
    let mut further = BlockCost {
        units: 0.0,
        vocab_parameters: 0.0,
        held: Weights::matrix(job, LocalShape::part(join, shape.tp), trained),
        ..prediction
    };
    further +=
        BlockCost { kept_bytes: 2.0 * prediction.kept_bytes, ..BlockCost::computing(linear(shape, join)) };
    prediction.held = prediction.held + Weights::vectors(job, model.other_parameters as f64, trained);
    let costs = Recompute::ALL.map(|recompute| {
        let mut part = further;
        for layer in mtp_block {
            part += layer[recompute];
        }
        part = part.times(depths);
        part += prediction;
        part
    });
    ByRecompute { costs, deferred: Deferred { seconds: products.backward - products.forward, bytes: 0.0 } }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{BlockCost, BlockCosts};
    use crate::random::tests::seeded;
    use crate::training::cost::totals::trainable_parameters;
    use crate::training::fixtures::{job, tuned, tunings};
    use crate::training::spec::layout::{Degrees, Recompute};

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn one_gpu_holds_the_trained_parameters_and_recomputing_trades_time_for_memory(
            tuning in tunings(), [sparse, tied, stops_early] in any::<[bool; 3]>(),
        ) {
            let mut job = tuned(job(1, sparse), tuning);
            (job.model.tied, job.runtime.stops_recompute_early) = (tied, stops_early);
            let parts = BlockCosts::new(&job, &Degrees::SINGLE);
            let mut whole = parts.head.times(-f64::from(tied));
            let layers = job.model.layer_order.iter().map(|&kind| &parts.layers[kind]);
            for part in layers.chain([&parts.front, &parts.back]) {
                let [spared, selective, full]: [BlockCost; 3] = Recompute::ALL.map(|kind| part[kind]);
                for redone in [selective, full] {
                    prop_assert!((0.0..=spared.kept_bytes).contains(&redone.kept_bytes));
                    prop_assert!(redone.time.total_s() >= spared.time.total_s());
                    prop_assert!(redone.working_bytes >= spared.working_bytes);
                }
                whole += spared;
            }
            prop_assert_eq!(whole.held.trained() as u64, trainable_parameters(&job));
        }
    }
}
