"""Writers of checkpoints with real headers and no data, which take no room on disk. `conftest.py` hands them out."""

import json
import math
import os
import subprocess
import sys
from itertools import accumulate
from types import SimpleNamespace


def extend(path, size):
    """Makes the file this long, with a hole."""
    if sys.platform != "win32":
        os.truncate(path, size)
    elif size > path.stat().st_size:
        # Windows makes holes only in a file that is marked for them, and its `truncate` writes every zero.
        subprocess.run(["fsutil", "sparse", "setflag", path], check=True, capture_output=True)
        with path.open("r+b") as file:
            file.seek(size - 1)
            file.write(b"\0")


def write_shard(path, tensors):
    """A safetensors file. Each tensor is a number of bytes, or a shape of one-byte elements."""
    shapes = {name: [shape] if isinstance(shape, int) else list(shape) for name, shape in tensors.items()}
    ends = list(accumulate(map(math.prod, shapes.values())))
    table = {
        name: {"dtype": "I8", "shape": shape, "data_offsets": [end - math.prod(shape), end]}
        for (name, shape), end in zip(shapes.items(), ends, strict=True)
    }
    header = json.dumps({"__metadata__": {"format": "pt"}} | table).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    extend(path, 8 + len(header) + max(ends, default=0))
    return path


def write_safetensors(folder, tensors, config, *, shards=1, index=True):
    """A folder with `config.json` and the tensors dealt over `shards` files. Returns the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    weight_map = {}
    for shard in range(shards):
        name = f"model-{shard + 1:05}-of-{shards:05}.safetensors" if shards > 1 else "model.safetensors"
        dealt = dict(list(tensors.items())[shard::shards])
        write_shard(folder / name, dealt)
        weight_map |= dict.fromkeys(dealt, name)
    if shards > 1 and index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}, indent=2))
    return folder


def write_raw_gguf(path, architecture, metadata, tensors, *, tensors_a_part=0):
    """A GGUF of any content, through the gguf package. Returns the path of its first part.

    `{}` in a key stands for the architecture. A tensor is its type's name, then its shape with the row first.
    """
    import gguf
    import numpy as np

    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_a_part)
    adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string, list: writer.add_array}
    for key, value in metadata.items():
        if value is not None:
            adders[type(value)](key.format(architecture), value)
    for name, (type_name, *shape) in tensors.items():
        kind = gguf.GGMLQuantizationType[type_name]
        elements, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = math.prod(shape) // elements * block_bytes
        writer.add_tensor_info(name, shape[::-1], np.dtype(np.float32), size, raw_dtype=kind)
    path.parent.mkdir(parents=True, exist_ok=True)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    parts = writer.format_shard_names(path)
    writer.close()
    for part, held in zip(parts, writer.tensors, strict=True):
        sizes = (part.stat().st_size, *(tensor.nbytes for tensor in held.values()))
        extend(part, sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes))
    return parts[0]


def write_gguf(path, architecture="qwen3moe", *, metadata=None, tensors_a_part=0, **changes):
    """A model of one of `ARCHITECTURES` that llama.cpp loads. `changes` replace its shapes, such as `layers=4`."""
    build, shapes = ARCHITECTURES[architecture]
    shapes = _COMMON | shapes
    assert changes.keys() <= shapes.keys()
    m = SimpleNamespace(**shapes | changes)
    values = {
        "tokenizer.ggml.model": "none",
        "{}.vocab_size": m.vocab,
        "{}.context_length": m.context,
        "{}.block_count": m.layers,
        "{}.embedding_length": m.hidden,
        "{}.feed_forward_length": m.width,
        "{}.attention.head_count": m.heads,
        "{}.attention.head_count_kv": m.kv_heads,
        "{}.attention.key_length": m.head_dim,
        "{}.attention.value_length": m.head_dim,
        "{}.attention.layer_norm_rms_epsilon": 1e-6,
        "{}.attention.sliding_window": m.window,
    }
    if m.experts:
        values |= {"{}.expert_count": m.experts, "{}.expert_used_count": m.top_k}
        values["{}.expert_feed_forward_length"] = m.expert_width
    tensors = {"token_embd.weight": (m.type, m.hidden, m.vocab), **_norms(m.hidden, "output")}
    if not m.tied:
        tensors["output.weight"] = (m.type, m.hidden, m.vocab)
    for layer in range(m.layers):
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in build(m, layer, values).items()}
    return write_raw_gguf(path, architecture, values | (metadata or {}), tensors, tensors_a_part=tensors_a_part)


def _norms(width, *names):
    return {f"{name}_norm.weight": ("F32", width) for name in names}


def _matrices(m, **shapes):
    """A row that is not a whole number of the type's blocks is stored in a type with smaller ones."""
    is_blocked = m.type not in ("F32", "F16", "BF16")
    return {f"{name}.weight": ("Q8_0" if is_blocked and s[0] % 256 else m.type, *s) for name, s in shapes.items()}


