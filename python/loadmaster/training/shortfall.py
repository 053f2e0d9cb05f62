"""Why a search has no plan, and what to change."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any

from loadmaster.errors import InfeasibleError, InputError, LoadmasterError
from loadmaster.training.job import Job, Task
from loadmaster.units import format_bytes


def nothing_fits(job: Job, found: Mapping[str, Any], choices: Mapping[str, Any], *, pinned: bool) -> InfeasibleError:
    """For the core's account of a search on one type of GPU."""
    nearest = job.estimate_from(found["nearest"])
    headroom = max(choices["headroom_bytes"], ceil(choices["headroom_share"] * nearest.capacity_bytes))
    overshoot = max(nearest.peak_bytes + headroom - nearest.capacity_bytes, 0)
    need = f"{format_bytes(nearest.peak_bytes)} a GPU, {format_bytes(overshoot)} too much"
    if headroom:
        need += f" to leave {format_bytes(headroom)} free"
    host_bytes = max(stage.host_bytes for stage in nearest.memory)
    if host_bytes > (nearest.host_capacity_bytes or 0):
        node_bytes = host_bytes * min(job.cluster.gpus, job.gpu.gpus_per_node)
        need = f"{need}, and " if overshoot else ""
        has = f"is taken to have {format_bytes(job.gpu.host_memory_bytes)} and to keep a tenth"
        has = (
            f"{has} (give `ram` in a cluster file)" if job.gpu.host_memory_bytes else "has none beside its GPUs' memory"
        )
        need += f"{format_bytes(node_bytes)} of RAM in a node, which {has}"
    remedy = "" if choices["needs_no_remedy"] else f"; {_more_gpus(job, found, pinned=pinned)}"
    return InfeasibleError(
        f"{job.model.name} does not fit on {job.cluster}: the nearest layout ({nearest.layout}) needs {need}{remedy}",
        nearest=nearest,
        overshoot_bytes=overshoot,
        fewest_gpus=found["fewest_gpus"],
    )


def _more_gpus(job: Job, found: Mapping[str, Any], *, pinned: bool) -> str:
    fewest, in_nodes = found["fewest_gpus"], found["fewest_in_whole_nodes"]
    if fewest is None:
        change = "free a pinned field, " if pinned else ""
        return (
            f"no number of GPUs was found that would do with global_batch={job.global_batch}, "
            f"so {change}raise the batch, shorten the rows or change the framework"
        )
    if found["skipped_counts"]:
        return f"{fewest:,} GPUs would do, and perhaps a few less"
    rounded = f" ({in_nodes:,} in whole nodes)" if in_nodes and in_nodes != fewest else ""
    return f"the fewest GPUs that would do are {fewest:,}{rounded}"


def no_team(job: Job, *, is_legal: bool) -> LoadmasterError:
    """For a search in which each of several types must take a stage."""
    if is_legal:
        return InfeasibleError(f"{job.model.name} does not fit on {job.cluster} with stages of each type")
    return InputError(f"{job.framework} has no legal pipeline with stages on each of {job.cluster}")


def no_types(task: Task, errors: Sequence[LoadmasterError]) -> LoadmasterError:
    """For a mixed cluster on which no set of types has a plan. The errors of single types come first."""
    too_large = [error for error in errors if isinstance(error, InfeasibleError)]
    if not too_large:
        if len(set(map(str, errors))) == 1:  # A wrong input.
            return errors[0]
        return InputError(f"no type of {task.cluster} has a plan, alone or with others. On the first, {errors[0]}")
    nearest = min(too_large, key=lambda error: error.overshoot_bytes or 2**64)
    alone = f" Of the types alone, the closest is this: {nearest}" if nearest.nearest else ""
    return InfeasibleError(
        f"{task.model.name} fits neither on {task.cluster} nor on one type of it, so add GPUs.{alone}",
        nearest=nearest.nearest,
        overshoot_bytes=nearest.overshoot_bytes,
    )
