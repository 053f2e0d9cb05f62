"""The keys of loadmaster's own files: matched forgivingly, and never ignored."""

import re
from collections.abc import Collection, Mapping

from loadmaster.errors import InputError
from loadmaster.units import shown
from loadmaster.words import fold, nearest


def known_fields(mapping: object, keys: Collection[str], what: str) -> dict[str, object]:
    """The entries of `mapping`, each under its spelling in `keys`. Any other key is an error."""
    if not isinstance(mapping, Mapping):
        raise InputError(f"{what} must be a mapping of keys to values, not {shown(mapping)}")
    if all(written in keys for written in mapping):  # Folding would be most of the time that a long list takes.
        return dict(mapping)
    spellings = {fold(key): key for key in keys}
    fields: dict[str, object] = {}
    for written, value in mapping.items():
        key = spellings.get(fold(written)) if isinstance(written, str) else None
        if key is None:
            raise InputError(f"{what} has an unknown key {shown(written)}: {nearest(written, keys)}")
        if key in fields:
            raise InputError(f"{what} has the key {key!r} twice")
        fields[key] = value
    return fields


def is_saved_result(start: bytes) -> bool:
    """Whether a file with this start is one that loadmaster saved, and that a user has given in place of another."""
    return re.match(rb'\s*\{\s*"format"\s*:\s*"loadmaster\.', start) is not None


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
