"""The sizes of cluster that meet a deadline or a budget."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec

from loadmaster.errors import InputError
from loadmaster.record import json_values
from loadmaster.results.result import SavedResult
from loadmaster.results.text import headed
from loadmaster.training.plan import TrainingPlan, read_plan
from loadmaster.training.sizing import summary
from loadmaster.training.sizing.parts import ClusterSize, GpuSizing, SizingGoal
from loadmaster.units import shown

if TYPE_CHECKING:
    Plans = tuple[TrainingPlan, ...]
else:
    Plans = Any


def _read_plans(saved: object) -> tuple[TrainingPlan, ...]:
    if not isinstance(saved, list | tuple) or not all(isinstance(each, Mapping) and "format" in each for each in saved):
        raise InputError(f"expected a list of training plans, not {shown(saved)}")
    return tuple(map(read_plan, saved))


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

    def __str__(self) -> str:
        return "\n\n".join(
            [
                summary.heading(self.plan, self.goal),
                summary.answers(self.types, self.goal),
                summary.frontier(self.frontier, self.goal),
                *headed(f"Assumed for {self.best}", self.plan.assumptions),
            ]
        )
