"""Objectives and limits, in the words that users give them."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, TypeAlias, get_args

from loadmaster.errors import InputError
from loadmaster.hardware.gpu_fields import MAX_GPUS
from loadmaster.serving.fleet import shorthand
from loadmaster.serving.job import COSTS, Job
from loadmaster.serving.metrics import ServingMetrics
from loadmaster.units import format_energy, format_money, format_seconds, parse_count, parse_number, shown
from loadmaster.words import fold, parse_choice

Objective = Literal["ttff_cost", "time", "ttff", "cost", "energy", "time_cost", "energy_cost", "time_energy"]
Limits: TypeAlias = tuple[tuple[str, float], ...]

METRICS: dict[str, Callable[[float], str]] = {
    **dict.fromkeys(("time_s", "first_chunk_s", "ttff_s", "tbf_s"), format_seconds),
    "energy_j": format_energy,
    **dict.fromkeys(COSTS, format_money),
    "gpus": "{:,.0f}".format,
}
"""Each metric, and how it is printed."""
METRIC_NAMES = {
    "time_s": "total time",
    "first_chunk_s": "time to the first chunk",
    "ttff_s": "time to first frame",
    "tbf_s": "time between frames",
    "energy_j": "energy",
    "cost": "cost",
    "cost_gpus": "cost of the GPUs in use",
    "gpus": "number of GPUs",
}
"""For the reader of a page, who may not know the short ones."""

_SHORT_NAMES = {name[:-2]: name for name in METRICS if name.endswith(("_s", "_j"))}
_UNITS: dict[str, dict[str, float]] = {
    "_s": {"ms": 1e-3, "s": 1, "min": 60, "h": 3600},
    "_j": {"J": 1, "kJ": 1e3, "MJ": 1e6, "Wh": 3600, "kWh": 3.6e6},
}
_LIMIT_RANGE = (1e-12, 1e30)


def parse_metric(name: object, what: str) -> str:
    """A metric by its name, with or without its unit."""
    return parse_choice(_SHORT_NAMES.get(fold(name), name) if isinstance(name, str) else name, what, METRICS)


def parse_objective(name: object, what: str) -> Objective:
    """An objective by its name. One that is a single metric may have its unit, as a limit does."""
    short = {metric: word for word, metric in _SHORT_NAMES.items() if word in get_args(Objective)}
    objective: Objective = parse_choice(
        short.get(fold(name), name) if isinstance(name, str) else name, what, get_args(Objective)
    )
    return objective


def factors(objective: str) -> list[str]:
    """The metrics whose product an objective is."""
    return [_SHORT_NAMES.get(word, word) for word in objective.split("_")]


def value_of(metrics: ServingMetrics, objective: str) -> float:
    """An objective's value."""
    return float(math.prod(getattr(metrics, name) for name in factors(objective)))


def parse_limits(limits: object, what: str) -> Limits:
    """The most that each metric may be, from a mapping such as `{"ttff": "30 s", "cost": 40}`."""
    if not isinstance(limits, Mapping):
        raise InputError(f"{what} must be a mapping such as {{'ttff_s': 30}}, not {shown(limits)}")
    parsed: dict[str, float] = {}
    for written, most in limits.items():
        name = parse_metric(written, "a limit's name")
        if name in parsed:
            raise InputError(f"{what} has {name} twice")
        parsed[name] = _amount(most, name)
    return tuple(parsed.items())


def _amount(value: object, metric: str) -> float:
    scale, what = 1.0, f"the limit on {metric}"
    if metric == "gpus":
        return float(parse_count(value, what, most=MAX_GPUS))
    if isinstance(value, str):
        value = value.strip().strip("$") if metric in COSTS else value
        parts = re.fullmatch(r"(.*[0-9.]) ?([a-z]+)", value.strip(), re.IGNORECASE)
        if parts and (units := _UNITS.get(metric[-2:])):
            value, scale = parts[1], units[parse_choice(parts[2], f"the unit of {what}", units)]
    least, most = _LIMIT_RANGE
    if not least <= (amount := scale * parse_number(value, what)) <= most:
        raise InputError(f"{what} must be above zero and at most {most:g}, not {shown(value)}")
    return amount


def in_words(limits: Limits) -> str:
    """Such as `ttff_s within 30 s and cost within 40.00`."""
    return " and ".join(f"{name} within {METRICS[name](most)}" for name, most in limits)


def over_in_words(name: str, figure: float, most: float) -> str:
    """A figure that is over its limit, with all its digits if they would print alike."""
    words = METRICS[name](figure)
    return words if words != METRICS[name](most) else f"{words} ({figure} against {most})"


def check_known(job: Job, metrics: Iterable[str]) -> None:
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
