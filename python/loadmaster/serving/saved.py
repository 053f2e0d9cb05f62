"""What the serving planner's results share."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from loadmaster.inputs.results import SavedResult
from loadmaster.inputs.workflow import Workflow
from loadmaster.serving.job import Rules


class ServingResult(SavedResult, frozen=True, kw_only=True):
    """A result with the resolved workflow that it is for."""

    _DESCRIPTIONS: ClassVar[Mapping[str, Callable[[Any], object]]] = {"workflow": Workflow.from_dict}

    workflow: Any
    """A `Workflow`."""
    rules: Rules
    assumptions: tuple[str, ...]
    version: str
    """The loadmaster that made it."""
