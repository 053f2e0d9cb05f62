"""Lengths from JSON values, one a sample: numbers, lists of token ids, or objects that hold either."""

import contextlib
import functools
import itertools
import json
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from loadmaster import limits
from loadmaster.errors import InputError, naming
from loadmaster.files.lengths.masks import mask_in_text
from loadmaster.files.lengths.names import MASK_NAME, Choice, choose, may_be_number, may_be_tokens, printable, unnamed
from loadmaster.files.lengths.tally import Numbers, Tally, Where
from loadmaster.units import parse_count, shown

_TOKENS = msgspec.json.Decoder(list[int | str])


class Batch(NamedTuple):
    """The JSON text of some samples, and where each is."""

    records: Sequence[bytes | msgspec.Raw]
    where: Where


def read_records(batches: Iterable[Batch], column: str | None, label: str) -> NDArray[np.int32]:
    """The first record shows the form of them all."""
    filled = (batch for batch in batches if batch.records)
    if (first := next(filled, None)) is None:
        raise InputError(f"{label} holds no samples")
    with naming(first.where(0)):
        example = _parse(first.records[0])
    form = _Form(example, column, label)
    tally = Tally(label, form.choice)
    for batch in itertools.chain([first], filled):
        tally.add(form.decode(batch) or form.decode_one_by_one(batch), batch.where, functools.partial(_other, batch))
    lengths = tally.lengths()
    if form.is_bare_list and lengths.min() == lengths.max() <= 2:
        raise InputError(
            f"{label}: every list has a length of {lengths[0]}, so these may not be token ids: "
            'write {"length": 512, "count": 3} for a histogram, or {"input_ids": [1, 2]} for tokens'
        )
    return lengths


def _other(batch: Batch, name: str) -> Numbers | None:
    with contextlib.suppress(InputError):
        return np.array([_size(_parse(each).get(name), name, holds_tokens=False) for each in batch.records])
    return None


def _parse(record: bytes | msgspec.Raw) -> Any:
    """One value. Unlike msgspec, the `json` module reads the `NaN` that Python programs write."""
    try:
        return json.loads(bytes(record).decode())
    except json.JSONDecodeError as error:
        cause = "it ends too soon" if not error.doc[error.pos :].strip() else f"see column {error.colno}"
        raise InputError(f"not JSON ({cause}): {shown(error.doc)}") from None
    except (ValueError, RecursionError):
        raise InputError("a number is too long, or the value is nested too deeply") from None


class _Form:
    """How to get the chosen columns out of records like the first."""

    def __init__(self, first: object, column: str | None, label: str) -> None:
        self._is_object = isinstance(first, dict)
        self.is_bare_list = isinstance(first, list)
        if isinstance(first, dict):
            # A sample that needed no padding may have been saved without a mask.
            self.choice: Choice = choose(list(first), column, label)
            if any(isinstance(first[name], list) for name in self.choice.lengths) and column in (None, "input_ids"):
                self.choice = self.choice._replace(mask=self.choice.mask or MASK_NAME)
            names = self.choice._replace(mask=None).names
            self._holds_tokens = {name: _means_tokens(name, first[name]) for name in names}
        else:
            self.choice = unnamed(column, label)
            self._holds_tokens = {"length": self.is_bare_list}
        self._forbids_count = self._is_object and self.choice.counts is None and "count" not in self.choice.lengths
        self._decoder = self._make_decoder()

    def decode(self, batch: Batch) -> dict[str, Numbers] | None:
        """At msgspec's speed. None if any record is wrong or is spelled unusually."""
        try:
            records = self._decoder.decode_lines(b"\n".join(batch.records)) if self._decoder else []
            if len(records) != len(batch.records):
                return None
            columns: dict[str, Numbers] = {}
            for index, (name, holds_tokens) in enumerate(self._holds_tokens.items()):
                values = map(operator.attrgetter(f"field{index}"), records) if self._is_object else records
                sizes = map(_count_tokens, values) if holds_tokens else values
                columns[name] = np.fromiter(sizes, np.float64, len(records))
            if self.choice.mask:
                masks = map(mask_in_text, map(bytes, map(operator.attrgetter("mask"), records)))
                columns[self.choice.mask] = np.fromiter(masks, np.int64, len(records))
        except (msgspec.DecodeError, OverflowError, RecursionError):
            return None
        return columns

    def decode_one_by_one(self, batch: Batch) -> dict[str, Numbers]:
        """Forgives numbers in quotes and `NaN` in other fields, and names the first record that is wrong."""
        rows = []
        for index, record in enumerate(batch.records):
            try:
                rows.append(self._row(_parse(record)))
            except InputError as error:
                raise InputError(f"{batch.where(index)}: {error}") from None
        return dict(zip(self.choice.names, np.array(rows, np.int64).T, strict=True))

    def _row(self, record: object) -> list[int]:
        if not self._is_object:
            name = "a sample" if self.is_bare_list else "length"
            return [_size(record, name, holds_tokens=self.is_bare_list)]
        if not isinstance(record, dict):
            raise InputError(f"a sample must be an object, like the first, not {shown(record)}")
        if missing := [name for name in self._holds_tokens if name not in record]:
            raise InputError(f"{printable(missing[0])} is missing from {shown(record)}")
        if self._forbids_count and record.get("count") is not None:
            raise InputError("this sample has a count and the first has none: give one to all or to none")
        sizes = [_size(record[name], printable(name), holds_tokens=each) for name, each in self._holds_tokens.items()]
        return [*sizes, mask_in_text(json.dumps(record.get(mask)).encode())] if (mask := self.choice.mask) else sizes

    def _make_decoder(self) -> msgspec.json.Decoder[Any] | None:
        kinds: list[Any] = [msgspec.Raw if tokens else float for tokens in self._holds_tokens.values()]
        if not self._is_object:
            return msgspec.json.Decoder(kinds[0])
        keys = {f"field{index}": name for index, name in enumerate(self._holds_tokens)}
        fields: list[Any] = list(zip(keys, kinds, strict=True))
        if self._forbids_count:
            fields.append(("count", None, None))
        if self.choice.mask:
            keys["mask"] = self.choice.mask
            fields.append(("mask", msgspec.Raw, msgspec.Raw(b"null")))
        try:
            return msgspec.json.Decoder(msgspec.defstruct("Sample", fields, rename=keys, gc=False))
        except ValueError:  # msgspec takes no key that needs an escape.
            return None


def _count_tokens(text: msgspec.Raw) -> int:
    """Counts the commas in a flat list of integers, which takes half as long as making the integers."""
    marks = bytes(text).translate(None, b"0123456789- \n")
    commas = len(marks) - 2
    return commas + 1 if commas > 0 and marks == b"[" + b"," * commas + b"]" else len(_TOKENS.decode(text))


def _means_tokens(name: str, value: object) -> bool:
    return may_be_tokens(name) and (isinstance(value, list) or not may_be_number(name))


def _size(value: object, what: str, *, holds_tokens: bool) -> int:
    if not holds_tokens:
        return parse_count(value, what, least=-limits.SAMPLE_TOKENS, most=limits.SAMPLE_TOKENS)
    if not isinstance(value, list) or not {int, float, str}.issuperset(map(type, value)):
        raise InputError(f"{what} must be a flat list of token ids, not {shown(value)}")
    return len(value)
