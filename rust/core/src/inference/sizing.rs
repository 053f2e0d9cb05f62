//! The fewest replicas of one layout that serve a rate within limits on latency.
//!
//! Latency rises with the flow, so they are found by bisection on it, which stops once both ends need the same number.

use serde::{Deserialize, Serialize};

use super::estimate::Limit;
use super::queue::Latency;
use super::scheduler::{Flow, Layout, Scheduler};
use super::spec::{Replica, Role};

/// Smaller budgets starve prefill, and larger ones gain nothing.
const BATCH_TOKENS: [u64; 5] = [1024, 2048, 4096, 8192, 16384];
/// The sampler's memory for fewer sequences than this is too small to matter.
const FEWEST_SEQUENCES: u64 = 32;
/// Far above any fleet, and low enough to count in.
pub const MOST_GPUS: u64 = 1_000_000_000;

/// The most that each may be.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Limits {
    pub ttft_s: Option<f64>,
    pub ttft_p99_s: Option<f64>,
    pub tpot_s: Option<f64>,
}

/// What the replicas must do, and the batch limits that they may have. With none listed, they are chosen.
#[derive(Clone, Copy, Debug)]
pub struct Demand<'a> {
    pub request_rate: f64,
    /// The rate at which the limits must hold.
    pub peak_rate: f64,
    pub limits: Limits,
    pub max_sequences: &'a [u64],
    pub max_batch_tokens: &'a [u64],
}

/// Why a layout is no candidate, from the nearest to the farthest.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(tag = "reason", rename_all = "snake_case")]
pub enum Reason {
    /// It takes more GPUs than there are.
    Gpus {
        gpus: u64,
    },
    /// Even a lone request breaks a limit, by this ratio.
    Latency {
        limit: Limit,
        ratio: f64,
    },
    Memory {
        short_bytes: u64,
    },
}

/// So many of one replica.
#[derive(Clone, Debug)]
pub struct Fleet<'a> {
    pub scheduler: Scheduler<'a>,
    pub replicas: u64,
    /// The least flow that was found to be too much.
    beyond: Flow,
    /// Of a whole request, at the usual rate.
    latency_s: f64,
}

/// The first of those whose key is least.
pub fn least_by<T, K: PartialOrd>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> Option<T> {
    items.into_iter().reduce(|least, item| if key(&item) < key(&least) { item } else { least })
}

impl Limits {
    fn hold(&self, latency: &Latency) -> bool {
        self.tpot_s.is_none_or(|most| latency.tpot_s <= most)
            && self.ttft_s.is_none_or(|most| latency.ttft_s() <= most)
            && self.ttft_p99_s.is_none_or(|most| latency.is_p99_within(most))
    }

    /// The one that is most broken, and the figure's ratio to it.
    fn broken(&self, latency: &Latency) -> Option<(Limit, f64)> {
        if self.hold(latency) {
            return None;
        }
        let ratios = [
            self.tpot_s.map(|most| (Limit::TpotS, latency.tpot_s / most)),
            self.ttft_s.map(|most| (Limit::TtftS, latency.ttft_s() / most)),
            self.ttft_p99_s.map(|most| (Limit::TtftP99S, latency.ttft_p99_s() / most)),
        ];
        least_by(ratios.into_iter().flatten(), |ratio| -ratio.1)
    }
}

impl Reason {
    pub fn distance(&self) -> (u8, f64) {
        match *self {
            Self::Gpus { gpus } => (0, gpus as f64),
            Self::Latency { ratio, .. } => (1, ratio),
            Self::Memory { short_bytes } => (2, short_bytes as f64),
        }
    }
}

impl Fleet<'_> {
    pub fn gpus(&self) -> u64 {
        self.replicas * self.scheduler.replica.gpus()
    }

    /// Among equals, one with no pipeline comes first, since those have hardly been measured; and then the faster.
    pub fn rank(&self) -> (bool, f64) {
        (self.scheduler.replica.pp > 1, self.latency_s)
    }

    /// What one replica fewer would run into.
    pub fn limited_by(&self, demand: &Demand) -> Limit {
        let (scheduler, fewer) = (&self.scheduler, self.replicas as f64 - 1.0);
        let full = scheduler.full();
        let flow = if fewer > 0.0 { scheduler.flow_at(demand.peak_rate / fewer, &full) } else { self.beyond };
        let latency = Latency::open(scheduler, &flow, &full);
        let is_queue_for_slots = 2.0 * latency.slot_wait_s() >= latency.ttft_s();
        let limits = if is_queue_for_slots {
            Limits { ttft_s: None, ttft_p99_s: None, ..demand.limits }
        } else {
            demand.limits
        };
        limits.broken(&latency).map_or(scheduler.ceiling(), |broken| broken.0)
    }
}

