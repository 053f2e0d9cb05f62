"""The allocation of a fleet to a workflow."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

from loadmaster.errors import InputError
from loadmaster.record import Record
from loadmaster.results.text import headed, table
from loadmaster.serving import goals, variants
from loadmaster.serving.fleet import shorthand
from loadmaster.serving.goals import Limits, Objective
from loadmaster.serving.metrics import (
    GpuUsage,
    GroupMetrics,
    ServingMetrics,
    allocation_table,
    figures_in_words,
    servers_table,
    usage_line,
)
from loadmaster.serving.saved import ServingResult
from loadmaster.serving.scaling import USUAL_UTILIZATION, ServingCapacity, scale_serving
from loadmaster.serving.solving import Solver, broken
from loadmaster.serving.variants import Choices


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

    def __str__(self) -> str:
        within = f" with {goals.in_words(self.limits)}" if self.limits else ""
        how = f"least {self.objective}" if self.solver == "auto" else f"{self.solver} plan for {self.objective}"
        return "\n\n".join(
            [
                f"{self.workflow.name} on {shorthand(self.fleet)}: {how}{within}",
                f"{allocation_table(self.metrics)}\n{usage_line(self.metrics.usage)}",
                f"{self._comparison()}\n{self._verdict()}",
                *([self._variants_table()] if self.variants else []),
                *([servers_table(self.metrics.servers)] if self.metrics.servers else []),
                *headed("Assumed", self._assumed()),
            ]
        )

    def _comparison(self) -> str:
        ours, naive = figures_in_words(self.metrics), figures_in_words(self.baseline)
        if not self.workflow.playback_s:
            del ours["time to first frame"]
        labels = {"cost": f"cost at {self.pricing} prices"} if self.pricing else {}
        rows = [["", "plan", "naive"], *([labels.get(name, name), ours[name], naive.get(name, "")] for name in ours)]
        if len(goals.factors(self.objective)) > 1:
            rows.append([self.objective, *map(_number, (self.value, goals.value_of(self.baseline, self.objective)))])
        return table([row[:2] for row in rows] if self.solver == "naive" else rows, left=(0,))

    def _verdict(self) -> str:
        verdict = "Optimal." if self.optimal else f"No plan is more than {max(self.gap, 1e-3):.1%} better."
        if self.solver == "naive" or not self.value:
            return verdict
        if over := broken(self.baseline, self.limits):
            return f"{verdict} The naive plan does not keep {goals.in_words(over)}."
        ratio = goals.value_of(self.baseline, self.objective) / self.value
        return f"{verdict} The naive plan's {self.objective} is {_number(ratio, 3)} times as high."

    def _variants_table(self) -> str:
        rows = [
            [variants.in_words(one.choices), "no plan" if one.value is None else _number(one.value)]
            for one in self.variants
        ]
        return f"Variants, by {self.objective}:\n{table(rows, left=(0,), indent=2)}"


def _number(value: float, digits: int = 4) -> str:
    return f"{value:,.0f}" if 10 ** (digits - 1) <= value < 1e9 else f"{value:#.{digits}g}"
