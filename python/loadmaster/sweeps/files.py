"""A sweep's table as CSV or Parquet, written and read a block at a time."""

import csv
import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from loadmaster.inputs.columns import check_columns_path
from loadmaster.inputs.reading import check_format, file_label
from loadmaster.inputs.reading.blocks import read_blocks
from loadmaster.inputs.reading.tables import LINES_SEARCHED_FOR_HEADER, find_header
from loadmaster.inputs.reading.text import opened
from loadmaster.inputs.writing import whole_file
from loadmaster.records.errors import InputError, naming
from loadmaster.records.extras import require_extra
from loadmaster.records.units import parse_count, parse_number
from loadmaster.records.words import parse_choice
from loadmaster.sweeps.columns import FIGURES, STATUSES, Cell, Cells, Shape, as_cell, as_text, kind_of, planner_of

SUFFIXES = (".csv", ".parquet")
FORMAT_VERSION = 1
FORMAT = f"loadmaster.sweep/{FORMAT_VERSION}"

_BLOCK_ROWS = 8192
# A spreadsheet takes a cell that starts with one of these for a formula, and one after an apostrophe for text.
# The apostrophe is among them so that taking it off again is never wrong.
_GUARDED = ("=", "+", "-", "@", "\t", "\r", "\n", " ", "'")


def check_table_path(path: Path) -> None:
    """Refuses a path that `write_table` would refuse, so that no work is done for it."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"cannot write {file_label(path)}: its name must end in {' or '.join(SUFFIXES)}")
    check_columns_path(path)


def write_table(path: Path, shape: Shape, rows: Iterable[Cells]) -> None:
    """Writes the rows whole or not at all."""
    check_table_path(path)
    remaining = iter(rows)
    blocks = iter(lambda: list(itertools.islice(remaining, _BLOCK_ROWS)), [])
    with whole_file(path) as file:
        (_write_csv if path.suffix.lower() == ".csv" else _write_parquet)(file, shape, blocks)


def read_saved_table(path: Path) -> tuple[Shape, Iterator[Cells]]:
    """What `write_table` wrote."""
    return _read_parquet(path) if path.suffix.lower() == ".parquet" else _read_csv(path)


def _write_csv(file: BinaryIO, shape: Shape, blocks: Iterable[list[Cells]]) -> None:
    worded = [index for index, kind in enumerate(shape.kinds.values()) if kind in (str, bool)]
    file.write(_csv_lines([[_guarded(name) for name in shape.kinds]]))
    for block in blocks:
        columns: list[Iterable[Cell]] = list(zip(*block, strict=True))
        for index in worded:
            columns[index] = map({cell: _guarded(cell) for cell in set(columns[index])}.__getitem__, columns[index])
        file.write(_csv_lines(zip(*columns, strict=True)))


def _guarded(cell: Cell) -> str:
    text = as_text(cell)
    return f"'{text}" if text.startswith(_GUARDED) else text


def _csv_lines(rows: Iterable[Cells]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def _write_parquet(file: BinaryIO, shape: Shape, blocks: Iterable[list[Cells]]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    types = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
    schema = pa.schema([(name, types[kind]) for name, kind in shape.kinds.items()], metadata={"format": FORMAT})
    with pq.ParquetWriter(file, schema) as writer:
        for block in blocks:
            writer.write_table(pa.table(list(zip(*block, strict=True)), schema=schema))


def _read_parquet(path: Path) -> tuple[Shape, Iterator[Cells]]:
    label = file_label(path)
    require_extra("data", f"reading {label}")
    import pyarrow as pa
    import pyarrow.parquet as pq

    kinds = {pa.bool_(): bool, pa.int64(): int, pa.float64(): float, pa.string(): str, pa.large_string(): str}

    def rows() -> Iterator[Cells]:
        with opened(path) as file:
            try:
                for batch in pq.ParquetFile(file).iter_batches(_BLOCK_ROWS):
                    yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)
            except pa.ArrowException:
                raise InputError(f"{label} is damaged: run the sweep again") from None

    with opened(path) as file, naming(label):
        try:
            schema = pq.read_schema(file)
        except pa.ArrowException:
            raise InputError("it is not Parquet, or is cut short") from None
        check_format((schema.metadata or {}).get(b"format", FORMAT.encode()).decode(), "sweep", FORMAT_VERSION)
        found = {field.name: kinds.get(field.type, object) for field in schema}
        shape = Shape(planner_of(schema.names), dict(itertools.islice(found.items(), schema.names.index("status"))))
        for name, kind in found.items():
            if kind is object or {kind, shape.kinds[name]} not in ({kind}, {int, float}):
                raise InputError(f"the column {name!r} is of {schema.field(name).type}, as no sweep writes it")
    return shape, rows()


def _read_csv(path: Path) -> tuple[Shape, Iterator[Cells]]:
    lines = _csv_rows(path)
    _, names = next(lines, ("", []))
    with naming(file_label(path)):
        planner = planner_of(names)
    # A column's type is known only once all of it has been seen.
    kinds: list[set[type]] = [set() for _ in range(names.index("status"))]
    while block := [cells for _, cells in itertools.islice(lines, _BLOCK_ROWS)]:
        for seen, column in zip(kinds, zip(*block, strict=True), strict=False):
            seen.update([kind_of(set(column))] if any(column) else [])
    widest = [float if seen == {int, float} else seen.pop() if len(seen) == 1 else str for seen in kinds]
    shape = Shape(planner, dict(zip(names, widest, strict=False)))
    return shape, _typed(itertools.islice(_csv_rows(path), 1, None), shape)


def _csv_rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    """The header and then each row, with where it is. A spreadsheet may have saved it again in its own way."""
    label = file_label(path)
    lines = (line for block in read_blocks(path) for line in io.StringIO(block.text.decode()))
    head = list(itertools.islice(lines, LINES_SEARCHED_FOR_HEADER))
    header = find_header("".join(head), {"status", *itertools.chain.from_iterable(FIGURES.values())})
    above, width = max(header.line - 1, 0), len(header.names)
    reader = csv.reader(itertools.chain(head[above:], lines), delimiter=header.delimiter)
    try:
        for cells in filter(any, reader):
            where = f"{label}, line {above + reader.line_num}"
            if any(cells[width:]):
                raise InputError(f"{where}: {len(cells)} cells under a header of {width}")
            yield where, [cell.removeprefix("'") for cell in cells[:width]] + [""] * (width - len(cells))
    except csv.Error:
        raise InputError(f"{label}, line {above + reader.line_num}: a quote is never closed") from None


def _typed(lines: Iterable[tuple[str, list[str]]], shape: Shape) -> Iterator[Cells]:
    kinds, status = shape.kinds, len(shape.grid)
    for where, texts in lines:
        texts[status] = parse_choice(texts[status], f"{where}: status", STATUSES)
        yield [_cell(text, kind, where, name) for text, (name, kind) in zip(texts, kinds.items(), strict=True)]


def _cell(text: str, kind: type, where: str, name: str) -> Cell:
    try:
        if kind is not float or not text[-1:].isalpha():  # `float` would take nan and inf.
            return as_cell(text, kind)
    except ValueError:
        pass
    what = f"{where}: {name}"
    return parse_count(text, what, least=0, most=2**63 - 1) if kind is int else parse_number(text, what)
