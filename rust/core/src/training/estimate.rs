//! The full estimate of one layout, as users see it.

use serde::{Deserialize, Serialize};

use super::cost::needs::{model_flops_per_token, trainable_parameters};
use super::cost::part::Parts;
use super::cost::replicas::Replicas;
use super::cost::states::Sharding;
use super::job::Job;
use super::layout::{Degrees, Layout};
use super::memory::{Memory, StageMemory};
use super::placement::{GivenCounts, Placement};
use super::refusal::Illegal;
use super::request::Request;
use super::schedule::timeline::Timeline;
use super::stages::{Stages, Time};

const HOUR_S: f64 = 3600.0;

/// What turns the time of a step into the figures of a whole run.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Outlook {
    /// The factors of a predicted time between which most measured times lie.
    pub likely_range: (f64, f64),
    /// Tokens to train on, if known.
    pub tokens: Option<f64>,
    /// The share of the run that makes progress: the rest goes to failures, checkpoints and evaluation.
    pub goodput: f64,
    /// The price of one GPU for an hour, if known.
    pub price_per_gpu_hour: Option<f64>,
}

/// A layout with its time and memory. The fields are documented on the Python class.
#[derive(Clone, Debug, Serialize)]
pub struct Estimate {
    /// The layout, with every field filled in.
    pub layout: Layout,
    /// Seconds for one optimizer step.
    pub step_s: f64,
    /// Memory needed on the fullest GPU.
    pub peak_bytes: u64,
    /// Whether that is within the GPU's memory.
    pub fits: bool,
    step_range_s: (f64, f64),
    capacity_bytes: u64,
    tokens_per_s: f64,
    mfu: f64,
    micro_batches: u64,
    trainable_parameters: u64,
    time: Time,
    memory: Vec<StageMemory>,
    days: Option<f64>,
    gpu_hours: Option<f64>,
    cost: Option<f64>,
    energy_j: Option<f64>,
}

/// The cost of one layout, before it is dressed as an [`Estimate`].
pub(super) struct Priced {
    pub placement: Placement,
    pub step_s: f64,
    pub time: Time,
    pub memory: Vec<Memory>,
}

impl Priced {
    pub fn new(job: &Job, degrees: &Degrees, counts: &GivenCounts) -> Self {
        Self::placed(job, degrees, Placement::new(job, degrees.pp, degrees.vpp, counts))
    }

    pub fn placed(job: &Job, degrees: &Degrees, placement: Placement) -> Self {
        let (parts, replicas) = (Parts::new(job, degrees), Replicas::new(job, degrees));
        let stages = Stages::new(job, &parts, &placement, degrees);
        let timing = stages.timing(&replicas);
        let step_s = timing.step_s();
        Self {
            step_s,
            time: timing.breakdown(step_s),
            memory: stages.memory(&Sharding::new(degrees)).collect(),
            placement,
        }
    }

    pub fn peak_bytes(&self) -> u64 {
        self.memory.iter().map(Memory::total).max().unwrap_or(0)
    }
}

/// Estimates the layout that a user states.
///
/// # Errors
/// If the framework would not accept it.
pub fn estimate(job: &Job, outlook: &Outlook, request: &Request) -> Result<Estimate, Illegal> {
    let degrees = request.legal(job)?;
    Ok(Estimate::new(job, outlook, degrees, Placement::new(job, degrees.pp, degrees.vpp, &request.counts)))
}

/// Every pass of a step of that layout, and the time of the traffic and the optimizer's step that follow them.
///
/// # Errors
/// If the framework would not accept it, or the passes are too many to list.
pub fn timeline(job: &Job, request: &Request) -> Result<(Timeline, f64), Illegal> {
    let degrees = &request.legal(job)?;
    let (parts, placement) =
        (Parts::new(job, degrees), Placement::new(job, degrees.pp, degrees.vpp, &request.counts));
    let stages = Stages::new(job, &parts, &placement, degrees);
    let timing = stages.timing(&Replicas::new(job, degrees));
    Ok((stages.pipeline().timeline(timing.slots(), stages.delay_s())?, timing.closing_s()))
}

impl Estimate {
    pub(super) fn new(job: &Job, outlook: &Outlook, degrees: Degrees, placement: Placement) -> Self {
        let priced = Priced::placed(job, &degrees, placement);
        let (step_s, peak_bytes, gpus) = (priced.step_s, priced.peak_bytes(), job.gpus as f64);
        let tokens_per_s = job.step_tokens() / step_s;
        let run_s = outlook.tokens.map(|tokens| tokens / tokens_per_s / outlook.goodput);
        let gpu_hours = run_s.map(|run_s| gpus * run_s / HOUR_S);
        let peak_flops = job.fp8_peak_flops().unwrap_or(job.gpu.peak_flops);
        Self {
            layout: priced.placement.layout(degrees),
            step_s,
            peak_bytes,
            fits: peak_bytes <= job.gpu.memory_bytes,
            step_range_s: (step_s * outlook.likely_range.0, step_s * outlook.likely_range.1),
            capacity_bytes: job.gpu.memory_bytes,
            tokens_per_s,
            mfu: tokens_per_s * model_flops_per_token(job) / (gpus * peak_flops),
            micro_batches: degrees.micro_batches(job.global_batch),
            trainable_parameters: trainable_parameters(job),
            time: priced.time,
            memory: priced.memory.iter().map(StageMemory::new).collect(),
            days: run_s.map(|run_s| run_s / (24.0 * HOUR_S)),
            gpu_hours,
            cost: gpu_hours.zip(outlook.price_per_gpu_hour).map(|(hours, price)| hours * price),
            energy_j: run_s.zip(job.gpu.power_w).map(|(run_s, power_w)| gpus * power_w * run_s),
        }
    }
}
