"""CSV and TSV files as people and spreadsheets save them. A point or a comma may mark decimals or thousands."""

import csv
import io
import itertools
import math
import operator
import re
from collections.abc import Collection, Iterable, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from loadmaster.errors import InputError, naming
from loadmaster.files.text import file_label, read_text
from loadmaster.units import parse_count, shown
from loadmaster.words import Choice, fold, parse_choice, parse_flag

MAX_LINES = 2**20
"""As many as a spreadsheet has."""
MAX_CELLS = 10_000_000
LINES_SEARCHED_FOR_HEADER = 100
SUMMARY_LABEL = re.compile(r"((grand )?totals?|sum|average):?", re.IGNORECASE)
# Not "none", which is a real answer in a column of choices.
EMPTY = frozenset(("", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "-", "--", "\u2013", "\u2014"))
_SPACERS = "_' \u2019\u00a0\u202f\u2009"
_FULL_WIDTH = {code + 0xFEE0: code for code in b"0123456789.,+-"}  # As East Asian keyboards type them.
_DELIMITERS = ",;\t|"


def _numeral(decimal_mark: str, thousands_mark: str) -> re.Pattern[str]:
    # Groups of two before the last are the Indian style: 1,28,000.
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{thousands_mark}{_SPACERS}][0-9]{{2,3}})*[{thousands_mark}{_SPACERS}][0-9]{{3}}"
    return re.compile(rf"([-+]?(?:{grouped}|[0-9]*))(?:[{decimal_mark}]([0-9]*))?([eE][-+]?[0-9]{{1,3}})?")


_NUMERALS = {".": _numeral(".", ","), ",": _numeral(",", ".")}


def readings(cell: str) -> dict[str, str]:
    """What `cell` says, in Python's spelling, under each decimal mark with which it is a number at all."""
    if not cell.isascii():
        cell = cell.translate(_FULL_WIDTH)
    found = {}
    for mark, numeral in _NUMERALS.items():
        parts = numeral.fullmatch(cell)
        if parts and (parts[1].strip("+-") or parts[2]):
            whole = re.sub(r"[^-0-9]", "", parts[1])
            found[mark] = whole + (f".{parts[2]}" if parts[2] else "") + (parts[3] or "")
    return found


def _without_unit(cell: str, column: str) -> str:
    unit = column.rpartition("_")[2] if "_" in column and not cell.endswith("%") else "%"
    # The 1 of `expert_1` is no unit.
    return cell[: -len(unit)].rstrip() if cell.lower().endswith(unit) and not unit[-1:].isdigit() else cell


class Sheet:
    """What the rows of one table share: its name, its columns, and what it shows of its decimal mark."""

    def __init__(self, label: str, index_of: dict[str, int], delimiter: str, rows: list[list[str]]) -> None:
        self.label, self.index_of = label, index_of
        self._delimiter, self._rows = delimiter, rows
        self._evidence: dict[str, tuple[set[str], bool]] = {}

    def decimal_mark(self, column: str) -> str | None:
        """The mark that the column shows, or else the other columns, or else the delimiter. None if in doubt."""
        marks = self._shown_by(column)[0] or {mark for other in self.index_of for mark in self._shown_by(other)[0]}
        if not marks and self._delimiter == ",":
            return "."
        return next(iter(marks)) if len(marks) == 1 else None

    def may_be_padded(self, column: str) -> bool:
        """Whether every number in the column ends in 000, as whole numbers printed to three decimals would."""
        return self._shown_by(column)[1]

    def _shown_by(self, column: str) -> tuple[set[str], bool]:
        """The decimal marks that some cell proves, as `0,5`, `12.25` and `1.000.000` do; and `may_be_padded`."""
        if column not in self._evidence:
            index = self.index_of[column]
            cells = {row[index] for row in self._rows if index < len(row)}
            numbers = {cell: found for cell in cells if (found := readings(_without_unit(cell, column)))}
            marks = {mark for found in numbers.values() if len(found) == 1 for mark in found}
            self._evidence[column] = marks, all(cell.endswith("000") for cell in numbers)
        return self._evidence[column]


