"""The table that a sweep gives, and its files: CSV, Parquet or JSON, which other programs may have saved again."""

import contextlib
import csv
import io
import itertools
import math
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from loadmaster import _core, files
from loadmaster.errors import InputError, named, naming, require_extra, warn
from loadmaster.files import as_path, check_format, file_label, known_fields, tables
from loadmaster.files.documents import one_or_more, read_saved
from loadmaster.files.lengths import would_be_shard
from loadmaster.files.text import CONTROL_CHARACTER, opened, read_blocks
from loadmaster.files.writing import Kind, check_columns_path, check_output, column_names, is_same, whole_file
from loadmaster.registry import PLANNERS
from loadmaster.results.document import Document
from loadmaster.results.result import Result
from loadmaster.results.wording import counted
from loadmaster.sweeps.rows import (
    LARGEST_WHOLE,
    STATUSES,
    TEXTS,
    Cell,
    Cells,
    Row,
    Rows,
    Shape,
    as_cell,
    as_text,
    in_blocks,
    kind_of,
)
from loadmaster.sweeps.view import view_of
from loadmaster.units import parse_count, parse_number, shown
from loadmaster.words import fold, parse_choice

SUFFIXES = (".csv", ".parquet")

_FORMAT = "loadmaster.sweep/1"
_MOST_COLUMNS, _LONGEST_LINE, _BLOCK_ROWS = 256, 2**20, 4096
_UNNAMED = ("", "__index_level_0__")  # As pandas saves its index.
# A spreadsheet takes a cell that starts with one of these for a formula, and one after an apostrophe for text.
# The apostrophe is among them so that taking it off again is never wrong.
_GUARDED = ("=", "+", "-", "@", "\t", "\r", "\n", " ", "'")


class Sweep(Result, frozen=True, kw_only=True):
    """One row for each point, in grid order: its values, `status`, figures, `fixed`, `reason` and `warnings`."""

    planner: str
    """As in the spec."""
    grid: tuple[str, ...]
    """The columns that tell the points apart."""
    columns: tuple[str, ...]
    _types: tuple[type, ...]
    """Of each column: bool, int, float or str. A cell with no value is None."""
    rows: Rows
    """Read-only mappings from each column to its value. `len` and `for` work on the table too."""

    @classmethod
    def load(cls, source: str | os.PathLike[str] | Mapping[str, Any], /) -> "Sweep":
        """The table in a .csv or .parquet file that a sweep wrote, or in what `to_dict` gave, which may be a .json."""
        if isinstance(source, Mapping):
            return _from_values(source, "the table")
        path = as_path(source, "a sweep's table")
        if path.suffix.lower() == ".json":
            return _from_values(read_saved(path), file_label(path))
        return _from_parquet(path) if path.suffix.lower() == ".parquet" else _from_csv(path)

    @property
    def counts(self) -> dict[str, int]:
        """How many rows are ok, infeasible and in error."""
        counts = Counter(cells[len(self.grid)] for cells in self.rows._cells())
        return {status: counts[status] for status in STATUSES}

    def column(self, name: str) -> tuple[Any, ...]:
        """One column's value in each row."""
        index = self.columns.index(parse_choice(name, "the column", self.columns))
        return tuple(cells[index] for cells in self.rows._cells())

    def pareto(self, *, minimize: str | Iterable[str] = (), maximize: str | Iterable[str] = ()) -> "Sweep":
        """The rows that no other row matches in all of these columns and beats in one, in grid order.

        Only rows that are ok, with a value in each of the columns, take part. With four or more columns, the time
        grows with the rows times those kept.
        """
        signs, status = goals(self._shape, minimize, maximize), len(self.grid)
        indices = [self.columns.index(name) for name in signs]

        def taking_part() -> Iterator[Cells]:
            planned = (cells for cells in self.rows._cells() if cells[status] == "ok")
            return (cells for cells in planned if all(cells[index] is not None for index in indices))

        scores = np.fromiter((cells[index] for cells in taking_part() for index in indices), np.float64)
        if not len(scores) and self.counts["ok"]:
            raise InputError(
                f"no row has a value for {' and '.join(signs)}: days need tokens, and costs need a price as well"
            )
        kept = _core.undominated((scores.reshape(-1, len(signs)) * list(signs.values())).ravel(), len(signs))
        return table_of(self._shape, itertools.compress(taking_part(), kept))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as .csv or .parquet, whole or not at all."""
        check_table_path(path := as_path(path, "a sweep's table"))
        with whole_file(path) as file:
            (_write_csv if path.suffix.lower() == ".csv" else _write_parquet)(file, self._shape, self.rows._cells())

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, with a mapping for each row."""
        return {"format": _FORMAT, "planner": self.planner, "grid": list(self.grid), "rows": list(map(dict, self.rows))}

    @property
    def _shape(self) -> Shape:
        return Shape(self.planner, dict(zip(self.grid, self._types, strict=False)))

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __repr__(self) -> str:
        return f"<Sweep of {self.planner}: {counted(len(self), 'row')} over {', '.join(self.grid)}>"

    def _view(self, detail: bool) -> Document:
        return view_of(self._shape, self.rows, detail)


