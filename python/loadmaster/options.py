"""A public function's signature is the one declaration of its arguments.

The type says what a caller may pass, and the `Option` beside it how that is read. The checks, the command line's flags
and a sweep's keys all come from there.
"""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any, Literal, NamedTuple, TypeAlias, TypeGuard, TypeVar, cast, get_args

import msgspec

from loadmaster import limits
from loadmaster.errors import InputError, named
from loadmaster.record import Record
from loadmaster.units import parse_count, parse_number, shown
from loadmaster.words import nearest, parse_choice, parse_flag, parse_text

Function = TypeVar("Function", bound=Callable[..., object])
Reader: TypeAlias = Callable[[Any, str], Any]
"""Takes a value and the words by which a message names it. Raises InputError if the value is wrong."""
Effort = Literal["default", "thorough"]
REQUIRED: Any = inspect.Parameter.empty
DEFAULT_UTILIZATION = 0.8
"""A common target for autoscalers. Queues grow without bound as utilization nears 1."""


def as_is(value: object, _: str) -> object:
    """The reader of what something else will check."""
    return value


class Option(NamedTuple):
    """How an argument or a field is read, and what the command line and the reference say of it."""

    help: str
    metavar: str = "NAME"
    """Empty for a flag that takes no value."""
    read: Reader = as_is
    from_text: Reader = as_is
    """Takes a flag's text apart, for an argument that is a list or a mapping."""
    short: Mapping[str, Reader] = {}
    """A field's other keys in a file, such as `ram` for `ram_bytes`. What their readers give goes on to `read`."""


class Argument(NamedTuple):
    """A function's parameter, or a record's field."""

    option: Option | None
    default: object
    """Or `REQUIRED`."""
    type: Any

    @property
    def may_be_none(self) -> bool:
        """Whether its default or its type allows that."""
        return self.default is None or type(None) in get_args(self.type)

    def read(self, value: object, what: str) -> Any:
        """The value as the option reads it. None stays None, where it may."""
        if not self.option or (value is None and self.may_be_none):
            return value
        return self.option.read(value, what)


def count(help: str, *, least: int = 1, most: int) -> Option:
    """A whole number."""
    return Option(help, "N", functools.partial(parse_count, least=least, most=most))


def number(help: str, metavar: str, *, least: float, most: float) -> Option:
    """Any number from `least` to `most`."""
    return Option(help, metavar, functools.partial(parse_number, least=least, most=most))


def share(help: str, *, least: float = 1e-3) -> Option:
    """Up to 1, or a percentage as results print it."""

    def read(value: object, what: str) -> float:
        if isinstance(value, str) and value.rstrip().endswith("%"):
            return parse_number(value.rstrip()[:-1], f"{what} in percent", least=100 * least, most=100) / 100
        return parse_number(value, what, least=least, most=1)

    return Option(help, "SHARE", read)


def choice(help: str, literal: object, read: Reader | None = None) -> Option:
    """One of the words of a `Literal`. `read` is for those that have other spellings."""
    words = get_args(literal)
    return Option(f"{help}: {', '.join(words)}", "NAME", read or functools.partial(parse_choice, choices=words))


def switch(help: str, metavar: str = "") -> Option:
    """True or false."""
    return Option(help, metavar, parse_flag)


def text(help: str) -> Option:
    """Any text that a file and a command line can hold."""
    return Option(help, "TEXT", parse_text)


def each(item: Option, *, least: int = 0, most: int) -> Option:
    """A list of what `item` reads, as a tuple."""

    def read(values: object, what: str) -> tuple[Any, ...]:
        if not isinstance(values, list | tuple) or not least <= len(values) <= most:
            raise InputError(f"{what} must be a list of {least} to {most:,} items, not {shown(values)}")
        return tuple([item.read(value, f"{what}[{index}]") for index, value in enumerate(values)])

    return item._replace(read=read)


def is_list(value: object) -> TypeGuard[Iterable[object]]:
    """Whether it is a list, tuple, range, set, iterator or array, and not a single value."""
    is_single = isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not is_single


def as_list(value: object) -> list[object]:
    """The items of what `is_list`, or else the one value."""
    items = list(islice(value, limits.VIRTUAL_STAGES + 1)) if is_list(value) else [value]
    if len(items) > limits.VIRTUAL_STAGES:
        raise InputError(f"a list may have at most {limits.VIRTUAL_STAGES:,} values, and {shown(value)} has more")
    return items


