"""Carries a placement of layers to a pipeline of another shape."""

from collections.abc import Sequence

from loadmaster import _core
from loadmaster.training.layout import SlotCounts
from loadmaster.training.pipeline import (
    BySlot,
    PipelinePlacement,
    check_shape,
    counts_of,
    parse_layers,
    parse_offset,
    parse_recompute,
    parse_shape,
    rows_of,
    shape_of,
)
from loadmaster.words import parse_flag


def adapt_pipeline(
    layers: int,
    offset: object = None,
    recompute: object = False,
    *,
    pp: int | None = None,
    vpp: int | None = None,
    repair: bool = False,
) -> PipelinePlacement:
    """A tuned `offset` and `recompute` on `pp` stages of `vpp` chunks. One that is left out stays as it was.

    Every layer is placed once, and as many are recomputed as before. With no offset the split is as even as it
    can be. A wrong sum, a negative count or too many recomputed layers raise InputError, unless `repair` is set.
    """
    layers, wanted, repair = parse_layers(layers), parse_recompute(recompute), parse_flag(repair, "repair")
    given = None if offset is None else parse_offset(offset)
    stages, chunks = shape_of(given if isinstance(given, tuple) else wanted)
    pp, vpp = parse_shape(stages if pp is None else pp, chunks if vpp is None else vpp)
    if given is None:
        return _placed(_core.even_counts(layers, pp, vpp), wanted, clip=repair)
    if repair:
        counts = counts_of(layers, given if isinstance(given, tuple) else ((0,) * stages,) * chunks)
        old = _placed(
            _core.repair_counts([count for row in counts for count in row], layers, stages), wanted, clip=True
        )
    else:
        old = PipelinePlacement(layers, given, wanted)
    if (pp, vpp) == (stages, chunks):
        return old
    by_slot = None if isinstance(wanted, bool) else old.recompute_counts
    new_counts, recomputed = _core.adapt_counts(old.layer_counts, by_slot, pp, vpp)
    return PipelinePlacement.from_counts(new_counts, recomputed or wanted)


def _placed(counts: Sequence[Sequence[int]], recompute: bool | BySlot, *, clip: bool) -> PipelinePlacement:
    if isinstance(recompute, bool) or not clip:
        return PipelinePlacement.from_counts(counts, recompute)
    check_shape("recompute", recompute, len(counts[0]), len(counts))
    pairs = zip(rows_of(recompute), counts, strict=True)
    clipped: SlotCounts = tuple(tuple(map(min, wanted, held)) for wanted, held in pairs)
    return PipelinePlacement.from_counts(counts, clipped)
