//! Each method by itself against exhaustive search. Through [`pack`], one that works would hide one that does not.

use proptest::prelude::*;

use super::local_search::remove_bins;
use super::pattern_lp::Relaxation;
use super::*;
use crate::random::tests::seeded;
use crate::search_budget::SearchBudget;

const BUDGET: [f64; 1] = [6.0];

#[derive(Clone, Debug)]
struct Case {
    capacity: u32,
    max_samples: u32,
    lengths: Vec<u32>,
    /// Empty if there is no budget.
    footprints: Vec<f64>,
}

fn cases(most: usize) -> impl Strategy<Value = Case> {
    (4..60_u32, prop_oneof![Just(u32::MAX), 1..5_u32], prop::bool::weighted(0.3), 1..4_u32).prop_flat_map(
        move |(capacity, max_samples, budgeted, shrink)| {
            prop::collection::vec((1..=capacity / shrink, 0..=6_u32), 1..=most).prop_map(move |samples| {
                Case {
                    capacity,
                    max_samples,
                    lengths: samples.iter().map(|sample| sample.0).collect(),
                    footprints: samples.iter().filter(|_| budgeted).map(|sample| sample.1.into()).collect(),
                }
            })
        },
    )
}

impl Case {
    fn rules(&self) -> Rules<'_> {
        let caps: &[f64] = if self.footprints.is_empty() { &[] } else { &BUDGET };
        let budgets = Budgets { caps, footprints: &self.footprints };
        Rules { max_samples: self.max_samples, ..Rules::plain(self.capacity, budgets) }
    }

    fn instance(&self) -> Instance {
        Classes::new(&self.lengths, &[], &Histogram::of(&self.lengths).unwrap(), &self.rules()).instance
    }

    fn fits(&self, samples: &[usize]) -> bool {
        samples.len() <= self.max_samples as usize
            && samples.iter().map(|&at| self.lengths[at]).sum::<u32>() <= self.capacity
            && samples.iter().filter_map(|&at| self.footprints.get(at)).sum::<f64>() <= BUDGET[0]
    }

    /// The fewest bins for every subset of the samples, from those of its own subsets.
    fn optimum(&self) -> u32 {
        let samples = self.lengths.len();
        let fits: Vec<bool> = (0..1_usize << samples)
            .map(|set| self.fits(&(0..samples).filter(|at| set >> at & 1 == 1).collect::<Vec<_>>()))
            .collect();
        let mut fewest = vec![0; fits.len()];
        for set in 1..fits.len() {
            let bins = std::iter::successors(Some(set), |bin| Some((bin - 1) & set).filter(|&bin| bin > 0));
            fewest[set] = 1 + bins.filter(|&bin| fits[bin]).map(|bin| fewest[set ^ bin]).min().unwrap();
        }
        fewest[fits.len() - 1]
    }
}

fn assert_valid(instance: &Instance, solution: &Solution) {
    let (mut counts, mut bins) = (vec![0; instance.counts.len()], 0);
    for pattern in solution.patterns() {
        let items: Vec<usize> = pattern.items().map(|class| class as usize).collect();
        assert!((1..=instance.max_items as usize).contains(&items.len()));
        assert!(items.iter().map(|&class| instance.sizes[class]).sum::<u32>() <= instance.capacity);
        assert!(items.iter().filter_map(|&class| instance.footprints.get(class)).sum::<f64>() <= BUDGET[0]);
        for class in items {
            counts[class] += pattern.bins;
        }
        bins += pattern.bins;
    }
    assert_eq!((&counts, bins), (&instance.counts, solution.bins));
}

fn plain_best_fit(mut lengths: Vec<u32>, capacity: u32) -> Vec<u32> {
    lengths.sort_unstable_by(|a, b| b.cmp(a));
    let mut fills: Vec<u32> = Vec::new();
    for length in lengths {
        match fills.iter_mut().filter(|fill| **fill + length <= capacity).max() {
            Some(fill) => *fill += length,
            None => fills.push(length),
        }
    }
    fills.sort_unstable();
    fills
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn no_bound_is_above_the_optimum(case in cases(9)) {
        let (instance, optimum, cancel) = (case.instance(), case.optimum(), Cancel::default());
        prop_assert!(bound::by_totals(&instance) <= optimum);
        prop_assert!(bound::by_sizes(&instance) <= optimum);
        for steps in [300, 10_000_000] {
            let work = &mut SearchBudget::new(steps, &cancel);
            prop_assert!(Relaxation::solve(&instance, work).unwrap().lower_bound(&instance, work) <= optimum);
        }
    }

    #[test]
    fn local_search_reaches_the_optimum_from_a_bin_for_each_sample(case in cases(9)) {
        let (instance, optimum) = (case.instance(), case.optimum());
        prop_assume!(optimum > 1); // The pool ends as two bins, and any greedy start has found one if one will do.
        let apart = (0..).zip(&instance.counts).map(|(class, &count)| instance::Pattern::new(count, vec![class]));
        let cancel = Cancel::default();
        let work = &mut SearchBudget::new(10_000_000, &cancel);
        let solution = remove_bins(&instance, &Solution::new(apart.collect()), optimum, work).unwrap();
        assert_valid(&instance, &solution);
        prop_assert_eq!(solution.bins, optimum);
    }

    #[test]
    fn scarcest_first_keeps_to_every_limit(case in cases(200), spread in any::<bool>()) {
        let instance = case.instance();
        assert_valid(&instance, &scarcest_first(&instance, spread, &Cancel::default()).unwrap());
    }

    #[test]
    fn the_histogram_gives_the_bins_of_plain_best_fit_decreasing(case in cases(200)) {
        let instance = Case { max_samples: u32::MAX, footprints: Vec::new(), ..case.clone() }.instance();
        let fills = best_fit_decreasing(&instance, &Cancel::default()).unwrap().fills(&instance.sizes);
        let mut fills: Vec<u32> = fills.into_iter().flat_map(|(fill, bins)| vec![fill; bins as usize]).collect();
        fills.sort_unstable();
        prop_assert_eq!(fills, plain_best_fit(case.lengths, case.capacity));
    }

    #[test]
    fn each_sample_is_dealt_a_bin_that_has_room(case in cases(200)) {
        let mut bin_of = vec![0; case.lengths.len()];
        let packing = pack(&case.lengths, &case.rules(), Effort::Brief, &mut bin_of, &Cancel::default()).unwrap();
        let mut bins = vec![Vec::new(); packing.bins as usize];
        for (sample, &bin) in bin_of.iter().enumerate() {
            bins[bin as usize].push(sample);
        }
        prop_assert!(bins.iter().all(|bin| !bin.is_empty() && case.fits(bin)));
        let fills = bins.iter().map(|bin| bin.iter().map(|&sample| case.lengths[sample]).sum::<u32>());
        prop_assert!(fills.eq(packing.fills.iter().flat_map(|&(fill, bins)| vec![fill; bins as usize])));
    }
}

#[test]
fn thorough_finds_full_bins_that_best_fit_misses() {
    // Best fit pairs the longest samples, where only one of each length fills a bin.
    let lengths = [[44_u32, 31, 25]; 1000].concat();
    let rules = Rules::plain(100, Budgets::default());
    let bins = |effort| pack(&lengths, &rules, effort, &mut vec![0; 3000], &Cancel::default()).unwrap().bins;
    assert!(bins(Effort::Default) > 1050);
    assert_eq!(bins(Effort::Thorough), 1000);
}
