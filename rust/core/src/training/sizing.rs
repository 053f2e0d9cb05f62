//! The best count of one type of GPU for a deadline or a budget.
//!
//! Time does not fall steadily with the count: one node more may have only poor layouts, or none. So no count is
//! passed over unless a bound shows that it cannot be the answer. The bound is that GPUs cannot share out the work for
//! less than it takes in one piece, with no traffic, waiting or recomputation. Work is limited, so a forecast picks
//! the counts to try first, and the outcome says how many were left.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::arithmetic::gcd;

const MOST_UNLIMITED_GPUS: u64 = 1 << 17;
/// More GPUs have stopped paying once they take this many times the fewest GPU hours,
const WASTEFUL: f64 = 1.5;
/// or once two doublings in a row each leave more than this share of the time.
const STALLED: f64 = 0.9;
/// What it costs to find that no layout is legal, or that none fits, as a share of a search that ranks them.
const ILLEGAL_WORK: f64 = 1.0 / 32.0;
const UNFIT_WORK: f64 = 3.0;
/// Work goes first to counts that could win if they took this share of the GPU hours of any count from half as many up.
const FORECAST_SHARE: f64 = 0.97;
/// Most odd counts have no legal layout, so a proof can get through this many for each search that is left.
const PROOF_COUNTS: f64 = 8.0;
/// So many allowed batches are all tried.
const FEW_BATCHES: usize = 4;
/// The next trials are foreseen among so many counts.
const FORESEEN: usize = 64;

/// What makes one count better than another.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Objective {
    /// In GPUs.
    Fewest,
    /// In GPU hours.
    Cheapest,
    /// In days.
    Fastest,
}

/// One type of GPU, and the goal.
#[derive(Clone, Debug, Deserialize)]
pub struct Request {
    gpus_per_node: u64,
    most_gpus: Option<u64>,
    /// The allowed global batches, ascending.
    batches: Vec<u64>,
    objective: Objective,
    most_days: Option<f64>,
    /// What the budget buys.
    most_gpu_hours: Option<f64>,
    /// The work in one piece.
    least_gpu_hours: f64,
    most_searches: f64,
}

/// What planning one count at one batch gives.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Trial {
    /// Its best layout.
    Planned(Run),
    /// Nothing fits on fewer GPUs than these, or on any number that was found.
    TooFew(Option<u64>),
    /// No layout is legal.
    Illegal,
}

/// A whole run.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Run {
    gpus: u64,
    global_batch: u64,
    days: f64,
    gpu_hours: f64,
    /// The share of the deadline or the budget that it takes, whichever is more.
    strain: f64,
}

/// The fields are documented on Python's `GpuSizing`.
#[derive(Clone, Debug, Serialize)]
pub struct Sizing {
    /// The fastest of each count that had one.
    runs: Vec<Run>,
    best: Option<Run>,
    most_gpus: u64,
    untried_counts: usize,
    promising_counts: usize,
    lower_bound: Option<f64>,
}

/// Searches until no count could be better, or the work is spent. `plan` takes counts with their batches, of which it
/// answers for the first. The others are likely to be asked for next, so it may begin on them.
///
/// # Errors
/// Those of `plan`.
pub fn size<E>(request: &Request, plan: impl FnMut(&[(u64, u64)]) -> Result<Trial, E>) -> Result<Sizing, E> {
    let most = request.most_gpus.unwrap_or(MOST_UNLIMITED_GPUS);
    let (tried, fewest_that_fit) = (HashSet::new(), BTreeMap::new());
    let mut search =
        Search { request, plan, most, work: 0.0, tried, fewest_that_fit, runs: vec![], best: None };
    let ladders = ladders(request, most);
    for ladder in &ladders {
        search.climb(ladder)?;
        if !search.runs.is_empty() || search.work_left() <= 0.0 {
            break;
        }
    }
    let mut counts = ladders.concat();
    if let Some(&largest) = request.most_gpus.and(counts.iter().max()) {
        search.attempt(largest, &[])?;
    }
    counts.retain(|&count| count <= search.most);
    search.attempt_each(&counts, Search::is_promising)?;
    counts.retain(|&count| search.may_be_better(count, 0.0));
    if counts.len() as f64 <= PROOF_COUNTS * search.work_left() {
        search.attempt_each(&counts, |search, count| search.may_be_better(count, 0.0))?;
    }
    counts.retain(|&count| search.may_be_better(count, 0.0));
    let bounds = counts.iter().map(|&count| request.objective.of(&request.ideal(count, 0.0)));
    Ok(Sizing {
        lower_bound: search.best.map(|best| bounds.fold(request.objective.of(&best), f64::min)),
        untried_counts: counts.len(),
        promising_counts: counts.iter().filter(|&&count| search.is_promising(count)).count(),
        most_gpus: search.most,
        best: search.best,
        runs: search.runs,
    })
}

