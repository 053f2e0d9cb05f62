"""The parts of a resolved workflow, which are all that the planner sees, and the readers of a workflow's values."""

import contextlib
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import force_setattr, replace

from loadmaster.errors import InputError, naming
from loadmaster.files.records import convert, known_fields
from loadmaster.hardware.cluster import parse_price
from loadmaster.hardware.gpu import load_gpu
from loadmaster.options import Option, Reader, choice, count, switch
from loadmaster.record import Record
from loadmaster.serving.workflow.llm import Llm
from loadmaster.units import masked, parse_count, parse_number, shown
from loadmaster.words import fold, squeeze

# The core's search has room for no more than these two: see `Draft::changed` and `Mover::settle`.
MAX_STAGES, MAX_GPU_TYPES = 64, 32
MAX_ROWS = 4096
"""Of the profiles. A search of variants holds up to 256 copies."""
MAX_DEVICES, MAX_UNITS, LONGEST_NAME = 1024, 2**31 - 1, 100
GPU_KEYS = ("price_per_hour", "server_size", "idle_w")
DERIVED: Any = msgspec.UNSET
"""The default of a field that follows from others, until `derive` has set it."""

_MAX_PARTS, _MAX_CONFIGS, _MAX_NAIVE_WEIGHT, _LONGEST_NOTE = 8, 1024, 10**6, 500
_SHORTEST_S, _LARGEST = 1e-9, 1e9
_DEFAULT_SERVER_SIZE = 8

Grow = Literal["devices", "replicas"]


def derive(record: Record, **defaults: object) -> None:
    """Sets those of the fields that were left out."""
    for name, value in defaults.items():
        if getattr(record, name) is DERIVED:
            force_setattr(record, name, value)


def parse_amount(value: object, what: str, least: float = 0) -> float:
    """A time or a power."""
    if type(value) is float and least <= value <= _LARGEST:  # A workflow has a thousand, and parsing is exact and slow.
        return value
    return parse_number(value, what, least=least, most=_LARGEST)


def parse_time(value: object, what: str) -> float:
    """Seconds, above zero."""
    return parse_amount(value, what, _SHORTEST_S)


def parse_name(value: object, what: str) -> str:
    """Its inner spaces stay as they are, since saved plans refer to it."""
    name = shown(value) if type(value) is int else value  # YAML reads 4090 as a number.
    if not isinstance(name, str) or not name.strip() or not name.isprintable() or len(name) > LONGEST_NAME:
        raise InputError(f"{what} must be printable text of 1 to {LONGEST_NAME} characters, not {shown(value)}")
    return name.strip()


def parse_note(value: object, what: str) -> str | None:
    """Short and on one line. Nothing depends on a note, so no text is refused."""
    if not isinstance(value, str):
        raise InputError(f"{what} must be text, not {shown(value)}")
    note = " ".join(value.split())
    return masked(note if len(note) <= _LONGEST_NOTE else f"{note[: _LONGEST_NOTE - 3]}...") or None


def list_of(read: Reader, noun: str, *, least: int = 1, most: int) -> Reader:
    """The reader of a list. A message names an item as `noun`, with its name or else its number."""

    def label(item: object, number: int) -> str:
        name = item.get("name") if isinstance(item, Mapping) else None
        return f"{noun} {shown(name) if isinstance(name, str) else number}"

    def read_all(value: object, what: str) -> tuple[Any, ...]:
        if not isinstance(value, list | tuple):
            raise InputError(f"{what} must be a list, with a dash before each item, not {shown(value)}")
        if not least <= len(value) <= most:
            raise InputError(f"{what} must have from {least} to {most:,} items, not {len(value):,}")
        return tuple([read(item, label(item, number)) for number, item in enumerate(value, start=1)])

    return read_all


