"""What a config does not say about its model, because the code of its family does."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from loadmaster.models.fields import Fields
from loadmaster.models.patterns import no_windows

Switch: TypeAlias = bool | str
"""Always, never, or the name of the config field that decides."""


@dataclass(frozen=True)
class Traits:
    """How a family builds its layers. The defaults are a Llama without options."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The values of absent fields, where they are not the usual ones."""
    nested_defaults: Mapping[str, Any] = field(default_factory=dict)
    """Sizes that a `text_config` may leave out, since transformers saves only those that differ from these."""
    derived: Mapping[str, Any] = field(default_factory=dict)
    """Fields that the family works out from others."""

    gated: bool = True
    mlp_ratio: int | None = None
    """The MLP's width over the hidden width, where the config may leave the former out."""
    mlp_bias: Switch = False

    latent: bool = False
    indexer: bool = False
    """Whether a learned indexer picks the tokens that each token attends to."""
    qkv_bias: Switch = False
    output_bias: Switch = False
    output_gate: bool = False
    """Whether a further projection of the input gates the attention's output."""
    sinks: bool = False
    """Whether each head has a learned attention sink."""
    windows: Callable[[Fields, int], list[bool]] = no_windows
    """Which layers have a sliding window, when the config does not list them."""

    norms: int = 2
    outer_norms: int = 1
    """Norms before the first layer and after the last."""
    norm_vectors: int = 1
    """Learned vectors in a norm: 1 for a scale, 2 for a scale and a bias."""
    qk_norm: Switch = False
    qk_norm_vectors: int = 1
    qk_norm_shared: bool = True
    """Whether all heads share the vectors of the query and key norms."""

    experts: bool = False
    own_expert_width: bool = False
    """Whether the config must give the experts a width apart from the dense MLP's."""
    expert_bias: bool = False
    router_bias: bool = False
    shared_expert_gate: bool = False

    reserved_positions: int | None = None
    """For learned positions, the rows beyond the longest sequence."""
    head_bias: Switch = False
    extra_vectors: int = 0
    """Further parameters in each layer."""


def is_on(switch: Switch, fields: Fields) -> bool:
    """Whether this config has the trait."""
    return fields.flag(switch) if isinstance(switch, str) else switch
