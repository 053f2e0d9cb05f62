//! Which layers each virtual stage of a pipeline holds, and which of them are recomputed.

use serde::Deserialize;

use crate::training::spec::constraints::{RecomputeCounts, StageSplit};
use crate::training::spec::job::Job;
use crate::training::spec::layout::{Degrees, Layout, Recompute, StageCounts};
use crate::training::violation::Illegal;

/// The matrices that a user fixed.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct GivenCounts {
    /// Layers in each virtual stage.
    pub layer_counts: Option<StageCounts>,
    /// Fully recomputed layers in each virtual stage.
    pub recompute_counts: Option<StageCounts>,
}

/// The layers of one kind in one virtual stage, or on one stage.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    pub place: usize,
    pub kind: usize,
    pub layers: f64,
    /// Whether they are among the virtual stage's first layers, which full recomputation applies to.
    pub first: bool,
}

/// The layers of every virtual stage. They are in model order, except in a V.
#[derive(Clone, Debug)]
pub struct LayerSplit {
    stages: usize,
    counts: Vec<u64>,
    recomputable: Vec<u64>,
    pub by_virtual_stage: Vec<Share>,
    pub by_stage: Vec<Share>,
}

impl GivenCounts {
    /// The stages and chunks that the matrices imply.
    pub fn shape(&self) -> Option<(u64, u64)> {
        let matrix = self.layer_counts.as_ref().or(self.recompute_counts.as_ref())?;
        Some((matrix.first().map_or(0, Vec::len) as u64, matrix.len() as u64))
    }

    /// Whether any layer is marked for recomputation.
    pub fn recomputes(&self) -> Option<bool> {
        self.recompute_counts.as_ref().map(|matrix| matrix.iter().flatten().any(|&count| count > 0))
    }

    /// Checks the matrices against a layout, the model and the framework.
    ///
    /// # Errors
    /// Names the matrix and what is wrong with it.
    pub fn check(&self, job: &Job, degrees: &Degrees) -> Result<(), Illegal> {
        let &Degrees { pp, vpp, .. } = degrees;
        let refuse = |text: String| Err(Illegal(text));
        for (name, matrix) in
            [("layer_counts", &self.layer_counts), ("recompute_counts", &self.recompute_counts)]
        {
            if matrix
                .as_ref()
                .is_some_and(|rows| rows.len() as u64 != vpp || rows.iter().any(|row| row.len() as u64 != pp))
            {
                return refuse(format!("{name} must be [chunk][stage]: vpp={vpp} rows of pp={pp} counts"));
            }
        }
        let baseline = default_counts(job, pp, vpp);
        let counts =
            self.layer_counts.as_ref().map_or_else(|| baseline.clone(), |rows| in_model_order(rows, degrees));
        let placed: u64 = counts.iter().sum();
        if placed != job.layers() {
            return refuse(format!(
                "layer_counts places {placed} layers, but the model has {}",
                job.layers()
            ));
        }
        match job.constraints.stage_split {
            StageSplit::BySize if counts != baseline => {
                return refuse(format!(
                    "the framework splits the layers itself, as {baseline:?}; leave layer_counts out"
                ));
            }
            StageSplit::EmptyEnds if counts.iter().skip(1).rev().skip(1).any(|&count| count == 0) => {
                return refuse(
                    "layer_counts has an empty virtual stage; the framework allows that only first and last"
                        .into(),
                );
            }
            _ => {}
        }
        let Some(recomputed) = self.recompute_counts.as_ref().map(|rows| in_model_order(rows, degrees))
        else {
            return Ok(());
        };
        if let Some((wanted, held)) = recomputed.iter().zip(&counts).find(|(wanted, held)| wanted > held) {
            return refuse(format!(
                "recompute_counts asks for {wanted} layers of a virtual stage that holds {held}"
            ));
        }
        let most = recomputed.iter().copied().max().unwrap_or(0);
        if (most > 0) != (degrees.recompute == Recompute::Full) {
            let recompute = degrees.recompute.name();
            return refuse(format!(
                "recompute_counts must be above zero exactly when recompute is full, and it is {recompute}"
            ));
        }
        match job.constraints.recompute_counts {
            RecomputeCounts::AllOrNone if most > 0 && recomputed != counts => refuse(
                "the framework recomputes all layers or none, so recompute_counts cannot name some".into(),
            ),
            RecomputeCounts::OneCount
                if recomputed.iter().zip(&counts).any(|(&k, &held)| k != most.min(held)) =>
            {
                refuse(format!(
                    "the framework recomputes the same number of layers in every virtual stage, not {recomputed:?}"
                ))
            }
            _ => Ok(()),
        }
    }
}

