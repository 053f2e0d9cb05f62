"""Writes a file whole or not at all."""

import contextlib
import json
import os
import stat
from pathlib import Path

from loadmaster.inputs.reading.text import file_label
from loadmaster.records.errors import InputError


def json_text(values: object) -> str:
    """Indented JSON in ASCII, which survives any terminal's encoding."""
    return json.dumps(values, indent=2, allow_nan=False)


def write_json(path: Path, values: object) -> None:
    """Writes plain values as JSON."""
    write_whole(path, f"{json_text(values)}\n".encode())


def write_whole(path: Path, data: bytes) -> None:
    """Replaces the file at `path`, so that a reader or a crash finds either the old contents or the new."""
    try:
        path = path.expanduser()
        if path.is_dir():
            raise InputError(f"cannot write {file_label(path)}: it is a folder")
        if path.exists() and not path.is_file():
            path.write_bytes(data)  # A pipe or /dev/stdout must be written to, not replaced.
        else:
            _replace(Path(os.path.realpath(path)), data)  # Through a link, so that it stays a link.
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"cannot write {file_label(path)}: its folder does not exist") from None
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise InputError(f"cannot write {file_label(path)}: {cause.lower()}") from None


def _replace(target: Path, data: bytes) -> None:
    # Not tempfile, whose files only their owner can read.
    draft = target.with_name(f".loadmaster-{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            # A new file has no permissions to keep, and some file systems have none to set.
            with contextlib.suppress(OSError):
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
