import pytest

GB = 10**9
TOY_CONFIG = {
    **{"model_type": "glm_moe_dsa", "num_hidden_layers": 2, "n_routed_experts": 2, "num_attention_heads": 2},
    **{"kv_lora_rank": 4, "qk_rope_head_dim": 2, "qk_nope_head_dim": 3, "v_head_dim": 5},
}


@pytest.fixture(scope="session")
def toy(sparse, tmp_path_factory):
    """colibri's own toy: 300 dense bytes, and two experts of 60."""
    tensors = {"model.embed_tokens.weight": 100, "model.layers.0.self_attn.q_a_proj.weight": 200}
    tensors |= {f"model.layers.1.mlp.experts.{e}.{part}_proj.weight": 30 for e in (0, 1) for part in ("gate", "up")}
    return sparse.write_safetensors(tmp_path_factory.mktemp("toy"), tensors, TOY_CONFIG)


@pytest.fixture(scope="session")
def experts(sparse, tmp_path_factory):
    """Writes a checkpoint with 1 GB of dense weights and `count` experts in each of `layers` layers."""

    def write(layers=10, count=128, expert_bytes=25 * 10**6, top_k=8, shards=1):
        tensors = {"model.embed_tokens.weight": GB // 2, "lm_head.weight": GB // 4}
        tensors["model.layers.0.self_attn.o_proj.weight"] = GB // 4
        for layer in range(layers):
            tensors |= {f"model.layers.{layer}.mlp.experts.{e}.up_proj.weight": expert_bytes for e in range(count)}
        config = TOY_CONFIG | {"num_hidden_layers": layers, "n_routed_experts": count, "num_experts_per_tok": top_k}
        return sparse.write_safetensors(tmp_path_factory.mktemp("experts"), tensors, config, shards=shards)

    return write


@pytest.fixture(scope="session")
def moe(experts):
    """32 GB of experts."""
    return experts()


@pytest.fixture(scope="session")
def gguf(sparse, tmp_path_factory):
    """48 layers with 324 MiB of experts each, and 16,157 MiB in all."""
    return sparse.write_gguf(tmp_path_factory.mktemp("gguf") / "model.gguf")


@pytest.fixture(scope="session")
def machine():
    def described(ram_gb, *vram_gb, **fields):
        gpus = [{"name": f"card{index}", "memory": f"{size}GB"} for index, size in enumerate(vram_gb)]
        return {"os": "linux", "ram": f"{ram_gb}GB", "cores": 16, "gpus": gpus} | fields

    return described
