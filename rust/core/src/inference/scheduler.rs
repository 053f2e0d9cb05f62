//! Continuous batching with chunked prefill, in the mean.
//!
//! A lane is an attention rank, or one of a pipeline's micro-batches on it. Each lane has its own requests, but all
//! step together, so a chunk on one slows the others. A steady state is named by the prompts that a lane admits in a
//! step: the batch, the step's time and the rate all follow from that, with no fixed point.

use std::cell::OnceCell;

use super::cost::{Batch, Costs, Step};
use super::memory::{Footprint, Memory};
use super::spec::{Job, Replica, Role};
use crate::hardware::Gpu;

/// The share of a network card's bandwidth at which a cache is sent to its decode worker.
const TRANSFER_EFFICIENCY: f64 = 0.8;
/// For each token of a prompt.
const TOKENIZING_S: f64 = 1e-6;

/// What a layout's widths decide.
#[derive(Clone, Debug)]
pub struct Layout<'a> {
    pub job: &'a Job,
    pub gpu: &'a Gpu,
    widths: Replica,
    /// Many layouts are ruled out by their memory or their price before any step is timed.
    costs: OnceCell<Costs>,
    pub footprint: Footprint,
}

/// A replica at work.
#[derive(Clone, Debug)]
pub struct Scheduler<'a> {
    pub layout: &'a Layout<'a>,
    pub replica: Replica,
    pub memory: Memory,
    pub lanes: f64,
    /// The requests that a lane can run at once.
    pub slots: f64,
    /// Whether the cache sets that, and not `max_sequences`.
    pub is_cache_bound: bool,
    /// The mean tokens that a request has prefilled here.
    pub prompt: f64,
    /// Its steps of decoding.
    pub answer: f64,
    /// What attention takes for a prefilled token, on average.
    pub attention_s: f64,
    /// The time before a request reaches the scheduler.
    pub front_s: f64,
    pub mixes: bool,
    /// Whether requests start and end in waves, whose prompts fill every chunk on every lane.
    pub is_in_waves: bool,
}

/// A steady state.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    /// The prompts that a lane admits in a step.
    pub admitted: f64,
    /// The sequences that decode on a lane, as one of them sees it.
    pub decodes: f64,
    /// The room for a chunk.
    pub budget: f64,
    /// A step that only decodes.
    pub plain: Step,
    /// The mean chunk, where there is one.
    pub chunk: f64,
    /// The time of a step that has it.
    pub chunk_s: f64,
    /// Such steps on a lane, for each step of decoding.
    pub own_chunks: f64,
    /// The same on any lane.
    pub chunks: f64,
    /// The mean time from token to token.
    pub tpot_s: f64,
}

impl<'a> Layout<'a> {
    pub fn new(job: &'a Job, gpu: &'a Gpu, widths: Replica) -> Self {
        Self { job, gpu, widths, costs: OnceCell::new(), footprint: Footprint::new(job, &widths) }
    }

    pub fn costs(&self) -> &Costs {
        self.costs.get_or_init(|| Costs::new(self.job, self.gpu, &self.widths))
    }

    pub fn memory(&self, replica: &Replica) -> Memory {
        self.footprint.memory(self.job, self.gpu, replica)
    }

    /// The running requests that an attention rank's cache holds.
    pub fn cached_requests(&self, memory: &Memory, role: Role) -> f64 {
        memory.kv_bytes as f64
            / if role == Role::Prefill { self.footprint.prompt_bytes } else { self.footprint.running_bytes }
    }
}

impl Flow {
    /// The requests a second of one lane.
    pub fn rate(&self) -> f64 {
        self.admitted / self.tpot_s
    }
}

