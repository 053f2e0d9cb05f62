"""Opens the file of a user's run, which may be a log too large to hold."""

import codecs
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from loadmaster.errors import InputError
from loadmaster.files import file_label, is_saved_result
from loadmaster.files.text import clean_text, likely_encoding, opened
from loadmaster.training.frameworks.bash.sources import MAX_SCRIPT_BYTES
from loadmaster.training.frameworks.megatron.dump import Dump, find_dump

MAX_LOG_BYTES = 2**34


def read_run_file(path: Path) -> Dump | str:
    """Of a log, the arguments that Megatron printed. Of any other file, the text."""
    label = file_label(path)
    with opened(path) as file:
        head = file.read(MAX_SCRIPT_BYTES + 1)
        if is_saved_result(head):
            raise InputError(f"{label} is a plan that loadmaster saved: give the script, log or YAML file of the run")
        _check_size(os.fstat(file.fileno()).st_size, label)
        if dump := find_dump(_pieces(head, file, label)):
            return dump
    if len(head) > MAX_SCRIPT_BYTES:
        raise InputError(
            f"{label} has no whole dump of Megatron's arguments, and is larger than {MAX_SCRIPT_BYTES >> 10} KiB, "
            "the most that is read as a script"
        )
    return clean_text(head, label)


def _pieces(piece: bytes, file: BinaryIO, label: str) -> Iterator[str]:
    # Processes that share a log cut each other's characters in half.
    decoder, size = codecs.getincrementaldecoder(likely_encoding(piece, label))(errors="replace"), 0
    while piece:
        _check_size(size := size + len(piece), label)  # A pipe has no size to ask for beforehand.
        yield decoder.decode(piece).replace("\r", "\n")
        piece = file.read(MAX_SCRIPT_BYTES)


def _check_size(size: int, label: str) -> None:
    if size > MAX_LOG_BYTES:
        raise InputError(
            f"{label} is larger than {MAX_LOG_BYTES >> 30} GiB, the most that is read as a log: "
            "give the part in which Megatron prints its arguments"
        )
