"""Shows the options that several functions share in the signature of each."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from loadmaster.errors import did_you_mean

Function = TypeVar("Function", bound=Callable[..., object])


def taking(options: type) -> Callable[[Function], Function]:
    """For a function with `**options: Unpack[options]`, which only a type checker would see.

    `help`, notebooks and `inspect.signature` then list each option, and any other name is a TypeError.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *named, _ = signature.parameters.values()
        named += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in options.__annotations__.items()
        ]
        signature = signature.replace(parameters=named)

        @functools.wraps(function)
        def checked(*arguments: Any, **given: Any) -> object:
            if (name := min(given.keys() - signature.parameters.keys(), default=None)) is not None:
                hint = did_you_mean(name, signature.parameters)
                raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}: {hint}")
            return function(*arguments, **given)

        checked.__signature__ = signature  # type: ignore[attr-defined]
        return cast(Function, checked)

    return decorate
