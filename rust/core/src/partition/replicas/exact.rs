//! Exhaustive search for layers of a few slots, where one replica is a large part of a load and descents miss most.

use std::cmp::Reverse;

use super::ROUNDING;
use super::frontier::Frontier;
use super::layer::{Layer, Problem};
use crate::cancel::{Cancel, Cancelled};

/// Past these, a search that is bounded as this one is would seldom end or gain.
const MOST_SLOTS: usize = 16;
const MOST_TRIALS: u32 = 200_000;
/// A replan tries every row, if there are no more than this.
const MOST_ROWS: usize = 1 << 16;

/// Branch and bound: each expert in turn, heaviest first, takes a set of GPUs on its group's node.
struct Search<'a> {
    problem: &'a Problem,
    falling: Vec<u32>,
    homes: Vec<Option<usize>>,
    held: Vec<Vec<u32>>,
    loads: Vec<f64>,
    /// Of each node.
    spare: Vec<usize>,
    goal: f64,
    best: Layer<'a>,
    trials: u32,
}

/// The best placement with no two replicas on a GPU, if the layer is small. Otherwise `start`.
pub fn fresh(start: Layer, goal: f64) -> Layer {
    let (problem, shape) = (start.problem, start.shape());
    if shape.slots > MOST_SLOTS || shape.most_alike() > 1 {
        return start;
    }
    let mut falling: Vec<u32> = (0..shape.experts as u32).collect();
    falling.sort_by_key(|&expert| Reverse(problem.loads[expert as usize].to_bits()));
    let mut search = Search {
        problem,
        falling,
        homes: vec![None; shape.groups],
        held: vec![Vec::new(); shape.gpus],
        loads: vec![0.0; shape.gpus],
        spare: vec![(shape.slots - shape.experts) / shape.nodes; shape.nodes],
        goal,
        best: start,
        trials: 0,
    };
    search.place(0);
    search.best
}

impl Search<'_> {
    fn place(&mut self, next: usize) {
        let shape = self.problem.shape;
        let Some(&expert) = self.falling.get(next) else {
            if self.spare.iter().all(|&spare| spare == 0) {
                self.best = Layer::new(self.problem, self.held.concat());
            }
            return;
        };
        let group = expert as usize / (shape.experts / shape.groups);
        let home = self.homes[group];
        for node in 0..shape.nodes {
            let groups_here = self.homes.iter().filter(|&&home| home == Some(node)).count();
            if home.map_or(groups_here < shape.groups / shape.nodes, |home| home == node) {
                self.homes[group] = Some(node);
                for more in 0..=self.spare[node].min(shape.node_gpus() - 1) {
                    self.spare[node] -= more;
                    let each = self.problem.loads[expert as usize] / (more + 1) as f64;
                    self.replicate(next, each, more + 1, shape.gpus_in(node));
                    self.spare[node] += more;
                }
                self.homes[group] = home;
            }
        }
    }

    /// Puts `copies` more replicas of the expert on as many of `gpus`, and goes on to the next expert.
    fn replicate(&mut self, next: usize, share: f64, copies: usize, gpus: std::ops::Range<usize>) {
        if copies == 0 {
            return self.place(next + 1);
        }
        for gpu in gpus.clone() {
            self.trials += 1;
            let (load, to_beat) = (self.loads[gpu], self.best.busiest_load() * (1.0 - ROUNDING));
            if self.trials > MOST_TRIALS || to_beat <= self.goal {
                return;
            }
            let has_a_twin = gpu > gpus.start && self.held[gpu] == self.held[gpu - 1];
            if has_a_twin || self.held[gpu].len() == self.problem.shape.gpu_slots() || load + share >= to_beat
            {
                continue;
            }
            if self.loads.iter().all(|&other| other < to_beat) {
                self.held[gpu].push(self.falling[next]);
                self.loads[gpu] += share;
                self.replicate(next, share, copies - 1, gpu + 1..gpus.end);
                self.held[gpu].pop();
                self.loads[gpu] = load;
            }
        }
    }
}

/// Records every placement of a small layer that crowds no GPU anew.
pub fn replans(
    running: &Layer,
    max_away: f64,
    frontier: &mut Frontier,
    cancel: &Cancel,
) -> Result<(), Cancelled> {
    let shape = running.shape();
    let Some(rows) = shape.experts.checked_pow(shape.slots as u32).filter(|&rows| rows <= MOST_ROWS) else {
        return Ok(());
    };
    let (mut row, mut has_slot) = (vec![0; shape.slots], vec![false; shape.experts]);
    for mut digits in 0..rows {
        has_slot.fill(false);
        for expert in &mut row {
            (*expert, digits) = ((digits % shape.experts) as u32, digits / shape.experts);
            has_slot[*expert as usize] = true;
        }
        if has_slot.contains(&false) {
            continue;
        }
        let (layer, size) = (Layer::new(running.problem, row.clone()), shape.gpu_slots());
        let is_allowed = |slot: usize| {
            let alike = |layer: &Layer| layer.count_in(shape.slots_on(slot / size), row[slot]);
            alike(&layer) <= alike(running).max(shape.most_alike())
        };
        if (0..shape.slots).all(is_allowed) && layer.away() <= max_away && layer.has_equal_homes() {
            frontier.record(&layer, layer.moves_from(running) as f64);
        }
    }
    cancel.check()
}
