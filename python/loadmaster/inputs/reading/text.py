"""From a path to its text, whichever way the file was encoded."""

import codecs
import os
import re
from pathlib import Path

from loadmaster.records.errors import InputError
from loadmaster.records.units import shown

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
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19]")
_CODE_FENCE = re.compile(r"(\s*)```\w*(\n.*\n)```\s*", re.DOTALL)
_LONGEST_LABEL = 300


def file_label(path: Path) -> str:
    """A path as a one-line message names it."""
    label = str(path)
    return label if label.isprintable() and len(label) <= _LONGEST_LABEL else shown(label)


def read_text(path: Path) -> str:
    """The text of a file that is not blank, with no byte-order mark and with `\\n` ending its lines."""
    try:
        text = _decode(_read_bytes(path))
    except InputError as error:
        raise InputError(f"{file_label(path)} {error}") from None
    # Joining files leaves marks in the middle, and some Windows tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    if fenced := _CODE_FENCE.fullmatch(text):  # Pasted from Markdown. Lines keep their numbers.
        text = fenced[1] + fenced[2]
    if not text or text.isspace():
        raise InputError(f"{file_label(path)} is empty")
    return text


def _read_bytes(path: Path) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)  # A pipe has no size to ask for beforehand.
    except (FileNotFoundError, NotADirectoryError):
        raise InputError("does not exist") from None
    except OSError as error:
        if os.path.isdir(path.expanduser()):  # noqa: PTH112 (Path.is_dir raises on a long name)
            raise InputError("is a folder, not a file") from None
        raise InputError(f"cannot be read: {(error.strerror or str(error)).lower()}") from None
    except (ValueError, RuntimeError):  # A null character, or the home of a user who does not exist.
        raise InputError("is not a usable path") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"is larger than {MAX_FILE_BYTES >> 20} MiB, the most that loadmaster reads as text")
    return data


def _decode(data: bytes) -> str:
    for magic, description in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise InputError(f"is {description}")
    encodings = _likely_encodings(data)
    for encoding in encodings:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if _CONTROL_CHARACTER.search(text):
            raise InputError("is binary, not text")
        return text
    raise InputError(f"is binary or damaged: it is not text in {' or '.join(encodings).upper()}")


def _likely_encodings(data: bytes) -> tuple[str, ...]:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return (encoding,)
    # Mostly ASCII text in UTF-16 has a zero in every other byte.
    head = data[:256]
    for zeros, encoding in ((head[1::2], "utf-16-le"), (head[::2], "utf-16-be")):
        if zeros.count(0) > len(zeros) / 2:
            return (encoding,)
    return ("utf-8", "windows-1252")
