//! How fast the stages of an arrangement could work through a model, before any layer is placed.

use std::cell::OnceCell;

use super::ROUNDING;
use super::parts::Parts;
use crate::partition::split::{Team as Workers, split_among_teams};
use crate::training::cost::block::{BlockCost, BlockCosts};
use crate::training::cost::layer_time::TimeBreakdown;
use crate::training::cost::layer_time::least_routed_s;
use crate::training::cost::local_shape::LocalShape;
use crate::training::spec::devices::MOST_TYPES;
use crate::training::spec::job::Job;
use crate::training::spec::layout::{Degrees, Recompute};

/// The model's layers, as the bounds need them.
pub struct Layers {
    /// How many there are of each kind.
    counts: Vec<u64>,
    /// The kind that most of the model is made of.
    common: usize,
    /// Whether every stage has its even share, whatever its speed.
    is_even: bool,
    /// The job on each type without its routed experts, if it has any.
    without_experts: Vec<Job>,
}

impl Layers {
    pub fn new(job: &Job, is_even: bool) -> Self {
        let order = &job.model.layer_order;
        let count = |kind: usize| order.iter().filter(|&&each| each == kind).count() as u64;
        Self {
            counts: (0..job.model.layer_kinds.len()).map(count).collect(),
            common: order[order.len() / 2],
            is_even,
            without_experts: job
                .types
                .iter()
                .filter(|own| own.has_experts())
                .map(Job::without_experts)
                .collect(),
        }
    }

    /// The speeds if experts cost only their arithmetic, which hold however they are spread. `None` without experts.
    pub fn with_bare_experts(&self, job: &Job, degrees: &Degrees) -> Option<Speeds<'_>> {
        let times = |(own, dense): (&Job, &Job)| {
            let (parts, shape) = (
                BlockCosts::at_best(dense, degrees),
                LocalShape::new(own, degrees, own.best_speedups(degrees)),
            );
            // The experts' work may fill the time spent waiting for the host.
            let mut times = times(&parts, Recompute::None, |time| time.total_s() - time.launch_s);
            for (time_s, layer) in times.iter_mut().zip(&job.model.layer_kinds) {
                *time_s += least_routed_s(&shape, layer);
            }
            times
        };
        let times: Vec<_> = job.types.iter().zip(&self.without_experts).map(times).collect();
        (!times.is_empty()).then(|| Speeds::new(self, times))
    }
}

/// The time of each kind of layer, and then of the model's two ends.
fn times(parts: &BlockCosts, recompute: Recompute, time_s: impl Fn(&TimeBreakdown) -> f64) -> Vec<f64> {
    parts.layers.iter().chain([&parts.front, &parts.back]).map(|part| time_s(&part[recompute].time)).collect()
}

/// The most micro-batches that a stage of each type takes through the whole model in a second.
#[derive(Clone, Copy)]
pub struct ModelRates([f64; MOST_TYPES]);

impl ModelRates {
    /// See [`Speeds::shared_s`].
    pub fn shared_s(&self, counts: &[u64]) -> f64 {
        ROUNDING / counts.iter().zip(self.0).map(|(&count, speed)| count as f64 * speed).sum::<f64>()
    }
}

/// How fast each type is.
pub struct Speeds<'a> {
    layers: &'a Layers,
    /// For each type, what [`times`] gives.
    times: Vec<Vec<f64>>,
    pub models: ModelRates,
    /// The layers that take at least as long as the common one, on every type.
    costly: u64,
}

