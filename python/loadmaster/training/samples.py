"""The lengths of a user's samples, as the training planner and its sampler take them."""

from typing import Any, NamedTuple

import numpy as np

from loadmaster import limits
from loadmaster.batches.array_plan import Int32s, read_only
from loadmaster.batches.samples import refuse_oversize
from loadmaster.errors import InputError
from loadmaster.training.data import Cutting


class HeldLengths:
    """The lengths in the dataset's order, which a plan keeps for its sampler. They are not saved, nor compared."""

    def __init__(self, array: Int32s | None = None) -> None:
        self.array = array

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HeldLengths)

    def __hash__(self) -> int:
        return 0


class Samples(NamedTuple):
    """A dataset's lengths, and their histogram once those longer than a row have been cut."""

    held: HeldLengths
    oversize: Cutting
    lengths: tuple[int, ...]
    counts: tuple[int, ...]
    tokens_lost: int = 0

    @property
    def tokens(self) -> int:
        return sum(length * count for length, count in zip(self.lengths, self.counts, strict=True))


def read_samples(lengths: Int32s | None, oversize: Cutting | None, seq_len: int) -> Samples | None:
    """For a user's `lengths` and `oversize`."""
    if lengths is None:
        if oversize is not None:
            raise InputError("oversize says what becomes of long samples, so it goes with lengths")
        return None
    policy, array = oversize or "error", read_only(lengths)
    if policy == "error":
        remedy = "set oversize to 'drop', 'truncate' or 'split', or use longer rows"
        refuse_oversize(array, seq_len, f"a row of {seq_len:,}", remedy)
    long = array[array > seq_len].astype(np.int64)
    rests = long % seq_len if policy == "split" else long[:0]
    whole_rows = {"split": int((long // seq_len).sum()), "truncate": len(long)}.get(policy, 0)
    values, counts = _histogram(np.concatenate([array[array <= seq_len], rests[rests > 0]]) if len(long) else array)
    histogram = dict(zip(values.tolist(), counts.tolist(), strict=True))
    if whole_rows:
        histogram[seq_len] = histogram.get(seq_len, 0) + whole_rows
    if not histogram:
        raise InputError(f"lengths has no sample{f' that fits a row of {seq_len:,}' * bool(len(array))}")
    if (pieces := sum(histogram.values())) > limits.SAMPLES:
        raise InputError(f"splitting would cut the samples into {pieces:,} pieces: check the longest lengths")
    lost = int(long.sum()) - whole_rows * seq_len - int(rests.sum())
    return Samples(HeldLengths(array), policy, tuple(histogram), tuple(histogram.values()), lost)


def _histogram(lengths: Any) -> tuple[Any, Any]:
    if not len(lengths) or lengths.max() > len(lengths):  # A table would be larger than the samples.
        return np.unique(lengths, return_counts=True)
    counts = np.bincount(lengths)
    values = np.flatnonzero(counts)
    return values, counts[values]
