"""The keys of loadmaster's own files: matched forgivingly, and never ignored."""

import re
from collections.abc import Collection, Mapping
from typing import TypeVar

from loadmaster.records.errors import InputError, did_you_mean
from loadmaster.records.units import shown

Choice = TypeVar("Choice", bound=str)

_FLAGS = {
    **dict.fromkeys(("true", "yes", "y", "t", "on", "1", "1.0", "1,0"), True),
    **dict.fromkeys(("false", "no", "n", "f", "off", "0", "0.0", "0,0"), False),
}


def fold(name: str) -> str:
    """One spelling for `Step (s)`, `step-s` and `step_s`. Words stay apart, since `steps` is something else."""
    return re.sub(r"[\s_()\[\]-]+", "_", name.casefold()).strip("_")


def known_fields(mapping: object, keys: Collection[str], what: str) -> dict[str, object]:
    """The entries of `mapping`, each under its spelling in `keys`. Any other key is an error."""
    if not isinstance(mapping, Mapping):
        raise InputError(f"{what} must be a mapping of keys to values, not {shown(mapping)}")
    spellings = {fold(key): key for key in keys}
    fields: dict[str, object] = {}
    for written, value in mapping.items():
        key = spellings.get(fold(written)) if isinstance(written, str) else None
        if key is None:
            raise InputError(f"{what} has an unknown key {shown(written)}: {_nearest(written, keys)}")
        if key in fields:
            raise InputError(f"{what} has the key {key!r} twice")
        fields[key] = value
    return fields


def parse_flag(value: object, what: str) -> bool:
    """True or false, also written as yes or no, or as 1 or 0."""
    flag = _FLAGS.get(value.strip().casefold()) if isinstance(value, str) else None
    if isinstance(value, int) and value in (0, 1):
        flag = bool(value)
    if flag is None:
        raise InputError(f"{what} must be true or false (or yes or no, or 1 or 0), not {shown(value)}")
    return flag


def parse_choice(value: object, what: str, choices: Collection[Choice]) -> Choice:
    """One of `choices`, in any letter case and with any of space, hyphen and underscore."""
    if isinstance(value, str):
        for choice in choices:
            if choice == value or fold(choice) == fold(value):
                return choice
    raise InputError(f"{what} cannot be {shown(value)}: {_nearest(value, choices)}")


def check_format(value: object, kind: str, newest: int) -> None:
    """Refuses a `format` entry other than `loadmaster.<kind>/1` up to `loadmaster.<kind>/<newest>`."""
    expected = f"loadmaster.{kind}/{newest}"
    parts = re.fullmatch(rf"loadmaster\.{kind}/([1-9][0-9]{{0,8}})", value.strip()) if isinstance(value, str) else None
    if not parts:
        raise InputError(f"format must be {expected!r}, not {shown(value)}")
    if int(parts[1]) > newest:
        raise InputError(
            f"format {parts[0]!r} is newer than {expected!r}, which this version reads: upgrade loadmaster"
        )


def _nearest(value: object, choices: Collection[str]) -> str:
    return did_you_mean(value[:100] if isinstance(value, str) else shown(value), choices)
