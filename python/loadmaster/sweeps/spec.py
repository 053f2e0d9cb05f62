"""A sweep's spec: its fixed arguments, its grid and its table of points, checked for all that no point decides."""

import math
import os
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence, Set
from difflib import get_close_matches
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from loadmaster.errors import InputError, naming, warn
from loadmaster.files import Row, as_path, file_label, known_fields, read_document
from loadmaster.files.documents import items_of
from loadmaster.files.records import without_format
from loadmaster.files.tables import check_size, find_header, parse_table, readings
from loadmaster.files.text import read_text
from loadmaster.limits import SAMPLE_TOKENS
from loadmaster.options import REQUIRED
from loadmaster.registry import PLANNERS, Arguments
from loadmaster.sweeps.rows import Cell, Shape, as_cell, as_text, kind_of
from loadmaster.units import parse_count, parse_money, parse_number, shown
from loadmaster.words import SPAN, fold, nearest, parse_choice

SpecLike: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]

_MOST_POINTS, _MOST_KEYS, _LONGEST_KEY, _LONGEST_LABEL, _LARGEST = 10**9, 64, 200, 10_000, 2**62
_MOST_LISTED = 100_000
"""Values of an axis that are written out: a list, a range of fractions, or the rows of the points."""
_MOST_MULTIPLES = 1000
"""Values of a range with `times`. Each is exact, and so has more digits than the one before."""
_RANGE_KEYS = {"start": "from", "min": "from", "stop": "to", "end": "to", "max": "to", "by": "step", "factor": "times"}
_SIZES = ("seq_len", "global_batch", "capacity", "context")
_BEST_OF_A_RANGE = "global_batch"
"""The one key whose value for a point may be a range."""

# How the cells of the points are read, by their key. A number under any other is a count.
_NAMES = ("gpu", "model", "cost_model", "workflow", "checkpoint", "lengths", "column", "tokenizer", "gpus")
_FRACTIONS = (
    "price_per_gpu_hour",
    "goodput",
    "epochs",
    "expert_imbalance",
    "vllm_share",
    "max_away",
    "traffic",
    "limits",
    "settings",
    "budgets",
)
_IN_PLACE_OF_A_NUMBER = ("auto", "all", "none", "true", "false", "yes", "no")
_OWN_COLUMNS = ("name", "note")
_OWN = "#"
"""In front of the key of a column of the user's own, which is only copied to the results."""

_MEASURE = r"[kmgtp]i?(b|bits?|bytes?)( ?(ps|/s|/sec))?|bytes|ms|s|min|h|[km]?j|k?wh"
_CURRENCY = r"[$€£¥]|us\$|usd|eur|gbp|dollars?|euros?"
_HOURLY = rf"({_CURRENCY})?([ _]*(/|per)[ _]*(gpu[ _]*(/|-|per)?[ _]*)?(h|hr|hour)([ _]*(/|per)[ _]*gpu)?)?"
_SCALES = {"m": "M", "millions": "M", "b": "B", "billions": "B", "t": "T", "trillions": "T"}
# The units that the planners take a bare number to have.
_IMPLIED = {
    "price_per_gpu_hour|limits.cost_per_hour": _HOURLY,
    "limits.cost(_gpus)?": _CURRENCY,
    "seq_len|capacity|context|tokens|multiple": "tokens",
    "count|gpus_per_node|limits.gpus|fleet.*": "gpus",
    "global_batch|micro_batch|max_samples": "rows|samples|sequences",
}
_RATE, _SIZE = r"[kmgt]i?(b|bits?|bytes?) ?(ps|/s|/sec)", r"[kmgtp]i?(b|bytes?)|bytes"
_PRICE = rf"(?=.*({_CURRENCY}))(?=.*(hr|hour|[/ _]h\b)){_HOURLY}"
# For an argument, the units and the words of a header that name what it sets, and how to give that.
_QUANTITIES = {
    "nic": (_RATE, "", "scale_up within a node or network between nodes, each for one GPU in one direction"),
    "cluster": (_SIZE, "mem|ram|hbm", "cluster, with a file that states the memory"),
    "limits": ("ms|s|min", "", "an entry of limits or settings, such as limits.ttff"),
    "price_per_gpu_hour": (_PRICE, "", "price, for a GPU hour"),
    "ram_cap": (f"{_RATE}|{_SIZE}", "", "ram_cap, vram_cap or an entry of machine, such as machine.ram"),
}
_BRACKETED = re.compile(r"(.+?)[ _]*[(\[]([^()\[\]]+)[)\]]")
_TRAILING = re.compile(
    rf"(.+?)(?:[ _,/:-]+(?:in[ _])?|(?=[/%$]))({_MEASURE}|%|(?=.){_HOURLY}|{'|'.join(_SCALES)}|tokens)", re.IGNORECASE
)
_PER_SECOND = re.compile(r"(?<=[ _(\[][kmgt])(i?(?:b|bits?|bytes?))(?:[ _]per)?[ _](?:s|sec|second)\b", re.IGNORECASE)
_QUANTITY = re.compile(r"[ _-](speed|bandwidth|bw|rate|size)$", re.IGNORECASE)


