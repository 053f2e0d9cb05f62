"""The offset notation of MindFormers and SAPP: a slot's layers less the even share, `layers // (pp * vpp)`."""

import json
import re
from collections.abc import Iterator, Set
from typing import Any, TypeAlias

from msgspec.structs import force_setattr

from loadmaster import limits
from loadmaster.errors import InputError
from loadmaster.results.text import Printable, table
from loadmaster.training.layout import PIPELINE_LIMITS, SlotCounts, as_list, parse_field
from loadmaster.units import parse_count, shown
from loadmaster.words import parse_flag

BySlot: TypeAlias = tuple[Any, ...]
"""A number for each stage, or with several chunks a row of them for each chunk."""

_MOST_LAYERS = limits.SLOTS
_LONGEST_TEXT = 16 * limits.SLOTS
_LIST_FORMS = "a list such as [1,0,0,-1], or with a row for each chunk [[1,0],[0,-1]] or 1,0/0,-1"


class PipelinePlacement(Printable, frozen=True):
    """Where a pipeline's layers go and which are recomputed. Its shape is that of its offset."""

    layers: int
    offset: int | BySlot = 0
    """Each slot's layers less the even share. A bare 0 is one slot, unless `recompute` is a list."""
    recompute: bool | BySlot = False
    """All layers, none, or how many of each slot's first layers."""

    def __post_init__(self) -> None:
        force_setattr(self, "layers", parse_layers(self.layers))
        offset, recompute = parse_offset(self.offset), parse_recompute(self.recompute)
        if isinstance(offset, int) and not isinstance(recompute, bool):
            offset = _spread(self.layers, offset, *shape_of(recompute))
        force_setattr(self, "offset", offset)
        force_setattr(self, "recompute", recompute)
        _check_offset(self.layers, offset)
        if not isinstance(recompute, bool):
            _check_recompute(recompute, self.layer_counts)

    @classmethod
    def from_offset(
        cls, layers: int, offset: object, recompute: object = False, *, pp: int, vpp: int = 1
    ) -> "PipelinePlacement":
        """Checks that the offset is right for this very shape. A bare 0 is right wherever the layers divide evenly."""
        given, shape = parse_offset(offset), parse_shape(pp, vpp)
        if isinstance(given, int):
            given = _spread(parse_layers(layers), given, *shape)
        check_shape("offset", given, *shape)
        return cls(layers, given, parse_recompute(recompute))

    @classmethod
    def from_counts(cls, layer_counts: object, recompute: object = False) -> "PipelinePlacement":
        """The notation for the matrices of a `Layout`."""
        counts: SlotCounts = parse_field("layer_counts", layer_counts)
        layers = sum(map(sum, counts))
        share = even_share(layers, counts)
        offset = tuple(tuple(count - share for count in row) for row in counts)
        return cls(layers, offset, parse_recompute(recompute))

    @classmethod
    def front_loaded(cls, layers: int, recompute: object = False, *, pp: int, vpp: int = 1) -> "PipelinePlacement":
        """Every layer in the first slot, which keeps a vision tower on the first stage at any depth."""
        stages, chunks = parse_shape(pp, vpp)
        counts = [[0] * stages for _ in range(chunks)]
        counts[0][0] = parse_layers(layers)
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
    def layer_counts(self) -> SlotCounts:
        """Layers in each slot, as `[chunk][stage]`."""
        return counts_of(self.layers, self.offset)

    @property
    def recompute_counts(self) -> SlotCounts:
        """How many of each slot's first layers are fully recomputed, as `[chunk][stage]`."""
        if isinstance(self.recompute, bool):
            return self.layer_counts if self.recompute else ((0,) * self.pp,) * self.vpp
        return rows_of(self.recompute)

    def __str__(self) -> str:
        lines = [["stage", "", *map(str, range(self.pp))]]
        for name, matrix in (("layers", self.layer_counts), ("recomputed", self.recompute_counts)):
            for chunk, row in enumerate(matrix):
                lines.append(["" if chunk else name, f"chunk {chunk}" if self.vpp > 1 else "", *map(str, row)])
        notation = [f"offset: {json.dumps(self.offset)}", f"recompute: {json.dumps(self.recompute)}"]
        return "\n".join([f"{self.layers} layers at pp={self.pp} vpp={self.vpp}", *notation, table(lines, left=(0,))])


