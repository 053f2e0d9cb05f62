"""Lengths from arrays: NumPy's `.npy` and `.npz`, and Megatron's `.idx`. Nothing is unpickled."""

import contextlib
import errno
import struct
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from loadmaster.errors import InputError, warn
from loadmaster.files.arrays import require_memory
from loadmaster.files.lengths.names import (
    HOW_TO_CHOOSE,
    UNNAMED,
    Choice,
    choose,
    may_be_number,
    may_be_tokens,
    numbered,
    printable,
    unnamed,
)
from loadmaster.files.lengths.tally import Batch, Numbers, check_rows, check_sizes, index_in, is_rising, mask_values
from loadmaster.files.text import file_label, opened

NPY_MAGIC, NPZ_MAGIC, IDX_MAGIC = b"\x93NUMPY", b"PK\x03\x04", b"MMIDIDX\0\0"

# The magic, the version, the tokens' type, and the numbers of sequences and of document offsets.
_IDX_HEADER = struct.Struct("<9sQBQQ")


def read_npy(path: Path, column: str | None) -> Batch:
    """From an array of lengths, an array with named fields, or rows of length and count."""
    label = file_label(path)
    try:
        with _loading(label):
            array = np.load(path.expanduser(), mmap_mode="r")
    except MemoryError:  # Under a cap on addresses even a map is refused, and the shape may be the real fault.
        with opened(path) as file:
            _check_shape(_shape(file), column, label)
        raise
    if array.offset + array.nbytes != path.expanduser().stat().st_size:
        raise InputError(f"{label} is damaged or holds several arrays: bytes follow those that its header describes")
    return _read_array(np.asarray(array), column, label)


def is_npz(path: Path) -> bool:
    """Whether a zip archive holds arrays, as a workbook does not. It starts with the name of its first member."""
    with opened(path) as file:
        start = file.read(2**10)
    return path.suffix.lower() == ".npz" or b".npy" in start


def read_npz(path: Path, column: str | None) -> Batch:
    """Each array is a column. Only those that are needed are unpacked, and token ids never are."""
    label = file_label(path)
    with _loading(label), zipfile.ZipFile(path.expanduser()) as archive:
        shapes = {name.removesuffix(".npy"): _shape(archive.open(name)) for name in archive.namelist()}

    def load(name: str) -> Numbers:
        check_rows(shapes[name][0] if shapes[name] else 1, label)
        with _loading(label), np.load(path.expanduser()) as arrays:
            require_memory(2 * arrays.zip.getinfo(f"{name}.npy").file_size, f"unpacking {label}")
            return np.asarray(arrays[name])

    if list(shapes) == ["arr_0"]:  # As `savez` names an array that it is given without a name.
        _check_shape(shapes["arr_0"], column, label)
        return _read_array(load("arr_0"), column, label)
    return _read_columns(shapes, load, column, label)


def read_idx(path: Path, column: str | None) -> Batch:
    """The sequences of a dataset of Megatron's, whose `.bin` is not needed."""
    label = file_label(path)
    with opened(path) as file:
        _, version, _, sequences, offsets = _IDX_HEADER.unpack(file.read(_IDX_HEADER.size).ljust(_IDX_HEADER.size))
        # Each sequence has a length and a pointer. A multimodal index ends with a mode for each.
        if path.expanduser().stat().st_size - _IDX_HEADER.size - 8 * offsets not in (12 * sequences, 13 * sequences):
            raise InputError(f"{label} is cut short or damaged: its size is not what its header describes")
        if version != 1:
            raise InputError(f"{label} is a Megatron index of version {version}, and only version 1 can be read")
        check_rows(sequences, label)
        lengths = np.frombuffer(file.read(4 * sequences), "<i4")
    return Batch(unnamed(column, label), {"length": lengths}, index_in(label))


