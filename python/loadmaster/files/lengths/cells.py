"""The numbers in one column of a table: plain digits by NumPy, and any other spelling by the forgiving reader."""

import contextlib
import itertools
import re

import numpy as np
from numpy.typing import NDArray

from loadmaster import limits
from loadmaster.errors import InputError
from loadmaster.files.grids import Grid, Offsets
from loadmaster.files.lengths.layout import NO_DELIMITER, PADDING
from loadmaster.files.lengths.masks import mask_in_text
from loadmaster.files.lengths.names import expected, may_be_number, may_be_tokens, printable
from loadmaster.files.rows import Row, Sheet
from loadmaster.units import shown

UNREAD = -(2**62)
"""The value of a cell that is left for a closer look at its row."""

_MOST_DIGITS = 10
_CELLS_KEPT_AS_EVIDENCE = 200
_SPELLINGS_REMEMBERED = 2**20
_PADDING_BYTES = np.isin(np.arange(256), list(b' "'))
_INSIDE_A_LIST = b"0123456789-, \n"
_CUT_SHORT = re.compile(r"\[[^\]]*\.\.\.")


class Column:
    """Reads the cells under one name. Lengths repeat, so each unusual spelling is worked out only once."""

    def __init__(self, name: str, index: int, delimiter: str) -> None:
        self.name, self.index = name, index
        self._delimiter = delimiter
        self._takes_numbers, self._takes_tokens = may_be_number(name), may_be_tokens(name)
        self._value_of: dict[bytes, int] = {}
        self._evidence: list[list[str]] = []
        self._has_plain_digits = False
        self._sheet = self._sheet_with([])

    def read(self, grid: Grid, wanted: NDArray[np.bool_]) -> NDArray[np.int64]:
        """The value in each `wanted` row, or `UNREAD`."""
        starts, ends = grid.spans(self.index)
        values = _digits(grid.characters, starts, ends) if self._takes_numbers else np.full(len(starts), UNREAD)
        rest = np.flatnonzero((values == UNREAD) & wanted)
        self._has_plain_digits |= len(rest) < int(np.count_nonzero(wanted))
        for read in (_dressed_digits, _scientific):
            if len(rest) and self._takes_numbers:
                values[rest] = read(grid.characters, starts[rest], ends[rest])
                rest = rest[values[rest] == UNREAD]
        if len(rest):
            cells = list(map(grid.text.__getitem__, map(slice, starts[rest].tolist(), ends[rest].tolist())))
            values[rest] = self._spelled(cells)
        return values

    def read_cell(self, cells: list[str]) -> int:
        """The value in one row. A message about a wrong one lacks its place."""
        cell = cells[self.index] if self.index < len(cells) else ""
        if self._takes_tokens and (tokens := _tokens_in(cell.encode())) != UNREAD:
            return tokens
        if self._takes_tokens and _CUT_SHORT.match(cell):
            raise InputError(f"{printable(self.name)} was cut short when it was printed: save lengths, or Parquet")
        value = self._number(cell) if self._takes_numbers and not cell.startswith("[") else None
        if value is None:
            raise InputError(
                f"{printable(self.name)} must be {expected(self.name)}, not {shown(cell) if cell else 'empty'}"
            )
        return value

    def _spelled(self, cells: list[bytes]) -> list[int]:
        if not self._takes_numbers or (self._takes_tokens and b"[" in cells[0]):
            return list(map(_tokens_in, cells)) if self._takes_tokens else [UNREAD] * len(cells)
        if len(self._value_of) > _SPELLINGS_REMEMBERED:
            self._value_of.clear()
        new = {cell: self._unquoted(cell) for cell in dict.fromkeys(cells) if cell not in self._value_of}
        rows = [[text] for text in new.values()]
        self._sheet = self._sheet_with(rows)
        self._evidence += rows[: _CELLS_KEPT_AS_EVIDENCE - len(self._evidence)]
        for cell, text in new.items():
            with contextlib.suppress(InputError):
                if (value := self._number(text)) is not None:
                    self._value_of[cell] = value
        return list(map(self._value_of.get, cells, itertools.repeat(UNREAD)))

    def _unquoted(self, cell: bytes) -> str:
        return cell.decode().strip(PADDING if self._delimiter == NO_DELIMITER else None).strip('"').strip()

    def _sheet_with(self, rows: list[list[str]]) -> Sheet:
        """A sheet settles what `1.024` and `2,000` mean from its other cells, or else from its delimiter."""
        is_bare = self._delimiter == NO_DELIMITER and not self._has_plain_digits
        evidence = [*self._evidence, *rows, ["1" if self._has_plain_digits else ""]]
        return Sheet("", {printable(self.name): 0}, "," if is_bare else self._delimiter, evidence)

    def _number(self, cell: str) -> int | None:
        row = Row(self._sheet, 0, [cell])
        try:
            return row.count(printable(self.name), least=-limits.SAMPLE_TOKENS, most=limits.SAMPLE_TOKENS)
        except InputError as error:
            raise InputError(str(error).removeprefix(f"{row.where}: ")) from None


