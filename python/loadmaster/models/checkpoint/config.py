"""The architecture that the `config.json` beside safetensors describes.

A `Model` needs every shape and refuses hybrids. Here the weights are already known, so any family is read.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from loadmaster.errors import InputError
from loadmaster.models.checkpoint.assembly import Architecture
from loadmaster.models.checkpoint.hybrids import layer_mixers, searched_attention, state_bytes
from loadmaster.models.checkpoint.layers import LayerCache, attention_cache, compressed_caches
from loadmaster.models.checkpoint.limits import MAX_CONTEXT
from loadmaster.models.config_layers import read_layers
from loadmaster.models.families import FAMILIES, with_family_defaults
from loadmaster.models.fields import TEXT_SECTIONS, Fields
from loadmaster.models.guess import guess_traits
from loadmaster.models.limits import MAX_EXPERTS, MAX_LAYERS, wrong
from loadmaster.models.patterns import indexer_layers
from loadmaster.models.traits import Traits
from loadmaster.models.vision import MULTIMODAL
from loadmaster.units import masked

_MAX_LAYER_READS = 2**16
"""Bounds the time that a config takes whose layers all differ."""
_UNCOUNTED = {
    "is_encoder_decoder": "it has an encoder, which counts with the decoder's layers, and whose cache is left out",
}
_RATIOS = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


def read_config(config: object, layers_found: int) -> Architecture:
    """`layers_found` in the tensors' names stands in for a number of layers that the config does not state."""
    if not isinstance(config, Mapping):
        raise wrong("the content", config, "a mapping of fields")
    whole = Fields(config)
    text, traits = _language_model(whole)
    count = text.size("num_hidden_layers", max(layers_found, 1), most=MAX_LAYERS)
    heads = _largest(text, "num_attention_heads")
    warnings = list(dict.fromkeys(warning for name, warning in _UNCOUNTED.items() if text.get(name)))
    tied = [section.flag("tie_word_embeddings") for section in (whole, text) if section.has("tie_word_embeddings")]
    fields = {
        "family": masked(whole.text("model_type")),
        "top_k": _largest(text, "num_experts_per_tok", most=MAX_EXPERTS),
        "hidden": text.count("hidden_size"),
        "vocab": text.count("vocab_size"),
        "max_context": min(text.count("max_position_embeddings", most=2**64), MAX_CONTEXT),
        "expanded_kv_elements": heads * (text.count("qk_nope_head_dim") + text.count("v_head_dim")),
    }
    caches = _caches(text, traits, count, warnings)
    return Architecture(
        caches=caches,
        prediction_layers=text.count("num_nextn_predict_layers"),
        experts=_largest(text, "num_experts", most=MAX_EXPERTS),
        tied=any(tied) if tied else None,
        fields=fields,
        warnings=tuple(warnings),
    )


def stated_quantization(config: Mapping[str, Any]) -> str:
    """How the config says that the weights are quantized, such as `fp8` or `awq 4-bit`; empty if it does not."""
    for name, unnamed in (("quantization", "mlx"), ("quantization_config", "")):
        if isinstance(section := config.get(name), Mapping):
            method, bits = section.get("quant_method", unnamed), section.get("bits")
            words = (method if isinstance(method, str) else "", f"{bits}-bit" if isinstance(bits, int) else "")
            return masked(" ".join(filter(None, words))[:60])
    return ""


def _language_model(whole: Fields) -> tuple[Fields, Traits]:
    """Its section, with its family's defaults, and that family's traits."""
    text, family = whole, whole.text("model_type")
    for name in ("thinker_config", *TEXT_SECTIONS):
        if text.has(name):
            text = text.section(name)
            family = text.text("model_type") or family
    family = MULTIMODAL[family].text_family if family in MULTIMODAL else family
    entry = FAMILIES.get(family)
    traits = entry if isinstance(entry, Traits) else Traits()
    if not isinstance(entry, Traits):
        # These also read fields that bear only on the number of parameters, which may be missing or odd.
        with contextlib.suppress(InputError):
            traits = entry(text) if entry else guess_traits(text)[0]
            traits = traits if entry else replace(traits, defaults={})
    return with_family_defaults(text, family, traits, nested=text is not whole), traits


def _largest(text: Fields, name: str, *, most: int = 2**24) -> int:
    """A few configs give a figure for each layer or modality."""
    if isinstance(text.get(name), list):
        text = text.with_values({str(text.spelling(name)): max(text.numbers(name), default=0)})
    return text.count(name, most=most)


