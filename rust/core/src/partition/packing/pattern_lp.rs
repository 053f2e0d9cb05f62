//! The pattern linear programme of Gilmore and Gomory (1961), by column generation.
//!
//! It may use any fraction of each way to fill a bin. Its optimum is nearly always within one bin of the true
//! one, and rounding its solution down leaves only a few items to place. Where the sizes are too many for a dense
//! simplex, neighbours are grouped and rounded up. Budgets are left out, so with them only the bound is of use.

use std::collections::BTreeSet;

use super::instance::{Instance, Pattern};
use super::knapsack::Knapsack;
use crate::arithmetic::gcd;
use crate::cancel::Cancelled;
use crate::search_budget::SearchBudget;
use crate::simplex::{Column, Simplex};

/// A pivot costs the square of this.
const MOST_GROUPS: usize = 512;
/// The capacity is divided into at most this many units for pricing.
const MOST_UNITS: u32 = 8192;
/// The most cells of a table that prices columns, and of one that proves the bound.
const PRICING_CELLS: u64 = 1 << 23;
const PROVING_CELLS: u64 = 1 << 28;
const LARGEST_TABLE: u64 = 1 << 22;
/// Prices are rounded down to whole numbers on this scale.
const BIN_VALUE: f64 = (1_u64 << 40) as f64;
const SMALLEST_SAVING: f64 = 1e-9;

/// A solved programme.
pub struct Relaxation {
    /// The largest size in each group, falling.
    sizes: Vec<u32>,
    simplex: Simplex,
}

impl Relaxation {
    /// Solves the programme, or as much of it as `work` allows.
    pub fn solve(instance: &Instance, work: &mut SearchBudget) -> Result<Self, Cancelled> {
        let (sizes, counts): (Vec<u32>, Vec<u64>) = groups(instance).into_iter().unzip();
        let common = sizes.iter().fold(0, |common, &size| gcd(common, size.into())) as u32;
        let unit = common * (instance.capacity / common).div_ceil(MOST_UNITS);
        let capacity = instance.capacity / unit;
        let units: Vec<u32> = sizes.iter().map(|size| size.div_ceil(unit).min(capacity)).collect();
        let max_items = item_limit(instance, units.len() as u64 * u64::from(capacity), PRICING_CELLS);

        // Demands that differ by a hair keep the simplex from stalling on ties.
        let hair = |row: u32| 1e-6 * f64::from(1 + row.wrapping_mul(2_654_435_761) % 1000) / 1000.0;
        let demands: Vec<f64> = (0..).zip(&counts).map(|(row, &count)| count as f64 + hair(row)).collect();
        let alike: Vec<f64> =
            units.iter().map(|size| (capacity / size).min(instance.max_items).into()).collect();
        let mut simplex = Simplex::new(&demands, &alike, 1.0);

        // A place may go to a smaller item for free. That keeps the prices in order of size, and so saves most of
        // the pivots (Valério de Carvalho, 2005).
        let rows = sizes.len() as u32;
        let hand_down =
            |row: u32| [(row, -1.0), (row + 1, 1.0)].into_iter().filter(|entry| entry.0 < rows).collect();
        let mut columns: Vec<Column> =
            (0..rows).map(|row| Column { cost: 0.0, entries: hand_down(row) }).collect();
        while work.remains()? {
            let values = whole_values(simplex.duals.iter().copied());
            let knapsack = Knapsack::solve(&units, &values, capacity, max_items, work);
            columns.truncate(sizes.len());
            let bins = (0..sizes.len())
                .filter_map(|row| knapsack.bin_with(row, BIN_VALUE * (1.0 + SMALLEST_SAVING)));
            columns.extend(bins.map(|bin| {
                let entries =
                    Pattern::new(1, bin).contents.into_iter().map(|(row, copies)| (row, copies.into()));
                Column { cost: 1.0, entries: entries.collect() }
            }));
            work.spend(columns.len() * sizes.len() / 2);
            if pivot_among(&mut simplex, &columns, work)? == 0 {
                break;
            }
        }
        Ok(Self { sizes, simplex })
    }

    /// The bins that the programme needs.
    pub fn bins(&self) -> f64 {
        self.simplex.objective()
    }

    /// A true bound: whatever the prices, no bin holds more than the best one does (Farley, 1990).
    pub fn lower_bound(&self, instance: &Instance, work: &mut SearchBudget) -> u32 {
        let cells = instance.sizes.len() as u64 * u64::from(instance.capacity);
        if cells > PROVING_CELLS || u64::from(instance.capacity) > LARGEST_TABLE {
            return 0;
        }
        let tables_allow = cells * (LARGEST_TABLE / u64::from(instance.capacity));
        let max_items = item_limit(instance, cells, PROVING_CELLS.min(tables_allow));
        let mut bound = |between: bool| {
            let values = whole_values(instance.sizes.iter().map(|&size| self.price(size, between)));
            let best = Knapsack::solve(&instance.sizes, &values, instance.capacity, max_items, work).best();
            let total: u128 =
                values.iter().zip(&instance.counts).map(|(&v, &n)| v as u128 * u128::from(n)).sum();
            total.div_ceil((best as u128).max(1)) as u32
        };
        if self.sizes == instance.sizes { bound(false) } else { bound(false).max(bound(true)) }
    }

