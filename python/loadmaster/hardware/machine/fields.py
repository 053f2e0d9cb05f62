"""The keys of a machine file, and the values that each field may take."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, TypeAlias, get_args

from loadmaster.errors import InputError
from loadmaster.files import known_fields
from loadmaster.hardware.gpu_fields import check_name
from loadmaster.hardware.quantities import Range, by_field
from loadmaster.limits import BYTES
from loadmaster.units import parse_bytes, parse_count, parse_number, parse_rate, shown
from loadmaster.words import fold, parse_choice, parse_flag

OperatingSystem: TypeAlias = Literal["linux", "macos", "windows"]
Vendor: TypeAlias = Literal["nvidia", "amd", "apple", "other"]

MAX_GPUS = 64
MAX_INDEX = 4095
LONGEST_LINE = 1000
# A plan exports these to a shell, so a machine file from someone else must not be able to set any other.
DEVICE_VARIABLES = ("CUDA_DEVICE_ORDER", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
RATE_RANGES = {
    "ram_bytes_per_s": Range(1e8, 1e15, "100 MB/s to 1 PB/s"),
    "memory_bytes_per_s": Range(1e9, 1e15, "1 GB/s to 1 PB/s"),
    "disk_bytes_per_s": Range(1e5, 1e13, "100 kB/s to 10 TB/s"),
}

_SHORT_KEYS = {
    "ram_bytes": "ram",
    "available_bytes": "available",
    "ram_bytes_per_s": "ram_bandwidth",
    "disk_free_bytes": "disk_free",
    "disk_bytes_per_s": "disk_bandwidth",
    "total_bytes": "memory",
    "free_bytes": "free",
    "memory_bytes_per_s": "memory_bandwidth",
}
_FIELD_OF = {key: field for field, key in _SHORT_KEYS.items()}
_WHOLE_RANGES = {
    **dict.fromkeys(("available_bytes", "disk_free_bytes", "total_bytes", "free_bytes"), (0, BYTES)),
    "ram_bytes": (1, BYTES),
    "cores": (1, 65_536),
    "sockets": (1, 1024),
    "index": (0, MAX_INDEX),
    "count": (1, MAX_GPUS),
}
# Words for a key that look nothing like it.
_MEANT = {"memory": "ram", "vram": "memory", "threads": "cores", "cpus": "cores", "model": "name"}
_OPTIONAL = ("cpu", "uuid", "disk_free_bytes", *RATE_RANGES)
_OS_SPELLINGS = {"mac": "macos", "mac_os": "macos", "darwin": "macos", "osx": "macos", "win32": "windows"}


def read_fields(mapping: object, fields: Collection[str], what: str) -> dict[str, Any]:
    """The checked fields that `mapping` gives, under either of their keys. A key left blank is left out."""
    keys = [*(_SHORT_KEYS.get(field, field) for field in fields), *(field for field in fields if field in _SHORT_KEYS)]
    for stray in mapping if isinstance(mapping, Mapping) else ():
        if isinstance(stray, str) and fold(stray) not in keys and (meant := _MEANT.get(fold(stray))) in keys:
            raise InputError(f"{what} has an unknown key {shown(stray)}: did you mean {meant!r}?")
    given = known_fields(mapping, keys, what).items()
    entries = {key: written for key, written in given if written is not None or key in _OPTIONAL}
    return {
        field: check_field(field, written) if key == field else _quantity(field, key, written)
        for field, (key, written) in by_field(entries, lambda key: _FIELD_OF.get(key, key)).items()
    }


def check_field(field: str, value: object) -> object:
    """`value` as the plain type of its field. A field with no rule here is checked by its record."""
    if value is None and field in _OPTIONAL:
        return None
    if field in RATE_RANGES:
        return RATE_RANGES[field].check(parse_number(value, field), field, value)
    if field in _WHOLE_RANGES:
        least, most = _WHOLE_RANGES[field]
        return parse_count(value, field, least=least, most=most)
    return _CHECKS[field](value, field) if field in _CHECKS else value


def _quantity(field: str, key: str, written: object) -> float:
    if field in RATE_RANGES:
        return RATE_RANGES[field].check(parse_rate(written, key), key, written)
    size = parse_bytes(written, key)
    least = 1 if key in ("ram", "memory") else 0
    if not least <= size <= BYTES:
        raise InputError(f"{key} must be {'above zero' if size < least else 'under 1024 PiB'}, not {shown(written)}")
    return size


def _os(value: object, what: str) -> str:
    spelt = _OS_SPELLINGS.get(fold(value), value) if isinstance(value, str) else value
    return str(parse_choice(spelt, what, get_args(OperatingSystem)))


def _environment(value: object, what: str) -> tuple[tuple[str, str], ...]:
    if isinstance(value, tuple | list) and all(_is_pair(pair) for pair in value):
        value = dict(value)
    variables = known_fields(value, DEVICE_VARIABLES, what)
    for name, setting in variables.items():
        if type(setting) not in (str, int) or not _is_line(setting):
            raise InputError(f"{what}: {name} must be one line of text, not {shown(setting)}")
    return tuple((name, str(setting)) for name, setting in variables.items())


def _is_pair(pair: object) -> bool:
    return isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)


def _is_line(value: object) -> bool:
    if isinstance(value, str):
        return len(value) <= LONGEST_LINE and value.isprintable()
    return isinstance(value, int) and abs(value) < BYTES


def _warnings(value: object, what: str) -> tuple[str, ...]:
    if not isinstance(value, tuple | list) or not all(isinstance(line, str) and _is_line(line) for line in value):
        raise InputError(f"{what} must be a list of short, printable lines, not {shown(value)}")
    return tuple(value)


_CHECKS: Mapping[str, Callable[[object, str], object]] = {
    **dict.fromkeys(("name", "cpu", "uuid"), check_name),
    "os": _os,
    "vendor": lambda value, what: parse_choice(value, what, get_args(Vendor)),
    "unified": parse_flag,
    "environment": _environment,
    "warnings": _warnings,
}
