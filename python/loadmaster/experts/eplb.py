"""`place_experts` behind the interfaces of DeepSeek's EPLB and of vLLM."""

import contextlib
from typing import Annotated, Any

import numpy as np

from loadmaster.errors import InputError, collecting
from loadmaster.experts import Gpus, Groups, MaxAway, MaxMoves, Nodes, Slots, place_experts
from loadmaster.files.arrays import is_instance
from loadmaster.options import Option, checked

_DRIFT_AWAY = 0.02
"""Drift may take a running placement this far past `max_away` before it is given up for a fresh one."""


def _shape(slots: int, groups: int, nodes: int, gpus: int) -> dict[str, int]:
    """As in EPLB, groups stay on their nodes only if the nodes divide them."""
    has_homes = nodes > 1 and groups % nodes == 0
    return {"slots": slots, "gpus": gpus} | ({"nodes": nodes, "groups": groups} if has_homes else {})


def _like(weight: object, array: Any) -> Any:
    """In 64 bits, and a tensor on the CPU if `weight` is a tensor."""
    if not is_instance(weight, "torch", "Tensor"):
        return array.astype(np.int64)
    import torch

    return torch.from_numpy(array.astype(np.int64))


@checked()
def rebalance_experts(
    weight: Annotated[Any, Option("the load of each expert, with a row for each layer: an array or a tensor")],
    num_replicas: Slots,
    num_groups: Groups,
    num_nodes: Nodes,
    num_gpus: Gpus,
) -> tuple[Any, Any, Any]:
    """A drop-in for EPLB's function: each slot's expert, each expert's slots padded with -1, and its replicas.

    They are tensors if `weight` is one. Groups that the nodes do not divide are ignored.
    """
    plan = place_experts(weight, **_shape(num_replicas, num_groups, num_nodes, num_gpus))
    copies = plan.copies
    slots_of = np.full((*copies.shape, copies.max()), -1)
    slots_of[np.arange(copies.max()) < copies[..., None]] = plan.expert_of.argsort(kind="stable").ravel()
    return _like(weight, plan.expert_of), _like(weight, slots_of), _like(weight, copies)


class VllmPolicy:
    """An expert balancing policy for vLLM, which replans from the running placement with few moves."""

    @checked()
    def __init__(self, *, max_moves: MaxMoves = None, max_away: MaxAway = 0) -> None:
        self._max_moves, self._max_away = max_moves, max_away

    def rebalance_experts(self, stats: Any, old_global_expert_indices: Any = None) -> Any:
        """Each slot's expert, for vLLM's `EplbStats`.

        The plan is fresh if the GPUs have changed, or if the running placement does not keep groups on their nodes.
        """
        loads, previous = stats.global_expert_load_window, old_global_expert_indices
        shape = _shape(stats.num_replicas, stats.num_groups, stats.num_nodes, stats.num_gpus)
        options: dict[str, Any] = {"max_away": self._max_away, **shape}
        if previous is not None:
            # While vLLM adds or removes GPUs, its map has another size or empty slots. Bad loads fail again below.
            with contextlib.suppress(InputError), collecting():
                plan = place_experts(loads, previous=previous, max_moves=self._max_moves, **options)
                if plan.away <= self._max_away + _DRIFT_AWAY:
                    return _like(loads, plan.expert_of)
        return _like(loads, place_experts(loads, **options).expert_of)
