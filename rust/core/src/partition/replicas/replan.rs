//! What a layer gains by moving some slots of a running placement.
//!
//! One descent starts from the running placement. Descents cannot move a whole group, and seldom find other counts of
//! replicas, so a second starts from the nearest placement whose nodes hold what they do in a fresh plan.

use std::cmp::Reverse;

use super::descent::Descent;
use super::frontier::{Frontier, Limit};
use super::layer::Layer;
use super::{ROUNDING, exact, fresh, total_imbalance};
use crate::cancel::{Cancel, Cancelled};
use crate::search_budget::SearchBudget;

const WORK_A_SLOT: u64 = 10_000;

/// Descents aim this far above a fresh plan, as shares of the way from there to the running placement. One that aims
/// too low wastes its first moves on GPUs that are low enough.
const AIMS: [f64; 5] = [0.5, 0.24, 0.1, 0.03, 0.0];

/// Imbalance above a fresh plan's, once the first descents have used the budget or done enough.
const WORTH_A_SECOND_START: f64 = 0.01;

/// The search in one layer.
struct Replan<'a> {
    running: &'a Layer<'a>,
    fresh: Layer<'a>,
    max_away: f64,
    frontier: Frontier,
}

/// Each layer's frontier of imbalance against moves, as far as `limit` could reach. Whichever points are chosen, the
/// load away is within its budget, or else no more than it was.
pub fn trace(
    running: &[Layer],
    fresh: &[Layer],
    away_budget: f64,
    limit: Limit,
    cancel: &Cancel,
) -> Result<Vec<Frontier>, Cancelled> {
    let layers = running.iter().zip(fresh).zip(share_away(running, fresh, away_budget));
    let mut replans: Vec<Replan> = layers
        .map(|((running, fresh), max_away)| Replan {
            running,
            fresh: with_nodes_matched(fresh, running),
            max_away,
            frontier: Frontier::new(running),
        })
        .collect();
    let way = (total_imbalance(running) - total_imbalance(fresh)).max(0.0) / running.len() as f64;
    let (mut margin, mut worth_more) = (0.0, ROUNDING);
    for aim in AIMS {
        margin = aim * way;
        let (mut moves, mut imbalance) = (0, 0.0);
        for replan in &mut replans {
            let end = replan.descend(replan.running.clone(), margin, true, cancel)?;
            (moves, imbalance) = (moves + end.moves_from(replan.running), imbalance + end.imbalance());
        }
        if moves as f64 > limit.budget || limit.enough.is_some_and(|enough| imbalance <= enough) {
            worth_more = WORTH_A_SECOND_START;
            break;
        }
    }
    for replan in &mut replans {
        exact::replans(replan.running, replan.max_away, &mut replan.frontier, cancel)?;
        if replan.fresh.away() <= replan.max_away + ROUNDING {
            let start = nearest_like(&replan.fresh, replan.running);
            let moves = start.moves_from(replan.running) as f64;
            if moves <= limit.budget && replan.frontier.best() > replan.fresh.imbalance() + worth_more {
                // With two slots a GPU, swaps alone find the best pairs for the fresh plan's counts.
                let may_recount = start.shape().gpu_slots() > 2;
                replan.descend(start, margin, may_recount, cancel)?;
            }
            let moves = replan.fresh.keeping_slots(replan.running).moves_from(replan.running);
            replan.frontier.record(&replan.fresh, moves as f64);
        }
    }
    Ok(replans.into_iter().map(|replan| replan.frontier).collect())
}

/// The most that each layer may serve away. What the running placement leaves of the budget goes first to the layers
/// where a fresh plan serves more.
fn share_away(running: &[Layer], fresh: &[Layer], budget: f64) -> Vec<f64> {
    let away: Vec<f64> = running.iter().map(Layer::away).collect();
    let wanted: Vec<f64> =
        fresh.iter().zip(&away).map(|(layer, away)| (layer.away() - away).max(0.0)).collect();
    let (left, all_wanted) = ((budget - away.iter().sum::<f64>()).max(0.0), wanted.iter().sum::<f64>());
    let granted = if all_wanted > left { left / all_wanted } else { 1.0 };
    let unwanted = (left - all_wanted).max(0.0) / running.len() as f64;
    away.iter().zip(wanted).map(|(away, wanted)| away + granted * wanted + unwanted).collect()
}

