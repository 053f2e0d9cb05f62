//! What a search minimizes, and what it must keep within.

use serde::Deserialize;

use super::metrics::{Metric, Metrics};

/// Values this close, relatively, differ only by rounding.
pub const ROUNDING: f64 = 1e-10;

/// A product of metrics, under limits.
#[derive(Clone, Debug, Deserialize)]
pub struct Goal {
    /// The metrics whose product is minimized.
    pub factors: Vec<Metric>,
    /// The most that each of these may be, which is above zero.
    pub limits: Vec<(Metric, f64)>,
}

/// How good a plan is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Score {
    /// By what fractions it is over its limits, summed.
    pub excess: f64,
    /// The objective.
    pub value: f64,
    /// Settles ties, so that no GPU is held for nothing.
    pub gpu_s: f64,
}

impl Goal {
    pub(super) fn score(&self, metrics: &Metrics) -> Score {
        let over = |&(metric, most): &(Metric, f64)| {
            if metrics[metric] > most { metrics[metric] / most - 1.0 + f64::EPSILON } else { 0.0 }
        };
        Score {
            excess: self.limits.iter().map(over).sum(),
            value: self.factors.iter().map(|&metric| metrics[metric]).product(),
            gpu_s: metrics.time_s * metrics.gpus,
        }
    }

    /// Whether any of `metrics` is minimized or limited.
    pub(super) fn reads(&self, metrics: &[Metric]) -> bool {
        self.factors
            .iter()
            .chain(self.limits.iter().map(|(metric, _)| metric))
            .any(|metric| metrics.contains(metric))
    }
}

impl Score {
    /// Whether it keeps every limit.
    pub fn is_feasible(self) -> bool {
        self.excess <= 0.0
    }

    /// Limits come first, then the objective.
    pub fn beats(self, other: Self) -> bool {
        (self.excess, self.value, self.gpu_s) < (other.excess, other.value, other.gpu_s)
    }
}
