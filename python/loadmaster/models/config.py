"""From a Hugging Face config to the fields of a model."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from loadmaster.errors import InputError
from loadmaster.models.design import read_design
from loadmaster.models.families import FAMILIES, traits_of, with_family_defaults
from loadmaster.models.fields import TEXT_SECTIONS, Fields
from loadmaster.models.guess import guess_traits, refuse_unread_sizes, refuse_unsupported
from loadmaster.models.layers import (
    MAX_EXPERTS,
    MAX_HIDDEN,
    MAX_LAYERS,
    MAX_MTP_LAYERS,
    MAX_STREAMS,
    Attention,
    Experts,
    Layer,
    VisionTower,
    mlp_biases,
)
from loadmaster.models.mixers import (
    Part,
    attention_vectors,
    in_known_keys,
    indexed_layers,
    layer_parts,
    read_attentions,
    read_recurrent,
)
from loadmaster.models.traits import Traits, expert_layers, is_on
from loadmaster.models.vision import MULTIMODAL, audio_parameters, guess_tower
from loadmaster.units import masked, shown

# Classification and summary heads have dropouts of their own, which language modelling never runs.
_DROPOUT = re.compile(r"(?!classifier|summary).*(dropout|dropout_prob|dropout_rate|pdrop)")


def read_config(config: Fields) -> tuple[dict[str, Any], list[str]]:
    """Every field of a `Model` but its name, and what had to be guessed or left out."""
    caveats: list[str] = []
    family = config.text("model_type")
    text, traits = _language_model(config, family, caveats)
    hidden, vocab = text.size("hidden_size", most=MAX_HIDDEN), text.size("vocab_size")
    audio = audio_parameters(config, hidden)
    guessed = bool(caveats) or (config.has("vision_config") and family not in MULTIMODAL)
    guessed |= config.has("audio_config") and not audio
    layer_kinds, layer_order = read_layers(text, traits)
    reserved = traits.reserved_positions
    own_inputs = len(layer_order) * text.count("hidden_size_per_layer_input")
    vision = _vision_tower(config, family, hidden, caveats)
    if vision and audio:
        vision = replace(vision, other_parameters=vision.other_parameters + audio)
    elif config.has("audio_config"):
        caveats.append("its audio encoder is left out")
    design = read_design(text, traits)
    if design.activation is None and isinstance(written := text.get("hidden_act"), str):
        caveats.append(f"its activation is {shown(written)}, which is no name that an export can state")
    shape = {
        "family": family or "unknown",
        "hidden": hidden,
        "vocab": vocab,
        "tied": _is_tied(config, text, family),
        "layer_kinds": layer_kinds,
        "layer_order": layer_order,
        "learned_positions": 0 if reserved is None else text.size("max_position_embeddings") + reserved,
        "dropout": any(text.number(name, most=1) for name, _ in text.items() if _DROPOUT.fullmatch(name)),
        "other_parameters": outer_parameters(text, traits, hidden, vocab),
        "mtp_layers": text.count("num_nextn_predict_layers", most=MAX_MTP_LAYERS),
        "vision": vision,
        "design": design,
        "guessed": guessed,
        "lookup_parameters": own_inputs and own_inputs * text.size("vocab_size_per_layer_input", vocab),
        "mtp_block": mtp_block(text, traits),
        "audio_parameters": audio,
        "encoder": traits.encoder,
        "quantization": _quantization(config) or _quantization(text),
    }
    return shape, caveats


def _quantization(config: Fields) -> str:
    """By the name that `estimate_inference` has for it, or else by the config's own."""
    if not isinstance(section := config.get("quantization_config"), Mapping):
        return ""
    names = (section.get("quant_algo"), section.get("quant_method"), "unknown")
    method = next(name for name in names if isinstance(name, str) and name).lower()
    kind: object = "int"
    bits, group = section.get("bits"), None
    with contextlib.suppress(AttributeError, LookupError, StopIteration, TypeError):  # As compressed-tensors has it.
        weights = next(iter(section["config_groups"].values()))["weights"]
        bits, kind, group = weights["num_bits"], weights["type"], weights.get("group_size")
    experts = config.get("expert_dtype")
    bits, kind, group, experts = (one if isinstance(one, int | str) else None for one in (bits, kind, group, experts))
    if method == "mxfp4" or experts == "fp4" or (bits, kind, group) == (4, "float", 32):
        return "mxfp4"
    if "fp4" in method or (bits, kind) == (4, "float"):
        return "nvfp4"
    if "fp8" in method or (bits, kind) == (8, "float"):
        return "fp8"
    return "int4" if bits == 4 else masked(method[:60])


