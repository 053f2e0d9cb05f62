//! One layer's loads, and a placement of it that keeps its GPUs' loads up to date.

use std::ops::Range;

use super::{ROUNDING, Shape, eplb};

const END: u32 = u32::MAX;

impl Shape {
    pub(super) fn gpu_slots(&self) -> usize {
        self.slots / self.gpus
    }

    pub(super) fn node_slots(&self) -> usize {
        self.slots / self.nodes
    }

    pub(super) fn node_gpus(&self) -> usize {
        self.gpus / self.nodes
    }

    pub(super) fn slots_on(&self, gpu: usize) -> Range<usize> {
        gpu * self.gpu_slots()..(gpu + 1) * self.gpu_slots()
    }

    pub(super) fn slots_in(&self, node: usize) -> Range<usize> {
        node * self.node_slots()..(node + 1) * self.node_slots()
    }

    pub(super) fn gpus_in(&self, node: usize) -> Range<usize> {
        node * self.node_gpus()..(node + 1) * self.node_gpus()
    }

    /// The most replicas of one expert on a GPU: one, unless a GPU has more slots than its node has experts.
    pub(super) fn most_alike(&self) -> usize {
        self.gpu_slots().div_ceil(self.experts / self.nodes)
    }
}

/// The loads of one layer.
pub struct Problem {
    pub shape: Shape,
    pub loads: Vec<f64>,
    /// Of a GPU.
    pub mean: f64,
    /// No placement has a busiest GPU below the mean, or below the least that the heaviest replica's can be.
    pub replica_bound: f64,
}

impl Problem {
    pub fn new(shape: Shape, loads: &[f64]) -> Self {
        // A power of two keeps every tie, and lets no square overflow or vanish.
        let exponent = libm::frexp(loads.iter().copied().fold(0.0, f64::max)).1;
        let loads: Vec<f64> = loads.iter().map(|&load| libm::scalbn(load + 0.0, -exponent)).collect();
        let mean = loads.iter().sum::<f64>() / shape.gpus as f64;
        let copies = eplb::replicate(&loads, shape.slots, usize::MAX);
        let shares = loads.iter().zip(copies).map(|(load, copies)| load / copies as f64);
        // Experts with replicas hold at most two slots for each spare one, so its GPU also has some whole experts.
        let whole = (shape.gpu_slots() - 1).saturating_sub(2 * (shape.slots - shape.experts));
        let mut lightest = loads.clone();
        lightest.select_nth_unstable_by_key(whole, |load| load.to_bits());
        lightest[..whole].sort_unstable_by_key(|load| load.to_bits());
        let crowded = shares.fold(0.0, f64::max) + lightest[..whole].iter().sum::<f64>();
        Self { shape, mean, replica_bound: crowded.max(mean), loads }
    }

    pub fn imbalance(&self, busiest: f64) -> f64 {
        if busiest > self.mean * (1.0 + ROUNDING) { busiest / self.mean - 1.0 } else { 0.0 }
    }

    /// A load as a share of the layer's.
    pub fn share_of(&self, load: f64) -> f64 {
        if load > 0.0 { load / (self.mean * self.shape.gpus as f64) } else { 0.0 }
    }

    pub fn group_loads(&self) -> Vec<f64> {
        self.loads.chunks(self.shape.experts / self.shape.groups).map(|group| group.iter().sum()).collect()
    }

    /// The experts whose group has this home.
    pub fn experts_in(&self, node: usize, homes: &[u32]) -> Vec<u32> {
        let size = self.shape.experts / self.shape.groups;
        let groups = (0..homes.len()).filter(|&group| homes[group] as usize == node);
        groups.flat_map(|group| (group * size) as u32..((group + 1) * size) as u32).collect()
    }
}

/// A placement in which every expert has a slot.
#[derive(Clone)]
pub struct Layer<'a> {
    pub problem: &'a Problem,
    pub expert_of: Vec<u32>,
    /// The load of each slot.
    pub shares: Vec<f64>,
    pub gpu_loads: Vec<f64>,
    pub copies: Vec<u32>,
    /// Each expert's slots are a linked list, so that a layer is copied without an allocation for each.
    first: Vec<u32>,
    next: Vec<u32>,
}

impl<'a> Layer<'a> {
    pub fn new(problem: &'a Problem, expert_of: Vec<u32>) -> Self {
        let shape = problem.shape;
        let (mut copies, mut first) = (vec![0; shape.experts], vec![END; shape.experts]);
        let mut next = Vec::with_capacity(shape.slots);
        for (slot, &expert) in (0..).zip(&expert_of) {
            copies[expert as usize] += 1;
            next.push(std::mem::replace(&mut first[expert as usize], slot));
        }
        let replica = |&expert: &u32| problem.loads[expert as usize] / f64::from(copies[expert as usize]);
        let shares: Vec<f64> = expert_of.iter().map(replica).collect();
        let gpu_loads = shares.chunks(shape.gpu_slots()).map(|gpu| gpu.iter().sum()).collect();
        Self { problem, expert_of, shares, gpu_loads, copies, first, next }
    }

    pub fn shape(&self) -> Shape {
        self.problem.shape
    }

    pub fn slots_of(&self, expert: u32) -> impl Iterator<Item = usize> {
        let listed = |slot: u32| (slot != END).then_some(slot as usize);
        std::iter::successors(listed(self.first[expert as usize]), move |&slot| listed(self.next[slot]))
    }

    /// The load of one of an expert's replicas, if it had `more` of them.
    pub fn share_with(&self, expert: u32, more: i32) -> f64 {
        self.problem.loads[expert as usize] / (f64::from(self.copies[expert as usize]) + f64::from(more))
    }