def mapping_of(read: Reader, noun: str, *, most: int) -> Reader:
    """The reader of a mapping whose keys are the user's own names."""

    def read_all(value: object, what: str) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise InputError(f"{what} must be a mapping of names to values, not {shown(value)}")
        if len(value) > most:
            raise InputError(f"{what} may have at most {most:,} entries, not {len(value):,}")
        # YAML 1.1, which PyYAML reads, makes booleans of the keys `on` and `off`.
        keys = (("on" if key else "off") if isinstance(key, bool) else key for key in value)
        check_distinct(names := [parse_name(key, f"a name in {what}") for key in keys], what)
        return {name: read(item, f"{noun} {name!r}") for name, item in zip(names, value.values(), strict=True)}

    return read_all


def record_of(kind: type[Record]) -> Reader:
    """The reader of a mapping with the keys of `kind`, which may be left blank."""

    def read(value: object, what: str) -> Record:
        try:
            return convert({} if value is None else value, kind, "it")
        except InputError:
            with naming(what):  # Only now, since a saved workflow has hundreds of records.
                raise

    return read


def check_distinct(names: Iterable[str], what: str) -> None:
    """Names are matched in any letter case, so they must differ by more than that."""
    seen = set()
    for name in names:
        if fold(name) in seen:
            raise InputError(f"{what} has the name {name!r} twice")
        seen.add(fold(name))


def amount(help: str, read: Reader = parse_amount) -> Option:
    """A time, a power or a price."""
    return Option(help, "NUMBER", read)


StageName = Annotated[str, Option("the stage's name", read=parse_name)]
GpuName = Annotated[str, Option("a name under gpus, or any other that the catalogue has for that GPU", read=parse_name)]
Devices = Annotated[int, count("the GPUs of one replica", most=MAX_DEVICES)]
Power = Annotated[float | None, amount("watts that the whole replica draws while busy")]
FirstPower = Annotated[float | None, amount("the same until its first output, if that differs")]
Note = Annotated[str | None, Option("a caveat, such as extrapolated, which plans repeat", "TEXT", parse_note)]

_UNIT_TIMES = Option("seconds for a unit of each part", "LIST", list_of(parse_time, "unit_s, item", most=_MAX_PARTS))


def check_power(power_w: float | None, first_power_w: float | None) -> None:
    """Of a row of the profiles, or of a config."""
    if first_power_w is not None and power_w is None:
        raise InputError("first_power_w needs power_w: give both, or neither")


class Config(Record, frozen=True, kw_only=True):
    """One way to run a replica of a stage: on `devices` GPUs of one type."""

    gpu: GpuName
    devices: Devices
    unit_s: Annotated[tuple[float, ...], _UNIT_TIMES]
    setup_s: Annotated[float, amount("seconds that are paid once, before the first part")] = 0.0
    first_s: Annotated[float, amount("seconds to the first output; by default, of a unit", parse_time)] = DERIVED
    weight_s: Annotated[float, amount("the inverse of its share of work; by default, its time", parse_time)] = DERIVED
    power_w: Power = None
    first_power_w: FirstPower = None
    note: Note = None

    def __post_init__(self) -> None:
        check_power(self.power_w, self.first_power_w)

    def _time_s(self, units: Sequence[int]) -> float:
        """What one replica takes over so many units of each part."""
        total = self.setup_s
        for number, seconds in zip(units, self.unit_s, strict=True):
            total += number * seconds  # Not `sum`, which rounds differently from Python 3.12 on.
        return total


_WEIGHT = count("its claim on spare GPUs; by default, its percentage of the work", least=0, most=_MAX_NAIVE_WEIGHT)
_ONE_SERVER = count("its replicas in a fleet of one server, which by default the busiest stage fills", most=MAX_UNITS)
_REPLICA_CAP = count("the most replicas, or null for no cap; by default, max_replicas", most=MAX_UNITS)


class NaiveShare(Record, frozen=True, kw_only=True):
    """What the naive baseline gives a stage."""

    weight: Annotated[int, _WEIGHT] = DERIVED
    grow: Annotated[Grow, choice("what spare GPUs add, by default replicas if it is split", Grow)] = DERIVED
    start: Annotated[int, count("its replicas before spare GPUs are shared out", most=MAX_UNITS)] = 1
    one_server: Annotated[int, _ONE_SERVER] = DERIVED
    replica_cap: Annotated[int | None, _REPLICA_CAP] = DERIVED


