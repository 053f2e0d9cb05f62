//! From the outcomes of the stages to the figures of a request.

use std::ops::Index;

use serde::{Deserialize, Serialize};

use super::workflow::{FixedStage, Workflow};

const HOUR_S: f64 = 3600.0;

/// The time and energy of a group, a stage or several stages. Every metric but the time between frames
/// rises with each of these.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Outcome {
    /// Until it ends.
    pub time_s: f64,
    /// Until its first output.
    pub first_s: f64,
    /// How long playback waits for it: see `playback`. It is `first_s` where units are not checked.
    pub lag_s: f64,
    /// Until the first unit of every stage is whole. Zero where units are not checked.
    pub first_unit_s: f64,
    /// The energy above what its GPUs would draw if they only waited.
    pub work_j: f64,
    /// What they draw while they wait.
    pub idle_w: f64,
}

impl Outcome {
    /// With another group of the same stage.
    pub(super) fn beside(self, other: Self) -> Self {
        Self {
            time_s: self.time_s.max(other.time_s),
            first_s: self.first_s.min(other.first_s),
            work_j: self.work_j + other.work_j,
            idle_w: self.idle_w + other.idle_w,
            ..self
        }
    }

    /// Over a request that lasts `request_s`.
    pub(super) fn energy_j(self, request_s: f64) -> f64 {
        // The two cancel where nothing is drawn while busy, and rounding may leave less than nothing.
        (self.work_j + self.idle_w * request_s).max(0.0)
    }
}

/// The GPUs that an allocation holds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rent {
    /// For whole servers.
    pub billed_per_hour: f64,
    /// For the GPUs in use alone.
    pub used_per_hour: f64,
    /// How many are in use.
    pub gpus: f64,
}

/// The figures of one request.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Metrics {
    /// Until the last stage ends.
    pub time_s: f64,
    /// Until the first chunk has passed through every stage.
    pub first_chunk_s: f64,
    /// The earliest start at which no unit is late, or under the reference's rules, no first or last frame.
    pub ttff_s: f64,
    /// The same, if the last frame had no deadline.
    #[serde(skip)]
    pub(super) lag_s: f64,
    /// Between the frames after the first chunk.
    pub tbf_s: f64,
    /// Of the GPUs in use, busy and idle.
    pub energy_j: f64,
    /// Whole servers for all of the time, and the stages with a price of their own.
    pub cost: f64,
    /// The GPUs in use alone.
    pub cost_gpus: f64,
    /// The rent of the servers.
    pub cost_per_hour: f64,
    /// How many are in use.
    pub gpus: f64,
}

/// A field of [`Metrics`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[expect(missing_docs, reason = "each is the field of its name")]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    TimeS,
    FirstChunkS,
    TtffS,
    TbfS,
    EnergyJ,
    Cost,
    CostGpus,
    CostPerHour,
    Gpus,
}

impl Index<Metric> for Metrics {
    type Output = f64;

    fn index(&self, metric: Metric) -> &f64 {
        match metric {
            Metric::TimeS => &self.time_s,
            Metric::FirstChunkS => &self.first_chunk_s,
            Metric::TtffS => &self.ttff_s,
            Metric::TbfS => &self.tbf_s,
            Metric::EnergyJ => &self.energy_j,
            Metric::Cost => &self.cost,
            Metric::CostGpus => &self.cost_gpus,
            Metric::CostPerHour => &self.cost_per_hour,
            Metric::Gpus => &self.gpus,
        }
    }
}

impl Workflow {
    /// Two runs of stages, one after the other. Where stages overlap, one of them does all its work and
    /// each of the others adds only its first output.
    pub(super) fn chain(&self, a: Outcome, b: Outcome) -> Outcome {
        let first_s = a.first_s + b.first_s;
        let both_s = |a_s: f64, b_s: f64| {
            if self.overlap { first_s.max(a_s + b.first_s).max(a.first_s + b_s) } else { a_s + b_s }
        };
        Outcome {
            time_s: both_s(a.time_s, b.time_s),
            first_s,
            lag_s: both_s(a.lag_s, b.lag_s),
            first_unit_s: a.first_unit_s.max(b.first_unit_s),
            work_j: a.work_j + b.work_j,
            idle_w: a.idle_w + b.idle_w,
        }
    }

    /// The stages that use no GPU, as one. Each makes its output at an even pace.
    pub(super) fn fixed_outcome(&self) -> Outcome {
        self.fixed.iter().fold(Outcome::default(), |all, &FixedStage { time_s, first_s, .. }| {
            let lag_s = if self.checks_units() { first_s.max(time_s - self.playback_s) } else { first_s };
            self.chain(all, Outcome { time_s, first_s, lag_s, ..Outcome::default() })
        })
    }

    /// The figures of a request whose stages come to `all`.
    pub(super) fn metrics(&self, all: Outcome, rent: Rent) -> Metrics {
        let fixed_price: f64 = self.fixed.iter().map(|stage| stage.price).sum();
        let lag_s = all.lag_s.max(all.first_unit_s);
        Metrics {
            time_s: all.time_s,
            first_chunk_s: all.first_s,
            ttff_s: lag_s.max(all.time_s - self.playback_s),
            lag_s,
            tbf_s: self.between_frames_s(all.time_s, all.first_s),
            energy_j: all.energy_j(all.time_s),
            cost: cost(all.time_s, rent.billed_per_hour) + fixed_price,
            cost_gpus: cost(all.time_s, rent.used_per_hour),
            cost_per_hour: rent.billed_per_hour,
            gpus: rent.gpus,
        }
    }

    pub(super) fn between_frames_s(&self, time_s: f64, first_s: f64) -> f64 {
        if self.later_frames == 0 { 0.0 } else { (time_s - first_s).max(0.0) / self.later_frames as f64 }
    }

    /// The rent of the GPUs `used` of each type, which take `servers(type, used)` servers.
    pub(super) fn rent(
        &self,
        used: impl Iterator<Item = u64>,
        mut servers: impl FnMut(usize, u64) -> u64,
    ) -> Rent {
        let mut rent = Rent::default();
        for (index, (gpu, used)) in self.gpus.iter().zip(used).enumerate().filter(|(_, (_, used))| *used > 0)
        {
            rent.billed_per_hour += (servers(index, used) * gpu.server_size) as f64 * gpu.price_per_hour;
            rent.used_per_hour += used as f64 * gpu.price_per_hour;
            rent.gpus += used as f64;
        }
        rent
    }
}

/// The price of holding GPUs for a time.
pub fn cost(time_s: f64, per_hour: f64) -> f64 {
    time_s * per_hour * (1.0 / HOUR_S)
}
