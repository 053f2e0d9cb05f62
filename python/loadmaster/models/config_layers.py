"""The layers that a config describes, given the traits of its family."""

from loadmaster.models import patterns
from loadmaster.models.fields import Fields
from loadmaster.models.layers import Attention, Experts, Latent, Layer
from loadmaster.models.limits import MAX_EXPERTS, MAX_HIDDEN, MAX_LAYERS, MAX_WINDOW
from loadmaster.models.traits import Traits, is_on


def read_layers(fields: Fields, traits: Traits) -> tuple[tuple[Layer, ...], tuple[int, ...]]:
    """The distinct layers, and for each layer in order its index among them."""
    count = fields.size("num_hidden_layers", most=MAX_LAYERS)
    windows = _windows(fields, traits, count)
    sparse = patterns.expert_layers(fields, count) if traits.experts else [False] * count
    indexed = patterns.indexer_layers(fields, count) if traits.indexer else [False] * count
    variants = list(zip(windows, sparse, indexed, strict=True))
    kind_of = {variant: kind for kind, variant in enumerate(dict.fromkeys(variants))}
    kinds = tuple(_layer(fields, traits, *variant) for variant in kind_of)
    return kinds, tuple(kind_of[variant] for variant in variants)


def mlp_biases(hidden: int, width: int, gated: bool) -> int:
    """The biases of an MLP that has them."""
    return width * (1 + gated) + hidden


def _windows(fields: Fields, traits: Traits, count: int) -> list[int | None]:
    if traits.windows is patterns.no_windows or not fields.flag("use_sliding_window", True):
        return [None] * count
    window = fields.count("sliding_window", most=MAX_WINDOW) or None
    windowed = patterns.listed_windows(fields, count) or traits.windows(fields, count)
    return [window if limited else None for limited in windowed]


def _layer(fields: Fields, traits: Traits, window: int | None, sparse: bool, indexed: bool) -> Layer:
    hidden = fields.size("hidden_size", most=MAX_HIDDEN)
    attention = (_latent_attention if traits.latent else _grouped_attention)(fields, traits, hidden, window)
    experts = _experts(fields, traits) if sparse else None
    width = _shared_width(fields, experts) if experts else _dense_width(fields, traits, hidden)

    vectors = traits.norms * traits.norm_vectors * hidden + traits.extra_vectors
    vectors += _attention_vectors(fields, traits, hidden, attention)
    if width and is_on(traits.mlp_bias, fields):
        vectors += mlp_biases(hidden, width, traits.gated)
    if experts:
        vectors += traits.router_bias * experts.count + traits.shared_expert_gate * hidden
    if indexed:
        vectors += _indexer_parameters(fields, hidden)
    return Layer(
        attention, width, traits.gated, experts, traits.norms, vectors, fields.size("index_head_dim") if indexed else 0
    )


def _grouped_attention(fields: Fields, traits: Traits, hidden: int, window: int | None) -> Attention:
    def pick(name: str, when_windowed: str, when_full: str = "") -> str:
        """Some families shape their windowed and their full layers differently."""
        special = when_windowed if window else when_full
        return special if fields.has(special) else name

    heads = fields.size(pick("num_attention_heads", "swa_num_attention_heads"))
    kv_field = pick("num_key_value_heads", "swa_num_key_value_heads", "num_global_key_value_heads")
    kv_heads = fields.size(kv_field, heads)
    if heads % kv_heads:
        raise fields.wrong(kv_field, f"a divisor of the {heads} attention heads")
    head_field = pick("head_dim", "swa_head_dim", "global_head_dim")
    if heads > hidden and not fields.has(head_field):
        raise fields.wrong("num_attention_heads", f"at most the hidden size, {hidden}")
    head_dim = fields.size(head_field, hidden // heads)
    value_dim = fields.size(pick("v_head_dim", "swa_v_head_dim"), head_dim)
    return Attention(heads, kv_heads, head_dim, value_dim, window, is_on(traits.qk_norm, fields))


def _latent_attention(fields: Fields, traits: Traits, hidden: int, window: int | None) -> Attention:
    # `head_dim` and `num_key_value_heads` are left unread: in these configs they describe the cache.
    heads = fields.size("num_attention_heads")
    latent = Latent(fields.count("q_lora_rank"), fields.size("kv_lora_rank"), fields.size("qk_rope_head_dim", least=0))
    head_dim = fields.size("qk_nope_head_dim") + latent.rope_dim
    return Attention(heads, heads, head_dim, fields.size("v_head_dim", hidden // heads), window, latent=latent)


def _attention_vectors(fields: Fields, traits: Traits, hidden: int, attention: Attention) -> int:
    heads, kv_heads, head_dim = attention.heads, attention.kv_heads, attention.head_dim
    vectors = traits.sinks * heads + is_on(traits.output_bias, fields) * hidden
    # Rust has no shape for the gate's matrix, so it takes memory here but no time.
    vectors += traits.output_gate * hidden * heads * attention.value_dim
    if latent := attention.latent:
        norms = latent.q_rank + latent.kv_rank
        return vectors + norms + is_on(traits.qkv_bias, fields) * (norms + latent.rope_dim)
    if is_on(traits.qkv_bias, fields):
        vectors += (heads + kv_heads) * head_dim + kv_heads * attention.value_dim
    if attention.qk_norm:
        vectors += traits.qk_norm_vectors * (2 if traits.qk_norm_shared else heads + kv_heads) * head_dim
    return vectors


def _indexer_parameters(fields: Fields, hidden: int) -> int:
    """Queries from the query latent, one normed key, and a weight for each head."""
    heads, width = fields.size("index_n_heads"), fields.size("index_head_dim")
    return fields.size("q_lora_rank") * heads * width + (hidden + 2) * width + hidden * heads


def _dense_width(fields: Fields, traits: Traits, hidden: int) -> int:
    if fields.has("dense_intermediate_size"):
        return fields.size("dense_intermediate_size")
    return fields.size("intermediate_size", traits.mlp_ratio and traits.mlp_ratio * hidden)


def _experts(fields: Fields, traits: Traits) -> Experts:
    count = fields.size("num_experts", most=MAX_EXPERTS)
    own_width = traits.own_expert_width or fields.has("moe_intermediate_size")
    width = fields.size("moe_intermediate_size" if own_width else "intermediate_size")
    return Experts(count, fields.size("num_experts_per_tok", most=count), width, traits.expert_bias)


def _shared_width(fields: Fields, experts: Experts) -> int:
    if fields.has("shared_expert_intermediate_size"):
        return fields.count("shared_expert_intermediate_size")
    if fields.flag("enable_moe_block"):
        # The experts run beside the dense MLP, not in its place.
        return fields.size("intermediate_size")
    return fields.count("num_shared_experts") * experts.width