impl<'a> Scheduler<'a> {
    /// One that has no room is timed as if one request fitted.
    pub fn new(layout: &'a Layout<'a>, replica: Replica) -> Self {
        let (job, traffic, role) = (layout.job, &layout.job.traffic, replica.role);
        let memory = layout.memory(&replica);
        let cached = layout.cached_requests(&memory, role);
        let held = cached.min(replica.max_sequences as f64).floor().max(1.0);
        let micro_batches = held.min(replica.pp as f64);
        let prompt = traffic.mean(|bin| traffic.fresh_tokens(bin));
        let prompts = traffic.bins.iter().zip(&layout.costs().prefill_s);
        let attention_s: f64 =
            prompts.map(|(bin, each_s)| bin.share * traffic.fresh_tokens(bin) * each_s).sum();
        let answer =
            if role == Role::Prefill { 0.0 } else { (traffic.mean(|bin| bin.output_tokens) - 1.0).max(0.0) };
        let transfer_s = layout.footprint.prompt_bytes / (TRANSFER_EFFICIENCY * layout.gpu.nic_bytes_per_s);
        Self {
            layout,
            replica,
            memory,
            lanes: replica.dp as f64 * micro_batches,
            slots: held / micro_batches,
            is_cache_bound: cached < replica.max_sequences as f64,
            prompt: if role == Role::Decode { 0.0 } else { prompt },
            answer,
            attention_s: attention_s / prompt,
            front_s: if role == Role::Decode {
                transfer_s
            } else {
                job.constants.front_end_s + TOKENIZING_S * traffic.mean(|bin| bin.input_tokens)
            },
            mixes: job.engine.mixes_steps || answer < 1.0,
            is_in_waves: false,
        }
    }

    /// A step in which each rank decodes so many, the busiest prefills `chunk`, and all together `all_chunks`.
    pub fn step(&self, decodes: f64, chunk: f64, all_chunks: f64, attention_s: f64) -> Step {
        let dp = self.replica.dp as f64;
        // The request that looks on is on one rank only.
        let all_tokens = decodes + (dp - 1.0) * (decodes - 1.0).max(0.0) + all_chunks;
        self.layout.costs().step(Batch { decodes, chunk, attention_s, all_tokens })
    }

    /// The steps for which a request holds its slot.
    pub fn held_steps(&self) -> f64 {
        let chunks = (self.prompt / self.replica.max_batch_tokens as f64).ceil();
        (self.answer + if self.mixes { chunks } else { 0.0 }).max(1.0)
    }

    /// The most prompts that a step can admit by its slots, and by its tokens.
    pub fn ceilings(&self) -> (f64, f64) {
        let tokens = (self.answer + if self.mixes { self.prompt } else { 0.0 }).max(1.0);
        (self.slots / self.held_steps(), self.replica.max_batch_tokens as f64 / tokens)
    }

    /// The state in which requests always wait.
    pub fn full(&self) -> Flow {
        let (by_slots, by_tokens) = self.ceilings();
        self.flow(by_slots.min(by_tokens))
    }

    pub fn flow(&self, admitted: f64) -> Flow {
        let others = admitted * self.answer;
        let decodes = (others + self.answer.min(1.0)).min(self.slots);
        let plain = self.step(decodes, 0.0, 0.0, 0.0);
        let (tokens, plain_s) = (admitted * self.prompt, plain.total_s());
        let budget = (self.replica.max_batch_tokens as f64 - if self.mixes { others } else { 0.0 }).max(1e-3);
        let idle = Flow {
            admitted,
            decodes,
            budget,
            plain,
            chunk: 0.0,
            chunk_s: plain_s,
            own_chunks: 0.0,
            chunks: 0.0,
            tpot_s: plain_s,
        };
        if tokens == 0.0 {
            return idle;
        }
        // A prompt's last chunk leaves room, which is used if another is waiting by then.
        let (traffic, filled) = (&self.layout.job.traffic, tokens / budget);
        let pieces = traffic.mean(|bin| (traffic.fresh_tokens(bin) / budget).ceil());
        let spare = pieces - self.prompt / budget;
        let wave = (self.slots * self.prompt / budget).ceil() / (self.slots * self.prompt / budget) - 1.0;
        let begun = if self.is_in_waves { filled * wave } else { -libm::expm1(-admitted * spare) };
        let own_chunks = filled + begun * if self.mixes { (1.0 - filled).max(0.0) } else { 1.0 };
        let chunks = self.slowed_steps(own_chunks, pieces.max(1.0));
        let mut flow = Flow { chunk: tokens / own_chunks, own_chunks, chunks, ..idle };
        flow.chunk_s = self.chunk_s(&flow, flow.chunk, self.attention_s);
        flow.tpot_s =
            chunks * flow.chunk_s + plain_s * if self.mixes { (1.0 - chunks).max(0.0) } else { 1.0 };
        let clumped_s = self.clumped_step_s(&flow);
        if clumped_s > flow.tpot_s {
            (flow.tpot_s, flow.chunk_s) = (clumped_s, clumped_s.max(flow.chunk_s));
        }
        flow
    }

