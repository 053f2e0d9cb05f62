"""A model's norms, positions and router, under the names that each MindFormers class gives them."""

from collections.abc import Iterator
from typing import Any

from loadmaster.models import Model
from loadmaster.models.design import Design, Rotary, Router
from loadmaster.training.frameworks.features import has_experts

_STRETCHES = {"LlamaConfig": "llama3", "deepseek_v3": "yarn"}
"""The scaling of rotary positions that a class has."""


def design_config(model: Model, kind: str) -> dict[str, Any]:
    """What the model's own config leaves open keeps the class's default."""
    design = model.design or Design()
    rotary = design.rotary or Rotary()
    config: dict[str, Any] = {"rms_norm_eps": design.norm_eps}
    if kind == "LlamaConfig":
        config["theta"] = rotary.base
    else:
        config |= {"rope_theta": rotary.base, "hidden_dropout": design.hidden_dropout}
        config |= {"attention_dropout": design.attention_dropout}
    if _stretches(rotary, kind):
        config |= _scaling(rotary)
        if kind == "LlamaConfig":
            # It must be above the original length, however short the rows are.
            config["max_position_embedding"] = max(design.max_positions or 0, (rotary.original_positions or 0) + 1)
    if has_experts(model):
        config |= _router(design.router or Router(), kind)
    return _known(config)


def design_departures(model: Model, kind: str) -> Iterator[str]:
    """What the class cannot compute as the model does."""
    if model.design is None:
        yield "the model is known only by its shape, so its norms, positions and router are MindFormers' defaults"
        return
    rotary = model.design.rotary or Rotary()
    if rotary.scaling and not _stretches(rotary, kind):
        yield f"{kind} runs without the model's {rotary.scaling} scaling of rotary positions"
    if rotary.share != 1:
        yield f"{kind} rotates the whole of each head, and the model only {rotary.share:g} of it"
    if model.dropout and kind == "LlamaConfig":
        yield f"{kind} has no dropout"


def _stretches(rotary: Rotary, kind: str) -> bool:
    is_whole = bool(rotary.factor and rotary.original_positions and rotary.scaling)
    return is_whole and rotary.scaling == _STRETCHES.get(kind)


def _scaling(rotary: Rotary) -> dict[str, Any]:
    stretch = {"factor": rotary.factor, "original_max_position_embeddings": rotary.original_positions}
    if rotary.scaling == "llama3":
        # Every Llama 3 has these two bounds.
        return {
            "extend_method": "LLAMA3",
            "scaling_factor": stretch | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
        }
    blend = {name: getattr(rotary, name) for name in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")}
    return {"rope_scaling": {"type": "yarn", **stretch, **_known(blend)}}


def _router(router: Router, kind: str) -> dict[str, Any]:
    scale = "moe_router_topk_scaling_factor" if kind == "telechat3" else "routed_scaling_factor"
    groups = ("n_group", "topk_group") if kind == "deepseek_v3" else ("moe_router_num_groups", "moe_router_group_topk")
    return {
        "moe_router_score_function": router.score,
        "moe_router_enable_expert_bias": router.balancing_bias,
        "norm_topk_prob": router.normalized,
        scale: router.scale,
        **dict(zip(groups, (router.groups, router.top_groups) if router.groups > 1 else (0, 0), strict=True)),
        "use_shared_expert_gating": router.shared_gate or None,
    }


def _known(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}