/// All of a few batches. Of many, the largest that divide best among the GPUs, and among the nodes.
pub fn batches_for(gpus: u64, gpus_per_node: u64, batches: &[u64]) -> Vec<u64> {
    if batches.len() <= FEW_BATCHES {
        return batches.to_vec();
    }
    let best_for = |ranks| batches.iter().copied().max_by_key(|&batch| (gcd(batch, ranks), batch));
    let mut chosen: Vec<_> =
        [gpus, gpus / gcd(gpus, gpus_per_node)].into_iter().filter_map(best_for).collect();
    chosen.sort_unstable();
    chosen.dedup();
    chosen
}

/// Every count up to a node and every whole number of nodes, as runs of doublings, the roundest run first.
///
/// Round counts have the most layouts, so they soon give a size to beat, and the later runs fill ever finer gaps.
fn ladders(&Request { gpus_per_node: node, ref batches, .. }: &Request, most: u64) -> Vec<Vec<u64>> {
    let mut ladders = BTreeMap::<_, Vec<_>>::new();
    for count in (1..node.min(most + 1)).chain((node..=most).step_by(node as usize)) {
        let units = if count < node { count } else { count / node };
        let odd = units >> units.trailing_zeros();
        // A factor that a batch shares can go to data parallelism. Any other needs that many stages.
        let few = if batches.len() <= FEW_BATCHES { &batches[..] } else { &[] };
        let stages = few.iter().map(|&batch| odd / gcd(odd, batch)).min().unwrap_or(1);
        ladders.entry((stages, odd)).or_default().push(count);
    }
    ladders.into_values().collect()
}

impl Objective {
    fn of(self, run: &Run) -> f64 {
        match self {
            Self::Fewest => run.gpus as f64,
            Self::Cheapest => run.gpu_hours,
            Self::Fastest => run.days,
        }
    }
}

impl Request {
    /// The bound on so many GPUs, or the forecast if they take at least `gpu_hours`.
    fn ideal(&self, gpus: u64, gpu_hours: f64) -> Run {
        let gpu_hours = gpu_hours.max(self.least_gpu_hours);
        Run { gpus, global_batch: 0, days: gpu_hours / gpus as f64 / 24.0, gpu_hours, strain: 0.0 }
    }

    fn is_over_budget(&self, run: &Run) -> bool {
        self.most_gpu_hours.is_some_and(|most| run.gpu_hours > most)
    }
}

struct Search<'a, Plan> {
    request: &'a Request,
    plan: Plan,
    most: u64,
    work: f64,
    tried: HashSet<u64>,
    /// By batch.
    fewest_that_fit: BTreeMap<u64, u64>,
    runs: Vec<Run>,
    best: Option<Run>,
}

