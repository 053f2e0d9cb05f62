"""The one place where lengths from any format are checked, gathered and, for a histogram, expanded."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from loadmaster import limits
from loadmaster.errors import InputError
from loadmaster.files.arrays import require_memory
from loadmaster.files.lengths.names import (
    HOW_TO_CHOOSE,
    Choice,
    is_doubtful_mask,
    is_likely_counts,
    is_share,
    may_be_number,
    printable,
)
from loadmaster.units import shown
from loadmaster.words import squeeze

Numbers = NDArray[Any]
Where = Callable[[int], str]
"""Names the file and the place of a row of one batch, such as `lengths.csv, line 7`. Called only for an error."""

Other = Callable[[str], Numbers | None]
"""Gives a further column of the same rows, or None unless it holds numbers."""

UNREAD = -(2**62)
"""The core's value for a cell that it leaves to Python."""

_MASK_SIZE = 2**32
_ROWS_THAT_SOON_REPEAT = 4096


class Batch(NamedTuple):
    """Some rows of a file, as every reader gives them."""

    choice: Choice
    columns: Mapping[str, Numbers]
    """Integers or floats for each of the chosen names. Those of a mask are from `mask_values`."""
    where: Where
    other: Other = lambda _: None


def gather(batches: Iterable[Batch], label: str) -> NDArray[np.int32]:
    """One length a sample, from all the rows of a file or a folder."""
    tally = None
    for batch in batches:
        tally = tally or _Tally(label, batch.choice)
        tally.add(batch)
    if tally is None:
        raise InputError(f"{label} holds no samples")
    return tally.lengths()


def unread_in(columns: Iterable[Numbers]) -> NDArray[np.bool_]:
    """Which rows have a cell that the core has left."""
    return np.asarray(functools.reduce(np.logical_or, (values == UNREAD for values in columns)))


def mask_values(sizes: Numbers | int, zeros: Numbers | int) -> Numbers:
    """One number for each attention mask, as the core has it: its size and its zeros, or 0 if it has no zero."""
    return np.where(zeros, np.int64(_MASK_SIZE) * np.asarray(sizes, np.int64) + zeros, 0)


class _Tally:
    def __init__(self, label: str, choice: Choice) -> None:
        self._label, self._choice = label, choice
        self._lengths: list[NDArray[np.int32]] = []
        self._counts: list[NDArray[np.int32]] = []
        self._samples = 0
        self._others: dict[str, list[Numbers]] | None = {name: [] for name in choice.others} if choice.others else None
        """The columns that may yet be counts. None once a length has come twice."""

    def add(self, batch: Batch) -> None:
        choice, _, where, other = batch
        self._check_like_the_first(choice, where)
        columns = _without_padding(batch)
        first, *rivals = choice.lengths
        lengths = _whole(columns[first], first, limits.SAMPLE_TOKENS, where)
        for rival in rivals:
            if (differs := lengths != columns[rival]).any():
                row = int(differs.argmax())
                raise InputError(
                    f"{where(row)}: {shown(first)} gives a length of {lengths[row]} and {shown(rival)} "
                    f"of {_plain(columns[rival][row])}: {HOW_TO_CHOOSE}"
                )
        empty = lengths == 0
        if (name := choice.counts) is None:
            self._samples += len(lengths)
            check_rows(self._samples, self._label, bytes_each=0)
        else:
            counts = _whole(columns[name], name, limits.SAMPLES, where, least=0)
            empty &= counts > 0  # numpy.bincount starts at a length of 0.
            self._samples += int(counts.sum(dtype=np.int64))
            self._counts.append(counts)
            if self._samples > limits.SAMPLES:
                raise InputError(
                    f"{self._label}: the counts add up to more than {limits.SAMPLES:,} samples, the most that "
                    "a histogram may hold: divide them all by the same number"
                )
        if empty.any():
            raise InputError(
                f"{where(int(empty.argmax()))}: the length is 0, and a sample needs at least 1 token: "
                "filter empty samples out"
            )
        self._lengths.append(lengths)
        if self._others is not None and (_repeats(lengths[:_ROWS_THAT_SOON_REPEAT]) or _repeats(lengths)):
            self._others = None
        if self._others and len(lengths):
            read = {name: other(name) for name in self._others}
            self._others = {
                name: [*self._others[name], part]
                for name, part in read.items()
                if part is not None and part.dtype.kind in "iuf"
            }

    def _check_like_the_first(self, choice: Choice, where: Where) -> None:
        """A file among the shards that has other columns is more likely a summary of them, or another dataset."""
        names = [{squeeze(name) for name in each.lengths} for each in (choice, self._choice)]
        if names[0] != names[1] or (choice.counts is None) != (self._choice.counts is None):
            found, first = (", ".join(each._replace(mask=None).names) for each in (choice, self._choice))
            raise InputError(f"{where(0)}: this file has {shown(found)}, and the first has {shown(first)}: move one")

    def lengths(self) -> NDArray[np.int32]:
        """One length a sample."""
        if not self._samples:
            raise InputError(f"{self._label} holds no samples")
        lengths = np.concatenate(self._lengths)
        if self._others is not None and len(lengths) > 1 and not _repeats(lengths) and (name := self._counted_by()):
            columns = {"length": lengths, name: np.concatenate(self._others[name])}
            return gather([Batch(Choice(("length",), name), columns, lambda _: self._label)], self._label)
        if self._counts:
            require_memory(4 * self._samples, f"the {self._samples:,} samples of {self._label}")
            return np.repeat(lengths, np.concatenate(self._counts))
        return lengths

    def _counted_by(self) -> str | None:
        """The column of counts beside lengths that never repeat. Raises InputError if its name leaves a doubt."""
        columns = {name: np.concatenate(parts) for name, parts in (self._others or {}).items()}
        whole = {name for name, values in columns.items() if ((values >= 0) & (values == np.floor(values))).all()}
        # A column of ones changes nothing, and one that counts up from 0 or 1 numbers the rows.
        doubtful = [
            name
            for name, values in columns.items()
            if (name in whole or is_likely_counts(name))
            and (values != 1).any()
            and not (values[0] <= 1 and (np.diff(values) == 1).all())
        ]
        if len(likely := list(filter(is_likely_counts, doubtful))) == 1 and likely[0] in whole:
            return likely[0]
        if name := next(iter([*doubtful, *filter(is_share, self._choice.others)]), None):
            raise InputError(
                f"{self._label} has each length once, so {shown(name)} could say how many samples have it: for a "
                f"histogram, give whole counts in a column named count; for one sample a row, choose "
                f"{shown(self._choice.lengths[0])} with --column (column= in Python)"
            )
        return None


