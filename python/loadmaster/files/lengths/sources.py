"""From a path to its files, in the order of their samples, and to the reader of the format that each one holds."""

import contextlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Generator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from loadmaster.errors import InputError
from loadmaster.files.documents import read_json
from loadmaster.files.lengths import npy
from loadmaster.files.lengths.arrow import ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC, PARQUET_MAGIC, read_arrow
from loadmaster.files.lengths.delimited import read_delimited
from loadmaster.files.lengths.json_files import read_json_file
from loadmaster.files.lengths.tally import Batch, gather
from loadmaster.files.text import as_path, file_label, opened, read_blocks
from loadmaster.units import shown

_BINARY_FORMATS = {".npy": "a .npy file", ".npz": "a .npz file", ".parquet": "Parquet", ".arrow": "Arrow"}
ARROW_SUFFIXES = (".parquet", ".pq", ".arrow")
LINES_SUFFIXES = (".jsonl", ".ndjson")

_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_NOTES = re.compile(
    r"(?i)(readme|licen[cs]e)\D*|notice|requirements|dataset_infos?|meta(data)?|manifest|config|index|stats"
    r"|(check|md5|sha\d*)sums?"
)
_SUFFIXES = re.compile(r"(?i)(\.[a-z][a-z0-9]*)+$")
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")
_PARTITION = re.compile(r"_\d+(?=_\D+_(document|sentence)\.idx$)")
_NUMBERED = re.compile(r"(.*-)\d+(-of-(\d{1,9}))")


def load_lengths(source: str | os.PathLike[str], /, *, column: str | None = None) -> NDArray[np.int32]:
    """The length of each sample in a file, in the file's order. A histogram gives each length `count` times.

    The file is text, CSV, TSV, JSON or JSON Lines, which may be compressed; .npy, .npz, Parquet, Arrow or Megatron's
    .idx; or a folder of shards. Padding, where an `attention_mask` is 0, does not count. `column` names the column or
    field that holds lengths or lists of token ids, where its name is not a usual one.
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
        yield from _read_file(_index_for(path), column, is_shard=False)
        return
    shards = find_shards(path)
    if shards[0].suffix.lower() in ARROW_SUFFIXES:
        yield from read_arrow(shards, column, file_label(path))
    else:
        for shard in shards:
            yield from _read_file(shard, column, is_shard=True)


def _index_for(path: Path) -> Path:
    """Megatron's `--data-path` names a dataset by what its `.bin` and its `.idx` start with."""
    index = Path(f"{str(path).removesuffix('.bin')}.idx")
    is_prefix = path.suffix == ".bin" or not os.path.exists(_expanded(path))  # noqa: PTH110
    return index if is_prefix and os.path.isfile(_expanded(index)) else path  # noqa: PTH113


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


def format_suffix(name: str) -> str:
    """`.jsonl` for `a.JSONL.gz`."""
    path = Path(name.lower())
    return (Path(path.stem) if path.suffix in _COMPRESSED else path).suffix


def find_shards(folder: Path) -> list[Path]:
    """The files of one format directly in `folder`: `part-2` before `part-10`, on any file system."""
    label = file_label(folder)
    try:
        entries = [entry for entry in folder.expanduser().iterdir() if not entry.name.startswith((".", "_"))]
        subfolders = sorted(entry.name for entry in entries if entry.is_dir())
    except OSError as error:
        raise InputError(f"{label} cannot be read: {(error.strerror or str(error)).lower()}") from None
    names = sorted((entry.name for entry in entries), key=_natural)
    if "dataset_dict.json" in names:
        return find_shards(folder / _only_split(folder, subfolders))
    shards = [name for name in names if name.lower().endswith((".parquet", ".pq"))]
    shards = shards or _saved_by_datasets(folder, names) or [name for name in names if name.lower().endswith(".arrow")]
    shards = shards or _other_shards([name for name in names if name not in subfolders], label)
    if not shards:
        advice = f"one of its folders, such as {shown(subfolders[0])}" if subfolders else "a file"
        raise InputError(f"{label} is a folder with no Parquet, Arrow, text or .idx files: name {advice}")
    _check_one_whole_split(shards, label)
    return [folder / name for name in shards]