def find_language_model(config: Fields) -> tuple[Fields, str]:
    """The section that describes the language model, and its family."""
    text, family = config, config.text("model_type")
    for name in ("thinker_config", *TEXT_SECTIONS):
        if text.has(name):
            text = text.section(name)
            family = text.text("model_type") or family
    return in_known_keys(text), MULTIMODAL[family].text_family if family in MULTIMODAL else family


def _language_model(config: Fields, family: str, caveats: list[str]) -> tuple[Fields, Traits]:
    """That section with its family's defaults, and that family's traits."""
    text, text_family = find_language_model(config)
    is_known = text_family in FAMILIES
    if text.prefix:
        refuse_unsupported(family, config, Traits())
    if is_known:
        traits = traits_of(text_family, text)
        refuse_unsupported(family, text, traits)
        if family and family != text_family and family not in MULTIMODAL:
            caveats.append(f"the family {family!r} is unknown, but its language model is a {text_family!r}")
    else:
        refuse_unsupported(family, text, None)
        traits, guesses = guess_traits(text)
        refuse_unread_sizes(family, text, traits)
        unknown = f"the family {text_family!r} is unknown" if text_family else "model_type is missing"
        caveats.append(f"{unknown}, so the model is read by its fields, {guesses}")
    return with_family_defaults(text, text_family, traits, nested=bool(text.prefix)), traits


def _is_tied(config: Fields, text: Fields, family: str) -> bool:
    inner = text.flag("tie_word_embeddings")
    if (multimodal := MULTIMODAL.get(family)) is None:
        return config.flag("tie_word_embeddings", inner) if text.prefix else inner
    outer = config.with_defaults({"tie_word_embeddings": multimodal.tied}).flag("tie_word_embeddings")
    return {"outer": outer, "text": inner, "either": outer or inner}[multimodal.ties]


def _vision_tower(config: Fields, family: str, text_hidden: int, caveats: list[str]) -> VisionTower | None:
    multimodal = MULTIMODAL.get(family)
    if not config.has("vision_config"):
        if multimodal:
            caveats.append("vision_config is missing, so only the language model is counted")
        return None
    vision = config.section("vision_config")
    if multimodal:
        return multimodal.tower(config, vision, text_hidden)
    try:
        tower = guess_tower(vision, text_hidden)
    except InputError as error:
        caveats.append(f"its vision tower is left out, because {error}")
        return None
    caveats.append("its vision tower is read as a plain vision transformer with a two-layer projector")
    return tower


def read_layers(fields: Fields, traits: Traits) -> tuple[tuple[Layer, ...], tuple[int, ...]]:
    """The distinct layers, and for each layer in order its index among them."""
    count = fields.size("num_hidden_layers", most=MAX_LAYERS)
    parts: list[Part] = layer_parts(fields, count) if traits.hybrid else ["attention"] * count
    if traits.hybrid:  # Only in a checkpoint does a short list repeat.
        fields.words("layer_types", layers=count)
    attends = [part in ("attention", "both") for part in parts]
    attentions = read_attentions(fields, traits, count) if any(attends) else []
    indexed = indexed_layers(fields, traits, count)
    sparse = expert_layers(fields, count) if traits.experts else [False] * count
    variants = [
        (part, attentions[at] if attends[at] else None, attends[at] and indexed[at], sparse[at])
        for at, part in enumerate(parts)
    ]
    kind_of = {variant: kind for kind, variant in enumerate(dict.fromkeys(variants))}
    kinds = tuple(_layer(fields, traits, *variant) for variant in kind_of)
    return kinds, tuple(kind_of[variant] for variant in variants)


def mtp_block(fields: Fields, traits: Traits) -> tuple[Layer, ...]:
    """The layers of one depth of multi-token prediction, where the config describes them."""
    count = fields.size("num_hidden_layers")
    if not fields.count("num_nextn_predict_layers"):
        return ()
    if traits.one_part:
        names = fields.words("mtp_layers_block_type") or fields.text("mtp_hybrid_override_pattern") or "*E"
        changes = {"layer_types": list(names), "num_hidden_layers": len(names)}
    elif traits.compressed:
        ratios = fields.numbers("compress_ratios")[count:] or [0]
        changes = {"compress_ratios": ratios, "compress_rates": None, "layer_types": None, "num_hidden_layers": 1}
    else:
        return ()
    kinds, order = read_layers(fields.with_values(changes), traits)
    return tuple(kinds[kind] for kind in order)


