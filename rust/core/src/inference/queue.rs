//! The waits of a request.
//!
//! One that arrives at random waits for a slot, as in an M/G/c queue; then for the running step and for the prompts
//! before it, as in an M/G/1 queue (Pollaczek and Khinchine); and then for its own chunks. Tails are Cramér and
//! Lundberg's exponentials. The tests compare all of it with a simulation.

use super::scheduler::{Flow, Scheduler};
use super::traffic::Bin;

const NEARLY_ONE: f64 = 1.0 - 1e-9;

/// A wait that only some have, and whose length is exponential.
#[derive(Clone, Copy, Debug, Default)]
struct Wait {
    chance: f64,
    length_s: f64,
}

/// Requests of one bin.
#[derive(Clone, Copy, Debug)]
struct Prompt {
    share: f64,
    /// Its own steps.
    own_s: f64,
    /// What it takes of a stream of full steps.
    work_s: f64,
}

/// The times of a request in a steady state.
#[derive(Clone, Debug)]
pub struct Latency {
    front_s: f64,
    prompts: Vec<Prompt>,
    /// The wait that even a request with no prompt before it has: the end of a step.
    residual_s: f64,
    /// The mean wait for others' prompts.
    queue_s: f64,
    /// The share of the time that full steps would take for all prompts.
    load: f64,
    /// How much wider the tail is, since steps are slow when a burst has filled the batch.
    swell: f64,
    /// A step with others' prompts in it.
    step_s: f64,
    slot: Wait,
    pub tpot_s: f64,
}

impl Wait {
    /// For a slot. The number that run is near normal, and wider than Poisson's, since a large batch is slow to drain.
    fn for_slot(scheduler: &Scheduler, flow: &Flow, full: &Flow, tpot_s: f64) -> Self {
        let load = flow.rate() / full.rate();
        if load >= 1.0 {
            return Self { chance: 1.0, length_s: f64::INFINITY };
        } else if load == 0.0 {
            return Self::default();
        }
        let traffic = &scheduler.layout.job.traffic;
        let size =
            |bin: &Bin| if scheduler.is_cache_bound { bin.input_tokens + bin.written_tokens() } else { 1.0 };
        let size_spread = traffic.running_mean(|bin| size(bin).powi(2)) / traffic.running_mean(size).powi(2);
        let (slots, held) = (scheduler.slots, flow.rate() * tpot_s * scheduler.held_steps());
        let held = held.min(load * slots);
        let firmness = (libm::log(load) / libm::log(held / slots)).min(elasticity(flow, full)) / size_spread;
        let distance = firmness * (slots * libm::log(slots / held) - (slots - held)).max(0.0);
        let density = libm::exp(-distance) * (firmness / (std::f64::consts::TAU * slots)).sqrt();
        let blocked = (density / (1.0 - 0.5 * libm::erfc(distance.sqrt()))).min(1.0);
        Self {
            chance: blocked / (1.0 - load * (1.0 - blocked)),
            length_s: size_spread * (traffic.output_spread() + 0.3) / 2.0 / (full.rate() - flow.rate()),
        }
    }

    fn mean_s(self) -> f64 {
        self.chance * self.length_s
    }

    fn beyond(self, time_s: f64) -> f64 {
        if self.chance > 0.0 { self.chance * libm::exp(-time_s / self.length_s) } else { 0.0 }
    }
}

/// How much the rate grows with the batch, from here to the full flow: 1 if steps take no longer for it.
fn elasticity(flow: &Flow, full: &Flow) -> f64 {
    (libm::log(flow.rate() / full.rate()) / libm::log(flow.admitted / full.admitted)).min(1.0)
}

/// The less of two, with no corner.
fn soft_min(a: f64, b: f64) -> f64 {
    if a > 0.0 && b > 0.0 { a * b / libm::hypot(a, b) } else { 0.0 }
}

