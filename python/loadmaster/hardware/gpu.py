"""A type of GPU, with the node and the links around it."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import force_setattr

from loadmaster.errors import InputError
from loadmaster.files import known_fields
from loadmaster.hardware import gpu_catalogue
from loadmaster.hardware.gpu_fields import BEFORE_AMPERE, KEYS, check_field, read_fields
from loadmaster.record import Record
from loadmaster.units import GIB

_DEFAULTS: dict[str, Any] = {
    "architecture": "other",
    "fp8_flops": None,
    "matmul_flops": None,
    "power_w": None,
    "full_mesh": False,
}
_REQUIRED = {
    "name": "name",
    "memory_bytes": "memory",
    "peak_flops": "peak",
    "memory_bytes_per_s": "memory_bandwidth",
    "gpus_per_node": "gpus_per_node",
    "scale_up_bytes_per_s": "scale_up",
    "nic_bytes_per_s": "nic",
}


class Gpu(Record, frozen=True):
    """One accelerator. Rates are per GPU and per direction, and speeds are without sparsity."""

    name: str
    architecture: str
    memory_bytes: int
    """All that a program can see, which is less than the size on the box."""
    peak_flops: float
    """The datasheet's 16-bit matmul speed."""
    fp8_flops: float | None
    matmul_flops: float | None
    """The best 16-bit matmul that has been measured."""
    has_bf16: bool
    memory_bytes_per_s: float
    power_w: float | None
    gpus_per_node: int
    scale_up_domain: int
    """How many GPUs reach each other over the scale-up link: usually a node, but a whole rack of GB200."""
    scale_up_bytes_per_s: float
    full_mesh: bool
    """Whether the domain has no switch, so that a pair of GPUs gets one of `scale_up_domain - 1` links."""
    nic_bytes_per_s: float
    host_memory_bytes: int
    """The RAM of one node, which offloading uses. 0 where it is the GPUs' own memory."""

    def __post_init__(self) -> None:
        for field in self.__struct_fields__:
            force_setattr(self, field, check_field(field, getattr(self, field)))
        if self.matmul_flops is not None and self.matmul_flops > self.peak_flops:
            raise InputError(
                f"a measured matmul of {self.matmul_flops / 1e12:g} TFLOP/s "
                f"cannot be above the peak of {self.peak_flops / 1e12:g} TFLOP/s"
            )
        if self.scale_up_domain % self.gpus_per_node and self.gpus_per_node % self.scale_up_domain:
            raise InputError(
                f"scale_up_domain is {self.scale_up_domain}, but must be whole nodes or an equal part of one, "
                f"and gpus_per_node is {self.gpus_per_node}"
            )
        if self.scale_up_domain == 1:
            force_setattr(self, "full_mesh", False)  # It would have no links to divide its rate among.

    def __str__(self) -> str:
        return self.name


def load_gpu(source: object) -> Gpu:
    """A catalogue entry by any of its usual names, such as `h100`, or a GPU as a cluster file describes it."""
    if isinstance(source, Gpu):
        return source
    entries = known_fields(
        source if isinstance(source, Mapping) else gpu_catalogue.find(source), ("base", *KEYS), "gpu"
    )
    base = entries.pop("base", None)
    fields = read_fields(entries)
    if base is not None:
        return _with_fields(load_gpu(gpu_catalogue.find(base)), fields)
    if missing := [key for field, key in _REQUIRED.items() if field not in fields]:
        raise InputError(f"gpu needs {', '.join(missing)}, or a base to take them from, such as 'base: H100'")
    implied = {"scale_up_domain": fields["gpus_per_node"], "has_bf16": fields.get("architecture") not in BEFORE_AMPERE}
    implied["host_memory_bytes"] = _usual_ram_bytes(fields["memory_bytes"], fields["gpus_per_node"])
    return Gpu(**(_DEFAULTS | implied | fields))


def _usual_ram_bytes(memory_bytes: int, gpus_per_node: int) -> int:
    """What NVIDIA's DGX servers have: 512 GiB beside eight GPUs of 32 GB, 1 TiB with 40 GB, and 2 TiB from 80 GB on."""
    for_each_gpu = min(1 << (2 * memory_bytes - 1).bit_length(), 256 * GIB)
    return min(gpus_per_node * for_each_gpu, 4096 * GIB)


def changed_gpu(gpu: Gpu, changes: Mapping[str, object]) -> Gpu:
    """A copy with some fields, or keys of a cluster file, changed, and what depends on them kept in step."""
    return _with_fields(gpu, read_fields(known_fields(changes, KEYS, "gpu")))


def _with_fields(gpu: Gpu, changes: dict[str, Any]) -> Gpu:
    fields = msgspec.structs.asdict(gpu)
    if "peak_flops" in changes:
        for speed in ("fp8_flops", "matmul_flops"):
            if fields[speed] is not None:
                fields[speed] *= changes["peak_flops"] / gpu.peak_flops
    node = changes.get("gpus_per_node", gpu.gpus_per_node)
    if node != gpu.gpus_per_node:
        if gpu.host_memory_bytes == _usual_ram_bytes(gpu.memory_bytes, gpu.gpus_per_node):
            fields["host_memory_bytes"] = _usual_ram_bytes(gpu.memory_bytes, node)
        is_rack = gpu.scale_up_domain > gpu.gpus_per_node
        fields["scale_up_domain"] = max(gpu.scale_up_domain // node, 1) * node if is_rack else node
    domain = changes.get("scale_up_domain", fields["scale_up_domain"])
    if changes.get("full_mesh", gpu.full_mesh) and gpu.full_mesh and 1 < domain < gpu.scale_up_domain:
        # The links to the missing GPUs lead nowhere.
        fields["scale_up_bytes_per_s"] *= (domain - 1) / (gpu.scale_up_domain - 1)
    return Gpu(**(fields | changes))
