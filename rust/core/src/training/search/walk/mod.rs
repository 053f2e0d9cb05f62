//! Branch and bound over the grid.
//!
//! The loops nest in the order in which costs become known, and each level drops a branch only on a bound
//! that holds for every layout under it:
//!
//! | Known | Time is at least | Memory is at least |
//! |---|---|---|
//! | all but the micro-batch | all work in one piece, spread evenly | |
//! | the dense parts | their work and the experts' bare arithmetic, spread evenly over the stages | |
//! | all parts | all work, spread evenly | |
//! | the mesh and sharding | | all states and one micro-batch, spread evenly; one layer's backward pass |
//! | the stages | any stage's work and its wait for the first micro-batch | exact |
//! | the data-parallel traffic | the same, with that traffic | |
//!
//! Only what survives them all has its schedule run, with the layers where they usually lie. The first four bounds
//! hold for any layer split, and a layout that passes them is also forecast, to see whether balancing could make it
//! rank.

mod leaf;

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::rc::Rc;

use self::leaf::Leaf;
use super::ROUNDING;
use super::balancing::Balancing;
use super::goals::Goal;
use super::parts::{Parts, in_one_piece};
use super::space::{Census, Choices, Mesh, Space};
use crate::cancel::{Cancel, Cancelled};
use crate::training::cost::block::{BlockCost, BlockCosts};
use crate::training::cost::layer_time::least_routed_s;
use crate::training::cost::local_shape::LocalShape;
use crate::training::cost::memory::least_bytes;
use crate::training::cost::replicas::Replicas;
use crate::training::legality;
use crate::training::pipeline::balance::{balanced_step_s, mean_fit_s};
use crate::training::pipeline::layer_split::LayerSplit;
use crate::training::pipeline::stages::Stages;
use crate::training::spec::job::Job;
use crate::training::spec::layout::{Degrees, Recompute, Schedule};

/// A longer shortlist is better sorted, but delays the bounds that it gives.
const SHORTLIST: usize = 128;
const TIMED_AT_ONCE: usize = 6;

/// So many bounds on memory take about as long as one step of [`Walk::work`].
const SHARDINGS_IN_A_STEP: u64 = 8;

/// Keeps the layer splits that are remembered to a few tens of megabytes, however deep the model.
const MOST_PLACED_LAYERS: u64 = 400_000;

/// The bits of a least time, which sort as it does, the memory and the layout.
type Listed = (u64, u64, Degrees);

/// A walk and what it has seen.
pub struct Walk<'a, G> {
    job: &'a Job,
    choices: &'a Choices,
    cancel: &'a Cancel,
    /// The layers of each kind.
    kind_counts: Vec<f64>,
    /// The sequences of the mean step.
    step_rows: f64,
    layer_splits: BTreeMap<(u64, u64, Schedule), Rc<LayerSplit>>,
    /// What [`Self::least_in_one_piece_s`] has given, which a second walk asks for again.
    in_one_piece_s: BTreeMap<[u64; 7], f64>,
    /// Layouts that fit and await their schedule: the newest, the others, and those that have had it run.
    shortlist: Vec<Listed>,
    waiting: BinaryHeap<Reverse<Listed>>,
    timed: BTreeSet<Listed>,
    /// The job without its routed experts, if it has any.
    without_experts: Option<Job>,
    pub goal: G,
    pub balancing: Balancing<'a>,
    pub census: Census,
    /// Layouts dropped for their memory. The other legal ones were dropped for their time, or kept.
    pub too_large: u128,
    /// Parts and stages estimated, as a measure of the work done.
    pub work: u64,
}

/// One way to split a column's work, whose micro-batches are tried from the smallest up.
struct Variant {
    degrees: Degrees,
    /// What [`Walk::least_in_one_piece_s`] gives: with every speedup, and with those that full recomputation leaves.
    least_s: f64,
    least_recomputing_s: Option<f64>,
    /// For each mesh and kind of recomputation, whether a smaller micro-batch was too large already.
    outgrown: Vec<[bool; 3]>,
}

impl Variant {
    fn spread(&self) -> (u64, u64) {
        (self.degrees.ep, self.degrees.expert_tp)
    }
}

/// The layouts of one mesh that share their parts.
struct Branch<'a> {
    /// The mesh's place in its column.
    at: usize,
    mesh: &'a Mesh,
    shardings: &'a [(u64, u64)],
    chunkings: &'a [(u64, Schedule)],
}

