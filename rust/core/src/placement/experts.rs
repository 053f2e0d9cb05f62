//! Whole experts into VRAM, then RAM, and the rest left on disk.
//!
//! With a usage profile they go by use for each byte, which is within one expert of the best possible. Without
//! one, every layer gets the same share.

use serde::Serialize;

use super::frame::Frame;
use super::request::{Layer, Request};

/// Something for each of VRAM, RAM and disk.
pub type Tiered<T> = [T; 3];
pub const VRAM: usize = 0;
pub const RAM: usize = 1;
pub const DISK: usize = 2;

/// Where the experts are.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Experts {
    /// How many of each layer's.
    pub counts: Vec<Tiered<u64>>,
    /// Of those that are placed one by one.
    #[serde(skip)]
    pub bytes: Tiered<u64>,
    /// The bytes of those that a token reads, if it chooses as the profile says or else evenly.
    #[serde(skip)]
    pub read_bytes: Tiered<f64>,
    /// The share of all choices that go to the disk.
    #[serde(skip)]
    pub miss_rate: f64,
    /// Whether they were placed by a usage profile.
    #[serde(skip)]
    pub by_profile: bool,
}

/// One expert of the queue for memory.
pub struct Expert {
    layer: usize,
    bytes: u64,
    /// Of its layer's choices.
    share: f64,
    priority: f64,
}

/// Every expert, the one with the best claim to memory first.
pub fn queue(request: &Request) -> Vec<Expert> {
    let of_layer =
        |(index, layer)| experts_of(index, layer, request.usage.as_ref().map(|usage| &usage[index][..]));
    let mut layers: Vec<_> = request.model.layers.iter().enumerate().map(of_layer).collect();
    let mut queue = Vec::new();
    // One from each layer in turn, which with no profile leaves the sort little to do.
    while !layers.is_empty() {
        layers.retain_mut(|experts| experts.next().map(|expert| queue.push(expert)).is_some());
    }
    queue.sort_by(|a, b| b.priority.total_cmp(&a.priority).then(a.layer.cmp(&b.layer)));
    queue
}

pub fn place(request: &Request, frame: &Frame, queue: &[Expert]) -> Experts {
    let layers = &request.model.layers;
    let whole = |(index, layer): (usize, &Layer)| [frame.holder(index).map_or(0, |_| layer.experts), 0, 0];
    let mut placed = Experts {
        counts: layers.iter().enumerate().map(whole).collect(),
        by_profile: request.usage.is_some(),
        ..Experts::default()
    };
    let mut rooms = [frame.hot_room_bytes, frame.warm_room_bytes(), u64::MAX];
    let routed_layers = layers.iter().filter(|layer| layer.experts > 0).count();
    for expert in queue.iter().filter(|expert| frame.holder(expert.layer).is_none()) {
        let tier = rooms.iter().position(|&room| room > 0 && expert.bytes <= room).unwrap_or(DISK);
        rooms[tier] -= expert.bytes;
        placed.counts[expert.layer][tier] += 1;
        placed.bytes[tier] += expert.bytes;
        placed.read_bytes[tier] +=
            expert.share * expert.bytes as f64 * chosen(request, &layers[expert.layer]);
        placed.miss_rate += if tier == DISK { expert.share / routed_layers as f64 } else { 0.0 };
    }
    placed
}

/// What `place` gives with no profile, to within an expert, in a time that does not grow with their number.
pub fn roughly(request: &Request, frame: &Frame) -> Experts {
    let layers = &request.model.layers;
    let (mut all_bytes, mut read_bytes) = (0, 0.0);
    for (_, layer) in layers.iter().enumerate().filter(|&(index, _)| frame.holder(index).is_none()) {
        all_bytes += layer.expert_bytes;
        read_bytes += chosen(request, layer) * layer.expert_bytes as f64 / layer.experts.max(1) as f64;
    }
    let hot = all_bytes.min(frame.hot_room_bytes);
    let warm = (all_bytes - hot).min(frame.warm_room_bytes());
    let bytes = [hot, warm, all_bytes - hot - warm];
    Experts {
        counts: layers.iter().map(|layer| [if hot == all_bytes { layer.experts } else { 0 }, 0, 0]).collect(),
        bytes,
        read_bytes: bytes.map(|tier| read_bytes * tier as f64 / all_bytes.max(1) as f64),
        ..Experts::default()
    }
}

/// How many of a layer's experts a token visits. At least one, where the checkpoint does not say.
pub fn chosen(request: &Request, layer: &Layer) -> f64 {
    request.model.top_k.max(1).min(layer.experts) as f64
}

fn experts_of<'a>(
    index: usize,
    layer: &'a Layer,
    usage: Option<&'a [f64]>,
) -> impl Iterator<Item = Expert> + 'a {
    let total: f64 = usage.map_or(0.0, |weights| weights.iter().sum());
    let before = |expert: u64| {
        (u128::from(layer.expert_bytes) * u128::from(expert) / u128::from(layer.experts)) as u64
    };
    (0..layer.experts).map(move |expert| {
        let weight = usage.filter(|_| total > 0.0).map(|weights| weights[expert as usize] / total);
        let share = weight.unwrap_or(1.0 / layer.experts as f64);
        let priority = match usage {
            Some(_) => share * layer.experts as f64 / layer.expert_bytes.max(1) as f64,
            None => -(expert as f64) / layer.experts as f64,
        };
        Expert { layer: index, bytes: before(expert + 1) - before(expert), share, priority }
    })
}
