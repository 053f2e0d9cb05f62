//! Experts with replicas: the expert in every slot of every GPU, so that the busiest GPU has the least load.
//!
//! An expert's load is split equally over its replicas. Each layer is planned alone, and the layers then share two
//! budgets: the slots that may change, and the load that may be served away from its group's node. No layer of a fresh
//! plan is worse than by EPLB's method, and none of a replan is worse than before.

mod away;
mod descent;
mod eplb;
mod exact;
mod fresh;
mod frontier;
mod layer;
mod pairs;
mod replan;

use serde::Deserialize;

use self::frontier::Limit;
use self::layer::{Layer, Problem};
use crate::cancel::{Cancel, Cancelled};

/// Loads that differ by less than this share may differ by rounding alone.
const ROUNDING: f64 = 1e-12;
/// Searches stop this near their bound, as a share of it. Loads drift by a hundred times as much.
const TOLERANCE: f64 = 1e-4;

/// Nodes divide the GPUs and the groups, groups divide the experts, and GPUs divide the slots.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Shape {
    /// In a layer.
    pub experts: usize,
    /// In a layer, on all GPUs. They are no fewer than the experts.
    pub slots: usize,
    /// They fill the nodes in order.
    pub gpus: usize,
    /// Each is home to equally many groups.
    pub nodes: usize,
    /// Each is a run of neighbouring experts.
    pub groups: usize,
}

/// What is asked for.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Request {
    /// The model and the hardware.
    pub shape: Shape,
    /// The most load served away from home, as a share, averaged over layers.
    pub max_away: f64,
    /// The most slots that a replan changes. With none, it changes as few as will match EPLB's fresh plan.
    pub max_moves: Option<usize>,
}

/// A plan. An imbalance is the busiest GPU's load over the mean, less one. Means are over the layers that have load.
#[derive(Clone, Debug)]
pub struct Placement {
    /// The expert in each slot, layer after layer.
    pub expert_of: Vec<u32>,
    /// Each layer's.
    pub imbalances: Vec<f64>,
    /// Each layer's, in EPLB's fresh plan.
    pub baseline_imbalances: Vec<f64>,
    /// The mean.
    pub imbalance: f64,
    /// No plan under the same rules has a lower mean, however much it moves.
    pub lower_bound: f64,
    /// The mean of EPLB's fresh plan.
    pub baseline_imbalance: f64,
    /// The mean of the running placement, if there is one.
    pub previous_imbalance: Option<f64>,
    /// The slots that EPLB's plan would change, if experts that stay on a GPU kept their slots, as they do in vLLM.
    pub baseline_moves: usize,
    /// The mean share of load that is served away from home.
    pub away: f64,
}

/// Plans for `loads`, which has a row for each layer. `previous` is empty, or the running `expert_of`.
///
/// A running placement that serves more than `max_away` away from home may go on doing so, but serves no more.
///
/// # Errors
/// If the work is cancelled.
pub fn place(
    loads: &[f64],
    previous: &[u32],
    request: &Request,
    cancel: &Cancel,
) -> Result<Placement, Cancelled> {
    let shape = request.shape;
    let problems: Vec<Problem> = loads.chunks(shape.experts).map(|row| Problem::new(shape, row)).collect();
    let loaded = problems.iter().filter(|problem| problem.mean > 0.0).count().max(1) as f64;
    let (mut baselines, mut layers, mut node_bounds) = (Vec::new(), Vec::new(), Vec::new());
    for problem in &problems {
        let baseline = eplb::plan(problem, cancel)?;
        let fresh::Plan { layer, node_bound } = fresh::plan(problem, &baseline, cancel)?;
        baselines.push(baseline);
        layers.push(layer);
        node_bounds.push(node_bound);
    }
    let away_budget = if shape.nodes > 1 { request.max_away * loaded } else { 0.0 };
    if away_budget > 0.0 {
        let frontiers: Result<Vec<_>, _> = layers.iter().map(|layer| away::trace(layer, cancel)).collect();
        layers = frontier::choose(&problems, &frontiers?, Limit { budget: away_budget, enough: None });
    }
    let rows = problems.iter().zip(previous.chunks(shape.slots));
    let running: Vec<Layer> = rows.map(|(problem, row)| Layer::new(problem, row.to_vec())).collect();
    if !running.is_empty() {
        let limit = match request.max_moves {
            Some(moves) => Limit { budget: moves as f64, enough: None },
            None => Limit { budget: f64::INFINITY, enough: Some(total_imbalance(&baselines)) },
        };
        let frontiers = replan::trace(&running, &layers, away_budget, limit, cancel)?;
        let chosen = frontier::choose(&problems, &frontiers, limit);
        layers = chosen.iter().zip(&running).map(|(new, old)| new.keeping_slots(old)).collect();
    }
    let away: f64 = layers.iter().map(Layer::away).sum();
    let moves = baselines.iter().zip(&running).map(|(new, old)| new.keeping_slots(old).moves_from(old));
    Ok(Placement {
        expert_of: layers.iter().flat_map(|layer| layer.expert_of.iter().copied()).collect(),
        imbalances: layers.iter().map(Layer::imbalance).collect(),
        baseline_imbalances: baselines.iter().map(Layer::imbalance).collect(),
        imbalance: total_imbalance(&layers) / loaded,
        lower_bound: lower_bound(&layers, &node_bounds, away_budget.max(away)) / loaded,
        baseline_imbalance: total_imbalance(&baselines) / loaded,
        previous_imbalance: (!running.is_empty()).then(|| total_imbalance(&running) / loaded),
        baseline_moves: moves.sum(),
        away: away / loaded,
    })
}

fn total_imbalance(layers: &[Layer]) -> f64 {
    layers.iter().map(Layer::imbalance).sum()
}

/// On the sum of imbalances, if the layers' shares of load away sum to no more than `away`.
fn lower_bound(layers: &[Layer], node_bounds: &[f64], away: f64) -> f64 {
    let (mut of_replicas, mut of_both) = (0.0, 0.0);
    for (layer, &node_bound) in layers.iter().zip(node_bounds) {
        let problem = layer.problem;
        of_replicas += problem.imbalance(problem.replica_bound);
        // A running placement may have given its nodes unequal numbers of groups.
        let node_bound = if layer.has_equal_homes() { node_bound } else { 0.0 };
        of_both += problem.imbalance(problem.replica_bound.max(node_bound));
    }
    // The busiest node sheds no more load than is served away.
    let shed = away * layers.first().map_or(0, |layer| layer.shape().nodes) as f64;
    (of_both - shed).max(of_replicas).min(total_imbalance(layers))
}