class Unreadable(NamedTuple):
    """In place of a value that could not be read. Each point that needs it is a row with this reason."""

    reason: str


class Column(NamedTuple):
    """One key's value at each step of an axis."""

    name: str
    key: str
    """The planner's name for it."""
    kind: type
    labels: Sequence[Cell]
    values: Sequence[Any]


Axis = tuple[Column, ...]
"""Columns that step together."""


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


def read_spec(source: SpecLike) -> Spec:
    """The spec in a mapping, or in a YAML or JSON file."""
    if isinstance(source, Mapping):
        return _spec(source, None)
    document = read_document(path := as_path(source, "a sweep's spec, if it is not a mapping,"))
    with naming(file_label(path)):
        return _spec(document, path)


def is_own(key: str) -> bool:
    """Whether a column of the points is the user's own."""
    return key.startswith(_OWN)


def check_required(planner: str, keys: Collection[str], what: str) -> None:
    """Refuses keys that leave out a required argument, or give it in two ways."""
    given, sweep = {key.partition(".")[0] for key in keys}, PLANNERS[planner].sweep
    required = [name for name, argument in PLANNERS[planner].arguments.items() if argument.default is REQUIRED]
    for name in (*required, *sweep.required):
        parts = sweep.stand_ins.get(name, ())
        if name in given and given.intersection(parts):
            raise InputError(f"{what} takes either {name} or {' and '.join(parts)}, not both")
        if name not in given and not (parts and given.issuperset(parts)):
            other_way = f", or {' and '.join(parts)}" if parts else ""
            advice = f": {sweep.required[name]}" if name in sweep.required else ""
            raise InputError(f"{what} needs {name}{other_way}, for {planner}{advice}")


def _spec(document: object, path: Path | None) -> Spec:
    fields = known_fields(without_format(document, "sweep_spec"), ("planner", "fixed", "grid", "points"), "the spec")
    if fields.get("planner") is None:
        raise InputError(f"the spec has no planner: choose from {', '.join(PLANNERS)}")
    planner = parse_choice(fields["planner"], "planner", PLANNERS)
    fixed = {key: value for _, key, value in _entries(fields, "fixed", planner) if value is not None}
    axes: list[Axis] = []
    for name, key, written in _entries(fields, "grid", planner):
        if key in fixed:
            raise InputError(f"{key} is in both fixed and grid: keep one")
        axes.append((_grid_column(name, key, written),))
        _check_count(axes)  # Before any more are written out.
    points_path = None
    if fields.get("points") is not None:
        points_path = (path.parent if path else Path()) / os.path.expanduser(as_path(fields["points"], "points"))  # noqa: PTH111 (It never raises.)
        points, in_grid = _points(points_path, planner, fixed), {axis[0].key for axis in axes}
        if both := [column.name for column in points if column.key in in_grid]:
            raise InputError(f"{both[0]} is in both the points and the grid: keep one")
        _check_count(axes := [points, *axes])
    if not axes:
        raise InputError("the spec has nothing to sweep: give it a grid, or a CSV file as points")
    check_required(planner, [*fixed, *(column.key for axis in axes for column in axis)], "the spec")
    with naming("fixed"):
        for key, value in fixed.items():
            _check_fixed(planner, key, value)
    return Spec(planner, fixed, tuple(axes), path, points_path)


def _check_count(axes: list[Axis]) -> None:
    if (count := math.prod(len(axis[0].labels) for axis in axes)) > _MOST_POINTS:
        raise InputError(f"the spec has {count:,} points or more, and a sweep may have {_MOST_POINTS:,}: narrow it")


def _check_fixed(planner: str, key: str, value: object) -> None:
    """Refuses a value that is wrong whatever the point, once and not in every row."""
    if _is_range(value) and key not in (_BEST_OF_A_RANGE, "settings"):
        raise InputError(f"{key} is a range: move it to grid")
    sweep, (outer, _, inner) = PLANNERS[planner].sweep, key.partition(".")
    value = {inner: value} if inner else passed(key, value)
    if outer in sweep.keys:
        sweep.keys[outer](value, outer)
    elif not any(loader.reads(outer) for loader in sweep.loaders):
        PLANNERS[planner].arguments[outer].read(value, outer)


