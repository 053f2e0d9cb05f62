//! What one replica does under a load.

use serde::{Deserialize, Serialize};

use super::cost::Step;
use super::memory::Memory;
use super::queue::Latency;
use super::scheduler::{Flow, Layout, Scheduler};
use super::spec::{Illegal, Job, Replica};
use crate::hardware::Gpu;

/// In standard deviations above the mean.
const NORMAL_P99: f64 = 2.33;

/// How requests arrive.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(untagged)]
pub enum Load {
    /// At random, so many a second.
    Rate {
        /// For the replica.
        request_rate: f64,
    },
    /// From clients who start together, and send again when they are answered.
    Clients {
        /// How many there are.
        concurrency: u64,
        /// How many they send in all, if they stop.
        requests: Option<u64>,
    },
}

/// A request for an [`Estimate`].
#[derive(Clone, Debug, Deserialize)]
pub struct Request {
    job: Job,
    gpu: Gpu,
    replica: Replica,
    load: Load,
}

/// What keeps a replica from taking more requests.
#[derive(Clone, Copy, Debug, Serialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "named as in Python")]
pub enum Limit {
    TtftS,
    TtftP99S,
    TpotS,
    KvCache,
    MaxSequences,
    MaxBatchTokens,
}

/// Means over the requests. A time with no end crosses as null.
#[derive(Clone, Copy, Debug, Serialize)]
#[expect(missing_docs, reason = "described in Python's record")]
pub struct Estimate {
    pub replica: Replica,
    pub saturated: bool,
    pub ttft_s: f64,
    pub ttft_p99_s: f64,
    pub tpot_s: f64,
    pub requests_per_s: f64,
    pub output_tokens_per_s: f64,
    pub max_request_rate: f64,
    pub batch_size: f64,
    pub kv_tokens: u64,
    #[serde(flatten)]
    memory: Memory,
    step: Step,
}

impl Request {
    /// # Errors
    /// If the replica's widths do not divide the model.
    pub fn estimate(&self) -> Result<Estimate, Illegal> {
        self.replica.check(&self.job.model)?;
        let layout = Layout::new(&self.job, &self.gpu, self.replica);
        let mut scheduler = Scheduler::new(&layout, self.replica);
        Ok(match self.load {
            Load::Rate { request_rate } => scheduler.at_rate(request_rate),
            Load::Clients { concurrency, requests: None } => scheduler.with_clients(concurrency as f64),
            Load::Clients { concurrency, requests: Some(requests) } => {
                scheduler.is_in_waves = requests <= concurrency && self.job.traffic.is_uniform();
                scheduler.benchmark(concurrency.min(requests) as f64, requests as f64)
            }
        })
    }
}

