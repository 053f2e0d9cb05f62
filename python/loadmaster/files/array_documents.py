"""JSON that loadmaster saved, which may be large, and whose bulk is then mostly arrays of numbers.

Long arrays are cut out of the text and decoded a block at a time, since a Python object for each number would take
ten times their memory. What is left is read as any other JSON file, with the same tolerance and the same messages.
"""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from loadmaster.errors import InputError
from loadmaster.files.arrays import require_memory
from loadmaster.files.documents import parse_json
from loadmaster.files.text import MAX_FILE_BYTES, clean_text, file_label, likely_encoding, opened

MAX_MARKED_BYTES = 2**36

_MARK = '"loadmaster.'
_BLOCK_BYTES = 2**16
_NUMBERS_END = (b'"', b"}")
_BETWEEN_NUMBERS, _BETWEEN_ROWS = re.compile(rb","), re.compile(rb"\]\s*,")
_FLAT = msgspec.json.Decoder(list[int | float])
_TABLE = msgspec.json.Decoder(list[list[int | float]])


def read_array_document(path: Path, keys: Collection[str] = ()) -> object:
    """A JSON file in which a long list under one of `keys` comes back as an array.

    Whatever was saved must open, so it may pass the limits on text and on JSON. But it must name one of our formats
    near its start, so that a dataset named by mistake is not read.
    """
    label = file_label(path)
    try:
        data, is_marked = _read_utf8(path)
        rest, arrays = _cut_out(data, keys, label) if keys else (bytes(data), {})
        del data
        return _put_back(parse_json(clean_text(rest, label, any_size=is_marked), label, any_size=is_marked), arrays)
    except MemoryError:
        raise InputError(f"{label} is larger than fits in this machine's memory") from None


def decode_numbers(data: bytes | bytearray, start: int, end: int) -> NDArray[Any]:
    """The list at `data[start:end]`. Anything but some numbers, or equal rows of them, is a ValueError."""
    return np.concatenate(list(_blocks(data, start, end)))


def _read_utf8(path: Path) -> tuple[bytes | bytearray, bool]:
    label = file_label(path)
    with opened(path) as file:
        data = bytearray(file.read(_BLOCK_BYTES))
        encoding = likely_encoding(bytes(data), label)
        is_marked = _MARK in data.decode(encoding, errors="ignore")
        most = MAX_MARKED_BYTES if is_marked else MAX_FILE_BYTES
        size = os.fstat(file.fileno()).st_size  # That of a pipe is 0.
        if size <= most:
            require_memory(2 * size, f"reading {label}")
        while max(size, len(data)) <= most and (block := file.read(_BLOCK_BYTES)):
            data += block
    if max(size, len(data)) > most:
        if is_marked:
            raise InputError(
                f"{label} is larger than {MAX_MARKED_BYTES >> 30} GiB, the most that a saved result may be"
            )
        raise InputError(f"{label} is larger than {MAX_FILE_BYTES >> 20} MiB, and does not start with its format")
    try:
        return data if encoding == "utf-8" else data.decode(encoding).encode(), is_marked
    except UnicodeError:
        raise InputError(f"{label} is binary or damaged: it is not text in {encoding.upper()}") from None


def _cut_out(data: bytes | bytearray, keys: Collection[str], label: str) -> tuple[bytes, dict[str, NDArray[Any]]]:
    """The text with a name in place of each long array, and the array of each name."""
    opening = re.compile(rf'"({"|".join(map(re.escape, keys))})"\s*:\s*(?=\[)'.encode())
    rest: list[bytes | bytearray] = []
    arrays: dict[str, NDArray[Any]] = {}
    copied = position = 0
    while key := opening.search(data, position):
        start, position = key.end(), len(data)
        for character in _NUMBERS_END:
            position = at if (at := data.find(character, start, position)) >= 0 else position
        if position - start < _BLOCK_BYTES:
            continue
        end = data.rfind(b"]", start, position) + 1
        try:
            array = decode_numbers(data, start, end)
        except ValueError:
            if position - start <= MAX_FILE_BYTES // 2:
                continue  # Left in the text, it gets a message that names the place.
            cause = "the file ends too soon" if position == len(data) else "it is not an array of numbers"
            raise InputError(f"{label}: {key[1].decode()} is damaged: {cause}") from None
        name = f"array {os.urandom(8).hex()}"
        arrays[name] = array
        # Later lines keep their numbers, as far as there is room for them.
        lines = data.count(b"\n", start, end) if len(data) <= MAX_FILE_BYTES else 0
        rest += [data[copied:start], f'"{name}"'.encode(), b"\n" * lines]
        copied = end
    return b"".join([*rest, data[copied:]]), arrays


def _blocks(data: bytes | bytearray, start: int, end: int) -> Iterator[NDArray[Any]]:
    is_table = data.find(b"[", start + 1, end) >= 0
    decoder, separator = (_TABLE, _BETWEEN_ROWS) if is_table else (_FLAT, _BETWEEN_NUMBERS)
    while start < end - 1:
        comma = separator.search(data, start + _BLOCK_BYTES, end)
        stop = comma.end() - 1 if comma else end - 1
        try:
            block = np.array(decoder.decode(b"[" + data[start + 1 : stop] + b"]"))
        except msgspec.DecodeError as error:
            raise ValueError from error
        if not block.size or block.dtype.kind not in "if":
            raise ValueError
        narrow = block.astype(np.int32) if block.dtype.kind == "i" else block
        yield narrow if (narrow == block).all() else block
        start = stop


def _put_back(value: object, arrays: dict[str, NDArray[Any]]) -> object:
    if isinstance(value, dict) and arrays:
        return {key: _put_back(item, arrays) for key, item in value.items()}
    return arrays.get(value, value) if isinstance(value, str) else value
