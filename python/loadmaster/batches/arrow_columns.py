"""Moves the entries of Arrow columns into packed rows, without ever joining a column's chunks.

A column may hold more than 32-bit offsets can reach, or more than fits in memory, so Arrow's own `take`, which joins
the chunks first, is only given one chunk at a time. This module imports pyarrow: import it when it is needed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from loadmaster.batches.features import mask_name, positions_in
from loadmaster.files.arrays import is_list_type, running_total, zeros_in

Integers = NDArray[np.int64]

WINDOW_BYTES = 2**30
"""A view's offset has 31 bits, so a larger buffer is seen through overlapping windows that start this far apart."""
_INLINE_BYTES = 12
"""A view holds up to this many bytes itself, after its size."""
_CASTS_VIEWS = int(pa.__version__.partition(".")[0]) >= 19


class Rows(NamedTuple):
    """Packed rows, as the pieces of samples that they hold."""

    offsets: Integers
    """Row `r` holds the pieces from `offsets[r]` up to `offsets[r + 1]`."""
    samples: Integers
    """The place in the table of each piece's sample."""
    parts: Integers
    """0 for a sample's first piece, 1 for its second."""
    lengths: Integers


def list_lengths(column: Any) -> Integers:
    """The length of each list, and -1 for a null."""
    return np.asarray(pc.list_value_length(column).fill_null(-1).to_numpy(), np.int64)


def real_lengths(table: Any, tokens: str) -> Integers:
    """The length of each list in the column `tokens`, less its padding."""
    lengths = list_lengths(table[tokens])
    mask = mask_name(table.column_names)
    kind = table[mask].type if mask in table.column_names else pa.null()
    if is_list_type(kind) and not pa.types.is_nested(kind.value_type):
        lengths = lengths - np.concatenate([np.zeros(0, np.int64), *map(zeros_in, table[mask].chunks)])
    return lengths


