//! Fresh rows from the same packing.
//!
//! Packing anew each epoch would change the number of rows, and so the number of steps. Instead samples trade
//! places: those of equal length freely, and a shorter for a longer wherever its row has the room. That hands the
//! room to the other row, so it spreads from the few rows in which a packer leaves it to all of them.

use crate::cancel::{Cancel, Cancelled};
use crate::partition::budgets::Budgets;
use crate::partition::groups::Groups;
use crate::random::Random;

const TRADES_A_SAMPLE: usize = 8;
/// With more samples than this, most have many of their own length to trade with.
const MOST_TRADES: usize = 1 << 21;

struct Mixer<'a> {
    /// The samples by rising size, as the size over the index.
    rising: Vec<u64>,
    /// The row of each of those.
    rows: Vec<u32>,
    budgets: Budgets<'a>,
    /// For each row in turn, what it has used of each budget.
    used: Vec<f64>,
}

impl Mixer<'_> {
    fn size(&self, at: usize) -> u32 {
        (self.rising[at] >> 32) as u32
    }

    /// Swaps the rows of two samples, unless that would break a budget.
    fn trade(&mut self, a: usize, b: usize) -> bool {
        let caps = self.budgets.caps;
        if !caps.is_empty() && self.rows[a] != self.rows[b] {
            let [of_a, of_b] = [a, b].map(|at| self.budgets.of(self.rising[at] as u32));
            let [row_a, row_b] = [a, b].map(|at| self.rows[at] as usize * caps.len());
            let more = |budget: usize| of_b[budget] - of_a[budget];
            let fits =
                |k: usize| (self.used[row_a + k] + more(k)).max(self.used[row_b + k] - more(k)) <= caps[k];
            if !(0..caps.len()).all(fits) {
                return false;
            }
            for budget in 0..caps.len() {
                self.used[row_a + budget] += more(budget);
                self.used[row_b + budget] -= more(budget);
            }
        }
        self.rows.swap(a, b);
        true
    }
}

/// See [`Mixer::rising`].
fn by_size(sizes: &[u32], capacity: u32) -> Vec<u64> {
    let key = |sample: u32| u64::from(sizes[sample as usize]) << 32 | u64::from(sample);
    if (capacity as usize) < 4 * sizes.len() {
        return Groups::of(sizes, capacity as usize + 1).order.into_iter().map(key).collect();
    }
    let mut rising: Vec<u64> = (0..sizes.len() as u32).map(key).collect();
    rising.sort_unstable();
    rising
}

/// Moves samples among `rows` rows. Each row keeps its number of samples, and stays within its limits.
/// They are one of so many `shards`, which share the trades.
pub fn mix(
    row_of: &mut [u32],
    rows: usize,
    (sizes, capacity, budgets): (&[u32], u32, Budgets),
    shards: usize,
    random: &mut Random,
    cancel: &Cancel,
) -> Result<(), Cancelled> {
    let (mut rooms, mut used) = (vec![capacity; rows], vec![0.0; rows * budgets.caps.len()]);
    for (sample, (&row, &size)) in (0..).zip(row_of.iter().zip(sizes)) {
        rooms[row as usize] -= size;
        let used = used[row as usize * budgets.caps.len()..].iter_mut();
        used.zip(budgets.of(sample)).for_each(|(used, more)| *used += more);
    }
    let rising = by_size(sizes, capacity);
    let samples = rising.len();
    let mut mixer = Mixer {
        rows: rising.iter().map(|&key| row_of[key as u32 as usize]).collect(),
        rising,
        budgets,
        used,
    };

    // Each size, and where its samples end.
    let mut ends: Vec<(u32, usize)> = Vec::new();
    let mut first = 0;
    for at in 0..samples {
        cancel.check()?;
        mixer.trade(at, first + random.below(at + 1 - first));
        if at + 1 == samples || mixer.size(at + 1) != mixer.size(at) {
            first = at + 1;
            ends.push((mixer.size(at), first));
        }
    }
    for _ in 0..(TRADES_A_SAMPLE * samples).min(MOST_TRADES / shards) {
        let shorter = random.below(samples);
        let row = mixer.rows[shorter] as usize;
        if rooms[row] == 0 {
            continue;
        }
        let longest = mixer.size(shorter) + rooms[row];
        let end = ends[ends.partition_point(|&(size, _)| size <= longest) - 1].1;
        let longer = shorter + random.below(end - shorter);
        let (other, growth) = (mixer.rows[longer] as usize, mixer.size(longer) - mixer.size(shorter));
        if mixer.trade(shorter, longer) {
            rooms[row] -= growth;
            rooms[other] += growth;
        }
    }
    mixer.rising.iter().zip(&mixer.rows).for_each(|(&key, &row)| row_of[key as u32 as usize] = row);
    Ok(())
}
