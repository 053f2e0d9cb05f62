//! Budgets for llama.cpp, which places whole tensors (as observed on its builds 9222 and 12651).
//!
//! The GPUs take the last layers and the head, each a run of them, with their KV cache. The experts of the first
//! layers can stay on the host. For each such offload, dynamic programming finds the fastest split among the GPUs in
//! O(GPUs x layers). More hardware only adds offloads and splits to choose from, so it cannot give a slower plan.

use std::collections::VecDeque;

use super::experts::chosen;
use super::frame::{Frame, Holding, Way, share_cap};
use super::request::{Gpu, Layer, Request};

/// The tokens that it computes at once: its default, which the command states.
const MICRO_BATCH: u64 = 512;
/// Its caches have a multiple of this many cells.
const CELL_STEP: u64 = 256;
/// For the driver's context and for fragments. llama.cpp's own fitting leaves 1 GiB beyond its buffers.
const DRIVER_BYTES: u64 = 768 << 20;
/// For the server itself.
const RUNTIME_BYTES: u64 = 512 << 20;
/// The activations of a token in a compute buffer, in hidden widths of 4-byte floats.
const HIDDEN_WIDTHS: u64 = 32;
/// Of a deeper model, only every few counts of layers are tried.
const MOST_COUNTS: usize = 128;

/// What goes on the GPUs: `-ngl` and `-ncmoe`.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Offload {
    /// The layers that run on the host. One more than there are keeps the head there too.
    on_host: usize,
    first_whole_layer: usize,
}

const WHOLE: Offload = Offload { on_host: 0, first_whole_layer: 0 };

/// A request at one context.
pub struct Fitting<'a> {
    request: &'a Request,
    kv_bytes: Vec<u64>,
    compute_bytes: u64,
}

impl<'a> Fitting<'a> {
    pub fn new(request: &'a Request, context: u64) -> Self {
        let model = &request.model;
        let padded = |cells: u64| cells.next_multiple_of(CELL_STEP);
        let all_cells = padded(context);
        let kv_bytes = |layer: &Layer| {
            let cells = layer.window.map_or(all_cells, |window| padded(window + MICRO_BATCH).min(all_cells));
            request.kv_bytes(layer, [cells, padded(all_cells.div_ceil(layer.stride))])
        };
        let scores_bytes = request.score_bytes.saturating_mul(all_cells).min(1 << 48);
        let compute_bytes = MICRO_BATCH * (4 * (model.vocab + HIDDEN_WIDTHS * model.hidden) + scores_bytes);
        Self { request, kv_bytes: model.layers.iter().map(kv_bytes).collect(), compute_bytes }
    }

    /// As much on the GPUs as fits: with every layer's dense part first, with no experts, and in whole layers.
    pub fn fullest(&self) -> Vec<Frame> {
        let layers = self.kv_bytes.len();
        let least = |way, most: usize, offload: &dyn Fn(usize) -> Offload| {
            let counts: Vec<usize> = (0..most).collect();
            self.frame(way, offload(counts.partition_point(|&count| self.split(offload(count)).is_none())))
        };
        if let Some(whole) = self.frame(Way::DenseFirst, WHOLE).filter(Frame::fits) {
            return vec![whole];
        }
        [
            least(Way::DenseFirst, layers, &|first_whole_layer| Offload { on_host: 0, first_whole_layer }),
            least(Way::DenseFirst, layers + 1, &|on_host| Offload { on_host, first_whole_layer: layers }),
            least(Way::Plain, layers + 1, &|on_host| Offload { on_host, first_whole_layer: 0 }),
        ]
        .into_iter()
        .flatten()
        .collect()
    }

    /// Every offload of those three kinds that fits. A slow GPU can make one of the smaller ones the fastest.
    pub fn smaller(&self) -> impl Iterator<Item = Frame> {
        let layers = if self.has_equal_fast_gpus() { 0 } else { self.kv_bytes.len() };
        let counts = (1..=layers).step_by(layers.div_ceil(MOST_COUNTS).max(1));
        let offloads = counts.flat_map(move |count| {
            [(Way::DenseFirst, 0, count), (Way::DenseFirst, count, layers), (Way::Plain, count, 0)]
        });
        offloads.filter_map(|(way, on_host, first_whole_layer)| {
            self.frame(way, Offload { on_host, first_whole_layer })
        })
    }

