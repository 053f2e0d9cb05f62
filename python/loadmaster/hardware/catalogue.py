"""The built-in GPUs of `data/gpus.json`, found by the names that people and drivers give them.

A machine file can name any of them. A cluster needs one whose matmul speed is listed.
"""

import functools
import re
import unicodedata
from difflib import get_close_matches
from typing import Any, Literal, NamedTuple, TypeAlias

from loadmaster.errors import InputError
from loadmaster.files import read_builtin
from loadmaster.units import GIB, parse_bytes, parse_rate, shown

Vendor: TypeAlias = Literal["nvidia", "amd", "apple", "other"]
Entry: TypeAlias = dict[str, Any]

_LONGEST_NAME = 80
# Programs see 23.5 GiB of a 24 GiB RTX 4090 and, with error correction on, 22.0 of an L4 and 44.4 of a 48 GiB L40S.
_VISIBLE_SHARE, _VISIBLE_SHARE_WITH_ECC = 0.98, 0.91
# Wide enough for GB written where GiB was meant, and too narrow to reach the next size on sale.
_SAME_SIZE = 0.09
_MAKERS: dict[Vendor, tuple[str, ...]] = {
    "nvidia": ("nvidia", "geforce", "rtx", "gtx", "quadro", "tesla"),
    "amd": ("amd", "radeon", "instinct"),
    "apple": ("apple",),
}


class ListedGpu(NamedTuple):
    """What a machine takes from an entry."""

    name: str
    vendor: Vendor
    total_bytes: int | None
    """What programs see. None for a unified GPU, which has the machine's RAM."""
    memory_bytes_per_s: float


def entries(*, for_clusters: bool = False) -> list[Entry]:
    """All of them, or those that have every figure of a cluster's GPU."""
    return [entry for entry in read_builtin("gpus.json")["gpus"] if not for_clusters or "peak" in entry["figures"]]


def figures_of(name: object) -> dict[str, Any]:
    """Those of a cluster's GPU, under the keys of a cluster file."""
    if type(name) is int:  # YAML reads 4090 as a number.
        name = shown(name)
    if not isinstance(name, str):
        raise InputError(f"a GPU's name must be text such as 'H100', not {shown(name)}")
    entry = next(iter(_matching(name)), {})
    figures: dict[str, Any] = entry.get("figures", {})
    if "peak" in figures:
        others = {key: value for key, value in figures.items() if key not in ("memory", "visible_memory")}
        return others | {"memory_bytes": _visible_bytes(entry)}
    similar = suggestion(name, entries(for_clusters=True))
    if "memory" in figures:
        known = ", ".join(f"{key}: {value}" for key, value in figures.items())
        advice = (
            "its matmul speed is not listed. Put its dense 16-bit TFLOP/s in a cluster file: {count: 1, gpu: "
            f"{{{known}, peak: ... TFLOP/s, gpus_per_node: 1, scale_up: 32 GB/s, nic: 10 Gb/s}}}}"
        )
        raise InputError(f"unknown GPU {shown(name)}: {advice}{f'. Or {similar}' if similar else ''}")
    names = ", ".join(entry["figures"]["name"] for entry in entries(for_clusters=True))
    advice = f"{similar} If not," if similar else f"choose from {names}, or"
    raise InputError(f"unknown GPU {shown(name)}: {advice} describe it in a cluster file")


def find(name: str, *, memory_bytes: int | None = None, ram_bytes: int | None = None) -> ListedGpu | None:
    """A machine's GPU. Of several, such as the 8 and 12 GB RTX 3060, the one with that memory, else the first."""
    first = None
    for entry in _matching(name):
        figures, is_unified = entry["figures"], entry.get("unified")
        sold_with = entry.get("sold_with") or [figures[key] for key in ("visible_memory", "memory") if key in figures]
        sizes = [parse_bytes(size, "memory") for size in sold_with]
        if "memory" in figures:
            sizes.append(_visible_bytes(entry))
        bandwidth = parse_rate(figures["memory_bandwidth"], "memory_bandwidth")
        gpu = ListedGpu(figures["name"], vendor_in(entry["words"]), None if is_unified else sizes[-1], bandwidth)
        size = ram_bytes if is_unified else memory_bytes
        if size and any(abs(size / sold - 1) < _SAME_SIZE for sold in sizes):
            return gpu
        first = first or gpu
    return first


def suggestion(name: str, among: list[Entry]) -> str:
    """A question that names the entries most like an unlisted name, or nothing."""
    squeezed = _squeeze(re.sub(r"(?i)\b\d+ ?gi?b?\b", "", name[: _LONGEST_NAME + 1]))
    # A known model with a word that fits none of its entries, such as H100 CNX, is a part that is not listed.
    if models := [entry["model"] for entry in among if re.search(rf"({entry['model']})(?!\d|XM)", squeezed.upper())]:
        close = [entry["figures"]["name"] for entry in among if entry["model"] == max(models, key=len)]
    else:
        names = [entry["figures"]["name"] for entry in among]
        by_squeezed = {_squeeze(each): each for each in names + [each.partition("-")[0] for each in names]}
        typed = re.sub("^(nvidia)?(geforce|apple)?", "", squeezed).replace("o", "0")
        close = [by_squeezed[each] for each in get_close_matches(typed, by_squeezed, n=1, cutoff=0.7)]
    return f"did you mean {' or '.join(map(repr, close))}?" if close else ""


def vendor_in(name: str) -> Vendor:
    """The maker that a name gives away."""
    words = name.casefold().replace("-", " ").split()
    return next((vendor for vendor, marks in _MAKERS.items() if any(w.startswith(marks) for w in words)), "other")


def metal_working_set_bytes(ram_bytes: int) -> int:
    """What Metal recommends by default up to macOS 15. Later versions allow somewhat more."""
    return ram_bytes * 3 // 4 if ram_bytes > 32 * GIB else ram_bytes * 2 // 3


def _visible_bytes(entry: Entry) -> int:
    if reported := entry["figures"].get("visible_memory"):
        return parse_bytes(reported, "memory")
    share = _VISIBLE_SHARE_WITH_ECC if entry.get("ecc") else _VISIBLE_SHARE
    return round(parse_bytes(entry["figures"]["memory"], "memory") * share)


@functools.lru_cache(256)
def _matching(name: str) -> list[Entry]:
    """The entries whose `model` is in `name` and whose `words` cover the rest of it.

    Likeness never makes a match, since H20 and H200, or A10 and A100, are different GPUs.
    """
    squeezed = _squeeze(name) if len(name) <= _LONGEST_NAME else ""
    # Compiling every entry's pattern would be most of the time that a short command takes.
    likely = (entry for entry in entries() if any(model in squeezed for model in entry["model"].lower().split("|")))
    return [entry for entry in likely if _pattern(entry["model"], entry["words"]).fullmatch(squeezed)]


def _squeeze(name: str) -> str:
    """Lower case with no punctuation, and `80G` and `80 GiB` as `80gb`."""
    spaced = re.sub(r"[\W_]+", " ", unicodedata.normalize("NFKC", name).casefold())
    return re.sub(r"(?<=\d) ?gi?b?\b", "gb", spaced).replace(" ", "")


@functools.cache
def _pattern(model: str, words: str) -> re.Pattern[str]:
    any_words = f"(?:{'|'.join(words.lower().split())}|gpus?)*"
    return re.compile(f"{any_words}(?:{model.lower()}){any_words}")
