"""A GPU as its driver reports it, which of them a variable leaves visible, and what a machine keeps of each."""

import re
from collections.abc import Sequence

from loadmaster.hardware.detect.host import Host, label
from loadmaster.hardware.machine import catalogue
from loadmaster.hardware.machine.fields import LONGEST_LINE, Vendor
from loadmaster.hardware.machine.gpu import MachineGpu
from loadmaster.limits import BYTES
from loadmaster.record import Record
from loadmaster.units import GIB, format_bytes, shown

# An idle card's driver, or a desktop, holds less than this.
_IDLE_BYTES, _IDLE_SHARE = GIB, 0.02


class Card(Record, frozen=True, kw_only=True):
    """What a driver says of a GPU, or of one MIG instance."""

    name: str
    vendor: Vendor
    total_bytes: int | None = None
    free_bytes: int | None = None
    uuid: str | None = None
    integrated: bool = False
    """Whether it is part of the processor. It may still have memory that the firmware set aside for it alone."""
    display_only: bool = False
    """Whether it is an integrated GPU too small to be worth computing on."""
    unified: bool = False
    memory_bytes_per_s: float | None = None
    """Given only where the catalogue would not know it by `name`."""
    instances: "tuple[Card, ...] | None" = None
    """The parts of a card in MIG mode."""
    old_uuid: str | None = None
    """A MIG instance's name before driver 470: `MIG-<its card's UUID>/<GPU instance>/<compute instance>`."""


def visible(host: Host, variable: str, cards: Sequence[Card]) -> list[Card]:
    """The cards that a variable such as CUDA_VISIBLE_DEVICES names, in its order, as CUDA reads it.

    An entry is a number or the start of a UUID. The list ends before the first entry that names no single device.
    """
    setting = host.environ.get(variable)
    if setting is None or not cards:
        return list(cards)
    chosen: list[Card] = []
    for entry in setting.split(","):
        card = _named(entry.strip(), cards)
        if card and card.vendor == "nvidia" and is_uuid(entry) != is_uuid(setting):  # As PyTorch reads it too.
            host.warn(f"{variable} mixes numbers and UUIDs, so the list ends before {shown(entry)}")
            break
        if card is None:
            if entry.strip() not in ("", "-1"):
                host.warn(f"{variable} has {shown(entry)}, which names no single GPU, so the list ends there")
            break
        if not any(card is earlier for earlier in chosen):
            chosen.append(card)
        elif card.vendor == "nvidia":  # HIP skips the repeat.
            host.warn(f"{variable} names {shown(entry)} twice, so CUDA will see no GPU")
            return []
    if not chosen:
        host.warn(f"{variable}={shown(setting)} hides every GPU")
    return chosen


def is_uuid(entry: str) -> bool:
    """Whether an entry of such a variable, or its first, is a UUID and not a number."""
    return entry.lstrip().startswith(("GPU-", "MIG-"))


def settings_of(host: Host, *variables: str) -> dict[str, str]:
    """Those of the variables that are set. A machine keeps them, since its GPUs' numbers mean nothing without."""
    settings = {variable: host.environ[variable] for variable in variables if variable in host.environ}
    kept = {name: text for name, text in settings.items() if text.isprintable() and len(text) <= LONGEST_LINE}
    for variable in sorted(settings.keys() - kept.keys()):
        host.warn(f"{variable} is not one short line, so it is not recorded: set it again for the engine")
    return kept


def _named(entry: str, cards: Sequence[Card]) -> Card | None:
    if number := re.match(r"\+?[0-9]{1,9}", entry):  # CUDA reads `1gpu` as 1.
        return cards[int(number[0])] if int(number[0]) < len(cards) else None
    if not is_uuid(entry):
        return None
    devices = [device for card in cards for device in (card, *(card.instances or ()))]
    named = [d for d in devices if entry == d.old_uuid or (d.uuid or "").lower().startswith(entry.lower())]
    return named[0] if len(named) == 1 else None


def described(host: Host, index: int, card: Card, ram_bytes: int) -> MachineGpu:
    """A card as a machine holds it, with the catalogue filling the driver's gaps."""
    name = label(card.name) or "GPU"
    listed = catalogue.find(name, memory_bytes=card.total_bytes, ram_bytes=ram_bytes)
    total, free = card.total_bytes, card.free_bytes
    if card.unified:
        total, free = ram_bytes, ram_bytes if free is None else free
    elif not total or total > BYTES:  # A driver may write "unknown" as 2^64 - 1.
        total = free = (listed.total_bytes or 0) if listed else 0
        result = f"the catalogue's {format_bytes(total)} is taken to be free" if total else "nothing is placed on it"
        host.warn(f"GPU {index}, {name}, does not report its memory, so {result}")
    elif free is None:
        free = total
        host.warn(f"GPU {index}, {name}, does not report how much of its memory is in use, so all is taken to be free")
    elif total - free > max(_IDLE_BYTES, total * _IDLE_SHARE):
        host.warn(f"GPU {index}, {name}, already has {format_bytes(total - free)} of {format_bytes(total)} in use")
    bandwidth = card.memory_bytes_per_s or (listed.memory_bytes_per_s if listed else None)
    uuid = label(card.uuid or "") or None
    return MachineGpu(index, name, card.vendor, total, min(max(free, 0), total), bandwidth, card.unified, uuid)
