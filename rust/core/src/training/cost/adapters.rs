//! What adapters and a quantized base add to a layer, for one micro-batch.

use super::kernels::FwdBwd;
use super::local_shape::LocalShape;
use crate::model::{Block, Matrix};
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
    pub fn new(shape: &LocalShape, layer: &Block) -> Self {
        let mut cost = Self::default();
        for linear in layer.linears().filter(|_| shape.role != Role::Trained) {
            if linear.route.is_some() {
                let (ways, copies) = shape.ways_and_copies(linear);
                shape.adapters(linear).for_each(|adapter| cost.add_merged(shape, copies / ways, adapter));
            } else {
                cost.add_unpacking(shape, linear.matrix);
                shape.adapters(linear).for_each(|adapter| cost.add_beside(shape, adapter));
            }
        }
        cost
    }

    /// A quantized matrix is written out in the working format before a product reads it.
    fn add_unpacking(&mut self, shape: &LocalShape, matrix: Matrix) {
        let element = shape.job.runtime.element_bytes();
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
        self.compute += bytes * shape.rates.stream_s(1.0);
        self.launches += launches;
        self.working_bytes = self.working_bytes.max(weights * element);
    }

    fn add_beside(&mut self, shape: &LocalShape, Adapter { matrix, rank }: Adapter) {
        let ((inputs, outputs), rank) = (LocalShape::part(matrix, shape.tp), rank as f64);
        let tokens = shape.tokens_through(matrix);
        let traffic = (ADAPTER_INPUT_TRAFFIC * inputs + ADAPTER_OUTPUT_TRAFFIC * outputs) * tokens;
        self.compute = self.compute
            + FwdBwd::new(1.0, 2.0) * shape.rates.arithmetic_s(tokens, rank * (inputs + outputs))
            + shape.rates.pointwise(traffic);
        self.launches += ADAPTER_LAUNCHES;
        self.kept_bytes += tokens * rank * shape.job.runtime.element_bytes();
    }

    /// PEFT adds the experts' adapters to a copy of their weights. That copy is kept, and gets a whole gradient.
    fn add_merged(&mut self, shape: &LocalShape, copies: f64, Adapter { matrix, rank }: Adapter) {
        let weights = copies * matrix.size() as f64;
        let bytes = weights * shape.job.runtime.element_bytes();
        self.compute = self.compute
            + FwdBwd::new(1.0, 2.0) * shape.rates.arithmetic_s(rank as f64, weights)
            + FwdBwd::new(2.0, 2.0) * shape.rates.stream_s(bytes);
        self.launches += ADAPTER_LAUNCHES;
        self.kept_bytes += bytes;
        self.working_bytes = self.working_bytes.max(bytes);
    }
}
