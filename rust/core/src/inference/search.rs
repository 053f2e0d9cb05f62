//! The cheapest replicas that serve a rate within limits on latency, and the frontier of latency against cost.
//!
//! Every legal layout on every type of GPU is sized, cheapest replica first. One is dropped as soon as it would cost
//! more than the last that is ranked.

use serde::{Deserialize, Serialize};

use super::estimate::{Estimate, Limit};
use super::scheduler::{Layout, Scheduler};
use super::sizing::{Demand, Fleet, Limits, MOST_GPUS, Reason, least_by};
use super::spec::{Device, Illegal, Job, Replica, Role, has_experts};
use crate::arithmetic::divisors;
use crate::cancel::Cancel;
use crate::hardware::Gpu;
use crate::pareto::undominated;

/// The widest replica that is tried unasked: what a rack holds.
const WIDEST: u64 = 64;
const MOST_STAGES: u64 = 16;
/// The share of a limit on TTFT that the transfer and the wait for a decode worker may take.
const HANDOVER_SHARE: f64 = 0.25;
/// The frontier has fleets up to this many times the best plan's cost, each this much larger than the last.
const FRONTIER_SPAN: f64 = 4.0;
const FRONTIER_STEP: f64 = 1.15;

/// A type of GPU that can be had.
#[derive(Clone, Copy, Debug, Deserialize)]
struct Offer {
    #[serde(flatten)]
    device: Device,
    /// 1 for all, if there are no prices.
    price: f64,
    most_gpus: Option<u64>,
}

/// The allowed values of a replica's fields. Empty for those that the search chooses.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Pins {
    tp: Vec<u64>,
    pp: Vec<u64>,
    dp: Vec<u64>,
    ep: Vec<u64>,
    max_sequences: Vec<u64>,
    max_batch_tokens: Vec<u64>,
}

/// A request for a [`Plan`].
#[derive(Clone, Debug, Deserialize)]
pub struct Request {
    job: Job,
    offers: Vec<Offer>,
    request_rate: f64,
    utilization: f64,
    limits: Limits,
    pins: Pins,
    /// Whether the engine lets `ep` lie between 1 and all of a stage's GPUs.
    any_ep: bool,
    /// If the checkpoint may have a scale for each block of a matrix, the narrowest block that the engine can cut from
    /// an MLP, and from an expert.
    blocks: Option<(u64, u64)>,
    disaggregate: bool,
    top: usize,
}

/// Replicas that share a load equally.
#[derive(Clone, Copy, Debug, Serialize)]
struct Pool {
    replicas: u64,
    limited_by: Limit,
    /// At their share of the rate.
    estimate: Estimate,
}

/// A way to serve the rate.
#[derive(Clone, Copy, Debug, Serialize)]
struct Candidate {
    offer: usize,
    #[serde(flatten)]
    pool: Pool,
    prefill: Option<Pool>,
}

/// A fleet that no cheaper one beats on latency, whatever the limits.
#[derive(Clone, Copy, Debug, Serialize)]
struct Point {
    offer: usize,
    replica: Replica,
    replicas: u64,
    ttft_s: f64,
    tpot_s: f64,
    latency_s: f64,
}

/// A layout that cannot serve the rate.
#[derive(Clone, Copy, Debug, Serialize)]
struct Rejection {
    offer: usize,
    replica: Replica,
    #[serde(flatten)]
    reason: Reason,
}

/// What a search found.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Plan {
    /// The best for each layout, cheapest first.
    candidates: Vec<Candidate>,
    /// The least `tp` that fits on the best one's GPU, with default flags, if it can meet the limits.
    baseline: Option<Candidate>,
    baseline_tp: Option<u64>,
    frontier: Vec<Point>,
    searched: usize,
    /// Nearest first.
    rejected: Vec<Rejection>,
    /// With a lone request, on the first of those.
    nearest: Option<Estimate>,
}

/// Some widths on a type of GPU, with the engine's default batch limits.
struct Choice<'a> {
    offer: usize,
    widths: Replica,
    layout: Layout<'a>,
}

fn sort_by<T, K: PartialOrd>(items: &mut [T], key: impl Fn(&T) -> K) {
    items.sort_by(|a, b| key(a).partial_cmp(&key(b)).unwrap_or(std::cmp::Ordering::Equal));
}

fn pinned(pins: &[u64], otherwise: impl FnOnce() -> Vec<u64>) -> Vec<u64> {
    if pins.is_empty() { otherwise() } else { pins.to_vec() }
}

fn powers_of_two(most: u64) -> Vec<u64> {
    (0..=most.max(1).ilog2()).map(|power| 1 << power).collect()
}

