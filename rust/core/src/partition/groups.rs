//! From the group of each item to the items of each group.

use std::collections::BinaryHeap;

/// Lists of items, end to end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Groups {
    /// The items, group by group.
    pub order: Vec<u32>,
    /// Where each group starts in `order`, and then where the last one ends.
    pub offsets: Vec<u32>,
}

impl Default for Groups {
    fn default() -> Self {
        Self { order: Vec::new(), offsets: vec![0] }
    }
}

impl Groups {
    /// A stable counting sort. Items whose group is not below `groups` are left out.
    pub fn of(group_of: &[u32], groups: usize) -> Self {
        // Counting two places on leaves each start one place on, where filling moves it to the next start.
        let mut offsets = vec![0_u32; groups + 2];
        for &group in group_of.iter().filter(|&&group| (group as usize) < groups) {
            offsets[group as usize + 2] += 1;
        }
        for group in 2..offsets.len() {
            offsets[group] += offsets[group - 1];
        }
        let mut order = vec![0; offsets[groups + 1] as usize];
        for (item, &group) in (0..).zip(group_of).filter(|&(_, &group)| (group as usize) < groups) {
            let next = &mut offsets[group as usize + 1];
            order[*next as usize] = item;
            *next += 1;
        }
        offsets.pop();
        Self { order, offsets }
    }

    /// The number of groups.
    pub fn count(&self) -> usize {
        self.offsets.len() - 1
    }

    /// Where a group lies in `order`.
    pub fn range(&self, group: usize) -> std::ops::Range<usize> {
        self.offsets[group] as usize..self.offsets[group + 1] as usize
    }

    /// The items of one group.
    pub fn get(&self, group: usize) -> &[u32] {
        &self.order[self.range(group)]
    }

    /// The items of each group.
    pub fn iter(&self) -> impl Iterator<Item = &[u32]> {
        (0..self.count()).map(|group| self.get(group))
    }

    /// The group of each of `items` items, or `u32::MAX` for one that is in none.
    pub fn group_of(&self, items: usize) -> Vec<u32> {
        let mut group_of = vec![u32::MAX; items];
        for (group, members) in (0..).zip(self.iter()) {
            for &item in members {
                group_of[item as usize] = group;
            }
        }
        group_of
    }

    /// Halves the largest groups until there are `count`, or until every group is one item.
    pub fn split_to(&mut self, count: usize, sizes: &[u32]) {
        let Self { order, offsets } = self;
        let missing = (count + 1).saturating_sub(offsets.len());
        if missing == 0 {
            return;
        }
        let size_at = |at: u32| u64::from(sizes[order[at as usize] as usize]);
        let divisible = |start: u32, end: u32| {
            (end - start > 1).then(|| ((start..end).map(size_at).sum::<u64>(), start, end))
        };
        let mut largest: BinaryHeap<_> =
            offsets.windows(2).filter_map(|pair| divisible(pair[0], pair[1])).collect();
        for _ in 0..missing {
            let Some((size, start, end)) = largest.pop() else { break };
            let (mut middle, mut before) = (start + 1, size_at(start));
            while middle + 1 < end && 2 * before + size_at(middle) < size {
                before += size_at(middle);
                middle += 1;
            }
            offsets.push(middle);
            largest.extend(divisible(start, middle).into_iter().chain(divisible(middle, end)));
        }
        #[expect(clippy::stable_sort_primitive, reason = "it merges with the part that is sorted already")]
        offsets.sort();
    }

    /// Adds a group.
    pub fn push(&mut self, items: impl IntoIterator<Item = u32>) {
        self.order.extend(items);
        self.offsets.push(self.order.len() as u32);
    }
}
