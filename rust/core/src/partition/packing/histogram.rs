//! The first pass over the samples: how many there are of each length.

use super::{Fault, Length, MOST_TOKENS};

/// Past this a table no longer fits in a cache, and sorting does as well.
const LARGEST_TABLE: usize = 1 << 22;

pub struct Histogram {
    /// Each length that occurs, rising, with its count.
    pub entries: Vec<(u32, u32)>,
    /// Lengths below this are worth looking up in a table.
    pub table_len: usize,
}

impl Histogram {
    pub fn of<T: Length>(lengths: &[T]) -> Result<Self, Fault> {
        // The table grows with the lengths that are met, but never far past the size of the input.
        let most = (2 * lengths.len()).clamp(1 << 10, LARGEST_TABLE).next_power_of_two();
        let (mut table, mut others) = (Vec::new(), Vec::new());
        let mut at = 0;
        loop {
            at += count_while_small(&lengths[at..], &mut table);
            let Some(&length) = lengths.get(at) else { break };
            if !(1..=MOST_TOKENS).contains(&length.into()) {
                return Err(Fault::Length);
            } else if length.index() < most {
                table.resize((length.index() + 1).next_power_of_two(), 0);
            } else {
                others.push(length.index() as u32);
                at += 1;
            }
        }
        if table.first().is_some_and(|&zeros| zeros > 0) {
            return Err(Fault::Length);
        }
        others.sort_unstable();
        let mut entries: Vec<(u32, u32)> =
            (0..).zip(table.iter().copied()).filter(|&(_, count)| count > 0).collect();
        entries.extend(others.chunk_by(u32::eq).map(|same| (same[0], same.len() as u32)));
        Ok(Self { entries, table_len: table.len() })
    }
}

/// Counts up to the first length that the table has no place for, and returns how many that was.
fn count_while_small<T: Length>(lengths: &[T], table: &mut [u32]) -> usize {
    for (at, length) in lengths.iter().enumerate() {
        match table.get_mut(length.index()) {
            Some(count) => *count += 1,
            None => return at,
        }
    }
    lengths.len()
}
