//! Balancing the layouts that a walk has hopes of, most promising first.
//!
//! Every layout whose forecast could rank is given a layer split and estimated. The work that is left goes to placing
//! near misses, then to improving those that came near, and then to proving the best layer splits optimal. So a narrow
//! search of short pipelines is usually settled exactly, and a wide one spends its time at the top.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::goals::{Fastest, Goal};
use super::split_options::SplitOptions;
use crate::cancel::{Cancel, Cancelled};
use crate::parallel;
use crate::search_budget::SearchBudget;
use crate::training::pipeline::balance::{Balancer, Found, Freedom, Shares};
use crate::training::pipeline::hardware::StageHardware;
use crate::training::spec::job::Job;
use crate::training::spec::layout::Degrees;

/// How many layouts a search may have for all of them to be balanced, whatever their forecast.
const FEW_LAYOUTS: usize = 32;
const FEW_VIRTUAL_STAGES: u64 = 8;
/// How many layouts are balanced with a recompute count for each virtual stage, to say what that would gain.
const WISHES: usize = 4;
/// Less than this may be no more than the luck of a descent.
const LEAST_WISHED_GAIN: f64 = 0.002;
/// A thorough search improves so many layouts at a time for each thread.
const IMPROVED_AT_ONCE: usize = 8;
const PLACED_AT_ONCE: usize = 4;
const MOST_WAITING: usize = 1 << 14;

/// How hard to balance.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Effort {
    /// Some milliseconds.
    #[default]
    Default,
    /// Some seconds.
    Thorough,
}

impl Effort {
    /// How far a forecast may be behind the ranking for its layout to be tried.
    pub(super) fn margin(self) -> f64 {
        if self == Self::Default { 1.01 } else { 1.06 }
    }

    /// For one walk of forecasts on several types of GPU. Only a batch far too small for its GPUs uses it up, since the
    /// bound ignores the bubble and then rules out few arrangements.
    pub(super) fn forecast_work(self) -> u64 {
        if self == Self::Default { 4_000_000_000 } else { 40_000_000_000 }
    }

    /// For proving that no layout on several types of GPU is faster.
    pub(super) fn proof_work(self) -> u64 {
        if self == Self::Default { 200_000_000 } else { 5_000_000_000 }
    }

    /// For improving layer splits, and again for proving them.
    fn work(self) -> u64 {
        if self == Self::Default { 3_000_000 } else { 1_000_000_000 }
    }
}

/// A layout that balancing might bring into the ranking.
pub struct Hope {
    pub degrees: Degrees,
    pub freedom: Freedom,
    /// `None` if no shares are expected to fit.
    pub shares: Option<Shares>,
}

impl Hope {
    fn step_s(&self) -> f64 {
        self.shares.as_ref().map_or(f64::INFINITY, |shares| shares.step_s)
    }
}

pub struct Balancing<'a> {
    job: &'a Job,
    split_options: &'a SplitOptions,
    effort: Effort,
    cancel: &'a Cancel,
    /// How many layouts have been hoped for.
    seen: usize,
    /// Those that have yet to be placed.
    newest: Vec<Hope>,
    /// Those that were passed over so far.
    waiting: Vec<Hope>,
    /// Those that were placed, each with the best layer split found for it that fits.
    placed: BTreeMap<Degrees, (Freedom, Option<Found>)>,
    /// The best hopes if every virtual stage had its own recompute count.
    wishes: Vec<Hope>,
}

impl<'a> Balancing<'a> {
    pub fn new(job: &'a Job, split_options: &'a SplitOptions, effort: Effort, cancel: &'a Cancel) -> Self {
        Self {
            job,
            split_options,
            effort,
            cancel,
            newest: Vec::new(),
            waiting: Vec::new(),
            seen: 0,
            placed: BTreeMap::new(),
            wishes: Vec::new(),
        }
    }

    /// Whether there are so few layouts that none needs a forecast to be tried.
    pub fn takes_any(&self) -> bool {
        self.seen < FEW_LAYOUTS
    }

    /// A narrow search has spent almost nothing on its walk, and its user cares about those very layouts.
    fn work(&self) -> u64 {
        self.effort.work()
            * if self.placed.len() <= FEW_LAYOUTS && self.effort == Effort::Default { 10 } else { 1 }
    }

    pub fn newest(&self) -> usize {
        self.newest.len()
    }

    pub fn hope(&mut self, hope: Hope) {
        if !self.placed.contains_key(&hope.degrees) {
            self.newest.push(hope);
            self.seen += 1;
        }
    }

    pub fn wish(&mut self, wish: Hope) {
        if self.wishes.iter().all(|kept| kept.degrees != wish.degrees) {
            let at = self.wishes.partition_point(|kept| kept.step_s() <= wish.step_s());
            self.wishes.insert(at, wish);
            self.wishes.truncate(WISHES);
        }
    }

