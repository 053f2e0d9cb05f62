"""Lengths from Parquet, Arrow, NumPy's `.npy` and `.npz`, and Megatron's `.idx`. Nothing is unpickled."""

import contextlib
import errno
import functools
import json
import struct
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.lib import format as npy

from loadmaster.errors import InputError, require_extra, warn
from loadmaster.files.arrays import is_list_type, require_memory, zeros_in
from loadmaster.files.lengths import columns as names
from loadmaster.files.lengths.columns import Choice, Chunk, Numbers, check_rows, printable, whole_arrays
from loadmaster.files.lengths.texts import Shape, Texts, Wanted
from loadmaster.files.text import file_label, opened

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
# The magic, the version, the tokens' type, and the numbers of sequences and of document offsets.
_IDX_HEADER = struct.Struct("<9sQBQQ")
_JSON_TYPE = "extension<arrow.json"
_ROWS_OF_NUMBERS = 2**18
_ROWS_OF_TOKENS = 256  # At 32,768 tokens a sample, this is 64 MiB of int64.


def read_binary(path: Path, wanted: Wanted) -> Iterator[Chunk | Texts] | None:
    """None unless the file starts as one of these formats does."""
    with opened(path) as file:
        start = file.read(2**10)
    if start.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM)):
        return read_arrow([path], wanted, file_label(path))
    # A workbook is a zip archive too. Each starts with the name of its first member.
    is_npz = start.startswith(b"PK\x03\x04") and (path.suffix.lower() == ".npz" or b".npy" in start)
    read = _read_npz if is_npz else {b"\x93NUMPY": _read_npy, b"MMIDID": _read_idx}.get(start[:6])
    if read is None:
        return None
    with reading(label := file_label(path), "an array of numbers, with no pickled objects"):
        return iter([read(path.expanduser(), wanted.column, label)])


@contextlib.contextmanager
def reading(label: str, what: str) -> Iterator[None]:
    """Turns whatever a library raises on a broken file into an `InputError`."""
    try:
        yield
    except (InputError, MemoryError, Warning):
        raise
    except Exception as error:  # These libraries let errors of many types through.
        if isinstance(error, OSError) and error.errno == errno.ENOMEM:
            raise MemoryError from None
        cause = "".join(filter(str.isprintable, str(error)))[:200]
        raise InputError(f"{label} is cut short or damaged, or cannot be read as {what}: {cause}") from None


def _read_idx(path: Path, column: str | None, label: str) -> Chunk:
    """The sequences of a dataset of Megatron's, whose `.bin` is not needed."""
    with path.open("rb") as file:
        _, version, _, sequences, offsets = _IDX_HEADER.unpack(file.read(_IDX_HEADER.size))
        # Each sequence has a length and a pointer. A multimodal index ends with a mode for each.
        is_whole = path.stat().st_size - _IDX_HEADER.size - 8 * offsets in (12 * sequences, 13 * sequences)
        if version != 1 or not is_whole:
            raise InputError(f"{label} is cut short or damaged, or is no Megatron index of version 1")
        check_rows(sequences, label)
        return whole_arrays(names.unnamed(column, label), {"length": np.fromfile(file, "<i4", sequences)}, label)


def _read_npy(path: Path, column: str | None, label: str) -> Chunk:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy remarks on headers in older styles, and reads them.
        array = np.load(path, mmap_mode="r")
    if array.offset + array.nbytes != path.stat().st_size:
        raise InputError(f"{label} is damaged or holds several arrays: bytes follow those that its header describes")
    return _read_array(np.asarray(array), column, label)


def _read_npz(path: Path, column: str | None, label: str) -> Chunk:
    """Each array is a column. Only those that are needed are unpacked, and token ids never are."""
    shapes = {}
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as file:
                read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
                shapes[name.removesuffix(".npy")] = read(file)[0]

    def load(name: str) -> Numbers:
        check_rows(shapes[name][0] if shapes[name] else 1, label)
        with reading(label, "arrays of numbers, with no pickled objects"), np.load(path) as arrays:
            require_memory(2 * arrays.zip.getinfo(f"{name}.npy").file_size, f"unpacking {label}")
            return np.asarray(arrays[name])

    if list(shapes) == ["arr_0"]:  # As `savez` names an array that it is given without a name.
        return _read_array(load("arr_0"), column, label)
    return _read_named(shapes, load, column, label)


