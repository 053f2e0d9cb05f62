"""The model of one row in a table of runs: its shape columns, or else its name."""

from loadmaster.inputs.model import Model
from loadmaster.inputs.reading import Row
from loadmaster.records import limits
from loadmaster.records.errors import InputError
from loadmaster.records.shapes import Attention, Experts, Latent, Layer

SHAPE_COLUMNS = (
    *("layers", "hidden", "ffn", "heads", "kv_heads", "head_dim", "vocab", "gated", "tied"),
    *("experts", "top_k", "expert_ffn", "shared_expert_ffn", "dense_layers", "q_lora_rank", "kv_lora_rank", "rope_dim"),
)

_USUAL_HEAD_DIM = 128
# Vocabularies grew with the designs: GPT-3's, Llama 2's, and Llama 3's, which came with grouped attention.
_GPT_VOCAB, _LLAMA_VOCAB, _GROUPED_VOCAB = 51_200, 32_000, 128_256


def read_model(row: Row) -> Model:
    """Any empty cell but `layers` and `hidden` takes a usual value."""
    name, depth, hidden = row.text("model"), row.count("layers", most=limits.SLOTS), row.count("hidden")
    if depth is None or hidden is None:
        if name is None:
            raise InputError("a run needs layers and hidden, or a model such as llama-3.1-8b")
        return Model.load(name)

    attention, ffn = _read_attention(row, hidden), row.count("ffn")
    gated = row.flag("gated")
    if gated is None:
        gated = ffn != 4 * hidden
    ffn = ffn or (8 * hidden // 3 if gated else 4 * hidden)
    kinds = [Layer(attention, ffn, gated, vector_parameters=2 * hidden)]
    order = [0] * depth
    if (experts := row.count("experts", least=0) or 0) > 1:
        routed = Experts(experts, row.count("top_k") or 2, row.count("expert_ffn") or ffn)
        sparse = Layer(attention, row.count("shared_expert_ffn", least=0) or 0, gated, routed, 2, 2 * hidden)
        dense_layers = row.count("dense_layers", least=0, most=depth - 1) or 0
        kinds = [sparse, *kinds] if dense_layers else [sparse]
        order[:dense_layers] = [1] * dense_layers

    tied = row.flag("tied")
    grouped = attention.kv_heads < attention.heads or attention.latent is not None
    return Model(
        name=name or "model",
        family="logged",
        hidden=hidden,
        vocab=row.count("vocab") or (_GROUPED_VOCAB if grouped else _LLAMA_VOCAB if gated else _GPT_VOCAB),
        tied=not gated if tied is None else tied,
        layer_kinds=tuple(kinds),
        layer_order=tuple(order),
        # GPT-style models learn their positions, and so spend nothing on rotating queries and keys.
        learned_positions=0 if gated else 2048,
        other_parameters=hidden,
    )


def _read_attention(row: Row, hidden: int) -> Attention:
    heads, head_dim = row.count("heads"), row.count("head_dim")
    heads = heads or max(hidden // (head_dim or _USUAL_HEAD_DIM), 1)
    head_dim = head_dim or max(hidden // heads, 1)
    if kv_rank := row.count("kv_lora_rank", least=0):
        latent = Latent(row.count("q_lora_rank", least=0) or 0, kv_rank, row.count("rope_dim") or head_dim // 2)
        return Attention(heads, heads, head_dim + latent.rope_dim, head_dim, latent=latent)
    return Attention(heads, row.count("kv_heads") or heads, head_dim, head_dim)
