"""The base of every immutable record."""

import msgspec


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Immutable, comparable, picklable, and convertible to and from JSON by msgspec."""
