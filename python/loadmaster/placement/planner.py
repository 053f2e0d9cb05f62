"""Plans a checkpoint onto one machine, or each quantization of a model before any is downloaded."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Number
from operator import itemgetter
from typing import TYPE_CHECKING, Annotated, Any, TypedDict, get_args

import msgspec
from msgspec.structs import asdict, replace

from loadmaster import _core, limits
from loadmaster.errors import InfeasibleError, InputError, named
from loadmaster.files import read_builtin
from loadmaster.files.documents import one_or_more
from loadmaster.hardware.machine import MAX_GPUS, MAX_INDEX, Machine, MachineGpu, MachineLike
from loadmaster.models import Model, ModelLike
from loadmaster.models.checkpoint import QUANTIZATIONS, Checkpoint, CheckpointLike, typical_expert_bytes
from loadmaster.models.expert_loads import UsageLike, load_usage
from loadmaster.options import Option, checked, choice, count
from loadmaster.placement.engine import Device, Job, Placement, Policy, Speed, Tier, Tiers
from loadmaster.placement.plan import ENGINES, UNMEASURED, PlacementPlan, QuantizationFit, QuantizationTable
from loadmaster.record import Record
from loadmaster.results.wording import counted
from loadmaster.units import GIB, format_bytes, format_rate, masked, parse_bytes, parse_count, parse_number, shown
from loadmaster.words import fold, nearest, parse_choice

if TYPE_CHECKING:
    from typing_extensions import Unpack

_DEFAULT_CONTEXT = 4096
_LONGEST_CONTEXT = 2**20  # For a checkpoint that states no limit.
_LEAST_BARE_BYTES = 10**6  # A smaller bare number was surely meant as gigabytes.
_ENGINE_ALIASES = {"colibrì": "colibri", **dict.fromkeys(("llama_cpp", "llamacpp", "llama_server"), "llama.cpp")}

# What stands in for a bandwidth that a machine leaves out: an NVMe drive on PCIe 3, and a mid-range card.
_DISK_BYTES_PER_S, _VRAM_BYTES_PER_S = 3.5e9, 500e9
# A desktop has two channels of DDR5-5200. A server has one of DDR5-4800 for every four cores, from four to twelve.
_DESKTOP_BYTES_PER_S, _MOST_DESKTOP_CORES = 83.2e9, 16
_CHANNEL_BYTES_PER_S, _CORES_A_CHANNEL, _CHANNELS = 38.4e9, 4, (4, 12)
_SERVER = re.compile(r"epyc|xeon|threadripper|neoverse|graviton|altra", re.IGNORECASE)
_DESKTOP = re.compile(r"ryzen|core(\(tm\))? ?(i[3579]|ultra)", re.IGNORECASE)


def _parse_engine(name: object, what: str) -> str:
    return parse_choice(_ENGINE_ALIASES.get(fold(name), name) if isinstance(name, str) else name, what, ENGINES)


def _parse_policy(name: object, what: str) -> str:
    if not isinstance(name, str) or fold(name) not in map(fold, get_args(Policy)):
        raise InputError(f"unknown policy {shown(name)}: {nearest(name, get_args(Policy))}")
    return str(parse_choice(name, what, get_args(Policy)))


def _parse_cap(value: Any, what: str) -> int | None:
    """Bytes, from a size with its unit or a number of bytes. None for no cap, which 0 and `auto` also mean."""
    if isinstance(value, str) and fold(value) in ("0", "auto"):
        return None
    if not isinstance(value, Number):
        return min(parse_bytes(value, what), limits.BYTES) or None
    size = parse_number(value, what, least=0, most=limits.BYTES)
    if 0 < size < _LEAST_BARE_BYTES:
        raise InputError(f"{what} is {size:g} bytes: give it with its unit, as in '{size:g}GB'")
    return int(size) or None


def _parse_gpus(wanted: Any, what: str) -> list[int] | None:
    """None for all."""
    items = [wanted] if isinstance(wanted, Mapping) else wanted
    if isinstance(wanted, str):
        if (word := wanted.strip().casefold()) in ("all", "auto"):
            return None
        items = [] if word == "none" else word.replace(",", " ").split(maxsplit=MAX_GPUS)
    listed = one_or_more(items, what, most=MAX_GPUS)
    try:
        return list(dict.fromkeys(parse_count(index, what, least=0, most=MAX_INDEX) for index in listed))
    except InputError:
        raise InputError(
            f"{what} chooses among the machine's GPUs, so it must be 'all', 'none' or indices such as 0,1, "
            f"not {shown(wanted)}"
        ) from None


_MACHINE = Option("a machine file, typed or from `loadmaster detect` (default: this machine)", "FILE")
_ENGINE = Option("llama.cpp, the default for GGUF, or colibri, the default for safetensors", read=_parse_engine)
_POLICY = choice("colibri's policy, of which the last may change the output", Policy, _parse_policy)
_USAGE = Option("how often each expert is chosen: a CSV file, or colibri's .coli_usage", "FILE")
_QUANTIZATION = Option("which one of a Hub id or a model, such as Q4_K_M; on the command line, all compares them")
_CONTEXT = count("the tokens that the KV cache holds (default 4096, or the model's if less)", most=limits.SEQ_LEN)
_KV_TYPE = Option("; ".join(f"for {name} {', '.join(one.kv_block_bytes)}" for name, one in ENGINES.items()), "TYPE")
_GPUS = Option("the GPUs to use, by indices such as 0,1, or none (default: all)", "LIST", _parse_gpus)
_RAM_CAP = Option("the most RAM to use, such as 48GB (default: 88% of what is available)", "SIZE", _parse_cap)
_VRAM_CAP = Option("the most for weights and KV cache on all GPUs (default: all but a reserve)", "SIZE", _parse_cap)


class PlacementOptions(TypedDict, total=False):
    """What must fit, and where."""

    context: Annotated[int | None, _CONTEXT]
    kv_type: Annotated[str | None, _KV_TYPE]
    gpus: Annotated[str | int | Iterable[int] | None, _GPUS]
    ram_cap: Annotated[str | int | None, _RAM_CAP]
    vram_cap: Annotated[str | int | None, _VRAM_CAP]


@checked(PlacementOptions)
def plan_placement(
    checkpoint: CheckpointLike,
    machine: Annotated[MachineLike | None, _MACHINE] = None,
    *,
    engine: Annotated[str | None, _ENGINE] = None,
    policy: Annotated[Policy, _POLICY] = "quality",
    usage: Annotated[UsageLike | None, _USAGE] = None,
    quantization: Annotated[str | None, _QUANTIZATION] = None,
    **options: "Unpack[PlacementOptions]",
) -> PlacementPlan:
    """Where a checkpoint's weights go on a machine, by default this one, and the engine's settings for that.

    An engine's first `kv_type` is its default. A cap is a size such as `"48GB"`, or a number of bytes.

    Raises:
        InfeasibleError: If the dense weights, the KV cache and the engine's own needs do not fit in memory. It has the
            `overshoot_bytes`, and as `nearest` the plan for the longest context that fits.
    """
    loaded = Checkpoint.load(checkpoint, quantization=quantization)
    job = make_job(loaded, machine, engine or ("llama.cpp" if loaded.file_format == "gguf" else "colibri"), options)
    shares = None if usage is None else load_usage(usage, [layer.expert_count for layer in loaded.layers])
    return _plan(job._replace(policy=policy, usage=shares))


@checked(PlacementOptions)
def compare_quantizations(
    model: ModelLike,
    machine: Annotated[MachineLike | None, _MACHINE] = None,
    *,
    engine: Annotated[str, _ENGINE] = "llama.cpp",
    **options: "Unpack[PlacementOptions]",
) -> QuantizationTable:
    """`plan_placement` for each common quantization of a model, with sizes estimated from its shape."""
    loaded = Model.load(model)
    names = [*QUANTIZATIONS, *(["MXFP4_MOE"] if any(kind.experts for kind in loaded.layer_kinds) else [])]
    checkpoints = [Checkpoint.load(loaded, quantization=name) for name in names]
    checkpoints = [one for one in checkpoints if ENGINES[engine].only_format in (None, one.file_format)]
    checkpoints.sort(key=lambda one: -one.model_bytes)
    job = make_job(checkpoints[0], machine, engine, options)
    rows, plans = [], []
    for checkpoint in checkpoints:
        size: dict[str, Any] = {"quantization": checkpoint.quantization, "model_bytes": checkpoint.model_bytes}
        try:
            plans.append(plan := _plan(job._replace(checkpoint=checkpoint)))
        except InfeasibleError as error:
            rows.append(QuantizationFit(**size, slowest_tier=None, overshoot_bytes=error.overshoot_bytes or 0))
            continue
        vram, ram, disk = plan.tiers.values()
        is_on_gpus = vram.weight_bytes and not ram.expert_count and not plan.speed.ram_s
        rows.append(
            QuantizationFit(
                **size,
                vram_bytes=vram.weight_bytes,
                ram_bytes=ram.weight_bytes,
                disk_bytes=disk.weight_bytes,
                slowest_tier="disk" if disk.expert_count else "vram" if is_on_gpus else "ram",
                speed=plan.speed,
                bottleneck=plan.bottleneck,
                largest_context=plan.largest_context,
            )
        )
    # With no plan to take them from, it still matters that a GPU was left out, or that the machine was guessed at.
    warnings = plans[0].warnings if plans else (*_by_maker(job)[0].left_out, *job.machine.warnings)
    return QuantizationTable(
        **_inputs(job),
        gpus=tuple(gpu.index for gpu in job.gpus),
        rows=tuple(rows),
        warnings=tuple(line for line in warnings if all(line in plan.warnings for plan in plans)),
        model=loaded,
        assumptions=tuple(dict.fromkeys(line for plan in plans for line in plan.assumptions)),
    )


def make_job(checkpoint: Checkpoint, machine: MachineLike | None, engine_name: str, options: Mapping[str, Any]) -> Job:
    """The job for `PlacementOptions` that have been read."""
    if machine is None:
        machine = Machine.detect(path=checkpoint.source if checkpoint.location == "local" else None)
    host, engine, indices = Machine.load(machine), ENGINES[engine_name], options.get("gpus")
    present = {gpu.index: gpu for gpu in host.gpus}
    has = f"The machine has {', '.join(map(str, host.gpus)) or 'no GPU'}."
    chosen = [present[index] for index in sorted(present) if indices is None or index in indices]
    left_out = (
        *(f"GPU {index} was not detected, so it is left out. {has}" for index in indices or () if index not in present),
        *(f"{engine.name} has no plan for GPU {gpu}, so it is left out." for gpu in chosen if not engine.can_use(gpu)),
    )
    kv_types = list(engine.kv_block_bytes)
    return Job(
        engine=engine,
        checkpoint=checkpoint,
        machine=host,
        gpus=tuple(filter(engine.can_use, chosen)),
        left_out=left_out,
        context=options.get("context") or min(_DEFAULT_CONTEXT, checkpoint.max_context or _DEFAULT_CONTEXT),
        kv_type=parse_choice(options.get("kv_type", kv_types[0]), f"{named('kv_type')} for {engine.name}", kv_types),
        ram_cap_bytes=options.get("ram_cap"),
        vram_cap_bytes=options.get("vram_cap"),
    )


def _by_maker(job: Job) -> list[Job]:
    """The job with each maker's GPUs in turn, since an engine is built for one. The most free memory comes first."""
    free: Counter[str] = Counter()
    for gpu in job.gpus:
        free[gpu.vendor] += gpu.free_bytes
    jobs = []
    for maker in (vendor for vendor, _ in free.most_common() if vendor != "other"):
        others = [gpu for gpu in job.gpus if gpu.vendor not in (maker, "other")]
        warnings = (f"GPU {gpu} is left out, since an engine uses one maker's GPUs at a time." for gpu in others)
        own = tuple(gpu for gpu in job.gpus if gpu not in others)
        jobs.append(job._replace(gpus=own, left_out=(*job.left_out, *warnings)))
    return jobs or [job]