@contextlib.contextmanager
def _loading(label: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy remarks on headers in older styles, and reads them.
            yield
    except (InputError, MemoryError):
        raise
    # A header is Python text, and its parser lets errors of many types through.
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.ENOMEM:
            raise MemoryError from None
        cause = "".join(filter(str.isprintable, str(error)))[:100]
        raise InputError(
            f"{label} is cut short or damaged, or holds pickled objects, which are not safe to load ({cause}): "
            "save an array of integer lengths"
        ) from None


def _shape(file: IO[bytes]) -> tuple[int, ...]:
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    return read(file)[0]


def _check_shape(shape: tuple[int, ...], column: str | None, label: str) -> None:
    is_table = len(shape) == 2 and (shape[1] == 2 if column is None else numbered(column, shape[1]) is not None)
    if not (len(shape) == 1 or shape[1:] == (1,) or is_table):
        raise InputError(
            f"{label} has shape {shape}: save one length a sample, or give the number of a column, from 1, "
            "with --column (column= in Python)"
        )
    check_rows(shape[0], label)


def _read_array(array: Numbers, column: str | None, label: str) -> Batch:
    if not array.nbytes:
        raise InputError(f"{label} holds no samples")
    _check_shape(array.shape, column, label)
    if array.shape[1:] == (1,):
        array = array[:, 0]
    if array.ndim == 1 and array.dtype.names:
        return _read_columns({name: array[name].shape for name in array.dtype.names}, array.__getitem__, column, label)
    if array.ndim == 1:
        return Batch(unnamed(column, label), {"length": _numbers(array, label)}, index_in(label))
    if (index := numbered(column, array.shape[1])) is not None:
        return Batch(UNNAMED, {"length": _numbers(array, label)[:, index]}, index_in(label))
    return Batch(Choice(("length",), "count"), _histogram(_numbers(array, label), label), index_in(label))


def _read_columns(
    shapes: Mapping[str, tuple[int, ...]], load: Callable[[str], Numbers], column: str | None, label: str
) -> Batch:
    """A column of two dimensions has a row of tokens for each sample, padded to one length."""
    choice, columns = choose(list(shapes), column, label), {}
    for name in choice.names:
        shape = shapes[name]
        if name == choice.mask:
            if len(shape) == 2:
                mask = _numbers(load(name), f"{label}: {printable(name)}", kinds="biuf")
                columns[name] = mask_values(shape[1], shape[1] - np.count_nonzero(mask, axis=1))
        elif may_be_number(name) and shape and shape[1:] in ((), (1,)):
            columns[name] = _numbers(load(name), f"{label}: {printable(name)}").reshape(-1)
        elif len(shape) == 2 and min(shape) >= 0 and may_be_tokens(name) and (choice.mask or not may_be_number(name)):
            check_rows(shape[0], label)
            columns[name] = np.full(shape[0], shape[1])
        else:
            raise InputError(
                f"{label}: {printable(name)} has shape {shape}, and must hold one length a sample: "
                f"save the lengths beside it, and {HOW_TO_CHOOSE}"
            )
    rows = check_sizes(columns, label)
    return Batch(choice, columns, index_in(label), lambda name: load(name) if shapes[name] == (rows,) else None)


def _numbers(array: Numbers, what: str, *, kinds: str = "iuf") -> Numbers:
    if array.dtype.kind not in kinds:
        raise InputError(f"{what} must hold numbers, not {array.dtype.name}")
    return array


def _histogram(pairs: Numbers, label: str) -> dict[str, Numbers]:
    """Pairs may also be an index and a length, a start and an end, or the lengths of a prompt and an answer."""
    lengths, counts = pairs.T
    has_unused_length = bool((counts == 0).any())
    is_index = lengths[0] in (0, 1) and lengths[-1] == int(lengths[0]) + len(lengths) - 1
    if not is_rising(lengths) or is_rising(counts) or (is_index and not has_unused_length):
        raise InputError(
            f"{label} has two columns, and they do not show whether it is a histogram: if so, save "
            "numpy.repeat(lengths, counts); if not, choose the lengths with --column 1 or 2 (column= in Python)"
        )
    if not has_unused_length:
        warn(f"{label} was read as a histogram of length and count, since its first column rises")
    return {"length": lengths, "count": counts}
