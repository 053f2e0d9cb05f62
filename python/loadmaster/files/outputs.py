"""What an output may replace: an earlier result of its own kind, and nothing else."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from loadmaster.errors import InputError
from loadmaster.files import file_label
from loadmaster.files.writing import check_writable

_FORMAT = re.compile(rb'\{\s*"format":\s*"loadmaster\.(\w+)/\d+"')
_HEAD_BYTES = 2**16


class Kind(NamedTuple):
    """The files that one command writes."""

    words: str
    """Such as `a sweep's table`."""
    holds: Callable[[Path], bool]
    """Whether a file is one of them. It may raise on one that is not."""


def check_output(path: Path, kind: Kind, in_use: Iterable[object] = ()) -> None:
    """Refuses a path that cannot be written, that any of `in_use` names, or that holds anything but `kind`."""
    check_writable(path)
    label, target = file_label(path), Path(os.path.realpath(path.expanduser()))
    if any(isinstance(other, str | os.PathLike) and is_same(path, other) for other in in_use):
        raise InputError(f"cannot write {label}: it is an input or another output, so give another name")
    if not path.expanduser().exists():
        if not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
            cause = "is read-only" if target.parent.is_dir() else "does not exist"
            raise InputError(f"cannot write {label}: its folder {cause}")
    # A pipe, a terminal or an empty file has nothing to lose.
    elif path.expanduser().is_file() and path.expanduser().stat().st_size and not _holds(kind, path.expanduser()):
        raise InputError(
            f"cannot write {label}: it exists, and is not {kind.words} as loadmaster wrote it: "
            "give another name, or delete it"
        )


def _holds(kind: Kind, path: Path) -> bool:
    try:
        return kind.holds(path)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return False


def is_same(path: Path, other: str | os.PathLike[str]) -> bool:
    """Whether two paths lead to one file or folder, or would once it is written."""
    try:
        first, second = (os.path.normcase(os.path.realpath(Path(one).expanduser())) for one in (path, other))
        return first == second or Path(first).samefile(second)
    except (OSError, ValueError, RuntimeError, TypeError):  # One is not there, or is no file's name.
        return False


def head(path: Path) -> bytes:
    """The start of a file, which may be a dataset of any size."""
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def saved_json(words: str, *formats: str) -> Kind:
    """One JSON document in any of these formats, each named as after `loadmaster.`."""

    def holds(path: Path) -> bool:
        named = _FORMAT.match(head(path))
        # Decoding refuses a file to which more has been added, such as further results.
        return bool(named and named[1].decode() in formats and msgspec.json.decode(path.read_bytes(), type=msgspec.Raw))

    return Kind(words, holds)
