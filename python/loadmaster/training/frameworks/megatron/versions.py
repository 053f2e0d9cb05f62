"""How Megatron's command line differs between versions."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    """One version's flags, where they are not the newest version's."""

    lacks: frozenset[str]
    """Flags, or flags with a value, that its parser refuses or that `pretrain_gpt.py` ignores."""
    defaults: Mapping[str, str]
    deepep: Mapping[str, str]
    """What chooses DeepEP for the flex dispatcher."""
    dumps: str | None
    """An argument that its log lists, and no earlier version's does."""


_SINCE_0_21 = frozenset(
    {
        "--dataloader-inter-document-masking",
        "--flash-attention-version",
        "--megatron-fsdp-main-grads-dtype",
        "--no-moe-grouped-gemm",
        "--no-yarn-correction-range-round-to-int",
        "--original-max-position-embeddings",
        "--position-embedding-type yarn",
        "--rope-scaling-factor",
        "--yarn-beta-fast",
        "--yarn-beta-slow",
        "--yarn-original-max-position-embeddings",
    }
)
_EARLIER_DEFAULTS = {
    "--data-parallel-sharding-strategy": "no_shard",
    "--moe-grouped-gemm": "off",
    "--moe-token-dispatcher-type": "allgather",
}
_BACKEND = {"--moe-flex-dispatcher-backend": "deepep"}

DIALECTS = {
    "0.15": Dialect(_SINCE_0_21 | {"--moe-shared-expert-gate"}, _EARLIER_DEFAULTS, {"--moe-enable-deepep": "on"}, None),
    "0.16": Dialect(_SINCE_0_21, _EARLIER_DEFAULTS, _BACKEND, "moe_flex_dispatcher_backend"),
    "0.21": Dialect(frozenset(), {}, _BACKEND, "megatron_fsdp_version"),
}
"""Oldest first, as in `VERSIONS`."""
