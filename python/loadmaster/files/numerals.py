"""Numbers in tables, where a point and a comma can each mark either decimals or thousands."""

import re
from collections.abc import Iterable

_SPACERS = "_' \u2019\u00a0\u202f\u2009"
_FULL_WIDTH = {code + 0xFEE0: code for code in b"0123456789.,+-"}  # As East Asian keyboards type them.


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
