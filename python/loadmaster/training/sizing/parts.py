"""The parts of a cluster's sizing: what it must meet, a size that was tried, and the outcome for a type of GPU."""

from typing import Literal

from loadmaster.record import Record
from loadmaster.results.wording import days_text, money_text
from loadmaster.training.layout import Layout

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


class GpuSizing(Record, frozen=True, kw_only=True):
    """The outcome for one type of GPU."""

    gpu: str
    price_per_gpu_hour: float | None
    most_gpus: int
    """The user's limit, or else the count beyond which more GPUs had stopped paying."""
    size: ClusterSize | None
    """The best that meets the goal, if any does."""
    nearest: ClusterSize | None
    """If none does, the one that came closest."""
    reason: str | None
    """If none does, why."""
    untried_counts: int
    """Counts up to `most_gpus` that the search had no work left for, and no bound rules out."""
    promising_counts: int
    """Those of them that could win if they were a little more efficient than any count from half as many up."""
    lower_bound: float | None
    """No count up to `most_gpus` meets the goal with less of the objective: GPUs, GPU hours or days."""

    @property
    def optimal(self) -> bool:
        """Whether trying every count would give the same."""
        return not self.untried_counts


def goal_text(goal: SizingGoal) -> str:
    """Such as `14 days and a budget of 500,000`."""
    limits = [days_text(goal.deadline_days)] if goal.deadline_days else []
    limits += [f"a budget of {money_text(goal.budget)}"] if goal.budget else []
    return " and ".join(limits) + (", even at the slow end of the likely range" if goal.cautious else "")
