"""A document as plain text, records that print the same in a terminal and in a notebook, and a bar of progress."""

import contextlib
import html
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from loadmaster.record import Record
from loadmaster.results.document import Block, Bullets, Document, Finding, Folded, Section, Table, Terms
from loadmaster.units import masked

_LONGEST_ALIGNED = 32
_LOG_S = 10.0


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


@contextlib.contextmanager
def progress(
    total: int | None, unit: str, *, done: int = 0, is_shown: bool | None, after_s: float = 0
) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal. Anywhere else, such as in a log, a line now and then."""
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    is_shown = sys.stderr is not None and (is_terminal if is_shown is None else is_shown)
    bar, starts_at = None, time.monotonic() + (after_s if is_terminal else _LOG_S)
    quietly = contextlib.suppress(OSError)  # A closed terminal or a full log is no reason to stop.

    def advance(amount: int) -> None:
        nonlocal bar, done
        with quietly:
            if bar is None and is_shown and time.monotonic() >= starts_at:
                bar = _bar(total, unit, done, is_terminal)
            done += amount
            if bar is not None:
                bar.update(amount)

    if done and is_shown:
        with quietly:
            print(f"Going on from {done:,} of {total:,} {unit}s.", file=sys.stderr)
    try:
        yield advance
    finally:
        if bar is not None:
            with quietly:
                bar.close()


class Meter:
    """The bar, on a terminal, of a call that the core has been at for a second. Only the core makes one."""

    def __init__(self) -> None:
        self._bar = _bar(None, "step", 0, True) if sys.stderr is not None and sys.stderr.isatty() else None

    def show(self, done: int, expected: int) -> None:
        """Work that cannot say how much is left shows its time alone."""
        if self._bar is not None:
            self._bar.total, self._bar.bar_format = expected or None, None if expected else "Searching: {elapsed}"
            with contextlib.suppress(OSError):
                self._bar.update(done - self._bar.n)

    def close(self) -> None:
        """Clears its line."""
        if self._bar is not None:
            with contextlib.suppress(OSError):
                self._bar.close()


def _bar(total: int | None, unit: str, done: int, is_terminal: bool) -> Any:
    import threading

    from tqdm import tqdm  # It takes 40 ms, so short work in a script goes without.

    # No monitor thread, which would outlive the work, and no lock between processes, which may start another.
    bar: Any = type("Bar", (tqdm,), {"monitor_interval": 0})
    bar.set_lock(threading.RLock())
    line = "{n:,} of {total:,} {unit}s, {remaining} left\n" if total else "{n:,} {unit}s\n"
    form = {"unit_scale": unit == "byte"} if is_terminal else {"mininterval": _LOG_S, "bar_format": line}
    return bar(total=total, initial=done, unit=unit, leave=False, miniters=0, **form)
