"""The points that no other beats on every count."""

import bisect

import numpy as np
from numpy.typing import NDArray


def undominated(scores: NDArray[np.float64]) -> NDArray[np.bool_]:
    """For each row of `scores`, whether no other is as low in every column and lower in one. Equal rows all stay."""
    if not len(scores):
        return np.zeros(0, np.bool_)
    # In this order, a row can be beaten only by one before it.
    distinct, index_of = np.unique(scores, axis=0, return_inverse=True)
    kept = np.zeros(len(distinct), np.bool_)
    if scores.shape[1] <= 2:
        last = distinct[:, -1]
        kept[0], kept[1:] = True, last[1:] < np.minimum.accumulate(last)[:-1]
    elif scores.shape[1] == 3:
        kept[:] = _below_the_stairs(distinct[:, 1].tolist(), distinct[:, 2].tolist())
    else:
        left = np.arange(len(distinct))
        while len(left):
            kept[left[0]] = True
            left = left[(distinct[left, 1:] < distinct[left[0], 1:]).any(axis=1)]
    return kept[index_of.ravel()]


def _below_the_stairs(xs: list[float], ys: list[float]) -> list[bool]:
    """Whether no earlier pair is as low in both. The best so far form stairs, with x rising and y falling."""
    stair_xs: list[float] = []
    stair_ys: list[float] = []
    kept = []
    for x, y in zip(xs, ys, strict=True):
        start = stop = bisect.bisect_right(stair_xs, x)
        kept.append(not start or y < stair_ys[start - 1])
        if kept[-1]:
            while stop < len(stair_ys) and stair_ys[stop] >= y:
                stop += 1
            stair_xs[start:stop], stair_ys[start:stop] = [x], [y]
    return kept
