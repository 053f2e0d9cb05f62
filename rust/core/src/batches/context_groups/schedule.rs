//! Groups in micro-batches, and the filling of ranks that a search left empty.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Step;

/// Ranks that share some samples.
#[derive(Clone, Debug)]
pub struct Group {
    /// The number of ranks.
    pub size: usize,
    /// At least one.
    pub samples: Vec<u32>,
    /// On all its ranks.
    pub tokens: u64,
    /// When it finishes.
    pub time: f64,
}

/// A step's groups.
#[derive(Clone, Debug, Default)]
pub struct Schedule {
    /// Those of each micro-batch.
    pub batches: Vec<Vec<Group>>,
}

impl Group {
    pub(super) fn new(step: &Step, size: usize, samples: Vec<u32>) -> Self {
        let mut group = Self { size, samples, tokens: 0, time: 0.0 };
        group.measure(step);
        group
    }

    /// Brings the figures up to date with the size and the samples.
    pub(super) fn measure(&mut self, step: &Step) {
        self.tokens = self.samples.iter().map(|&sample| step.tokens(sample)).sum();
        self.time =
            self.samples.iter().map(|&sample| step.work(sample, self.size)).sum::<f64>() / self.size as f64;
    }
}

pub(super) fn slowest(groups: &[Group]) -> f64 {
    groups.iter().map(|group| group.time).fold(0.0, f64::max)
}

/// Widens the slowest groups into ranks that have none, and returns how many ranks still have none.
pub(super) fn widen(step: &Step, groups: &mut [Group]) -> usize {
    let mut free = step.rules.ranks - groups.iter().map(|group| group.size).sum::<usize>();
    let mut latest: BinaryHeap<_> = groups.iter().map(|group| group.time.to_bits()).zip(0..).collect();
    while let Some((_, at)) = latest.pop().filter(|_| free > 0) {
        let group: &mut Group = &mut groups[at];
        let next = step.rules.group_sizes.iter().find(|&&size| size > group.size);
        if let Some(&size) = next.filter(|&&size| size - group.size <= free) {
            (free, group.size) = (free - (size - group.size), size);
            group.measure(step);
            latest.push((group.time.to_bits(), at));
        }
    }
    free
}

impl Schedule {
    /// The sum of each micro-batch's slowest group.
    pub fn time(&self) -> f64 {
        self.batches.iter().map(|groups| slowest(groups)).sum()
    }

    /// With a multiple of micro-batches and a sample on every rank, unless there are too few samples to spare.
    pub(super) fn completed(mut self, step: &Step) -> Option<Self> {
        self.batches.resize(self.batches.len().next_multiple_of(step.rules.count_multiple), Vec::new());
        for batch in 0..self.batches.len() {
            while let free @ 1.. = widen(step, &mut self.batches[batch]) {
                let size = step.largest_size(free);
                let sample = self.spare(step, step.capacity(size))?;
                self.batches[batch].push(Group::new(step, size, vec![sample]));
            }
        }
        Some(self)
    }

    /// Takes a sample of at most `tokens` from the last group that has one and can spare it: its shortest.
    fn spare(&mut self, step: &Step, tokens: u64) -> Option<u32> {
        self.batches.iter_mut().flatten().rev().filter(|group| group.samples.len() > 1).find_map(|group| {
            let at = (0..group.samples.len()).min_by_key(|&at| step.tokens(group.samples[at]))?;
            let sample = (step.tokens(group.samples[at]) <= tokens).then(|| group.samples.swap_remove(at))?;
            group.measure(step);
            Some(sample)
        })
    }

    /// The largest groups first, which starts each at a multiple of its size.
    pub(super) fn put_in_order(&mut self, step: &Step) {
        for groups in &mut self.batches {
            groups.sort_by_key(|group| Reverse(group.size));
            for group in groups {
                group.samples.sort_unstable();
                group.measure(step);
            }
        }
    }
}
