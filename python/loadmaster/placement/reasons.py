"""The words of a placement: why each tier holds what it does, what to watch, and what was assumed."""

from collections.abc import Iterator, Sequence

from loadmaster.frameworks.engines import Engine, Job
from loadmaster.placement import calibration
from loadmaster.records.placement import Device, Placement, Tier
from loadmaster.records.units import format_bytes, format_rate

# The speed of each engine has been compared with runs of these kinds, and with no others.
_UNMEASURED = "No measured run covers {}, so the speed may be outside its range."


def of_tier(name: str, tier: Tier, job: Job, engine: Engine, devices: Sequence[Device]) -> str:
    """Why the tier holds what it does."""
    experts = f"{tier.experts:,} of {job.checkpoint.expert_count:,} experts"
    if name == "vram":
        return _of_vram(tier, job, engine, devices, experts)
    if name == "ram":
        is_capped = job.ram_cap_bytes == tier.budget_bytes
        budget = "the cap" if is_capped else "what is available" if job.ram_cap_bytes else "88% of what is available"
        if any(gpu.unified for gpu in job.gpus):
            budget = "what the GPU leaves of the pool" if engine.places_layers else "what the GPU may use of the pool"
        held = ["the runtime", "the weights that no GPU has", *["a copy of the dense ones"] * bool(tier.copy_bytes)]
        return f"The budget is {budget}. It holds {', '.join(held)}{f', and then {experts}' * bool(tier.experts)}."
    held = [f"{experts} have no room in memory, and are read when chosen."] * bool(tier.experts)
    held += ["Towers and drafting layers are not loaded, since decoding text does not use them."] * bool(
        tier.dense_bytes
    )
    return " ".join(held) or "Nothing is read once the model has loaded."


def _of_vram(tier: Tier, job: Job, engine: Engine, devices: Sequence[Device], experts: str) -> str:
    if not devices:
        return "No GPU is chosen." if job.machine.gpus else "The machine has no GPU."
    if job.gpus[0].unified and not engine.places_layers:
        return "The GPU shares the RAM, and computes on the weights where they lie."
    if not tier.weight_bytes:
        return "Nothing fits beside the reserve."
    if not engine.places_layers:
        first = "The dense weights come first, since every token reads them"
        if not tier.dense_bytes:
            return f"The dense weights do not fit, so it holds {experts}, the busiest first."
        return f"{first}, and then {experts}, the busiest first." if tier.experts else f"{first}."
    layers, offloaded = len(job.checkpoint.layers), sum(device.layers for device in devices) - 1
    if offloaded < layers:
        return f"It has room for the head and the last {offloaded} of {layers} layers, with their KV cache."
    if tier.experts < job.checkpoint.expert_count:
        then = f", and then {experts}, by whole layers" * bool(tier.experts)
        return f"Each layer's dense weights and KV cache come first, since every token reads them{then}."
    is_alone = sum(bool(device.layers) for device in devices) < len(devices)
    return "It holds every layer" + ", on no more GPUs than it takes, since each adds a hop" * is_alone + "."


def warnings(job: Job, placed: Placement) -> Iterator[str]:
    """What may surprise, most serious first."""
    tiers, checkpoint = placed.tiers, job.checkpoint
    if tiers.disk.experts and not placed.cache_slots_per_layer:
        yield "The RAM has no room for one expert of each layer, so hardly any is found there."
    yield from job.left_out
    budget_bytes = tiers.vram.budget_bytes or 0
    if job.vram_cap_bytes and budget_bytes < job.vram_cap_bytes and any(not gpu.unified for gpu in job.gpus):
        usable = format_bytes(budget_bytes)
        yield f"The VRAM cap of {format_bytes(job.vram_cap_bytes)} was clamped to the {usable} usable."
    if job.ram_cap_bytes and job.ram_cap_bytes > job.machine.available_bytes:
        available = format_bytes(job.machine.available_bytes)
        yield f"The RAM cap of {format_bytes(job.ram_cap_bytes)} was clamped to the {available} available."
    if tiers.disk.experts:
        yield f"{format_bytes(tiers.disk.expert_bytes)} of experts are cold, so the speed depends on the disk."
    if 0 < checkpoint.max_context < job.context:
        yield f"The context of {job.context:,} is longer than the model's own {checkpoint.max_context:,}."
    free = job.machine.disk_free_bytes
    if checkpoint.location != "local" and free is not None and free < checkpoint.model_bytes:
        yield f"The disk has {format_bytes(free)} free, and the download takes {format_bytes(checkpoint.model_bytes)}."


def assumptions(job: Job, engine: Engine, placed: Placement) -> Iterator[str]:
    """What the speed and the sizes rest on."""
    machine, speed = job.machine, placed.speed
    if job.checkpoint.location == "estimate":
        yield "The sizes are estimated from the model's shape. Plan again with the real file."
    yield "The speed is that of decoding one sequence, with half of the context filled. Prompts are not timed."
    if machine.ram_bytes_s is None and speed.ram_s:
        yield f"The RAM reads {format_rate(calibration.usual_ram_bytes_s(machine))}: give ram_bandwidth if known."
    if machine.sockets > 1 and speed.ram_s and not engine.spans_sockets:
        yield f"{engine.name} is as fast as on one of the {machine.sockets} sockets."
    if machine.disk_bytes_s is None and speed.disk_s:
        yield f"The disk reads {format_rate(calibration.USUAL_DISK_BYTES_S)}: give disk_bandwidth if known."
    if speed.vram_s and any(
        gpu.memory_bytes_s is None and not (gpu.unified and machine.ram_bytes_s) for gpu in job.gpus
    ):
        yield f"A GPU of unknown bandwidth reads {format_rate(calibration.USUAL_VRAM_BYTES_S)}."
    if job.usage is not None and placed.resident_share < 1:
        silent = sum(
            not shares for shares, layer in zip(job.usage, job.checkpoint.layers, strict=True) if layer.experts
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