SPLIT = switch("false if it must run as exactly one replica, as when each unit needs the one before")
_PARTS = list_of(functools.partial(parse_count, most=MAX_UNITS), "units, item", most=_MAX_PARTS)
_CONFIGS = list_of(record_of(Config), "config", most=_MAX_CONFIGS)
_NAIVE = Option("its share in the naive baseline", "MAPPING", record_of(NaiveShare))


class Stage(Record, frozen=True, kw_only=True):
    """A model that runs on GPUs. It has a part for its own work, and one for each stage that is fused into it."""

    name: StageName
    split: Annotated[bool, SPLIT] = DERIVED
    max_replicas: Annotated[int, count("the most replicas of any one config", most=MAX_UNITS)] = DERIVED
    units: Annotated[tuple[int, ...], Option("the pieces of work in each part", "LIST", _PARTS)]
    configs: Annotated[tuple[Config, ...], Option("the ways to run a replica", "LIST", _CONFIGS)]
    naive: Annotated[NaiveShare, _NAIVE] = msgspec.field(default_factory=NaiveShare)
    idle_counts: Annotated[bool, switch("false leaves its idle time out of the energy, as StreamWise may")] = True
    power_per_group: Annotated[bool, switch("true counts one replica's power a group, as StreamWise may")] = False
    llm: Annotated[Llm | None, Option("its model, by which it is scaled", "MAPPING", record_of(Llm))] = DERIVED

    def __post_init__(self) -> None:
        derive(self, max_replicas=1 if self.split is False else self.units[0])
        derive(self, split=self.max_replicas > 1)
        for config in self.configs:
            if len(config.unit_s) != len(self.units):
                raise InputError(f"unit_s must be a list as long as units, not {shown(list(config.unit_s))}")
            if config.first_s is DERIVED or config.weight_s is DERIVED:
                first_s, all_s = config._time_s([1] * len(self.units)), config._time_s(self.units)
                derive(config, first_s=min(first_s, _LARGEST), weight_s=min(all_s, _LARGEST))


class FixedStage(Record, frozen=True, kw_only=True):
    """A step that uses none of the fleet, such as a call to a hosted service."""

    name: StageName
    time_s: Annotated[float, amount("seconds for a request")]
    first_s: Annotated[float, amount("seconds to its first output; by default, time_s")] = DERIVED
    price: Annotated[float, amount("what a request costs", functools.partial(parse_price, least=0))] = 0.0

    def __post_init__(self) -> None:
        derive(self, first_s=self.time_s)
        if self.first_s > self.time_s:
            raise InputError(f"first_s is {self.first_s:g}, but cannot be later than time_s, which is {self.time_s:g}")


class GpuOffer(Record, frozen=True, kw_only=True):
    """A type of GPU as it is rented."""

    name: GpuName
    price_per_hour: Annotated[float | None, amount("the rent of one GPU", parse_price)] = None
    server_size: Annotated[int, count("GPUs in a server; by default the catalogue's, or 8", most=MAX_DEVICES)] = DERIVED
    idle_w: Annotated[float, amount("watts that one GPU draws while it waits")] = 0.0

    def __post_init__(self) -> None:
        if self.server_size is DERIVED:
            known = catalogued(self.name)
            derive(self, server_size=load_gpu(known).gpus_per_node if known else _DEFAULT_SERVER_SIZE)


def gpu_terms(value: object, what: str) -> dict[str, Any]:
    """The keys under a GPU's name."""
    return known_fields({} if value is None else value, GPU_KEYS, what)


def gpu_offer(name: str, terms: Mapping[str, object]) -> GpuOffer:
    """From those keys."""
    with naming(f"GPU {name!r}"):
        return convert({"name": name, **terms}, GpuOffer, "it")


def same_gpus(name: str, names: Collection[str]) -> list[str]:
    """Those of `names` that are this one: as written, or else in another spelling, or else by the catalogue."""
    for key in (str, fold, squeeze, catalogued):
        if key(name) and (same := [other for other in names if key(other) == key(name)]):
            return same
    return []


