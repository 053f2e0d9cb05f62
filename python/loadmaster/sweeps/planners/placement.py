"""A point of `plan_placement`."""

from functools import partial

from loadmaster import limits
from loadmaster.errors import warn
from loadmaster.hardware.machine import Machine
from loadmaster.models.checkpoint import Checkpoint
from loadmaster.models.expert_loads import load_usage
from loadmaster.placement.choices import parse_policy
from loadmaster.placement.engines import load_engine
from loadmaster.placement.planner import plan_placement
from loadmaster.sweeps.columns import Cells
from loadmaster.sweeps.planners.planner import Arguments, Loader, Once, Planner, loading
from loadmaster.units import parse_count

_STORED = ("checkpoint", "quantization", "usage")


def _load_checkpoint(given: Arguments, once: Once) -> Arguments:
    checkpoint = once(Checkpoint.load, given.get("checkpoint"), quantization=given.get("quantization"))
    if "usage" not in given:
        return {"checkpoint": checkpoint}
    experts = tuple(layer.expert_count for layer in checkpoint.layers)
    return {"checkpoint": checkpoint, "usage": once(load_usage, given["usage"], experts=experts)}


def _figures(arguments: Arguments) -> Cells:
    plan = plan_placement(**arguments)
    for warning in plan.warnings:
        warn(warning)
    return (
        plan.speed.tokens_per_s,
        plan.speed.low_tokens_per_s,
        plan.speed.high_tokens_per_s,
        plan.baseline_tokens_per_s,
        plan.bottleneck,
        plan.hit_rate,
        *(tier.weight_bytes for tier in plan.tiers.values()),
        plan.largest_context,
    )


PLANNER = Planner(
    keys=(*_STORED, "machine", "context", "policy", "engine", "kv_type", "gpus", "ram_cap", "vram_cap"),
    # A detected machine's free memory differs from run to run, so a sweep on one could never be resumed.
    required=(("checkpoint",), ("machine",)),
    aliases={},
    nested=("machine",),
    loaders=(Loader(_STORED, _load_checkpoint), loading("machine", Machine.load)),
    checks={
        "context": partial(parse_count, what="context", most=limits.SEQ_LEN),
        "policy": parse_policy,
        "engine": lambda name: load_engine(name, "gguf"),
    },
    figures=_figures,
)
