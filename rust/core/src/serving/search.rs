//! The best plan that a solver finds, and how far from the best possible it can be.

use serde::{Deserialize, Serialize};

use super::evaluate::Evaluation;
use super::goal::Goal;
use super::greedy::greedy;
use super::naive::naive;
use super::plan::Found;
use super::problem::Problem;
use super::smallest::{NoRoom, smallest};
use super::solve::{Effort, Solved, begin, bounded, economize, finish};
use super::workflow::Workflow;
use crate::cancel::{Cancel, Cancelled};
use crate::parallel;

/// How a plan is found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Solver {
    /// Exactly where that is quick, and else by local search.
    Auto,
    /// By adding what gains most.
    Greedy,
    /// By fixed weights.
    Naive,
}

/// What is asked.
#[derive(Clone, Debug, Deserialize)]
pub struct Request {
    /// The GPUs of each type.
    pub fleet: Vec<u64>,
    /// The types in the order in which the naive baseline fills them.
    pub order: Vec<usize>,
    /// What to minimize.
    pub goal: Goal,
    /// How.
    pub solver: Solver,
    /// How many times the default work it may take.
    pub effort: u64,
}

/// A plan, or why there is none.
#[derive(Clone, Debug, Serialize)]
pub struct Answer {
    /// The best that was found. It is over a limit if none was found within them.
    pub plan: Evaluation,
    /// Its objective.
    pub value: f64,
    /// No plan within the limits has a lower value. None if it is proved that there is no such plan.
    pub lower_bound: Option<f64>,
    /// The naive baseline.
    pub naive: Evaluation,
}

/// Plans each variant of a workflow on its fleet. One whose bound shows that it cannot be the best gets a quick search.
///
/// # Errors
/// If it is cancelled.
pub fn search(
    variants: &[(Workflow, Request)],
    cancel: &Cancel,
) -> Result<Vec<Result<Answer, NoRoom>>, Cancelled> {
    cancel.expect(variants.len());
    let begun = parallel::try_map(variants, |(workflow, request)| Search::begin(workflow, request, cancel))?;
    let scores = begun.iter().flatten().map(|search| search.solved.best.score);
    let ceiling =
        scores.filter(|score| score.is_feasible()).map(|score| score.value).fold(f64::INFINITY, f64::min);
    parallel::try_map(begun, |search| {
        let answer = match search {
            Ok(search) => Ok(search.finish(ceiling, cancel)?),
            Err(no_room) => Err(no_room),
        };
        cancel.advance(1);
        Ok(answer)
    })
}

struct Search<'a> {
    request: &'a Request,
    problem: Problem<'a>,
    start: Found,
    baseline: Found,
    solved: Solved,
}

impl<'a> Search<'a> {
    fn begin(
        workflow: &'a Workflow,
        request: &'a Request,
        cancel: &Cancel,
    ) -> Result<Result<Self, NoRoom>, Cancelled> {
        let problem = Problem::new(workflow, &request.fleet, request.goal.clone());
        let start = match smallest(&problem) {
            Ok(start) => start,
            Err(no_room) => return Ok(Err(no_room)),
        };
        let baseline = naive(&problem, &request.order, &start);
        let solved = match request.solver {
            Solver::Auto => begin(&problem, &start, cancel)?,
            Solver::Greedy => bounded(&problem, greedy(&problem, &start, cancel)?, request.effort, cancel)?,
            Solver::Naive => bounded(&problem, baseline.clone(), request.effort, cancel)?,
        };
        Ok(Ok(Self { request, problem, start, baseline, solved }))
    }

    /// `ceiling` is the value of the best plan so far, of any variant.
    fn finish(self, ceiling: f64, cancel: &Cancel) -> Result<Answer, Cancelled> {
        let Self { request, problem, start, baseline, mut solved } = self;
        if request.solver == Solver::Auto {
            if solved.lower_bound > ceiling {
                solved = finish(&problem, &start, solved, Effort::Quick, cancel)?;
            } else {
                let found = finish(&problem, &start, solved, Effort::Full(request.effort), cancel)?;
                solved = Solved::new(economize(&problem, found.best, cancel)?, found.lower_bound);
            }
        }
        Ok(Answer {
            plan: problem.workflow.evaluate(&solved.best.allocation),
            value: solved.best.score.value,
            lower_bound: Some(solved.lower_bound).filter(|bound| bound.is_finite()),
            naive: problem.workflow.evaluate(&baseline.allocation),
        })
    }
}
