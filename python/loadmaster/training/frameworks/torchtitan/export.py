"""A launch as a script that writes torchtitan's config module and runs it."""

import re
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any

from loadmaster.models.design import Design, Rotary
from loadmaster.models.layers import attention_of
from loadmaster.training.frameworks.export import (
    Code,
    block,
    call,
    hybridep_variables,
    known,
    needs,
    script,
    write_file,
)
from loadmaster.training.frameworks.framework import Export, Launch, has_experts
from loadmaster.training.frameworks.torchtitan.flavors import LOSS_CHUNKS, Match, match
from loadmaster.training.layout import V_SCHEDULES

_MODULE = "loadmaster_titan"
_USAGE = "Run it on every node. Its arguments go to torchtitan, such as --checkpoint.enable."
_SCHEDULES = {"1f1b": "1F1B", "interleaved": "Interleaved1F1B", "gpipe": "GPipe"}
_SCHEDULES |= {"zbv": "ZBVZeroBubble", "dualpipev": "DualPipeV"}
_CHECKPOINTS = {"none": "None", "selective": "SelectiveAC.Config()", "full": "FullAC.Config()"}
_IMPORTS = {
    "dataclasses": ("replace",),
    "functools": ("partialmethod",),
    "torchtitan.components.loss": ("ChunkedLossWrapper", "CrossEntropyLoss"),
    "torchtitan.components.optimizer": ("default_adamw",),
    "torchtitan.components.quantization": (
        *("Float8GroupedExpertsConverter", "Float8LinearConverter"),
        *("MXFP8GroupedExpertsConverter", "MXFP8LinearConverter", "NVFP4LinearConverter"),
    ),
    "torchtitan.components": ("metrics",),
    "torchtitan.config": ("CompileConfig", "ParallelismConfig", "TrainingConfig"),
    "torchtitan.distributed.activation_checkpoint": ("FullAC", "SelectiveAC"),
    "torchtitan.hf_datasets.text_datasets": ("HuggingFaceTextDataLoader",),
    "torchtitan.models": ("deepseek_v3", "gpt_oss", "llama3", "qwen3", "qwen3_5"),
    "torchtitan.models.common": ("RMSNorm", "RoPE"),
    "torchtitan.models.common.moe": ("TokenChoiceTopKRouter",),
    "torchtitan.tools": ("utils",),
    "torchtitan.trainer": ("Trainer",),
}
_SCALINGS = {"llama3": "llama3", "deepseek_v3": "yarn", "gpt_oss": "yarn"}
"""The scaling that a package has in full. YaRN also changes the attention's scale, which the others leave out."""
_INHERITED = {
    "deepseek_v3": {
        "mscale": Code("last.attention.mscale"),
        **{f"router_{name}": Code(f"last.moe.router.{name}") for name in ("score_func", "route_scale", "route_norm")},
        "non_blocking_capacity_factor": Code("None"),
    },
    "gpt_oss": {"load_balance_coeff": Code("last.moe.load_balance_coeff")},
}
"""The arguments of a builder that do not follow from a model's shape, as read from the `last` layer of a flavor."""
_NOT_IN_FP8 = ["lm_head", "router.gate", "vision_encoder"]
_IN_BLOCKS = ["attention", "feed_forward", "shared_experts.w", *(f"delta_net.in_proj_{part}" for part in "qkvz")]
_IN_BLOCKS.append("delta_net.out_proj")
_FOR_A_MICRO_BATCH = """
def pipeline(model, split=spec.pipelining_fn, **options):
    # torchtitan would size the dispatcher's buffer for all the micro-batches of a step.
    for module in model.modules():
        if hasattr(module, "token_dispatcher"):
            module.token_dispatcher.num_max_tokens_per_rank = {tokens}
    return split(model, **options)

spec.pipelining_fn = pipeline"""
_TEXT_ONLY = """\
# The model asks for these even of a loader that has only text.
ids = {"image_id": -1, "video_id": -1}
qwen3_5.Qwen35Model.forward = partialmethod(qwen3_5.Qwen35Model.forward, special_tokens=ids)"""
_FLASH_2 = """\
# Otherwise it asks for the newest FlashAttention that the GPU could run.
utils.get_cuda_flash_attention_impl = lambda: None"""
_LOG_RANK = """\
# torchtitan looks for DualPipeV's loss on the last stage, and the first has it.
metrics._get_metrics_rank = lambda **_: 0"""
_STATE = """
def state(kind, **fields):
    for _, config, _, _ in spec.model.traverse(kind):
        for name, value in fields.items():
            setattr(config, name, value)
"""


