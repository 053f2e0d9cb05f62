"""AMD's GPUs, from the amdgpu driver's files or from Windows's registry, numbered as HIP will number them."""

import re

from loadmaster.hardware.detect.cards import Card, settings_of, visible
from loadmaster.hardware.detect.host import Host
from loadmaster.hardware.machine import catalogue

_NODES = "/sys/class/kfd/kfd/topology/nodes"
_DRM = "/sys/class/drm"
_AMD = "0x1002"
_NAME_LISTS = ("/opt/amdgpu/share/libdrm/amdgpu.ids", "/usr/share/libdrm/amdgpu.ids")
# No file says that a GPU is part of the processor, but its instruction set does. From LLVM's AMDGPUUsage.
_INTEGRATED = re.compile(r"gfx(902|909|90c|1013|103[3567]|1103|115.)")
# Desktop Ryzens since the 7000 series have two compute units, of two SIMDs each, to drive a screen.
_DISPLAY_ONLY_SIMDS = 4
_STRIX_HALO = "gfx1151"
_DISPLAY_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
_MOST_ADAPTERS = 32


def find_amd(host: Host) -> tuple[list[Card], dict[str, str]]:
    """The visible cards, and the variables that chose them: ROCR_VISIBLE_DEVICES, then HIP's among what it left."""
    cards = _from_registry(host) if host.os == "windows" else visible(host, "ROCR_VISIBLE_DEVICES", _from_sysfs(host))
    variable = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in host.environ else "CUDA_VISIBLE_DEVICES"
    chosen = visible(host, variable, cards)
    return chosen, settings_of(host, "ROCR_VISIBLE_DEVICES", variable) if chosen else {}


def _from_sysfs(host: Host) -> list[Card]:
    numbers = sorted(int(name) for name in host.names(_NODES) if name.isdecimal())
    nodes = [node for number in numbers if (node := host.table(f"{_NODES}/{number}/properties")).get("simd_count")]
    if not numbers:  # With no compute driver, only Vulkan can use them.
        renderers = (name for name in host.names(_DRM) if re.fullmatch(r"renderD[0-9]+", name))
        minors = [int(name[7:]) for name in renderers if host.text(f"{_DRM}/{name}/device/vendor") == _AMD]
        nodes = [{"drm_render_minor": minor} for minor in minors]
    # A container sees the files of every card, but has device files only for its own.
    usable = [node for node in nodes if host.may_use(f"/dev/dri/renderD{node.get('drm_render_minor')}")]
    if nodes and not usable:
        host.warn("there is an AMD GPU, but this user may not open it in /dev/dri, so it is left out")
    return [_sysfs_card(host, node) for node in usable]


def _sysfs_card(host: Host, node: dict[str, int]) -> Card:
    device = f"{_DRM}/renderD{node['drm_render_minor']}/device"
    version = node.get("gfx_target_version", 0)
    target = f"gfx{version // 10_000}{version // 100 % 100:x}{version % 100:x}" if version else ""
    integrated = bool(_INTEGRATED.fullmatch(target))
    # An integrated GPU has both memory that the firmware set aside, which the system does not count as RAM, and a
    # share of RAM (GTT). The driver gives compute programs whichever is larger.
    own_bytes, shared_bytes = (host.number(f"{device}/mem_info_{pool}_total") for pool in ("vram", "gtt"))
    unified = integrated and (own_bytes or 0) < (shared_bytes or 0)
    pool, total = ("gtt", shared_bytes) if unified else ("vram", own_bytes)
    used = host.number(f"{device}/mem_info_{pool}_used")
    listed = catalogue.find("Strix Halo") if target == _STRIX_HALO else None  # Often named just "Radeon Graphics".
    return Card(
        name=_listed_name(host, device) or host.text(f"{device}/product_name") or f"AMD GPU {target}",
        vendor="amd",
        total_bytes=total,
        free_bytes=None if total is None or used is None else total - used,
        uuid=f"GPU-{node['unique_id']:016x}" if node.get("unique_id") else None,
        integrated=integrated,
        display_only=integrated and node["simd_count"] <= _DISPLAY_ONLY_SIMDS,
        unified=unified,
        memory_bytes_per_s=listed.memory_bytes_per_s if listed else None,
    )


def _listed_name(host: Host, device: str) -> str | None:
    """Consumer cards have no product_name, and share a device id, so the revision tells an XT from an XTX."""
    model, revision = (re.escape(host.text(f"{device}/{name}").removeprefix("0x")) for name in ("device", "revision"))
    line = re.compile(rf"^{model},\s*{revision},\s*(.+)", re.IGNORECASE | re.MULTILINE)
    return next((found[1] for path in _NAME_LISTS if (found := line.search(host.text(path)))), None)


def _from_registry(host: Host) -> list[Card]:
    cards = []
    for number in range(_MOST_ADAPTERS):
        key = f"{_DISPLAY_ADAPTERS}\\{number:04}"
        name, size = host.registry(key, "DriverDesc"), host.registry(key, "HardwareInformation.qwMemorySize")
        if isinstance(size, bytes):  # Some drivers store it as binary data.
            size = int.from_bytes(size, "little")
        if isinstance(name, str) and catalogue.vendor_in(name) == "amd":
            cards.append(
                Card(
                    name=name.replace("(TM)", ""),
                    vendor="amd",
                    total_bytes=size if isinstance(size, int) else None,
                    integrated=not re.search(r"\b(RX|PRO|Instinct|VII)\b", name, re.IGNORECASE),
                )
            )
    if len(cards) > 1:
        host.warn("AMD GPUs are numbered as the registry lists them, which may differ from HIP's order")
    return cards
