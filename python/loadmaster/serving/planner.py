"""The search for the best allocation of a fleet to a workflow."""

from collections.abc import Iterable, Mapping
from typing import Annotated, cast

from loadmaster._core import __version__
from loadmaster.errors import InputError
from loadmaster.options import checked, choice
from loadmaster.serving import goals
from loadmaster.serving.assumptions import assumptions
from loadmaster.serving.fleet import FleetLike
from loadmaster.serving.goals import Objective
from loadmaster.serving.job import Job, Rules
from loadmaster.serving.options import EFFORT, FLEET, LIMITS, PRICING, RULES, SEARCH_VARIANTS
from loadmaster.serving.plan import ServingPlan, VariantValue
from loadmaster.serving.solving import EFFORTS, Effort, Solver, broken, over_limits, solve, with_room
from loadmaster.serving.variants import variants_of
from loadmaster.serving.workflow import WorkflowLike


@checked()
def plan_serving(
    workflow: WorkflowLike,
    fleet: Annotated[FleetLike, FLEET],
    *,
    objective: Annotated[Objective, choice("what to minimize", Objective, goals.parse_objective)] = "ttff_cost",
    limits: Annotated[Mapping[str, float | str] | None, LIMITS] = None,
    solver: Annotated[Solver, choice("our search, or a baseline", Solver)] = "auto",
    rules: Annotated[Rules, RULES] = "deployable",
    pricing: Annotated[str | None, PRICING] = None,
    search_variants: Annotated[bool | Iterable[str], SEARCH_VARIANTS] = False,
    effort: Annotated[Effort, EFFORT] = "default",
) -> ServingPlan:
    """The GPUs that each stage of a workflow should get for one request, with a lower bound and the naive baseline.

    Args:
        workflow: A `Workflow`, a built-in name or a path.
        fleet: Such as "256xA100+64xH100", a mapping of names to counts, or a `Cluster`. It need not all be used.
        objective: What to minimize: time, ttff, cost, energy, or the product that its name says.
        limits: The most that any metrics may be, such as `{"ttff_s": 30}`.
        solver: "auto" is exact where that is quick, and else searches locally. The others are baselines.
        rules: "deployable" deals whole units and packs replicas into servers. "streamwise" is the reference model.
        pricing: The workflow's price list to use, such as "reserved".
        search_variants: True also chooses among the variants that leave the output the same. Or name the variants.
        effort: "thorough" may search for 16 times as long, and proves more plans optimal.

    Raises:
        InfeasibleError: If the fleet has no room for a stage, or no plan is found within the limits.
    """
    if fleet is None:
        raise InputError("a plan needs a fleet, such as '64xH100'. serving_frontier suggests what to rent")
    factors, most = goals.factors(objective), cast(goals.Limits, limits or ())
    jobs = variants_of(Job.load(workflow, rules, fleet, pricing), search_variants)
    for job in jobs.values():
        goals.check_known(job, [*factors, *dict(most)])

    answers = with_room(jobs, lambda job: solve(job, factors, most, solver, EFFORTS[effort]))
    values = {choices: answer.value for choices, answer in answers.items() if not broken(answer.metrics, most)}
    if not values:
        raise over_limits([(jobs[choices], answer) for choices, answer in answers.items()], most, solver)

    ranked = [*sorted(values, key=values.__getitem__), *(choices for choices in jobs if choices not in values)]
    job, best = jobs[ranked[0]], answers[ranked[0]]
    return ServingPlan(
        objective=objective,
        limits=most,
        solver=solver,
        value=best.value,
        lower_bound=min(answer.lower_bound for answer in answers.values() if answer.lower_bound is not None),
        metrics=best.metrics,
        baseline=best.baseline,
        variants=tuple(VariantValue(choices=choices, value=values.get(choices)) for choices in ranked if choices),
        units_checked=job.checks_units,
        workflow=job.workflow,
        rules=job.rules,
        assumptions=assumptions(job, best.metrics.groups),
        version=__version__,
    )
