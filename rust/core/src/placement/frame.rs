//! Where an engine puts all that must be in memory, and the room that this leaves for experts.

use serde::Serialize;

use super::request::in_proportion;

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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Way {
    /// Dense weights first, and experts in the room that is left.
    #[default]
    DenseFirst,
    /// The engine's plain way, as a baseline: experts alone for colibri, and whole layers for llama.cpp.
    Plain,
    /// Not at all. The CPU may be faster, and a GPU that shares the RAM takes its reserve from it.
    HostOnly,
}

/// A placement but for the experts that are placed one by one.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Frame {
    pub way: Way,
    /// The GPUs that have room and are not used.
    pub idle_gpus: Vec<usize>,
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

    /// The room for experts in RAM.
    pub(super) fn warm_room_bytes(&self) -> u64 {
        self.host.budget_bytes.saturating_sub(self.host_needs_bytes())
    }

    /// The GPU that holds all of a layer's experts.
    pub(super) fn holder(&self, layer: usize) -> Option<usize> {
        self.runs_on[layer].filter(|_| layer >= self.first_whole_layer)
    }
}

/// Cuts the budgets to the user's cap: first to what each GPU holds, and then to a share of the rest.
pub(super) fn share_cap(cap: u64, gpus: &mut [Holding]) {
    let held: Vec<u64> = gpus.iter().map(|gpu| gpu.held_bytes().min(gpu.budget_bytes)).collect();
    let rooms: Vec<u64> = gpus.iter().map(Holding::room_bytes).collect();
    let spare = in_proportion(cap.saturating_sub(held.iter().sum()), &rooms);
    for ((gpu, held), spare) in gpus.iter_mut().zip(in_proportion(cap, &held)).zip(spare) {
        gpu.budget_bytes = held + spare;
    }
}
