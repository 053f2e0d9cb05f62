"""What the first lines of a text file show: a table with a header, bare columns of numbers, or a one-line list."""

import csv
import re
from typing import NamedTuple

from loadmaster.errors import InputError
from loadmaster.files.lengths.names import KNOWN_NAMES, UNNAMED, Choice, choose, is_index, numbered, unnamed
from loadmaster.files.tables import LINES_SEARCHED_FOR_HEADER, Header, find_header, trimmed
from loadmaster.files.text import Block
from loadmaster.units import shown
from loadmaster.words import fold, squeeze

NO_DELIMITER = "\x1f"
"""Stands for the delimiter of a single column, in which a comma is part of a number."""
PADDING = ",;\t| "

_SEPARATORS = re.compile(r"[,;\t| ]+")
_NUMBER = r""""?[-+]?[\d.][\d._'\u2019\u00a0\u202f\u2009]*(?:[eE][-+]?\d+)?"?"""
_ONLY_NUMBERS = re.compile(rf"{_NUMBER}(?:[,;\t| ]+{_NUMBER})*")
_LIKE_A_VALUE = re.compile(r"""(?i)["']?([-+]?\.?\d\S*|nan|n/?a|null|none|-?inf|#\w+[/!?]\S*)["']?|"\"""")
_THOUSANDS = re.compile(r"\d[, ]0\d\d")  # No list has 024 for an item.
_PANDAS_DEFAULT_HEADER = re.compile(r'("")?[,;\t]"?0"?')
_CHARACTERS_LOOKED_AT = 10_000


class Layout(NamedTuple):
    """The data starts after `header.line`. A file with no header is given one."""

    header: Header
    choice: Choice
    is_one_line: bool = False


def find_layout(first: Block, column: str | None, label: str) -> Layout:
    """The layout of a file that starts with this block."""
    head = first.text.split(b"\n", LINES_SEARCHED_FOR_HEADER)
    lines = [line[:_CHARACTERS_LOOKED_AT].decode(errors="ignore") for line in head[:-1]]
    start = next((index for index, line in enumerate(lines) if _is_numbers(line)), len(lines))
    header, is_known = _header(lines, start, column)
    if len(header.names) > 1 and (is_known or _is_as_wide(lines[header.line :], header)):
        return Layout(header, choose(header.names, column, label))
    if is_known:
        choice = choose(header.names, column, label)
        names = {squeeze(name) for name in KNOWN_NAMES}
        # A title can be a column's name too.
        start = max([header.line, *(n for n, line in enumerate(lines[:start], 1) if squeeze(line) in names)])
    else:
        # A damaged first value must not pass for a title.
        start = next((n for n, line in enumerate(lines[:start]) if _LIKE_A_VALUE.fullmatch(line.strip())), start)
        if start == len(lines):
            raise InputError(
                f"{label} has no numbers and no column named length or input_ids: "
                f"it starts with {shown(next(filter(str.strip, lines), ''))}"
            )
        if start and squeeze(lines[start - 1]) and is_index(lines[start - 1]):
            raise InputError(f"{label} has only {shown(lines[start - 1])}, and no column named length or input_ids")
    rows = [line.strip(PADDING) for line in lines[start:] if _is_numbers(line)]
    single = Header(header.names if is_known else ["length"], start, NO_DELIMITER)
    if not rows or any(map(_is_one_number, rows)):
        return Layout(single, choice if is_known else unnamed(column, label))
    if len(rows) == 1 and first.is_last and not head[-1].strip() and not "".join(lines[start:]).count("#"):
        return Layout(single, UNNAMED if is_known else unnamed(column, label), is_one_line=True)
    return _bare_columns(next(line for line in lines[start:] if _is_numbers(line)), start, column, label)


def _header(lines: list[str], start: int, column: str | None) -> tuple[Header, bool]:
    """The likeliest header above the first line of numbers, and whether it has a name that is looked for."""
    wanted = [*KNOWN_NAMES, *([] if column is None else [column])]
    known = {spelling for name in wanted for spelling in (fold(name), squeeze(name))}
    header = find_header("\n".join(lines[:start]) + "\n", known)
    if not header.delimiter.isascii():
        header = header._replace(delimiter=",")
    if known.intersection(map(squeeze, header.names)) - {""}:
        return header, True
    # Columns apart by spaces, as numpy.savetxt writes them. A title has spaces too, so the data must be as wide.
    above = [number for number, line in enumerate(lines[:start], 1) if line.strip()]
    if above and start < len(lines):
        names = lines[above[-1] - 1].lstrip("# ").split()
        if len(names) == len(lines[start].split()) > 1 and known.intersection(map(squeeze, names)):
            return Header(names, above[-1], " "), True
    return header, False


def _is_as_wide(lines: list[str], header: Header) -> bool:
    """Whether the rows below have this header's columns, so that it is more than a title with a comma in it."""
    rows = [trimmed(row) for row in csv.reader(lines[:10], delimiter=header.delimiter, skipinitialspace=True)]
    return any(len(row) == len(header.names) and not _THOUSANDS.search(",".join(row)) for row in rows)


def _is_numbers(line: str) -> bool:
    return not _PANDAS_DEFAULT_HEADER.fullmatch(line) and bool(_ONLY_NUMBERS.fullmatch(line.strip(PADDING)))


def _is_one_number(row: str) -> bool:
    is_quoted_whole = row[0] == row[-1] == '"' and row.count('"') == 2
    parts = _SEPARATORS.split(row)
    return is_quoted_whole or len(parts) == 1 or (len(parts) == 2 and bool(_THOUSANDS.search(row)))


def _bare_columns(line: str, start: int, column: str | None, label: str) -> Layout:
    delimiter = next((mark for mark in "\t;|," if mark in line.strip(PADDING)), " ")
    width = len(line.split() if delimiter == " " else line.split(delimiter))
    if (index := numbered(column, width)) is None:
        raise InputError(
            f"{label}, line {start + 1}: {shown(line)} has {width} columns and no header to say which is the length: "
            "add one, such as length,count for a histogram, or give a column's number with --column (column= in Python)"
        )
    return Layout(Header(["length" if n == index else "" for n in range(width)], start, delimiter), UNNAMED)