def write(launch: Launch) -> Export:
    """The module has a function for the model, and one for the whole config."""
    found = match(launch.model)
    model_spec = block("def model_spec():", _model_spec(launch, found))
    functions = f"{model_spec}\n\n\n{block('def plan():', [f'return {_config(launch)}'])}"
    words = set(re.findall(r"\w+", functions))
    used = {module: [name for name in names if name in words] for module, names in _IMPORTS.items()}
    imports = "".join(f"from {module} import {', '.join(names)}\n" for module, names in used.items() if names)
    variables = needs(
        HF_ASSETS="the folder with the tokenizer",
        DATASET="the name of a dataset that torchtitan knows",
        LEARNING_RATE="the peak learning rate",
    )
    if _dispatcher(launch) == "hybridep":
        variables += f"\n{hybridep_variables(launch, launch.layout.ep or 1)}"
    sections = [variables, write_file(f"{_MODULE}.py", f"import os\n{imports}\n\n{functions}")]
    run = f'-m torchtitan.train --module {_MODULE} --config plan "$@"'
    return script(launch, _USAGE, list(_departures(launch, found)), sections, [run])


def _config(launch: Launch) -> Code:
    layout, runtime = launch.layout, launch.runtime
    training = call(
        "TrainingConfig",
        seq_len=launch.seq_len,
        global_batch_size=launch.global_batch,
        # A pipeline splits the local batch. Without one, the trainer accumulates local batches up to the global one.
        local_batch_size=layout.micro_batch if layout.pp == 1 else launch.global_batch // (layout.dp or 1),
        steps=launch.steps,
        dtype="bfloat16" if runtime.state_precision == "bf16" else "float32",
        mixed_precision_param="float32" if runtime.precision == "fp32" else "bfloat16",
        mixed_precision_reduce="float32",
        enable_cpu_offload=runtime.offload != "none",
        disable_cuda_graphs=runtime.cuda_graphs == "none",
    )
    kind = "deepseek_v3.MTPLoss" if launch.model.mtp_layers else "CrossEntropyLoss"
    loss = call(f"{kind}.Config", global_vocab_size=launch.model.vocab)
    if runtime.loss == "chunked":
        loss = call("ChunkedLossWrapper.Config", num_chunks=LOSS_CHUNKS, loss_fn=loss)
    compiles = layout.schedule not in V_SCHEDULES  # A compiled layer's backward pass cannot be split.
    return call(
        "Trainer.Config",
        model_spec=Code("model_spec()"),
        hf_assets_path=Code('os.environ["HF_ASSETS"]'),
        dataloader=call("HuggingFaceTextDataLoader.Config", dataset=Code('os.environ["DATASET"]')),
        optimizer=call("default_adamw", lr=Code('float(os.environ["LEARNING_RATE"])')),
        training=training,
        parallelism=_parallelism(launch),
        activation_checkpoint=Code(_CHECKPOINTS[layout.recompute or "none"]),
        compile=call(
            "CompileConfig", enable=compiles, components=["model", "loss"], enable_async_tensor_parallel=False
        ),
        loss=loss,
    )


