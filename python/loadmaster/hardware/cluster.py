"""The GPUs that a plan may use, from a shorthand such as `64xH100` or from a cluster file."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import force_setattr

from loadmaster import limits
from loadmaster.errors import InputError, naming
from loadmaster.files import check_format, file_label, known_fields, read_document
from loadmaster.files.writing import write_json
from loadmaster.hardware.gpu import Gpu, changed_gpu, load_gpu
from loadmaster.hardware.gpu_fields import KEYS, MAX_GPUS, SYSTEM_KEYS, field_of
from loadmaster.record import Record
from loadmaster.units import parse_count, parse_number, shown

_FORMAT_VERSION = 1
_GROUP_KEYS = ("gpu", "count", "price_per_gpu_hour", *SYSTEM_KEYS)
_FILE_SUFFIXES = (".yaml", ".yml", ".json")
_TWO_MODELS = re.compile(r"MI250X ?/ ?MI250", re.IGNORECASE)  # As AMD's driver names both.
_TERM = re.compile(r"(-?[0-9][0-9_,.]*k?) ?[x\u00d7*] ?(.*)", re.IGNORECASE)
_PRICE_RANGE = (1e-6, 1e9)  # Wide, since the currency is the user's.


class GpuGroup(Record, frozen=True):
    """Some GPUs of one type. They need not fill whole nodes."""

    gpu: Gpu
    count: int
    price_per_gpu_hour: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.gpu, Gpu):
            raise InputError(f"gpu must be a Gpu, not {shown(self.gpu)}")
        force_setattr(self, "count", parse_count(self.count, "count", most=MAX_GPUS))
        if self.price_per_gpu_hour is not None:
            force_setattr(self, "price_per_gpu_hour", parse_price(self.price_per_gpu_hour, "price_per_gpu_hour"))

    def __str__(self) -> str:
        return f"{self.count}x{self.gpu.name}"


class Cluster(Record, frozen=True):
    """One or more groups of GPUs."""

    groups: tuple[GpuGroup, ...]

    def __post_init__(self) -> None:
        is_list = isinstance(self.groups, tuple | list)
        if not is_list or not self.groups or not all(isinstance(group, GpuGroup) for group in self.groups):
            raise InputError(f"groups must be a list of one or more groups of GPUs, not {shown(self.groups)}")
        force_setattr(self, "groups", tuple(self.groups))
        if self.gpus > MAX_GPUS:
            raise InputError(f"a cluster may have at most {MAX_GPUS:,} GPUs, not {self.gpus:,}")

    def __str__(self) -> str:
        return "+".join(map(str, self.groups))

    def __repr__(self) -> str:
        return f"<Cluster {self}>"

    @property
    def gpus(self) -> int:
        """How many GPUs there are in all."""
        return sum(group.count for group in self.groups)

    @classmethod
    def load(cls, source: "ClusterLike", /) -> "Cluster":
        """A cluster from `64xH100`, `32xH100+64xA100`, the path of a YAML or JSON file, or a mapping."""
        if isinstance(source, Cluster):
            return source
        if isinstance(source, Mapping):
            return cls.from_dict(source)
        if isinstance(source, str) and not names_a_file(source):
            with naming(f"cluster {shown(source)}"):
                return _from_shorthand(source)
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"a cluster must be text such as '64xH100', a path or a mapping, not {shown(source)}")
        path = Path(os.fsdecode(source))
        document: Any = read_document(path)
        with naming(file_label(path)):
            return cls.from_dict(document)

    @classmethod
    def from_dict(cls, mapping: Mapping[str, object], /) -> "Cluster":
        """A cluster from the contents of a cluster file, or from what `to_dict` gave."""
        if isinstance(mapping, Mapping) and "format" in mapping:  # First, since a newer format may have new keys.
            check_format(mapping["format"], "cluster", _FORMAT_VERSION)
        entries = known_fields(mapping, ("format", "groups", *_GROUP_KEYS), "the cluster")
        if "format" in entries:
            check_format(entries.pop("format"), "cluster", _FORMAT_VERSION)
        if "groups" not in entries:
            return cls((_read_group(entries),))
        listed = entries.pop("groups")
        if entries:
            raise InputError(f"the cluster has groups, so {', '.join(entries)} must go inside a group")
        if not isinstance(listed, list | tuple):
            raise InputError(f"groups must be a list, each item with a gpu and a count, not {shown(listed)}")
        check_group_count(len(listed))
        groups = []
        for number, group in enumerate(listed, start=1):
            entries = known_fields(group, _GROUP_KEYS, f"group {number}")
            with naming(f"group {number}"):
                groups.append(_read_group(entries))
        return cls(tuple(groups))

    def to_dict(self) -> dict[str, Any]:
        """Every figure written out, so that it means the same whatever becomes of the catalogue."""
        return {"format": f"loadmaster.cluster/{_FORMAT_VERSION}", "groups": msgspec.to_builtins(list(self.groups))}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `to_dict` as JSON, which `load` reads back."""
        write_json(path, self.to_dict())


