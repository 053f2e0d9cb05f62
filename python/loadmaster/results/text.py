"""A document as plain text, records that print the same in a terminal and in a notebook, and a bar of progress."""

import contextlib
import html
import re
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from loadmaster.errors import COMMAND
from loadmaster.record import Record
from loadmaster.results.document import (
    Block,
    Bullets,
    Document,
    Folded,
    NextStep,
    Section,
    ShellCommand,
    Table,
    Terms,
    section,
)
from loadmaster.units import masked

_SCREEN_LINES, _NARROWEST, _NARROWEST_PROSE, _LONGEST_ALIGNED = 25, 60, 24, 32
_BEFORE_A_UNIT = re.compile(r"(?<=\d) (?=(?:m?s|[KMGT]i?B|days)\b)")
_LOG_S, _MOST_COMMAND_LINES = 10.0, 3
_PAGE = NextStep("a web page", ["--report page.html"])


class Printable(Record, frozen=True):
    """A record whose `str` is a small report, which a notebook shows in place of its `repr`."""

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    # msgspec's own would have rich list every field of every part.
    __rich_repr__ = None  # type: ignore[assignment]


def terminal_width() -> int:
    """That of the terminal or of `COLUMNS`, and otherwise 80."""
    import shutil  # It loads three compressors.

    return max(shutil.get_terminal_size().columns, _NARROWEST)


def as_text(document: Document, *, verbose: bool = False) -> str:
    """One screen with the answer first, or all that a terminal can show."""
    titles = [*filter(None, (document.title, document.subtitle))]
    title = section("", *([", ".join(titles)] if len(", ".join(titles)) <= terminal_width() else titles))
    figures = Table((), [(label, *figure) for label, figure in document.figures.items() if figure], left=(0, 1, 2))
    head = paragraphs(title, section("", document.answer, section("", figures)))
    warnings, certainty = ([*filter(None, lines)] for lines in (document.warnings, document.certainty))
    if verbose:
        notes = {"Warnings": warnings, "How sure this is": certainty, "Assumed": document.other_assumptions()}
        closing = (section(heading, Bullets(lines)) for heading, lines in notes.items())
        return f"{head}\n\n{paragraphs(*document.sections, *closing)}"

    next_step = _next_step(document.next_step)
    # Tables give way first, down to their chosen rows, since a warning may mean that the plan is wrong.
    budgets = [(rows, len(warnings)) for rows in range(_SCREEN_LINES, 0, -1)]
    budgets += [(1, kept) for kept in range(min(len(warnings), _SCREEN_LINES) - 1, 0, -1)]
    for rows, kept in budgets:
        blocks = (_shortened(each, rows) if isinstance(each, Table) else each for each in document.brief)
        said = [f"Warning: {warning}" for warning in warnings[:kept]]
        said += [f"Further warnings: {len(warnings) - kept:,}."] * (kept < len(warnings))
        rest = paragraphs(section("", *blocks), section("", Bullets(said), " ".join(certainty[:2]), *next_step))
        if (text := f"{head}\n\n{rest}").count("\n") < _SCREEN_LINES:
            break
    return text


def _next_step(own: NextStep | None) -> list[Block | str]:
    """A command to paste, which repeats no step that was taken and names no file that is in use."""
    if not (typed := COMMAND.get()):
        step = f" Next, for {own.purpose}: {own.in_python}" if own and own.in_python else ""
        return [f".details() has the rest.{step}"]
    taken = {"-o" if word == "--output" else word for word in re.split("[ =]", " ".join(typed))}
    for purpose, words, _ in filter(None, (own, _PAGE)):
        is_whole = words[0] == typed[0]
        if is_whole or taken.isdisjoint(" ".join(words).split()):
            command = section("", ShellCommand(words if is_whole else [*typed, *words]))
            is_short = len(_lines(command, terminal_width() - 2)) <= _MOST_COMMAND_LINES
            if is_whole or (is_short and taken.isdisjoint(("...", "--"))):  # A private value, or the end of the flags.
                return [f"--verbose has the rest. Next, for {purpose}:", command]
            return [f"--verbose has the rest. Next, for {purpose}, add {' '.join(words)}"]
    return ["--verbose has the rest."]


