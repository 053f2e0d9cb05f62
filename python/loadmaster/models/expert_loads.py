"""How often each expert is chosen: from a table, from an engine's own file, or from Python values."""

import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from loadmaster import limits
from loadmaster.errors import InputError, named, require_extra
from loadmaster.files import as_path, file_label, read_json
from loadmaster.files.tables import LINES_SEARCHED_FOR_HEADER, check_size, find_header, parse_table
from loadmaster.files.text import opened, read_text
from loadmaster.models.layers import MAX_LAYERS
from loadmaster.units import parse_count, parse_number, shown
from loadmaster.words import fold

Usage: TypeAlias = tuple[tuple[float, ...], ...]
"""For each layer, each expert's share of its choices. Empty where the profile says nothing."""
UsageLike: TypeAlias = str | os.PathLike[str] | Mapping[Any, Any] | Iterable[Iterable[float]]

_TRIPLE = re.compile(r"\s*(-?[0-9]{1,9})\s+([0-9]{1,10})\s+([0-9]{1,20})\s*")
_WEIGHTS = ("weight", "count", "load", "tokens")
_ID_ENDS = ("", "_id", "_idx", "_index")
_MOST_NUMBER = 2**32
_MOST_WEIGHT = 1e30
_LEAST_SHARE = 1e-30
_EXPERT_COLUMN = re.compile(r"(?:e|expert)?_?([0-9]{1,9})")
_ARRAY_SUFFIXES = (".json", ".npy", ".npz", ".pt", ".pth")
_COUNTS = ("logical_count", "counts", "loads")
"""As SGLang's recorder, vLLM's and a saved plan name them."""
_MOST_UNPACKED = 2**28


class LayerTable(NamedTuple):
    """Numbers that are not negative, for each expert or each slot."""

    rows: Any
    """An array with a row for each layer."""
    layers: Any
    """An array of the layers' numbers, or None if the source does not say."""


class _Entry(NamedTuple):
    where: str
    layer: int
    expert: int
    weight: float


def load_usage(source: object, experts: Sequence[int]) -> Usage:
    """The profile for a model with these numbers of experts in its layers. An expert that is left out is never used."""
    rows = [[0.0] * count for count in experts]
    given_at = [[""] * count for count in experts]
    for where, layer, expert, weight in _entries(source, experts):
        if layer == len(experts):  # Engines also count the layer that drafts tokens.
            continue
        if layer > len(experts) or (expert >= experts[layer] and weight):
            raise InputError(f"{where}: {_no_such(layer, expert, experts)}, so is the profile of another model?")
        if expert >= experts[layer]:  # A table of all layers has zeros for those without experts.
            continue
        if earlier := given_at[layer][expert]:
            earlier = earlier.removeprefix(where.rpartition("line ")[0])
            raise InputError(f"{where}: expert {expert} of layer {layer} is also in {earlier}: give one profile")
        given_at[layer][expert], rows[layer][expert] = where, weight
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
    if not any(experts):
        raise InputError("usage is for a mixture of experts, and this checkpoint has none: leave it out")
    if isinstance(source, str | os.PathLike):
        if (path := as_path(source, "usage")).suffix.lower() not in _ARRAY_SUFFIXES:
            return _text(path, experts)
        rows, layers = read_layer_table(path, "usage", _COUNTS)
        source = rows.tolist() if layers is None else dict(zip(layers.tolist(), rows.tolist(), strict=True))
    return _values(source if isinstance(source, Mapping) else _by_layer(source, experts), max(experts))


def _text(path: Path, experts: Sequence[int] = ()) -> Iterator[_Entry]:
    text, label = read_text(path), file_label(path)
    if not experts and text.count("\n") > limits.EXPERT_TABLE + LINES_SEARCHED_FOR_HEADER:
        raise InputError(f"{label} has more than {limits.EXPERT_TABLE:,} lines: give one for each expert of a layer")
    is_history = _TRIPLE.fullmatch(text.lstrip().partition("\n")[0])
    return _history(text, label, experts) if is_history else _table(text, label)


def _values(usage: Mapping[Any, Any], most_experts: int) -> Iterator[_Entry]:
    for key, value in usage.items():
        where = f"usage[{shown(key)}]"
        if isinstance(key, tuple) and len(key) == 2:
            yield _checked(where, key[0], key[1], value)
        elif isinstance(value, Mapping):
            yield from (_checked(f"{where}[{shown(expert)}]", key, expert, weight) for expert, weight in value.items())
        else:
            row = _listed(value, most_experts, f"{where} must be a row of at most {most_experts:,} weights")
            yield from (_checked(f"{where}[{expert}]", key, expert, weight) for expert, weight in enumerate(row))


