"""Plots of many values, whose size does not grow with their number."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadmaster.reports.drawing.axes import GRID, Axis, frame, linear, logarithmic, stretched
from loadmaster.reports.drawing.bars import legend
from loadmaster.reports.drawing.markup import Content, Html, percent, tag

_BUCKETS = 48
_MOST_COLUMNS = 128
_HEADROOM = 1.06
# Lengths whose longest is this many times their median would crowd into the first buckets.
_LONG_TAIL = 16


def histogram(values: NDArray[Any], counts: NDArray[Any], x_title: str, y_title: str) -> Html:
    """How often each of some rising whole numbers occurs."""
    low, high = int(values[0]), int(values[-1]) + 1
    median = values[np.searchsorted(np.cumsum(counts), counts.sum() / 2)]
    edges: NDArray[Any]
    if low > 0 and high > _LONG_TAIL * median:
        x, edges = logarithmic(x_title, low, high), np.unique(np.round(np.geomspace(low, high, _BUCKETS + 1)))
    else:
        # Buckets of one whole width, or some would hold one more value than their neighbours.
        width = -(-high // _BUCKETS)
        edges = np.arange(0, high + width, width) + 0.5
        edges = np.r_[-0.5, edges] if low == 0 else edges
        x = linear(x_title, edges[0], edges[-1], whole=True)
    heights = np.histogram(values, edges, weights=counts)[0]
    y = linear(y_title, 0, heights.max() * _HEADROOM, whole=True)
    marks = stretched(_columns(x, y, edges, heights))
    return frame(x, y, marks, f"{y_title} by {x_title}, from {low:,} to {high - 1:,}", height_rem=11)


def profile(
    values: NDArray[Any],
    x_title: str,
    y_title: str,
    *,
    name: str,
    before: tuple[str, NDArray[Any] | float] | None = None,
    limit: tuple[str, float] | None = None,
) -> Content:
    """A column for each value, or for the largest of each run. `before` and `limit` are named lines across them."""
    count = len(values)
    starts = np.arange(min(count, _MOST_COLUMNS)) * count // min(count, _MOST_COLUMNS)
    edges, heights = np.r_[starts, count] - 0.5, np.maximum.reduceat(values, starts)
    earlier = np.maximum.reduceat(np.broadcast_to(before[1], count), starts) if before else np.zeros(1)
    if len(starts) < count:
        x_title += f" (a column is the largest of up to {-(-count // len(starts)):,})"
    x = linear(x_title, edges[0], edges[-1], whole=True)
    y = linear(y_title, 0, max(heights.max(), earlier.max(), limit[1] if limit else 0) * _HEADROOM)
    keys, paths, lines = [("fill0", name)], [_columns(x, y, edges, heights)], []
    if before:
        keys.append(("before", before[0]))
        steps = (f"V{_down(y, top)}H{_across(x, end)}" for top, end in zip(earlier, edges[1:], strict=True))
        line = f"M0 {_down(y, earlier[0])}{''.join(steps)}"
        paths += [tag("path", d=line, class_=kind) for kind in ("halo", "before")]
    if limit:
        keys.append(("bound", limit[0]))
        height = percent(1 - y.at(limit[1]))
        lines.append(tag("line", x1=0, x2="100%", y1=height, y2=height, class_="bound"))
    return [legend(keys), frame(x, y, [stretched(paths), lines], f"{y_title} by {x_title}", height_rem=11)]


def _columns(x: Axis, y: Axis, edges: NDArray[Any], heights: NDArray[Any]) -> Html:
    gap = 0.08 if len(heights) <= _BUCKETS + 1 else 0
    boxes = []
    for start, end, height in zip(map(x.at, edges[:-1]), map(x.at, edges[1:]), heights, strict=True):
        if height:
            left, right = (GRID * (start + (end - start) * share) for share in (gap, 1 - gap))
            # A rare value must still show.
            boxes.append(f"M{left:.1f} {GRID}V{min(_down(y, height), GRID - 6)}H{right:.1f}V{GRID}z")
    return tag("path", d="".join(boxes), class_="column")


def _across(x: Axis, value: float) -> int:
    return round(GRID * x.at(value))


def _down(y: Axis, value: float) -> int:
    return round(GRID * (1 - y.at(value)))
