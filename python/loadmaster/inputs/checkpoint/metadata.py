"""The architecture that a GGUF's metadata describes, as llama.cpp reads it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from loadmaster.inputs.checkpoint import states
from loadmaster.inputs.checkpoint.assembly import Architecture
from loadmaster.inputs.checkpoint.layers import LayerCache
from loadmaster.inputs.checkpoint.limits import MAX_CONTEXT, MAX_SIZE
from loadmaster.inputs.model.fields import Fields
from loadmaster.inputs.model.limits import MAX_EXPERTS, MAX_LAYERS
from loadmaster.records.errors import InputError
from loadmaster.records.units import masked


class _Windows(NamedTuple):
    """The sliding layers that an architecture implies: all but one in each period."""

    period: int
    full_first: bool = False
    default: int = 0
    """The window of a file that states none."""
    fixed: int = 0
    """The window that is used whichever the file states."""


# From llama.cpp's src/models. Other architectures slide only if the file lists the layers: it ignores Phi-3's window.
_WINDOWS = {
    "afmoe": _Windows(4),
    "cohere2": _Windows(4),
    "cohere2moe": _Windows(4, full_first=True),
    "exaone-moe": _Windows(4, default=128),
    "exaone4": _Windows(4),
    "gemma2": _Windows(2, default=4096),
    "gemma3": _Windows(6),
    "gemma3n": _Windows(5),
    "gpt-oss": _Windows(2),
    "laguna": _Windows(4, full_first=True),
    "lfm2": _Windows(0),
    "llama4": _Windows(4, default=8192, fixed=8192),
    "mellum": _Windows(4),
    "olmo2": _Windows(4),
    "plamo3": _Windows(8),
    "smallthinker": _Windows(4, full_first=True, fixed=4096),
}
_FULL_ATTENTION_INTERVALS = {"qwen3next": 4, "qwen35": 4, "qwen35moe": 4}
_ATTENTION_BESIDE_STATE = ("falcon-h1",)
_WITHOUT_ATTENTION = ("mamba", "rwkv", "arwkv")
_WITH_MLP_ONLY_LAYERS = ("nemotron_h",)
_LAYERS_WITH_OWN_KEYS = {"gemma3n": 20}
_UNCOUNTED = {"attention.indexer.key_length": "the keys of its sparse-attention indexer are left out of the cache"}
_NOT_MODELS = {"adapter": "a LoRA adapter", "mmproj": "a projector", "clip": "a projector", "imatrix": "an imatrix"}


def read_metadata(metadata: Mapping[str, Any]) -> Architecture:
    """From the metadata of the first part."""
    whole = Fields(metadata)
    family = masked(whole.text("general.architecture"))
    if kind := _NOT_MODELS.get(whole.text("general.type")) or _NOT_MODELS.get(family):
        raise InputError(f"it is {kind}: give the language model's own file")
    if not family:
        raise whole.wrong("general.architecture", "the name of an architecture")
    prefix = f"{family}."
    own = Fields({key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}, prefix)
    blocks = own.size("block_count", most=MAX_LAYERS)
    idle = own.count("nextn_predict_layers", most=blocks - 1)
    heads = _each_layer(own, "attention.head_count", [0] * (blocks - idle))
    tokens = metadata.get("tokenizer.ggml.tokens")
    fields = {
        "family": family,
        "unused_layer_count": idle,
        "top_k": max(_each_layer(own, "expert_used_count", [0])),
        "hidden": own.count("embedding_length"),
        "vocab": tokens["length"] if isinstance(tokens, dict) else own.count("vocab_size"),
        "max_context": min(own.count("context_length", most=2**64), MAX_CONTEXT),
        "expanded_kv_elements": max(heads) * _expanded_head(own),
    }
    return Architecture(
        caches=_caches(own, family, heads),
        prediction_layers=idle,
        experts=own.count("expert_count", most=MAX_EXPERTS),
        tied=None,
        fields=fields,
        warnings=tuple(warning for key, warning in _UNCOUNTED.items() if own.has(key)),
    )


def _expanded_head(own: Fields) -> int:
    if not own.count("attention.kv_lora_rank"):
        return 0
    key, value = (
        own.count(f"attention.{n}_length_mla") or own.count(f"attention.{n}_length") for n in ("key", "value")
    )
    return max(key - own.count("rope.dimension_count"), 0) + value


def _caches(own: Fields, family: str, heads: Sequence[int]) -> tuple[LayerCache, ...]:
    count = len(heads)
    kv_heads = _each_layer(own, "attention.head_count_kv", heads)
    state_bytes = _state_bytes(own, max(heads))
    recurrent = _recurrent_layers(own, family, kv_heads) if state_bytes else [False] * count
    windows = _windows(own, family, count)
    with_own_keys = _LAYERS_WITH_OWN_KEYS.get(family, count - own.count("attention.shared_kv_layers", most=count))
    # Files from before llama.cpp cached latents lack this key, and are cached as ordinary heads.
    is_latent = own.count("attention.key_length_mla") > 0
    usual_width = own.count("embedding_length") // max(*heads, 1)

    def width(part: str, window: int | None) -> int:
        full = own.size(f"attention.{part}_length", usual_width, least=0)
        return own.size(f"attention.{part}_length_swa", full, least=0) if window else full

    def cache(layer: int) -> LayerCache:
        if recurrent[layer]:
            return LayerCache("state", state_bytes=state_bytes)
        if not kv_heads[layer]:
            return LayerCache()
        window, cached_heads = windows[layer], kv_heads[layer] if layer < with_own_keys else 0
        keys, values = cached_heads * width("key", window), cached_heads * width("value", window)
        if is_latent:
            return LayerCache("mla", keys, 0, window)
        return LayerCache("gqa", keys, values, window, state_bytes if family in _ATTENTION_BESIDE_STATE else 0)

    return tuple(map(cache, range(count)))


def _windows(own: Fields, family: str, count: int) -> list[int | None]:
    implied, key = _WINDOWS.get(family), "attention.sliding_window_pattern"
    if implied is None and not own.has(key):
        return [None] * count
    implied = implied or _Windows(1)
    window = own.size("attention.sliding_window", implied.default, least=0, most=2**64)
    window = min(window and (implied.fixed or window), MAX_CONTEXT)
    if isinstance(own.get(key), list):
        sliding = [bool(entry) for entry in _each_layer(own, key, [0] * count)]
    else:
        period = own.size(key, implied.period, least=0)
        sliding = [not period or (layer + (not implied.full_first)) % period != 0 for layer in range(count)]
    return [window if window and slides else None for slides in sliding]


def _recurrent_layers(own: Fields, family: str, kv_heads: Sequence[int]) -> list[bool]:
    count = len(kv_heads)
    if family.startswith(_WITHOUT_ATTENTION):
        return [True] * count
    if own.has("attention.recurrent_layers"):
        return [bool(entry) for entry in _each_layer(own, "attention.recurrent_layers", kv_heads)]
    if interval := own.size("full_attention_interval", _FULL_ATTENTION_INTERVALS.get(family, 0)):
        return [(layer + 1) % interval != 0 for layer in range(count)]
    if family.startswith(_WITH_MLP_ONLY_LAYERS):
        widths = _each_layer(own, "feed_forward_length", [0] * count)
        return [not heads and not width for heads, width in zip(kv_heads, widths, strict=True)]
    return [not heads for heads in kv_heads]


def _state_bytes(own: Fields, heads: int) -> int:
    hidden, kernel = own.count("embedding_length"), own.count("ssm.conv_kernel")
    if head_dim := own.count("wkv.head_size"):
        return states.rwkv_bytes(hidden, head_dim, own.size("token_shift_count", 2, least=0))
    if length := own.count("shortconv.l_cache"):
        return states.convolution_bytes(length, hidden)
    if head_dim := own.count("kda.head_dim"):
        return states.linear_attention_bytes(heads, head_dim, kernel or 4)
    inner, state, groups = (own.count(f"ssm.{name}") for name in ("inner_size", "state_size", "group_count"))
    return states.state_space_bytes(kernel, inner, state, groups)


def _each_layer(own: Fields, key: str, unset: Sequence[int]) -> Sequence[int]:
    """A figure that is stated once or for each layer, for as many layers as `unset` has."""
    if not own.has(key):
        return unset
    if not isinstance(own.get(key), list):
        return [own.count(key)] * len(unset)
    values = own.numbers(key, layers=len(unset))[: len(unset)]
    if not values or not all(0 <= value <= MAX_SIZE for value in values):
        raise own.wrong(key, f"a whole number from 0 to {MAX_SIZE:,} for each layer")
    return values
