"""The shapes that a model is made of. Each mirrors the struct of its name in `rust/core/src/model/layer.rs`."""

from loadmaster.record import Record


class Latent(Record, frozen=True):
    """The low-rank projections of multi-head latent attention (MLA)."""

    q_rank: int
    """Rank of the query projection; 0 when queries are projected directly."""
    kv_rank: int
    """Rank of the joint key and value projection."""
    rope_dim: int
    """The part of `head_dim` that carries position, whose key all heads share."""


class Attention(Record, frozen=True):
    """Self-attention: multi-head, grouped-query or latent."""

    heads: int
    kv_heads: int
    head_dim: int
    """Width of a query or key head."""
    value_dim: int
    """Width of a value head."""
    window: int | None = None
    """How many tokens one token can see, if limited."""
    qk_norm: bool = False
    latent: Latent | None = None


class Experts(Record, frozen=True):
    """The routed experts of a mixture-of-experts layer."""

    count: int
    top_k: int
    """Experts that each token visits."""
    width: int
    """MLP width of one expert."""
    bias: bool = False


class Layer(Record, frozen=True):
    """One transformer layer."""

    attention: Attention
    mlp_width: int
    """Width of the MLP that every token passes: the dense MLP, or all shared experts together."""
    gated: bool
    """Whether MLPs have three matrices (SwiGLU) or two."""
    experts: Experts | None = None
    norms: int = 2
    """Norms over the hidden width."""
    vector_parameters: int = 0
    """Parameters outside the matrices and the routed experts: norm scales, biases and the like."""
    indexer_width: int = 0
    """The key that its own sparse-attention indexer caches for each token."""


class VisionTower(Record, frozen=True):
    """An image encoder in front of the language model."""

    depth: int
    hidden: int
    layer: Layer
    """The layer that it repeats. Its attention window is the patches of one typical image."""
    other_parameters: int = 0
    """Patch and position embeddings, last norms and the projector into the language model."""
