//! Pipelines whose stages have different types of GPU.

use serde::{Deserialize, Serialize};

use super::cost::part::Parts;
use super::cost::replicas::Replicas;
use super::job::Job;
use super::layout::Degrees;
use super::placement::Placement;
use super::stages::{Stages, Timing};

/// The most types of GPU in one pipeline.
pub const MOST_TYPES: usize = 4;

/// Runs of stages, first to last, each as the index of its type among [`Job::types`] and its length. A type has at
/// most one run, since a step from one type to another crosses the network. Without any run, all stages are alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(from = "Vec<(u16, u16)>", into = "Vec<(u16, u16)>")]
pub struct Team([(u16, u16); MOST_TYPES]);

impl Team {
    /// That of a job on one type of GPU.
    pub const ALIKE: Self = Self([(0, 0); MOST_TYPES]);

    /// The type and the stages of each run.
    pub fn runs(self) -> impl Iterator<Item = (usize, u64)> + Clone {
        self.0.into_iter().filter(|run| run.1 > 0).map(|(kind, stages)| (kind.into(), stages.into()))
    }

    /// The type of each stage.
    pub fn kinds(self) -> impl Iterator<Item = usize> + Clone {
        self.runs().flat_map(|(kind, stages)| std::iter::repeat_n(kind, stages as usize))
    }

    /// The stages of all runs.
    pub fn stages(self) -> u64 {
        self.runs().map(|run| run.1).sum()
    }
}

impl From<Vec<(u16, u16)>> for Team {
    fn from(runs: Vec<(u16, u16)>) -> Self {
        Self(std::array::from_fn(|at| runs.get(at).copied().unwrap_or_default()))
    }
}

impl From<Team> for Vec<(u16, u16)> {
    fn from(team: Team) -> Self {
        team.0.into_iter().filter(|run| run.1 > 0).collect()
    }
}

/// What a stage runs on.
#[derive(Clone, Copy)]
pub(super) struct Host<'a> {
    pub parts: &'a Parts,
    pub replicas: Replicas<'a>,
    /// How much less memory it has than [`Job::gpu`], which has most. Adding this to a stage's own need lets one limit
    /// serve for all.
    pub lacking_bytes: u64,
}

/// The hosts of a layout's stages.
#[derive(Clone)]
pub(super) struct Hosts<'a> {
    /// The job of the type with the slowest network, over which every message between stages is taken to go.
    linked: &'a Job,
    first: Host<'a>,
    /// One for each stage, unless all are like the first.
    each: Vec<Host<'a>>,
}

impl<'a> Hosts<'a> {
    /// For a job on one type of GPU.
    pub fn alike(job: &'a Job, parts: &'a Parts, &replicas: &Replicas<'a>) -> Self {
        Self { linked: job, first: Host { parts, replicas, lacking_bytes: 0 }, each: Vec::new() }
    }

    /// The parts that [`Self::new`] takes.
    pub fn parts(job: &Job, degrees: &Degrees) -> Vec<Parts> {
        job.on_each_type().iter().map(|own| Parts::new(own, degrees)).collect()
    }

    pub fn new(job: &'a Job, parts: &'a [Parts], degrees: &Degrees) -> Self {
        let (jobs, mut each) = (job.on_each_type(), Vec::new());
        let host = |kind: usize| Host {
            parts: &parts[kind],
            replicas: Replicas::new(&jobs[kind], degrees),
            lacking_bytes: job.gpu.memory_bytes - jobs[kind].gpu.memory_bytes,
        };
        for (kind, stages) in degrees.team.runs() {
            each.extend(std::iter::repeat_n(host(kind), stages as usize));
        }
        let linked =
            jobs.iter().min_by(|a, b| a.gpu.nic_bytes_per_s.total_cmp(&b.gpu.nic_bytes_per_s)).unwrap_or(job);
        Self { linked, first: each.first().copied().unwrap_or_else(|| host(0)), each }
    }

    pub fn are_alike(&self) -> bool {
        self.each.is_empty()
    }

    /// The host of a slot, of which the first are the stages.
    pub fn of(&self, slot: usize) -> &Host<'a> {
        if self.are_alike() { &self.first } else { &self.each[slot % self.each.len()] }
    }

    pub fn job(&self) -> &'a Job {
        self.linked
    }

    pub fn stages(&self, placement: &Placement, degrees: &Degrees) -> Stages<'a> {
        Stages::unlike(self.linked, |slot| self.of(slot).parts, placement, degrees)
    }

    pub fn timing<'s>(&self, stages: &'s Stages<'s>) -> Timing<'s> {
        stages.timing_by(|index, stage| self.of(index).replicas.synchronization(stage))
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
