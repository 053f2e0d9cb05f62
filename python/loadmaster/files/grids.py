"""Where the rows and cells of a large table lie, found by NumPy and in agreement with the `csv` module."""

import csv
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from loadmaster.errors import InputError
from loadmaster.files.blocks import Block
from loadmaster.files.tables import trimmed

MAX_QUOTED_BYTES = 2**24

Offsets = NDArray[np.intp]

_NEWLINE, _QUOTE, _SPACE = b'\n" '


class Grid:
    """The whole rows at the start of a block. A quoted cell may leave the last row `unfinished`."""

    def __init__(self, block: Block, delimiter: str, label: str) -> None:
        self.text, self._first_line, self.is_last = block
        self.characters = np.frombuffer(self.text, np.uint8)
        self._delimiter, self._label = delimiter, label
        self._cell_ends = np.flatnonzero((self.characters == _NEWLINE) | (self.characters == ord(delimiter)))
        if b'"' in self.text:
            self._cell_ends = self._cell_ends[np.searchsorted(self._quotes(), self._cell_ends) % 2 == 0]
        self._last_cells = np.flatnonzero(self.characters[self._cell_ends] == _NEWLINE)
        self._first_cells = np.append(0, self._last_cells + 1)[:-1]
        self.ends = self._cell_ends[self._last_cells]
        bounds = np.append(0, self.ends + 1)
        self.starts = bounds[:-1]
        self.unfinished = self.text[bounds[-1] :]

    def spans(self, column: int) -> tuple[Offsets, Offsets]:
        """Where a column's cell starts and ends in each row. It is empty in a row that is too short."""
        ends = self._cell_ends[np.minimum(self._first_cells + column, self._last_cells)]
        if column == 0:
            return self.starts, ends
        return np.minimum(self._cell_ends[np.minimum(self._first_cells + column - 1, self._last_cells)] + 1, ends), ends

    def filled_beyond(self, width: int) -> NDArray[np.bool_]:
        """Which rows have more than delimiters after their first `width` cells."""
        start = self.spans(width)[0] if width else self.starts
        delimiters = np.maximum(self._last_cells - self._first_cells - width, 0)
        return np.asarray(self.ends - start > delimiters)

    def cells(self, row: int) -> list[str]:
        """One row as `read_table` has it."""
        text = self.text[self.starts[row] : self.ends[row]].decode()
        try:
            return trimmed(next(csv.reader([text], delimiter=self._delimiter, skipinitialspace=True)))
        except csv.Error:  # A cell is longer than the module allows, and its limit is not ours to change.
            ends = self._cell_ends[self._first_cells[row] : self._last_cells[row] + 1]
            starts = np.append(self.starts[row], ends[:-1] + 1)
            return trimmed([self.text[start:end].decode().strip(' "') for start, end in zip(starts, ends, strict=True)])

    def line_at(self, offset: int) -> int:
        """The line of the file that holds a character of this block."""
        return self._first_line + self.text.count(b"\n", 0, offset)

    def _quotes(self) -> Offsets:
        """The quotes that open and close cells, in turn. A doubled quote closes its cell and opens it again."""
        quotes = np.flatnonzero(self.characters == _QUOTE)
        neighbours = self.characters[np.concatenate((quotes[::2] - 1, quotes[1::2] + 1))]
        if np.isin(neighbours, (_NEWLINE, _QUOTE, ord(self._delimiter))).all():
            return quotes
        edges, kept = (_NEWLINE, ord(self._delimiter)), [-2, -2]
        for offset in quotes.tolist():
            if len(kept) % 2:
                runs_on = self.text[offset + 1] not in (*edges, _QUOTE, _SPACE)
                if runs_on and self.text.find(b"\n", kept[-1], offset) >= 0:
                    raise _never_closed(self._label, self.line_at(kept[-1]))
                kept.append(offset)
            elif offset == kept[-1] + 1 or self._before_spaces(offset) in edges:
                kept.append(offset)
        return np.array(kept[2:], np.intp)

    def _before_spaces(self, offset: int) -> int:
        while self.text[offset - 1] == _SPACE:
            offset -= 1
        return self.text[offset - 1]  # Before the first character comes the last, which is a newline.


def read_grids(blocks: Iterable[Block], delimiter: str, label: str) -> Iterator[Grid]:
    """A grid for each block, with every row whole."""
    unfinished, line, next_look = bytearray(), 0, 0
    for block in blocks:
        if unfinished:
            unfinished += block.text
            # Looking again only when it has doubled keeps the time linear in the length of a cell.
            if len(unfinished) < min(next_look, MAX_QUOTED_BYTES) and not block.is_last:
                continue
            block = Block(bytes(unfinished), line, block.is_last)
        grid = Grid(block, delimiter, label)
        if unfinished := bytearray(grid.unfinished):
            line, next_look = grid.line_at(len(grid.text) - len(unfinished)), 2 * len(unfinished)
            if grid.is_last:
                raise _never_closed(label, line)
            if len(unfinished) > MAX_QUOTED_BYTES:
                raise InputError(
                    f"{label}, line {line}: a quote is opened and not closed within {MAX_QUOTED_BYTES >> 20} MiB, "
                    "the most that a cell may hold"
                )
        if len(grid.starts):
            yield grid


def _never_closed(label: str, line: int) -> InputError:
    return InputError(f"{label}, line {line}: a quote is opened and never closed")