def _read_array(array: Numbers, column: str | None, label: str) -> Chunk:
    """An array of lengths, an array with named fields, or rows of length and count."""
    array = array[:, 0] if array.shape[1:] == (1,) else array
    index = names.numbered(column, array.shape[1]) if array.ndim == 2 else None
    if not array.nbytes or not (array.ndim == 1 or index is not None or (array.shape[1:], column) == ((2,), None)):
        raise InputError(
            f"{label} has shape {array.shape}: save one length a sample, or give the number of a column, from 1, "
            f"{names.with_column()}"
        )
    check_rows(len(array), label)
    if array.ndim == 1 and array.dtype.names:
        return _read_named({name: array[name].shape for name in array.dtype.names}, array.__getitem__, column, label)
    if _numbers(array, label).ndim == 1:
        return whole_arrays(names.unnamed(column, label), {"length": array}, label)
    if index is not None:
        return whole_arrays(Choice(), {"length": array[:, index]}, label)
    # Pairs may also be an index and a length, a start and an end, or the lengths of a prompt and an answer.
    lengths, counts = array.T
    is_index = lengths[0] in (0, 1) and lengths[-1] == int(lengths[0]) + len(lengths) - 1
    if not names.is_rising(lengths) or names.is_rising(counts) or (is_index and counts.all()):
        raise InputError(
            f"{label} has two columns, and they do not show whether it is a histogram: if so, save "
            f"numpy.repeat(lengths, counts); if not, choose 1 or 2 {names.with_column()}"
        )
    if counts.all():
        warn(f"{label} was read as a histogram of length and count, since its first column rises")
    return whole_arrays(Choice(counts="count"), {"length": lengths, "count": counts}, label)


def _read_named(shapes: Mapping[str, Any], load: Callable[[str], Numbers], column: str | None, label: str) -> Chunk:
    """A column of two dimensions has a row of tokens for each sample, padded to one length."""
    choice, columns = names.choose(list(shapes), column, label), {}
    for name in choice.names:
        shape, what = shapes[name], f"{label}: {printable(name)}"
        holds_tokens = names.may_be_tokens(name) and (choice.mask or not names.may_be_number(name))
        if name == choice.mask:
            if len(shape) == 2:
                real = np.count_nonzero(_numbers(load(name), what, kinds="biuf"), axis=1)
                columns[name] = names.mask_values(shape[1], shape[1] - real)
        elif names.may_be_number(name) and shape and shape[1:] in ((), (1,)):
            columns[name] = _numbers(load(name), what).reshape(-1)
        elif len(shape) == 2 and holds_tokens:
            check_rows(shape[0], label)
            columns[name] = np.full(shape[0], shape[1])
        else:
            raise InputError(f"{what} has shape {shape}: save the lengths beside it, and choose {names.with_column()}")
    chunk, rows = whole_arrays(choice, columns, label), columns[choice.lengths[0]].shape
    return chunk._replace(other=lambda name: load(name) if shapes[name] == rows else None)


def _numbers(array: Numbers, what: str, *, kinds: str = "iuf") -> Numbers:
    if array.dtype.kind not in kinds:
        raise InputError(f"{what} must hold numbers, not {array.dtype.name}")
    return array


def read_arrow(shards: Sequence[Path], asked: Wanted, label: str) -> Iterator[Chunk | Texts]:
    """Parquet or Arrow, a record batch at a time, so that the tokens are never all in memory."""
    require_extra("data", f"reading {label}")
    stated_rows, first = 0, None
    for shard in shards:  # Only Parquet states its rows beforehand, and only it can hold billions in a few bytes.
        with _arrow_file(shard) as (_, parquet, _):
            stated_rows += parquet.metadata.num_rows if parquet else 0
    check_rows(stated_rows, label)
    for shard in shards:
        with _arrow_file(shard) as (schema, parquet, batches):
            place, start = file_label(shard), 0
            if shape := asked.shape_of({field.name: _example(field.type) for field in schema}, label):
                keys = [key for key in schema.names if key in shape.keys.values()]
                batches = parquet.iter_batches(_ROWS_OF_TOKENS, columns=keys, use_threads=False) if parquet else batches
                for batch in filter(len, batches):
                    yield _texts(batch.select(keys), shape, functools.partial(_row, place, start))
                    start += batch.num_rows
                continue
            choice = names.choose(schema.names, asked.column, place)
            first = first or choice
            if set(first.numbers) <= set(schema.names):  # A later shard may have more columns.
                choice = first._replace(mask=choice.mask)
            wanted = _checked_columns(schema, choice, place)
            if parquet:
                # Most masks are all ones, and the file's statistics then spare reading them.
                wanted = [name for name in wanted if name != choice.mask or _may_hold_zero(parquet, name)]
                has_lists = any(is_list_type(schema.field(name).type) for name in wanted)
                rows = _ROWS_OF_TOKENS if has_lists else _ROWS_OF_NUMBERS
                batches = parquet.iter_batches(rows, columns=wanted, use_threads=False)
            for batch in batches:
                where = functools.partial(_row, place, start)
                columns = {name: _sizes(batch.column(name), name, where, name == choice.mask) for name in wanted}
                yield Chunk(choice, columns, where, functools.partial(_other, schema, parquet, batch, start))
                start += batch.num_rows