class Row:
    """Each getter returns None for an empty cell or an absent column, and raises `InputError` for a wrong one."""

    __slots__ = ("_cells", "_says_where", "_sheet", "line")

    def __init__(self, sheet: Sheet, line: int, cells: list[str], *, says_where: bool = True) -> None:
        self._sheet, self.line, self._cells, self._says_where = sheet, line, cells, says_where

    @property
    def where(self) -> str:
        """Such as `runs.csv, line 7`."""
        return f"{self._sheet.label}, line {self.line}"

    def without_place(self) -> "Row":
        """The same row, with messages that leave it to the caller to say `where`."""
        return Row(self._sheet, self.line, self._cells, says_where=False)

    def text(self, column: str) -> str | None:
        """The cell without its padding."""
        index = self._sheet.index_of.get(column)
        if index is None or index >= len(self._cells):
            return None
        cell = self._cells[index]
        return None if cell.lower() in EMPTY else cell

    def count(self, column: str, *, least: int = 1, most: int = 2**63 - 1) -> int | None:
        """A whole number from `least` to `most`."""
        cell = self.text(column)
        if cell is None or cell.lower() == "none":
            return None
        if cell.isdecimal() and len(cell) < 20 and least <= (count := int(cell)) <= most:
            return count
        found = readings(cell)
        # 2.048 cannot be a count with a decimal point, so it is 2048 unless the file shows otherwise.
        is_open = len(set(found.values())) > 1 and self._sheet.decimal_mark(column) is None
        if is_open and not self._sheet.may_be_padded(column):
            found = {mark: numeral for mark, numeral in found.items() if "." not in numeral}
        return parse_count(self._settle(column, cell, found) or cell, self._what(column), least=least, most=most)

    def number(self, column: str, *, may_be_zero: bool = False) -> float | None:
        """A finite number above zero. `45%` is 0.45, and a cell may repeat its column's unit: `3 s` in `step_s`."""
        cell = self.text(column)
        if cell is None or cell.lower() == "none":
            return None
        numeral = self._settle(column, cell, readings(_without_unit(cell, column)))
        number = float(numeral or "nan") / (100 if cell.endswith("%") else 1)
        if not 0 <= number < math.inf or not (number or may_be_zero):
            least = "of zero or more" if may_be_zero else "above zero"
            raise InputError(f"{self._what(column)} must be a number {least}, not {shown(cell)}")
        return number

    def flag(self, column: str) -> bool | None:
        """True or false, also written as yes or no, or as 1 or 0."""
        cell = self.text(column)
        return None if cell is None or cell.lower() == "none" else parse_flag(cell, self._what(column))

    def choice(self, column: str, choices: Collection[Choice]) -> Choice | None:
        """One of `choices`, in any letter case and with any of space, hyphen and underscore."""
        cell = self.text(column)
        return None if cell is None else parse_choice(cell, self._what(column), choices)

    def _what(self, column: str) -> str:
        return f"{self.where}: {column}" if self._says_where else column

    def _settle(self, column: str, cell: str, found: dict[str, str]) -> str | None:
        """The one of a cell's readings that its file means, or None if it has none."""
        if len(set(found.values())) < 2:
            return next(iter(found.values()), None)
        mark = self._sheet.decimal_mark(column)
        if mark is None:
            fraction, whole = sorted(found.values(), key=lambda numeral: "." not in numeral)
            raise InputError(
                f"{self._what(column)} is {shown(cell)}, and the file does not show whether that mark is for "
                f"thousands or decimals: write {whole} or {fraction}0"
            )
        return found[mark]


class Table(NamedTuple):
    """The rows below the header, and the headers that are none of the columns asked for."""

    rows: tuple[Row, ...]
    other_columns: tuple[str, ...]

    def has(self, column: str) -> bool:
        """Whether the header has one of the columns asked for."""
        return column in self.rows[0]._sheet.index_of


class Header(NamedTuple):
    """The names of a table's columns, and the line that holds them."""

    names: list[str]
    line: int
    delimiter: str


def read_table(path: Path, *, columns: Collection[str], required: Collection[str], most_rows: int = 2**20) -> Table:
    """The table at `path`, which has at least one row and a header with every `required` column."""
    return parse_table(read_text(path), file_label(path), columns=columns, required=required, most_rows=most_rows)