impl LayerSplit {
    /// The given counts, which have been checked, or else the default ones.
    pub fn new(job: &Job, degrees: &Degrees, given: &GivenCounts) -> Self {
        let (stages, ordered) = (degrees.pp as usize, |rows: &StageCounts| in_model_order(rows, degrees));
        let counts =
            given.layer_counts.as_ref().map_or_else(|| default_counts(job, degrees.pp, degrees.vpp), ordered);
        if degrees.schedule.is_v() {
            return Self::in_v(job, counts);
        }
        let recomputable = given.recompute_counts.as_ref().map_or_else(|| counts.clone(), ordered);
        Self::of(job, stages, counts, recomputable)
    }

    /// From `counts` in model order, whose second half runs from the last stage back to the first.
    pub fn in_v(job: &Job, mut counts: Vec<u64>) -> Self {
        let (stages, last) = (counts.len() / 2, counts.len() - 1);
        let mut by_virtual_stage = Self::of(job, stages, counts.clone(), counts.clone()).by_virtual_stage;
        for share in by_virtual_stage.iter_mut().filter(|share| share.place >= stages) {
            share.place = stages + last - share.place;
        }
        by_virtual_stage.sort_by_key(|share| share.place);
        counts[stages..].reverse();
        Self::with_shares(stages, counts.clone(), counts, by_virtual_stage)
    }

    /// A V whose stages have about the same work. The first has both ends of the model, and the head weighs most.
    pub fn level_v(job: &Job, stages: u64) -> Self {
        let (model, last) = (&job.model, 2 * stages as usize - 1);
        let layers = model.layers().map(|layer| layer.parameters().1 as f64);
        let head = (model.vocab * model.hidden * job.layers()) as f64 / layers.sum::<f64>();
        let mut counts: Vec<u64> = (0..=last).map(|place| u64::from(place % last != 0)).collect();
        for _ in last as u64 - 1..job.layers() {
            let work = |place: usize| counts[place] as f64 + if place == last { head } else { 0.0 };
            let loads =
                |&place: &usize| ((work(place) + work(last - place)).to_bits(), work(place).to_bits());
            let lightest = (0..=last).min_by_key(loads).unwrap_or(0);
            counts[lightest] += 1;
        }
        Self::in_v(job, counts)
    }

    /// From the layers of each virtual stage, and how many of them full recomputation applies to.
    pub fn of(job: &Job, stages: usize, counts: Vec<u64>, recomputable: Vec<u64>) -> Self {
        let mut by_virtual_stage = Vec::with_capacity(2 * counts.len());
        let mut kinds = &job.model.layer_order[..];
        for (place, (&count, &recomputed)) in counts.iter().zip(&recomputable).enumerate() {
            let own = by_virtual_stage.len();
            for (layers, first) in [(count.min(recomputed), true), (count.saturating_sub(recomputed), false)]
            {
                let (held, later) = kinds.split_at(kinds.len().min(layers as usize));
                for run in held.chunk_by(usize::eq) {
                    tally(
                        &mut by_virtual_stage,
                        own,
                        Share { place, kind: run[0], layers: run.len() as f64, first },
                    );
                }
                kinds = later;
            }
        }
        Self::with_shares(stages, counts, recomputable, by_virtual_stage)
    }

    fn with_shares(
        stages: usize,
        counts: Vec<u64>,
        recomputable: Vec<u64>,
        by_virtual_stage: Vec<Share>,
    ) -> Self {
        let mut by_stage = Vec::with_capacity(2 * stages);
        // Where each virtual stage's shares start, and then their end.
        let mut starts = vec![0; counts.len() + 1];
        for share in &by_virtual_stage {
            starts[share.place + 1] += 1;
        }
        (1..starts.len()).for_each(|place| starts[place] += starts[place - 1]);
        for stage in 0..stages {
            let own = by_stage.len();
            for place in (stage..counts.len()).step_by(stages) {
                for &share in &by_virtual_stage[starts[place]..starts[place + 1]] {
                    tally(&mut by_stage, own, Share { place: stage, ..share });
                }
            }
        }
        Self { stages, counts, recomputable, by_virtual_stage, by_stage }
    }

    /// From the layers of each virtual stage, with full recomputation for up to `most` of each.
    pub fn recomputing_first(job: &Job, stages: usize, counts: Vec<u64>, most: u64) -> Self {
        let recomputable = counts.iter().map(|&count| count.min(most)).collect();
        Self::of(job, stages, counts, recomputable)
    }

    pub fn stages(&self) -> usize {
        self.stages
    }

    /// The layers of each virtual stage.
    pub fn counts(&self) -> &[u64] {
        &self.counts
    }

    /// How many of each virtual stage's first layers full recomputation applies to.
    pub fn recomputable(&self) -> &[u64] {
        &self.recomputable
    }

