"""The sizes of cluster that meet a deadline or a budget."""

from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import msgspec
from msgspec.structs import replace

from loadmaster.errors import InputError, named
from loadmaster.record import Record, json_values
from loadmaster.results.document import (
    MOST_ROWS,
    Document,
    Folded,
    Note,
    Point,
    Scatter,
    Section,
    Table,
    Terms,
    section,
    spaced,
)
from loadmaster.results.result import SavedResult
from loadmaster.results.wording import between, days_text, money_text
from loadmaster.training.layout import Layout
from loadmaster.training.plan import TrainingPlan
from loadmaster.units import format_count, shown

SizingObjective = Literal["fewest", "cheapest", "fastest"]


class ClusterSize(Record, frozen=True, kw_only=True):
    """A number of GPUs of one type, with the best layout on them."""

    gpu: str
    gpus: int
    global_batch: int
    layout: Layout
    days: float
    days_range: tuple[float, float]
    """The likely range, as for a step."""
    gpu_hours: float
    cost: float | None
    """None without a price."""
    mfu: float

    def __str__(self) -> str:
        return f"{self.gpus}x{self.gpu}"


class SizingGoal(Record, frozen=True, kw_only=True):
    """What a size must meet, and what makes one that does better than another."""

    deadline_days: float | None
    budget: float | None
    objective: SizingObjective
    cautious: bool
    """Whether the slow end of the likely range must meet them too."""

    def __str__(self) -> str:
        limits = [days_text(self.deadline_days)] if self.deadline_days else []
        limits += [f"a budget of {money_text(self.budget)}"] if self.budget else []
        return " and ".join(limits) + (", even at the slow end of the likely range" if self.cautious else "")

    def _shares(self, size: ClusterSize, *, slowly: bool = False) -> tuple[float, float]:
        """Of the deadline and of the budget, with 0 for one that is not set. Up to 1 meets it."""
        factor = size.days_range[1] / size.days if slowly or self.cautious else 1
        return factor * (size.days / (self.deadline_days or inf)), factor * ((size.cost or 0) / (self.budget or inf))

    def _strain(self, size: ClusterSize) -> float:
        return max(self._shares(size))


class GpuSizing(Record, frozen=True, kw_only=True):
    """The outcome for one type of GPU."""

    gpu: str
    price_per_gpu_hour: float | None
    most_gpus: int = 0
    """The user's limit, or else the count beyond which more GPUs had stopped paying."""
    size: ClusterSize | None = None
    """The best that meets the goal, if any does."""
    nearest: ClusterSize | None = None
    """If none does, the one that came closest."""
    reason: str | None = None
    """If none does, why."""
    untried_counts: int = 0
    """Counts up to `most_gpus` that the search had no work left for, and no bound rules out."""
    promising_counts: int = 0
    """Those of them that could win if they were a little more efficient than any count from half as many up."""
    lower_bound: float | None = None
    """No count up to `most_gpus` meets the goal with less of the objective: GPUs, GPU hours or days."""

    @property
    def optimal(self) -> bool:
        """Whether trying every count would give the same."""
        return not self.untried_counts


if TYPE_CHECKING:
    Plans = tuple[TrainingPlan, ...]
else:
    Plans = Any

# What the best is called, in a title and in a sentence, and what a better one would be.
_OBJECTIVES = {
    "fewest": ("The fewest GPUs", "smallest", "smaller"),
    "cheapest": ("The cheapest cluster", "cheapest", "cheaper"),
    "fastest": ("The fastest cluster", "fastest", "faster"),
}
_MOST_FRONTIER_ROWS = 12


def _read_plans(saved: object) -> tuple[TrainingPlan, ...]:
    if not isinstance(saved, list | tuple) or not all(isinstance(each, Mapping) and "format" in each for each in saved):
        raise InputError(f"expected a list of training plans, not {shown(saved)}")
    return tuple(map(TrainingPlan._read, saved))


