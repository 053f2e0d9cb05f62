"""A table whose cells have types of their own: what `to_dict` gave, or the columns of a Parquet file."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from loadmaster.errors import InputError, naming
from loadmaster.files import check_format, known_fields
from loadmaster.sweeps.columns import FIGURES, LARGEST_WHOLE, STATUSES, Cell, Cells, Shape, widest
from loadmaster.sweeps.saved.header import FORMAT_VERSION, KIND, Places, find_places
from loadmaster.units import parse_count, parse_number, shown
from loadmaster.words import parse_choice

_KEYS = ("format", "planner", "grid", "rows")


def read(document: object, label: str) -> tuple[Shape, Iterator[Cells]]:
    """What `Sweep.to_dict` gave."""
    with naming(label):
        check_format(document.get("format") if isinstance(document, Mapping) else None, KIND, FORMAT_VERSION)
        fields = known_fields(document, _KEYS, "the table")
        planner, grid, rows = parse_choice(fields.get("planner"), "planner", FIGURES), *map(fields.get, _KEYS[2:])
        if not isinstance(grid, list) or not all(isinstance(name, str) and _is_unicode(name) for name in grid):
            raise InputError(f"grid must be a list of the names of columns, not {shown(grid)}")
        if not isinstance(rows, list) or not all(isinstance(row, Mapping) for row in rows):
            raise InputError(f"rows must be a list of mappings, not {shown(rows)}")
        names = [*grid, *Shape(planner, {}).kinds]
    places = find_places(names, label)
    kinds = {name: widest({type(row[name]) for row in rows if row.get(name) is not None}) for name in places.grid}
    shape = Shape(planner, kinds)
    return shape, checked_rows((list(map(row.get, names)) for row in rows), places, shape, label)


def checked_rows(rows: Iterable[Sequence[Any]], places: Places, shape: Shape, label: str) -> Iterator[Cells]:
    """Each row in the order of `shape`, with every cell of its column's type."""
    columns = [(name, places.index_of.get(name), kind) for name, kind in shape.kinds.items()]
    status = len(shape.grid)
    for number, row in enumerate(rows, start=1):
        with naming(f"{label}, row {number:,}"):
            cells = [None if index is None else _cell(row[index], kind, name, shape) for name, index, kind in columns]
            if cells[status] not in STATUSES:
                cells[status] = parse_choice(cells[status], "status", STATUSES)
        yield cells


def _cell(value: Any, kind: type, name: str, shape: Shape) -> Cell:
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas has no other empty number.
        return None
    if kind is int:
        return parse_count(value, name, least=-LARGEST_WHOLE if name in shape.grid else 0, most=LARGEST_WHOLE)
    if kind is float:
        least = -math.inf if name in shape.grid else 0
        return value if type(value) is float and least < value < math.inf else parse_number(value, name, least=least)
    if not isinstance(value, str | bool) or type(value) is not kind or not _is_unicode(str(value)):
        raise InputError(f"{name} must be {'text' if kind is str else 'true or false'}, not {shown(value)}")
    return value


def _is_unicode(text: str) -> bool:
    return text.isascii() or text.encode(errors="replace").decode() == text
