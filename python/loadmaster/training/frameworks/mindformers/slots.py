"""What MindFormers' `LayerSetting` makes of an offset and a recompute list, which is laxer than the notation."""

from itertools import accumulate, chain, pairwise

from loadmaster import limits
from loadmaster.errors import InputError
from loadmaster.training.layout import SlotCounts
from loadmaster.training.pipeline import PipelinePlacement, check_shape, even_share, parse_offset, rows_of, shape_of
from loadmaster.units import parse_count, shown


def layer_counts(layers: int, offset: object, pp: int, vpp: int, caveats: list[str]) -> SlotCounts:
    """A number or a flat list is checked by its sum, and only then repeated over the slots."""
    if pp * vpp == 1:
        return ((layers,),)
    given = parse_offset(0 if offset is None else offset)
    repeated = isinstance(given, int) or (shape_of(given)[1] == 1 < vpp and not _is_nested(offset))
    total = sum(map(sum, rows_of(given)))
    if not repeated or total == 0 or total != layers % (pp * vpp):
        if repeated and isinstance(given, tuple):
            check_shape("offset", given, pp, 1)
            # All in one chunk if the sum is wrong, so that the message gives the sum that MindFormers checks.
            given = (given, *[(0,) * pp if total else given] * (vpp - 1))
        return PipelinePlacement.from_offset(layers, given, pp=pp, vpp=vpp).layer_counts
    row = (given,) * pp if isinstance(given, int) else given
    check_shape("offset", row, pp, 1)
    counts = [even_share(layers, (row,) * vpp) + entry for entry in row]
    if min(counts) < 0:
        raise InputError(f"offset {shown(offset)} leaves a slot with {min(counts)} layers")
    caveats.append(f"offset {shown(offset)} is repeated over the slots, so the last of them run out of layers")
    return first_layers(layers, (tuple(counts),) * vpp)


def first_layers(layers: int, counts: SlotCounts) -> SlotCounts:
    """What the slots hold of a model that ends after `layers`."""
    ends = (min(end, layers) for end in accumulate(chain(*counts), initial=0))
    held = (end - start for start, end in pairwise(ends))
    return tuple(tuple(next(held) for _ in row) for row in counts)


def recompute_counts(recompute: list[object], counts: SlotCounts) -> SlotCounts:
    """Counts above a slot's size are clipped, and a flat list gives each stage's total."""
    pp, vpp = shape_of(counts)
    if recompute and all(isinstance(item, str) and not item.strip().isdecimal() for item in recompute):
        raise InputError(f"recompute must be true, false or counts of layers, not {shown(recompute)}")
    if not _is_nested(recompute):
        if len(recompute) > pp:
            raise InputError(f"recompute has {len(recompute)} entries, but pipeline_stage is {pp}")
        totals = [_count(item, f"recompute[{stage}]") for stage, item in enumerate(recompute)]
        stages = zip(totals + [0] * (pp - len(totals)), zip(*counts, strict=True), strict=True)
        return tuple(zip(*(_dealt(total, held) for total, held in stages), strict=True))
    if len(recompute) != vpp:
        raise InputError(f"recompute has {len(recompute)} rows, but needs one for each of the {vpp} chunks")
    rows = []
    for chunk, (row, held) in enumerate(zip(recompute, counts, strict=True)):
        entries = [row] * pp if isinstance(row, bool) else row
        if not isinstance(entries, list) or len(entries) != pp:
            raise InputError(f"recompute[{chunk}] must be true, false or {pp} counts, not {shown(row)}")
        wanted = (_count(entry, f"recompute[{chunk}][{stage}]") for stage, entry in enumerate(entries))
        rows.append(tuple(map(min, wanted, held)))
    return tuple(rows)


def recompute_counts_by_index(recompute: list[object], counts: SlotCounts) -> SlotCounts:
    """With swapping on, the list names layers instead."""
    named = {parse_count(item, f"recompute[{i}]", least=0, most=limits.SLOTS) for i, item in enumerate(recompute)}
    layers = iter(range(sum(map(sum, counts))))
    return tuple(tuple(sum(next(layers) in named for _ in range(held)) for held in row) for row in counts)


def _is_nested(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(item, list) for item in value)


def _count(entry: object, what: str) -> int:
    return entry * limits.SLOTS if isinstance(entry, bool) else parse_count(entry, what, least=0, most=2**31)


def _dealt(total: int, held: tuple[int, ...]) -> list[int]:
    """One layer to each chunk in turn, while it has any left."""
    turns = sorted((turn, chunk) for chunk, count in enumerate(held) for turn in range(count))
    chunks = [chunk for _, chunk in turns[:total]]
    return [chunks.count(chunk) for chunk in range(len(held))]
