"""The figures of one allocation of GPUs to a workflow, and the objectives and limits that are stated in them."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, get_args

from loadmaster.errors import InputError
from loadmaster.hardware.gpu import MAX_GPUS
from loadmaster.record import Record, json_values
from loadmaster.results.document import Folded, Note, Section, Stack, Stacks, Table, left_out, section
from loadmaster.results.text import Printable, paragraphs
from loadmaster.results.wording import counted
from loadmaster.units import format_energy, format_money, format_seconds, parse_count, parse_number, shown
from loadmaster.words import fold, parse_choice

Objective = Literal["ttff_cost", "time", "ttff", "cost", "energy", "time_cost", "energy_cost", "time_energy"]
Limits: TypeAlias = tuple[tuple[str, float], ...]

METRICS: dict[str, tuple[str, Callable[[float], str]]] = {
    "time_s": ("total time", format_seconds),
    "first_chunk_s": ("time to the first chunk", format_seconds),
    "ttff_s": ("time to first frame", format_seconds),
    "tbf_s": ("time between frames", format_seconds),
    "energy_j": ("energy", format_energy),
    "cost": ("cost", format_money),
    "cost_gpus": ("cost of the GPUs in use", format_money),
    "cost_per_hour": ("cost an hour", format_money),
    "gpus": ("number of GPUs", "{:,.0f}".format),
}
"""What a page calls each, and how it is printed."""
COSTS = ("cost", "cost_gpus", "cost_per_hour")

_SHORT_NAMES = {name[:-2]: name for name in METRICS if name.endswith(("_s", "_j"))}
_UNITS: dict[str, dict[str, float]] = {
    "_s": {"ms": 1e-3, "s": 1, "min": 60, "h": 3600},
    "_j": {"J": 1, "kJ": 1e3, "MJ": 1e6, "Wh": 3600, "kWh": 3.6e6},
}
_LIMIT_RANGE = (1e-12, 1e30)
_MOST_SERVER_LINES, _MOST_SERVER_BARS = 24, 32


class GroupMetrics(Record, frozen=True, kw_only=True):
    """Equal replicas of one stage, and what they do for one request."""

    stage: str
    gpu: str
    devices: int
    """The GPUs of each replica."""
    replicas: int
    units: int
    """How many of the stage's units they take between them."""
    time_s: float
    first_s: float | None
    """None if they are so slow that they get no work."""
    energy_j: float | None
    cost_gpus: float | None

    @property
    def gpus(self) -> int:
        """The GPUs of all the replicas."""
        return self.devices * self.replicas


class StageMetrics(Record, frozen=True, kw_only=True):
    """What one stage takes of one request."""

    name: str
    time_s: float
    first_s: float
    energy_j: float | None
    cost: float | None
    """Its GPUs for the whole request, or the price of a stage that has none."""
    gpus: int


class GpuUsage(Record, frozen=True, kw_only=True):
    """What is held of one type of GPU."""

    gpu: str
    used: int
    servers: int
    server_size: int
    available: int | None
    """How many the fleet has, if one was given."""


class Tenant(Record, frozen=True, kw_only=True):
    """Equal replicas on one server."""

    stage: str
    devices: int
    replicas: int


class Servers(Record, frozen=True, kw_only=True):
    """Consecutive servers that are filled alike. Each type's are numbered from 0."""

    gpu: str
    first: int
    count: int
    holds: tuple[Tenant, ...]
    """What each one holds. A replica that is wider than a server is alone, and runs on over the next ones."""


