"""One GPU of a machine, and the `gpus` of a machine file."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import force_setattr

from loadmaster.errors import InputError, naming
from loadmaster.hardware.machine import catalogue
from loadmaster.hardware.machine.fields import MAX_GPUS, Vendor, check_field, read_fields
from loadmaster.record import Record
from loadmaster.units import format_bytes, shown

# Not `2x` followed by anything, which would read `7900 XT` as 7900 of `T`.
_COUNT_FIRST = re.compile(r"([0-9]{1,3}) ?[x\u00d7*] ?(.+)", re.IGNORECASE)
_COUNT_LAST = re.compile(r"(.+) [x\u00d7*] ?([0-9]{1,3})", re.IGNORECASE)
# A plus sign that ends a word, as in `Ryzen AI Max+ 395`, joins nothing.
_AND = re.compile(r"(?<!max)\+|,", re.IGNORECASE)


class MachineGpu(Record, frozen=True):
    """One GPU of a machine."""

    index: int
    """The number by which an engine started in the same environment knows it."""
    name: str
    vendor: Vendor
    total_bytes: int
    """0 only for a detected card whose size nothing would tell, so that nothing is placed on it."""
    free_bytes: int
    """For a unified GPU, the most of the shared pool that it may use."""
    memory_bytes_per_s: float | None = None
    unified: bool = False
    """Whether its memory is the machine's RAM."""
    uuid: str | None = None

    def __post_init__(self) -> None:
        for field in self.__struct_fields__:
            force_setattr(self, field, check_field(field, getattr(self, field)))
        check_within("free", self.free_bytes, "memory", self.total_bytes)

    def __str__(self) -> str:
        return f"{self.index}:{self.name}"


def check_within(part: str, part_bytes: int, whole: str, whole_bytes: int) -> None:
    """Refuses a part that is larger than its whole."""
    if part_bytes > whole_bytes:
        raise InputError(
            f"{part} is {format_bytes(part_bytes)} ({part_bytes:,} bytes), but can be no more than {whole}, "
            f"{format_bytes(whole_bytes)} ({whole_bytes:,} bytes)"
        )


def read_gpus(written: object, ram_bytes: int) -> tuple[MachineGpu, ...]:
    """The GPUs of a list of names and mappings, or of one of either."""
    gpus: list[MachineGpu] = []
    for number, item in enumerate(_items(written), start=1):
        with naming(f"gpus, item {number}"):
            given = _given_fields(item)
            count, first = given.pop("count", 1), given.pop("index", len(gpus))
            if count > 1 and given.get("uuid"):
                raise InputError(f"a uuid belongs to one GPU, but count is {count}: list them one by one")
            fields = _completed(given, ram_bytes)
            gpus += (MachineGpu(index=first + copy, **fields) for copy in range(count))
        if len(gpus) > MAX_GPUS:
            raise InputError(f"a machine may have at most {MAX_GPUS} GPUs, and gpus lists more")
    return tuple(gpus)


def _items(written: object) -> Iterator[object]:
    for item in written if isinstance(written, list | tuple) else [written]:
        if isinstance(item, str):
            names = _AND.split(item, maxsplit=2 * MAX_GPUS)  # A longer list is refused before its end.
            yield from (name for name in names if name.strip().casefold() not in ("", "none", "0"))
        elif type(item) is not int or item:
            yield item


def _given_fields(item: object) -> dict[str, Any]:
    if isinstance(item, MachineGpu):
        item = {field: getattr(item, field) for field in item.__struct_fields__}
    elif not isinstance(item, Mapping):
        if type(item) not in (str, int):
            raise InputError(f"expected a name such as 'RTX 4090', or a mapping with a memory, not {shown(item)}")
        item = {"name": item}
    given = read_fields(item, (*MachineGpu.__struct_fields__, "count"), "the GPU")
    name = given.get("name", "")
    if "count" in given or "index" in given:  # Its name is only a name, as it is in every saved file.
        return given
    if parts := _COUNT_FIRST.fullmatch(name):
        return given | {"count": check_field("count", parts[1]), "name": parts[2]}
    if parts := _COUNT_LAST.fullmatch(name):
        return given | {"count": check_field("count", parts[2]), "name": parts[1]}
    return given


def _completed(given: dict[str, Any], ram_bytes: int) -> dict[str, Any]:
    """Adds what the catalogue, or else a default, says of the fields that were left out."""
    name = given.get("name", "GPU")
    listed = catalogue.find(name, memory_bytes=given.get("total_bytes"), ram_bytes=ram_bytes)
    vendor = listed.vendor if listed else catalogue.vendor_in(name)
    fields = {
        "name": name,
        "vendor": vendor,
        "memory_bytes_per_s": listed.memory_bytes_per_s if listed else None,
        "unified": listed.unified if listed else given.get("vendor", vendor) == "apple",
    } | given
    if "total_bytes" not in fields:
        fields["total_bytes"] = ram_bytes if fields["unified"] else _listed_bytes(given, listed)
    has_working_set = fields["unified"] and fields["vendor"] == "apple"
    most = catalogue.metal_working_set_bytes(ram_bytes) if has_working_set else fields["total_bytes"]
    return {"free_bytes": min(most, fields["total_bytes"])} | fields


def _listed_bytes(given: dict[str, Any], listed: catalogue.ListedGpu | None) -> int:
    if listed and listed.total_bytes:
        return listed.total_bytes
    if listed or "name" not in given:
        raise InputError("no memory: give it, as in 'memory: 24GiB'")
    nearest = catalogue.nearest_name(given["name"])
    advice = f"did you mean {nearest!r}? If not, give" if nearest else "give"
    raise InputError(f"unknown GPU {shown(given['name'])}: {advice} its size too, as in '{{name: ..., memory: 24GiB}}'")
