"""Quantities as people write them (`15T`, `80 GiB`, `400Gbps`) and as loadmaster prints them.

Each parser takes the value and `what`, the words by which its message names the value.
"""

import contextlib
import math
import numbers
import operator
import re
import reprlib
from datetime import timedelta
from fractions import Fraction

from loadmaster import limits
from loadmaster.errors import InputError

GIB = 2**30

_LONGEST_QUANTITY = 100
_QUANTITY = re.compile(r"([-+]?[.,]?[0-9](?:[0-9_,.' ]*[0-9])?\.?)(e[-+]?[0-9]{1,3})? ?([^0-9.,]*)", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}([,' ])[0-9]{3}(\1[0-9]{3})*(\.[0-9]*)?")
_ONE_COMMA = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_UNGROUPED = re.compile(r"[-+]?([0-9]+(_[0-9]+)*)?(\.[0-9]*)?")
_SIZE_UNIT = re.compile(r"([kmgtp]?)(i?)(b|bytes?)?", re.IGNORECASE)
_RATE_UNIT = re.compile(r"([kmgtp]?)(i?)(b|bits?|bytes?) ?(ps|/s|/sec)", re.IGNORECASE)
_FLOPS_UNIT = re.compile(r"([gtp]?)flop(s|/s|s/s)", re.IGNORECASE)
_PREFIX_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4, "p": 5}
_COUNT_SUFFIXES = {"": 1, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_WATTS = {"w": 1, "kw": 1000}
_MONEY_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_SECONDS: dict[str, int | Fraction] = {
    "ms": Fraction(1, 1000),
    **dict.fromkeys(("s", "sec", "second"), 1),
    **dict.fromkeys(("min", "minute"), 60),
    **dict.fromkeys(("h", "hr", "hour"), 3_600),
    **dict.fromkeys(("d", "day"), 86_400),
    **dict.fromkeys(("w", "wk", "week"), 7 * 86_400),
    **dict.fromkeys(("mo", "month"), 30 * 86_400),
    **dict.fromkeys(("y", "yr", "year"), 365 * 86_400),
}
_AMOUNTS = (1e-6, 1e18)

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 60
_SHORT.maxlevel = 2


def shown(value: object) -> str:
    """A user's value as a message quotes it: on one line, and short however large the value is."""
    try:
        return " ".join(_SHORT.repr(value).splitlines())
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "a huge number"


def masked(name: str) -> str:
    """A name from a user's file, with `?` for each character that cannot be printed."""
    return name if name.isprintable() else "".join(character if character.isprintable() else "?" for character in name)


def parse_count(value: object, what: str, *, least: int = 1, most: int) -> int:
    """A whole number, from an integer, an integral float, or text such as `8_192`, `1e9` or `15T`.

    People write `8k` and `1M` for powers of two where a count is a size, as that of a row, a batch or a context is.
    So `k` is always refused, and `M` unless `most` shows the count to be a total, such as the tokens of a run.
    """
    if type(value) is int and least <= value <= most:
        return value
    amount, suffix = _split(value, what, "a whole number", whole=True)
    power = {"k": 1, "m": 2 * (most <= limits.SAMPLE_TOKENS)}.get(suffix.lower())
    if power and 0 < amount <= most:
        readings = " or ".join(str(round(amount * base**power)) for base in (1000, 1024))
        raise InputError(f"{what} is {shown(value)}, which could mean {readings}: write the number in full")
    scale = _COUNT_SUFFIXES.get(suffix.lower())
    if scale is None or (amount * scale).denominator != 1:
        raise _must_be(what, "a whole number", value)
    count = int(amount * scale)
    if not least <= count <= most:
        raise _must_be(what, f"at least {least:,}" if count < least else f"at most {most:,}", value)
    return count


def parse_number(value: object, what: str, *, least: float = -math.inf, most: float = math.inf) -> float:
    """A finite number from `least` to `most`, both included."""
    amount, unit = _split(value, what, "a finite number")
    if unit:
        raise _must_be(what, "a number with no unit", value)
    number = _to_float(amount, what, value)
    if not least <= number <= most:
        raise _must_be(what, f"at least {least:g}" if number < least else f"at most {most:g}", value)
    return number


def parse_bytes(value: object, what: str, *, binary: bool = False) -> int:
    """A size with its unit. `GB` is 10^9 bytes, or with `binary` 2^30, as makers of memory use it."""
    expected = "a size with its unit, such as 80GB or 80 GiB"
    amount, unit = _split(value, what, expected)
    parts = _SIZE_UNIT.fullmatch(unit)
    if not parts or not (parts[1] or parts[3]) or not 0 <= amount < 2**63:
        raise _must_be(what, expected, value)
    return round(amount * _scale(parts[1], binary=binary or bool(parts[2])))


def parse_rate(value: object, what: str) -> float:
    """Bytes a second, from `400Gbps`, `400 Gb/s`, `50GB/s` or `3.35TB/s`."""
    expected = "a rate with its unit, such as 400Gbps (bits) or 50GB/s (bytes)"
    amount, unit = _split(value, what, expected)
    parts = _RATE_UNIT.fullmatch(unit)
    if not parts or amount < 0:
        raise _must_be(what, expected, value)
    prefix, binary, of, per = parts.groups()
    # The case of the b is all that tells bits from bytes, and it says nothing in text typed all in one case.
    if len(of) == 1 and (per == "PS" or (unit.islower() and per != "ps")):
        raise InputError(f"{what} is {shown(value)}, which could be bits or bytes: write Gbps or GB/s")
    in_bytes = of == "B" or of.lower().startswith("byte")
    return _to_float(amount * _scale(prefix, binary=bool(binary)) / (1 if in_bytes else 8), what, value)


def parse_flops(value: object, what: str) -> float:
    """Floating-point operations a second, from `989 TFLOP/s` or `2.25PFLOPS`."""
    expected = "a speed with its unit, such as 989 TFLOP/s"
    amount, unit = _split(value, what, expected)
    parts = _FLOPS_UNIT.fullmatch(unit)
    if not parts or amount < 0:
        raise _must_be(what, expected, value)
    return _to_float(amount * _scale(parts[1], binary=False), what, value)


def parse_power(value: object, what: str) -> float:
    """Watts, from `700W` or `1.2 kW`."""
    expected = "a power with its unit, such as 700W"
    amount, unit = _split(value, what, expected)
    if unit.lower() not in _WATTS or amount < 0:
        raise _must_be(what, expected, value)
    return _to_float(amount * _WATTS[unit.lower()], what, value)


def parse_duration(value: object, what: str) -> float:
    """Seconds, from `14 days`, `36h`, `2 weeks` or a `timedelta`. A month is 30 days."""
    expected = "a time above zero with its unit, such as 14 days or 36h"
    amount, unit = _split(f"{value.total_seconds()} s" if isinstance(value, timedelta) else value, what, expected)
    # Only a longer unit has a plural: `ms` is milliseconds.
    scale = _SECONDS.get(unit.lower().removesuffix("s") if len(unit) > 2 else unit.lower())
    if scale is None or not _AMOUNTS[0] <= amount <= _AMOUNTS[1]:
        raise _must_be(what, expected, value)
    return float(amount * scale)


def parse_money(value: object, what: str) -> float:
    """An amount in the user's currency, from `250,000`, `$250k` or `1.5M`."""
    expected = "an amount above zero, such as 250000 or 1.5M"
    bare = value.strip(" $\u20ac\u00a3\u00a5") if isinstance(value, str) else value
    amount, suffix = _split(bare, what, expected, whole=True)
    scale = _MONEY_SUFFIXES.get(suffix.lower())
    if scale is None or not _AMOUNTS[0] <= amount <= _AMOUNTS[1]:
        raise _must_be(what, expected, value)
    return float(amount * scale)


def format_bytes(size: float) -> str:
    """`79.2 GiB`. Sizes stay in GiB, so that they compare at a glance, unless they would print as nothing."""
    for unit, scale, smallest in (("GiB", GIB, GIB / 10), ("MiB", 2**20, 2**20), ("KiB", 2**10, 2**10)):
        if abs(size) >= smallest:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:.0f} B" if size else "0.0 GiB"


def format_count(count: float) -> str:
    """Three significant digits: `70.6B`, `405B`, `15T`."""
    rounded = float(f"{count:.3g}")
    for suffix, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if abs(rounded) >= scale:
            return f"{rounded / scale:,g}{suffix}"
    return f"{rounded:g}"


def format_rate(bytes_per_s: float) -> str:
    """`450 GB/s`."""
    return f"{bytes_per_s / 1e9:,g} GB/s"


def format_money(amount: float) -> str:
    """`1,234.50`, or three significant digits of a small amount. It has no sign, since the currency is the user's."""
    return f"{amount:,.2f}" if amount >= 1 or not amount else f"{amount:#.3g}"


def format_energy(joules: float) -> str:
    """Three significant digits: `2.14 kWh`, `35 Wh`, `120 J`."""
    unit, scale = next((unit for unit in (("kWh", 3.6e6), ("Wh", 3.6e3)) if joules >= unit[1]), ("J", 1))
    return f"{float(f'{joules / scale:.3g}'):,g} {unit}"


def format_duration(seconds: float) -> str:
    """Three significant digits in the unit that reads best: `850 ms`, `12.3 s`, `4.5 h`, `54.2 days`."""
    units = (("days", 86_400, 2), ("h", 3_600, 2), ("min", 60, 2), ("s", 1, 1), ("ms", 1e-3, 1), ("us", 1e-6, 0))
    for unit, scale, fewest in units:
        amount = float(f"{seconds / scale:.3g}")
        if amount and abs(amount) >= fewest:
            return f"{amount:,g} {unit}"
    return "0 s"


def format_seconds(seconds: float) -> str:
    """As `format_duration`, but in seconds up to two hours, so that the times of one request compare at a glance."""
    return f"{seconds:,.0f} s" if 100 <= seconds < 7200 else format_duration(seconds)


def _split(value: object, what: str, expected: str, *, whole: bool = False) -> tuple[Fraction, str]:
    """The exact amount and the unit after it. Exact, so that `1.1B` is whole and 2^53 + 1 keeps its last digit."""
    if isinstance(value, str):
        parts = _QUANTITY.fullmatch(" ".join(value.split())) if len(value) <= _LONGEST_QUANTITY else None
        if parts:
            digits, exponent, unit = parts[1], parts[2] or "", parts[3]
            if _ONE_COMMA.fullmatch(digits) and (unit or not whole):
                raise InputError(
                    f"{what} is {shown(value)}, whose comma could mark thousands or decimals: "
                    f"write {digits.replace(',', '')} or {digits.replace(',', '.')}"
                )
            grouped = _GROUPED.fullmatch(digits)
            digits = digits.replace(grouped[1], "") if grouped else digits.replace(",", ".")
            if _UNGROUPED.fullmatch(digits):
                return Fraction(digits.replace("_", "") + exponent), unit
    elif type(value).__name__ not in ("bool", "bool_"):  # By name, to catch NumPy's without importing it.
        with contextlib.suppress(TypeError):
            return Fraction(operator.index(value)), ""  # type: ignore[arg-type]
        if isinstance(value, numbers.Real):
            with contextlib.suppress(ValueError, OverflowError):  # NaN and infinity.
                return Fraction(float(value)), ""
    raise _must_be(what, expected, value)


def _scale(prefix: str, *, binary: bool) -> int:
    return int((1024 if binary else 1000) ** _PREFIX_POWERS[prefix.lower()])


def _to_float(amount: Fraction, what: str, value: object) -> float:
    try:
        return float(amount)
    except OverflowError:
        raise _must_be(what, "a finite number", value) from None


def _must_be(what: str, expected: str, value: object) -> InputError:
    return InputError(f"{what} must be {expected}, not {shown(value)}")
