"""The quantities of hardware in a file.

Each has two keys. People write the short one, with the unit in the value (`nic: 400Gbps`). Saved files hold the field
itself, with the unit in its name (`nic_bytes_per_s: 5e10`).
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from loadmaster.errors import InputError
from loadmaster.units import shown

Amount = TypeVar("Amount", bound=float)


class Range(NamedTuple):
    """Far wider than any hardware, so that only a wrong unit falls outside."""

    least: float
    most: float
    in_words: str

    def check(self, amount: Amount, key: str, written: object) -> Amount:
        """The amount that was read from `written`, if it is inside."""
        if not self.least <= amount <= self.most:
            raise InputError(f"{key} must be from {self.in_words}, not {shown(written)}")
        return amount


def by_field(entries: Mapping[str, object], field_of: Callable[[str], str]) -> dict[str, tuple[str, object]]:
    """The one key that sets each field, and its value as written."""
    fields: dict[str, tuple[str, object]] = {}
    for key, written in entries.items():
        if (field := field_of(key)) in fields:
            raise InputError(f"{fields[field][0]} and {key} set the same thing: keep one")
        fields[field] = key, written
    return fields
