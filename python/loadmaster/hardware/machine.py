"""The machine that a checkpoint is placed on, written by hand or detected."""

import contextlib
import io
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, get_args

import msgspec

from loadmaster import limits
from loadmaster.errors import InputError, naming
from loadmaster.files import as_path, read_document
from loadmaster.files.records import Stored, known_fields, read_fields, record, without_format
from loadmaster.files.text import read_text
from loadmaster.files.writing import json_text, write_whole
from loadmaster.hardware import catalogue
from loadmaster.hardware.catalogue import Vendor
from loadmaster.hardware.gpu import quantity
from loadmaster.options import Checked, Option, checked, choice, count, each, read_arguments, switch
from loadmaster.results.document import Table
from loadmaster.results.text import Printable, paragraphs
from loadmaster.results.wording import counted
from loadmaster.units import format_bytes, format_rate, parse_bytes, parse_count, parse_rate, shown
from loadmaster.words import fold, parse_choice, parse_name

OperatingSystem: TypeAlias = Literal["linux", "macos", "windows"]
PathLike: TypeAlias = str | os.PathLike[str]

MAX_GPUS, MAX_INDEX = limits.MACHINE_GPUS, 4095
# A plan exports these to a shell, so a machine file from someone else must not be able to set any other.
_DEVICE_VARIABLES = ("CUDA_DEVICE_ORDER", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_OS_NAMES = {"linux": "Linux", "macos": "macOS", "windows": "Windows"}
_OS_SPELLINGS = {"mac": "macos", "mac_os": "macos", "darwin": "macos", "osx": "macos", "win32": "windows"}
# Words for a key that look nothing like it.
_MEANT = {"memory": "ram", "threads": "cores", "cpus": "cores"}
_MEANT_OF_A_GPU = {"vram": "memory", "model": "name"}


def _size(help: str, key: str, least: str = "0 B") -> Option:
    return quantity(help, least, f"{limits.BYTES} B", **{key: parse_bytes})._replace(help=help)


def _read_os(value: object, what: str) -> str:
    spelt = _OS_SPELLINGS.get(fold(value), value) if isinstance(value, str) else value
    return str(parse_choice(spelt, what, get_args(OperatingSystem)))


def _read_line(value: object, what: str) -> str:
    line = shown(value) if type(value) is int else value
    if not (isinstance(line, str) and len(line) <= limits.LINE and line.isprintable()):
        raise InputError(f"{what} must be one line of text, not {shown(value)}")
    return line


def _read_environment(value: Any, what: str) -> tuple[tuple[str, str], ...]:
    with contextlib.suppress(TypeError, ValueError):
        value = dict(value) if isinstance(value, tuple | list) else value
    variables = known_fields(value, _DEVICE_VARIABLES, what)
    return tuple((name, _read_line(setting, f"{what}: {name}")) for name, setting in variables.items())


_FREE = _size(
    "what is not in use, or for a unified GPU the most of the RAM that it may use; by default all, and for Apple 2/3 "
    "of up to 32 GiB and 3/4 of more",
    "free",
)
_BANDWIDTH = quantity("its bandwidth; by default the catalogue's", "1 GB/s", "1 PB/s", memory_bandwidth=parse_rate)


class MachineGpu(Checked, frozen=True):
    """One GPU of a machine. In a file, `count` repeats it, and what is left out comes from the catalogue."""

    index: Annotated[
        int, count("the number by which an engine knows it; by default its place", least=0, most=MAX_INDEX)
    ]
    name: Annotated[str, Option("any name, if `memory` is given", read=parse_name)]
    vendor: Annotated[Vendor, choice("its maker, by default from its name", Vendor)]
    total_bytes: Annotated[int, _size("what programs see; 0 for a detected card that tells no size", "memory")]
    free_bytes: Annotated[int, _FREE]
    memory_bytes_per_s: Annotated[float | None, _BANDWIDTH] = None
    unified: Annotated[bool, switch("its memory is the machine's RAM, and it is the only GPU")] = False
    uuid: Annotated[str | None, Option("as the driver gives it", read=parse_name)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_within("free", self.free_bytes, "memory", self.total_bytes)

    def __str__(self) -> str:
        return f"{self.index}:{self.name}"


_OS = choice("the system, by default macos with an Apple chip and else linux", OperatingSystem, _read_os)
_CPU = Option("the processor's name, which tells a desktop's likely RAM bandwidth from a server's", read=parse_name)
_RAM_RATE = quantity("the RAM's bandwidth; by default a unified GPU's", "100 MB/s", "1 PB/s", ram_bandwidth=parse_rate)
_DISK_RATE = quantity("how fast that disk is read", "100 kB/s", "10 TB/s", disk_bandwidth=parse_rate)
_GPUS = record("in a file, names such as `2x RTX 3090 + T4`, or a list of names and mappings", MachineGpu)
_ENVIRONMENT = Option(
    f"what must be set for each GPU's `index` to hold, among {', '.join(_DEVICE_VARIABLES)}", read=_read_environment
)
_WARNINGS = each(Option("what detection guessed or left out", read=_read_line), most=10_000)
_PATH = Option(
    "a folder or a file on the disk that holds the weights; by default the current folder", "FOLDER", as_path
)


class Machine(Checked, Stored, Printable, frozen=True, kw_only=True):
    """One computer: its memory, cores, disk and GPUs. A figure that is not known is None. A GB is 10^9 bytes."""

    _KIND: ClassVar[str] = "machine"

    os: Annotated[OperatingSystem, _OS]
    cpu: Annotated[str | None, _CPU] = None
    ram_bytes: Annotated[int, _size("all the RAM, or a container's limit if that is less", "ram", least="1 B")]
    available_bytes: Annotated[int, _size("the RAM that a new process can have; by default all", "available")]
    cores: Annotated[int, count("the physical cores that it can use; by default 8 a socket", most=65_536)]
    sockets: Annotated[int, count("processors", most=1024)] = 1
    ram_bytes_per_s: Annotated[float | None, _RAM_RATE] = None
    disk_free_bytes: Annotated[int | None, _size("the room on the disk that holds the weights", "disk_free")] = None
    disk_bytes_per_s: Annotated[float | None, _DISK_RATE] = None
    gpus: Annotated[tuple[MachineGpu, ...], each(_GPUS, most=MAX_GPUS)] = ()
    environment: Annotated[tuple[tuple[str, str], ...], _ENVIRONMENT] = ()
    warnings: Annotated[tuple[str, ...], _WARNINGS] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_within("available", self.available_bytes, "ram", self.ram_bytes)
        if self.cores < self.sockets:
            raise InputError(f"cores is {self.cores}, but sockets is {self.sockets}: count the cores of all sockets")
        for gpu in self.gpus:
            if sum(other.index == gpu.index for other in self.gpus) > 1:
                raise InputError(f"two GPUs have the index {gpu.index}: give each its own, or leave them all out")
            if gpu.unified and len(self.gpus) > 1:
                raise InputError(f"{gpu.name} shares the machine's RAM, so it must be the only GPU")
            if gpu.unified:
                _check_within(f"the memory of {gpu.name}, which is unified,", gpu.total_bytes, "ram", self.ram_bytes)

    def __repr__(self) -> str:
        return f"<Machine: {machine_in_words(self)}, {counted(len(self.gpus), 'GPU') if self.gpus else 'no GPU'}>"

    def __str__(self) -> str:
        cores = counted(self.cores, "core") + (f" in {self.sockets} sockets" if self.sockets > 1 else "")
        ram = f"{format_bytes(self.available_bytes)} available of {format_bytes(self.ram_bytes)}"
        disk = "free space unknown" if self.disk_free_bytes is None else f"{format_bytes(self.disk_free_bytes)} free"
        rows = [
            ("System", ", ".join(filter(None, (_OS_NAMES[self.os], self.cpu, cores)))),
            ("RAM", _with_rate(ram, self.ram_bytes_per_s)),
            ("Disk", _with_rate(disk, self.disk_bytes_per_s)),
            *([(f"GPU {gpu.index}", _gpu_summary(gpu)) for gpu in self.gpus] or [("GPU", "none")]),
            *(("Needs", f"{name}={value}") for name, value in self.environment),
        ]
        return paragraphs(Table((), rows, left=(0, 1)))

    @classmethod
    def load(cls, source: "MachineLike", /) -> "Machine":
        """A machine from the path of a YAML or JSON file, or from a mapping with the file's keys."""
        if isinstance(source, str) and re.fullmatch(r"[\w +]*", source) and not os.path.lexists(source):
            raise InputError(
                f"the machine {shown(source)} is not a file: write one with lines such as 'ram: 64GiB' and "
                "'gpus: RTX 4090', or have `loadmaster detect -o machine.yaml` write it"
            )
        return super().load(source)

    @classmethod
    def from_dict(cls, mapping: Mapping[str, object], /) -> "Machine":
        """A machine from the contents of a machine file, or from what `to_dict` gave. Only `ram` is required."""
        given = _given(without_format(mapping, "machine"), cls, "the machine", "gpus", _MEANT)
        if "ram_bytes" not in given:
            raise InputError("the machine has no ram: give it, as in 'ram: 64GiB'")
        gpus = _read_gpus(given.pop("gpus", ()), given["ram_bytes"])
        defaults = {
            "os": "macos" if any(gpu.vendor == "apple" for gpu in gpus) else "linux",
            "available_bytes": given["ram_bytes"],
            "cores": 8 * given.get("sockets", 1),
            "ram_bytes_per_s": next((gpu.memory_bytes_per_s for gpu in gpus if gpu.unified), None),
        }
        return cls(**(defaults | given), gpus=gpus)

    @classmethod
    @checked()
    def detect(
        cls,
        *,
        path: Annotated[PathLike | None, _PATH] = None,
        probe: Annotated[
            bool, switch("take a few seconds to measure the bandwidth of the RAM and of that disk")
        ] = False,
    ) -> "Machine":
        """This machine, as a process started from this one would find it. What had to be guessed is in `warnings`."""
        from loadmaster.hardware.detect import Host, survey  # Most programs never detect.

        found = survey(Host(), path=path, probe=probe)
        for rate in ("ram_bytes_per_s", "disk_bytes_per_s"):
            try:
                read_arguments(cls, {rate: found.get(rate)})
            except InputError as error:  # As on a machine that stalls.
                del found[rate]
                found["warnings"].append(f"the probe's {error}, so it is left out")
        return cls.from_dict(found)

    def to_dict(self) -> dict[str, Any]:
        """Every figure written out, so that it means the same whatever becomes of the catalogue."""
        return super().to_dict() | {"environment": dict(self.environment)}

    def save(self, path: PathLike) -> None:
        """Writes a machine file: JSON if its name ends in `.json`, and otherwise YAML."""
        is_json = as_path(path).suffix.lower() == ".json"
        write_whole(path, (f"{json_text(self.to_dict())}\n" if is_json else yaml_text(self)).encode())


MachineLike: TypeAlias = Machine | Mapping[str, object] | PathLike


def machine_in_words(machine: Machine) -> str:
    """Its cores and RAM."""
    return f"{counted(machine.cores, 'core')} and {format_bytes(machine.ram_bytes)} of RAM"


def yaml_text(machine: Machine, values: object = None) -> str:
    """A machine file, under a summary in comments, since exact sizes are hard to read. It has `values`, or all."""
    from ruamel.yaml import YAML  # It is slow to import.

    writer, text = YAML(pure=True), io.StringIO()
    writer.width = 4096
    writer.dump(values or machine.to_dict(), text)
    return "".join(f"# {line}\n" for line in str(machine).splitlines()) + text.getvalue()


def is_as_saved(path: Path) -> bool:
    """Whether a machine file is as `save` left it. People also type and edit them, and those are inputs."""
    values: Any = read_document(path)
    if not isinstance(values, Mapping) or not {"format", "available_bytes", "warnings"} <= values.keys():
        return False
    return read_text(path) in (f"{json_text(values)}\n", yaml_text(Machine.from_dict(values), values))


def _gpu_summary(gpu: MachineGpu) -> str:
    if gpu.unified:
        memory = f"may use {format_bytes(gpu.free_bytes)} of the RAM"
    elif gpu.total_bytes:
        memory = f"{format_bytes(gpu.free_bytes)} free of {format_bytes(gpu.total_bytes)}"
    else:
        memory = "memory unknown"
    return _with_rate(f"{gpu.name}, {memory}", gpu.memory_bytes_per_s)


def _with_rate(text: str, bytes_per_s: float | None) -> str:
    return text if bytes_per_s is None else f"{text}, {format_rate(bytes_per_s)}"


def _check_within(part: str, part_bytes: int, whole: str, whole_bytes: int) -> None:
    if part_bytes > whole_bytes:
        raise InputError(
            f"{part} is {format_bytes(part_bytes)} ({part_bytes:,} bytes), but can be no more than {whole}, "
            f"{format_bytes(whole_bytes)} ({whole_bytes:,} bytes)"
        )


def _given(mapping: Any, kind: type[Checked], what: str, also: str, meant: Mapping[str, str]) -> dict[str, Any]:
    """The fields that a file gives. A short key left blank is left out, whereas a saved None says unknown."""
    if isinstance(mapping, Mapping):
        for key in mapping:
            if isinstance(key, str) and fold(key) in meant:
                raise InputError(f"{what} has an unknown key {shown(key)}: did you mean {meant[fold(key)]!r}?")
        mapping = {key: value for key, value in mapping.items() if value is not None or key in kind.__struct_fields__}
    return read_fields(mapping, kind, what, [also])


def _read_gpus(written: object, ram_bytes: int) -> tuple[MachineGpu, ...]:
    """The GPUs of a list of names and mappings, or of one of either."""
    gpus: list[MachineGpu] = []
    for number, item in enumerate(_items(written), start=1):
        with naming(f"gpus, item {number}"):
            given = _given(item, MachineGpu, "the GPU", "count", _MEANT_OF_A_GPU)
            if "count" not in given and "index" not in given:  # Else its name is only a name, as in every saved file.
                given |= _counted_name(given.get("name", ""))
            copies, first = parse_count(given.pop("count", 1), "count", most=MAX_GPUS), given.pop("index", len(gpus))
            if copies > 1 and given.get("uuid"):
                raise InputError(f"a uuid belongs to one GPU, but count is {copies}: list them one by one")
            fields = _completed(given, ram_bytes)
            gpus += (MachineGpu(index=first + copy, **fields) for copy in range(copies))
        if len(gpus) > MAX_GPUS:
            raise InputError(f"a machine may have at most {MAX_GPUS} GPUs, and gpus lists more")
    return tuple(gpus)


def _items(written: object) -> Iterator[object]:
    """A mapping for each."""
    for item in written if isinstance(written, list | tuple) else [written]:
        if isinstance(item, str):
            # A plus sign that ends a word, as in `Ryzen AI Max+ 395`, joins nothing.
            names = re.split(r"(?i)(?<!max)\+|,", item, maxsplit=2 * MAX_GPUS)
            yield from ({"name": name} for name in names if name.strip().casefold() not in ("", "none", "0"))
        elif item is None or type(item) is int:  # YAML reads 4090 as a number.
            yield from [{"name": item}] if item else []
        else:
            yield msgspec.structs.asdict(item) if isinstance(item, MachineGpu) else item


def _counted_name(name: str) -> dict[str, str]:
    """From `2x RTX 3090` or `RTX 3090 x2`. A count has three digits at most, or `7900 XT` would be 7900 of `T`."""
    first = re.fullmatch(r"(?i)(?P<count>[0-9]{1,3}) ?[x\u00d7*] ?(?P<name>.+)", name)
    parts = first or re.fullmatch(r"(?i)(?P<name>.+) [x\u00d7*] ?(?P<count>[0-9]{1,3})", name)
    return parts.groupdict() if parts else {}


def _completed(given: dict[str, Any], ram_bytes: int) -> dict[str, Any]:
    """Adds what the catalogue, or else a default, says of the fields that were left out."""
    name = given.get("name", "GPU")
    listed = catalogue.find(name, memory_bytes=given.get("total_bytes"), ram_bytes=ram_bytes)
    vendor = listed.vendor if listed else catalogue.vendor_in(name)
    fields = {
        "name": name,
        "vendor": vendor,
        "memory_bytes_per_s": listed.memory_bytes_per_s if listed else None,
        "unified": listed.total_bytes is None if listed else given.get("vendor", vendor) == "apple",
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
    similar = catalogue.suggestion(given["name"], catalogue.entries())
    advice = f"{similar} If not, give" if similar else "give"
    raise InputError(f"unknown GPU {shown(given['name'])}: {advice} its size too, as in '{{name: ..., memory: 24GiB}}'")
