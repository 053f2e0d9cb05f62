//! What becomes of a layout that no bound has ruled out.

use std::cmp::Reverse;

use crate::cancel::Cancelled;
use crate::search_budget::SearchBudget;
use crate::training::cost::block::BlockCosts;
use crate::training::cost::replicas::Replicas;
use crate::training::estimate::LayoutCost;
use crate::training::pipeline::balance::{Balancer, Found, Freedom, Recomputed, Shares};
use crate::training::pipeline::hardware::StageHardware;
use crate::training::pipeline::layer_split::LayerSplit;
use crate::training::pipeline::stages::Stages;
use crate::training::search::balancing::Hope;
use crate::training::search::goals::Goal;
use crate::training::spec::constraints::RecomputeCounts;
use crate::training::spec::job::Job;
use crate::training::spec::layout::Degrees;

use super::Walk;

const MOST_WAITING: usize = 1 << 14;

/// One layout, with its layers where they usually lie.
pub struct Leaf<'a> {
    pub degrees: Degrees,
    pub parts: &'a BlockCosts,
    pub baseline: &'a LayerSplit,
    pub stages: &'a Stages<'a>,
    pub replicas: Replicas<'a>,
}

impl<'a> Leaf<'a> {
    fn balancer(&self, job: &'a Job, freedom: Freedom) -> Balancer<'a> {
        Balancer::new(
            job,
            StageHardware::alike(job, self.parts, &self.replicas),
            self.degrees,
            freedom,
            self.baseline,
        )
    }
}

impl<G: Goal> Walk<'_, G> {
    /// Offers the layout with its layers where they usually lie. Returns whether it fits so.
    pub(super) fn as_default(&mut self, leaf: &Leaf, most_s: f64) -> bool {
        let &Leaf { degrees, stages, .. } = leaf;
        let Some(peak_bytes) = stages.peak_within(&leaf.replicas.sharding(), self.goal.most_bytes()) else {
            return false;
        };
        if !G::TIMED {
            self.goal.offer(Found { step_s: 0.0, peak_bytes, degrees, layer_split: leaf.baseline.clone() });
            return true;
        }
        let least_s = stages.timing(&leaf.replicas).least_s();
        if least_s <= most_s {
            self.shortlist.push((least_s.to_bits(), peak_bytes, degrees));
        }
        true
    }

    /// The slowest forecast that is worth trying.
    pub(super) fn hoped_most_s(&self, degrees: &Degrees) -> f64 {
        if self.balancing.takes_any() {
            f64::INFINITY
        } else {
            self.goal.most_s_for(degrees) * self.choices.effort.margin()
        }
    }

    /// Hands the layout over for balancing, if its forecast is good enough. Returns whether it is forecast to fit.
    pub(super) fn hope(&mut self, leaf: &Leaf) -> bool {
        let (job, split_options, degrees) = (self.job, &self.choices.split_options, leaf.degrees);
        let (stated, most_s) = (job.constraints.recompute_counts, self.hoped_most_s(&degrees));
        let freedom = split_options.freedom(job, &degrees, stated);
        let wished = split_options.freedom(job, &degrees, RecomputeCounts::PerVirtualStage);
        let wished = wished.filter(|wished| {
            wished.policy == Recomputed::PerVirtualStage && stated != RecomputeCounts::PerVirtualStage
        });
        let forecast =
            freedom.or(wished).and_then(|either| leaf.balancer(job, either).forecast(leaf.stages, most_s));
        let Some(forecast) = forecast else { return false };
        let most_bytes = forecast.hopeful(self.goal.most_bytes());
        let is_promising =
            |shares: &Option<Shares>| shares.as_ref().map_or(f64::INFINITY, |shares| shares.step_s) <= most_s;
        if let Some(freedom) = wished {
            // A count for each virtual stage can do all that one count can, so this may rule out the hope too.
            let shares = forecast.fastest(Recomputed::PerVirtualStage, most_bytes);
            if !is_promising(&shares) {
                return shares.is_some();
            }
            if let Some(shares) = forecast.fastest(Recomputed::PerVirtualStage, self.goal.most_bytes() as f64)
            {
                self.balancing.wish(Hope { degrees, freedom, shares: Some(shares) });
            }
        }
        let Some(freedom) = freedom else { return false };
        let shares = forecast.fastest(freedom.policy, most_bytes);
        let may_fit = shares.is_some();
        if is_promising(&shares) {
            self.balancing.hope(Hope { degrees, freedom, shares });
        }
        may_fit
    }

    /// Offers the layout with the layer split that needs least memory. Returns whether it fits so.
    pub(super) fn leanest(&mut self, leaf: &Leaf) -> bool {
        let freedom = self.choices.split_options.freedom(self.job, &leaf.degrees, RecomputeCounts::AllOrNone);
        let Some(freedom) = freedom else { return false };
        let (balancer, most_bytes) = (leaf.balancer(self.job, freedom), self.goal.most_bytes());
        let forecast = balancer.forecast(leaf.stages, f64::INFINITY);
        self.work += 1;
        let Some(forecast) = forecast.filter(|forecast| forecast.leanest().0 <= forecast.hopeful(most_bytes))
        else {
            return false;
        };
        self.work += 50;
        let (peak_bytes, layer_split) = balancer.leanest(&forecast, &mut SearchBudget::new(0, self.cancel));
        if peak_bytes <= most_bytes {
            self.goal.offer(Found { step_s: 0.0, peak_bytes, degrees: leaf.degrees, layer_split });
        }
        peak_bytes <= most_bytes
    }

    /// Places the hopes, and runs the schedules of the `most` promising layouts that wait. The rest wait on, since a
    /// later and better layout will rule most of them out.
    pub fn settle(&mut self, most: usize) -> Result<(), Cancelled> {
        self.balancing.place_the_best(&mut self.goal)?;
        self.waiting.extend(self.shortlist.drain(..).map(Reverse));
        for _ in 0..most.max(self.waiting.len().saturating_sub(MOST_WAITING)) {
            let Some(Reverse(next @ (least_bits, peak_bytes, degrees))) = self.waiting.pop() else { break };
            self.cancel.check()?;
            // A second walk meets the layouts of the first again.
            if f64::from_bits(least_bits) <= self.goal.most_s_for(&degrees) && self.timed.insert(next) {
                let baseline = self.choices.split_options.baseline(self.job, &degrees);
                let LayoutCost { step_s, layer_split, .. } = LayoutCost::placed(self.job, &degrees, baseline);
                self.goal.offer(Found { step_s, peak_bytes, degrees, layer_split });
            }
        }
        Ok(())
    }
}
