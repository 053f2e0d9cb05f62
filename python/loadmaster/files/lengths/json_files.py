"""The records of a JSON Lines file, which is streamed, and of a JSON document, which is read whole."""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from loadmaster.errors import InputError
from loadmaster.files import file_label, is_saved_result, read_json
from loadmaster.files.array_documents import decode_numbers
from loadmaster.files.blocks import MAX_LINE_BYTES, Block
from loadmaster.files.lengths.json_records import Batch, read_records
from loadmaster.files.lengths.masks import mask_in_text
from loadmaster.files.lengths.names import Choice, choose, may_be_number, printable, unnamed
from loadmaster.files.lengths.tally import Numbers, Tally
from loadmaster.files.text import MAX_FILE_BYTES
from loadmaster.units import shown

LINES_SUFFIXES = (".jsonl", ".ndjson")

_RECORDS_AT_ONCE = 1024
_FIRST_LINE = re.compile(rb"\s*([^\n]*)\n\s*")


def read_json_file(path: Path, blocks: Iterator[Block], column: str | None) -> NDArray[np.int32]:
    """The contents tell the two apart, since `datasets` writes JSON Lines into files named `.json`."""
    label, first = file_label(path), next(blocks)
    blocks = itertools.chain([first], blocks)
    if is_saved_result(first.text):  # Its total of tokens would pass for the length of one sample.
        raise InputError(f"{label} is a plan that loadmaster saved, not lengths: load_plan reads it")
    line = _FIRST_LINE.match(first.text)
    is_alone = first.is_last and line is not None and line.end() == len(first.text)
    is_named_lines = path.suffix.lower() in LINES_SUFFIXES
    if is_alone and is_named_lines and re.match(rb"\s*\[\s*\d", first.text):
        raise InputError(
            f"{label} holds one list, which could be lengths or the tokens of one sample: "
            'name the file .json for lengths, or write {"input_ids": [...]}'
        )
    is_document = is_alone or line is None or not _is_json(line[1])
    if is_document and not (is_named_lines and first.text.lstrip().startswith(b"{")):
        return _read_document(path, blocks, column)
    return read_records((_lines(block, label) for block in blocks), column, label)


def _is_json(text: bytes) -> bool:
    try:
        msgspec.json.decode(re.sub(rb"NaN|Infinity", b"0", text), type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _lines(block: Block, label: str) -> Batch:
    lines = block.text.split(b"\n")

    def where(record: int) -> str:
        numbers = [number for number, line in enumerate(lines, block.first_line) if line.strip()]
        return f"{label}, line {numbers[record]}"

    return Batch(list(filter(bytes.strip, lines)), where)


def _read_document(path: Path, blocks: Iterable[Block], column: str | None) -> NDArray[np.int32]:
    """A list of records, or an object with a list for each column."""
    label = file_label(path)
    document = _whole_document(path, blocks)
    if document.startswith(b"["):
        return _read_list(document, column, label)
    if not document.startswith(b"{"):
        raise InputError(f"{label} must hold a list of samples, not {shown(document[:100].decode(errors='replace'))}")
    try:
        fields = msgspec.json.decode(document, type=dict[str, msgspec.Raw])
    except msgspec.DecodeError as error:
        raise InputError(f"{label}: not JSON: {error}") from None
    choice = choose(list(fields), column, label)
    lists = {name: bytes(fields[name]) for name in choice._replace(mask=None).names}
    if not all(_is_column(name, text) for name, text in lists.items()):
        return read_records([Batch([document], lambda _: label)], column, label)  # JSON Lines with one sample.
    if len(choice.names) == 1 and not choice.others:
        return _read_list(lists[choice.lengths[0]], None, f"{label}: {printable(choice.lengths[0])}")
    return _read_columns(fields, choice, label)


def _is_column(name: str, text: bytes) -> bool:
    """Whether a field has an entry for each sample, and is not the tokens of one."""
    return text.startswith(b"[") and (may_be_number(name) or not re.match(rb"\[\s*\d", text))


def _whole_document(path: Path, blocks: Iterable[Block]) -> bytes:
    label, text = file_label(path), bytearray()
    size = path.expanduser().stat().st_size  # That of a pipe is 0.
    for block in blocks:
        text += block.text
        if max(size, len(text)) > MAX_LINE_BYTES:  # Most programs write one on a single line.
            raise InputError(f"{label} is one JSON value of over {MAX_LINE_BYTES >> 20} MiB: save it as JSON Lines")
    try:
        return bytes(msgspec.json.decode(text, type=msgspec.Raw))
    except (msgspec.DecodeError, RecursionError) as error:
        if len(text) > MAX_FILE_BYTES // 2 or not path.expanduser().is_file():
            raise InputError(f"{label}: not JSON: {error}") from None
    # The slower reader allows NaN, and names the line and the cause of a slip.
    return json.dumps(json.loads(json.dumps(read_json(path)), parse_constant=str)).encode()


def _read_list(text: bytes, column: str | None, label: str) -> NDArray[np.int32]:
    if (numbers := _numbers(text)) is not None:
        tally = Tally(label, unnamed(column, label))
        tally.add({"length": numbers}, functools.partial(_index, label, 0))
        return tally.lengths()
    records = msgspec.json.decode(text, type=list[msgspec.Raw])
    batches = (
        Batch(records[start : start + _RECORDS_AT_ONCE], functools.partial(_index, label, start))
        for start in range(0, len(records), _RECORDS_AT_ONCE)
    )
    return read_records(batches, column, label)


def _read_columns(fields: dict[str, msgspec.Raw], choice: Choice, label: str) -> NDArray[np.int32]:
    columns: dict[str, Numbers] = {}
    for name in choice.names:
        text = bytes(fields[name])
        if name != choice.mask:
            numbers = _numbers(text)
            columns[name] = _read_list(text, None, f"{label}: {printable(name)}") if numbers is None else numbers
        elif text.startswith(b"["):
            masks = msgspec.json.decode(text, type=list[msgspec.Raw])
            columns[name] = np.array([mask_in_text(bytes(mask)) for mask in masks], np.int64)

    def other(name: str) -> Numbers | None:
        numbers = _numbers(text) if (text := bytes(fields[name])).startswith(b"[") else None
        return numbers if numbers is not None and len(numbers) == len(columns[choice.lengths[0]]) else None

    if len({len(values) for values in columns.values()}) > 1:
        sizes = " and ".join(f"{len(values):,} in {printable(name)}" for name, values in columns.items())
        raise InputError(f"{label} must have equally long lists, not {sizes}")
    tally = Tally(label, choice)
    tally.add(columns, functools.partial(_index, label, 0), other)
    return tally.lengths()


def _numbers(text: bytes) -> Numbers | None:
    try:
        return None if text.find(b"[", 1) >= 0 else decode_numbers(text, 0, len(text))
    except ValueError:
        return None


def _index(label: str, records_before: int, record: int) -> str:
    return f"{label}, index {records_before + record}"
