"""A model's shape as the `model_config` of the MindFormers class that can build it."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from loadmaster.errors import InputError
from loadmaster.models import Model
from loadmaster.models.layers import Layer
from loadmaster.training.frameworks.features import filled_window
from loadmaster.training.frameworks.mindformers.export_design import design_config
from loadmaster.training.frameworks.mindformers.parse_model import read_model
from loadmaster.training.frameworks.mindformers.section import Section
from loadmaster.training.frameworks.yaml_config import blank

_ARCHITECTURES = {
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "telechat3": "TeleChat3ForCausalLM",
}


def model_config(model: Model, seq_len: int) -> dict[str, Any]:
    """A legacy class is named by `type`. Raises InputError unless the config reads back as the same layers."""
    layers = [_seen(layer, seq_len) for layer in model.layers]
    lack = next(_lacks(model), None)
    if lack is None:
        # Only a family's code says whether it has these biases, so the count of parameters must tell.
        for qkv_bias in (False, True):
            config = _config(model, layers, qkv_bias)
            config |= design_config(model, class_of(config))
            built = read_model(Section(config), Section({}), model.name, [], legacy="type" in config)
            if (list(built.layers), built.tied, built.parameters) == (layers, model.tied, model.parameters):
                return config
        lack = "its tied embeddings" if model.tied != built.tied else "the norms, biases or mix of its layers"
    raise InputError(f"MindFormers has no model class for {model.name}, because of {lack}: plan it for transformers")


def class_of(config: dict[str, Any]) -> str:
    """The class that a config names."""
    return str(config.get("type") or config["model_type"])


def _seen(layer: Layer, seq_len: int) -> Layer:
    """Without a window that a row never fills."""
    return replace(layer, attention=replace(layer.attention, window=filled_window(layer, seq_len)))


def _lacks(model: Model) -> Iterator[str]:
    if model.vision:
        yield "its vision tower"
    if model.learned_positions:
        yield "its learned positions"
    if not all(layer.gated for layer in model.layer_kinds):
        yield "its MLP without a gate"
    if model.design and model.design.activation not in (None, "silu", "swish"):
        yield f"its {model.design.activation} activation"
    if model.mtp_layers > 1:
        yield f"its {model.mtp_layers} depths of multi-token prediction"


def _config(model: Model, layers: list[Layer], qkv_bias: bool) -> dict[str, Any]:
    attention = layers[0].attention
    sparse = [layer for layer in layers if layer.experts]
    uniform = len(sparse) in (0, len(layers)) and not any(layer.mlp_width for layer in sparse) and not model.mtp_layers
    if attention.latent:
        kind = "deepseek_v3"
    elif attention.qk_norm and uniform:
        kind = "qwen3_moe" if sparse else "qwen3"
    elif uniform and not sparse and (model.tied or _is_llama(model, layers)):
        return _legacy_llama(model, layers[0], qkv_bias)
    else:
        kind = "telechat3"
    # Without a dense layer nothing reads the width, but it must be set.
    width = next((layer.mlp_width for layer in layers if not layer.experts), 4 * model.hidden)
    return {
        "model_type": kind,
        "architectures": [_ARCHITECTURES[kind]],
        "num_hidden_layers": len(layers),
        "hidden_size": model.hidden,
        "intermediate_size": width,
        "vocab_size": model.vocab,
        "tie_word_embeddings": model.tied,
        **_attention(layers, qkv_bias),
        **_experts(kind, layers),
        **_prediction(kind, model.mtp_layers),
        "add_bias_linear": False,
    }


def _is_llama(model: Model, layers: list[Layer]) -> bool:
    attention = layers[0].attention
    windows = any(layer.attention.window for layer in layers)
    return attention.heads * attention.head_dim == model.hidden and not windows and not model.dropout


def _prediction(kind: str, depth: int) -> dict[str, Any]:
    weight = {"mtp_loss_scaling_factor": blank("the weight of the multi-token-prediction loss")} if depth else {}
    if kind == "deepseek_v3":
        return {"num_nextn_predict_layers": depth, **weight}
    return {"mtp_num_layers": depth, **weight} if depth else {}


def _legacy_llama(model: Model, layer: Layer, qkv_bias: bool) -> dict[str, Any]:
    """MindFormers has no mcore Llama."""
    return {
        "type": "LlamaConfig",
        "num_layers": len(model.layer_order),
        "hidden_size": model.hidden,
        "intermediate_size": layer.mlp_width,
        "vocab_size": model.vocab,
        "tie_word_embeddings": model.tied,
        "num_heads": layer.attention.heads,
        "n_kv_heads": layer.attention.kv_heads,
        "qkv_has_bias": qkv_bias,
        "qkv_concat": True,
    }


def _attention(layers: list[Layer], qkv_bias: bool) -> dict[str, Any]:
    attention = layers[0].attention
    config: dict[str, Any] = {"num_attention_heads": attention.heads, "num_key_value_heads": attention.kv_heads}
    if latent := attention.latent:
        config |= {
            "multi_latent_attention": True,
            "q_lora_rank": latent.q_rank or None,
            "kv_lora_rank": latent.kv_rank,
            "qk_nope_head_dim": attention.head_dim - latent.rope_dim,
            "qk_rope_head_dim": latent.rope_dim,
            "v_head_dim": attention.value_dim,
            "mla_qkv_concat": False,
        }
    else:
        config["head_dim"] = attention.head_dim
    config |= {"qk_layernorm": attention.qk_norm or bool(latent), "attention_bias": qkv_bias}
    if windows := [layer.attention.window for layer in layers if layer.attention.window]:
        config["window_size"] = [windows[0] - 1, 0]
        if len(windows) < len(layers):
            config["window_attn_skip_freq"] = [int(bool(layer.attention.window)) for layer in layers]
    return config


def _experts(kind: str, layers: list[Layer]) -> dict[str, Any]:
    pattern = [int(layer.experts is not None) for layer in layers]
    first = pattern.index(1) if any(pattern) else 0
    if (experts := layers[first].experts) is None:
        return {"n_routed_experts": None, "n_shared_experts": 0} if kind == "deepseek_v3" else {}
    shared, rest = divmod(layers[first].mlp_width, experts.width)
    # A class refuses two names for one setting, so each gets the names that it has defaults under.
    count, top_k, width, shared_count = {
        "qwen3_moe": ("num_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_num"),
        "deepseek_v3": ("n_routed_experts", "num_experts_per_tok", "moe_intermediate_size", "n_shared_experts"),
        "telechat3": ("num_moe_experts", "moe_router_topk", "moe_ffn_hidden_size", "shared_expert_num"),
    }[kind]
    config: dict[str, Any] = {count: experts.count, top_k: experts.top_k, width: experts.width}
    if kind != "qwen3_moe":
        config[shared_count] = 0 if rest else shared
        config |= {"moe_shared_expert_intermediate_size": layers[first].mlp_width} if rest else {}
        config |= {"first_k_dense_replace": first if all(pattern[first:]) else 0}
        config |= {} if all(pattern[first:]) else {"moe_layer_freq": pattern}
    if experts.top_k == 1:
        config["moe_router_pre_softmax"] = True
    return config
