"""One call of the core's search, and the reason when it finds no plan."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from loadmaster import _core
from loadmaster.errors import InfeasibleError
from loadmaster.serving import goals
from loadmaster.serving.allocations import runs_on
from loadmaster.serving.fleet import shorthand
from loadmaster.serving.goals import Limits
from loadmaster.serving.job import Job
from loadmaster.serving.metrics import ServingMetrics
from loadmaster.serving.variants import Choices

Solver = Literal["auto", "greedy", "naive"]
Effort = Literal["default", "thorough"]
Found = TypeVar("Found")

EFFORTS: dict[Effort, int] = {"default": 1, "thorough": 16}
"""How many times the usual work each may take."""


class Answer(NamedTuple):
    """The best plan found, which is over a limit if none was found within them."""

    metrics: ServingMetrics
    value: float
    lower_bound: float | None
    """None if it is proved that no plan keeps the limits."""
    baseline: ServingMetrics


def solve(job: Job, factors: Sequence[str], limits: Limits, solver: Solver = "auto", effort: int = 1) -> Answer:
    """Raises InfeasibleError if the fleet has no room for the stages."""
    request = {
        "fleet": job.core_fleet,
        "order": [list(job.offers).index(name) for name in job.fleet or ()],
        "goal": {"factors": factors, "limits": limits},
        "solver": solver,
        "effort": effort,
    }
    found = unless_no_room(job, _core.plan_serving(job.core, msgspec.json.encode(request)))
    return Answer(job.metrics(found["plan"]), found["value"], found["lower_bound"], job.metrics(found["naive"]))


def unless_no_room(job: Job, result: bytes) -> Any:
    """What the core found."""
    decoded = msgspec.json.decode(result)
    if "Err" in decoded:
        raise _no_room(job, decoded["Err"])
    return decoded["Ok"]


def with_room(jobs: Mapping[Choices, Job], search: Callable[[Job], Found]) -> dict[Choices, Found]:
    """What a search finds for each variant that the fleet has room for, of which there must be one."""
    found, refusals = {}, []
    for choices, job in jobs.items():
        try:
            found[choices] = search(job)
        except InfeasibleError as refusal:
            refusals.append(refusal)
    if not found:
        raise min(refusals, key=lambda refusal: refusal.fewest_gpus or math.inf)
    return found


def broken(metrics: ServingMetrics, limits: Limits) -> Limits:
    """The limits that a plan is over."""
    return tuple((name, most) for name, most in limits if getattr(metrics, name) > most)


def over_limits(tried: Sequence[tuple[Job, Answer]], limits: Limits, solver: Solver) -> InfeasibleError:
    """Names the limit that cannot be kept even alone, or else those that cannot be kept together."""
    job, answer = min(tried, key=lambda one: max(getattr(one[1].metrics, name) / most for name, most in limits))
    fleet, is_proved = shorthand(job.fleet or {}), all(answer.lower_bound is None for _, answer in tried)
    figures = " and ".join(
        f"{name} {goals.over_in_words(name, getattr(answer.metrics, name), most)}"
        for name, most in broken(answer.metrics, limits)
    )
    if solver != "auto" and not is_proved:
        message = f"the {solver} plan does not keep {goals.in_words(limits)}: it has {figures}. Try solver 'auto'"
        return InfeasibleError(message, nearest=answer.metrics)
    for name, most in limits:
        each = [solve(job, [name], ()) for job, _ in tried]
        alone = min(each, key=lambda one: one.value)
        if alone.value > most:
            bound = min(one.lower_bound or 0.0 for one in each)
            least = "the least possible is" if bound >= alone.value else "the least found is"
            message = f"{_none(is_proved or bound > most)} on {fleet} with {goals.in_words(((name, most),))}"
            figure = goals.over_in_words(name, alone.value, most)
            return InfeasibleError(f"{message}: {least} {figure}", nearest=alone.metrics)
    return InfeasibleError(
        f"{_none(is_proved)} on {fleet} with {goals.in_words(limits)}"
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
        cause = "each of its rows would take part of a second server, which only rules='streamwise' allows"
    else:
        narrowest = min(allowed, key=lambda config: config.devices)
        cause = f"its narrowest replica takes {narrowest.devices} {narrowest.gpu}"
    return InfeasibleError(f"stage {stage.name!r} cannot run on {shorthand(fleet)}: {cause}")