def would_be_shard(path: Path) -> bool:
    """Whether a new table would be read with its folder's shards. Text beside Parquet or Arrow is passed over."""
    beside = {format_suffix(entry.name) for entry in path.expanduser().parent.iterdir()}
    return format_suffix(path.name) in ARROW_SUFFIXES or beside.isdisjoint(ARROW_SUFFIXES)


def _only_split(folder: Path, subfolders: list[str]) -> str:
    """That of a saved `DatasetDict`."""
    saved = read_json(folder / "dataset_dict.json")
    splits = saved.get("splits") if isinstance(saved, dict) else None
    if not isinstance(splits, list) or len(splits) != 1:
        raise InputError(f"{file_label(folder)} has the splits {shown(splits)}: name the folder of one")
    if splits[0] not in subfolders:
        raise InputError(f"{file_label(folder)} lacks {shown(splits[0])}, which its dataset_dict.json lists")
    return str(splits[0])


def _other_shards(names: list[str], label: str) -> list[str]:
    """Text or Megatron's indices. Beside any other kind, `.json` and `.txt` files are taken for notes."""
    names = [name for name in names if not _NOTES.fullmatch(name.partition(".")[0])]
    for suffixes in (".idx",), (*LINES_SUFFIXES, ".csv", ".tsv"), (".json", ".txt"):
        shards = [name for name in names if format_suffix(name) in suffixes]
        if len(kinds := sorted({format_suffix(name) for name in shards})) > 1:
            raise InputError(
                f"{label} mixes {' and '.join(kinds)} files: put those of one kind in a folder of their own"
            )
        unpacked = Counter(Path(name).stem if Path(name).suffix.lower() in _COMPRESSED else name for name in shards)
        if twice := [name for name, copies in unpacked.items() if copies > 1]:
            raise InputError(f"{label} has {shown(twice[0])} both compressed and not: keep one")
        if shards:
            _check_none_left_out(shards, names, label)
            return _without_merged_parts(shards) if ".idx" in suffixes else shards
    return []


def _without_merged_parts(indices: list[str]) -> list[str]:
    """With `--partitions`, Megatron leaves `data_0_text_document.idx` and the rest beside the file that joins them."""
    whole = set(indices)
    return [name for name in indices if not (_PARTITION.search(name) and _PARTITION.sub("", name) in whole)]


def _check_none_left_out(shards: list[str], names: list[str], label: str) -> None:
    """A file is no note if it is numbered as the shards are, or if they are one file and it is text in a series."""
    read = {_SUFFIXES.sub("", name) for name in shards}
    series = {name: re.sub(r"\d+", "0", stem) for name in names if (stem := _SUFFIXES.sub("", name)) not in read}
    text = Counter(each for name, each in series.items() if format_suffix(name) in (".json", ".txt"))
    wanted = {re.sub(r"\d+", "0", stem) for stem in read}
    wanted |= {each for each, files in text.items() if files > 1 and len(shards) == 1 and "0" in each}
    if left := next((name for name, each in series.items() if each in wanted), None):
        raise InputError(
            f"{label} has {shown(left)}, which is named like a shard and is not of the kind of {shown(shards[0])}: "
            "put those of one kind in a folder of their own, or name one file"
        )


def _saved_by_datasets(folder: Path, names: list[str]) -> list[str]:
    """What `save_to_disk` lists. Beside those files, `map` leaves caches that are Arrow files too."""
    state = read_json(folder / "state.json") if "state.json" in names else None
    files = state.get("_data_files") if isinstance(state, dict) else None
    if not isinstance(files, list):
        return []
    listed = [file.get("filename") if isinstance(file, dict) else file for file in files]
    present = set(names)
    if missing := [name for name in listed if not isinstance(name, str) or name not in present]:
        raise InputError(f"{file_label(folder)} lacks {shown(missing[0])}, which its state.json lists")
    return [str(name) for name in listed]


def _check_one_whole_split(shards: list[str], label: str) -> None:
    splits = sorted({found[1] for name in shards if (found := _SPLIT.search(name.lower()))})
    if len(splits) > 1:
        raise InputError(f"{label} mixes the splits {', '.join(splits)}: put the files of one in a folder of their own")
    series = Counter(found.groups() for name in shards if (found := _NUMBERED.match(name)))
    for one, held in series.items():
        if held < (total := int(one[2])):
            raise InputError(
                f"{label} has {held} of the {total} files named {shown(one[0] + '*' + one[1])}: "
                "fetch the rest, or name one file"
            )


def _natural(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name
