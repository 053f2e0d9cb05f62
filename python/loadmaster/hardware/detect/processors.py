"""The physical cores and the sockets that a new process can use."""

import re
import struct

from loadmaster.hardware.detect import cgroups
from loadmaster.hardware.detect.host import Host, label, whole_number

_CPUS = "/sys/devices/system/cpu"
_MEMORY_NODES = "/sys/devices/system/node"
_WINDOWS_CPU = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
# SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for a core or a package, up to its first mask of CPUs:
# the relationship, the record's size, the mask, and the group of 64 CPUs that the mask is of.
_WINDOWS_RECORD = struct.Struct("<II24xQH")
_CORE, _PACKAGE = 0, 3


def find_cpu_name(host: Host) -> str | None:
    """The processor's model."""
    if host.os == "macos":
        name: object = host.sysctl("machdep.cpu.brand_string")
    elif host.os == "windows":
        name = host.registry(_WINDOWS_CPU, "ProcessorNameString")
    else:
        line = re.search(r"^model name[ \t]*:(.*)", host.text("/proc/cpuinfo"), re.MULTILINE)
        name = line and line[1]
    return label(name) or None if isinstance(name, str) else None


def find_cores(host: Host) -> tuple[int, int]:
    """Cores and sockets."""
    read = {"linux": _linux_cores, "macos": _macos_cores, "windows": _windows_cores}[host.os]
    cores, sockets = read(host) or _estimated_cores(host)
    if host.os == "linux" and (quota := cgroups.cpu_quota(host)):
        cores = min(cores, max(int(quota), 1))  # Rounded down: one throttled thread holds up all the others.
    return cores, min(sockets, cores)


def _linux_cores(host: Host) -> tuple[int, int] | None:
    cores = set()
    for cpu in host.affinity() or ():
        topology = f"{_CPUS}/cpu{cpu}/topology"
        # Its threads name a core better than core_id, which repeats in each cluster of some Arm chips.
        core = host.text(f"{topology}/thread_siblings_list") or host.text(f"{topology}/core_id")
        if not core:
            return None
        cores.add((host.text(f"{topology}/physical_package_id"), core))
    sockets = len({socket for socket, _ in cores})
    if "CPU implementer" in host.text("/proc/cpuinfo"):
        # Older kernels number each cluster of an Arm chip as a package. A real socket has a memory node of its own.
        nodes = sum(bool(re.fullmatch(r"node[0-9]+", name)) for name in host.names(_MEMORY_NODES))
        sockets = min(sockets, max(nodes, 1))
    return (len(cores), sockets) if cores else None


def _macos_cores(host: Host) -> tuple[int, int] | None:
    cores = whole_number(host.sysctl("hw.physicalcpu"))
    return (cores, whole_number(host.sysctl("hw.packages")) or 1) if cores else None


def _windows_cores(host: Host) -> tuple[int, int] | None:
    records, offset, parts = host.processor_records(), 0, []
    while offset + _WINDOWS_RECORD.size <= len(records):
        relationship, size, mask, group = _WINDOWS_RECORD.unpack_from(records, offset)
        if relationship in (_CORE, _PACKAGE):
            parts.append((relationship, mask, group))
        offset += max(size, _WINDOWS_RECORD.size)
    # A process's mask is of one group, and does not say which, so it is no use where there are several.
    allowed = None if any(group for _, _, group in parts) else host.affinity()
    usable = [kind for kind, mask, _ in parts if not allowed or any(mask >> cpu & 1 for cpu in allowed)]
    return (usable.count(_CORE), max(usable.count(_PACKAGE), 1)) if _CORE in usable else None


def _estimated_cores(host: Host) -> tuple[int, int]:
    physical, logical = host.core_counts()
    threads = len(host.affinity() or ()) or logical or 1
    cores = max(threads * physical // logical, 1) if physical and logical else threads
    host.warn(f"the layout of the CPUs could not be read, so the number of cores, {cores}, and one socket are guesses")
    return cores, 1
