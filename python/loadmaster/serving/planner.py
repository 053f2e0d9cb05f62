"""The search for the best allocation of a fleet to a workflow, and for the plans that trade two metrics."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar, cast

import msgspec

from loadmaster import _core
from loadmaster.errors import InfeasibleError, InputError, as_given
from loadmaster.files.documents import items_of
from loadmaster.options import Effort, Option, checked, choice, count
from loadmaster.serving.job import FleetLike, Job, Pricing, RulesChoice, runs_on
from loadmaster.serving.metrics import (
    COSTS,
    METRICS,
    Limits,
    Objective,
    ServingMetrics,
    broken,
    factors,
    format_metric,
    limits_in_words,
    parse_limits,
    parse_metric,
    parse_objective,
    shorthand,
)
from loadmaster.serving.plan import Choices, FrontierPoint, ServingFrontier, ServingPlan, Solver, VariantValue
from loadmaster.serving.workflow import Workflow, WorkflowLike
from loadmaster.serving.workflow.spec import MAX_VARIANTS
from loadmaster.units import shown
from loadmaster.words import parse_choice, parse_flag, parse_pairs

Key = TypeVar("Key")

FRONTIER_GPUS = 4096
"""Of each type, for a frontier with no fleet."""
_MOST_COMBINATIONS = 256
_WORK = {"default": 1, "thorough": 16}


def _parse_axes(axes: object, what: str) -> tuple[str, str]:
    if isinstance(axes, str) or not isinstance(axes, Sequence) or len(axes) != 2:
        raise InputError(f"{what} must be two metrics, such as ttff and cost, not {shown(axes)}")
    x, y = (parse_metric(axis, "an axis") for axis in axes)
    if x == y:
        raise InputError(f"{what} must be two different metrics, not {x} twice")
    return x, y


def _parse_searched(value: object, what: str) -> bool | list[object]:
    """A flag, or the names of variants."""
    names = [value] if isinstance(value, str) else items_of(value, what, most=MAX_VARIANTS)
    return value is not None and parse_flag(value, what) if names is None else names


_FLEET = Option("the GPUs, as in 256xA100+64xH100, or a cluster file, whose prices and nodes then apply", "FLEET")
_OBJECTIVE = choice("the metric, or the product of two, to minimize", Objective, parse_objective)
_LIMITS = Option(
    f"the most that a metric may be, as in ttff=30s,cost=40,energy=2kWh, for any of {', '.join(METRICS)}",
    "METRIC=MOST,...",
    parse_limits,
    parse_pairs,
)
_SEARCHED = Option("also choose among the variants that give the same output", "", _parse_searched)
_EFFORT = choice("how long to search, where thorough is up to 16 times as long and proves more plans optimal", Effort)
_AXES = Option("the two metrics to trade", "METRIC,METRIC", _parse_axes, lambda text, _: text.split(","))


@checked()
def plan_serving(
    workflow: WorkflowLike,
    fleet: Annotated[FleetLike, _FLEET],
    *,
    objective: Annotated[Objective, _OBJECTIVE] = "ttff_cost",
    limits: Annotated[Mapping[str, float | str] | None, _LIMITS] = None,
    solver: Annotated[Solver, choice("our search, or a baseline", Solver)] = "auto",
    rules: RulesChoice = "deployable",
    pricing: Pricing = None,
    search_variants: Annotated[bool | Iterable[str], _SEARCHED] = False,
    effort: Annotated[Effort, _EFFORT] = "default",
) -> ServingPlan:
    """The GPUs that each stage of a workflow should get for one request, with a lower bound and the naive baseline.

    `workflow` is a `Workflow`, a built-in name or a path. `fleet` may also map names to counts, and need not all be
    used. `limits` is a mapping such as `{"ttff_s": 30}`. `search_variants` may also name the variants.

    Raises:
        InfeasibleError: If the fleet has no room for a stage, or no plan is found within the limits.
    """
    if fleet is None:
        raise InputError("a plan needs a fleet, such as '64xH100'. serving_frontier suggests what to rent")
    goal, most = factors(objective), cast(Limits, limits or ())
    jobs = _variants(Job.load(workflow, rules, fleet, pricing), search_variants, [*goal, *dict(most)])
    answers = _solve(jobs, goal, most, solver, _WORK[effort])
    values = {choices: answer.value for choices, answer in answers.items() if not broken(answer.metrics, most)}
    if not values:
        raise _over_limits([(jobs[choices], answer) for choices, answer in answers.items()], most, solver)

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
        assumptions=job.assumptions(best.metrics.groups),
        version=_core.__version__,
    )


@checked()
def serving_frontier(
    workflow: WorkflowLike,
    fleet: Annotated[FleetLike | None, _FLEET] = None,
    *,
    axes: Annotated[Sequence[str], _AXES] = ("ttff_s", "cost"),
    points: Annotated[int, count("the most plans to search for, in each variant", least=2, most=1000)] = 24,
    limits: Annotated[Mapping[str, float | str] | None, _LIMITS] = None,
    rules: RulesChoice = "deployable",
    pricing: Pricing = None,
    search_variants: Annotated[bool | Iterable[str], _SEARCHED] = False,
    effort: Annotated[Effort, _EFFORT] = "default",
) -> ServingFrontier:
    """The Pareto frontier of two metrics over every fleet, with the servers to rent for each point.

    `fleet` has the most GPUs of each type, by default 4,096. Points between the two ends get a shorter search
    than `plan_serving` makes, unless that leaves a wide gap or `effort` is thorough.
    """
    (x, y), loaded, most = axes, Workflow.load(workflow), cast(Limits, limits or ())
    every = {offer.name: FRONTIER_GPUS for offer in loaded.gpus}
    given = Job.load(loaded, rules, every if fleet is None else fleet, pricing)
    request = {"fleet": given.core_fleet, "axes": (x, y), "limits": most, "points": points, "effort": _WORK[effort]}
    jobs = _variants(given, search_variants, [x, y, *dict(most)])
    traced = _search(_core.serving_frontier, jobs, lambda _: request)
    plans = [(jobs[choices].metrics(plan), choices) for choices, found in traced.items() for plan in found["plans"]]
    if not plans:
        nearest = _solve(jobs, [x], most)
        raise _over_limits([(jobs[choices], answer) for choices, answer in nearest.items()], most, "auto")
    kept: list[FrontierPoint] = []
    for metrics, choices in sorted(plans, key=lambda plan: (getattr(plan[0], x), getattr(plan[0], y))):
        if not kept or getattr(metrics, y) < getattr(kept[-1].metrics, y):
            bound = min(_bound_at(found["bounds"], getattr(metrics, x)) for found in traced.values())
            kept.append(FrontierPoint(metrics=metrics, lower_bound=min(bound, getattr(metrics, y)), choices=choices))
    return ServingFrontier(
        axes=(x, y),
        limits=most,
        points=tuple(kept),
        workflow=given.workflow,
        rules=given.rules,
        assumptions=given.assumptions([group for point in kept for group in point.allocation]),
        version=_core.__version__,
    )


def _bound_at(bounds: Sequence[tuple[float | None, float]], x: float) -> float:
    """A bound under a looser limit holds under this one too."""
    return max((bound for limit, bound in bounds if limit is None or limit >= x), default=math.inf)


def _variants(job: Job, searched: object, metrics: Sequence[str]) -> dict[Choices, Job]:
    """The job under each combination of choices, with its own first. Each must have the figures for `metrics`."""
    variants = job.workflow._description.variants if job.workflow._description else {}
    names = []
    if isinstance(searched, list):
        if searched and not variants:
            raise InputError(f"workflow {job.workflow.name!r} has no variants to search")
        names = [*dict.fromkeys(parse_choice(name, "a variant to search", variants) for name in searched)]
    elif searched:
        names = [name for name, variant in variants.items() if variant.searchable and variant.changes_anything]
    if (number := math.prod(len(variants[name].choices) for name in names)) > _MOST_COMBINATIONS:
        raise InputError(f"{', '.join(names)} make {number:,} combinations: search at most {_MOST_COMBINATIONS}")
    jobs = {tuple((name, variants[name].default) for name in names): job}
    for combination in itertools.product(*(variants[name].choices for name in names)):
        if (choices := tuple(zip(names, combination, strict=True))) not in jobs:
            # Not every combination can be run: fused stages may have no GPU in common.
            with contextlib.suppress(InputError):
                jobs[choices] = job.varied(dict(choices))
    for each in jobs.values():
        _check_known(each, metrics)
    return jobs


def _check_known(job: Job, metrics: Iterable[str]) -> None:
    """Refuses to minimize or limit a metric that the workflow lacks the figures for."""
    fleet = job.fleet or {}
    for metric in metrics:
        if metric == "tbf_s" and not job.workflow.frames:
            raise InputError(f"tbf_s needs frames, which workflow {job.workflow.name!r} does not have")
        if metric in COSTS and (free := [gpu for gpu in fleet if job.offers[gpu].price_per_hour is None]):
            raise InputError(
                f"{metric} needs a price_per_hour for {', '.join(free)}: give one under the workflow's gpus, "
                "or plan for time or ttff alone"
            )
        for stage in job.stages if metric == "energy_j" else ():
            for config in stage.configs:
                if config.power_w is None and config.devices <= fleet.get(config.gpu, 0):
                    row = shorthand({config.gpu: config.devices})
                    raise InputError(f"energy_j needs a power_w for stage {stage.name!r} on {row}, whose row has none")


class _Answer(NamedTuple):
    """The best plan found, which is over a limit if none was found within them."""

    metrics: ServingMetrics
    value: float
    lower_bound: float | None
    """None if it is proved that no plan keeps the limits."""
    baseline: ServingMetrics


def _solve(
    jobs: Mapping[Key, Job], goal: Sequence[str], limits: Limits, solver: Solver = "auto", effort: int = 1
) -> dict[Key, _Answer]:
    def request(job: Job) -> dict[str, object]:
        return {
            "fleet": job.core_fleet,
            "order": [list(job.offers).index(name) for name in job.fleet or ()],
            "goal": {"factors": goal, "limits": limits},
            "solver": solver,
            "effort": effort,
        }

    def answer(job: Job, found: dict[str, Any]) -> _Answer:
        return _Answer(job.metrics(found["plan"]), found["value"], found["lower_bound"], job.metrics(found["naive"]))

    return {key: answer(jobs[key], found) for key, found in _search(_core.plan_serving, jobs, request).items()}


def _search(
    search: Callable[[list[list[bytes]]], list[bytes]], jobs: Mapping[Key, Job], request: Callable[[Job], object]
) -> dict[Key, Any]:
    """What a search finds for each variant that the fleet has room for. Raises InfeasibleError if there is none."""
    found, refusals = {}, []
    answers = search([[job.core, msgspec.json.encode(request(job))] for job in jobs.values()])
    for (key, job), answer in zip(jobs.items(), map(msgspec.json.decode, answers), strict=True):
        if "Err" in answer:
            refusals.append(_no_room(job, answer["Err"]))
        else:
            found[key] = answer["Ok"]
    if not found:
        raise min(refusals, key=lambda refusal: refusal.fewest_gpus or math.inf)
    return found


def _over_limits(tried: Sequence[tuple[Job, _Answer]], limits: Limits, solver: Solver) -> InfeasibleError:
    """Names the limit that cannot be kept even alone, or else those that cannot be kept together."""
    job, answer = min(tried, key=lambda one: max(getattr(one[1].metrics, name) / most for name, most in limits))
    fleet, is_proved = shorthand(job.fleet or {}), all(answer.lower_bound is None for _, answer in tried)
    figures = " and ".join(
        f"{name} {_over_in_words(name, getattr(answer.metrics, name), most)}"
        for name, most in broken(answer.metrics, limits)
    )
    if solver != "auto" and not is_proved:
        message = f"the {solver} plan does not keep {limits_in_words(limits)}: it has {figures}"
        return InfeasibleError(f"{message}. Try {as_given('solver', 'auto')}", nearest=answer.metrics)
    for name, most in limits:
        each = _solve(dict(enumerate(job for job, _ in tried)), [name], ()).values()
        alone = min(each, key=lambda one: one.value)
        if alone.value > most:
            bound = min(one.lower_bound or 0.0 for one in each)
            least = "the least possible is" if bound >= alone.value else "the least found is"
            message = f"{_none(is_proved or bound > most)} on {fleet} with {limits_in_words(((name, most),))}"
            figure = _over_in_words(name, alone.value, most)
            return InfeasibleError(f"{message}: {least} {figure}", nearest=alone.metrics)
    return InfeasibleError(
        f"{_none(is_proved)} on {fleet} with {limits_in_words(limits)}"
        f"{', though each can be kept alone' if len(limits) > 1 else ''}: the nearest has {figures}",
        nearest=answer.metrics,
    )


def _none(is_proved: bool) -> str:
    return "there is no plan" if is_proved else "no plan was found"


def _no_room(job: Job, reason: Mapping[str, Any]) -> InfeasibleError:
    stage, fleet = job.stages[reason["stage"]], job.fleet or {}
    if not reason["alone"]:
        fewest = sum(
            min(one.devices for one in stage.configs if one.gpu in fleet and not job.straddles(one))
            for stage in job.stages
        )
        need = (
            f"the {len(job.stages)} stages need at least {fewest:,} GPUs"
            if fewest > sum(fleet.values())
            else f"the other stages take the GPUs that it runs on ({runs_on(stage)})"
        )
        room = "has no room" if reason["proved"] else "seems to have no room"
        return InfeasibleError(f"{shorthand(fleet)} {room} for stage {stage.name!r}: {need}", fewest_gpus=fewest)
    rows = [config for config in stage.configs if config.gpu in fleet]
    allowed = [config for config in rows if not job.straddles(config)]
    if not rows:
        cause = f"its profile has no row for {' or '.join(fleet)}, only for {runs_on(stage)}"
    elif not allowed:
        cause = f"every row takes part of a second server, which only {as_given('rules', 'streamwise')} allows"
    else:
        narrowest = min(allowed, key=lambda config: config.devices)
        cause = f"its narrowest replica takes {narrowest.devices} {narrowest.gpu}"
    return InfeasibleError(f"stage {stage.name!r} cannot run on {shorthand(fleet)}: {cause}")


def _over_in_words(name: str, figure: float, most: float) -> str:
    """A figure that is over its limit, with all its digits if they would print alike."""
    words = format_metric(name, figure)
    return words if words != format_metric(name, most) else f"{words} ({figure} against {most})"
