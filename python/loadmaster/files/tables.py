"""CSV and TSV files as people and spreadsheets save them."""

import csv
import io
import itertools
import operator
import re
from collections.abc import Collection, Iterable, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from loadmaster.errors import InputError, naming
from loadmaster.files.rows import Row, Sheet
from loadmaster.files.text import file_label, read_text
from loadmaster.units import shown
from loadmaster.words import fold

MAX_LINES = 2**20
"""As many as a spreadsheet has."""
MAX_CELLS = 10_000_000

_DELIMITERS = ",;\t|"
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?[,;\t ]*\n', re.IGNORECASE)
LINES_SEARCHED_FOR_HEADER = 100
_SPREADSHEET_ERROR = re.compile(r"#([A-Z/0]+[!?]|N/A)")
SUMMARY_LABEL = re.compile(r"((grand )?totals?|sum|average):?", re.IGNORECASE)


class Table(NamedTuple):
    """The rows below the header, and the headers that are none of the columns asked for."""

    rows: tuple[Row, ...]
    other_columns: tuple[str, ...]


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
        raise _missing_columns(label, missing, others)
    if not index_of:
        raise InputError(f"{label} has no header with any of the columns {', '.join(columns)}")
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
    declared = _DECLARED_DELIMITER.match(text)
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
    if not cells or (is_comment and not _SPREADSHEET_ERROR.fullmatch(cells[0])) or cells == header.names:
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


def _missing_columns(label: str, missing: list[str], others: list[str]) -> InputError:
    message = f"{label} has no {'column' if len(missing) == 1 else 'columns'} {', '.join(map(repr, missing))}"
    by_folded = {fold(name): name for name in others}
    for column in missing:
        if close := get_close_matches(fold(column), by_folded, n=1):
            return InputError(f"{message}: is {shown(by_folded[close[0]])} meant to be {column!r}?")
    return InputError(message)
