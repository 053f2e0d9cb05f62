//! The plans that no other beats on both of two metrics, over every fleet up to a largest one.
//!
//! A plan may leave GPUs unused, so there is no need to try fleets one by one. The second metric is minimized
//! under a series of limits on the first, each placed where least is known of the frontier. Several are placed
//! at a time, so that they can be solved side by side.

use serde::{Deserialize, Serialize};

use super::evaluate::Evaluation;
use super::goal::Goal;
use super::metrics::Metric;
use super::plan::Found;
use super::problem::Problem;
use super::smallest::{NoRoom, smallest};
use super::solve::{Effort, Solved, solve};
use super::workflow::Workflow;
use crate::cancel::{Cancel, Cancelled};
use crate::parallel;

/// A stretch of the frontier that is narrower than this on either axis is not looked into.
const FINEST_STEP: f64 = 1e-3;
/// The limits that are placed at a time, whatever the number of threads.
const MOST_AT_ONCE: usize = 8;

/// What is asked.
#[derive(Clone, Debug, Deserialize)]
pub struct Request {
    /// The most GPUs of each type.
    pub fleet: Vec<u64>,
    /// The metric that is limited, and the one that is minimized.
    pub axes: (Metric, Metric),
    /// Limits that every plan keeps.
    pub limits: Vec<(Metric, f64)>,
    /// How many limits to try.
    pub points: usize,
    /// How many times the default work each may take.
    pub effort: u64,
}

/// What was found.
#[derive(Clone, Debug, Serialize)]
pub struct Frontier {
    /// Ascending in the first metric. Empty if no plan was found within the limits.
    pub plans: Vec<Evaluation>,
    /// For each (limit, bound): no plan with its first metric within the limit has its second below the bound.
    /// The last has no limit. There are none if it is proved that no plan keeps the limits.
    pub bounds: Vec<(Option<f64>, f64)>,
}

/// Traces a frontier.
///
/// # Errors
/// If it is cancelled.
pub fn frontier(
    workflow: &Workflow,
    request: &Request,
    cancel: &Cancel,
) -> Result<Result<Frontier, NoRoom>, Cancelled> {
    let (x, y) = request.axes;
    let minimizing = |metric: Metric, most_x: f64| {
        let limit = most_x.is_finite().then_some((x, most_x));
        let limits = request.limits.iter().copied().chain(limit).collect();
        Problem::new(workflow, &request.fleet, Goal { factors: vec![metric], limits })
    };
    let first = minimizing(x, f64::INFINITY);
    let start = match smallest(&first) {
        Ok(start) => start,
        Err(no_room) => return Ok(Err(no_room)),
    };
    cancel.expect(request.points + 1);
    let full = Effort::Full(request.effort);
    let Solved { best: leftmost, lower_bound } = solve(&first, &start, full, cancel)?;
    cancel.advance(1);
    if !leftmost.score.is_feasible() {
        let bounds = lower_bound.is_finite().then_some((None, 0.0)).into_iter().collect();
        return Ok(Ok(Frontier { plans: Vec::new(), bounds }));
    }
    let mut limits = vec![leftmost.metrics[x], f64::INFINITY];
    let (mut plans, mut bounds) = (vec![leftmost], Vec::new());
    while !limits.is_empty() {
        let solved = parallel::try_map(&limits, |&limit| {
            let problem = minimizing(y, limit);
            let known = plans.iter().rfind(|plan| plan.metrics[x] <= limit);
            let known = known.and_then(|plan| problem.found(&plan.allocation));
            let start = known.as_ref().unwrap_or(&start);
            // The two ends are what people read off a frontier, so they get all of the work.
            let effort = if request.effort > 1 || bounds.is_empty() { full } else { Effort::Quick };
            let solved = solve(&problem, start, effort, cancel);
            cancel.advance(1);
            solved
        })?;
        for (&limit, solved) in limits.iter().zip(solved) {
            bounds.push((limit, solved.lower_bound));
            plans.push(solved.best);
        }
        plans.sort_by(|a, b| {
            a.metrics[x].total_cmp(&b.metrics[x]).then(a.metrics[y].total_cmp(&b.metrics[y]))
        });
        plans.dedup_by(|later, kept| later.metrics[y] >= kept.metrics[y]);
        // While few plans are known, each tells much about where the next belongs.
        let at_once = MOST_AT_ONCE.min(1 << (bounds.len() / 2).ilog2());
        let count = at_once.min(request.points - bounds.len());
        limits = least_known(&plans, &bounds, (x, y), count);
    }
    cancel.advance(request.points - bounds.len());
    bounds.sort_by(|a, b| a.0.total_cmp(&b.0));
    Ok(Ok(Frontier {
        plans: plans.iter().map(|plan| workflow.evaluate(&plan.allocation)).collect(),
        bounds: bounds
            .into_iter()
            .map(|(limit, bound)| (limit.is_finite().then_some(limit), bound))
            .collect(),
    }))
}

/// The middles of the `count` largest boxes, on logarithmic axes, in which a plan may have been missed. A plan is
/// expected in the centre of each, which leaves two boxes of half the width and half the height.
fn least_known(plans: &[Found], bounds: &[(f64, f64)], (x, y): (Metric, Metric), count: usize) -> Vec<f64> {
    let between = |pair: &[Found]| {
        let (left, right) = (&pair[0].metrics, &pair[1].metrics);
        let tried = bounds.iter().map(|bound| bound.0).filter(|&limit| limit < right[x]);
        (tried.fold(left[x], f64::max), right[x], libm::log(left[y] / right[y]))
    };
    let mut boxes: Vec<(f64, f64, f64)> = plans.windows(2).map(between).collect();
    let area = |&(from, to, height): &(f64, f64, f64)| libm::log(to / from) * height;
    let mut middles = Vec::new();
    while middles.len() < count {
        boxes.retain(|&(from, to, height)| libm::log(to / from).min(height) > FINEST_STEP);
        boxes.sort_by(|a, b| area(a).total_cmp(&area(b)));
        let Some((from, to, height)) = boxes.pop() else { break };
        let middle = (from * to).sqrt();
        boxes.extend([(from, middle, height / 2.0), (middle, to, height / 2.0)]);
        middles.push(middle);
    }
    middles
}
