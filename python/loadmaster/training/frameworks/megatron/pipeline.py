"""Where the layers go: the layout string, and the older flags that place them."""

import re
from bisect import bisect_right
from itertools import accumulate, groupby

from loadmaster import limits
from loadmaster.errors import InputError, naming
from loadmaster.training.frameworks.megatron.flags import Flags
from loadmaster.training.layout import SlotCounts
from loadmaster.units import shown

LAYOUT = "--pipeline-model-parallel-layout"
_PER_CHUNK, _CHUNKS = "--num-layers-per-virtual-pipeline-stage", "--num-virtual-stages-per-pipeline-rank"
_FIRST, _LAST = "--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers"
_EMBEDDING, _LOSS = "--account-for-embedding-in-pipeline-split", "--account-for-loss-in-pipeline-split"
IDLE = "--noop-layers"
"""MindSpeed's layers that only fill a place in the pipeline. `--num-layers` counts them."""
_LIST, _METHOD = "--num-layer-list", "--pp-partition-method"
_RIVALS = {
    LAYOUT: (_PER_CHUNK, _CHUNKS, _FIRST, _LAST, _EMBEDDING, _LOSS, IDLE, _LIST, _METHOD),
    _PER_CHUNK: (_CHUNKS, _FIRST, _LAST),
    _EMBEDDING: (_FIRST, _LAST),
    _LOSS: (_FIRST, _LAST),
}
_LONGEST_LAYOUT = 4 * limits.SLOTS


def layout_text(counts: SlotCounts, mtp_layers: int) -> str:
    """Such as `Et*3|(t*4|)*6t*3mL`. Multi-token prediction goes beside the loss, where it is priced."""
    slots = [_repeated("t", count) for row in counts for count in row]
    slots[0] = f"E{slots[0]}"
    runs = ((f"{slot}|", len(list(run))) for slot, run in groupby(slots[:-1]))
    front = "".join(f"({slot})*{times}" if times > 2 else slot * times for slot, times in runs)
    return f"{front}{slots[-1]}{_repeated('m', mtp_layers)}L"


def _repeated(letter: str, times: int) -> str:
    return f"{letter}*{times}" if times > 2 else letter * times


def read_counts(flags: Flags, stages: int, layers: int, mtp_layers: int, caveats: list[str]) -> SlotCounts:
    """The layers in each slot, whichever flags place them."""
    for flag, rivals in _RIVALS.items():
        if flags.on(flag) and (rival := next(filter(flags.on, rivals), None)):
            raise InputError(f"{flag} and {rival} cannot be used together")
    if flags.on(LAYOUT):
        with naming(f"{LAYOUT} {shown(flags.text(LAYOUT))}"):
            slots = _slots(flags.text(LAYOUT), stages, layers, mtp_layers)
        if slots[-1].count("m") != mtp_layers:
            caveats.append("multi-token prediction is priced beside the loss, not in the slot that the layout gives it")
        counts = [slot.count("t") for slot in slots]
        return tuple(tuple(counts[start : start + stages]) for start in range(0, len(counts), stages))
    idle = set(flags.numbers(IDLE))
    # BigScience's fork has one flag for both.
    ends = [flags.on(flag) or (stages > 1 and "embedding" in flags.text(_METHOD)) for flag in (_EMBEDDING, _LOSS)]
    on_stage = flags.numbers(_LIST) or _on_each_stage(flags, stages, layers + len(idle) + sum(ends))
    if flags.on(_LIST) and (len(on_stage), sum(on_stage)) != (stages, layers + len(idle)):
        raise InputError(f"{_LIST} must share the {layers + len(idle)} layers among the {stages} stages")
    if per_chunk := flags.optional(_PER_CHUNK):
        if on_stage[0] % per_chunk:
            raise InputError(f"{_PER_CHUNK} is {per_chunk}, which does not divide the {on_stage[0]} layers of a stage")
        chunks = on_stage[0] // per_chunk
    else:
        chunks = flags.optional(_CHUNKS, most=limits.LAYOUT["vpp"]) or 1
        if uneven := next((count for count in on_stage if count % chunks), None):
            raise InputError(f"{_CHUNKS} is {chunks}, which does not divide the {uneven} layers of a stage")
    rows = [[count // chunks for count in on_stage] for _ in range(chunks)]
    rows[0][0] -= ends[0]
    rows[-1][-1] -= ends[1]
    slot_ends = list(accumulate(count for row in rows for count in row))
    for layer in idle:
        if layer >= slot_ends[-1]:
            raise InputError(f"{IDLE} has {layer}, but the layers end at {slot_ends[-1] - 1}")
        chunk, stage = divmod(bisect_right(slot_ends, layer), stages)
        rows[chunk][stage] -= 1
    return tuple(map(tuple, rows))


def _on_each_stage(flags: Flags, stages: int, units: int) -> list[int]:
    """`units` counts the embedding and the loss as a layer each, where the flags say so."""
    ends = {at: count for at, flag in ((0, _FIRST), (stages - 1, _LAST)) if (count := flags.optional(flag))}
    rest, others = units - sum(ends.values()), stages - len(ends)
    if rest < 0 or (rest % others if others else rest):
        given = [flag for flag in (_FIRST, _LAST, _EMBEDDING, _LOSS, _METHOD) if flags.on(flag)]
        layers = units - flags.on(_EMBEDDING) - flags.on(_LOSS)
        after = f" after {' and '.join(given)}" if given else ""
        raise InputError(
            f"--pipeline-model-parallel-size is {stages}, but the {layers} layers do not divide among the stages{after}"
        )
    return [ends[stage] if stage in ends else rest // others for stage in range(stages)]


def _slots(text: str, stages: int, layers: int, mtp_layers: int) -> list[str]:
    text = text.replace(",", "")
    for pattern in (r"\(([^()]+)\)\*([0-9]{1,5})", r"([^)])\*([0-9]{1,5})"):
        if len(text) + sum(len(part) * int(times) for part, times in re.findall(pattern, text)) > _LONGEST_LAYOUT:
            raise InputError(f"it expands to more than {_LONGEST_LAYOUT:,} layers and slots")
        text = re.sub(pattern, lambda match: match[1] * int(match[2]), text)
    if stray := re.search(r"[^EtmL|]", text):
        raise InputError(f"{stray[0]!r} is out of place: use E, t, m, L and |, repeated by x*3 or (xy)*3, not nested")
    if not re.fullmatch(r"Et*m*L", text.replace("|", "")) or text[0] + text[-1] != "EL":
        raise InputError("it must start with one E and end with one L, with every m after the last t")
    for letter, count, what in (("t", layers, "layers"), ("m", mtp_layers, "multi-token-prediction layers")):
        if text.count(letter) != count:
            raise InputError(f"it places {text.count(letter)} {what}, but the model has {count}")
    slots = text.split("|")
    if len(slots) % stages:
        raise InputError(f"its {len(slots)} slots are not a multiple of the {stages} stages")
    return slots
