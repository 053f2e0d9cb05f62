"""Runs of whole numbers as people type them: `384..512`, or `384-512`."""

import re

from loadmaster.errors import InputError
from loadmaster.units import parse_count, shown

SPAN = re.compile(r"\s*([0-9][0-9_,]*)\s*(?:\.\.|-)\s*([0-9][0-9_,]*)\s*")
_LARGEST = 2**62


def read_span(text: str, what: str) -> range | None:
    """The whole numbers in text such as `384..512`, or None if it is other text."""
    if not (ends := SPAN.fullmatch(text)):
        return None
    first, last = (parse_count(end, what, most=_LARGEST) for end in ends.groups())
    if last < first:
        raise InputError(f"{what} is {shown(text)}, which runs backwards: write {last}..{first}")
    return range(first, last + 1)
