"""The columns of a sweep's table: a point's values, then its outcome, then its planner's figures."""

import json
import math
import os
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from loadmaster.units import shown

Cell: TypeAlias = bool | int | float | str | None
Cells: TypeAlias = Sequence[Cell]
Kinds: TypeAlias = Mapping[str, type]
"""The type of each column, in order. Any cell may also be None."""

STATUSES = ("ok", "infeasible", "error")
LARGEST_WHOLE = 2**63 - 1


def _kinds(names: str, **others: type) -> Kinds:
    return {name: others.get(name, float) for name in names.split()}


FIGURES: Mapping[str, Kinds] = {
    "training": _kinds(
        "gpus batch step_s step_low_s step_high_s tokens_per_s mfu peak_bytes days days_low days_high gpu_hours "
        "cost cost_low cost_high energy_j baseline_step_s layout",
        gpus=int,
        batch=int,
        peak_bytes=int,
        layout=str,
    ),
    "batches": _kinds(
        "num_bins lower_bound gap efficiency tokens_lost steps imbalance baseline_imbalance",
        num_bins=int,
        lower_bound=int,
        tokens_lost=int,
        steps=int,
    ),
    "serving": _kinds(
        "gpus time_s ttff_s tbf_s cost cost_gpus cost_per_hour energy_j value lower_bound gap "
        "baseline_value allocation",
        gpus=int,
        allocation=str,
    ),
    "placement": _kinds(
        "tokens_per_s low_tokens_per_s high_tokens_per_s baseline_tokens_per_s bottleneck hit_rate "
        "vram_bytes ram_bytes disk_bytes largest_context",
        bottleneck=str,
        vram_bytes=int,
        ram_bytes=int,
        disk_bytes=int,
        largest_context=int,
    ),
}


class Shape(NamedTuple):
    """What a table's rows are of."""

    planner: str
    grid: Kinds

    @property
    def kinds(self) -> Kinds:
        """Of every column. The long texts are last, where they do not hide the figures in a spreadsheet.

        Each row has `fixed`, since a CSV file has no other place for it, and rows are filtered and passed on.
        """
        return {**self.grid, "status": str, **FIGURES[self.planner], "fixed": str, "reason": str, "warnings": str}


def as_text(value: object) -> str:
    """A cell as a CSV file has it, or any value of a spec as its label."""
    if isinstance(value, str):
        return value
    if value is None or isinstance(value, os.PathLike):
        return os.fsdecode(value or "")
    try:
        if isinstance(value, range):
            return f"{value.start}..{value.stop - 1}" + (f" step {value.step}" if value.step != 1 else "")
        if isinstance(value, bool | Mapping | list | tuple):
            return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
        return str(getattr(value, "name", value))
    except (ValueError, RecursionError):  # A list that holds itself, or a number of thousands of digits.
        return shown(value)


def kind_of(texts: Collection[str]) -> type:
    """The narrowest type that holds all of a column's values. Going by their text, a CSV file reads back the same."""
    filled = [text for text in texts if text]
    if filled and all(text.lower() in ("true", "false") for text in filled):
        return bool
    try:
        numbers = [float(text) for text in filled]
    except ValueError:
        return str
    if not filled or not all(math.isfinite(number) and abs(number) < LARGEST_WHOLE for number in numbers):
        return str
    return int if all(text.removeprefix("-").isdecimal() for text in filled) else float


def widest(kinds: Collection[type]) -> type:
    """The type of a column whose parts are of these."""
    if set(kinds) == {int, float}:
        return float
    return next((kind for kind in (bool, int, float) if set(kinds) == {kind}), str)


def as_cell(text: str, kind: type) -> Cell:
    """The value that `as_text` wrote. Raises ValueError if it is not of its column's type."""
    if not text:
        return None
    cell: Cell = text.lower() == "true" if kind is bool else kind(text)
    return cell
