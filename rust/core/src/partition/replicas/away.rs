//! What a layer gains by serving some of its load away from its groups' nodes.
//!
//! Load goes from the busiest node to the idlest, a step at a time, and both are levelled again. A spare slot carries it
//! best, since a swap also sends an expert the other way.

use super::descent::Descent;
use super::frontier::Frontier;
use super::layer::Layer;
use super::{TOLERANCE, fresh};
use crate::cancel::{Cancel, Cancelled};
use crate::search_budget::SearchBudget;

/// A layer that even nodes leave further than this from its bound is held up by single replicas.
const UNEVEN: f64 = 0.01;
const WORK_A_SLOT: u64 = 40_000;
const MOST_STEPS_A_NODE: usize = 32;
/// Load that leaves home to no purpose counts this many times as much as load that is left for a later step.
const WASTE_WEIGHT: f64 = 15.0;

/// The frontier of imbalance against load away, from a placement with none.
pub fn trace(strict: &Layer, cancel: &Cancel) -> Result<Frontier, Cancelled> {
    let (problem, home_of) = (strict.problem, strict.home_of());
    let (mut frontier, mut layer) = (Frontier::new(strict), strict.clone());
    let mut work = SearchBudget::new(WORK_A_SLOT * problem.shape.slots.max(100) as u64, cancel);
    for _ in 0..MOST_STEPS_A_NODE * problem.shape.nodes {
        work.spend(2 * problem.shape.node_slots().pow(2) + 50 * problem.shape.slots);
        let Some(mut next) = shed(&layer, &home_of) else { break };
        fresh::separate(&mut next);
        fresh::settle(&mut next, problem.replica_bound, &mut work)?;
        if next.home_of() != home_of {
            break;
        }
        layer = next;
        frontier.record(&layer, layer.away());
        if !work.remains()? {
            break;
        }
    }
    if layer.busiest_load() > problem.replica_bound * (1.0 + UNEVEN) {
        for mut layer in [strict.clone(), layer] {
            let (mut descent, mut work) =
                (Descent::new(&layer, problem.replica_bound), fresh::budget(problem, cancel));
            descent.max_away = Some(1.0);
            while descent.step(&mut layer, &mut work)? {
                frontier.record(&layer, layer.away());
            }
        }
    }
    Ok(frontier)
}

/// The layer after one step, unless its nodes are even or nothing helps.
fn shed<'a>(layer: &Layer<'a>, home_of: &[u32]) -> Option<Layer<'a>> {
    let (shape, mean, means) = (layer.shape(), layer.problem.mean, layer.node_means());
    let mut rising: Vec<usize> = (0..shape.nodes).collect();
    rising.sort_by_key(|&node| means[node].to_bits());
    let (cold, hot) = (rising[0], rising[shape.nodes - 1]);
    if means[hot] <= layer.problem.replica_bound * (1.0 + TOLERANCE) {
        return None;
    }
    // Load that takes a node past the mean would have to move twice.
    let wanted = (means[hot] - mean).min(mean - means[cold]) * shape.node_gpus() as f64;
    let cost = |moved: f64, away: f64| {
        (wanted - moved).abs() + WASTE_WEIGHT * ((moved - wanted).max(0.0) + away - moved)
    };
    let is_useful = |moved: f64| moved > 0.0 && moved < 2.0 * wanted;
    let has_room = |node: usize, expert: u32| {
        layer.count_in(shape.slots_in(node), expert) < shape.node_gpus() * shape.most_alike()
    };
    let leaving = |slot: usize, from: usize, to: usize| {
        let home = home_of[layer.expert_of[slot] as usize] as usize;
        layer.shares[slot] * (f64::from(home == from) - f64::from(home == to))
    };
    let offers = |from: usize, to: usize| -> Vec<(usize, f64)> {
        let movable = shape.slots_in(from).filter(|&slot| has_room(to, layer.expert_of[slot]));
        movable.map(|slot| (slot, leaving(slot, from, to))).collect()
    };
    let (outgoing, incoming) = (offers(hot, cold), offers(cold, hot));
    let is_local_spare = |slot: &usize| {
        let copies = layer.copies[layer.expert_of[*slot] as usize] as usize;
        copies > 1 && copies == layer.count_in(shape.slots_in(cold), layer.expert_of[*slot])
    };
    let spares = shape.slots_in(cold).filter(is_local_spare);
    let spare = spares.min_by_key(|&slot| layer.share_with(layer.expert_of[slot], -1).to_bits());

    let (mut best, mut least) = (None, f64::INFINITY);
    for &(given, given_away) in &outgoing {
        let expert = layer.expert_of[given];
        let here = layer.count_in(shape.slots_in(hot), expert) as f64;
        let moved = here * (layer.shares[given] - layer.share_with(expert, 1));
        if spare.is_some() && given_away > 0.0 && is_useful(moved) && cost(moved, moved) < least {
            (best, least) = (Some((given, None)), cost(moved, moved));
        }
        for &(taken, taken_away) in &incoming {
            let moved = layer.shares[given] - layer.shares[taken];
            if is_useful(moved) && cost(moved, given_away + taken_away) < least {
                (best, least) = (Some((given, Some(taken))), cost(moved, given_away + taken_away));
            }
        }
    }
    let mut next = layer.clone();
    match best? {
        (given, Some(taken)) => next.swap(given, taken),
        (given, None) => next.reassign(spare?, layer.expert_of[given]),
    }
    Some(next)
}