    /// The most that it applies to in any virtual stage.
    pub fn most_recomputable(&self) -> u64 {
        self.recomputable.iter().copied().max().unwrap_or(0)
    }

    pub fn virtual_stages(&self) -> usize {
        self.counts.len()
    }

    /// The complete layout.
    pub fn layout(&self, degrees: Degrees) -> Layout {
        let stages = self.stages as u64;
        let none = vec![0; self.virtual_stages()];
        let recomputed = if degrees.recompute == Recompute::Full { &self.recomputable } else { &none };
        Layout {
            degrees,
            layer_counts: rows(&self.counts, stages),
            recompute_counts: rows(recomputed, stages),
        }
    }
}

/// Counts in virtual stage order, as `[chunk][stage]`.
pub(in crate::training) fn rows(flat: &[u64], stages: u64) -> StageCounts {
    flat.chunks(stages as usize).map(<[u64]>::to_vec).collect()
}

fn in_model_order(rows: &StageCounts, degrees: &Degrees) -> Vec<u64> {
    let mut counts = rows.concat();
    if degrees.schedule.is_v() {
        counts[degrees.pp as usize..].reverse();
    }
    counts
}

/// The index of each virtual stage's first layer, and then the number of layers.
pub(in crate::training) fn boundaries(counts: &[u64]) -> Vec<u64> {
    let ends = counts.iter().scan(0, |passed, count| {
        *passed += count;
        Some(*passed)
    });
    std::iter::once(0).chain(ends).collect()
}

/// Adds `share` to its like among the shares from `own` on, or else to their end.
fn tally(shares: &mut Vec<Share>, own: usize, share: Share) {
    match shares[own..].iter_mut().find(|like| (like.kind, like.first) == (share.kind, share.first)) {
        Some(like) => like.layers += share.layers,
        None => shares.push(share),
    }
}

fn default_counts(job: &Job, stages: u64, chunks: u64) -> Vec<u64> {
    if job.constraints.stage_split == StageSplit::BySize && chunks == 1 {
        counts_by_size(job, stages)
    } else {
        even_counts(job.layers(), stages, chunks)
    }
}

/// As even as whole layers allow. The last stage is spared first, since it has the head; then the early ones,
/// which hold most activations. Short virtual stages share a chunk where they can, so that the stages keep in step.
pub(in crate::training) fn even_counts(layers: u64, stages: u64, chunks: u64) -> Vec<u64> {
    let virtual_stages = stages * chunks;
    let mut counts = vec![layers.div_ceil(virtual_stages); virtual_stages as usize];
    for short in 0..layers.next_multiple_of(virtual_stages) - layers {
        let (turn, place) = (short / stages, short % stages);
        let virtual_stage = if place == 0 {
            (turn + chunks - 1) % chunks * stages + stages - 1
        } else {
            turn * stages + place - 1
        };
        counts[virtual_stage as usize] -= 1;
    }
    counts
}

/// nanotron's split: a stage ends with the layer that takes it past its share of the weights, counted
/// as if attention had no shared key heads.
fn counts_by_size(job: &Job, stages: u64) -> Vec<u64> {
    let model = &job.model;
    let sizes = || {
        model.layers().map(|layer| {
            ((4 * model.hidden + 3 * layer.mlp_width) * model.hidden + layer.routed_multiplies()) as f64
        })
    };
    let share = (sizes().sum::<f64>() + (model.vocab * model.hidden) as f64) / stages as f64;
    let mut counts = vec![0; stages as usize];
    let (mut stage, mut passed) = (0, 0.0);
    for size in sizes() {
        counts[stage] += 1;
        passed += size;
        if passed > share * (stage + 1) as f64 && stage + 1 < counts.len() {
            stage += 1;
        }
    }
    counts
}

#[cfg(test)]
mod tests {
    use super::even_counts;

    #[test]
    fn even_counts_place_every_layer_and_balance_virtual_stages_and_stages() {
        for layers in 1..130 {
            for (stages, chunks) in (1..=16).flat_map(|stages| (1..=8).map(move |chunks| (stages, chunks))) {
                let counts = even_counts(layers, stages, chunks);
                let totals: Vec<u64> =
                    (0..stages as usize).map(|i| counts[i..].iter().step_by(stages as usize).sum()).collect();
                let spread = |values: &[u64]| values.iter().max().unwrap() - values.iter().min().unwrap();
                assert_eq!(counts.iter().sum::<u64>(), layers);
                assert!(spread(&counts) <= 1 && spread(&totals) <= 1, "{counts:?}");
            }
        }
    }

    #[test]
    fn the_ends_are_spared_first() {
        assert_eq!(even_counts(14, 4, 2), [1, 2, 2, 2, 2, 2, 2, 1]);
    }
}
