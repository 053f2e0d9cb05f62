"""Lengths from JSON Lines, and from JSON documents as programs and data frames write them."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from loadmaster import _core, limits
from loadmaster.errors import InputError, naming
from loadmaster.files import is_saved_result
from loadmaster.files.arrays import require_memory
from loadmaster.files.documents import parse_json
from loadmaster.files.lengths.names import (
    MASK_NAME,
    UNNAMED,
    Choice,
    choose,
    has_lengths,
    may_be_number,
    may_be_tokens,
    numbered,
    printable,
    unnamed,
)
from loadmaster.files.lengths.tally import Batch, Numbers, check_sizes, index_in, mask_values, unread_in
from loadmaster.files.text import MAX_FILE_BYTES, MAX_LINE_BYTES, Block
from loadmaster.units import parse_count, shown

_FIRST_LINE = re.compile(rb"\s*([^\n]*)\n\s*")
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])


def read_json_file(blocks: Iterator[Block], column: str | None, label: str, *, is_named_lines: bool) -> Iterator[Batch]:
    """The contents tell the two apart, since `datasets` writes JSON Lines into files named `.json`."""
    first = next(blocks)
    blocks = itertools.chain([first], blocks)
    if is_saved_result(first.text):  # Its total of tokens would pass for the length of one sample.
        raise InputError(f"{label} is a plan that loadmaster saved, not lengths: load_plan reads it")
    line = _FIRST_LINE.match(first.text)
    is_alone = first.is_last and line is not None and line.end() == len(first.text)
    if is_alone and is_named_lines and re.match(rb"\s*\[\s*\d", first.text):
        raise InputError(
            f"{label} holds one list, which could be lengths or the tokens of one sample: "
            'name the file .json for lengths, or write {"input_ids": [...]}'
        )
    is_document = is_alone or line is None or not _is_json(line[1])
    if is_document and not (is_named_lines and first.text.lstrip().startswith(b"{")):
        return _read_document(_whole_document(blocks, label), column, label)
    return _read_records(_lines(blocks, label), column, label)


class _Field(NamedTuple):
    """Where a column is in each record, and what it holds."""

    place: str | int | None
    """A key, a position in a list, or the record itself."""
    kind: Literal["number", "tokens", "mask", "absent"]


class _Records:
    """The items of a list or an object, or with a `first_line` the lines of a block."""

    def __init__(self, text: bytes, label: str, first_line: int | None = None) -> None:
        self.text, self.label, self._first_line = text, label, first_line
        self.lines = 0
        """Those of the block, once it has been read."""

    def first(self) -> Any:
        """The first record, or `...` if there is none."""
        starts, ends, _, _ = _core.scan_json(self.text, b"[]", 1 if self._first_line is None else None)
        with naming(self._where(starts, 0) if len(starts) else self.label):
            return _parse(self.text[starts[0] : ends[0]]) if len(starts) else ...

    def read(self, fields: Mapping[str, _Field], choice: Choice = UNNAMED) -> Batch:
        """The core leaves numbers in quotes, records with a `NaN`, and whatever is wrong."""
        require_memory(8 * len(self.text), f"reading {self.label}")
        items = len(self.text) if self._first_line is None else None
        starts, ends, columns, self.lines = _core.scan_json(self.text, json.dumps([*fields.values()]).encode(), items)
        where = functools.partial(self._where, starts)
        for row in map(int, np.flatnonzero(unread_in(columns))):
            try:
                record = _parse(self.text[starts[row] : ends[row]])
                for (name, field), values in zip(fields.items(), columns, strict=True):
                    values[row] = _value(record, name, field)
            except InputError as error:
                raise InputError(f"{where(row)}: {error}") from None
        return Batch(choice, dict(zip(fields, columns, strict=True)), where)

    def column(self, place: str | int | None) -> Numbers | None:
        """None unless each record has a whole number there."""
        with contextlib.suppress(InputError):
            return self.read({"column": _Field(place, "number")}).columns["column"]
        return None

    def _where(self, starts: Numbers, row: int) -> str:
        if self._first_line is None:
            return index_in(self.label)(row)
        line = self._first_line + self.text.count(b"\n", 0, starts[row])
        return f"{self.label}, line {line}"


def _lines(blocks: Iterable[Block], label: str) -> Iterator[_Records]:
    line = 1
    for block in blocks:
        if block.text.isspace():
            line += block.text.count(b"\n")
        else:
            yield (records := _Records(block.text, label, line))
            line += records.lines


def _read_records(
    parts: Iterable[_Records], column: str | None, label: str, names: list[str] | None = None
) -> Iterator[Batch]:
    """The first record shows the form of them all. `names` are those of the items of records that are lists."""
    parts = iter(parts)
    if (first := next(parts, None)) is None or (example := first.first()) is ...:
        return
    places: dict[str, Any] = {}
    if isinstance(example, dict):
        choice, places = choose([*example, *(names or ())], column, label), {name: name for name in example}
        # A sample that needed no padding may have been saved without a mask.
        if any(isinstance(example.get(name), list) for name in choice.lengths) and column in (None, "input_ids"):
            choice = choice._replace(mask=choice.mask or MASK_NAME)
        fields = {name: _Field(name, _kind(name, example.get(name))) for name in choice._replace(mask=None).names}
        if choice.mask:
            fields[choice.mask] = _Field(choice.mask, "mask")
        if choice.counts is None and "count" not in choice.lengths:
            fields["count"] = _Field("count", "absent")
    elif names and isinstance(example, list):
        choice, places = choose(names, column, label), {name: names.index(name) for name in names}
        row = dict(zip(names, example, strict=False))
        fields = {
            name: _Field(places[name], "mask" if name == choice.mask else _kind(name, row.get(name)))
            for name in choice.names
        }
    else:
        choice, fields = unnamed(column, label), {"length": _Field(None, _kind("", example))}
    sizes: set[int] = set()
    for part in itertools.chain([first], parts):
        batch = part.read(fields, choice)
        yield batch._replace(other=functools.partial(_other, part, places))
        if fields == {"length": _Field(None, "tokens")}:
            sizes |= {batch.columns["length"].min(), batch.columns["length"].max()}
    if sizes in ({1}, {2}):
        raise InputError(
            f"{label}: every list has a length of {sizes.pop()}, so these may not be token ids: "
            'write {"length": 512, "count": 3} for a histogram, or {"input_ids": [1, 2]} for tokens'
        )


def _other(records: _Records, places: Mapping[str, str | int], name: str) -> Numbers | None:
    return records.column(places[name]) if name in places else None


def _kind(name: str, example: object) -> Literal["number", "tokens"]:
    return "tokens" if may_be_tokens(name) and (isinstance(example, list) or not may_be_number(name)) else "number"


def _parse(record: bytes) -> Any:
    """One value. Unlike the core, the `json` module reads the `NaN` that Python programs write."""
    try:
        return json.loads(record.decode())
    except json.JSONDecodeError as error:
        cause = "it ends too soon" if not error.doc[error.pos :].strip() else f"see column {error.colno}"
        raise InputError(f"not JSON ({cause}): {shown(error.doc)}") from None
    except (ValueError, RecursionError):
        raise InputError("a number is too long, or the value is nested too deeply") from None


def _value(record: Any, name: str, field: _Field) -> int:
    """What the core would give for one field of a record."""
    value = record
    if field.place is not None:
        shape, words = (dict, "an object") if isinstance(field.place, str) else (list, "a list")
        if not isinstance(record, shape):
            raise InputError(f"a sample must be {words}, like the first, not {shown(record)}")
        cells = record if isinstance(record, dict) else dict(enumerate(record))
        if field.place not in cells and field.kind in ("number", "tokens"):
            raise InputError(f"{printable(name)} is missing from {shown(record)}")
        value = cells.get(field.place)
    match field.kind:
        case "number":
            return parse_count(value, printable(name), least=-limits.SAMPLE_TOKENS, most=limits.SAMPLE_TOKENS)
        case "mask":
            return int(mask_values(len(value), value.count(0))) if isinstance(value, list) else 0
        case "absent" if value is not None:
            raise InputError("this sample has a count and the first has none: give one to all or to none")
        case "absent":
            return 0
    if not isinstance(value, list) or not {int, float, str}.issuperset(map(type, value)):
        what = "a sample" if field.place is None else printable(name)
        raise InputError(f"{what} must be a flat list of token ids, not {shown(value)}")
    return len(value)


def _is_json(text: bytes) -> bool:
    try:
        msgspec.json.decode(re.sub(rb"NaN|Infinity", b"0", text), type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _whole_document(blocks: Iterable[Block], label: str) -> bytes:
    text = bytearray()
    for block in blocks:
        text += block.text
        if len(text) > MAX_LINE_BYTES:  # Most programs write one on a single line.
            raise InputError(f"{label} is one JSON value of over {MAX_LINE_BYTES >> 20} MiB: save it as JSON Lines")
    try:
        return bytes(msgspec.json.decode(text, type=msgspec.Raw))
    except (msgspec.DecodeError, RecursionError) as error:
        if len(text) > MAX_FILE_BYTES // 2:
            raise InputError(f"{label}: not JSON: {error}") from None
    # The slower reader allows NaN, and names the line and the cause of a slip.
    return json.dumps(json.loads(json.dumps(parse_json(text.decode(), label)), parse_constant=str)).encode()


def _read_document(document: bytes, column: str | None, label: str) -> Iterator[Batch]:
    """A list of records, an object with a list for each column, or a data frame in any orient of pandas."""
    if document.startswith(b"["):
        return _read_list(_Records(document, label), column)
    if not document.startswith(b"{"):
        raise InputError(f"{label} must hold a list of samples, not {shown(document[:100].decode(errors='replace'))}")
    try:
        fields = _FIELDS.decode(document)
    except msgspec.DecodeError as error:
        raise InputError(f"{label}: not JSON: {error}") from None
    if fields and not has_lengths(fields, column):
        # The name "" stands for a frame's index. Where that holds the lengths, the counts must not pass for them.
        if "data" in fields and not fields.keys().isdisjoint(("columns", "name", "schema")):  # "split" and "table"
            names = _parse(bytes(fields.get("columns", b"[]")))
            rows = _Records(bytes(fields["data"]), label)
            if "name" in fields and "columns" not in fields:  # A series.
                choose(["", str(_parse(bytes(fields["name"])) or "length")], column, label)
                return _read_records([rows], None, label)
            return _read_records([rows], column, label, [*map(str, names if isinstance(names, list) else ()), ""])
        rows = _Records(document, label)
        if isinstance(first := rows.first(), dict):
            if has_lengths(first, column) or (len(first) == 1 < len(fields) and all(map(str.isdigit, fields))):
                return _read_records([rows], column, label, [""])  # "index"
        elif all(map(str.isdigit, fields)) and (len(fields) > 1 or not isinstance(first, list)):  # A series.
            if not isinstance(first, list):
                _check_numbers_rows(fields, label)
            return _read_records([rows], column, label)
    return _read_columns(document, fields, column, label)


def _read_list(records: _Records, column: str | None) -> Iterator[Batch]:
    """Lists in a list are token ids, unless they are a frame's "values": they have one item, or `column` is one."""
    if not isinstance(first := records.first(), list):
        return _read_records([records], column, records.label)
    index = numbered(column, len(first))
    if column is None and len(first) == 1:
        widths = _core.scan_json(records.text, json.dumps([_Field(1, "absent")]).encode(), len(records.text))[2][0]
        index = None if widths.any() else 0
    if index is None:
        return _read_records([records], column, records.label)
    name = "tokens" if isinstance(first[index], list) else "length"
    return _read_records([records], None, records.label, [*[""] * index, name])


