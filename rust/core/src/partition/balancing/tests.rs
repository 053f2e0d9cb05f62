//! LPT against a scan of every slot, and bounds and refinement against every assignment.

use proptest::prelude::*;

use super::*;
use crate::random::tests::seeded;

fn whole(numbers: Vec<u32>) -> Vec<f64> {
    numbers.into_iter().map(f64::from).collect()
}

/// Small ranges give ties and zeros, and large ones give long tails.
fn costs(count: std::ops::Range<usize>) -> impl Strategy<Value = Vec<f64>> {
    prop_oneof![Just(3_u32), Just(50), Just(1_000_000)]
        .prop_flat_map(move |most| prop::collection::vec(0..most, count.clone()))
        .prop_map(whole)
}

fn plain_lpt_loads(costs: &[f64], slots: usize, most: usize) -> Vec<f64> {
    let mut falling = costs.to_vec();
    falling.sort_by(|a, b| b.total_cmp(a));
    let mut filled = vec![(0.0_f64, 0); slots];
    for (at, cost) in falling.into_iter().enumerate() {
        let open = filled.iter_mut().filter(|slot| slot.1 < if at < slots { 1 } else { most });
        let slot = open.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        *slot = (slot.0 + cost, slot.1 + 1);
    }
    filled.into_iter().map(|slot| slot.0).collect()
}

/// The latest finish, if the assignment keeps to every limit.
fn checked_makespan(problem: &Problem, speeds: &[f64], bin_of: &[u32]) -> Option<f64> {
    let mut loads = vec![0.0; problem.slots];
    for bin in 0..problem.bins() {
        let items = || (0..bin_of.len()).filter(move |&item| bin_of[item] as usize == bin);
        let room = problem.capacity.checked_sub(items().filter_map(|item| problem.tokens.get(item)).sum())?;
        if !(problem.min_items..=problem.max_items).contains(&items().count()) {
            return None;
        }
        loads[bin / problem.bins_per_slot] += items().map(|item| problem.costs[item]).sum::<f64>()
            + problem.padding.get(room as usize).unwrap_or(&0.0);
    }
    (0..problem.slots).map(|slot| loads[slot] / speeds.get(slot).unwrap_or(&1.0)).reduce(f64::max)
}

fn valid_assignments(problem: &Problem, speeds: &[f64]) -> Vec<(f64, Vec<u32>)> {
    let (bins, items) = (problem.bins() as u32, problem.costs.len() as u32);
    let all = (0..bins.pow(items))
        .map(|code| (0..items).map(|item| code / bins.pow(item) % bins).collect::<Vec<_>>());
    all.filter_map(|bin_of| Some((checked_makespan(problem, speeds, &bin_of)?, bin_of))).collect()
}

