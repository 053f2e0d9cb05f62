//! The full estimate of one layout, as users see it.

use serde::{Deserialize, Serialize};

use crate::training::cost::generation::{self, Generation};
use crate::training::cost::memory::{Memory, StageMemory};
use crate::training::cost::states::Sharding;
use crate::training::cost::totals::{model_flops_per_token, trainable_parameters};
use crate::training::pipeline::hardware::StageHardware;
use crate::training::pipeline::layer_split::{GivenCounts, LayerSplit};
use crate::training::pipeline::schedule::timeline::Timeline;
use crate::training::pipeline::stages::StepTime;
use crate::training::request::Request;
use crate::training::spec::job::Job;
use crate::training::spec::layout::{Degrees, Layout};
use crate::training::spec::runtime::{CpCommType, CudaGraphs, Dispatcher};
use crate::training::violation::Illegal;

const HOUR_S: f64 = 3600.0;

/// What turns the time of a step into the figures of a whole run.
#[derive(Clone, Debug, Deserialize)]
pub struct RunBudget {
    /// The factors of a predicted time between which most measured times lie.
    pub likely_range: (f64, f64),
    /// The same for memory.
    pub likely_peak_range: (f64, f64),
    /// Tokens to train on, if known.
    pub tokens: Option<f64>,
    /// Passes over the job's samples, which take the place of `tokens`. The last step is a whole one.
    pub epochs: Option<f64>,
    /// The share of the run that makes progress: the rest goes to failures, checkpoints and evaluation.
    pub goodput: f64,
    /// For each type of GPU, the price of one for an hour, if known.
    pub prices_per_gpu_hour: Vec<Option<f64>>,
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
    /// Whether that is within the GPU's memory, and what is offloaded within the host's.
    pub fits: bool,
    step_range_s: (f64, f64),
    peak_range_bytes: (u64, u64),
    capacity_bytes: u64,
    host_capacity_bytes: Option<u64>,
    decided: Decided,
    mtp_layers: u64,
    tokens_per_s: f64,
    mfu: f64,
    fill: f64,
    imbalance: f64,
    /// With samples: the steps of an epoch, and the imbalance had the sequences not been balanced.
    epoch: Option<(u64, f64)>,
    gpus: u64,
    micro_batches: u64,
    trainable_parameters: u64,
    time: StepTime,
    memory: Vec<StageMemory>,
    days: Option<f64>,
    gpu_hours: Option<f64>,
    cost: Option<f64>,
    energy_j: Option<f64>,
}

/// What the runtime config comes to in a layout, which its export must state.
#[derive(Clone, Copy, Debug, Serialize)]
struct Decided {
    overlap_dp: bool,
    overlap_tp: bool,
    overlap_pp: bool,
    overlap_ep: bool,
    cuda_graphs: CudaGraphs,
    #[serde(skip_serializing_if = "Option::is_none")]
    dispatcher: Option<Dispatcher>,
    cp_comm_type: CpCommType,
    cp_all_to_all: u64,
    expert_imbalance: f64,
    vllm_share: Option<f64>,
}

/// The cost of one layout, before it is dressed as an [`Estimate`].
pub(super) struct LayoutCost {
    pub layer_split: LayerSplit,
    pub step_s: f64,
    pub time: StepTime,
    pub memory: Vec<Memory>,
}

impl LayoutCost {
    pub fn new(job: &Job, degrees: &Degrees, counts: &GivenCounts) -> Self {
        Self::placed(job, degrees, LayerSplit::new(job, degrees, counts))
    }

