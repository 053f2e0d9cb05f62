"""Writes a file whole or not at all."""

import contextlib
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from loadmaster.errors import InputError
from loadmaster.files.text import as_path, file_label


def json_text(values: object) -> str:
    """Indented JSON in ASCII, which survives any terminal's encoding."""
    return json.dumps(values, indent=2, allow_nan=False)


def write_json(path: str | os.PathLike[str], values: object) -> None:
    """Writes plain values as JSON."""
    write_whole(path, f"{json_text(values)}\n".encode())


def write_whole(path: str | os.PathLike[str], data: bytes) -> None:
    """Replaces the file at `path`, so that a reader or a crash finds either the old contents or the new."""
    with whole_file(path) as file:
        file.write(data)


@contextlib.contextmanager
def whole_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file to write piece by piece, which replaces the one at `path` only if the block ends without an error."""
    check_writable(path := as_path(path))
    with _reported(path):
        path = path.expanduser()
        # A pipe or /dev/stdout must be written to, not replaced. A link is followed, so that it stays a link.
        is_stream = path.exists() and not path.is_file()
        with path.open("wb") if is_stream else _replacing(Path(os.path.realpath(path))) as file:
            yield file


def check_writable(path: Path) -> None:
    """Refuses a folder, and a file in a folder that does not exist."""
    with _reported(path):
        if path.expanduser().is_dir():
            raise InputError(f"cannot write {file_label(path)}: it is a folder")
        path.expanduser().parent.stat()


@contextlib.contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"cannot write {file_label(path)}: its folder does not exist") from None
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise InputError(f"cannot write {file_label(path)}: {cause.lower()}") from None


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[BinaryIO]:
    # Not tempfile, whose files only their owner can read.
    draft = target.with_name(f".loadmaster-{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            # A new file has no permissions to keep, and some file systems have none to set.
            with contextlib.suppress(OSError):
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