class ServingMetrics(Printable, frozen=True, kw_only=True):
    """The figures of one request. Energy is None unless every group has a power, and costs unless it has a price."""

    time_s: float
    """The stages' times, summed. If they overlap: the longest of one stage's time and the others' first outputs."""
    first_chunk_s: float
    """Until the first chunk has passed through every stage."""
    ttff_s: float
    """Time to first frame: the earliest start at which no unit is late, or under `rules="streamwise"` neither the first
    frame nor the last. With no playback, all of the time."""
    tbf_s: float | None
    """Time between the frames after the first chunk. None if the workflow has no frames."""
    energy_j: float | None
    """Busy power, and idle power for the rest of the request, of the GPUs in use."""
    cost: float | None
    """What is billed: whole servers for all of the time, and the stages with a price of their own."""
    cost_gpus: float | None
    """The GPUs in use alone."""
    cost_per_hour: float | None
    """The rent of the servers."""
    gpus: int
    stages: tuple[StageMetrics, ...]
    groups: tuple[GroupMetrics, ...]
    usage: tuple[GpuUsage, ...]
    servers: tuple[Servers, ...]
    """Where each replica goes. Empty under `rules="streamwise"`, which ignores servers."""

    @property
    def slowest_stage_s(self) -> float:
        """The time of the slowest stage, which total time would approach if the stages overlapped."""
        return max(stage.time_s for stage in self.stages)

    @property
    def rented(self) -> dict[str, int]:
        """The GPUs of each type in the servers that are billed."""
        return rented(self.usage)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, as a saved plan has them under `metrics`."""
        return json_values(self)

    def __repr__(self) -> str:
        return f"<ServingMetrics: {format_seconds(self.time_s)} on {self.gpus:,} GPUs>"

    def __str__(self) -> str:
        return paragraphs(allocation_table(self), Table((), [*figures_in_words(self).items()]), usage_line(self.usage))


def format_metric(name: str, figure: float) -> str:
    """With its unit."""
    return METRICS[name][1](figure)


def parse_metric(name: object, what: str) -> str:
    """A metric by its name, with or without its unit."""
    return parse_choice(_SHORT_NAMES.get(fold(name), name) if isinstance(name, str) else name, what, METRICS)


def parse_objective(name: object, what: str) -> str:
    """An objective by its name. One that is a single metric may have its unit, as a limit does."""
    short = {metric: word for word, metric in _SHORT_NAMES.items() if word in get_args(Objective)}
    return str(parse_choice(short.get(fold(name), name) if isinstance(name, str) else name, what, get_args(Objective)))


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
        parsed[name] = _parse_limit(most, name)
    return tuple(parsed.items())


def _parse_limit(value: object, metric: str) -> float:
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


def limits_in_words(limits: Limits) -> str:
    """Such as `ttff_s within 30 s and cost within 40.00`."""
    return " and ".join(f"{name} within {format_metric(name, most)}" for name, most in limits)


def broken(metrics: ServingMetrics, limits: Limits) -> Limits:
    """The limits that a plan is over."""
    return tuple((name, most) for name, most in limits if getattr(metrics, name) > most)


def shorthand(counts: Mapping[str, int]) -> str:
    """Such as `256xA100+64xH100`."""
    return "+".join(f"{count}x{gpu}" for gpu, count in counts.items() if count)


def figures_in_words(metrics: ServingMetrics) -> dict[str, str]:
    """Each figure that is known, by its label."""
    figures = (
        ("total time", metrics.time_s, format_seconds),
        ("slowest stage", metrics.slowest_stage_s, format_seconds),
        ("first chunk", metrics.first_chunk_s, format_seconds),
        ("time to first frame", metrics.ttff_s, format_seconds),
        ("time between frames", metrics.tbf_s, format_seconds),
        ("cost", metrics.cost, format_money),
        ("energy", metrics.energy_j, format_energy),
        ("GPUs", metrics.gpus, "{:,.0f}".format),
    )
    return {label: words(figure) for label, figure, words in figures if figure is not None}


def allocation_table(metrics: ServingMetrics) -> Table:
    """A line for each group, and for each stage that uses no GPU."""
    rows = []
    for stage in metrics.stages:
        groups = [group for group in metrics.groups if group.stage == stage.name]
        if not groups:
            rows.append([stage.name, "", "no GPU", "", *map(format_seconds, (stage.time_s, stage.first_s))])
        for group in groups:
            times = ("idle", "") if group.first_s is None else map(format_seconds, (group.time_s, group.first_s))
            name = stage.name if group is groups[0] else ""
            rows.append([name, f"{group.replicas:,}", f"{group.devices}x{group.gpu}", f"{group.units:,}", *times])
    return Table(["stage", "replicas", "each on", "units", "time", "first output"], rows, left=(0, 2))


def rented(usage: Sequence[GpuUsage]) -> dict[str, int]:
    """The GPUs of each type in whole servers."""
    return {held.gpu: held.servers * held.server_size for held in usage if held.servers}


def usage_line(usage: Sequence[GpuUsage]) -> str:
    """Such as `Uses 250 of 256 A100 in 32 servers.`"""

    def words(held: GpuUsage) -> str:
        among = "" if held.available is None else f" of {held.available:,}"
        servers = f" in {counted(held.servers, 'server')}" if held.servers else ""
        return f"{held.used:,}{among} {held.gpu}{servers}"

    return f"Uses {', '.join(map(words, usage)) or 'no GPU'}."


def _counts_in_words(counts: Mapping[str, int]) -> str:
    return " + ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "no GPU"


def gpus_by_stage(held: Sequence[tuple[str, str, int]]) -> Stacks:
    """A bar for each stage, from each (stage, type of GPU, count)."""
    types = list(dict.fromkeys(gpu for _, gpu, _ in held))
    counts = {stage: dict.fromkeys(types, 0) for stage, _, _ in held}
    for stage, gpu, count in held:
        counts[stage][gpu] += count
    return Stacks(types, [Stack(stage, [*own.values()], _counts_in_words(own)) for stage, own in counts.items()])


def stage_table(
    held: Sequence[tuple[str, str, int]], about: Mapping[str, str], stages: Sequence[StageMetrics] = ()
) -> Table:
    """A line for each stage, from each (stage, type of GPU, count), and with the times of any `stages`."""
    gpus, times = {bar.label: bar.text for bar in gpus_by_stage(held).rows}, {x.name: x.time_s for x in stages}
    rows = [
        [name, gpus.get(name, "no GPU"), format_seconds(times[name]) if times else "", about.get(name, "")]
        for name in times or gpus
    ]
    return Table(["stage", "GPUs", "time", "what it does"], rows, left=(0, 1, 3), optional=["what it does"])


def servers_section(
    servers: Sequence[Servers], usage: Sequence[GpuUsage], stages: Sequence[str], detail: bool
) -> Section:
    """A line for each run of servers, with replicas as `count x stage (GPUs of each)`."""
    if not servers:
        return section("Servers", Note("The replicas were not assigned to servers."))

    def words(tenant: Tenant) -> str:
        width = f" ({tenant.devices} GPUs)" if tenant.devices > 1 else ""
        return f"{tenant.replicas} x {tenant.stage}{width}" if tenant.replicas > 1 else f"{tenant.stage}{width}"

    kept = servers[: _MOST_SERVER_BARS if detail else _MOST_SERVER_LINES]
    rows = [[run.gpu, _numbers(run), ", ".join(map(words, run.holds))] for run in kept]
    if more := len(servers) - len(kept):
        rows.append(["", "", f"and {more:,} more lines, which the saved plan has"])
    return section(
        "Servers",
        Note("A bar shows the GPUs of each server in its range, or of one replica that is wider than a server."),
        _server_bars(kept, usage, stages) if detail else None,
        left_out(sum(run.count for run in kept), sum(run.count for run in servers), "servers"),
        Folded("The replicas on each", Table((), rows, left=(0, 2))),
    )


def _numbers(run: Servers) -> str:
    return f"{run.first}-{run.first + run.count - 1}" if run.count > 1 else f"{run.first}"


def _server_bars(runs: Sequence[Servers], usage: Sequence[GpuUsage], stages: Sequence[str]) -> Stacks:
    sizes = {held.gpu: held.server_size for held in usage}
    names = list(dict.fromkeys([*stages, *(tenant.stage for run in runs for tenant in run.holds)]))
    rows = []
    for run in runs:
        gpus = {name: sum(each.devices * each.replicas for each in run.holds if each.stage == name) for name in names}
        used = sum(gpus.values())
        size = sizes.get(run.gpu) or used or 1
        # A replica that is wider than a server runs on over the next ones.
        room = size * max(-(-used // size), 1)
        text = _counts_in_words(gpus) + (f", {room - used} free" if room > used else "")
        label = f"{run.gpu} {'servers' if run.count > 1 else 'server'} {_numbers(run)}"
        rows.append(Stack(label, [*gpus.values()], text, room))
    return Stacks(names, rows, "all of its GPUs", own_scales=True)
