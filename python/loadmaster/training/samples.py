"""The lengths of a user's samples, as the training planner and its sampler take them."""

from typing import Any

import numpy as np

from loadmaster import limits
from loadmaster.batches.array_plan import Int32s, read_only
from loadmaster.batches.samples import refuse_oversize
from loadmaster.errors import InputError
from loadmaster.training.data import Cutting, HeldLengths, Samples


def read_samples(lengths: Int32s, policy: Cutting, seq_len: int) -> Samples:
    """`policy` is the user's `oversize`."""
    array = read_only(lengths)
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
        raise InputError(f"lengths has no sample{f' that fits a row of {seq_len:,}' if len(array) else ''}")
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
