//! Steepest descent: each step relieves the busiest GPU, by a swap or by giving a spare slot to another expert.
//!
//! The busiest load alone has plateaus, so steps are judged by a penalty on every GPU's distance from a level. The step
//! that lowers it most for each slot moved wins. A slot that has already moved is free to move again, which chains
//! swaps into cycles of one move a GPU.

use std::ops::Range;

use super::ROUNDING;
use super::layer::Layer;
use crate::cancel::Cancelled;
use crate::search_budget::SearchBudget;

/// A step is chosen by an estimate, and undone if it proves wrong. So many in a row end the descent.
const MOST_UNDONE: usize = 8;
/// Where the level is this near the mean, one GPU's shortfall is another's excess, and so counts a little.
const NEAR_THE_MEAN: f64 = 1.02;
const SLACK_WEIGHT: f64 = 0.1;
/// A step costs 1, and this for each slot that it is the first to move, and for each GPU's worth of load sent away.
/// On DeepSeek-V3's loads, half or twice as much does about as well.
const MOVE_COST: f64 = 20.0;
const AWAY_COST: f64 = 10.0;
/// The steps grow with the GPUs. So beyond four times this many slots, which no model has yet, each first looks only
/// at this many around its GPU. That takes about a seventh more moves.
const NEAR_SLOTS: usize = 384;

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Swap(usize, usize),
    Reassign(usize, u32),
}

/// The rules of a descent.
pub struct Descent<'a> {
    /// The load that the busiest GPU could hope to come down to.
    level: f64,
    /// The running placement, if moves count.
    pub running: &'a [u32],
    /// The most load served away from home, as a share. With none, a GPU trades only within its node.
    pub max_away: Option<f64>,
    /// Whether a spare slot may go to another expert.
    pub may_recount: bool,
    home_of: Vec<u32>,
    /// How much a GPU below the level counts.
    slack_weight: f64,
}

/// The search for one step.
struct Scan<'a> {
    rules: &'a Descent<'a>,
    layer: &'a Layer<'a>,
    undone: &'a [Step],
    busiest: usize,
    gpus: Range<usize>,
    /// The share of the load that may still leave home.
    away_left: f64,
    best: Option<Step>,
    best_score: f64,
}

impl Descent<'_> {
    pub fn new(layer: &Layer, level: f64) -> Self {
        let home_of = if layer.shape().nodes > 1 { layer.home_of() } else { Vec::new() };
        let mean = layer.node_means().into_iter().fold(0.0, f64::max);
        let slack_weight = if level < mean * NEAR_THE_MEAN { SLACK_WEIGHT } else { 0.0 };
        Self { level, running: &[], max_away: None, may_recount: true, home_of, slack_weight }
    }

    /// Mostly linear, since every GPU above the level must come down. The square evens out those that cannot yet.
    fn penalty(&self, load: f64) -> f64 {
        let over = load - self.level;
        let (excess, slack) = (over, -over * self.slack_weight);
        (over.abs() + self.level / 2.0) * if excess > slack { excess } else { slack }
    }

    fn total_penalty(&self, layer: &Layer) -> f64 {
        layer.gpu_loads.iter().map(|&load| self.penalty(load)).sum()
    }

    /// Takes the best step, and returns whether there was one.
    pub fn step(&self, layer: &mut Layer, work: &mut SearchBudget) -> Result<bool, Cancelled> {
        let shape = layer.shape();
        let (busiest, before, away) =
            (layer.busiest_of(0..shape.gpus), self.total_penalty(layer), layer.away());
        let gpus =
            if self.max_away.is_some() { 0..shape.gpus } else { shape.gpus_in(busiest / shape.node_gpus()) };
        let max_away = self.max_away.unwrap_or(0.0).max(away);
        let replica_pairs: usize = layer.copies.iter().map(|&copies| (copies as usize).pow(2)).sum();
        let (mut undone, reach) = (Vec::new(), (NEAR_SLOTS / shape.gpu_slots()).max(8));
        let start = busiest.saturating_sub(reach / 2).min(gpus.end.saturating_sub(reach)).max(gpus.start);
        let mut near = (gpus.len() > 4 * reach).then_some(start..start + reach);
        while undone.len() < MOST_UNDONE && layer.gpu_loads[busiest] > self.level && work.remains()? {
            let (gpus, away_left) = (near.clone().unwrap_or(gpus.clone()), max_away - away);
            work.spend(2 * (shape.gpu_slots() + 8) * shape.gpu_slots() * gpus.len() + 4 * replica_pairs);
            let mut scan = Scan {
                rules: self,
                layer,
                undone: &undone,
                busiest,
                gpus,
                away_left,
                best: None,
                best_score: 0.0,
            };
            scan.swaps();
            if self.may_recount {
                scan.reassignments();
            }
            let step = match scan.best {
                Some(step) => step,
                None if near.take().is_some() => continue,
                None => break,
            };
            let undo = step.take(layer);
            if self.total_penalty(layer) < before - self.level * self.level * ROUNDING
                && (shape.nodes == 1 || layer.away() <= max_away && layer.home_of() == self.home_of)
            {
                return Ok(true);
            }
            undo.take(layer);
            undone.push(step);
        }
        Ok(false)
    }
}

