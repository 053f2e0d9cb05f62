"""One layer of a checkpoint: its weights, and what it keeps of a sequence."""

from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias, get_args

from loadmaster.limits import BYTES
from loadmaster.models.checkpoint.limits import (
    MAX_CONTEXT,
    MAX_SIZE,
    MAX_STATE_BYTES,
    check_choice,
    check_whole,
    check_wholes,
)
from loadmaster.models.checkpoint.states import ELEMENT_BYTES
from loadmaster.models.layers import Attention
from loadmaster.models.limits import MAX_EXPERTS, wrong
from loadmaster.record import Record

CacheKind: TypeAlias = Literal["gqa", "mla", "state", "none"]
_INDEXED_RATIO = 4


class LayerCache(Record, frozen=True):
    """What a layer keeps of a sequence. Elements are for each token, and 0 where it reads another layer's."""

    kind: CacheKind = "none"
    key_elements: int = 0
    """With latent attention, the latent and the rotary key."""
    value_elements: int = 0
    window: int | None = None
    """The most tokens that it keeps, if limited."""
    state_bytes: int = 0
    """The fixed state of one sequence. A layer that runs attention beside a recurrence has elements too."""
    extra_elements: int = 0
    """Of a further row that it keeps whatever the window: a sparse-attention indexer's key, or compressed keys."""
    stride: int = 1
    """The tokens for each such row."""

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, get_args(CacheKind))
        check_wholes(self, {"key_elements": MAX_SIZE, "value_elements": MAX_SIZE, "state_bytes": MAX_STATE_BYTES})
        check_whole("extra_elements", self.extra_elements, MAX_SIZE)
        check_whole("stride", self.stride, MAX_SIZE, least=1)
        if self.window is not None:
            check_whole("window", self.window, MAX_CONTEXT, least=1)


class CheckpointLayer(Record, frozen=True):
    """The weights of one layer."""

    dense_bytes: int
    """What every token passes: attention, norms, the router, and the dense MLP or the shared experts."""
    expert_count: int = 0
    expert_bytes: int = 0
    """All its routed experts, with their scales and biases."""
    typical_expert_bytes: int = 0
    """The median expert."""
    cache: LayerCache = LayerCache()

    def __post_init__(self) -> None:
        check_wholes(self, {"dense_bytes": BYTES, "expert_count": MAX_EXPERTS, "expert_bytes": BYTES})
        if bool(self.expert_count) != bool(self.expert_bytes):
            right = "above 0" if self.expert_count else "0"
            raise wrong("expert_bytes", self.expert_bytes, f"{right} in a layer of {self.expert_count} experts")
        check_whole(
            "typical_expert_bytes", self.typical_expert_bytes, self.expert_bytes, least=min(self.expert_count, 1)
        )
        if not isinstance(self.cache, LayerCache):
            raise wrong("cache", self.cache, "a LayerCache")


def attention_cache(attention: Attention) -> LayerCache:
    """What a layer with this attention keeps."""
    window = attention.window and min(attention.window, MAX_CONTEXT)
    if latent := attention.latent:
        return LayerCache("mla", latent.kv_rank + latent.rope_dim, 0, window)
    return LayerCache("gqa", attention.kv_heads * attention.head_dim, attention.kv_heads * attention.value_dim, window)


def compressed_caches(
    ratios: Sequence[int], sources: Sequence[int], width: int, index_width: int, window: int
) -> list[LayerCache]:
    """DeepSeek-V4's: a window of keys, which are the values too, and a pooled key for every `ratio` tokens.

    In V4 the layers of ratio 4 keep an indexer's keys too. In V4.1 only the `sources` keep rows, and all of them do.
    """

    def cache(layer: int, ratio: int) -> LayerCache:
        if not ratio or (sources and layer not in sources):
            return LayerCache("mla", width, 0, window or None)
        row = width + index_width * (bool(sources) or ratio == _INDEXED_RATIO)
        # The tokens that wait to be pooled, each with its scores. Those of an indexed layer overlap.
        waiting = 2 * ratio * (4 * row if ratio == _INDEXED_RATIO else width)
        return LayerCache("mla", width, 0, window or None, ELEMENT_BYTES * waiting, row, ratio)

    return [cache(layer, ratio) for layer, ratio in enumerate(ratios)]


def typical_expert_bytes(layers: Iterable[CheckpointLayer]) -> int:
    """The median of the layers' typical experts, or 0 if they have none."""
    sizes = sorted(layer.typical_expert_bytes for layer in layers if layer.expert_count) or [0]
    return (sizes[(len(sizes) - 1) // 2] + sizes[len(sizes) // 2]) // 2
