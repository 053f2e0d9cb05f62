"""The GPUs that a plan may use, from a shorthand such as `64xH100` or from a cluster file."""

import functools
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, TypeAlias

from loadmaster import limits
from loadmaster.errors import InputError, naming
from loadmaster.files.records import Stored, known_fields, read_fields, record, without_format
from loadmaster.hardware.gpu import MAX_GPUS, Gpu, changed_gpu, load_gpu
from loadmaster.options import Checked, Option, count, each
from loadmaster.units import parse_count, parse_number, shown
from loadmaster.words import fold

_LINKS = ("gpus_per_node", "scale_up_bytes_per_s", "nic_bytes_per_s")
_NODE_KEYS = (*_LINKS, "scale_up_domain", "scale_up", "full_mesh", "nic", "ram", "host_memory_bytes")
"""Those of a `Gpu` that its group may set."""
_GROUP_KEYS = ("gpu", "count", "price_per_gpu_hour", *_NODE_KEYS)
_TERM = re.compile(r"(-?[0-9][0-9_,.]*k?) ?[x\u00d7*] ?(.*)", re.IGNORECASE)
_CHEAPEST, _DEAREST = 1e-6, 1e9  # Far apart, since the currency is the user's.


def parse_price(value: object, what: str, least: float = _CHEAPEST) -> float:
    """With or without a dollar sign."""
    price = parse_number(value.strip().strip("$") if isinstance(value, str) else value, what)
    if not least <= price <= _DEAREST:
        raise InputError(f"{what} must be from {least:g} to {_DEAREST:g}, or left out, not {shown(value)}")
    return price


_GPU = Option(
    "a name from the catalogue; or a mapping, with changes to the entry `base` or a description from scratch",
    read=lambda source, _: load_gpu(source),
)


class GpuGroup(Checked, frozen=True):
    """Some GPUs of one type. They need not fill whole nodes. A file's group may also set the GPU's node and links."""

    gpu: Annotated[Gpu, _GPU]
    count: Annotated[int, count("GPUs in all", most=MAX_GPUS)]
    price_per_gpu_hour: Annotated[float | None, Option("the rent; without it, no cost is shown", read=parse_price)] = (
        None
    )

    def __str__(self) -> str:
        return f"{self.count}x{self.gpu.name}"


class Cluster(Checked, Stored, frozen=True):
    """One or more groups of GPUs. A file with one group may have that group's keys at its top level."""

    _KIND: ClassVar[str] = "cluster"

    groups: Annotated[
        tuple[GpuGroup, ...], each(record("its GPUs, by type", GpuGroup), least=1, most=limits.GPU_GROUPS)
    ]

    def __post_init__(self) -> None:
        super().__post_init__()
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
        if isinstance(source, str) and not names_a_file(source):
            return _of_shorthand(source)
        return super().load(source)

    @classmethod
    def from_dict(cls, mapping: Mapping[str, object], /) -> "Cluster":
        """A cluster from the contents of a cluster file, or from what `to_dict` gave."""
        entries = known_fields(without_format(mapping, "cluster"), ("groups", *_GROUP_KEYS), "the cluster")
        if "groups" not in entries:
            return cls((_read_group(entries),))
        listed, groups = entries.pop("groups"), []
        if entries:
            raise InputError(f"the cluster has groups, so {', '.join(entries)} must go inside a group")
        if not isinstance(listed, list | tuple):
            raise InputError(f"groups must be a list, each item with a gpu and a count, not {shown(listed)}")
        check_group_count(len(listed))
        for number, group in enumerate(listed, start=1):
            with naming(f"group {number}"):
                groups.append(_read_group(known_fields(group, _GROUP_KEYS, "it")))
        return cls(tuple(groups))


ClusterLike: TypeAlias = Cluster | Mapping[str, object] | str | os.PathLike[str]


@functools.lru_cache(256)
def _of_shorthand(text: str) -> Cluster:
    counts: Counter[Gpu] = Counter()
    with naming(f"cluster {shown(text)}"):
        for gpus, name in shorthand_terms(text):
            counts[load_gpu(name)] += gpus
        return Cluster(tuple(GpuGroup(gpu, gpus) for gpu, gpus in counts.items()))


def _read_group(entries: dict[str, Any]) -> GpuGroup:
    if missing := [key for key in ("gpu", "count") if entries.get(key) is None]:
        raise InputError(f"no {' and no '.join(missing)}: a group needs both, such as 'gpu: H100' and 'count: 64'")
    node = read_fields({key: value for key, value in entries.items() if key in _NODE_KEYS}, Gpu, "the group")
    gpu = load_gpu(entries["gpu"], fallback={name: node[name] for name in _LINKS if name in node})
    return GpuGroup(changed_gpu(gpu, node), entries["count"], entries.get("price_per_gpu_hour"))


def names_a_file(text: str) -> bool:
    """A stray file named `8xH100` must not change what the shorthand means."""
    plain = re.sub(r"(?i)MI250X ?/ ?MI250", "", text)  # As AMD's driver names both.
    if text.lower().endswith((".yaml", ".yml", ".json")) or "/" in plain or os.sep in plain:
        return True
    return not _TERM.fullmatch(text) and os.path.isfile(text)  # noqa: PTH113 (Path.is_file raises on a long name)


def names_a_cluster(source: object) -> bool:
    """Whether it is one, and not a single type of GPU."""
    if isinstance(source, str):
        return names_a_file(source) or bool(_TERM.match(source.strip()))
    if isinstance(source, Mapping):
        return any(fold(str(key)) in ("gpu", "groups") for key in source)
    return isinstance(source, Cluster | os.PathLike)


def check_group_count(count: int) -> None:
    """Comes before any group is read."""
    if count > limits.GPU_GROUPS:
        raise InputError(f"at most {limits.GPU_GROUPS:,} groups of GPUs can be listed, not {count:,}: join those alike")


def shorthand_terms(text: str, *, least: int = 1) -> Iterator[tuple[int, str]]:
    """Each count and name in `32xH100+64xA100`."""
    check_group_count(text.count("+") + 1)
    for term in text.split("+"):
        if not (parts := _TERM.fullmatch(" ".join(term.split()))) or not parts[2]:
            raise InputError("expected a count and a GPU, such as 8xH100 or 32xH100+64xA100, or a cluster file's path")
        yield parse_count(parts[1], "the number of GPUs", least=least, most=MAX_GPUS), parts[2]
