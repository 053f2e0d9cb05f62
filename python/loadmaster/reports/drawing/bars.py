"""Horizontal bars. Each has its figure in words, and each part a texture as well as a colour."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from loadmaster.reports.drawing.markup import Content, Html, percent, tag
from loadmaster.reports.drawing.page import MOST_ROWS, partial

FILLS = 10
"""How many the style sheet has."""


class Bar(NamedTuple):
    """One figure among others of its kind."""

    label: str
    value: float
    text: str
    plain: bool = False
    """Whether it is there for comparison, and so is drawn faintly."""
    span: tuple[float, float] | None = None
    """Its likely range."""


class Stack(NamedTuple):
    """Parts that add up, perhaps against a limit."""

    label: str
    parts: Sequence[float]
    text: str
    limit: float | None = None


def bars(rows: Sequence[Bar]) -> Content:
    """On one scale, from zero."""
    kept = rows[:MOST_ROWS]
    full = max((max(row.value, *row.span or (0,)) for row in kept), default=0) or 1

    def marks(row: Bar) -> Iterable[Html]:
        yield tag("i", class_="plain" if row.plain else "fill0", style=f"width:{percent(row.value / full)}")
        if row.span:
            low, high = row.span
            yield tag("b", class_="span", style=f"left:{percent(low / full)};width:{percent((high - low) / full)}")

    lines = (_row(row.label, marks(row), row.text) for row in kept)
    return [tag("div", lines, class_="bars"), partial(len(kept), len(rows), "bars")]


def stacks(names: Sequence[str], rows: Sequence[Stack], *, limit: str = "", own_scales: bool = False) -> Content:
    """Parts with these `names`, on one scale unless `own_scales`. `limit` is what the legend calls the limits."""
    kept = rows[:MOST_ROWS]
    extents = [max(sum(row.parts), row.limit or 0) or 1 for row in kept]

    def marks(row: Stack, full: float) -> Iterable[Html]:
        for index, (name, part) in enumerate(zip(names, row.parts, strict=True)):
            if part:
                yield tag("i", class_=fill(index), style=f"width:{percent(part / full)}", title=name)
        if row.limit:
            yield tag("b", class_="limit", style=f"left:{percent(row.limit / full)}")

    keys = [(fill(index), name) for index, name in enumerate(names) if any(row.parts[index] for row in kept)]
    keys += [("limit", limit)] * any(row.limit for row in kept)
    lines = (
        _row(row.label, marks(row, extent if own_scales else max(extents)), row.text)
        for row, extent in zip(kept, extents, strict=True)
    )
    return [legend(keys), tag("div", lines, class_="bars"), partial(len(kept), len(rows), "bars")]


def fill(index: int) -> str:
    """The class of a colour with its texture."""
    return f"fill{index % FILLS}"


def legend(keys: Iterable[tuple[str | Html, str]]) -> Html:
    """Each swatch, as a class or drawn, with its meaning."""
    items = (tag("li", tag("i", class_=key) if isinstance(key, str) else key, meaning) for key, meaning in keys)
    return tag("ul", items, class_="legend")


def _row(label: str, marks: Content, text: str) -> Html:
    track = tag("span", marks, class_="track", aria_hidden="true")
    return tag("div", tag("span", label, class_="label"), track, tag("span", text, class_="value"))
