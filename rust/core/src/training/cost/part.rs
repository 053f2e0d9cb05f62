//! What a part of the model costs one GPU: a layer, an end of the model, or any run of them.

use std::ops::AddAssign;

use super::adapters::Further;
use super::held::Held;
use super::kernels::Passes;
use super::layer_memory::LayerMemory;
use super::layer_time::{LayerTime, linear};
use super::slice::Slice;
use crate::model::{Layer, Matrix, Split};
use crate::training::job::Job;
use crate::training::layout::{Degrees, Recompute};
use crate::training::recipe::Loss;
use crate::training::tuning::Role;

/// Pieces of a chunked loss, as in torchtitan's recipes.
const LOSS_CHUNKS: f64 = 8.0;
/// Reads and writes of the logits, in 16-bit elements: five fp32 kernels, or one fused kernel.
const PLAIN_LOSS_TRAFFIC: Passes = Passes::new(9.0, 11.0);
const FUSED_LOSS_TRAFFIC: Passes = Passes::new(3.0, 2.0);

/// Seconds for one micro-batch, forward and backward together. Traffic counts only where it is exposed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Busy {
    /// The part of the total that is the forward pass.
    pub forward_s: f64,
    pub compute_s: f64,
    pub recompute_s: f64,
    pub launch_s: f64,
    pub tp_s: f64,
    pub cp_s: f64,
    pub ep_s: f64,
}

impl Busy {
    pub fn total_s(&self) -> f64 {
        self.compute_s + self.recompute_s + self.launch_s + self.tp_s + self.cp_s + self.ep_s
    }

    pub fn passes(&self) -> Passes {
        Passes::new(self.forward_s, self.total_s() - self.forward_s)
    }
}

/// The cost of a part on one GPU. Parts add up, except for what only one of them needs at a time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Part {
    pub busy: Busy,
    /// Layers and ends: the units in which weights are gathered and gradients reduced.
    pub units: f64,
    pub held: Held,
    /// Parameters of the embedding and the head, trained or not.
    pub vocab_parameters: f64,
    /// Activations kept for each micro-batch in flight.
    pub kept_bytes: f64,
    /// The largest need of one layer's backward pass.
    pub working_bytes: f64,
    /// The trained parameters of the layer that has most.
    pub largest_layer: f64,
    /// The same with one of its experts.
    pub largest_shapes: f64,
    /// All the weights of the largest layer, as they are gathered.
    pub largest_bytes: f64,
}

impl Part {
    /// `count` such parts in a row.
    #[inline]
    pub fn times(&self, count: f64) -> Self {
        if count == 0.0 {
            return Self::default();
        }
        let Busy { forward_s, compute_s, recompute_s, launch_s, tp_s, cp_s, ep_s } = self.busy;
        let [forward_s, compute_s, recompute_s, launch_s, tp_s, cp_s, ep_s] =
            [forward_s, compute_s, recompute_s, launch_s, tp_s, cp_s, ep_s].map(|seconds| seconds * count);
        Self {
            busy: Busy { forward_s, compute_s, recompute_s, launch_s, tp_s, cp_s, ep_s },
            units: self.units * count,
            held: self.held.times(count),
            vocab_parameters: self.vocab_parameters * count,
            kept_bytes: self.kept_bytes * count,
            ..*self
        }
    }

    fn computing(passes: Passes) -> Self {
        Self {
            busy: Busy { forward_s: passes.forward, compute_s: passes.total(), ..Busy::default() },
            ..Self::default()
        }
    }
}

impl AddAssign for Part {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        let (busy, more) = (&mut self.busy, other.busy);
        busy.forward_s += more.forward_s;
        busy.compute_s += more.compute_s;
        busy.recompute_s += more.recompute_s;
        busy.launch_s += more.launch_s;
        busy.tp_s += more.tp_s;
        busy.cp_s += more.cp_s;
        busy.ep_s += more.ep_s;
        self.units += other.units;
        self.held = self.held + other.held;
        self.vocab_parameters += other.vocab_parameters;
        self.kept_bytes += other.kept_bytes;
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
pub struct ByRecompute([Part; 3]);

impl ByRecompute {
    fn new(part: impl Fn(Recompute) -> Part) -> Self {
        Self(Recompute::ALL.map(part))
    }

