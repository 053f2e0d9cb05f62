"""The memory and bandwidth of GPUs by name: those of `data/gpus.json`, and those of `data/machine_gpus.json`."""

import functools
import re
from difflib import get_close_matches
from typing import Any

from loadmaster.files import read_builtin
from loadmaster.hardware import gpu_catalogue
from loadmaster.hardware.machine.fields import Vendor
from loadmaster.record import Record
from loadmaster.units import GIB, parse_bytes, parse_rate
from loadmaster.words import squeeze

# Programs see 23.5 GiB of a 24 GiB RTX 4090 and, with error correction on, 22.0 of an L4 and 44.4 of a 48 GiB L40S.
_VISIBLE_SHARE, _VISIBLE_SHARE_WITH_ECC = 0.98, 0.91
# Wide enough for GB written where GiB was meant, and too narrow to reach the next size on sale.
_SAME_SIZE = 0.09
_MAKERS: dict[Vendor, tuple[str, ...]] = {
    "nvidia": ("nvidia", "geforce", "rtx", "gtx", "quadro", "tesla"),
    "amd": ("amd", "radeon", "instinct"),
    "apple": ("apple",),
}


class ListedGpu(Record, frozen=True):
    """A GPU of the catalogue."""

    name: str
    vendor: Vendor
    total_bytes: int | None
    """What programs see. None for a unified GPU, which has the machine's RAM."""
    memory_bytes_per_s: float
    sizes_bytes: tuple[int, ...]
    """The sizes of memory that tell it from others of the same name."""

    @property
    def unified(self) -> bool:
        return self.total_bytes is None


def find(name: str, *, memory_bytes: int | None = None, ram_bytes: int | None = None) -> ListedGpu | None:
    """The GPU of that name. Of several, such as the 8 and 12 GB RTX 3060, the one with that memory, else the first."""
    named: list[ListedGpu] = [entry["gpu"] for entry in gpu_catalogue.matching(name, _entries())]
    for gpu in named:
        size = ram_bytes if gpu.unified else memory_bytes
        if size and any(abs(size / sold - 1) < _SAME_SIZE for sold in gpu.sizes_bytes):
            return gpu
    return named[0] if named else None


def all_gpus() -> list[ListedGpu]:
    """Every GPU that a machine file can name."""
    return [entry["gpu"] for entry in _entries()]


def nearest_name(name: str) -> str | None:
    """The listed name that is most like an unlisted one, if any is."""
    if unsized := find(re.sub(r" [0-9]{1,4} ?gi?b\b", "", name, flags=re.IGNORECASE)):
        return unsized.name
    by_squeezed = {squeeze(gpu.name): gpu.name for gpu in all_gpus()}
    typed = squeeze(name).removeprefix("nvidia").removeprefix("geforce").removeprefix("apple")
    close = get_close_matches(typed, by_squeezed, n=1, cutoff=0.7)
    return by_squeezed[close[0]] if close else None


def vendor_in(name: str) -> Vendor:
    """The maker that a name gives away."""
    words = name.casefold().replace("-", " ").split()
    return next((vendor for vendor, marks in _MAKERS.items() if any(w.startswith(marks) for w in words)), "other")


def metal_working_set_bytes(ram_bytes: int) -> int:
    """What Metal recommends by default up to macOS 15. Later versions allow somewhat more."""
    return ram_bytes * 3 // 4 if ram_bytes > 32 * GIB else ram_bytes * 2 // 3


@functools.cache
def _entries() -> list[dict[str, Any]]:
    return [
        *(entry | {"gpu": _cluster_gpu(entry)} for entry in read_builtin("gpus.json")["gpus"]),
        *(entry | {"gpu": _machine_gpu(entry)} for entry in read_builtin("machine_gpus.json")["gpus"]),
    ]


def _cluster_gpu(entry: dict[str, Any]) -> ListedGpu:
    figures = entry["figures"]
    visible = parse_bytes(figures["visible_memory"], "visible_memory")
    bandwidth = parse_rate(figures["memory_bandwidth"], "memory_bandwidth")
    total = None if entry.get("unified") else visible
    return ListedGpu(figures["name"], vendor_in(entry["words"]), total, bandwidth, (visible,))


def _machine_gpu(entry: dict[str, Any]) -> ListedGpu:
    bandwidth = parse_rate(entry["memory_bandwidth"], "memory_bandwidth")
    if entry.get("unified"):
        sizes = tuple(parse_bytes(size, "sold_with") for size in entry.get("sold_with", ()))
        return ListedGpu(entry["name"], entry["vendor"], None, bandwidth, sizes)
    on_the_box = parse_bytes(entry["memory"], "memory")
    visible = round(on_the_box * (_VISIBLE_SHARE_WITH_ECC if entry.get("ecc") else _VISIBLE_SHARE))
    return ListedGpu(entry["name"], entry["vendor"], visible, bandwidth, (on_the_box, visible))
