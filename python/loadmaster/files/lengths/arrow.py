"""Lengths from Parquet and Arrow files, a record batch at a time, so that the tokens are never all in memory."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from loadmaster.errors import InputError
from loadmaster.extras import require_extra
from loadmaster.files.arrays import is_list_type, zeros_in
from loadmaster.files.lengths.names import Choice, choose, expected, may_be_number, may_be_tokens, printable
from loadmaster.files.lengths.tally import Batch, Numbers, Where, check_rows, mask_values
from loadmaster.files.text import file_label, opened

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
    may_hold_zero: Callable[[str], bool] = lambda _: True


def read_arrow(shards: Sequence[Path], column: str | None, label: str) -> Iterator[Batch]:
    """From the rows of each shard in turn. The first shard decides which columns are read."""
    require_extra("data", f"reading {label}")
    with _table(shards[0]) as table:
        choice = choose(table.schema.names, column, file_label(shards[0]))
    check_rows(sum(map(_stated_rows, shards)), label)
    for shard in shards:
        with _table(shard) as table:
            _check_types(table.schema, choice, file_label(shard))
            # Most masks are all ones, and Parquet's statistics then spare reading them.
            mask = _checked_mask(table.schema, choice, column, file_label(shard))
            masks = [mask] if mask and table.may_hold_zero(mask) else []
            names, rows = choice._replace(mask=None).names, 0
            whole = functools.cache(functools.partial(_whole_column, shard))
            for batch in table.batches([*names, *masks]):
                where = functools.partial(_row, shard, rows)
                columns = {name: _numbers(batch.column(name), name, where) for name in names}
                columns |= {name: _masks(batch.column(name)) for name in masks}
                yield Batch(choice, columns, where, functools.partial(_part, whole, slice(rows, rows + batch.num_rows)))
                rows += batch.num_rows


def _checked_mask(schema: Any, choice: Choice, column: str | None, label: str) -> str | None:
    """The name of a shard's attention mask, if it has lists of numbers."""
    import pyarrow as pa

    if choice.mask is None and (late := choose(schema.names, column, label).mask):
        raise InputError(f"{label} has {printable(late)}, and the file before it has none: give it to all or to none")
    if schema.names.count(choice.mask) != 1 or not is_list_type(kind := schema.field(choice.mask).type):
        return None
    if pa.types.is_nested(kind.value_type):
        raise InputError(f"{label}: each {printable(choice.mask or '')} must be a flat list, with one entry a token")
    return choice.mask


def _masks(array: Any) -> Numbers:
    array.validate(full=True)
    return mask_values(np.asarray(array.value_lengths().fill_null(0)), zeros_in(array))


def _whole_column(path: Path, name: str) -> Numbers | None:
    import pyarrow as pa

    with _table(path) as table:
        kind = table.schema.field(name).type if table.schema.names.count(name) == 1 else pa.null()
        if not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
            return None
        return np.concatenate([np.asarray(batch.column(name)) for batch in table.batches([name])])


def _part(whole: Callable[[str], Numbers | None], rows: slice, name: str) -> Numbers | None:
    return None if (values := whole(name)) is None else values[rows]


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
                    yield _Table(
                        parquet.schema_arrow,
                        batches,
                        parquet.metadata.num_rows,
                        functools.partial(_may_hold_zero, parquet),
                    )
        except (pa.ArrowException, OSError, UnicodeError) as error:
            cause = "".join(filter(str.isprintable, " ".join(str(error).split())))[:200]
            raise InputError(f"{file_label(path)} cannot be read as Parquet or Arrow: {cause}") from None


def _parquet_batches(parquet: Any, names: Sequence[str]) -> Iterator[Any]:
    has_tokens = any(is_list_type(parquet.schema_arrow.field(name).type) for name in names)
    rows = _ROWS_OF_TOKENS if has_tokens else _ROWS_OF_NUMBERS
    yield from parquet.iter_batches(rows, columns=list(names), use_threads=False)


def _may_hold_zero(parquet: Any, name: str) -> bool:
    leaves = [index for index, leaf in enumerate(parquet.schema) if leaf.path.startswith(f"{name}.")]
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    stated = (group.column(index).statistics for group in groups for index in leaves)
    return not leaves or not all(each and each.has_min_max and each.min == 1 for each in stated)


def _check_types(schema: Any, choice: Choice, label: str) -> None:
    import pyarrow as pa

    for name in choice._replace(mask=None).names:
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