def passed(key: str, value: object) -> object:
    """A value of the spec as the planner takes it."""
    return _range(value, key) if key == _BEST_OF_A_RANGE and _is_range(value) else value


def _entries(fields: Mapping[str, object], part: str, planner: str) -> list[tuple[str, str, Any]]:
    """The column's name, the planner's and the value, for each entry of `fixed` or `grid`."""
    entries = {} if fields.get(part) is None else fields[part]
    if not isinstance(entries, Mapping):
        raise InputError(f"{part} must be a mapping of the planner's arguments to values, not {shown(entries)}")
    return [(name, key, entries[written]) for written, (name, key, _) in _Keys(planner).of(entries, part).items()]


class _Keys:
    """Matches the keys of a spec, or the header of its points, to a planner's arguments."""

    def __init__(self, planner: str, *, in_table: bool = False) -> None:
        self._planner, self._in_table, sweep = planner, in_table, PLANNERS[planner].sweep
        self.known = {key: key for key in (*PLANNERS[planner].arguments, *sweep.keys)} | dict(sweep.aliases)
        if in_table:
            self.known |= dict.fromkeys(("gpus", "num_gpus", "gpu_count") if "count" in self.known else (), "count")
            self.known |= {name: _OWN + name for name in _OWN_COLUMNS}

    def of(self, names: Collection[Any], what: str) -> dict[str, tuple[str, str, str | None]]:
        """For each name as it was written: its column's name, the planner's, and any unit that its numbers need."""
        if len(names) > _MOST_KEYS:
            raise InputError(f"{what} may have at most {_MOST_KEYS} keys, not {len(names):,}")
        found: dict[str, tuple[str, str, str | None]] = {}
        for written in names:
            if not isinstance(written, str) or len(written) > _LONGEST_KEY or not written.isprintable():
                raise InputError(f"{what} has the key {shown(written)}, and a key must be short text on one line")
            name, unit = self._with_unit(written, names) or (written, None)
            column, key = self._match(name, what)
            if same := [other for other in found if found[other][1] == key]:
                raise InputError(f"{what} has both {shown(same[0])} and {shown(written)}, which are one key: keep one")
            found[written] = column, key, None if unit is None or _is_implied(unit, key) else unit
        return found

    def _with_unit(self, written: str, names: Collection[str]) -> tuple[str, str] | None:
        """The parts of a header such as `Network (Gbps)`, unless another of `names` is that argument."""
        if not self._in_table or fold(written) in self.known or not (parts := _split_unit(written)):
            return None
        (outer, _, inner), unit = parts[0].partition("."), parts[1]
        if inner:  # Brackets may be part of the name of a GPU or a setting.
            takes_units = fold(outer) in ("limits", "machine") and re.fullmatch(_MEASURE, unit.lower())
            return parts if takes_units or _is_implied(unit, parts[0]) else None
        key = self.known.get(fold(outer))
        return parts if key and not is_own(key) and key not in (self.known.get(fold(one)) for one in names) else None

    def _match(self, written: str, what: str) -> tuple[str, str]:
        outer, _, inner = (part.strip() for part in written.partition("."))
        name, shape = fold(outer), Shape(self._planner, {})
        if inner and name in shape.sweep.nested:
            return f"{name}.{inner}", f"{name}.{inner}"
        if not inner and name in self.known:
            return ("count" if self.known[name] == "count" else name), self.known[name]  # `gpus` is also a figure.
        if not self._in_table or get_close_matches(name, self.known, cutoff=0.75):
            raise InputError(f"{what} has an unknown key {shown(written)}: {nearest(written, self.known)}")
        if fold(written) in shape.kinds:
            raise InputError(f"{what} has {shown(written)}, which is a column of the results: rename it")
        quantity, unit = map(str.lower, (not name.startswith(_OWN_COLUMNS) and _split_unit(written)) or ("", ""))
        for argument, (units, words, advice) in _QUANTITIES.items():
            if argument in self.known and re.fullmatch(units, unit) and re.search(words, quantity):
                raise InputError(
                    f"{what} has {shown(written)}, which names no argument, so the figures would ignore it: "
                    f"give it as {advice}, or start its name with 'note' to keep it as a column of your own"
                )
        return written, _OWN + fold(written).replace(".", " ")


