//! A packing problem and its solutions, on the histogram: their size does not grow with the samples.

use crate::partition::budgets::Budgets;

/// Items that are alike form a class.
#[derive(Clone, Debug)]
pub struct Instance {
    pub capacity: u32,
    /// The most items in a bin.
    pub max_items: u32,
    /// The size of each class, falling, from `capacity` down to 1.
    pub sizes: Vec<u32>,
    /// The items in each class. It may be 0.
    pub counts: Vec<u32>,
    pub caps: Vec<f64>,
    /// For each class in turn, one for each of `caps`.
    pub footprints: Vec<f64>,
}

impl Instance {
    pub fn budgets(&self) -> Budgets<'_> {
        Budgets { caps: &self.caps, footprints: &self.footprints }
    }

    /// The size and the count of each class.
    pub fn classes(&self) -> impl DoubleEndedIterator<Item = (u64, u64)> + Clone {
        self.sizes.iter().zip(&self.counts).map(|(&size, &count)| (size.into(), count.into()))
    }

    pub fn items(&self) -> u64 {
        self.classes().map(|(_, count)| count).sum()
    }

    /// Whether a bin could hold more than `max_items` by size.
    pub fn limits_items(&self) -> bool {
        self.sizes.last().is_some_and(|smallest| self.capacity / smallest > self.max_items)
    }

    pub fn size_of(&self, pattern: &Pattern) -> u32 {
        pattern.contents.iter().map(|&(class, copies)| self.sizes[class as usize] * copies).sum()
    }
}

/// `bins` bins in a row from `first`, each of which holds `copies` items of `class`.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub class: u32,
    pub first: u32,
    pub bins: u32,
    pub copies: u32,
}

/// `bins` bins that are filled alike.
#[derive(Clone, Debug)]
pub struct Pattern {
    pub bins: u32,
    /// Classes, with the copies of each.
    pub contents: Vec<(u32, u32)>,
}

impl Pattern {
    /// From the class of each item.
    pub fn new(bins: u32, mut items: Vec<u32>) -> Self {
        items.sort_unstable();
        Self { bins, contents: items.chunk_by(u32::eq).map(|same| (same[0], same.len() as u32)).collect() }
    }

    /// The class of each item in one of the bins.
    pub fn items(&self) -> impl Iterator<Item = u32> + Clone {
        self.contents.iter().flat_map(|&(class, copies)| std::iter::repeat_n(class, copies as usize))
    }

    /// Repeats one bin that has been taken out of `left` as often as `left` allows, up to `most` in all.
    pub fn repeated(items: Vec<u32>, most: u32, left: &mut [u32]) -> Self {
        let mut pattern = Self::new(1, items);
        let again = pattern
            .contents
            .iter()
            .map(|&(class, copies)| left[class as usize] / copies)
            .fold(most - 1, u32::min);
        for &(class, copies) in &pattern.contents {
            left[class as usize] -= again * copies;
        }
        pattern.bins += again;
        pattern
    }
}

/// Every item of an instance in a bin, and no bin empty.
#[derive(Clone, Debug, Default)]
pub struct Solution {
    pub bins: u32,
    /// In order of class.
    pub runs: Vec<Run>,
}

impl Solution {
    /// Bins are numbered by their largest item, as best fit numbers them.
    pub fn new(mut patterns: Vec<Pattern>) -> Self {
        patterns.sort_by(|a, b| a.contents.cmp(&b.contents));
        let mut solution = Self::default();
        for Pattern { bins, contents } in patterns {
            let first = solution.bins;
            solution.runs.extend(contents.into_iter().map(|(class, copies)| Run {
                class,
                first,
                bins,
                copies,
            }));
            solution.bins += bins;
        }
        solution.runs.sort_by_key(|run| run.class);
        solution
    }

    /// The bins at which the contents change, from 0 to `bins`.
    fn edges(&self) -> Vec<u32> {
        let mut edges: Vec<u32> =
            self.runs.iter().flat_map(|run| [run.first, run.first + run.bins]).collect();
        edges.sort_unstable();
        edges.dedup();
        edges
    }

    pub fn patterns(&self) -> Vec<Pattern> {
        let edges = self.edges();
        let mut patterns: Vec<Pattern> =
            edges.windows(2).map(|pair| Pattern { bins: pair[1] - pair[0], contents: Vec::new() }).collect();
        let at = |bin: u32| edges.partition_point(|&edge| edge < bin);
        for run in &self.runs {
            for pattern in &mut patterns[at(run.first)..at(run.first + run.bins)] {
                pattern.contents.push((run.class, run.copies));
            }
        }
        patterns
    }

    /// How full the bins are, in order, as pairs of a size and the number of bins in a row that have it.
    pub fn fills(&self, sizes: &[u32]) -> Vec<(u32, u32)> {
        let mut changes = Vec::with_capacity(2 * self.runs.len());
        for run in &self.runs {
            let size = sizes[run.class as usize] * run.copies;
            changes.extend([(run.first, size), (run.first + run.bins, size.wrapping_neg())]);
        }
        changes.sort_unstable_by_key(|&(bin, _)| bin);
        let (mut fills, mut fill) = (Vec::new(), 0_u32);
        for pair in changes.windows(2) {
            fill = fill.wrapping_add(pair[0].1);
            match (pair[1].0 - pair[0].0, fills.last_mut()) {
                (0, _) => {}
                (bins, Some((same, count))) if *same == fill => *count += bins,
                (bins, _) => fills.push((fill, bins)),
            }
        }
        fills
    }
}
