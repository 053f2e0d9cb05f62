//! What a user has said about where the layers go, and what that leaves to the balancer.

use serde::Deserialize;

use crate::training::balance::{Freedom, Redo};
use crate::training::job::Job;
use crate::training::layout::{Degrees, Recompute, SlotCounts};
use crate::training::offsets::Tuned;
use crate::training::placement::{GivenCounts, Placement};
use crate::training::rules::{RecomputeCounts, StageSplit};

/// By default nothing is balanced: the layers lie as the framework would put them, and all or none are recomputed.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Placing {
    /// Matrices for one shape of pipeline.
    #[serde(flatten)]
    pub counts: GivenCounts,
    /// A placement to adapt to every shape.
    pub kept: Option<Tuned>,
    /// Whether the balancer may move layers that neither of those has placed.
    pub balanced: bool,
    /// Full recomputation is of so many first layers in every slot.
    pub recompute_layers: Option<u64>,
    /// Or else, whether the balancer may spare layers from it.
    pub recompute_some: bool,
}

impl Placing {
    /// The placement that a layout has before it is balanced.
    pub(super) fn usual(&self, job: &Job, pp: u64, vpp: u64) -> Placement {
        let Some(kept) = &self.kept else {
            return self.with_count(job, Placement::new(job, pp, vpp, &self.counts));
        };
        let Tuned { layer_counts, recompute_counts } = kept.adapted(pp, vpp);
        let recompute_counts = recompute_counts.and_then(|wanted| statable(job, wanted, &layer_counts));
        let counts = GivenCounts { layer_counts: Some(layer_counts), recompute_counts };
        self.with_count(job, Placement::new(job, pp, vpp, &counts))
    }

    fn with_count(&self, job: &Job, placement: Placement) -> Placement {
        let Some(most) = self.recompute_layers else { return placement };
        Placement::recomputing_first(job, placement.stages(), placement.counts().to_vec(), most)
    }

    /// Whether the user has placed the layers for this very shape.
    pub(super) fn places(&self, degrees: &Degrees) -> bool {
        let shape = |rows: &SlotCounts| (rows[0].len() as u64, rows.len() as u64);
        self.counts.layer_counts.is_some()
            || self.kept.as_ref().is_some_and(|kept| shape(&kept.layer_counts) == (degrees.pp, degrees.vpp))
    }

    /// Whether every stage gets its even share of the layers.
    pub(super) fn is_even(&self, job: &Job) -> bool {
        let is_placed = self.kept.is_some() || self.counts.layer_counts.is_some();
        !self.balanced && !is_placed && job.rules.stage_split != StageSplit::BySize
    }

    fn states_recompute_counts(&self) -> bool {
        self.counts.recompute_counts.is_some()
            || self.kept.as_ref().is_some_and(|kept| kept.recompute_counts.is_some())
    }

    /// Whether full recomputation may apply to only some of the layers.
    pub(super) fn spares_layers(&self) -> bool {
        self.recompute_some || self.usually_spares_layers()
    }

    /// Whether it does so even before balancing.
    pub(super) fn usually_spares_layers(&self) -> bool {
        self.recompute_layers.is_some() || self.states_recompute_counts()
    }

    /// What may be changed in a layout, under a framework that states recomputation this finely. `None` if nothing.
    pub(super) fn freedom(&self, job: &Job, degrees: &Degrees, finely: RecomputeCounts) -> Option<Freedom> {
        if self.states_recompute_counts() {
            return None;
        }
        let placed = self.kept.is_some() || self.counts.layer_counts.is_some();
        let moves_layers =
            self.balanced && !placed && degrees.pp > 1 && job.rules.stage_split != StageSplit::BySize;
        let redo = match (self.recompute_layers, finely) {
            _ if degrees.recompute != Recompute::Full => Redo::ALL,
            (Some(count), _) => Redo::First(count),
            (None, RecomputeCounts::OneCount) if self.recompute_some => Redo::BestCount,
            (None, RecomputeCounts::PerSlot) if self.recompute_some => Redo::PerSlot,
            (None, _) => Redo::ALL,
        };
        (moves_layers || !matches!(redo, Redo::First(_))).then_some(Freedom { moves_layers, redo })
    }
}

/// The least recomputation that the framework can state and that covers what is `wanted`. `None` is all layers.
fn statable(job: &Job, wanted: SlotCounts, layers: &SlotCounts) -> Option<SlotCounts> {
    let most = wanted.iter().flatten().copied().max().unwrap_or(0);
    match job.rules.recompute_counts {
        RecomputeCounts::PerSlot => Some(wanted),
        RecomputeCounts::OneCount => {
            Some(layers.iter().map(|row| row.iter().map(|&count| count.min(most)).collect()).collect())
        }
        RecomputeCounts::AllOrNone => None,
    }
}
