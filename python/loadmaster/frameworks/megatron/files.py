"""Opens a file that may be a log of any size."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from loadmaster.frameworks.megatron.dump import find_dump
from loadmaster.inputs.reading.text import clean_text, file_label, likely_encodings, opened
from loadmaster.records.errors import InputError

_PIECE_BYTES = 2**21
"""Also the most that a script may have."""


def read_file(path: Path) -> str:
    """Of a log, the lines of its argument dump that matter. Of any other file, the text."""
    label = file_label(path)
    with opened(path) as file:
        head = file.read(_PIECE_BYTES)
        if dump := find_dump(_pieces(head, file, likely_encodings(head, label)[0])):
            return dump
    if len(head) == _PIECE_BYTES:
        raise InputError(f"{label} has no whole dump of Megatron's arguments, and is too large for a script")
    return clean_text(head, label)


def _pieces(piece: bytes, file: BinaryIO, encoding: str) -> Iterator[str]:
    # Processes that share a log cut each other's characters in half.
    decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
    while piece:
        yield decoder.decode(piece).replace("\r", "\n")
        piece = file.read(_PIECE_BYTES)
