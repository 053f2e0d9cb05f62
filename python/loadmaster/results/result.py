"""The base of every result, and of those that carry their resolved inputs and are saved and read back whole."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, TypeVar

import msgspec

from loadmaster.errors import InputError, naming
from loadmaster.files.records import known_fields, strictly, without_format
from loadmaster.files.writing import write_json
from loadmaster.record import json_values
from loadmaster.results.document import Document
from loadmaster.results.text import Printable, as_text
from loadmaster.units import shown

Saved = TypeVar("Saved", bound="SavedResult")

_FIGURES = (1e-100, 1e100)
_DEEPEST = 10
# Terminal escapes, and halves of a character.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class Result(Printable, frozen=True):
    """What a planner returns. Its one view is what it prints and what its page shows."""

    def _view(self, detail: bool) -> Document:
        """What it has to say. `detail` is for a page, which has room for charts and longer tables."""
        raise NotImplementedError

    def details(self) -> str:
        """What `--verbose` prints: the answer, with the breakdowns and assumptions that `print` leaves out."""
        return as_text(self._view(detail=False), verbose=True)

    def __str__(self) -> str:
        return as_text(self._view(detail=False))


class SavedResult(Result, frozen=True, kw_only=True):
    """A result that can be saved. It has no fields, so that a record with fields can be its second base."""

    _KIND: ClassVar[str]
    _DESCRIPTIONS: ClassVar[Mapping[str, Callable[[Any], object]]]
    """The fields that have a `to_dict` of their own, each with its reader. msgspec must take them for `Any`."""
    _SIGNED: ClassVar[Collection[str]] = ()
    """The fields, at any depth, whose figures may be below zero."""

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, which `load_plan` reads back."""
        fields = dict(zip(self.__struct_encode_fields__, msgspec.structs.astuple(self), strict=True))
        # The descriptions go last, since they are long.
        last = {name: fields.pop(name).to_dict() for name in self._DESCRIPTIONS}
        return {"format": f"loadmaster.{self._KIND}/1", **json_values(fields | last)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as JSON, whole or not at all."""
        write_json(path, self.to_dict())

    @classmethod
    def _read(cls: type[Saved], saved: Mapping[str, Any]) -> Saved:
        """The result that `to_dict` wrote."""
        fields = known_fields(without_format(saved, cls._KIND), cls.__struct_encode_fields__, "the plan")
        return result_of(cls, fields, f"not a whole {cls._KIND.replace('_', ' ')} plan")


def result_of(kind: type[Saved], fields: dict[str, Any], problem: str, *, strict: bool = True) -> Saved:
    """The result with these saved fields. Unless `strict`, a number may be written as text."""
    _check_figures({name: value for name, value in fields.items() if name not in kind._DESCRIPTIONS}, "", kind._SIGNED)
    for name, read in kind._DESCRIPTIONS.items():
        if name in fields:
            with naming(name):
                fields[name] = read(fields[name])
    result: Saved = strictly(fields, kind, problem, strict=strict)
    return result


def _check_figures(value: object, where: str, signed: Collection[str], depth: int = 0) -> None:
    """An edited figure must not print as NaN or overflow. msgspec refuses whatever is nested deeper than this looks."""
    if isinstance(value, int | float):
        size = -value if value < 0 and where.rpartition(".")[2] in signed else value
        if value and not _FIGURES[0] <= size <= _FIGURES[1]:
            raise InputError(
                f"{where.lstrip('.')} must be 0 or from {_FIGURES[0]:g} to {_FIGURES[1]:g}, not {shown(value)}"
            )
    elif isinstance(value, str):
        if not value.isprintable() and _UNSAFE.search(value):
            raise InputError(f"{where.lstrip('.')} must be printable text, not {shown(value)}")
    elif hasattr(value, "__array__") or isinstance(value, range):  # msgspec would index it by the names of fields.
        raise InputError(f"{where.lstrip('.')} must be a plain JSON value, not {shown(value)}")
    elif depth < _DEEPEST and isinstance(value, Mapping):
        for key, item in value.items():
            _check_figures(item, f"{where}.{key}", signed, depth + 1)
    elif depth < _DEEPEST and isinstance(value, list | tuple):
        for index, item in enumerate(value):
            _check_figures(item, f"{where}[{index}]", signed, depth + 1)
