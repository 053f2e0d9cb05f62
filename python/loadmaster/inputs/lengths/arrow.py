"""Lengths from Parquet and Arrow files, a record batch at a time, so that the tokens are never all in memory."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from loadmaster.inputs.arrays import is_list_type
from loadmaster.inputs.lengths.names import Choice, choose, expected, may_be_number, may_be_tokens, printable
from loadmaster.inputs.lengths.tally import Numbers, Tally, Where, check_rows
from loadmaster.inputs.reading.text import file_label, opened
from loadmaster.records.errors import InputError
from loadmaster.records.extras import require_extra

PARQUET_MAGIC, ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"

_ROWS_OF_NUMBERS = 2**18
_ROWS_OF_TOKENS = 256  # At 32,768 tokens a sample, this is 64 MiB of int64.
_READ_BUFFER_BYTES = 2**20  # Without a buffer, pyarrow reads a row group's column whole.


class _Table(NamedTuple):
    schema: Any
    batches: Callable[[Sequence[str]], Iterator[Any]]
    """From some of the schema's names to batches that have those columns."""
    stated_rows: int = 0
    """Only Parquet says beforehand, and only it can hold billions of rows in a few bytes."""


def read_arrow(shards: Sequence[Path], column: str | None, label: str) -> NDArray[np.int32]:
    """From the rows of each shard in turn. The first shard decides which columns are read."""
    require_extra("data", f"reading {label}")
    with _table(shards[0]) as table:
        choice = choose(table.schema.names, column, file_label(shards[0]))
    check_rows(sum(map(_stated_rows, shards)), label)
    tally = Tally(label, choice)
    for shard in shards:
        with _table(shard) as table:
            _check_types(table.schema, choice, file_label(shard))
            rows = 0
            for batch in table.batches(choice.names):
                where = functools.partial(_row, shard, rows)
                tally.add({name: _numbers(batch.column(name), name, where) for name in choice.names}, where)
                rows += batch.num_rows
    return tally.lengths()


def _stated_rows(path: Path) -> int:
    with _table(path) as table:
        return table.stated_rows


@contextmanager
def _table(path: Path) -> Iterator[_Table]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with opened(path) as file:
        magic = file.read(len(ARROW_FILE_MAGIC))
        try:
            if magic.startswith((ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC)):
                with pa.memory_map(str(path.expanduser())) as source:  # So that other columns are never touched.
                    if magic == ARROW_FILE_MAGIC:
                        reader = pa.ipc.open_file(source)
                        yield _Table(reader.schema, lambda _: map(reader.get_batch, range(reader.num_record_batches)))
                    else:
                        stream = pa.ipc.open_stream(source)
                        yield _Table(stream.schema, lambda _: iter(stream))
            else:
                with pa.OSFile(str(path.expanduser())) as source:
                    parquet = pq.ParquetFile(source, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)
                    batches = functools.partial(_parquet_batches, parquet)
                    yield _Table(parquet.schema_arrow, batches, parquet.metadata.num_rows)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            cause = "".join(filter(str.isprintable, " ".join(str(error).split())))[:200]
            raise InputError(f"{file_label(path)} cannot be read as Parquet or Arrow: {cause}") from None


def _parquet_batches(parquet: Any, names: Sequence[str]) -> Iterator[Any]:
    has_tokens = any(is_list_type(parquet.schema_arrow.field(name).type) for name in names)
    rows = _ROWS_OF_TOKENS if has_tokens else _ROWS_OF_NUMBERS
    yield from parquet.iter_batches(rows, columns=list(names), use_threads=False)


def _check_types(schema: Any, choice: Choice, label: str) -> None:
    import pyarrow as pa

    for name in choice.names:
        if schema.names.count(name) != 1:
            raise InputError(f"{label} must have one column {printable(name)}, like the file before it")
        kind = schema.field(name).type
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        if is_list_type(kind):
            fits = may_be_tokens(name) and not pa.types.is_nested(kind.value_type)
        else:
            fits = may_be_number(name) and (pa.types.is_integer(kind) or pa.types.is_floating(kind))
        if not fits:
            described = " ".join(str(kind).split())[:100]
            raise InputError(
                f"{label}: each {printable(name)} must be {expected(name)}, not {described}: "
                "tokenize the data, or choose another column with --column (column= in Python)"
            )


def _numbers(array: Any, name: str, where: Where) -> Numbers:
    import pyarrow as pa
    import pyarrow.compute as pc

    array.validate(full=True)  # Arrow's readers trust a file's offsets, and its kernels would follow them.
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if array.null_count:
        row = int(array.is_null().to_numpy(zero_copy_only=False).argmax())
        raise InputError(f"{where(row)}: {printable(name)} is null: filter such samples out")
    return np.asarray(pc.list_value_length(array) if is_list_type(array.type) else array)


def _row(path: Path, rows_before: int, row: int) -> str:
    return f"{file_label(path)}, row {rows_before + row}"
