//! The time of collectives, over the links that a group's ranks really cross.
//!
//! A ring moves (k − 1)/k of the data over its slowest link. NCCL runs one ring for each network card that
//! the group has on a node, but measured runs gain less than q times from q cards, and lose more the
//! more nodes a collective spans.

use super::Gpu;

/// Nodes that a collective can span before it competes for the links between switches.
const UNCONGESTED_NODES: f64 = 8.0;

/// What a program gets out of the links. Training and inference each fit their own.
#[derive(Clone, Copy, Debug)]
pub struct Fabric {
    /// The share of the scale-up links' bandwidth that is reached.
    pub scale_up_efficiency: f64,
    /// The same for the network's cards.
    pub network_efficiency: f64,
    /// How much slower the network gets for each doubling of a large group.
    pub congestion: f64,
    /// A group with q cards on a node gains q to this power.
    pub nic_exponent: f64,
    /// The fixed cost of a message.
    pub message_s: f64,
}

/// A group of ranks that communicate.
#[derive(Clone, Copy, Debug)]
pub struct Group {
    /// Its ranks.
    pub size: f64,
    /// Ranks of the group that share a scale-up domain, in its worst-placed part.
    local: f64,
    scale_up_bytes_per_s: f64,
    /// One rank's share of the network while the whole group uses it.
    nic_bytes_per_s: f64,
    /// The rate of a ring through all of them.
    pub ring_bytes_per_s: f64,
    /// The rate of the slowest pair of neighbours.
    pub pair_bytes_per_s: f64,
    message_s: f64,
    /// A collective's fixed cost: one message for each doubling of the group.
    latency_s: f64,
}

impl Group {
    /// The group of `size` ranks, of which `local` share a scale-up domain.
    pub fn on(gpu: &Gpu, fabric: &Fabric, size: u64, local: u64) -> Self {
        let (size, local) = (size as f64, local as f64);
        let &Fabric { network_efficiency, congestion, message_s, .. } = fabric;
        let all_links = gpu.scale_up_bytes_per_s * fabric.scale_up_efficiency.min(1.0);
        // Without a switch a rank has one link for each partner.
        let one_link = if gpu.full_mesh { all_links / (gpu.scale_up_domain - 1) as f64 } else { all_links };
        let scale_up_bytes_per_s = all_links.min(one_link * (local - 1.0).max(1.0));
        let near = Self {
            size,
            local,
            scale_up_bytes_per_s,
            nic_bytes_per_s: gpu.nic_bytes_per_s * network_efficiency,
            ring_bytes_per_s: scale_up_bytes_per_s,
            pair_bytes_per_s: one_link,
            message_s,
            latency_s: if size > 1.0 { message_s * libm::log2(size) } else { 0.0 },
        };
        if local >= size {
            return near;
        }
        let doublings = libm::log2((size / local / UNCONGESTED_NODES).max(1.0));
        let nic_bytes_per_s = near.nic_bytes_per_s / (1.0 + congestion * doublings);
        let rings = || libm::pow(local, fabric.nic_exponent.min(1.0));
        let ring_bytes_per_s =
            if local > 1.0 { scale_up_bytes_per_s.min(rings() * nic_bytes_per_s) } else { nic_bytes_per_s };
        Self { nic_bytes_per_s, ring_bytes_per_s, pair_bytes_per_s: near.nic_bytes_per_s, ..near }
    }

    /// One all-gather or reduce-scatter of a tensor that has `bytes` when whole. An all-reduce is two.
    pub fn gather_s(&self, bytes: f64) -> f64 {
        self.gathers_s(bytes, 1.0)
    }

    /// The same for `bytes` moved in several calls.
    pub fn gathers_s(&self, bytes: f64, calls: f64) -> f64 {
        if bytes == 0.0 {
            return 0.0;
        }
        bytes * (self.size - 1.0) / self.size / self.ring_bytes_per_s + calls * self.latency_s
    }

    /// An all-to-all in which each rank deals out `bytes`.
    pub fn all_to_all_s(&self, bytes: f64) -> f64 {
        let near_s = (self.local - 1.0) / self.scale_up_bytes_per_s;
        let far_s = (self.size - self.local) / self.nic_bytes_per_s;
        bytes / self.size * near_s.max(far_s) + self.exchange_latency_s()
    }

    /// The same when each token of `bytes` is wanted by `top_k` ranks at random, but crosses each link once.
    pub fn multicast_s(&self, expert_groups: Option<(u64, u64)>, bytes: f64, top_k: f64) -> f64 {
        let hit = |places: f64, draws: f64| 1.0 - libm::pow(1.0 - 1.0 / places, draws);
        // Node-limited routing confines a token to some groups of experts, each of which lies together.
        let reached = |places: f64| match expert_groups.map(|(all, chosen)| (all as f64, chosen as f64)) {
            Some((all, chosen)) if places >= all => chosen / all * hit(places * chosen / all, top_k),
            Some((_, chosen)) => hit(places, top_k.min(chosen)),
            None => hit(places, top_k),
        };
        let domains = self.size / self.local;
        let near_s = (self.size - domains) * reached(self.size) / self.scale_up_bytes_per_s;
        let far_s = (domains - 1.0) * reached(domains) / self.nic_bytes_per_s;
        bytes * near_s.max(far_s) + self.exchange_latency_s()
    }

    /// Within a scale-up domain every rank writes to all the others at once.
    fn exchange_latency_s(&self) -> f64 {
        if self.local >= self.size { self.latency_s.min(self.message_s) } else { self.latency_s }
    }

    /// Each rank sends `bytes` to its neighbour.
    pub fn shift_s(&self, bytes: f64) -> f64 {
        if self.size > 1.0 { bytes / self.pair_bytes_per_s + self.message_s } else { 0.0 }
    }
}
