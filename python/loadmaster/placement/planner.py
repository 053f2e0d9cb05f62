"""Plans a checkpoint onto one machine."""

import math
from collections.abc import Iterable
from typing import Annotated

import msgspec

from loadmaster._core import __version__
from loadmaster.errors import InfeasibleError
from loadmaster.hardware.machine import MachineLike
from loadmaster.models.checkpoint import Checkpoint, CheckpointLike
from loadmaster.models.expert_loads import UsageLike, load_usage
from loadmaster.options import Option, checked
from loadmaster.placement import reasons
from loadmaster.placement.calibration import shipped_calibration
from loadmaster.placement.choices import (
    CONTEXT,
    ENGINE,
    GPUS,
    KV_TYPE,
    MACHINE,
    POLICY,
    RAM_CAP,
    VRAM_CAP,
    by_maker,
    checked_job,
)
from loadmaster.placement.engines import ENGINES, Engine, Job
from loadmaster.placement.parts import Placement, Policy
from loadmaster.placement.plan import PlacementPlan
from loadmaster.placement.solving import Shortfall, solve
from loadmaster.units import GIB, format_bytes, masked


@checked()
def plan_placement(
    checkpoint: CheckpointLike,
    machine: Annotated[MachineLike | None, MACHINE] = None,
    *,
    context: Annotated[int | None, CONTEXT] = None,
    policy: Annotated[Policy, POLICY] = "quality",
    engine: Annotated[str | None, ENGINE] = None,
    kv_type: Annotated[str | None, KV_TYPE] = None,
    gpus: Annotated[str | int | Iterable[int] | None, GPUS] = None,
    ram_cap: Annotated[str | int | None, RAM_CAP] = None,
    vram_cap: Annotated[str | int | None, VRAM_CAP] = None,
    usage: Annotated[
        UsageLike | None, Option("how often each expert is chosen: a CSV file, or colibri's .coli_usage", "FILE")
    ] = None,
    quantization: Annotated[str | None, Option("such as Q4_K_M, for a Hub id or a model; all compares them")] = None,
) -> PlacementPlan:
    """Where a checkpoint's weights go on a machine, by default this one, and the engine's settings for that.

    `context` is by default 4,096, or the model's own limit if that is less.
    `engine` is `colibri` or `llama.cpp`, by default the latter for GGUF. `kv_type` is one of that engine's.
    `gpus` is `"none"` or the indices to use. A cap is a size such as `"48GB"`, or a number of bytes.
    `usage` says how often each expert is chosen. `quantization` goes with a Hub id or a model's name.
    Raises `InfeasibleError` if what must be in memory does not fit.
    """
    loaded = Checkpoint.load(checkpoint, quantization=quantization)
    runner = ENGINES[engine or ("llama.cpp" if loaded.file_format == "gguf" else "colibri")]
    job = checked_job(
        loaded, machine, runner, context=context, kv_type=kv_type, gpus=gpus, ram_cap=ram_cap, vram_cap=vram_cap
    )
    shares = None if usage is None else load_usage(usage, [layer.expert_count for layer in loaded.layers])
    return plan_job(job._replace(policy=policy, usage=shares), runner)


def plan_job(job: Job, engine: Engine) -> PlacementPlan:
    """The plan for inputs that have been checked."""
    jobs = by_maker(job)
    for each in jobs:
        engine.check(each)
    solved = [(each, solve(each, engine, shipped_calibration().values)) for each in jobs]
    job, placed = max(solved, key=lambda pair: _merit(pair[1]))
    if isinstance(placed, Shortfall):
        shorter = placed.largest_context
        nearest = plan_job(job._replace(context=shorter), engine) if shorter else None
        raise InfeasibleError(_too_small(job, engine, placed), nearest=nearest, overshoot_bytes=placed.short_bytes)
    inherited = (*engine.doubts(job.checkpoint), *job.checkpoint.warnings, *job.machine.warnings)
    return PlacementPlan(
        **{name: value for name, value in job._asdict().items() if name not in ("gpus", "left_out")},
        **msgspec.structs.asdict(placed),
        engine=engine.name,
        quality_preserving=engine.places_layers or job.policy != "experimental-fast",
        settings=tuple(engine.settings(job, placed)),
        hints=tuple(engine.hints(job, placed)),
        warnings=(*reasons.warnings(job, engine, placed), *map(masked, inherited)),
        assumptions=tuple(reasons.assumptions(job, engine, placed)),
        version=__version__,
    )


def _merit(placed: Placement | Shortfall) -> float:
    return -placed.short_bytes if isinstance(placed, Shortfall) else placed.speed.tokens_per_s


def _too_small(job: Job, engine: Engine, short: Shortfall) -> str:
    host = short.host
    has_own_vram = engine.places_layers and any(not gpu.unified for gpu in job.gpus)
    needs = {
        "dense weights" + (" that no GPU has room for" if has_own_vram else ""): host["dense_bytes"]
        + host["copy_bytes"],
        "KV cache": host["kv_bytes"],
        "runtime": host["reserve_bytes"],
    }
    remedies = [f"a context of {short.largest_context:,}"] * bool(short.largest_context)
    needed_bytes = host["budget_bytes"] + short.short_bytes
    if needed_bytes <= job.machine.available_bytes:
        remedies.append(f"a ram_cap of {math.ceil(10 * needed_bytes / GIB) / 10} GiB")
    uncapped = job._replace(vram_cap_bytes=None)
    if job.vram_cap_bytes and not isinstance(solve(uncapped, engine, shipped_calibration().values), Shortfall):
        remedies.append("a higher vram_cap")
    return (
        f"{masked(job.checkpoint.name)} cannot run on this machine: "
        f"it is {format_bytes(short.short_bytes)} short of RAM. "
        f"The budget is {format_bytes(host['budget_bytes'])} of {format_bytes(job.machine.available_bytes)} available, "
        f"for {', '.join(f'{format_bytes(size)} of {name}' for name, size in needs.items() if size)}. "
        f"Try {' or '.join([*remedies, 'a smaller quantization'])}"
    )