impl<'a> Speeds<'a> {
    fn new(layers: &'a Layers, times: Vec<Vec<f64>>) -> Self {
        let counts = || layers.counts.iter().chain(&[1, 1]).map(|&count| count as f64).enumerate();
        let whole_s: [f64; MOST_TYPES] = std::array::from_fn(|kind| {
            times.get(kind).map_or(0.0, |own| counts().map(|(at, n)| n * own[at]).sum())
        });
        // A type may be better at some parts than at others, so each counts where it is the least share of the whole.
        let least_share =
            |at: usize| times.iter().zip(whole_s).map(|(own, all_s)| own[at] / all_s).fold(1.0, f64::min);
        let shares: f64 = counts().map(|(at, count)| count * least_share(at)).sum();
        let is_costly = |kind: &usize| times.iter().all(|own| own[*kind] >= own[layers.common]);
        let costly = (0..layers.counts.len()).filter(is_costly).map(|kind| layers.counts[kind]).sum();
        Self { layers, models: ModelRates(whole_s.map(|all_s| 1.0 / (all_s * shares))), costly, times }
    }

    /// With so many stages of each type, the busiest takes no less than this for a micro-batch.
    pub fn stage_s(&self, counts: &[u64]) -> f64 {
        let whole_s = if self.layers.is_even { self.evenly_s(counts) } else { self.by_speed_s(counts) };
        self.shared_s(counts).max(ROUNDING * whole_s)
    }

    /// The same if layers could be cut, which is a weaker bound and far quicker to find.
    pub fn shared_s(&self, counts: &[u64]) -> f64 {
        self.models.shared_s(counts)
    }

    /// Whole layers, each to the stage that would finish it first.
    fn by_speed_s(&self, counts: &[u64]) -> f64 {
        let mut teams = [Workers::default(); MOST_TYPES];
        for ((team, &workers), own) in teams.iter_mut().zip(counts).zip(&self.times) {
            *team = Workers { workers, unit_s: own[self.layers.common], ..*team };
        }
        let teams = &mut teams[..counts.len()];
        split_among_teams(self.costly, teams);
        teams.iter().map(|team| team.finish_s(team.each + u64::from(team.extra > 0))).fold(0.0, f64::max)
    }

    /// The fewest layers that any stage has, on the slowest type. All but a few are costly.
    fn evenly_s(&self, counts: &[u64]) -> f64 {
        let all: u64 = self.layers.counts.iter().sum();
        let fewest = all / counts.iter().sum::<u64>();
        let costly = fewest.saturating_sub(all - self.costly);
        let least_s = |own: &Vec<f64>| {
            let cheapest_s = own[..self.layers.counts.len()].iter().copied().fold(f64::INFINITY, f64::min);
            costly as f64 * own[self.layers.common] + (fewest - costly) as f64 * cheapest_s
        };
        self.times.iter().map(least_s).fold(0.0, f64::max)
    }
}

/// One way to split a stage's work, on each type of GPU.
pub struct ThroughputBound<'a> {
    layers: &'a Layers,
    pub parts: Parts,
    /// For each kind of recomputation.
    speeds: [OnceCell<Speeds<'a>>; 3],
}

impl<'a> ThroughputBound<'a> {
    pub fn new(job: &Job, layers: &'a Layers, degrees: &Degrees) -> Self {
        Self { layers, parts: Parts::new(job, degrees), speeds: Default::default() }
    }

    pub fn speeds(&self, recompute: Recompute) -> &Speeds<'a> {
        let times =
            || self.parts.best.iter().map(|own| times(own, recompute, TimeBreakdown::total_s)).collect();
        self.speeds[recompute as usize].get_or_init(|| Speeds::new(self.layers, times()))
    }

    /// The whole model on the first type.
    pub fn whole(&self, recompute: Recompute) -> BlockCost {
        let parts = &self.parts.best[0];
        let mut whole = parts.front[recompute];
        whole += parts.back[recompute];
        for (layer, &count) in parts.layers.iter().zip(&self.layers.counts) {
            whole += layer[recompute].times(count as f64);
        }
        whole
    }

    /// The same, with the time that it takes if each of so many stages of each type is as busy as the busiest must be.
    pub fn on(&self, counts: &[u64], recompute: Recompute) -> BlockCost {
        let compute_s = self.speeds(recompute).stage_s(counts) * counts.iter().sum::<u64>() as f64;
        BlockCost { time: TimeBreakdown { compute_s, ..TimeBreakdown::default() }, ..self.whole(recompute) }
    }
}
