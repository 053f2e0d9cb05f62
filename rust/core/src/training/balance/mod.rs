//! The layers and recomputed layers of each slot that make one layout's step shortest, within memory.
//!
//! There are three methods, each slower and better than the one before. A [`Forecast`] shares the layers among whole
//! stages. A descent moves them between slots, led by the schedule's critical paths. Branch and bound then settles
//! the optimum, where that takes little work. Whatever they return was priced by the same [`Stages`] as an estimate.

mod deal;
mod descent;
mod exact;
mod forecast;
mod relief;
#[cfg(test)]
mod tests;

use self::deal::Deal;
pub use self::forecast::{Forecast, Shares, glance_s, hoped_s};
use super::cost::part::Part;
use super::job::Job;
use super::layout::{Degrees, Recompute};
use super::placement::{Placement, boundaries};
use super::stages::Stages;
use super::team::Hosts;
use crate::work::Work;

/// Which layers are recomputed, if the layout recomputes in full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Redo {
    /// So many first layers of every slot.
    First(u64),
    /// The same, with the number that is best.
    BestCount,
    /// As few as each stage needs.
    PerSlot,
}

impl Redo {
    pub const ALL: Self = Self::First(u64::MAX);
}

/// What the balancer may change.
#[derive(Clone, Copy, Debug)]
pub struct Freedom {
    pub moves_layers: bool,
    pub redo: Redo,
}

/// A layout that fits, with its placement and its figures.
#[derive(Clone, Debug)]
pub struct Found {
    pub step_s: f64,
    pub peak_bytes: u64,
    pub degrees: Degrees,
    pub placement: Placement,
}

impl Found {
    /// Sorts the faster first, and of equals the smaller.
    pub fn key(&self) -> (u64, u64, Degrees) {
        (self.step_s.to_bits(), self.peak_bytes, self.degrees)
    }
}

/// One layout whose placement is open.
pub struct Balancer<'a> {
    job: &'a Job,
    hosts: Hosts<'a>,
    degrees: Degrees,
    freedom: Freedom,
    /// The placement to start from, which has the layers where they stay if they may not move.
    usual: &'a Placement,
    stages: usize,
}

impl<'a> Balancer<'a> {
    pub fn new(
        job: &'a Job,
        hosts: Hosts<'a>,
        degrees: Degrees,
        freedom: Freedom,
        usual: &'a Placement,
    ) -> Self {
        Self { job, hosts, degrees, freedom, usual, stages: degrees.pp as usize }
    }

    /// The forecast from `stages`, which are those of the usual placement, unless it is slower than `most_s` even with
    /// memory to spare.
    pub fn forecast(&self, stages: &Stages, most_s: f64) -> Option<Forecast> {
        Forecast::new(self, stages, most_s)
    }

    /// A placement with about these shares, if one is found that fits.
    pub fn place(&self, shares: &Shares, work: &mut Work) -> Option<Found> {
        self.place_by(shares, if self.degrees.vpp > 2 { Deal::Tapered(0) } else { Deal::Level }, work)
    }

    fn place_by(&self, shares: &Shares, deal: Deal, work: &mut Work) -> Option<Found> {
        // The forecast may have been short of a little recomputation.
        let more = match (self.freedom.redo, shares.redo) {
            (Redo::BestCount, Redo::First(count)) => count + 1..count + 4,
            _ => 0..0,
        };
        [shares.redo].into_iter().chain(more.map(Redo::First)).find_map(|redo| {
            let (peak_bytes, placement) =
                self.relieved(self.dealt(&shares.layers, deal), redo, self.job.gpu.memory_bytes, work);
            (peak_bytes <= self.job.gpu.memory_bytes).then(|| {
                let stages = self.priced(&placement, work);
                let step_s = self.hosts.timing(&stages).step_s();
                work.spend(2 * stages.pipeline().simulated_passes() as usize);
                Found { step_s, peak_bytes, degrees: self.degrees, placement }
            })
        })
    }

    /// The placement that needs least memory, as far as it is found, with that memory.
    pub fn leanest(&self, forecast: &Forecast, work: &mut Work) -> (u64, Placement) {
        let (peak_bytes, layers) = forecast.leanest();
        // Aiming below the forecast makes use of any chunk that holds less than the mean.
        self.relieved(self.dealt(&layers, Deal::Level), self.freedom.redo, (0.97 * peak_bytes) as u64, work)
    }

