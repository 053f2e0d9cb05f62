//! The grid of layouts, axis by axis, and a count of those that each rule refuses.
//!
//! The grid holds every way to factor the GPUs into a mesh. Under a mesh the other axes are independent,
//! so its layouts can be counted by multiplying, without visiting them.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::balancing::Effort;
use super::split_options::SplitOptions;
use crate::arithmetic::divisors;
use crate::training::legality::{self, END_VIRTUAL_STAGES, MOST_STAGES, Verdict};
use crate::training::spec::devices::StageDevices;
use crate::training::spec::job::Job;
use crate::training::spec::layout::{Degrees, Recompute, Schedule};
use crate::training::violation::Violation;

/// The values that a user allows for each field of [`Degrees`]; `None` allows all.
#[derive(Clone, Debug, Default, Deserialize)]
#[expect(missing_docs, reason = "documented on Degrees")]
pub struct Choices {
    pub tp: Option<Vec<u64>>,
    pub cp: Option<Vec<u64>>,
    pub pp: Option<Vec<u64>>,
    pub dp: Option<Vec<u64>>,
    pub ep: Option<Vec<u64>>,
    pub expert_tp: Option<Vec<u64>>,
    pub micro_batch: Option<Vec<u64>>,
    pub vpp: Option<Vec<u64>>,
    pub schedule: Option<Vec<Schedule>>,
    pub zero: Option<Vec<u64>>,
    pub dp_shard: Option<Vec<u64>>,
    pub sequence_parallel: Option<Vec<bool>>,
    pub recompute: Option<Vec<Recompute>>,
    pub devices: Option<StageDevices>,
    pub split_options: SplitOptions,
    pub effort: Effort,
    /// What a ranked layout must leave free of each GPU's memory.
    pub headroom_bytes: u64,
    /// The same as a share of it.
    #[serde(default)]
    pub headroom_share: f64,
    /// Whether only arrangements that use nearly all the GPUs are wanted, as a plain way to compare with.
    #[serde(default)]
    pub is_baseline: bool,
}

pub fn allows(chosen: Option<&Vec<u64>>, value: u64) -> bool {
    chosen.is_none_or(|values| values.contains(&value))
}

fn chosen_or<T: Clone>(chosen: Option<&Vec<T>>, all: impl FnOnce() -> Vec<T>) -> Vec<T> {
    chosen.cloned().unwrap_or_else(all)
}

/// How many layouts each rule refused, and the first of them.
type Refusals = Vec<(Violation, u128, Degrees)>;

/// The values of one axis that pass its rules, and the count of those that do not.
pub struct Axis<T> {
    pub legal: Vec<T>,
    refused: Refusals,
}

impl<T> Axis<T> {
    fn new() -> Self {
        Self { legal: Vec::new(), refused: Refusals::new() }
    }

    #[inline]
    fn refuse(&mut self, rule: Violation, layouts: usize, example: Degrees) {
        match self.refused.iter_mut().find(|(own, ..)| *own == rule) {
            Some((_, count, _)) => *count += layouts as u128,
            None => self.refused.push((rule, layouts as u128, example)),
        }
    }

    fn sift(values: impl IntoIterator<Item = T>, judge: impl Fn(&T) -> (Degrees, Verdict)) -> Self {
        let mut axis = Self::new();
        for value in values {
            match judge(&value) {
                (_, Ok(())) => axis.legal.push(value),
                (degrees, Err(rule)) => axis.refuse(rule, 1, degrees),
            }
        }
        axis
    }
}

/// An (`ep`, `expert_tp`), with each (`zero`, `dp_shard`) that is legal beside it.
type Spread = ((u64, u64), Vec<(u64, u64)>);
/// A `micro_batch`, with each (`vpp`, `schedule`) that is legal beside it.
type Batch = (u64, Vec<(u64, Schedule)>);

/// A mesh with its axes.
pub struct Mesh {
    pub degrees: Degrees,
    pub sequence: Axis<bool>,
    pub experts: Axis<Spread>,
    pub batches: Axis<Batch>,
    pub recompute: Axis<Recompute>,
}

/// The grid of one job.
pub struct Space<'a> {
    job: &'a Job,
    choices: &'a Choices,
    gpu_divisors: Vec<u64>,
    batch_divisors: Vec<u64>,
}

impl<'a> Space<'a> {
    pub fn new(job: &'a Job, choices: &'a Choices) -> Self {
        Self { job, choices, gpu_divisors: divisors(job.gpus), batch_divisors: divisors(job.global_batch) }
    }

    fn dividing(&self, gpus: u64) -> impl Iterator<Item = u64> {
        self.gpu_divisors.iter().copied().filter(move |&divisor| gpus.is_multiple_of(divisor))
    }