def _listed(values: Any, most: int, expected: str) -> list[Any]:
    """It may be an iterator with no end."""
    try:
        listed = None if isinstance(values, str | bytes) else list(itertools.islice(values, most + 1))
    except TypeError:
        listed = None
    if listed is None or len(listed) > most:
        raise InputError(f"{expected}, not {shown(values)}")
    return listed


def _by_layer(source: object, experts: Sequence[int]) -> dict[int, Any]:
    rows = _listed(source, MAX_LAYERS, f"usage must be a path, a mapping or a row for each of {len(experts):,} layers")
    routed = [layer for layer, count in enumerate(experts) if count]
    if len(rows) not in (len(experts), len(routed)):
        raise InputError(f"usage has {len(rows)} rows, for {len(experts)} layers of which {len(routed)} have experts")
    return dict(zip(routed if len(rows) == len(routed) else range(len(rows)), rows, strict=True))


def _checked(where: str, layer: object, expert: object, weight: object) -> _Entry:
    return _Entry(
        where,
        parse_count(layer, f"{where}: the layer", least=0, most=_MOST_NUMBER),
        parse_count(expert, f"{where}: the expert", least=0, most=_MOST_NUMBER),
        _weight(weight, f"{where}: the weight"),
    )


def _weight(value: object, what: str) -> float:
    # The exact arithmetic of `parse_number` would be most of the time that a profile takes.
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= _MOST_WEIGHT:
        return float(value)
    return parse_number(value, what, least=0, most=_MOST_WEIGHT)


def _history(text: str, label: str, experts: Sequence[int]) -> Iterator[_Entry]:
    """Lines of layer, expert and count. Those with a negative layer describe the file: -1 has the model's shape."""
    check_size(text, label)
    for number, line in enumerate(text.split("\n"), start=1):
        if parts := _TRIPLE.fullmatch(line):
            where, (first, second, third) = f"{label}, line {number}", map(int, parts.groups())
            if first >= 0:
                yield _Entry(where, first, second, float(third))
            elif first == -1 and experts and (second, third) != (len(experts), max(experts)):
                raise InputError(
                    f"{where}: it is of {second} layers with {third} experts, "
                    f"and the checkpoint has {len(experts)} with {max(experts)}"
                )
        elif line.strip():
            raise InputError(f"{label}, line {number}: expected a layer, an expert and a count, not {shown(line)}")


def _table(text: str, label: str) -> Iterator[_Entry]:
    header = find_header(text, [f"{key}{end}" for key in ("layer", "expert") for end in (*_ID_ENDS, "_0")] + ["e0"])
    names = [fold(name) for name in header.names]
    layer, expert = (next((key + end for end in _ID_ENDS if key + end in names), "") for key in ("layer", "expert"))
    columns = {name: int(found[1]) for name in names if (found := _EXPERT_COLUMN.fullmatch(name))}
    if not layer:
        raise InputError(
            f"{label} has no column 'layer': give it the header layer,e0,e1,... for a row for each layer, "
            "or layer,expert,count"
        )
    return (
        _wide(text, label, layer, columns) if columns and not expert else _long(text, label, layer, expert or "expert")
    )


def _wide(text: str, label: str, key: str, experts: Mapping[str, int]) -> Iterator[_Entry]:
    """A row for each layer, with a column for each expert."""
    if len(experts) > limits.EXPERT_SLOTS:
        raise InputError(f"{label} may have at most {limits.EXPERT_SLOTS:,} columns of experts, not {len(experts):,}")
    if missing := set(range(len(experts))) - set(experts.values()):
        raise InputError(f"{label} has no column for expert {min(missing)}: give each one, numbered from 0")
    most_rows = limits.EXPERT_TABLE // len(experts)
    for row in parse_table(text, label, columns=experts, required=(key,), most_rows=most_rows).rows:
        layer = row.count(key, least=0, most=_MOST_NUMBER)
        for column, expert in experts.items():
            if layer is None or (weight := row.number(column, may_be_zero=True)) is None:
                raise InputError(f"{row.where}: {key if layer is None else column} has no number: give one")
            yield _Entry(row.where, layer, expert, _weight(weight, f"{row.where}: {column}"))


