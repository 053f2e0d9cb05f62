"""What a model computes beyond its shapes. None of it changes an estimate, but an export must state it."""

from typing import Literal

from loadmaster.record import Record


class Rotary(Record, frozen=True, kw_only=True):
    """Rotary positions. None is what the config does not say."""

    base: float | None = None
    share: float = 1.0
    """The part of each head that is rotated."""
    scaling: str | None = None
    """How the positions are stretched, by its name in transformers: `llama3`, `yarn`, `linear`."""
    factor: float | None = None
    original_positions: int | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    """Whether YaRN rounds the range of frequencies that it blends."""


class Router(Record, frozen=True, kw_only=True):
    """How tokens choose their experts."""

    score: str = "softmax"
    normalized: bool = True
    """Whether the weights of the chosen experts are scaled to add up to 1."""
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    """How many groups of experts a token may choose from."""
    balancing_bias: bool = False
    """Whether a bias that is not learned by gradients evens the load."""
    shared_gate: bool = False
    """Whether a learned gate weighs the shared experts."""


class Design(Record, frozen=True, kw_only=True):
    """The language model's norms, activation, biases, positions and router. None is what the config does not say."""

    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float | None = None
    activation: str | None = None
    """By its name in transformers."""
    activation_limit: float | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    sinks: bool = False
    attention_dropout: float = 0.0
    hidden_dropout: float = 0.0
    max_positions: int | None = None
    rotary: Rotary | None = None
    """None with learned positions."""
    router: Router | None = None
    """None without experts."""