def _inputs(job: Job) -> dict[str, Any]:
    """What a plan and a table both keep."""
    kept = _picked(job, "machine", "context", "kv_type", "ram_cap_bytes", "vram_cap_bytes")
    return kept | {"engine": job.engine.name, "version": _core.__version__}


def _picked(record: object, *names: str) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}


class Shortfall(Record, frozen=True, kw_only=True):
    """What must be in RAM, where that is more than the budget."""

    host: dict[str, int]
    short_bytes: int
    largest_context: int


def _plan(job: Job) -> PlacementPlan:
    engine, jobs = job.engine, _by_maker(job)
    for each in jobs:
        engine.check(each)
    job, placed = max(
        ((each, solve(each)) for each in jobs),
        key=lambda pair: -pair[1].short_bytes if isinstance(pair[1], Shortfall) else pair[1].speed.tokens_per_s,
    )
    if isinstance(placed, Shortfall):
        shorter = _plan(job._replace(context=placed.largest_context)) if placed.largest_context else None
        raise InfeasibleError(_too_small(job, placed), nearest=shorter, overshoot_bytes=placed.short_bytes)
    inherited = (*engine.warnings(job.checkpoint), *job.checkpoint.warnings, *job.machine.warnings)
    return PlacementPlan(
        **_inputs(job),
        **_picked(job, "checkpoint", "policy", "usage"),
        **asdict(placed),
        quality_preserving=not engine.has_policies or job.policy != "experimental-fast",
        settings=tuple(engine.settings(job, placed)),
        hints=tuple(engine.hints(job, placed)),
        warnings=(*_warnings(job, placed), *map(masked, inherited)),
        assumptions=tuple(_assumptions(job, placed)),
    )