def _attention(m, queries=1):
    inner, keys = m.heads * m.head_dim, (m.hidden, m.kv_heads * m.head_dim)
    return _matrices(m, attn_q=(m.hidden, queries * inner), attn_k=keys, attn_v=keys, attn_output=(inner, m.hidden))


def _mlp(m, width, suffix="", *stack):
    shapes = {"gate": (m.hidden, width), "up": (m.hidden, width), "down": (width, m.hidden)}
    return _matrices(m, **{f"ffn_{name}{suffix}": (*shape, *stack) for name, shape in shapes.items()})


def _experts(m):
    return {"ffn_gate_inp.weight": ("F32", m.hidden, m.experts)} | _mlp(m, m.expert_width, "_exps", m.experts)


def _llama(m, layer, values):
    return _norms(m.hidden, "attn", "ffn") | _attention(m) | (_experts(m) if m.experts else _mlp(m, m.width))


def _qwen3moe(m, layer, values):
    return _llama(m, layer, values) | _norms(m.head_dim, "attn_q", "attn_k")


def _gemma3(m, layer, values):
    return _qwen3moe(m, layer, values) | _norms(m.hidden, "post_attention", "post_ffw")


def _gpt_oss(m, layer, values):
    inner, keys = m.heads * m.head_dim, m.kv_heads * m.head_dim
    biases = {"attn_q": [inner], "attn_k": [keys], "attn_v": [keys], "attn_output": [m.hidden]}
    biases |= {"ffn_gate_inp": [m.experts], "ffn_down_exps": [m.hidden, m.experts]}
    biases |= {f"ffn_{name}_exps": [m.expert_width, m.experts] for name in ("gate", "up")}
    vectors = {f"{name}.bias": ("F32", *shape) for name, shape in biases.items()}
    vectors["attn_sinks.weight"] = ("F32", m.heads)
    return _norms(m.hidden, "attn", "post_attention") | _attention(m) | _experts(m) | vectors


def _deepseek2(m, layer, values):
    values |= {
        "{}.leading_dense_block_count": m.dense_layers,
        "{}.expert_shared_count": 1,
        "{}.expert_weights_scale": 1.0,
        "{}.rope.dimension_count": m.rope_dim,
        "{}.attention.q_lora_rank": m.q_rank,
        "{}.attention.kv_lora_rank": m.kv_rank,
        "{}.attention.key_length": m.kv_rank + m.rope_dim,
        "{}.attention.value_length": m.kv_rank,
        "{}.attention.key_length_mla": m.head_dim + m.rope_dim,
        "{}.attention.value_length_mla": m.head_dim,
    }
    attention = _matrices(
        m,
        attn_q_a=(m.hidden, m.q_rank),
        attn_q_b=(m.q_rank, m.heads * (m.head_dim + m.rope_dim)),
        attn_kv_a_mqa=(m.hidden, m.kv_rank + m.rope_dim),
        attn_k_b=(m.head_dim, m.kv_rank, m.heads),
        attn_v_b=(m.kv_rank, m.head_dim, m.heads),
        attn_output=(m.heads * m.head_dim, m.hidden),
    )
    mlp = _mlp(m, m.width) if layer < m.dense_layers else _experts(m) | _mlp(m, m.expert_width, "_shexp")
    norms = _norms(m.hidden, "attn", "ffn") | _norms(m.q_rank, "attn_q_a") | _norms(m.kv_rank, "attn_kv_a")
    return norms | attention | mlp