def _without_padding(batch: Batch) -> Mapping[str, Numbers]:
    """A column of lengths may have been counted with the padding or without it."""
    choice, columns, where, _ = batch
    if (mask := choice.mask) is None or mask not in columns or not columns[mask].any():
        return columns
    (sizes, zeros), real = np.divmod(columns[mask], _MASK_SIZE), dict(columns)
    for name in choice.lengths:
        is_padded = columns[name] == sizes
        if is_doubtful_mask(mask):
            if (hides := is_padded & (zeros > 0)).any():
                raise InputError(
                    f"{where(int(hides.argmax()))}: the zeros of {printable(mask)} could be padding or real tokens: "
                    f"for padding, name it attention_mask; for tokens, choose {shown(name)} with --column "
                    "(column= in Python)"
                )
        elif not may_be_number(name) and (wrong := ~is_padded & (zeros > 0)).any():
            row = int(wrong.argmax())
            raise InputError(
                f"{where(row)}: {printable(mask)} has {sizes[row]:,} entries and {printable(name)} has "
                f"{_plain(columns[name][row])}: they must have one each for every token"
            )
        real[name] = columns[name] - zeros * is_padded
    return real


def _repeats(lengths: Numbers) -> bool:
    return not is_rising(np.sort(lengths))


def check_rows(rows: int, label: str, *, bytes_each: int = 8) -> None:
    """Refuses a file of too many rows. A tally holds each twice at its end, which is the default for `bytes_each`."""
    if rows > limits.SAMPLES:
        raise InputError(f"{label} has more than {limits.SAMPLES:,} rows, the most that can be read: take a part of it")
    require_memory(rows * bytes_each, f"the {rows:,} rows of {label}")


def check_sizes(columns: Mapping[str, Numbers], label: str) -> int:
    """The rows of columns that were stored apart, which must have equally many."""
    if len(sizes := set(map(len, columns.values()))) > 1:
        found = " and ".join(f"{len(values):,} in {printable(name)}" for name, values in columns.items())
        raise InputError(f"{label} must have equally long lists, not {found}")
    return sizes.pop()


def index_in(label: str) -> Where:
    """Names the entries of a list or an array."""
    return lambda index: f"{label}, index {index}"


def is_rising(values: Numbers) -> bool:
    """Whether each value is above the one before it."""
    return bool((values[1:] > values[:-1]).all())


def _whole(values: Numbers, name: str, most: int, where: Where, *, least: int = 1) -> NDArray[np.int32]:
    """Lets 0 through whatever `least` is, since an empty sample has a message of its own."""
    if values.dtype.kind == "f":
        with np.errstate(all="ignore"):
            values = values.astype(np.float64)
            wrong = ~((values >= 0) & (values <= most) & (values == np.floor(values)))
    else:
        wrong = (values < 0) | (values > most)
    if wrong.any():
        row = int(wrong.argmax())
        expected = f"a whole number from {least} to {most:,}"
        raise InputError(f"{where(row)}: {printable(name)} must be {expected}, not {_plain(values[row])}")
    return values.astype(np.int32)


def _plain(value: np.generic) -> str:
    return shown(value.item()).removesuffix(".0")