def _shortened(table: Table, most_rows: int) -> Table:
    """With its first, chosen and last rows, and as many of its optional columns as fit."""
    if (count := len(table.rows)) > most_rows:
        ends = [*range(most_rows - 2), count - 1] if most_rows > 2 else []
        rows: list[Sequence[str]] = []
        for at in (kept := sorted({*ends, table.chosen or 0})):
            rows.append(table.rows[at])
            if at + 1 not in (*kept, count):
                rows.append(["...", *[""] * (len(table.rows[0]) - 1)])
        table = replace(table, rows=rows)
    table = table.filled()
    for name in table.optional:
        if sum(width + 2 for width in _widths(table)) - 2 > terminal_width():
            table = table.only([at for at, own in enumerate(table.header) if own != name])
    return table


def paragraphs(*blocks: Block | str | None) -> str:
    """Each block that has text, with blank lines between."""
    width = terminal_width()
    return "\n\n".join(filter(None, ("\n".join(_lines(block, width)) for block in blocks)))


def _lines(block: Block | str | None, width: int) -> list[str]:
    match block:
        case str(text):
            return _wrapped(text, width)
        case Section(heading=heading, blocks=blocks):
            # Blocks are indented under their heading, and a section that has none under what comes before it.
            lines = []
            for each in blocks:
                indent = "  " * bool(heading or (isinstance(each, Section) and not each.heading))
                lines += [indent + line for line in _lines(each, width - len(indent))]
            return [*_wrapped(f"{heading}:", width), *lines] if heading and lines else lines
        case Folded(block=inner):
            return _lines(inner, width)
        case Bullets(lines=texts):
            return [line for text in texts for line in _wrapped(text, width, 2)]
        case Terms(meanings=meanings):
            room = max((len(term) for term, _ in meanings if len(term) <= _LONGEST_ALIGNED), default=0)
            return [line for term, text in meanings for line in _wrapped(f"{term:{room}}  {text}", width, room + 2)]
        case ShellCommand(words=words):
            lines = [*words[:1]]
            for word in words[1:]:
                fits = len(f"{lines[-1]} {word} \\") <= width
                lines[-1:] = [f"{lines[-1]} {word}"] if fits else [f"{lines[-1]} \\", f"  {word}"]
            return [*map(masked, lines)]
        case Table(rows=rows) if rows:
            return _table_lines(block.filled(), width)
    return []


def _wrapped(text: str, width: int, indent: int = 0) -> list[str]:
    """Lines after the first have the indent. A figure stays with its unit."""
    joined = _BEFORE_A_UNIT.sub("\0", masked(text))
    lines = textwrap.wrap(joined, width, subsequent_indent=" " * indent, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]


def _widths(table: Table) -> list[int]:
    return [max(map(len, column)) for column in zip(*filter(None, (table.header, *table.rows)), strict=True)]


def _table_lines(table: Table, width: int) -> list[str]:
    """If it is too wide, a last column of text wraps, or else the last columns follow below."""
    widths = _widths(table)
    starts, last = [sum(widths[:at]) + 2 * at for at in range(len(widths) + 1)], len(widths) - 1
    wraps = last in table.left and starts[last] <= width - _NARROWEST_PROSE
    if starts[-1] - 2 > width and not wraps and last > 1:
        count = max(sum(start - 2 <= width for start in starts[1:]), 2)
        parts = (table.only(kept) for kept in (range(count), [0, *range(count, last + 1)]))
        return [line for part in parts for line in _table_lines(part, width)]
    lines = []
    for row in filter(None, (table.header, *table.rows)):
        cells = (cell.ljust(widths[i]) if i in table.left else cell.rjust(widths[i]) for i, cell in enumerate(row))
        line = masked("  ".join(cells).rstrip())
        lines += [line] if len(line) <= width else _wrapped(line, width, starts[last] if wraps else 2)
    return lines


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
