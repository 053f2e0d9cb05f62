"""How often each expert is chosen: from a table, from colibri's own history file, or from Python values."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from loadmaster.inputs.reading import file_label
from loadmaster.inputs.reading.tables import parse_table
from loadmaster.inputs.reading.text import read_text
from loadmaster.records.errors import InputError, naming
from loadmaster.records.units import parse_count, parse_number, shown

Usage: TypeAlias = tuple[tuple[float, ...], ...]
"""For each layer, each expert's share of its choices. Empty where the profile says nothing."""
UsageLike: TypeAlias = str | os.PathLike[str] | Mapping[Any, Any] | Iterable[Iterable[float]]

_Entry: TypeAlias = tuple[str, int, int, float]
_TRIPLE = re.compile(r"\s*(-?[0-9]{1,9})[ \t]+([0-9]{1,10})[ \t]+([0-9]{1,20})\s*")
_WEIGHTS = ("weight", "count")
_MOST_WEIGHT = 1e30
_LEAST_SHARE = 1e-30


def load_usage(source: object, experts: Sequence[int]) -> Usage:
    """The profile for a model with these numbers of experts in its layers. An expert that is left out is never used."""
    rows = [[0.0] * count for count in experts]
    seen: dict[tuple[int, int], str] = {}
    for where, layer, expert, weight in _entries(source, experts):
        if layer == len(experts):  # Engines also count the layer that drafts tokens.
            continue
        if layer > len(experts) or (expert >= experts[layer] and weight):
            raise InputError(f"{where}: {_no_such(layer, expert, experts)}, so is the profile of another model?")
        if (layer, expert) in seen:
            earlier = seen[layer, expert].rpartition(", ")[2]
            raise InputError(f"{where}: expert {expert} of layer {layer} is also in {earlier}: give one profile")
        seen[layer, expert] = where
        if weight:
            rows[layer][expert] = weight
    if not any(map(any, rows)):
        raise InputError("the usage profile gives no expert of this checkpoint a weight above zero")
    return tuple(map(_shares, rows))


def _shares(weights: list[float]) -> tuple[float, ...]:
    total = math.fsum(weights)
    if math.isclose(total, 1):  # So that a plan's own profile gives the same plan again.
        total = 1
    return tuple(weight / total if weight > total * _LEAST_SHARE else 0.0 for weight in weights) if total else ()


def _no_such(layer: int, expert: int, experts: Sequence[int]) -> str:
    if layer > len(experts):
        return f"there is no layer {layer} among the checkpoint's {len(experts)}"
    return f"layer {layer} has {experts[layer] or 'no'} routed experts, so none is number {expert}"


def _entries(source: object, experts: Sequence[int]) -> Iterator[_Entry]:
    if isinstance(source, str | os.PathLike):
        path = Path(os.fsdecode(source))
        text = read_text(path)
        is_history = _TRIPLE.fullmatch(text.lstrip().partition("\n")[0])
        yield from _history(text, file_label(path), experts) if is_history else _table(text, file_label(path))
        return
    if not isinstance(source, Mapping):
        source = _by_layer(_listed(source, "usage must be a path, a mapping or a row for each layer"), experts)
    for key, value in source.items():
        where = f"usage[{shown(key)}]"
        if isinstance(key, tuple) and len(key) == 2:
            yield _checked(where, key[0], key[1], value)
        else:
            weights = (
                value.items() if isinstance(value, Mapping) else enumerate(_listed(value, f"{where} must be a row"))
            )
            yield from (_checked(f"{where}[{shown(expert)}]", key, expert, weight) for expert, weight in weights)


def _listed(values: Any, expected: str) -> list[Any]:
    if not isinstance(values, str | bytes):
        try:
            return list(values)
        except TypeError:
            pass
    raise InputError(f"{expected}, not {shown(values)}")


def _by_layer(rows: list[Any], experts: Sequence[int]) -> dict[int, Any]:
    routed = [layer for layer, count in enumerate(experts) if count]
    if len(rows) not in (len(experts), len(routed)):
        raise InputError(f"usage has {len(rows)} rows, for {len(experts)} layers of which {len(routed)} have experts")
    return dict(zip(routed if len(rows) == len(routed) else range(len(rows)), rows, strict=True))


def _checked(where: str, layer: object, expert: object, weight: object) -> _Entry:
    with naming(where):
        return (
            where,
            parse_count(layer, "the layer", least=0, most=2**32),
            parse_count(expert, "the expert", least=0, most=2**32),
            parse_number(weight, "the weight", least=0, most=_MOST_WEIGHT),
        )


def _history(text: str, label: str, experts: Sequence[int]) -> Iterator[_Entry]:
    """Lines of layer, expert and count. Those with a negative layer describe the file: -1 has the model's shape."""
    for number, line in enumerate(text.split("\n"), start=1):
        if parts := _TRIPLE.fullmatch(line):
            where, (first, second, third) = f"{label}, line {number}", map(int, parts.groups())
            if first >= 0:
                yield where, first, second, float(third)
            elif first == -1 and (second, third) != (len(experts), max(experts)):
                raise InputError(
                    f"{where}: it is of {second} layers with {third} experts, "
                    f"and the checkpoint has {len(experts)} with {max(experts)}"
                )
        elif line.strip():
            raise InputError(f"{label}, line {number}: expected a layer, an expert and a count, not {shown(line)}")


def _table(text: str, label: str) -> Iterator[_Entry]:
    for row in parse_table(text, label, columns=("layer", "expert", *_WEIGHTS), required=("layer", "expert")).rows:
        given = (weight for name in _WEIGHTS if (weight := row.number(name, may_be_zero=True)) is not None)
        cells = (row.count("layer", least=0), row.count("expert", least=0), next(given, None))
        if None in cells:
            raise InputError(f"{row.where}: a row needs a layer, an expert and a weight (or count)")
        yield _checked(row.where, *cells)
