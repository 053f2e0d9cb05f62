"""NVIDIA's GPUs, from NVML or else from nvidia-smi, numbered as CUDA will number them."""

import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from loadmaster.hardware.detect.cards import Card, is_uuid, settings_of, visible
from loadmaster.hardware.detect.host import Host, whole_number
from loadmaster.hardware.machine import catalogue

QUERY = (
    "nvidia-smi",
    "--query-gpu=pci.bus_id,uuid,memory.total,memory.free,mig.mode.current,name",
    "--format=csv,noheader,nounits",
)

_MIB = 2**20
_SHARES_RAM = re.compile(r"\b(GB10|Tegra|Orin|Thor|nvgpu)\b", re.IGNORECASE)
_MIG_LINE = re.compile(r"^ +MIG (\S*?([0-9]{1,4})gb\S*) .*\(UUID: (MIG-[^)]+)\)", re.MULTILINE)
# Profiles round up: 1g.5gb has 4.75 GiB, and 1g.18gb has 16.
_BYTES_PER_PROFILE_GB = 950_000_000


def find_nvidia(host: Host) -> tuple[list[Card], dict[str, str]]:
    """The visible cards in CUDA's order, and the variables that make it that order."""
    cards = [card for _, card in sorted(_by_address(host), key=lambda pair: pair[0])]
    chosen = visible(host, "CUDA_VISIBLE_DEVICES", cards)
    if not chosen:
        return [], {}
    environment = _order_needed(host, cards) | settings_of(host, "CUDA_VISIBLE_DEVICES")
    instances = [
        _with_bandwidth(instance, card)
        for device in chosen
        for card in cards
        for instance in card.instances or ()
        if device is card or device is instance
    ]
    if instances:
        first = instances[0]
        if len(chosen) > 1 or len(instances) > 1:
            host.warn(f"a process can count on one MIG instance and no other GPU, so only {first.uuid} is listed")
        if first.uuid and "CUDA_VISIBLE_DEVICES" not in host.environ:
            environment = {"CUDA_VISIBLE_DEVICES": first.uuid}
        return [first], environment
    for card in chosen:
        if card.instances is not None:
            host.warn(f"{card.name} is in MIG mode and has no instance, so it is left out")
    return [card for card in chosen if card.instances is None], environment


def _order_needed(host: Host, cards: list[Card]) -> dict[str, str]:
    """By default CUDA puts the card that it thinks fastest first, which matters only among unlike cards."""
    if is_uuid(host.environ.get("CUDA_VISIBLE_DEVICES", "")) or len({card.name for card in cards}) < 2:
        return {}
    if host.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID") != "PCI_BUS_ID":
        host.warn("the GPUs are numbered by PCI bus, and CUDA may not agree: set CUDA_DEVICE_ORDER=PCI_BUS_ID")
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def _with_bandwidth(instance: Card, card: Card) -> Card:
    """An instance has the same share of its card's bandwidth as of its memory."""
    listed = catalogue.find(card.name)
    if not listed or not listed.total_bytes or not instance.total_bytes:
        return instance
    return replace(
        instance, memory_bytes_per_s=listed.memory_bytes_per_s * min(instance.total_bytes / listed.total_bytes, 1)
    )


def _card(name: str, uuid: str | None, total: int | None, free: int | None) -> Card:
    unified = bool(_SHARES_RAM.search(name))
    free = None if unified else free  # It would count the page cache as in use.
    return Card(name=name, vendor="nvidia", uuid=uuid, total_bytes=total, free_bytes=free, unified=unified)


def _by_address(host: Host) -> list[tuple[str, Card]]:
    """Each card with its PCI address."""
    failure = None
    if nvml := host.nvml():
        try:
            return _from_nvml(host, nvml)
        except nvml.NVMLError as error:
            # Most machines have no such library, and nothing is wrong with them.
            failure = None if error.value == nvml.NVML_ERROR_LIBRARY_NOT_FOUND else f"NVML says: {error}"
    report = host.output(*QUERY)
    cards = _from_smi(host, report or "")
    if not cards and (failure or report is not None):
        host.warn(f"no NVIDIA GPU is listed, since {failure or 'nvidia-smi failed or gave no answer in time'}")
    return cards


