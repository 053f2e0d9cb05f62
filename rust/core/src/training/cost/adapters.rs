//! What adapters and a quantized base add to a layer, for one micro-batch.

use super::kernels::Passes;
use super::slice::Slice;
use crate::model::{Layer, Module, Split};
use crate::training::tuning::{Adapter, Base, Role};

/// Two products, a scaling and a sum.
const ADAPTER_LAUNCHES: f64 = 4.0;
/// Reads and writes of a module's input and output by those kernels, which are too thin for arithmetic to hide them.
const ADAPTER_INPUT_TRAFFIC: Passes = Passes::new(1.0, 5.0);
const ADAPTER_OUTPUT_TRAFFIC: Passes = Passes::new(6.0, 4.0);

/// The further costs of a layer that is not trained whole.
#[derive(Default)]
pub struct Further {
    pub compute: Passes,
    /// Operations that the host issues in each pass.
    pub launches: f64,
    /// Kept until the backward pass.
    pub kept_bytes: f64,
    /// Needed on top while it runs.
    pub working_bytes: f64,
}

impl Further {
    pub fn new(slice: &Slice, layer: &Layer) -> Self {
        let mut further = Self::default();
        if slice.role != Role::Trained {
            further.add_unpacking(slice, layer);
            for adapter in slice.adapters(layer) {
                if adapter.module.is_routed() {
                    further.add_merged(slice, layer, adapter);
                } else {
                    further.add_beside(slice, adapter);
                }
            }
        }
        further
    }

    /// A quantized matrix is written out in the working format before a product reads it.
    fn add_unpacking(&mut self, slice: &Slice, layer: &Layer) {
        let element = slice.job.recipe.element_bytes();
        for matrix in layer.matrices(slice.hidden) {
            let (inputs, outputs) = Slice::part(matrix, slice.tp);
            let weights = inputs * outputs;
            let (bytes, launches) = match slice.job.recipe.tuning.quantization {
                Base::Working => return,
                Base::Nf4 => (Passes::new(1.0, 1.0) * (weights * (0.5 + element)), 2.0),
                // Forward, the input is cast and quantized, and the 32-bit sums are scaled back. Backward, the
                // matrix is cast and then scaled.
                Base::Int8 => {
                    let activations = slice.tokens * (inputs * (element + 5.0) + outputs * 8.0);
                    (Passes::new(activations, weights * (1.0 + 3.0 * element)), 5.0)
                }
            };
            self.compute = self.compute + bytes * slice.rates.stream_s(1.0);
            self.launches += launches;
            self.working_bytes = self.working_bytes.max(weights * element);
        }
    }

    fn add_beside(&mut self, slice: &Slice, Adapter { matrix, rank, .. }: Adapter) {
        let ((inputs, outputs), rank) = (Slice::part(matrix, slice.tp), rank as f64);
        let tokens = if matrix.split == Split::Whole { slice.stream_tokens } else { slice.tokens };
        let traffic = (ADAPTER_INPUT_TRAFFIC * inputs + ADAPTER_OUTPUT_TRAFFIC * outputs) * tokens;
        self.compute = self.compute
            + Passes::new(1.0, 2.0) * slice.rates.arithmetic_s(tokens, rank * (inputs + outputs))
            + slice.rates.pointwise(traffic);
        self.launches += ADAPTER_LAUNCHES;
        self.kept_bytes += tokens * rank * slice.job.recipe.element_bytes();
    }

    /// PEFT adds the experts' adapters to a copy of their weights. That copy is kept, and gets a whole gradient.
    fn add_merged(&mut self, slice: &Slice, layer: &Layer, Adapter { matrix, rank, .. }: Adapter) {
        let local_experts = layer.experts.map_or(0.0, |experts| experts.count as f64 / slice.ep);
        let weights = local_experts * matrix.size() as f64 / slice.expert_tp;
        let bytes = weights * slice.job.recipe.element_bytes();
        self.compute = self.compute
            + Passes::new(1.0, 2.0) * slice.rates.arithmetic_s(rank as f64, weights)
            + Passes::new(2.0, 2.0) * slice.rates.stream_s(bytes);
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
    pub fn new(slice: &Slice, layer: &Layer) -> Self {
        let all = f64::from(slice.role == Role::Trained);
        // An 8-bit product holds on to its input, though it never reads it again.
        let linear = all.max(f64::from(slice.job.recipe.tuning.quantization == Base::Int8));
        let mut kept =
            Self { attention: linear, mlp: linear, down: linear, experts_up: all, experts_down: all };
        if slice.role != Role::Adapted {
            return kept;
        }
        for adapter in slice.adapters(layer) {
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