impl Latency {
    /// With no other prompt before it, and `company` tokens of others in its last step, as far as there is room.
    fn unqueued(scheduler: &Scheduler, flow: &Flow, token_s: f64, company: f64) -> Self {
        let (traffic, budget) = (&scheduler.layout.job.traffic, flow.budget);
        let elsewhere = (flow.chunks - flow.own_chunks).max(0.0) / (1.0 - flow.own_chunks.min(NEARLY_ONE));
        let stages = scheduler.replica.pp as f64;
        let prompt = |(bin, &attention_s): (&Bin, &f64)| {
            if scheduler.prompt == 0.0 {
                return Prompt { share: bin.share, own_s: 0.0, work_s: 0.0 };
            }
            let fresh = traffic.fresh_tokens(bin);
            let whole = ((fresh / budget).ceil() - 1.0) * budget;
            let last = fresh - whole + soft_min(budget - (fresh - whole), company);
            let last_s = scheduler.chunk_s(flow, last, attention_s);
            let each_s = token_s + attention_s - scheduler.attention_s;
            let slowest_s = (whole.min(budget) * each_s).max(last_s);
            // Its chunks follow each other through a pipeline, whose micro-batches all take from one queue.
            let own_s = (whole * each_s + last_s + (stages - 1.0) * slowest_s) / stages
                + elsewhere * (flow.chunk_s - last_s).max(0.0);
            Prompt { share: bin.share, own_s, work_s: fresh * each_s / stages }
        };
        Self {
            front_s: scheduler.front_s,
            prompts: traffic.bins.iter().zip(&scheduler.layout.costs().prefill_s).map(prompt).collect(),
            residual_s: scheduler.busy_share(flow) * flow.plain.total_s() / 2.0,
            queue_s: 0.0,
            load: 0.0,
            swell: 1.0,
            step_s: flow.chunk_s,
            slot: Wait::default(),
            tpot_s: if scheduler.answer > 0.0 { flow.tpot_s } else { 0.0 },
        }
    }

    /// With requests that arrive at random.
    pub fn open(scheduler: &Scheduler, flow: &Flow, full: &Flow) -> Self {
        let (rate, full_s) = (flow.rate(), scheduler.chunk_s(flow, flow.budget, scheduler.attention_s));
        let (token_s, tokens_per_s) = (full_s / flow.budget, rate * scheduler.prompt);
        let stages = scheduler.replica.pp as f64;
        let load = (tokens_per_s * token_s * scheduler.lanes / (scheduler.replica.dp as f64 * stages))
            .min(NEARLY_ONE);
        // A request more likely arrives in a long step, and shares its own with the others that arrived then.
        let gathered = tokens_per_s * flow.chunk_s.max(flow.tpot_s) / (1.0 - load * load);
        let met = (scheduler.first_chunk(flow) + gathered).min(flow.budget);
        let met_s = scheduler.chunk_s(flow, met.max(flow.chunk), scheduler.attention_s);
        let prefilling = flow.chunks * flow.chunk_s / flow.tpot_s;
        let running_s =
            (1.0 - prefilling) * scheduler.busy_share(flow) * flow.plain.total_s() + prefilling * met_s;
        let mut own = Self {
            load,
            step_s: met_s,
            ..Self::unqueued(scheduler, flow, token_s, tokens_per_s * running_s)
        };
        let backlog_s = (own.poisson_wait_s() - load * met * token_s / stages / 2.0).max(0.0);
        own.queue_s = (running_s / 2.0 - own.residual_s).max(0.0) + backlog_s;

        // Those who arrived while it waited are prefilled during its first tokens, with all who arrive meanwhile.
        let unserved_s = backlog_s + own.mean(|prompt| prompt.own_s) - flow.tpot_s;
        let behind_s = load / (1.0 - load) * unserved_s.max(0.0) / scheduler.answer.max(1.0);
        if scheduler.answer > 0.0 {
            own.tpot_s += if scheduler.mixes {
                soft_min(behind_s * (1.0 - flow.chunks), full_s - flow.tpot_s)
            } else {
                // One step of prefill follows another until nobody has arrived during it.
                let chained = libm::exp(rate * flow.chunk_s) * -libm::expm1(-rate * flow.plain.total_s());
                let more = (chained.min(flow.admitted) - flow.own_chunks).max(0.0);
                let behind_s = behind_s + more * scheduler.chunk_s(flow, 1.0, 0.0);
                behind_s.min(scheduler.slots / rate / scheduler.answer - flow.tpot_s).max(0.0)
            };
        }
        own.slot = Wait::for_slot(scheduler, flow, full, own.tpot_s.max(flow.tpot_s));
        own.swell = 1.0 + 0.3 * (rate / full.rate()).powi(2);
        own
    }