    /// Requests that arrive in a pipeline's bubble join the largest micro-batch, which widens the bubble. That ends
    /// where it has all the work that the others' reading of the weights does not hide, or its limit of tokens.
    fn clumped_step_s(&self, flow: &Flow) -> f64 {
        if self.replica.pp == 1 {
            return 0.0;
        }
        let (plain_s, least_s) = (flow.plain.total_s(), self.step(1.0, 0.0, 0.0, 0.0).total_s());
        let work_s =
            plain_s - least_s + flow.own_chunks * (flow.chunk_s - if self.mixes { plain_s } else { least_s });
        let room = self.replica.max_batch_tokens as f64 / (flow.decodes + flow.admitted * self.prompt);
        (work_s * self.lanes / self.replica.dp as f64).min(least_s + work_s * room)
    }

    /// The passes through all the stages that so many chunks take, when each follows the last a stage behind.
    pub fn passes(&self, chunks: f64) -> f64 {
        1.0 + (chunks - 1.0) / self.replica.pp as f64
    }

    /// The steps that wait for a chunk on any lane. A prompt's `pieces` take one micro-batch after another, so only
    /// its first makes the other stages wait.
    fn slowed_steps(&self, own_chunks: f64, pieces: f64) -> f64 {
        let (dp, free) = (self.replica.dp as f64, (1.0 - own_chunks).max(0.0));
        let micro_batches = self.lanes / dp;
        let stays_free = free / (free + own_chunks / pieces);
        let all_free = libm::pow(free * libm::pow(stays_free, micro_batches - 1.0), dp);
        let slowed = if self.is_in_waves { own_chunks } else { own_chunks.max(1.0 - all_free) };
        // Chunks also fill the stages for which there are too few requests.
        slowed * self.passes(pieces) / (1.0 + (pieces - 1.0) / micro_batches)
    }

    /// A step in which one lane prefills `chunk`, and the others what they usually do.
    pub fn chunk_s(&self, flow: &Flow, chunk: f64, attention_s: f64) -> f64 {
        let elsewhere = (self.replica.dp - 1) as f64
            * if self.is_in_waves { 1.0 } else { flow.own_chunks.min(1.0) }
            * flow.chunk;
        self.step(if self.mixes { flow.decodes } else { 0.0 }, chunk, chunk + elsewhere, attention_s)
            .total_s()
    }

    /// The share of the time in which some request decodes.
    pub fn busy_share(&self, flow: &Flow) -> f64 {
        -libm::expm1(-flow.admitted * self.answer * self.lanes)
    }

    /// The first chunk of the prompt that a prefilled token belongs to, on average.
    pub fn first_chunk(&self, flow: &Flow) -> f64 {
        let traffic = &self.layout.job.traffic;
        traffic.mean(|bin| traffic.fresh_tokens(bin).min(flow.budget) * traffic.fresh_tokens(bin))
            / self.prompt.max(1.0)
    }

    /// The flow at which a rising function of it is zero, given that it is negative with no load.
    pub fn solve(&self, full: &Flow, excess: impl Fn(&Flow) -> f64) -> Flow {
        // The Illinois method: false position, in which an end that stays has its value halved.
        let mut flow = self.flow(0.0);
        let (mut ends, mut last) = ([(0.0, excess(&flow)), (full.admitted, excess(full))], 2);
        for _ in 0..100 {
            let [(low, below), (high, above)] = ends;
            if below >= 0.0 || high - low <= 1e-9 * high {
                break;
            }
            flow = self.flow(low + (high - low) * below / (below - above));
            let value = excess(&flow);
            if value.abs() < 1e-10 {
                break;
            }
            let side = usize::from(value > 0.0);
            ends[side] = (flow.admitted, value);
            if side == last {
                ends[1 - side].1 /= 2.0;
            }
            last = side;
        }
        flow
    }
}
