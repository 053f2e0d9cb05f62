"""The GPUs that a serving plan may use, under the names that its workflow gives them."""

import os
from collections.abc import Collection, Mapping
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from loadmaster.errors import InputError, naming
from loadmaster.hardware.cluster import Cluster, GpuGroup, names_a_file, shorthand_terms
from loadmaster.hardware.gpu import load_gpu
from loadmaster.hardware.gpu_fields import MAX_GPUS
from loadmaster.serving.workflow import GpuOffer, Workflow
from loadmaster.serving.workflow.fields import MAX_DEVICES
from loadmaster.serving.workflow.gpu_names import catalogued, same_gpus
from loadmaster.units import parse_count, shown
from loadmaster.words import nearest

FleetLike: TypeAlias = Mapping[str, int] | Cluster | str | os.PathLike[str]


class Fleet(NamedTuple):
    """How many GPUs there are of each type, in the order given, and the terms on which every type is rented."""

    counts: dict[str, int]
    offers: tuple[GpuOffer, ...]

    def __str__(self) -> str:
        return shorthand(self.counts)


def shorthand(counts: Mapping[str, int]) -> str:
    """Such as `256xA100+64xH100`."""
    return "+".join(f"{count}x{gpu}" for gpu, count in counts.items() if count)


def load_fleet(source: FleetLike, workflow: Workflow) -> Fleet:
    """A fleet from `256xA100+64xH100`, a mapping of names to counts, a `Cluster` or a cluster file."""
    offers = {offer.name: offer for offer in workflow.gpus}
    counts: dict[str, int] = {}
    with naming("the fleet"):
        for written, count, group in _entries(source, offers):
            name = gpu_name(written, offers)
            offer = _as_rented(offers[name], group) if group else offers[name]
            if name in counts and offer != offers[name]:
                raise InputError(f"it has {name} twice on different terms: give each its own name in the workflow")
            offers[name] = offer
            counts[name] = counts.get(name, 0) + parse_count(count, f"the number of {name}", least=0, most=MAX_GPUS)
        if not 0 < sum(counts.values()) <= MAX_GPUS:
            raise InputError(f"it must have from 1 to {MAX_GPUS:,} GPUs, not {sum(counts.values()):,}")
    return Fleet({name: count for name, count in counts.items() if count}, tuple(offers.values()))


def gpu_name(written: object, names: Collection[str]) -> str:
    """The workflow's name for a GPU: as written, in another spelling, or as the catalogue knows them both."""
    text = shown(written) if type(written) is int else written  # YAML reads 4090 as a number.
    if isinstance(text, str) and len(same := same_gpus(text, names)) == 1:
        return same[0]
    raise InputError(f"the workflow has no profile for the GPU {shown(written)}: {nearest(text, names)}")


def _entries(source: object, names: Collection[str]) -> list[tuple[object, object, GpuGroup | None]]:
    if isinstance(source, Mapping):
        if not ({"groups", "count"} & source.keys()) - set(names):
            return [(name, count, None) for name, count in source.items()]
    elif isinstance(source, str) and not names_a_file(source):
        return [(name, count, None) for count, name in shorthand_terms(source, least=0)]
    elif not isinstance(source, Cluster | str | os.PathLike):
        raise InputError(f"it must be text such as '64xH100', a mapping, a Cluster or a path, not {shown(source)}")
    return [(group.gpu.name, group.count, group) for group in Cluster.load(source).groups]


def _as_rented(offer: GpuOffer, group: GpuGroup) -> GpuOffer:
    """What a cluster states takes the place of the workflow's figure. What it took from the catalogue does not."""
    listed = catalogued(group.gpu.name)
    if listed is None or load_gpu(listed).gpus_per_node != group.gpu.gpus_per_node:
        size = parse_count(group.gpu.gpus_per_node, f"gpus_per_node of {offer.name}", most=MAX_DEVICES)
        offer = replace(offer, server_size=size)
    return replace(offer, price_per_hour=group.price_per_gpu_hour or offer.price_per_hour)
