"""The keys that describe a GPU in a file, and the values that each field of `Gpu` may take."""

from collections.abc import Callable, Mapping
from typing import Any

from loadmaster.errors import InputError
from loadmaster.hardware.quantities import Range, by_field
from loadmaster.units import GIB, parse_bytes, parse_count, parse_flops, parse_number, parse_power, parse_rate, shown
from loadmaster.words import parse_choice, parse_flag

MAX_GPUS = 1_000_000
# `rtx-blackwell` is compute capability 12, which runs Ada's kernels and none of those for the B200.
ARCHITECTURES = (
    *("volta", "turing", "ampere", "ada", "hopper", "blackwell", "blackwell-ultra", "rtx-blackwell"),
    *("cdna", "other"),
)
BEFORE_AMPERE = ("volta", "turing")
"""The architectures with no bf16, no TF32 and no flash attention."""

# The driver keeps the rest: programs see 31.7 GiB of a 32 GB V100, 79.2 of an 80 GB H100, 139.8 of a 141 GB H200.
VISIBLE_SHARE = 0.99

_LONGEST_NAME = 80


def _visible_bytes(nominal: object, what: str) -> int:
    return round(parse_bytes(nominal, what, binary=True) * VISIBLE_SHARE)


def _exact_bytes(size: object, what: str) -> int:
    return parse_bytes(size, what, binary=True)


_SHORT_KEYS: dict[str, tuple[str, Callable[[object, str], float]]] = {
    "memory": ("memory_bytes", _visible_bytes),
    "visible_memory": ("memory_bytes", _exact_bytes),
    "peak": ("peak_flops", parse_flops),
    "fp8": ("fp8_flops", parse_flops),
    "matmul": ("matmul_flops", parse_flops),
    "memory_bandwidth": ("memory_bytes_per_s", parse_rate),
    "power": ("power_w", parse_power),
    "scale_up": ("scale_up_bytes_per_s", parse_rate),
    "nic": ("nic_bytes_per_s", parse_rate),
    "ram": ("host_memory_bytes", _exact_bytes),
}

_FLOPS = Range(1e10, 1e19, "10 GFLOP/s to 10,000 PFLOP/s")
_LINK = Range(1e6, 1e15, "1 MB/s to 1 PB/s")
_RANGES = {
    "memory_bytes": Range(GIB // 4, 2**46, "256 MiB to 64 TiB"),
    "peak_flops": _FLOPS,
    "fp8_flops": _FLOPS,
    "matmul_flops": _FLOPS,
    "memory_bytes_per_s": Range(1e9, 1e17, "1 GB/s to 100 PB/s"),
    "power_w": Range(1, 1e5, "1 W to 100 kW"),
    "scale_up_bytes_per_s": _LINK,
    "nic_bytes_per_s": _LINK,
    "host_memory_bytes": Range(0, 2**50, "0 to 1 PiB"),
}
_OPTIONAL = ("fp8_flops", "matmul_flops", "power_w")
_COUNTS = ("gpus_per_node", "scale_up_domain")
_FLAGS = ("has_bf16", "full_mesh")

KEYS = ("name", "architecture", *_SHORT_KEYS, *_COUNTS, *_FLAGS, *_RANGES)
SYSTEM_KEYS = (
    *_COUNTS,
    "scale_up",
    "full_mesh",
    "nic",
    "ram",
    "scale_up_bytes_per_s",
    "nic_bytes_per_s",
    "host_memory_bytes",
)


def field_of(key: str) -> str:
    """The field of `Gpu` that a key sets."""
    return _SHORT_KEYS[key][0] if key in _SHORT_KEYS else key


def read_fields(entries: Mapping[str, object]) -> dict[str, Any]:
    """The checked fields of `Gpu` that `entries`, whose keys are among `KEYS`, give."""
    fields: dict[str, Any] = {}
    for field, (key, written) in by_field(entries, field_of).items():
        if key in _SHORT_KEYS and not (written is None and field in _OPTIONAL):
            fields[field] = _RANGES[field].check(_SHORT_KEYS[key][1](written, key), key, written)
        else:
            fields[field] = check_field(field, written)
    return fields


def check_field(field: str, value: object) -> object:
    """`value` as the plain type of its field."""
    if field == "name":
        return check_name(value, field)
    if field == "architecture":
        return parse_choice(value, field, ARCHITECTURES)
    if field in _FLAGS:
        return parse_flag(value, field)
    if field in _COUNTS:
        return parse_count(value, field, most=MAX_GPUS)
    if value is None and field in _OPTIONAL:
        return None
    number = parse_count(value, field, least=0, most=2**63) if field.endswith("_bytes") else parse_number(value, field)
    return _RANGES[field].check(number, field, value)


def check_name(value: object, what: str) -> str:
    """A short, printable name on one line."""
    text = shown(value) if type(value) is int else value  # YAML reads 5090 as a number.
    name = " ".join(text.split()) if isinstance(text, str) else ""
    # A zero-width joiner is part of some scripts and emoji, though not printable alone.
    if not 0 < len(name) <= _LONGEST_NAME or not name.replace("\u200d", "").isprintable():
        raise InputError(f"{what} must be printable text of 1 to {_LONGEST_NAME} characters, not {shown(value)}")
    return name
