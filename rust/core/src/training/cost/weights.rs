//! The parameters that one GPU holds of a part: those that are trained, and those that only take room.

use std::ops::Add;

use super::local_shape::LocalShape;
use crate::model::{Block, Linear};
use crate::training::spec::job::Job;
use crate::training::spec::tuning::{Optimizer, Quantization, Role, StatePrecision, Tuning};

/// One fp32 value of an optimizer's state.
const STATE_BYTES: f64 = 4.0;
/// For each weight: an 8-bit scale for every 64, and an fp32 scale for every 256 of those.
const NF4_SCALE_BYTES: f64 = (1.0 + 4.0 / 256.0) / 64.0;
const NF4_BYTES: f64 = 0.5 + NF4_SCALE_BYTES;
/// The share of a 4-bit matrix that lies outside its tensor, where sharding does not reach.
pub const NF4_SCALE_SHARE: f64 = NF4_SCALE_BYTES / NF4_BYTES;

/// Before any sharding by ZeRO.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Weights {
    /// Trained parameters that data and context parallelism replicate.
    pub dense: f64,
    /// Trained parameters of routed experts, which have fewer replicas.
    pub experts: f64,
    pub frozen_dense_bytes: f64,
    pub frozen_expert_bytes: f64,
    /// The optimizer's state beyond [`moment_bytes`] for each trained parameter.
    pub extra_moment_bytes: f64,
}

/// The optimizer's state for each weight of a layer's matrix.
pub fn moment_bytes(tuning: &Tuning) -> f64 {
    match tuning.optimizer {
        Optimizer::Adamw => 2.0 * state_bytes(tuning),
        // Each moment has a scale for every 256 values.
        Optimizer::Adamw8bit => 2.0 * (1.0 + STATE_BYTES / 256.0),
        Optimizer::Sgd | Optimizer::Muon => state_bytes(tuning),
        Optimizer::Adafactor => 0.0,
    }
}

fn state_bytes(tuning: &Tuning) -> f64 {
    if tuning.state_precision == StatePrecision::Bf16 { 2.0 } else { STATE_BYTES }
}

/// One frozen weight. Transformer Engine can hold those of a layer's matrices as it multiplies them.
fn frozen_bytes(job: &Job, is_layer_matrix: bool) -> f64 {
    let runtime = &job.runtime;
    if is_layer_matrix && runtime.transformer_engine && runtime.is_low_precision() {
        1.0
    } else if runtime.tuning.state_precision == StatePrecision::Fp32 {
        STATE_BYTES
    } else {
        runtime.element_bytes()
    }
}

impl Weights {
    /// Norm scales, biases and the like. No optimizer compresses their state.
    pub fn vectors(job: &Job, count: f64, trained: bool) -> Self {
        if !trained {
            return Self { frozen_dense_bytes: count * frozen_bytes(job, false), ..Self::default() };
        }
        let tuning = &job.runtime.tuning;
        let moments =
            if matches!(tuning.optimizer, Optimizer::Sgd | Optimizer::Adafactor) { 1.0 } else { 2.0 };
        let extra_moment_bytes = count * (moments * state_bytes(tuning) - moment_bytes(tuning));
        Self { dense: count, extra_moment_bytes, ..Self::default() }
    }

    /// A matrix of these widths in the working format.
    pub fn matrix(job: &Job, (inputs, outputs): (f64, f64), trained: bool) -> Self {
        let is_factored = trained && job.runtime.tuning.optimizer == Optimizer::Adafactor;
        let extra_moment_bytes = if is_factored { (inputs + outputs) * STATE_BYTES } else { 0.0 };
        Self { extra_moment_bytes, ..Self::vectors(job, inputs * outputs, trained) }
    }

    /// An embedding, or a head. Muon leaves both to Adam, and the `Trainer` keeps an embedding's moments in fp32.
    pub fn vocabulary(job: &Job, widths: (f64, f64), is_embedding: bool) -> Self {
        let trained = if is_embedding { job.trains_embeddings() } else { job.trains_head() };
        match (job.runtime.tuning.optimizer, is_embedding) {
            (Optimizer::Muon, _) | (Optimizer::Adamw8bit, true) => {
                Self::vectors(job, widths.0 * widths.1, trained)
            }
            _ => Self::matrix(job, widths, trained),
        }
    }

    /// A layer with its adapters.
    pub fn layer(shape: &LocalShape, layer: &Block) -> Self {
        let vectors = Self::vectors(shape.job, layer.vector_parameters as f64, shape.role == Role::Trained);
        layer.linears().fold(vectors, |sum, linear| sum + Self::linear(shape, linear))
    }

    fn linear(shape: &LocalShape, linear: &Linear) -> Self {
        let (job, trained, (ways, copies)) =
            (shape.job, shape.role == Role::Trained, shape.ways_and_copies(linear));
        let adapters = shape
            .adapters(linear)
            .map(|adapter| (LocalShape::part(adapter.matrix, ways), adapter.rank as f64));
        // Routed experts are one tensor and not linear modules, so bitsandbytes leaves them as they are.
        if linear.route.is_some() {
            let weights = (linear.matrix.size() + linear.expert_biases) as f64 / ways * copies;
            if trained {
                return Self { experts: weights, ..Self::default() };
            }
            let experts = adapters.map(|((inputs, outputs), rank)| copies * rank * (inputs + outputs)).sum();
            return Self {
                experts,
                frozen_expert_bytes: weights * frozen_bytes(job, true),
                ..Self::default()
            };
        }
        let widths @ (inputs, outputs) = LocalShape::part(linear.matrix, ways);
        let frozen = |frozen_dense_bytes| Self { frozen_dense_bytes, ..Self::default() };
        let stored = match job.runtime.tuning.quantization {
            Quantization::Working if trained => Self::matrix(job, widths, true),
            Quantization::Working => frozen(inputs * outputs * frozen_bytes(job, true)),
            Quantization::Int8 => frozen((inputs + 4.0) * outputs),
            Quantization::Nf4 => frozen(inputs * outputs * NF4_BYTES),
        };
        adapters.fold(stored, |sum, ((inputs, outputs), rank)| {
            sum + Self::matrix(job, (inputs, rank), true) + Self::matrix(job, (rank, outputs), true)
        })
    }

    pub fn trained(&self) -> f64 {
        self.dense + self.experts
    }

    pub fn frozen_bytes(&self) -> f64 {
        self.frozen_dense_bytes + self.frozen_expert_bytes
    }

    #[inline]
    pub fn times(&self, count: f64) -> Self {
        Self {
            dense: self.dense * count,
            experts: self.experts * count,
            frozen_dense_bytes: self.frozen_dense_bytes * count,
            frozen_expert_bytes: self.frozen_expert_bytes * count,
            extra_moment_bytes: self.extra_moment_bytes * count,
        }
    }
}

impl Add for Weights {
    type Output = Self;
    #[inline]
    fn add(self, other: Self) -> Self {
        Self {
            dense: self.dense + other.dense,
            experts: self.experts + other.experts,
            frozen_dense_bytes: self.frozen_dense_bytes + other.frozen_dense_bytes,
            frozen_expert_bytes: self.frozen_expert_bytes + other.frozen_expert_bytes,
            extra_moment_bytes: self.extra_moment_bytes + other.extra_moment_bytes,
        }
    }
}