impl Demand<'_> {
    /// With the best batch limits, or none if it takes more than `most` replicas.
    ///
    /// # Errors
    /// The batch limits that came nearest, if no number of replicas will do.
    pub fn fleet<'a>(
        &self,
        layout: &'a Layout,
        widths: Replica,
        most: u64,
    ) -> Result<Option<Fleet<'a>>, (Replica, Reason)> {
        let (mut fewest, mut failures, mut most) = (Vec::<Fleet>::new(), Vec::new(), most);
        let budgets = match (self.max_batch_tokens, widths.role) {
            ([], Role::Decode) => &[widths.max_sequences][..], // A token for each is all that it needs.
            ([], _) => &BATCH_TOKENS,
            (pinned, _) => pinned,
        };
        for &max_batch_tokens in budgets.iter().rev() {
            let replica = self.roomiest(layout, Replica { max_batch_tokens, ..widths });
            match self.fewest_replicas(layout, replica, most) {
                Ok(Some(fleet)) => {
                    most = fleet.replicas;
                    fewest.retain(|other| other.replicas == most);
                    fewest.push(fleet);
                }
                Ok(None) => {}
                Err(reason) => failures.push((replica, reason)),
            }
        }
        if failures.len() == budgets.len() {
            return least_by(failures, |failure| failure.1.distance()).map_or(Ok(None), Err);
        }
        for fleet in &mut fewest {
            let (ttft_s, tpot_s) =
                fleet.scheduler.means_at(self.request_rate / most as f64, &fleet.scheduler.full());
            fleet.latency_s = ttft_s + fleet.scheduler.answer * tpot_s;
        }
        Ok(least_by(fewest, Fleet::rank))
    }

    /// With the `max_sequences` that lets most requests run, given that the sampler takes its memory from the cache.
    pub fn roomiest(&self, layout: &Layout, replica: Replica) -> Replica {
        // A step needs a token for each sequence.
        let tokens = replica.max_batch_tokens.max(self.max_sequences.iter().copied().min().unwrap_or(0));
        let with =
            |most: u64| Replica { max_sequences: most.min(tokens), max_batch_tokens: tokens, ..replica };
        let pinned = self.max_sequences.iter().copied().filter(|&most| most <= tokens);
        let fewer = (0..)
            .map(|halvings| replica.max_sequences >> halvings)
            .take_while(|&most| most >= FEWEST_SEQUENCES);
        let tried = pinned.chain(fewer.filter(|_| self.max_sequences.is_empty()));
        let room = |replica: &Replica| {
            let memory = layout.memory(replica);
            (
                memory.unsafe_bytes,
                -layout.cached_requests(&memory, replica.role).floor().min(replica.max_sequences as f64),
            )
        };
        least_by(tried.map(|most| (with(most), room(&with(most)))), |own| own.1).map_or(replica, |own| own.0)
    }

    pub fn fewest_replicas<'a>(
        &self,
        layout: &'a Layout,
        replica: Replica,
        most: u64,
    ) -> Result<Option<Fleet<'a>>, Reason> {
        let short_bytes = layout.memory(&replica).unsafe_bytes;
        if short_bytes > 0 {
            return Err(Reason::Memory { short_bytes });
        } else if most == 0 {
            return Ok(None);
        }
        let scheduler = Scheduler::new(layout, replica);
        let (full, mut low) = (scheduler.full(), scheduler.flow(0.0));
        if let Some((limit, ratio)) = self.limits.broken(&Latency::open(&scheduler, &low, &full)) {
            return Err(Reason::Latency { limit, ratio });
        }
        // One more than a load that fits exactly, which would be saturated.
        let needed =
            |flow: &Flow| ((self.peak_rate / scheduler.lanes / flow.rate()) as u64).min(MOST_GPUS) + 1;
        let mut high = full;
        for _ in 0..60 {
            if needed(&low) == needed(&high) || needed(&high) > most {
                break;
            }
            let middle = scheduler.flow(f64::midpoint(low.admitted, high.admitted));
            *if self.limits.hold(&Latency::open(&scheduler, &middle, &full)) {
                &mut low
            } else {
                &mut high
            } = middle;
        }
        let replicas = needed(&low);
        Ok((replicas <= most).then_some(Fleet { scheduler, replicas, beyond: high, latency_s: 0.0 }))
    }
}