    fn with_balancer<T>(&self, degrees: Degrees, freedom: Freedom, act: impl FnOnce(&Balancer) -> T) -> T {
        let (parts, baseline) =
            (StageHardware::parts(self.job, &degrees), self.split_options.baseline(self.job, &degrees));
        act(&Balancer::new(
            self.job,
            StageHardware::new(self.job, &parts, &degrees),
            degrees,
            freedom,
            &baseline,
        ))
    }

    /// Returns whether a new layer split was found that fits.
    fn place(&mut self, hope: &Hope, goal: &mut impl Goal, work: &mut SearchBudget) -> bool {
        if self.placed.contains_key(&hope.degrees) {
            return false;
        }
        work.spend(3000);
        let place =
            |shares| self.with_balancer(hope.degrees, hope.freedom, |balancer| balancer.place(shares, work));
        let found = hope.shares.as_ref().and_then(place);
        let last_resort =
            || self.with_balancer(hope.degrees, hope.freedom, |balancer| balancer.barely_fitting(work));
        let found = found.or_else(|| self.takes_any().then(last_resort).flatten());
        let fits = found.is_some();
        self.record(hope.degrees, hope.freedom, found, goal);
        fits
    }

    fn record(&mut self, degrees: Degrees, freedom: Freedom, found: Option<Found>, goal: &mut impl Goal) {
        if let Some(found) = &found {
            goal.offer(found.clone());
        }
        self.placed.insert(degrees, (freedom, found));
    }

    /// Places the few best of the newest hopes, which gives the walk its bounds. The rest wait for the end, by when
    /// most are out of the running.
    pub fn place_the_best(&mut self, goal: &mut impl Goal) -> Result<(), Cancelled> {
        let most = if self.waiting.len() < MOST_WAITING { PLACED_AT_ONCE } else { usize::MAX };
        let newest = std::mem::take(&mut self.newest);
        self.place_in_turn(newest, most, goal, &mut SearchBudget::new(0, self.cancel))
    }

    /// Places up to `most` hopes that fit. One that is a near miss is placed only while there is `work` left.
    fn place_in_turn(
        &mut self,
        mut hopes: Vec<Hope>,
        mut most: usize,
        goal: &mut impl Goal,
        work: &mut SearchBudget,
    ) -> Result<(), Cancelled> {
        hopes.sort_by(|a, b| a.step_s().total_cmp(&b.step_s()).then(a.degrees.cmp(&b.degrees)));
        for hope in hopes {
            let (most_s, has_work) = (goal.most_s_for(&hope.degrees), work.remains()?);
            let is_near = hope.step_s() <= most_s * self.effort.margin();
            if self.takes_any() || most > 0 && hope.step_s() <= most_s {
                most -=
                    usize::from(self.place(&hope, goal, &mut SearchBudget::new(0, self.cancel))).min(most);
            } else if is_near && has_work {
                self.place(&hope, goal, work);
            } else if is_near && (hope.step_s() <= most_s || self.waiting.len() < MOST_WAITING) {
                self.waiting.push(hope);
            }
        }
        Ok(())
    }

    /// Spends the work, and returns a time that no layer split of the best layout beats, if it has a choice of them.
    pub fn finish(&mut self, goal: &mut Fastest) -> Result<Option<f64>, Cancelled> {
        let mut hopes = std::mem::take(&mut self.waiting);
        hopes.append(&mut self.newest);
        self.place_in_turn(hopes, usize::MAX, goal, &mut SearchBudget::new(self.work() / 4, self.cancel))?;
        // A layout may be ranked as it usually lies, and be better so than as it was placed.
        for ranked in goal.ranked.clone() {
            if let Some(freedom) =
                self.split_options.freedom(self.job, &ranked.degrees, self.job.constraints.recompute_counts)
            {
                self.placed.insert(ranked.degrees, (freedom, Some(ranked)));
            }
        }
        self.improve(goal)?;
        self.prove(goal)
    }

    /// The placed layouts, those with most hope of a rank first.
    fn in_turn(&self, goal: &Fastest) -> Vec<(Degrees, Freedom, Option<Found>)> {
        let mut layouts: Vec<_> = self
            .placed
            .iter()
            .map(|(&degrees, (freedom, found))| (degrees, *freedom, found.clone()))
            .collect();
        let best_s = goal.ranked.first().map_or(0.0, |best| best.step_s);
        layouts.sort_by_cached_key(|(degrees, _, found)| {
            let step_s = found.as_ref().map_or(f64::INFINITY, |found| found.step_s);
            // How far it is from its split's best, and a little of how far that is from the top.
            let own_s = goal.most_s_for(degrees).min(step_s);
            (step_s - 0.8 * (own_s - best_s).min(f64::MAX)).to_bits()
        });
        layouts
    }

