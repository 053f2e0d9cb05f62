"""The flags that make Megatron's GPT build a model, and what they cannot say about it."""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from loadmaster.errors import InputError
from loadmaster.models import Model
from loadmaster.models.design import Design, Rotary, Router
from loadmaster.models.layers import Layer
from loadmaster.training.frameworks.features import has_biased_experts
from loadmaster.training.frameworks.launch import Launch
from loadmaster.training.frameworks.megatron.flags import ON, Flags
from loadmaster.training.frameworks.megatron.layer_lists import list_text
from loadmaster.training.frameworks.megatron.parse_model import ACTIVATIONS, FAMILY, LLAMA3_POSITIONS, read_model
from loadmaster.training.frameworks.megatron.versions import DIALECTS

Wanted: TypeAlias = dict[str, str | int | float | bool | None]
"""Flags with their values. True is a switch, and None and False leave the flag out."""

# The families whose layers compute what Megatron's do. Others scale, order or norm something in a way of their own.
_SAME_LAYERS = frozenset(
    {FAMILY, "arcee", "deepseek_v2", "deepseek_v3", "glm4_moe", "glm4_moe_lite", "gpt2", "gpt_bigcode", "gpt_oss"}
    | {"kimi_k2", "llama", "ministral", "mistral", "mixtral", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"}
    | {"starcoder2"}
)
_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")


class ModelFlags(NamedTuple):
    """A model on Megatron's command line."""

    lines: list[dict[str, str]]
    """Related flags together."""
    left_out: list[str]
    """What only the user's own training script can add. With any, `pretrain_gpt.py` would train another model."""
    departures: list[str]
    """Constants that the flags do not get right."""


def as_text(wanted: Wanted) -> dict[str, str]:
    """The flags that are there, with their values as the command line has them."""
    there = {flag: value for flag, value in wanted.items() if value is not None and value is not False}
    return {flag: ON if value is True else str(value) for flag, value in there.items()}


def model_flags(launch: Launch) -> ModelFlags:
    """Raises InputError for a model whose matrices Megatron's GPT cannot have."""
    model, departures = launch.model, list[str]()
    design = model.design or _plainest_design(model)
    wanted = [
        _sizes(launch),
        _attention(model, design),
        _layer(model, design, departures),
        _positions(launch, design, departures),
        _experts(model, design.router or Router(), departures),
    ]
    lacks = DIALECTS[launch.framework.version].lacks
    lines = [
        {flag: value for flag, value in as_text(line).items() if not {flag, f"{flag} {value}"} & lacks}
        for line in wanted
    ]
    flags = {flag: value for line in lines for flag, value in line.items()}
    flags["--tensor-model-parallel-size"] = str(launch.layout.tp)
    built = read_model(Flags(flags, launch.framework.version), model.name, [])
    wanted_kinds, built_kinds = (list(map(_matrices, each.layer_kinds)) for each in (model, built))
    for index, (kind, copy) in enumerate(zip(model.layer_order, built.layer_order, strict=True)):
        if wanted_kinds[kind] != built_kinds[copy]:
            raise InputError(
                f"Megatron's flags cannot state layer {index} of {model.name}: they give every layer the same "
                "attention and MLP sizes, with values as wide as keys. Plan it for transformers"
            )
    return ModelFlags(lines, list(_left_out(model, built)), departures)


def _plainest_design(model: Model) -> Design:
    gated = model.layers[0].gated
    rotary = None if model.learned_positions else Rotary()
    biases = dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias"), not gated)
    return replace(Design(norm="rms" if gated else "layer", rotary=rotary), **biases)


def _matrices(layer: Layer) -> Layer:
    experts = layer.experts and replace(layer.experts, bias=False)
    return replace(
        layer, attention=replace(layer.attention, qk_norm=False), experts=experts, norms=0, vector_parameters=0
    )


def _left_out(model: Model, built: Model) -> Iterator[str]:
    if model.vision:
        yield "its vision tower"
    if more := model.parameters - model.vision_parameters - built.parameters:
        yield f"its own norms and biases ({abs(more):,} parameters {'more' if more > 0 else 'fewer'} than Megatron's)"
    elif model.family not in _SAME_LAYERS:
        yield f"whatever the {model.family} family computes otherwise than a GPT or a Llama"


def _sizes(launch: Launch) -> Wanted:
    model, multiple = launch.model, launch.framework.constraints.vocab_multiple
    padding = -model.vocab % (multiple * (launch.layout.tp or 1))
    dense = next((layer.mlp_width for layer in model.layers if not layer.experts), None)
    return {
        "--num-layers": len(model.layers),
        "--hidden-size": model.hidden,
        "--ffn-hidden-size": dense or next(layer.experts.width for layer in model.layers if layer.experts),
        "--mtp-num-layers": model.mtp_layers or None,
        "--vocab-size": model.vocab,
        # Without it the tokenizer would decide, and a model's vocabulary is often larger than its tokenizer's.
        "--padded-vocab-size": model.vocab + padding,
        "--make-vocab-size-divisible-by": multiple,
        "--untie-embeddings-and-output-weights": not model.tied,
    }


def _attention(model: Model, design: Design) -> Wanted:
    attention = model.layers[0].attention
    wanted: Wanted = {"--num-attention-heads": attention.heads}
    if latent := attention.latent:
        wanted |= {
            "--multi-latent-attention": True,
            "--q-lora-rank": latent.q_rank or None,
            "--kv-lora-rank": latent.kv_rank,
            "--qk-head-dim": attention.head_dim - latent.rope_dim,
            "--qk-pos-emb-head-dim": latent.rope_dim,
            "--v-head-dim": attention.value_dim,
        }
    elif attention.kv_heads < attention.heads:
        wanted |= {"--group-query-attention": True, "--num-query-groups": attention.kv_heads}
    windows = [layer.attention.window for layer in model.layers]
    window = next(filter(None, windows), None)
    pattern = None if not window or all(windows) else list_text([each is not None for each in windows])
    return wanted | {
        "--kv-channels": attention.value_dim if latent else attention.head_dim,
        "--qk-layernorm": attention.qk_norm or latent is not None,
        "--window-size": window and f"{window - 1},0",
        "--window-attn-skip-freq": pattern,
        "--softmax-type": design.sinks and "learnable",
    }


def _layer(model: Model, design: Design, departures: list[str]) -> Wanted:
    gated, limit = model.layers[0].gated, design.activation_limit
    # The config of gpt-oss says SiLU, but its code has a steeper sigmoid, and adds 1 to the linear half.
    is_quick = gated and (model.family == "gpt_oss" or design.activation == "quick_gelu")
    flag = (
        "--quick-geglu"
        if is_quick
        else "--swiglu"
        if gated
        else ("--squared-relu" if design.activation == "relu2" else "")
    )
    activation = ACTIVATIONS.get(flag, "gelu")
    same = _GELUS if activation == "gelu" else (activation, "silu", "swish") if gated else (activation,)
    if design.activation not in (None, *same):
        departures.append(f"the activation is {activation}, since no flag gives {design.activation}")
    if design.norm_eps is None:
        departures.append("the model's config gives no epsilon for its norms: add --norm-epsilon")
    has_biases = design.mlp_bias or has_biased_experts(model)
    return {
        "--normalization": "RMSNorm" if design.norm == "rms" else "LayerNorm",
        "--norm-epsilon": design.norm_eps,
        flag: bool(flag),
        "--glu-linear-offset": 1.0 if is_quick else None,
        "--activation-func-clamp-value": limit if gated else None,
        "--disable-bias-linear": not has_biases,
        "--add-qkv-bias": design.qkv_bias and not has_biases,
        "--attention-dropout": design.attention_dropout,
        "--hidden-dropout": design.hidden_dropout,
    }


def _positions(launch: Launch, design: Design, departures: list[str]) -> Wanted:
    model, rotary = launch.model, design.rotary
    if 0 < model.learned_positions < launch.seq_len:
        raise InputError(
            f"{model.name} has {model.learned_positions} learned positions, too few for seq_len={launch.seq_len}"
        )
    longest = model.learned_positions or max(design.max_positions or 0, launch.seq_len)
    kind = "learned_absolute" if model.learned_positions else "rope" if rotary else "none"
    wanted: Wanted = {"--max-position-embeddings": longest, "--position-embedding-type": kind}
    if rotary is None:
        return wanted
    if rotary.base is None:
        departures.append("the model's config gives no base for its rotary positions: add --rotary-base")
    is_latent = model.layers[0].attention.latent is not None
    return wanted | {
        "--rotary-base": rotary.base and round(rotary.base),
        "--rotary-percent": None if is_latent or rotary.share == 1 else rotary.share,
        **(_latent_stretch if is_latent else _stretch)(launch, rotary, departures),
    }


def _stretch(launch: Launch, rotary: Rotary, departures: list[str]) -> Wanted:
    lacks, factor = DIALECTS[launch.framework.version].lacks, rotary.factor or 1.0
    if rotary.scaling == "llama3" and rotary.original_positions in (None, LLAMA3_POSITIONS):
        if factor != 8 and "--rope-scaling-factor" in lacks:
            departures.append(f"rotary positions are stretched 8 times, not {factor:g}: that takes megatron@0.21")
        return {"--use-rope-scaling": True, "--rope-scaling-factor": factor}
    if rotary.scaling == "linear" and factor.is_integer():
        return {"--rotary-seq-len-interpolation-factor": int(factor)}
    if rotary.scaling == "yarn" and "--position-embedding-type yarn" not in lacks:
        return _yarn(rotary) | {
            "--position-embedding-type": "yarn",
            "--yarn-original-max-position-embeddings": rotary.original_positions,
            "--yarn-beta-fast": rotary.beta_fast,
            "--yarn-beta-slow": rotary.beta_slow,
            "--no-yarn-correction-range-round-to-int": not rotary.truncate,
        }
    if rotary.scaling:
        departures.append(f"rotary positions are not stretched, since no flag gives this {rotary.scaling} scaling")
    return {}


def _latent_stretch(launch: Launch, rotary: Rotary, departures: list[str]) -> Wanted:
    """Latent attention has a fused kernel for YaRN only, and YaRN with a factor of 1 is no stretch."""
    if rotary.scaling != "yarn":
        if rotary.scaling:
            departures.append(f"rotary positions are not stretched, since no flag gives this {rotary.scaling} scaling")
        return {"--rope-type": "yarn", "--rotary-scaling-factor": 1.0}
    fixed = {"beta_fast": 32, "beta_slow": 1}
    if "--original-max-position-embeddings" in DIALECTS[launch.framework.version].lacks:
        fixed["original_positions"] = 4096
    for name, value in fixed.items():
        if getattr(rotary, name) not in (None, value):
            departures.append(f"YaRN's {name} is {value}, since no flag sets it to {getattr(rotary, name):g}")
    return {"--rope-type": "yarn", **_yarn(rotary), "--original-max-position-embeddings": rotary.original_positions}


def _yarn(rotary: Rotary) -> Wanted:
    return {
        "--rotary-scaling-factor": rotary.factor,
        "--mscale": rotary.mscale,
        "--mscale-all-dim": rotary.mscale_all_dim,
    }


def _experts(model: Model, router: Router, departures: list[str]) -> Wanted:
    sparse = [layer.experts is not None for layer in model.layers]
    if not any(sparse):
        return {}
    experts, shared = next((layer.experts, layer.mlp_width) for layer in model.layers if layer.experts)
    score = router.score if router.score in ("softmax", "sigmoid") else "sigmoid"
    if score != router.score or (score == "sigmoid" and not router.normalized):
        departures.append(f"the router has normalized sigmoid scores, since no flag gives this {router.score} router")
    is_grouped = router.top_groups < router.groups
    return {
        "--num-experts": experts.count,
        "--moe-router-topk": experts.top_k,
        "--moe-ffn-hidden-size": experts.width,
        "--moe-shared-expert-intermediate-size": shared or None,
        "--moe-shared-expert-gate": router.shared_gate and shared > 0,
        "--moe-layer-freq": None if all(sparse) else list_text(sparse),
        "--moe-router-score-function": score,
        # A softmax over a single chosen expert is constant, so Megatron wants it taken before the choice.
        "--moe-router-pre-softmax": score == "softmax" and (not router.normalized or experts.top_k == 1),
        "--moe-router-topk-scaling-factor": None if router.scale == 1 else router.scale,
        "--moe-router-num-groups": is_grouped and router.groups,
        "--moe-router-group-topk": is_grouped and router.top_groups,
        "--moe-router-enable-expert-bias": router.balancing_bias and score == "sigmoid",
    }