    /// An expert's replicas among some slots.
    pub fn count_in(&self, slots: Range<usize>, expert: u32) -> usize {
        if 4 * self.copies[expert as usize] as usize > slots.len() {
            return self.expert_of[slots].iter().filter(|&&other| other == expert).count();
        }
        self.slots_of(expert).filter(|slot| slots.contains(slot)).count()
    }

    /// Whether a GPU may take one more replica of an expert.
    pub fn admits(&self, gpu: usize, expert: u32) -> bool {
        let alike = self.count_in(self.shape().slots_on(gpu), expert);
        alike == 0 || alike < self.shape().most_alike()
    }

    /// The first of the busiest.
    pub fn busiest_of(&self, gpus: Range<usize>) -> usize {
        gpus.rev().max_by_key(|&gpu| self.gpu_loads[gpu].to_bits()).unwrap_or(0)
    }

    pub fn busiest_load(&self) -> f64 {
        self.gpu_loads.iter().copied().fold(0.0, f64::max)
    }

    pub fn imbalance(&self) -> f64 {
        self.problem.imbalance(self.busiest_load())
    }

    /// The mean load of each node's GPUs.
    pub fn node_means(&self) -> Vec<f64> {
        let gpus = self.shape().node_gpus();
        self.gpu_loads.chunks(gpus).map(|node| node.iter().sum::<f64>() / gpus as f64).collect()
    }

    pub fn swap(&mut self, one: usize, other: usize) {
        let experts = (self.expert_of[one], self.expert_of[other]);
        self.relink(one, experts.1);
        self.relink(other, experts.0);
        self.shares.swap(one, other);
        self.sum_gpu_of(one);
        self.sum_gpu_of(other);
    }

    /// Gives a slot to another expert. The one that had it keeps a slot elsewhere.
    pub fn reassign(&mut self, slot: usize, expert: u32) {
        let former = self.expert_of[slot];
        self.relink(slot, expert);
        for changed in [former, expert] {
            let (share, mut at) = (self.share_with(changed, 0), self.first[changed as usize]);
            while at != END {
                self.shares[at as usize] = share;
                self.sum_gpu_of(at as usize);
                at = self.next[at as usize];
            }
        }
    }

    fn relink(&mut self, slot: usize, expert: u32) {
        let former = std::mem::replace(&mut self.expert_of[slot], expert);
        let before = self.slots_of(former).find(|&at| self.next[at] as usize == slot);
        match before {
            Some(before) => self.next[before] = self.next[slot],
            None => self.first[former as usize] = self.next[slot],
        }
        self.next[slot] = std::mem::replace(&mut self.first[expert as usize], slot as u32);
        self.copies[former as usize] -= 1;
        self.copies[expert as usize] += 1;
    }

    /// Summed afresh, so that a load does not depend on the changes that led to it.
    fn sum_gpu_of(&mut self, slot: usize) {
        let gpu = slot / self.shape().gpu_slots();
        self.gpu_loads[gpu] = self.shares[self.shape().slots_on(gpu)].iter().sum();
    }

    /// For each group, the node that serves most of its load, or failing that has most of its slots; and the load
    /// that other nodes serve.
    fn served(&self) -> (Vec<u32>, f64) {
        let shape = self.shape();
        let group_size = (shape.experts / shape.groups) as u32;
        let (mut homes, mut most, mut away) = (vec![0; shape.groups], vec![(0.0, 0); shape.groups], 0.0);
        let mut here = most.clone();
        for node in 0..shape.nodes {
            for slot in shape.slots_in(node) {
                let (load, slots) = &mut here[(self.expert_of[slot] / group_size) as usize];
                (*load, *slots) = (*load + self.shares[slot], *slots + 1);
            }
            for (group, here) in here.iter_mut().enumerate() {
                if *here > most[group] {
                    std::mem::swap(here, &mut most[group]);
                    homes[group] = node as u32;
                }
                away += std::mem::take(here).0;
            }
        }
        (homes, away)
    }

    /// The home of each group.
    pub fn homes(&self) -> Vec<u32> {
        self.served().0
    }

    /// The home of each expert.
    pub fn home_of(&self) -> Vec<u32> {
        let size = self.shape().experts / self.shape().groups;
        self.homes().into_iter().flat_map(|home| std::iter::repeat_n(home, size)).collect()
    }

    /// The share of the load that is served away from home.
    pub fn away(&self) -> f64 {
        if self.shape().nodes == 1 { 0.0 } else { self.problem.share_of(self.served().1) }
    }

    pub fn has_equal_homes(&self) -> bool {
        let mut counts = vec![0; self.shape().nodes];
        self.homes().into_iter().for_each(|home| counts[home as usize] += 1);
        counts.iter().all(|&count| count == counts[0])
    }

    pub fn moves_from(&self, running: &Self) -> usize {
        self.expert_of.iter().zip(&running.expert_of).filter(|(new, old)| new != old).count()
    }

    /// The same experts on each GPU, with those that it has in `running` in the slots that they have there.
    pub fn keeping_slots(&self, running: &Self) -> Self {
        let mut row = self.expert_of.clone();
        let size = self.shape().gpu_slots();
        for (new, old) in row.chunks_mut(size).zip(running.expert_of.chunks(size)) {
            for slot in 0..size {
                if new[slot] != old[slot]
                    && let Some(at) = (0..size).find(|&at| new[at] == old[slot] && new[at] != old[at])
                {
                    new.swap(slot, at);
                }
            }
        }
        Self::new(self.problem, row)
    }
}