impl Pool {
    fn new(fleet: &Fleet, demand: &Demand) -> Self {
        let estimate = fleet.scheduler.at_rate(demand.request_rate / fleet.replicas as f64);
        Self { replicas: fleet.replicas, limited_by: fleet.limited_by(demand), estimate }
    }

    fn gpus(&self) -> u64 {
        self.replicas * self.estimate.replica.gpus()
    }
}

impl Candidate {
    fn gpus(&self) -> u64 {
        self.pool.gpus() + self.prefill.map_or(0, |pool| pool.gpus())
    }
}

impl Request {
    /// Whether it has so few GPUs and pins that it takes well under a second.
    pub fn is_brief(&self) -> bool {
        let Pins { tp, pp, dp, ep, max_sequences, max_batch_tokens } = &self.pins;
        let pinned = [tp, pp, dp, ep, max_sequences, max_batch_tokens].map(|values| values.len().max(1));
        self.offers.len() * pinned.iter().product::<usize>() <= 8
    }

    /// Once cancelled, it gives what it has found so far.
    ///
    /// # Errors
    /// If no layout that the pins allow divides the model.
    pub fn plan(&self, cancel: &Cancel) -> Result<Plan, Illegal> {
        let (choices, demand) = (self.choices()?, self.demand());
        let mut plan = Plan { searched: choices.len(), ..Plan::default() };
        let mut ranked = Vec::<(f64, &Choice, Fleet)>::new();
        let remaining = || choices.iter().take_while(|_| cancel.check().is_ok());
        for choice in remaining() {
            let &Choice { offer, widths, ref layout } = choice;
            let dearest = ranked.get(self.top - 1).map_or(f64::INFINITY, |last| last.0);
            let most = (dearest / self.cost(offer, widths.gpus()) * (1.0 + 1e-6)) as u64;
            match demand.fleet(layout, widths, most) {
                Ok(None) => {}
                Ok(Some(fleet)) if self.has_room(offer, fleet.gpus()) => {
                    ranked.push((self.cost(offer, fleet.gpus()), choice, fleet));
                    sort_by(&mut ranked, |(cost, _, fleet)| (*cost, fleet.rank()));
                    ranked.truncate(self.top);
                }
                Ok(Some(fleet)) => {
                    let reason = Reason::Gpus { gpus: fleet.gpus() };
                    plan.rejected.push(Rejection { offer, replica: fleet.scheduler.replica, reason });
                }
                Err((replica, reason)) => plan.rejected.push(Rejection { offer, replica, reason }),
            }
        }
        sort_by(&mut plan.rejected, |rejection| rejection.reason.distance());
        for (_, choice, fleet) in &ranked {
            plan.candidates.push(Candidate {
                offer: choice.offer,
                pool: Pool::new(fleet, &demand),
                prefill: None,
            });
        }
        if self.disaggregate {
            plan.candidates
                .extend((0..self.offers.len()).filter_map(|offer| self.split(offer, &remaining())));
            sort_by(&mut plan.candidates, |candidate| self.cost(candidate.offer, candidate.gpus()));
            plan.candidates.truncate(self.top);
        }
        if let Some(&best) = plan.candidates.first() {
            (plan.baseline_tp, plan.baseline) = self.baseline(best.offer);
            let dearest = FRONTIER_SPAN * self.cost(best.offer, best.gpus());
            let sized = ranked.iter().map(|(_, choice, fleet)| (*choice, fleet.scheduler.replica));
            let others = remaining().map(|choice| {
                let max_batch_tokens =
                    self.pins.max_batch_tokens.last().copied().unwrap_or(choice.widths.max_batch_tokens);
                (choice, demand.roomiest(&choice.layout, Replica { max_batch_tokens, ..choice.widths }))
            });
            plan.frontier = self.frontier(sized.chain(others), dearest);
        } else if let Some(&Rejection { offer, replica, .. }) = plan.rejected.first() {
            let layout = Layout::new(&self.job, &self.offers[offer].device.gpu, replica);
            plan.nearest = Some(Scheduler::new(&layout, replica).with_clients(1.0));
        }
        Ok(plan)
    }

