//! What each stage's layers cost on its own type of GPU.

use crate::training::cost::block::BlockCosts;
use crate::training::cost::replicas::Replicas;
use crate::training::pipeline::layer_split::LayerSplit;
use crate::training::pipeline::stages::{Stages, Timing};
use crate::training::spec::job::Job;
use crate::training::spec::layout::Degrees;

/// What a stage runs on.
#[derive(Clone, Copy)]
pub(in crate::training) struct Hardware<'a> {
    pub parts: &'a BlockCosts,
    pub replicas: Replicas<'a>,
    /// How much less memory it has than [`Job::gpu`], which has most. Adding this to a stage's own need lets one limit
    /// serve for all.
    pub lacking_bytes: u64,
}

/// The hosts of a layout's stages.
#[derive(Clone)]
pub(in crate::training) struct StageHardware<'a> {
    /// The job of the type with the slowest network, over which every message between stages is taken to go.
    linked: &'a Job,
    first: Hardware<'a>,
    /// One for each run of stages of a type, unless all are like the first.
    runs: Vec<Hardware<'a>>,
    /// The run of each stage.
    run_of: Vec<u8>,
}

impl<'a> StageHardware<'a> {
    /// For a job on one type of GPU.
    pub fn alike(job: &'a Job, parts: &'a BlockCosts, &replicas: &Replicas<'a>) -> Self {
        Self {
            linked: job,
            first: Hardware { parts, replicas, lacking_bytes: 0 },
            runs: Vec::new(),
            run_of: Vec::new(),
        }
    }

    /// The parts that [`Self::new`] takes.
    pub fn parts(job: &Job, degrees: &Degrees) -> Vec<BlockCosts> {
        job.on_each_type().iter().map(|own| BlockCosts::new(own, degrees)).collect()
    }

    pub fn new(job: &'a Job, parts: &'a [BlockCosts], degrees: &Degrees) -> Self {
        let (jobs, mut runs, mut run_of) = (job.on_each_type(), Vec::new(), Vec::new());
        let host = |kind: usize| Hardware {
            parts: &parts[kind],
            replicas: Replicas::new(&jobs[kind], degrees),
            lacking_bytes: job.gpu.memory_bytes - jobs[kind].gpu.memory_bytes,
        };
        for (kind, stages) in degrees.devices.runs() {
            run_of.extend(std::iter::repeat_n(runs.len() as u8, stages as usize));
            runs.push(host(kind));
        }
        let linked =
            jobs.iter().min_by(|a, b| a.gpu.nic_bytes_per_s.total_cmp(&b.gpu.nic_bytes_per_s)).unwrap_or(job);
        Self { linked, first: runs.first().copied().unwrap_or_else(|| host(0)), runs, run_of }
    }

    pub fn are_alike(&self) -> bool {
        self.runs.is_empty()
    }

    /// The host of a virtual stage, of which the first are the stages.
    pub fn of(&self, virtual_stage: usize) -> &Hardware<'a> {
        if self.are_alike() {
            &self.first
        } else {
            &self.runs[usize::from(self.run_of[virtual_stage % self.run_of.len()])]
        }
    }

    pub fn job(&self) -> &'a Job {
        self.linked
    }

    pub fn stages(&self, layer_split: &LayerSplit, degrees: &Degrees) -> Stages<'a> {
        Stages::unlike(self.linked, |virtual_stage| self.of(virtual_stage).parts, layer_split, degrees)
    }

    pub fn timing<'s>(&self, stages: &'s Stages<'s>) -> Timing<'s> {
        stages.timing_by(|index| &self.of(index).replicas)
    }

    /// A stage's memory, as if its GPU were the largest and had the difference taken up.
    pub fn bytes(&self, stages: &Stages, stage: usize) -> u64 {
        let host = self.of(stage);
        let memory = stages.memory_of(&host.replicas.sharding(), stage);
        memory.need(host.replicas.job()).saturating_add(host.lacking_bytes)
    }

    /// The most [`Self::bytes`] of any of `count` stages, or `None` as soon as one needs more than `most_bytes`.
    pub fn peak_within(&self, stages: &Stages, count: usize, most_bytes: u64) -> Option<u64> {
        let mut totals = (0..count).map(|stage| self.bytes(stages, stage));
        totals.try_fold(0, |peak, total| (total <= most_bytes).then_some(peak.max(total)))
    }
}
