"""The one place where lengths from any format are checked, gathered and, for a histogram, expanded."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadmaster.inputs.lengths.names import HOW_TO_CHOOSE, Choice, printable
from loadmaster.inputs.memory import require_memory
from loadmaster.records import limits
from loadmaster.records.errors import InputError, warn
from loadmaster.records.units import shown

Numbers = NDArray[Any]
Where = Callable[[int], str]
"""Names the file and the place of a row of one batch, such as `lengths.csv, line 7`. Called only for an error."""

_ROWS_THAT_SHOW_AN_ORDER = 10


class Tally:
    """The lengths of one file or folder, taken a batch of rows at a time."""

    def __init__(self, label: str, choice: Choice) -> None:
        self._label, self._choice = label, choice
        self._lengths: list[NDArray[np.int32]] = []
        self._counts: list[NDArray[np.int32]] = []
        self._samples = 0

    def add(self, columns: Mapping[str, Numbers], where: Where) -> None:
        """Takes the next rows: an array of integers or floats for each of the chosen names."""
        first, *rivals = self._choice.lengths
        lengths = _whole(columns[first], first, limits.SAMPLE_TOKENS, where)
        for rival in rivals:
            if (differs := lengths != columns[rival]).any():
                row = int(differs.argmax())
                raise InputError(
                    f"{where(row)}: {shown(first)} gives a length of {lengths[row]} and {shown(rival)} "
                    f"of {_plain(columns[rival][row])}: {HOW_TO_CHOOSE}"
                )
        empty = lengths == 0
        if (name := self._choice.counts) is None:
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

    def lengths(self) -> NDArray[np.int32]:
        """One length a sample."""
        if not self._samples:
            raise InputError(f"{self._label} holds no samples")
        lengths = np.concatenate(self._lengths)
        if self._counts:
            require_memory(4 * self._samples, f"the {self._samples:,} samples of {self._label}")
            return np.repeat(lengths, np.concatenate(self._counts))
        others = self._choice.others
        if len(others) == 1 and len(lengths) >= _ROWS_THAT_SHOW_AN_ORDER and is_rising(lengths):
            warn(
                f"{self._label} has each length once and in order, like a histogram, but was read as one sample a "
                f"row: if {shown(others[0])} holds counts, name it count"
            )
        return lengths


def check_rows(rows: int, label: str, *, bytes_each: int = 8) -> None:
    """Refuses a file of too many rows. A tally holds each twice at its end, which is the default for `bytes_each`."""
    if rows > limits.SAMPLES:
        raise InputError(f"{label} has more than {limits.SAMPLES:,} rows, the most that can be read: take a part of it")
    require_memory(rows * bytes_each, f"the {rows:,} rows of {label}")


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
