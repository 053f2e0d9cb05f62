"""A sweep's table as Parquet."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from loadmaster.errors import InputError, naming
from loadmaster.extras import require_extra
from loadmaster.files import check_format, file_label
from loadmaster.files.text import opened
from loadmaster.sweeps.columns import Cells, Shape
from loadmaster.sweeps.rows import in_blocks
from loadmaster.sweeps.saved.header import FORMAT, FORMAT_VERSION, KIND, find_places
from loadmaster.sweeps.saved.values import checked_rows
from loadmaster.units import shown

_BLOCK_ROWS = 8192


def write(file: BinaryIO, shape: Shape, rows: Iterable[Cells]) -> None:
    """With the format's name among the file's metadata."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    types = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
    schema = pa.schema([(name, types[kind]) for name, kind in shape.kinds.items()], metadata={"format": FORMAT})
    with pq.ParquetWriter(file, schema) as writer:
        for block in in_blocks(rows, _BLOCK_ROWS):
            writer.write_table(pa.table(list(zip(*block, strict=True)), schema=schema))


def read(path: Path) -> tuple[Shape, Iterator[Cells]]:
    """A data frame may have changed the types of its columns, and dropped the metadata."""
    label = file_label(path)
    require_extra("data", f"reading {label}")
    with _parquet_file(path) as file:
        schema = file.schema_arrow
    with naming(label):
        written = (schema.metadata or {}).get(b"format", FORMAT.encode())
        check_format(written.decode(errors="replace"), KIND, FORMAT_VERSION)
    places = find_places(schema.names, label)
    with naming(label):
        shape = Shape(places.planner, {name: _kind(name, schema.field(name).type) for name in places.grid})
    return shape, checked_rows(_rows(path), places, shape, label)


@contextlib.contextmanager
def _parquet_file(path: Path) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with opened(path) as file:
        try:
            yield pq.ParquetFile(file)
        except (pa.ArrowException, OSError, UnicodeError):
            raise InputError(f"{file_label(path)} is not Parquet, or is damaged or cut short") from None


def _rows(path: Path) -> Iterator[tuple[Any, ...]]:
    with _parquet_file(path) as file:
        for batch in file.iter_batches(_BLOCK_ROWS):
            yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


def _kind(name: str, stored: Any) -> type:
    from pyarrow import types

    if types.is_dictionary(stored):
        return _kind(name, stored.value_type)
    for kind, is_kind in ((bool, types.is_boolean), (int, types.is_integer), (float, types.is_floating)):
        if is_kind(stored):
            return kind
    if not (types.is_string(stored) or types.is_large_string(stored) or types.is_null(stored)):
        raise InputError(f"the column {shown(name)} is of {stored}, and a sweep's are numbers, text or true and false")
    return str
