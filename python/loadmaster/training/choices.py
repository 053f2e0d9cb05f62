"""What a user lets the search choose: the allowed values of each field, and where the layers go."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar, get_args

from loadmaster import limits
from loadmaster.errors import InputError
from loadmaster.files import known_fields
from loadmaster.training.job import Job
from loadmaster.training.layout import MATRICES, Layout, Recompute, Schedule, as_list, parse_field
from loadmaster.training.pipeline import PipelinePlacement, parse_offset, parse_recompute
from loadmaster.units import format_bytes, parse_bytes, parse_count, shown
from loadmaster.words import parse_choice

Effort = Literal["default", "thorough"]
Placement = Literal["balanced", "even"] | PipelinePlacement
RecomputeChoice = Recompute | Literal["some"]
Pins = dict[str, tuple[Any, ...]]

T = TypeVar("T")
Pin: TypeAlias = T | Iterable[T] | None

EVERY_RECOMPUTE = (*get_args(Recompute), "some")
# The types of GPU are pinned by choosing the job.
_PINNED = [name for name in Layout.__struct_fields__ if name != "stage_gpus"]


class LayoutOptions(TypedDict, total=False):
    """Each field of `Layout` as one value or a list of allowed ones, and how to place the layers."""

    dp: Pin[int]
    tp: Pin[int]
    pp: Pin[int]
    vpp: Pin[int]
    cp: Pin[int]
    ep: Pin[int]
    expert_tp: Pin[int]
    micro_batch: Pin[int]
    zero: Pin[int]
    dp_shard: Pin[int]
    sequence_parallel: Pin[bool]
    recompute: Pin[RecomputeChoice]
    schedule: Pin[Schedule]
    layer_counts: Sequence[Sequence[int]] | Sequence[int] | None
    recompute_counts: Sequence[Sequence[int]] | Sequence[int] | None
    recompute_layers: int | None
    placement: Placement | None
    effort: Effort | None
    headroom: str | Literal[0] | None


def read_choices(job: Job, options: Mapping[str, Any]) -> tuple[Pins, dict[str, Any]]:
    """The pins as a plan records them, and the core's `Choices`."""
    given = {name: value for name, value in options.items() if value is not None}
    pins = {name: _allowed(name, given[name]) for name in _PINNED if name in given}
    if (spreads := len(pins.get("ep", ())) * len(pins.get("expert_tp", ()))) > limits.EXPERT_SPREADS:
        raise InputError(f"ep and expert_tp make {spreads:,} pairs: allow at most {limits.EXPERT_SPREADS:,}")
    split_options: dict[str, Any] = {name: pins[name][0] for name in MATRICES if name in pins}
    choices: dict[str, Any] = {name: values for name, values in pins.items() if name not in MATRICES}
    kinds = pins.get("recompute")

    if "recompute_layers" in given:
        count = split_options["recompute_layers"] = _recompute_layers(job, given["recompute_layers"], pins)
        pins["recompute_layers"], kinds = (count,), ("full",) if count else ("none",)
    placement = given.get("placement", "balanced")
    if isinstance(placement, PipelinePlacement):
        _check_kept(job, placement, pins)
        by_slot = kinds is None and not isinstance(placement.recompute, bool)
        recomputes = any(map(any, placement.recompute_counts))
        split_options["kept"] = {
            "layer_counts": placement.layer_counts,
            "recompute_counts": placement.recompute_counts if by_slot and recomputes else None,
        }
        pins["offset"] = (placement.offset,)
        if kinds is None:
            pins["offset_recompute"], kinds = (placement.recompute,), ("full",) if recomputes else ("none",)
    elif parse_choice(placement, "placement", ("balanced", "even")) == "even":
        pins["placement"] = ("even",)
    else:
        split_options["balanced"] = True

    if kinds and "some" in kinds and "full" not in kinds and job.framework.rules.recompute_counts == "all-or-none":
        raise InputError(f"recompute is 'some', but {job.framework} recomputes all layers or none: use full")
    split_options["recompute_some"] = kinds is None or "some" in kinds
    if kinds is not None:
        choices["recompute"] = sorted({"full" if kind == "some" else kind for kind in kinds})
    effort = parse_choice(given.get("effort", "default"), "effort", get_args(Effort))
    headroom = 0
    if "headroom" in given:
        headroom = parse_headroom(given["headroom"])
        smallest = min((group.gpu for group in job.cluster.groups), key=lambda gpu: gpu.memory_bytes)
        if headroom >= smallest.memory_bytes:
            raise InputError(f"headroom is {format_bytes(headroom)}, which is all of the {smallest}'s memory")
        pins["headroom"] = (headroom,)
    choices |= {"headroom_bytes": headroom, "headroom_share": job.margins[0]}
    return pins, choices | {"split_options": split_options, "effort": effort}


def parse_headroom(value: object) -> int:
    """A size with its unit, which zero does not need."""
    return 0 if type(value) in (int, str) and value in (0, "0") else parse_bytes(value, "headroom")


def read_pins(saved: object) -> tuple[tuple[str, tuple[Any, ...]], ...]:
    """The pins of a saved plan."""
    readers: dict[str, Callable[[Any], object]] = {
        **{name: partial(parse_field, name) for name in Layout.__struct_fields__},
        "recompute": partial(parse_choice, what="recompute", choices=EVERY_RECOMPUTE),
        "recompute_layers": partial(parse_count, what="recompute_layers", least=0, most=limits.SLOTS),
        "placement": partial(parse_choice, what="placement", choices=["even"]),
        "offset": parse_offset,
        "offset_recompute": parse_recompute,
        "headroom": partial(parse_count, what="headroom", least=0, most=2**63),
    }
    pins = []
    for name, written in known_fields(saved, readers, "it").items():
        if not (values := as_list(written)):
            raise InputError(f"{name} must be a list of the values that were allowed, not {shown(written)}")
        pins.append((name, tuple(map(readers[name], values))))
    return tuple(pins)


def _allowed(name: str, value: object) -> tuple[Any, ...]:
    values = None if name in MATRICES else as_list(value)
    if values == []:
        raise InputError(f"{name} is an empty list: give at least one value, or leave it out")
    if name == "recompute":
        return tuple(sorted({parse_choice(each, name, EVERY_RECOMPUTE) for each in values or [value]}))
    return tuple(sorted({parse_field(name, each) for each in values or [value]}))


def _recompute_layers(job: Job, value: object, pins: Pins) -> int:
    count = parse_count(value, "recompute_layers", least=0, most=limits.SLOTS)
    if "recompute_counts" in pins or set(pins.get("recompute", ())) - ({"full", "some"} if count else {"none"}):
        raise InputError("recompute_layers says what is recomputed, so leave out recompute and recompute_counts")
    if count and job.framework.rules.recompute_counts == "all-or-none":
        raise InputError(f"recompute_layers is {count}, but {job.framework} recomputes all layers or none")
    return count


def _check_kept(job: Job, placement: PipelinePlacement, pins: Pins) -> None:
    if stated := [name for name in MATRICES if name in pins]:
        raise InputError(f"placement is adapted to each candidate and {stated[0]} is for one shape: give one of them")
    if placement.layers != len(job.model.layer_order):
        layers = len(job.model.layer_order)
        raise InputError(f"placement is for {placement.layers} layers, but {job.model.name} has {layers}")
    if job.framework.rules.stage_split == "by-size":
        raise InputError(f"{job.framework} splits the layers itself, so leave placement out")
