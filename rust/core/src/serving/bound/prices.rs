//! At any prices for time, GPUs and energy, each stage has a least that it must pay, whatever the others do.
//! Those add up to a cut: an inequality that every plan obeys (Lagrangian relaxation).
//!
//! A stage is relaxed to one lead replica, which gives its first output, and a fractional number of the replica
//! that is cheapest for the rest of the work. That covers any number of groups.

use crate::serving::metrics::Outcome;
use crate::serving::problem::{Pace, Problem};

/// The totals of a plan, from which every metric follows.
pub type Point = [f64; AXES];
pub const AXES: usize = 6;
pub const TIME: usize = 0;
pub const FIRST: usize = 1;
/// The hourly price of the GPUs in use.
pub const RENT: usize = 2;
/// With `IDLE`, as [`Pace`] divides energy.
pub const WORK: usize = 3;
pub const IDLE: usize = 4;
pub const GPUS: usize = 5;

/// Prices, none of them negative.
#[derive(Clone, Debug, Default)]
pub struct Prices {
    pub on: Point,
    /// For a GPU of each type.
    pub fleet: Vec<f64>,
    /// Where stages overlap, how `on[TIME]` is divided among the paths on which each is the slowest. The stages
    /// without GPUs come last, as one.
    pub paths: Vec<f64>,
}

/// Every plan has `prices.on · point >= least`.
#[derive(Clone, Debug)]
pub struct Cut {
    pub prices: Prices,
    /// The least that each stage pays, and last the stages without GPUs.
    pub floors: Vec<f64>,
    pub least: f64,
}

/// A relaxed way to run a stage.
#[derive(Clone, Copy, Debug)]
pub struct Mix {
    pub time_s: f64,
    pub first_s: f64,
    pub work_j: f64,
    /// The lead's config. None for the stages without GPUs.
    pub lead: Option<usize>,
    /// The config of the rest, and how many replicas.
    pub bulk: Option<(usize, f64)>,
}

impl Mix {
    pub fn replicas(&self) -> impl Iterator<Item = (usize, f64)> {
        self.lead.map(|config| (config, 1.0)).into_iter().chain(self.bulk)
    }
}

impl Prices {
    /// What a stage pays for a second of its time.
    pub fn time(&self, stage: usize) -> f64 {
        self.paths.get(stage).copied().unwrap_or(self.on[TIME])
    }

    /// What a stage pays for a second before its first output, which lies on every path but its own.
    pub fn first(&self, stage: usize) -> f64 {
        self.on[FIRST] + (self.on[TIME] - self.time(stage)).max(0.0)
    }

    /// What holding a replica costs.
    pub fn replica(&self, problem: &Problem, pace: &Pace) -> f64 {
        let rent = self.on[RENT] * problem.workflow.gpus[pace.gpu].price_per_hour;
        pace.devices as f64 * (self.fleet[pace.gpu] + rent + self.on[GPUS]) + self.on[IDLE] * pace.idle_w
    }
}

pub fn dot(a: &Point, b: &Point) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Prices the stages of a problem.
pub struct Pricer<'a> {
    pub problem: &'a Problem<'a>,
    /// For each stage, one replica of each usable config.
    pub lone: Vec<Vec<Mix>>,
}

