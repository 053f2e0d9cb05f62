"""A row of a table, with a typed getter for each kind of cell. A point or a comma may mark decimals or thousands."""

import math
import re
from collections.abc import Collection, Iterable

from loadmaster.errors import InputError
from loadmaster.units import parse_count, shown
from loadmaster.words import Choice, parse_choice, parse_flag

# Not "none", which is a real answer in a column of choices.
EMPTY = frozenset(("", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "-", "--", "\u2013", "\u2014"))
_LARGEST_COUNT = 2**63 - 1
_SPACERS = "_' \u2019\u00a0\u202f\u2009"
_FULL_WIDTH = {code + 0xFEE0: code for code in b"0123456789.,+-"}  # As East Asian keyboards type them.


class Sheet:
    """What the rows of one table share: its name, its columns, and what it shows of its decimal mark."""

    def __init__(self, label: str, index_of: dict[str, int], delimiter: str, cells: list[list[str]]) -> None:
        self.label = label
        self.index_of = index_of
        self._delimiter = delimiter
        self._cells = cells
        self._marks: dict[str, set[str]] = {}
        self._padded: dict[str, bool] = {}

    def decimal_mark(self, column: str) -> str | None:
        """The mark that the column shows, or else the other columns, or else the delimiter. None if in doubt."""
        marks = self._marks_in(column) or set().union(*map(self._marks_in, self.index_of))
        if not marks and self._delimiter == ",":
            return "."
        return next(iter(marks)) if len(marks) == 1 else None

    def may_be_padded(self, column: str) -> bool:
        """Whether every number in the column ends in 000, as whole numbers printed to three decimals would."""
        if column not in self._padded:
            index = self.index_of[column]
            cells = {row[index] for row in self._cells if index < len(row)}
            self._padded[column] = all(cell.endswith("000") or not readings(cell) for cell in cells)
        return self._padded[column]

    def _marks_in(self, column: str) -> set[str]:
        if column not in self._marks:
            index = self.index_of[column]
            self._marks[column] = decimal_marks(
                _without_unit(row[index], column) for row in self._cells if index < len(row)
            )
        return self._marks[column]


class Row:
    """Each getter returns None for an empty cell or an absent column, and raises `InputError` for a wrong one."""

    __slots__ = ("_cells", "_says_where", "_sheet", "line")

    def __init__(self, sheet: Sheet, line: int, cells: list[str], *, says_where: bool = True) -> None:
        self._sheet = sheet
        self._says_where = says_where
        self._cells = cells
        self.line = line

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

    def count(self, column: str, *, least: int = 1, most: int = _LARGEST_COUNT) -> int | None:
        """A whole number from `least` to `most`."""
        cell = self.text(column)
        if cell is None:
            return None
        if cell.isdecimal() and len(cell) < 20 and least <= (count := int(cell)) <= most:
            return count
        if cell.lower() == "none":
            return None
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
        if cell is None or cell.lower() == "none":
            return None
        return cell == "1" if cell in ("0", "1") else parse_flag(cell, self._what(column))

    def choice(self, column: str, choices: Collection[Choice]) -> Choice | None:
        """One of `choices`, in any letter case and with any of space, hyphen and underscore."""
        cell = self.text(column)
        if cell is None:
            return None
        for choice in choices:
            if choice == cell:
                return choice
        return parse_choice(cell, self._what(column), choices)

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


def _without_unit(cell: str, column: str) -> str:
    unit = column.rpartition("_")[2] if "_" in column and not cell.endswith("%") else "%"
    return cell[: -len(unit)].rstrip() if cell.lower().endswith(unit) else cell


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


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The decimal marks that some cell proves to be in use, as `0,5`, `12.25` and `1.000.000` do."""
    marks: set[str] = set()
    for cell in set(cells):
        if len(found := readings(cell)) == 1:
            marks.update(found)
    return marks