class MaskColumn(Column):
    """Reads attention masks."""

    def read(self, grid: Grid, wanted: NDArray[np.bool_]) -> NDArray[np.int64]:
        starts, ends = grid.spans(self.index)
        cells = map(grid.text.__getitem__, map(slice, starts.tolist(), ends.tolist()))
        return np.fromiter(map(mask_in_text, cells), np.int64, len(starts))

    def read_cell(self, cells: list[str]) -> int:
        return mask_in_text("".join(cells[self.index : self.index + 1]).encode())


def _digits(characters: NDArray[np.uint8], starts: Offsets, ends: Offsets) -> NDArray[np.int64]:
    """The cells that are digits and nothing else, read one decimal place at a time."""
    widths = ends - starts
    plain = (widths > 0) & (widths <= _MOST_DIGITS)
    values = np.zeros(len(starts), np.int64)
    for place in range(int(widths.max(initial=0, where=plain)), 0, -1):
        digits = (characters.take(ends - place, mode="clip") - np.uint8(ord("0"))) * (widths >= place)
        plain &= digits < 10
        values *= 10
        values += digits
    values[~plain] = UNREAD
    return values


def _dressed_digits(characters: NDArray[np.uint8], starts: Offsets, ends: Offsets) -> NDArray[np.int64]:
    """Digits inside what programs put around every number: spaces, quotes, and the `.0` of a float."""
    for _ in range(_MOST_DIGITS):
        leading = _PADDING_BYTES[characters[starts]] & (starts < ends)
        starts = starts + leading
        trailing = _PADDING_BYTES[characters[ends - 1]] & (starts < ends)
        ends = ends - trailing
        if not (leading.any() or trailing.any()):
            break
    is_float = (characters[ends - 1] == ord("0")) & (characters.take(ends - 2, mode="clip") == ord("."))
    return _digits(characters, starts, ends - 2 * is_float)


def _scientific(characters: NDArray[np.uint8], starts: Offsets, ends: Offsets) -> NDArray[np.int64]:
    """Whole numbers as `numpy.savetxt` writes them unless told otherwise: `5.120000000000000000e+02`."""
    fits = characters.take(starts + 1, mode="clip") == ord(".")
    for back, character in zip((4, 3, 2), b"e+0", strict=True):
        fits &= characters.take(ends - back, mode="clip") == character
    if not fits.any():
        return np.full(len(starts), UNREAD)
    lead, power = _digits(characters, starts, starts + 1), _digits(characters, ends - 1, ends)
    fits &= (lead >= 0) & (power >= 0) & (starts + 2 + power <= ends - 4)
    lead, power = lead * fits, power * fits
    point = starts + 2 + power
    rest = np.where(power > 0, _digits(characters, starts + 2, point), 0)
    not_zeros = np.cumsum(characters != ord("0"), dtype=np.int32)
    fits &= (rest >= 0) & (not_zeros.take(point - 1, mode="clip") == not_zeros.take(ends - 5, mode="clip"))
    return np.where(fits, lead * 10**power + rest, UNREAD)


def _tokens_in(cell: bytes) -> int:
    """How many ids a list holds, as Python prints it, `[1, 2]`, or NumPy, `[1 2]`."""
    cell = cell.strip(b' "')
    if cell.translate(None, _INSIDE_A_LIST) != b"[]" or not (cell.startswith(b"[") and cell.endswith(b"]")):
        return UNREAD
    inside = cell[1:-1].strip(b", \n")
    return inside.count(b",") + 1 if b"," in inside else len(inside.split())
