"""A sweep's spec, checked for all that does not depend on a point."""

import contextlib
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from loadmaster.errors import InputError, naming
from loadmaster.files import as_path, check_format, file_label, known_fields, read_document
from loadmaster.sweeps import limits
from loadmaster.sweeps.axes import Axis, grid_axis, points_axis
from loadmaster.sweeps.columns import Shape, as_text
from loadmaster.sweeps.keys import Keys
from loadmaster.sweeps.notes import SEPARATOR
from loadmaster.sweeps.planners import PLANNERS
from loadmaster.sweeps.planners.planner import Arguments
from loadmaster.sweeps.ranges import is_range
from loadmaster.units import shown
from loadmaster.words import parse_choice

SpecLike: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]

_FORMAT_VERSION = 1
_MOST_LISTED, _LONGEST_VALUE = 16, 120


class Spec(NamedTuple):
    """What was asked for. The last axis changes fastest."""

    planner: str
    fixed: Arguments
    axes: tuple[Axis, ...]
    path: Path | None
    """The file that it is from."""
    points_path: Path | None

    @property
    def shape(self) -> Shape:
        return Shape(self.planner, {column.name: column.kind for axis in self.axes for column in axis})

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(len(axis[0].labels) for axis in self.axes)

    @property
    def fixed_text(self) -> str | None:
        """What all points share, for a reader of the table."""
        varied = {column.key for axis in self.axes for column in axis}
        entries = (f"{key}={_in_brief(value)}" for key, value in self.fixed.items() if key not in varied)
        return SEPARATOR.join(entries) or None

    def named(self) -> contextlib.AbstractContextManager[None]:
        """Puts its file's name in front of an `InputError`."""
        return naming(file_label(self.path)) if self.path else contextlib.nullcontext()


def _in_brief(value: Any) -> str:
    if getattr(value, "ndim", 0) > 0 or (isinstance(value, list | tuple) and len(value) > _MOST_LISTED):
        return f"{len(value):,} values"
    text = " ".join(as_text(value).encode(errors="replace").decode().split())
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."


def read_spec(source: SpecLike) -> Spec:
    """The spec in a mapping, or in a YAML or JSON file."""
    if isinstance(source, Mapping):
        return _checked(source, None)
    path = as_path(source, "a sweep's spec, if it is not a mapping,")
    document = read_document(path)
    with naming(file_label(path)):
        return _checked(document, path)


def _checked(document: object, path: Path | None) -> Spec:
    if isinstance(document, Mapping) and "format" in document:  # First, since a newer format may have new keys.
        check_format(document["format"], "sweep_spec", _FORMAT_VERSION)
    fields = known_fields(document, ("format", "planner", "fixed", "grid", "points"), "the spec")
    if fields.get("planner") is None:
        raise InputError(f"the spec has no planner: choose from {', '.join(PLANNERS)}")
    planner = parse_choice(fields["planner"], "planner", PLANNERS)
    keys = Keys(planner)
    fixed = {key: value for _, key, value in _entries(fields, "fixed", keys) if value is not None}
    axes: list[Axis] = []
    for entry in _entries(fields, "grid", keys):
        axes.append(grid_axis(*entry))
        _check_count(axes)  # Before any more are written out.
    in_grid = {axis[0].key for axis in axes}
    if both := sorted(in_grid & fixed.keys()):
        raise InputError(f"{both[0]} is in both fixed and grid: keep one")

    points_path = None
    if fields.get("points") is not None:
        points_path = (path.parent if path else Path()) / os.path.expanduser(as_path(fields["points"], "points"))  # noqa: PTH111 (It never raises.)
        axes.insert(0, points_axis(points_path, keys, fixed))
        if both := [column.name for column in axes[0] if column.key in in_grid]:
            raise InputError(f"{both[0]} is in both the points and the grid: keep one")
    if not axes:
        raise InputError("the spec has nothing to sweep: give it a grid, or a CSV file as points")
    keys.check_whole([*fixed, *(column.key for axis in axes for column in axis)], "the spec")
    _check_fixed(planner, fixed)
    _check_count(axes)
    return Spec(planner, fixed, tuple(axes), path, points_path)


def _check_count(axes: list[Axis]) -> None:
    if (count := math.prod(len(axis[0].labels) for axis in axes)) > limits.POINTS:
        raise InputError(
            f"the spec has {count:,} points or more, and a sweep may have {limits.POINTS:,}: narrow the grid"
        )


def _entries(fields: Mapping[str, object], part: str, keys: Keys) -> list[tuple[str, str, Any]]:
    """The column's name, the planner's and the value, for each entry of `fixed` or `grid`."""
    entries = {} if fields.get(part) is None else fields[part]
    if not isinstance(entries, Mapping):
        raise InputError(f"{part} must be a mapping of the planner's arguments to values, not {shown(entries)}")
    return [(*names, entries[written]) for written, names in keys.of(entries, part).items()]


def _check_fixed(planner: str, fixed: Arguments) -> None:
    with naming("fixed"):
        for key, value in fixed.items():
            if is_range(value) and key not in ("global_batch", "settings"):
                raise InputError(f"{key} is a range: move it to grid")
            outer, _, inner = key.partition(".")
            PLANNERS[planner].check(outer, {inner: value} if inner else value)
