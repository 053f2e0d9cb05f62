//! The balancer against every layer split, each by a single estimate.

use proptest::prelude::*;

use super::*;
use crate::cancel::Cancel;
use crate::model::VisionTower;
use crate::random::tests::seeded;
use crate::training::cost::block::BlockCosts;
use crate::training::cost::replicas::Replicas;
use crate::training::estimate::LayoutCost;
use crate::training::fixtures::job;
use crate::training::pipeline::layer_split::GivenCounts;
use crate::training::spec::layout::Schedule;

const LAYERS: u64 = 7;

/// Every list that has a number from each range.
fn products(ranges: impl Iterator<Item = std::ops::RangeInclusive<u64>>) -> Vec<Vec<u64>> {
    ranges.fold(vec![Vec::new()], |lists, range| {
        lists.iter().flat_map(|list| range.clone().map(move |next| [&list[..], &[next]].concat())).collect()
    })
}

/// The time and memory of every layer split that `policy` allows.
fn every_placement(job: &Job, degrees: &Degrees, policy: Recomputed) -> Vec<(f64, u64)> {
    let virtual_stages = degrees.pp * degrees.vpp;
    let splits =
        products((0..virtual_stages).map(|virtual_stage| {
            u64::from(virtual_stage != 0 && virtual_stage + 1 != virtual_stages)..=LAYERS
        }));
    let mut all = Vec::new();
    for counts in splits.into_iter().filter(|counts| counts.iter().sum::<u64>() == LAYERS) {
        let first = |most: u64| counts.iter().map(|&count| count.min(most)).collect::<Vec<_>>();
        let choices = match policy {
            Recomputed::First(most) => vec![first(most)],
            Recomputed::BestCount => (1..=LAYERS).map(first).collect(),
            Recomputed::PerVirtualStage => products(counts.iter().map(|&count| 0..=count)),
        };
        for recomputed in choices.into_iter().filter(|recomputed| recomputed.iter().any(|&count| count > 0)) {
            let costed = LayoutCost::placed(
                job,
                degrees,
                LayerSplit::of(job, degrees.pp as usize, counts.clone(), recomputed),
            );
            all.push((costed.step_s, costed.peak_bytes()));
        }
    }
    all
}

prop_compose! {
    fn layouts()(
        (pp, vpp) in prop::sample::select(vec![(1, 1), (2, 1), (3, 1), (4, 1), (2, 2), (2, 3), (3, 2)]),
        (dp, rounds) in (1..=2_u64, 1..=4_u64),
        [sparse, tied, further, sees, gpipe] in any::<[bool; 5]>(),
        (recompute, policy) in prop::sample::select(vec![
            (Recompute::None, Recomputed::ALL),
            (Recompute::Full, Recomputed::ALL),
            (Recompute::Full, Recomputed::First(1)),
            (Recompute::Full, Recomputed::BestCount),
            (Recompute::Full, Recomputed::PerVirtualStage),
            (Recompute::Full, Recomputed::PerVirtualStage),
        ]),
    ) -> (Job, Degrees, Recomputed) {
        let mut job = Job { global_batch: dp * pp * rounds, ..job(dp * pp, sparse) };
        job.model.layer_order.truncate(LAYERS as usize);
        (job.model.tied, job.model.mtp_layers) = (tied, further.into());
        let tower = VisionTower { depth: 3, hidden: 1024, layer: job.model.layer_kinds[0].clone(), other_parameters: 4096 };
        (job.model.vision, job.image_patches) = (sees.then_some(tower), if sees { 4096 } else { 0 });
        let schedule = if gpipe && pp > 1 && vpp == 1 { Schedule::Gpipe } else { Schedule::baseline(vpp) };
        (job, Degrees { pp, vpp, dp, zero: 1, dp_shard: dp, schedule, recompute, ..Degrees::SINGLE }, policy)
    }
}

proptest! {
    #![proptest_config(seeded(250))]

    #[test]
    fn the_balancer_equals_brute_force((mut job, degrees, policy) in layouts(), fitting_share in 0.0..1.0_f64) {
        let mut all = every_placement(&job, &degrees, policy);
        all.sort_by_key(|&(_, bytes)| bytes);
        job.gpu.memory_bytes = all[(fitting_share.powi(3) * (all.len() - 1) as f64) as usize].1;
        let fitting = all.iter().filter(|placed| placed.1 <= job.gpu.memory_bytes);
        let optimum_s = fitting.map(|placed| placed.0).fold(f64::INFINITY, f64::min);

        let parts = BlockCosts::new(&job, &degrees);
        let baseline = LayerSplit::new(&job, &degrees, &GivenCounts::default());
        let freedom = Freedom { moves_layers: true, policy };
        let balancer = Balancer::new(&job, StageHardware::alike(&job, &parts, &Replicas::new(&job, &degrees)), degrees, freedom, &baseline);
        let cancel = Cancel::default();
        let work = &mut SearchBudget::new(100_000_000, &cancel);
        let forecast = balancer.forecast(&balancer.costed(&baseline, work), f64::INFINITY).unwrap();
        let placed = forecast.fastest(policy, job.gpu.memory_bytes as f64).and_then(|shares| balancer.place(&shares, work));
        let improved = placed.clone().map(|found| balancer.improved(found, work).unwrap());
        let (settled, bound_s) = balancer.settled(improved.clone(), work).unwrap();
        prop_assert!((bound_s / optimum_s - 1.0).abs() < 1e-11, "{bound_s} for {optimum_s}");

        // Each method's answer is what a single estimate makes of it, and no slower than the one before.
        let mut before_s = f64::INFINITY;
        for found in [placed, improved.clone()].into_iter().flatten().chain([settled.unwrap()]) {
            let costed = LayoutCost::placed(&job, &degrees, found.layer_split.clone());
            prop_assert_eq!((costed.step_s, costed.peak_bytes()), (found.step_s, found.peak_bytes));
            prop_assert!(found.peak_bytes <= job.gpu.memory_bytes && found.step_s <= before_s);
            prop_assert_eq!(found.layer_split.counts().iter().sum::<u64>(), LAYERS);
            before_s = found.step_s;
        }
        prop_assert!((before_s / optimum_s - 1.0).abs() < 1e-11);
        let (_, hasty_bound_s) = balancer.settled(improved, &mut SearchBudget::new(0, &cancel)).unwrap();
        prop_assert!(hasty_bound_s <= optimum_s * (1.0 + 1e-11));
    }
}
