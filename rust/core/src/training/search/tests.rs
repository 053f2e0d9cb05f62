//! The search against exhaustive search, which shares only the single estimate with it.

use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;
use crate::model::VisionTower;
use crate::random::tests::seeded;
use crate::training::cost::block::BlockCosts;
use crate::training::estimate::LayoutCost;
use crate::training::fixtures::{hybrid, job, methods, tuned, tunings};
use crate::training::request::Request;
use crate::training::spec::constraints::{LeastMicroBatches, RecomputeCounts, Rounds, TrainsMtp};
use crate::training::spec::layout::{Layout, Schedule};
use crate::training::spec::method::Method;
use crate::training::spec::runtime::RecomputedModule::{CoreAttn, Gdn, Layernorm, Mlp, Moe, MoeAct};
use crate::training::spec::runtime::{
    CpCommType, CudaGraphs, Dispatcher, Loss, PackedPadding, Precision, Selective,
};

fn budget() -> RunBudget {
    RunBudget {
        likely_range: (1.0, 1.0),
        likely_peak_range: (1.0, 1.0),
        tokens: None,
        epochs: None,
        goodput: 1.0,
        prices_per_gpu_hour: vec![None; 2],
    }
}

/// Replaces each request by one for each of `values`.
fn vary<T: Copy>(requests: &mut Vec<Request>, values: impl Fn(&Request) -> Vec<T>, set: fn(&mut Request, T)) {
    let varied = |request: &Request| {
        let with = |value| {
            let mut request = request.clone();
            set(&mut request, value);
            request
        };
        values(request).into_iter().map(with).collect::<Vec<_>>()
    };
    *requests = requests.iter().flat_map(varied).collect();
}

/// The time, memory and layout of everything that a single estimate accepts, or `None` where the host's RAM is too
/// small.
fn every_layout(
    job: &Job,
    counts: &GivenCounts,
    schedules: Option<&Vec<Schedule>>,
) -> Vec<Option<(f64, u64, Degrees)>> {
    let dividing = |n: u64| (1..=n).filter(|&d| n.is_multiple_of(d)).collect::<Vec<_>>();
    let dp = |r: &Request| r.filled(job).dp;
    let spread = |r: &Request| if job.has_experts() { job.gpus / r.pp.unwrap() } else { 1 };
    let mut all = vec![Request { counts: counts.clone(), ..Request::default() }];
    vary(&mut all, |_| dividing(job.gpus), |r, tp| r.tp = Some(tp));
    vary(&mut all, |r| dividing(job.gpus / r.tp.unwrap()), |r, cp| r.cp = Some(cp));
    vary(&mut all, |r| dividing(job.gpus / r.tp.unwrap() / r.cp.unwrap()), |r, pp| r.pp = Some(pp));
    vary(&mut all, |r| (1..=(job.layers() + 2) / r.pp.unwrap()).collect(), |r, vpp| r.vpp = Some(vpp));
    if let Some(schedules) = schedules {
        vary(&mut all, |_| schedules.clone(), |r, schedule| r.schedule = Some(schedule));
    }
    vary(&mut all, |r| dividing(job.global_batch / dp(r)), |r, size| r.micro_batch = Some(size));
    vary(&mut all, |r| dividing(spread(r)), |r, ep| r.ep = Some(ep));
    vary(&mut all, |r| dividing(spread(r) / r.ep.unwrap()), |r, ways| r.expert_tp = Some(ways));
    vary(&mut all, |_| vec![0, 1, 2, 3], |r, zero| r.zero = Some(zero));
    let groups = |r: &Request| match r.zero {
        Some(2 | 3) if dp(r) > 1 => dividing(dp(r))[1..].iter().copied().map(Some).collect(),
        _ => vec![None],
    };
    vary(&mut all, groups, |r, size| r.dp_shard = size);
    vary(&mut all, |_| vec![false, true], |r, on| r.sequence_parallel = Some(on));
    vary(&mut all, |_| Recompute::ALL.to_vec(), |r, kind| r.recompute = Some(kind));
    let costed = |degrees: Degrees| {
        let costed = LayoutCost::new(job, &degrees, counts);
        let has_ram = costed.memory.iter().all(|stage| stage.host <= job.host_capacity_bytes());
        has_ram.then_some((costed.step_s, costed.peak_bytes(), degrees))
    };
    all.iter().filter_map(|request| request.legal(job).ok()).map(costed).collect()
}

