"""The words of a placement: why each tier holds what it does, what to watch, and what was assumed."""

from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

from loadmaster.placement import calibration
from loadmaster.placement.engines import Engine, Job
from loadmaster.placement.parts import Device, Placement, Tier
from loadmaster.units import format_bytes, format_rate

# The speed of each engine has been compared with runs of these kinds, and with no others.
_UNMEASURED = "No measured run covers {}, so the speed may be outside its range."

Way: TypeAlias = Literal["dense_first", "plain", "host_only"]
"""How the GPUs are used. Mirrors the enum of its name in `rust/core/src/placement/frame.rs`."""


def of_tier(name: str, tier: Tier, job: Job, engine: Engine, devices: Sequence[Device], way: Way) -> str:
    """Why the tier holds what it does."""
    if name == "vram":
        return _of_vram(tier, job, engine, devices, way)
    if name == "ram":
        return f"The budget is {_ram_budget(tier, job, engine, devices)}. It holds {_in_ram(tier, job, devices)}."
    held = (
        [f"{_experts(tier, job).capitalize()} have no room in memory, and are read when chosen."]
        if tier.expert_count
        else []
    )
    if job.checkpoint.lazy_bytes:
        held.append("The largest input tables are read row by row.")
    if job.checkpoint.unused_bytes:
        held.append("Weights that decoding text does not use, such as towers and drafting layers, are not loaded.")
    return " ".join(held) or "Nothing is read once the model has loaded."


def of_idling(devices: Sequence[Device]) -> str:
    """Why GPUs that have room hold nothing."""
    return f"It is faster without GPU {' and '.join(map(str, devices))}."


def _experts(tier: Tier, job: Job) -> str:
    count = job.checkpoint.expert_count
    return f"all {count:,} experts" if tier.expert_count == count else f"{tier.expert_count:,} of {count:,} experts"


def _ram_budget(tier: Tier, job: Job, engine: Engine, devices: Sequence[Device]) -> str:
    budget = "88% of what is available"
    if job.ram_cap_bytes:
        budget = "the cap" if job.ram_cap_bytes <= job.machine.available_bytes else "what is available"
    for gpu, device in zip(job.gpus, devices, strict=True):
        if gpu.unified and device.runtime_bytes:
            return f"{budget}, less what the GPU takes of it"
        if gpu.unified and not engine.places_layers and tier.budget_bytes == gpu.free_bytes:
            return "what the GPU may use of the pool"
    return budget


def _in_ram(tier: Tier, job: Job, devices: Sequence[Device]) -> str:
    is_shared = any(device.dense_bytes for device in devices)
    parts = {
        "the runtime": tier.runtime_bytes,
        "the dense weights" + (" that no GPU has" if is_shared else ""): tier.dense_bytes,
        "a copy of those on the GPUs": tier.copy_bytes,
        "the rest of the KV cache" if any(device.kv_bytes for device in devices) else "the KV cache": tier.kv_bytes,
        _experts(tier, job): tier.expert_count,
    }
    *others, last = (words for words, amount in parts.items() if amount)
    return f"{', '.join(others)} and {last}" if others else last


def _of_vram(tier: Tier, job: Job, engine: Engine, devices: Sequence[Device], way: Way) -> str:
    if not devices:
        return "No GPU is used." if job.machine.gpus else "The machine has no GPU."
    if way == "host_only":
        shared = ", or the GPU's reserve would leave too little of the RAM for weights" if job.gpus[0].unified else ""
        return f"No GPU is used: the CPU alone is faster{shared}."
    if job.gpus[0].unified and not engine.places_layers:
        return "The GPU shares the RAM, and computes on the weights where they lie."
    if not tier.weight_bytes:
        return "Nothing that the engine can put there fits the budget."
    return _by_layers(tier, job, devices, way) if engine.places_layers else _by_experts(tier, job, way)


def _by_experts(tier: Tier, job: Job, way: Way) -> str:
    experts = _experts(tier, job) + (", the busiest first" if tier.expert_count < job.checkpoint.expert_count else "")
    if way == "plain":
        return f"It holds {experts}, which here is faster than giving the room to the dense weights."
    if not tier.dense_bytes:
        return f"The dense weights do not fit, so it holds {experts}."
    then = f", and then {experts}" if tier.expert_count else ""
    return f"The dense weights come first, since every token reads them{then}."


