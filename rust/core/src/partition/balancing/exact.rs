//! Branch and bound for a few items: exchanges can miss the optimum just where one item is a large part of a load.

use super::item::Item;
use super::problem::{Problem, Timing};

/// Past these, a search that is bounded as this one is would seldom end or gain.
const MOST_ITEMS: usize = 24;
const MOST_TRIALS: u32 = 100_000;

/// What a search found.
pub struct Searched {
    /// The bin of each item, if the makespan could be beaten.
    pub better: Option<Vec<u32>>,
    /// Whether nothing is better still.
    pub complete: bool,
}

struct Search<'a> {
    problem: &'a Problem<'a>,
    falling: &'a [Item],
    timing: Timing<'a>,
    enough: f64,
    loads: Vec<f64>,
    bins: Vec<(Vec<u32>, u32)>,
    bin_of: Vec<u32>,
    best: f64,
    better: Option<Vec<u32>>,
    trials: u32,
}

/// Looks for a makespan below `to_beat`, and stops at one that is `enough`.
pub fn search(problem: &Problem, falling: &[Item], timing: Timing, to_beat: f64, enough: f64) -> Searched {
    if falling.len().max(problem.bins()) > MOST_ITEMS || !problem.padding.is_empty() {
        return Searched { better: None, complete: false };
    }
    let mut search = Search {
        problem,
        falling,
        timing,
        enough,
        loads: vec![0.0; problem.slots],
        bins: vec![(Vec::new(), 0); problem.bins()],
        bin_of: vec![0; falling.len()],
        best: to_beat,
        better: None,
        trials: 0,
    };
    let complete = search.place(0, 0.0, problem.bins() * problem.min_items);
    Searched { better: search.better, complete }
}

impl Search<'_> {
    /// The time once `slot` has grown to `load`, where it was `before`.
    fn time_with(&mut self, slot: usize, load: f64, before: f64) -> f64 {
        if let Timing::Speeds(_) = self.timing {
            return before.max(load / self.timing.speed(slot));
        }
        let lighter = std::mem::replace(&mut self.loads[slot], load);
        let time = self.timing.of(&self.loads);
        self.loads[slot] = lighter;
        time
    }

    /// Whether an earlier bin is empty as this one is, and could stand in for it.
    #[expect(clippy::float_cmp, reason = "only the very same speed is a symmetry")]
    fn has_a_twin(&self, slot: usize, bin: usize) -> bool {
        let unused = |bin: usize| self.bins[bin].0.is_empty();
        let first = |slot: usize| self.problem.bins_of(slot).start;
        unused(bin)
            && if bin > first(slot) {
                unused(bin - 1)
            } else {
                slot > 0 && unused(first(slot - 1)) && self.timing.speed(slot) == self.timing.speed(slot - 1)
            }
    }

    /// Places the items from `next` on, of which `owed` must go to bins that have too few. Returns false if the
    /// search was cut short.
    fn place(&mut self, next: usize, makespan: f64, owed: usize) -> bool {
        let problem = self.problem;
        let Some(item) = self.falling.get(next) else {
            (self.best, self.better) = (makespan, Some(self.bin_of.clone()));
            return makespan > self.enough;
        };
        for bin in 0..problem.bins() {
            self.trials += 1;
            let slot = bin / problem.bins_per_slot;
            let makespan = self.time_with(slot, self.loads[slot] + item.cost, makespan);
            let (items, tokens) = &self.bins[bin];
            let (load, owed) = (self.loads[slot], owed - usize::from(items.len() < problem.min_items));
            if makespan >= self.best
                || owed >= self.falling.len() - next
                || items.len() == problem.max_items
                || tokens + item.tokens > problem.capacity
                || self.has_a_twin(slot, bin)
                || !problem.budgets.admit(items.iter().copied().chain([item.id]))
            {
                continue;
            }
            self.bins[bin].0.push(item.id);
            self.bins[bin].1 += item.tokens;
            self.loads[slot] += item.cost;
            self.bin_of[item.id as usize] = bin as u32;
            if self.trials > MOST_TRIALS || !self.place(next + 1, makespan, owed) {
                return false;
            }
            self.bins[bin].0.pop();
            self.bins[bin].1 -= item.tokens;
            self.loads[slot] = load;
        }
        true
    }
}
