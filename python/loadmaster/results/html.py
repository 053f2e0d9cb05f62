"""A document as one web page that needs nothing else."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from loadmaster._core import __version__
from loadmaster.results import charts
from loadmaster.results.document import MOST_ROWS, Block, Document, Table, left_out
from loadmaster.units import masked

_LONGEST_UNBROKEN, _PHONE_CHARACTERS = 24, 38


def as_html(document: Document, command: Sequence[str]) -> str:
    """The whole page, with the command that made it, if one did. The same of each give the same bytes."""
    return str(_macros().page(document, document.version or __version__, command))


@cache
def _macros() -> Any:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else masked(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"markup": _markup, "percent": _percent}
    environment.globals |= {"MOST_ROWS": MOST_ROWS, "charts": charts, "left_out": left_out, "styled": _styled}
    return environment.get_template("page.html.j2").module


def _markup(block: Block | str | None) -> Markup:
    """Each kind of block has the macro of its name, except for those that share the macro of a plot."""
    if block is None:
        return Markup()
    drawn = charts.PLOTS[type(block)](block) if type(block) in charts.PLOTS else block
    markup: Markup = getattr(_macros(), type(drawn).__name__)(drawn)
    return markup


def _percent(share: float) -> str:
    """A length or a position, kept inside its box."""
    return f"{round(100 * min(max(float(share), 0), 1), 2):g}%"


def _styled(table: Table) -> tuple[Table, list[str | None], bool]:
    """What is shown of it, the class of each column, and whether its rows become cards on a phone."""
    own = Table(table.header, table.rows[:MOST_ROWS], table.left, table.chosen).filled()
    longest = [max(map(len, column)) for column in zip(*own.rows, strict=True)]
    classes = [
        ("text prose" if length > _LONGEST_UNBROKEN else "text") if at in own.left else None
        for at, length in enumerate(longest)
    ]
    widths = (max([length, *map(len, name.split())]) + 2 for name, length in zip(own.header, longest, strict=False))
    return own, classes, sum(widths) > _PHONE_CHARACTERS
