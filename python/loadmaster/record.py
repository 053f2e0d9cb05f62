"""The base of every immutable record."""

from typing import Any

import msgspec


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Immutable, comparable, picklable, and convertible to and from JSON by msgspec."""


def json_values(record: Record | dict[str, Any]) -> dict[str, Any]:
    """What reading it back from JSON gives. `msgspec.to_builtins` would leave tuples in it."""
    return msgspec.json.decode(msgspec.json.encode(record), type=dict[str, Any])
