"""The allocation of a fleet to a workflow."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

from loadmaster.errors import InputError
from loadmaster.record import Record
from loadmaster.results.document import Bar, Bars, Document, Figures, Finding, Note, Section, Table, section
from loadmaster.results.wording import counted
from loadmaster.serving import goals, variants
from loadmaster.serving.fleet import shorthand
from loadmaster.serving.goals import METRIC_NAMES, Limits, Objective
from loadmaster.serving.metrics import (
    GpuUsage,
    GroupMetrics,
    ServingMetrics,
    allocation_table,
    figures_in_words,
    gpus_by_stage,
    servers_section,
    usage_line,
)
from loadmaster.serving.saved import FROM_PROFILES, ServingResult
from loadmaster.serving.scaling import USUAL_UTILIZATION, ServingCapacity, scale_serving
from loadmaster.serving.solving import Solver, broken
from loadmaster.serving.variants import Choices
from loadmaster.units import format_energy, format_money, format_seconds


class VariantValue(Record, frozen=True, kw_only=True):
    """The best that was found with one combination of choices."""

    choices: Choices
    value: float | None
    """None if it has no plan."""


class ServingPlan(ServingResult, frozen=True, kw_only=True):
    """The GPUs that each stage gets. Its `workflow` has the choices that were best, if variants were searched."""

    _KIND: ClassVar[str] = "serving"

    objective: Objective
    limits: Limits
    solver: Solver
    value: float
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
        if not dict(self.limits).keys() <= goals.METRICS.keys():
            raise InputError(f"a serving plan's limits must be on {', '.join(goals.METRICS)}")
        needed = [*goals.factors(self.objective), *dict(self.limits)]
        for metrics in (self.metrics, self.baseline):
            if not metrics.stages or any(getattr(metrics, name) is None for name in needed):
                raise InputError(f"a serving plan needs its stages and its {', '.join(needed)}")
        if not math.isclose(self.value, goals.value_of(self.metrics, self.objective)) or self.lower_bound > self.value:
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
        utilization: float = USUAL_UTILIZATION,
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
        within = f" with {goals.in_words(self.limits)}" if self.limits else ""
        names = " \N{MULTIPLICATION SIGN} ".join(METRIC_NAMES[name] for name in goals.factors(self.objective))
        aim = names if detail else self.objective
        priced = "" if metrics.cost is None else f" and costs {format_money(metrics.cost)}"
        times = (
            Bar(stage.name, stage.time_s, format_seconds(stage.time_s) + ("" if stage.gpus else ", with no GPU"))
            for stage in metrics.stages
        )
        choices = [
            [variants.in_words(x.choices), "no plan" if x.value is None else _number(x.value)] for x in self.variants
        ]
        return Document(
            kind="Serving plan",
            title=f"{self.workflow.name} on {shorthand(self.fleet)}",
            joint=": ",
            subtitle=(f"least {aim}" if self.solver == "auto" else f"{self.solver} plan for {aim}") + within,
            answer=f"On {counted(metrics.gpus, 'GPU')}, one request takes {format_seconds(metrics.time_s)}{priced}.",
            figures=self._figures(),
            certainty=[FROM_PROFILES],
            sections=[
                section(
                    "GPUs of each stage",
                    gpus_by_stage([(group.stage, group.gpu, group.gpus) for group in groups]) if detail else None,
                    allocation_table(metrics),
                    usage_line(metrics.usage),
                ),
                section("Time of each stage", Bars([*times])) if detail else None,
                self._comparison(aim, detail),
                section(f"Variants, by {aim}", Table((), choices, chosen=0), lead=f"Variants, by {aim}:")
                if choices
                else None,
                servers_section(metrics.servers, metrics.usage, [group.stage for group in groups], detail),
            ],
            assumptions=self._assumed(),
            version=self.version,
        )

    def _figures(self) -> Figures:
        metrics, cost = self.metrics, self.metrics.cost
        after = "with no unit late after it" if self.units_checked else "but playback may stall after it"
        return {
            "Total time": (format_seconds(metrics.time_s), "for one request"),
            "Time to first frame": (format_seconds(metrics.ttff_s), after) if self.workflow.playback_s else None,
            "Cost": None if cost is None else (format_money(cost), f"billed by whole servers{self._at_prices()}"),
            "Energy": None if metrics.energy_j is None else (format_energy(metrics.energy_j), "for one request"),
            "GPUs": (f"{metrics.gpus:,}", f"in {counted(sum(held.servers for held in metrics.usage), 'server')}"),
        }

    def _comparison(self, aim: str, detail: bool) -> Section:
        ours, naive = figures_in_words(self.metrics), figures_in_words(self.baseline)
        naive_value = goals.value_of(self.baseline, self.objective)
        if not self.workflow.playback_s:
            del ours["time to first frame"]
        rows = [
            [name + self._at_prices() if name == "cost" else name, ours[name], naive.get(name, "")] for name in ours
        ]
        if len(goals.factors(self.objective)) > 1:
            rows.append([aim, _number(self.value), _number(naive_value)])
        proved = "It is proved that no plan is better." if detail else "Optimal."
        verdict = proved if self.optimal else f"No plan is more than {max(self.gap, 1e-3):.1%} better."
        if self.solver == "naive":
            return section("Its figures", Table(["", "plan"], [row[:2] for row in rows]), Finding("certainty", verdict))
        if over := broken(self.baseline, self.limits):
            verdict += f" The naive plan does not keep {goals.in_words(over)}."
        elif self.value:
            verdict += f" The naive plan's {aim} is {_number(naive_value / self.value, 3)} times as high."
        return section(
            "Against the naive plan",
            Table(["", "plan", "naive"], rows),
            Note(
                "The naive plan shares out the whole fleet by a fixed rule, and heeds neither the aim nor the limits."
            ),
            Finding("certainty", verdict),
        )


def _number(value: float, digits: int = 4) -> str:
    return f"{value:,.0f}" if 10 ** (digits - 1) <= value < 1e9 else f"{value:#.{digits}g}"
