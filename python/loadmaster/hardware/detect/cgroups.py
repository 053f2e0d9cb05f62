"""The limits that Linux control groups, of version 1 or 2, put on this process.

A limit on any ancestor binds too. The files are those of the kernel's Documentation/admin-guide/cgroup-v2.rst and
cgroup-v1/memory.rst.
"""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from loadmaster.hardware.detect.host import Host, whole_number

# Version 1 writes "no limit" as 2^63 rounded down to a page.
_NO_LIMIT = 2**62


def memory_limits(host: Host) -> Iterator[tuple[int, int]]:
    """Each finite limit, and how much of it is left once the kernel has dropped the file cache that is idle."""
    for folder, is_v2 in _groups(host, "memory"):
        # Above memory.high a process is not killed, but is throttled and loses its pages.
        files = ("memory.max", "memory.high") if is_v2 else ("memory.limit_in_bytes",)
        limits = [host.number(f"{folder}/{name}") for name in files]
        statistics = host.table(f"{folder}/memory.stat")
        limits.append(statistics.get("hierarchical_memory_limit"))  # Version 1 tells of ancestors out of sight.
        limit = min((limit for limit in limits if limit is not None), default=_NO_LIMIT)
        if limit < _NO_LIMIT:
            used = host.number(f"{folder}/{'memory.current' if is_v2 else 'memory.usage_in_bytes'}") or 0
            idle = statistics.get("inactive_file" if is_v2 else "total_inactive_file", 0)
            yield limit, max(limit - max(used - idle, 0), 0)


def cpu_quota(host: Host) -> float | None:
    """How many CPUs' worth of time this process may have."""
    quotas = []
    for folder, is_v2 in _groups(host, "cpu"):
        if is_v2:
            quota, period = map(whole_number, host.text(f"{folder}/cpu.max").partition(" ")[::2])
        else:
            quota, period = host.number(f"{folder}/cpu.cfs_quota_us"), host.number(f"{folder}/cpu.cfs_period_us")
        if quota and period:
            quotas.append(quota / period)
    return min(quotas, default=None)


def _groups(host: Host, controller: str) -> Iterator[tuple[PurePosixPath, bool]]:
    """The folder of this process's group and of each ancestor in sight, and whether it is of version 2."""
    for line in host.text("/proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        is_v2 = not controllers
        if not path or not (is_v2 or controller in controllers.split(",")):
            continue
        group = PurePosixPath(path)
        mounts = _mounts(host, None if is_v2 else controller)
        holding = [
            (mount_point, group.relative_to(mounted))
            for mounted, mount_point in mounts
            if group.is_relative_to(mounted) and ".." not in group.parts
        ]
        # A container may be shown its own group as the top, under a name that does not match.
        for mount_point, below in holding or [(mounts[0][1], PurePosixPath())]:
            yield from ((mount_point / ancestor, is_v2) for ancestor in (below, *below.parents))


def _mounts(host: Host, controller: str | None) -> list[tuple[str, PurePosixPath]]:
    """The group at the top of each mount of a version 1 controller, or else of version 2, and where it is mounted."""
    mounts = []
    for line in host.text("/proc/self/mountinfo").splitlines():
        mount, file_system = (part.split() for part in line.partition(" - ")[::2])
        if len(mount) < 5 or len(file_system) < 3:
            continue
        kind, options = file_system[0], file_system[2].split(",")
        if (kind == "cgroup" and controller in options) if controller else kind == "cgroup2":
            mounts.append((_unescaped(mount[3]), PurePosixPath(_unescaped(mount[4]))))
    return mounts or [("/", PurePosixPath("/sys/fs/cgroup", controller or ""))]


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)
