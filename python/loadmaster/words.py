"""Words as people write them: choices, flags, names and runs of numbers, in any letter case and spelling."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from numbers import Integral
from typing import TypeVar, cast

from loadmaster.errors import InputError
from loadmaster.units import parse_count, shown

Choice = TypeVar("Choice", bound=str)

_LONGEST_NAME = 100
_FLAGS = {
    **dict.fromkeys(("true", "yes", "y", "t", "on", "1", "1.0", "1,0"), True),
    **dict.fromkeys(("false", "no", "n", "f", "off", "0", "0.0", "0,0"), False),
}


def fold(name: str) -> str:
    """One spelling for `Step (s)`, `step-s` and `step_s`. Words stay apart, since `steps` is something else."""
    return re.sub(r"[\s_()\[\]-]+", "_", name.casefold()).strip("_")


def squeeze(name: str) -> str:
    """Letters and digits alone, for names whose punctuation means nothing: `Llama 3.1`, `Torch-Titan`."""
    return re.sub(r"[\W_]", "", name.casefold())


def parse_flag(value: object, what: str) -> bool:
    """True or false, also written as yes or no, or as 1 or 0."""
    flag = _FLAGS.get(value.strip().casefold()) if isinstance(value, str) else None
    # NumPy's booleans are known by name, to spare importing it.
    if (isinstance(value, Integral) or type(value).__name__ in ("bool", "bool_")) and value in (0, 1):
        flag = bool(value)
    if flag is None:
        raise InputError(f"{what} must be true or false (or yes or no, or 1 or 0), not {shown(value)}")
    return flag


def parse_choice(value: object, what: str, choices: Collection[Choice]) -> Choice:
    """One of `choices`, in any letter case and with any of space, hyphen and underscore."""
    if type(value) is str and value in choices:
        return cast(Choice, value)
    if isinstance(value, str):
        folded = fold(value)
        for choice in choices:
            if fold(choice) == folded:
                return choice
    raise InputError(f"{what} cannot be {shown(value)}: {nearest(value, choices)}")


def parse_name(value: object, what: str) -> str:
    """A short, printable name on one line."""
    text = shown(value) if type(value) is int else value  # YAML reads 5090 as a number.
    name = " ".join(text.split()) if isinstance(text, str) else ""
    # A zero-width joiner is part of some scripts and emoji, though not printable alone.
    if not 0 < len(name) <= _LONGEST_NAME or not name.replace("\u200d", "").isprintable():
        raise InputError(f"{what} must be printable text of 1 to {_LONGEST_NAME} characters, not {shown(value)}")
    return name


def parse_text(value: object, what: str) -> str:
    """Any text that a file and a command line can hold."""
    if not isinstance(value, str) or "\0" in value or value.encode(errors="replace").decode() != value:
        raise InputError(f"{what} must be text that UTF-8 can hold, not {shown(value)}")
    return value


def parse_pairs(text: str, what: str) -> dict[str, str]:
    """From `ttff=30s,cost=40`. A comma may also be part of a value, as in 1,000 or max(a, b)."""
    pairs: dict[str, str] = {}
    for pair in re.split(r",(?=[^,=<]+[=<])", text):
        if not (parts := re.fullmatch(r"\s*([^=<]+?)\s*(?:<=|=|<)\s*(.+)", pair)):
            raise InputError(f"{what} must be a name, = and a value, not {shown(pair)}")
        if parts[1] in pairs:
            raise InputError(f"{what} gives {shown(parts[1])} twice")
        pairs[parts[1]] = parts[2]
    return pairs


def nearest(value: object, choices: Iterable[str]) -> str:
    """The end of a message about a value that is none of `choices`: the most like it, or else all of them."""
    word = value[:100] if isinstance(value, str) else shown(value)
    by_folded = {choice.casefold(): choice for choice in choices}
    if close := get_close_matches(word.casefold(), by_folded, n=1):
        return f"did you mean {by_folded[close[0]]!r}?"
    return f"choose from {', '.join(by_folded.values())}"


SPAN = re.compile(r"\s*([0-9][0-9_,]*)\s*(?:\.\.|-)\s*([0-9][0-9_,]*)\s*")
_LARGEST = 2**62


def read_span(text: str, what: str) -> range | None:
    """The whole numbers in text such as `384..512`, or None if it is other text."""
    if not (ends := SPAN.fullmatch(text)):
        return None
    first, last = (parse_count(end, what, most=_LARGEST) for end in ends.groups())
    if last < first:
        raise InputError(f"{what} is {shown(text)}, which runs backwards: write {last}..{first}")
    return range(first, last + 1)