def _split_unit(header: str) -> tuple[str, str] | None:
    """None if it ends in neither brackets nor a unit."""
    header = _PER_SECOND.sub(r"\1/s", unicodedata.normalize("NFKC", header).rstrip(" *"))
    if not (parts := _BRACKETED.fullmatch(header) or _TRAILING.fullmatch(header)):
        return None
    # An entry such as `machine.ram_bandwidth` has that word in its name.
    return (parts[1] if "." in parts[1] else _QUANTITY.sub("", parts[1]), parts[2].strip())


def _is_implied(unit: str, key: str) -> bool:
    """Whether a bare number means the same."""
    return any(re.fullmatch(keys, key.lower()) and re.fullmatch(own, unit.lower()) for keys, own in _IMPLIED.items())


def _grid_column(name: str, key: str, written: Any) -> Column:
    what = f"grid.{name}"
    if _is_range(written):
        written = _range(written, what)
    elif isinstance(written, str) and (ends := SPAN.fullmatch(written)):
        best = ", or put it in fixed to take the fastest batch" if key == _BEST_OF_A_RANGE else ""
        raise InputError(f"{what} is {shown(written)}: write {{from: {ends[1]}, to: {ends[2]}}} for a row each{best}")
    if isinstance(written, range) and written:  # It may have a billion values, so it stays a range.
        if max(abs(written[0]), abs(written[-1])) >= _LARGEST:
            raise InputError(f"{what} is {shown(written)}, whose numbers are too large")
        return Column(name, key, int, written, written)
    values = None if isinstance(written, Mapping | Set) else items_of(written, what, most=_MOST_LISTED)
    if values is None:
        raise InputError(f"{what} must be a list or a range, not {shown(written)}: a single value goes in fixed")
    if not values:
        raise InputError(f"{what} is empty: give at least one value")
    if hasattr(written, "tolist") and math.prod(getattr(written, "shape", ())) <= _MOST_LISTED:
        values = list(written.tolist())
    return _column(name, key, values)


def _column(name: str, key: str, values: Sequence[Any]) -> Column:
    def label(value: object, number: int) -> str:
        if isinstance(value, Unreadable):  # It is in the row's reason. Here it would turn numbers into text.
            return ""
        # An array is known only by its place, since its text would be as long as itself, or cut short.
        is_array = getattr(value, "ndim", 0) > 0 or (isinstance(value, list | tuple) and name == "lengths")
        return f"{name} {number}" if is_array or len(text := as_text(value)) > _LONGEST_LABEL else text

    texts = [label(value, number) for number, value in enumerate(values, start=1)]
    kind = kind_of(set(texts))
    return Column(name, key, kind, [as_cell(text, kind) for text in texts], values)


def _is_range(value: object) -> bool:
    """Whether a value is meant as a range, though it may be a wrong one."""
    keys = [fold(key) for key in value if isinstance(key, str)] if isinstance(value, Mapping) else []
    return any(key in ("from", "to", "start", "stop", "min") for key in keys)