def _by_layers(tier: Tier, job: Job, devices: Sequence[Device], way: Way) -> str:
    layers, offloaded = len(job.checkpoint.layers), sum(device.layer_count for device in devices) - 1
    if not offloaded:
        return "It holds the head alone."
    if offloaded < layers:
        last = f"the head and the last {offloaded} of {layers} layers"
        if way == "plain" and job.checkpoint.expert_count:
            return f"It holds {last}, whole, which here is faster than every layer's dense weights."
        lack = " but not their experts" if job.checkpoint.expert_count else ""
        return f"It holds {last}, with their KV cache{lack}."
    if tier.expert_count < job.checkpoint.expert_count:
        then = f", and then {_experts(tier, job)}, by whole layers" if tier.expert_count else ""
        return f"Each layer's dense weights and KV cache come first, since every token reads them{then}."
    has_spare = not all(device.layer_count for device in devices)
    return "It holds every layer." + (
        " The GPUs that are left would add only hops, or are slower." if has_spare else ""
    )


def warnings(job: Job, engine: Engine, placed: Placement) -> Iterator[str]:
    """What may surprise, most serious first."""
    tiers, checkpoint = placed.tiers, job.checkpoint
    if tiers.disk.expert_count and not placed.cache_slots_per_layer:
        yield "The RAM has no room for one expert of each layer, so hardly any is found there."
    yield from job.left_out
    budget_bytes = tiers.vram.budget_bytes or 0
    if job.vram_cap_bytes and budget_bytes < job.vram_cap_bytes and any(not gpu.unified for gpu in job.gpus):
        usable = format_bytes(budget_bytes)
        yield f"The VRAM cap of {format_bytes(job.vram_cap_bytes)} was clamped to the {usable} usable."
    if job.ram_cap_bytes and job.ram_cap_bytes > job.machine.available_bytes:
        available = format_bytes(job.machine.available_bytes)
        yield f"The RAM cap of {format_bytes(job.ram_cap_bytes)} was clamped to the {available} available."
    if tiers.disk.expert_count:
        yield f"{format_bytes(tiers.disk.expert_bytes)} of experts are cold, so the speed depends on the disk."
    if 0 < checkpoint.max_context < job.context:
        yield f"The context of {job.context:,} is longer than the model's own {checkpoint.max_context:,}."
    if job.policy != "quality" and engine.places_layers:
        yield f"{engine.name} has no policies, so {job.policy} changes no setting, and the output stays the same."
    free = job.machine.disk_free_bytes
    if checkpoint.location != "local" and free is not None and free < checkpoint.model_bytes:
        yield f"The disk has {format_bytes(free)} free, and the download takes {format_bytes(checkpoint.model_bytes)}."


def assumptions(job: Job, engine: Engine, placed: Placement) -> Iterator[str]:
    """What the speed and the sizes rest on."""
    machine, speed = job.machine, placed.speed
    if job.checkpoint.location == "estimate":
        yield "The sizes are estimated from the model's shape. Plan again with the real file."
    yield "The speed is that of decoding one sequence, with half of the context filled. Prompts are not timed."
    if machine.ram_bytes_per_s is None and speed.ram_s:
        yield f"The RAM reads {format_rate(calibration.usual_ram_bytes_per_s(machine))}: give ram_bandwidth if known."
    if machine.sockets > 1 and speed.ram_s and not engine.spans_sockets:
        yield f"{engine.name} is as fast as on one of the {machine.sockets} sockets."
    if machine.disk_bytes_per_s is None and speed.disk_s:
        yield f"The disk reads {format_rate(calibration.USUAL_DISK_BYTES_PER_S)}: give disk_bandwidth if known."
    if speed.vram_s and any(
        gpu.memory_bytes_per_s is None and not (gpu.unified and machine.ram_bytes_per_s) for gpu in job.gpus
    ):
        yield f"A GPU of unknown bandwidth reads {format_rate(calibration.USUAL_VRAM_BYTES_PER_S)}."
    if job.usage is not None and placed.resident_share < 1:
        silent = sum(
            not shares for shares, layer in zip(job.usage, job.checkpoint.layers, strict=True) if layer.expert_count
        )
        yield "The work is like that of the usage profile."
        if silent:
            yield f"All experts are used alike in its {silent} missing layer{'s' * (silent > 1)}."
    elif placed.likely_hit_rate > placed.hit_rate:
        yield "The cache has learnt which experts are busy. A usage profile would replace that estimate."
    if not job.checkpoint.expert_count:
        yield _UNMEASURED.format("a model without experts")
    elif engine.places_layers and (speed.disk_s or not speed.ram_s):
        yield _UNMEASURED.format(f"{engine.name} {'reading from disk' if speed.disk_s else 'with all on the GPU'}")
