"""Hands a job to the core, and reads its answer."""

from typing import Any

import msgspec

from loadmaster import _core
from loadmaster.hardware.machine import MachineGpu
from loadmaster.models.checkpoint import typical_expert_bytes
from loadmaster.placement import calibration, reasons
from loadmaster.placement.engines import Engine, Job
from loadmaster.placement.parts import Device, Placement, Speed, Tier, Tiers
from loadmaster.record import Record

# For a checkpoint that states no limit.
_LONGEST_CONTEXT = 2**20
_AS_GIVEN = (
    *("expert_cache_bytes", "cache_slots_per_layer", "resident_share", "hit_rate", "likely_hit_rate", "bottleneck"),
    *("largest_context", "largest_context_as_placed"),
)
_HELD = ("dense_bytes", "expert_bytes", "copy_bytes", "kv_bytes")


class Shortfall(Record, frozen=True, kw_only=True):
    """What must be in RAM, where that is more than the budget."""

    host: dict[str, int]
    short_bytes: int
    largest_context: int


def solve(job: Job, engine: Engine, constants: dict[str, float]) -> Placement | Shortfall:
    """The placement, or why there is none."""
    answer = msgspec.json.decode(_core.plan_placement(msgspec.json.encode(_request(job, engine, constants))))
    if "Err" in answer:
        return msgspec.convert(answer["Err"], Shortfall)
    placed = answer["Ok"]
    frame, plain = placed["frame"], placed["plain_time"]
    devices = tuple(
        _device(gpu, holding, frame["runs_on"].count(position) if engine.places_layers else 0)
        for position, (gpu, holding) in enumerate(zip(job.gpus, frame["gpus"], strict=True))
    )
    return Placement(
        tiers=_tiers(job, engine, placed, devices),
        devices=devices,
        layer_experts=tuple(map(tuple, placed["experts"]["counts"])),
        speed=_speed(placed["time"]),
        baseline_tokens_per_s=plain and _speed(plain).tokens_per_s,
        **{name: placed[name] for name in _AS_GIVEN},
    )


def _request(job: Job, engine: Engine, constants: dict[str, float]) -> dict[str, Any]:
    checkpoint, machine = engine.as_loaded(job.checkpoint), job.machine
    sizes = ("embedding_bytes", "head_bytes", "tied_bytes", "other_bytes")
    model = {name: getattr(checkpoint, name) for name in (*sizes, "top_k", "hidden", "vocab", "expanded_kv_elements")}
    model["embedding_bytes"] -= checkpoint.lazy_bytes
    model["typical_expert_bytes"] = typical_expert_bytes(checkpoint.layers)
    model["max_context"] = checkpoint.max_context or _LONGEST_CONTEXT
    model["layers"] = [
        {
            "dense_bytes": layer.dense_bytes,
            "experts": layer.expert_count,
            "expert_bytes": layer.expert_bytes,
            "typical_expert_bytes": layer.typical_expert_bytes,
            "cache_elements": layer.cache.key_elements + layer.cache.value_elements,
            "window": layer.cache.window,
            "extra_elements": layer.cache.extra_elements,
            "stride": layer.cache.stride,
            "state_bytes": layer.cache.state_bytes,
        }
        for layer in checkpoint.layers
    ]
    gpus = [
        {
            "free_bytes": gpu.free_bytes,
            "memory_bytes_per_s": gpu.memory_bytes_per_s
            or (gpu.unified and machine.ram_bytes_per_s)
            or calibration.USUAL_VRAM_BYTES_PER_S,
            "unified": gpu.unified,
            "is_metal": gpu.vendor == "apple",
        }
        for gpu in job.gpus
    ]
    share = 1 if engine.spans_sockets else 1 / machine.sockets
    return {
        "model": model,
        "machine": {
            "available_bytes": machine.available_bytes,
            "ram_cap_bytes": job.ram_cap_bytes,
            "vram_cap_bytes": job.vram_cap_bytes,
            "cores": round(machine.cores * share),
            "ram_bytes_per_s": share * (machine.ram_bytes_per_s or calibration.usual_ram_bytes_per_s(machine)),
            "disk_bytes_per_s": machine.disk_bytes_per_s or calibration.USUAL_DISK_BYTES_PER_S,
            "gpus": gpus,
        },
        "engine": engine.core_name,
        "context": job.context,
        "kv_block_bytes": engine.kv_block_bytes[job.kv_type],
        "score_bytes": engine.score_bytes(job),
        "usage": job.usage,
        "constants": calibration.of_engine(constants, engine.core_name),
    }


def _device(gpu: MachineGpu, holding: dict[str, Any], layer_count: int) -> Device:
    held = {name: holding[name] for name in _HELD}
    return Device(
        **{name: getattr(gpu, name) for name in ("index", "name", "total_bytes", "free_bytes")},
        **held,
        budget_bytes=holding["budget_bytes"],
        runtime_bytes=holding["reserve_bytes"] if any(held.values()) else 0,
        layer_count=layer_count,
    )


def _speed(time: dict[str, float]) -> Speed:
    tokens_per_s, factor = 1 / sum(time.values()), calibration.LIKELY_FACTOR
    return Speed(
        tokens_per_s=tokens_per_s,
        low_tokens_per_s=tokens_per_s / factor,
        high_tokens_per_s=tokens_per_s * factor,
        **time,
    )


def _tiers(job: Job, engine: Engine, placed: dict[str, Any], devices: tuple[Device, ...]) -> Tiers:
    counts = [sum(layer[tier] for layer in placed["experts"]["counts"]) for tier in range(3)]
    host = dict(placed["frame"]["host"])
    host["runtime_bytes"] = host.pop("reserve_bytes")
    on_gpus = {name: sum(getattr(device, name) for device in devices) for name in host}
    unloaded_bytes = job.checkpoint.unused_bytes + job.checkpoint.lazy_bytes
    on_disk = {"budget_bytes": None, "dense_bytes": unloaded_bytes, "expert_bytes": placed["cold_bytes"]}
    free = (sum(gpu.free_bytes for gpu in job.gpus), job.machine.available_bytes, job.machine.disk_free_bytes)

    def tier(name: str, held: dict[str, Any], available_bytes: int | None, expert_count: int) -> Tier:
        bare = Tier(
            **held,
            available_bytes=available_bytes,
            weight_bytes=held["dense_bytes"] + held["expert_bytes"],
            expert_count=expert_count,
            reason="",
        )
        reason = reasons.of_tier(name, bare, job, engine, devices, placed["frame"]["way"])
        if name == "vram" and (idle := placed["frame"]["idle_gpus"]):
            reason += f" {reasons.of_idling([devices[position] for position in sorted(idle)])}"
        return msgspec.structs.replace(bare, reason=reason)

    parts = zip(Tiers.__struct_fields__, (on_gpus, host, on_disk), free, counts, strict=True)
    return Tiers(**{part[0]: tier(*part) for part in parts})
