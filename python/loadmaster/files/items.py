"""The items of whatever collection a user gave, which may have no end."""

import itertools
from typing import Any

from loadmaster.errors import InputError


def items_of(values: Any, what: str, *, most: int) -> list[Any] | None:
    """None for text or any other single value, such as an array with no axes."""
    if isinstance(values, str | bytes):
        return None
    try:
        remaining = iter(values)
    except TypeError:
        return None
    if len(items := list(itertools.islice(remaining, most + 1))) > most:
        raise InputError(f"{what} may have at most {most:,} items")
    return items


def one_or_more(values: object, what: str, *, most: int) -> list[Any]:
    """A single value counts as a list of one."""
    items = items_of(values, what, most=most)
    return [values] if items is None else items