    pub fn placed(job: &Job, degrees: &Degrees, layer_split: LayerSplit) -> Self {
        let parts = StageHardware::parts(job, degrees);
        let hardware = StageHardware::new(job, &parts, degrees);
        let stages = hardware.stages(&layer_split, degrees);
        let timing = hardware.timing(&stages);
        let step_s = timing.step_s();
        Self {
            step_s,
            time: timing.breakdown(step_s),
            memory: stages.memory(&Sharding::new(degrees)).collect(),
            layer_split,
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
pub fn estimate(job: &Job, budget: &RunBudget, request: &Request) -> Result<Estimate, Illegal> {
    let degrees = request.legal(job)?;
    Ok(Estimate::new(job, budget, degrees, LayerSplit::new(job, &degrees, &request.counts)))
}

/// Every pass of a step of that layout, and the time of the traffic, the optimizer's step and any wait for other ranks.
///
/// # Errors
/// If the framework would not accept it, or the passes are too many to list.
pub fn timeline(job: &Job, request: &Request) -> Result<(Timeline, f64), Illegal> {
    let degrees = &request.legal(job)?;
    let (parts, layer_split) =
        (StageHardware::parts(job, degrees), LayerSplit::new(job, degrees, &request.counts));
    let hardware = StageHardware::new(job, &parts, degrees);
    let stages = hardware.stages(&layer_split, degrees);
    let timing = hardware.timing(&stages);
    let rest_s = timing.closing_s() + timing.step_s() * job.imbalance(degrees);
    Ok((stages.pipeline().timeline(timing.virtual_stages(), stages.deferred(), stages.delay_s())?, rest_s))
}

impl Estimate {
    pub(super) fn new(job: &Job, budget: &RunBudget, degrees: Degrees, layer_split: LayerSplit) -> Self {
        let LayoutCost { layer_split, step_s, mut time, memory } =
            LayoutCost::placed(job, &degrees, layer_split);
        let (fill, imbalance) = (job.fill(&degrees), job.imbalance(&degrees));
        let (generation, generation_s) = (Generation::new(job, &degrees), time.generation_s);
        time.imbalance_s = step_s * imbalance;
        let step_s = step_s + time.imbalance_s;
        let tokens_per_s = job.real_tokens(&degrees) / step_s;
        let whole_steps = budget
            .epochs
            .zip(job.epoch_steps(&degrees))
            .map(|(epochs, count)| (epochs * count as f64).ceil());
        let busy_s =
            whole_steps.map(|count| count * step_s).or(budget.tokens.map(|tokens| tokens / tokens_per_s));
        let run_s = busy_s.map(|busy_s| busy_s / budget.goodput);
        let likely_s =
            |training: f64, generating: f64| (step_s - generation_s) * training + generation_s * generating;

        let types = job.on_each_type();
        let used: Vec<_> =
            if job.types.is_empty() { vec![(0, degrees.pp)] } else { degrees.devices.runs().collect() };
        let summed = |each: &dyn Fn(usize) -> Option<f64>| -> Option<f64> {
            used.iter()
                .map(|&(kind, stages)| Some((stages * degrees.stage_gpus()) as f64 * each(kind)?))
                .sum()
        };
        let peak_flops = summed(&|kind| Some(types[kind].peak_flops()));
        let gpus = degrees.stage_gpus() * degrees.pp;
        let stages =
            memory.iter().zip(degrees.devices.kinds().chain(std::iter::repeat(0)).map(|kind| &types[kind]));
        let fullest = |sizes: fn(&Memory, &Job) -> (u64, u64)| {
            let share = |&(need, capacity): &(u64, u64)| need as f64 / capacity as f64;
            let each = stages.clone().map(|(stage, job)| sizes(stage, job));
            each.max_by(|a, b| share(a).total_cmp(&share(b))).unwrap_or_default()
        };
        let (peak_bytes, capacity_bytes) = fullest(|stage, job| (stage.total(), job.gpu.memory_bytes));
        let (host_bytes, host_capacity_bytes) =
            fullest(|stage, job| (stage.host as u64, job.host_capacity_bytes() as u64));
        Self {
            layout: layer_split.layout(degrees),
            step_s,
            peak_bytes,
            fits: peak_bytes <= capacity_bytes && host_bytes <= host_capacity_bytes && !generation.is_starved,
            step_range_s: (
                likely_s(budget.likely_range.0, generation::LIKELY_RANGE.0),
                likely_s(budget.likely_range.1, generation::LIKELY_RANGE.1),
            ),
            peak_range_bytes: (
                (peak_bytes as f64 * budget.likely_peak_range.0) as u64,
                (peak_bytes as f64 * budget.likely_peak_range.1) as u64,
            ),
            capacity_bytes,
            host_capacity_bytes: (host_bytes > 0).then_some(host_capacity_bytes),
            decided: Decided {
                overlap_dp: job.overlaps_dp(&degrees),
                overlap_tp: stages.clone().all(|(_, job)| job.overlaps_tp(&degrees)),
                overlap_pp: job.overlaps_pp(&degrees),
                overlap_ep: job.speedups(&degrees).overlap_ep,
                cuda_graphs: job.speedups(&degrees).cuda_graphs,
                dispatcher: job.fallback_dispatcher(&degrees),
                cp_comm_type: job.cp_comm_type(&degrees),
                cp_all_to_all: job.cp_all_to_all(&degrees),
                expert_imbalance: job
                    .runtime
                    .expert_imbalance
                    .unwrap_or_else(|| job.expert_imbalance(degrees.ep)),
                vllm_share: generation.vllm_share,
            },
            mtp_layers: job.mtp_layers(&degrees),
            tokens_per_s,
            mfu: peak_flops
                .map_or(0.0, |peak_flops| tokens_per_s * model_flops_per_token(job, &degrees) / peak_flops),
            fill,
            imbalance,
            epoch: job
                .epoch_steps(&degrees)
                .zip(job.waits(&degrees))
                .map(|(steps, waits)| (steps, waits.as_they_come)),
            gpus,
            micro_batches: degrees.micro_batches(job.global_batch),
            trainable_parameters: trainable_parameters(job),
            time,
            memory: memory.iter().map(StageMemory::new).collect(),
            days: run_s.map(|run_s| run_s / (24.0 * HOUR_S)),
            gpu_hours: run_s.map(|run_s| gpus as f64 * run_s / HOUR_S),
            cost: run_s
                .zip(summed(&|kind| budget.prices_per_gpu_hour[kind]))
                .map(|(run_s, price)| price * run_s / HOUR_S),
            energy_j: run_s
                .zip(summed(&|kind| types[kind].gpu.power_w))
                .map(|(run_s, power_w)| power_w * run_s),
        }
    }
}
