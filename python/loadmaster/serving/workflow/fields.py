"""The limits of a workflow, and a check for each kind of value in one."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from loadmaster.errors import InputError
from loadmaster.files import known_fields
from loadmaster.units import masked, parse_number, shown
from loadmaster.words import fold, nearest

# The core's search has room for no more than these two: see `Draft::changed` and `Mover::settle`.
MAX_STAGES = 64
MAX_GPU_TYPES = 32
MAX_ROWS = 4096
"""Of the profiles. A search of variants holds up to 256 copies."""
MAX_PARTS = 8
MAX_CONFIGS = 1024
MAX_DEVICES = 1024
MAX_UNITS = 2**31 - 1
MAX_NAIVE_WEIGHT = 10**6
SHORTEST_S = 1e-9
CHEAPEST = 1e-6
LARGEST = 1e9
"""Of any time, power or price."""
MAX_NAMES = 256
"""Parameters or price lists."""
MAX_VARIANTS = 32
MAX_CHOICES = 64
LONGEST_NAME = 100

_LONGEST_NOTE = 500


def stated(mapping: object, keys: Collection[str], what: str) -> dict[str, Any]:
    """The known entries of a mapping, without those that are left empty."""
    return {key: value for key, value in known_fields(mapping, keys, what).items() if value is not None}


def require(entries: Mapping[str, object], *keys: str) -> None:
    if missing := [key for key in keys if key not in entries]:
        raise InputError(f"{' and '.join(missing)} must be given")


def check_power(entries: Mapping[str, object]) -> None:
    if "first_power_w" in entries and "power_w" not in entries:
        raise InputError("first_power_w needs power_w: give both, or neither")


def stage_label(item: object, number: int) -> str:
    """How a message names a stage whose keys have not been read yet."""
    name = item.get("name") if isinstance(item, Mapping) else None
    return f"stage {shown(name) if isinstance(name, str) else number}"


def parse_amount(value: object, what: str, *, least: float = 0) -> float:
    """A time or a power."""
    if type(value) is float and least <= value <= LARGEST:
        return value
    return parse_number(value, what, least=least, most=LARGEST)


def parse_price(value: object, what: str, *, least: float = CHEAPEST) -> float:
    return parse_amount(value.strip().strip("$") if isinstance(value, str) else value, what, least=least)


def parse_name(value: object, what: str) -> str:
    if type(value) is int:  # YAML reads 4090 as a number.
        value = shown(value)
    if not isinstance(value, str) or not value.strip() or not value.isprintable() or len(value) > LONGEST_NAME:
        raise InputError(f"{what} must be printable text of 1 to {LONGEST_NAME} characters, not {shown(value)}")
    return value.strip()


def parse_note(value: object) -> str | None:
    """A note as a plan can print it: short and on one line. Nothing depends on one, so no text is refused."""
    if value is None:
        return None
    if not isinstance(value, str):
        raise InputError(f"note must be text, not {shown(value)}")
    note = " ".join(value.split())
    return masked(note if len(note) <= _LONGEST_NOTE else f"{note[: _LONGEST_NOTE - 3]}...") or None


def parse_list(value: object, what: str, *, least: int = 1, most: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise InputError(f"{what} must be a list, not {shown(value)}")
    if not least <= len(value) <= most:
        raise InputError(f"{what} must have from {least} to {most:,} items, not {len(value):,}")
    return value


def parse_names(value: object, what: str, *, most: int) -> list[str]:
    """A list of names, or one alone."""
    listed = parse_list([value] if isinstance(value, str) else value, what, least=0, most=most)
    return [parse_name(name, f"a name under {what}") for name in listed]


def parse_named(value: object, what: str, *, most: int) -> dict[str, Any]:
    """A mapping whose keys are the user's own names."""
    if not isinstance(value, Mapping):
        raise InputError(f"{what} must be a mapping of names to values, not {shown(value)}")
    if len(value) > most:
        raise InputError(f"{what} may have at most {most:,} entries, not {len(value):,}")
    names = [parse_name(name, f"a name in {what}") for name in value]
    check_distinct(names, what)
    return dict(zip(names, value.values(), strict=True))


def check_distinct(names: Iterable[str], what: str) -> None:
    """Names are matched in any letter case, so they must differ by more than that."""
    seen = set()
    for name in names:
        if fold(name) in seen:
            raise InputError(f"{what} has the name {name!r} twice")
        seen.add(fold(name))


def spelling(name: str, known: Iterable[str]) -> str | None:
    """The one of `known` that `name` means."""
    folded = fold(name)
    return next((other for other in known if fold(other) == folded), None)


def hint(name: str, known: Collection[str]) -> str:
    """The end of a message about `name` if it looks like a slip for one of `known`, and otherwise nothing."""
    return f": {nearest(name, known)}" if get_close_matches(name.casefold(), [*map(str.casefold, known)]) else ""
