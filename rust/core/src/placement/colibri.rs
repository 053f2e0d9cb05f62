//! Budgets for colibri, which keeps experts one by one in VRAM and RAM, and streams the rest from disk.
//!
//! The figures are those of its own planner (`c/resource_plan.py`, July 2026).

use super::frame::{Frame, Holding, Way};
use super::request::{Request, in_proportion};

const GPU_RESERVE_BYTES: u64 = 2_000_000_000;
const RUNTIME_BYTES: u64 = 3_700_000_000;
/// Experts on their way from the disk.
const EXPERTS_IN_FLIGHT: u64 = 64;
const SCRATCH_ELEMENT_BYTES: u64 = 4;

pub fn frame(request: &Request, context: u64, way: Way) -> Frame {
    let Request { model, machine, .. } = request;
    // The engine keeps a cache for one more layer, with which it drafts tokens.
    let cached = model.layers.iter().chain(model.layers.last());
    let kv_bytes = cached.map(|layer| request.kv_bytes(layer, layer.cells(context))).sum();
    let scratch_bytes = context.saturating_mul(model.expanded_kv_elements * SCRATCH_ELEMENT_BYTES);
    let buffers = [model.typical_expert_bytes.saturating_mul(EXPERTS_IN_FLIGHT), scratch_bytes];
    let matrices = model.layers.iter().map(|layer| layer.dense_bytes).sum::<u64>() + model.head_bytes;
    let mut frame = Frame {
        host: Holding {
            budget_bytes: machine.ram_budget_bytes(),
            reserve_bytes: RUNTIME_BYTES + buffers.iter().map(|&bytes| bytes.min(1 << 60)).sum::<u64>(),
            dense_bytes: matrices + model.embedding_bytes + model.other_bytes,
            kv_bytes,
            ..Holding::default()
        },
        runs_on: vec![None; model.layers.len() + 1],
        first_whole_layer: model.layers.len(),
        ..Frame::default()
    };
    if machine.is_unified() {
        // The GPU reads the weights where they lie in RAM, so it has no tier, but it can map only so much.
        frame.gpus = vec![Holding::default()];
        if way != Way::HostOnly {
            frame.host.budget_bytes = frame.host.budget_bytes.min(machine.gpus[0].free_bytes);
            frame.runs_on.fill(Some(0));
        }
        return frame;
    }

    let budgets = machine.gpu_budgets(GPU_RESERVE_BYTES, &[]);
    let room = budgets.iter().fold(0, |all: u64, &budget| all.saturating_add(budget));
    // Every token reads every dense weight, so they come first. The engine takes all of them or none.
    let moves = way == Way::DenseFirst && room > 0 && matrices + model.tied_bytes <= room;
    let dense = in_proportion(if moves { matrices } else { 0 }, &budgets);
    let rooms: Vec<u64> = budgets.iter().zip(&dense).map(|(budget, dense)| budget - dense).collect();
    let copies = in_proportion(if moves { model.tied_bytes } else { 0 }, &rooms);
    frame.gpus = (budgets.iter().zip(dense).zip(copies))
        .map(|((&budget_bytes, dense_bytes), copy_bytes)| Holding {
            budget_bytes,
            reserve_bytes: GPU_RESERVE_BYTES,
            dense_bytes,
            copy_bytes,
            ..Holding::default()
        })
        .collect();
    frame.hot_room_bytes = room;
    if moves {
        frame.hot_room_bytes -= matrices + model.tied_bytes;
        frame.host.dense_bytes -= matrices;
        // The engine releases the host's copy of an expert on a GPU, but not that of a dense weight.
        frame.host.copy_bytes = matrices;
        frame.runs_on.fill((0..budgets.len()).rev().max_by_key(|&gpu| budgets[gpu]));
    }
    frame
}
