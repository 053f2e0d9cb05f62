"""The `Trainer` of transformers on Accelerate's FSDP2. The version is Accelerate's, since the rules are."""

from msgspec.structs import replace

from loadmaster.frameworks.features import filled_window
from loadmaster.frameworks.framework import Framework, Rules
from loadmaster.inputs.gpu import Gpu
from loadmaster.inputs.model import Model
from loadmaster.records.recipe import Recipe

SPLIT_BY_TENSOR = (
    *("apertus", "arcee", "cohere", "cohere2", "ernie4_5", "exaone4", "gemma", "gemma2", "gemma3_text", "granite"),
    *("llama", "ministral", "ministral3", "mistral", "nemotron", "olmo", "phi", "qwen2", "qwen3", "seed_oss"),
    *("smollm3", "starcoder2"),
)
"""The families whose plan in transformers 5.27 splits every product and gathers nothing within a layer."""
WITHOUT_SDPA = ("bloom", "gemma2", "gpt_neo", "gpt_oss", "mpt", "xglm")


def suits_sdpa(model: Model, seq_len: int) -> bool:
    """PyTorch's own attention takes a window as a mask, with which it skips no blocks."""
    windowed = any(filled_window(layer, seq_len) for layer in model.layer_kinds)
    return model.family not in WITHOUT_SDPA and not windowed


def _narrowed(rules: Rules, gpu: Gpu, model: Model, recipe: Recipe, seq_len: int) -> Rules:
    """Its context parallelism is a ring around that one kernel. Its tensor parallelism has no loss scaling."""
    context = suits_sdpa(model, seq_len) and recipe.attention != "flash3"
    tensor = model.family in SPLIT_BY_TENSOR and recipe.loss != "chunked" and recipe.precision != "fp16"
    rules = replace(rules, tensor=tensor, context=context)
    if recipe.has_frozen_weights or recipe.offload != "none":
        # A model that splits itself is sharded as it loads, before anything can be frozen or added.
        # Its cp ranks always shard the model. With little to train, zero=0 would win by gathers that were left out.
        rules = replace(rules, tensor=False, context_needs_zero=True)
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
        ),
        recipe=Recipe(fused_norm=False, cast_on_gather=True, stops_recompute_early=True, gathers_logits=True),
        narrowed=_narrowed,
    ),
)
