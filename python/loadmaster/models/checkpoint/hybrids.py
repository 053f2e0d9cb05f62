"""Which layers of a config have attention and which a fixed state, and how large that state is."""

from typing import Literal, TypeAlias

from loadmaster.models.checkpoint import states
from loadmaster.models.fields import Fields

Mixer: TypeAlias = Literal["attention", "state", "both", "none"]

# A name that is not here is some kind of attention.
_NAMED: dict[str, Mixer] = {
    **dict.fromkeys(("linear_attention", "mamba", "mamba2", "conv", "recurrent", "M"), "state"),
    **dict.fromkeys(("mlp", "moe", "-", "E"), "none"),
    **dict.fromkeys(("hybrid", "hybrid_sliding"), "both"),
}


def layer_mixers(text: Fields, count: int) -> list[Mixer]:
    """What carries the earlier tokens into each layer."""
    # A list shorter than the model repeats.
    if names := text.words("layer_types") or text.text("hybrid_override_pattern"):
        return [_NAMED.get(names[layer % len(names)], "attention") for layer in range(count)]
    if "mamba_d_ssm" in text.values:
        return ["both"] * count
    # Decoding text passes over the layers that attend to an image.
    skipped = set(text.numbers("cross_attention_layers"))
    skipped.update(
        layer
        for layer, block in enumerate(searched_attention(text))
        if block.flag("no_op") or block.flag("replace_with_linear")
    )
    attending = _attending_layers(text, count)
    return ["none" if layer in skipped else "attention" if layer in attending else "state" for layer in range(count)]


def searched_attention(text: Fields) -> list[Fields]:
    """Each layer's attention, in a model whose layers an architecture search shaped one by one."""
    blocks = text.get("block_configs") or []
    if not isinstance(blocks, list) or not all(isinstance(block, dict) for block in blocks):
        raise text.wrong("block_configs", "a list with the fields of each layer")
    return [Fields(block, "block_configs.").section("attention") for block in blocks]


def _attending_layers(text: Fields, count: int) -> set[int]:
    if interval := text.count("full_attention_interval") or text.count("layer_group_size"):
        return set(range(interval - 1, count, interval))
    if period := text.count("attn_layer_period"):
        return set(range(text.count("attn_layer_offset"), count, period))
    if switches := text.numbers("attn_type_list", layers=count):
        return {layer for layer, is_full in enumerate(switches) if is_full}
    if text.has("linear_attn_config"):
        return {number - 1 for number in text.section("linear_attn_config").numbers("full_attn_layers")}
    if text.has("full_attn_idxs"):
        return set(text.numbers("full_attn_idxs"))
    if "attn_layer_indices" in text.values:
        return set(text.numbers("attn_layer_indices"))
    is_recurrent = text.has("state_size") or text.text("model_type").startswith("rwkv")
    return set() if is_recurrent else set(range(count))


def state_bytes(text: Fields) -> int:
    """The state of one layer for one sequence; 0 if the config gives no shapes that are known."""

    def first(*names: str) -> int:
        return next(filter(None, map(text.count, names)), 0)

    hidden = text.count("hidden_size")
    if key_dim := text.count("linear_key_head_dim"):
        inner = text.count("linear_num_value_heads") * text.count("linear_value_head_dim")
        return states.state_space_bytes(first("linear_conv_kernel_dim"), inner, key_dim, first("linear_num_key_heads"))
    if text.has("linear_attn_config"):
        linear = text.section("linear_attn_config")
        return states.linear_attention_bytes(*map(linear.count, ("num_heads", "head_dim", "short_conv_kernel_size")))
    if head_dim := text.count("linear_head_dim"):
        return states.linear_attention_bytes(first("linear_num_heads"), head_dim, first("linear_conv_kernel_dim"))
    if length := text.count("conv_L_cache"):
        return states.convolution_bytes(length, hidden)
    if state := first("mamba_d_state", "ssm_state_size", "state_size"):
        inner = first("mamba_d_ssm") or first("mamba_num_heads") * first("mamba_head_dim")
        groups = first("mamba_n_groups", "mamba_ngroups", "n_groups")
        if text.has("state_size") and not groups:  # The first Mamba has no MLP, so this width is its own.
            inner = first("intermediate_size")
        inner = inner or hidden * (first("mamba_expand", "expand") or 2)
        return states.state_space_bytes(first("mamba_d_conv", "conv_kernel"), inner, state, groups)
    if first("block_size", "layer_group_size") or text.has("attn_type_list"):  # Lightning attention.
        heads = text.size("num_attention_heads")
        return states.linear_attention_bytes(heads, text.count("head_dim") or hidden // heads)
    return 0