def _glm4moe(m, layer, values):
    """Its last layer drafts tokens, and llama.cpp does not load it."""
    values |= {"{}.leading_dense_block_count": 1, "{}.expert_shared_count": 1, "{}.nextn_predict_layers": 1}
    values["{}.expert_weights_scale"] = 1.0
    routed = _experts(m) | _mlp(m, m.expert_width, "_shexp") | {"exp_probs_b.bias": ("F32", m.experts)}
    tensors = _norms(m.hidden, "attn", "post_attention") | _attention(m) | (routed if layer else _mlp(m, m.width))
    if layer == m.layers - 1:
        tensors |= _matrices(m, **{"nextn.eh_proj": (2 * m.hidden, m.hidden)})
        tensors |= dict.fromkeys(("nextn.enorm.weight", "nextn.hnorm.weight"), ("F32", m.hidden))
    return tensors


def _qwen3next(m, layer, values):
    state, key_heads, value_heads, kernel = 128, 16, 32, 4
    inner, channels = state * value_heads, state * (2 * key_heads + value_heads)
    shapes = {"conv_kernel": kernel, "inner_size": inner, "state_size": state, "group_count": key_heads}
    values |= {f"{{}}.ssm.{key}": value for key, value in (shapes | {"time_step_rank": value_heads}).items()}
    values["{}.expert_shared_feed_forward_length"] = m.expert_width
    if (layer + 1) % 4:
        mixer = _matrices(m, attn_qkv=(m.hidden, channels), attn_gate=(m.hidden, inner), ssm_out=(inner, m.hidden))
        mixer |= _matrices(m, ssm_ba=(m.hidden, 2 * value_heads)) | _norms(state, "ssm")
        mixer |= dict.fromkeys(("ssm_dt.bias", "ssm_a"), ("F32", value_heads))
        mixer["ssm_conv1d.weight"] = ("F32", kernel, channels)
    else:
        mixer = _attention(m, queries=2) | _norms(m.head_dim, "attn_q", "attn_k")
    shared = _mlp(m, m.expert_width, "_shexp") | {"ffn_gate_inp_shexp.weight": ("F32", m.hidden)}
    return _norms(m.hidden, "attn", "post_attention") | mixer | _experts(m) | shared


_COMMON = {"type": "Q4_K", "vocab": 32_000, "context": 131_072, "tied": False, "window": None, "hidden": 2048}
_COMMON |= {"layers": 24, "heads": 32, "kv_heads": 4, "head_dim": 128, "width": 6144}
_COMMON |= {"experts": 0, "top_k": 8, "expert_width": 768}
# llama.cpp takes a deepseek2 of 26 or 27 layers to have no query rank.
_LATENT = {"heads": 16, "kv_heads": 1, "q_rank": 768, "kv_rank": 512, "rope_dim": 64, "dense_layers": 3}

ARCHITECTURES = {
    "llama": (_llama, {"kv_heads": 8}),
    "qwen3moe": (_qwen3moe, {"layers": 48, "experts": 128}),
    "deepseek2": (_deepseek2, _LATENT | {"experts": 64, "top_k": 6, "expert_width": 1536}),
    "gemma3": (_gemma3, {"layers": 34, "heads": 8, "head_dim": 256, "width": 10_240, "window": 1024, "tied": True}),
    "glm4moe": (_glm4moe, {"layers": 47, "experts": 128}),
    "gpt-oss": (_gpt_oss, {"kv_heads": 8, "head_dim": 64, "experts": 32, "top_k": 4, "window": 128}),
    "qwen3next": (_qwen3next, {"heads": 16, "kv_heads": 2, "head_dim": 256, "experts": 64, "expert_width": 512}),
}