    /// With clients who send when they are answered. They arrive by the step, however long it is, and find a slot.
    pub fn closed(scheduler: &Scheduler, flow: &Flow) -> Self {
        let token_s = scheduler.chunk_s(flow, flow.budget, scheduler.attention_s) / flow.budget;
        let company = flow.admitted * scheduler.prompt;
        let mut own = Self::unqueued(scheduler, flow, token_s, company);
        own.load =
            if scheduler.mixes { company / flow.budget } else { flow.admitted / (1.0 + flow.admitted) };
        own.load = own.load.min(NEARLY_ONE);
        let spilled = (company - soft_min(flow.budget, company)) / 2.0;
        let first_s = scheduler.first_chunk(flow) * token_s / scheduler.replica.pp as f64;
        let carried_s = own.poisson_wait_s() - own.load * first_s / 2.0;
        own.queue_s = scheduler.busy_share(flow) * (flow.tpot_s - flow.plain.total_s()) / 2.0
            + if scheduler.mixes { carried_s.max(0.0) } else { spilled * token_s };
        own
    }

    fn mean(&self, of: impl Fn(&Prompt) -> f64) -> f64 {
        self.prompts.iter().map(|prompt| prompt.share * of(prompt)).sum()
    }

    /// The prompts a second that make its load.
    fn rate(&self) -> f64 {
        self.load / self.mean(|prompt| prompt.work_s).max(f64::MIN_POSITIVE)
    }

    fn poisson_wait_s(&self) -> f64 {
        self.rate() * self.mean(|prompt| prompt.work_s * prompt.work_s) / (2.0 * (1.0 - self.load))
    }

    pub fn slot_wait_s(&self) -> f64 {
        self.slot.mean_s()
    }

    pub fn ttft_s(&self) -> f64 {
        self.front_s + self.residual_s + self.queue_s + self.slot.mean_s() + self.mean(|prompt| prompt.own_s)
    }

    /// The tail of the wait for others' prompts, stretched to its mean.
    fn prefill_tail(&self) -> Wait {
        let (rate, load, plain_s) = (self.rate(), self.load, self.poisson_wait_s());
        if plain_s <= 0.0 || self.queue_s <= 0.0 {
            return Wait::default();
        }
        // Newton's method on Lundberg's equation, in logarithms, from above.
        let bound =
            |prompt: &Prompt| (2.0 - 2.0 * libm::log(rate * prompt.share * prompt.work_s)) / prompt.work_s;
        let (mut decay, mut slope) = (self.prompts.iter().map(bound).fold(load / plain_s, f64::min), 0.0);
        for _ in 0..6 {
            let mut grown = 0.0;
            slope = 0.0;
            for prompt in &self.prompts {
                let more = libm::expm1(decay * prompt.work_s);
                grown += rate * prompt.share * more;
                slope += rate * prompt.share * prompt.work_s * (1.0 + more);
            }
            decay -= libm::log(grown / decay) / (slope / grown - 1.0 / decay);
        }
        // Short prompts wait for a step and not for work, and that wait ends with the step.
        let length_s = self.swell * (self.queue_s / plain_s / decay).min(1.0 / decay + self.step_s / 2.0);
        Wait { chance: ((1.0 - load) / (slope - 1.0)).clamp(0.0, 1.0), length_s }
    }

    /// The share of the requests whose TTFT is longer than a time.
    fn beyond(&self, tail: Wait, time_s: f64) -> f64 {
        // Where few queue, the unlucky are those who just missed a step.
        let fixed_s = self.front_s + self.residual_s * (1.0 + 1.0 / (1.0 + 20.0 * tail.chance));
        self.mean(|prompt| {
            let waited_s = time_s - fixed_s - prompt.own_s;
            // The burst that fills the slots also fills the queue of prompts.
            let for_slot = self.slot.beyond((waited_s - 3.0 * self.queue_s).max(0.0));
            if waited_s < 0.0 { 1.0 } else { (tail.beyond(waited_s) + for_slot).min(1.0) }
        })
    }

    pub fn is_p99_within(&self, most_s: f64) -> bool {
        self.ttft_s() <= most_s && self.beyond(self.prefill_tail(), most_s) <= 0.01
    }

    /// The TTFT that one request in a hundred exceeds.
    pub fn ttft_p99_s(&self) -> f64 {
        let (tail, mut low) = (self.prefill_tail(), self.ttft_s());
        let longest_s = self.prompts.iter().map(|prompt| prompt.own_s).fold(0.0, f64::max);
        let mut high = 3.0 * low + longest_s + 6.0 * (tail.length_s + self.slot.length_s);
        for _ in 0..if high.is_finite() { 24 } else { 0 } {
            let middle = f64::midpoint(low, high);
            *if self.beyond(tail, middle) > 0.01 { &mut low } else { &mut high } = middle;
        }
        low
    }
}