impl Scheduler<'_> {
    /// The flow at a rate for the whole replica, or the full one.
    pub(super) fn flow_at(&self, request_rate: f64, full: &Flow) -> Flow {
        let rate = request_rate / self.lanes;
        if rate >= full.rate() {
            *full
        } else {
            self.solve(full, |flow| flow.admitted / rate / flow.tpot_s - 1.0)
        }
    }

    /// TTFT and TPOT alone.
    pub(super) fn means_at(&self, request_rate: f64, full: &Flow) -> (f64, f64) {
        let latency = Latency::open(self, &self.flow_at(request_rate, full), full);
        (latency.ttft_s(), latency.tpot_s)
    }

    pub(super) fn at_rate(&self, request_rate: f64) -> Estimate {
        let full = self.full();
        let flow = self.flow_at(request_rate, &full);
        let mut estimate = self.estimate(&flow, &full, &Latency::open(self, &flow, &full));
        estimate.saturated = flow.rate() >= full.rate();
        self.completed(estimate, request_rate.min(estimate.max_request_rate))
    }

    /// A client meets the others as it would find them without itself (the arrival theorem). They never queue for a
    /// slot by chance, only when there are more of them than slots.
    pub(super) fn with_clients(&self, clients: f64) -> Estimate {
        let full = self.full();
        let excess = |flow: &Flow| {
            let latency_s = Latency::closed(self, flow).ttft_s() + self.answer * flow.tpot_s;
            let others = self.lanes * flow.rate() * latency_s;
            (others + 1.0 - clients) / (others + clients)
        };
        let flow = if excess(&full) <= 0.0 { full } else { self.solve(&full, excess) };
        let mut estimate = self.estimate(&flow, &full, &Latency::closed(self, &flow));
        let decoding_s = self.answer * flow.tpot_s;
        let rate = (clients / (estimate.ttft_s + decoding_s)).min(estimate.max_request_rate);
        let queued_s = clients / rate - decoding_s - estimate.ttft_s;
        estimate.ttft_s += queued_s;
        let scatter_s = NORMAL_P99
            * (queued_s.max(0.0) * (self.layout.job.traffic.output_spread() - 1.0).clamp(0.0, 1.0) / rate)
                .sqrt();
        // At worst, every other client is ahead.
        let behind_all_s =
            (clients - 1.0) / estimate.max_request_rate + Latency::closed(self, &self.flow(0.0)).ttft_p99_s();
        estimate.ttft_p99_s = (estimate.ttft_p99_s + queued_s).min(behind_all_s) + scatter_s;
        estimate.ttft_p99_s = estimate.ttft_p99_s.max(estimate.ttft_s);
        self.completed(estimate, rate)
    }

    /// A first wave, whose prompts fill their chunks; the steady state; and a last wave, which no prompt disturbs.
    fn benchmark(&self, clients: f64, requests: f64) -> Estimate {
        let (mut estimate, (by_slots, by_tokens)) = (self.with_clients(clients), self.ceilings());
        let running = (by_slots.min(by_tokens) * self.held_steps()).floor().max(1.0);
        let wave = clients.min(self.lanes * running);
        let (each, dp) = ((wave / self.lanes).ceil(), self.replica.dp as f64);
        let (tokens, most) = (each * self.prompt, self.replica.max_batch_tokens as f64);
        let steps =
            (tokens / if self.mixes { (most - each / 2.0).max(most / 2.0) } else { most }).ceil().max(1.0);
        let early =
            if self.mixes { self.answer.min(1.0) * (each - 1.0) / 2.0 * (1.0 - 1.0 / steps) } else { 0.0 };
        let chunk = tokens / steps;
        let ramp_step_s = self.step(early, chunk, chunk * wave.min(dp), self.attention_s).total_s();
        let own_steps = self.passes((self.prompt / most).ceil().max(1.0));
        let steps = self.passes(steps * (wave / dp / each).max(1.0));
        let first_s = self.front_s + ramp_step_s * f64::midpoint(steps, own_steps);

        let overlap =
            if self.mixes { ((steps - own_steps) / self.answer.max(1.0)).min(1.0) / 2.0 } else { 0.0 };
        let drain_step_s = self.step((each * (1.0 - overlap)).max(1.0), 0.0, 0.0, 0.0).total_s();
        let stalled_s = ramp_step_s * (steps - own_steps) / 2.0 / self.answer.max(1.0);
        let last_tpot_s =
            (1.0 - overlap) * drain_step_s + if self.mixes { overlap * ramp_step_s } else { stalled_s };
        let undisturbed = if self.is_in_waves && !self.mixes { 1.0 } else { wave / requests };
        estimate.tpot_s += self.answer.min(1.0) * undisturbed * (last_tpot_s - estimate.tpot_s);

        // Clients beyond the first wave start as it ends, which is all at once if its answers are equally long.
        let rate = estimate.requests_per_s;
        let evenness = (2.0 - self.layout.job.traffic.output_spread()).max(0.0);
        let together = if by_slots < by_tokens { wave.max(2.0 * wave - (clients - wave)) } else { wave };
        let behind_s = f64::midpoint(clients - wave, evenness * together) / rate;
        let opening_s = first_s + (1.0 - wave / clients) * behind_s;
        let last_start_s = self.front_s + steps * ramp_step_s + (clients - wave) / rate;
        let opening_p99_s = first_s + (last_start_s - first_s) * (1.0 - 0.02 * requests / clients);
        estimate.ttft_s += clients / requests * (opening_s - estimate.ttft_s);
        let later_p99_s = if requests > clients { estimate.ttft_p99_s } else { 0.0 };
        estimate.ttft_p99_s = later_p99_s.max(opening_p99_s).max(estimate.ttft_s);

        // The longest answer, and a last wave that is not full, end with the GPUs nearly idle.
        let longest = self.layout.job.traffic.longest_output_tokens as f64 - 1.0;
        let straggling = (longest - self.answer).max(0.0)
            * (libm::log1p(wave) / libm::log1p(requests)).powi(3)
            * self.answer.min(1.0);
        let lone_steps = straggling + self.answer * ((requests / wave).ceil() - requests / wave);
        let total_s = self.front_s
            + steps * ramp_step_s
            + (requests - wave) / rate
            + self.answer * drain_step_s
            + lone_steps * self.flow(0.0).tpot_s;
        self.completed(estimate, requests / total_s)
    }

    fn estimate(&self, flow: &Flow, full: &Flow, latency: &Latency) -> Estimate {
        Estimate {
            replica: self.replica,
            saturated: false,
            ttft_s: latency.ttft_s(),
            ttft_p99_s: latency.ttft_p99_s(),
            tpot_s: latency.tpot_s,
            requests_per_s: 0.0,
            output_tokens_per_s: 0.0,
            max_request_rate: self.lanes * full.rate(),
            batch_size: (self.lanes * flow.admitted * self.answer + 1.0).min(self.lanes * self.slots),
            kv_tokens: (self.memory.kv_bytes as f64 / self.layout.footprint.bytes_a_token) as u64
                * self.replica.dp,
            memory: self.memory,
            step: flow.plain,
        }
    }

    fn completed(&self, estimate: Estimate, requests_per_s: f64) -> Estimate {
        Estimate { requests_per_s, output_tokens_per_s: requests_per_s * (self.answer + 1.0), ..estimate }
    }

    /// What stops the full flow.
    pub(super) fn ceiling(&self) -> Limit {
        let (by_slots, by_tokens) = self.ceilings();
        match (by_slots < by_tokens, self.is_cache_bound) {
            (true, true) => Limit::KvCache,
            (true, false) => Limit::MaxSequences,
            (false, _) => Limit::MaxBatchTokens,
        }
    }
}