def some(item: Option) -> Option:
    """One value, or a list of the allowed ones, as a sorted tuple."""

    def read(value: object, what: str) -> tuple[Any, ...]:
        if not (values := as_list(value)):
            raise InputError(f"{what} is an empty list: give at least one value, or leave it out")
        return tuple(sorted({item.read(each, what) for each in values}))

    return item._replace(read=read, from_text=lambda text, _: text.split(","))


def _column(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{what} must be text, such as 'input_ids' or '2', not {shown(value)}")
    return value


def _tokenizer(value: object, what: str) -> object:
    if not isinstance(value, str | os.PathLike) and not hasattr(value, "apply_chat_template"):
        raise InputError(f"{what} must be a folder, a Hub id or a tokenizer of transformers, not {shown(value)}")
    return value


def _sample(value: object, what: str) -> int | str:
    is_all = isinstance(value, str) and value.strip().lower() == "all"
    return "all" if is_all else parse_count(value, what, least=10, most=10**6)


# How a file of samples is read. They stand here, since training declares them without loading the readers.
COLUMN = Option(
    "the column of lengths, token ids or text, if its name is unusual; in a table with no names, its number from 1",
    read=_column,
)
TOKENIZER = Option("for a file of text: a model's folder, Hub id or built-in name", "MODEL", _tokenizer)
SAMPLE = Option(
    "tokenize this many rows, the largest included, and scale the rest by their bytes; or all", "N", _sample
)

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
        table = {each.name: _argument(each.annotation, each.default) for each in parameters}
        places = enumerate(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)
        positional = [(at, name) for at, name in places if (option := table[name].option) and option.read is not as_is]

        @functools.wraps(body)
        def function(*values: Any, **given: Any) -> object:
            if not given.keys() <= table.keys():
                hint = nearest(name := min(given.keys() - table.keys()), table)
                raise TypeError(f"{body.__qualname__}() got an unexpected keyword argument {name!r}: {hint}")
            read = list(values)
            for at, name in positional:
                if at < len(read):
                    read[at] = table[name].read(read[at], named(name))
            return body(*read, **(given and read_arguments(function, given)))

        shown = [each.replace(annotation=table[each.name].type) for each in parameters]
        function.__signature__ = signature.replace(parameters=shown)  # type: ignore[attr-defined]
        _ARGUMENTS[function] = table
        return cast(Function, function)

    return decorate


class Checked(Record, frozen=True):
    """A record whose fields are read by their options whenever one is made, so those must accept what they give."""

    def __post_init__(self) -> None:
        for name, read, may_be_none in _readers_of(type(self)):
            if (value := getattr(self, name)) is None and may_be_none:
                continue
            if (parsed := read(value, name)) is not value:
                msgspec.structs.force_setattr(self, name, parsed)


@functools.cache
def _readers_of(record: type) -> list[tuple[str, Reader, bool]]:
    fields = arguments_of(record).items()
    return [(name, field.option.read, field.may_be_none) for name, field in fields if field.option]


def arguments_of(owner: Any) -> Mapping[str, Argument]:
    """Those of a `checked` function, a record or a `TypedDict` of options, in order."""
    owner = getattr(owner, "__func__", owner)
    if owner not in _ARGUMENTS:
        if issubclass(owner, Record):
            _ARGUMENTS[owner] = {
                field.name: _argument(field.type, REQUIRED if field.required else field.default)
                for field in msgspec.structs.fields(owner)
            }
        else:
            _ARGUMENTS[owner] = {name: _argument(kind, None) for name, kind in owner.__annotations__.items()}
    return _ARGUMENTS[owner]


def read_arguments(owner: object, given: Mapping[str, Any]) -> dict[str, Any]:
    """Some arguments of a `checked` function as its body gets them."""
    table = arguments_of(owner)
    return {
        name: table[name].read(value, named(name))
        for name, value in given.items()
        if value is not None or table[name].default is not None
    }


def _argument(annotation: Any, default: object) -> Argument:
    option = next((each for each in getattr(annotation, "__metadata__", ()) if isinstance(each, Option)), None)
    return Argument(option, default, annotation.__origin__ if option else annotation)
