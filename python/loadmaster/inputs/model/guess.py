"""The traits of an unknown family, guessed from its config."""

from loadmaster.inputs.model import patterns
from loadmaster.inputs.model.fields import Fields
from loadmaster.inputs.model.traits import Traits

# Fields that change the count in ways that no trait expresses.
_UNREAD = ("attention_k_eq_v", "num_attention_heads_per_layer", "per_layer_config", "sparse_attention_config")


def guess_traits(fields: Fields) -> tuple[Traits, str]:
    """The likeliest traits, and the guesses that matter to the count in words."""
    names = {name.casefold() for name, _ in fields.items()}
    rms_norms = any(name.startswith("rms") for name in names)
    positions_in_attention = any(word in name for name in names for word in ("rope", "rotary", "alibi"))
    recent = rms_norms or positions_in_attention or fields.has("num_key_value_heads")
    activation = fields.text("hidden_act").casefold()
    gated = _is_gated(activation, rms_norms) if activation else recent
    # Layer norms, biases everywhere and a plain MLP came and went together.
    classic = not gated and not rms_norms
    learned_positions = classic and not positions_in_attention and fields.has("max_position_embeddings")
    tied = _is_tied(fields, classic)

    def first_flag(*candidates: str, unset: bool) -> bool:
        return next((value for name in candidates if isinstance(value := fields.get(name), bool)), unset)

    bias = first_flag("use_bias", "bias", "add_bias_linear", "enable_bias", unset=classic)
    attention_bias = first_flag("attention_bias", unset=bias)
    latent = fields.has("kv_lora_rank")
    traits = Traits(
        defaults={"tie_word_embeddings": tied},
        derived={"num_key_value_heads": 1} if first_flag("multi_query", unset=False) else {},
        gated=gated,
        mlp_ratio=4 if classic else None,
        mlp_bias=first_flag("mlp_bias", unset=bias),
        latent=latent,
        indexer=latent and all(map(fields.has, ("q_lora_rank", "index_n_heads", "index_head_dim"))),
        qkv_bias=first_flag("qkv_bias", "use_qkv_bias", "add_qkv_bias", unset=attention_bias),
        output_bias=first_flag("attention_out_bias", unset=attention_bias),
        output_gate=first_flag("attn_output_gate", "attention_output_gate", "use_attention_gate", unset=False),
        windows=patterns.late_windows if fields.has("max_window_layers") else patterns.periodic_windows,
        norm_vectors=2 if classic else 1,
        qk_norm=first_flag("use_qk_norm", "qk_norm", "qk_layernorm", unset=False),
        experts=fields.count("num_experts") > 1 and first_flag("is_moe", "use_moe", "enable_moe_block", unset=True),
        reserved_positions=0 if learned_positions else None,
    )
    guesses = ["a gated MLP" if gated else "an MLP without a gate"]
    if not fields.has("tie_word_embeddings"):
        guesses.append("tied embeddings" if tied else "untied embeddings")
    if learned_positions:
        guesses.append("learned positions")
    guesses.append("the usual norms and biases")
    unread = [name for name in _UNREAD if fields.get(name)]
    return traits, f"assuming {', '.join(guesses)}" + (f", and ignoring {', '.join(unread)}" if unread else "")


def _is_gated(activation: str, rms_norms: bool) -> bool:
    if "glu" in activation or activation in ("silu", "swish"):
        return True
    # GELU is gated in Gemma's descendants, which have RMS norms, and not in GPT's.
    return "gelu" in activation and rms_norms


def _is_tied(fields: Fields, classic: bool) -> bool:
    # Before version 5, transformers tied by default and left the field out of a config that kept the default.
    version = fields.text("transformers_version")
    return version.startswith(("2.", "3.", "4.")) if version else classic
