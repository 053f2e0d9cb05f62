"""What the serving planner's results share: their inputs, and being saved and read back."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import msgspec

from loadmaster.inputs.reading import check_format, known_fields
from loadmaster.inputs.workflow import Workflow
from loadmaster.inputs.writing import write_json
from loadmaster.records.errors import InputError
from loadmaster.records.record import json_values
from loadmaster.records.text import Printable
from loadmaster.records.units import shown
from loadmaster.serving.job import Rules

_FORMAT_VERSION = 1
_FIGURES = (1e-100, 1e100)
_DEEPEST = 10


class ServingResult(Printable, frozen=True, kw_only=True):
    """A result with the resolved workflow that it is for."""

    KIND: ClassVar[str]

    workflow: Any
    """A `Workflow`. msgspec cannot read one, so it must not be told."""
    rules: Rules
    assumptions: tuple[str, ...]
    version: str
    """The loadmaster that made it."""

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, which `load_plan` reads back."""
        fields = msgspec.structs.asdict(self)
        # The inputs go last, since they are long.
        inputs = {name: fields.pop(name) for name in reversed(ServingResult.__struct_fields__)}
        values = json_values(fields | inputs | {"workflow": self.workflow.to_dict()})
        return {"format": f"loadmaster.{self.KIND}/{_FORMAT_VERSION}", **values}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as JSON, whole or not at all."""
        write_json(Path(path), self.to_dict())

    def _assumed(self) -> str:
        return "\n  ".join(["Assumed:", *self.assumptions])


Result = TypeVar("Result", bound=ServingResult)


def read_result(kind: type[Result], saved: Mapping[str, Any]) -> Result:
    """The result that `to_dict` wrote."""
    check_format(saved["format"], kind.KIND, _FORMAT_VERSION)
    fields: dict[str, Any] = known_fields(saved, ("format", *kind.__struct_fields__), "the plan")
    del fields["format"]
    _check_figures({name: value for name, value in fields.items() if name != "workflow"}, "")
    if "workflow" in fields:
        fields["workflow"] = Workflow.from_dict(fields["workflow"])
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"not a whole {kind.KIND.replace('_', ' ')} plan: {error}") from None


def _check_figures(value: object, where: str, depth: int = 0) -> None:
    """An edited figure must not print as NaN or overflow. msgspec refuses whatever is nested deeper than this looks."""
    if isinstance(value, int | float):
        if value and not _FIGURES[0] <= value <= _FIGURES[1]:
            raise InputError(
                f"{where.lstrip('.')} must be 0 or from {_FIGURES[0]:g} to {_FIGURES[1]:g}, not {shown(value)}"
            )
    elif depth < _DEEPEST and isinstance(value, Mapping):
        for key, item in value.items():
            _check_figures(item, f"{where}.{key}", depth + 1)
    elif depth < _DEEPEST and isinstance(value, list | tuple):
        for index, item in enumerate(value):
            _check_figures(item, f"{where}[{index}]", depth + 1)
