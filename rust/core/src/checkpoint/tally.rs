//! The sizes of a checkpoint's parts, summed over its files.

use std::collections::{BTreeMap, HashSet};
use std::hash::{DefaultHasher, Hasher};

use serde::Serialize;

use super::names::{Part, Role, cached_projection, role};
use super::{HeaderError, Tensor, at_most};

pub const MAX_LAYERS: u64 = 4096;
const MAX_EXPERTS: u64 = 1 << 16;
/// No other sum is larger than the total, so none can overflow.
const MAX_BYTES: u64 = (1 << 60) - 1;

/// Tensors that have been counted so far.
#[derive(Debug, Default)]
pub struct Tally {
    sizes: Sizes,
    layers: Vec<Layer>,
    /// Digests of names, which spare a copy of each. Among a million, two collide once in 37 million checkpoints.
    seen: HashSet<u64>,
}

#[derive(Clone, Debug, Default)]
struct Layer {
    sizes: LayerSizes,
    expert_bytes: BTreeMap<u64, u64>,
}

/// Bytes by what they are for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Sizes {
    /// Tensors that were counted.
    pub tensors: u64,
    /// Tensors that were not, because an earlier one had the same name.
    pub repeated_tensors: u64,
    /// All counted bytes.
    pub total_bytes: u64,
    /// The token embedding.
    pub token_bytes: u64,
    /// Other input tables.
    pub input_bytes: u64,
    /// Tables of n-grams, or of rows for each layer.
    pub lookup_bytes: u64,
    /// The output head's matrix.
    pub head_bytes: u64,
    /// The last norm and the head's bias.
    pub beside_head_bytes: u64,
    /// What is not used to decode text.
    pub unused_bytes: u64,
    /// The rest of what is outside the layers.
    pub other_bytes: u64,
    /// Every layer up to the last that has a tensor.
    pub layers: Vec<LayerSizes>,
    /// All counted bytes, by element type.
    pub bytes_by_type: BTreeMap<String, u64>,
}

/// The bytes of one layer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct LayerSizes {
    /// All but the routed experts.
    pub dense_bytes: u64,
    /// Experts that have tensors of their own.
    pub separate_experts: u64,
    /// The sum of their sizes.
    pub separate_bytes: u64,
    /// The median of their sizes.
    pub median_bytes: u64,
    /// Tensors that hold all experts.
    pub stacked_bytes: u64,
    /// How many experts the shapes of those show; 0 if they are flattened.
    pub stacked_experts: u64,
    /// The outputs of its key and of its value projection; 0 where it has no such matrix.
    pub cached_rows: [u64; 2],
}

impl Tally {
    pub(super) fn add(&mut self, tensor: &Tensor) -> Result<(), HeaderError> {
        let mut digest = DefaultHasher::new();
        digest.write(tensor.name.as_bytes());
        let (sizes, bytes) = (&mut self.sizes, tensor.bytes);
        if !self.seen.insert(digest.finish()) {
            sizes.repeated_tensors += 1;
            return Ok(());
        }
        sizes.total_bytes = at_most(sizes.total_bytes.saturating_add(bytes), MAX_BYTES, "the model's bytes")?;
        sizes.tensors += 1;
        match sizes.bytes_by_type.get_mut(&*tensor.dtype) {
            Some(sum) => *sum += bytes,
            None => drop(sizes.bytes_by_type.insert(tensor.dtype.to_string(), bytes)),
        }
        match role(&tensor.name) {
            Role::Tokens => sizes.token_bytes += bytes,
            Role::Input => sizes.input_bytes += bytes,
            Role::Lookup => sizes.lookup_bytes += bytes,
            Role::Head => sizes.head_bytes += bytes,
            Role::BesideHead => sizes.beside_head_bytes += bytes,
            Role::Unused => sizes.unused_bytes += bytes,
            Role::Other => sizes.other_bytes += bytes,
            Role::Layer(index, part) => {
                let index = at_most(index, MAX_LAYERS - 1, "the number of a layer")? as usize;
                if index >= self.layers.len() {
                    self.layers.resize_with(index + 1, Layer::default);
                }
                self.layers[index].add(part, tensor)?;
            }
        }
        Ok(())
    }

    /// The sums so far.
    pub fn sizes(&self) -> Sizes {
        Sizes { layers: self.layers.iter().map(Layer::sizes).collect(), ..self.sizes.clone() }
    }
}

impl Layer {
    fn add(&mut self, part: Part, tensor: &Tensor) -> Result<(), HeaderError> {
        match part {
            Part::Dense => {
                self.sizes.dense_bytes += tensor.bytes;
                if let Some(which) = cached_projection(&tensor.name) {
                    self.sizes.cached_rows[which] = self.sizes.cached_rows[which].max(tensor.rows);
                }
            }
            Part::Expert(expert) => {
                let expert = at_most(expert, MAX_EXPERTS - 1, "the number of an expert")?;
                *self.expert_bytes.entry(expert).or_default() += tensor.bytes;
            }
            Part::Stacked => {
                let experts = at_most(tensor.stack, MAX_EXPERTS, "the experts of a layer")?;
                self.sizes.stacked_bytes += tensor.bytes;
                self.sizes.stacked_experts = self.sizes.stacked_experts.max(experts);
            }
        }
        Ok(())
    }

    fn sizes(&self) -> LayerSizes {
        let mut experts: Vec<u64> = self.expert_bytes.values().copied().collect();
        experts.sort_unstable();
        let median_bytes = match experts.len() {
            0 => 0,
            count => experts[(count - 1) / 2].midpoint(experts[count / 2]),
        };
        LayerSizes {
            separate_experts: experts.len() as u64,
            separate_bytes: experts.iter().sum(),
            median_bytes,
            ..self.sizes
        }
    }
}
