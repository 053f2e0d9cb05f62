//! What balancing could make of a layout, found in about a microsecond.
//!
//! A stage's time and memory are taken from the default layer split, and extended in a straight line for each layer
//! more or less. So the ends of the model, and layers of a rare kind, count in full where they now are. Sharing the
//! layers so that the slowest stage is fastest is then a greedy matter.

use super::{Balancer, Recomputed};
use crate::training::cost::block::BlockCost;
use crate::training::cost::memory::Reserve;
use crate::training::cost::states::Sharding;
use crate::training::pipeline::stages::Stages;
use crate::training::spec::job::Job;
use crate::training::spec::layout::Degrees;

/// How much of the bubble of equal virtual stages is expected. Unequal ones can do a little better.
const BUBBLE_SHARE: f64 = 0.8;
/// Thin first chunks save about this much on the stage that holds most.
const HOPEFUL_MEMORY: f64 = 1.06;

/// A stage without its layers, and what they add to its memory.
#[derive(Clone, Copy, Default)]
struct Line {
    seconds: f64,
    each_s: f64,
    /// What recomputing a layer adds.
    recompute_s: f64,
    bytes: f64,
    layer_bytes: f64,
    /// What recomputing one of them saves.
    saved_bytes: f64,
    baseline: u64,
    fewest: u64,
}

pub struct Forecast {
    lines: Vec<Line>,
    layers: u64,
    chunks: u64,
    moves_layers: bool,
    micro_batches: f64,
    delay_s: f64,
    closing_s: f64,
    /// What the default layer split recomputes.
    default_recomputed: Recomputed,
}

/// The layers of each stage, what is recomputed, and the time of a step that is hoped for.
#[derive(Clone, Debug)]
pub struct Shares {
    pub step_s: f64,
    pub layers: Vec<u64>,
    pub policy: Recomputed,
}

/// The time of a micro-batch through the whole model, with the least share of its layers recomputed at which the mean
/// stage fits. `None` if it cannot fit. This is an optimistic guess, and no bound.
pub fn mean_fit_s(
    job: &Job,
    degrees: &Degrees,
    most_bytes: u64,
    spared: &BlockCost,
    recomputed: &BlockCost,
) -> Option<f64> {
    let (stages, held) = (degrees.pp as f64, Sharding::new(degrees).states(&job.runtime, spared, 0.0));
    // With chunks the mean stage holds about a micro-batch for each stage, and without them half as many.
    let (most, share) = if degrees.vpp > 1 { (stages, 0.75) } else { (f64::midpoint(stages, 1.0), 0.5) };
    let in_flight = most.min(share * degrees.micro_batches(job.global_batch) as f64).max(1.0);
    let bytes = held.weights + held.gradients + held.optimizer + in_flight * spared.kept_bytes;
    let over =
        bytes - stages * (most_bytes as f64 * HOPEFUL_MEMORY - Reserve::new(job, degrees).runtime_bytes);
    let share =
        if over > 0.0 { over / (in_flight * (spared.kept_bytes - recomputed.kept_bytes)) } else { 0.0 };
    (share <= 1.0)
        .then(|| spared.time.total_s() + share * (recomputed.time.total_s() - spared.time.total_s()))
}

/// The time of a step if the stages shared a micro-batch's `whole_s` equally. It is no bound.
pub fn balanced_step_s(job: &Job, degrees: &Degrees, whole_s: f64) -> f64 {
    let bubble = BUBBLE_SHARE * (degrees.pp - 1) as f64 / degrees.vpp as f64;
    (degrees.micro_batches(job.global_batch) as f64 + bubble) * whole_s / degrees.pp as f64
}

impl Forecast {
    pub(super) fn new(balancer: &Balancer, stages: &Stages, most_s: f64) -> Option<Self> {
        let Balancer { job, degrees, freedom, baseline, hardware, .. } = balancer;
        let (pipeline, timing) = (stages.pipeline(), hardware.timing(stages));
        let total = |counts: &[u64], stage: usize| {
            balancer.virtual_stages_of(stage).map(|virtual_stage| counts[virtual_stage]).sum::<u64>()
        };
        let timed = |stage: usize| {
            let (layers, recomputed) =
                (total(baseline.counts(), stage), total(baseline.recomputable(), stage) as f64);
            let fewest = balancer
                .virtual_stages_of(stage)
                .map(|virtual_stage| balancer.fewest_layers(virtual_stage))
                .sum();
            let (redone, spared) = balancer.common_layer(stage);
            let (each_s, recompute_s) =
                (spared.time.total_s(), redone.time.total_s() - spared.time.total_s());
            Line {
                each_s,
                recompute_s,
                seconds: pipeline.stage_s(timing.virtual_stages(), stage)
                    - layers as f64 * each_s
                    - recomputed * recompute_s,
                baseline: layers,
                fewest: if freedom.moves_layers { fewest } else { layers },
                ..Line::default()
            }
        };
        let mut forecast = Self {
            lines: (0..balancer.stages).map(timed).collect(),
            layers: job.layers(),
            chunks: degrees.vpp,
            moves_layers: freedom.moves_layers,
            micro_batches: pipeline.micro_batches() as f64,
            delay_s: stages.delay_s(),
            closing_s: timing.closing_s(),
            default_recomputed: freedom.policy,
        };
        if most_s.is_finite() && forecast.fastest(Recomputed::First(0), 0.0)?.step_s > most_s {
            return None;
        }

        let (redone, spared) = balancer.common_layer(0);
        let held = hardware.of(0).replicas.sharding().states(&job.runtime, spared, 0.0);
        let padded = 1.0 + Reserve::new(job, degrees).fragmentation;
        for (stage, line) in forecast.lines.iter_mut().enumerate() {
            let copies = padded * pipeline.in_flight(stage) as f64 / degrees.vpp as f64;
            line.layer_bytes = held.weights + held.gradients + held.optimizer + copies * spared.kept_bytes;
            line.saved_bytes = copies * (spared.kept_bytes - redone.kept_bytes);
            line.bytes = hardware.bytes(stages, stage) as f64 - line.baseline as f64 * line.layer_bytes
                + total(baseline.recomputable(), stage) as f64 * line.saved_bytes;
        }
        Some(forecast)
    }