def _from_nvml(host: Host, nvml: Any) -> list[tuple[str, Card]]:
    nvml.nvmlInit()
    try:
        cards = []
        for number in range(nvml.nvmlDeviceGetCount()):
            if (handle := _ask(nvml, nvml.nvmlDeviceGetHandleByIndex, number)) is None:
                host.warn(f"NVIDIA GPU {number} cannot be opened, so it is left out")
                continue
            pci = _ask(nvml, nvml.nvmlDeviceGetPciInfo, handle)
            card = _nvml_device(nvml, handle)
            if (_ask(nvml, nvml.nvmlDeviceGetMigMode, handle) or [None])[0] == nvml.NVML_DEVICE_MIG_ENABLE:
                card = replace(card, instances=_nvml_instances(nvml, handle, card))
            cards.append((f"{pci.domain:08x}:{pci.bus:02x}:{pci.device:02x}" if pci else "", card))
        return cards
    finally:
        _ask(nvml, nvml.nvmlShutdown)


def _ask(nvml: Any, query: Callable[..., Any], *arguments: object) -> Any:
    """None where NVML has no answer, as nvidia-smi prints [N/A]."""
    try:
        return query(*arguments)
    except (nvml.NVMLError, UnicodeDecodeError):  # Some drivers under WSL give a name that is not text.
        return None


def _nvml_device(nvml: Any, handle: object) -> Card:
    name, uuid = _ask(nvml, nvml.nvmlDeviceGetName, handle), _ask(nvml, nvml.nvmlDeviceGetUUID, handle)
    memory = _ask(nvml, nvml.nvmlDeviceGetMemoryInfo, handle)
    return _card(name or "NVIDIA GPU", uuid, memory and memory.total, memory and memory.free)


def _nvml_instances(nvml: Any, handle: object, card: Card) -> tuple[Card, ...]:
    instances = []
    for slot in range(_ask(nvml, nvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
        if (part := _ask(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot)) is not None:
            gpu_instance = _ask(nvml, nvml.nvmlDeviceGetGpuInstanceId, part)
            compute_instance = _ask(nvml, nvml.nvmlDeviceGetComputeInstanceId, part)
            old_uuid = f"MIG-{card.uuid}/{gpu_instance}/{compute_instance}"
            instances.append(replace(_nvml_device(nvml, part), old_uuid=old_uuid))
    return tuple(instances)


def _from_smi(host: Host, report: str) -> list[tuple[str, Card]]:
    cards = []
    for line in report.splitlines():
        # It quotes nothing, so the name, which may hold a comma, is asked for last.
        row = [cell.strip() for cell in line.split(",", 5)]
        if len(row) < 6:
            continue
        bus, uuid, total, free, mig_mode, name = row
        card = _card(name, uuid if uuid.startswith("GPU-") else None, _from_mib(total), _from_mib(free))
        if mig_mode == "Enabled":
            card = replace(card, instances=_smi_instances(host, card))
        cards.append((bus.lower(), card))
    return cards


def _from_mib(cell: str) -> int | None:
    mib = whole_number(cell)
    return None if mib is None else mib * _MIB


def _smi_instances(host: Host, card: Card) -> tuple[Card, ...]:
    listings = re.split(r"^GPU ", host.output("nvidia-smi", "-L") or "", flags=re.MULTILINE)
    listing = next((text for text in listings if f"(UUID: {card.uuid})" in text), "")
    return tuple(
        _card(f"{card.name} MIG {profile}", uuid, int(gb) * _BYTES_PER_PROFILE_GB, None)
        for profile, gb, uuid in _MIG_LINE.findall(listing)
    )
