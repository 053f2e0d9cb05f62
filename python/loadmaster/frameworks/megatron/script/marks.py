"""Marks inside a value, for what a script leaves open.

They travel with the text through any number of assignments, joins and splits, so a flag can say which variable it
came from. A mark is a name in hexadecimal between control characters, which neither a text file nor the shell's
syntax contains.
"""

import re

_UNKNOWN, _DEFAULT, _END = "\x01", "\x02", "\x03"
_MARK = re.compile(f"([{_UNKNOWN}{_DEFAULT}])([0-9a-f]*){_END}")
_LONGEST_NAME = 40
_MOST_NAMES = 4


def unknown(name: str) -> str:
    """Stands for text that only running the script would give. `name` is as written, such as `$TP`."""
    name = " ".join(readable(name).split())
    name = name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}..."
    return f"{_UNKNOWN}{name.encode().hex()}{_END}"


def default(name: str) -> str:
    """Takes no room, and says that the variable `name` was taken to be unset."""
    return f"{_DEFAULT}{name.encode().hex()}{_END}"


def unknowns(text: str) -> list[str]:
    """The names of the first few unknowns in `text`."""
    return _names(text, _UNKNOWN)[:_MOST_NAMES]


def defaults(text: str) -> list[str]:
    """The variables that were taken to be unset to get `text`."""
    return _names(text, _DEFAULT)


def of(text: str) -> str:
    """The marks alone, each once."""
    return "".join(dict.fromkeys(mark[0] for mark in _MARK.finditer(text)))


def plain(text: str) -> str:
    """Without any mark."""
    return _MARK.sub("", text)


def readable(text: str) -> str:
    """With each unknown as it was written."""
    return _MARK.sub(lambda mark: bytes.fromhex(mark[2]).decode() if mark[1] == _UNKNOWN else "", text)


def _names(text: str, kind: str) -> list[str]:
    return list(dict.fromkeys(bytes.fromhex(name).decode() for mark, name in _MARK.findall(text) if mark == kind))
