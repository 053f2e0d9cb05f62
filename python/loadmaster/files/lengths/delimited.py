"""Lengths from plain text, CSV and TSV. Only the rows that are out of the ordinary are looked at one by one."""

import functools
import itertools
import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from loadmaster.errors import InputError
from loadmaster.files.blocks import BLOCK_BYTES, Block
from loadmaster.files.grids import Grid, read_grids
from loadmaster.files.lengths.cells import UNREAD, Column, MaskColumn
from loadmaster.files.lengths.layout import NO_DELIMITER, PADDING, find_layout
from loadmaster.files.lengths.tally import Tally
from loadmaster.files.tables import SUMMARY_LABEL, Header, is_data
from loadmaster.units import shown

_MOST_SUMMARY_ROWS = 8
_EXTRA_SPACES = re.compile(rb"(?m)^ +| +$| +(?= )")
_TO_LINES = bytes.maketrans(PADDING.encode(), b"\n" * len(PADDING))
_COMMA_IN_A_NUMBER = re.compile(rb",(?<=\d,)\d{3}\b")
_LEADING_ZERO = re.compile(rb"0(?<=[, ]0)\d\d\b")


def read_delimited(blocks: Iterator[Block], column: str | None, label: str) -> NDArray[np.int32]:
    """From a table, a number a line, or numbers on one line."""
    first = next(blocks)
    header, choice, is_one_line = find_layout(first, column, label)
    body = first.text.split(b"\n", header.line)[-1]
    blocks = itertools.chain([Block(body, header.line + 1, first.is_last)] if body else [], blocks)
    place = f"{label}, line "
    if is_one_line:
        header, blocks, place = header._replace(names=["length"]), _items(body, label), f"{label}, item "
    elif header.delimiter == " ":
        blocks = map(_single_spaced, blocks)
    columns = [
        (MaskColumn if name == choice.mask else Column)(name, header.names.index(name), header.delimiter)
        for name in choice.names
    ]
    tally = Tally(label, choice)
    for grid in read_grids(blocks, header.delimiter, label):
        values, rows = _read_grid(grid, header, columns, place)
        where, other = functools.partial(_where, place, grid, rows), functools.partial(_other, grid, header, rows)
        tally.add(dict(zip(choice.names, values, strict=True)), where, other)
    return tally.lengths()


def _other(grid: Grid, header: Header, rows: NDArray[np.intp], name: str) -> NDArray[np.int64] | None:
    """A cell that is no whole number comes out negative."""
    index, wanted = header.names.index(name), np.zeros(len(grid.starts), np.bool_)
    if not "".join(_cells(grid, header, rows[0])[index : index + 1])[:1].isdigit():  # Spares reading a column of text.
        return None
    wanted[rows] = True
    return Column("count", index, header.delimiter).read(grid, wanted)[rows]


def _read_grid(
    grid: Grid, header: Header, columns: list[Column], place: str
) -> tuple[list[NDArray[np.int64]], NDArray[np.intp]]:
    """Each column's values, and the rows that they come from."""
    kept = grid.filled_beyond(0)
    if grid.is_last:
        _drop_summary(grid, header, kept)
    ordinary = kept & ~grid.filled_beyond(len(header.names)) & (grid.characters[grid.starts] != ord("#"))
    values = [column.read(grid, ordinary) for column in columns]
    for numbers in values:
        ordinary &= numbers != UNREAD
    for row in np.flatnonzero(kept & ~ordinary).tolist():
        cells = _cells(grid, header, row)
        try:
            kept[row] = is_data(cells, header) or _is_heading(grid, row, cells, header, columns)
            for column, numbers in zip(columns, values, strict=True):
                numbers[row] = column.read_cell(cells) if kept[row] else 0
        except InputError as error:
            raise InputError(f"{place}{grid.line_at(grid.starts[row])}: {error}") from None
    rows = np.flatnonzero(kept)
    return [numbers[rows] for numbers in values], rows


def _cells(grid: Grid, header: Header, row: int) -> list[str]:
    if header.delimiter != NO_DELIMITER:
        return grid.cells(row)
    # pandas writes a missing value in a single column as "", which is a sample with no length and not a blank row.
    cell = grid.text[grid.starts[row] : grid.ends[row]].decode().strip(PADDING).strip()
    return [cell.strip('"').strip()] if cell else []


def _is_heading(grid: Grid, row: int, cells: list[str], header: Header, columns: list[Column]) -> bool:
    """Whether what looks like a comment is a sample whose text starts with `# `, as Markdown does."""
    starts_with_text = bool(header.names[0]) and all(column.index for column in columns)
    if not (starts_with_text and len(cells) == len(header.names) and cells[0].startswith("# ")):
        return False
    if grid.characters[grid.starts[row]] == ord('"'):
        return True
    if cells[1:] == header.names[1:] or not cells[columns[0].index][:1].isdigit():
        return False
    raise InputError(f"{shown(cells[0])} could start a comment or a sample: delete the line, or put quotes around it")


def _drop_summary(grid: Grid, header: Header, kept: NDArray[np.bool_]) -> None:
    for row in np.flatnonzero(kept)[: -_MOST_SUMMARY_ROWS - 1 : -1].tolist():
        first = next(filter(None, _cells(grid, header, row)), None)
        if first is None:
            continue
        if not SUMMARY_LABEL.fullmatch(first.rstrip(f'{PADDING}0123456789."') if len(header.names) == 1 else first):
            return
        kept[row] = False


def _items(line: bytes, label: str) -> Iterator[Block]:
    """A one-line list as a number a line, so that its items are numbered as lines are."""
    line = line.strip()
    has_other_separators = any(mark in line for mark in (b" ", b";", b"\t", b"|"))
    if doubtful := (_COMMA_IN_A_NUMBER.search(line) if has_other_separators else None) or _LEADING_ZERO.search(line):
        around = line[max(0, doubtful.start() - 8) : doubtful.end() + 8].decode(errors="ignore")
        raise InputError(f"{label}: {shown(around)} could have thousands or separate numbers: write one number a line")
    text, start, item = line.translate(_TO_LINES) + b"\n", 0, 1
    while start < len(text):
        end = text.find(b"\n", start + BLOCK_BYTES) + 1 or len(text)
        items = text[start:end].split()
        yield Block(b"\n".join([*items, b""]), item, is_last=end == len(text))
        start, item = end, item + len(items)


def _single_spaced(block: Block) -> Block:
    text = block.text
    is_padded = text.startswith(b" ") or b"  " in text or b"\n " in text
    return block._replace(text=_EXTRA_SPACES.sub(b"", text)) if is_padded else block


def _where(place: str, grid: Grid, rows: NDArray[np.intp], index: int) -> str:
    return f"{place}{grid.line_at(grid.starts[rows[index]])}"