    /// The price of the next group down in size, or with `between`, on the line from there to the next one up.
    fn price(&self, size: u32, between: bool) -> f64 {
        let below = self.sizes.partition_point(|&other| other > size);
        let point = |row: usize| {
            self.sizes.get(row).map_or((0.0, 0.0), |&size| (size.into(), self.simplex.duals[row]))
        };
        let (low, low_price): (f64, f64) = point(below);
        if !between || below == 0 {
            return low_price;
        }
        let (high, high_price) = point(below - 1);
        low_price + (high_price - low_price) * (f64::from(size) - low) / (high - low)
    }

    /// Takes the whole bins of the solution out of `instance`; or if it has none, the bin that is nearest to one.
    pub fn take_bins(&self, instance: &mut Instance) -> Vec<Pattern> {
        let mut used: Vec<(&Column, f64)> = self
            .simplex
            .basis
            .iter()
            .zip(self.simplex.amounts.iter().copied())
            .filter(|(c, _)| c.cost > 0.0)
            .collect();
        used.sort_by(|a, b| b.1.total_cmp(&a.1));
        let mut stocked: BTreeSet<u32> =
            (0..).zip(&instance.counts).filter(|c| *c.1 > 0).map(|c| c.0).collect();
        let mut patterns = Vec::new();
        for (column, amount) in used {
            let mut wanted = ((amount + 1e-3) as u32).max(patterns.is_empty().into());
            let places: Vec<u32> = (column.entries.iter())
                .flat_map(|&(row, copies)| std::iter::repeat_n(self.sizes[row as usize], copies as usize))
                .take(instance.max_items as usize)
                .collect();
            while wanted > 0 {
                let items = fill(&places, instance, &mut stocked);
                if items.is_empty() {
                    break;
                }
                let pattern = Pattern::repeated(items, wanted, &mut instance.counts);
                for (class, _) in pattern.contents.iter().filter(|item| instance.counts[item.0 as usize] == 0)
                {
                    stocked.remove(class);
                }
                wanted -= pattern.bins;
                patterns.push(pattern);
            }
        }
        patterns
    }
}

/// Gives each place the largest item that it can take. Room that is left over passes to the next place, which
/// wins back much of what grouping lost.
fn fill(places: &[u32], instance: &mut Instance, stocked: &mut BTreeSet<u32>) -> Vec<u32> {
    let mut spare = instance.capacity - places.iter().sum::<u32>();
    let mut items = Vec::new();
    for place in places {
        spare += place;
        let fits = instance.sizes.partition_point(|&size| size > spare) as u32;
        if let Some(&class) = stocked.range(fits..).next() {
            spare -= instance.sizes[class as usize];
            items.push(class);
            instance.counts[class as usize] -= 1;
            if instance.counts[class as usize] == 0 {
                stocked.remove(&class);
            }
        }
    }
    items
}

/// Brings in the best of `columns` until they have little left to save, and returns how many that took.
fn pivot_among(
    simplex: &mut Simplex,
    columns: &[Column],
    work: &mut SearchBudget,
) -> Result<usize, Cancelled> {
    let (mut pivots, mut enough) = (0, SMALLEST_SAVING);
    while work.remains()? {
        work.spend(columns.len() * 6);
        let savings = columns.iter().map(|column| (column, simplex.saving(column)));
        match savings.max_by(|a, b| a.1.total_cmp(&b.1)) {
            Some((column, saving)) if saving > enough && simplex.pivot(column, work) => {
                // Fresh columns save more than the dregs of these.
                enough = enough.max(saving * 0.3);
                pivots += 1;
            }
            _ => break,
        }
    }
    Ok(pivots)
}

fn whole_values(prices: impl Iterator<Item = f64>) -> Vec<f64> {
    prices.map(|price| if price > 0.0 { (price.min(1.0) * BIN_VALUE).floor() } else { 0.0 }).collect()
}

/// The limit on items, if it binds and a table for each number of them is affordable.
fn item_limit(instance: &Instance, cells: u64, most_cells: u64) -> Option<u32> {
    (instance.limits_items() && u64::from(instance.max_items) <= most_cells / cells)
        .then_some(instance.max_items)
}

/// At most [`MOST_GROUPS`] groups of neighbouring sizes, each with its largest size and its count. The room that
/// any one group loses to rounding is as small as it can be.
fn groups(instance: &Instance) -> Vec<(u32, u64)> {
    let losing_at_most = |most: u64| {
        let (mut groups, mut lost) = (Vec::<(u32, u64)>::new(), 0);
        for (size, count) in instance.classes().filter(|&(_, count)| count > 0) {
            lost += groups.last().map_or(0, |group| (u64::from(group.0) - size) * count);
            match groups.last_mut() {
                Some(group) if lost <= most => group.1 += count,
                _ => {
                    groups.push((size as u32, count));
                    lost = 0;
                }
            }
        }
        groups
    };
    let (mut low, mut high) = (0, 0);
    while losing_at_most(high).len() > MOST_GROUPS {
        (low, high) = (high + 1, 4 * high + 1);
    }
    while low < high {
        let middle = u64::midpoint(low, high);
        if losing_at_most(middle).len() > MOST_GROUPS { low = middle + 1 } else { high = middle }
    }
    losing_at_most(high)
}
