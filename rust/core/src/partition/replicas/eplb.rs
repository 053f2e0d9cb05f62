//! The method that DeepSeek's EPLB describes, and that vLLM and SGLang follow: groups to nodes by LPT, each spare slot
//! to the expert with the most load a replica, and replicas to GPUs by LPT. It is the baseline, and a start.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::layer::{Layer, Problem};
use crate::cancel::{Cancel, Cancelled};
use crate::partition::balancing::{self, Solver};
use crate::partition::groups::Groups;

/// Bins that take equally many items.
pub fn equal_counts(costs: &[f64], bins: usize) -> balancing::Problem<'_> {
    let each = costs.len() / bins;
    balancing::Problem { min_items: each, max_items: each, ..balancing::Problem::new(costs, bins) }
}

/// LPT. Only a cap on tokens can leave an item with nowhere to go.
pub fn deal(solver: &Solver, cancel: &Cancel) -> Result<Vec<u32>, Cancelled> {
    solver.lpt(&[], cancel)?.ok_or(Cancelled)
}

/// The replicas of each expert, up to `most`, that make the heaviest replica least.
pub fn replicate(loads: &[f64], slots: usize, most: usize) -> Vec<usize> {
    let mut copies = vec![1; loads.len()];
    let entry = |expert: usize, copies: usize| ((loads[expert] / copies as f64).to_bits(), Reverse(expert));
    let mut heaviest: BinaryHeap<_> = (0..loads.len()).map(|expert| entry(expert, 1)).collect();
    for _ in loads.len()..slots {
        let Some((_, Reverse(expert))) = heaviest.pop() else { break };
        copies[expert] += 1;
        heaviest.extend((copies[expert] < most).then(|| entry(expert, copies[expert])));
    }
    copies
}

/// A placement with these homes. `count` gives the replicas for the loads of a node's experts.
pub fn fill<'a>(
    problem: &'a Problem,
    homes: &[u32],
    mut count: impl FnMut(&[f64]) -> Vec<usize>,
    cancel: &Cancel,
) -> Result<Layer<'a>, Cancelled> {
    let shape = problem.shape;
    let mut row = Vec::with_capacity(shape.slots);
    for node in 0..shape.nodes {
        let experts = problem.experts_in(node, homes);
        let loads: Vec<f64> = experts.iter().map(|&expert| problem.loads[expert as usize]).collect();
        let replicas = experts.iter().zip(&loads).zip(count(&loads));
        let (experts, shares): (Vec<u32>, Vec<f64>) = replicas
            .flat_map(|((&expert, load), copies)| std::iter::repeat_n((expert, load / copies as f64), copies))
            .unzip();
        let gpu_of = deal(&Solver::new(&equal_counts(&shares, shape.node_gpus())), cancel)?;
        row.extend(Groups::of(&gpu_of, shape.node_gpus()).order.iter().map(|&at| experts[at as usize]));
    }
    Ok(Layer::new(problem, row))
}

pub fn plan<'a>(problem: &'a Problem, cancel: &Cancel) -> Result<Layer<'a>, Cancelled> {
    let shape = problem.shape;
    let homes = deal(&Solver::new(&equal_counts(&problem.group_loads(), shape.nodes)), cancel)?;
    fill(problem, &homes, |loads| replicate(loads, shape.node_slots(), usize::MAX), cancel)
}
