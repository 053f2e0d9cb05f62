"""A document as plain text, and records that print the same in a terminal and in a notebook."""

import html
from collections.abc import Collection, Sequence

from loadmaster.record import Record
from loadmaster.results.document import Block, Bullets, Document, Finding, Folded, Section, Table, Terms
from loadmaster.units import masked

_LONGEST_ALIGNED = 32


class Printable(Record, frozen=True):
    """A record whose `str` is a small report, which a notebook shows in place of its `repr`."""

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    # msgspec's own would have rich list every field of every part.
    __rich_repr__ = None  # type: ignore[assignment]


def as_text(document: Document) -> str:
    """Its titles, its sections, and then any warnings and assumptions."""
    title = document.joint.join(map(masked, filter(None, (document.title, document.subtitle))))
    notes = {"Warnings:": document.warnings, "Assumed:": document.assumptions}
    closing = (Section("", lines, lead) for lead, lines in notes.items() if lines)
    return "\n\n".join(filter(None, (title, paragraphs(*document.sections, *closing))))


def paragraphs(*blocks: Block | str | None) -> str:
    """Each block that has text, with blank lines between."""
    return "\n\n".join(filter(None, ("\n".join(_lines(block)) for block in blocks)))


def _lines(block: Block | str | None) -> list[str]:
    match block:
        case str(text) | Finding(text=text):
            return [masked(text)]
        case Section(blocks=blocks, lead=lead):
            lines = [line for each in blocks for line in _lines(each)]
            return [masked(lead), *(f"  {line}" for line in lines)] if lead else lines
        case Folded(block=inner):
            return _lines(inner)
        case Bullets(lines=texts):
            return [*map(masked, texts)]
        case Terms(meanings=meanings):
            width = max((len(term) for term, _ in meanings if len(term) <= _LONGEST_ALIGNED), default=0)
            return [masked(f"{term:{width}}  {meaning}") for term, meaning in meanings]
        case Table(header=header, rows=rows, left=left, indent=indent):
            cells = [[*map(masked, row)] for row in (header, *rows) if row]
            return table(cells, left=left, indent=indent).splitlines()
    return []


def table(rows: Sequence[Sequence[str]], *, left: Collection[int] = (), indent: int = 0) -> str:
    """Aligns the columns: to the right, except those numbered in `left`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def line(row: Sequence[str]) -> str:
        cells = (cell.ljust(widths[i]) if i in left else cell.rjust(widths[i]) for i, cell in enumerate(row))
        return (" " * indent + "  ".join(cells)).rstrip()

    return "\n".join(map(line, rows))