def solve(job: Job, constants: Mapping[str, float] | None = None) -> Placement | Shortfall:
    """The core's placement, or why there is none. `constants` take the place of fitted ones."""
    answer = msgspec.json.decode(_core.plan_placement(msgspec.json.encode(_request(job, constants or {}))))
    if "Err" in answer:
        return msgspec.convert(answer["Err"], Shortfall)
    placed = answer["Ok"]
    frame, layer_experts = placed.pop("frame"), tuple(map(tuple, placed.pop("experts")["counts"]))
    for holding in (frame["host"], *frame["gpus"]):
        holding["runtime_bytes"] = holding.pop("reserve_bytes")
    devices = tuple(
        _device(gpu, holding, frame["runs_on"].count(position) if job.engine.places_layers else 0)
        for position, (gpu, holding) in enumerate(zip(job.gpus, frame["gpus"], strict=True))
    )

    def tier(index: int, available_bytes: int | None, **held: Any) -> Tier:
        experts, weights = sum(map(itemgetter(index), layer_experts)), held["dense_bytes"] + held["expert_bytes"]
        return Tier(**held, available_bytes=available_bytes, weight_bytes=weights, expert_count=experts, reason="")

    on_gpus = {name: sum(getattr(device, name) for device in devices) for name in frame["host"]}
    unloaded_bytes, cold_bytes = job.checkpoint.unused_bytes + job.checkpoint.lazy_bytes, placed.pop("cold_bytes")
    vram = tier(0, sum(gpu.free_bytes for gpu in job.gpus), **on_gpus)
    ram = tier(1, job.machine.available_bytes, **frame["host"])
    disk = tier(2, job.machine.disk_free_bytes, budget_bytes=None, dense_bytes=unloaded_bytes, expert_bytes=cold_bytes)
    idle = " and ".join(str(devices[position]) for position in sorted(frame["idle_gpus"]))
    vram_reason = _vram_reason(job, vram, devices, frame["way"]) + (
        f" It is faster without GPU {idle}." if idle else ""
    )
    tiers = Tiers(
        vram=replace(vram, reason=vram_reason),
        ram=replace(ram, reason=_ram_reason(job, ram, devices)),
        disk=replace(disk, reason=_disk_reason(job, disk)),
    )
    speed, baseline = _speed(placed.pop("time")), placed.pop("plain_time")
    placed["baseline_tokens_per_s"] = baseline and _speed(baseline).tokens_per_s
    return Placement(**placed, tiers=tiers, devices=devices, layer_experts=layer_experts, speed=speed)


