"""The machine that a checkpoint is placed on."""

import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from msgspec.structs import force_setattr

from loadmaster.errors import InputError, naming
from loadmaster.files import as_path, check_format, file_label, read_document
from loadmaster.files.text import read_text
from loadmaster.files.writing import json_text, write_json, write_whole
from loadmaster.hardware.machine.fields import MAX_GPUS, OperatingSystem, check_field, read_fields
from loadmaster.hardware.machine.gpu import MachineGpu, check_within, read_gpus
from loadmaster.record import json_values
from loadmaster.results.text import Printable, table
from loadmaster.units import format_bytes, format_rate, shown
from loadmaster.words import parse_flag

_FORMAT_VERSION = 1
_DEFAULT_CORES = 8
_OS_NAMES = {"linux": "Linux", "macos": "macOS", "windows": "Windows"}


class Machine(Printable, frozen=True, kw_only=True):
    """One computer: its memory, cores, disk and GPUs. A figure that is not known is None."""

    os: OperatingSystem
    cpu: str | None = None
    ram_bytes: int
    """All the RAM, or a container's limit if that is less."""
    available_bytes: int
    """The RAM that a new process can have."""
    cores: int
    """The physical cores that a new process can use."""
    sockets: int = 1
    ram_bytes_per_s: float | None = None
    disk_free_bytes: int | None = None
    disk_bytes_per_s: float | None = None
    gpus: tuple[MachineGpu, ...] = ()
    environment: tuple[tuple[str, str], ...] = ()
    """The variables that must be set for each GPU's `index` to mean what was detected."""
    warnings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for field in self.__struct_fields__:
            force_setattr(self, field, check_field(field, getattr(self, field)))
        check_within("available", self.available_bytes, "ram", self.ram_bytes)
        if self.cores < self.sockets:
            raise InputError(f"cores is {self.cores}, but sockets is {self.sockets}: count the cores of all sockets")
        force_setattr(self, "gpus", _checked_gpus(self.gpus, self.ram_bytes))

    def __repr__(self) -> str:
        return f"<Machine: {machine_in_words(self)}, {len(self.gpus) or 'no'} GPU{'s' * (len(self.gpus) > 1)}>"

    def __str__(self) -> str:
        cores = _cores(self) + (f" in {self.sockets} sockets" if self.sockets > 1 else "")
        ram = f"{format_bytes(self.available_bytes)} available of {format_bytes(self.ram_bytes)}"
        disk = "free space unknown" if self.disk_free_bytes is None else f"{format_bytes(self.disk_free_bytes)} free"
        rows = [
            ("System", ", ".join(filter(None, (_OS_NAMES[self.os], self.cpu, cores)))),
            ("RAM", _with_rate(ram, self.ram_bytes_per_s)),
            ("Disk", _with_rate(disk, self.disk_bytes_per_s)),
            *([(f"GPU {gpu.index}", _gpu_summary(gpu)) for gpu in self.gpus] or [("GPU", "none")]),
            *(("Needs", f"{name}={value}") for name, value in self.environment),
        ]
        return table(rows, left=(0, 1))

    @classmethod
    def load(cls, source: "MachineLike", /) -> "Machine":
        """A machine from the path of a YAML or JSON file, or from a mapping with the file's keys."""
        if isinstance(source, Machine):
            return source
        if isinstance(source, Mapping):
            return cls.from_dict(source)
        path = _path_of_file(source)
        document: Any = read_document(path)
        with naming(file_label(path)):
            return cls.from_dict(document)

    @classmethod
    def from_dict(cls, mapping: Mapping[str, object], /) -> "Machine":
        """A machine from the contents of a machine file, or from what `to_dict` gave. Only `ram` is required."""
        if isinstance(mapping, Mapping) and "format" in mapping:  # First, since a newer format may have new keys.
            check_format(mapping["format"], "machine", _FORMAT_VERSION)
        given = read_fields(mapping, ("format", *cls.__struct_fields__), "the machine")
        if "format" in given:
            check_format(given.pop("format"), "machine", _FORMAT_VERSION)
        if "ram_bytes" not in given:
            raise InputError("the machine has no ram: give it, as in 'ram: 64GiB'")
        gpus = read_gpus(given.pop("gpus", ()), given["ram_bytes"])
        defaults = {
            "os": "macos" if any(gpu.vendor == "apple" for gpu in gpus) else "linux",
            "available_bytes": given["ram_bytes"],
            "cores": _DEFAULT_CORES * given.get("sockets", 1),
            "ram_bytes_per_s": next((gpu.memory_bytes_per_s for gpu in gpus if gpu.unified), None),
        }
        return cls(**(defaults | given), gpus=gpus)

    @classmethod
    def detect(cls, *, path: "PathLike | None" = None, probe: bool = False) -> "Machine":
        """This machine, as a process started from this one would find it. What had to be guessed is in `warnings`.

        `path` is a folder or a file on the disk that holds the weights, by default the current folder.
        `probe` takes a few seconds to measure the bandwidth of the RAM and of that disk.
        """
        from loadmaster.hardware.detect.host import Host  # Most programs never detect.
        from loadmaster.hardware.detect.survey import survey

        where = None if path is None else as_path(path, "path")
        return cls(**survey(Host(), path=where, probe=parse_flag(probe, "probe")))

    def to_dict(self) -> dict[str, Any]:
        """Every figure written out, so that it means the same whatever becomes of the catalogue."""
        values = json_values(self) | {"environment": dict(self.environment)}
        return {"format": f"loadmaster.machine/{_FORMAT_VERSION}", **values}

    def save(self, path: "PathLike") -> None:
        """Writes a machine file: JSON if its name ends in `.json`, and otherwise YAML."""
        target = as_path(path)
        if target.suffix.lower() == ".json":
            write_json(target, self.to_dict())
        else:
            write_whole(target, yaml_text(self).encode())