    /// The leanest placement, if it fits: for a layout whose memory is too tight for the forecast to judge.
    pub fn barely_fitting(&self, work: &mut Work) -> Option<Found> {
        let forecast = self.forecast(&self.priced(self.usual, work), f64::INFINITY)?;
        let (peak_bytes, placement) = self.leanest(&forecast, work);
        let step_s = (peak_bytes <= self.job.gpu.memory_bytes)
            .then(|| self.hosts.timing(&self.priced(&placement, work)).step_s())?;
        Some(Found { step_s, peak_bytes, degrees: self.degrees, placement })
    }

    /// The layer that most of the model is made of, in a slot: as this layout runs it, and when spared recomputation.
    fn common_layer(&self, slot: usize) -> (&Part, &Part) {
        let order = &self.job.model.layer_order;
        let layer = &self.hosts.of(slot).parts.layers[order[order.len() / 2]];
        let recompute = self.degrees.recompute;
        (&layer[recompute], &layer[if recompute == Recompute::Full { Recompute::None } else { recompute }])
    }

    /// A stage needs a layer in each slot, but for the embedding's and the loss's.
    fn fewest_layers(&self, slot: usize) -> u64 {
        u64::from(slot != 0 && slot + 1 != self.usual.slots())
    }

    fn slots_of(&self, stage: usize) -> impl DoubleEndedIterator<Item = usize> + Clone + use<> {
        (stage..self.usual.slots()).step_by(self.stages)
    }

    fn priced(&self, placement: &Placement, work: &mut Work) -> Stages<'a> {
        work.spend(800 + 8 * self.job.layers() as usize + 40 * placement.slots() + 100 * self.stages);
        self.hosts.stages(placement, &self.degrees)
    }

    /// The memory of the fullest stage, if every stage fits.
    fn fitting_bytes(&self, stages: &Stages) -> Option<u64> {
        self.hosts.peak_within(stages, self.stages, self.job.gpu.memory_bytes)
    }

    /// The placement of `counts` that recomputes as `redo` says.
    fn placement(&self, counts: Vec<u64>, redo: Redo, work: &mut Work) -> Placement {
        let recomputed = match redo {
            Redo::First(most) => return Placement::recomputing_first(self.job, self.stages, counts, most),
            Redo::BestCount => counts.clone(),
            Redo::PerSlot => self.least_recomputed(&counts, work),
        };
        Placement::of(self.job, self.stages, counts, recomputed)
    }

    /// Each stage recomputes one more layer, from its chunks in turn, until it fits.
    fn least_recomputed(&self, counts: &[u64], work: &mut Work) -> Vec<u64> {
        let mut recomputed = vec![0; counts.len()];
        let mut stages =
            self.priced(&Placement::of(self.job, self.stages, counts.to_vec(), recomputed.clone()), work);
        let firsts = boundaries(counts);
        for stage in 0..self.stages {
            while self.hosts.bytes(&stages, stage) > self.job.gpu.memory_bytes {
                let open = self.slots_of(stage).filter(|&slot| recomputed[slot] < counts[slot]);
                let Some(slot) = open.min_by_key(|&slot| recomputed[slot]) else { break };
                let layer = &self.hosts.of(stage).parts.layers
                    [self.job.model.layer_order[(firsts[slot] + recomputed[slot]) as usize]];
                let (full, spared) = (&layer[Recompute::Full], &layer[Recompute::None]);
                let (kept_bytes, working_bytes) = (full.kept_bytes - spared.kept_bytes, full.working_bytes);
                stages.add(slot, &Part { kept_bytes, working_bytes, ..Part::default() });
                recomputed[slot] += 1;
                work.spend(100);
            }
        }
        // A layout that recomputes in full has to name a layer.
        if recomputed.iter().all(|&count| count == 0) {
            recomputed[counts.iter().position(|&count| count > 0).unwrap_or(0)] = 1;
        }
        recomputed
    }
}

fn moved(counts: &[u64], giver: usize, taker: usize) -> Vec<u64> {
    let mut counts = counts.to_vec();
    counts[giver] -= 1;
    counts[taker] += 1;
    counts
}
