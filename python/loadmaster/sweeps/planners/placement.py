"""A point of `plan_placement`."""

from loadmaster.errors import warn
from loadmaster.hardware.machine import Machine
from loadmaster.models.checkpoint import Checkpoint
from loadmaster.models.expert_loads import load_usage
from loadmaster.placement.planner import plan_placement
from loadmaster.sweeps.columns import Cells
from loadmaster.sweeps.planners.planner import Arguments, Loader, Once, Planner, loading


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
    function=plan_placement,
    other_keys=(),
    # A detected machine's free memory differs from run to run, so a sweep on one could never be resumed.
    required=(("checkpoint",), ("machine",)),
    aliases={},
    nested=("machine",),
    loaders=(Loader(("checkpoint", "quantization", "usage"), _load_checkpoint), loading("machine", Machine.load)),
    checks={},
    figures=_figures,
)