    /// The forecast memory that may yet come down to `bytes`, once layers are dealt to the chunks that hold least.
    pub fn hopeful(&self, bytes: u64) -> f64 {
        bytes as f64 * if self.chunks > 1 { HOPEFUL_MEMORY } else { 1.0 }
    }

    /// The fastest shares that keep every stage within `most_bytes`.
    pub fn fastest(&self, policy: Recomputed, most_bytes: f64) -> Option<Shares> {
        if policy == Recomputed::BestCount {
            let most = self.layers.div_ceil(self.chunks);
            // Memory falls as the count rises, so halving finds the least that fits.
            let mut fitting =
                self.fastest(Recomputed::First(most), most_bytes).map(|shares| (most, shares))?;
            let mut short = 0;
            while short + 1 < fitting.0 {
                let count = short.midpoint(fitting.0);
                match self.fastest(Recomputed::First(count), most_bytes) {
                    Some(shares) => fitting = (count, shares),
                    None => short = count,
                }
            }
            // A little more may pay, by letting the early stages take their share.
            let more =
                (fitting.0 + 1..=most).map_while(|count| self.fastest(Recomputed::First(count), most_bytes));
            let faster = |best: Shares, next: Shares| if next.step_s < best.step_s { next } else { best };
            return Some(more.take(3).fold(fitting.1, faster));
        }
        let seconds = |line: &Line, layers: u64| {
            let over = line.bytes + layers as f64 * line.layer_bytes - most_bytes;
            let recomputed = match policy {
                Recomputed::First(count) => layers.min(count.saturating_mul(self.chunks)) as f64,
                _ if over <= 0.0 => 0.0,
                _ => (over / line.saved_bytes).ceil().max(0.0).min(layers as f64),
            };
            let fits = over <= recomputed * line.saved_bytes;
            if fits {
                line.seconds + layers as f64 * line.each_s + recomputed * line.recompute_s
            } else {
                f64::INFINITY
            }
        };
        let (most_s, layers) = self.shared(seconds)?;
        let stages = self.lines.len() as f64;
        let mean_s =
            self.lines.iter().zip(&layers).map(|(line, &layers)| seconds(line, layers)).sum::<f64>() / stages;
        // A stage that is slower than the rest has less to wait for.
        let virtual_stage_s = (BUBBLE_SHARE * mean_s - (most_s - mean_s)).max(0.0) / self.chunks as f64;
        let bubble_s = (stages - 1.0) * (virtual_stage_s + 2.0 * self.delay_s);
        Some(Shares { step_s: self.micro_batches * most_s + bubble_s + self.closing_s, layers, policy })
    }

    /// The least memory of the fullest stage, and the layers of each stage that give it.
    pub fn leanest(&self) -> (f64, Vec<u64>) {
        let most = if let Recomputed::First(count) = self.default_recomputed {
            count.saturating_mul(self.chunks)
        } else {
            u64::MAX
        };
        let bytes = |line: &Line, layers: u64| {
            line.bytes + layers as f64 * line.layer_bytes - layers.min(most) as f64 * line.saved_bytes
        };
        self.shared(bytes)
            .unwrap_or_else(|| (f64::MAX, self.lines.iter().map(|line| line.baseline).collect()))
    }

    /// The layers of each stage that make the largest `cost` least, and that cost. It must rise with the layers.
    fn shared(&self, cost: impl Fn(&Line, u64) -> f64) -> Option<(f64, Vec<u64>)> {
        let lines = &self.lines;
        if lines.iter().any(|line| cost(line, line.fewest).is_infinite()) {
            return None;
        }
        let mut layers: Vec<u64> = lines.iter().map(|line| line.baseline).collect();
        // Each stage's cost, the same if it has a layer to give, and its cost with one more.
        let costs_of = |line: &Line, count: u64| {
            let now = cost(line, count);
            [now, if count > line.fewest { now } else { f64::NEG_INFINITY }, cost(line, count + 1)]
        };
        let mut costs: Vec<[f64; 3]> = lines.iter().map(|line| costs_of(line, line.baseline)).collect();
        loop {
            // Of equals, an early stage gives and a late one takes, since it holds fewer activations.
            let (mut giver, mut taker) = ((f64::NEG_INFINITY, 0), (f64::INFINITY, 0));
            for (stage, &[_, giving, with_more]) in costs.iter().enumerate() {
                giver = if giving > giver.0 { (giving, stage) } else { giver };
                taker = if with_more <= taker.0 { (with_more, stage) } else { taker };
            }
            if !self.moves_layers || taker.0 >= giver.0 * (1.0 - 1e-9) || taker.1 == giver.1 {
                let most: f64 =
                    costs.iter().fold(0.0, |most, &[now, ..]| if now > most { now } else { most });
                return most.is_finite().then_some((most, layers));
            }
            layers[giver.1] -= 1;
            layers[taker.1] += 1;
            for stage in [giver.1, taker.1] {
                costs[stage] = costs_of(&lines[stage], layers[stage]);
            }
        }
    }
}
