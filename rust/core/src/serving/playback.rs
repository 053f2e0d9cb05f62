//! How long playback must wait for one stage, so that none of the stage's units is late.
//!
//! Units are dealt in order, so the k-th that is made is the k-th that is played, and each plays for an equal
//! part of the output. A stage's lag is the most by which a unit is made after its turn, if playback began when
//! the stage does. The first unit counts from the stage's first output, which may be only a part of it.
//!
//! Deadlines are checked as in the busy-period analysis of real-time scheduling: all the units that are made by
//! one deadline are on time, so the next to check is that of the first unit after them.

use crate::partition::split::Team;

/// More deadlines are checked only where thousands of units are made at almost exactly the pace of playback.
/// The rest then get a bound, which is too high by at most a unit's playback for each replica.
const MOST_DEADLINES: usize = 512;

/// The lag of `teams` that have been dealt `units`, each of which plays for `play_s`, and that end at `end_s`.
pub fn lag_s(teams: &[Team], units: u64, play_s: f64, first_s: f64, end_s: f64) -> f64 {
    let mut lag_s = first_s.max(end_s - (units - 1).max(1) as f64 * play_s);
    let (mut on_time, mut due_s) = (1, lag_s + play_s);
    for _ in 0..MOST_DEADLINES {
        if due_s >= end_s {
            return lag_s;
        }
        let made: u64 = teams.iter().map(|team| team.workers * rounds_by(team, due_s)).sum();
        if made > on_time {
            (on_time, due_s) = (made, lag_s + made as f64 * play_s);
        } else {
            let next_s = |team: &Team| team.finish_s(rounds_by(team, due_s) + 1);
            due_s = teams.iter().map(next_s).fold(end_s, f64::min);
            lag_s = lag_s.max(due_s - on_time as f64 * play_s);
        }
    }
    // No replica is more than a round behind its average pace. That bound is concave, so it peaks at a corner.
    let corners = teams.iter().map(|team| team.finish_s(1).clamp(due_s.min(end_s), end_s));
    let late_s = |time_s: f64| {
        let made = |team: &Team| team.workers as f64 * (time_s - team.finish_s(1)).max(0.0) / team.unit_s;
        time_s - play_s * teams.iter().map(made).sum::<f64>().max(1.0)
    };
    corners.chain([end_s]).map(late_s).fold(lag_s, f64::max)
}

/// The units that each of a team's replicas has made by `time_s`, or within rounding of it.
fn rounds_by(team: &Team, time_s: f64) -> u64 {
    (((time_s * (1.0 + 4.0 * f64::EPSILON) - team.start_s) / team.unit_s) as i64).max(0) as u64
}
