"""The sizes that a model would have in a quantization, without its files."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from loadmaster import _core
from loadmaster.errors import InputError
from loadmaster.models import Model, ModelLike, guess_in_words
from loadmaster.models.checkpoint.layers import CheckpointLayer, attention_cache
from loadmaster.models.checkpoint.limits import MAX_CONTEXT
from loadmaster.models.checkpoint.mixes import MIXES, Mix, find_mix
from loadmaster.models.config_layers import mlp_biases
from loadmaster.models.layers import Attention, Layer

# A byte for each weight, and a 32-bit scale for each square of 128 x 128.
_FP8_BYTES = (128**2 + 4, 128**2)
# What llama-quantize uses when a row is not a whole number of blocks.
_FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}
_LAYERS_OF_70B = 80


class _Place(NamedTuple):
    number: int
    out_of: int
    layer: Layer


_LAYER_RULES: dict[str, Callable[[int, int, Attention], bool]] = {
    "all": lambda index, count, attention: True,
    "first two": lambda index, count, attention: index < 2,
    "first four": lambda index, count, attention: index < 4,
    "first eighth": lambda index, count, attention: index < count // 8,
    "first sixteenth": lambda index, count, attention: index < count // 16,
    "ends and every third": lambda index, count, attention: (
        not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2
    ),
    "grouped": lambda index, count, attention: attention.heads >= 4 * attention.kv_heads,
}


def estimate(source: ModelLike, quantization: object) -> dict[str, Any]:
    """The fields of a checkpoint. A GGUF leaves the vision tower to a file of its own, which is not counted."""
    model = Model.load(source)
    if quantization is None:
        raise InputError(f"the model {model.name!r} has no files to read, so give a quantization: {', '.join(MIXES)}")
    name = find_mix(quantization)
    mix, layers = MIXES[name], model.layers
    if mix.file_format == "gguf" and all(kind.attention.window for kind in model.layer_kinds):
        # llama.cpp slides only where full layers lie between: it keeps the whole context for Mistral and Phi-3.
        layers = tuple(replace(layer, attention=replace(layer.attention, window=None)) for layer in layers)
    head_bytes = _matrix_bytes(mix.head, model.hidden, model.vocab)
    embedding_type = next((wider.type for wider in mix.wider.get("embedding", ())), mix.type)
    token_bytes = head_bytes if model.tied else _matrix_bytes(embedding_type, model.hidden, model.vocab)
    attention = layers[0].attention
    expanded = attention.head_dim - attention.latent.rope_dim + attention.value_dim if attention.latent else 0
    return {
        "name": model.name,
        "source": model.name,
        "location": "estimate",
        "file_format": mix.file_format,
        "family": model.family,
        "quantization": name,
        "file_count": 0,
        "layers": tuple(_layer(mix, model.hidden, _Place(i, len(layers), layer)) for i, layer in enumerate(layers)),
        "embedding_bytes": token_bytes + model.learned_positions * model.hidden * _loose_bytes(mix),
        "head_bytes": model.other_parameters * _loose_bytes(mix) + (0 if model.tied else head_bytes),
        "tied_bytes": token_bytes if model.tied else 0,
        "unused_bytes": 0 if mix.file_format == "gguf" else model.vision_parameters * _loose_bytes(mix),
        "top_k": max((kind.experts.top_k for kind in model.layer_kinds if kind.experts), default=0),
        "hidden": model.hidden,
        "vocab": model.vocab,
        "max_context": min((model.design and model.design.max_positions) or model.learned_positions, MAX_CONTEXT),
        "expanded_kv_elements": attention.heads * expanded,
        "heads": max(kind.attention.heads for kind in model.layer_kinds),
        "head_sizes": tuple(dict.fromkeys(_head_sizes(kind.attention) for kind in model.layer_kinds)),
        "warnings": tuple(guess_in_words(model)),
    }


def _head_sizes(attention: Attention) -> tuple[int, int]:
    if latent := attention.latent:
        return latent.kv_rank + latent.rope_dim, latent.kv_rank
    return attention.head_dim, attention.value_dim


def _layer(mix: Mix, hidden: int, place: _Place) -> CheckpointLayer:
    def stored(matrices: Iterator[tuple[str, int, int]], type_name: str = "") -> int:
        return sum(_matrix_bytes(type_name or _type(mix, kind, place), *shape) for kind, *shape in matrices)

    layer, cache = (
        place.layer,
        replace(attention_cache(place.layer.attention), extra_elements=place.layer.indexer_width),
    )
    dense_bytes = stored(_attention(layer.attention, hidden)) + stored(_mlp(hidden, layer.mlp_width, layer.gated))
    dense_bytes += layer.vector_parameters * _loose_bytes(mix)
    if not (experts := layer.experts):
        return CheckpointLayer(dense_bytes, cache=cache)
    router_bytes = hidden * experts.count * _loose_bytes(mix)
    each = stored(_mlp(hidden, experts.width, layer.gated), mix.stacked)
    each += experts.bias * mlp_biases(hidden, experts.width, layer.gated) * _loose_bytes(mix)
    return CheckpointLayer(dense_bytes + router_bytes, experts.count, experts.count * each, each, cache)


def _attention(attention: Attention, hidden: int) -> Iterator[tuple[str, int, int]]:
    """Each matrix's kind, inputs and outputs. Blocks run along the inputs, so the matrices are as GGUF splits them."""
    heads, latent = attention.heads, attention.latent
    yield "output", heads * attention.value_dim, hidden
    if latent is None:
        yield "query", hidden, heads * attention.head_dim
        yield "key", hidden, attention.kv_heads * attention.head_dim
        yield "value", hidden, attention.kv_heads * attention.value_dim
        return
    yield "latent", hidden, latent.q_rank
    yield "latent", latent.q_rank or hidden, heads * attention.head_dim
    yield "latent", hidden, latent.kv_rank + latent.rope_dim
    yield "by head", attention.head_dim - latent.rope_dim, heads * latent.kv_rank
    yield "by head", latent.kv_rank, heads * attention.value_dim