    fn layer(slice: &Slice, layer: &Layer) -> Self {
        let (further, held) = (Further::new(slice, layer), Held::layer(slice, layer));
        let (time, memory) =
            (LayerTime::new(slice, layer, &further), LayerMemory::new(slice, layer, &further));
        let expert = layer.experts.map_or(0.0, |experts| held.experts / (experts.count as f64 / slice.ep));
        Self::new(|recompute| Part {
            busy: time.busy(recompute),
            units: 1.0,
            held,
            vocab_parameters: 0.0,
            kept_bytes: memory.kept_bytes(recompute),
            working_bytes: memory.working_bytes(recompute),
            largest_layer: held.trained(),
            largest_shapes: held.dense + expert,
            largest_bytes: held.trained() * slice.job.recipe.element_bytes() + held.frozen_bytes(),
        })
    }
}

impl std::ops::Index<Recompute> for ByRecompute {
    type Output = Part;
    fn index(&self, recompute: Recompute) -> &Part {
        &self.0[recompute as usize]
    }
}

/// Every part of a model, for one choice of tensor, context and expert parallelism and micro-batch.
#[derive(Clone, Debug)]
pub struct Parts {
    /// One for each kind of layer.
    pub layers: Vec<ByRecompute>,
    /// The embedding, and the vision tower.
    pub front: ByRecompute,
    /// Multi-token prediction, the head and the loss.
    pub back: ByRecompute,
    /// This GPU's part of the head's matrix, without its work.
    pub head: Part,
    /// The same for the token embedding.
    pub embedding: Part,
    /// Logits kept for each micro-batch between its loss and its backward pass.
    pub logits_kept_bytes: f64,
    /// What the loss needs on top while it runs.
    pub loss_working_bytes: f64,
    /// The activation that one stage sends to the next.
    pub boundary_bytes: f64,
}

impl Parts {
    pub fn new(job: &Job, degrees: &Degrees) -> Self {
        let (model, slice) = (&job.model, Slice::new(job, degrees));
        let priced = |(kind, layer)| ByRecompute::layer(&Slice { role: job.role_of(kind), ..slice }, layer);
        let layers: Vec<_> = model.layer_kinds.iter().enumerate().map(priced).collect();
        let vocab = model.vocab.next_multiple_of(job.rules.vocab_multiple * degrees.tp);
        let head = Matrix { rows: model.hidden, columns: vocab, split: Split::Columns };
        let [embedding, head_matrix] = [true, model.tied].map(|is_embedding| Part {
            held: Held::vocabulary(job, Slice::part(head, slice.tp), is_embedding),
            vocab_parameters: head.size() as f64 / slice.tp,
            ..Part::default()
        });
        let logits = logits(&slice, head);
        let (kept, peak) = loss_bytes(job);
        // Gathered logits arrive as a list of pieces, which is then joined.
        let peak = peak
            + if job.recipe.gathers_logits && degrees.tp > 1 {
                2.0 * job.recipe.element_bytes()
            } else {
                0.0
            };
        let boundary_tokens =
            if job.recipe.scatters_messages { slice.tokens / slice.tp } else { slice.stream_tokens };
        let (depths, last_layer) =
            (job.mtp_layers(degrees) as f64, &layers[model.layer_order[model.layer_order.len() - 1]]);
        Self {
            front: front(&slice, &embedding),
            back: back(&slice, head, &head_matrix, last_layer, depths),
            layers,
            head: head_matrix,
            embedding,
            logits_kept_bytes: logits * kept * (1.0 + depths),
            loss_working_bytes: logits * (peak - kept),
            boundary_bytes: boundary_tokens * model.hidden as f64 * job.recipe.element_bytes(),
        }
    }
}

/// The logits that one GPU computes the loss of.
fn logits(slice: &Slice, head: Matrix) -> f64 {
    slice.tokens * head.columns as f64 / if slice.job.recipe.gathers_logits { 1.0 } else { slice.tp }
}

/// Bytes for each logit: kept until the backward pass, and at the peak.
fn loss_bytes(job: &Job) -> (f64, f64) {
    let element = job.recipe.element_bytes();
    // The logits, and in fp32 their log-softmax, its gradient and the gradient that comes out of it.
    let plain = element + 12.0;
    match job.recipe.loss {
        Loss::Plain => (4.0, plain),
        Loss::Fused if job.recipe.upcasts_logits => (4.0, 4.0 + element),
        Loss::Fused => (element, 2.0 * element),
        Loss::Chunked => (0.0, plain / LOSS_CHUNKS),
    }
}

/// An embedding or a head, with the one gather or scatter that tensor parallelism adds in each direction.
fn vocab_matrix(slice: &Slice, matrix: &Part, compute: Passes) -> Part {
    let traffic_s = slice.stream_gather_s();
    let mut part = Part::computing(compute);
    part.busy.forward_s += traffic_s;
    part.busy.tp_s = 2.0 * traffic_s;
    Part { units: 1.0, busy: part.busy, ..*matrix }
}

fn front(slice: &Slice, matrix: &Part) -> ByRecompute {
    let (job, model, recipe) = (slice.job, &slice.job.model, &slice.job.recipe);
    // The backward pass writes a dense gradient and adds it to the accumulated one.
    let gradient_bytes = matrix.held.dense * 2.0 * (recipe.element_bytes() + recipe.gradient_bytes());
    let mut embedding = vocab_matrix(slice, matrix, Passes::new(0.0, slice.rates.stream_s(gradient_bytes)));
    let positions = (model.learned_positions * model.hidden) as f64;
    embedding.held = embedding.held + Held::vectors(job, positions, job.trains_embeddings());
    let Some(tower) = model.vision else { return ByRecompute([embedding; 3]) };

    let trained = job.vision_role() == Role::Trained;
    embedding.held = embedding.held + Held::vectors(job, tower.other_parameters as f64, trained);
    let layer = ByRecompute::layer(&slice.for_images(tower.hidden), &tower.layer);
    ByRecompute::new(|recompute| {
        let mut part = layer[recompute].times(tower.depth as f64);
        if slice.job.image_patches == 0 {
            part.busy = Busy::default();
        }
        part += embedding;
        part
    })
}

fn back(slice: &Slice, head: Matrix, matrix: &Part, last_layer: &ByRecompute, depths: f64) -> ByRecompute {
    let (job, model, recipe) = (slice.job, &slice.job.model, &slice.job.recipe);
    let trained = !recipe.tuning.adapts();
    let slice = &Slice { rates: slice.rates.without_fp8(), role: Role::trained_if(trained), ..*slice };
    let at_the_head = &Slice { role: Role::trained_if(job.trains_head()), ..*slice };
    let traffic = if recipe.loss == Loss::Fused { FUSED_LOSS_TRAFFIC } else { PLAIN_LOSS_TRAFFIC };
    let logits = logits(slice, head);
    let compute = linear(at_the_head, head) + traffic * slice.rates.stream_s(2.0 * logits);
    let mut prediction = vocab_matrix(slice, matrix, compute);
    if recipe.gathers_logits {
        let gather_s = slice.tp_group.gather_s(logits * recipe.element_bytes());
        prediction.busy.forward_s += gather_s;
        prediction.busy.tp_s += gather_s;
    }
    prediction.kept_bytes = 2.0 * slice.stream() * recipe.element_bytes();

    // Each further prediction joins the hidden state with an embedding, runs a layer, and shares the head.
    let join = Matrix { rows: 2 * model.hidden, columns: model.hidden, split: Split::Columns };
    let mut further = Part {
        units: 0.0,
        vocab_parameters: 0.0,
        held: Held::matrix(job, Slice::part(join, slice.tp), trained),
        ..prediction
    };
    further += Part { kept_bytes: 2.0 * prediction.kept_bytes, ..Part::computing(linear(slice, join)) };
    prediction.held = prediction.held + Held::vectors(job, model.other_parameters as f64, trained);
    ByRecompute::new(|recompute| {
        let mut part = last_layer[recompute];
        part += further;
        part = part.times(depths);
        part += prediction;
        part
    })
}
