//! Whole units of equal work for workers of unequal speed, so that the last one finishes as early as possible.
//!
//! Giving each unit in turn to the worker that would finish it first is optimal (Jefferson's method of
//! apportionment). No worker ends below its proportional share rounded down, so only the rest is dealt that
//! way: O(workers log workers), whatever the number of units.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// The units of each worker. Speeds are finite and not negative, one at least is positive, and `units` is at
/// most 2^48. Ties go to the first worker.
pub fn split_work(units: u64, speeds: &[f64]) -> Vec<u64> {
    let total: f64 = speeds.iter().sum();
    // Shrunk by more than the sum can have been rounded.
    let safely = 1.0 - (speeds.len() + 4) as f64 * f64::EPSILON;
    let mut shares: Vec<u64> =
        speeds.iter().map(|speed| (units as f64 * (speed / total) * safely) as u64).collect();
    // A power of two scales exactly, and keeps tiny speeds from giving infinite times.
    let exponent = libm::ilogb(total);
    let next_finish = |worker: usize, share: u64| {
        Reverse((((share + 1) as f64 / libm::scalbn(speeds[worker], -exponent)).to_bits(), worker))
    };
    let working = (0..speeds.len()).filter(|&worker| speeds[worker] > 0.0);
    let mut queue: BinaryHeap<_> = working.map(|worker| next_finish(worker, shares[worker])).collect();
    for _ in shares.iter().sum()..units {
        let Some(mut first) = queue.peek_mut() else { break };
        let worker = first.0.1;
        shares[worker] += 1;
        *first = next_finish(worker, shares[worker]);
    }
    shares
}

/// Equal workers, each of which needs `start_s` before its first unit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Team {
    /// At least one.
    pub workers: u64,
    /// The time before a worker can begin.
    pub start_s: f64,
    /// The time of each unit.
    pub unit_s: f64,
    /// Set by [`split_among_teams`]: the units that every worker takes.
    pub each: u64,
    /// Set by [`split_among_teams`]: how many workers take one more.
    pub extra: u64,
}

impl Team {
    /// When a worker with this many units ends.
    pub fn finish_s(&self, units: u64) -> f64 {
        self.start_s + units as f64 * self.unit_s
    }
}

/// [`split_work`] for teams, which are dealt a whole round at a time, so that their size costs nothing.
pub fn split_among_teams(units: u64, teams: &mut [Team]) {
    if let [team] = teams {
        (team.each, team.extra) = (units / team.workers, units % team.workers);
        return;
    }
    // When all would end together, if units could be cut. Teams that start later than that are left out.
    let mut level_s = f64::INFINITY;
    loop {
        let (mut rate, mut owed) = (0.0, units as f64);
        for team in teams.iter().filter(|team| team.start_s <= level_s) {
            let speed = team.workers as f64 / team.unit_s;
            rate += speed;
            owed += speed * team.start_s;
        }
        let before = std::mem::replace(&mut level_s, owed / rate);
        if level_s >= before || teams.iter().all(|team| team.start_s <= level_s || team.start_s > before) {
            break;
        }
    }
    level_s *= 1.0 - (2 * teams.len() + 8) as f64 * f64::EPSILON;
    let mut left = units;
    for team in teams.iter_mut() {
        team.each = ((level_s - team.start_s) / team.unit_s) as u64;
        team.extra = 0;
        if team.each.saturating_mul(team.workers) > left {
            team.each = left / team.workers;
        }
        left -= team.each * team.workers;
    }
    while left > 0 {
        // Times that are not negative are ordered as their bits are, which compare sooner.
        let next_s = |team: &&mut Team| team.finish_s(team.each + 1).to_bits();
        let Some(team) = teams.iter_mut().min_by_key(next_s) else { break };
        if left < team.workers {
            team.extra = left;
            break;
        }
        team.each += 1;
        left -= team.workers;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::random::tests::seeded;

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn it_equals_dealing_one_unit_at_a_time(units in 0..300_u64, speeds in prop::collection::vec(1..20_u64, 1..8)) {
            let mut shares = vec![0; speeds.len()];
            for _ in 0..units {
                let sooner = |&a: &usize, &b: &usize| ((shares[a] + 1) * speeds[b]).cmp(&((shares[b] + 1) * speeds[a]));
                let first = (0..speeds.len()).min_by(sooner).unwrap();
                shares[first] += 1;
            }
            let speeds: Vec<f64> = speeds.iter().map(|&speed| speed as f64).collect();
            prop_assert_eq!(split_work(units, &speeds), shares);
        }

        #[test]
        fn teams_end_when_their_workers_would(
            units in 1..500_u64,
            shapes in prop::collection::vec((1..9_u64, 0..60_u32, 1..20_u32), 1..5),
            starts_late: bool,
        ) {
            let mut teams: Vec<Team> = shapes.iter().map(|&(workers, start, unit)| Team {
                workers, start_s: f64::from(start * u32::from(starts_late)), unit_s: unit.into(), ..Team::default()
            }).collect();
            let workers: Vec<Team> = teams.iter().flat_map(|&team| (0..team.workers).map(move |_| team)).collect();
            let mut finishes: Vec<f64> = workers.iter().flat_map(|team| (1..=units).map(|n| team.finish_s(n))).collect();
            finishes.sort_by(f64::total_cmp);
            let end_s = finishes[units as usize - 1];

            split_among_teams(units, &mut teams);
            prop_assert_eq!(teams.iter().map(|team| team.each * team.workers + team.extra).sum::<u64>(), units);
            let most = |team: &Team| team.each + u64::from(team.extra > 0);
            prop_assert!(teams.iter().all(|team| most(team) == 0 || team.finish_s(most(team)) <= end_s));
            if !starts_late {
                let speeds: Vec<f64> = workers.iter().map(|team| 1.0 / team.unit_s).collect();
                let ends = split_work(units, &speeds).into_iter().zip(&workers).map(|(n, team)| team.finish_s(n));
                prop_assert!((ends.fold(0.0, f64::max) - end_s).abs() < 1e-9);
            }
        }
    }

    #[test]
    fn extreme_units_and_speeds_are_shared_exactly() {
        assert_eq!(split_work(1 << 48, &[3e-310, 0.0, 1e-310]), [3 << 46, 0, 1 << 46]);
    }
}
