//! A layer's plan from nothing, with every group on its own node.
//!
//! The groups are shared out as evenly as can be, LPT gives a start, and the busiest GPU then swaps slots with idler
//! ones. Where that stalls, spare slots go to other experts.

use super::descent::Descent;
use super::layer::{Layer, Problem};
use super::{ROUNDING, TOLERANCE, eplb, exact, pairs};
use crate::cancel::{Cancel, Cancelled};
use crate::partition::balancing::{Solver, Timing};
use crate::random::Random;
use crate::search_budget::SearchBudget;

/// A cap for odd loads. DeepSeek-V3's take a tenth of it.
const WORK_A_SLOT: u64 = 10_000;
/// Nearer to its goal than this share, a node gains too little from other counts of replicas to pay for the search.
const WORTH_RECOUNTING: f64 = 3e-3;
/// Random changes that are tried before two replicas are left on one GPU.
const KICKS: usize = 200;

pub struct Plan<'a> {
    pub layer: Layer<'a>,
    /// The mean load of the busiest node's GPUs is no less, however whole groups are shared out.
    pub node_bound: f64,
}

pub fn budget<'a>(problem: &Problem, cancel: &'a Cancel) -> SearchBudget<'a> {
    SearchBudget::new(WORK_A_SLOT * problem.shape.slots.max(100) as u64, cancel)
}

pub fn plan<'a>(problem: &'a Problem, baseline: &Layer<'a>, cancel: &Cancel) -> Result<Plan<'a>, Cancelled> {
    let (homes, node_bound) = share_groups(problem, cancel)?;
    let goal = node_bound.max(problem.replica_bound);
    let is_worse = |layer: &Layer| layer.busiest_load() > baseline.busiest_load() * (1.0 + ROUNDING);
    let mut layer = with_homes(problem, &homes, goal, cancel)?;
    // The evenest nodes are not the best where a few heavy experts meet on one.
    if layer.busiest_load() > goal * (1.0 + WORTH_RECOUNTING) && homes != baseline.homes() {
        layer = better(layer, with_homes(problem, &baseline.homes(), goal, cancel)?);
    }
    layer = exact::fresh(layer, goal);
    if is_worse(&layer) {
        layer = kick(layer, baseline.busiest_load(), cancel)?;
    }
    if is_worse(&layer) {
        // Two replicas on a GPU can split a load unevenly, and now and then nothing else does as well.
        layer = baseline.clone();
        settle(&mut layer, goal, &mut budget(problem, cancel))?;
    }
    Ok(Plan { layer, node_bound })
}

fn better<'a>(one: Layer<'a>, other: Layer<'a>) -> Layer<'a> {
    if other.busiest_load() < one.busiest_load() { other } else { one }
}

/// The home of each group, and [`Plan::node_bound`].
fn share_groups(problem: &Problem, cancel: &Cancel) -> Result<(Vec<u32>, f64), Cancelled> {
    let (shape, loads) = (problem.shape, problem.group_loads());
    let sharing = eplb::equal_counts(&loads, shape.nodes);
    let solver = Solver::new(&sharing);
    let bound = solver.lower_bound(&[]);
    let mut layout = solver.layout(&eplb::deal(&solver, cancel)?);
    layout.refine(0..shape.nodes, &[], bound * (1.0 + TOLERANCE), &mut budget(problem, cancel))?;
    let shared = solver.finish(layout.bin_of(), Timing::Speeds(&[]), bound, 0.0);
    Ok((shared.bin_of, shared.lower_bound / shape.node_gpus() as f64))
}

fn with_homes<'a>(
    problem: &'a Problem,
    homes: &[u32],
    goal: f64,
    cancel: &Cancel,
) -> Result<Layer<'a>, Cancelled> {
    let shape = problem.shape;
    let most = shape.node_gpus() * shape.most_alike();
    let count = |loads: &[f64]| {
        let copies = eplb::replicate(loads, shape.node_slots(), most);
        if shape.gpu_slots() == 2 { pairs::recount(loads, copies, most, goal) } else { copies }
    };
    let mut layer = eplb::fill(problem, homes, count, cancel)?;
    separate(&mut layer);
    settle(&mut layer, goal, &mut budget(problem, cancel))?;
    Ok(layer)
}

/// Moves each replica that shares a GPU with its like to another of the node, for the nearest load there.
pub fn separate(layer: &mut Layer) {
    let shape = layer.shape();
    for slot in 0..shape.slots {
        let is_crowded = |layer: &Layer| {
            let expert = layer.expert_of[slot];
            layer.copies[expert as usize] > 1
                && layer.count_in(shape.slots_on(slot / shape.gpu_slots()), expert) > shape.most_alike()
        };
        while is_crowded(layer) {
            let gpu = slot / shape.gpu_slots();
            let alike = |gpu: usize, at: usize| layer.count_in(shape.slots_on(gpu), layer.expert_of[at]);
            // Some expert is commoner there than here, so there is always a swap that leaves fewer crowded.
            let nearest = shape
                .gpus_in(gpu / shape.node_gpus())
                .filter(|&other| layer.admits(other, layer.expert_of[slot]))
                .flat_map(|other| shape.slots_on(other).filter(move |&at| alike(gpu, at) < alike(other, at)))
                .min_by_key(|&at| (layer.shares[at] - layer.shares[slot]).abs().to_bits());
            let Some(other) = nearest else { break };
            layer.swap(slot, other);
        }
    }
}