def table_of(shape: Shape, rows: Iterable[Cells]) -> Sweep:
    """The table of these rows."""
    columns, types = tuple(shape.kinds), tuple(shape.kinds.values())
    return Sweep(planner=shape.planner, grid=tuple(shape.grid), columns=columns, _types=types, rows=Rows(columns, rows))


def goals(shape: Shape, minimize: str | Iterable[str], maximize: str | Iterable[str]) -> dict[str, int]:
    """Each column of a Pareto filter, with 1 if lower is better and -1 if higher is."""
    signs: dict[str, int] = {}
    for what, names, sign in ((named("minimize"), minimize, 1), (named("maximize"), maximize, -1)):
        for written in one_or_more(names, what, most=_MOST_COLUMNS):
            name = parse_choice(written, what, shape.kinds)
            if shape.kinds[name] is str:
                raise InputError(f"{what} is {name!r}, which is text: give a column of numbers")
            if signs.setdefault(name, sign) != sign:
                raise InputError(f"{name!r} is in both {named('minimize')} and {named('maximize')}: keep one")
    if not signs:
        raise InputError("a Pareto filter needs a column to minimize or to maximize")
    return signs


def check_table_path(path: Path) -> None:
    """Refuses a path that `save` would refuse, so that no work is done for it."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"cannot write {file_label(path)}: its name must end in {' or '.join(SUFFIXES)}")
    check_columns_path(path)


def check_table_output(path: Path, sources: Sequence[str]) -> None:
    """Refuses any path but a new one or an earlier table, and those that a sweep of `sources` reads."""
    check_table_path(path)
    check_output(path, Kind("a sweep's table", _is_table), sources)
    if any(is_same(path.parent, source) for source in sources) and would_be_shard(path):
        raise InputError(f"cannot write {file_label(path)}: it would be read as a shard, so give another folder")


def _is_table(path: Path) -> bool:
    """A column that was added among the figures or after them is the user's work."""
    names = column_names(path)
    figures = set(names[names.index("status") + 1 : -len(TEXTS)])
    planner = _planner_of(figures)
    return bool(planner and figures <= Shape(planner, {}).figures.keys() and tuple(names[-len(TEXTS) :]) == TEXTS)


def _planner_of(names: Collection[str]) -> str | None:
    """The one with most of its figures among these columns."""
    shapes = (Shape(planner, {}) for planner in PLANNERS)
    return next((one.planner for one in shapes if len(one.figures.keys() & names) > len(one.figures) / 2), None)


class _Places(NamedTuple):
    """Where in a file each column is. They are known by name, so that a user may move, add and delete some."""

    planner: str
    grid: tuple[str, ...]
    """Every column that is not the planner's."""
    index_of: dict[str, int]


def _find_places(names: Sequence[str], label: str) -> _Places:
    """From the header of the table that `label` names."""
    if len(names) > _MOST_COLUMNS:
        raise InputError(f"{label} has {len(names):,} columns, and a sweep's table may have {_MOST_COLUMNS}")
    folded = set(map(fold, names))
    if "status" not in folded or not (planner := _planner_of(folded)):
        raise InputError(
            f"{label}: its columns are not those of a sweep's table, with status and most of the figures: "
            "give one that a sweep wrote, or name it as points in a spec"
        )
    own, index_of = Shape(planner, {}).kinds, dict[str, int]()
    for index, written in enumerate(names):
        name = fold(written) if fold(written) in own else written
        if name not in _UNNAMED and index_of.setdefault(name, index) != index:
            raise InputError(f"{label} has the column {shown(name)} twice")
    launches = {one.name for one in PLANNERS[planner].sweep.figures if one.launches}  # The first tables had none.
    if missing := [name for name in own if name not in index_of and name not in launches]:
        warn(f"{label} has no {' and no '.join(missing)}, so that is left empty")
    return _Places(planner, tuple(name for name in index_of if name not in own), index_of)


