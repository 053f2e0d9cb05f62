//! What adapters and a quantized base add to a layer, for one micro-batch.

use super::kernels::FwdBwd;
use super::local_shape::LocalShape;
use crate::model::{Layer, Module, Split};
use crate::training::spec::tuning::{Adapter, Quantization, Role};

/// Two products, a scaling and a sum.
const ADAPTER_LAUNCHES: f64 = 4.0;
/// Reads and writes of a module's input and output by those kernels, which are too thin for arithmetic to hide them.
const ADAPTER_INPUT_TRAFFIC: FwdBwd = FwdBwd::new(1.0, 5.0);
const ADAPTER_OUTPUT_TRAFFIC: FwdBwd = FwdBwd::new(6.0, 4.0);

/// The further costs of a layer that is not trained whole.
#[derive(Default)]
pub struct AdapterCost {
    pub compute: FwdBwd,
    /// Operations that the host issues in each pass.
    pub launches: f64,
    /// Kept until the backward pass.
    pub kept_bytes: f64,
    /// Needed on top while it runs.
    pub working_bytes: f64,
}

impl AdapterCost {
    pub fn new(shape: &LocalShape, layer: &Layer) -> Self {
        let mut cost = Self::default();
        if shape.role != Role::Trained {
            cost.add_unpacking(shape, layer);
            for adapter in shape.adapters(layer) {
                if adapter.module.is_routed() {
                    cost.add_merged(shape, layer, adapter);
                } else {
                    cost.add_beside(shape, adapter);
                }
            }
        }
        cost
    }

    /// A quantized matrix is written out in the working format before a product reads it.
    fn add_unpacking(&mut self, shape: &LocalShape, layer: &Layer) {
        let element = shape.job.runtime.element_bytes();
        for matrix in layer.matrices(shape.hidden) {
            let (inputs, outputs) = LocalShape::part(matrix, shape.tp);
            let weights = inputs * outputs;
            let (bytes, launches) = match shape.job.runtime.tuning.quantization {
                Quantization::Working => return,
                Quantization::Nf4 => (FwdBwd::new(1.0, 1.0) * (weights * (0.5 + element)), 2.0),
                // Forward, the input is cast and quantized, and the 32-bit sums are scaled back. Backward, the
                // matrix is cast and then scaled.
                Quantization::Int8 => {
                    let activations = shape.tokens * (inputs * (element + 5.0) + outputs * 8.0);
                    (FwdBwd::new(activations, weights * (1.0 + 3.0 * element)), 5.0)
                }
            };
            self.compute = self.compute + bytes * shape.rates.stream_s(1.0);
            self.launches += launches;
            self.working_bytes = self.working_bytes.max(weights * element);
        }
    }

    fn add_beside(&mut self, shape: &LocalShape, Adapter { matrix, rank, .. }: Adapter) {
        let ((inputs, outputs), rank) = (LocalShape::part(matrix, shape.tp), rank as f64);
        let tokens = if matrix.split == Split::Whole { shape.stream_tokens } else { shape.tokens };
        let traffic = (ADAPTER_INPUT_TRAFFIC * inputs + ADAPTER_OUTPUT_TRAFFIC * outputs) * tokens;
        self.compute = self.compute
            + FwdBwd::new(1.0, 2.0) * shape.rates.arithmetic_s(tokens, rank * (inputs + outputs))
            + shape.rates.pointwise(traffic);
        self.launches += ADAPTER_LAUNCHES;
        self.kept_bytes += tokens * rank * shape.job.runtime.element_bytes();
    }

    /// PEFT adds the experts' adapters to a copy of their weights. That copy is kept, and gets a whole gradient.
    fn add_merged(&mut self, shape: &LocalShape, layer: &Layer, Adapter { matrix, rank, .. }: Adapter) {
        let local_experts = layer.experts.map_or(0.0, |experts| experts.count as f64 / shape.ep);
        let weights = local_experts * matrix.size() as f64 / shape.expert_tp;
        let bytes = weights * shape.job.runtime.element_bytes();
        self.compute = self.compute
            + FwdBwd::new(1.0, 2.0) * shape.rates.arithmetic_s(rank as f64, weights)
            + FwdBwd::new(2.0, 2.0) * shape.rates.stream_s(bytes);
        self.launches += ADAPTER_LAUNCHES;
        self.kept_bytes += bytes;
        self.working_bytes = self.working_bytes.max(bytes);
    }
}

/// Which inputs of a layer's products the backward pass reads: 1 or 0 for each. A frozen product needs none.
pub struct KeptInputs {
    pub attention: f64,
    pub mlp: f64,
    pub down: f64,
    pub experts_up: f64,
    pub experts_down: f64,
}

impl KeptInputs {
    pub fn new(shape: &LocalShape, layer: &Layer) -> Self {
        let all = f64::from(shape.role == Role::Trained);
        // An 8-bit product holds on to its input, though it never reads it again.
        let linear = all.max(f64::from(shape.job.runtime.tuning.quantization == Quantization::Int8));
        let mut kept =
            Self { attention: linear, mlp: linear, down: linear, experts_up: all, experts_down: all };
        if shape.role != Role::Adapted {
            return kept;
        }
        for adapter in shape.adapters(layer) {
            match adapter.module {
                Module::Query
                | Module::Key
                | Module::Value
                | Module::QueryKeyValue
                | Module::QueryDown
                | Module::KeyValueDown => kept.attention = 1.0,
                Module::Gate | Module::Up | Module::GateUp | Module::Router => kept.mlp = 1.0,
                Module::Down => kept.down = 1.0,
                Module::ExpertsUp => kept.experts_up = 1.0,
                Module::ExpertsDown => kept.experts_down = 1.0,
                // Attention keeps its own output, and the latents are counted whoever reads them.
                Module::Output | Module::QueryUp | Module::KeyValueUp => {}
            }
        }
        kept
    }
}
