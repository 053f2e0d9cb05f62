//! The best exchange between a bin of a late slot and one of an early slot.

use super::assignment::{Bin, Offer};
use super::item::Item;
use super::problem::Problem;
use crate::search_budget::SearchBudget;

/// Where limits refuse nearly every offer, a sweep would try all pairs. It ends after this much more work than usual.
const LONGEST_SWEEP: usize = 20_000_000;

/// One bin of a pair, and what the rest of its slot adds.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub bin: &'a Bin,
    pub others: f64,
    /// Time for a unit of load.
    pub slowness: f64,
}

impl Side<'_> {
    /// When its slot would finish with this much in the bin.
    pub fn finish(&self, problem: &Problem, cost: f64, tokens: u32) -> f64 {
        (self.others + cost + problem.padding_cost(tokens)) * self.slowness
    }
}

/// Two bins, of which `late` has to finish before `to_beat` without `early` finishing after it.
pub struct Pair<'a> {
    pub problem: &'a Problem<'a>,
    pub late: Side<'a>,
    pub early: Side<'a>,
    pub to_beat: f64,
}

impl Pair<'_> {
    /// The offers, of the late bin and of the early one, whose exchange lets the later of them finish soonest, if
    /// any helps.
    pub fn exchange(&self, offer: Offer, work: &mut SearchBudget) -> Option<[u32; 2]> {
        let (late, early) = (self.late.bin, self.early.bin);
        let (given, taken) = if self.problem.padding.is_empty() {
            self.nearest(offer, work)
        } else {
            self.by_trial(offer, work)
        }?;
        work.spend(100 + 4 * (late.items().len() + early.items().len()));
        Some([given, taken])
    }

    /// Both lists fall in cost, so the offer that best matches each one of the late bin is found in one sweep.
    /// The search spreads out from there only as far as limits make it, and only while that could still be best.
    fn nearest(&self, offer: Offer, work: &mut SearchBudget) -> Option<(u32, u32)> {
        let (late, early) = (&self.late, &self.early);
        let (late_load, early_load) = (late.others + late.bin.cost, early.others + early.bin.cost);
        let ideal =
            (late_load * late.slowness - early_load * early.slowness) / (late.slowness + early.slowness);
        // The cost that moves has to lie between these.
        let window = |finish: f64| (late_load - finish / late.slowness, finish / early.slowness - early_load);
        let (mut least, mut most) = window(self.to_beat);
        let takes = early.bin.offers(offer);
        let most_work = LONGEST_SWEEP + 16 * (takes.len() + late.bin.offers(offer).len());
        let (mut best, mut at, mut steps) = (None, 0, takes.len());
        for given in late.bin.offers(offer) {
            while at < takes.len() && given.cost - takes[at].cost < ideal {
                at += 1;
            }
            let moved = |taken: &Item| given.cost - taken.cost;
            let mut admitted = |taken: &&Item| {
                steps += 1;
                self.admits(offer, given, taken)
            };
            if let Some(taken) =
                takes[..at].iter().rev().take_while(|taken| moved(taken) > least).find(&mut admitted)
            {
                best = Some((given.id, taken.id));
                (least, most) = (moved(taken), window((late_load - moved(taken)) * late.slowness).1);
            }
            if let Some(taken) =
                takes[at..].iter().take_while(|taken| moved(taken) < most).find(&mut admitted)
            {
                best = Some((given.id, taken.id));
                (least, most) = (window((early_load + moved(taken)) * early.slowness).0, moved(taken));
            }
            steps += 2;
            if steps * self.admission_cost() > most_work {
                break;
            }
        }
        work.spend(20 + steps * self.admission_cost());
        best
    }

    /// With padding, cost alone does not tell which offers match.
    fn by_trial(&self, offer: Offer, work: &mut SearchBudget) -> Option<(u32, u32)> {
        let (late, early) = (self.late.bin, self.early.bin);
        let (mut best, mut to_beat) = (None, self.to_beat);
        // Of thousands of items, an even spread offers as good a match as all of them.
        let spread = |offers: &[Item]| offers.len().div_ceil(256);
        let (gives, takes) = (late.offers(offer), early.offers(offer));
        for given in gives.iter().rev().step_by(spread(gives)) {
            for taken in takes.iter().rev().step_by(spread(takes)) {
                let Some(tokens) = self.tokens_after(given, taken) else { continue };
                let moved = given.cost - taken.cost;
                let finish = (self.late.finish(self.problem, late.cost - moved, tokens[0]))
                    .max(self.early.finish(self.problem, early.cost + moved, tokens[1]));
                if finish < to_beat && self.admits(offer, given, taken) {
                    (best, to_beat) = (Some((given.id, taken.id)), finish);
                }
            }
        }
        work.spend(20 + 2 * gives.len().min(256) * takes.len().min(256));
        best
    }

    fn admission_cost(&self) -> usize {
        2 + self.problem.budgets.caps.len() * self.late.bin.items().len()
    }

    fn tokens_after(&self, given: &Item, taken: &Item) -> Option<[u32; 2]> {
        let late = self.late.bin.tokens - given.tokens + taken.tokens;
        let early = self.early.bin.tokens - taken.tokens + given.tokens;
        (late.max(early) <= self.problem.capacity).then_some([late, early])
    }

    #[inline]
    fn admits(&self, offer: Offer, given: &Item, taken: &Item) -> bool {
        let (late, early) = (self.late.bin, self.early.bin);
        self.tokens_after(given, taken).is_some()
            && self.admits_side(offer, (late, given.id), (early, taken.id))
            && self.admits_side(offer, (early, taken.id), (late, given.id))
    }

    fn admits_side(&self, offer: Offer, (bin, given): (&Bin, u32), (other, taken): (&Bin, u32)) -> bool {
        let Problem { min_items, max_items, budgets, .. } = self.problem;
        let count = bin.items().len() - bin.count(offer, given) + other.count(offer, taken);
        let after =
            || bin.part(offer, given, false).chain(other.part(offer, taken, true)).map(|item| item.id);
        (*min_items..=*max_items).contains(&count) && (budgets.is_empty() || budgets.admit(after()))
    }
}
