//! What a layer can gain at each cost, and the sharing of one budget among the layers.
//!
//! The sharing is a multiple-choice knapsack. The steepest gain goes first, which is optimal up to one layer's last
//! step (Sinha and Zoltners, 1979).

use super::ROUNDING;
use super::layer::{Layer, Problem};

#[derive(Clone, Copy)]
struct Point {
    cost: f64,
    imbalance: f64,
    /// How many of the frontier's changes lead to it.
    changes: usize,
}

/// Placements of a layer, of which each costs more than the one before and is better.
pub struct Frontier {
    points: Vec<Point>,
    /// Slots and their experts. Whole rows would take memory in the square of the slots.
    changes: Vec<(u32, u32)>,
    latest: Vec<u32>,
}

impl Frontier {
    /// One whose start costs nothing.
    pub fn new(start: &Layer) -> Self {
        let slots = start.expert_of.len();
        let mut frontier = Self { points: Vec::new(), changes: Vec::new(), latest: vec![u32::MAX; slots] };
        frontier.record(start, 0.0);
        frontier
    }

    /// Keeps a placement, unless another is as cheap and as good.
    pub fn record(&mut self, layer: &Layer, cost: f64) {
        let imbalance = layer.imbalance();
        if self.points.iter().any(|point| point.cost <= cost && point.imbalance <= imbalance + ROUNDING) {
            return;
        }
        for (slot, (latest, &expert)) in (0..).zip(self.latest.iter_mut().zip(&layer.expert_of)) {
            if std::mem::replace(latest, expert) != expert {
                self.changes.push((slot, expert));
            }
        }
        self.points.retain(|point| point.cost < cost || point.imbalance < imbalance);
        let at = self.points.partition_point(|point| point.cost < cost);
        self.points.insert(at, Point { cost, imbalance, changes: self.changes.len() });
    }

    /// The least imbalance at any cost.
    pub fn best(&self) -> f64 {
        self.points[self.points.len() - 1].imbalance
    }

    fn row(&self, point: usize) -> Vec<u32> {
        let mut row = self.latest.clone();
        self.changes[..self.points[point].changes]
            .iter()
            .for_each(|&(slot, expert)| row[slot as usize] = expert);
        row
    }

    /// The points after `from`, each with what it costs and gains beyond that one.
    fn after(&self, from: usize) -> impl Iterator<Item = Upgrade> {
        let start = self.points[from];
        self.points.iter().enumerate().skip(from + 1).map(move |(to, point)| Upgrade {
            to,
            cost: point.cost - start.cost,
            gain: start.imbalance - point.imbalance,
        })
    }

    fn steepest(&self, from: usize, budget: f64) -> Option<Upgrade> {
        self.after(from).take_while(|upgrade| upgrade.cost <= budget).min_by_key(Upgrade::price)
    }
}

#[derive(Clone, Copy)]
struct Upgrade {
    to: usize,
    cost: f64,
    gain: f64,
}

impl Upgrade {
    /// In bits, which sort as the numbers do.
    fn price(&self) -> u64 {
        (self.cost / self.gain).to_bits()
    }
}

/// When the layers stop spending.
#[derive(Clone, Copy)]
pub struct Limit {
    pub budget: f64,
    /// A sum of imbalances that need not be beaten.
    pub enough: Option<f64>,
}

/// A placement of each layer.
pub fn choose<'a>(problems: &'a [Problem], frontiers: &[Frontier], limit: Limit) -> Vec<Layer<'a>> {
    let Limit { mut budget, enough } = limit;
    let mut chosen = vec![0; frontiers.len()];
    let mut next: Vec<_> = frontiers.iter().map(|frontier| frontier.steepest(0, budget)).collect();
    let start: f64 = frontiers.iter().map(|frontier| frontier.points[0].imbalance).sum();
    let mut needed = enough.map_or(f64::INFINITY, |enough| start - enough - ROUNDING);
    while needed > 0.0 {
        let offers = next.iter().enumerate().filter_map(|(layer, upgrade)| Some((layer, (*upgrade)?)));
        let Some((mut layer, mut upgrade)) = offers.min_by_key(|(_, upgrade)| upgrade.price()) else { break };
        if upgrade.gain >= needed {
            // The last need not be the steepest, only the cheapest that suffices.
            let suffices =
                |at: usize| Some((at, frontiers[at].after(chosen[at]).find(|last| last.gain >= needed)?));
            let cheapest =
                (0..frontiers.len()).filter_map(suffices).min_by_key(|(_, last)| last.cost.to_bits());
            (layer, upgrade) = cheapest.unwrap_or((layer, upgrade));
        }
        if upgrade.cost <= budget {
            (chosen[layer], budget, needed) = (upgrade.to, budget - upgrade.cost, needed - upgrade.gain);
        }
        next[layer] = frontiers[layer].steepest(chosen[layer], budget);
    }
    let rows = frontiers.iter().zip(chosen).map(|(frontier, point)| frontier.row(point));
    problems.iter().zip(rows).map(|(problem, row)| Layer::new(problem, row)).collect()
}