PathLike: TypeAlias = str | os.PathLike[str]
MachineLike: TypeAlias = Machine | Mapping[str, object] | PathLike


def machine_in_words(machine: Machine) -> str:
    """Its cores and RAM."""
    return f"{_cores(machine)} and {format_bytes(machine.ram_bytes)} of RAM"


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


def _path_of_file(source: object) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a machine must be a Machine, a mapping or the path of a machine file, not {shown(source)}")
    path = as_path(source, "the machine")
    if re.fullmatch(r"[\w +]+", str(path)) and not os.path.lexists(path):  # Hardware, where its file was expected.
        raise InputError(
            f"the machine {shown(str(path))} is not a file: write one with lines such as 'ram: 64GiB' and "
            "'gpus: RTX 4090', or have `loadmaster detect -o machine.yaml` write it"
        )
    return path


def _checked_gpus(gpus: object, ram_bytes: int) -> tuple[MachineGpu, ...]:
    if not isinstance(gpus, tuple | list) or len(gpus) > MAX_GPUS or not all(isinstance(g, MachineGpu) for g in gpus):
        raise InputError(f"gpus must be a list of at most {MAX_GPUS} GPUs, not {shown(gpus)}")
    indices = [gpu.index for gpu in gpus]
    for gpu in gpus:
        if indices.count(gpu.index) > 1:
            raise InputError(f"two GPUs have the index {gpu.index}: give each its own, or leave them all out")
        if gpu.unified and len(gpus) > 1:
            raise InputError(f"{gpu.name} shares the machine's RAM, so it must be the only GPU, not one of {len(gpus)}")
        if gpu.unified:
            check_within(f"the memory of {gpu.name}, which is unified,", gpu.total_bytes, "ram", ram_bytes)
    return tuple(gpus)


def _cores(machine: Machine) -> str:
    return f"{machine.cores} core{'s' * (machine.cores > 1)}"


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
