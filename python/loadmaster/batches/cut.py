"""A dataset as a packing sees it, after its long samples were truncated or split."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from loadmaster import limits
from loadmaster.batches.features import array_size, unpadded
from loadmaster.batches.packing import Packing, longest_fitting
from loadmaster.errors import InputError, warn
from loadmaster.files.arrays import size_of
from loadmaster.results.wording import counted
from loadmaster.units import shown


class CutDataset:
    """A map-style view whose item `i` is the piece that index `i` stands for in `packing`.

    A sample is a sequence of tokens, or a mapping with `input_ids`. In a mapping every list, array or tensor as long
    as `input_ids` is cut with it, and each piece gets the other columns whole. Padding is taken out first.
    """

    def __init__(self, dataset: Any, packing: Packing) -> None:
        if (size := size_of(dataset)) is None or not hasattr(dataset, "__getitem__"):
            raise InputError(f"dataset must have a length and take an index, not be a {type(dataset).__name__}")
        self._dataset = dataset
        # Not the packing itself, which would be copied to every worker that is not forked.
        self._pieces = packing.pieces
        self._longest = longest_fitting(packing) if packing.oversize in ("truncate", "split") else limits.SAMPLE_TOKENS
        self._samples = packing.samples
        if size != self._samples:
            raise InputError(f"the dataset has {counted(size, 'sample')}, but the packing has {self._samples:,}")

    def __len__(self) -> int:
        return self._samples + len(self._pieces)

    def __getitem__(self, index: int) -> Any:
        sample, start, stop = self._piece(index)
        return _cut(self._dataset[sample], sample, start, stop)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """A DataLoader's way to ask for a whole batch, which a `datasets.Dataset` reads faster."""
        if not hasattr(self._dataset, "__getitems__"):
            return [self[index] for index in indices]
        pieces = [self._piece(index) for index in indices]
        items = self._dataset.__getitems__([sample for sample, _, _ in pieces])
        return [_cut(item, *piece) for item, piece in zip(items, pieces, strict=True)]

    def _piece(self, index: int) -> tuple[int, int, int]:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"index {index:,} is out of range for {counted(len(self), 'piece')}")
        if (index := index % len(self)) < self._samples:
            return index, 0, self._longest
        sample, start, stop = self._pieces[index - self._samples].tolist()
        return sample, start, stop


def warn_of_lost_tokens(packing: Packing) -> None:
    """For callers whose result is not the packing, so that its count would go unseen."""
    if lost := packing.tokens_lost:
        warn(f"oversize={packing.oversize!r} lost {lost:,} of {packing.tokens + lost:,} tokens")


def _cut(item: Any, sample: int, start: int, stop: int) -> Any:
    item = unpadded(item, f"dataset[{sample}]") if isinstance(item, Mapping) else item
    tokens: Any = item.get("input_ids") if isinstance(item, Mapping) else item
    if array_size(tokens) is None:
        found = list(item) if isinstance(item, Mapping) else item
        raise InputError(f"dataset[{sample}] must be tokens, or a mapping with input_ids, not {shown(found)}")
    if start and len(tokens) < stop:
        raise InputError(f"dataset[{sample}] has {len(tokens):,} tokens, but its length was given as {stop:,} or more")
    if not start and len(tokens) <= stop:
        return item
    if not isinstance(item, Mapping):
        return item[start:stop]
    if "seq_lengths" in item:
        raise InputError(f"dataset[{sample}] has seq_lengths, so it is a packed row and cannot be cut")
    return {name: value[start:stop] if array_size(value) == len(tokens) else value for name, value in item.items()}
