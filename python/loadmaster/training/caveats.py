"""A plan's assumptions, with those about its samples and about several types of GPU."""

from collections.abc import Iterator

from msgspec.structs import replace

from loadmaster.inputs.cluster import Cluster, GpuGroup
from loadmaster.training.assumptions import assumptions
from loadmaster.training.job import Job
from loadmaster.training.recipes import attention_on


def all_assumptions(job: Job) -> tuple[str, ...]:
    """One line for each thing that moves the answer, or is a gap in the evidence."""
    return (*_of_each_type(job), *_of_the_samples(job))


def _of_each_type(job: Job) -> Iterator[str]:
    if not job.is_mixed:
        yield from assumptions(job)
        return
    each = [assumptions(_on_one(job, group)) for group in job.cluster.groups]
    yield from (line for line in each[0] if all(line in lines for lines in each))
    for name, own in zip(job.names, each, strict=True):
        apart = (line for line in own if not all(line in lines for lines in each))
        yield from (line if name in line else f"{name}: {line}" for line in apart)
    yield "all types share one network, and stages send at the rate of its slowest cards"
    yield "no prediction for mixed GPUs has been checked against a measured run yet"


def _on_one(job: Job, group: GpuGroup) -> Job:
    recipe = replace(job.recipe, attention=attention_on(group.gpu, job.recipe.attention))
    return replace(job, cluster=Cluster((group,)), recipe=recipe)


def _of_the_samples(job: Job) -> Iterator[str]:
    if job.samples is None:
        return
    if job.recipe.attention.startswith("flash"):
        yield "rows come from plan.sampler, and the attention kernel is told where each sample ends"
    else:
        yield f"rows come from plan.sampler, and {job.recipe.attention} attention still forms a row's whole square"
    yield "ranks wait for each other after every micro-batch, and a pipeline's micro-batches all take the mean time"
    yield "no measured run covers packed samples"
