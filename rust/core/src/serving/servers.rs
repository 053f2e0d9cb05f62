//! Replicas laid into servers.
//!
//! Where each width divides the next and the server, as powers of two do, first-fit decreasing leaves room
//! only in the last server, so counting GPUs is enough. Other widths are packed a server at a time: the widest
//! replica left, and whatever fills the rest best.

use serde::Serialize;

use super::workflow::{Gpu, Group, Rules, Workflow};

/// Some of one group's replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Tenant {
    /// The index of their stage.
    pub stage: usize,
    /// The width of each.
    pub devices: u64,
    /// How many there are.
    pub replicas: u64,
}

/// Servers that are filled alike.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Servers {
    /// How many.
    pub count: u64,
    /// What each holds. A replica wider than a server is alone, and runs on from one server to the next.
    pub holds: Vec<Tenant>,
}

impl Workflow {
    /// For each type of GPU, whether its servers can only be counted by packing them.
    pub(super) fn needs_packing(&self) -> Vec<bool> {
        let awkward = |(index, gpu): (usize, &Gpu)| {
            let configs = self.stages.iter().flat_map(|stage| &stage.configs);
            let mut widths: Vec<u64> = configs
                .filter(|c| c.gpu == index && c.devices < gpu.server_size)
                .map(|c| c.devices)
                .collect();
            widths.push(gpu.server_size);
            widths.sort_unstable();
            self.rules == Rules::Deployable && widths.windows(2).any(|pair| !pair[1].is_multiple_of(pair[0]))
        };
        self.gpus.iter().enumerate().map(awkward).collect()
    }

    /// The GPUs of each type that an allocation uses.
    pub(super) fn count_gpus(&self, allocation: &[Vec<Group>], used: &mut [u64]) {
        used.fill(0);
        for (stage, groups) in self.stages.iter().zip(allocation) {
            for group in groups {
                let config = &stage.configs[group.config];
                used[config.gpu] += config.devices * group.replicas;
            }
        }
    }

    /// The servers of one type, with the emptiest last. Each replica is of a width that the type holds.
    pub(super) fn lay_out(&self, allocation: &[Vec<Group>], gpu: usize) -> Vec<Servers> {
        self.lay_out_counting(allocation, gpu, &mut 0)
    }

    /// The same, adding to `work` what it took. That is from nanoseconds to milliseconds, so searches count it.
    pub(super) fn lay_out_counting(
        &self,
        allocation: &[Vec<Group>],
        gpu: usize,
        work: &mut usize,
    ) -> Vec<Servers> {
        let mut left = Vec::new();
        for (stage, groups) in allocation.iter().enumerate() {
            for group in groups {
                let config = &self.stages[stage].configs[group.config];
                if config.gpu == gpu {
                    left.push(Tenant { stage, devices: config.devices, replicas: group.replicas });
                }
            }
        }
        pack(left, self.gpus[gpu].server_size, work)
    }
}

/// How many servers there are.
pub fn count(layout: &[Servers]) -> u64 {
    layout.iter().map(|servers| servers.count).sum()
}

/// The fewest GPUs that a fleet must have to hold a layout. Its last server need not be whole.
pub fn reach(layout: &[Servers], server_size: u64) -> u64 {
    layout.last().map_or(0, |last| (count(layout) - 1) * server_size + load(&last.holds).min(server_size))
}

fn load(tenants: &[Tenant]) -> u64 {
    tenants.iter().map(|tenant| tenant.devices * tenant.replicas).sum()
}

fn pack(mut left: Vec<Tenant>, size: u64, work: &mut usize) -> Vec<Servers> {
    left.sort_by_key(|tenant| std::cmp::Reverse(tenant.devices));
    let mut layout = Vec::new();
    while let Some(&widest) = left.first() {
        if widest.devices >= size {
            let count = widest.replicas * (widest.devices / size);
            layout.push(Servers { count, holds: vec![Tenant { replicas: 1, ..widest }] });
            left.remove(0);
            continue;
        }
        left[0].replicas -= 1;
        let mut taken = fill(&left, size - widest.devices, work);
        left[0].replicas += 1;
        taken[0] += 1;
        let count = left.iter().zip(&taken).filter_map(|(tenant, &n)| tenant.replicas.checked_div(n)).min();
        let count = count.unwrap_or(1);
        let mut holds = Vec::new();
        for (tenant, &replicas) in left.iter_mut().zip(&taken).filter(|(_, replicas)| **replicas > 0) {
            tenant.replicas -= replicas * count;
            holds.push(Tenant { replicas, ..*tenant });
        }
        layout.push(Servers { count, holds });
        left.retain(|tenant| tenant.replicas > 0);
    }
    layout.sort_by_key(|servers| size.saturating_sub(load(&servers.holds)));
    layout
}