def parse_offset(value: object, what: str = "offset") -> int | BySlot:
    """A number, a list, rows, or any of them as typed: `0`, `[1,0,0,-1]`, `1,0/0,-1`. Only its form is checked."""
    value = _typed(value, what)
    if (items := _items(value, what)) is None:
        return parse_count(value, what, least=-_MOST_LAYERS, most=_MOST_LAYERS)
    return _by_slot(items, what, least=-_MOST_LAYERS)


def parse_recompute(value: object, what: str = "recompute") -> bool | BySlot:
    """True, false or counts, also as typed: `true`, `[4,3,2,1]`, `2,2/1,0`. Only its form is checked."""
    value = _typed(value, what)
    if (items := _items(value, what)) is not None:
        return _by_slot(items, what, least=0)
    # A bare 1 could be one layer or all of them, so the numbers that pass for flags elsewhere do not here.
    if re.fullmatch(r"(?i)true|false|yes|no|on|off", word := str(value) if isinstance(value, str) else _word(value)):
        return parse_flag(word, what)
    raise InputError(f"{what} must be true, false or a count for each slot, such as [4,3,2,1], not {shown(value)}")


def parse_layers(layers: object) -> int:
    """The number of layers to place."""
    return parse_count(layers, "layers", most=_MOST_LAYERS)


def parse_shape(pp: object, vpp: object) -> tuple[int, int]:
    """Stages and chunks, within the limits of a pipeline."""
    stages, chunks = parse_field("pp", pp), parse_field("vpp", vpp)
    if stages * chunks > limits.SLOTS:
        raise InputError(f"pp x vpp must be at most {limits.SLOTS:,}, not {stages} x {chunks}")
    return stages, chunks


def rows_of(values: int | BySlot) -> SlotCounts:
    """As `[chunk][stage]`."""
    if isinstance(values, int):
        return ((values,),)
    return values if isinstance(values[0], tuple) else (values,)


def shape_of(values: int | BySlot) -> tuple[int, int]:
    """The stages and the chunks."""
    rows = rows_of(values)
    return len(rows[0]), len(rows)


def even_share(layers: int, rows: SlotCounts) -> int:
    """The count that offsets of this shape are measured from."""
    return layers // (len(rows) * len(rows[0]))


def counts_of(layers: int, offset: int | BySlot) -> SlotCounts:
    """The layers that an offset gives each slot, right or wrong."""
    rows = rows_of(offset)
    share = even_share(layers, rows)
    return tuple(tuple(share + entry for entry in row) for row in rows)


def check_shape(what: str, values: BySlot, pp: int, vpp: int) -> None:
    """Raises InputError unless there is one value for each slot."""
    stages, chunks = shape_of(values)
    if (stages, chunks) != (pp, vpp):
        needed = f"a list of {pp}" if vpp == 1 else f"{vpp} rows of {pp}"
        raise InputError(f"{what} has the shape of pp={stages} vpp={chunks}, but pp={pp} vpp={vpp} needs {needed}")


def _spread(layers: int, offset: int, pp: int, vpp: int) -> BySlot:
    _check_scalar(offset)
    if spare := layers % (pp * vpp):
        raise InputError(
            f"offset is 0, but {layers} layers do not divide over {pp * vpp} slots: give a list that sums to {spare}"
        )
    return (0,) * pp if vpp == 1 else ((0,) * pp,) * vpp


def _check_scalar(offset: int) -> None:
    if offset:
        raise InputError(f"offset is {offset}, but a single number can only be 0: give {_LIST_FORMS}")


