"""The GPU of an Apple chip, and how much of the RAM Metal lets it use."""

import sys

from loadmaster.hardware.detect.cards import Card
from loadmaster.hardware.detect.host import Host, whole_number
from loadmaster.hardware.machine import catalogue
from loadmaster.units import format_bytes

# In a process of its own, since one that has started Metal can no longer fork safely.
# Without CoreGraphics loaded, a program with no window gets no default device.
_ASK_METAL = """
from ctypes import CDLL, c_uint64, c_void_p
CDLL("/System/Library/Frameworks/CoreGraphics.framework/CoreGraphics")
metal, objc = CDLL("/System/Library/Frameworks/Metal.framework/Metal"), CDLL("/usr/lib/libobjc.dylib")
metal.MTLCreateSystemDefaultDevice.restype = objc.sel_registerName.restype = c_void_p
objc.objc_msgSend.argtypes, objc.objc_msgSend.restype = (c_void_p, c_void_p), c_uint64
print(objc.objc_msgSend(metal.MTLCreateSystemDefaultDevice(), objc.sel_registerName(b"recommendedMaxWorkingSetSize")))
"""
METAL_QUERY = (sys.executable, "-I", "-c", _ASK_METAL)


def find_apple(host: Host, cpu: str | None, ram_bytes: int) -> list[Card]:
    """None on a Mac with an Intel processor."""
    if not cpu or "Apple" not in cpu:
        return []
    return [Card(name=cpu, vendor="apple", free_bytes=_working_set_bytes(host, ram_bytes), unified=True)]


def _working_set_bytes(host: Host, ram_bytes: int) -> int:
    if wired_mib := whole_number(host.sysctl("iogpu.wired_limit_mb")):  # 0 unless the user has raised it.
        return wired_mib * 2**20
    # In a frozen application, `sys.executable` is the application, and in an embedded Python it may be missing.
    has_python = sys.executable and not getattr(sys, "frozen", False)
    if has_python and (recommended := whole_number(host.output(*METAL_QUERY) or "")):
        return recommended
    usual = catalogue.metal_working_set_bytes(ram_bytes)
    host.warn(f"Metal did not say how much of the RAM the GPU may use, so the usual {format_bytes(usual)} is assumed")
    return usual