/// The whole model as one part.
struct Wholes {
    /// With nothing recomputed, and with every layer recomputed as the layout says.
    spared: BlockCost,
    recomputed: BlockCost,
    /// No more than any layer split costs, in time or in memory.
    least: BlockCost,
    /// No more than a micro-batch takes with the default layer split.
    default_s: f64,
}

impl<'a, G: Goal> Walk<'a, G> {
    /// Offers `goal` every layout that could interest it.
    pub fn run(job: &'a Job, choices: &'a Choices, goal: G, cancel: &'a Cancel) -> Result<Self, Cancelled> {
        let mut kind_counts = vec![0.0; job.model.layer_kinds.len()];
        job.model.layer_order.iter().for_each(|&kind| kind_counts[kind] += 1.0);
        let (layer_splits, census) = (BTreeMap::new(), Census::default());
        let without_experts = (G::TIMED && job.has_experts()).then(|| job.without_experts());
        let walk = Self {
            job,
            choices,
            cancel,
            kind_counts,
            step_rows: job.step_rows(),
            layer_splits,
            in_one_piece_s: BTreeMap::new(),
            shortlist: Vec::new(),
            waiting: BinaryHeap::new(),
            timed: BTreeSet::new(),
            without_experts,
            goal,
            balancing: Balancing::new(job, &choices.split_options, choices.effort, cancel),
            census,
            too_large: 0,
            work: 0,
        };
        walk.over(choices)
    }

    /// Walks again, over other `choices` with the same placing, and keeps what the goal has been offered.
    pub fn over(self, choices: &'a Choices) -> Result<Self, Cancelled> {
        let mut walk = Self { choices, census: Census::default(), too_large: 0, ..self };
        let space = Space::new(walk.job, choices);
        for column in space.columns() {
            walk.cancel.check()?;
            let mut meshes = Vec::new();
            for degrees in column {
                match space.mesh(degrees) {
                    Ok(mesh) => meshes.push(mesh),
                    Err(rule) => walk.census.refuse_mesh(rule, degrees),
                }
            }
            for mesh in &meshes {
                walk.census.add(mesh);
            }
            walk.work += meshes.iter().map(|mesh| 1 + mesh.experts.legal.len() as u64 / 2).sum::<u64>();
            walk.column(&meshes)?;
            walk.settle(TIMED_AT_ONCE)?;
            if walk.goal.is_met() {
                break;
            }
        }
        Ok(walk)
    }

