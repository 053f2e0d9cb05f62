"""Python source, for the frameworks that are configured in Python."""

import json
from collections.abc import Mapping

_INDENT = "    "


class Code(str):
    """An expression, which is written as it is and not as a string."""


def call(function: str, /, **arguments: object) -> Code:
    """A call with one keyword argument on each line, unless it is short."""
    parts = [f"{name}={_expression(value)}" for name, value in arguments.items()]
    line = f"{function}({', '.join(parts)})"
    return Code(line if len(line) <= 80 and "\n" not in line else _spread(f"{function}(", parts, ")"))


def indented(text: str) -> str:
    """The lines of `text`, one level further in."""
    return "\n".join(_INDENT + line if line else line for line in text.split("\n"))


def _expression(value: object) -> str:
    if isinstance(value, Code):
        return value
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_expression(key)}: {_expression(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        items = list(map(_expression, value))
        return _spread("[", items, "]") if isinstance(value[0], list) else f"[{', '.join(items)}]"
    return json.dumps(value) if isinstance(value, str) else repr(value)


def _spread(opening: str, parts: list[str], closing: str) -> str:
    return "\n".join([opening, *(indented(f"{part},") for part in parts), closing])
