"""A heat map, as a table whose cells have their figures as well as their shades."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loadmaster.reports.drawing.markup import Html, tag
from loadmaster.reports.drawing.page import scrolling

_FAINTEST = 0.08


class Side(NamedTuple):
    """The rows or the columns."""

    title: str
    labels: Sequence[str]


def heat_map(rows: Side, columns: Side, values: NDArray[np.float64], words: Callable[[float], str], sign: int) -> Html:
    """Better is stronger: lower if `sign` is 1, and higher if it is -1. NaN is a cell with no value."""
    # Shades go by rank, so that one outlier does not leave all the others alike.
    ranked = np.unique(sign * values[~np.isnan(values)])

    def cell(value: float) -> Html:
        if np.isnan(value):
            return tag("td", "\N{EN DASH}")
        rank = int(np.searchsorted(ranked, sign * value))
        level = 1 - (1 - _FAINTEST) * rank / max(len(ranked) - 1, 1)
        return tag("td", words(value), style=f"--level:{level:.2f}", class_=None if rank else "best")

    head = [
        tag("tr", tag("th"), tag("th", columns.title, colspan=len(columns.labels), class_="text")),
        tag("tr", tag("th", rows.title), (tag("th", label, scope="col") for label in columns.labels)),
    ]
    body = (
        tag("tr", tag("th", label, scope="row"), map(cell, own)) for label, own in zip(rows.labels, values, strict=True)
    )
    return scrolling(tag("table", tag("thead", head if columns.title else head[1]), tag("tbody", body), class_="heat"))