ClusterLike: TypeAlias = Cluster | Mapping[str, object] | str | os.PathLike[str]


def names_a_file(text: str) -> bool:
    """A stray file named `8xH100` must not change what the shorthand means."""
    plain = _TWO_MODELS.sub("", text)
    if text.lower().endswith(_FILE_SUFFIXES) or "/" in plain or os.sep in plain:
        return True
    return not _TERM.fullmatch(text) and os.path.isfile(text)  # noqa: PTH113 (Path.is_file raises on a long name)


def check_group_count(count: int) -> None:
    """Comes before any group is read."""
    if count > limits.GPU_GROUPS:
        raise InputError(f"at most {limits.GPU_GROUPS:,} groups of GPUs can be listed, not {count:,}: join those alike")


def shorthand_terms(text: str, *, least: int = 1) -> Iterator[tuple[int, str]]:
    """Each count and name in `32xH100+64xA100`."""
    check_group_count(text.count("+") + 1)
    for part in text.split("+"):
        term = " ".join(part.split())
        parts = _TERM.fullmatch(term)
        if not parts:
            raise InputError(_why_not_a_term(term))
        count = parse_count(parts[1], "the number of GPUs", least=least, most=MAX_GPUS)
        if not parts[2]:
            raise InputError(f"the GPU's name is missing, as in {count}xH100")
        yield count, parts[2]


def _from_shorthand(text: str) -> Cluster:
    counts: Counter[Gpu] = Counter()
    for count, name in shorthand_terms(text):
        counts[load_gpu(name)] += count
    return Cluster(tuple(GpuGroup(gpu, count) for gpu, count in counts.items()))


def _why_not_a_term(term: str) -> str:
    try:
        load_gpu(term)
    except InputError:
        return "expected a count and a GPU, such as 64xH100 or 32xH100+64xA100, or the path of a cluster file"
    return f"the number of GPUs is missing, as in 8x{term}"


def _read_group(entries: dict[str, Any]) -> GpuGroup:
    if missing := [key for key in ("gpu", "count") if entries.get(key) is None]:
        raise InputError(f"no {' and no '.join(missing)}: a group needs both, such as 'gpu: H100' and 'count: 64'")
    system = {key: value for key, value in entries.items() if key in SYSTEM_KEYS}
    gpu = entries["gpu"]
    if isinstance(gpu, Mapping):
        gpu = known_fields(gpu, ("base", *KEYS), "gpu")
        if "base" not in gpu:  # A GPU described from scratch may leave its node and links to the group.
            lacking = {"gpus_per_node", "scale_up_bytes_per_s", "nic_bytes_per_s"} - set(map(field_of, gpu))
            gpu |= {key: value for key, value in system.items() if field_of(key) in lacking}
    return GpuGroup(changed_gpu(load_gpu(gpu), system), entries["count"], entries.get("price_per_gpu_hour"))


def parse_price(value: object, what: str) -> float:
    """That of a GPU for an hour."""
    price = parse_number(value.strip().strip("$") if isinstance(value, str) else value, what)
    least, most = _PRICE_RANGE
    if not least <= price <= most:
        raise InputError(f"{what} must be from {least:f} to {most:,.0f}, or left out, not {shown(value)}")
    return price
