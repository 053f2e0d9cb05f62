"""Figures in the words that several planners use."""

from loadmaster.units import GIB


def counted(count: int, noun: str) -> str:
    """Such as `1 row`, `2,000 rows` and `2 batches`."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def gib(size: int | None) -> str:
    """A cell of a table in GiB, which is blank for nothing."""
    return f"{size / GIB:,.1f}" if size else ""


def capital(words: str) -> str:
    """`str.capitalize` would lower the rest, as in GPU."""
    return words[:1].upper() + words[1:]