def _request(job: Job, constants: Mapping[str, float]) -> dict[str, Any]:
    engine, machine, checkpoint = job.engine, job.machine, job.engine.as_loaded(job.checkpoint)
    layers = [
        {
            "dense_bytes": layer.dense_bytes,
            "expert_bytes": layer.expert_bytes,
            "typical_expert_bytes": layer.typical_expert_bytes,
            "window": layer.cache.window,
            "extra_elements": layer.cache.extra_elements,
            "stride": layer.cache.stride,
            "state_bytes": layer.cache.state_bytes,
            "experts": layer.expert_count,
            "cache_elements": layer.cache.key_elements + layer.cache.value_elements,
        }
        for layer in checkpoint.layers
    ]
    gpus = [
        {
            **_picked(gpu, "free_bytes", "unified"),
            "memory_bytes_per_s": _vram_bytes_per_s(gpu, machine) or _VRAM_BYTES_PER_S,
            "is_metal": gpu.vendor == "apple",
        }
        for gpu in job.gpus
    ]
    # A name with an engine's in front, as in `colibri.layer_s`, is that engine's alone.
    fitted = {
        name.removeprefix(f"{engine.core_name}."): constants.get(name, constant["value"])
        for name, constant in read_builtin("placement.json")["constants"].items()
    }
    share = 1 if engine.spans_sockets else 1 / machine.sockets
    return {
        "model": {
            **_picked(checkpoint, "head_bytes", "tied_bytes", "other_bytes"),
            **_picked(checkpoint, "top_k", "hidden", "vocab", "expanded_kv_elements"),
            "embedding_bytes": checkpoint.embedding_bytes - checkpoint.lazy_bytes,
            "typical_expert_bytes": typical_expert_bytes(checkpoint.layers),
            "max_context": checkpoint.max_context or _LONGEST_CONTEXT,
            "layers": layers,
        },
        "machine": {
            **_picked(job, "ram_cap_bytes", "vram_cap_bytes"),
            "available_bytes": machine.available_bytes,
            "cores": round(machine.cores * share),
            "ram_bytes_per_s": share * (machine.ram_bytes_per_s or _typical_ram_bytes_per_s(machine)),
            "disk_bytes_per_s": machine.disk_bytes_per_s or _DISK_BYTES_PER_S,
            "gpus": gpus,
        },
        "engine": engine.core_name,
        "context": job.context,
        "kv_block_bytes": engine.kv_block_bytes[job.kv_type],
        "score_bytes": engine.score_bytes(job),
        "has_draft_layer": engine.has_draft_layer(checkpoint),
        "usage": job.usage,
        "constants": {"metal_layer_s": fitted["layer_s"]} | fitted,
    }