/// How many of each to take so that `room` is as full as it can be, the widest first.
fn fill(tenants: &[Tenant], room: u64, work: &mut usize) -> Vec<u64> {
    *work += 50 + 10 * tenants.len();
    let mut free = room;
    let greedy = tenants.iter().map(|tenant| {
        let taken = tenant.replicas.min(free / tenant.devices);
        free -= taken * tenant.devices;
        taken
    });
    let greedy: Vec<u64> = greedy.collect();
    if free == 0 || room - free == load(tenants) {
        return greedy;
    }
    // fewest[i][n]: the fewest of tenant i with which it and those after it come to exactly n GPUs.
    let sums = room as usize + 1;
    *work += 3 * tenants.len() * sums;
    let mut fewest = vec![None; (tenants.len() + 1) * sums];
    fewest[tenants.len() * sums] = Some(0);
    for (index, tenant) in tenants.iter().enumerate().rev() {
        for sum in 0..sums {
            let one_more =
                sum.checked_sub(tenant.devices as usize).and_then(|less| fewest[index * sums + less]);
            fewest[index * sums + sum] = fewest[(index + 1) * sums + sum]
                .map(|_| 0)
                .or(one_more.map(|n| n + 1).filter(|&n| n <= tenant.replicas));
        }
    }
    let mut sum = (0..sums).rfind(|&sum| fewest[sum].is_some()).unwrap_or(0) as u64;
    let take = |(index, tenant): (usize, &Tenant)| {
        let completes = |n: &u64| fewest[(index + 1) * sums + (sum - n * tenant.devices) as usize].is_some();
        let taken = (0..=tenant.replicas.min(sum / tenant.devices)).rfind(completes).unwrap_or(0);
        sum -= taken * tenant.devices;
        taken
    };
    tenants.iter().enumerate().map(take).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::random::tests::seeded;

    fn tenants(shapes: &[(u64, u64)]) -> Vec<Tenant> {
        shapes
            .iter()
            .enumerate()
            .map(|(stage, &(devices, replicas))| Tenant { stage, devices, replicas })
            .collect()
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn every_replica_has_a_place(size in 1..13_u64, shapes in prop::collection::vec((1..13_u64, 1..30_u64), 1..7)) {
            let shapes: Vec<_> = shapes.iter().map(|&(width, n)| (if width > size { 2 * size } else { width }, n)).collect();
            let mut gpus = vec![0; shapes.len()];
            for servers in pack(tenants(&shapes), size, &mut 0) {
                prop_assert!(load(&servers.holds) <= size || servers.holds.len() == 1);
                for tenant in servers.holds {
                    gpus[tenant.stage] += servers.count * tenant.replicas * tenant.devices.min(size);
                }
            }
            prop_assert_eq!(gpus, shapes.iter().map(|(width, n)| width * n).collect::<Vec<_>>());
        }

        #[test]
        fn powers_of_two_leave_no_gaps(shapes in prop::collection::vec((0..5_u32, 1..30_u64), 1..7)) {
            let all = tenants(&shapes.iter().map(|&(power, n)| (1 << power, n)).collect::<Vec<_>>());
            prop_assert_eq!(reach(&pack(all.clone(), 8, &mut 0), 8), load(&all));
        }
    }

    #[test]
    fn it_fills_servers_that_first_fit_would_not() {
        assert_eq!(count(&pack(tenants(&[(4, 1), (3, 2), (2, 3)]), 8, &mut 0)), 2);
        assert_eq!(reach(&pack(tenants(&[(5, 3)]), 8, &mut 0), 8), 21);
    }
}
