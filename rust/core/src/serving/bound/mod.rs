//! A lower bound for any goal, and relaxed plans to start a search from.
//!
//! Every metric follows from a few totals, and cuts fence in the totals that a plan can have. Products and
//! limits are not linear in them, so the least value is found by splitting boxes, best first. When the best box
//! is small, a linear programme either cuts it off or shows that the relaxation reaches it. Whenever this
//! stops, the best box gives a true bound.

mod branching;
pub mod prices;
mod quotas;
mod region;
mod separation;

use std::cmp::Ordering;
use std::collections::BinaryHeap;

pub use self::branching::branch;
use self::prices::{Cut, LAG, Point, Pricer, Prices, TIME, dot};
use self::quotas::{Quota, add_missed};
use self::region::{Region, Space};
pub use self::separation::Blend;
use self::separation::separate;
use super::metrics::{Metrics, cost};
use super::problem::Problem;
use crate::cancel::Cancelled;
use crate::search_budget::SearchBudget;

/// The first boxes to be tested are this wide, since any cut helps then.
const COARSEST: f64 = 0.2;
/// How near to the relaxation's own optimum the bound gets, with one axis and with more.
const FINEST: (f64, f64) = (1e-5, 1e-3);
/// Boxes are kept, so their number limits memory.
const MOST_BOXES: usize = 200_000;
const BOXES_FOR_SLACK: usize = 150;

#[derive(Clone)]
pub struct Bound<'a> {
    pricer: Pricer<'a>,
    space: Space<'a>,
    quotas: Vec<Quota>,
    /// No plan within the limits has a lower value. Infinite if there is no such plan.
    pub value: f64,
    /// Relaxed plans, the one nearest to the bound last.
    pub blends: Vec<Blend>,
}

/// A region in a queue that gives the highest rank first.
struct Ranked {
    rank: f64,
    region: Region,
    /// How many cuts it has been narrowed by.
    cuts: usize,
}

impl<'a> Bound<'a> {
    /// The best bound that the work allows. Each stage has a usable config.
    pub fn new(problem: &'a Problem, work: &mut SearchBudget) -> Result<Self, Cancelled> {
        let pricer = Pricer::new(problem);
        let mut space = Space::new(&pricer);
        for &axis in &space.active {
            let mut on = Point::default();
            on[axis] = 1.0;
            let paths = if problem.workflow.overlap { pricer.lone.len() } else { 0 };
            let one_axis = Prices {
                on,
                fleet: vec![0.0; problem.fleet.len()],
                paths: vec![on[TIME] / paths as f64; paths],
                lag_paths: vec![on[LAG] / paths as f64; paths],
                quotas: Vec::new(),
            };
            space.cuts.push(pricer.cut(one_axis).0);
        }
        let finest = if space.active.len() == 1 { FINEST.0 } else { FINEST.1 };
        Self { pricer, space, quotas: Vec::new(), value: 0.0, blends: Vec::new() }.raised(
            finest,
            f64::INFINITY,
            work,
        )
    }

    /// With the cuts that bring it within `finest` of the relaxation's optimum, or up to `enough`.
    fn raised(self, finest: f64, enough: f64, work: &mut SearchBudget) -> Result<Self, Cancelled> {
        let Self { pricer, mut space, mut quotas, value: before, mut blends } = self;
        let problem = pricer.problem;
        let mut blends = vec![blends.pop().unwrap_or_default()];
        blends[0].retain(|(stage, mix, _)| mix.is_spare() || pricer.ranges[*stage].holds(mix));
        let (mut tolerance, mut queue) = (COARSEST, BinaryHeap::new());
        let ranked = |space: &Space, region| {
            let region = space.narrow(region, f64::INFINITY)?;
            Some(Ranked { rank: -space.least_value(&region), region, cuts: space.cuts.len() })
        };
        queue.extend(ranked(&space, space.whole));
        let value = loop {
            let Some(Ranked { rank, region, cuts }) = queue.pop() else { break f64::INFINITY };
            if !work.remains()? || queue.len() > MOST_BOXES || -rank >= enough {
                break -rank;
            }
            work.spend(
                space.active.len() * (100 + 16 * space.cuts.len() + 300 * problem.goal.limits.len().min(1)),
            );
            if cuts < space.cuts.len() {
                queue.extend(ranked(&space, region));
                continue;
            }
            let (axis, spread) = space.vaguest(&region);
            if spread > tolerance {
                queue.extend(region.halves(axis).into_iter().filter_map(|half| ranked(&space, half)));
                continue;
            }
            let found = separate(
                &pricer,
                &region.high,
                &space.active,
                &quotas,
                tolerance / 4.0,
                &blends[blends.len() - 1],
                work,
            )?;
            let is_late = space.active.contains(&LAG) && add_missed(problem, &found.blend, &mut quotas);
            blends.push(found.blend);
            match found.cut {
                Some(cut) if found.depth > finest / 8.0 => space.cuts.push(cut),
                _ if is_late => (),
                cut if tolerance <= finest => {
                    space.cuts.extend(cut);
                    break -rank;
                }
                _ => tolerance = finest.max(tolerance / 4.0),
            }
            queue.push(Ranked { rank, region, cuts });
        };
        blends.remove(0);
        blends.retain(|blend| !blend.is_empty());
        Ok(Self { pricer, space, quotas, value: value.max(before), blends })
    }

    /// The cut that says most about plans under `ceiling` and near `plan`, and the most by which the stages of
    /// such a plan can together pay more than its floors. None if there is no such plan.
    pub fn slack(&self, plan: &Metrics, ceiling: f64) -> Option<(&Cut, f64)> {
        let (space, point) = (&self.space, &roughly(plan));
        let looseness = |cut: &Cut| (dot(&cut.prices.on, point) - cut.least) / cut.floors.iter().sum::<f64>();
        let timed = space.cuts.iter().filter(|cut| cut.prices.on[TIME] > 0.0);
        let cut = timed.min_by(|a, b| looseness(a).total_cmp(&looseness(b))).unwrap_or(&space.cuts[0]);
        let ranked = |region| {
            let region = space.narrow(region, ceiling)?;
            Some(Ranked { rank: dot(&cut.prices.on, &region.high), region, cuts: 0 })
        };
        let mut queue = BinaryHeap::from_iter(ranked(space.whole));
        for _ in 0..if space.active.len() == 1 { 2 } else { BOXES_FOR_SLACK } {
            let Ranked { region, .. } = queue.pop()?;
            let width = |&axis: &usize| cut.prices.on[axis] * (region.high[axis] - region.low[axis]);
            let axis =
                space.active.iter().copied().max_by(|a, b| width(a).total_cmp(&width(b))).unwrap_or(TIME);
            queue.extend(region.halves(axis).into_iter().filter_map(ranked));
        }
        queue.pop().map(|best| (cut, best.rank - cut.least))
    }
}

/// A plan's totals, near enough to choose a cut by. Idle GPUs are taken to draw half of its energy.
fn roughly(plan: &Metrics) -> Point {
    let rent = plan.cost_gpus / cost(plan.time_s, 1.0);
    let work_j = plan.energy_j / 2.0;
    [plan.time_s, plan.lag_s, plan.first_chunk_s, rent, work_j, work_j / plan.time_s, plan.gpus]
}

impl Ord for Ranked {
    fn cmp(&self, other: &Self) -> Ordering {
        self.rank.total_cmp(&other.rank)
    }
}

impl PartialOrd for Ranked {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Ranked {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Ranked {}
