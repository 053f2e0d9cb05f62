"""Reads a model's design from its config.

No estimate depends on these fields, so one that cannot be read is left open and does not stop a plan.
"""

from collections.abc import Mapping
from numbers import Real

from loadmaster.models.design import Design, Rotary, Router
from loadmaster.models.fields import Fields, as_number
from loadmaster.models.traits import Traits, is_on

_LARGEST = 1e15
_EPSILONS = ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps", "norm_epsilon", "norm_eps")
_HIDDEN_DROPOUTS = ("resid_pdrop", "hidden_dropout", "residual_dropout", "hidden_dropout_prob", "dropout")


def read_design(fields: Fields, traits: Traits) -> Design:
    """The design of the language model that `fields` describes."""
    return Design(
        norm="rms" if traits.norm_vectors == 1 else "layer",
        norm_eps=_number(fields, *_EPSILONS),
        activation=_word(fields, "hidden_act"),
        activation_limit=_number(fields, "swiglu_limit"),
        qkv_bias=is_on(traits.qkv_bias, fields),
        output_bias=is_on(traits.output_bias, fields),
        mlp_bias=is_on(traits.mlp_bias, fields),
        sinks=traits.sinks,
        attention_dropout=_number(fields, "attention_dropout", "attn_pdrop") or 0.0,
        hidden_dropout=_number(fields, *_HIDDEN_DROPOUTS) or 0.0,
        max_positions=_whole(fields, "max_position_embeddings"),
        rotary=_rotary(fields) if traits.reserved_positions is None else None,
        router=_router(fields, traits) if traits.experts else None,
    )


def _rotary(fields: Fields) -> Rotary:
    # From version 5, transformers keeps the base and the scaling together.
    sections = (fields.get(name) for name in ("rope_scaling", "rope_parameters"))
    rope = Fields(next((section for section in sections if isinstance(section, Mapping)), {}))
    if isinstance(of_full_layers := rope.get("full_attention"), Mapping):
        rope = Fields(of_full_layers)
    shares = ("partial_rotary_factor", "rotary_pct")
    scaling = _word(rope, "rope_type") or _word(rope, "type")
    return Rotary(
        base=_number(rope, "rope_theta") or _number(fields, "rope_theta", "rotary_emb_base"),
        share=_number(rope, *shares) or _number(fields, *shares) or 1.0,
        scaling=None if scaling == "default" else scaling,
        factor=_number(rope, "factor"),
        original_positions=_whole(rope, "original_max_position_embeddings"),
        beta_fast=_number(rope, "beta_fast"),
        beta_slow=_number(rope, "beta_slow"),
        mscale=_number(rope, "mscale"),
        mscale_all_dim=_number(rope, "mscale_all_dim"),
        truncate=rope.get("truncate") is not False,
    )


def _router(fields: Fields, traits: Traits) -> Router:
    score, method = _word(fields, "scoring_func") or "softmax", _word(fields, "topk_method")
    groups = 1 if method == "greedy" else _whole(fields, "n_group") or 1
    return Router(
        score=score,
        normalized=fields.get("norm_topk_prob") is not False,
        scale=_number(fields, "routed_scaling_factor") or 1.0,
        groups=groups,
        top_groups=min(_whole(fields, "topk_group") or groups, groups),
        balancing_bias=method == "noaux_tc",
        shared_gate=traits.shared_expert_gate,
    )


def _number(fields: Fields, *names: str) -> float | None:
    for value in (as_number(fields.get(name)) for name in names):
        if isinstance(value, Real) and not isinstance(value, bool) and not value < 0 and value <= _LARGEST:
            return float(value)
    return None


def _whole(fields: Fields, name: str) -> int | None:
    return int(_number(fields, name) or 0) or None


def _word(fields: Fields, name: str) -> str | None:
    value = fields.get(name)
    word = value.strip().lower() if isinstance(value, str) else ""
    return word if word.isascii() and word.isidentifier() else None
