"""A launch's configuration as YAML, for the frameworks that are configured in it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from loadmaster.training.frameworks import shell
from loadmaster.training.frameworks.launch import Export, Launch

_PLAIN = re.compile(r"(?!(y|n|yes|no|on|off|true|false|null)$)[a-z]\w*", re.IGNORECASE | re.ASCII)


class Noted(NamedTuple):
    """A value with a comment beside it."""

    value: object
    note: str


def blank(meaning: str) -> Noted:
    """Stands for a value that only the user knows. It is text, so a number left like this stops the launch."""
    return Noted("FILL_IN", meaning)


def document(launch: Launch, notes: Sequence[str], departures: Sequence[str], values: Mapping[str, object]) -> Export:
    """The file, under a heading."""
    comments = [shell.heading(launch), *map(shell.comment, notes), shell.differences(departures)]
    return Export("\n".join([*filter(None, comments), *_lines(values, "")]) + "\n", departures)


def _lines(values: Mapping[str, object], indent: str) -> Iterator[str]:
    for key, item in values.items():
        value, note = (item.value, f"  # {item.note}") if isinstance(item, Noted) else (item, "")
        if isinstance(value, Mapping):
            yield f"{indent}{key}:{note}"
            yield from _lines(value, indent + "  ")
        elif isinstance(value, list) and value and isinstance(value[0], Mapping):
            yield f"{indent}{key}:{note}"
            for entry in value:
                yield f"{indent}  - " + "\n".join(_lines(entry, indent + "    ")).lstrip()
        else:
            yield f"{indent}{key}: {_flow(value)}{note}"


def _flow(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, float):
        # Both frameworks read YAML 1.1, in which 1e-08 is text.
        return re.sub(r"^(\d+)e", r"\1.0e", repr(value))
    return value if isinstance(value, str) and _PLAIN.fullmatch(value) else json.dumps(value)
