//! What a user has said about where the layers go, and what that leaves to the balancer.

use serde::Deserialize;

use crate::training::pipeline::balance::{Freedom, Recomputed};
use crate::training::pipeline::layer_split::{GivenCounts, LayerSplit};
use crate::training::pipeline::offsets::Tuned;
use crate::training::spec::constraints::{RecomputeCounts, StageSplit};
use crate::training::spec::job::Job;
use crate::training::spec::layout::{Degrees, Recompute, StageCounts};

/// By default nothing is balanced: the layers lie as the framework would put them, and all or none are recomputed.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct SplitOptions {
    /// Matrices for one shape of pipeline.
    #[serde(flatten)]
    pub counts: GivenCounts,
    /// A layer split to adapt to every shape.
    pub kept: Option<Tuned>,
    /// Whether the balancer may move layers that neither of those has placed.
    pub balanced: bool,
    /// Full recomputation is of so many first layers in every virtual stage.
    pub recompute_layers: Option<u64>,
    /// Or else, whether the balancer may spare layers from it.
    pub recompute_some: bool,
}

impl SplitOptions {
    /// The layer split that a layout has before it is balanced.
    pub(super) fn baseline(&self, job: &Job, degrees: &Degrees) -> LayerSplit {
        let &Degrees { pp, vpp, .. } = degrees;
        if degrees.schedule.is_v() {
            return match &self.kept {
                Some(kept) => LayerSplit::in_v(job, kept.adapted(pp, vpp).layer_counts.concat()),
                None if self.balanced && self.counts.layer_counts.is_none() => LayerSplit::level_v(job, pp),
                None => LayerSplit::new(job, degrees, &self.counts),
            };
        }
        let Some(kept) = &self.kept else {
            return self.with_count(job, LayerSplit::new(job, degrees, &self.counts));
        };
        let Tuned { layer_counts, recompute_counts } = kept.adapted(pp, vpp);
        let recompute_counts = recompute_counts.and_then(|wanted| statable(job, wanted, &layer_counts));
        let counts = GivenCounts { layer_counts: Some(layer_counts), recompute_counts };
        self.with_count(job, LayerSplit::new(job, degrees, &counts))
    }

    fn with_count(&self, job: &Job, layer_split: LayerSplit) -> LayerSplit {
        let Some(most) = self.recompute_layers else { return layer_split };
        LayerSplit::recomputing_first(job, layer_split.stages(), layer_split.counts().to_vec(), most)
    }

    /// Whether the user has placed the layers for this very shape.
    pub(super) fn places(&self, degrees: &Degrees) -> bool {
        let shape = |rows: &StageCounts| (rows[0].len() as u64, rows.len() as u64);
        self.counts.layer_counts.is_some()
            || self.kept.as_ref().is_some_and(|kept| shape(&kept.layer_counts) == (degrees.pp, degrees.vpp))
    }

    /// Whether every stage gets its even share of the layers.
    pub(super) fn is_even(&self, job: &Job) -> bool {
        let is_placed = self.kept.is_some() || self.counts.layer_counts.is_some();
        !self.balanced && !is_placed && job.constraints.stage_split != StageSplit::BySize
    }

    fn states_recompute_counts(&self) -> bool {
        self.counts.recompute_counts.is_some()
            || self.kept.as_ref().is_some_and(|kept| kept.recompute_counts.is_some())
    }

    /// Whether full recomputation may apply to only some of the layers.
    pub(super) fn spares_layers(&self) -> bool {
        self.recompute_some || self.even_split_spares_layers()
    }

    /// Whether it does so even before balancing.
    pub(super) fn even_split_spares_layers(&self) -> bool {
        self.recompute_layers.is_some() || self.states_recompute_counts()
    }

    /// What may be changed in a layout, under a framework that states recomputation this finely. `None` if nothing.
    pub(super) fn freedom(&self, job: &Job, degrees: &Degrees, finely: RecomputeCounts) -> Option<Freedom> {
        // The balancer's bounds are for pipelines that run one way.
        if self.states_recompute_counts() || degrees.schedule.is_v() {
            return None;
        }
        let placed = self.kept.is_some() || self.counts.layer_counts.is_some();
        let moves_layers =
            self.balanced && !placed && degrees.pp > 1 && job.constraints.stage_split != StageSplit::BySize;
        let policy = match (self.recompute_layers, finely) {
            _ if degrees.recompute != Recompute::Full => Recomputed::ALL,
            (Some(count), _) => Recomputed::First(count),
            (None, RecomputeCounts::OneCount) if self.recompute_some => Recomputed::BestCount,
            (None, RecomputeCounts::PerVirtualStage) if self.recompute_some => Recomputed::PerVirtualStage,
            (None, _) => Recomputed::ALL,
        };
        (moves_layers || !matches!(policy, Recomputed::First(_))).then_some(Freedom { moves_layers, policy })
    }
}

/// The least recomputation that the framework can state and that covers what is `wanted`. `None` is all layers.
fn statable(job: &Job, wanted: StageCounts, layers: &StageCounts) -> Option<StageCounts> {
    let most = wanted.iter().flatten().copied().max().unwrap_or(0);
    match job.constraints.recompute_counts {
        RecomputeCounts::PerVirtualStage => Some(wanted),
        RecomputeCounts::OneCount => {
            Some(layers.iter().map(|row| row.iter().map(|&count| count.min(most)).collect()).collect())
        }
        RecomputeCounts::AllOrNone => None,
    }
}