    /// Meshes of equal `tp` and `cp`, which share their parts whatever their `pp` and `dp`.
    fn column(&mut self, meshes: &[Mesh]) -> Result<(), Cancelled> {
        let Some(first) = meshes.first() else { return Ok(()) };
        let sizes = union(meshes.iter().flat_map(|mesh| mesh.batches.legal.iter().map(|(size, _)| *size)));
        let spreads =
            union(meshes.iter().flat_map(|mesh| mesh.experts.legal.iter().map(|(spread, _)| *spread)));
        let mut variants = Vec::new();
        for &sequence_parallel in &first.sequence.legal {
            let dense = Degrees { sequence_parallel, ..first.degrees };
            if in_one_piece(self.job, &dense).is_none_or(|whole| self.experts_may_pay(&whole)) {
                for &(ep, expert_tp) in &spreads {
                    let degrees = Degrees { ep, expert_tp, ..dense };
                    let (least_s, outgrown) =
                        (self.least_in_one_piece_s(&degrees), vec![[false; 3]; meshes.len()]);
                    variants.push(Variant { degrees, least_s, least_recomputing_s: None, outgrown });
                }
            }
        }
        variants.sort_by_key(Variant::spread);
        let mut branches = Vec::new();
        for &micro_batch in &sizes {
            variants.retain(|variant| variant.least_s <= self.goal.most_s());
            let may_pay = [OnceCell::new(), OnceCell::new()];
            for alike in variants.chunk_by_mut(|a, b| a.spread() == b.spread()) {
                self.cancel.check()?;
                branches.clear();
                branches.extend(meshes.iter().enumerate().filter_map(|(at, mesh)| {
                    let shardings = under(&mesh.experts.legal, alike[0].spread())?;
                    Some(Branch { at, mesh, shardings, chunkings: under(&mesh.batches.legal, micro_batch)? })
                }));
                for variant in alike {
                    variant.degrees.micro_batch = micro_batch;
                    let (kinds, sequence_parallel) =
                        (&first.recompute.legal, variant.degrees.sequence_parallel);
                    let dense = Degrees { micro_batch, sequence_parallel, ..first.degrees };
                    if self.is_open(variant, kinds, &branches)
                        && *may_pay[usize::from(sequence_parallel)]
                            .get_or_init(|| self.experts_may_pay(&dense))
                    {
                        self.with_parts(variant, kinds, &branches);
                    }
                }
                if self.shortlist.len().max(self.balancing.newest()) >= SHORTLIST {
                    self.settle(TIMED_AT_ONCE)?;
                }
                if self.goal.is_met() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// The time of a step if the stages shared `micro_batch_s` of work evenly and never waited. It is the same
    /// for every mesh of a column, since more stages mean as many more micro-batches.
    fn spread_evenly_s(&self, degrees: &Degrees, micro_batch_s: f64) -> f64 {
        let replicas_and_stages = (self.job.gpus / (degrees.tp * degrees.cp)) as f64;
        self.step_rows / degrees.micro_batch as f64 / replicas_and_stages * micro_batch_s * ROUNDING
    }

    /// False if what is known of other micro-batches rules this one out, which spares estimating its parts.
    fn is_open(&mut self, variant: &mut Variant, kinds: &[Recompute], branches: &[Branch]) -> bool {
        let (degrees, mut too_large) = (variant.degrees, 0);
        for &recompute in kinds {
            for branch in branches {
                let Degrees { pp, dp, .. } = branch.mesh.degrees;
                // A step of one pass may need less memory than one of smaller micro-batches.
                let is_one_pass = pp == 1 && self.job.mean_micro_batches(&Degrees { dp, ..degrees }) <= 1.0;
                if variant.outgrown[branch.at][recompute as usize] && !is_one_pass {
                    too_large += branch.shardings.len() * branch.chunkings.len();
                } else if recompute != Recompute::Full || {
                    let least_s = || self.least_in_one_piece_s(&Degrees { recompute, ..degrees });
                    *variant.least_recomputing_s.get_or_insert_with(least_s) <= self.goal.most_s()
                } {
                    return true;
                }
            }
        }
        self.too_large += too_large as u128;
        false
    }

    /// A time that no micro-batch of these parts beats.
    fn least_in_one_piece_s(&mut self, degrees: &Degrees) -> f64 {
        let Some(whole) = in_one_piece(self.job, degrees).filter(|_| G::TIMED) else { return 0.0 };
        let Degrees { tp, cp, pp, ep, expert_tp, sequence_parallel, recompute, .. } = whole;
        let key = [tp, cp, pp, ep, expert_tp, sequence_parallel.into(), recompute as u64];
        if let Some(&known_s) = self.in_one_piece_s.get(&key) {
            return known_s;
        }
        let parts = if recompute == Recompute::Full { BlockCosts::new } else { BlockCosts::at_best };
        let time = self.whole_model(&parts(self.job, &whole), Recompute::None).time;
        let least_s = self.spread_evenly_s(&whole, time.total_s());
        self.in_one_piece_s.insert(key, least_s);
        least_s
    }

    /// False if even experts that cost only their arithmetic would be too slow, however they are spread.
    fn experts_may_pay(&self, degrees: &Degrees) -> bool {
        let Some(dense_job) = &self.without_experts else { return true };
        let dense = self.whole_model(&BlockCosts::at_best(dense_job, degrees), Recompute::None).time;
        let shape = LocalShape::new(self.job, degrees, self.job.best_speedups(degrees));
        let kinds = self.job.model.layer_kinds.iter().zip(&self.kind_counts);
        let experts_s: f64 = kinds.map(|(layer, count)| count * least_routed_s(&shape, layer)).sum();
        // The experts' work may fill the time spent waiting for the host.
        self.spread_evenly_s(degrees, dense.total_s() - dense.launch_s + experts_s) <= self.goal.most_s()
    }

    fn with_parts(&mut self, variant: &mut Variant, kinds: &[Recompute], branches: &[Branch]) {
        let degrees = &variant.degrees;
        let parts = Parts::new(self.job, degrees);
        self.work += 1;
        let spared = self.whole_model(&parts.best[0], Recompute::None);
        if self.spread_evenly_s(degrees, spared.time.total_s()) > self.goal.most_s() {
            return;
        }
        for &recompute in kinds {
            let recomputed = self.whole_model(&parts.best[0], recompute);
            let in_vain = recompute == Recompute::Selective && !recomputed.keeps_less_than(&spared);
            if G::TIMED && in_vain && kinds.contains(&Recompute::None) {
                variant
                    .outgrown
                    .iter_mut()
                    .for_each(|own| own[recompute as usize] = own[Recompute::None as usize]);
                continue; // It saves nothing, so the same layout without it fits as well, and is no slower.
            }
            let mut wholes = self.wholes(recompute, &spared, &recomputed);
            let least_s = self.spread_evenly_s(degrees, wholes.least.time.total_s());
            let known_s = variant.least_recomputing_s.filter(|_| recompute == Recompute::Full);
            if least_s.max(known_s.unwrap_or(0.0)) > self.goal.most_s() {
                continue;
            }
            if G::TIMED && recompute == Recompute::Full {
                // It takes the speedups away, whatever the pipeline.
                let own = &parts.of(self.job, &Degrees { recompute, ..*degrees })[0];
                let [spared, recomputed] =
                    [Recompute::None, recompute].map(|kind| self.whole_model(own, kind));
                wholes = self.wholes(recompute, &spared, &recomputed);
            }
            let least_s = self.spread_evenly_s(degrees, wholes.least.time.total_s());
            for branch in branches {
                let Degrees { pp, dp, .. } = branch.mesh.degrees;
                let degrees = Degrees { pp, dp, recompute, ..*degrees };
                if least_s <= self.goal.most_s() && least_s <= self.goal.most_s_for(&degrees) {
                    let may_fit = self.with_mesh(&degrees, &parts, &wholes, branch);
                    // A trainer's own loader may pad a larger micro-batch less.
                    variant.outgrown[branch.at][recompute as usize] =
                        !may_fit && self.job.runtime.packing.is_none();
                }
            }
        }
    }

    fn wholes(&self, recompute: Recompute, &spared: &BlockCost, &recomputed: &BlockCost) -> Wholes {
        // Where only some layers are recomputed, each cost is at least the less of the two.
        let least = BlockCost { time: spared.time, working_bytes: spared.working_bytes, ..recomputed };
        let (split_options, full) = (&self.choices.split_options, recompute == Recompute::Full);
        let default = if full && split_options.even_split_spares_layers() { &least } else { &recomputed };
        Wholes {
            default_s: default.time.total_s(),
            least: if full && split_options.spares_layers() { least } else { recomputed },
            spared,
            recomputed,
        }
    }

    fn whole_model(&self, parts: &BlockCosts, recompute: Recompute) -> BlockCost {
        let mut whole = parts.front[recompute];
        whole += parts.back[recompute];
        for (layer, &count) in parts.layers.iter().zip(&self.kind_counts) {
            whole += layer[recompute].times(count);
        }
        whole
    }

    /// Returns false if none of these layouts can fit.
    fn with_mesh(&mut self, degrees: &Degrees, parts: &Parts, wholes: &Wholes, branch: &Branch) -> bool {
        let (job, most_s) = (self.job, self.goal.most_s_for(degrees));
        self.work += branch.shardings.len() as u64 / SHARDINGS_IN_A_STEP;
        let sharded = branch.shardings.iter().map(|&(zero, dp_shard)| Degrees { zero, dp_shard, ..*degrees });
        let may_fit = |degrees: &Degrees| {
            least_bytes(job, &parts.best[0], &wholes.least, degrees) * ROUNDING
                <= self.goal.most_bytes() as f64
        };
        let sharded: Vec<_> = sharded
            .filter(may_fit)
            .map(|degrees| {
                (
                    degrees,
                    [1, 2].map(|vpp| self.mean_fit_s(&Degrees { vpp, ..degrees }, wholes, branch)),
                    OnceCell::new(),
                )
            })
            .collect();
        self.too_large += ((branch.shardings.len() - sharded.len()) * branch.chunkings.len()) as u128;
        if sharded.is_empty() {
            return false;
        }
        let default_s = self.spread_evenly_s(degrees, wholes.default_s);
        // Without chunks and with them.
        let may_rank = [default_s * least_bubble_factor(job, degrees) <= most_s, default_s <= most_s];
        let least_mean_fit_s = [0, 1].map(|at| sharded.iter().filter_map(|own| own.1[at]).reduce(f64::min));
        let hoped_most_s = self.hoped_most_s(degrees);
        for &(vpp, schedule) in branch.chunkings {
            let (degrees, chunked) = (Degrees { vpp, schedule, ..*degrees }, usize::from(vpp > 1));
            let has_hope = |whole_s: Option<f64>| {
                whole_s.is_some_and(|whole_s| balanced_step_s(job, &degrees, whole_s) <= hoped_most_s)
            };
            if self.cancel.check().is_err() {
                break; // The caller reports it.
            }
            let is_refused = schedule.is_v() && legality::recompute(job, &degrees).is_err();
            if is_refused || !may_rank[chunked] && !has_hope(least_mean_fit_s[chunked]) {
                continue;
            }
            if self.layer_splits.len() as u64 * job.layers() > MOST_PLACED_LAYERS {
                self.layer_splits.clear();
            }
            let place = || Rc::new(self.choices.split_options.baseline(job, &degrees));
            let baseline =
                &Rc::clone(self.layer_splits.entry((degrees.pp, vpp, schedule)).or_insert_with(place));
            let (unsharded, ungraphed) = (&parts.of(job, &degrees)[0], OnceCell::new());
            let stages = &Stages::new(job, unsharded, baseline, &degrees);
            self.work += 1;
            let as_default = may_rank[chunked] && stages.least_s() <= most_s;
            let sending_s = 2.0 * stages.send_s() * baseline.virtual_stages() as f64;
            for (sharded, mean_fit_s, replicas) in &sharded {
                let balanced = has_hope(mean_fit_s[chunked].map(|whole_s| whole_s + sending_s));
                if as_default || balanced {
                    let replicas = replicas.get_or_init(|| Replicas::new(job, sharded)).chunked(vpp);
                    let degrees = Degrees { vpp, schedule, ..*sharded };
                    // FSDP can take the CUDA graphs away.
                    let parts = if degrees.is_fsdp() { &parts.of(job, &degrees)[0] } else { unsharded };
                    let stages = if std::ptr::eq(parts, unsharded) {
                        stages
                    } else {
                        ungraphed.get_or_init(|| Stages::new(job, parts, baseline, &degrees))
                    };
                    let leaf = Leaf { degrees, parts, baseline, stages, replicas };
                    let fits = !as_default || self.as_default(&leaf, most_s);
                    let may_fit = balanced && if G::TIMED { self.hope(&leaf) } else { self.leanest(&leaf) };
                    self.too_large += u128::from(!fits && !may_fit);
                }
            }
        }
        true
    }

    /// What a micro-batch might take through the whole model, if layouts like this are worth a forecast.
    fn mean_fit_s(&self, degrees: &Degrees, wholes: &Wholes, branch: &Branch) -> Option<f64> {
        if G::TIMED && self.balancing.takes_any() {
            return Some(0.0);
        }
        // The least memory is that of the most recomputation.
        if !G::TIMED && branch.mesh.recompute.legal.iter().any(|&kind| kind > degrees.recompute) {
            return None;
        }
        // Sharding the optimizer costs no more traffic than not to, and leaves more room.
        let outdone = degrees.zero == 0 && branch.shardings.iter().any(|&(zero, _)| zero == 1);
        if outdone {
            return None;
        }
        let may_spare = degrees.recompute == Recompute::Full && self.choices.split_options.spares_layers();
        mean_fit_s(
            self.job,
            degrees,
            self.goal.most_bytes(),
            if may_spare { &wholes.spared } else { &wholes.recomputed },
            &wholes.recomputed,
        )
    }
}

/// How much longer than its work spread evenly a pipeline without chunks takes, wherever its layers are. Each stage
/// waits for one micro-batch to pass those before it, which is least when their times fall geometrically.
fn least_bubble_factor(job: &Job, degrees: &Degrees) -> f64 {
    let (stages, micro_batches) = (degrees.pp as f64, job.mean_micro_batches(degrees).ceil());
    ROUNDING * stages / micro_batches / (1.0 - libm::pow(1.0 - 1.0 / micro_batches, stages))
}

fn union<T: Ord>(values: impl Iterator<Item = T>) -> Vec<T> {
    let mut values: Vec<T> = values.collect();
    values.sort_unstable();
    values.dedup();
    values
}

/// The values that depend on `key`, on an axis that is sorted by key. `None` if there are none.
fn under<K: Ord + Copy, V>(axis: &[(K, Vec<V>)], key: K) -> Option<&[V]> {
    let index = axis.binary_search_by_key(&key, |(key, _)| *key).ok()?;
    Some(axis[index].1.as_slice()).filter(|values| !values.is_empty())
}