impl<'a> Pricer<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        let lone = |stage: usize, config: usize| {
            let Outcome { time_s, first_s, work_j, idle_w } = problem.alone(stage, config);
            let work_j = (work_j + (idle_w - problem.paces[stage][config].idle_w) * time_s).max(0.0);
            Mix { time_s, first_s, work_j, lead: Some(config), bulk: None }
        };
        let all = |stage: usize| problem.usable[stage].iter().map(|&config| lone(stage, config)).collect();
        let mut lone: Vec<Vec<Mix>> = problem.stages().map(all).collect();
        let Outcome { time_s, first_s, .. } = problem.fixed;
        lone.push(vec![Mix { time_s, first_s, work_j: 0.0, lead: None, bulk: None }]);
        Self { problem, lone }
    }

    /// The cut at these prices, and the mix with which each stage pays least.
    pub fn cut(&self, prices: Prices) -> (Cut, Vec<Mix>) {
        let (floors, mixes): (Vec<f64>, _) =
            (0..self.lone.len()).map(|stage| self.cheapest(stage, &prices)).unzip();
        let fleet: f64 =
            prices.fleet.iter().zip(self.problem.fleet).map(|(price, &n)| price * n as f64).sum();
        // Shrunk by more than it can have been rounded.
        let least = floors.iter().sum::<f64>() * (1.0 - 1e-13) - fleet;
        (Cut { prices, floors, least }, mixes)
    }

    fn cheapest(&self, stage: usize, prices: &Prices) -> (f64, Mix) {
        let (per_s, per_first_s, per_j) = (prices.time(stage), prices.first(stage), prices.on[WORK]);
        let held = |config: usize| prices.replica(self.problem, &self.problem.paces[stage][config]);
        let paid = |mix: &Mix| {
            let replicas: f64 = mix.replicas().map(|(config, replicas)| held(config) * replicas).sum();
            per_s * mix.time_s + per_first_s * mix.first_s + per_j * mix.work_j + replicas
        };
        let mut best = (f64::INFINITY, self.lone[stage][0]);
        let offer = |best: &mut (f64, Mix), mix: Mix| {
            if paid(&mix) < best.0 {
                *best = (paid(&mix), mix);
            }
        };
        if stage == self.problem.stages().end || !self.problem.is_split(stage) {
            self.lone[stage].iter().for_each(|&mix| offer(&mut best, mix));
            return best;
        }

        // A stage pays at least what its cheapest replica would, doing all of the work in fractions.
        let (paces, usable) = (&self.problem.paces[stage], &self.problem.usable[stage]);
        let unled = |&config: &usize| {
            let pace = &paces[config];
            let owed = held(config) * pace.whole_s;
            let working_s = balance(per_s, owed, pace.least_s - pace.start_s, pace.whole_s);
            (per_s * (pace.start_s + working_s) + owed / working_s + per_j * pace.work_j, config)
        };
        let mut bulks: Vec<(f64, usize)> = usable.iter().map(unled).collect();
        bulks.sort_by(|a, b| a.0.total_cmp(&b.0));
        let soonest_s = usable.iter().map(|&config| paces[config].first_s).fold(f64::INFINITY, f64::min);
        for (floor, bulk) in bulks {
            if floor + per_first_s * soonest_s >= best.0 {
                break;
            }
            let per_replica = held(bulk);
            for lead in std::iter::once(bulk).chain(usable.iter().copied().filter(|&lead| lead != bulk)) {
                if floor + per_first_s * paces[lead].first_s < best.0 {
                    let both = Pair { lead: &paces[lead], bulk: &paces[bulk], configs: (lead, bulk) };
                    both.times_s(per_s, per_j, per_replica, |time_s| offer(&mut best, both.mix(time_s)));
                }
            }
        }
        best
    }
}

/// The time from `least_s` to `most_s` at which `per_s * time + owed / time` is least.
pub fn balance(per_s: f64, owed: f64, least_s: f64, most_s: f64) -> f64 {
    if per_s > 0.0 { (owed / per_s).sqrt().min(most_s).max(least_s) } else { most_s.max(least_s) }
}

struct Pair<'a> {
    lead: &'a Pace,
    bulk: &'a Pace,
    configs: (usize, usize),
}

impl Pair<'_> {
    /// A lead that is wasteful of energy need not take all the work that it could, so it is priced as the bulk.
    fn lead_work_j(&self) -> f64 {
        self.lead.work_j.min(self.bulk.work_j)
    }

    fn mix(&self, time_s: f64) -> Mix {
        let rest = (1.0 - (time_s - self.lead.start_s) / self.lead.whole_s).max(0.0);
        Mix {
            time_s,
            first_s: self.lead.first_s,
            work_j: (1.0 - rest) * self.lead_work_j() + rest * self.bulk.work_j,
            lead: Some(self.configs.0),
            bulk: Some((self.configs.1, rest / self.bulk.share(time_s))),
        }
    }

    /// The times among which the cheapest lies. The price is convex in time; with whole units it is convex
    /// over the bulk's steps, and linear between them.
    fn times_s(&self, per_s: f64, per_j: f64, per_replica: f64, mut offer: impl FnMut(f64)) {
        let Self { lead, bulk, .. } = self;
        let least_s = lead.least_s.max(bulk.least_s);
        let most_s = (lead.start_s + lead.whole_s).max(least_s);
        let slope = per_s + per_j * (self.lead_work_j() - bulk.work_j) / lead.whole_s;
        let owed = (1.0 - (bulk.start_s - lead.start_s) / lead.whole_s).max(0.0) * per_replica * bulk.whole_s;
        let working_s = balance(slope, owed, least_s - bulk.start_s, most_s - bulk.start_s);
        let Some(step_s) = bulk.step_s else { return offer((bulk.start_s + working_s).max(least_s)) };
        let rounds = (working_s / step_s) as u64 as f64;
        for time_s in
            [least_s, most_s, bulk.start_s + rounds * step_s, bulk.start_s + (rounds + 1.0) * step_s]
        {
            offer(time_s.clamp(least_s, most_s));
        }
    }
}
