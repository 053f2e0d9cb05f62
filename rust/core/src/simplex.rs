//! The revised simplex method with a dense inverse: minimize `cost · x` where `A x = demands` and `x >= 0`.
//!
//! Nothing rests on its accuracy. Its solution only guides a plan that is built exactly, and its duals only
//! suggest a bound that is proved apart from it.

use crate::search_budget::SearchBudget;

/// Smaller pivots would magnify rounding.
const SMALLEST_PIVOT: f64 = 1e-7;

/// A column of `A`, and its cost.
#[derive(Clone, Debug)]
pub struct Column {
    pub cost: f64,
    /// Rows, with their entries.
    pub entries: Vec<(u32, f64)>,
}

pub struct Simplex {
    pub basis: Vec<Column>,
    /// The amount of each column of the basis.
    pub amounts: Vec<f64>,
    /// The price of each row.
    pub duals: Vec<f64>,
    /// The inverse of the basis, column by column.
    inverse: Vec<f64>,
}

impl Simplex {
    /// Starts from a column of this `cost` for each row, with `diagonal` as its only entry.
    pub fn new(demands: &[f64], diagonal: &[f64], cost: f64) -> Self {
        let rows = demands.len();
        let mut inverse = vec![0.0; rows * rows];
        for (row, entry) in diagonal.iter().enumerate() {
            inverse[row * rows + row] = 1.0 / entry;
        }
        Self {
            basis: (0..)
                .zip(diagonal)
                .map(|(row, &entry)| Column { cost, entries: vec![(row, entry)] })
                .collect(),
            amounts: demands.iter().zip(diagonal).map(|(demand, entry)| demand / entry).collect(),
            duals: diagonal.iter().map(|entry| cost / entry).collect(),
            inverse,
        }
    }

    pub fn objective(&self) -> f64 {
        self.basis.iter().zip(&self.amounts).map(|(column, amount)| column.cost * amount).sum()
    }

    /// What one unit of a column would save.
    pub fn saving(&self, column: &Column) -> f64 {
        column.entries.iter().map(|&(row, entry)| self.duals[row as usize] * entry).sum::<f64>() - column.cost
    }

    /// Brings a column into the basis. Returns false if rounding has left no way to do that.
    pub fn pivot(&mut self, column: &Column, work: &mut SearchBudget) -> bool {
        let rows = self.amounts.len();
        let mut direction = vec![0.0; rows];
        for &(row, entry) in &column.entries {
            add_multiple(&mut direction, entry, &self.inverse[row as usize * rows..][..rows]);
        }
        let ratio = |row: usize| self.amounts[row].max(0.0) / direction[row];
        let limiting = (0..rows).filter(|&row| direction[row] > SMALLEST_PIVOT);
        let Some((leaving, step)) = limiting.map(|row| (row, ratio(row))).min_by(|a, b| a.1.total_cmp(&b.1))
        else {
            return false;
        };
        let saving = self.saving(column);
        add_multiple(&mut self.amounts, -step, &direction);
        self.amounts[leaving] = step;
        let mut touched = column.entries.len() + 8;
        for (inverse, dual) in self.inverse.chunks_exact_mut(rows).zip(&mut self.duals) {
            let factor = inverse[leaving] / direction[leaving];
            if factor.abs() > 1e-13 {
                add_multiple(inverse, -factor, &direction);
                *dual -= saving * factor;
                inverse[leaving] = factor;
                touched += 1;
            } else {
                inverse[leaving] = 0.0;
            }
        }
        work.spend(touched * rows / 2);
        self.basis[leaving] = column.clone();
        true
    }
}

fn add_multiple(to: &mut [f64], factor: f64, of: &[f64]) {
    to.iter_mut().zip(of).for_each(|(to, of)| *to += factor * of);
}
