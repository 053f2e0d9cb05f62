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

Integers = NDArray[np.int64]


class Rows(NamedTuple):
    """Packed rows, as the pieces of samples that they hold."""

    offsets: Integers
    """Row `r` holds the pieces from `offsets[r]` up to `offsets[r + 1]`."""
    samples: Integers
    """The place in the table of each piece's sample."""
    parts: Integers
    """0 for a sample's first piece, 1 for its second."""
    lengths: Integers


def is_list(column: Any) -> bool:
    kind = column.type
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def list_lengths(column: Any) -> Integers:
    """The length of each list, and -1 for a null."""
    return np.asarray(pc.list_value_length(column).fill_null(-1).to_numpy(), np.int64)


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

        # Arrow takes a list value by value but copies a string whole, so plain numbers travel as strings of bytes.
        kind = self._type.value_type
        plain = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        self._as_bytes = plain and not any(chunk.values.null_count for chunk in chunks)
        view = _bytes_between if self._as_bytes else pa.LargeListArray.from_arrays
        self._pieces = _Chunks(
            [view(each, chunk.values) for each, chunk in zip(offsets, chunks, strict=True)],
            pa.large_binary() if self._as_bytes else pa.large_list(kind),
        )

    def packed(self, rows: Rows) -> Any:
        wanted = rows.samples if self._first_piece is None else self._first_piece[rows.samples] + rows.parts
        pieces = self._pieces.take(wanted)
        offsets = running_total(rows.lengths)[rows.offsets]
        if self._as_bytes:
            values = pa.Array.from_buffers(self._type.value_type, offsets[-1], [None, pieces.buffers()[2]])
        else:
            values = pieces.flatten()
        if pa.types.is_large_list(self._type):
            return pa.LargeListArray.from_arrays(offsets, values, self._type)
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values, self._type)


def running_total(sizes: NDArray[Any]) -> Integers:
    """Where each of `sizes` starts, and then where the last one ends."""
    return np.concatenate(([0], np.cumsum(sizes, dtype=np.int64)))


def _with_cuts(offsets: Integers, cut_at: int) -> tuple[Integers, Integers]:
    """`offsets` with a further one every `cut_at` values into a list, and how many pieces that makes of each list."""
    pieces = np.maximum(-(-np.diff(offsets) // cut_at), 1)
    first = running_total(pieces)
    parts = np.arange(first[-1]) - np.repeat(first[:-1], pieces)
    return np.append(np.repeat(offsets[:-1], pieces) + parts * cut_at, offsets[-1]), pieces


def _bytes_between(offsets: Integers, values: Any) -> Any:
    in_bytes = (offsets + values.offset) * values.type.byte_width
    buffers = [None, pa.py_buffer(in_bytes), values.buffers()[1] or pa.py_buffer(b"")]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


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
