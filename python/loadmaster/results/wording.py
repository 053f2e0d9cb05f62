"""Figures in the words that several planners use."""

from loadmaster.units import GIB, format_duration, format_money


def counted(count: int, noun: str) -> str:
    """Such as `1 row`, `2,000 rows` and `2 batches`."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def gib(size: int | None) -> str:
    """A cell of a table in GiB, which is blank for nothing."""
    return f"{size / GIB:,.1f}" if size else ""


def capital(words: str) -> str:
    """`str.capitalize` would lower the rest, as in GPU."""
    return words[:1].upper() + words[1:]


def days_text(days: float) -> str:
    """In the unit that reads best."""
    return format_duration(days * 86_400)


def money_text(amount: float) -> str:
    """Without the cents of a large amount."""
    return f"{amount:,.0f}" if amount >= 100 else format_money(amount)


def between(low: str, high: str) -> str:
    """A range of two quantities, with their unit once if it is the same."""
    return f"{low.removesuffix(' ' + high.partition(' ')[2])} to {high}"
