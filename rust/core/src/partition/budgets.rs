//! Limits on a bin other than its tokens, such as image patches or audio frames.

/// A cap on each bin for each budget, and what each item takes of it. No item breaks a cap alone.
#[derive(Clone, Copy, Debug, Default)]
pub struct Budgets<'a> {
    /// One for each budget.
    pub caps: &'a [f64],
    /// For each item in turn, one for each budget.
    pub footprints: &'a [f64],
}

impl<'a> Budgets<'a> {
    /// Whether there is no budget.
    pub fn is_empty(&self) -> bool {
        self.caps.is_empty()
    }

    /// One item's footprints.
    pub fn of(&self, item: u32) -> &'a [f64] {
        &self.footprints[item as usize * self.caps.len()..][..self.caps.len()]
    }

    /// The first budget that these items break together, with what they take of it.
    pub fn broken_by(&self, items: &(impl Iterator<Item = u32> + Clone)) -> Option<(usize, f64)> {
        (0..self.caps.len())
            .map(|budget| (budget, items.clone().map(|item| self.of(item)[budget]).sum()))
            .find(|&(budget, used)| used > self.caps[budget])
    }

    /// Whether these items keep to every budget together.
    #[expect(clippy::needless_pass_by_value, reason = "callers make the iterator on the spot")]
    pub fn admit(&self, items: impl Iterator<Item = u32> + Clone) -> bool {
        self.broken_by(&items).is_none()
    }

    /// The footprints of some of the items, in the order given.
    pub fn gather(&self, items: impl Iterator<Item = u32>) -> Vec<f64> {
        if self.is_empty() { Vec::new() } else { items.flat_map(|item| self.of(item)).copied().collect() }
    }
}