def _mlp(hidden: int, width: int, gated: bool) -> Iterator[tuple[str, int, int]]:
    yield "up", hidden, width * (1 + gated)
    yield "down", width, hidden


def _type(mix: Mix, kind: str, place: _Place) -> str:
    index, count, layer = place
    # With exactly eight experts, attention is so small a part of the model that llama-quantize spends more on it.
    if layer.experts and layer.experts.count == 8 and mix.head == "Q6_K":
        if kind in ("key", "value"):
            return "Q8_0"
        if kind == "output":
            return mix.output_among_eight or mix.type
    applies = (wider for wider in mix.wider.get(kind, ()) if _LAYER_RULES[wider.where](index, count, layer.attention))
    chosen = next((wider.type for wider in applies), mix.type)
    # It does the same for the values of what it takes for a 70B model, which it knows by its depth.
    if kind == "value" and count == _LAYERS_OF_70B and chosen in ("Q3_K", "Q4_K"):
        return "Q5_K"
    return (kind == "by head" and mix.stacked) or chosen


def _matrix_bytes(type_name: str, inputs: int, outputs: int) -> int:
    if type_name == "FP8":
        return inputs * outputs * _FP8_BYTES[0] // _FP8_BYTES[1]
    blocks = _blocks()
    candidates = (blocks[name] for name in (type_name, _FALLBACKS.get(type_name, "F16"), "F16"))
    elements, block_bytes = next(block for block in candidates if inputs % block[0] == 0)
    return inputs // elements * block_bytes * outputs


def _loose_bytes(mix: Mix) -> int:
    """The size of a parameter that is never quantized: norms, biases, routers and positions."""
    return 4 if mix.file_format == "gguf" else 2


@functools.cache
def _blocks() -> dict[str, tuple[int, int]]:
    return {name: (elements, block_bytes) for name, elements, block_bytes in _core.ggml_types()}
