"""The offset notation of MindFormers and SAPP: a virtual stage's layers less the even share, `layers // (pp * vpp)`."""

import json
import re
from functools import partial
from itertools import product
from typing import Annotated, Any, TypeAlias

from msgspec.structs import force_setattr

from loadmaster import _core, limits
from loadmaster.errors import InputError
from loadmaster.options import Checked, Option, checked, count, is_list, switch
from loadmaster.results.document import Table
from loadmaster.results.text import Printable, paragraphs
from loadmaster.training.layout import (
    LAYER_COUNTS,
    PP,
    VPP,
    StageCounts,
    check_virtual_stages,
    entry_name,
    read_counts,
    read_matrix,
)
from loadmaster.units import parse_count, shown
from loadmaster.words import parse_flag

ByStage: TypeAlias = tuple[Any, ...]
"""A number for each stage, or with several chunks a row of them for each chunk."""

_read_entry = partial(parse_count, least=-limits.VIRTUAL_STAGES, most=limits.VIRTUAL_STAGES)


def parse_offset(value: object, what: str = "offset") -> int | ByStage:
    """0, a list or rows, also as typed: `[1,0,0,-1]`, `1,0/0,-1`. Only its form is checked."""
    if _is_matrix(value):
        return _flat_if_one(read_matrix(value, what, _read_entry))
    if _read_entry(value, what):
        raise InputError(f"{what} is {value}, but a single number can only be 0: give a list such as [1,0,0,-1]")
    return 0


def parse_recompute(value: object, what: str = "recompute") -> bool | ByStage:
    """True, false or counts, also as typed: `true`, `[4,3,2,1]`, `2,2/1,0`. Only its form is checked."""
    if _is_matrix(value):
        return _flat_if_one(read_counts(value, what))
    # A bare 1 could be one layer or all of them, so the numbers that pass for flags elsewhere do not here.
    if re.fullmatch(r"(?i)'?\s*(true|false|yes|no|on|off|np\.(true|false)_)\s*'?", shown(value)):
        return parse_flag(value, what)
    raise InputError(f"{what} must be true, false or a count for each stage, such as [4,3,2,1], not {shown(value)}")


_LAYERS = count("the layers to place", most=limits.VIRTUAL_STAGES)
OFFSET = Option("each virtual stage's layers less the even share: 1,0,0,-1", "COUNTS", parse_offset)
RECOMPUTE = Option("the recomputed layers: true, false or a count for each, as 4,3,2,1", "COUNTS", parse_recompute)


class PipelinePlacement(Printable, Checked, frozen=True):
    """Where a pipeline's layers go and which are recomputed.

    Its shape is that of its offset. A bare 0 is one stage, unless `recompute` is a list.
    """

    layers: Annotated[int, _LAYERS]
    offset: Annotated[int | ByStage, OFFSET] = 0
    recompute: Annotated[bool | ByStage, RECOMPUTE] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.recompute, bool):
            force_setattr(self, "offset", self.offset or _zeros(self.layers, *shape_of(self.recompute)))
        counts, recomputed, virtual_stages = self.layer_counts, self.recompute_counts, self.pp * self.vpp
        if (placed := sum(map(sum, counts))) != self.layers:
            raise InputError(
                f"offset sums to {sum(map(sum, rows_of(self.offset)))}, which places {placed} layers: for "
                f"{self.layers} layers in {virtual_stages} virtual stages it must sum to {self.layers % virtual_stages}"
            )
        check_shape("recompute", recomputed, self.pp, self.vpp)
        for chunk, stage in product(range(self.vpp), range(self.pp)):
            if (held := counts[chunk][stage]) < 0:
                name, least = entry_name("offset", counts, chunk, stage), -even_share(self.layers, counts)
                raise InputError(f"{name} is {held + least}, which leaves {held} layers: it must be at least {least}")
            if (wanted := recomputed[chunk][stage]) > held:
                name = entry_name("recompute", counts, chunk, stage)
                raise InputError(f"{name} is {wanted}, but must be at most {held}, the layers there")

    @classmethod
    @checked()
    def from_offset(
        cls,
        layers: Annotated[int, _LAYERS],
        offset: Annotated[Any, OFFSET],
        recompute: Annotated[Any, RECOMPUTE] = False,
        *,
        pp: Annotated[int, PP],
        vpp: Annotated[int, VPP] = 1,
    ) -> "PipelinePlacement":
        """Checks that the offset is right for this very shape. A bare 0 is right wherever the layers divide evenly."""
        check_virtual_stages(pp, vpp)
        check_shape("offset", offset := offset or _zeros(layers, pp, vpp), pp, vpp)
        return cls(layers, offset, recompute)

    @classmethod
    @checked()
    def from_counts(
        cls, layer_counts: Annotated[Any, LAYER_COUNTS], recompute: Annotated[Any, RECOMPUTE] = False
    ) -> "PipelinePlacement":
        """The notation for the matrices of a `Layout`."""
        layers = sum(map(sum, layer_counts))
        share = even_share(layers, layer_counts)
        return cls(layers, tuple(tuple(held - share for held in row) for row in layer_counts), recompute)

    @classmethod
    @checked()
    def front_loaded(
        cls,
        layers: Annotated[int, _LAYERS],
        recompute: Annotated[Any, RECOMPUTE] = False,
        *,
        pp: Annotated[int, PP],
        vpp: Annotated[int, VPP] = 1,
    ) -> "PipelinePlacement":
        """Every layer in the first virtual stage, which keeps a vision tower on the first stage at any depth."""
        check_virtual_stages(pp, vpp)
        counts = [[0] * pp for _ in range(vpp)]
        counts[0][0] = layers
        return cls.from_counts(counts, recompute)

    @property
    def pp(self) -> int:
        """Pipeline stages."""
        return shape_of(self.offset)[0]

    @property
    def vpp(self) -> int:
        """Chunks on each stage."""
        return shape_of(self.offset)[1]

    @property
    def layer_counts(self) -> StageCounts:
        """Layers in each virtual stage, as `[chunk][stage]`."""
        return _counts_of(self.layers, rows_of(self.offset))

    @property
    def recompute_counts(self) -> StageCounts:
        """How many of each virtual stage's first layers are fully recomputed, as `[chunk][stage]`."""
        if isinstance(self.recompute, bool):
            return self.layer_counts if self.recompute else ((0,) * self.pp,) * self.vpp
        return rows_of(self.recompute)

    def __str__(self) -> str:
        lines = [["stage", "", *map(str, range(self.pp))]]
        for name, matrix in (("layers", self.layer_counts), ("recomputed", self.recompute_counts)):
            for chunk, row in enumerate(matrix):
                lines.append(["" if chunk else name, f"chunk {chunk}" if self.vpp > 1 else "", *map(str, row)])
        notation = [f"offset: {json.dumps(self.offset)}", f"recompute: {json.dumps(self.recompute)}"]
        return "\n".join(
            [f"{self.layers} layers at pp={self.pp} vpp={self.vpp}", *notation, paragraphs(Table((), lines))]
        )


