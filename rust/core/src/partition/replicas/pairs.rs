//! The counts of replicas for GPUs of two slots.
//!
//! For given counts it is best to pair the heaviest replica with the lightest, and so on inward. So only the counts
//! are searched, by tabu search: add the replica that helps most, and drop the one that is missed least. It often pays
//! to halve a light expert, which makes partners for the heaviest.

use super::{ROUNDING, TOLERANCE};

/// Rounds without a gain. On DeepSeek-V3's loads, twice as many gain 0.03 points of imbalance.
const PATIENCE: usize = 10;
/// Changes of a count that are tried in all. On those loads and 144 GPUs, the patience ends first.
const MOST_TRIALS: usize = 4000;
/// A round tries an even spread of about this many experts.
const MOST_CANDIDATES: usize = 64;
/// Rounds aim in turn this far below the best, as shares of it.
const AIMS: [f64; 3] = [0.04, 0.02, 0.01];
/// The experts that may be halved to make partners. Each round tries a quarter of them.
const LIGHTEST: usize = 64;

/// The counts of a node's experts, and the loads of all their replicas.
struct Counts<'a> {
    loads: &'a [f64],
    copies: Vec<usize>,
    rising: Vec<f64>,
    /// `rising`, after the last change that was tried.
    tried: Vec<f64>,
}

/// Counts of at most `most`, with the sum of `copies`, whose heaviest pair is no heavier. It stops at `goal`.
pub fn recount(loads: &[f64], copies: Vec<usize>, most: usize, goal: f64) -> Vec<usize> {
    let shares = loads.iter().zip(&copies).flat_map(|(load, &n)| std::iter::repeat_n(load / n as f64, n));
    let mut rising: Vec<f64> = shares.collect();
    rising.sort_unstable_by_key(|share| share.to_bits());
    let mut best = (heaviest(&rising), copies.clone());
    let mut counts = Counts { loads, copies, rising, tried: Vec::new() };
    let mut by_load: Vec<usize> = (0..loads.len()).collect();
    by_load.sort_by_key(|&expert| loads[expert].to_bits());
    let mut free_at = vec![0; loads.len()];
    let (mut round, mut last_gain, mut trials) = (0, 0, 0);
    let spare = counts.rising.len() - loads.len();
    while round < last_gain + PATIENCE && trials < MOST_TRIALS && best.0 > goal * (1.0 + TOLERANCE) {
        round += 1;
        let level = best.0 * (1.0 - AIMS[round % AIMS.len()]);
        // Experts of middling load are in no heavy pair, and would be in none if they were halved.
        let is_candidate = |&at: &usize| {
            let (is_light, is_heavy) =
                (at < LIGHTEST && (at + round) % 4 == 0, at + spare + 8 >= loads.len());
            is_light || is_heavy || counts.copies[by_load[at]] > 1
        };
        let candidates: Vec<usize> = (0..loads.len()).filter(is_candidate).map(|at| by_load[at]).collect();
        let stride = (candidates.len() / MOST_CANDIDATES).max(1);
        trials += 2 * candidates.len() / stride;
        for more in [1, -1] {
            let mut least = None;
            for &expert in candidates
                .iter()
                .skip(round % stride)
                .step_by(stride)
                .filter(|&&expert| free_at[expert] <= round)
            {
                let count = counts.copies[expert].saturating_add_signed(more);
                if (1..=most).contains(&count) {
                    counts.try_count(expert, count);
                    let found = (excess(&counts.tried, level), expert, count);
                    least = least.filter(|&least| least <= found).or(Some(found));
                }
            }
            let Some((_, expert, count)) = least else { return best.1 };
            counts.try_count(expert, count);
            std::mem::swap(&mut counts.rising, &mut counts.tried);
            (counts.copies[expert], free_at[expert]) = (count, round + 2);
        }
        let reached = heaviest(&counts.rising);
        if reached < best.0 * (1.0 - ROUNDING) {
            (best, last_gain) = ((reached, counts.copies.clone()), round);
        }
    }
    best.1
}

impl Counts<'_> {
    fn try_count(&mut self, expert: usize, count: usize) {
        let (load, had, rising) = (self.loads[expert], self.copies[expert], &self.rising);
        let (old, new) = (load / had as f64, load / count as f64);
        let from = rising.partition_point(|&share| share < old);
        let to = rising.partition_point(|&share| share < new);
        let (before, after) = if to <= from {
            ([&rising[..to], &[]], [&rising[to..from], &rising[from + had..]])
        } else {
            ([&rising[..from], &rising[from + had..to]], [&rising[to..], &[]])
        };
        self.tried.clear();
        for part in before {
            self.tried.extend_from_slice(part);
        }
        self.tried.extend(std::iter::repeat_n(new, count));
        for part in after {
            self.tried.extend_from_slice(part);
        }
    }
}

fn heaviest(rising: &[f64]) -> f64 {
    rising.iter().zip(rising.iter().rev()).map(|(light, heavy)| light + heavy).fold(0.0, f64::max)
}

/// The sum of the squares of what the pairs have above `level`. Unlike the heaviest pair, it has no plateaus.
fn excess(rising: &[f64], level: f64) -> f64 {
    let (light, heavy) = (&rising[..rising.len() / 2], &rising[rising.len().div_ceil(2)..]);
    let square = |light: f64, heavy: f64| {
        let over = light + heavy - level;
        if over > 0.0 { over * over } else { 0.0 }
    };
    // Four sums side by side, which the compiler may not make of one.
    let (lights, heavies, mut sums) = (light.chunks_exact(4), heavy.rchunks_exact(4), [0.0; 4]);
    let rest = lights.remainder().iter().zip(heavies.remainder().iter().rev());
    let rest: f64 = rest.map(|(&light, &heavy)| square(light, heavy)).sum();
    for (light, heavy) in lights.zip(heavies) {
        (0..4).for_each(|lane| sums[lane] += square(light[lane], heavy[3 - lane]));
    }
    rest + sums.iter().sum::<f64>()
}