    /// Whether the GPUs are equally fast, and faster than the RAM. Every further layer on them then gains.
    fn has_equal_fast_gpus(&self) -> bool {
        let machine = &self.request.machine;
        let is_like_first =
            |gpu: &Gpu| gpu.memory_bytes_per_s.total_cmp(&machine.gpus[0].memory_bytes_per_s).is_eq();
        machine
            .gpus
            .iter()
            .all(|gpu| is_like_first(gpu) && !gpu.unified && gpu.memory_bytes_per_s > machine.ram_bytes_per_s)
    }

    pub fn host_only(&self) -> Frame {
        self.fill(Way::HostOnly, vec![None; self.kv_bytes.len() + 1], 0)
    }

    /// What the flags of `placed` give at this context, if the GPUs still hold it.
    pub fn refilled(&self, placed: &Frame) -> Option<Frame> {
        let frame = self.fill(placed.way, placed.runs_on.clone(), placed.first_whole_layer);
        frame.gpus.iter().all(|gpu| gpu.held_bytes() <= gpu.budget_bytes).then_some(frame)
    }

    fn frame(&self, way: Way, offload: Offload) -> Option<Frame> {
        Some(self.fill(way, self.split(offload)?, offload.first_whole_layer))
    }

    fn host(&self) -> Holding {
        let Request { model, machine, .. } = self.request;
        Holding {
            budget_bytes: machine.ram_budget_bytes(),
            reserve_bytes: RUNTIME_BYTES + self.compute_bytes,
            dense_bytes: model.embedding_bytes + model.other_bytes,
            ..Holding::default()
        }
    }

    /// What each GPU keeps free, and what it may then hold, but for the user's cap.
    fn reserve_and_rooms(&self, is_whole: bool) -> (u64, Vec<u64>) {
        let Request { model, machine, .. } = self.request;
        // To read a prompt, a GPU is sent the host's experts a matrix at a time. A fused one is two of three.
        let largest = model.layers.iter().map(|layer| layer.expert_bytes).max().filter(|_| !is_whole);
        let reserve_bytes = DRIVER_BYTES + self.compute_bytes + largest.unwrap_or(0) / 3 * 2;
        let host = self.host();
        let pool_bytes = host.room_bytes().saturating_sub(host.reserve_bytes);
        let free = machine
            .gpus
            .iter()
            .map(|gpu| if gpu.unified { gpu.free_bytes.min(pool_bytes) } else { gpu.free_bytes });
        (reserve_bytes, free.map(|bytes| bytes.saturating_sub(reserve_bytes)).collect())
    }

    /// Running sums over the layers and the head that are offloaded: of what they take, and of what a token reads.
    fn sums(&self, offload: Offload) -> Vec<(u64, f64)> {
        let model = &self.request.model;
        let of_layer = |(index, (layer, kv_bytes)): (usize, (&Layer, &u64))| {
            let expert_bytes = if index >= offload.first_whole_layer { layer.expert_bytes } else { 0 };
            let routed = chosen(self.request, layer) * expert_bytes as f64 / layer.experts.max(1) as f64;
            let read_bytes = (layer.dense_bytes + self.request.kv_read_bytes(layer)) as f64 + routed;
            (layer.dense_bytes + kv_bytes + expert_bytes, read_bytes)
        };
        let head_bytes = model.head_bytes + model.tied_bytes;
        let layers = model.layers.iter().zip(&self.kv_bytes).enumerate().map(of_layer);
        let sums = layers.chain([(head_bytes, head_bytes as f64)]).skip(offload.on_host).scan(
            (0, 0.0),
            |sum, each| {
                *sum = (sum.0 + each.0, sum.1 + each.1);
                Some(*sum)
            },
        );
        [(0, 0.0)].into_iter().chain(sums).collect()
    }

