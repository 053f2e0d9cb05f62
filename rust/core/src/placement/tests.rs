//! Random checkpoints on random machines, against a count of every byte and against every split.

use proptest::prelude::*;

use super::request::{Engine, Gpu, Layer, Machine, Model, Request};
use super::speed::Constants;
use crate::random::tests::seeded;

const MB: u64 = 1_000_000;

fn layer() -> impl Strategy<Value = Layer> {
    (1..400_u64, 0..6_u64, 1..40_000_000_u64, prop::option::of(1..3000_u64)).prop_map(
        |(dense, experts, each, window)| Layer {
            dense_bytes: dense * MB,
            experts: 8 * experts,
            expert_bytes: 8 * experts * each,
            typical_expert_bytes: each * experts.min(1),
            cache_elements: 2048,
            window,
            state_bytes: 0,
        },
    )
}

prop_compose! {
    fn request()(
        layers in prop::collection::vec(layer(), 1..7),
        ram_mb in 1000..16_000_u64,
        vram_mb in prop::collection::vec(500..6000_u64, 0..4),
        cap_mb in prop::option::of(1..6000_u64),
        (tied, unified, is_colibri) in (any::<bool>(), 0..4, any::<bool>()),
        context in 1..40_000_u64,
    ) -> Request {
        let unified = unified == 0 && vram_mb.len() == 1;
        let gpu = |&mb: &u64| Gpu { free_bytes: mb * MB * if unified { 3 } else { 1 }, memory_bytes_per_s: mb as f64 * 1e8, unified };
        Request {
            model: Model {
                layers,
                embedding_bytes: 200 * MB,
                head_bytes: if tied { 1 } else { 300 * MB },
                tied_bytes: if tied { 200 * MB } else { 0 },
                other_bytes: 7,
                typical_expert_bytes: 20 * MB,
                top_k: 2,
                hidden: 1024,
                vocab: 32_000,
                expanded_kv_elements: 4096,
                max_context: 1 << 20,
            },
            machine: Machine {
                available_bytes: ram_mb * MB,
                ram_cap_bytes: None,
                vram_cap_bytes: cap_mb.map(|mb| mb * MB),
                cores: 8,
                ram_bytes_per_s: 5e10,
                disk_bytes_per_s: 3e9,
                gpus: vram_mb.iter().map(gpu).collect(),
            },
            engine: if is_colibri { Engine::Colibri } else { Engine::LlamaCpp },
            context,
            kv_block_bytes: 64,
            usage: None,
            constants: Constants {
                disk_efficiency: 0.5, ram_efficiency: 0.5, vram_efficiency: 0.5, core_bytes_per_s: 1e9, layer_s: 1e-4,
                handover_s: 1e-4, skew: 0.1, skew_slope: 3.0, most_gain: 5.0,
            },
        }
    }
}

/// Whether any runs of these sizes, in order, fit the budgets.
fn any_split_fits(sizes: &[u64], budgets: &[u64]) -> bool {
    let Some((budget, others)) = budgets.split_first() else { return sizes.is_empty() };
    (0..=sizes.len())
        .any(|n| sizes[..n].iter().sum::<u64>() <= *budget && any_split_fits(&sizes[n..], others))
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn every_byte_is_placed_once_and_within_the_budgets(request in request()) {
        let Ok(placed) = request.place() else { return Ok(()) };
        let (model, machine, frame) = (&request.model, &request.machine, &placed.frame);
        let in_layers: u64 = model.layers.iter().map(|layer| layer.dense_bytes + layer.expert_bytes).sum();
        let held: u64 = frame.gpus.iter().chain([&frame.host]).map(|one| one.dense_bytes + one.expert_bytes).sum();
        prop_assert_eq!(held + placed.cold_bytes, in_layers + model.embedding_bytes + model.head_bytes + model.other_bytes);

        let mut in_ram = frame.host.held_bytes() + frame.host.reserve_bytes;
        for (holding, gpu) in frame.gpus.iter().zip(&machine.gpus).filter(|(holding, _)| holding.held_bytes() > 0) {
            prop_assert!(holding.held_bytes() + holding.reserve_bytes <= gpu.free_bytes);
            in_ram += if gpu.unified { holding.held_bytes() + holding.reserve_bytes } else { 0 };
        }
        prop_assert!(in_ram <= machine.available_bytes / 100 * 88);
        let on_gpus: u64 = frame.gpus.iter().map(super::Holding::held_bytes).sum();
        prop_assert!(on_gpus <= machine.vram_cap_bytes.unwrap_or(u64::MAX));
        prop_assert!(placed.hit_rate <= placed.likely_hit_rate && placed.likely_hit_rate <= 1.0);
        prop_assert_eq!(placed.time.disk_s > 0.0, placed.cold_bytes > 0);
    }

    #[test]
    fn the_largest_context_fits_and_one_more_token_does_not(request in request()) {
        let largest = request.place().map_or_else(|short| short.largest_context, |placed| placed.largest_context);
        let fits = |context| Request { context, ..request.clone() }.place().is_ok();
        prop_assert!(largest == 0 || fits(largest));
        prop_assert!(largest == request.model.max_context || !fits(largest + 1));
    }

    #[test]
    fn a_gpu_that_shares_the_ram_does_no_harm(request in request()) {
        let machine = Machine { gpus: Vec::new(), ..request.machine.clone() };
        let without = Request { machine, ..request.clone() }.place();
        if let (true, Ok(without)) = (request.machine.is_unified(), without) {
            prop_assert!(request.place().is_ok_and(|with| with.time.total_s() <= without.time.total_s()));
        }
    }

    #[test]
    fn a_further_gpu_costs_no_more_than_the_margin(request in request(), which in 0..3_usize) {
        let mut fewer = request.clone();
        if fewer.machine.gpus.len() > which.max(1) {
            fewer.machine.gpus.remove(which);
            if let (Ok(with), Ok(without)) = (request.place(), fewer.place()) {
                prop_assert!(with.time.total_s() / super::GAIN_FROM_IDLING <= without.time.total_s());
            }
        }
    }

    #[test]
    fn no_split_holds_one_more_layer_of_experts(request in request()) {
        let request = Request { engine: Engine::LlamaCpp, ..request };
        let frame = request.frame(request.context, super::Way::DenseFirst);
        if request.machine.is_unified() || frame.runs_on[0].is_none() || frame.first_whole_layer == 0 {
            return Ok(());
        }
        let cells = request.context.next_multiple_of(256);
        let sizes = request.model.layers.iter().enumerate().map(|(index, layer)| {
            let cells = layer.window.map_or(cells, |window| cells.min((window + 512).next_multiple_of(256)));
            layer.dense_bytes + 4096 * cells + layer.expert_bytes * u64::from(index + 1 >= frame.first_whole_layer)
        });
        let sizes: Vec<u64> = sizes.chain([request.model.head_bytes + request.model.tied_bytes]).collect();
        let budgets: Vec<u64> = frame.gpus.iter().map(|gpu| gpu.budget_bytes).collect();
        prop_assert!(!any_split_fits(&sizes, &budgets));
    }
}