def parse_table(
    text: str, label: str, *, columns: Collection[str], required: Collection[str], most_rows: int = 2**20
) -> Table:
    """`read_table`, for the text of the file that `label` names."""
    check_size(text, label)
    spellings = {fold(column): column for column in (*columns, *required)}
    header = find_header(text, spellings)
    index_of: dict[str, int] = {}
    others = []
    for index, name in enumerate(header.names):
        column = spellings.get(fold(name))
        if column in index_of:
            raise InputError(f"{label}, line {header.line}: the header has the column {column!r} twice")
        if column:
            index_of[column] = index
        elif name:
            others.append(name)
    if missing := [column for column in required if column not in index_of]:
        by_folded = {fold(name): name for name in others}
        close = [(name, column) for column in missing for name in get_close_matches(fold(column), by_folded, n=1)]
        hint = f": is {shown(by_folded[close[0][0]])} meant to be {close[0][1]!r}?" if close else ""
        raise InputError(f"{label} has no column{'s' if missing[1:] else ''} {', '.join(map(repr, missing))}{hint}")
    lines = dict(itertools.islice(_body(text, header, label), most_rows + 1))
    if len(lines) > most_rows:
        raise InputError(f"{label} may have at most {most_rows:,} rows")
    while lines and SUMMARY_LABEL.fullmatch(lines[next(reversed(lines))][0]):
        lines.popitem()
    if not lines:
        raise InputError(f"{label} has a header but no rows")
    sheet = Sheet(label, index_of, header.delimiter, list(lines.values()))
    return Table(tuple(Row(sheet, line, cells) for line, cells in lines.items()), tuple(others))


def check_size(text: str, label: str) -> None:
    """Refuses a table that would take gigabytes as Python's objects."""
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{label} has more than {MAX_LINES:,} lines, the most that loadmaster reads as a table")
    if max(map(text.count, _DELIMITERS)) > MAX_CELLS:
        raise InputError(f"{label} has more than {MAX_CELLS:,} cells, the most that loadmaster reads as a table")


def find_header(text: str, known: Collection[str]) -> Header:
    """The line and the delimiter that give the most known names. Knowing them is what beats `csv.Sniffer`."""
    declared = re.match(r'(?i)"?sep=(.)"?[,;\t ]*\n', text)
    delimiters = declared[1] if declared and declared[1] != '"' else _DELIMITERS
    best, best_score = Header([], 0, ","), (0, 0)
    for number, line in enumerate(itertools.islice(io.StringIO(text), LINES_SEARCHED_FOR_HEADER), start=1):
        for delimiter in delimiters:
            try:
                names = trimmed(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            except csv.Error:
                continue
            if names:
                names[0] = names[0].lstrip("# ")  # As numpy.savetxt writes a header.
            score = (len({fold(name) for name in names}.intersection(known)), len(names))
            if score > best_score:
                best, best_score = Header(names, number, delimiter), score
        if best_score[0] > len(known) / 2:
            break
    return best


def split_rows(
    lines: Iterable[str], header: Header, label: str, *, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each row below the header. `strict` refuses text after a closing quote."""
    # The reader takes a quote that is never closed to run to the end, so only then does it swallow a line after that.
    end = iter(["\n"])
    body = itertools.chain(itertools.islice(lines, header.line, None), end)
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=strict)
    line = header.line + 1
    try:
        for cells in reader:
            if operator.length_hint(end):
                yield line, cells
            elif cells:
                raise InputError(f"{label}, line {line}: a quote is opened and never closed")
            line = header.line + reader.line_num + 1
    except csv.Error:
        raise InputError(f"{label}, line {line}: a cell is too long, or its quote is never closed") from None


def _body(text: str, header: Header, label: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells, up to the last that is not empty, of each row of data."""
    for line, raw in split_rows((f"{line}\n" for line in text.split("\n")), header, label):
        cells = trimmed(raw)
        with naming(f"{label}, line {line}"):
            is_row = is_data(cells, header)
        if is_row:
            yield line, cells


def is_data(cells: list[str], header: Header) -> bool:
    """False for a blank row, a comment, and the header as joined files repeat it. A row too wide is an error."""
    is_comment = bool(cells) and cells[0].startswith("#") and (len(cells) == 1 or cells[0].startswith("# "))
    is_comment = is_comment and not re.fullmatch(r"#([A-Z/0]+[!?]|N/A)", cells[0])  # A spreadsheet's error.
    if not cells or is_comment or cells == header.names:
        return False
    if len(cells) > len(header.names):
        raise InputError(
            f"{len(cells)} cells under a header of {len(header.names)}: "
            f"put quotes around a value that contains {header.delimiter!r}"
        )
    return True


def trimmed(raw: list[str]) -> list[str]:
    """The cells without their padding, up to the last that is not empty."""
    cells = list(map(str.strip, raw))
    while cells and not cells[-1]:
        cells.pop()
    return cells
