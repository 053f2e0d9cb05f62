//! Budgets for llama.cpp, which places whole tensors (as observed on its build 9222).
//!
//! The GPUs take the last layers and the head, each a run of them, with their KV cache. The experts of the first
//! layers can stay on the host. Moving one more layer's experts there only shrinks the layers, and filling each
//! GPU in turn finds a split whenever there is one, so the fewest such layers are found by bisection.

use super::frame::{Frame, Holding, Way};
use super::request::{Layer, Request};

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

struct Fitting<'a> {
    request: &'a Request,
    kv_bytes: Vec<u64>,
    reserve_bytes: u64,
    /// With unified memory, what the host leaves of the pool.
    pool_room: Option<u64>,
    budgets: Vec<u64>,
}

pub fn frame(request: &Request, context: u64, way: Way) -> Frame {
    let Request { model, machine, .. } = request;
    let all_cells = context.next_multiple_of(CELL_STEP);
    let cells = |layer: &Layer| {
        layer
            .window
            .map_or(all_cells, |window| (window + MICRO_BATCH).next_multiple_of(CELL_STEP).min(all_cells))
    };
    let kv_bytes: Vec<u64> = model.layers.iter().map(|layer| request.kv_bytes(layer, cells(layer))).collect();
    // Logits, activations, and the attention mask in two precisions.
    let compute_bytes = MICRO_BATCH * (4 * (model.vocab + HIDDEN_WIDTHS * model.hidden) + 6 * all_cells);
    let pool = machine.ram_budget_bytes();
    let host =
        Holding { budget_bytes: pool, reserve_bytes: RUNTIME_BYTES + compute_bytes, ..Holding::default() };
    let beside_gpu = host.reserve_bytes + model.embedding_bytes + model.other_bytes;
    let pool_room = machine.is_unified().then(|| pool.saturating_sub(beside_gpu));
    let reserve_bytes = DRIVER_BYTES + compute_bytes;
    let mut fitting = Fitting { request, kv_bytes, reserve_bytes, pool_room, budgets: Vec::new() };
    fitting.set_budgets(&[]);

    let on_host = (way == Way::HostOnly).then(|| (vec![None; model.layers.len() + 1], 0));
    let (runs_on, first_whole_layer) = on_host.or_else(|| fitting.whole_on_fastest()).unwrap_or_else(|| {
        // To read a prompt, a GPU is sent the host's experts a matrix at a time. A fused one is two of three.
        let largest = model.layers.iter().map(|layer| layer.expert_bytes).max().unwrap_or(0);
        fitting.reserve_bytes += largest / 3 * 2;
        fitting.set_budgets(&[]);
        if way == Way::Plain {
            return fitting.last_layers(0);
        }
        // In one pool that is too small, a cache of the busiest experts is worth more than whole layers.
        let all_bytes: u64 = model.layers.iter().map(|layer| layer.dense_bytes + layer.expert_bytes).sum();
        fitting.partial(pool_room.is_some_and(|room| all_bytes + fitting.kv_bytes.iter().sum::<u64>() > room))
    });
    fitting.fill(Frame { host, runs_on, first_whole_layer, ..Frame::default() })
}

/// The first of `0..=most` that passes, given that all after it do.
fn least(most: usize, passes: impl Fn(usize) -> bool) -> usize {
    (0..most).collect::<Vec<_>>().partition_point(|&count| !passes(count))
}

type Placed = (Vec<Option<usize>>, usize);

