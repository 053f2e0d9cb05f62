"""Points on two axes, such as a frontier."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from loadmaster.reports.drawing.axes import GRID, Axis, around, frame, stretched
from loadmaster.reports.drawing.bars import legend
from loadmaster.reports.drawing.markup import Content, Html, percent, tag

SHAPES = (
    "M-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0",
    "M-4-4h8v8h-8z",
    "M0-5.5l5.5 9.5h-11z",
    "M0-6l5 6l-5 6l-5-6z",
    "M0 5.5l5.5-9.5h-11z",
)
_FEW = 200
# The room of a character and of a line, as shares of a plot on a phone.
_CHARACTER, _LINE = 0.027, 0.065


class Point(NamedTuple):
    """`label` is printed beside it if there is room, and `detail` shows under the pointer."""

    x: float
    y: float
    detail: str
    label: str = ""
    chosen: bool = False


def scatter(
    series: Mapping[str, Sequence[Point]],
    x_title: str,
    y_title: str,
    *,
    lines: Sequence[Sequence[tuple[float, float]]] = (),
    cloud: Sequence[tuple[float, float]] = (),
    x_limit: tuple[str, float] | None = None,
    y_limit: tuple[str, float] | None = None,
) -> Content:
    """Each series has its own shape. Each of `lines` joins places, and `cloud` is drawn faintly behind."""
    points = [point for own in series.values() for point in own]
    places = [*((point.x, point.y) for point in points), *(place for line in lines for place in line), *cloud]
    x = around(x_title, [*(place[0] for place in places), *(x_limit or ())[1:]])
    y = around(y_title, [*(place[1] for place in places), *(y_limit or ())[1:]])

    def on_grid(place: tuple[float, float]) -> str:
        return f"{GRID * x.at(place[0]):.0f} {GRID * (1 - y.at(place[1])):.0f}"

    dots = "".join(f"M{place}h0" for place in dict.fromkeys(map(on_grid, cloud)))
    marks = [
        stretched(
            tag("path", d=dots, class_="cloud" if len(cloud) <= _FEW else "cloud dense") if cloud else None,
            (tag("path", d=f"M{'L'.join(map(on_grid, line))}", class_="join") for line in lines if line),
        )
    ]
    keys: list[tuple[str | Html, str]] = [
        (tag("svg", _shape(index), viewBox="-7 -7 14 14"), name) for index, name in enumerate(series)
    ]
    keys += [("cloud", "the others")] * bool(cloud)
    if x_limit:
        across = percent(x.at(x_limit[1]))
        marks.append(tag("line", x1=across, x2=across, y1=0, y2="100%", class_="bound"))
        keys.append(("bound upright", x_limit[0]))
    if y_limit:
        down = percent(1 - y.at(y_limit[1]))
        marks.append(tag("line", x1=0, x2="100%", y1=down, y2=down, class_="bound"))
        keys.append(("bound", y_limit[0]))
    for index, own in enumerate(series.values()):
        for point in own:
            ring = tag("circle", r=9, class_="ring") if point.chosen else None
            marks.append(tag("svg", tag("title", point.detail), ring, _shape(index), **_place(point, x, y)))
    plot = frame(x, y, [marks, _labels(points, x, y)], f"{y_title} against {x_title}", height_rem=18)
    return [legend(keys) if len(keys) > 1 else None, plot]


def _shape(index: int) -> Html:
    return tag("path", d=SHAPES[index % len(SHAPES)], class_=f"mark mark{index % len(SHAPES)}")


def _place(point: Point, x: Axis, y: Axis) -> dict[str, str]:
    return {"x": percent(x.at(point.x)), "y": percent(1 - y.at(point.y))}


def _labels(points: Sequence[Point], x: Axis, y: Axis) -> Iterator[Html]:
    """The chosen point's first, and then each that would cover no other label."""
    taken: list[tuple[float, float, float]] = []
    for point in sorted((point for point in points if point.label), key=lambda point: not point.chosen):
        across, height, width = x.at(point.x), y.at(point.y), _CHARACTER * (len(point.label) + 1.5)
        is_flipped = across + width > 1 and across > 0.5
        left = across - width * is_flipped
        if not any(abs(height - other) < _LINE and left < end and start < left + width for start, end, other in taken):
            taken.append((left, left + width, height))
            side = {"dx": "-9", "text_anchor": "end"} if is_flipped else {"dx": "9"}
            yield tag("text", point.label, dy=-12 if point.chosen else -8, **side, **_place(point, x, y))
