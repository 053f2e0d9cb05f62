"""Architectures that cannot be priced as a stack of attention and MLP layers."""

import re

from loadmaster.errors import InputError
from loadmaster.models.fields import Fields
from loadmaster.models.patterns import FULL_LAYER_TYPES, WINDOWED_LAYER_TYPES

_ENCODER_ONLY = "is an encoder-only model"
_ENCODER_DECODER = "is an encoder-decoder model"
_RECURRENT = "has state-space or recurrent layers"

_BY_FAMILY = {
    r"mamba|rwkv|xlstm|retnet|hyena": _RECURRENT,
    r"bert(?!.*decoder)|^(electra|mpnet|esm|xlm|xlnet|longformer|funnel)$": _ENCODER_ONLY,
    r"^jetmoe$": "has a mixture of attention experts",
}

# Marks that hold for any family: the name of a field that is set, and what it gives away.
_BY_FIELD = {
    r"is_encoder_decoder|encoder_layers|num_decoder_layers": _ENCODER_DECODER,
    r"add_cross_attention|cross_attention_layers": "has cross-attention layers",
    r"block_configs": "has layers whose shapes were searched one by one",
}

# Known families are exempt from these: some have attention-only members that still carry the fields.
_BY_FIELD_IF_UNKNOWN = {
    r"linear_(attn|attention|conv|key|num|head)_.*|attn_type_list|layer_group_size": "has linear-attention layers",
    r".*mamba.*|ssm_.*|state_size|lru_width|hybrid_override_pattern": _RECURRENT,
    r"conv_L_cache|conv_kernel(_size)?": "has convolution layers",
    r"compress_ratios|compress_rates|o_lora_rank": "has compressed attention",
    r"hc_mult|hc_count": "has several residual streams",
    r"hidden_size_per_layer_input": "has an embedding table for each layer",
    r"num_kv_shared_layers": "has layers that share keys and values",
    r"zero_expert_num": "has experts that compute nothing",
    r"n_recurrent_loops|H_cycles|total_ut_steps|num_loops": "runs its layers in a loop",
    r"type_vocab_size": _ENCODER_ONLY,
}


def refuse_unpriceable(family: str, fields: Fields, *, known: bool) -> None:
    """Raises InputError, naming the family and the reason, unless this is a decoder-only transformer."""
    if reason := _reason(family, fields, known):
        subject = repr(family) if family else "this model"
        raise InputError(f"{subject} {reason}; loadmaster prices decoder-only transformers with softmax attention")


def _reason(family: str, fields: Fields, known: bool) -> str | None:
    for pattern, reason in _BY_FAMILY.items():
        if re.search(pattern, family):
            return reason
    marks = _BY_FIELD if known else _BY_FIELD | _BY_FIELD_IF_UNKNOWN
    for pattern, reason in marks.items():
        matches = re.compile(pattern).fullmatch
        if found := [name for name, value in fields.items() if matches(name) and value]:
            return f"{reason} ({fields.prefix}{found[0]})"
    if strange := sorted(set(fields.words("layer_types")) - FULL_LAYER_TYPES - WINDOWED_LAYER_TYPES):
        return f"has layers of type {strange[0]!r}"
    if any(name.endswith("ForMaskedLM") for name in fields.words("architectures")):
        return _ENCODER_ONLY
    return None
