"""Reads the resolved form, in which every figure is written out. Every workflow passes through these checks."""

from collections.abc import Mapping
from typing import Any

from loadmaster.errors import InputError, naming
from loadmaster.hardware.gpu import load_gpu
from loadmaster.serving.workflow import fields
from loadmaster.serving.workflow.fields import SHORTEST_S, parse_amount, parse_list, parse_name, require, stated
from loadmaster.serving.workflow.gpu_names import GpuNames
from loadmaster.serving.workflow.naive import UNSET, read_naive, with_naive_shares, work_s
from loadmaster.serving.workflow.stages import Config, FixedStage, GpuOffer, Stage
from loadmaster.units import parse_count, shown
from loadmaster.words import parse_flag

KEYS = ("name", "playback_s", "frames", "first_chunk_frames", "overlap", "naive_extra_weight", "gpus", "stages")
OFFER_KEYS = ("price_per_hour", "server_size", "idle_w")
UNNAMED = "workflow"

_USUAL_SERVER_SIZE = 8


def is_resolved(mapping: Mapping[str, object]) -> bool:
    stages = mapping.get("stages")
    return isinstance(stages, list | tuple) and any(isinstance(item, Mapping) and "configs" in item for item in stages)


def read_resolved(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `Workflow` that the planner reads, from entries under `KEYS`."""
    names = GpuNames(fields.parse_named(entries.get("gpus", {}), "gpus", most=fields.MAX_GPU_TYPES))
    stages, naive = _read_stages(entries["stages"], names)
    on_gpus = [stage for stage in stages if isinstance(stage, Stage)]
    if not on_gpus:
        raise InputError("no stage runs on GPUs, so there is nothing to plan")
    gpus = _read_offers(entries.get("gpus", {}), on_gpus)
    completed = with_naive_shares(on_gpus, naive, gpus[0].server_size)
    frames, first_chunk_frames = _read_frames(entries)
    return {
        "name": parse_name(entries.get("name", UNNAMED), "name"),
        "playback_s": _optional_amount(entries, "playback_s", least=SHORTEST_S),
        "frames": frames,
        "first_chunk_frames": first_chunk_frames,
        "overlap": parse_flag(entries.get("overlap", False), "overlap"),
        "naive_extra_weight": parse_count(
            entries.get("naive_extra_weight", 0),
            "naive_extra_weight",
            least=0,
            most=fields.MAX_STAGES * fields.MAX_NAIVE_WEIGHT,
        ),
        "gpus": gpus,
        "stages": tuple(completed.get(stage.name, stage) for stage in stages),
    }


def read_offer(name: str, entries: Mapping[str, object]) -> GpuOffer:
    price, size = entries.get("price_per_hour"), entries.get("server_size")
    if size is None:
        size = catalogue_server_size(name) or _USUAL_SERVER_SIZE
    return GpuOffer(
        name=name,
        price_per_hour=None if price is None else fields.parse_price(price, "price_per_hour"),
        server_size=parse_count(size, "server_size", most=fields.MAX_DEVICES),
        idle_w=parse_amount(entries.get("idle_w", 0.0), "idle_w"),
    )


def catalogue_server_size(name: str) -> int | None:
    try:
        return load_gpu(name).gpus_per_node
    except InputError:
        return None


def _optional_amount(entries: Mapping[str, object], key: str, *, least: float = 0) -> float | None:
    return parse_amount(entries[key], key, least=least) if key in entries else None


def _read_frames(entries: Mapping[str, object]) -> tuple[int | None, int | None]:
    if "frames" not in entries:
        if "first_chunk_frames" in entries:
            raise InputError("first_chunk_frames needs frames: give both, or neither")
        return None, None
    frames = parse_count(entries["frames"], "frames", least=2, most=fields.MAX_UNITS)
    first = parse_count(entries.get("first_chunk_frames", 1), "first_chunk_frames", most=fields.MAX_UNITS)
    if first >= frames:
        raise InputError(f"first_chunk_frames is {first:,}, but must be less than frames, which is {frames:,}")
    return frames, first


def _read_offers(listed: object, stages: list[Stage]) -> tuple[GpuOffer, ...]:
    offers = fields.parse_named(listed, "gpus", most=fields.MAX_GPU_TYPES)
    offers |= {config.gpu: None for stage in stages for config in stage.configs if config.gpu not in offers}
    read = []
    for name, offer in offers.items():
        entries = {} if offer is None else stated(offer, OFFER_KEYS, f"GPU {name!r}")
        with naming(f"GPU {name!r}"):
            read.append(read_offer(name, entries))
    return tuple(read)


def _read_stages(listed: object, names: GpuNames) -> tuple[list[Stage | FixedStage], dict[str, dict[str, Any]]]:
    """The stages, and what each states of its naive share."""
    stages: list[Stage | FixedStage] = []
    naive = {}
    for number, item in enumerate(parse_list(listed, "stages", most=fields.MAX_STAGES), start=1):
        is_fixed = isinstance(item, Mapping) and "time_s" in item
        entries = stated(item, (FixedStage if is_fixed else Stage).__struct_fields__, fields.stage_label(item, number))
        name = parse_name(entries.get("name"), f"the name of stage {number}")
        with naming(f"stage {name!r}"):
            stages.append(_read_fixed_stage(name, entries) if is_fixed else _read_stage(name, entries, names))
            naive[name] = read_naive(entries.get("naive", {}))
        if sum(len(stage.configs) for stage in stages if isinstance(stage, Stage)) > fields.MAX_ROWS:
            raise InputError(f"the stages may have at most {fields.MAX_ROWS:,} configs between them")
    fields.check_distinct((stage.name for stage in stages), "stages")
    return stages, naive


def _read_fixed_stage(name: str, entries: Mapping[str, object]) -> FixedStage:
    time_s = parse_amount(entries.get("time_s"), "time_s")
    first_s = parse_amount(entries.get("first_s", time_s), "first_s")
    if first_s > time_s:
        raise InputError(f"first_s is {first_s:g}, but cannot be later than time_s, which is {time_s:g}")
    price = fields.parse_price(entries.get("price", 0.0), "price", least=0)
    return FixedStage(name=name, time_s=time_s, first_s=first_s, price=price)


def _read_stage(name: str, entries: Mapping[str, object], names: GpuNames) -> Stage:
    require(entries, "units", "configs")
    listed = parse_list(entries["units"], "units", most=fields.MAX_PARTS)
    units = tuple(parse_count(count, "units", most=fields.MAX_UNITS) for count in listed)
    split = parse_flag(entries["split"], "split") if "split" in entries else None
    most = entries.get("max_replicas", 1 if split is False else units[0])
    max_replicas = parse_count(most, "max_replicas", most=fields.MAX_UNITS)
    return Stage(
        name=name,
        split=max_replicas > 1 if split is None else split,
        max_replicas=max_replicas,
        units=units,
        configs=_read_configs(entries["configs"], units, names),
        naive=UNSET,
        idle_counts=parse_flag(entries.get("idle_counts", True), "idle_counts"),
        power_per_group=parse_flag(entries.get("power_per_group", False), "power_per_group"),
    )


def _read_configs(listed: object, units: tuple[int, ...], names: GpuNames) -> tuple[Config, ...]:
    configs: dict[tuple[str, int], Config] = {}
    for number, item in enumerate(parse_list(listed, "configs", most=fields.MAX_CONFIGS), start=1):
        entries = stated(item, Config.__struct_fields__, f"config {number}")
        with naming(f"config {number}"):
            require(entries, "gpu", "devices", "unit_s")
            gpu = names.of(parse_name(entries["gpu"], "gpu"))
            devices = parse_count(entries["devices"], "devices", most=fields.MAX_DEVICES)
        if (gpu, devices) in configs:
            raise InputError(f"it has two configs for {devices}x{gpu}: keep one")
        with naming(f"on {devices}x{gpu}"):
            configs[gpu, devices] = _read_config(gpu, devices, entries, units)
    return tuple(configs.values())


def _read_config(gpu: str, devices: int, entries: Mapping[str, object], units: tuple[int, ...]) -> Config:
    listed = entries["unit_s"]
    if not isinstance(listed, list | tuple) or len(listed) != len(units):
        raise InputError(f"unit_s must be a list as long as units, which has {len(units)}, not {shown(listed)}")
    unit_s = tuple(parse_amount(seconds, "unit_s", least=SHORTEST_S) for seconds in listed)
    setup_s = parse_amount(entries.get("setup_s", 0.0), "setup_s")
    fields.check_power(entries)
    first_s = entries.get("first_s", work_s([1] * len(units), unit_s, setup_s))
    weight_s = entries.get("weight_s", min(work_s(units, unit_s, setup_s), fields.LARGEST))
    return Config(
        gpu=gpu,
        devices=devices,
        unit_s=unit_s,
        setup_s=setup_s,
        first_s=parse_amount(first_s, "first_s", least=SHORTEST_S),
        weight_s=parse_amount(weight_s, "weight_s", least=SHORTEST_S),
        power_w=_optional_amount(entries, "power_w"),
        first_power_w=_optional_amount(entries, "first_power_w"),
        note=fields.parse_note(entries.get("note")),
    )