def _caches(text: Fields, traits: Traits, count: int, warnings: list[str]) -> tuple[LayerCache, ...]:
    if text.has("sliding_window") and (ratios := _compression_ratios(text, count)):
        sources = text.numbers("kv_source_layer_ids") or text.numbers("kv_source_layers")
        widths = text.size("head_dim"), text.count("index_head_dim")
        return tuple(compressed_caches(ratios, sources, *widths, text.count("sliding_window")))
    mixers, indexers = layer_mixers(text, count), _indexer_elements(text, count)
    state = state_bytes(text) if {"state", "both"}.intersection(mixers) else 0
    if not state and {"state", "both"}.intersection(mixers):
        warnings.append("the state of its recurrent layers is not known, and is left out")
    attention = None
    if {"attention", "both"}.intersection(mixers):
        try:
            attention = _attention_caches(text, traits, count)
        except InputError as error:  # The weights can still be placed.
            warnings.append(f"the cache is left out, because {error}")
    with_own_keys = count - text.count("num_kv_shared_layers", most=count)

    def cache(layer: int) -> LayerCache:
        if mixers[layer] == "state":
            return LayerCache("state", state_bytes=state)
        if mixers[layer] == "none" or attention is None:
            return LayerCache()
        if layer >= with_own_keys:
            return msgspec.structs.replace(attention[layer], key_elements=0, value_elements=0)
        beside = state if mixers[layer] == "both" else 0
        return msgspec.structs.replace(attention[layer], state_bytes=beside, extra_elements=indexers[layer])

    return tuple(map(cache, range(count)))


def _compression_ratios(text: Fields, count: int) -> Sequence[int]:
    """The tokens that each layer pools into one key. Empty for a model without compressed attention."""
    if text.has("compress_rates"):
        rates = text.section("compress_rates").with_defaults(_RATIOS)
        return [rates.count(kind) for kind in text.words("layer_types", layers=count)[:count]]
    return text.numbers("compress_ratios", layers=count)[:count]


def _indexer_elements(text: Fields, count: int) -> list[int]:
    # An engine takes no default for this width. An indexer that pools its keys keeps a gate beside each.
    text = Fields(text.values, text.prefix)
    width = (text.count("index_head_dim") or text.count("indexer_head_dim")) * (1 + text.has("index_kpool"))
    return [width * owns for owns in indexer_layers(text, count)] if width else [0] * count


def _attention_caches(text: Fields, traits: Traits, count: int) -> list[LayerCache]:
    """What each layer would keep if it had attention."""
    if rank := text.count("kv_lora_rank"):
        return [LayerCache("mla", rank + text.count("qk_rope_head_dim"))] * count
    listed = text.words("layer_types")
    stand_ins = {
        "num_hidden_layers": count,
        "hidden_size": text.size("hidden_size", 1 if text.has("head_dim") else None),
        "dense_intermediate_size": 1,
        "layer_types": [listed[layer % len(listed)] for layer in range(count)] if listed else None,
    }
    text, overrides = text.with_values(stand_ins), _overrides(text)

    def read(changes: Mapping[str, Any]) -> list[LayerCache]:
        kinds, order = read_layers(text.with_values(changes), Traits(windows=traits.windows))
        caches = [attention_cache(kind.attention) for kind in kinds]
        return [caches[kind] for kind in order]

    caches = read({})
    distinct = {repr(changes): changes for changes in overrides.values()}
    if len(distinct) * count > _MAX_LAYER_READS:
        raise text.wrong("per_layer_config", f"at most {_MAX_LAYER_READS // count} different sets of fields")
    changed = {key: read(changes) for key, changes in distinct.items()}
    return [changed[repr(overrides[layer])][layer] if layer in overrides else caches[layer] for layer in range(count)]


def _overrides(text: Fields) -> dict[int, Mapping[str, Any]]:
    """The fields in which some layers differ from the rest, as transformers 5 or an architecture search saves them."""
    if groups := [block.count("n_heads_in_group") for block in searched_attention(text)]:
        heads = text.size("num_attention_heads")
        return {layer: {"num_key_value_heads": heads // group} for layer, group in enumerate(groups) if group}
    section = text.section("per_layer_config")
    if not all(key.isdecimal() and len(key) < 10 for key, _ in section.items()):
        raise text.wrong("per_layer_config", "a mapping from the number of a layer to its own fields")
    return {int(key): section.section(key).values for key, _ in section.items()}
