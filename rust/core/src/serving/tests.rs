//! The solvers against every allocation of small random workflows.

use proptest::prelude::*;

use super::bound::{Bound, branch};
use super::goal::Goal;
use super::greedy::greedy;
use super::metrics::{Metric, Metrics};
use super::naive::naive;
use super::problem::Problem;
use super::smallest::smallest;
use super::solve::{Effort, Solved, prove, solve};
use super::workflow::{Allocation, Config, FixedStage, Gpu, Group, Grow, NaiveShare, Rules, Stage, Workflow};
use crate::cancel::Cancel;
use crate::random::Random;
use crate::random::tests::seeded;
use crate::search_budget::SearchBudget;

const METRICS: [Metric; 9] = [
    Metric::TimeS,
    Metric::TtffS,
    Metric::Cost,
    Metric::EnergyJ,
    Metric::FirstChunkS,
    Metric::TbfS,
    Metric::CostGpus,
    Metric::CostPerHour,
    Metric::Gpus,
];

struct Dice(Random);

impl Dice {
    fn count(&mut self, most: u64) -> u64 {
        1 + self.0.below(most as usize) as u64
    }

    fn amount(&mut self, most: f64) -> f64 {
        self.count(1000) as f64 * most / 1000.0
    }

    fn one_in(&mut self, odds: u64) -> bool {
        self.count(odds) == 1
    }

    fn stage(&mut self, types: usize) -> Stage {
        let units: Vec<u64> = (0..self.count(2)).map(|_| self.count(20)).collect();
        let mut configs = Vec::new();
        for (gpu, devices) in (0..types).flat_map(|gpu| [1, 2, 3, 4].map(|devices| (gpu, devices))) {
            if self.one_in(2) || (gpu, devices) == (0, 1) {
                let slowest_s = 10.0 / (devices as f64).sqrt();
                configs.push(Config {
                    gpu,
                    devices,
                    unit_s: units.iter().map(|_| self.amount(slowest_s)).collect(),
                    setup_s: if self.one_in(3) { self.amount(20.0) } else { 0.0 },
                    first_s: self.amount(2.0 * slowest_s),
                    weight_s: self.amount(slowest_s),
                    power_w: self.amount(300.0 * devices as f64),
                    first_power_w: self.one_in(4).then(|| self.amount(500.0)),
                });
            }
        }
        let naive = NaiveShare {
            weight: self.count(9) - 1,
            grow: if self.one_in(2) { Grow::Devices } else { Grow::Replicas },
            start: self.count(3),
            one_server: self.count(3),
            replica_cap: self.one_in(2).then(|| self.count(4)),
        };
        let (idle_counts, power_per_group) = (!self.one_in(5), self.one_in(5));
        Stage {
            split: !self.one_in(4),
            max_replicas: self.count(9),
            units,
            configs,
            naive,
            idle_counts,
            power_per_group,
        }
    }

    fn workflow(&mut self) -> (Workflow, Vec<u64>) {
        let types = self.count(2) as usize;
        let gpu = |dice: &mut Self| Gpu {
            price_per_hour: dice.amount(5.0),
            server_size: dice.count(5),
            idle_w: dice.amount(90.0),
        };
        let fixed = |dice: &mut Self| FixedStage {
            time_s: dice.amount(30.0),
            first_s: dice.amount(3.0),
            price: dice.amount(0.1),
        };
        let workflow = Workflow {
            rules: if self.one_in(2) { Rules::Deployable } else { Rules::Streamwise },
            playback_s: self.amount(150.0),
            later_frames: self.count(100),
            overlap: self.one_in(3),
            naive_extra_weight: self.count(3) - 1,
            gpus: (0..types).map(|_| gpu(self)).collect(),
            stages: (0..self.count(3)).map(|_| self.stage(types)).collect(),
            fixed: (1..self.count(3)).map(|_| fixed(self)).collect(),
        };
        (workflow, (0..types).map(|_| self.count(12 / types as u64)).collect())
    }

    /// Limits are taken from plans, so that they bind, and are sometimes met exactly or by none.
    fn goal(&mut self, plans: &[Metrics]) -> Goal {
        let factors = match self.count(4) {
            1 => vec![METRICS[self.0.below(METRICS.len())]],
            _ => (0..self.count(2)).map(|_| METRICS[self.0.below(4)]).collect(),
        };
        let limit = |dice: &mut Self| {
            let metric = METRICS[dice.0.below(METRICS.len())];
            let reached = plans[dice.0.below(plans.len())][metric];
            (metric, (reached * if dice.one_in(2) { 1.0 } else { dice.amount(1.0).sqrt() }).max(1e-9))
        };
        Goal { factors, limits: (1..self.count(3)).map(|_| limit(self)).collect() }
    }
}

