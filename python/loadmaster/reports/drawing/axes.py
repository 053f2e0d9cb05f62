"""Axes, and the frame of a plot.

Marks are placed in percentages and labels are ordinary text, so a plot takes any width and its text keeps its size.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from loadmaster.reports.drawing.markup import Content, Html, percent, tag
from loadmaster.units import format_count

GRID = 1000
"""The width and the height of what `stretched` holds."""
_MOST_STEPS = 5
_LOG_RATIO = 8
_MARGIN = 0.06


class Axis(NamedTuple):
    """A range, with the values that are labelled."""

    title: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    is_log: bool = False

    def at(self, value: float) -> float:
        """From 0 at the low end to 1 at the high end."""
        if self.is_log:
            return (math.log(value) - math.log(self.low)) / (math.log(self.high) - math.log(self.low))
        return (value - self.low) / (self.high - self.low)


def linear(title: str, low: float, high: float, *, whole: bool = False) -> Axis:
    """Exactly this range, with round ticks. `whole` is for counts."""
    high = high if high > low else low + 1
    power = 10.0 ** math.floor(math.log10((high - low) / _MOST_STEPS))
    step = max(next(power * times for times in (1, 2, 5, 10, 20) if (high - low) / power / times <= _MOST_STEPS), whole)
    ticks = [step * index for index in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]
    return Axis(title, low, high, _labelled(ticks))


def logarithmic(title: str, low: float, high: float) -> Axis:
    """Exactly this range, with ticks at powers of ten, and between them if it is short."""
    powers = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1)
    for leading in ((1, 2, 5), (1, 3), (1,)):
        ticks = [tick for power in powers for digit in leading if low <= (tick := digit * 10.0**power) <= high]
        if len(ticks) <= _MOST_STEPS + 1:
            break
    kept = ticks[:: max(math.ceil(len(ticks) / (_MOST_STEPS + 1)), 1)]
    return Axis(f"{title} (log scale)", low, high, _labelled(kept), is_log=True)


def around(title: str, values: Iterable[float]) -> Axis:
    """An axis with room around the values. It is logarithmic if they are far apart."""
    ordered = sorted(values)
    low, high = ordered[0], ordered[-1]
    if low > 0 and high > _LOG_RATIO * low:
        room = (high / low) ** _MARGIN
        return logarithmic(title, low / room, high * room)
    # Values that differ only by rounding get a range that ticks can tell apart.
    room = (high - low) * _MARGIN if high - low > abs(high) * 1e-4 else abs(high) * 0.01 or 1
    return linear(title, max(low - room, 0) if low >= 0 else low - room, high + room)


def frame(x: Axis, y: Axis, marks: Content, description: str, *, height_rem: float = 15, rules: bool = True) -> Html:
    """The marks between their axes. `description` is for those who cannot see them."""
    heights = [percent(1 - y.at(value)) for value, _ in y.ticks]
    lines = (tag("line", x1=0, x2="100%", y1=height, y2=height, class_="rule") for height in heights if rules)
    left = (tag("span", text, style=f"top:{height}") for height, (_, text) in zip(heights, y.ticks, strict=True))
    below = (tag("span", text, style=f"left:{percent(x.at(value))}") for value, text in x.ticks)
    gutter = max((len(text) for _, text in y.ticks), default=0) + 1.5
    return tag(
        "figure",
        tag("div", y.title, class_="y-title"),
        tag("div", left, class_="y-ticks"),
        tag("svg", lines, marks, role="img", aria_label=description, style=f"height:{height_rem:g}rem"),
        tag("div", below, class_="x-ticks"),
        tag("div", x.title, class_="x-title"),
        class_="plot",
        style=f"--gutter:{gutter:g}ch",
    )


def stretched(*paths: Content) -> Html:
    """Paths on a square of side `GRID`, stretched over the plot."""
    return tag("svg", paths, viewBox=f"0 0 {GRID} {GRID}", preserveAspectRatio="none")


def _labelled(ticks: Sequence[float]) -> list[tuple[float, str]]:
    """In the shortest form that tells them apart."""
    is_large = any(abs(tick) >= 10_000 for tick in ticks)
    labels = [format_count(tick) if is_large else f"{tick:,.6g}" for tick in ticks]
    if any(a == b for a, b in itertools.pairwise(labels)):
        labels = [f"{tick:,.9g}" for tick in ticks]
    return list(zip(ticks, labels, strict=True))
