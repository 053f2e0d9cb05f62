//! The best plan with any number of groups, by dynamic programming over the stages.
//!
//! A stage's outcome depends on its own groups alone, so each stage's options are listed, and joined a stage at
//! a time. That is exponential, but a cut prunes it: what the stages of a better plan pay above their floors
//! adds up to no more than a known slack. The nearer the bound, the larger the fleet that can be solved.

mod front;
mod options;

use self::front::{Front, Judge, Partial, Tally};
use self::options::{Options, options};
use super::bound::prices::Cut;
use super::plan::{Draft, Found};
use super::problem::Problem;
use super::workflow::Allocation;
use crate::cancel::Cancelled;
use crate::search_budget::SearchBudget;

/// Partial plans are kept, so their number limits memory.
const MOST_PARTIALS: usize = 400_000;

/// Which partial plans are worth keeping.
struct Fence<'a> {
    problem: &'a Problem<'a>,
    cut: &'a Cut,
    slack: f64,
    tally: Tally,
    judge: Judge,
}

/// The result of trying every plan within a slack.
pub struct Exhausted {
    /// None of them that keeps the limits has a lower value. Infinite if none keeps them.
    pub least: f64,
    /// The best of them. It has that value, unless replicas pack badly.
    pub best: Option<Found>,
}

/// Tries every plan that wastes at most `slack` at the prices of `cut`. None if the work runs out.
pub fn exhaust(
    problem: &Problem,
    cut: &Cut,
    slack: f64,
    work: &mut SearchBudget,
) -> Result<Option<Exhausted>, Cancelled> {
    let Some(tally) = Tally::new(problem.fleet) else { return Ok(None) };
    let slack = slack + 1e-12 * cut.floors.iter().sum::<f64>();
    let fence = Fence { problem, cut, slack, tally, judge: Judge::new(problem) };
    let mut stages = Vec::new();
    for stage in problem.stages() {
        let Some(options) = options(&fence, stage, work)? else { return Ok(None) };
        stages.push((stage, options));
    }
    stages.sort_by_key(|(_, options)| options.partials.len());
    // What the stages after each must waste.
    let least_waste =
        |options: &Options| options.partials.first().map_or(f64::INFINITY, |option| option.waste);
    let still_to_waste =
        |joined: usize| stages[joined + 1..].iter().map(|(_, options)| least_waste(options)).sum::<f64>();

    let mut tables = vec![vec![Partial { gpus: 0, outcome: problem.fixed, waste: 0.0, source: (0, 0) }]];
    let mut result = Exhausted { least: f64::INFINITY, best: None };
    for (index, (_, options)) in stages.iter().enumerate() {
        let (mut front, is_last) = (Front::new(fence.judge), index + 1 == stages.len());
        let room = slack - still_to_waste(index);
        let kept: usize = tables.iter().map(Vec::len).sum();
        for (row, before) in (0..).zip(&tables[index]) {
            if !work.remains()? || kept + front.size() > MOST_PARTIALS {
                return Ok(None);
            }
            for option in options.partials.iter().take_while(|option| before.waste + option.waste <= room) {
                work.spend(3);
                let gpus = before.gpus + option.gpus;
                if !fence.tally.fits(gpus) {
                    continue;
                }
                let outcome = problem.workflow.chain(before.outcome, option.outcome);
                let joined = Partial {
                    gpus,
                    outcome,
                    waste: before.waste + option.waste,
                    source: (row, option.source.0),
                };
                if !is_last {
                    work.spend(15 + 3 * front.offer(joined).1);
                    continue;
                }
                work.spend(30);
                let to_beat = result.best.as_ref().map_or(f64::INFINITY, |best| best.score.value);
                if let Some(value) = fence.value(&joined).filter(|&value| value < to_beat) {
                    result.least = result.least.min(value);
                    let mut draft = Draft::new(problem, &allocation(&stages, &tables, joined));
                    let found = draft.found();
                    work.spend(draft.work.max(200 * stages.len()));
                    if !work.remains()? {
                        return Ok(None);
                    }
                    result.best = found
                        .filter(|found| found.score.is_feasible() && found.score.value < to_beat)
                        .or(result.best);
                }
            }
        }
        tables.push(front.into_sorted());
    }
    Ok(Some(result))
}

/// Follows a whole plan back through the table before each stage.
fn allocation(stages: &[(usize, Options)], tables: &[Vec<Partial>], mut plan: Partial) -> Allocation {
    let mut allocation = vec![Vec::new(); stages.len()];
    for ((stage, options), table) in stages.iter().zip(tables).rev() {
        allocation[*stage].clone_from(&options.groups[plan.source.1 as usize]);
        plan = table[plan.source.0 as usize];
    }
    allocation
}

impl Fence<'_> {
    /// The value of a whole plan that keeps the limits, if its replicas leave no gaps in their servers.
    fn value(&self, plan: &Partial) -> Option<f64> {
        let workflow = self.problem.workflow;
        let used = (0..workflow.gpus.len()).map(|gpu| self.tally.count(plan.gpus, gpu));
        let rent = workflow.rent(used, |gpu, used| used.div_ceil(workflow.gpus[gpu].server_size));
        let score = self.problem.goal.score(&workflow.metrics(plan.outcome, rent));
        // The stages were added in another order, so a plan exactly on a limit may seem a hair over it.
        (score.excess < 1e-14).then_some(score.value)
    }
}
