"""What several frameworks ask about a model."""

from loadmaster.models import Model
from loadmaster.models.layers import Layer


def has_experts(model: Model) -> bool:
    """In any layer."""
    return any(layer.experts for layer in model.layer_kinds)


def has_biased_experts(model: Model) -> bool:
    """In any layer."""
    return any(layer.experts and layer.experts.bias for layer in model.layer_kinds)


def is_latent(model: Model) -> bool:
    """Whether its attention goes through latents, as DeepSeek's does."""
    return any(layer.attention.latent for layer in model.layer_kinds)


def has_sinks(model: Model) -> bool:
    """Whether its softmax has a learned term that attends to nothing, as gpt-oss's does."""
    return bool(model.design and model.design.sinks)


def filled_window(layer: Layer, seq_len: int) -> int | None:
    """The layer's sliding window, unless a row is too short for it to hide anything."""
    window = layer.attention.window
    return window if window and window < seq_len else None