def _layer(
    fields: Fields, traits: Traits, part: Part, attention: Attention | None, is_indexed: bool, is_sparse: bool
) -> Layer:
    hidden = fields.size("hidden_size", most=MAX_HIDDEN)
    experts = _experts(fields, traits) if (part == "experts" if traits.one_part else is_sparse) else None
    has_mlp = part == "mlp" or not traits.one_part
    width = _shared_width(fields, experts) if experts else _dense_width(fields, traits, hidden) if has_mlp else 0
    if attention and attention.key_values == "shared" and fields.flag("use_double_wide_mlp"):
        width *= 2
    mixer = read_recurrent(fields) if part in ("recurrent", "both") else None
    if mixer is None and part in ("recurrent", "both"):
        raise InputError("it has recurrent layers, but not the keys of any kind that is known")
    indexer = (fields.size("index_head_dim"), fields.size("index_n_heads")) if is_indexed else (0, 0)
    streams, input_width = _streams(fields), fields.count("hidden_size_per_layer_input", most=MAX_HIDDEN)

    norms = 1 if traits.one_part else traits.norms + bool(input_width)
    vectors = norms * traits.norm_vectors * hidden + traits.extra_vectors + (mixer.vectors if mixer else 0)
    if attention:
        vectors += attention_vectors(fields, traits, attention, indexer[0])
    if is_on(traits.mlp_bias, fields):
        vectors += mlp_biases(hidden, width, traits.gated) if width else 0
        vectors += hidden + experts.latent_width if experts and experts.latent_width else 0
    if experts:
        vectors += traits.router_bias * experts.count + traits.shared_expert_gate * hidden
    if streams:  # Each block has a bias for every weight that mixes them, and three scales.
        vectors += 2 * ((2 + streams) * streams + 3)
    shape = mixer.shape if mixer else None
    return Layer(attention, width, traits.gated, experts, norms, vectors, *indexer, shape, streams, input_width)


def _streams(fields: Fields) -> int | None:
    return fields.count("hc_mult", most=MAX_STREAMS) or None


def outer_parameters(fields: Fields, traits: Traits, hidden: int, vocab: int) -> int:
    """All outside the layers but the embeddings and the head's matrix."""
    vectors = traits.outer_norms * traits.norm_vectors * hidden + is_on(traits.head_bias, fields) * vocab
    if streams := _streams(fields):  # They are weighed into one before the head.
        vectors += streams * (streams * hidden + 1) + 1
    return vectors + fields.count("hidden_size_per_layer_input") + traits.outer_parameters


def _dense_width(fields: Fields, traits: Traits, hidden: int) -> int:
    if fields.has("dense_intermediate_size"):
        return fields.size("dense_intermediate_size")
    width = fields.size("intermediate_size", traits.mlp_ratio and traits.mlp_ratio * hidden)
    if not fields.flag("block_auto_adjust_ff_dim"):
        return width
    if not fields.has("block_ffn_dim_multiplier"):
        return 2 * width // 3
    width = int(fields.number("block_ffn_dim_multiplier", most=64) * (2 * width // 3))
    return width + -width % fields.size("block_multiple_of", 256)


def _experts(fields: Fields, traits: Traits) -> Experts:
    count = fields.size("num_experts", most=MAX_EXPERTS)
    own_width = traits.own_expert_width or fields.has("moe_intermediate_size")
    width = fields.size("moe_intermediate_size" if own_width else "intermediate_size")
    latent_width = fields.count("moe_latent_size", most=MAX_HIDDEN) or None
    return Experts(count, fields.size("num_experts_per_tok", most=count), width, traits.expert_bias, latent_width)


def _shared_width(fields: Fields, experts: Experts) -> int:
    if fields.has("shared_expert_intermediate_size"):
        return fields.count("shared_expert_intermediate_size")
    if fields.flag("enable_moe_block"):
        # The experts run beside the dense MLP, not in its place.
        return fields.size("intermediate_size")
    return fields.count("num_shared_experts") * experts.width
