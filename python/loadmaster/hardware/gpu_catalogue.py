"""The built-in GPUs of `data/gpus.json`, found by the names that people and drivers give them."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from loadmaster.errors import InputError
from loadmaster.files import read_builtin
from loadmaster.units import shown

_LONGEST_NAME = 80


def find(name: object) -> Mapping[str, object]:
    """The first entry of which every word of `name` is true.

    Likeness never makes a match, since H20 and H200, or A10 and A100, are different GPUs.
    """
    if type(name) is int:  # YAML reads 4090 as a number.
        name = shown(name)
    if not isinstance(name, str):
        raise InputError(f"a GPU's name must be text such as 'H100', not {shown(name)}")
    if entries := matching(name, _entries()):
        figures: Mapping[str, object] = entries[0]["figures"]
        return figures
    advice = _advice(name[: _LONGEST_NAME + 1])
    if cards := [card for card in matching(name, read_builtin("machine_gpus.json")["gpus"]) if "memory" in card]:
        advice = _without_speed(cards[0], advice)
    raise InputError(f"unknown GPU {shown(name)}: {advice}")


def _without_speed(card: dict[str, Any], advice: str) -> str:
    """For a card that only machine files know, the cluster file that lacks only its speed."""
    known = f"name: {card['name']}, memory: {card['memory']}, memory_bandwidth: {card['memory_bandwidth']}"
    links = "gpus_per_node: 1, scale_up: 32 GB/s, nic: 10 Gb/s"
    return (
        f"its matmul speed is not listed. Put its dense 16-bit TFLOP/s in a cluster file: "
        f"{{count: 1, gpu: {{{known}, peak: ... TFLOP/s, {links}}}}}"
        + (f". Or {advice.partition('? If')[0]}?" if advice.startswith("did you mean") else "")
    )


def matching(name: str, entries: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those entries whose `model` is in `name` and whose `words` cover the rest of it."""
    if len(name) > _LONGEST_NAME:
        return []
    squeezed = _squeeze(name)
    # Compiling every entry's pattern would be most of the time that a short command takes.
    likely = (entry for entry in entries if any(model in squeezed for model in entry["model"].lower().split("|")))
    return [entry for entry in likely if _pattern(entry["model"], entry["words"]).fullmatch(squeezed)]


def _entries() -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = read_builtin("gpus.json")["gpus"]
    return entries


def _squeeze(name: str) -> str:
    """Lower case with no punctuation, and `80G` and `80 GiB` as `80gb`."""
    spaced = re.sub(r"[\W_]+", " ", unicodedata.normalize("NFKC", name).casefold())
    return re.sub(r"(?<=\d) ?gi?b?\b", "gb", spaced).replace(" ", "")


@functools.cache
def _pattern(model: str, words: str) -> re.Pattern[str]:
    any_words = f"(?:{'|'.join(words.lower().split())}|gpus?)*"
    return re.compile(f"{any_words}(?:{model.lower()}){any_words}")


def _advice(name: str) -> str:
    own = "describe it in a cluster file"
    entries, squeezed = _entries(), _squeeze(re.sub(r"\b\d+ ?gi?b?\b", "", name, flags=re.IGNORECASE))
    # A known model with a word that fits none of its entries, such as H100 CNX, is a part that is not listed.
    if models := [entry["model"] for entry in entries if re.search(rf"({entry['model']})(?!\d|XM)", squeezed.upper())]:
        parts = [repr(entry["figures"]["name"]) for entry in entries if entry["model"] == max(models, key=len)]
        return f"did you mean {' or '.join(parts)}? If not, {own}"
    names = [entry["figures"]["name"] for entry in entries]
    by_squeezed = {_squeeze(each): each for each in names + [each.partition("-")[0] for each in names]}
    typed = squeezed.removeprefix("nvidia").replace("o", "0")
    if close := get_close_matches(typed, by_squeezed, n=1, cutoff=0.7):
        return f"did you mean {by_squeezed[close[0]]!r}? If not, {own}"
    return f"choose from {', '.join(names)}, or {own}"
