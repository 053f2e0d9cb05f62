"""The `Trainer` of transformers on Accelerate's FSDP2. The version is Accelerate's, since the rules are."""

from msgspec.structs import replace

from loadmaster import limits
from loadmaster.hardware.gpu import Gpu
from loadmaster.models import Model
from loadmaster.training.frameworks.features import filled_window
from loadmaster.training.frameworks.framework import Framework, Rules
from loadmaster.training.runtime import Recipe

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


def suits_sdpa(model: Model, recipe: Recipe, seq_len: int) -> bool:
    """PyTorch's own attention takes a window, or the ends of samples, as a mask, with which it skips no blocks."""
    windowed = any(filled_window(layer, seq_len) for layer in model.layer_kinds)
    return model.family not in WITHOUT_SDPA and not windowed and not recipe.packs_samples


def with_its_kernels(recipe: Recipe, gpu: Gpu, model: Model) -> Recipe:
    """Without flash attention, `sdpa` runs its memory-efficient kernel, which is priced as the first flash kernel."""
    has_sdpa = suits_sdpa(model, recipe, limits.SEQ_LEN)
    has_flash = has_sdpa or model.family in NEED_FLEX or model.family not in WITHOUT_FLASH
    return replace(
        recipe,
        attention=recipe.attention if has_flash else "plain",
        grouped_experts=model.family not in WITHOUT_GROUPED_EXPERTS,
        attention_without_flash="flash1" if has_sdpa else "plain",
    )


def _narrowed(rules: Rules, gpu: Gpu, model: Model, recipe: Recipe, seq_len: int) -> Rules:
    """Its context parallelism is a ring around that one kernel. Its tensor parallelism has no loss scaling."""
    context = suits_sdpa(model, recipe, seq_len) and recipe.attention != "flash3"
    tensor = model.family in SPLIT_BY_TENSOR and recipe.loss != "chunked" and recipe.precision != "fp16"
    rules = replace(rules, tensor=tensor, context=context)
    if recipe.has_frozen_weights or recipe.offload != "none":
        # A model that splits itself is sharded as it loads, before anything can be frozen or added.
        rules = replace(rules, tensor=False)
    if recipe.offload != "none":
        return replace(rules, zero=(3,), offloads_only_shards=True)
    if _needs_whole_tensors(recipe):
        return replace(rules, zero=(0,), tensor=False, context=False)
    return rules


def _needs_whole_tensors(recipe: Recipe) -> bool:
    """FSDP shards no integer weights, and these two optimizers do not take its tensors."""
    return recipe.quantization == "int8" or recipe.optimizer in ("adamw-8bit", "adafactor")


VERSIONS = (
    Framework(
        name="transformers",
        version="1.16",
        rules=Rules(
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
        recipe=Recipe(fused_norm=False, cast_on_gather=True, stops_recompute_early=True, gathers_logits=True),
        freezes=True,
        optimizers=("adamw-8bit", "sgd", "adafactor"),
        offloads=("parameters",),
        packing="sampler",
        narrowed=_narrowed,
        exported=with_its_kernels,
    ),
)