    /// The GPU of each layer and the head in the fastest split that fits. Among equals, the first GPUs are fullest.
    fn split(&self, offload: Offload) -> Option<Vec<Option<usize>>> {
        let Request { machine, constants, .. } = self.request;
        let (sums, (_, rooms)) = (self.sums(offload), self.reserve_and_rooms(offload == WHOLE));
        let count = sums.len() - 1;
        if sums[count].0 > machine.vram_cap_bytes.unwrap_or(u64::MAX) {
            return None;
        }
        // In whole picoseconds, so that equal splits tie exactly.
        let picoseconds = |seconds: f64| (seconds * 1e12).round();
        // For each start, the least time of the rest on the GPUs seen so far, and where each GPU's run then ends.
        let mut rest: Vec<f64> =
            (0..=count).map(|start| if start < count { f64::INFINITY } else { 0.0 }).collect();
        let mut ends = vec![(0..=count).collect::<Vec<_>>(); rooms.len()];
        for (gpu, &room) in rooms.iter().enumerate().rev().filter(|&(_, &room)| room > 0) {
            let rate = machine.gpus[gpu].memory_bytes_per_s * constants.vram_efficiency;
            let (later, until) = (rest.clone(), |end: usize| picoseconds(sums[end].1 / rate));
            let mut window: VecDeque<(usize, f64)> = VecDeque::new();
            for start in (0..count).rev() {
                let shortest = (start + 1, until(start + 1) + later[start + 1]);
                while window.back().is_some_and(|last| last.1 > shortest.1) {
                    window.pop_back();
                }
                window.push_back(shortest);
                while window.front().is_some_and(|&(end, _)| sums[end].0 - sums[start].0 > room) {
                    window.pop_front();
                }
                if let Some(&(end, time)) = window.front() {
                    let time = time - until(start) + picoseconds(constants.handover_s);
                    if time <= rest[start] {
                        (rest[start], ends[gpu][start]) = (time, end);
                    }
                }
            }
        }
        rest[0].is_finite().then(|| {
            let mut runs_on = vec![None; offload.on_host];
            for (gpu, ends) in ends.iter().enumerate() {
                runs_on.resize(offload.on_host + ends[runs_on.len() - offload.on_host], Some(gpu));
            }
            runs_on
        })
    }

    fn fill(&self, way: Way, runs_on: Vec<Option<usize>>, first_whole_layer: usize) -> Frame {
        let Request { model, machine, .. } = self.request;
        let is_whole = runs_on[0].is_some() && first_whole_layer == 0;
        let (reserve_bytes, rooms) = self.reserve_and_rooms(is_whole);
        let empty = |&budget_bytes: &u64| Holding { budget_bytes, reserve_bytes, ..Holding::default() };
        let gpus = rooms.iter().map(empty).collect();
        let mut frame =
            Frame { way, gpus, host: self.host(), runs_on, first_whole_layer, ..Frame::default() };
        for (index, (layer, kv_bytes)) in model.layers.iter().zip(&self.kv_bytes).enumerate() {
            let has_experts = frame.holder(index).is_some();
            let holding = frame.runs_on[index].map_or(&mut frame.host, |gpu| &mut frame.gpus[gpu]);
            holding.dense_bytes += layer.dense_bytes;
            holding.kv_bytes += kv_bytes;
            holding.expert_bytes += if has_experts { layer.expert_bytes } else { 0 };
        }
        match frame.runs_on[model.layers.len()] {
            Some(gpu) => {
                frame.gpus[gpu].dense_bytes += model.head_bytes;
                frame.gpus[gpu].copy_bytes += model.tied_bytes;
                if machine.is_unified() {
                    let taken = frame.gpus[gpu].held_bytes() + reserve_bytes;
                    frame.host.budget_bytes = frame.host.budget_bytes.saturating_sub(taken);
                }
                let is_idle =
                    |&gpu: &usize| !is_whole && rooms[gpu] > 0 && !frame.runs_on.contains(&Some(gpu));
                frame.idle_gpus = (0..rooms.len()).filter(is_idle).collect();
            }
            None => frame.host.dense_bytes += model.head_bytes,
        }
        if let Some(cap) = machine.vram_cap_bytes {
            share_cap(cap, &mut frame.gpus);
        }
        frame
    }
}
