"""Arithmetic over named numbers, such as `ceil(duration_s / 5)`. Nothing in a formula is ever run as code."""

import ast
import functools
import keyword
import math
import operator
import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, TypeAlias

from loadmaster.errors import InputError
from loadmaster.units import parse_number, shown
from loadmaster.words import nearest

Formula: TypeAlias = int | float | str
Values: TypeAlias = Mapping[str, float]
_Compiled: TypeAlias = Callable[[Values], float]

_LONGEST = 200  # Which also bounds the depth of recursion.
_NAME = r"[a-z_][a-z0-9_]*"
_TOKENS = re.compile(rf"(?:(?:[0-9][0-9_]*(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?(?![\w.])|{_NAME}\b|[-+*/(), ])*")
_NUMERAL = re.compile(r"[-+]?[0-9.,][0-9.,_' ]*(e[-+]?[0-9]+)?")
_SYNTAX = "a number, or a formula of numbers, names, + - * / ** and ceil, floor, round, min or max"
_NOISE = 1e-12
_EXACT_INTEGERS = 2**53


def _without_noise(value: float) -> float:
    """0.1 * 30 is a little over 3 in floating point, and its ceiling must still be 3."""
    whole = round(value)
    return whole if abs(value - whole) <= min(_NOISE * abs(value), 1e-3) else value


_OPERATORS: dict[type[ast.AST], Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_ROUNDINGS: dict[str, Callable[..., float]] = {
    "ceil": lambda value: math.ceil(_without_noise(value)),
    "floor": lambda value: math.floor(_without_noise(value)),
    "round": lambda value: math.floor(_without_noise(value + 0.5)),
}
_FUNCTIONS: dict[str, Callable[..., float]] = {**_ROUNDINGS, "min": min, "max": max}


class _Parsed(NamedTuple):
    compute: _Compiled
    names: tuple[str, ...]


def is_name(text: str) -> bool:
    """Whether a formula could refer to `text`."""
    return bool(re.fullmatch(_NAME, text)) and not keyword.iskeyword(text) and text not in _FUNCTIONS


def parse_formula(value: object, what: str) -> Formula:
    """A number, or the text of a well-formed formula in lower case."""
    text = " ".join(value.lower().split()) if isinstance(value, str) else None
    if text is None or _NUMERAL.fullmatch(text):
        return plain(parse_number(value, what))
    if len(text) > _LONGEST:
        raise InputError(f"{what} is longer than {_LONGEST} characters: make a parameter of part of it")
    try:
        _parse(text)
    except InputError as error:
        raise InputError(f"{what} is {shown(value)}, but {error}") from None
    except (SyntaxError, OverflowError):
        raise InputError(f"{what} must be {_SYNTAX}, not {shown(value)}") from None
    return text


def plain(number: float) -> int | float:
    """A whole number as an integer, so that it prints as one."""
    return int(number) if abs(number) <= _EXACT_INTEGERS and number == int(number) else number


def names_in(formula: Formula) -> tuple[str, ...]:
    return _parse(formula).names if isinstance(formula, str) else ()


def check_names(formula: Formula, what: str, known: Collection[str]) -> None:
    for name in names_in(formula):
        if name not in known:
            advice = nearest(name, known) if known else "define it under parameters"
            raise InputError(f"{what} is {shown(formula)}, but there is no parameter {name!r}: {advice}")


def evaluate(formula: Formula, what: str, values: Values) -> float:
    """The value of a formula that has passed `parse_formula` and `check_names`."""
    if not isinstance(formula, str):
        return float(formula)
    try:
        return _parse(formula).compute(values)
    except ZeroDivisionError:
        fault = "divides by zero"
    except OverflowError:
        fault = "is too large"
    except ValueError:
        fault = "takes a power that has no real value"
    raise InputError(f"{what} is {shown(formula)}, which {fault}{_given(formula, values)}")


def evaluate_count(formula: Formula, what: str, values: Values, *, least: int = 1, most: int) -> int:
    """The same, for a value that must be whole."""
    value = _without_noise(evaluate(formula, what, values))
    if isinstance(value, int) and least <= value <= most:
        return value
    expected = f"a whole number from {least} to {most:,}"
    if not isinstance(formula, str):
        raise InputError(f"{what} must be {expected}, not {shown(formula)}")
    advice = ": round it with ceil()" if least - 1 < value < most else ""
    raise InputError(
        f"{what} is {shown(formula)}, which is {value:.12g}{_given(formula, values)}, but must be {expected}{advice}"
    )


def _given(formula: str, values: Values) -> str:
    inputs = ", ".join(f"{name}={values[name]:.12g}" for name in names_in(formula))
    return f" with {inputs}" if inputs else ""


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> _Parsed:
    if not _TOKENS.fullmatch(text):  # First, since Python's parser prints warnings about some text that it accepts.
        raise SyntaxError
    names: dict[str, None] = {}
    compute = _compile(ast.parse(text, mode="eval").body, names)
    return _Parsed(compute, tuple(names))


def _compile(node: ast.expr, names: dict[str, None]) -> _Compiled:
    match node:
        case ast.Constant(value=int(number) | float(number)):
            constant = _finite(number)
            return lambda _: constant
        case ast.Name(id=name):
            names[name] = None
            return operator.itemgetter(name)
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _OPERATORS:
            function, operands = _OPERATORS[type(sign)], [operand]
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
            function, operands = _OPERATORS[type(sign)], [left, right]
        case ast.Call(func=ast.Name(id=name), args=operands, keywords=[]):
            function = _function(name, len(operands))
        case _:
            raise SyntaxError
    compiled = [_compile(operand, names) for operand in operands]
    return lambda values: _finite(function(*[operand(values) for operand in compiled]))


def _function(name: str, arguments: int) -> Callable[..., float]:
    if name not in _FUNCTIONS:
        raise InputError(f"there is no function {name!r}: {nearest(name, _FUNCTIONS)}")
    if name in _ROUNDINGS and arguments != 1:
        raise InputError(f"{name} takes one number")
    if name not in _ROUNDINGS and arguments < 2:
        raise InputError(f"{name} takes two or more numbers")
    return _FUNCTIONS[name]


def _finite(number: float) -> float:
    """Every step is a float, so no power can cost more time or memory than any other."""
    if not math.isfinite(number):
        raise OverflowError
    return float(number)
