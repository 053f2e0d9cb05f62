"""torchtitan's models: the packages, the sizes that they come in, and how to ask their builders for another."""

from typing import NamedTuple

from loadmaster.training.frameworks.python_code import Code

Sizes = dict[str, int]
"""The arguments of a package's builder of layers."""


class Flavour(NamedTuple):
    """A size that a package has by name."""

    name: str
    vocab: int
    tied: bool
    sizes: Sizes


class Builder(NamedTuple):
    """The function that builds the layers of a package, or of its mixtures of experts."""

    package: str
    function: str
    inherited: dict[str, Code]
    """Arguments that do not follow from a model's shape, as read from the `last` layer of a flavour."""
    flavours: tuple[Flavour, ...]


def _flavours(columns: str, rows: dict[str, tuple[int, ...]], **common: int) -> tuple[Flavour, ...]:
    """Each row is the vocabulary, whether it is tied, and then `columns`."""
    return tuple(
        Flavour(name, vocab, bool(tied), dict(zip(columns.split(), sizes, strict=True)) | common)
        for name, (vocab, tied, *sizes) in rows.items()
    )


LLAMA = Builder(
    "llama3",
    "_build_llama3_layers",
    {},
    _flavours(
        "n_layers dim n_heads hidden_dim",
        {
            "1B": (128_256, True, 16, 2048, 32, 8192),
            "3B": (128_256, True, 28, 3072, 24, 8192),
            "8B": (128_256, False, 32, 4096, 32, 14_336),
            "70B": (128_256, False, 80, 8192, 64, 28_672),
            "405B": (128_256, False, 126, 16_384, 128, 53_248),
        },
        n_kv_heads=8,
    ),
)
QWEN = Builder(
    "qwen3",
    "_build_qwen3_layers",
    {},
    _flavours(
        "n_layers dim n_heads hidden_dim",
        {
            "0.6B": (151_936, True, 28, 1024, 16, 3072),
            "1.7B": (151_936, True, 28, 2048, 16, 6144),
            "4B": (151_936, True, 36, 2560, 32, 9728),
            "8B": (151_936, False, 36, 4096, 32, 12_288),
            "14B": (151_936, False, 40, 5120, 40, 17_408),
            "32B": (151_936, False, 64, 5120, 64, 25_600),
        },
        n_kv_heads=8,
        head_dim=128,
    ),
)
QWEN_EXPERTS = Builder(
    "qwen3",
    "_build_qwen3_moe_layers",
    {},
    _flavours(
        "n_layers dim n_heads moe_hidden_dim",
        {"30B-A3B": (151_936, False, 48, 2048, 32, 768), "235B-A22B": (151_936, False, 94, 4096, 64, 1536)},
        n_kv_heads=4,
        head_dim=128,
        num_experts=128,
        top_k=8,
    ),
)
DEEPSEEK = Builder(
    "deepseek_v3",
    "_build_dsv3_layers",
    {
        "mscale": Code("last.attention.mscale"),
        "router_score_func": Code("last.moe.router.score_func"),
        "router_route_scale": Code("last.moe.router.route_scale"),
        "router_route_norm": Code("last.moe.router.route_norm"),
        "non_blocking_capacity_factor": Code("None"),
    },
    _flavours(
        "n_layers n_dense_layers dim n_heads q_lora_rank dense_hidden_dim moe_hidden_dim num_experts "
        "num_shared_experts router_top_k",
        {
            "16B": (102_400, False, 27, 1, 2048, 16, 0, 10_944, 1408, 64, 2, 6),
            "236B": (102_400, False, 60, 1, 5120, 128, 1536, 12_288, 1536, 160, 2, 6),
            "671B": (129_280, False, 61, 3, 7168, 128, 1536, 18_432, 2048, 256, 1, 8),
        },
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
    ),
)
GPT_OSS = Builder(
    "gpt_oss",
    "_build_gptoss_layers",
    {"load_balance_coeff": Code("last.moe.load_balance_coeff")},
    _flavours(
        "n_layers num_experts",
        {"20b": (201_088, False, 24, 32), "120b": (201_088, False, 36, 128)},
        dim=2880,
        hidden_dim=2880,
        top_k=4,
    ),
)