fn assert_exact(
    mut job: Job,
    counts: &GivenCounts,
    schedule: Option<Vec<Schedule>>,
    fitting_share: f64,
    top: usize,
) {
    let every = every_layout(&job, counts, schedule.as_ref());
    let choices = Choices {
        schedule,
        split_options: SplitOptions { counts: counts.clone(), ..SplitOptions::default() },
        ..Choices::default()
    };
    let run = |job: &Job| search(job, &budget(), &choices, top, &Cancel::default());
    if every.is_empty() {
        return assert!(matches!(
            run(&job),
            Ok(Outcome::Contradiction { .. } | Outcome::NothingLegal { .. })
        ));
    }
    let mut all: Vec<_> = every.iter().copied().flatten().collect();
    if all.is_empty() {
        return assert!(
            matches!(run(&job), Ok(Outcome::Infeasible { nearest: Some(nearest) }) if !nearest.fits)
        );
    }
    all.sort_by_key(|&(_, bytes, degrees)| (bytes, degrees));
    let smallest = all[0];
    job.gpu.memory_bytes = all[(fitting_share * (all.len() - 1) as f64) as usize].1;

    let mut fitting: Vec<_> = all.iter().copied().filter(|layout| layout.1 <= job.gpu.memory_bytes).collect();
    let ranked = |&(step_s, bytes, degrees): &(f64, u64, Degrees)| {
        (step_s * job.stretch(&degrees), step_s, bytes, degrees)
    };
    // Recomputation that saves nothing is never offered, though more work can hide a trace more traffic.
    fitting.retain(|(_, _, degrees)| {
        let saves = || {
            let parts = BlockCosts::new(&job, degrees);
            let mut each = parts.layers.iter().chain([&parts.front, &parts.back]);
            each.any(|part| part[Recompute::Selective].keeps_less_than(&part[Recompute::None]))
        };
        degrees.recompute != Recompute::Selective || saves()
    });
    fitting.sort_by(|a, b| ranked(a).partial_cmp(&ranked(b)).unwrap());
    let mut seen = BTreeSet::new();
    fitting.retain(|(_, _, d)| seen.insert((d.tp, d.cp, d.pp, d.ep, d.micro_batch)));
    fitting.truncate(top);
    let Ok(Outcome::Ranked { candidates, legal, .. }) = run(&job) else { panic!("something fits") };
    assert_eq!(
        candidates.iter().map(|e| (e.step_s, e.peak_bytes, e.layout.degrees)).collect::<Vec<_>>(),
        fitting
            .iter()
            .map(|&(step_s, bytes, d)| (step_s + step_s * job.imbalance(&d), bytes, d))
            .collect::<Vec<_>>()
    );
    assert_eq!(legal, every.len() as u128);

    job.gpu.memory_bytes = smallest.1 - 1;
    let walk = Walk::run(&job, &settled(&job, &choices).unwrap(), Smallest::default(), &Cancel::default())
        .map(|walk| walk.goal.0.map(|found| (found.peak_bytes, found.degrees)));
    assert_eq!(walk, Ok(Some((smallest.1, smallest.2))));
}

