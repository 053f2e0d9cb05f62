"""Text of any size, a block of lines at a time, cleaned as `read_text` cleans a small file."""

import codecs
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from loadmaster.errors import InputError
from loadmaster.files.text import CONTROL_CHARACTER, file_label, likely_encodings, opened

BLOCK_BYTES = 2**18  # With the arrays made from it, a block stays in the processor's cache.
MAX_LINE_BYTES = 2**28

_BYTES_SEARCHED_FOR_BINARY = 1024
_OPENING_FENCE = re.compile(rb"\s*(```\w*)\n")


class Block(NamedTuple):
    """Whole lines in UTF-8, each ending in `\\n`. The last block is never short, unless it is the only one."""

    text: bytes
    first_line: int
    is_last: bool


def read_blocks(path: Path, *, longest_line: int = MAX_LINE_BYTES) -> Generator[Block, None, None]:
    """The blocks of a file, which is read once, from start to end, and so may be a pipe."""
    label = file_label(path)
    line, is_fenced = 1, False
    with opened(path) as file:
        for text, is_last in _whole_lines(_pieces(file, label), label, longest_line):
            if not text.isascii():
                text = _as_utf8(text).replace(codecs.BOM_UTF8, b"")  # Joining files leaves marks in the middle.
            head = text[:_BYTES_SEARCHED_FOR_BINARY] if line == 1 else b""
            if b"\0" in text or CONTROL_CHARACTER.search(head.decode(errors="ignore")):
                raise InputError(f"{label} is binary, not text")
            if fence := _OPENING_FENCE.match(head):  # Pasted from Markdown.
                text, is_fenced = text.replace(fence[1], b"", 1), True
            if is_last:
                text = text.rstrip(b"\x1a \n").removesuffix(b"```" if is_fenced else b"") + b"\n"
                if line == 1 and text.isspace():
                    raise InputError(f"{label} is empty")
            yield Block(text, line, is_last)
            line += int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))  # Thrice as fast as bytes.count.


def _pieces(file: BinaryIO, label: str) -> Iterator[tuple[bytes, bool]]:
    """Pieces that end anywhere, with UTF-16 and UTF-32 turned into UTF-8, and whether each is the last."""
    piece = file.read(BLOCK_BYTES)
    encoding = likely_encodings(piece, label)[0]
    decoder = None if encoding == "utf-8" else codecs.getincrementaldecoder(encoding)()
    is_last = False
    while not is_last:
        following = file.read(BLOCK_BYTES)
        if is_last := len(following) < BLOCK_BYTES:
            piece += following
        try:
            yield decoder.decode(piece, final=is_last).encode() if decoder else piece, is_last
        except UnicodeError:
            raise InputError(f"{label} is binary or damaged: it is not text in {encoding.upper()}") from None
        piece = following


def _whole_lines(pieces: Iterator[tuple[bytes, bool]], label: str, longest_line: int) -> Iterator[tuple[bytes, bool]]:
    unfinished = bytearray()
    after_return = False
    for raw, is_last in pieces:
        piece = raw.removeprefix(b"\n") if after_return else raw
        after_return = raw.endswith(b"\r")
        if b"\r" in piece:
            piece = piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        # A zero byte ends the search for a line's end, since a binary file may have none.
        end = len(piece) if is_last or b"\0" in piece else piece.rfind(b"\n") + 1
        if end or is_last:
            yield b"".join((unfinished, piece[:end])), is_last
            unfinished.clear()
        unfinished += piece[end:]
        if len(unfinished) > longest_line:
            raise InputError(f"{label} has a line longer than {longest_line:,} bytes: give each record a line")


def _as_utf8(text: bytes) -> bytes:
    try:
        text.decode()
    except UnicodeDecodeError:
        return text.decode("windows-1252", errors="replace").encode()
    return text
