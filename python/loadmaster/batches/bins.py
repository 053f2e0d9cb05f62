"""Lists of sample indices that are kept as two flat arrays."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import overload

import numpy as np

from loadmaster import _core
from loadmaster.batches.array_plan import Int32s, read_only
from loadmaster.results.wording import counted

_BINS_AT_A_TIME = 4096


class Bins(Sequence[list[int]]):
    """The samples of each bin. A list is made only when it is asked for."""

    order: Int32s
    """The samples, bin after bin."""
    offsets: Int32s
    """Where each bin starts in `order`, and then where the last one ends."""

    def __init__(self, order: Int32s, offsets: Int32s) -> None:
        self.order, self.offsets = read_only(order), read_only(offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, index: int) -> list[int]: ...
    @overload
    def __getitem__(self, index: slice) -> list[list[int]]: ...
    def __getitem__(self, index: int | slice) -> list[int] | list[list[int]]:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        if not -len(self) <= (at := operator.index(index)) < len(self):
            raise IndexError(f"bin {at:,} is out of range for {counted(len(self), 'bin')}")
        at %= len(self)
        samples: list[int] = self.order[self.offsets[at] : self.offsets[at + 1]].tolist()
        return samples

    def __iter__(self) -> Iterator[list[int]]:
        for first in range(0, len(self), _BINS_AT_A_TIME):
            offsets = self.offsets[first : first + _BINS_AT_A_TIME + 1]
            samples = self.order[offsets[0] : offsets[-1]].tolist()
            yield from (samples[start:end] for start, end in itertools.pairwise((offsets - offsets[0]).tolist()))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    __hash__ = None  # type: ignore[assignment]

    def __reduce__(self) -> tuple[type["Bins"], tuple[Int32s, Int32s]]:
        return type(self), (self.order, self.offsets)  # Unpickled arrays can be written to.

    def __repr__(self) -> str:
        return f"<{counted(len(self), 'bin')} of {counted(len(self.order), 'sample')}>"


def grouped(bin_of: Int32s, bins: int) -> Bins:
    """Each bin's samples are in rising order. A sample whose bin is -1 is in none."""
    return Bins(*_core.group(bin_of, bins))


class Regrouping:
    """What a trainer needs to put samples into groups, and their results back in order."""

    __slots__ = ()

    def _groups(self) -> Bins:
        """The samples of each group that has a load."""
        raise NotImplementedError

    @cached_property
    def _bins(self) -> Bins:
        return self._groups()

    @property
    def indices(self) -> list[list[int]]:
        """The samples behind each of `loads`."""
        return list(self._bins)

    @property
    def order(self) -> Int32s:
        """`indices` end to end: `batch[order]` has the groups one after the other."""
        return self._bins.order

    @cached_property
    def inverse(self) -> Int32s:
        """Undoes `order`: `batch[order][inverse]` is `batch`."""
        inverse = np.empty_like(self.order)
        inverse[self.order] = np.arange(len(inverse))
        return read_only(inverse)
