"""Feeds the headers of a checkpoint's files to the parsers in Rust."""

from collections.abc import Sequence
from typing import Any

import msgspec

from loadmaster import _core
from loadmaster.errors import InputError
from loadmaster.models.checkpoint.stores import Piece, Store
from loadmaster.record import Record

_FIRST_BYTES = 2**18
"""Enough for the header of a usual shard."""
_GGUF_GROWTH = 3
"""A GGUF header does not state its length, so each read is this many times the last."""


class LayerSizes(Record, frozen=True):
    """Mirrors the struct of its name in `rust/core/src/checkpoint/tally.rs`."""

    dense_bytes: int = 0
    separate_experts: int = 0
    separate_bytes: int = 0
    median_bytes: int = 0
    stacked_bytes: int = 0
    stacked_experts: int = 0
    cached_rows: tuple[int, int] = (0, 0)

    @property
    def total_bytes(self) -> int:
        return self.dense_bytes + self.separate_bytes + self.stacked_bytes


class Sizes(Record, frozen=True):
    """Mirrors the struct of its name in `rust/core/src/checkpoint/tally.rs`."""

    tensors: int
    repeated_tensors: int
    total_bytes: int
    token_bytes: int
    input_bytes: int
    lookup_bytes: int
    head_bytes: int
    beside_head_bytes: int
    unused_bytes: int
    other_bytes: int
    layers: tuple[LayerSizes, ...]
    bytes_by_type: dict[str, int]


def read_headers(store: Store, names: Sequence[str], *, is_gguf: bool) -> tuple[Sizes, list[dict[str, Any]]]:
    """The sizes of all tensors, and each file's GGUF metadata."""
    tally = _core.TensorTally()
    starts = store.starts(names, _FIRST_BYTES)
    metadata = [_add(tally, store, name, start, is_gguf) for name, start in zip(names, starts, strict=True)]
    return msgspec.json.decode(tally.sizes(), type=Sizes), metadata


def _add(tally: _core.TensorTally, store: Store, name: str, start: Piece, is_gguf: bool) -> dict[str, Any]:
    data, file_bytes = start
    while True:
        try:
            reading = tally.add(data, file_bytes, is_gguf)
        except InputError as error:
            raise InputError(f"{store.label(name)} {error}") from None
        if isinstance(reading, bytes):
            return msgspec.json.decode(reading, type=dict[str, Any])
        end = min(max(reading, _GGUF_GROWTH * len(data)) if is_gguf else reading, file_bytes)
        data += store.read(name, len(data), end).data
        if len(data) < end:
            raise InputError(f"{store.label(name)} ended at byte {len(data)} of {file_bytes} while it was being read")