prop_compose! {
    fn jobs()(
        gpus in prop::sample::select(vec![1_u64, 2, 4, 6, 8, 12, 13, 16]),
        global_batch in prop::sample::select(vec![4_u64, 6, 24, 31, 64]),
        seq_len in prop::sample::select(vec![384_u64, 6144, 24576]),
        node in prop::sample::select(vec![2_u64, 4, 8]),
        switch in any::<[bool; 32]>(),
        cp_comm_type in prop::sample::select(vec![CpCommType::P2p, CpCommType::A2a, CpCommType::A2aOrAllGather, CpCommType::A2aAndP2p]),
        cuda_graphs in prop::sample::select(vec![CudaGraphs::None, CudaGraphs::Partial, CudaGraphs::Full]),
        low_precision in prop::sample::select(vec![Precision::Fp8, Precision::Mxfp8, Precision::Nvfp4]),
        modules in prop::sample::subsequence(vec![Layernorm, MoeAct, CoreAttn, Mlp, Moe, Gdn], 0..3),
        expert_groups in prop::option::of(Just((4, 2))),
        trains_mtp in prop::sample::select(vec![TrainsMtp::Always, TrainsMtp::WithoutPpAndCp]),
        host_gib in prop::sample::select(vec![3_u64, 6, 2048]),
        is_hybrid in prop::bool::weighted(0.3),
        tuning in tunings(),
        post in methods(),
        [is_loaded, packs, tiles_loss, autocasts, has_megatrons_fsdp] in any::<[bool; 5]>(),
        samples in prop::sample::select(vec![1_u32, 9, 90]),
    ) -> Job {
        let mut switches = switch.into_iter();
        let mut on = || switches.next().unwrap();
        let mut job = Job { expert_groups, seq_len, global_batch, ..job(gpus, on()) };
        if is_hybrid { job = hybrid(job) }
        (job.gpu.gpus_per_node, job.gpu.scale_up_domain, job.gpu.full_mesh) = (node, node, on());
        (job.model.tied, job.model.mtp_layers) = (on(), u64::from(on()));
        let tower = VisionTower { depth: 3, hidden: 1024, layer: job.model.layer_kinds[0].clone(), other_parameters: 4096 };
        job.model.vision = on().then_some(tower);
        job.image_patches = if on() && job.model.vision.is_some() { 4096 } else { 0 };
        job.gpu.host_memory_bytes = host_gib << 30;
        let (runtime, constraints) = (&mut job.runtime, &mut job.constraints);
        (runtime.cp_comm_type, constraints.trains_mtp) = (cp_comm_type, trains_mtp);
        (runtime.cuda_graphs, runtime.recompute_modules) = (cuda_graphs, modules.into());
        for habit in [
            &mut runtime.transformer_engine, &mut runtime.optimizer_copies, &mut runtime.fuses_linear_loss,
            &mut runtime.fused_pointwise, &mut runtime.cast_on_gather, &mut runtime.stops_recompute_early,
            &mut runtime.gathers_logits, &mut runtime.always_sums_replicas, &mut runtime.overlap_dp, &mut runtime.overlap_tp, &mut runtime.overlap_ep,
            &mut runtime.overlap_pp, &mut constraints.copies_kv_heads, &mut constraints.free_expert_tp, &mut constraints.experts_within_shards,
            &mut runtime.grouped_experts, &mut runtime.overlap_dp_needs_zero, &mut constraints.context_needs_zero, &mut constraints.zero_needs_one_replica,
        ] {
            *habit = on();
        }
        if on() { runtime.precision = low_precision }
        if on() { runtime.loss = Loss::Plain }
        if on() { runtime.selective = Selective::Operators }
        if on() { runtime.dispatcher = Dispatcher::Deepep }
        if on() { constraints.rounds = Rounds::Equal }
        if on() { constraints.least_micro_batches = LeastMicroBatches::Stages }
        if on() { constraints.hybrid_from_zero = None }
        (runtime.post, runtime.tiles_loss, runtime.autocasts) = (post, tiles_loss, autocasts);
        if tiles_loss && post.method != Method::Sft { runtime.loss = Loss::Chunked }
        (constraints.fsdp_always_overlaps, constraints.fsdp_overlap_excludes_graphs) = (has_megatrons_fsdp, has_megatrons_fsdp);
        if is_loaded && gpus <= 4 {
            (runtime.packing, runtime.pad_multiple) = (Some(packs && post.method == Method::Sft), 64);
            (runtime.packing_window, runtime.packed_padding) = (1000, PackedPadding::Longest);
            job.samples = Some(vec![(40, 5 * samples), (200, samples), (seq_len as u32, 3)].into());
        }
        tuned(job, tuning)
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn pruning_loses_nothing(job in jobs(), fitting_share in 0.0..1.0_f64, top in 1..50_usize) {
        assert_exact(job, &GivenCounts::default(), None, fitting_share.powi(2), top);
    }

    #[test]
    fn pruning_loses_nothing_with_schedules_in_a_v(
        mut job in jobs(), fitting_share in 0.0..1.0_f64,
        schedules in prop::sample::subsequence(vec![Schedule::Interleaved, Schedule::Zbv, Schedule::Dualpipev], 1..=3),
    ) {
        (job.runtime.precision, job.runtime.loss) = (Precision::Bf16, Loss::Plain);
        (job.runtime.cuda_graphs, job.gpus) = (CudaGraphs::None, job.gpus.min(8));
        assert_exact(job, &GivenCounts::default(), Some(schedules), fitting_share, 5);
    }

    #[test]
    fn balancing_is_never_slower_and_prices_the_same_alone(
        mut job in jobs(), fitting_share in 0.0..1.0_f64,
        finely in prop::sample::select(vec![RecomputeCounts::AllOrNone, RecomputeCounts::OneCount, RecomputeCounts::PerVirtualStage]),
    ) {
        (job.constraints.recompute_counts, job.gpu.host_memory_bytes) = (finely, 2 << 40);
        job.samples = None; // The wait for other ranks is no part of a layout's own cost.
        let smallest = Walk::run(&job, &Choices::default(), Smallest::default(), &Cancel::default()).unwrap().goal.0;
        prop_assume!(smallest.is_some());
        job.gpu.memory_bytes = (smallest.unwrap().peak_bytes as f64 * (1.0 + fitting_share)) as u64;
        let [even, balanced] = [false, true].map(|on| {
            let split_options = SplitOptions { balanced: on, recompute_some: on, ..SplitOptions::default() };
            match search(&job, &budget(), &Choices { split_options, ..Choices::default() }, 5, &Cancel::default()) {
                Ok(Outcome::Ranked { candidates, balance, .. }) => (candidates, balance),
                _ => panic!("something fits"),
            }
        });
        prop_assert!(balanced.0.len() >= even.0.len() && balanced.1.lower_bound_s <= balanced.0[0].step_s);
        prop_assert!(balanced.0.iter().zip(&even.0).all(|(balanced, even)| balanced.step_s <= even.step_s));
        for candidate in balanced.0 {
            let Layout { degrees, layer_counts, recompute_counts } = candidate.layout;
            let counts = GivenCounts { layer_counts: Some(layer_counts), recompute_counts: Some(recompute_counts) };
            prop_assert_eq!(counts.check(&job, &degrees), Ok(()));
            let costed = LayoutCost::new(&job, &degrees, &counts);
            prop_assert_eq!((costed.step_s, costed.peak_bytes(), true), (candidate.step_s, candidate.peak_bytes, candidate.fits));
        }
    }

    #[test]
    fn pruning_loses_nothing_with_a_given_placement(job in jobs(), first in 0..=12_u64, recomputed in 0..4_u64, fitting_share in 0.0..1.0_f64) {
        let counts = GivenCounts {
            layer_counts: Some(vec![vec![first, 12 - first]]),
            recompute_counts: Some(vec![vec![recomputed.min(first), 0]]),
        };
        assert_exact(job, &counts, None, fitting_share, 3);
    }
}

#[test]
fn the_fewest_gpus_are_the_first_count_on_which_anything_fits() {
    for (sparse, gib) in [(false, 4.3), (false, 5.0), (true, 5.0), (true, 6.5)] {
        let sized = |gpus| {
            let mut job = Job { global_batch: 4, ..job(gpus, sparse) };
            job.gpu.memory_bytes = (gib * f64::from(1 << 30)) as u64;
            job
        };
        let fits = |&gpus: &u64| {
            let job = sized(gpus);
            every_layout(&job, &GivenCounts::default(), None)
                .iter()
                .flatten()
                .any(|layout| layout.1 <= job.gpu.memory_bytes)
        };
        assert!(!fits(&1));
        let remedy = fewest_gpus(&sized(1), &Choices::default(), &Cancel::default()).unwrap();
        assert!(remedy.fewest_gpus.is_some());
        assert_eq!(remedy.fewest_gpus, (1..=32).find(fits));
        assert_eq!(remedy.fewest_in_whole_nodes, (8..=32).step_by(8).find(fits));
    }
}

#[test]
fn each_layout_of_the_grid_is_counted_once() {
    let mut job = job(8, false);
    job.constraints.zero_with_pipeline = 1;
    let choices = Choices {
        tp: Some(vec![2]),
        cp: Some(vec![1]),
        pp: Some(vec![4]),
        vpp: Some(vec![1, 2, 4]),
        micro_batch: Some(vec![1, 4, 5]),
        ..Choices::default()
    };
    let Ok(Outcome::Ranked { legal, rejected, .. }) =
        search(&job, &budget(), &choices, 1, &Cancel::default())
    else {
        panic!()
    };
    let count = |rule: &str| {
        rejected.iter().find(|rejection| rejection.rule == rule).map_or(0, |rejection| rejection.count)
    };
    // Two of four ZeRO stages go first. Each of the rest comes with two sequence and three recompute settings.
    let each = 2 * 2 * 3;
    assert_eq!(count("zero-pipeline"), each * 9);
    assert_eq!(count("batch"), each * 3, "5 does not divide 24");
    assert_eq!(count("slots"), each * 2, "16 virtual stages for 12 layers");
    assert_eq!(count("rounds"), each, "6 micro-batches on 4 stages");
    assert_eq!(legal, each * 3);
    assert_eq!(count("memory") + count("slower") + 1, legal);
}

#[test]
fn a_cancelled_search_stops() {
    let cancel = Cancel::default();
    cancel.set();
    let outcome = search(&job(8, true), &budget(), &Choices::default(), 1, &cancel);
    assert_eq!(outcome.err(), Some(Cancelled));
}