def _long(text: str, label: str, layer: str, expert: str) -> Iterator[_Entry]:
    rows = parse_table(text, label, columns=_WEIGHTS, required=(layer, expert)).rows
    # One column serves every row, since the two need not have one scale.
    column = next((name for name in _WEIGHTS if any(row.text(name) for row in rows)), None)
    if column is None:
        raise InputError(f"{label} has no figures in a column named 'weight' or 'count'")
    for row in rows:
        cells = (row.count(layer, least=0), row.count(expert, least=0), row.number(column, may_be_zero=True))
        if None in cells:
            blank = (layer, expert, column)[cells.index(None)]
            raise InputError(f"{row.where}: {blank} has no number: give one, or remove the row")
        yield _checked(row.where, *cells)


def load_expert_loads(source: object) -> LayerTable:
    """The loads of as many layers and experts as the source has. An expert that a table leaves out has none."""
    import numpy as np

    what = named("loads")
    if not isinstance(source, str | os.PathLike) or as_path(source, what).suffix.lower() in _ARRAY_SUFFIXES:
        return read_layer_table(source, what, _COUNTS)
    given: dict[tuple[int, int], float] = {}
    for where, layer, expert, weight in _text(path := as_path(source, what)):
        if layer >= MAX_LAYERS or expert >= limits.EXPERT_SLOTS:
            raise InputError(f"{where}: there may be {MAX_LAYERS:,} layers of {limits.EXPERT_SLOTS:,} experts at most")
        if (layer, expert) in given:
            raise InputError(f"{where}: expert {expert} of layer {layer} is given twice: give one profile")
        given[layer, expert] = weight
    places = np.array(list(given), int).reshape(-1, 2)
    layers, row_of = np.unique(places[:, 0], return_inverse=True)
    rows = np.zeros((len(layers), places[:, 1].max(initial=0) + 1))
    rows[row_of, places[:, 1]] = list(given.values())
    return read_layer_table(LayerTable(rows, layers), file_label(path), _COUNTS)


def read_layer_table(source: Any, what: str, keys: Sequence[str]) -> LayerTable:
    """From rows, or from a mapping or a file that has them under one of `keys`. Rows for several steps are summed."""
    import numpy as np

    from loadmaster.files import arrays

    if isinstance(source, str | os.PathLike):
        what = file_label(path := as_path(source, what))
        source = _unpacked(path) if path.suffix.lower() in _ARRAY_SUFFIXES[1:] else read_json(path)
    if isinstance(source, Mapping) and source and all(str(key).isdecimal() for key in source):
        source = LayerTable(
            [*source.values()], [parse_count(key, f"{what}: a layer", least=0, most=_MOST_NUMBER) for key in source]
        )
    elif isinstance(source, Mapping):
        if not (key := next((key for key in (*keys, "arr_0") if key in source), None)):
            raise InputError(f"{what} must have one of {', '.join(keys)}, not only {shown(list(source))}")
        source = LayerTable(source[key], source.get("layer_ids", source.get("layers")))
    values, layers = source if isinstance(source, LayerTable) else (source, None)
    rows = arrays.table(values, what, most=limits.EXPERT_TABLE, largest=_MOST_WEIGHT)
    if layers is not None:
        layers = arrays.counts(layers, f"{what}: layer_ids", least=0, most=MAX_LAYERS - 1)
        if not len(rows) == len(layers) == len(np.unique(layers)):
            raise InputError(f"{what} must have a different layer number for each of its {len(rows):,} rows")
    if len(rows) > MAX_LAYERS:
        raise InputError(f"{what} may have at most {MAX_LAYERS:,} layers, not {len(rows):,}")
    return LayerTable(rows, layers)


def _unpacked(path: Path) -> object:
    """What NumPy or PyTorch saved. Neither is let run any code of the file's."""
    import zipfile

    import numpy as np

    from loadmaster.files.lengths.binary import reading

    label, is_torch = file_label(path), path.suffix.lower().startswith(".pt")
    if is_torch:
        require_extra("torch", f"reading {label}")
    with opened(path) as file, reading(label, "arrays of numbers, with no pickled objects"):
        parts = zipfile.ZipFile(file).infolist() if zipfile.is_zipfile(file) else []
        if max(sum(part.file_size for part in parts), file.seek(0, os.SEEK_END)) > _MOST_UNPACKED:
            raise InputError(f"{label} unpacks to more than {_MOST_UNPACKED >> 20} MiB")
        file.seek(0)
        if is_torch:
            import torch

            return torch.load(file, map_location="cpu", weights_only=True)
        return dict(found) if isinstance(found := np.load(file), Mapping) else found
