"""How much RAM there is, and how much of it a new process can have."""

import re

from loadmaster.errors import InputError
from loadmaster.hardware.detect import cgroups
from loadmaster.hardware.detect.host import Host, whole_number
from loadmaster.limits import BYTES

_RECLAIMABLE_PAGES = ("free", "inactive", "speculative", "purgeable")


def find_memory(host: Host) -> tuple[int, int]:
    """Total and available bytes."""
    read = {"linux": _linux_memory, "macos": _macos_memory}.get(host.os)
    figures = read(host) if read else host.memory()
    if figures is None and (figures := host.memory()):
        host.warn("the system's own count of available RAM could not be read, so it is an estimate")
    if figures is None or not 0 < figures[0] <= BYTES:
        raise InputError("this system does not tell how much RAM it has: describe it in a machine file")
    total, available = figures
    if host.os == "linux":
        for limit, left in cgroups.memory_limits(host):
            total, available = min(total, max(limit, 1)), min(available, left)
    return total, min(available, total)


def _linux_memory(host: Host) -> tuple[int, int] | None:
    kib = host.table("/proc/meminfo")
    total, available = kib.get("MemTotal"), kib.get("MemAvailable")
    return (total * 1024, available * 1024) if total and available is not None else None


def _macos_memory(host: Host) -> tuple[int, int] | None:
    """From vm_stat, since psutil leaves out the purgeable pages."""
    total, report = whole_number(host.sysctl("hw.memsize")), host.output("/usr/bin/vm_stat") or ""
    page = re.search(r"page size of ([0-9]+) bytes", report)
    pages = dict(re.findall(r"^Pages (\w+): +([0-9]+)", report, re.MULTILINE))
    if not total or not page or not all(kind in pages for kind in _RECLAIMABLE_PAGES):
        return None
    return total, int(page[1]) * sum(int(pages[kind]) for kind in _RECLAIMABLE_PAGES)