impl Fitting<'_> {
    fn set_budgets(&mut self, first: &[usize]) {
        let machine = &self.request.machine;
        let most = self.pool_room.map_or(u64::MAX, |room| room.saturating_sub(self.reserve_bytes));
        let budgets = machine.gpu_budgets(self.reserve_bytes, first);
        self.budgets = budgets.into_iter().map(|budget| budget.min(most)).collect();
    }

    /// Each further GPU adds a hop for every token, so one that holds it all is used alone. Otherwise a slow
    /// GPU is used only if the faster ones do not hold it all.
    fn whole_on_fastest(&mut self) -> Option<Placed> {
        let order = self.request.machine.fastest_first();
        let mut choices = order.chunks(1).chain((2..=order.len()).map(|count| &order[..count]));
        choices.find_map(|chosen| {
            self.set_budgets(chosen);
            self.split(0, 0, Some(chosen)).map(|runs_on| (runs_on, 0))
        })
    }

    /// As many dense parts as fit, and only if that is all of them, as many layers of experts.
    fn partial(&self, keeps_experts_home: bool) -> Placed {
        let layers = self.kv_bytes.len();
        let fits = |first_whole_layer| self.split(0, first_whole_layer, None).is_some();
        self.last_layers(if keeps_experts_home { layers } else { least(layers, fits) })
    }

    /// As many of the last layers as fit.
    fn last_layers(&self, first_whole_layer: usize) -> Placed {
        let slots = self.kv_bytes.len() + 1;
        let split = |on_host| self.split(on_host, first_whole_layer, None);
        let runs_on = split(least(slots, |on_host| split(on_host).is_some()));
        (runs_on.unwrap_or_else(|| vec![None; slots]), first_whole_layer)
    }

    /// The GPU of each layer and the head, with `on_host` layers left out, if they fit.
    fn split(
        &self,
        on_host: usize,
        first_whole_layer: usize,
        only: Option<&[usize]>,
    ) -> Option<Vec<Option<usize>>> {
        let model = &self.request.model;
        let sizes = model.layers.iter().zip(&self.kv_bytes).enumerate().map(|(index, (layer, kv_bytes))| {
            layer.dense_bytes + kv_bytes + if index >= first_whole_layer { layer.expert_bytes } else { 0 }
        });
        let open = self.budgets.iter().copied().enumerate();
        let mut gpus =
            open.filter(|&(gpu, budget)| budget > 0 && only.is_none_or(|only| only.contains(&gpu)));
        let (mut runs_on, mut current) = (vec![None; on_host], gpus.next());
        for bytes in sizes.chain([model.head_bytes + model.tied_bytes]).skip(on_host) {
            let (gpu, room) = current.into_iter().chain(&mut gpus).find(|&(_, room)| bytes <= room)?;
            current = Some((gpu, room - bytes));
            runs_on.push(Some(gpu));
        }
        Some(runs_on)
    }

    fn fill(&self, mut frame: Frame) -> Frame {
        let Request { model, machine, .. } = self.request;
        let empty = |&budget_bytes: &u64| Holding {
            budget_bytes,
            reserve_bytes: self.reserve_bytes,
            ..Holding::default()
        };
        frame.gpus = self.budgets.iter().map(empty).collect();
        frame.host.dense_bytes = model.embedding_bytes + model.other_bytes;
        for (index, (layer, kv_bytes)) in model.layers.iter().zip(&self.kv_bytes).enumerate() {
            let is_whole = frame.holder(index).is_some();
            let holding = frame.runs_on[index].map_or(&mut frame.host, |gpu| &mut frame.gpus[gpu]);
            holding.dense_bytes += layer.dense_bytes;
            holding.kv_bytes += kv_bytes;
            holding.expert_bytes += if is_whole { layer.expert_bytes } else { 0 };
        }
        match frame.runs_on[model.layers.len()] {
            Some(gpu) => {
                frame.gpus[gpu].dense_bytes += model.head_bytes;
                frame.gpus[gpu].copy_bytes += model.tied_bytes;
                if machine.is_unified() {
                    let taken = frame.gpus[gpu].held_bytes() + self.reserve_bytes;
                    frame.host.budget_bytes = frame.host.budget_bytes.saturating_sub(taken);
                }
            }
            None => frame.host.dense_bytes += model.head_bytes,
        }
        frame
    }
}