    fn demand(&self) -> Demand<'_> {
        Demand {
            request_rate: self.request_rate,
            peak_rate: self.request_rate / self.utilization,
            limits: self.limits,
            max_sequences: &self.pins.max_sequences,
            max_batch_tokens: &self.pins.max_batch_tokens,
        }
    }

    /// Rounded, so that 3 GPUs at 0.1 tie with 1 at 0.3.
    fn cost(&self, offer: usize, gpus: u64) -> f64 {
        f64::from((self.offers[offer].price * gpus as f64) as f32)
    }

    fn has_room(&self, offer: usize, gpus: u64) -> bool {
        gpus <= self.offers[offer].most_gpus.unwrap_or(MOST_GPUS)
    }

    fn check(&self, replica: &Replica) -> Result<(), Illegal> {
        replica.check(&self.job.model)?;
        let (ep, stage) = (replica.ep, replica.tp * replica.dp);
        if self.any_ep || ep == 1 || ep == stage { Ok(()) } else { Err(Illegal::PartlySpread(ep, stage)) }
    }

    fn keeps_blocks(&self, &Replica { tp, dp, ep, .. }: &Replica) -> bool {
        let Some((of_mlp, of_expert)) = self.blocks else { return true };
        // A matrix that is not whole blocks to begin with has none.
        let keeps =
            |width: u64, slices, block| !width.is_multiple_of(of_mlp) || width.is_multiple_of(slices * block);
        self.job.model.layer_kinds.iter().all(|layer| {
            keeps(layer.mlp_width, tp, of_mlp)
                && layer.route.is_none_or(|route| keeps(route.expert_width, tp * dp / ep, of_expert))
        })
    }

    /// Cheapest replica first.
    fn choices(&self) -> Result<Vec<Choice<'_>>, Illegal> {
        let (mut choices, mut illegal) = (Vec::new(), None);
        for (offer, Offer { device, most_gpus, .. }) in self.offers.iter().enumerate() {
            for widths in self.widths(device, *most_gpus) {
                match self.check(&widths) {
                    Ok(()) => choices.push(Choice {
                        offer,
                        widths,
                        layout: Layout::new(&self.job, &device.gpu, widths),
                    }),
                    Err(fault) => illegal = illegal.or(Some(fault)),
                }
            }
        }
        // Not every checkpoint has blocks, so pins that leave nothing else are taken at their word.
        if choices.iter().any(|choice| self.keeps_blocks(&choice.widths)) {
            choices.retain(|choice| self.keeps_blocks(&choice.widths));
        }
        sort_by(&mut choices, |choice| self.cost(choice.offer, choice.widths.gpus()));
        illegal.filter(|_| choices.is_empty()).map_or(Ok(choices), Err)
    }

    /// Tensor parallelism stays on the fast links. A dense model gains nothing from `dp` that more replicas do not give.
    fn widths(&self, device: &Device, most_gpus: Option<u64>) -> Vec<Replica> {
        let (pins, is_sparse) = (&self.pins, has_experts(&self.job.model));
        let Device { max_sequences, max_batch_tokens, .. } = *device;
        let mut all = Vec::new();
        let domain = device.gpu.scale_up_domain;
        // Servers of three or six GPUs have widths of their own.
        for tp in pinned(&pins.tp, || {
            if domain > WIDEST / 2 { powers_of_two(WIDEST.min(domain)) } else { divisors(domain) }
        }) {
            for dp in pinned(&pins.dp, || powers_of_two(if is_sparse { WIDEST / tp } else { 1 })) {
                let spreads =
                    pinned(&pins.ep, || if is_sparse && tp * dp > 1 { vec![1, tp * dp] } else { vec![1] });
                let stage =
                    Replica { tp, pp: 1, dp, ep: 1, max_sequences, max_batch_tokens, role: Role::Both };
                for pp in pinned(&pins.pp, || self.depths(stage, &device.gpu, most_gpus)) {
                    all.extend(spreads.iter().map(|&ep| Replica { pp, ep, ..stage }));
                }
            }
        }
        all
    }

    /// Powers of two, and the two others that people run: the fewest stages that hold the model, and a whole cluster.
    fn depths(&self, stage: Replica, gpu: &Gpu, most_gpus: Option<u64>) -> Vec<u64> {
        let most = if stage.dp > 1 { 1 } else { MOST_STAGES.min(WIDEST / stage.tp) };
        let fills_nodes = |pp: &u64| {
            stage.tp * pp <= gpu.gpus_per_node || (stage.tp * pp).is_multiple_of(gpu.gpus_per_node)
        };
        let fits = |&pp: &u64| {
            let lightest = Replica { pp, max_sequences: 1, max_batch_tokens: 1, ..stage };
            Layout::new(&self.job, gpu, lightest).memory(&lightest).unsafe_bytes == 0
        };
        let mut depths = powers_of_two(most);
        if most > 2 {
            depths.extend((1..most).filter(fills_nodes).find(fits));
            depths.extend(
                most_gpus.map(|gpus| gpus / stage.tp).filter(|pp| (1..most).contains(pp)).filter(fills_nodes),
            );
            depths.sort_unstable();
            depths.dedup();
        }
        depths
    }

    /// The best decode workers on one type of GPU, and the best prefill workers for the time that those leave.
    fn split<'a>(
        &self,
        offer: usize,
        choices: &(impl Iterator<Item = &'a Choice<'a>> + Clone),
    ) -> Option<Candidate> {
        let best = |role, limits| {
            let (demand, mut best) = (Demand { limits, ..self.demand() }, None::<Fleet>);
            for choice in choices.clone().filter(|choice| choice.offer == offer && choice.widths.pp == 1) {
                let most = best.as_ref().map_or(u64::MAX, |best| best.gpus() / choice.widths.gpus());
                let found =
                    demand.fleet(&choice.layout, Replica { role, ..choice.widths }, most).ok().flatten();
                best = least_by(best.into_iter().chain(found), |fleet| (fleet.gpus(), fleet.rank()));
            }
            best.map(|fleet| {
                (
                    Pool::new(&fleet, &demand),
                    fleet.scheduler.at_rate(demand.peak_rate / fleet.replicas as f64),
                )
            })
        };
        let Limits { ttft_s, ttft_p99_s, tpot_s } = self.limits;
        let share = |limit: Option<f64>| limit.map(|most| HANDOVER_SHARE * most);
        let (pool, at_peak) =
            best(Role::Decode, Limits { ttft_s: share(ttft_s), ttft_p99_s: share(ttft_p99_s), tpot_s })?;
        let left = Limits {
            ttft_s: ttft_s.map(|most| most - at_peak.ttft_s),
            ttft_p99_s: ttft_p99_s.map(|most| most - at_peak.ttft_p99_s),
            tpot_s: None,
        };
        let both = Candidate { offer, pool, prefill: Some(best(Role::Prefill, left)?.0) };
        self.has_room(offer, both.gpus()).then_some(both)
    }

    fn baseline(&self, offer: usize) -> (Option<u64>, Option<Candidate>) {
        let (Device { ref gpu, max_sequences, max_batch_tokens }, demand) =
            (self.offers[offer].device, self.demand());
        let with =
            |tp| Replica { tp, pp: 1, dp: 1, ep: 1, max_sequences, max_batch_tokens, role: Role::Both };
        for replica in powers_of_two(WIDEST).into_iter().map(with).filter(|own| self.check(own).is_ok()) {
            match demand.fewest_replicas(&Layout::new(&self.job, gpu, replica), replica, MOST_GPUS) {
                Err(Reason::Memory { .. }) => {}
                found => {
                    let pool = found.ok().flatten().map(|fleet| Pool::new(&fleet, &demand));
                    return (Some(replica.tp), pool.map(|pool| Candidate { offer, pool, prefill: None }));
                }
            }
        }
        (None, None)
    }

    /// Each replica has ever larger fleets, from the smallest that keeps up with the peak until a cheaper point is as
    /// fast as its lone request.
    fn frontier<'a>(
        &self,
        replicas: impl Iterator<Item = (&'a Choice<'a>, Replica)>,
        dearest: f64,
    ) -> Vec<Point> {
        let cost = |point: &Point| self.cost(point.offer, point.replicas * point.replica.gpus());
        let mut points = Vec::<Point>::new();
        for (&Choice { offer, ref layout, .. }, replica) in replicas {
            if self.cost(offer, replica.gpus()) > dearest || layout.memory(&replica).unsafe_bytes > 0 {
                continue;
            }
            let scheduler = Scheduler::new(layout, replica);
            let full = scheduler.full();
            let point = |replicas: u64| {
                let (ttft_s, tpot_s) = scheduler.means_at(self.request_rate / replicas as f64, &full);
                Point {
                    offer,
                    replica,
                    replicas,
                    ttft_s,
                    tpot_s,
                    latency_s: ttft_s + scheduler.answer * tpot_s,
                }
            };
            let lone_s = point(u64::MAX).latency_s;
            let beaten_at =
                points.iter().filter(|other| other.latency_s <= lone_s).map(cost).fold(dearest, f64::min);
            let least =
                ((self.demand().peak_rate / (scheduler.lanes * full.rate())) as u64).min(MOST_GPUS) + 1;
            let sizes =
                std::iter::successors(Some(least), |&size| Some((FRONTIER_STEP * size as f64).ceil() as u64));
            let is_worth = |size: &u64| {
                self.has_room(offer, size * replica.gpus())
                    && self.cost(offer, size * replica.gpus()) <= beaten_at
            };
            points.extend(sizes.take_while(is_worth).map(point));
        }
        sort_by(&mut points, |point| (cost(point), point.latency_s));
        points.dedup_by(|later, first| cost(later) <= cost(first));
        let scores: Vec<f64> = points.iter().flat_map(|point| [cost(point), point.latency_s]).collect();
        points
            .into_iter()
            .zip(undominated(&scores, 2))
            .filter_map(|(point, kept)| kept.then_some(point))
            .collect()
    }
}
