//! What the groups of one stage do with its work.

use super::metrics::Outcome;
use super::playback;
use super::workflow::{Config, Group, Rules, Stage, Workflow};
use crate::partition::split::{Team, split_among_teams};

/// Without this, rounding in a share could move a unit.
const SHARE_NOISE: f64 = 1e-9;
/// Stages with no more groups than this are priced without allocating.
const FEW_GROUPS: usize = 8;

/// What one group does.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// The units of the first part that it takes.
    pub units: u64,
    /// The time for which its replicas are busy, summed over them.
    pub busy_s: f64,
    /// Its time and energy. With no units, it has no time and its first output never comes.
    pub outcome: Outcome,
}

impl Workflow {
    /// The outcome of a stage, which has at least one group.
    pub(super) fn outcome(&self, stage: usize, groups: &[Group]) -> Outcome {
        self.outcome_with(stage, groups, |_| ())
    }

    /// The same, showing `see` each group's load in turn.
    pub(super) fn outcome_with(&self, stage: usize, groups: &[Group], mut see: impl FnMut(Load)) -> Outcome {
        let stage = &self.stages[stage];
        let mut all = Outcome { first_s: f64::INFINITY, ..Outcome::default() };
        let add = |load: Load| {
            all = all.beside(load.outcome);
            see(load);
        };
        if self.rules == Rules::Streamwise {
            self.share_by_capacity(stage, groups, add);
            return Outcome { lag_s: all.first_s, ..all };
        }
        let (mut few, mut many) = ([Team::default(); FEW_GROUPS], Vec::new());
        let teams = few.get_mut(..groups.len()).unwrap_or_else(|| {
            many.resize(groups.len(), Team::default());
            &mut many
        });
        self.deal_whole_units(stage, groups, teams, add);
        let Some(play_s) = self.play_s(stage) else { return Outcome { lag_s: all.first_s, ..all } };
        Outcome {
            lag_s: playback::lag_s(teams, stage.units[0], play_s, all.first_s, all.time_s),
            first_unit_s: teams.iter().map(|team| team.finish_s(1)).fold(f64::INFINITY, f64::min),
            ..all
        }
    }

    /// What a replica draws while it waits.
    pub(super) fn idle_w(&self, stage: &Stage, config: &Config) -> f64 {
        let counts = stage.idle_counts || self.rules == Rules::Deployable;
        if counts { self.gpus[config.gpu].idle_w * config.devices as f64 } else { 0.0 }
    }

    fn deal_whole_units(
        &self,
        stage: &Stage,
        groups: &[Group],
        teams: &mut [Team],
        mut add: impl FnMut(Load),
    ) {
        for (team, group) in teams.iter_mut().zip(groups) {
            let config = &stage.configs[group.config];
            (team.workers, team.start_s, team.unit_s) =
                (group.replicas, config.setup_s, stage.whole_unit_s(config));
        }
        split_among_teams(stage.units[0], teams);
        for (team, group) in teams.iter().zip(groups) {
            let config = &stage.configs[group.config];
            let (mut time_s, mut busy_s, mut busy_j) = (0.0, 0.0, 0.0);
            for (replicas, units) in [(team.workers - team.extra, team.each), (team.extra, team.each + 1)] {
                if replicas > 0 && units > 0 {
                    time_s = team.finish_s(units);
                    busy_s += replicas as f64 * time_s;
                    busy_j += replicas as f64 * config.busy_j(config.first_s.min(time_s), time_s);
                }
            }
            let units = team.each * team.workers + team.extra;
            let idle_w = self.idle_w(stage, config);
            let outcome = Outcome {
                time_s,
                first_s: if units > 0 { config.first_s } else { f64::INFINITY },
                work_j: busy_j - idle_w * busy_s,
                idle_w: idle_w * team.workers as f64,
                ..Outcome::default()
            };
            add(Load { units, busy_s, outcome });
        }
    }

    fn share_by_capacity(&self, stage: &Stage, groups: &[Group], mut add: impl FnMut(Load)) {
        let capacity = |group: &Group| group.replicas as f64 / stage.configs[group.config].weight_s;
        let total: f64 = groups.iter().map(capacity).sum();
        for group in groups {
            let (config, replicas) = (&stage.configs[group.config], group.replicas as f64);
            let share = capacity(group) / total;
            let taken = |units: u64| ceiling(share * units as f64 - SHARE_NOISE).max(1.0);
            let rounds = |taken: f64| (taken / replicas).max(1.0);
            let units = taken(stage.units[0]);
            let mut time_s = rounds(units) * (config.unit_s[0] + config.setup_s / units);
            for (&units, unit_s) in stage.units.iter().zip(&config.unit_s).skip(1) {
                time_s += rounds(taken(units)) * unit_s;
            }
            let drawing = if stage.power_per_group { 1.0 } else { replicas };
            let idle_w = self.idle_w(stage, config) * replicas;
            let work_j = config.busy_j(config.first_s, time_s) * drawing - idle_w * time_s;
            let outcome = Outcome { time_s, first_s: config.first_s, work_j, idle_w, ..Outcome::default() };
            add(Load { units: units as u64, busy_s: time_s * replicas, outcome });
        }
    }
}

impl Config {
    /// The energy of a replica that is busy for `time_s`, of which `first_s` comes before its first output.
    fn busy_j(&self, first_s: f64, time_s: f64) -> f64 {
        match self.first_power_w {
            Some(first_w) => first_w * first_s + self.power_w * (time_s - first_s).max(0.0),
            None => self.power_w * time_s,
        }
    }
}

/// `f64::ceil` for a number above -1. That is a call into a library where SSE4 cannot be assumed.
fn ceiling(number: f64) -> f64 {
    let whole = number as i64 as f64;
    if whole < number { whole + 1.0 } else { whole }
}
