"""From a path to its text, whichever way the file was encoded: whole, or of any size a block at a time."""

import codecs
import importlib
import os
import re
import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from io import BufferedReader, IncrementalNewlineDecoder
from pathlib import Path
from typing import NamedTuple

from loadmaster.errors import InputError
from loadmaster.units import shown

MAX_FILE_BYTES = 64 * 2**20
BLOCK_BYTES = 2**18  # With the arrays made from it, a block stays in the processor's cache.
MAX_LINE_BYTES = 2**28

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252")
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_DECOMPRESSORS = {
    re.compile(rb"\x1f\x8b"): "gzip",
    re.compile(rb"BZh[1-9][1\x17]"): "bz2",
    re.compile(rb"\xfd7zXZ"): "lzma",
    re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"): _ZSTD,  # pzstd starts with a skippable frame.
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive, not text: save the sheet as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook, not text: save the sheet as CSV",
    b"\x1f\x8b": "compressed with gzip: unpack it first",
    b"{\\rtf": "rich text: save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer: fetch the file itself with `git lfs pull`",
}
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19]")
_CODE_FENCE = re.compile(r"(\s*)```\w*(\n.*\n)```\s*", re.DOTALL)
_OPENING_FENCE = re.compile(rb"\s*(```\w*)\n")
_BYTES_SEARCHED_FOR_BINARY = 1024
_LONGEST_LABEL = 300


class Block(NamedTuple):
    """Whole lines in UTF-8, each ending in `\\n`. The last block is never short, unless it is the only one."""

    text: bytes
    is_last: bool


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
    encoding = likely_encoding(data, label)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        raise InputError(f"{label} is binary or damaged: it is not text in {encoding.upper()}") from None
    if CONTROL_CHARACTER.search(text):
        raise InputError(f"{label} is binary, not text")
    # Joining files leaves marks in the middle, and some Windows tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    if fenced := _CODE_FENCE.fullmatch(text):  # Pasted from Markdown. Lines keep their numbers.
        text = fenced[1] + fenced[2]
    if not text or text.isspace():
        raise InputError(f"{label} is empty")
    return text


@contextmanager
def opened(path: Path) -> Iterator[BufferedReader]:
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


def likely_encoding(data: bytes, label: str) -> str:
    """That of text with these bytes. A known format other than text is refused by name."""
    _refuse_other_formats(data, label)
    if (
        data.isascii() and b"\0" not in data
    ):  # chardet takes 90 ms to load, which built-in data and most files are spared.
        return "utf-8"
    import chardet

    # It takes colour codes and Ctrl-Z for binary, and the zeros that a crash leaves in a log for UTF-16.
    data = data.replace(b"\x1b", b" ").replace(b"\x1a", b" ").replace(bytes(8), b"")
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, compat_names=False)
    return found["encoding"] or "utf-8"


def read_blocks(
    path: Path, *, longest_line: int = MAX_LINE_BYTES, may_be_empty: bool = False
) -> Generator[Block, None, None]:
    """`read_text` for a file of any size, which may be compressed. It is read once, and so may be a pipe."""
    label = file_label(path)
    is_first, is_fenced = True, False
    with opened(path) as file:
        for text, is_last in _whole_lines(_narrowed(_unpacked(file, label), label), label, longest_line):
            if not text.isascii():
                text = _as_utf8(text).replace(codecs.BOM_UTF8, b"")
            head = text[:_BYTES_SEARCHED_FOR_BINARY] if is_first else b""
            if b"\0" in text or CONTROL_CHARACTER.search(head.decode(errors="ignore")):
                raise InputError(f"{label} is binary, not text")
            if fence := _OPENING_FENCE.match(head):
                text, is_fenced = text.replace(fence[1], b"", 1), True
            if is_last:
                text = text.rstrip(b"\x1a \n").removesuffix(b"```" if is_fenced else b"") + b"\n"
            if not (is_first and is_last and text.isspace()):
                yield Block(text, is_last)
            elif not may_be_empty:
                raise InputError(f"{label} is empty")
            is_first = False


def _refuse_other_formats(start: bytes, label: str) -> None:
    for magic, description in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise InputError(f"{label} is {description}")


def _as_utf8(lines: bytes) -> bytes:
    """Each block is judged alone, since rows may have been added by another program than wrote the first."""
    try:
        lines.decode()
    except UnicodeDecodeError:
        return lines.decode("cp1252", errors="replace").encode()
    return lines


def _unpacked(file: BufferedReader, label: str) -> Iterator[bytes]:
    """Pieces of one size, but for the last. However well a file is compressed, no more than a piece is unpacked."""
    module = next((module for magic, module in _DECOMPRESSORS.items() if magic.match(file.peek())), None)
    if module is None:
        yield from iter(lambda: file.read(BLOCK_BYTES), b"")
        return
    with importlib.import_module(module).open(file) as stream:
        try:
            yield from iter(lambda: stream.read(BLOCK_BYTES), b"")
        except Exception as error:  # Each module has errors of its own.
            raise InputError(f"{label} is cut short or damaged, and cannot be unpacked: {error}") from None


def _narrowed(pieces: Iterator[bytes], label: str) -> Iterator[tuple[bytes, bool]]:
    """Each piece, with UTF-16 and UTF-32 turned into UTF-8, and whether it is the last."""
    piece, is_last = next(pieces, b""), False
    _refuse_other_formats(piece, label)
    is_wide = b"\0" in piece and (encoding := likely_encoding(piece, label)).startswith(("utf-16", "utf-32"))
    decoder = codecs.getincrementaldecoder(encoding)(errors="replace") if is_wide else None
    while not is_last:
        following = next(pieces, b"")
        if is_last := len(following) < BLOCK_BYTES:
            piece += following
        yield decoder.decode(piece, is_last).encode() if decoder else piece, is_last
        piece = following


def _whole_lines(pieces: Iterator[tuple[bytes, bool]], label: str, longest_line: int) -> Iterator[tuple[bytes, bool]]:
    unfinished = bytearray()
    newlines, had_return = IncrementalNewlineDecoder(None, translate=True), False
    for piece, is_last in pieces:
        if had_return := had_return or b"\r" in piece:
            piece = newlines.decode(piece.decode("latin-1"), is_last).encode("latin-1")
        # A zero byte ends the search for a line's end, since a binary file may have none.
        end = len(piece) if is_last or b"\0" in piece else piece.rfind(b"\n") + 1
        if end or is_last:
            yield b"".join((unfinished, piece[:end])), is_last
            unfinished.clear()
        unfinished += piece[end:]
        if len(unfinished) > longest_line:
            raise InputError(f"{label} has a line longer than {longest_line:,} bytes: give each record a line")