    /// Every mesh that the user allows, in columns that share their parts, narrowest first. Those have equal `tp` and
    /// `cp`, and train the same layers.
    pub fn columns(&self) -> Vec<Vec<Degrees>> {
        let (choices, gpus) = (self.choices, self.job.gpus);
        let mut columns = Vec::new();
        for width in self.dividing(gpus) {
            for (tp, cp) in self.dividing(width).map(|cp| (width / cp, cp)) {
                let meshes = self.dividing(gpus / width).map(|pp| Degrees {
                    tp,
                    cp,
                    pp,
                    dp: gpus / width / pp,
                    ..Degrees::SINGLE
                });
                if allows(choices.tp.as_ref(), tp) && allows(choices.cp.as_ref(), cp) {
                    let allowed = |mesh: &Degrees| {
                        allows(choices.pp.as_ref(), mesh.pp) && allows(choices.dp.as_ref(), mesh.dp)
                    };
                    let meshes: Vec<_> = meshes.filter(allowed).collect();
                    let alike = |a: &Degrees, b: &Degrees| self.job.mtp_layers(a) == self.job.mtp_layers(b);
                    columns.extend(meshes.chunk_by(alike).map(<[_]>::to_vec));
                }
            }
        }
        columns
    }

    /// The axes of a mesh.
    ///
    /// # Errors
    /// With the rule that refuses the mesh itself.
    pub fn mesh(&self, degrees: Degrees) -> Result<Mesh, Violation> {
        let (job, choices) = (self.job, self.choices);
        legality::mesh(job, &degrees).and(self.virtual_stages(&degrees))?;
        let judged = |degrees: Degrees, rule: fn(&Job, &Degrees) -> Verdict| (degrees, rule(job, &degrees));
        let sequence = chosen_or(choices.sequence_parallel.as_ref(), || {
            if degrees.tp > 1 { vec![true, false] } else { vec![false] }
        });
        let recompute = chosen_or(choices.recompute.as_ref(), || Recompute::ALL.to_vec());
        Ok(Mesh {
            degrees,
            sequence: Axis::sift(sequence, |&sequence_parallel| {
                judged(Degrees { sequence_parallel, ..degrees }, legality::sequence)
            }),
            experts: self.experts(degrees),
            batches: self.batches(degrees),
            recompute: Axis::sift(recompute, |&recompute| {
                judged(Degrees { recompute, ..degrees }, legality::recompute)
            }),
        })
    }

    fn virtual_stages(&self, degrees: &Degrees) -> Verdict {
        legality::virtual_stages(self.job, degrees, self.choices.split_options.places(degrees))
    }

    fn experts(&self, mesh: Degrees) -> Axis<Spread> {
        let (job, choices) = (self.job, self.choices);
        let spread = if job.has_experts() { mesh.stage_gpus() } else { 1 };
        let shardings = self.shardings(mesh);
        let mut axis = Axis::new();
        for ep in chosen_or(choices.ep.as_ref(), || self.dividing(spread).collect()) {
            let all = || match (job.constraints.free_expert_tp, spread.is_multiple_of(ep)) {
                (true, true) => self.dividing(spread / ep).collect(),
                (true, false) => vec![1],
                (false, _) => vec![legality::default_expert_tp(job, &Degrees { ep, ..mesh })],
            };
            for expert_tp in chosen_or(choices.expert_tp.as_ref(), all) {
                let degrees = Degrees { ep, expert_tp, ..mesh };
                if let Err(rule) = legality::experts(job, &degrees) {
                    axis.refuse(rule, shardings.len(), degrees);
                    continue;
                }
                let mut legal = shardings.clone();
                legal.retain(|&(zero, dp_shard)| {
                    let degrees = Degrees { zero, dp_shard, ..degrees };
                    legality::sharding(job, &degrees).map_err(|rule| axis.refuse(rule, 1, degrees)).is_ok()
                });
                axis.legal.push(((ep, expert_tp), legal));
            }
        }
        axis
    }

    /// Shard groups smaller than `dp` are tried where they save traffic with every micro-batch: from ZeRO-2 on.
    fn shardings(&self, mesh: Degrees) -> Vec<(u64, u64)> {
        let groups = |zero: u64| {
            if zero >= 2 && mesh.dp > 1 && self.job.constraints.hybrid_from_zero.is_some() {
                self.dividing(mesh.dp).skip(1).collect()
            } else {
                vec![legality::default_dp_shard(&Degrees { zero, ..mesh })]
            }
        };
        let with_groups = |zero| {
            chosen_or(self.choices.dp_shard.as_ref(), || groups(zero))
                .into_iter()
                .map(move |size| (zero, size))
        };
        chosen_or(self.choices.zero.as_ref(), || vec![0, 1, 2, 3]).into_iter().flat_map(with_groups).collect()
    }

