"""The rows of a sweep, kept in a temporary file once they are many, so that their number does not decide memory."""

import bisect
import itertools
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeVar, overload

import msgspec

from loadmaster.errors import InputError
from loadmaster.sweeps.columns import Cells

Row = Mapping[str, Any]
Item = TypeVar("Item")

_BLOCK_ROWS = 1024
_MOST_BYTES_IN_MEMORY = 2**22


def in_blocks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """`itertools.batched`, which comes with Python 3.12."""
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


class Rows(Sequence[Row]):
    """An immutable sequence of read-only mappings from each column to its value."""

    def __init__(self, columns: Sequence[str], cells: Iterable[Cells]) -> None:
        self._columns = tuple(columns)
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115 (It lives as long as the rows.)
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._offsets, self._starts = [0], [0]
        self._latest: tuple[int, list[Cells]] = (-1, [])
        for block in in_blocks(cells, _BLOCK_ROWS):
            self._append(block)

    def _append(self, block: list[Cells]) -> None:
        try:
            size = self._file.write(msgspec.msgpack.encode(block))
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"cannot keep the table's rows in {tempfile.gettempdir()}: {(error.strerror or str(error)).lower()}: "
                "make room there, or set TMPDIR to another folder"
            ) from None
        self._offsets.append(self._offsets[-1] + size)
        self._starts.append(self._starts[-1] + len(block))

    def _block(self, number: int) -> list[Cells]:
        with self._lock:
            if self._latest[0] != number:
                self._file.seek(self._offsets[number])
                packed = self._file.read(self._offsets[number + 1] - self._offsets[number])
                self._latest = number, msgspec.msgpack.decode(packed, type=list[tuple[Any, ...]])
            return self._latest[1]

    def _cells(self) -> Iterator[Cells]:
        """Each row as a tuple, in the order of the columns."""
        return itertools.chain.from_iterable(map(self._block, range(len(self._starts) - 1)))

    def _row(self, cells: Cells) -> Row:
        return MappingProxyType(dict(zip(self._columns, cells, strict=True)))

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Row]:
        return map(self._row, self._cells())

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Row, ...]: ...
    def __getitem__(self, index: int | slice) -> Row | tuple[Row, ...]:
        if isinstance(index, slice):
            return tuple(self[each] for each in range(len(self))[index])
        if not -len(self) <= index < len(self):
            raise IndexError(f"the table has {len(self):,} rows, so none is number {index}")
        index %= len(self)
        number = bisect.bisect_right(self._starts, index) - 1
        return self._row(self._block(number)[index - self._starts[number]])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Rows) or (self._columns, len(self)) != (other._columns, len(other)):
            return False
        return all(ours == theirs for ours, theirs in zip(self._cells(), other._cells(), strict=True))

    def __hash__(self) -> int:
        return hash((self._columns, len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self._columns, list(self._cells()))

    def __repr__(self) -> str:
        return f"<{len(self):,} rows of {', '.join(self._columns)}>"
