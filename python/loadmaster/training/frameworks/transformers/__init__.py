"""The `Trainer` of transformers on Accelerate's FSDP2. The version is Accelerate's, since the rules are."""

from msgspec.structs import replace

from loadmaster import limits
from loadmaster.hardware.gpu import Gpu
from loadmaster.models import Model
from loadmaster.training.frameworks.features import filled_window
from loadmaster.training.frameworks.framework import Constraints, Framework
from loadmaster.training.runtime import RuntimeConfig

SPLIT_BY_TENSOR = (
    *("apertus", "arcee", "cohere", "cohere2", "ernie4_5", "exaone4", "gemma", "gemma2", "gemma3_text", "granite"),
    *("llama", "ministral", "ministral3", "mistral", "nemotron", "olmo", "phi", "qwen2", "qwen3", "seed_oss"),
    *("smollm3", "starcoder2"),
)
"""The families whose plan in transformers 5.27 splits every product and gathers nothing within a layer."""
# `tests/heavy/exports/test_transformers.py` checks these lists.
WITHOUT_GROUPED_EXPERTS = ("dbrx", "llama4", "llama4_text")
WITHOUT_SDPA = ("bloom", "gemma2", "gpt_neo", "gpt_oss", "mpt", "xglm")
WITHOUT_FLASH = ("bloom", "deepseek_v32", "gemma3", "glm_moe_dsa", "llama4", "llama4_text", "mpt", "xglm")
NEED_FLEX = ("gemma3", "gpt_oss", "llama4", "llama4_text")
"""Their windows are skipped by no other kernel that installs with PyTorch, and flash-attn 2 cannot run them."""


def suits_sdpa(model: Model, runtime: RuntimeConfig, seq_len: int) -> bool:
    """PyTorch's own attention takes a window, or the ends of samples, as a mask, with which it skips no blocks."""
    windowed = any(filled_window(layer, seq_len) for layer in model.layer_kinds)
    return model.family not in WITHOUT_SDPA and not windowed and not runtime.packs_samples


def with_its_kernels(runtime: RuntimeConfig, gpu: Gpu, model: Model) -> RuntimeConfig:
    """Without flash attention, `sdpa` runs its memory-efficient kernel, which is priced as the first flash kernel."""
    has_sdpa = suits_sdpa(model, runtime, limits.SEQ_LEN)
    has_flash = has_sdpa or model.family in NEED_FLEX or model.family not in WITHOUT_FLASH
    return replace(
        runtime,
        attention=runtime.attention if has_flash else "plain",
        grouped_experts=model.family not in WITHOUT_GROUPED_EXPERTS,
        attention_without_flash="flash1" if has_sdpa else "plain",
    )


def _narrowed(constraints: Constraints, gpu: Gpu, model: Model, runtime: RuntimeConfig, seq_len: int) -> Constraints:
    """Its context parallelism is a ring around that one kernel. Its tensor parallelism has no loss scaling."""
    context = suits_sdpa(model, runtime, seq_len) and runtime.attention != "flash3"
    tensor = model.family in SPLIT_BY_TENSOR and runtime.loss != "chunked" and runtime.precision != "fp16"
    constraints = replace(constraints, tensor=tensor, context=context)
    if runtime.has_frozen_weights or runtime.offload != "none":
        # A model that splits itself is sharded as it loads, before anything can be frozen or added.
        constraints = replace(constraints, tensor=False)
    if runtime.offload != "none":
        return replace(constraints, zero=(3,), offloads_only_shards=True)
    if _needs_whole_tensors(runtime):
        return replace(constraints, zero=(0,), tensor=False, context=False)
    return constraints


def _needs_whole_tensors(runtime: RuntimeConfig) -> bool:
    """FSDP shards no integer weights, and these two optimizers do not take its tensors."""
    return runtime.quantization == "int8" or runtime.optimizer in ("adamw-8bit", "adafactor")


VERSIONS = (
    Framework(
        name="transformers",
        version="1.16",
        constraints=Constraints(
            sequence=False,
            expert=False,
            tensor_with_context=False,
            splits_whole_vocab=True,
            schedules=(),
            zero=(3, 2, 0),
            hybrid_from_zero=2,
            replicates_with_tensor=False,
            recompute=("none", "full"),
            context_needs_zero=True,
            trains_mtp="never",
        ),
        runtime=RuntimeConfig(fused_norm=False, cast_on_gather=True, stops_recompute_early=True, gathers_logits=True),
        freezes=True,
        optimizers=("adamw-8bit", "sgd", "adafactor"),
        offloads=("parameters",),
        packing="sampler",
        narrowed=_narrowed,
        exported=with_its_kernels,
    ),
)
