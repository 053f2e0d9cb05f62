"""Plans a checkpoint onto one machine."""

from collections.abc import Iterable

import msgspec

from loadmaster._core import __version__
from loadmaster.frameworks.engines import Engine, Job, load_engine
from loadmaster.inputs.checkpoint import Checkpoint, CheckpointLike
from loadmaster.inputs.machine import Machine, MachineLike
from loadmaster.inputs.usage import UsageLike, load_usage
from loadmaster.placement import reasons
from loadmaster.placement.calibration import shipped_calibration
from loadmaster.placement.choices import choose_gpus, parse_cap, parse_policy
from loadmaster.placement.plan import PlacementPlan
from loadmaster.placement.solving import Shortfall, solve
from loadmaster.records import limits
from loadmaster.records.errors import InfeasibleError
from loadmaster.records.units import format_bytes, parse_count
from loadmaster.records.words import parse_choice

USUAL_CONTEXT = 4096


def plan_placement(
    checkpoint: CheckpointLike,
    machine: MachineLike | None = None,
    *,
    context: int = USUAL_CONTEXT,
    policy: str = "quality",
    engine: str | None = None,
    kv_type: str | None = None,
    gpus: str | int | Iterable[int] | None = None,
    ram_cap: str | int | None = None,
    vram_cap: str | int | None = None,
    usage: UsageLike | None = None,
    quantisation: str | None = None,
) -> PlacementPlan:
    """Where a checkpoint's weights go on a machine, by default this one, and the engine's settings for that.

    `engine` is `colibri` or `llama.cpp`, by default the latter for GGUF. `kv_type` is one of that engine's.
    `gpus` is `"none"` or the indices to use. A cap is a size such as `"48GB"`, or a number of bytes.
    `usage` says how often each expert is chosen. `quantisation` goes with a Hub id or a model's name.
    Raises `InfeasibleError` if what must be in memory does not fit.
    """
    chosen_policy, tokens = parse_policy(policy), parse_count(context, "context", most=limits.SEQ_LEN)
    caps = parse_cap(ram_cap, "ram_cap"), parse_cap(vram_cap, "vram_cap")
    described = None if machine is None else Machine.load(machine)
    loaded = Checkpoint.load(checkpoint, quantisation=quantisation)
    host = described or Machine.detect(path=loaded.source if loaded.location == "local" else None)
    runner = load_engine(engine, loaded.file_format)
    types = list(runner.kv_block_bytes)
    cache_type = types[0] if kv_type is None else parse_choice(kv_type, f"kv_type for {runner.name}", types)
    chosen_gpus, left_out = choose_gpus(host, runner, gpus)
    shares = None if usage is None else load_usage(usage, [layer.experts for layer in loaded.layers])
    return _plan(Job(loaded, host, chosen_gpus, tokens, cache_type, chosen_policy, *caps, shares), runner, left_out)


def _plan(job: Job, engine: Engine, left_out: list[str]) -> PlacementPlan:
    placed = solve(job, engine, shipped_calibration().values)
    if isinstance(placed, Shortfall):
        shorter = placed.largest_context
        nearest = _plan(job._replace(context=shorter), engine, left_out) if shorter else None
        raise InfeasibleError(_too_small(job, placed), nearest=nearest, overshoot_bytes=placed.short_bytes)
    inherited = (*engine.doubts(job.checkpoint), *job.checkpoint.warnings, *job.machine.warnings)
    return PlacementPlan(
        **{name: value for name, value in job._asdict().items() if name != "gpus"},
        **msgspec.structs.asdict(placed),
        engine=engine.name,
        quality_preserving=job.policy != "experimental-fast",
        settings=tuple(engine.settings(job, placed)),
        hints=tuple(engine.hints(job, placed)),
        warnings=(*reasons.warnings(job, placed, left_out), *inherited),
        assumptions=tuple(reasons.assumptions(job, engine, placed)),
        version=__version__,
    )


def _too_small(job: Job, short: Shortfall) -> str:
    host = short.host
    needs = {
        "weights that no GPU has room for" if job.gpus else "dense weights": host["dense_bytes"] + host["copy_bytes"],
        "KV cache": host["kv_bytes"],
        "runtime": host["reserve_bytes"],
    }
    remedies = [f"a context of {short.largest_context:,}"] * bool(short.largest_context)
    if host["budget_bytes"] + short.short_bytes <= job.machine.available_bytes:
        remedies.append(f"a ram_cap of {format_bytes(host['budget_bytes'] + short.short_bytes + 2**27)}")
    return (
        f"{job.checkpoint.name} cannot run on this machine: it is {format_bytes(short.short_bytes)} short of RAM. "
        f"The budget is {format_bytes(host['budget_bytes'])} of {format_bytes(job.machine.available_bytes)} available, "
        f"for {', '.join(f'{format_bytes(size)} of {name}' for name, size in needs.items() if size)}. "
        f"Try {' or '.join([*remedies, 'a smaller quantisation'])}"
    )
