//! Which weights of a checkpoint live in VRAM, in RAM and on disk, and how fast that decodes.
//!
//! An engine's rules give a frame: where the dense weights and the KV cache go. They must be in memory, or there
//! is no plan. Experts then fill the room that is left. Of the few ways to use the GPUs, the fastest is taken.
//! Both engines spread the work over every GPU that they are given, so leaving some out is tried too.

mod colibri;
mod experts;
mod frame;
mod llama_cpp;
pub mod request;
pub mod speed;
#[cfg(test)]
mod tests;

use serde::Serialize;

use self::experts::{DISK, Expert, Experts, RAM, VRAM};
use self::frame::{Frame, Holding, Way};
use self::request::{Engine, Request, in_proportion};
use self::speed::{Bottleneck, TokenTime, token_time};

/// How much faster a plan must be to leave a GPU idle, which would also have helped to read prompts.
const GAIN_FROM_IDLING: f64 = 1.02;

/// A checkpoint on a machine.
#[derive(Clone, Debug, Serialize)]
pub struct Placement {
    way: Way,
    /// The GPUs without which it is faster.
    idle_gpus: Vec<usize>,
    frame: Frame,
    experts: Experts,
    /// The room for experts in RAM, and how many of each layer's that is.
    expert_cache_bytes: u64,
    cache_slots_per_layer: u64,
    cold_bytes: u64,
    /// The share of the experts' bytes that is in memory.
    resident_share: f64,
    /// The share of choices that is, by the profile or else if all experts are used alike.
    hit_rate: f64,
    /// What the speed assumes.
    likely_hit_rate: f64,
    time: TokenTime,
    bottleneck: Bottleneck,
    /// A token's time with the GPUs used the plain way, if that fits and is slower.
    plain_time: Option<TokenTime>,
    /// With any placement, and with this one.
    largest_context: u64,
    largest_context_as_placed: u64,
}

/// What must be in RAM is more than its budget.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Shortfall {
    host: Holding,
    short_bytes: u64,
    /// Zero if no context fits.
    largest_context: u64,
}

/// One way of using the GPUs that fits.
struct Trial {
    way: Way,
    frame: Frame,
    experts: Experts,
    cache_bytes: u64,
    time: TokenTime,
    likely_hit_rate: f64,
}

impl Request {
    /// Places the checkpoint.
    ///
    /// # Errors
    /// If the machine is too small.
    pub fn place(&self) -> Result<Placement, Shortfall> {
        let queue = experts::queue(self);
        let trials: Vec<Trial> = self.ways().filter_map(|way| self.trial(way, &queue)).collect();
        let plain_time = trials.iter().find(|trial| trial.way == Way::Plain).map(|trial| trial.time);
        let with_all = fastest(trials).ok_or_else(|| self.shortfall())?;
        let mut time_to_beat_s = with_all.time.total_s() / GAIN_FROM_IDLING;
        let (mut best, mut idle_gpus) = (with_all, Vec::new());
        for idle in self.machine.choices_of_idle_gpus() {
            let fewer = self.without(&idle);
            let trial = fastest(fewer.ways().filter_map(|way| fewer.trial(way, &queue)));
            if let Some(trial) = trial.filter(|trial| trial.time.total_s() < time_to_beat_s) {
                (time_to_beat_s, best, idle_gpus) = (trial.time.total_s(), trial, idle);
            }
        }
        let Trial { way, frame, experts, cache_bytes, time, likely_hit_rate } = best;
        let in_use = self.without(&idle_gpus);
        let longest = self.model.max_context.max(self.context);
        let largest_context_as_placed = largest(self.context, longest, |context| {
            let other = in_use.frame(context, way);
            other.fits() && other.is_placed_as(&frame) && other.warm_room_bytes() >= experts.bytes[RAM]
        });

        let layers = &self.model.layers;
        let expert_bytes: u64 = layers.iter().map(|layer| layer.expert_bytes).sum();
        let resident_share = 1.0 - experts.bytes[DISK] as f64 / expert_bytes.max(1) as f64;
        let most_slots = layers.iter().map(|layer| layer.experts).max().unwrap_or(0);
        let hit_rate = if self.usage.is_some() { (1.0 - experts.miss_rate).max(0.0) } else { resident_share };
        Ok(Placement {
            way,
            idle_gpus,
            expert_cache_bytes: cache_bytes,
            cache_slots_per_layer: cache_bytes
                .checked_div(self.slot_bytes(&frame))
                .unwrap_or(0)
                .min(most_slots),
            cold_bytes: experts.bytes[DISK],
            resident_share,
            hit_rate,
            likely_hit_rate: if self.usage.is_some() { hit_rate } else { likely_hit_rate.max(hit_rate) },
            time,
            bottleneck: time.bottleneck(),
            plain_time: plain_time.filter(|plain| plain.total_s() > time.total_s()),
            largest_context: largest(self.context, longest, |context| self.fits(context)),
            largest_context_as_placed,
            frame,
            experts,
        })
    }

