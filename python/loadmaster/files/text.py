"""From a path to its text, whichever way the file was encoded."""

import codecs
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from loadmaster.errors import InputError
from loadmaster.units import shown

MAX_FILE_BYTES = 64 * 2**20

# UTF-32 first: its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive, not text: save the sheet as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook, not text: save the sheet as CSV",
    b"\x1f\x8b": "compressed with gzip: unpack it first",
    b"{\\rtf": "rich text: save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer: fetch the file itself with `git lfs pull`",
}
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19]")
_CODE_FENCE = re.compile(r"(\s*)```\w*(\n.*\n)```\s*", re.DOTALL)
_LONGEST_LABEL = 300


def as_path(value: object, what: str = "the path") -> Path:
    """A path that a user gave, as text or as a path."""
    if not isinstance(value, str | os.PathLike) or not isinstance(name := os.fspath(value), str) or not name:
        raise InputError(f"{what} must be the name of a file, not {shown(value)}")
    return Path(name)


def file_label(path: Path) -> str:
    """A path as a one-line message names it."""
    label = str(path)
    return label if label.isprintable() and len(label) <= _LONGEST_LABEL else shown(label)


def read_text(path: Path) -> str:
    """The text of a file that is not blank, with no byte-order mark and with `\\n` ending its lines."""
    with opened(path) as file:
        data = file.read(MAX_FILE_BYTES + 1)  # A pipe has no size to ask for beforehand.
    return clean_text(data, file_label(path))


def clean_text(data: bytes, label: str, *, any_size: bool = False) -> str:
    """`read_text`, for the bytes of the file that `label` names."""
    if len(data) > MAX_FILE_BYTES and not any_size:
        raise InputError(f"{label} is larger than {MAX_FILE_BYTES >> 20} MiB, the most that loadmaster reads as text")
    text = _decode(data, label)
    # Joining files leaves marks in the middle, and some Windows tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    if fenced := _CODE_FENCE.fullmatch(text):  # Pasted from Markdown. Lines keep their numbers.
        text = fenced[1] + fenced[2]
    if not text or text.isspace():
        raise InputError(f"{label} is empty")
    return text


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """The file at `path`, for reading bytes. A failure to open or to read it is an `InputError`."""
    label = file_label(path)
    try:
        try:
            file = path.expanduser().open("rb")
        except (ValueError, RuntimeError):  # A null character, or the home of a user who does not exist.
            raise InputError(f"{label} is not a usable path") from None
        with file:
            yield file
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{label} does not exist") from None
    except OSError as error:
        if os.path.isdir(path.expanduser()):  # noqa: PTH112 (Path.is_dir raises on a long name)
            raise InputError(f"{label} is a folder, not a file") from None
        raise InputError(f"{label} cannot be read: {(error.strerror or str(error)).lower()}") from None


def _decode(data: bytes, label: str) -> str:
    encodings = likely_encodings(data, label)
    for encoding in encodings:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if CONTROL_CHARACTER.search(text):
            raise InputError(f"{label} is binary, not text")
        return text
    raise InputError(f"{label} is binary or damaged: it is not text in {' or '.join(encodings).upper()}")


def likely_encodings(data: bytes, label: str) -> tuple[str, ...]:
    """The encodings to try on a file that starts with `data`. A known format other than text is refused by name."""
    for magic, description in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise InputError(f"{label} is {description}")
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return (encoding,)
    # Mostly ASCII text in UTF-16 has a zero in every other byte.
    head = data[:256]
    for zeros, encoding in ((head[1::2], "utf-16-le"), (head[::2], "utf-16-be")):
        if zeros.count(0) > len(zeros) / 2:
            return (encoding,)
    return ("utf-8", "windows-1252")