def _parallelism(launch: Launch) -> Code:
    layout, layers = launch.layout, (f"layers.{index}" for index in count())
    first, *others = layout.layer_counts or [()]
    counts = chain(first, others[0][::-1]) if layout.schedule in V_SCHEDULES else chain(first, *others)
    modules = [list(islice(layers, size)) for size in counts]
    modules[0][:0] = ["vision_encoder", "tok_embeddings"] if launch.model.vision else ["tok_embeddings"]
    modules[-1] += ["norm", "lm_head"]
    pipeline = {
        "pipeline_parallel_schedule": _SCHEDULES[layout.schedule or "1f1b"],
        "pipeline_parallel_microbatch_size": layout.micro_batch,
        "module_fqns_per_model_part": modules,
    }
    return call(
        "ParallelismConfig",
        data_parallel_replicate_degree=launch.replicas,
        data_parallel_shard_degree=layout.dp_shard,
        # "always" would free the head as well, and a pipeline's stages, which the estimate keeps gathered.
        fsdp_reshard_after_forward="default" if layout.zero == 3 and layout.pp == 1 else "never",
        tensor_parallel_degree=layout.tp,
        enable_sequence_parallel=layout.sequence_parallel,
        context_parallel_degree=layout.cp,
        context_parallel_load_balancer="headtail",
        expert_parallel_degree=layout.ep,
        pipeline_parallel_degree=layout.pp,
        **(pipeline if layout.pp != 1 else {}),
    )


def _dispatcher(launch: Launch) -> str:
    """torchtitan refuses the others where no tokens travel."""
    is_plain = launch.runtime.dispatcher == "alltoall" or launch.layout.ep == 1
    return "standard" if is_plain else launch.runtime.dispatcher


def _converters(launch: Launch) -> Iterator[Code]:
    runtime, compiled = launch.runtime, {"model_compile_enabled": True}
    if runtime.precision == "nvfp4":
        yield call("NVFP4LinearConverter.Config", fqns=_IN_BLOCKS, **compiled)
    elif runtime.precision in ("fp8", "mxfp8") and runtime.fp8_recipe == "mxfp8":
        yield call("MXFP8LinearConverter.Config", fqns=_IN_BLOCKS, **compiled)
        if has_experts(launch.model):
            yield call("MXFP8GroupedExpertsConverter.Config", pad_multiple=128, **compiled)
    elif runtime.precision == "fp8":
        yield call("Float8LinearConverter.Config", filter_fqns=_NOT_IN_FP8, **compiled)
        if has_experts(launch.model):
            yield call("Float8GroupedExpertsConverter.Config", **compiled)


def _model_spec(launch: Launch, found: Match) -> Iterator[str]:
    model, kernels = launch.model, {"attn_backend": "flex"}
    if launch.runtime.attention == "flash3":
        # Both reach the kernel of the GPU's generation, but only FlexAttention splits a sequence over GPUs.
        kernels["attn_backend"] = "varlen" if launch.layout.cp == 1 else "flex_flash"
    elif launch.layout.schedule in V_SCHEDULES:  # FlexAttention is always compiled.
        kernels["attn_backend"] = "varlen"
        yield _FLASH_2
    if launch.layout.schedule == "dualpipev":
        yield _LOG_RANK
    if has_experts(model):
        kernels["moe_comm_backend"] = _dispatcher(launch)
    registry = f"{found.package}.model_registry"
    yield f"spec = {call(registry, flavor=found.flavor, **kernels, num_mtp_layers=model.mtp_layers or None)}"
    if not found.exact:
        yield from _resized(launch, found, kernels)
    if model.vision:
        yield _TEXT_ONLY
    yield _STATE
    for kind, fields in _design(model.design or Design(), found.package, launch.seq_len).items():
        if known(fields):
            yield call("state", kind=Code(f"{kind}.Config"), **fields)
    yield from (f"spec.model = {config}.build().convert(spec.model)" for config in _converters(launch))
    if _dispatcher(launch) != "standard" and (layout := launch.layout).pp != 1:
        tokens = (layout.micro_batch or 1) * launch.seq_len // ((layout.cp or 1) * (layout.tp or 1))
        yield _FOR_A_MICRO_BATCH.format(tokens=tokens)
    yield "return spec"


