//! Where an engine puts all that must be in memory, and the room that this leaves for experts.

use serde::Serialize;

/// What one GPU, or the host, holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Holding {
    /// The most that it may hold.
    pub budget_bytes: u64,
    /// Kept free on a GPU, outside the budget. On the host, the engine's own needs, inside it.
    pub reserve_bytes: u64,
    /// Weights that every token reads.
    pub dense_bytes: u64,
    /// Routed experts.
    pub expert_bytes: u64,
    /// Second copies of weights that are counted elsewhere.
    pub copy_bytes: u64,
    /// The KV cache and recurrent state.
    pub kv_bytes: u64,
}

impl Holding {
    pub(super) fn held_bytes(&self) -> u64 {
        self.dense_bytes + self.expert_bytes + self.copy_bytes + self.kv_bytes
    }

    pub(super) fn room_bytes(&self) -> u64 {
        self.budget_bytes.saturating_sub(self.held_bytes())
    }
}

/// How the GPUs are used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Way {
    /// Dense weights first, and experts in the room that is left.
    DenseFirst,
    /// The engine's plain way, as a baseline: experts alone for colibri, and whole layers for llama.cpp.
    Plain,
    /// Not at all. A GPU that shares the RAM takes its reserve from it, and may reach only a part of it.
    HostOnly,
}

/// A placement but for the experts that are placed one by one.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Frame {
    /// In the order of the machine's.
    pub gpus: Vec<Holding>,
    /// With unified memory, its budget is what the GPU leaves of the pool.
    pub host: Holding,
    /// For each layer and then the head, the GPU that runs its dense part.
    pub runs_on: Vec<Option<usize>>,
    /// From this layer on, a layer on a GPU has all its experts there.
    pub first_whole_layer: usize,
    /// The room on the GPUs for single experts of the layers before it.
    pub hot_room_bytes: u64,
}

impl Frame {
    /// What the host needs before any expert.
    pub(super) fn host_needs_bytes(&self) -> u64 {
        self.host.held_bytes() + self.host.reserve_bytes
    }

    pub(super) fn fits(&self) -> bool {
        self.host_needs_bytes() <= self.host.budget_bytes
    }

    /// Whether the settings that give `other` also give this.
    pub(super) fn is_placed_as(&self, other: &Frame) -> bool {
        self.runs_on == other.runs_on && self.first_whole_layer == other.first_whole_layer
    }

    /// The room for experts in RAM.
    pub(super) fn warm_room_bytes(&self) -> u64 {
        self.host.budget_bytes.saturating_sub(self.host_needs_bytes())
    }

    /// The GPU that holds all of a layer's experts.
    pub(super) fn holder(&self, layer: usize) -> Option<usize> {
        self.runs_on[layer].filter(|_| layer >= self.first_whole_layer)
    }
}
