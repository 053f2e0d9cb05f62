"""Throws extreme and malformed values at a function. Only our own errors may come out, each in one line."""

import copy
import math
import random
import re
import warnings
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np

import loadmaster as lm

_PAIRS = 40


def odd_values():
    """New ones each time, since a call may use up or change what it is given."""
    loop = []
    loop.append(loop)
    return [
        *(0, -1, 1, True, 1.5, -0.0, 5e-324, 1e308, math.nan, math.inf, -math.inf, 1j),
        *(2**31, 2**63, -(2**63) - 1, 2**64, 10**400, 10**5000, Decimal("nan"), Fraction(1, 3)),
        *("", " ", "x", "\0", "\ud800", "a\nb", "9" * 5000, "1e999", "-1", "nan", "\u0663", "~nobody-at-all", b"8"),
        *(None, object(), int, Path(), Path("missing", "file.json"), iter([1]), range(2**62), {1}, loop),
        *([], [[]], [None], ["x"], [-1], [math.nan], [10**400], [[1], [1, 2]], (1, 1), {}, {1: 2}, {"x": None}),
        *(np.array(3), np.ones(2), np.ones((2, 2), int), np.array([]), np.array(["x"]), np.array([2**64 - 1], "u8")),
        *(np.float32("nan"), np.int8(-128), np.ma.masked_array([1, 2], [0, 1]), np.broadcast_to(1, 2**40)),
    ]


def check_arguments(call, needed, optional=()):
    """`call(**needed)` works. Each argument takes every odd value in turn, and then seeded pairs of them do."""
    call(**needed)
    names, count, draw = [*needed, *optional], len(odd_values()), random.Random(0)
    cases = [{name: index} for name in names for index in range(count)]
    if len(names) > 1:
        cases += [{name: draw.randrange(count) for name in draw.sample(names, 2)} for _ in range(_PAIRS)]
    faults = []
    for case in cases:
        values = odd_values()
        if fault := _fault(call, **needed | {name: values[index] for name, index in case.items()}):
            faults.append(f"odd values {case}: {fault}")
    assert not faults, "\n".join(faults)


def check_document(read, document, *, cases=400):
    """`read(document)` works. A seeded choice of its values, at any depth, is replaced by an odd one or removed."""
    read(document)
    draw, faults = random.Random(0), []
    for _ in range(cases):
        inner = changed = copy.deepcopy(document)
        path, values = [], odd_values()
        while isinstance(inner, dict | list) and inner and (not path or draw.random() < 0.85):
            outer = inner
            path.append(draw.choice(list(outer) if isinstance(outer, dict) else range(len(outer))))
            inner = outer[path[-1]]
        if (index := draw.randrange(-5, len(values))) < 0:
            del outer[path[-1]]
        else:
            outer[path[-1]] = values[index]
        if fault := _fault(read, changed):
            faults.append(f"odd value {index} at {path}: {fault}")
    assert not faults, "\n".join(faults)


def _fault(call, /, *arguments, **options):
    """What is wrong with how the call ends, if anything. A result must also print."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", lm.LoadmasterWarning)
            result = call(*arguments, **options)
            text = f"{result!s} {result!r}"
    except lm.LoadmasterError as error:
        message = str(error)
        return None if len(message.splitlines()) == 1 and len(message) < 2000 else f"a long message: {message:.200}"
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # A panic in Rust is no `Exception`.
        return f"{type(error).__name__}: {error!s:.200}"
    # Text that was given may come back as a name, and so only a figure counts.
    is_given = any(isinstance(value, str) and value == "nan" for value in options.values()) or arguments
    return "it prints nan" if not is_given and re.search(r"\bnan\b", text) else None