def _resized(launch: Launch, found: Match, kernels: dict[str, str]) -> Iterator[str]:
    model, package, attention = launch.model, found.package, attention_of(launch.model.layers[0])
    yield 'spec.flavor = "resized"'
    yield "model, last = spec.model, spec.model.layers[-1]"
    yield f"model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = {model.vocab}"
    yield f"model.dim = model.tok_embeddings.embedding_dim = model.lm_head.in_features = {model.hidden}"
    yield "model.norm.normalized_shape = model.dim"
    if package != "qwen3":  # Only there does the head's first value not depend on its width.
        yield f"model.lm_head.param_init = {package}._output_linear_init(model.dim)"
    rotated = attention.latent.rope_dim if attention.latent else attention.head_dim
    rope = Code(f"replace(last.attention.rope, dim={rotated})")
    layers = call(f"{package}.{found.function}", **found.sizes, **kernels, **_INHERITED.get(package, {}), rope=rope)
    yield f"model.layers = {layers}"
    if model.mtp_layers:
        arguments = f"model.layers[-1], dim=model.dim, num_mtp_layers={model.mtp_layers}"
        yield f"model.mtp_layers = deepseek_v3._build_mtp_layers({arguments})"


def _is_whole(design: Design) -> bool:
    """A config that leaves these out gives only sizes, so its silence on the rest means nothing."""
    return bool(design.norm_eps and design.rotary and design.rotary.base)


def _design(design: Design, package: str, seq_len: int) -> dict[str, dict[str, Any]]:
    """What the model's own config says beyond its shapes, for each kind of config in torchtitan's model."""
    by_kind: dict[str, dict[str, Any]] = {
        "RoPE": {"max_seq_len": seq_len} | _rotary(design.rotary or Rotary(), package),
        "RMSNorm": {"eps": design.norm_eps},
    }
    if (router := design.router) and package == "qwen3":
        by_kind["TokenChoiceTopKRouter"] = {"route_norm": router.normalized}
    if router and package == "deepseek_v3" and _is_whole(design):
        by_kind["TokenChoiceTopKRouter"] = {
            "score_func": router.score,
            "route_norm": router.normalized,
            "route_scale": router.scale,
            "num_expert_groups": router.groups if router.groups > 1 else Code("None"),
            "num_limited_groups": router.top_groups if router.groups > 1 else Code("None"),
        }
    if package == "deepseek_v3" and design.rotary:
        by_kind["deepseek_v3.Attention"] = {"mscale": design.rotary.mscale_all_dim}
    return by_kind


def _rotary(rotary: Rotary, package: str) -> dict[str, object]:
    if rotary.base is None:
        return {}
    fields: dict[str, object] = {"theta": rotary.base, "scaling": "none"}
    if rotary.scaling != _SCALINGS.get(package, ""):
        return fields
    if rotary.scaling == "llama3":
        original = {"original_max_position_embeddings": rotary.original_positions}
        return fields | {"scaling": "llama", "scaling_factor": rotary.factor} | original
    fields |= {"scaling": "yarn", "rope_factor": rotary.factor, "original_seq_len": rotary.original_positions}
    return fields | {"beta_fast": rotary.beta_fast, "beta_slow": rotary.beta_slow, "truncate": rotary.truncate}


def _departures(launch: Launch, found: Match) -> Iterator[str]:
    runtime, design, package = launch.runtime, launch.model.design or Design(), found.package
    rotary = design.rotary or Rotary()
    if not _is_whole(design) and not found.exact:
        yield (
            "the model's config has no rope_theta or no rms_norm_eps, so it takes what is missing, and any routing, "
            f"from torchtitan's {package} {found.flavor}"
        )
    if rotary.scaling and rotary.scaling != _SCALINGS.get(package):
        yield f"torchtitan's {package} has no {rotary.scaling} scaling of positions, which is left out"
    if launch.model.vision:
        yield "its loader has only text, so the vision tower sees no image: put MMDataLoader in its place for those"
    elif rotary.share != 1:
        yield "torchtitan rotates the whole of each head"
    if design.activation not in (None, "silu", "swish"):
        yield f"torchtitan's {package} has SiLU in place of {design.activation}"
    if launch.model.dropout:
        yield "torchtitan's models have no dropout"
    if runtime.attention not in ("flash2", "flash3"):
        yield f"torchtitan has no {runtime.attention} attention, and runs FlexAttention"
    if not runtime.overlap_dp:
        yield "torchtitan always overlaps its traffic with computation"
