"""What every checkpoint must satisfy, so that no sum or product of its figures overflows in Rust."""

from collections.abc import Mapping

from loadmaster.models.limits import wrong

MAX_SIZE = 2**24 - 1
"""Widths, vocabularies, and the elements that a layer caches for a token."""
MAX_CONTEXT = 2**31
MAX_STATE_BYTES = 2**40
MAX_TOTAL_EXPERTS = 1_000_000
"""A usage profile has a row for each, and must fit in a table."""
MAX_FILES = 10_000


def check_wholes(record: object, limits: Mapping[str, int]) -> None:
    """Raises InputError for the first named field of `record` that is not a whole number from 0 to its limit."""
    for field, most in limits.items():
        check_whole(field, getattr(record, field), most)


def check_whole(field: str, value: object, most: int, *, least: int = 0) -> None:
    """Raises InputError unless `value` is a whole number from `least` to `most`."""
    if type(value) is not int or not least <= value <= most:
        raise wrong(field, value, f"a whole number from {least} to {most:,}")


def check_pairs(field: str, pairs: object, most: int) -> None:
    """Raises InputError unless `pairs` is a tuple of pairs of whole numbers from 0 to `most`."""
    if not isinstance(pairs, tuple) or not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise wrong(field, pairs, "a list of pairs of whole numbers")
    for pair in pairs:
        for value in pair:
            check_whole(field, value, most)


def check_choice(field: str, value: object, choices: tuple[str, ...]) -> None:
    """Raises InputError unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise wrong(field, value, f"one of {', '.join(choices)}")


def check_text(field: str, value: object) -> None:
    """Raises InputError unless `value` is text that a file and a command line can hold."""
    if not isinstance(value, str) or "\0" in value or value.encode(errors="replace").decode() != value:
        raise wrong(field, value, "text that UTF-8 can hold")