def _vram_bytes_per_s(gpu: MachineGpu, machine: Machine) -> float | None:
    return gpu.memory_bytes_per_s or (machine.ram_bytes_per_s if gpu.unified else None)


def _typical_ram_bytes_per_s(machine: Machine) -> float:
    cpu, (fewest, most) = machine.cpu or "", _CHANNELS
    is_small = machine.cores <= _MOST_DESKTOP_CORES or _DESKTOP.search(cpu)
    if is_small and machine.sockets == 1 and not _SERVER.search(cpu):
        return _DESKTOP_BYTES_PER_S
    channels = min(max(machine.cores // machine.sockets // _CORES_A_CHANNEL, fewest), most)
    return machine.sockets * channels * _CHANNEL_BYTES_PER_S


def _device(gpu: MachineGpu, holding: dict[str, Any], layer_count: int) -> Device:
    device = Device(**_picked(gpu, "index", "name", "total_bytes", "free_bytes"), **holding, layer_count=layer_count)
    is_used = device.dense_bytes or device.expert_bytes or device.copy_bytes or device.kv_bytes
    return device if is_used else replace(device, runtime_bytes=0)


def likely_factor(disk_share: float, factors: Mapping[str, float]) -> float:
    """How far the range goes either way. It widens with the share of a token's time that the disk takes."""
    return math.pow(factors["resident"], 1 - disk_share) * math.pow(factors["streamed"], disk_share)


def _speed(time: dict[str, float]) -> Speed:
    rate = 1 / sum(time.values())
    factor = likely_factor(time["disk_s"] * rate, read_builtin("placement.json")["likely_factors"])
    return Speed(tokens_per_s=rate, low_tokens_per_s=rate / factor, high_tokens_per_s=rate * factor, **time)


def _vram_reason(job: Job, vram: Tier, devices: Sequence[Device], way: str) -> str:
    if not devices:
        return "No GPU is used." if job.machine.gpus else "The machine has no GPU."
    if way == "host_only":
        shared = ", or the GPU's reserve would leave too little of the RAM for weights" if job.gpus[0].unified else ""
        return f"No GPU is used: the CPU alone is faster{shared}."
    if job.gpus[0].unified and not job.engine.places_layers:
        return "The GPU shares the RAM, and computes on the weights where they lie."
    if not vram.weight_bytes:
        return "Nothing that the engine can put there fits the budget."
    return job.engine.vram_reason(job, vram, devices, is_baseline=way == "plain")


def _ram_reason(job: Job, ram: Tier, devices: Sequence[Device]) -> str:
    budget = "88% of what is available"
    if job.ram_cap_bytes:
        budget = "the cap" if job.ram_cap_bytes <= job.machine.available_bytes else "what is available"
    if devices and job.gpus[0].unified:  # Such a GPU is the only one.
        if devices[0].runtime_bytes:
            budget += ", less what the GPU takes of it"
        elif not job.engine.places_layers and ram.budget_bytes == devices[0].free_bytes:
            budget = "what the GPU may use of the pool"
    parts = {
        "the runtime": ram.runtime_bytes,
        "the dense weights" + (" that no GPU has" if any(one.dense_bytes for one in devices) else ""): ram.dense_bytes,
        "a copy of those on the GPUs": ram.copy_bytes,
        "the rest of the KV cache" if any(one.kv_bytes for one in devices) else "the KV cache": ram.kv_bytes,
        job.experts_in(ram): ram.expert_count,
    }
    *others, last = (words for words, amount in parts.items() if amount)
    held = f"{', '.join(others)} and {last}" if others else last
    return f"The budget is {budget}. It holds {held}."


def _disk_reason(job: Job, disk: Tier) -> str:
    held = []
    if disk.expert_count:
        held.append(f"{job.experts_in(disk).capitalize()} have no room in memory, and are read when chosen.")
    if job.checkpoint.lazy_bytes:
        held.append("The largest input tables are read row by row.")
    if job.checkpoint.unused_bytes:
        held.append("Weights that decoding text does not use, such as towers and drafting layers, are not loaded.")
    return " ".join(held) or "Nothing is read once the model has loaded."


def _warnings(job: Job, placed: Placement) -> Iterator[str]:
    """What may surprise, most serious first."""
    tiers, checkpoint = placed.tiers, job.checkpoint
    if tiers.disk.expert_count and not placed.cache_slots_per_layer:
        yield "The RAM has no room for one expert of each layer, so hardly any is found there."
    yield from job.left_out
    usable = tiers.vram.budget_bytes or 0
    if job.vram_cap_bytes and usable < job.vram_cap_bytes and any(not gpu.unified for gpu in job.gpus):
        yield f"The VRAM cap of {format_bytes(job.vram_cap_bytes)} was clamped to the {format_bytes(usable)} usable."
    if job.ram_cap_bytes and job.ram_cap_bytes > job.machine.available_bytes:
        available = format_bytes(job.machine.available_bytes)
        yield f"The RAM cap of {format_bytes(job.ram_cap_bytes)} was clamped to the {available} available."
    if tiers.disk.expert_count:
        yield f"{format_bytes(tiers.disk.expert_bytes)} of experts are cold, so the speed depends on the disk."
    if 0 < checkpoint.max_context < job.context:
        yield f"The context of {job.context:,} is longer than the model's own {checkpoint.max_context:,}."
    if job.policy != "quality" and not job.engine.has_policies:
        yield f"{job.engine.name} has no policies, so {job.policy} changes no setting, and the output stays the same."
    free = job.machine.disk_free_bytes
    if checkpoint.location != "local" and free is not None and free < checkpoint.model_bytes:
        yield f"The disk has {format_bytes(free)} free, and the download takes {format_bytes(checkpoint.model_bytes)}."


def _assumptions(job: Job, placed: Placement) -> Iterator[str]:
    """What the speed and the sizes rest on."""
    engine, machine, speed = job.engine, job.machine, placed.speed
    if job.checkpoint.location == "estimate":
        yield "The sizes are estimated from the model's shape. Plan again with the real file."
    yield "The speed is that of decoding one sequence, with half of the context filled. Prompts are not timed."
    if machine.ram_bytes_per_s is None and speed.ram_s:
        yield f"The RAM reads {format_rate(_typical_ram_bytes_per_s(machine))}: give ram_bandwidth if known."
    if machine.sockets > 1 and speed.ram_s and not engine.spans_sockets:
        yield f"{engine.name} is as fast as on one of the {machine.sockets} sockets."
    if machine.disk_bytes_per_s is None and speed.disk_s:
        yield f"The disk reads {format_rate(_DISK_BYTES_PER_S)}: give disk_bandwidth if known."
    if speed.vram_s and not all(_vram_bytes_per_s(gpu, machine) for gpu in job.gpus):
        yield f"A GPU of unknown bandwidth reads {format_rate(_VRAM_BYTES_PER_S)}."
    if job.usage is not None and placed.resident_share < 1:
        yield "The work is like that of the usage profile."
        layers = zip(job.usage, job.checkpoint.layers, strict=True)
        if missing := sum(not shares for shares, layer in layers if layer.expert_count):
            yield f"All experts are used alike in its {counted(missing, 'missing layer')}."
    elif placed.likely_hit_rate > placed.hit_rate:
        yield "The cache has learnt which experts are busy. A usage profile would replace that estimate."
    unmeasured = UNMEASURED + " {}, so the speed may be outside its range."
    if not job.checkpoint.expert_count:
        yield unmeasured.format("a model without experts")
    elif engine.places_layers and (speed.disk_s or not speed.ram_s):
        yield unmeasured.format(f"{engine.name} {'reading from disk' if speed.disk_s else 'with all on the GPU'}")
    elif any(layer.cache.state_bytes for layer in job.checkpoint.layers):
        yield unmeasured.format("recurrent layers or compressed attention")


def _too_small(job: Job, short: Shortfall) -> str:
    host, available = short.host, job.machine.available_bytes
    has_own_vram = job.engine.places_layers and any(not gpu.unified for gpu in job.gpus)
    dense = "dense weights that no GPU has room for" if has_own_vram else "dense weights"
    needs = {
        dense: host["dense_bytes"] + host["copy_bytes"],
        "KV cache": host["kv_bytes"],
        "runtime": host["reserve_bytes"],
    }
    remedies = [f"a context of {short.largest_context:,}"] if short.largest_context else []
    if (needed_bytes := host["budget_bytes"] + short.short_bytes) <= available:
        remedies.append(f"a {named('ram_cap')} of {math.ceil(10 * needed_bytes / GIB) / 10} GiB")
    if job.vram_cap_bytes and isinstance(solve(job._replace(vram_cap_bytes=None)), Placement):
        remedies.append(f"a higher {named('vram_cap')}")
    return (
        f"{masked(job.checkpoint.name)} cannot run on this machine: it is {format_bytes(short.short_bytes)} short of "
        f"RAM. The budget is {format_bytes(host['budget_bytes'])} of {format_bytes(available)} available, "
        f"for {', '.join(f'{format_bytes(size)} of {name}' for name, size in needs.items() if size)}. "
        f"Try {' or '.join([*remedies, 'a smaller quantization'])}"
    )
