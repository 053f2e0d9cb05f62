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
    }

    #[test]
    fn extreme_units_and_speeds_are_shared_exactly() {
        assert_eq!(split_work(1 << 48, &[3e-310, 0.0, 1e-310]), [3 << 46, 0, 1 << 46]);
    }
}
