"""Lengths from NumPy's `.npy` files. Nothing is unpickled, and the header is not trusted."""

import math
import os
import warnings
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from loadmaster.errors import InputError, warn
from loadmaster.files.lengths.names import UNNAMED, Choice, choose, may_be_number, numbered, printable, unnamed
from loadmaster.files.lengths.tally import Numbers, Tally, check_rows, is_rising
from loadmaster.files.text import file_label, opened


def read_npy(path: Path, column: str | None) -> NDArray[np.int32]:
    """From an array of lengths, an array with named fields, or rows of length and count."""
    label = file_label(path)
    with opened(path) as file:
        array = _read_array(file, column, label)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim == 1 and array.dtype.names:
        choice = choose(array.dtype.names, column, label)._replace(mask=None)
        columns = {name: _numbers(array[name], f"{label}: {printable(name)}") for name in choice.names}
        if wrong := [name for name, values in columns.items() if values.ndim > 1 or not may_be_number(name)]:
            raise InputError(f"{label}: {printable(wrong[0])} must hold one length a sample: save the lengths alone")
    elif array.ndim == 1:
        choice, columns = unnamed(column, label), {"length": _numbers(array, label)}
    elif (index := numbered(column, array.shape[1])) is not None:
        choice, columns = UNNAMED, {"length": _numbers(array, label)[:, index]}
    else:
        choice, columns = Choice(("length",), "count"), _histogram(_numbers(array, label), label)
    tally = Tally(label, choice)
    tally.add(
        columns, lambda index: f"{label}, index {index}", lambda name: array[name] if array[name].ndim == 1 else None
    )
    return tally.lengths()


def _read_array(file: BinaryIO, column: str | None, label: str) -> Numbers:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy remarks on headers in older styles, and reads them.
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            shape, by_column, dtype = read(file)
    # The header is Python text, and its parser lets errors of many types through.
    except Exception:
        raise InputError(f"{label} is damaged: its .npy header cannot be read") from None
    if dtype.hasobject:
        raise InputError(
            f"{label} holds pickled Python objects, which are not safe to load: save an array of integer lengths"
        )
    if dtype.subdtype:
        raise InputError(f"{label} is damaged: its .npy header describes no array")
    if 0 in shape or not dtype.itemsize:
        raise InputError(f"{label} holds no samples")
    claimed, held = math.prod(shape) * dtype.itemsize, os.fstat(file.fileno()).st_size - file.tell()
    if claimed != held or min(shape, default=1) < 0:
        cause = "is cut short" if held < claimed else "is damaged or holds several arrays"
        raise InputError(f"{label} {cause}: {held:,} bytes follow its header, which does not describe that many")
    # An array of tokens is refused before it is read.
    if not _holds_lengths(shape, column):
        raise InputError(
            f"{label} has shape {shape}: save one length a sample, or give the number of a column, from 1, "
            "with --column (column= in Python)"
        )
    check_rows(shape[0], label, bytes_each=held // shape[0] + 8)
    try:
        return np.frombuffer(file.read(held), dtype).reshape(shape, order="F" if by_column else "C")
    except (ValueError, TypeError):
        raise InputError(f"{label} is damaged: its .npy header describes no array") from None


def _holds_lengths(shape: tuple[int, ...], column: str | None) -> bool:
    if len(shape) != 2:
        return len(shape) == 1
    return shape[1] == 1 or (shape[1] == 2 and column is None) or numbered(column, shape[1]) is not None


def _numbers(array: Numbers, what: str) -> Numbers:
    if array.dtype.kind not in "iuf":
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
