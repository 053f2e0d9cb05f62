"""What the serving planner's results share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from msgspec.structs import force_setattr

from loadmaster.results.result import SavedResult
from loadmaster.serving.job import Rules
from loadmaster.serving.metrics import GpuUsage
from loadmaster.serving.workflow import Workflow, listed_prices
from loadmaster.serving.workflow.spec import PRICING
from loadmaster.units import format_money

FROM_PROFILES = "Times come from the workflow's profiles, and are only as right as those."


class ServingResult(SavedResult, frozen=True, kw_only=True):
    """A result with the resolved workflow that it is for."""

    _DESCRIPTIONS: ClassVar[Mapping[str, Callable[[Any], object]]] = {"workflow": Workflow.from_dict}

    workflow: Any
    """A `Workflow`."""
    rules: Rules
    pricing: str | None = None
    """The workflow's price list, such as "spot", if that gives the price of any of these GPUs."""
    assumptions: tuple[str, ...]
    version: str
    """The loadmaster that made it."""

    def __post_init__(self) -> None:
        force_setattr(self, "pricing", self.workflow.settings[PRICING] if self._listed() else None)

    def _usage(self) -> Sequence[GpuUsage]:
        """The types of GPU that it is for."""
        raise NotImplementedError

    def _prices(self) -> dict[str, float]:
        held = {one.gpu for one in self._usage()}
        return {gpu.name: gpu.price_per_hour for gpu in self.workflow.gpus if gpu.name in held and gpu.price_per_hour}

    def _listed(self) -> set[str]:
        """The GPUs whose price is the list's. A cluster's own price takes the place of that."""
        return {name for name, _ in self._prices().items() & listed_prices(self.workflow).items()}

    def _at_prices(self) -> str:
        return f" at {self.pricing} prices" if self.pricing else ""

    def _assumed(self) -> tuple[str, ...]:
        """The prices, and then the `assumptions`."""
        listed = self._listed()
        prices = ", ".join(
            f"{name} {format_money(price)}" + (f" ({self.pricing})" if name in listed else "")
            for name, price in self._prices().items()
        )
        others = [name for name in self.workflow.variants.get(PRICING, ()) if listed and name != self.pricing]
        choice = f" The workflow also has {' and '.join(others)} prices." if others else ""
        return (f"A GPU hour costs: {prices}.{choice}", *self.assumptions) if prices else self.assumptions