    fn batches(&self, mesh: Degrees) -> Axis<Batch> {
        let (job, choices) = (self.job, self.choices);
        let most_chunks =
            if mesh.pp == 1 { 1 } else { ((job.layers() + END_VIRTUAL_STAGES) / mesh.pp).min(MOST_STAGES) };
        let with_schedules = |vpp| {
            chosen_or(choices.schedule.as_ref(), || vec![Schedule::baseline(vpp)])
                .into_iter()
                .map(move |schedule| (vpp, schedule))
        };
        let chunkings: Vec<_> = chosen_or(choices.vpp.as_ref(), || (1..=most_chunks).collect())
            .into_iter()
            .flat_map(with_schedules)
            .collect();
        let rows = job.global_batch / mesh.dp;
        let sizes =
            || self.batch_divisors.iter().copied().filter(|&size| rows.is_multiple_of(size)).collect();
        let mut axis = Axis::new();
        for micro_batch in chosen_or(choices.micro_batch.as_ref(), sizes) {
            let degrees = Degrees { micro_batch, ..mesh };
            if let Err(rule) = legality::batch(job, &degrees) {
                axis.refuse(rule, chunkings.len(), degrees);
                continue;
            }
            let mut legal = chunkings.clone();
            legal.retain(|&(vpp, schedule)| {
                let degrees = Degrees { vpp, schedule, ..degrees };
                self.virtual_stages(&degrees)
                    .and(legality::chunks(job, &degrees))
                    .map_err(|rule| axis.refuse(rule, 1, degrees))
                    .is_ok()
            });
            axis.legal.push((micro_batch, legal));
        }
        axis
    }
}

/// The legal layouts of a grid, and the refused ones by rule.
#[derive(Default)]
pub struct Census {
    pub legal: u128,
    /// A refused mesh counts once, since nothing under it was laid out. Any other count is of whole layouts.
    pub refusals: BTreeMap<Violation, u128>,
    /// Of the meshes with no legal layout, the one that came furthest: how many axes it passed, the rule
    /// that stopped it, and where.
    pub furthest: Option<(usize, Violation, Degrees)>,
}

impl Census {
    pub fn refuse_mesh(&mut self, rule: Violation, mesh: Degrees) {
        *self.refusals.entry(rule).or_default() += 1;
        self.stopped(0, rule, mesh);
    }

    fn stopped(&mut self, depth: usize, rule: Violation, example: Degrees) {
        if self.furthest.is_none_or(|(so_far, kept, _)| (so_far, kept) < (depth, rule)) {
            self.furthest = Some((depth, rule, example));
        }
    }

    /// Counts each layout of a mesh as legal, or against the first rule that it breaks.
    pub fn add(&mut self, mesh: &Mesh) {
        let axes = [
            (mesh.sequence.legal.len(), &mesh.sequence.refused),
            (mesh.experts.legal.iter().map(|(_, shardings)| shardings.len()).sum(), &mesh.experts.refused),
            (mesh.batches.legal.iter().map(|(_, chunkings)| chunkings.len()).sum(), &mesh.batches.refused),
            (mesh.recompute.legal.len(), &mesh.recompute.refused),
        ];
        let size = |&(legal, refused): &(usize, &Refusals)| {
            legal as u128 + refused.iter().map(|(_, count, _)| count).sum::<u128>()
        };
        let mut passed = 1;
        for (index, &(legal, refused)) in axes.iter().enumerate() {
            let later: u128 = axes[index + 1..].iter().map(size).product();
            for &(rule, count, example) in refused {
                *self.refusals.entry(rule).or_default() += passed * count * later;
                if legal == 0 && passed > 0 {
                    self.stopped(index + 1, rule, example);
                }
            }
            passed *= legal as u128;
        }
        // The one rule that reads two axes.
        let chunkings = || mesh.batches.legal.iter().flat_map(|(_, chunkings)| chunkings);
        let recomputing = mesh.recompute.legal.iter().filter(|&&kind| kind != Recompute::None);
        if let Some(&(vpp, schedule)) = chunkings().find(|(_, schedule)| schedule.is_v())
            && let Some(&recompute) = recomputing.clone().next()
        {
            let pairs = chunkings().filter(|(_, schedule)| schedule.is_v()).count() * recomputing.count();
            let refused = axes[0].0 as u128 * axes[1].0 as u128 * pairs as u128;
            *self.refusals.entry(Violation::SplitRecompute).or_default() += refused;
            if refused == passed && passed > 0 {
                let example = Degrees { vpp, schedule, recompute, ..mesh.degrees };
                self.stopped(axes.len(), Violation::SplitRecompute, example);
            }
            passed -= refused;
        }
        self.legal += passed;
    }
}