def positions(lengths: Integers, kind: Any) -> Any:
    """Each token's place in its sample. Every sample is a copy of the start of one count, so none is worked out."""
    count = np.arange(lengths.max(initial=0), dtype=f"i{kind.byte_width}")
    if not _CASTS_VIEWS or count.nbytes >= WINDOW_BYTES:
        return pa.array(positions_in(lengths), kind)
    views = np.zeros((len(lengths), 4), np.int32)
    views[:, 0] = lengths * kind.byte_width
    for size in range(1, min(_INLINE_BYTES // kind.byte_width, len(count)) + 1):
        views.view(np.uint8)[lengths == size, 4 : 4 + size * kind.byte_width] = count[:size].view(np.uint8)
    return _joined_views(views, [pa.py_buffer(count)], kind)


def _joined_views(views: NDArray[np.int32], buffers: Sequence[Any], kind: Any) -> Any:
    strings = pa.Array.from_buffers(pa.binary_view(), len(views), [None, pa.py_buffer(views), *buffers])
    _, ends, data = strings.cast(pa.large_binary()).buffers()
    return pa.Array.from_buffers(kind, np.frombuffer(ends, np.int64)[len(views)] // kind.byte_width, [None, data])


def per_row(offsets: Integers, values: Any) -> Any:
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)


class SampleColumn:
    """A column with one value a sample, which becomes a list with one value for each sample of the row."""

    def __init__(self, column: Any) -> None:
        self._values = _Chunks(column.chunks, column.type)

    def packed(self, rows: Rows) -> Any:
        return per_row(rows.offsets, self._values.take(rows.samples))


class TokenColumn:
    """A column of lists with one value a token, which are joined end to end."""

    def __init__(self, column: Any, cut_at: int | None) -> None:
        if pa.types.is_fixed_size_list(column.type):
            column = column.cast(pa.list_(column.type.value_field))
        self._type = column.type
        chunks = [chunk for chunk in column.chunks if len(chunk)]
        offsets = [chunk.offsets.to_numpy().astype(np.int64) for chunk in chunks]
        self._first_piece = None
        if cut_at and chunks:
            offsets, pieces = map(list, zip(*(_with_cuts(each, cut_at) for each in offsets), strict=True))
            self._first_piece = running_total(np.concatenate(pieces))

        kind, values = self._type.value_type, [chunk.values for chunk in chunks]
        self._pieces = (_NumberPieces if _NumberPieces.suits(kind, offsets, values) else _Pieces)(kind, offsets, values)

    def joined(self, rows: Rows) -> Any:
        """The values of the rows' pieces, end to end."""
        wanted = rows.samples if self._first_piece is None else self._first_piece[rows.samples] + rows.parts
        return self._pieces.joined(wanted)

    def in_rows(self, rows: Rows, values: Any) -> Any:
        """`values` as lists of this column's type."""
        offsets = running_total(rows.lengths)[rows.offsets]
        if pa.types.is_large_list(self._type):
            return pa.LargeListArray.from_arrays(offsets, values, self._type)
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values, self._type)


def _with_cuts(offsets: Integers, cut_at: int) -> tuple[Integers, Integers]:
    """`offsets` with a further one every `cut_at` values into a list, and how many pieces that makes of each list."""
    pieces = np.maximum(-(-np.diff(offsets) // cut_at), 1)
    first = running_total(pieces)
    parts = np.arange(first[-1]) - np.repeat(first[:-1], pieces)
    return np.append(np.repeat(offsets[:-1], pieces) + parts * cut_at, offsets[-1]), pieces


class _Pieces:
    """The runs of each chunk's `values` that lie between its `offsets`."""

    def __init__(self, kind: Any, offsets: Sequence[Integers], values: Sequence[Any]) -> None:
        self._lists = _Chunks(list(map(pa.LargeListArray.from_arrays, offsets, values)), pa.large_list(kind))

    def joined(self, wanted: Integers) -> Any:
        return self._lists.take(wanted).flatten()


class _NumberPieces:
    """`_Pieces` of plain numbers, as Arrow's binary views.

    A view may point into any chunk, and casting views to strings copies each whole, once, into a buffer of the right
    size. `take` copies a list value by value, regrows its buffer, and needs a second copy to interleave chunks.
    """

    @staticmethod
    def suits(kind: Any, offsets: Sequence[Integers], values: Sequence[Any]) -> bool:
        return (
            _CASTS_VIEWS
            and (pa.types.is_integer(kind) or pa.types.is_floating(kind))
            and not any(each.null_count for each in values)
            and all(np.diff(each).max() * kind.byte_width < WINDOW_BYTES for each in offsets)
        )

    def __init__(self, kind: Any, offsets: Sequence[Integers], values: Sequence[Any]) -> None:
        self._kind = kind
        self._windows: list[Any] = []
        self._views = np.zeros((sum(len(each) - 1 for each in offsets), 4), np.int32)
        first = 0
        for bounds, chunk in zip(offsets, values, strict=True):
            views = self._views[first : (first := first + len(bounds) - 1)]
            if bounds[0] < bounds[-1]:
                self._point(views, (bounds + chunk.offset) * kind.byte_width, chunk.buffers()[1])

    def _point(self, views: NDArray[np.int32], bounds: Integers, data: Any) -> None:
        """A view is a size, a prefix, a buffer and an offset. The cast reads no prefix, so none is fetched."""
        starts, sizes = bounds[:-1] - bounds[0], np.diff(bounds)
        data = data[int(bounds[0]) : int(bounds[-1])]
        views[:, 0], views[:, 2], views[:, 3] = (
            sizes,
            len(self._windows) + starts // WINDOW_BYTES,
            starts % WINDOW_BYTES,
        )
        self._windows += [data[start : start + 2 * WINDOW_BYTES - 1] for start in range(0, data.size, WINDOW_BYTES)]
        if len(short := np.flatnonzero(sizes <= _INLINE_BYTES)):
            places = np.arange(_INLINE_BYTES)
            inline = np.frombuffer(data, np.uint8).take(starts[short, None] + places, mode="clip")
            views.view(np.uint8)[short, -_INLINE_BYTES:] = inline * (places < sizes[short, None])

    def joined(self, wanted: Integers) -> Any:
        return _joined_views(self._views.take(wanted, axis=0), self._windows, self._kind)


class _Chunks:
    def __init__(self, chunks: Sequence[Any], kind: Any) -> None:
        self._chunks = chunks or [pa.nulls(0, kind)]
        self._starts = running_total(np.array([len(chunk) for chunk in self._chunks]))

    def take(self, indices: Integers) -> Any:
        if len(self._chunks) == 1 or not len(indices):
            return self._chunks[0].take(indices)
        order = np.argsort(indices)
        rising = indices[order]
        bounds = np.searchsorted(rising, self._starts)
        within = pa.array(rising - np.repeat(self._starts[:-1], np.diff(bounds)))
        gathered = [
            self._chunks[chunk].take(within[bounds[chunk] : bounds[chunk + 1]])
            for chunk in np.flatnonzero(np.diff(bounds)).tolist()
        ]
        place = np.empty_like(order)
        place[order] = np.arange(len(order))
        return pa.concat_arrays(gathered).take(place)