@contextlib.contextmanager
def _arrow_file(path: Path) -> Iterator[tuple[Any, Any, Any]]:
    """Its schema, and either the Parquet file or the record batches of an Arrow file."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with opened(path) as file:
        magic = file.read(len(_ARROW_FILE))
    is_arrow = magic.startswith((_ARROW_FILE, _ARROW_STREAM))
    opener = pa.memory_map if is_arrow else pa.OSFile  # In a map, other columns are never touched.
    with reading(file_label(path), "Parquet or Arrow"), opener(str(path.expanduser())) as source:
        if magic == _ARROW_FILE:
            reader = pa.ipc.open_file(source)
            yield reader.schema, None, map(reader.get_batch, range(reader.num_record_batches))
        elif is_arrow:
            yield (stream := pa.ipc.open_stream(source)).schema, None, stream
        else:  # Without a buffer, pyarrow reads a row group's column whole.
            parquet = pq.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
            yield parquet.schema_arrow, parquet, None


def _example(kind: Any) -> object:
    """A value that is text, a chat or neither, as those of an Arrow type are."""
    if is_list_type(kind):
        return [_example(kind.value_type)]
    if str(kind).startswith(("struct", _JSON_TYPE)):
        return {"role": "user"}
    return "text" if "string" in str(kind) else 0


def _texts(batch: Any, shape: Shape, where: Callable[[int], str]) -> Texts:
    batch.validate(full=True)
    rows = batch.to_pylist()
    if _JSON_TYPE in str(whole := batch.to_struct_array().type):
        rows = [_with_json_parsed(row, whole) for row in rows]
    sizes = {
        name: np.array([0 if row.get(key) is None else len(msgspec.json.encode(row[key])) for row in rows], np.int64)
        for name, key in shape.keys.items()
    }
    return Texts(shape, sizes, rows.__getitem__, where)


def _with_json_parsed(value: Any, kind: Any) -> Any:
    """`datasets` stores as JSON text whatever differs in its fields from row to row, as messages with tool calls do."""
    if isinstance(value, dict):
        return {field.name: _with_json_parsed(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and is_list_type(kind):
        return [_with_json_parsed(item, kind.value_type) for item in value]
    return json.loads(value) if value is not None and str(kind).startswith(_JSON_TYPE) else value


def _checked_columns(schema: Any, choice: Choice, label: str) -> list[str]:
    """The chosen columns, less a mask that has no lists."""
    import pyarrow as pa

    wanted = [name for name in choice.names if name != choice.mask or is_list_type(schema.field(name).type)]
    for name in wanted:
        kind = schema.field(name).type
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        is_tokens = is_list_type(kind) and names.may_be_tokens(name) and not pa.types.is_nested(kind.value_type)
        if not is_tokens and not (names.may_be_number(name) and _is_number_type(kind)):
            found = names.must_be(name, " ".join(str(kind).split())[:100])
            raise InputError(f"{label}: {found}: tokenize the data, or choose another {names.with_column()}")
    return wanted


def _is_number_type(kind: Any) -> bool:
    import pyarrow as pa

    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _may_hold_zero(parquet: Any, name: str) -> bool:
    leaves = [index for index, leaf in enumerate(parquet.schema) if leaf.path.startswith(f"{name}.")]
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    stated = (group.column(index).statistics for group in groups for index in leaves)
    return not leaves or not all(each and each.has_min_max and each.min == 1 for each in stated)


def _sizes(array: Any, name: str, where: Callable[[int], str], is_mask: bool) -> Numbers:
    """A column's numbers, or the sizes of its lists."""
    array.validate(full=True)  # Arrow's readers trust a file's offsets, and its kernels would follow them.
    if is_mask:
        return names.mask_values(np.asarray(array.value_lengths().fill_null(0)), zeros_in(array))
    array = array.dictionary_decode() if hasattr(array, "dictionary") else array
    if array.null_count:
        row = int(np.argmax(array.is_null()))
        raise InputError(f"{where(row)}: {printable(name)} is null: filter such samples out")
    return np.asarray(array.value_lengths() if is_list_type(array.type) else array)


def _other(schema: Any, parquet: Any, batch: Any, start: int, name: str) -> Numbers | None:
    if schema.names.count(name) != 1 or not _is_number_type(schema.field(name).type):
        return None
    rows = parquet.read([name], use_threads=False).slice(start, batch.num_rows) if parquet else batch
    return np.asarray(rows.column(name))


def _row(label: str, start: int, row: int) -> str:
    return f"{label}, row {start + row}"
