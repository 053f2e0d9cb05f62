"""Ranges in a spec: `{from: 8, to: 64, step: 8}` and `{from: 1024, to: 65536, times: 2}`. Both ends are included."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from loadmaster.errors import InputError
from loadmaster.files import known_fields
from loadmaster.limits import SAMPLE_TOKENS
from loadmaster.sweeps import limits
from loadmaster.units import parse_count, parse_number, shown
from loadmaster.words import fold

_LARGEST = 2**62
_MEANT = {"start": "from", "min": "from", "stop": "to", "end": "to", "max": "to", "by": "step", "factor": "times"}
_ENDS = ("from", "to", "start", "stop", "min")
_SIZES = ("seq_len", "global_batch", "capacity", "context")
_KEYS = ("from", "to", "step", "times")


def is_range(value: object) -> bool:
    """Whether a value is meant as a range, though it may be a wrong one."""
    return isinstance(value, Mapping) and any(isinstance(key, str) and fold(key) in _ENDS for key in value)


def read_range(written: Any, what: str) -> Sequence[int] | Sequence[float]:
    """Its values, which are whole if its start and its step are."""
    for key in written:
        if isinstance(key, str) and (meant := _MEANT.get(fold(key))):
            raise InputError(f"{what} has an unknown key {shown(key)}: did you mean {meant!r}?")
    fields = known_fields(written, _KEYS, what)
    if "from" not in fields or "to" not in fields or ("step" in fields and "times" in fields):
        raise InputError(f"{what} needs from, to and at most one of step and times, not {shown(written)}")
    exact = {key: _exact(value, f"{what}.{key}") for key, value in fields.items()}
    first, last, step = exact["from"], exact["to"], exact.get("step", Fraction(1))
    if last < first:
        raise InputError(f"{what} runs backwards, from {fields['from']} to {fields['to']}: swap them")
    if "times" in exact:
        return _multiples(first, last, exact["times"], what)
    if step <= 0:
        raise InputError(f"{what}.step must be above zero, not {shown(fields['step'])}")
    if first.denominator == step.denominator == 1:
        return range(int(first), last // 1 + 1, int(step))
    if (last - first) // step >= limits.LISTED:
        raise InputError(
            f"{what} has too many values, since a range of fractions may have {limits.LISTED:,}: widen its step"
        )
    scale = first.denominator * step.denominator
    return [whole / scale for whole in range(int(first * scale), int(last * scale // 1) + 1, int(step * scale))]


def _exact(value: object, what: str) -> Fraction:
    """As it was typed, so that three steps of 0.1 reach 0.3."""
    if isinstance(value, str) and value.strip()[-1:].isalpha():  # Such as 15T.
        is_size = any(key in what for key in _SIZES)
        return Fraction(parse_count(value, what, least=0, most=SAMPLE_TOKENS if is_size else _LARGEST))
    number = parse_number(value, what, least=-_LARGEST, most=_LARGEST)
    return Fraction(value if isinstance(value, int) else repr(number))


def _multiples(first: Fraction, last: Fraction, factor: Fraction, what: str) -> list[int] | list[float]:
    if first <= 0 or factor < Fraction(101, 100):
        raise InputError(f"{what} multiplies, so it must start above zero, and times must be at least 1.01")
    if math.log(last) - math.log(first) >= limits.MULTIPLES * math.log(factor):
        raise InputError(f"{what} has too many values, since a range that multiplies may have {limits.MULTIPLES:,}")
    values = [first]
    while values[-1] * factor <= last:
        values.append(values[-1] * factor)
    return list(map(int, values)) if all(value.denominator == 1 for value in values) else list(map(float, values))
