"""The types of GPU to choose from, each with its price and the most that can be had."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from loadmaster import limits
from loadmaster.errors import InputError, naming
from loadmaster.hardware.cluster import Cluster, ClusterLike, GpuGroup, check_group_count, names_a_file
from loadmaster.hardware.gpu import Gpu, load_gpu
from loadmaster.units import shown

OffersLike: TypeAlias = ClusterLike | Mapping[str, float | None] | Sequence[str]

_COUNTED = re.compile(r"-?[0-9][0-9_.]*k? ?[x\u00d7*]", re.IGNORECASE)
# A comma between digits is a price's, as in 2,50, unless a count follows it.
_SEPARATOR = re.compile(r"[+;]|,(?![0-9]{1,2}\s*(?:[,+;]|$))")


class Offer(NamedTuple):
    """One type of GPU. None is no price, or no limit."""

    gpu: Gpu
    price: float | None
    most: int | None

    def cluster(self, count: int) -> Cluster:
        """So many of them."""
        return Cluster((GpuGroup(self.gpu, count, self.price),))


def read_offers(source: OffersLike, price: float | None, max_gpus: int | None) -> list[Offer]:
    """`price` takes the place of each type's own, and `max_gpus` limits each."""
    offers: dict[str, Offer] = {}
    for offer in _offers(source):
        if same := offers.get(offer.gpu.name):
            if same[:2] != offer[:2] or not (same.most and offer.most):
                raise InputError(f"gpus has {offer.gpu} twice: list it once, or give each its own name in a file")
            offer = offer._replace(most=same.most + offer.most)
        offers[offer.gpu.name] = offer
        if len(offers) > limits.SIZED_TYPES:
            raise InputError(f"gpus has more than {limits.SIZED_TYPES} types: size them in parts")
    if not offers:
        raise InputError("gpus is empty: name at least one type, such as H100")
    return [
        Offer(gpu, own if price is None else _price(gpu, price), min(filter(None, (most, max_gpus)), default=None))
        for gpu, own, most in offers.values()
    ]


def _offers(source: object) -> Iterator[Offer]:
    if isinstance(source, str) and not names_a_file(source):
        source = _SEPARATOR.split(source)
    if isinstance(source, list | tuple):
        check_group_count(len(source))
    if isinstance(source, Mapping) and not {str(key).lower() for key in source} & {"groups", "gpu", "format"}:
        yield from (_named(name, price) for name, price in source.items())
    elif isinstance(source, Cluster | Mapping | str | os.PathLike):
        yield from (Offer(group.gpu, group.price_per_gpu_hour, group.count) for group in Cluster.load(source).groups)
    elif isinstance(source, Sequence) and all(isinstance(term, str) for term in source):
        yield from (_named(*re.split("[=@]", term, maxsplit=1)) for term in source)
    else:
        raise InputError(f"gpus must be names such as 'H100=2.5,A100=1.4', a mapping or a cluster, not {shown(source)}")


def _named(name: str, price: object = None) -> Offer:
    if isinstance(name, str) and _COUNTED.match(name.strip()):
        group = Cluster.load(name.strip()).groups[0]
        return Offer(group.gpu, _price(group.gpu, price), group.count)
    gpu = load_gpu(name)
    return Offer(gpu, _price(gpu, price), None)


def _price(gpu: Gpu, written: object) -> float | None:
    with naming(gpu.name):
        return GpuGroup(gpu, 1, written).price_per_gpu_hour  # type: ignore[arg-type]