    /// Only a thorough search has enough work on each layout to pay for threads.
    fn side_by_side<T: Send, R: Send>(&self, items: Vec<T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
        if self.effort == Effort::Thorough {
            parallel::map(items, work)
        } else {
            items.into_iter().map(work).collect()
        }
    }

    /// With threads, layouts are improved ahead of their turn. A result counts only if that turn would have given it.
    fn improve(&mut self, goal: &mut Fastest) -> Result<(), Cancelled> {
        let work = &mut SearchBudget::new(self.work(), self.cancel);
        let threads = if self.effort == Effort::Thorough { parallel::threads() } else { 1 };
        let margin = self.effort.margin().powi(2);
        let is_near =
            |found: &Found, goal: &Fastest| found.step_s <= goal.most_s_for(&found.degrees) * margin;
        let mut layouts =
            self.in_turn(goal).into_iter().filter_map(|(_, freedom, found)| Some((freedom, found?)));
        while work.remains()? {
            let near = layouts.by_ref().filter(|(_, found)| is_near(found, goal));
            let wave: Vec<_> = near.take(if threads > 1 { IMPROVED_AT_ONCE * threads } else { 1 }).collect();
            if wave.is_empty() {
                break;
            }
            let offered = work.left();
            let improved = self.side_by_side(wave.iter().collect(), |(freedom, found)| {
                self.improved(*freedom, found, offered)
            });
            for ((freedom, found), mut improved) in wave.into_iter().zip(improved) {
                if is_near(&found, goal) && work.remains()? {
                    if work.left() < offered
                        && improved.as_ref().is_ok_and(|&(_, spent)| spent >= work.left())
                    {
                        improved = self.improved(freedom, &found, work.left());
                    }
                    let (improved, spent) = improved?;
                    work.spend(spent as usize);
                    self.record(found.degrees, freedom, Some(improved), goal);
                }
            }
        }
        Ok(())
    }

    /// The best that so much work makes of a layer split, and how much of the work that took.
    fn improved(&self, freedom: Freedom, found: &Found, steps: u64) -> Result<(Found, u64), Cancelled> {
        let work = &mut SearchBudget::new(steps, self.cancel);
        work.spend(3000);
        let improved =
            self.with_balancer(found.degrees, freedom, |balancer| balancer.improved(found.clone(), work))?;
        Ok((improved, steps - work.left()))
    }

    fn prove(&mut self, goal: &mut Fastest) -> Result<Option<f64>, Cancelled> {
        let (mut bounds, mut layouts) = (BTreeMap::new(), self.in_turn(goal));
        if layouts.len() > FEW_LAYOUTS {
            layouts.retain(|(degrees, ..)| goal.ranked.iter().any(|ranked| ranked.degrees == *degrees));
            layouts.truncate(if self.effort == Effort::Default { 1 } else { FEW_LAYOUTS });
        }
        let allowance = self.work() / layouts.len().max(2) as u64;
        let settled = self.side_by_side(layouts, |(degrees, freedom, found)| {
            // Many chunks have too many layer splits for the default effort to get through, so it only takes the bound.
            let hopeless = self.effort == Effort::Default
                && degrees.vpp > 1
                && degrees.pp * degrees.vpp > FEW_VIRTUAL_STAGES;
            let allowance = if hopeless { 0 } else { allowance };
            let work = &mut SearchBudget::new(allowance, self.cancel);
            (degrees, freedom, self.with_balancer(degrees, freedom, |balancer| balancer.settled(found, work)))
        });
        for (degrees, freedom, settled) in settled {
            let (found, least_s) = settled?;
            bounds.insert(degrees, least_s);
            self.record(degrees, freedom, found, goal);
        }
        Ok(goal.ranked.first().and_then(|best| bounds.get(&best.degrees).copied()))
    }

    /// The fastest layout found that recomputes by virtual stage, if that beats `best`.
    pub fn wished(&self, best: &Found) -> Result<Option<Found>, Cancelled> {
        let work = &mut SearchBudget::new(self.work() / 6, self.cancel);
        let (mut fastest, best_s) = (None, best.step_s * self.job.stretch(&best.degrees));
        let is_faster = |degrees: &Degrees, step_s: f64, most_s: f64| {
            step_s < most_s && step_s * self.job.stretch(degrees) < most_s
        };
        for wish in self.wishes.iter().filter(|wish| is_faster(&wish.degrees, wish.step_s(), best_s)) {
            let found = self.with_balancer(wish.degrees, wish.freedom, |balancer| {
                let start = wish.shares.as_ref().and_then(|shares| balancer.place(shares, work));
                start.map(|found| balancer.improved(found, work)).transpose()
            })?;
            fastest = fastest.into_iter().chain(found).min_by_key(Found::key);
        }
        Ok(fastest.filter(|found: &Found| {
            is_faster(&found.degrees, found.step_s, best_s * (1.0 - LEAST_WISHED_GAIN))
        }))
    }
}