/// Lowers the busiest GPU toward `goal`, by changes that keep each node's experts.
pub fn settle(layer: &mut Layer, goal: f64, work: &mut SearchBudget) -> Result<(), Cancelled> {
    let shape = layer.shape();
    let goal = layer.node_means().into_iter().fold(goal, f64::max);
    for node in 0..shape.nodes {
        level(layer, node, goal * (1.0 + TOLERANCE), work)?;
    }
    if layer.busiest_load() > goal * (1.0 + WORTH_RECOUNTING) {
        let mut trial = layer.clone();
        let descent = Descent::new(&trial, goal);
        while descent.step(&mut trial, work)? {
            let node = trial.busiest_of(0..shape.gpus) / shape.node_gpus();
            level(&mut trial, node, goal * (1.0 + TOLERANCE), work)?;
            if trial.busiest_load() < layer.busiest_load() {
                layer.clone_from(&trial);
            }
        }
    }
    Ok(())
}

/// The node's busiest GPU swaps a slot with the idlest that helps, until none does or it is down to `enough`.
fn level(layer: &mut Layer, node: usize, enough: f64, work: &mut SearchBudget) -> Result<(), Cancelled> {
    let shape = layer.shape();
    let mut rising: Vec<usize> = shape.gpus_in(node).collect();
    rising.sort_by_key(|&gpu| layer.gpu_loads[gpu].to_bits());
    while let Some(busiest) = rising.pop().filter(|&gpu| layer.gpu_loads[gpu] > enough) {
        let mut swaps =
            rising.iter().enumerate().map(|(at, &idler)| (at, evenest_swap(layer, busiest, idler)));
        let found = swaps.find_map(|(at, swap)| Some((at, swap?)));
        let Some((at, (given, taken))) = found.filter(|_| work.remains() == Ok(true)) else { break };
        work.spend(100 + (at + 1) * shape.gpu_slots().pow(2));
        layer.swap(given, taken);
        for gpu in [rising.remove(at), busiest] {
            let place = rising.partition_point(|&other| layer.gpu_loads[other] <= layer.gpu_loads[gpu]);
            rising.insert(place, gpu);
        }
    }
    work.remains().map(drop)
}

/// The slots of two GPUs whose swap brings their loads nearest, if any brings them nearer.
fn evenest_swap(layer: &Layer, busier: usize, idler: usize) -> Option<(usize, usize)> {
    let (gives, takes) = (layer.shape().slots_on(busier), layer.shape().slots_on(idler));
    let half = (layer.gpu_loads[busier] - layer.gpu_loads[idler]) / 2.0;
    let (mut best, mut least_miss) = (None, half - layer.gpu_loads[busier] * ROUNDING);
    for given in gives {
        let ideal = layer.shares[given] - half;
        for (taken, share) in takes.clone().zip(&layer.shares[takes.clone()]) {
            let miss = (share - ideal).abs();
            if miss < least_miss
                && layer.admits(idler, layer.expert_of[given])
                && layer.admits(busier, layer.expert_of[taken])
            {
                (best, least_miss) = (Some((given, taken)), miss);
            }
        }
    }
    best
}

/// Iterated local search: a random change in the busiest node, kept if the layer settles no higher.
fn kick<'a>(mut layer: Layer<'a>, enough: f64, cancel: &Cancel) -> Result<Layer<'a>, Cancelled> {
    let (shape, mut random) = (layer.shape(), Random::new(0, 0));
    for _ in 0..KICKS {
        let slots = shape.slots_in(layer.busiest_of(0..shape.gpus) / shape.node_gpus());
        let mut trial = layer.clone();
        for _ in 0..3 {
            let [one, other] = [(); 2].map(|()| slots.start + random.below(slots.len()));
            let (former, expert) = (trial.expert_of[one], trial.expert_of[other]);
            if trial.admits(one / shape.gpu_slots(), expert) {
                if trial.copies[former as usize] > 1 {
                    trial.reassign(one, expert);
                } else if trial.admits(other / shape.gpu_slots(), former) {
                    trial.swap(one, other);
                }
            }
        }
        settle(&mut trial, 0.0, &mut budget(layer.problem, cancel))?;
        layer = better(trial, layer);
        if layer.busiest_load() <= enough {
            break;
        }
    }
    Ok(layer)
}
