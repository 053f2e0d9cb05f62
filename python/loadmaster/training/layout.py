"""A parallel layout, and the checks on each of its fields."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import groupby, islice
from typing import Any, Literal, TypeGuard, get_args

from msgspec.structs import asdict, force_setattr

from loadmaster import limits
from loadmaster.errors import InputError
from loadmaster.options import Reader
from loadmaster.record import Record
from loadmaster.units import parse_count, shown
from loadmaster.words import parse_choice, parse_flag

Recompute = Literal["none", "selective", "full"]
Schedule = Literal["1f1b", "interleaved", "gpipe"]
SlotCounts = tuple[tuple[int, ...], ...]

MATRICES = ("layer_counts", "recompute_counts")
PIPELINE_LIMITS = (
    f"a pipeline has at most {limits.LAYOUT['pp']} stages, {limits.LAYOUT['vpp']} chunks and {limits.SLOTS:,} slots"
)


class Layout(Record, frozen=True, kw_only=True):
    """How a training run is spread over its GPUs. A field left out takes what the framework would do."""

    dp: int | None = None
    """Data parallelism: the GPUs over `tp * cp * pp`."""
    tp: int | None = None
    """Tensor parallelism."""
    pp: int | None = None
    """Pipeline stages."""
    vpp: int | None = None
    """Chunks of the model on each stage."""
    cp: int | None = None
    """Context parallelism."""
    ep: int | None = None
    """Expert parallelism. It reuses the GPUs of a stage."""
    expert_tp: int | None = None
    """Tensor parallelism inside each routed expert."""
    micro_batch: int | None = None
    """Rows in one forward pass."""
    zero: int | None = None
    """What is sharded: 0 nothing, 1 optimizer state, 2 gradients too, 3 weights too."""
    dp_shard: int | None = None
    """How many of the `dp` ranks share one copy of what is sharded."""
    sequence_parallel: bool | None = None
    recompute: Recompute | None = None
    schedule: Schedule | None = None
    layer_counts: SlotCounts | None = None
    """Layers in each slot, as `[chunk][stage]`. A flat list is one chunk."""
    recompute_counts: SlotCounts | None = None
    """How many of each slot's first layers are fully recomputed."""
    stage_gpus: tuple[str, ...] | None = None
    """On a mixed cluster, the type of GPU that each stage has. Those of one type stand together."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is not None:
                force_setattr(self, name, parse_field(name, value))
        if (self.pp or 1) * (self.vpp or 1) > limits.SLOTS:
            raise InputError(f"pp x vpp must be at most {limits.SLOTS:,}, not {self.pp} x {self.vpp}")

    @property
    def recomputes_some(self) -> bool:
        """Whether full recomputation applies to some layers and not to all."""
        return self.recompute == "full" and self.recompute_counts not in (None, self.layer_counts)

    def __repr__(self) -> str:
        return f"Layout({', '.join(f'{name}={value!r}' for name, value in asdict(self).items() if value is not None)})"

    def __str__(self) -> str:
        """Without the matrices, and without what is at its plainest."""
        plainest = {"vpp": 1, "cp": 1, "ep": 1, "sequence_parallel": False, "recompute": "none"}
        implied = {
            "expert_tp": 1,
            "dp_shard": self.dp if self.zero else 1,
            "schedule": "interleaved" if (self.vpp or 1) > 1 else "1f1b",
        }
        fields = {name: value for name, value in asdict(self).items() if value is not None and name not in MATRICES}
        if self.stage_gpus:
            fields["stage_gpus"] = ",".join(f"{name}*{len(list(run))}" for name, run in groupby(self.stage_gpus))
        if self.recomputes_some:
            fields["recompute"] = "some"
        return " ".join(f"{name}={value}" for name, value in fields.items() if value != (plainest | implied).get(name))


def matrix_text(counts: SlotCounts) -> str:
    """As the command line takes it: `9,11/10,10`."""
    return "/".join(",".join(map(str, row)) for row in counts)


def parse_field(name: str, value: object) -> Any:
    """One field's value in its plain form."""
    return FIELDS[name](value, name)


def is_list(value: object) -> TypeGuard[Iterable[object]]:
    """Whether it is a list, tuple, range, set, iterator or array, and not a single value."""
    is_single = isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not is_single


def as_list(value: object) -> list[object] | None:
    """The items of what `is_list`; None for a single value."""
    if not is_list(value):
        return None
    items = list(islice(value, limits.SLOTS + 1))
    if len(items) > limits.SLOTS:
        raise InputError(f"a list may have at most {limits.SLOTS:,} values, and {shown(value)} has more")
    return items


def as_rows(value: object) -> list[list[object]]:
    """The rows of a matrix, of which there is at least one. A flat list is one row; what is no list is an empty one."""
    items = as_list(value) or []
    if not any(map(is_list, items)):
        return [items]
    if len(items) > limits.LAYOUT["vpp"]:
        raise InputError(f"{shown(value)} has {len(items):,} rows, but {PIPELINE_LIMITS}")
    return [as_list(item) or [] for item in items]


def _parse_stage_gpus(value: object, what: str) -> tuple[str, ...]:
    """Names, or their text with commas, where `A100*3` is three stages."""
    names: list[str] = []
    for item in value.split(",") if isinstance(value, str) else as_list(value) or [None]:
        name, star, count = item.partition("*") if isinstance(item, str) else ("", "", "")
        if not name.strip():
            raise InputError(f"{what} must name each stage's GPU, as in ['A100', 'H100'], not {shown(value)}")
        names += [name.strip()] * parse_count(count if star else 1, f"a count in {what}", most=limits.LAYOUT["pp"])
        if len(names) > limits.LAYOUT["pp"]:
            raise InputError(f"{what} names too many stages: {PIPELINE_LIMITS}")
    return tuple(names)


def _parse_matrix(value: object, name: str) -> SlotCounts:
    rows = as_rows(value)
    stages, chunks = len(rows[0]), len(rows)
    if not stages or any(len(row) != stages for row in rows):
        raise InputError(f"{name} must be equal rows of counts, one row for each chunk, not {shown(value)}")
    if stages > limits.LAYOUT["pp"] or stages * chunks > limits.SLOTS:
        raise InputError(f"{name} has {chunks:,} rows of {stages:,}, but {PIPELINE_LIMITS}")
    what = f"a count in {name}"
    return tuple(tuple([parse_count(count, what, least=0, most=limits.SLOTS) for count in row]) for row in rows)


FIELDS: dict[str, Reader] = {
    **{name: partial(parse_count, least=int(name != "zero"), most=most) for name, most in limits.LAYOUT.items()},
    **dict.fromkeys(MATRICES, _parse_matrix),
    "stage_gpus": _parse_stage_gpus,
    "sequence_parallel": parse_flag,
    "recompute": partial(parse_choice, choices=get_args(Recompute)),
    "schedule": partial(parse_choice, choices=get_args(Schedule)),
}