impl<'a> Replan<'a> {
    /// Toward an imbalance that is `margin` above the fresh plan's, or above the least that the nodes allow.
    fn descend(
        &mut self,
        mut layer: Layer<'a>,
        margin: f64,
        may_recount: bool,
        cancel: &Cancel,
    ) -> Result<Layer<'a>, Cancelled> {
        let may_leave = self.max_away > 0.0 && layer.shape().nodes > 1;
        let floors = if may_leave { Vec::new() } else { layer.node_means() };
        let level =
            floors.into_iter().fold(self.fresh.busiest_load(), f64::max) + margin * layer.problem.mean;
        let mut descent = Descent::new(&layer, level);
        (descent.running, descent.max_away) = (&self.running.expert_of, may_leave.then_some(self.max_away));
        descent.may_recount = may_recount;
        let mut work = SearchBudget::new(WORK_A_SLOT * layer.shape().slots.max(100) as u64, cancel);
        loop {
            self.frontier.record(&layer, layer.moves_from(self.running) as f64);
            if !descent.step(&mut layer, &mut work)? {
                return Ok(layer);
            }
        }
    }
}

/// The same plan, with its nodes renumbered so that as many groups as a greedy matching finds keep their homes.
fn with_nodes_matched<'a>(fresh: &Layer<'a>, running: &Layer) -> Layer<'a> {
    let shape = fresh.shape();
    let mut pairs: Vec<(u32, u32)> = running.homes().into_iter().zip(fresh.homes()).collect();
    pairs.sort_unstable();
    let mut common: Vec<&[(u32, u32)]> = pairs.chunk_by(PartialEq::eq).collect();
    common.sort_by_key(|groups| Reverse(groups.len()));
    let (mut source, mut is_used) = (vec![None; shape.nodes], vec![false; shape.nodes]);
    for (old, new) in common.into_iter().map(|groups| (groups[0].0 as usize, groups[0].1 as usize)) {
        if source[old].is_none() && !is_used[new] {
            (source[old], is_used[new]) = (Some(new), true);
        }
    }
    let mut unused = (0..shape.nodes).filter(|&node| !is_used[node]);
    let nodes = source.into_iter().filter_map(|node| node.or_else(|| unused.next()));
    Layer::new(
        fresh.problem,
        nodes.flat_map(|node| &fresh.expert_of[shape.slots_in(node)]).copied().collect(),
    )
}

/// `running`, with the fewest changes that give each node the replicas that it has in `fresh`.
fn nearest_like<'a>(fresh: &Layer<'a>, running: &Layer) -> Layer<'a> {
    let shape = fresh.shape();
    let (mut row, mut owed) = (running.expert_of.clone(), vec![0_u32; shape.experts]);
    let mut loads = vec![0.0_f64; shape.gpus];
    for node in 0..shape.nodes {
        let replicas = &fresh.expert_of[shape.slots_in(node)];
        for &expert in replicas {
            owed[expert as usize] += 1;
        }
        let mut claim = |expert: u32| {
            owed[expert as usize].checked_sub(1).map(|left| owed[expert as usize] = left).is_some()
        };
        let (kept, mut vacant): (Vec<usize>, Vec<usize>) =
            shape.slots_in(node).partition(|&slot| claim(row[slot]));
        for slot in kept {
            loads[slot / shape.gpu_slots()] += fresh.share_with(row[slot], 0);
        }
        let mut arriving: Vec<u32> = replicas.iter().copied().filter(|&expert| claim(expert)).collect();
        arriving.sort_by_key(|&expert| Reverse(fresh.share_with(expert, 0).to_bits()));
        for expert in arriving {
            let idlest = (0..vacant.len()).min_by_key(|&at| loads[vacant[at] / shape.gpu_slots()].to_bits());
            let slot = vacant.swap_remove(idlest.unwrap_or(0));
            row[slot] = expert;
            loads[slot / shape.gpu_slots()] += fresh.share_with(expert, 0);
        }
    }
    let mut layer = Layer::new(fresh.problem, row);
    fresh::separate(&mut layer);
    layer
}