    fn frame(&self, context: u64, way: Way) -> Frame {
        match self.engine {
            Engine::Colibri => colibri::frame(self, context, way),
            Engine::LlamaCpp => llama_cpp::frame(self, context, way),
        }
    }

    /// The ways that are worth trying. The first wins a tie.
    fn ways(&self) -> impl Iterator<Item = Way> {
        [Way::DenseFirst, Way::Plain].into_iter().chain(self.machine.is_unified().then_some(Way::HostOnly))
    }

    fn fits(&self, context: u64) -> bool {
        self.ways().any(|way| self.frame(context, way).fits())
    }

    /// The same request, with no room on these GPUs.
    fn without(&self, idle_gpus: &[usize]) -> Request {
        let mut request = self.clone();
        for &gpu in idle_gpus {
            request.machine.gpus[gpu].free_bytes = 0;
        }
        request
    }

    fn trial(&self, way: Way, queue: &[Expert]) -> Option<Trial> {
        let mut frame = Some(self.frame(self.context, way)).filter(Frame::fits)?;
        let (experts, cache_bytes) = (experts::place(self, &frame, queue), frame.warm_room_bytes());
        hold(&mut frame, &experts);
        let (time, likely_hit_rate) = token_time(self, &frame, &experts);
        Some(Trial { way, frame, experts, cache_bytes, time, likely_hit_rate })
    }

    /// That of the way which asks least of the RAM.
    fn shortfall(&self) -> Shortfall {
        let way = if self.machine.is_unified() { Way::HostOnly } else { Way::DenseFirst };
        let frame = self.frame(self.context, way);
        Shortfall {
            host: frame.host,
            short_bytes: frame.host_needs_bytes() - frame.host.budget_bytes,
            largest_context: largest(0, self.context, |context| self.fits(context)),
        }
    }

    /// One usual expert of each layer that is not whole on a GPU.
    fn slot_bytes(&self, frame: &Frame) -> u64 {
        let cached = self.model.layers.iter().enumerate().filter(|(index, _)| frame.holder(*index).is_none());
        cached.map(|(_, layer)| layer.typical_expert_bytes).sum()
    }
}

/// The first of the fastest.
fn fastest(trials: impl IntoIterator<Item = Trial>) -> Option<Trial> {
    trials.into_iter().min_by(|a, b| a.time.total_s().total_cmp(&b.time.total_s()))
}

/// The largest number up to `most` that passes, as `least` is taken to.
fn largest(mut least: u64, mut most: u64, passes: impl Fn(u64) -> bool) -> u64 {
    while least < most {
        let middle = most - (most - least) / 2;
        if passes(middle) { least = middle } else { most = middle - 1 }
    }
    least
}

/// Adds the experts that were placed one by one to what each device holds.
fn hold(frame: &mut Frame, experts: &Experts) {
    frame.host.expert_bytes = experts.bytes[RAM];
    let rooms: Vec<u64> = frame.gpus.iter().map(Holding::room_bytes).collect();
    for (gpu, bytes) in frame.gpus.iter_mut().zip(in_proportion(experts.bytes[VRAM], &rooms)) {
        gpu.expert_bytes += bytes;
    }
}
