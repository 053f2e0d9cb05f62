"""From a path to the reader of its format, which its contents show better than its name."""

import contextlib
import itertools
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from loadmaster.errors import InputError
from loadmaster.files.blocks import read_blocks
from loadmaster.files.lengths.arrow import ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC, PARQUET_MAGIC, read_arrow
from loadmaster.files.lengths.delimited import read_delimited
from loadmaster.files.lengths.json_files import LINES_SUFFIXES, read_json_file
from loadmaster.files.lengths.npy import read_npy
from loadmaster.files.lengths.shards import find_shards
from loadmaster.files.text import as_path, file_label, opened
from loadmaster.units import shown

_NPY_MAGIC = b"\x93NUMPY"
_BINARY_FORMATS = {".npy": "a .npy file", ".parquet": "Parquet", ".arrow": "Arrow"}


def load_lengths(source: str | os.PathLike[str], /, *, column: str | None = None) -> NDArray[np.int32]:
    """The length of each sample in a file, in the file's order. A histogram gives each length `count` times.

    The file is .npy, text, CSV, TSV, JSON, JSON Lines, Parquet or Arrow, or a folder of Parquet or Arrow shards.
    Padding, where an `attention_mask` is 0, does not count. `column` names the column or field that holds lengths
    or lists of token ids, where its name is not a usual one.
    """
    path = as_path(source, "the lengths' path")
    if not isinstance(column, str | None):
        raise InputError(f"column must be text, such as 'input_ids' or '2', not {shown(column)}")
    try:
        return _read(path, column)
    except MemoryError:
        raise InputError(f"{file_label(path)} holds more samples than fit in this machine's memory") from None


def _read(path: Path, column: str | None) -> NDArray[np.int32]:
    label, suffix = file_label(path), path.suffix.lower()
    # Unlike pathlib's, these never raise. A pipe can be read only once, so it is taken to be text.
    expanded = os.path.expanduser(path) if "\0" not in str(path) else path  # noqa: PTH111
    if os.path.isdir(expanded):  # noqa: PTH112
        return read_arrow(find_shards(path), column, label)
    if os.path.isfile(expanded):  # noqa: PTH113
        with opened(path) as file:
            magic = file.read(len(_NPY_MAGIC))
        if magic == _NPY_MAGIC:
            return read_npy(path, column)
        if magic.startswith((PARQUET_MAGIC, ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC)):
            return read_arrow([path], column, label)
    with contextlib.closing(read_blocks(path)) as source:
        first = next(source)  # This names what a file is instead, such as an archive or a Git LFS pointer.
        if suffix in _BINARY_FORMATS:
            raise InputError(f"{label} is text, not {_BINARY_FORMATS[suffix]}: rename it, or fetch it again")
        blocks, start = itertools.chain([first], source), first.text.lstrip()[:1]
        is_named_json = suffix in (".json", *LINES_SUFFIXES)
        if (start in (b"[", b"{") and suffix not in (".csv", ".tsv")) or (is_named_json and not start.isdigit()):
            return read_json_file(path, blocks, column)
        return read_delimited(blocks, column, label)