def _widest(kinds: Collection[type]) -> type:
    """The type of a column whose parts are of these."""
    if set(kinds) == {int, float}:
        return float
    return next((kind for kind in (bool, int, float) if set(kinds) == {kind}), str)


def _write_csv(file: BinaryIO, shape: Shape, rows: Iterable[Cells]) -> None:
    """No cell of it is a formula."""
    worded = [index for index, kind in enumerate(shape.kinds.values()) if kind in (str, bool)]
    file.write(_encoded([[_guarded(name) for name in shape.kinds]]))
    for block in in_blocks(rows, _BLOCK_ROWS):
        columns: list[Iterable[Cell]] = list(zip(*block, strict=True))
        for index in worded:
            columns[index] = map({cell: _guarded(cell) for cell in set(columns[index])}.__getitem__, columns[index])
        file.write(_encoded(zip(*columns, strict=True)))


def _guarded(cell: Cell) -> str:
    # Control characters would make the file read as binary, and Python 3.10 cannot write a NUL to it.
    text = CONTROL_CHARACTER.sub(lambda found: f"\\x{ord(found[0]):02x}", as_text(cell))
    return f"'{text}" if text.startswith(_GUARDED) else text


def _encoded(rows: Iterable[Cells]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def _from_csv(path: Path) -> Sweep:
    """It may be far larger than `read_table` takes, so it is read in blocks by the same rules.

    It is read twice, since a column's type is known only once all of it has been seen.
    """
    label, start = file_label(path), "".join(itertools.islice(_lines(path), tables.LINES_SEARCHED_FOR_HEADER))
    header = tables.find_header(start, {"status", *TEXTS})
    places = _find_places([name.removeprefix("'") for name in header.names], label)
    figures = Shape(places.planner, {}).figures
    numbers = {name: index for name, index in places.index_of.items() if figures.get(name, str) is not str}

    def blocks() -> Iterator[_Block]:
        for block in in_blocks(_csv_rows(path, header, places.index_of["status"]), _BLOCK_ROWS):
            rows = [cells for _, cells in block]
            sheet, columns = tables.Sheet(label, numbers, header.delimiter, rows), list(zip(*rows, strict=True))
            mark = sheet.decimal_mark(max(numbers, key=lambda name: figures[name] is float))
            yield _Block(sheet, block, {name: columns[index] for name, index in places.index_of.items()}, mark)

    seen: dict[str, set[type]] = {name: set() for name in places.grid}
    for block in blocks():
        for name, kinds in seen.items():
            if texts := set(map(block.plain, set(block.columns[name]))) - {""}:
                kinds.add(kind_of(texts))
    shape = Shape(places.planner, {name: _widest(kinds) for name, kinds in seen.items()})
    typed = ([block.cells(name, kind, name in figures) for name, kind in shape.kinds.items()] for block in blocks())
    return table_of(shape, (row for columns in typed for row in zip(*columns, strict=True)))


class _Block(NamedTuple):
    """Some rows of a CSV file, each with its line, and the decimal mark that their figures show."""

    sheet: tables.Sheet
    rows: list[tuple[int, list[str]]]
    columns: dict[str, tuple[str, ...]]
    mark: str | None

    def plain(self, text: str) -> str:
        """A number as Python spells it, however it was formatted. Other text stays."""
        return "" if text.lower() in tables.EMPTY else tables.readings(text.strip("$ ")).get(self.mark or ".", text)

    def cells(self, name: str, kind: type, is_figure: bool) -> list[Cell]:
        if (texts := self.columns.get(name)) is None:
            return [None] * len(self.rows)
        if kind is str or not is_figure:
            labels = {text: as_cell(text if kind is str else self.plain(text), kind) for text in set(texts)}
            return [labels[text] for text in texts]
        if self.mark == ".":  # As we wrote them, which is ten times as quick to read.
            with contextlib.suppress(ValueError):
                cells = [kind(text) if text else None for text in texts]
                if all(0 <= cell < (2**63 if kind is int else math.inf) for cell in cells if cell):
                    return cells
        rows = (files.Row(self.sheet, *row) for row in self.rows)
        return [row.count(name, least=0) if kind is int else row.number(name, may_be_zero=True) for row in rows]


def _lines(path: Path) -> Iterator[str]:
    for block in read_blocks(path, longest_line=_LONGEST_LINE):
        yield from io.StringIO(block.text.decode())


def _csv_rows(path: Path, header: tables.Header, status: int) -> Iterator[tuple[int, list[str]]]:
    """The line and the cells of each row. Blank lines, comments, totals and a repeated header are left out."""
    label, width = file_label(path), len(header.names)
    for line, raw in tables.split_rows(_lines(path), header, label, strict=True):
        cells = [cell.strip().removeprefix("'") for cell in raw] + [""] * (width - len(raw))
        if cells[status] in STATUSES and not any(cells[width:]):
            yield line, cells[:width]
        elif cells[status] or not tables.SUMMARY_LABEL.fullmatch(cells[0]):
            with naming(f"{label}, line {line}"):
                if tables.is_data(tables.trimmed(raw), header):
                    cells[status] = parse_choice(cells[status], "status", STATUSES)
                    yield line, cells[:width]


def _write_parquet(file: BinaryIO, shape: Shape, rows: Iterable[Cells]) -> None:
    """With the format's name among the file's metadata."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    types = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
    schema = pa.schema([(name, types[kind]) for name, kind in shape.kinds.items()], metadata={"format": _FORMAT})
    with pq.ParquetWriter(file, schema) as writer:
        for block in in_blocks(rows, 2 * _BLOCK_ROWS):
            writer.write_table(pa.table(list(zip(*block, strict=True)), schema=schema))


def _from_parquet(path: Path) -> Sweep:
    """A data frame may have changed the types of its columns, and dropped the metadata."""
    require_extra("data", f"reading {(label := file_label(path))}")
    import pyarrow as pa
    import pyarrow.parquet as pq

    with opened(path) as file:
        try:
            schema = (parquet := pq.ParquetFile(file)).schema_arrow
            with naming(label):
                written = (schema.metadata or {}).get(b"format", _FORMAT.encode())
                check_format(written.decode(errors="replace"), "sweep")
            places = _find_places(schema.names, label)
            shape = Shape(places.planner, {name: _arrow_kind(schema.field(name).type) for name in places.grid})
            batches = ([column.to_pylist() for column in batch.columns] for batch in parquet.iter_batches(_BLOCK_ROWS))
            rows = (row for columns in batches for row in zip(*columns, strict=True))
            return table_of(shape, _checked_rows(rows, places, shape, label))
        except (pa.ArrowException, OSError, UnicodeError):
            raise InputError(f"{label} is not Parquet, or is damaged or cut short") from None


def _arrow_kind(stored: Any) -> type:
    from pyarrow import types

    if types.is_dictionary(stored):
        return _arrow_kind(stored.value_type)
    tests = {bool: types.is_boolean, int: types.is_integer, float: types.is_floating}
    return next((kind for kind, is_kind in tests.items() if is_kind(stored)), str)


def _from_values(document: object, label: str) -> Sweep:
    """What `Sweep.to_dict` gave."""
    with naming(label):
        check_format(document.get("format") if isinstance(document, Mapping) else None, "sweep")
        fields = known_fields(document, ("format", "planner", "grid", "rows"), "the table")
        planner = parse_choice(fields.get("planner"), "planner", PLANNERS)
        grid, rows = fields.get("grid"), fields.get("rows")
        if not isinstance(grid, list) or not all(isinstance(name, str) and _is_unicode(name) for name in grid):
            raise InputError(f"grid must be a list of the names of columns, not {shown(grid)}")
        if not isinstance(rows, list) or not all(isinstance(row, Mapping) for row in rows):
            raise InputError(f"rows must be a list of mappings, not {shown(rows)}")
        names = [*grid, *Shape(planner, {}).kinds]
    places = _find_places(names, label)
    kinds = {name: _widest({type(row[name]) for row in rows if row.get(name) is not None}) for name in places.grid}
    shape = Shape(planner, kinds)
    return table_of(shape, _checked_rows((list(map(row.get, names)) for row in rows), places, shape, label))


def _checked_rows(rows: Iterable[Sequence[Any]], places: _Places, shape: Shape, label: str) -> Iterator[Cells]:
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
