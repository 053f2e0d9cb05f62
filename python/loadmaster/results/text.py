"""Plain-text tables, and records that print the same in a terminal and in a notebook."""

import html
from collections.abc import Sequence

from loadmaster.record import Record


class Printable(Record, frozen=True):
    """A record whose `str` is a small report, which a notebook shows in place of its `repr`."""

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    # msgspec's own would have rich list every field of every part.
    __rich_repr__ = None  # type: ignore[assignment]


def headed(heading: str, lines: Sequence[str]) -> list[str]:
    """One paragraph of indented lines under a heading, or none if there are no lines."""
    return ["\n  ".join([f"{heading}:", *lines])] if lines else []


def table(rows: Sequence[Sequence[str]], *, left: Sequence[int] = (), indent: int = 0) -> str:
    """Aligns the columns: to the right, except those numbered in `left`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def line(row: Sequence[str]) -> str:
        cells = (cell.ljust(widths[i]) if i in left else cell.rjust(widths[i]) for i, cell in enumerate(row))
        return (" " * indent + "  ".join(cells)).rstrip()

    return "\n".join(map(line, rows))
