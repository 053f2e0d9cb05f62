//! The most valuable bin, when any number of each size may be taken: dynamic programming over the capacity.
//!
//! Values are whole numbers, so the answer is exact and can prove a bound. The cost is at most sizes times
//! capacity, and that again for each item if their number is limited.

use crate::search_budget::SearchBudget;

/// The best value for each room.
pub struct Knapsack<'a> {
    sizes: &'a [u32],
    values: &'a [f64],
    /// The items that some best bin may need, rising in size.
    useful: Vec<usize>,
    /// With a limit on items, one table for each number from none up to the limit. Otherwise just one.
    tables: Vec<Vec<f64>>,
}

impl<'a> Knapsack<'a> {
    /// `sizes` are falling. `values` are whole, and small enough that those of a bin sum exactly.
    pub fn solve(
        sizes: &'a [u32],
        values: &'a [f64],
        capacity: u32,
        max_items: Option<u32>,
        work: &mut SearchBudget,
    ) -> Self {
        let rooms = capacity as usize + 1;
        let mut tables = vec![vec![0.0; rooms]; max_items.map_or(1, |most| most as usize + 1)];
        let mut useful = Vec::new();
        for item in (0..sizes.len()).rev() {
            let (size, value) = (sizes[item] as usize, values[item]);
            // Smaller items do as well in its place; under a limit on items, it has to be just one of them.
            if value <= tables[usize::from(max_items.is_some())][size] {
                continue;
            }
            useful.push(item);
            if let [table] = tables.as_mut_slice() {
                // In blocks of one size, so that what is read is never being written, and the loop vectorizes.
                for start in (size..rooms).step_by(size) {
                    let (before, after) = table.split_at_mut(start);
                    offer(after, &before[start - size..], value);
                }
            }
            for items in 1..tables.len() {
                let (fewer, more) = tables.split_at_mut(items);
                offer(&mut more[0][size..], &fewer[items - 1], value);
            }
            work.spend((rooms - size) * (tables.len() - 1).max(1) / 2);
        }
        Self { sizes, values, useful, tables }
    }

    /// The value of the best bin.
    pub fn best(&self) -> f64 {
        self.tables.last().and_then(|table| table.last()).copied().unwrap_or(0.0)
    }

    /// The best bin that holds `item`, if it is worth more than `least`.
    #[expect(clippy::float_cmp, reason = "the values are whole numbers")]
    pub fn bin_with(&self, item: usize, least: f64) -> Option<Vec<u32>> {
        let mut table = self.tables.len().saturating_sub(2);
        let mut room = self.tables[0].len() - 1 - self.sizes[item] as usize;
        if self.values[item] + self.tables[table][room] <= least {
            return None;
        }
        let mut bin = vec![item as u32];
        // Some best filling can be listed largest first, so the scan never has to turn back.
        for &next in self.useful.iter().rev() {
            let size = self.sizes[next] as usize;
            while size <= room
                && self.tables[table][room]
                    == self.tables[table.saturating_sub(1)][room - size] + self.values[next]
            {
                bin.push(next as u32);
                (table, room) = (table.saturating_sub(1), room - size);
            }
        }
        Some(bin)
    }
}

fn offer(best: &mut [f64], without: &[f64], value: f64) {
    for (best, without) in best.iter_mut().zip(without) {
        // Not `max`, whose care for NaN costs two more instructions.
        *best = if without + value > *best { without + value } else { *best };
    }
}
