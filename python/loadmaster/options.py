"""A public function's signature is the one declaration of its arguments.

The type says what a caller may pass, and the `Option` beside it how that is read. The checks, the command line's flags
and a sweep's keys all come from there.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast, get_args

from loadmaster.errors import did_you_mean
from loadmaster.units import parse_count, parse_number
from loadmaster.words import parse_choice, parse_flag

Function = TypeVar("Function", bound=Callable[..., object])
Reader: TypeAlias = Callable[[Any, str], Any]
"""Takes a value and the words by which a message names it. Raises InputError if the value is wrong."""


class Option(NamedTuple):
    """How an argument is read, and what the command line says of it."""

    help: str
    metavar: str = "NAME"
    """Empty for a flag that takes no value."""
    read: Reader = lambda value, _: value
    from_text: Reader = lambda text, _: text
    """Takes a flag's text apart, for an argument that is a list or a mapping."""


class Argument(NamedTuple):
    """One of a function's."""

    option: Option | None
    default: object
    """`inspect.Parameter.empty` if it is required."""


def count(help: str, *, least: int = 1, most: int) -> Option:
    """A whole number."""
    return Option(help, "N", functools.partial(parse_count, least=least, most=most))


def number(help: str, metavar: str, *, least: float, most: float) -> Option:
    """Any number from `least` to `most`."""
    return Option(help, metavar, functools.partial(parse_number, least=least, most=most))


def choice(help: str, literal: object, read: Reader | None = None) -> Option:
    """One of the words of a `Literal`. `read` is for those that have other spellings."""
    words = get_args(literal)
    return Option(f"{help}: {', '.join(words)}", "NAME", read or functools.partial(parse_choice, choices=words))


def switch(help: str, metavar: str = "") -> Option:
    """True or false."""
    return Option(help, metavar, parse_flag)


_ARGUMENTS: dict[object, dict[str, Argument]] = {}


def checked(shared: type | None = None) -> Callable[[Function], Function]:
    """Gives a function's body its arguments as their options read them. None takes the default, where that is None.

    `shared` is the `TypedDict` of a function that ends in `**options: Unpack[shared]`, which only a type checker would
    see. `help`, notebooks and `inspect.signature` then list each of those options too.
    """

    def decorate(body: Function) -> Function:
        signature = inspect.signature(body)
        parameters = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        parameters += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in (shared.__annotations__ if shared else {}).items()
        ]
        table = {each.name: Argument(_option_in(each.annotation), each.default) for each in parameters}
        positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

        @functools.wraps(body)
        def function(*values: Any, **given: Any) -> object:
            if (name := min(given.keys() - table.keys(), default=None)) is not None:
                hint = did_you_mean(name, table)
                raise TypeError(f"{body.__qualname__}() got an unexpected keyword argument {name!r}: {hint}")
            first = [_read(table[name], value, name) for name, value in zip(positional, values, strict=False)]
            return body(*first, *values[len(first) :], **read_arguments(function, given))

        shown = [each.replace(annotation=_type_in(each.annotation)) for each in parameters]
        function.__signature__ = signature.replace(parameters=shown)  # type: ignore[attr-defined]
        _ARGUMENTS[function] = table
        return cast(Function, function)

    return decorate


def arguments_of(function: object) -> Mapping[str, Argument]:
    """Those of a `checked` function, or of a `TypedDict` of options, in order."""
    if isinstance(function, type):
        return {name: Argument(_option_in(kind), None) for name, kind in function.__annotations__.items()}
    return _ARGUMENTS[function]


def read_arguments(function: object, given: Mapping[str, Any], spelling: Callable[[str], str] = str) -> dict[str, Any]:
    """Some arguments of a `checked` function as its body gets them. Messages name each in the caller's `spelling`."""
    table = arguments_of(function)
    return {
        name: _read(table[name], value, spelling(name))
        for name, value in given.items()
        if value is not None or table[name].default is not None
    }


def _read(argument: Argument, value: object, what: str) -> object:
    is_default = value is None and argument.default is None
    return value if is_default or not argument.option else argument.option.read(value, what)


def _option_in(annotation: object) -> Option | None:
    return next((each for each in getattr(annotation, "__metadata__", ()) if isinstance(each, Option)), None)


def _type_in(annotation: Any) -> object:
    return annotation.__origin__ if _option_in(annotation) else annotation
