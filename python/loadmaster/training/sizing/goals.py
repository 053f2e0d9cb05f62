"""Reads what a size must meet, and holds sizes against it."""

from collections.abc import Sequence
from typing import Any

from loadmaster.errors import InputError
from loadmaster.training.sizing.offers import Offer
from loadmaster.training.sizing.parts import ClusterSize, SizingGoal, SizingObjective


def read_goal(
    deadline_s: Any, budget: Any, objective: SizingObjective | None, cautious: bool, offers: Sequence[Offer]
) -> SizingGoal:
    """The goal in a user's arguments."""
    if deadline_s is None and budget is None:
        raise InputError("give a deadline, such as 14 days, or a budget, or both")
    if budget is not None and (free := [offer.gpu.name for offer in offers if not offer.price]):
        raise InputError(f"a budget needs a price for a GPU hour, and {free[0]} has none: write {free[0]}=2.50")
    return SizingGoal(
        deadline_days=deadline_s and deadline_s / 86_400,
        budget=budget,
        objective=objective or ("fastest" if deadline_s is None else "fewest"),
        cautious=cautious,
    )


def shares_of(goal: SizingGoal, days: float, cost: float | None) -> tuple[float, float]:
    """Of the deadline and of the budget. 0 for one that is not set."""
    return days / goal.deadline_days if goal.deadline_days else 0, (cost or 0) / goal.budget if goal.budget else 0


def strain_of(goal: SizingGoal, size: ClusterSize) -> float:
    """The share of the deadline or the budget that it takes, whichever is more. Up to 1 meets both."""
    return _slow_strain(goal, size) if goal.cautious else max(shares_of(goal, size.days, size.cost))


def may_miss(goal: SizingGoal, size: ClusterSize) -> bool:
    """Whether it misses the goal at the slow end of its likely range."""
    return _slow_strain(goal, size) > 1


def _slow_strain(goal: SizingGoal, size: ClusterSize) -> float:
    return max(shares_of(goal, size.days, size.cost)) * (size.days_range[1] / size.days)


def rank_of(goal: SizingGoal, size: ClusterSize) -> tuple[float, ...]:
    """Lower is better, among sizes of one type."""
    first = {"fewest": size.gpus, "cheapest": size.gpu_hours, "fastest": size.days}[goal.objective]
    return first, size.days, size.gpus, size.global_batch
