//! Improving a layout by exchanges: the slot that finishes last trades with those that finish first.
//!
//! Every exchange lowers the later finish of its two slots, so the makespan never rises. A slot that nothing
//! helps is set aside while the others go on, which evens them out and may open a way for it.

use std::collections::BTreeSet;
use std::ops::Range;

use super::assignment::{Layout, Offer};
use super::exchange::{Pair, Side};
use crate::cancel::Cancelled;
use crate::search_budget::SearchBudget;

/// A gain smaller than this share of a load could be rounding.
const SMALLEST_GAIN: f64 = 1e-12;
/// The earliest slots have the most time to give, so both kinds of exchange try them before either tries the rest.
const SOME_PARTNERS: usize = 32;
const FEW_PARTNERS: usize = 4;

#[derive(Clone, Copy)]
enum Method {
    Exchange(Offer),
    Redeal,
}

/// Slots by their finish, whose bits sort as the numbers do.
type Queue = BTreeSet<(u64, usize)>;

impl Layout<'_> {
    /// Exchanges among `slots` until all finish by `enough`, nothing helps, or the work is spent. `speeds` has
    /// one for every slot, or is empty.
    ///
    /// # Errors
    /// If the work is cancelled.
    pub fn refine(
        &mut self,
        slots: Range<usize>,
        speeds: &[f64],
        enough: f64,
        work: &mut SearchBudget,
    ) -> Result<(), Cancelled> {
        let slowness = |slot: usize| speeds.get(slot).map_or(1.0, |speed| 1.0 / speed);
        let entry = |loads: &[f64], slot: usize| ((loads[slot] * slowness(slot)).to_bits(), slot);
        let mut worth_a_pass =
            self.loads[slots.clone()].iter().zip(slots.clone()).any(|(l, s)| l * slowness(s) > enough);
        while std::mem::take(&mut worth_a_pass) {
            let mut queue: Queue = slots.clone().map(|slot| entry(&self.loads, slot)).collect();
            work.spend(40 * slots.len());
            let mut stuck = false;
            while let Some((_, late)) =
                queue.pop_last().filter(|&(finish, _)| f64::from_bits(finish) > enough)
            {
                if let Some(early) = self.relieve(late, &queue, stuck, &slowness, work)? {
                    queue.remove(&early);
                    queue.extend([entry(&self.loads, late), entry(&self.loads, early.1)]);
                    worth_a_pass |= stuck;
                } else {
                    stuck = true;
                }
                work.spend(150);
                if !work.remains()? {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Tries the cheapest method first, and returns the partner that helped. Where a later slot is already stuck,
    /// this one does not set the makespan, and gets less effort.
    fn relieve(
        &mut self,
        late: usize,
        queue: &Queue,
        stuck: bool,
        slowness: &impl Fn(usize) -> f64,
        work: &mut SearchBudget,
    ) -> Result<Option<(u64, usize)>, Cancelled> {
        let many = if stuck { FEW_PARTNERS } else { usize::MAX };
        let (single, bundle) = (Method::Exchange(Offer::Single), Method::Exchange(Offer::Bundle));
        let attempts = [
            (single, 0..SOME_PARTNERS),
            (bundle, 0..FEW_PARTNERS),
            (single, SOME_PARTNERS..many),
            (bundle, FEW_PARTNERS..many),
            (Method::Redeal, 0..many),
        ];
        for (method, partners) in attempts {
            for &(finish, early) in queue.iter().take(partners.end).skip(partners.start) {
                for late_bin in self.problem.bins_of(late) {
                    if !work.remains()? {
                        return Ok(None);
                    }
                    let mut early_bins = self.problem.bins_of(early);
                    if early_bins.any(|early_bin| self.trade([late_bin, early_bin], method, slowness, work)) {
                        return Ok(Some((finish, early)));
                    }
                }
            }
        }
        Ok(None)
    }

    fn trade(
        &mut self,
        bins: [usize; 2],
        method: Method,
        slowness: &impl Fn(usize) -> f64,
        work: &mut SearchBudget,
    ) -> bool {
        if let Method::Exchange(Offer::Bundle) = method {
            work.spend(30 * bins.iter().map(|&bin| self.bins[bin].make_bundles()).sum::<usize>());
        }
        let problem = self.problem;
        let [late, early] = bins.map(|at| {
            let (bin, slot) = (&self.bins[at], at / problem.bins_per_slot);
            Side {
                bin,
                others: self.loads[slot] - bin.cost - problem.padding_cost(bin.tokens),
                slowness: slowness(slot),
            }
        });
        let to_beat = late.finish(problem, late.bin.cost, late.bin.tokens) * (1.0 - SMALLEST_GAIN);
        let pair = Pair { problem, late, early, to_beat };
        work.spend(10);
        match method {
            Method::Exchange(offer) => {
                let Some(ids) = pair.exchange(offer, work) else { return false };
                self.swap(offer, bins, ids);
            }
            Method::Redeal if problem.tokens.is_empty() => return false,
            Method::Redeal => {
                let Some(dealt) = pair.repartition(work) else { return false };
                bins.into_iter().zip(dealt).for_each(|(at, bin)| self.replace(at, bin));
            }
        }
        true
    }
}
