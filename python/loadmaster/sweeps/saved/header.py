"""A saved table's columns are known by their names, so that a user may move, add and delete some."""

from collections.abc import Sequence
from typing import NamedTuple

from loadmaster.errors import InputError, warn
from loadmaster.sweeps import limits
from loadmaster.sweeps.columns import FIGURES, Shape
from loadmaster.units import shown
from loadmaster.words import fold

KIND, FORMAT_VERSION = "sweep", 1
FORMAT = f"loadmaster.{KIND}/{FORMAT_VERSION}"

_UNNAMED = ("", "__index_level_0__")  # As pandas saves its index.


class Places(NamedTuple):
    """Where in a file each column is."""

    planner: str
    grid: tuple[str, ...]
    """Every column that is not the planner's."""
    index_of: dict[str, int]


def find_places(names: Sequence[str], label: str) -> Places:
    """From the header of the table that `label` names."""
    if len(names) > limits.COLUMNS:
        raise InputError(f"{label} has {len(names):,} columns, and a sweep's table may have {limits.COLUMNS}")
    folded = set(map(fold, names))
    planner = max(FIGURES, key=lambda planner: len(folded & FIGURES[planner].keys()))
    if "status" not in folded or len(folded & FIGURES[planner].keys()) <= len(FIGURES[planner]) / 2:
        raise InputError(
            f"{label}: its columns are not those of a sweep's table, with status and most of the figures: "
            "give one that a sweep wrote, or name it as points in a spec"
        )
    own, index_of = Shape(planner, {}).kinds, dict[str, int]()
    for index, written in enumerate(names):
        name = fold(written) if fold(written) in own else written
        if name not in _UNNAMED and index_of.setdefault(name, index) != index:
            raise InputError(f"{label} has the column {shown(name)} twice")
    if missing := [name for name in own if name not in index_of]:
        warn(f"{label} has no {' and no '.join(missing)}, so that is left empty")
    return Places(planner, tuple(name for name in index_of if name not in own), index_of)
