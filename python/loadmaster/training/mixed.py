"""Several types of GPU in a training cluster: their names, what they share, and what they do together."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from msgspec.structs import asdict, replace

from loadmaster import limits
from loadmaster.errors import InputError, named
from loadmaster.hardware.cluster import Cluster, GpuGroup
from loadmaster.hardware.gpu import Gpu, load_gpu
from loadmaster.record import Record
from loadmaster.results.document import Bullets, Section, section
from loadmaster.training.estimate import TrainingEstimate, speeds_compared
from loadmaster.training.frameworks.framework import Constraints
from loadmaster.training.layout import RankRun
from loadmaster.training.runtime import RuntimeConfig
from loadmaster.units import shown
from loadmaster.words import fold


def by_type(cluster: Cluster, price: float | None) -> Cluster:
    """The cluster with one group for each type of GPU and links. `price` takes the place of its prices."""
    if len(cluster.groups) == 1 and price is None:
        return cluster
    alike: dict[Gpu, list[GpuGroup]] = {}
    for group in cluster.groups:
        alike.setdefault(group.gpu, []).append(group)
    if len(alike) > limits.GPU_TYPES:
        raise InputError(f"cluster {cluster} has {len(alike)} types of GPU or links: give at most {limits.GPU_TYPES}")
    if len(alike) > 1 and price is not None:
        raise InputError(f"{named('price_per_gpu_hour')} is for one type of GPU: give each its own in a cluster file")
    return Cluster(tuple(_merged(groups, price) for groups in alike.values()))


def _merged(groups: Sequence[GpuGroup], price: float | None) -> GpuGroup:
    count, prices = sum(group.count for group in groups), {group.price_per_gpu_hour for group in groups}
    if price is None and None not in prices:
        paid = sum(group.count * (group.price_per_gpu_hour or 0) for group in groups)
        price = prices.pop() if len(prices) == 1 else paid / count
    return GpuGroup(groups[0].gpu, count, price)


def groups_by_name(cluster: Cluster) -> dict[str, GpuGroup]:
    """Each group by its GPU's name. A further one with that name, and so with other links, has `#2` after it."""
    seen: Counter[str] = Counter()
    groups = {}
    for group in cluster.groups:
        seen[group.gpu.name] += 1
        groups[group.gpu.name + (f"#{seen[group.gpu.name]}" if seen[group.gpu.name] > 1 else "")] = group
    return groups


def resolve_stages(names: Sequence[str], cluster: Cluster) -> tuple[str, ...]:
    """A layout's `stage_gpus` in the cluster's own spelling, checked to have each type in one run."""
    known = {fold(name): name for name in groups_by_name(cluster)}

    def own(name: str) -> str:
        try:
            return known[fold(name) if fold(name) in known else fold(load_gpu(name).name)]
        except (InputError, KeyError):
            has = ", ".join(known.values())
            raise InputError(f"{named('stage_gpus')} has {shown(name)}, but the cluster has {has}") from None

    stages = tuple(map({name: own(name) for name in names}.__getitem__, names))
    if len(list(groupby(stages))) > len(set(stages)):
        raise InputError(f"{named('stage_gpus')} must keep each type's stages together, not {shown(list(stages))}")
    return stages


def shared_runtime(runtimes: Sequence[RuntimeConfig]) -> RuntimeConfig:
    """One runtime config for all, with the slowest link to a host.

    A GPU without bf16 or flash attention sets the format and the kernel. Otherwise each runs its generation's kernel.
    """
    shared = min(
        runtimes,
        key=lambda one: (one.precision != "fp16", one.attention.startswith("flash"), one.attention != "flash3"),
    )
    shared = replace(
        shared, **{name: all(getattr(one, name) for one in runtimes) for name in ("overlap_tp", "grouped_experts")}
    )
    return replace(shared, host_link_bytes_per_s=min(one.host_link_bytes_per_s or 0 for one in runtimes) or None)


def shared_constraints(constraints: Sequence[Constraints]) -> Constraints:
    """What a framework accepts on every type. Only its abilities depend on the GPU, so that is the least of each."""
    fields: dict[str, Any] = {}
    for name, first in asdict(constraints[0]).items():
        values = [getattr(own, name) for own in constraints]
        if isinstance(first, tuple):
            fields[name] = tuple(item for item in first if all(item in value for value in values))
        else:
            fields[name] = first if len(set(values)) == 1 else min(values)
    if fields["trains_mtp"] == "without-pp-and-cp":  # Several types make a pipeline.
        fields["trains_mtp"] = "never"
    return Constraints(**fields)


class TypeAlone(Record, frozen=True, kw_only=True):
    """The best use of all the GPUs of one type, and of no others."""

    gpu: str
    gpus: int
    best: TrainingEstimate | None
    why_none: str | None = None


class MixedUse(Record, frozen=True, kw_only=True):
    """What several types of GPU do together, beside the plain ways to use them."""

    together: TrainingEstimate | None
    """The fastest layout with stages of more than one type, if any fits."""
    evenly: TrainingEstimate | None
    """The fastest such layout on nearly all the GPUs whose layers are split evenly, whatever the speed of a stage."""
    alone: tuple[TypeAlone, ...]
    optimal: bool
    """Whether it is proved that no layout of more than one type, with any placement, is faster than `together`."""
    why_apart: str | None = None
    """Why there is no `together`."""


def types_section(best: TrainingEstimate, mixed: MixedUse | None, order: Sequence[RankRun], detail: bool) -> Section:
    """The use of a mixed cluster, which is empty if there is nothing to say."""
    heading = "The types of GPU, together and alone"
    is_ordered = len(order) > 1 or (detail and mixed is not None)
    ranks = section("Number the nodes in this order", Bullets([*map(str, order)])) if is_ordered else None
    if not mixed:
        return section(heading, ranks)
    named = {"together, layers by speed": mixed.together, "together, layers split evenly": mixed.evenly}
    named |= {f"{own.gpus:,} {own.gpu} alone": own.best for own in mixed.alone}
    used = {run.gpu: run.ranks for run in order}
    unused = " and ".join(own.gpu for own in mixed.alone if own.gpu not in used)
    idle = [f"{own.gpus - used[own.gpu]:,} {own.gpu}" for own in mixed.alone if used.get(own.gpu, own.gpus) < own.gpus]
    why = f": {mixed.why_apart}" if mixed.why_apart else ""
    return section(
        heading,
        speeds_compared({name: each.tokens_per_s if each else None for name, each in named.items()}, best, detail),
        None if mixed.together else f"The types cannot work together{why}.",
        f"It is better to leave the {unused} out." if mixed.together and unused else None,
        f"{' and '.join(idle)} are not used." if idle else None,
        "No layout of several types is faster, with any placement." if mixed.optimal else None,
        ranks,
    )
