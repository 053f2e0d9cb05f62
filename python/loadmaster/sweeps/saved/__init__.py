"""A sweep's table as CSV, Parquet or plain values, which other programs may have saved again."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from loadmaster.inputs.columns import check_columns_path
from loadmaster.inputs.reading import file_label
from loadmaster.inputs.reading.array_documents import read_array_document
from loadmaster.inputs.writing import whole_file
from loadmaster.records.errors import InputError
from loadmaster.sweeps.columns import Cells, Shape
from loadmaster.sweeps.saved import delimited, parquet, values

SUFFIXES = (".csv", ".parquet")


def check_table_path(path: Path) -> None:
    """Refuses a path that `write_table` would refuse, so that no work is done for it."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"cannot write {file_label(path)}: its name must end in {' or '.join(SUFFIXES)}")
    check_columns_path(path)


def write_table(path: Path, shape: Shape, rows: Iterable[Cells]) -> None:
    """Writes the rows whole or not at all."""
    check_table_path(path)
    with whole_file(path) as file:
        (delimited if path.suffix.lower() == ".csv" else parquet).write(file, shape, rows)


def read_table(path: Path) -> tuple[Shape, Iterator[Cells]]:
    """What `write_table` wrote, or `--json` printed."""
    if path.suffix.lower() == ".json":
        return values.read(read_array_document(path), file_label(path))
    return parquet.read(path) if path.suffix.lower() == ".parquet" else delimited.read(path)
