"""The figures of one allocation of GPUs to a workflow."""

from collections.abc import Sequence
from typing import Any

from loadmaster.record import Record, json_values
from loadmaster.results.text import Printable, table
from loadmaster.units import format_energy, format_money, format_seconds

_MOST_SERVER_LINES = 24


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
    first_chunk_s: float
    """Until the first chunk has passed through every stage."""
    ttff_s: float
    """Time to first frame: the earliest start at which no unit is late, or under `rules="streamwise"` neither the first
    frame nor the last. With no playback, all of the time."""
    tbf_s: float | None
    """Time between the frames after the first chunk. None if the workflow has no frames."""
    energy_j: float | None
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
        figures = table(list(figures_in_words(self).items()), left=(0,))
        return "\n\n".join([allocation_table(self), figures, usage_line(self.usage)])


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


def allocation_table(metrics: ServingMetrics) -> str:
    """A line for each group, and for each stage that uses no GPU."""
    rows = [["stage", "replicas", "each on", "units", "time", "first output"]]
    for stage in metrics.stages:
        groups = [group for group in metrics.groups if group.stage == stage.name]
        if not groups:
            rows.append([stage.name, "", "no GPU", "", *map(format_seconds, (stage.time_s, stage.first_s))])
        for group in groups:
            times = ("idle", "") if group.first_s is None else map(format_seconds, (group.time_s, group.first_s))
            name = stage.name if group is groups[0] else ""
            rows.append([name, f"{group.replicas:,}", f"{group.devices}x{group.gpu}", f"{group.units:,}", *times])
    return table(rows, left=(0, 2))


def rented(usage: Sequence[GpuUsage]) -> dict[str, int]:
    """The GPUs of each type in whole servers."""
    return {held.gpu: held.servers * held.server_size for held in usage if held.servers}


def usage_line(usage: Sequence[GpuUsage]) -> str:
    """Such as `Uses 250 of 256 A100 in 32 servers.`"""

    def words(held: GpuUsage) -> str:
        among = "" if held.available is None else f" of {held.available:,}"
        servers = f" in {held.servers:,} server{'s' * (held.servers > 1)}" if held.servers else ""
        return f"{held.used:,}{among} {held.gpu}{servers}"

    return f"Uses {', '.join(map(words, usage)) or 'no GPU'}."


def servers_table(servers: Sequence[Servers]) -> str:
    """A line for each run of servers, with replicas as `count x stage (GPUs of each)`."""

    def words(tenant: Tenant) -> str:
        width = f" ({tenant.devices} GPUs)" if tenant.devices > 1 else ""
        return f"{tenant.replicas} x {tenant.stage}{width}" if tenant.replicas > 1 else f"{tenant.stage}{width}"

    rows = [
        [
            run.gpu,
            f"{run.first}-{run.first + run.count - 1}" if run.count > 1 else f"{run.first}",
            ", ".join(map(words, run.holds)),
        ]
        for run in servers[:_MOST_SERVER_LINES]
    ]
    if more := len(servers[_MOST_SERVER_LINES:]):
        rows.append(["", "", f"and {more:,} more lines, which the saved plan has"])
    return f"Servers:\n{table(rows, left=(0, 2), indent=2)}"
