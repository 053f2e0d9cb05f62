"""Finds the builder in torchtitan, and its arguments, that give exactly a model's layers."""

from collections.abc import Callable
from math import log
from typing import NamedTuple

from msgspec.structs import replace

from loadmaster.errors import InputError
from loadmaster.models import Model
from loadmaster.models.layers import Attention, Experts, Latent, Layer
from loadmaster.training.frameworks.torchtitan import DEEPSEEK_FAMILIES, flavours
from loadmaster.training.frameworks.torchtitan.flavours import Builder, Flavour, Sizes


class Match(NamedTuple):
    """How to build a model."""

    builder: Builder
    sizes: Sizes
    flavour: Flavour
    """The model itself if `exact`, or else the nearest, which lends it all that is not a size."""
    exact: bool


class _Built(NamedTuple):
    """A builder's arguments, read from a model, and the layers that it makes of them."""

    builder: Builder
    sizes: Sizes
    layers: list[Layer]


def match(model: Model) -> Match:
    """Raises InputError unless torchtitan can build this very model."""
    instead = "plan for megatron, transformers or deepspeed"
    if model.family not in _BY_FAMILY:
        raise InputError(
            f"{model.name} is a {model.family}, and an export for torchtitan needs one of {', '.join(_BY_FAMILY)}: "
            + instead
        )
    builder, sizes, layers = _BY_FAMILY[model.family](model)
    alike = [flavour for flavour in builder.flavours if flavour.tied == model.tied]
    differences = {
        "tied embeddings": not alike,
        "attention": [layer.attention for layer in layers] != [layer.attention for layer in model.layers],
        "MLPs, experts or biases": layers != list(model.layers) or model.other_parameters != model.hidden,
        "vision tower": model.vision,
        "learned positions": model.learned_positions,
    }
    if difference := next((name for name, differs in differences.items() if differs), None):
        raise InputError(f"torchtitan's {builder.package} cannot have the {difference} of {model.name}: {instead}")

    def distance(flavour: Flavour) -> float:
        return sum(abs(log((size + 1) / (flavour.sizes[name] + 1))) for name, size in sizes.items())

    nearest = min(alike, key=distance)
    return Match(builder, sizes, nearest, exact=(nearest.vocab, nearest.sizes) == (model.vocab, sizes))


def _llama(model: Model) -> _Built:
    first, depth = model.layers[0], len(model.layers)
    heads, kv_heads = first.attention.heads, first.attention.kv_heads
    sizes = {"n_layers": depth, "dim": model.hidden, "n_heads": heads, "n_kv_heads": kv_heads}
    attention = Attention(heads, kv_heads, model.hidden // heads, model.hidden // heads)
    layer = Layer(attention, first.mlp_width, gated=True, vector_parameters=2 * model.hidden)
    return _Built(flavours.LLAMA, sizes | {"hidden_dim": first.mlp_width}, [layer] * depth)


def _qwen(model: Model) -> _Built:
    last, depth = model.layers[-1], len(model.layers)
    heads, kv_heads, width = last.attention.heads, last.attention.kv_heads, last.attention.head_dim
    sizes = {"n_layers": depth, "dim": model.hidden, "n_heads": heads, "n_kv_heads": kv_heads, "head_dim": width}
    attention = Attention(heads, kv_heads, width, width, qk_norm=True)
    layer = Layer(attention, last.mlp_width, gated=True, vector_parameters=2 * (model.hidden + width))
    if not (experts := last.experts):
        return _Built(flavours.QWEN, sizes | {"hidden_dim": last.mlp_width}, [layer] * depth)
    sizes |= {"moe_hidden_dim": experts.width, "num_experts": experts.count, "top_k": experts.top_k}
    layer = replace(layer, mlp_width=0, experts=replace(experts, bias=False))
    return _Built(flavours.QWEN_EXPERTS, sizes, [layer] * depth)


def _deepseek(model: Model) -> _Built:
    first, last, depth = model.layers[0], model.layers[-1], len(model.layers)
    heads, width, value_width = last.attention.heads, last.attention.head_dim, last.attention.value_dim
    latent, experts = last.attention.latent or Latent(0, 1, 0), last.experts or Experts(1, 1, 1)
    dense_layers, shared = sum(not layer.experts for layer in model.layers), max(1, last.mlp_width // experts.width)
    sizes = {
        "n_layers": depth,
        "n_dense_layers": dense_layers,
        "dim": model.hidden,
        "n_heads": heads,
        "q_lora_rank": latent.q_rank,
        "kv_lora_rank": latent.kv_rank,
        "qk_nope_head_dim": width - latent.rope_dim,
        "qk_rope_head_dim": latent.rope_dim,
        "v_head_dim": value_width,
        "dense_hidden_dim": first.mlp_width,
        "moe_hidden_dim": experts.width,
        "num_experts": experts.count,
        "num_shared_experts": shared,
        "router_top_k": experts.top_k,
    }
    attention = Attention(heads, heads, width, value_width, latent=latent)
    vectors = 2 * model.hidden + latent.q_rank + latent.kv_rank
    dense = Layer(attention, first.mlp_width, gated=True, vector_parameters=vectors)
    sparse = replace(dense, mlp_width=shared * experts.width, experts=replace(experts, bias=False))
    return _Built(flavours.DEEPSEEK, sizes, [dense] * dense_layers + [sparse] * (depth - dense_layers))


def _gpt_oss(model: Model) -> _Built:
    experts, depth = model.layers[0].experts or Experts(1, 1, 1), len(model.layers)
    sizes = {"n_layers": depth, "dim": model.hidden, "hidden_dim": experts.width}
    sizes |= {"num_experts": experts.count, "top_k": experts.top_k}
    # Its builder has one shape of attention.
    heads, kv_heads, width, window = 64, 8, 64, 128
    norms, biases, sinks = 2 * model.hidden, (heads + 2 * kv_heads) * width + model.hidden + experts.count, heads
    layers = [
        Layer(
            Attention(heads, kv_heads, width, width, window=None if index % 2 else window),
            mlp_width=0,
            gated=True,
            experts=replace(experts, bias=True),
            vector_parameters=norms + biases + sinks,
        )
        for index in range(depth)
    ]
    return _Built(flavours.GPT_OSS, sizes, layers)


_BY_FAMILY: dict[str, Callable[[Model], _Built]] = {
    **dict.fromkeys(("llama", "mistral"), _llama),
    **dict.fromkeys(("qwen3", "qwen3_moe"), _qwen),
    **dict.fromkeys(DEEPSEEK_FAMILIES, _deepseek),
    "gpt_oss": _gpt_oss,
}