impl Step {
    /// Returns the step that undoes it.
    fn take(self, layer: &mut Layer) -> Self {
        match self {
            Self::Swap(one, other) => {
                layer.swap(one, other);
                self
            }
            Self::Reassign(slot, expert) => {
                let former = layer.expert_of[slot];
                layer.reassign(slot, expert);
                Self::Reassign(slot, former)
            }
        }
    }
}

impl Scan<'_> {
    /// What the penalty loses if a GPU gains this load.
    fn gain(&self, gpu: usize, more: f64) -> f64 {
        let load = self.layer.gpu_loads[gpu];
        self.rules.penalty(load) - self.rules.penalty(load + more)
    }

    fn swaps(&mut self) {
        let (layer, size) = (self.layer, self.layer.shape().gpu_slots());
        let mut gives: Vec<(f64, usize)> =
            layer.shape().slots_on(self.busiest).map(|slot| (layer.shares[slot], slot)).collect();
        gives.sort_by_key(|&(share, _)| share.to_bits());
        let least_cost =
            1.0 + gives.iter().map(|&(_, slot)| self.move_cost(slot)).fold(f64::INFINITY, f64::min);
        for gpu in self.gpus.clone() {
            let gap = layer.gpu_loads[self.busiest] - layer.gpu_loads[gpu];
            let most_gain = self.gain(self.busiest, -gap / 2.0) + self.gain(gpu, gap / 2.0);
            for taken in gpu * size..(gpu + 1) * size {
                if most_gain <= self.best_score * (least_cost + self.move_cost(taken)) {
                    continue;
                }
                let heavier = gives.partition_point(|&(share, _)| share <= layer.shares[taken]);
                let moving =
                    gives[heavier..].iter().map(|&(share, given)| (share - layer.shares[taken], given));
                for (moved, given) in moving.take_while(|&(moved, _)| moved < gap) {
                    let gain = self.gain(self.busiest, -moved) + self.gain(gpu, moved);
                    self.offer(Step::Swap(given, taken), gain, self.move_cost(given) + self.move_cost(taken));
                }
            }
        }
    }

    fn move_cost(&self, slot: usize) -> f64 {
        f64::from(self.rules.running.get(slot) == Some(&self.layer.expert_of[slot])) * MOVE_COST
    }

    /// The busiest GPU gives up a spare slot, or one of its experts gets a spare slot elsewhere.
    fn reassignments(&mut self) {
        let (layer, size) = (self.layer, self.layer.shape().gpu_slots());
        let slots = self.gpus.start * size..self.gpus.end * size;
        let own = layer.shape().slots_on(self.busiest);
        // What the penalty loses on the other GPUs of an expert that gains or loses a slot.
        let elsewhere = |scan: &Self, expert: u32, more: i32, but: usize| {
            let change = layer.share_with(expert, more) - layer.share_with(expert, 0);
            layer
                .slots_of(expert)
                .filter(|&slot| slot != but)
                .map(|slot| scan.gain(slot / size, change))
                .sum::<f64>()
        };
        let taker = |scan: &Self, slot: usize| {
            let expert = layer.expert_of[slot];
            (expert, layer.share_with(expert, 1), elsewhere(scan, expert, 1, usize::MAX))
        };
        let is_spare = |slot: &usize| layer.copies[layer.expert_of[*slot] as usize] > 1;
        let near: Vec<_> = own.clone().map(|slot| taker(self, slot)).collect();
        for slot in slots.clone().filter(is_spare) {
            let (gpu, cost) = (slot / size, self.move_cost(slot));
            let released = elsewhere(self, layer.expert_of[slot], -1, slot);
            let offer = |scan: &mut Self, (expert, share, relief): (u32, f64, f64)| {
                let gain = released + relief + scan.gain(gpu, share - layer.shares[slot]);
                scan.offer(Step::Reassign(slot, expert), gain, cost);
            };
            if gpu != self.busiest {
                for &taker in &near {
                    offer(self, taker);
                }
                continue;
            }
            // A replica that is far too light would leave the GPU as far below the level as it was above.
            let (heaviest, excess) = (layer.shares[slot], layer.gpu_loads[gpu] - self.rules.level);
            let lightest = if self.best.is_some() { heaviest - 4.0 * excess } else { 0.0 };
            for other in slots.clone() {
                if (lightest..heaviest).contains(&layer.share_with(layer.expert_of[other], 1)) {
                    offer(self, taker(self, other));
                }
            }
        }
    }

    #[inline]
    fn offer(&mut self, step: Step, gain: f64, move_cost: f64) {
        if gain > self.best_score * (1.0 + move_cost) {
            self.weigh(step, gain, 1.0 + move_cost);
        }
    }

    fn weigh(&mut self, step: Step, gain: f64, mut cost: f64) {
        let layer = self.layer;
        let changes: &[(usize, u32)] = match step {
            Step::Swap(one, other) => &[(one, layer.expert_of[other]), (other, layer.expert_of[one])],
            Step::Reassign(slot, expert) => &[(slot, expert)],
        };
        if self.rules.max_away.is_some() {
            let more = self.more_away(step);
            if layer.problem.share_of(more) > self.away_left {
                return;
            }
            cost += AWAY_COST * more.max(0.0) / layer.problem.mean;
        }
        let is_admitted =
            |&(slot, expert): &(usize, u32)| layer.admits(slot / layer.shape().gpu_slots(), expert);
        if gain > self.best_score * cost && changes.iter().all(is_admitted) && !self.undone.contains(&step) {
            (self.best, self.best_score) = (Some(step), gain / cost);
        }
    }

    /// The load that a step sends away from home.
    fn more_away(&self, step: Step) -> f64 {
        let (layer, node_slots) = (self.layer, self.layer.shape().node_slots());
        let away = |expert: u32, slot: usize| {
            f64::from(self.rules.home_of[expert as usize] as usize != slot / node_slots)
        };
        let moving = |from: usize, to: usize| {
            layer.shares[from] * (away(layer.expert_of[from], to) - away(layer.expert_of[from], from))
        };
        let recounting = |expert: u32, more: i32, slot: usize| {
            let before: f64 = layer.slots_of(expert).map(|at| away(expert, at)).sum();
            let after = before + f64::from(more) * away(expert, slot);
            after * layer.share_with(expert, more) - before * layer.share_with(expert, 0)
        };
        match step {
            Step::Swap(one, other) => moving(one, other) + moving(other, one),
            Step::Reassign(slot, expert) => {
                recounting(layer.expert_of[slot], -1, slot) + recounting(expert, 1, slot)
            }
        }
    }
}
