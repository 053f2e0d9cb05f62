"""From a path to the reader of its format, which its contents show better than its name."""

import contextlib
import itertools
import os
from collections.abc import Generator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from loadmaster.errors import InputError
from loadmaster.files.lengths import npy
from loadmaster.files.lengths.arrow import ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC, PARQUET_MAGIC, read_arrow
from loadmaster.files.lengths.delimited import read_delimited
from loadmaster.files.lengths.json_files import read_json_file
from loadmaster.files.lengths.shards import ARROW_SUFFIXES, LINES_SUFFIXES, find_shards, format_suffix
from loadmaster.files.lengths.tally import Batch, gather
from loadmaster.files.text import as_path, file_label, opened, read_blocks
from loadmaster.units import shown

_BINARY_FORMATS = {".npy": "a .npy file", ".npz": "a .npz file", ".parquet": "Parquet", ".arrow": "Arrow"}


def load_lengths(source: str | os.PathLike[str], /, *, column: str | None = None) -> NDArray[np.int32]:
    """The length of each sample in a file, in the file's order. A histogram gives each length `count` times.

    The file is text, CSV, TSV, JSON or JSON Lines, which may be compressed; .npy, .npz, Parquet, Arrow or Megatron's
    .idx; or a folder of shards.
    Padding, where an `attention_mask` is 0, does not count. `column` names the column or field that holds lengths
    or lists of token ids, where its name is not a usual one.
    """
    path = as_path(source, "the lengths' path")
    if not isinstance(column, str | None):
        raise InputError(f"column must be text, such as 'input_ids' or '2', not {shown(column)}")
    try:
        with contextlib.closing(_read(path, column)) as batches:
            return gather(batches, file_label(path))
    except MemoryError:
        raise InputError(f"{file_label(path)} holds more samples than fit in this machine's memory") from None


def _read(path: Path, column: str | None) -> Generator[Batch, None, None]:
    if not os.path.isdir(_expanded(path)):  # noqa: PTH112
        yield from _read_file(path, column, is_shard=False)
        return
    shards = find_shards(path)
    if shards[0].suffix.lower() in ARROW_SUFFIXES:
        yield from read_arrow(shards, column, file_label(path))
    else:
        for shard in shards:
            yield from _read_file(shard, column, is_shard=True)


def _read_file(path: Path, column: str | None, *, is_shard: bool) -> Generator[Batch, None, None]:
    magic = b""
    if os.path.isfile(_expanded(path)):  # noqa: PTH113 (A pipe can be read only once, so it is taken to be text.)
        with opened(path) as file:
            magic = file.read(len(npy.IDX_MAGIC))
    if magic.startswith((PARQUET_MAGIC, ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC)):
        yield from read_arrow([path], column, file_label(path))
    elif magic.startswith(npy.NPY_MAGIC):
        yield npy.read_npy(path, column)
    elif magic.startswith(npy.NPZ_MAGIC) and npy.is_npz(path):
        yield npy.read_npz(path, column)
    elif magic == npy.IDX_MAGIC:
        yield npy.read_idx(path, column)
    else:
        yield from _read_text(path, column, is_shard=is_shard)


def _read_text(path: Path, column: str | None, *, is_shard: bool) -> Generator[Batch, None, None]:
    label, suffix = file_label(path), format_suffix(path.name)
    with contextlib.closing(read_blocks(path, may_be_empty=is_shard)) as source:
        # This names what a file is instead, such as an archive or a Git LFS pointer.
        if (first := next(source, None)) is None:
            return
        if suffix in _BINARY_FORMATS:
            raise InputError(f"{label} is text, not {_BINARY_FORMATS[suffix]}: rename it, or fetch it again")
        blocks, start = itertools.chain([first], source), first.text.lstrip()[:1]
        is_named_json = suffix in (".json", *LINES_SUFFIXES)
        if (start in (b"[", b"{") and suffix not in (".csv", ".tsv")) or (is_named_json and not start.isdigit()):
            yield from read_json_file(blocks, column, label, is_named_lines=suffix in LINES_SUFFIXES)
        else:
            yield from read_delimited(blocks, column, label)


def _expanded(path: Path) -> str | Path:
    """Unlike pathlib's, the functions of `os.path` never raise."""
    return os.path.expanduser(path) if "\0" not in str(path) else path  # noqa: PTH111