def _check_offset(layers: int, offset: int | BySlot) -> None:
    if isinstance(offset, int):
        return _check_scalar(offset)
    rows = rows_of(offset)
    slots, share, total = len(rows) * len(rows[0]), even_share(layers, rows), sum(map(sum, rows))
    if total != layers % slots:
        raise InputError(
            f"offset sums to {total}, which places {share * slots + total} layers: "
            f"for {layers} layers in {slots} slots it must sum to {layers % slots}"
        )
    for name, entry in _entries("offset", rows):
        if share + entry < 0:
            raise InputError(f"{name} is {entry}, which leaves {share + entry} layers: it must be at least {-share}")
    return None


def _check_recompute(recompute: BySlot, counts: SlotCounts) -> None:
    check_shape("recompute", recompute, *shape_of(counts))
    for (name, wanted), (_, held) in zip(_entries("recompute", rows_of(recompute)), _entries("", counts), strict=True):
        if wanted > held:
            raise InputError(f"{name} is {wanted}, but must be at most {held}, the layers in that slot")


def _entries(what: str, rows: SlotCounts) -> Iterator[tuple[str, int]]:
    for chunk, row in enumerate(rows):
        for stage, entry in enumerate(row):
            yield f"{what}[{chunk}][{stage}]" if len(rows) > 1 else f"{what}[{stage}]", entry


def _word(value: object) -> str:
    return str(value) if type(value).__name__ in ("bool", "bool_") else ""


def _items(value: object, what: str) -> list[object] | None:
    if isinstance(value, Set):
        raise InputError(f"{what} is a set, which has no order: give {_LIST_FORMS}")
    return as_list(value)


def _by_slot(items: list[object], what: str, *, least: int) -> BySlot:
    def numbers(row: list[object], name: str) -> tuple[int, ...]:
        if not row:
            raise InputError(f"{name} is empty, but needs a number for each stage")
        return tuple(parse_count(entry, f"{name}[{i}]", least=least, most=_MOST_LAYERS) for i, entry in enumerate(row))

    rows: list[tuple[int, ...]] = []
    if not items or _items(items[0], f"{what}[0]") is None:
        rows, items = [numbers(items, what)], []
    for chunk, item in enumerate(items):
        name = f"{what}[{chunk}]"
        if (row := _items(item, name)) is None:
            raise InputError(f"{name} is {shown(item)}, but must be a row, as {what}[0] is")
        rows.append(numbers(row, name))
        if len(row) != len(rows[0]):
            raise InputError(f"{name} has {len(row)} entries and {what}[0] has {len(rows[0])}: rows must be equal")
        if len(rows) * len(row) > limits.SLOTS:
            break
    if (
        len(rows[0]) > limits.LAYOUT["pp"]
        or len(rows) > limits.LAYOUT["vpp"]
        or len(rows) * len(rows[0]) > limits.SLOTS
    ):
        raise InputError(f"{what} has too many entries: {PIPELINE_LIMITS}")
    return rows[0] if len(rows) == 1 else tuple(rows)


def _typed(value: object, what: str) -> object:
    """Text as lists of words, or as one word. The words are checked later, where each has an index to be named by."""
    if not isinstance(value, str):
        return value
    text = value.replace("\u2212", "-").replace("(", "[").replace(")", "]").strip()
    if len(text) > _LONGEST_TEXT:
        raise InputError(f"{what} has too many entries: {PIPELINE_LIMITS}")
    if not re.search(r"[\[\],/\s]", text):
        return text
    inner = text[1:-1].strip() if text[0] + text[-1] == "[]" else text
    if not re.search(r"[\[\]]", inner):
        rows = [_words(row) for row in inner.split("/")]
        return rows[0] if len(rows) == 1 else rows
    for listed in (inner, text):
        if re.fullmatch(r"\[[^\[\]]*\](\s*(,\s*)?\[[^\[\]]*\])*(\s*,)?", listed):
            return [_words(row) for row in re.findall(r"\[([^\[\]]*)\]", listed)]
    raise InputError(f"{what} cannot be {shown(value)}: give {_LIST_FORMS}")


def _words(row: str) -> list[str]:
    return [word.strip() for word in row.strip().removesuffix(",").split(",")] if "," in row else row.split()
