//! A layout with fields left out, and what the framework would put there.

use serde::Deserialize;

use crate::training::legality;
use crate::training::pipeline::layer_split::GivenCounts;
use crate::training::spec::devices::StageDevices;
use crate::training::spec::job::Job;
use crate::training::spec::layout::{Degrees, Recompute, Schedule};
use crate::training::violation::Illegal;

/// A layout as a user states it. The fields are those of [`Degrees`].
#[derive(Clone, Debug, Default, Deserialize)]
#[expect(missing_docs, reason = "documented on Degrees")]
pub struct Request {
    pub tp: Option<u64>,
    pub cp: Option<u64>,
    pub pp: Option<u64>,
    pub dp: Option<u64>,
    pub ep: Option<u64>,
    pub expert_tp: Option<u64>,
    pub micro_batch: Option<u64>,
    pub vpp: Option<u64>,
    pub schedule: Option<Schedule>,
    pub zero: Option<u64>,
    pub dp_shard: Option<u64>,
    pub sequence_parallel: Option<bool>,
    pub recompute: Option<Recompute>,
    #[serde(default)]
    pub devices: StageDevices,
    #[serde(flatten)]
    pub counts: GivenCounts,
}

impl Request {
    /// Fills in what was left out. The result may break the rules.
    pub fn filled(&self, job: &Job) -> Degrees {
        let (stages, chunks) = self.counts.shape().unwrap_or((1, 1));
        let (tp, cp) = (self.tp.unwrap_or(1), self.cp.unwrap_or(1));
        let stages = if self.devices == StageDevices::ALIKE { stages } else { self.devices.stages() };
        let is_v = self.schedule.is_some_and(Schedule::is_v);
        let (pp, vpp) = (self.pp.unwrap_or(stages), self.vpp.unwrap_or(if is_v { 2 } else { chunks }));
        let widest = self.devices.runs().map(|(kind, stages)| job.types[kind].gpus / stages).min();
        let recomputes = self.counts.recomputes().unwrap_or(false);
        let mut degrees = Degrees {
            tp,
            cp,
            pp,
            vpp,
            dp: self.dp.unwrap_or((widest.unwrap_or(job.gpus / pp) / tp / cp).max(1)),
            devices: self.devices,
            ep: self.ep.unwrap_or(1),
            micro_batch: self.micro_batch.unwrap_or(1),
            schedule: self.schedule.unwrap_or(Schedule::baseline(vpp)),
            zero: self.zero.unwrap_or(job.constraints.zero[0]),
            sequence_parallel: true,
            recompute: self.recompute.unwrap_or(if recomputes { Recompute::Full } else { Recompute::None }),
            ..Degrees::SINGLE
        };
        degrees.sequence_parallel =
            self.sequence_parallel.unwrap_or(legality::sequence(job, &degrees).is_ok());
        degrees.expert_tp = self.expert_tp.unwrap_or(legality::default_expert_tp(job, &degrees));
        degrees.dp_shard = self.dp_shard.unwrap_or(legality::default_dp_shard(&degrees));
        degrees
    }

    /// Fills in what was left out, and checks the result.
    ///
    /// # Errors
    /// Names the first rule that the layout breaks.
    pub fn legal(&self, job: &Job) -> Result<Degrees, Illegal> {
        let degrees = self.filled(job);
        // An arrangement need not use all the GPUs, and the caller has checked that it has enough.
        let used = (self.devices != StageDevices::ALIKE)
            .then(|| Job { gpus: degrees.stage_gpus().saturating_mul(degrees.pp), ..job.clone() });
        let job = used.as_ref().unwrap_or(job);
        let verdict = legality::check(job, &degrees).and(legality::virtual_stages(
            job,
            &degrees,
            self.counts.layer_counts.is_some(),
        ));
        verdict.map_err(|rule| rule.broken_by(job, &degrees))?;
        self.counts.check(job, &degrees)?;
        Ok(degrees)
    }
}