impl<E, Plan: FnMut(&[(u64, u64)]) -> Result<Trial, E>> Search<'_, Plan> {
    fn work_left(&self) -> f64 {
        self.request.most_searches - self.work
    }

    /// Tries each doubling, for the frontier. With no limit from the user, it also finds where to stop.
    fn climb(&mut self, ladder: &[u64]) -> Result<(), E> {
        let (mut stalls, mut least_days) = (0, f64::INFINITY);
        for (rung, &count) in ladder.iter().enumerate() {
            let run = self.attempt(count, &ladder[rung + 1..])?;
            if self.request.most_gpus.is_some() || self.runs.is_empty() {
                continue;
            }
            let days = run.map_or(f64::INFINITY, |run| run.days);
            stalls = if days < STALLED * least_days { 0 } else { stalls + 1 };
            least_days = least_days.min(days);
            if stalls == 2 || run.is_some_and(|run| self.is_past_use(&run)) {
                self.most = count;
                break;
            }
        }
        Ok(())
    }

    /// Whether it is wasteful, and the goal gives no reason to go on.
    fn is_past_use(&self, run: &Run) -> bool {
        let is_met = self.best.is_some() && self.request.objective != Objective::Fastest;
        run.gpu_hours > WASTEFUL * self.fewest_hours_from(0.0) && (is_met || self.request.is_over_budget(run))
    }

    fn fewest_hours_from(&self, gpus: f64) -> f64 {
        let large = self.runs.iter().filter(|run| run.gpus as f64 >= gpus);
        large.map(|run| run.gpu_hours).reduce(f64::min).unwrap_or(0.0)
    }

    fn is_promising(&self, count: u64) -> bool {
        let largest = self.runs.iter().map(|run| run.gpus).max().unwrap_or(0);
        self.may_be_better(
            count,
            FORECAST_SHARE * self.fewest_hours_from((count as f64 / 2.0).min(largest as f64)),
        )
    }

    fn may_be_better(&self, count: u64, gpu_hours: f64) -> bool {
        let (request, ideal) = (self.request, &self.request.ideal(count, gpu_hours));
        !self.tried.contains(&count)
            && request.most_days.is_none_or(|most| ideal.days <= most)
            && !request.is_over_budget(ideal)
            && self.best.is_none_or(|best| request.objective.of(ideal) <= request.objective.of(&best))
            && request.batches.iter().any(|&batch| self.may_fit(count, batch))
    }

    fn may_fit(&self, count: u64, batch: u64) -> bool {
        self.fewest_that_fit.get(&batch).is_none_or(|&fewest| count >= fewest)
    }

    /// Tries those that are wanted when their turn comes, while the work lasts.
    fn attempt_each(&mut self, counts: &[u64], is_wanted: impl Fn(&Self, u64) -> bool) -> Result<(), E> {
        for (at, &count) in counts.iter().enumerate() {
            if self.work_left() > 0.0 && is_wanted(self, count) {
                let later = counts[at + 1..].iter().take(FORESEEN).copied();
                let next: Vec<u64> = later.filter(|&count| is_wanted(self, count)).collect();
                self.attempt(count, &next)?;
            }
        }
        Ok(())
    }

    /// The batches of a count that may fit.
    fn trials(&self, count: u64) -> impl Iterator<Item = (u64, u64)> {
        let batches = batches_for(count, self.request.gpus_per_node, &self.request.batches);
        batches.into_iter().filter(move |&batch| self.may_fit(count, batch)).map(move |batch| (count, batch))
    }

    /// The fastest run on this count, over its batches. Nothing also if it was tried before.
    fn attempt(&mut self, count: u64, next: &[u64]) -> Result<Option<Run>, E> {
        if !self.tried.insert(count) {
            return Ok(None);
        }
        let mut fastest: Option<Run> = None;
        let mut trials: Vec<_> = self.trials(count).collect();
        let own = trials.len();
        trials.extend(next.iter().flat_map(|&count| self.trials(count)));
        for (at, &(_, batch)) in trials[..own].iter().enumerate() {
            self.work += match (self.plan)(&trials[at..])? {
                Trial::Planned(run) => {
                    fastest = fastest.filter(|other| other.days <= run.days).or(Some(run));
                    1.0
                }
                Trial::TooFew(fewest) => {
                    self.fewest_that_fit.insert(batch, fewest.unwrap_or(u64::MAX));
                    UNFIT_WORK
                }
                Trial::Illegal => ILLEGAL_WORK,
            };
        }
        self.runs.extend(fastest);
        let rank = |run: &Run| (self.request.objective.of(run), run.days, run.gpus, run.global_batch);
        let better =
            fastest.filter(|run| run.strain <= 1.0 && self.best.is_none_or(|best| rank(run) < rank(&best)));
        self.best = better.or(self.best);
        Ok(fastest)
    }
}
