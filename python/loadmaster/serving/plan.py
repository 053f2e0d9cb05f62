"""The results of a search: the allocation of a fleet to a workflow, and the frontier of two metrics."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

from loadmaster.errors import InputError
from loadmaster.options import DEFAULT_UTILIZATION
from loadmaster.record import Record
from loadmaster.results.document import (
    MOST_ROWS,
    Bar,
    Bars,
    Document,
    Figures,
    NextStep,
    Note,
    Point,
    Scatter,
    Section,
    Table,
    left_out,
    section,
    spaced,
)
from loadmaster.results.wording import capital, counted
from loadmaster.serving.job import ServingResult
from loadmaster.serving.metrics import (
    METRICS,
    GpuUsage,
    GroupMetrics,
    Limits,
    Objective,
    ServingMetrics,
    allocation_table,
    broken,
    factors,
    figures_in_words,
    format_metric,
    gpus_by_stage,
    limits_in_words,
    servers_section,
    shorthand,
    stage_table,
    usage_line,
    value_of,
)
from loadmaster.serving.scaling import ServingCapacity, scale_serving
from loadmaster.units import format_energy, format_money, format_seconds

Solver = Literal["auto", "greedy", "naive"]
Choices = tuple[tuple[str, str], ...]

_UNITS = {"_s": ", in seconds", "_j": ", in joules"}


class VariantValue(Record, frozen=True, kw_only=True):
    """The best that was found with one combination of choices, by a shorter search if its bound showed it to lose."""

    choices: Choices
    value: float | None
    """None if it has no plan."""


class ServingPlan(ServingResult, frozen=True, kw_only=True):
    """The GPUs that each stage gets. Its `workflow` has the choices that were best, if variants were searched."""

    _KIND: ClassVar[str] = "serving"

    objective: Objective
    limits: Limits
    """Pairs of a metric and its most, which `dict()` takes."""
    solver: Solver
    value: float
    """Of the objective. Among plans that are equally fast, a cheap one is taken."""
    lower_bound: float
    """No allocation within the limits has a lower value, with any number of groups."""
    metrics: ServingMetrics
    baseline: ServingMetrics
    """The naive plan, which heeds neither the objective nor the limits."""
    variants: tuple[VariantValue, ...]
    """Best first. Empty unless they were searched."""
    units_checked: bool = False
    """Whether `ttff_s` follows from every unit. If not, only the first and last frames are known to be in time."""

    def __post_init__(self) -> None:
        if not dict(self.limits).keys() <= METRICS.keys():
            raise InputError(f"a serving plan's limits must be on {', '.join(METRICS)}")
        needed = [*factors(self.objective), *dict(self.limits)]
        for metrics in (self.metrics, self.baseline):
            if not metrics.stages or any(getattr(metrics, name) is None for name in needed):
                raise InputError(f"a serving plan needs its stages and its {', '.join(needed)}")
        if not math.isclose(self.value, value_of(self.metrics, self.objective)) or self.lower_bound > self.value:
            raise InputError(f"a serving plan's value must be its {self.objective}, and no less than its lower_bound")
        super().__post_init__()

    def _usage(self) -> Sequence[GpuUsage]:
        return self.metrics.usage

    @property
    def allocation(self) -> tuple[GroupMetrics, ...]:
        """The groups of replicas, in the order of their stages."""
        return self.metrics.groups

    @property
    def fleet(self) -> dict[str, int]:
        """The GPUs that it could choose from."""
        return {held.gpu: held.available or 0 for held in self.metrics.usage}

    @property
    def optimal(self) -> bool:
        """Whether it is proved that no allocation is better."""
        return self.lower_bound >= self.value

    @property
    def gap(self) -> float:
        """The most by which a better allocation could lower the value, as a fraction of it."""
        return 0.0 if self.optimal else 1 - self.lower_bound / self.value

    def scale(
        self,
        requests_per_minute: float,
        *,
        utilization: float = DEFAULT_UTILIZATION,
        mix: Mapping[str, Mapping[str, float]] | None = None,
    ) -> ServingCapacity:
        """The GPUs that keep up with a rate of requests, each run as in this plan. See `scale_serving`."""
        return scale_serving(
            self.workflow, self.allocation, requests_per_minute, utilization=utilization, mix=mix, rules=self.rules
        )

    def __repr__(self) -> str:
        return f"<ServingPlan {self.workflow.name} on {shorthand(self.fleet)}: {self.objective} {self.value:.4g}>"

    def _view(self, detail: bool) -> Document:
        metrics, groups = self.metrics, self.allocation
        within = f" with {limits_in_words(self.limits)}" if self.limits else ""
        aim = (" \N{MULTIPLICATION SIGN} " if detail else " x ").join(
            METRICS["time_s" if name == "ttff_s" and not self.workflow.playback_s else name][0]
            for name in factors(self.objective)
        )
        held = [(group.stage, group.gpu, group.gpus) for group in groups]
        chosen = f" The best variant is {_in_words(self.variants[0].choices)}." if self.variants else ""
        verdict = "It is proved that no plan is better."
        if not self.optimal:
            verdict = f"No plan is more than {max(self.gap, 1e-3):.1%} better."
        priced = "" if metrics.cost is None else f" and costs {format_money(metrics.cost)}"
        times = (
            Bar(stage.name, stage.time_s, format_seconds(stage.time_s) + ("" if stage.gpus else ", with no GPU"))
            for stage in metrics.stages
        )
        choices = [[_in_words(x.choices), "no plan" if x.value is None else _number(x.value)] for x in self.variants]
        variants = section(f"Variants, by {aim}", Table((), choices, chosen=0))
        return Document(
            kind="Serving plan",
            title=f"{self.workflow.name} on {shorthand(self.fleet)}",
            subtitle=(f"least {aim}" if self.solver == "auto" else f"{self.solver} plan for {aim}")
            + within
            + self._terms(),
            answer=f"On {counted(metrics.gpus, 'GPU')}, one request takes {format_seconds(metrics.time_s)}{priced}."
            + chosen,
            figures=self._figures(),
            brief=[stage_table(held, self._about(), metrics.stages)],
            certainty=[verdict, self._evidence()],
            sections=[
                self._stages(),
                section(
                    "GPUs of each stage",
                    gpus_by_stage(held) if detail else None,
                    allocation_table(metrics),
                    usage_line(metrics.usage),
                ),
                section("Time of each stage", Bars([*times])) if detail else None,
                self._comparison(aim),
                variants if choices else None,
                servers_section(metrics.servers, metrics.usage, [group.stage for group in groups], detail),
            ],
            assumptions=self._assumed(),
            next_step=NextStep("the GPUs that keep up with a rate", ["--requests-per-minute 1"], ".scale(1)"),
            version=self.version,
        )

    def _figures(self) -> Figures:
        metrics, cost = self.metrics, self.metrics.cost
        after = "and playback never stalls after it" if self.units_checked else "but playback may stall after it"
        return {
            "Total time": (format_seconds(metrics.time_s), "for one request"),
            "Time to first frame": (format_seconds(metrics.ttff_s), after) if self.workflow.playback_s else None,
            "Cost": None if cost is None else (format_money(cost), f"billed by whole servers{self._at_prices()}"),
            "Energy": None if metrics.energy_j is None else (format_energy(metrics.energy_j), "for one request"),
            "GPUs": (f"{metrics.gpus:,}", f"in {counted(sum(held.servers for held in metrics.usage), 'server')}"),
        }

    def _comparison(self, aim: str) -> Section:
        ours, naive = figures_in_words(self.metrics), figures_in_words(self.baseline)
        naive_value = value_of(self.baseline, self.objective)
        if not self.workflow.playback_s:
            del ours["time to first frame"]
        rows = [
            [name + self._at_prices() if name == "cost" else name, ours[name], naive.get(name, "")] for name in ours
        ]
        if len(factors(self.objective)) > 1:
            rows.append([aim, _number(self.value), _number(naive_value)])
        if self.solver == "naive":
            return section("Its figures", Table(["", "plan"], [row[:2] for row in rows]))
        verdict = ""
        if over := broken(self.baseline, self.limits):
            verdict = f"The naive plan does not keep {limits_in_words(over)}."
        elif self.value:
            verdict = f"The naive plan's {aim} is {_number(naive_value / self.value, 3)} times as high."
        note = Note(
            "The naive plan shares out the whole fleet by a fixed rule, and heeds neither the aim nor the limits."
        )
        return section("Against the naive plan", Table(["", "plan", "naive"], rows), note, verdict)


class FrontierPoint(Record, frozen=True, kw_only=True):
    """One plan of a frontier."""

    metrics: ServingMetrics
    lower_bound: float
    """No plan that is as good on the first axis is below this on the second."""
    choices: Choices
    """The variants that it needs, if they were searched."""

    @property
    def allocation(self) -> tuple[GroupMetrics, ...]:
        """The groups of replicas."""
        return self.metrics.groups


class ServingFrontier(ServingResult, frozen=True, kw_only=True):
    """Plans that trade one metric against another, over every fleet up to a largest one."""

    _KIND: ClassVar[str] = "serving_frontier"

    axes: tuple[str, str]
    limits: Limits
    points: tuple[FrontierPoint, ...]
    """Rising on the first axis and falling on the second."""

    def __post_init__(self) -> None:
        if not {*self.axes, *dict(self.limits)} <= METRICS.keys():
            raise InputError(f"a frontier's axes and limits must be among {', '.join(METRICS)}")
        if not self.points or any(getattr(point.metrics, name) is None for point in self.points for name in self.axes):
            raise InputError(f"a frontier needs at least one point, each with its {' and '.join(self.axes)}")
        super().__post_init__()

    def _usage(self) -> Sequence[GpuUsage]:
        return self.points[0].metrics.usage

    @property
    def fleet(self) -> dict[str, int]:
        """The most GPUs that it could choose from."""
        return {held.gpu: held.available or 0 for held in self.points[0].metrics.usage}

    def __repr__(self) -> str:
        return f"<ServingFrontier {self.workflow.name}: {len(self.points)} points of {' and '.join(self.axes)}>"

    def _view(self, detail: bool) -> Document:
        (x, y), ends = self.axes, (self.points[0].metrics, self.points[-1].metrics)
        names = {name: METRICS[name][0] for name in (x, y, "time_s")}

        def figure(metrics: ServingMetrics, name: str) -> str:
            return format_metric(name, getattr(metrics, name))

        gaps = [1 - each.lower_bound / value if (value := getattr(each.metrics, y)) else 0 for each in self.points]
        rows, marks = [], []
        for at in spaced(range(len(gaps)), MOST_ROWS if detail else len(gaps)):
            metrics, rent = self.points[at].metrics, shorthand(self.points[at].metrics.rented)
            figures, choices = [figure(metrics, name) for name in names], _in_words(self.points[at].choices)
            rows.append([str(at + 1), *figures, f"{gaps[at]:.1%}", rent, choices])
            marks.append(Point(getattr(metrics, x), getattr(metrics, y), rent, str(at + 1)))
        x_title, y_title = (capital(names[name]) + _UNITS.get(name[-2:], "") for name in (x, y))
        plot = Scatter({"plans": marks}, x_title, y_title, lines=[[mark[:2] for mark in marks]])
        better = "No plan that was found beats one of these on both axes. Lower and further left is better."
        header, texts = ["plan", *names.values(), "gap", "rent", "variants"], (len(names) + 2, len(names) + 3)
        plans = Table(header, rows, texts, optional=["variants", *[*names.values()][2:]])
        first, last = (f"{names[x]} {figure(end, x)} and {names[y]} {figure(end, y)}" for end in ends)
        within = f", with {limits_in_words(self.limits)}" if self.limits else ""
        return Document(
            kind="Serving frontier",
            title=f"{self.workflow.name}: {names[y]} against {names[x]}",
            subtitle=f"on up to {shorthand(self.fleet)}{within}{self._terms()}",
            answer=f"{len(gaps):,} plans are worth choosing among. The first has {first}; the last has {last}."
            if len(gaps) > 1
            else f"One plan is the best that was found on both counts: {first}.",
            figures={
                f"Least {names[name]}": (figure(end, name), f"on {shorthand(end.rented) or 'no GPU'}")
                for name, end in zip((x, y), ends, strict=True)
            },
            brief=[plans],
            certainty=[
                f"The gap is the most by which {names[y]} could be lower at that {names[x]}: {max(gaps):.1%} at worst.",
                self._evidence(),
            ],
            sections=[
                section("The frontier", better, plot) if detail else None,
                section("What to rent for each plan", plans, left_out(len(rows), len(gaps), "plans")),
                self._stages(),
            ],
            assumptions=self._assumed(),
            version=self.version,
        )


def _number(value: float, digits: int = 4) -> str:
    return f"{value:,.0f}" if 10 ** (digits - 1) <= value < 1e9 else f"{value:#.{digits}g}"


def _in_words(choices: Choices) -> str:
    """Such as `upscaler=on hf_vae=fused`."""
    return " ".join(f"{name}={choice}" for name, choice in choices)
