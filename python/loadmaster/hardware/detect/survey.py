"""Gathers what each part of the system reports into the fields of a `Machine`."""

import os
import shutil
from pathlib import Path
from typing import Any

from loadmaster.errors import InputError
from loadmaster.files import file_label
from loadmaster.hardware.detect.amd import find_amd
from loadmaster.hardware.detect.apple import find_apple
from loadmaster.hardware.detect.cards import Card, described
from loadmaster.hardware.detect.disk_probe import measure_disk
from loadmaster.hardware.detect.host import Host
from loadmaster.hardware.detect.memory import find_memory
from loadmaster.hardware.detect.memory_probe import measure_memory
from loadmaster.hardware.detect.nvidia import find_nvidia
from loadmaster.hardware.detect.processors import find_cores, find_cpu_name
from loadmaster.hardware.machine.fields import MAX_GPUS, RATE_RANGES
from loadmaster.limits import BYTES


def survey(host: Host, *, path: Path | None = None, probe: bool = False) -> dict[str, Any]:
    """The fields of the `Machine` that `host` is. `path` is a file or a folder on the disk that matters."""
    if path is not None:
        path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
        if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a long name)
            raise InputError(f"{file_label(path)} does not exist: give a folder on the disk that will hold the weights")
    ram_bytes, available_bytes = find_memory(host)
    cpu, (cores, sockets) = find_cpu_name(host), find_cores(host)
    cards, environment = ([*enumerate(find_apple(host, cpu, ram_bytes))], {}) if host.os == "macos" else _cards(host)
    gpus = tuple(described(host, index, card, ram_bytes) for index, card in cards[:MAX_GPUS])
    disk_free_bytes = _disk_free_bytes(host, path or Path())
    ram_bytes_per_s = disk_bytes_per_s = None
    if probe:
        ram_bytes_per_s = _plausible(host, "ram_bytes_per_s", measure_memory(host, cores, available_bytes))
        disk_bytes_per_s = _plausible(
            host, "disk_bytes_per_s", measure_disk(host, path, available_bytes, disk_free_bytes)
        )
    return {
        "os": host.os,
        "cpu": cpu,
        "ram_bytes": ram_bytes,
        "available_bytes": available_bytes,
        "cores": cores,
        "sockets": sockets,
        "ram_bytes_per_s": ram_bytes_per_s or next((gpu.memory_bytes_per_s for gpu in gpus if gpu.unified), None),
        "disk_free_bytes": disk_free_bytes,
        "disk_bytes_per_s": disk_bytes_per_s,
        "gpus": gpus,
        "environment": environment,
        "warnings": tuple(dict.fromkeys(host.warnings)),
    }


def _cards(host: Host) -> tuple[list[tuple[int, Card]], dict[str, str]]:
    """The cards that one engine would use, each with its number. An engine is built for one maker's."""
    found, environment = find_nvidia(host)
    if found:
        # What else is wrong with cards that will not be used is not worth a warning.
        noted = len(host.warnings)
        unused = [card.name for card in find_amd(host)[0] if not card.integrated]
        del host.warnings[noted:]
        if unused:
            host.warn(f"{unused[0]} is left out, since an engine uses one maker's GPUs and there is one of NVIDIA's")
    else:
        found, environment = find_amd(host)
    cards = [*enumerate(found)]
    # An integrated GPU would only slow a real one down. It keeps its number, so the others keep theirs.
    discrete = [(index, card) for index, card in cards if not (card.integrated or card.unified)]
    kept = discrete or [(index, card) for index, card in cards if not card.display_only][:1]
    for index, card in cards:
        if index not in dict(kept):
            host.warn(f"GPU {index}, {card.name}, is part of the processor, and is left out")
    return kept, environment if kept else {}


def _disk_free_bytes(host: Host, path: Path) -> int | None:
    try:
        # A link to a file, as in the Hub's cache, may lead to another disk.
        return min(shutil.disk_usage(path if path.is_dir() else path.resolve().parent).free, BYTES)
    except OSError as error:
        host.warn(f"the free space at {file_label(path)} is unknown: {error.strerror}")
        return None


def _plausible(host: Host, field: str, bytes_per_s: float | None) -> float | None:
    """Three digits, which is more than repeats."""
    if bytes_per_s is None:
        return None
    least, most, in_words = RATE_RANGES[field]
    if least <= bytes_per_s <= most:
        return float(f"{bytes_per_s:.3g}")
    host.warn(f"the probe's {field}, {bytes_per_s:.3g}, is outside {in_words}, so it is left out")
    return None