class ClusterSizing(SavedResult, frozen=True, kw_only=True):
    """For each type of GPU, the best count that meets the goal."""

    _KIND: ClassVar[str] = "cluster_sizing"
    _DESCRIPTIONS: ClassVar[Mapping[str, Callable[[Any], object]]] = {"plans": _read_plans}

    goal: SizingGoal
    types: tuple[GpuSizing, ...]
    """Best first. Those that cannot meet the goal come last."""
    frontier: tuple[ClusterSize, ...]
    """The sizes tried that no other beats on both time and cost, slowest first, whether or not they meet the goal.
    Unless every type has a price, each type has its own, by GPU hours."""
    plans: Plans
    """The `TrainingPlan` of each type that meets the goal, in the order of `types`."""

    def __post_init__(self) -> None:
        # Only an edited file can fail these.
        sizes = [each.size for each in self.types if each.size]
        if not sizes or not self.types[0].size or len(sizes) != len(self.plans):
            raise InputError("a sizing needs a size for its first type, and a plan for each size")
        if not all(size.days and size.gpus and size.gpu_hours for size in (*sizes, *self.frontier)):
            raise InputError("every size needs GPUs, days and GPU hours above zero")

    @property
    def best(self) -> ClusterSize:
        """The best size of the best type."""
        return next(each.size for each in self.types if each.size)

    @property
    def plan(self) -> TrainingPlan:
        """The plan for `best`, with its estimate in full and its export."""
        return self.plans[0]

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, which `load_plan` reads back."""
        fields = msgspec.structs.asdict(self) | {"plans": [plan.to_dict() for plan in self.plans]}
        return {"format": f"loadmaster.{self._KIND}/1", **json_values(fields)}

    def __repr__(self) -> str:
        return f"<ClusterSizing {self.plan.model.name}: {self.best}, {self.best.days:.3g} days>"

    def _view(self, detail: bool) -> Document:
        best, goal, plan, planned = self.best, self.goal, self.plan, self.plan._view(detail)
        sought, superlative, _ = _OBJECTIVES[goal.objective]
        tokens, sizes = format_count(plan.tokens or 0), [each.size for each in self.types if each.size]
        missed = f"At the slow end of its likely range {best} misses the goal: {named('cautious')} allows for that."
        table = self._table(sizes, "layout", [str(size.layout) for size in sizes])
        unable = " or ".join(each.gpu for each in self.types if not each.size)
        first, *others = (f"{each.gpu}: {self._verdict(each)}." for each in self.types)
        return replace(
            planned,
            kind="Cluster sizing",
            title=f"{sought} to train {plan.model.name} within {goal}",
            subtitle=f"{tokens} tokens in sequences of {plan.seq_len:,}, {plan.framework}",
            answer=f"The {superlative} cluster that was found to meet the goal is {best.gpus:,} {best.gpu}. "
            f"It trains {tokens} tokens in {days_text(best.days)}.",
            figures={
                "GPUs": (f"{best.gpus:,}", best.gpu),
                "Whole run": (days_text(best.days), f"likely {_likely(best)}"),
                **{name: planned.figures[name] for name in ("Cost", "One step", "Memory")},
            },
            brief=[
                table,
                f"No size of {unable} was found that meets it." if unable else None,
                Terms([("Layout:", str(best.layout))]),
            ],
            warnings=[missed if max(goal._shares(best, slowly=True)) > 1 else "", *planned.warnings],
            certainty=[first, planned.certainty[0], *others, *planned.certainty[1:]],
            sections=[
                section("The best size of each type", table),
                self._frontier(detail),
                *(planned.sections if detail else [plan.best._summary(f"The best layout on {best}")]),
            ],
            assumptions=[f"{planned.title}, {planned.subtitle}", *plan.assumptions],
        )

    def _verdict(self, sizing: GpuSizing) -> str:
        if sizing.size is None:
            return sizing.reason or "nothing was found"
        better = _OBJECTIVES[self.goal.objective][2]
        within = "" if self.goal.objective == "fewest" else f" up to {sizing.most_gpus:,}"
        if sizing.optimal:
            return f"no {better} count{within} would do"
        untried = f"{sizing.untried_counts:,} other counts{within} were not tried"
        if sizing.promising_counts:
            better = f"{sizing.promising_counts:,} may be a little better"
            return f"{untried}, of which {better}: raise {named('max_searches')}"
        return f"no {better} count is likely to do, but {untried}"

    def _table(self, sizes: Sequence[ClusterSize], last: str, last_cells: Sequence[str]) -> Table:
        rows = [
            [
                str(size),
                f"{size.global_batch:,}",
                days_text(size.days),
                _likely(size),
                format_count(size.gpu_hours),
                money_text(size.cost) if size.cost else "",
                f"{size.mfu:.1%}",
                last_cell,
            ]
            for size, last_cell in zip(sizes, last_cells, strict=True)
        ]
        header = ["GPUs", "batch", "time", "likely", "GPU hours", "cost", "MFU", last]
        chosen = sizes.index(self.best) if self.best in sizes else None
        return Table(header, rows, (0, 7), chosen, ("layout", "MFU", "GPU hours"))

    def _frontier(self, detail: bool) -> Section:
        """The frontier, or evenly spaced points of a long one."""
        kept = spaced(self.frontier, MOST_ROWS if detail else _MOST_FRONTIER_ROWS)
        some = f" ({len(kept)} of {len(self.frontier)} points)" if len(kept) < len(self.frontier) else ""
        meets = ["yes" if self.goal._strain(size) <= 1 else "no" for size in kept]
        return section(
            f"Time against cost{some}",
            Note("The sizes that no other beats on both, and each type's best. Lower and further left is better."),
            self._plot(kept) if detail else None,
            Note("Each number is a count of GPUs, and the ring marks the answer."),
            Folded("The figures", self._table(kept, "meets the goal", meets)),
        )

    def _plot(self, frontier: Sequence[ClusterSize]) -> Scatter:
        goal, sizes = self.goal, dict.fromkeys([*frontier, *(each.size for each in self.types if each.size)])
        is_priced = all(size.cost for size in sizes)

        def place(size: ClusterSize) -> tuple[float, float]:
            return size.days, size.cost if is_priced and size.cost else size.gpu_hours

        series: dict[str, list[Point]] = {}
        for size in sizes:
            point = Point(*place(size), f"{size}: {days_text(size.days)}", f"{size.gpus:,}", size == self.best)
            series.setdefault(size.gpu, []).append(point)
        return Scatter(
            series,
            "Days",
            "Cost" if is_priced else "GPU hours",
            lines=[[*map(place, frontier)]] if is_priced or len(series) == 1 else (),
            x_limit=("deadline", goal.deadline_days) if goal.deadline_days else None,
            y_limit=("budget", goal.budget) if goal.budget and is_priced else None,
        )


def _likely(size: ClusterSize) -> str:
    return between(*map(days_text, size.days_range))
