"""What `recompute="selective"` stands for in Megatron."""


def selective_modules(attention: str, *, has_experts: bool, is_latent: bool) -> list[str]:
    """The modules that the estimate recomputes, as `Job::selective_is_attention` in the core chooses them."""
    if not attention.startswith("flash") or not (has_experts or is_latent):
        return ["core_attn"]
    return ["layernorm"] + ["moe_act"] * has_experts + ["mla_up_proj"] * is_latent