def _read_columns(document: bytes, fields: dict[str, msgspec.Raw], column: str | None, label: str) -> Iterator[Batch]:
    """Each column is a list, or an object from a frame's index to its values."""
    indexed = [name for name, text in fields.items() if memoryview(text)[0] == ord("{")]
    choice = choose([*fields, ""] if indexed else list(fields), column, label)
    stored = {name: _Records(bytes(fields[name]), f"{label}: {printable(name)}") for name in choice.names}
    kinds: dict[str, Any] = {name: _kind("", stored[name].first()) for name in choice._replace(mask=None).names}
    if any(stored[name].text in (b"[]", b"{}") for name in choice.lengths) and len(kinds) == 1:
        return
    if not all(stored[name].text[0] in b"[{" and (may_be_number(name) or kinds[name] == "tokens") for name in kinds):
        yield from _read_records([_Records(b"[%b]" % document, label)], column, label)  # JSON Lines with one sample.
        return
    if choice.mask and stored[choice.mask].text[0] in b"[{":
        kinds[choice.mask] = "mask"
    if (first := choice.lengths[0]) in indexed:
        index = list(_FIELDS.decode(fields[first]))
        alike = {name for name in indexed if name == first or list(_FIELDS.decode(fields[name])) == index}
        if unlike := [name for name in kinds if name not in alike]:
            raise InputError(
                f"{label}: {printable(unlike[0])} must have the keys of {printable(first)}, in their order"
            )
        if len(alike) == 1 and kinds[first] == "number":
            _check_numbers_rows(index, stored[first].label)
    columns = {name: stored[name].read({name: _Field(None, kind)}).columns[name] for name, kind in kinds.items()}
    rows = check_sizes(columns, label)

    def other(name: str) -> Numbers | None:
        numbers = _Records(bytes(fields.get(name, b"")), label).column(None)
        return numbers if numbers is not None and len(numbers) == rows else None

    if rows:
        yield Batch(choice, columns, index_in(label), other)


def _check_numbers_rows(keys: Collection[str], label: str) -> None:
    if set(keys) != set(map(str, range(len(keys)))):
        raise InputError(
            f"{label} has keys that do not number its rows from 0, so they could be the lengths of a histogram: "
            'save a frame with orient="records", or write {"length": [...], "count": [...]}'
        )