@functools.lru_cache(maxsize=256)
def catalogued(name: str) -> str | None:
    """The catalogue's name for a GPU."""
    with contextlib.suppress(InputError):
        return load_gpu(name).name
    return None


def listed_gpu(written: str, names: list[str]) -> str:
    """The one name of a row's type of GPU, whatever the row calls it. A new type is added to `names`."""
    if written in names:
        return written
    if len(same := same_gpus(written, names)) > 1:
        raise InputError(f"the GPU {written!r} could be {' or '.join(map(repr, same))}: write one of those")
    if same:
        return same[0]
    if len(names) == MAX_GPU_TYPES:
        raise InputError(f"a workflow may name at most {MAX_GPU_TYPES} types of GPU, and {written!r} is one more")
    names.append(written)
    return written


def _parse_gpus(value: object, what: str) -> tuple[GpuOffer, ...]:
    return tuple(gpu_offer(*named) for named in mapping_of(gpu_terms, "GPU", most=MAX_GPU_TYPES)(value, what).items())


def _parse_stage(value: object, what: str) -> object:
    return record_of(FixedStage if isinstance(value, Mapping) and "time_s" in value else Stage)(value, what)


GPUS = Option("the terms of each type, by name", "MAPPING", _parse_gpus)
STAGES = Option("the stages, in order", "LIST", list_of(_parse_stage, "stage", most=MAX_STAGES))
EXTRA_WEIGHT = count("the naive weights of the stages that are fused", least=0, most=MAX_STAGES * _MAX_NAIVE_WEIGHT)


def completed(
    gpus: Sequence[GpuOffer], stages: Sequence[Stage | FixedStage]
) -> tuple[tuple[GpuOffer, ...], tuple[Stage | FixedStage, ...]]:
    """A workflow's parts as they were read, with one name for each GPU, an offer for each, and their naive shares."""
    check_distinct((stage.name for stage in stages), "stages")
    if not (on_gpus := [stage for stage in stages if isinstance(stage, Stage)]):
        raise InputError("no stage runs on GPUs, so there is nothing to plan")
    if sum(len(stage.configs) for stage in on_gpus) > MAX_ROWS:
        raise InputError(f"the stages may have at most {MAX_ROWS:,} configs between them")
    names, renamed = [gpu.name for gpu in gpus], {}
    for stage in on_gpus:
        configs: dict[tuple[str, int], Config] = {}
        for config in stage.configs:
            gpu = listed_gpu(config.gpu, names)
            if (gpu, config.devices) in configs:
                raise InputError(f"stage {stage.name!r} has two configs for {config.devices}x{gpu}: keep one")
            configs[gpu, config.devices] = config if config.gpu == gpu else replace(config, gpu=gpu)
        renamed[stage.name] = replace(stage, configs=tuple(configs.values()))
    offers = (*gpus, *(GpuOffer(name=name) for name in names[len(gpus) :]))
    _derive_naive_shares([*renamed.values()], offers[0].server_size)
    return offers, tuple(renamed.get(stage.name, stage) for stage in stages)


def _derive_naive_shares(stages: Sequence[Stage], server_size: int) -> None:
    """Sets what the stages leave out of their naive shares, since those defaults compare them."""
    work = {stage.name: min(one.devices * one._time_s(stage.units) for one in stage.configs) for stage in stages}
    narrowest = {stage.name: min(one.devices for one in stage.configs) for stage in stages}
    # What one server has left over goes to the busiest stage that can use it.
    if takers := [stage for stage in stages if stage.split and stage.naive.one_server is DERIVED]:
        taker = max(takers, key=lambda stage: work[stage.name])
        spare = max(0, server_size - sum(narrowest[stage.name] * (stage.naive.one_server or 1) for stage in stages))
        derive(taker.naive, one_server=min(taker.max_replicas, 1 + spare // narrowest[taker.name]))
    for stage in stages:
        weight = max(1, round(100 * work[stage.name] / sum(work.values())))
        grow = "replicas" if stage.split else "devices"
        derive(stage.naive, weight=weight, grow=grow, one_server=1, replica_cap=stage.max_replicas)
