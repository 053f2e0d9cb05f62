"""A sweep's point of `plan_placement`."""

from loadmaster.errors import warn
from loadmaster.hardware.machine import Machine
from loadmaster.models import Model
from loadmaster.models.checkpoint import Checkpoint
from loadmaster.models.expert_loads import load_usage
from loadmaster.placement.engine import format_speed
from loadmaster.placement.plan import PlacementPlan
from loadmaster.placement.planner import plan_placement
from loadmaster.registry import Arguments, Figure, Loader, Measure, Once, SweepPlanner, launch_figure
from loadmaster.units import GIB, format_bytes


def _load_checkpoint(given: Arguments, once: Once) -> Arguments:
    checkpoint = once(Checkpoint.load, given.get("checkpoint"), quantization=given.get("quantization"))
    if "usage" not in given:
        return {"checkpoint": checkpoint}
    experts = tuple(layer.expert_count for layer in checkpoint.layers)
    return {"checkpoint": checkpoint, "usage": once(load_usage, given["usage"], experts=experts)}


def _plan(arguments: Arguments) -> PlacementPlan:
    plan = plan_placement(**arguments)
    for warning in plan.warnings:
        warn(warning)
    return plan


_SPEED = Measure(("tokens_per_s",), "speed", lambda speed: f"{format_speed(speed)} tokens/s", -1, "tokens a second")
_MEMORY = Measure(("vram_bytes", "ram_bytes"), "memory for weights", format_bytes, unit="GiB", scale=GIB)

SWEEP = SweepPlanner(
    plan=_plan,
    figures=(
        Figure("speed.tokens_per_s", is_headline=True),
        Figure("speed.low_tokens_per_s", is_headline=True),
        Figure("speed.high_tokens_per_s", is_headline=True),
        Figure("baseline_tokens_per_s"),
        Figure("bottleneck", str, is_headline=True),
        Figure("hit_rate"),
        Figure("vram_bytes", int, lambda plan: plan.tiers.vram.weight_bytes, is_headline=True),
        Figure("ram_bytes", int, lambda plan: plan.tiers.ram.weight_bytes, is_headline=True),
        Figure("disk_bytes", int, lambda plan: plan.tiers.disk.weight_bytes, is_headline=True),
        Figure("largest_context", int),
        launch_figure(),
    ),
    trades=[(_SPEED, _MEMORY)],
    loaders=(Loader(("checkpoint", "quantization", "usage"), _load_checkpoint), Loader.of("machine", Machine.load)),
    subjects=("checkpoint",),
    builtin_names=Model.builtin_names,
    nested=("machine",),
    # A detected machine's free memory differs from run to run, so a sweep on one could never be resumed.
    required={"machine": "`loadmaster detect -o machine.yaml` describes this one"},
    likely=("speed", "tokens_per_s", "low_tokens_per_s", "high_tokens_per_s"),
)