fn optimum(assignments: &[(f64, Vec<u32>)]) -> f64 {
    assignments.iter().map(|assignment| assignment.0).fold(f64::INFINITY, f64::min)
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn lpt_gives_the_loads_of_a_scan(costs in costs(20..300), slots in 1..20_usize, limited in any::<bool>()) {
        let max_items = if limited { costs.len().div_ceil(slots) } else { usize::MAX };
        // With tokens, all items take the way that a cap needs.
        for tokens in [Vec::new(), vec![0; costs.len()]] {
            let problem = Problem { max_items, tokens: &tokens, ..Problem::new(&costs, slots) };
            let bin_of = Solver::new(&problem).lpt(&[], &Cancel::default()).unwrap().unwrap();
            prop_assert_eq!(problem.loads(&bin_of), plain_lpt_loads(&costs, slots, max_items));
        }
    }

    #[test]
    fn lpt_takes_the_tightest_bin_of_the_lightest_slot_however_many_it_has(
        tokens in prop::collection::vec(1..=50_u32, 120..300),
        (slots, bins_per_slot) in (1..4_usize, 10..40_usize),
    ) {
        // They fall already, and no two slots come to the same load.
        let costs: Vec<f64> = (0..tokens.len()).map(|item| 1.0 / libm::log(item as f64 + 2.0)).collect();
        let problem = Problem { tokens: &tokens, capacity: 120, bins_per_slot, ..Problem::new(&costs, slots) };
        let (mut loads, mut rooms) = (vec![0.0_f64; slots], vec![120; problem.bins()]);
        let place = |(item, &size): (usize, &u32)| {
            let least_room = if item < problem.bins() { 120 } else { size };
            let open = (0..problem.bins()).filter(|&bin| rooms[bin] >= least_room);
            let bin = open.min_by_key(|&bin| (loads[bin / bins_per_slot].to_bits(), rooms[bin]))?;
            loads[bin / bins_per_slot] += costs[item];
            rooms[bin] -= size;
            Some(bin as u32)
        };
        let scanned: Option<Vec<u32>> = tokens.iter().enumerate().map(place).collect();
        prop_assert_eq!(Solver::new(&problem).lpt(&[], &Cancel::default()).unwrap(), scanned);
    }

    #[test]
    fn a_whole_bin_that_is_traded_leaves_both_in_order(costs in costs(4..120)) {
        let problem = Problem::new(&costs, 2);
        let solver = Solver::new(&problem);
        let mut layout = solver.layout(&(0..costs.len() as u32).map(|item| item % 2).collect::<Vec<_>>());
        layout.swap(assignment::Offer::Bundle, [0, 1], [assignment::EVERYTHING, 0b11]);
        let ids = |layout: &Layout, bin: usize| layout.bins[bin].items().iter().map(|item| item.id).collect::<Vec<_>>();
        let fresh = solver.layout(&layout.bin_of());
        prop_assert_eq!([ids(&layout, 0).len(), ids(&layout, 1).len()], [2, costs.len() - 2]);
        prop_assert_eq!([ids(&layout, 0), ids(&layout, 1)], [ids(&fresh, 0), ids(&fresh, 1)]);
        prop_assert_eq!(layout.loads(), fresh.loads());
    }

    #[test]
    fn a_few_items_are_balanced_optimally(
        costs in costs(0..8),
        speeds in prop::collection::vec(1..5_u32, 1..4).prop_map(whole),
        (equal_counts, unequal) in any::<(bool, bool)>(),
    ) {
        let (ranks, speeds) = (speeds.len(), if unequal { &speeds[..] } else { &[] });
        let (min_items, max_items) =
            if equal_counts { (costs.len() / ranks, costs.len().div_ceil(ranks)) } else { (0, usize::MAX) };
        let problem = Problem { min_items, max_items, ..Problem::new(&costs, ranks) };
        let optimum = optimum(&valid_assignments(&problem, speeds));
        let balanced = balance(&costs, ranks, equal_counts, speeds, &Cancel::default()).unwrap();
        prop_assert!(checked_makespan(&problem, speeds, &balanced.bin_of).unwrap() <= optimum * (1.0 + TOLERANCE));
        prop_assert!(Solver::new(&problem).lower_bound(speeds).max(balanced.lower_bound) <= optimum * (1.0 + 1e-12));
    }

    #[test]
    fn a_window_of_two_rounds_has_a_true_bound_and_is_searched_exactly(
        items in prop::collection::vec((0..100_u32, 1..=10_u32), 4..7),
    ) {
        let (costs, tokens): (Vec<u32>, Vec<u32>) = items.into_iter().unzip();
        let costs = whole(costs);
        let problem = Problem { tokens: &tokens, capacity: 14, ..Problem::new(&costs, 4) };
        let in_turn = |bin_of: &[u32]| problem.loads(bin_of).chunks(2).map(|round| round[0].max(round[1])).sum();
        let windows: Vec<_> =
            valid_assignments(&problem, &[]).into_iter().map(|(_, bin_of)| (in_turn(&bin_of), bin_of)).collect();
        prop_assume!(!windows.is_empty());
        let solver = Solver::new(&problem);
        prop_assert!(solver.window_bound(2) <= optimum(&windows));
        let finished = solver.finish(windows[0].1.clone(), Timing::Rounds(2), 0.0, 0.0);
        prop_assert!(Timing::Rounds(2).of(&problem.loads(&finished.bin_of)) <= optimum(&windows));
    }

    #[test]
    fn under_a_cap_the_bound_holds_and_the_worst_start_only_improves(
        items in prop::collection::vec((0..100_u32, 1..=8_u32), 4..7),
        (slots, bins_per_slot) in prop_oneof![Just((2, 1)), Just((3, 1)), Just((2, 2))],
        padding in prop_oneof![Just(Vec::new()), prop::collection::vec(0..40_u32, 15).prop_map(whole)],
    ) {
        let (costs, tokens): (Vec<u32>, Vec<u32>) = items.into_iter().unzip();
        let costs = whole(costs);
        let problem =
            Problem { tokens: &tokens, capacity: 14, padding: &padding, bins_per_slot, ..Problem::new(&costs, slots) };
        let assignments = valid_assignments(&problem, &[]);
        prop_assume!(!assignments.is_empty());
        let (solver, optimum, cancel) = (Solver::new(&problem), optimum(&assignments), Cancel::default());
        prop_assert!(solver.lower_bound(&[]) <= optimum * (1.0 + 1e-12));
        if let Some(bin_of) = solver.lpt(&[], &cancel).unwrap() {
            prop_assert!(checked_makespan(&problem, &[], &bin_of).is_some());
        }

        let (worst, start) = assignments.iter().max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        let mut layout = solver.layout(start);
        layout.refine(0..slots, &[], 0.0, &mut SearchBudget::new(1_000_000, &cancel)).unwrap();
        prop_assert_eq!(layout.loads(), problem.loads(&layout.bin_of()));
        prop_assert!(checked_makespan(&problem, &[], &layout.bin_of()).unwrap() <= *worst);
        if padding.is_empty() {
            let finished = solver.finish(start.clone(), Timing::Speeds(&[]), 0.0, 0.0);
            prop_assert_eq!(checked_makespan(&problem, &[], &finished.bin_of), Some(optimum));
        }
    }
}