/// The metrics of every allocation that fits, by the evaluator that users call.
fn every_plan(workflow: &Workflow, fleet: &[u64]) -> Vec<Metrics> {
    fn fill(
        workflow: &Workflow,
        fleet: &[u64],
        at: (usize, usize),
        allocation: &mut Allocation,
        free: &mut [u64],
        all: &mut Vec<Metrics>,
    ) {
        let Some(stage) = workflow.stages.get(at.0) else {
            if workflow.held(allocation).iter().zip(fleet).all(|(held, &most)| held.reach <= most) {
                all.push(workflow.evaluate(allocation).metrics);
            }
            return;
        };
        let Some(config) = stage.configs.get(at.1) else {
            let replicas: u64 = allocation[at.0].iter().map(|group| group.replicas).sum();
            if replicas == 1 || (stage.split && replicas > 1) {
                fill(workflow, fleet, (at.0 + 1, 0), allocation, free, all);
            }
            return;
        };
        fill(workflow, fleet, (at.0, at.1 + 1), allocation, free, all);
        if workflow.rules == Rules::Streamwise || workflow.gpus[config.gpu].holds(config.devices) {
            for replicas in 1..=stage.max_replicas.min(free[config.gpu] / config.devices) {
                allocation[at.0].push(Group { config: at.1, replicas });
                free[config.gpu] -= replicas * config.devices;
                fill(workflow, fleet, (at.0, at.1 + 1), allocation, free, all);
                free[config.gpu] += replicas * config.devices;
                allocation[at.0].pop();
            }
        }
    }
    let mut all = Vec::new();
    fill(
        workflow,
        fleet,
        (0, 0),
        &mut vec![Vec::new(); workflow.stages.len()],
        &mut fleet.to_vec(),
        &mut all,
    );
    all
}

fn check(seed: u64) {
    let mut dice = Dice(Random::new(seed, 0));
    let ((workflow, fleet), cancel) = (dice.workflow(), &Cancel::default());
    let plans = every_plan(&workflow, &fleet);
    if plans.is_empty() {
        let problem =
            Problem::new(&workflow, &fleet, Goal { factors: vec![Metric::TimeS], limits: Vec::new() });
        assert!(smallest(&problem).is_err_and(|no_room| no_room.proved));
        return;
    }
    let problem = Problem::new(&workflow, &fleet, dice.goal(&plans));
    let least_within = |excess: f64| {
        let scores = plans.iter().map(|metrics| problem.goal.score(metrics));
        scores.filter(|score| score.excess <= excess).map(|score| score.value).fold(f64::INFINITY, f64::min)
    };
    let least = least_within(0.0);
    // A plan that is over a limit only by rounding can be neither taken nor ruled out.
    let is_provable = !problem.needs_packing.contains(&true) && least_within(1e-12) >= least;
    let is_least = |value: f64| value <= least * (1.0 + 1e-9);
    let start = smallest(&problem).unwrap();

    let bound = Bound::new(&problem, &mut SearchBudget::new(1 << 22, cancel)).unwrap();
    assert!(is_least(bound.value), "{} is above {least}", bound.value);
    // With no plan to stop at, so that every kind of branch is taken.
    let leaves = branch(bound.clone(), f64::INFINITY, &mut SearchBudget::new(1 << 23, cancel)).unwrap();
    assert!(is_least(leaves[0].value), "{} is above {least}", leaves[0].value);
    // From the worst of starts, so that local search hides no fault in the exact one.
    let from_start = Solved { best: start.clone(), lower_bound: 0.0 };
    let exact = prove(&problem, &bound, from_start, &mut SearchBudget::new(1 << 32, cancel)).unwrap();
    for Solved { best, lower_bound } in [exact, solve(&problem, &start, Effort::Full(1), cancel).unwrap()] {
        assert!(is_least(lower_bound), "{lower_bound} is above {least}");
        assert_eq!(best.metrics, workflow.evaluate(&best.allocation).metrics);
        if is_provable {
            assert_eq!(best.score.is_feasible(), least.is_finite());
            assert!(is_least(best.score.value), "{} is above {least}", best.score.value);
            assert!(lower_bound >= least * (1.0 - 1e-9), "{lower_bound} is below {least}");
        }
    }
    assert!(plans.contains(&greedy(&problem, &start, cancel).unwrap().metrics));
    let baseline = naive(&problem, &(0..fleet.len()).collect::<Vec<_>>(), &start);
    assert!(workflow.held(&baseline.allocation).iter().zip(&fleet).all(|(held, &most)| held.reach <= most));
}

#[test]
fn rebates_that_cancel_leave_no_false_cut() {
    check(17_441_606_924_261_063_804);
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn bounds_hold_and_small_fleets_are_solved_exactly(seed: u64) {
        check(seed);
    }
}
