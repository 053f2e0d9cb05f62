"""The types of GPU in a training cluster: their names, what they share, and the ranks that each takes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from msgspec.structs import asdict, replace

from loadmaster import limits
from loadmaster.errors import InputError
from loadmaster.hardware.cluster import Cluster, GpuGroup
from loadmaster.hardware.gpu import Gpu, load_gpu
from loadmaster.training.frameworks.framework import Constraints
from loadmaster.training.layout import Layout
from loadmaster.training.mixed import RankRun
from loadmaster.training.runtime import RuntimeConfig
from loadmaster.units import shown
from loadmaster.words import fold


def by_type(cluster: Cluster, price: float | None) -> Cluster:
    """The cluster with one group for each type of GPU and links. `price` takes the place of its prices."""
    alike: dict[Gpu, list[GpuGroup]] = {}
    for group in cluster.groups:
        alike.setdefault(group.gpu, []).append(group)
    if len(alike) > limits.GPU_TYPES:
        raise InputError(f"cluster {cluster} has {len(alike)} types of GPU or links: give at most {limits.GPU_TYPES}")
    if len(alike) > 1 and price is not None:
        raise InputError("price_per_gpu_hour is for one type of GPU: give each group its price in a cluster file")
    return Cluster(tuple(_merged(groups, price) for groups in alike.values()))


def _merged(groups: Sequence[GpuGroup], price: float | None) -> GpuGroup:
    count, prices = sum(group.count for group in groups), {group.price_per_gpu_hour for group in groups}
    if price is None and None not in prices:
        paid = sum(group.count * (group.price_per_gpu_hour or 0) for group in groups)
        price = prices.pop() if len(prices) == 1 else paid / count
    return GpuGroup(groups[0].gpu, count, price)


def named(cluster: Cluster) -> dict[str, GpuGroup]:
    """Each group by its GPU's name. A further one with that name, and so with other links, has `#2` after it."""
    seen: Counter[str] = Counter()
    groups = {}
    for group in cluster.groups:
        seen[group.gpu.name] += 1
        groups[group.gpu.name + (f"#{seen[group.gpu.name]}" if seen[group.gpu.name] > 1 else "")] = group
    return groups


def resolved(names: Sequence[str], cluster: Cluster) -> tuple[str, ...]:
    """A layout's `stage_gpus` in the cluster's own spelling, checked to have each type in one run."""
    known = {fold(name): name for name in named(cluster)}

    def own(name: str) -> str:
        try:
            return known[fold(name) if fold(name) in known else fold(load_gpu(name).name)]
        except (InputError, KeyError):
            raise InputError(f"stage_gpus has {shown(name)}, but the cluster has {', '.join(known.values())}") from None

    stages = tuple(map({name: own(name) for name in names}.__getitem__, names))
    if len(list(groupby(stages))) > len(set(stages)):
        raise InputError(f"stage_gpus must keep the stages of each type together, not {shown(list(stages))}")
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


def rank_order(layout: Layout, groups: Mapping[str, GpuGroup]) -> tuple[RankRun, ...]:
    """The ranks of each type under a layout with every field filled in. Stages are the outermost part of a rank."""
    pp = layout.pp or 1
    stage_ranks = (layout.tp or 1) * (layout.cp or 1) * (layout.dp or 1)
    runs, stage, node = [], 0, 0
    for name, run in groupby(layout.stage_gpus or [next(iter(groups))] * pp):
        stages = len(list(run))
        whole, rest = divmod(stages * stage_ranks, groups[name].gpu.gpus_per_node)
        node_ranks = (groups[name].gpu.gpus_per_node,) * whole + (rest,) * bool(rest)
        first = {"first_stage": stage, "first_rank": stage * stage_ranks, "first_node": node}
        runs.append(RankRun(gpu=name, stages=stages, ranks=stages * stage_ranks, node_ranks=node_ranks, **first))
        stage, node = stage + stages, node + len(node_ranks)
    return tuple(runs)