@checked()
def adapt_pipeline(
    layers: Annotated[int, _LAYERS],
    offset: Annotated[Any, OFFSET] = None,
    recompute: Annotated[Any, RECOMPUTE] = False,
    *,
    pp: Annotated[int | None, PP] = None,
    vpp: Annotated[int | None, VPP] = None,
    repair: Annotated[bool, switch("mend a wrong sum, a negative count or too many recomputed layers")] = False,
) -> PipelinePlacement:
    """A tuned `offset` and `recompute` on `pp` stages of `vpp` chunks. One that is left out stays as it was.

    Every layer is placed once, and as many are recomputed as before. With no offset the split is as even as it can be.
    """
    stages, chunks = shape_of(offset or recompute)
    pp, vpp = pp or stages, vpp or chunks
    check_virtual_stages(pp, vpp)
    if offset is None:
        return _placed(_core.even_counts(layers, pp, vpp), recompute, clip=repair)
    if repair:
        counts = _counts_of(layers, rows_of(offset or ((0,) * stages,) * chunks))
        old = _placed(_core.repair_counts(counts, layers), recompute, clip=True)
    else:
        old = PipelinePlacement(layers, offset, recompute)
    if (pp, vpp) == (stages, chunks):
        return old
    counted = None if isinstance(recompute, bool) else old.recompute_counts
    new_counts, recomputed = _core.adapt_counts(old.layer_counts, counted, pp, vpp)
    return PipelinePlacement.from_counts(new_counts, recomputed or recompute)


def rows_of(values: int | ByStage) -> StageCounts:
    """As `[chunk][stage]`."""
    if isinstance(values, int):
        return ((values,),)
    return values if isinstance(values[0], tuple) else (values,)


def shape_of(values: int | ByStage) -> tuple[int, int]:
    """The stages and the chunks."""
    rows = rows_of(values)
    return len(rows[0]), len(rows)


def even_share(layers: int, rows: StageCounts) -> int:
    """The count that offsets of this shape are measured from."""
    return layers // (len(rows) * len(rows[0]))


def check_shape(what: str, values: ByStage, pp: int, vpp: int) -> None:
    """Raises InputError unless there is one value for each virtual stage."""
    stages, chunks = shape_of(values)
    if (stages, chunks) != (pp, vpp):
        needed = f"a list of {pp}" if vpp == 1 else f"{vpp} rows of {pp}"
        raise InputError(f"{what} has the shape of pp={stages} vpp={chunks}, but pp={pp} vpp={vpp} needs {needed}")


def _is_matrix(value: object) -> bool:
    return bool(re.search(r"[\[\](),/\s]", value.strip())) if isinstance(value, str) else is_list(value)


def _flat_if_one(rows: StageCounts) -> ByStage:
    return rows[0] if len(rows) == 1 else rows


def _zeros(layers: int, pp: int, vpp: int) -> ByStage:
    if spare := layers % (pp * vpp):
        raise InputError(
            f"offset is 0, but {layers} layers do not divide over {pp * vpp} virtual stages: "
            f"give a list that sums to {spare}"
        )
    return _flat_if_one(((0,) * pp,) * vpp)


def _counts_of(layers: int, offset: StageCounts) -> StageCounts:
    share = even_share(layers, offset)
    return tuple(tuple(share + entry for entry in row) for row in offset)


def _placed(counts: list[list[int]], recompute: Any, *, clip: bool) -> PipelinePlacement:
    if clip and not isinstance(recompute, bool):
        check_shape("recompute", recompute, len(counts[0]), len(counts))
        recompute = [[*map(min, wanted, held)] for wanted, held in zip(rows_of(recompute), counts, strict=True)]
    return PipelinePlacement.from_counts(counts, recompute)
