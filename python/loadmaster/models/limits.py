"""What every model must satisfy, so that Rust can neither overflow, divide by zero nor index out of range."""

from typing import Any

from loadmaster.errors import InputError
from loadmaster.models.design import Design
from loadmaster.models.layers import Attention, Experts, Latent, Layer, VisionTower
from loadmaster.units import shown

# With these limits a layer has fewer than 2**49 parameters, so a model's count stays below 2**63 and is
# safe to compute. That count is then held to MAX_PARAMETERS, which leaves room to multiply it by bytes.
MAX_LAYERS = 4096
MAX_HIDDEN = 2**20
MAX_WIDTH = 2**24
MAX_EXPERTS = 2**16
MAX_TOTAL_EXPERT_WIDTH = 2**26
MAX_WINDOW = 2**32
MAX_NORMS = 64
MAX_MTP_LAYERS = 64
MAX_LOOSE_PARAMETERS = 2**40
MAX_PARAMETERS = 10**15


def wrong(field: str, value: object, right: str) -> InputError:
    """The error for a field that holds `value` where it needs to be `right`."""
    return InputError(f"{field} is {shown(value)}, but must be {right}")


def check_model(model: Any) -> None:
    """Raises InputError for the first field of a `Model` that has a wrong type or is out of range."""
    for field, text in (("name", model.name), ("family", model.family)):
        if not isinstance(text, str) or text.encode(errors="replace").decode() != text:
            raise wrong(field, text, "text")
    _whole("hidden", model.hidden, 1, MAX_HIDDEN)
    _whole("vocab", model.vocab, 1, MAX_WIDTH)
    _flag("tied", model.tied)
    _whole("learned_positions", model.learned_positions, 0, MAX_WIDTH)
    _flag("dropout", model.dropout)
    _flag("guessed", model.guessed)
    _whole("other_parameters", model.other_parameters, 0, MAX_LOOSE_PARAMETERS)
    _whole("mtp_layers", model.mtp_layers, 0, MAX_MTP_LAYERS)
    for field, items in (("layer_kinds", model.layer_kinds), ("layer_order", model.layer_order)):
        _kind(field, items, tuple)
        _whole(f"the length of {field}", len(items), 1, MAX_LAYERS)
    for index, layer in enumerate(model.layer_kinds):
        _check_layer(f"layer_kinds[{index}]", layer)
    for index, kind in enumerate(model.layer_order):
        _whole(f"layer_order[{index}]", kind, 0, len(model.layer_kinds) - 1)
    if model.vision is not None:
        _check_tower(model.vision)
    if model.design is not None:
        _kind("design", model.design, Design)
    if (parameters := model.parameters) > MAX_PARAMETERS:
        raise wrong("the number of parameters", parameters, f"at most {MAX_PARAMETERS:,}")


def _check_tower(tower: VisionTower) -> None:
    _kind("vision", tower, VisionTower)
    _whole("vision.depth", tower.depth, 1, MAX_LAYERS)
    _whole("vision.hidden", tower.hidden, 1, MAX_HIDDEN)
    _whole("vision.other_parameters", tower.other_parameters, 0, MAX_LOOSE_PARAMETERS)
    _check_layer("vision.layer", tower.layer)


def _check_layer(at: str, layer: Layer) -> None:
    _kind(at, layer, Layer)
    _check_attention(f"{at}.attention", layer.attention)
    _whole(f"{at}.mlp_width", layer.mlp_width, 1 if layer.experts is None else 0, MAX_WIDTH)
    _flag(f"{at}.gated", layer.gated)
    _whole(f"{at}.norms", layer.norms, 0, MAX_NORMS)
    _whole(f"{at}.vector_parameters", layer.vector_parameters, 0, MAX_LOOSE_PARAMETERS)
    _whole(f"{at}.indexer_width", layer.indexer_width, 0, MAX_HIDDEN)
    if (experts := layer.experts) is not None:
        _kind(f"{at}.experts", experts, Experts)
        _whole(f"{at}.experts.count", experts.count, 1, MAX_EXPERTS)
        _whole(f"{at}.experts.top_k", experts.top_k, 1, experts.count)
        _whole(f"{at}.experts.width", experts.width, 1, min(MAX_WIDTH, MAX_TOTAL_EXPERT_WIDTH // experts.count))
        _flag(f"{at}.experts.bias", experts.bias)


def _check_attention(at: str, attention: Attention) -> None:
    _kind(at, attention, Attention)
    _whole(f"{at}.heads", attention.heads, 1, MAX_WIDTH)
    _whole(f"{at}.kv_heads", attention.kv_heads, 1, attention.heads)
    if attention.heads % attention.kv_heads:
        raise wrong(f"{at}.kv_heads", attention.kv_heads, f"a divisor of the {attention.heads} heads")
    _whole(f"{at}.head_dim", attention.head_dim, 1, MAX_WIDTH // attention.heads)
    _whole(f"{at}.value_dim", attention.value_dim, 1, MAX_WIDTH // attention.heads)
    if attention.window is not None:
        _whole(f"{at}.window", attention.window, 1, MAX_WINDOW)
    _flag(f"{at}.qk_norm", attention.qk_norm)
    if (latent := attention.latent) is not None:
        _kind(f"{at}.latent", latent, Latent)
        _whole(f"{at}.latent.q_rank", latent.q_rank, 0, MAX_HIDDEN)
        _whole(f"{at}.latent.kv_rank", latent.kv_rank, 1, MAX_HIDDEN)
        _whole(f"{at}.latent.rope_dim", latent.rope_dim, 0, attention.head_dim - 1)


def _whole(field: str, value: object, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise wrong(field, value, f"a whole number from {least} to {most:,}")


def _flag(field: str, value: object) -> None:
    if not isinstance(value, bool):
        raise wrong(field, value, "true or false")


def _kind(field: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise wrong(field, value, f"of type {kind.__name__}")