def _range(written: Any, what: str) -> Sequence[int] | Sequence[float]:
    """The values of `{from: 8, to: 64, step: 8}` or `{from: 8, to: 64, times: 2}`. Both ends are included."""
    for key in written:
        if isinstance(key, str) and (meant := _RANGE_KEYS.get(fold(key))):
            raise InputError(f"{what} has an unknown key {shown(key)}: did you mean {meant!r}?")
    fields = known_fields(written, ("from", "to", "step", "times"), what)
    if "from" not in fields or "to" not in fields or ("step" in fields and "times" in fields):
        raise InputError(f"{what} needs from, to and at most one of step and times, not {shown(written)}")
    exact = {key: _exact(value, f"{what}.{key}") for key, value in fields.items()}
    first, last, step = exact["from"], exact["to"], exact.get("step", Fraction(1))
    if last < first:
        raise InputError(f"{what} runs backwards, from {fields['from']} to {fields['to']}: swap them")
    if "times" in exact:
        return _multiples(first, last, exact["times"], what)
    if step <= 0:
        raise InputError(f"{what}.step must be above zero, not {shown(fields['step'])}")
    if first.denominator == step.denominator == 1:
        return range(int(first), last // 1 + 1, int(step))
    if (last - first) // step >= _MOST_LISTED:
        raise InputError(f"{what} has too many values, since a range of fractions may have {_MOST_LISTED:,}")
    scale = first.denominator * step.denominator
    return [whole / scale for whole in range(int(first * scale), int(last * scale // 1) + 1, int(step * scale))]


def _exact(value: object, what: str) -> Fraction:
    """As it was typed, so that three steps of 0.1 reach 0.3."""
    if isinstance(value, str) and value.strip()[-1:].isalpha():  # Such as 15T.
        is_size = any(key in what for key in _SIZES)
        return Fraction(parse_count(value, what, least=0, most=SAMPLE_TOKENS if is_size else _LARGEST))
    number = parse_number(value, what, least=-_LARGEST, most=_LARGEST)
    return Fraction(value if isinstance(value, int) else repr(number))


def _multiples(first: Fraction, last: Fraction, factor: Fraction, what: str) -> list[int] | list[float]:
    if first <= 0 or factor < Fraction(101, 100):
        raise InputError(f"{what} multiplies, so it must start above zero, and times must be at least 1.01")
    if math.log(last) - math.log(first) >= _MOST_MULTIPLES * math.log(factor):
        raise InputError(f"{what} has too many values, since a range that multiplies may have {_MOST_MULTIPLES:,}")
    values = [first]
    while values[-1] * factor <= last:
        values.append(values[-1] * factor)
    return list(map(int, values)) if all(value.denominator == 1 for value in values) else list(map(float, values))


def _points(path: Path, planner: str, fixed: Arguments) -> Axis:
    """The axis of a CSV file with a point on each row. An empty cell takes the fixed value, if there is one."""
    text, label, keys = read_text(path), file_label(path), _Keys(planner, in_table=True)
    check_size(text, label)
    header = find_header(text, {fold(name) for name in keys.known})
    with naming(f"{label}, line {max(header.line, 1)}"):
        named = keys.of([written for written in header.names if written], "the header")
    if all(is_own(key) for _, key, _ in named.values()):
        raise InputError(f"{label} has no header that names any of the planner's arguments")
    if own := [shown(name) for name, key, _ in named.values() if is_own(key) and name not in keys.known]:
        warn(f"{label}: the planner has no argument {' or '.join(own)}, so that is only copied to the results")
    rows = parse_table(text, label, columns=list(named), required=(), most_rows=_MOST_LISTED).rows
    _refuse_units(rows, [written for written, (_, key, _) in named.items() if key not in _NAMES and not is_own(key)])
    columns = []
    for written, (name, key, unit) in named.items():
        if unit and not _takes_unit(key, unit) and any(readings(row.text(written) or "") for row in rows):
            raise InputError(
                f"{label}: the column {shown(written)} is an argument in a unit that loadmaster cannot read it in: "
                "convert its numbers and drop the unit, or rename it to keep it as a column of your own"
            )
        cells = (_cell(row, written, key, unit) for row in rows)
        columns.append(_column(name, key, [fixed.get(key) if cell is None else cell for cell in cells]))
    return tuple(columns)


def _refuse_units(rows: Sequence[Row], columns: Sequence[str]) -> None:
    """A row of units cannot be passed over, since it may say that the numbers below are thousands, or cents."""
    cells = [(rows[0].text(column), rows[1].text(column)) for column in columns] if len(rows) > 1 else []
    if any(character.isdigit() for first, _ in cells for character in first or ""):
        return
    for first, second in cells:
        if first and first.lower() not in _IN_PLACE_OF_A_NUMBER and readings(second or ""):
            raise InputError(
                f"{rows[0].where} has {shown(first)} above numbers, so it looks like a row of units: "
                "delete it, and write any unit in each cell, as in 400Gbps"
            )


def _takes_unit(key: str, unit: str) -> bool:
    """Whether it can be put after this argument's numbers, whose reader refuses a unit of the wrong kind."""
    if key in ("tokens", "goodput"):
        return unit.lower() in _SCALES if key == "tokens" else unit == "%"
    takes_measures = re.fullmatch(r"nic|scale_up|headroom|\w*ram\w*|(limits|machine)\..*", key)
    return bool(takes_measures and re.fullmatch(_MEASURE, unit.lower()))


def _cell(row: Row, column: str, key: str, unit: str | None) -> object:
    """A number as this file writes numbers, and anything else as text for the planner to read."""
    text = row.text(column)
    if text is None or key in _NAMES or is_own(key):
        return text
    try:
        if unit and readings(text):
            number = row.number(column, may_be_zero=True) or 0.0
            return number / 100 if unit == "%" else f"{number:.15g}{_SCALES[unit.lower()] if key == 'tokens' else unit}"
        if key == "price_per_gpu_hour" and not readings(text):
            return parse_money(text, f"{row.where}: {column}")
        if key.partition(".")[0] in _FRACTIONS and readings(text.removesuffix("%").strip()):
            return row.number(column, may_be_zero=True)
        return row.count(column, least=0) if key == "count" or readings(text) else text
    except InputError as error:
        return Unreadable(str(error))
