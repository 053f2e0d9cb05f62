"""A launch as the text that its framework takes."""

from importlib import import_module

from loadmaster.errors import InputError, warn
from loadmaster.training.frameworks.launch import Export, Launch


def export(launch: Launch) -> str:
    """Raises InputError for what the framework lacks, and warns of each way in which the run will differ."""
    if launch.oversize and launch.framework.packing == "none":
        raise InputError(
            f"the plan is for samples of the given lengths, and an export for {launch.framework} would attend over "
            "whole rows: plan for megatron@0.21, torchtitan, transformers or deepspeed, or give plan.sampler to "
            "a loader of your own"
        )
    text, departures = written(launch)
    for departure in departures:
        warn(f"the export for {launch.framework} differs from the plan: {departure}")
    return text


def written(launch: Launch) -> Export:
    """Raises InputError for a model or a setting that the framework lacks. Only its own writer is imported."""
    result: Export = import_module(f"loadmaster.training.frameworks.{launch.framework.name}.export").write(launch)
    return result
