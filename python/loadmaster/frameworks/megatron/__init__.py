"""Megatron-LM and megatron-core, with Transformer Engine. NeMo and Megatron Bridge run on it."""

from msgspec.structs import replace

from loadmaster.frameworks.features import has_biased_experts, is_latent
from loadmaster.frameworks.framework import Framework, Rules
from loadmaster.inputs.gpu import Gpu
from loadmaster.inputs.model import Model
from loadmaster.records.recipe import Recipe


def _narrowed(rules: Rules, gpu: Gpu, model: Model, recipe: Recipe, seq_len: int) -> Rules:
    """It cannot split experts that have biases. Only its distributed optimizer offloads, and Muon needs no FSDP."""
    if recipe.offload != "none" or recipe.optimizer == "muon":
        rules = replace(rules, zero=(1,) if recipe.offload != "none" else (1, 0), hybrid_from_zero=None)
    return replace(rules, free_expert_tp=False, splits_experts=False) if has_biased_experts(model) else rules


def _exported(recipe: Recipe, model: Model) -> Recipe:
    """Its own fused loss is the one that every version accepts. It turns TP overlap off for latent attention."""
    return replace(recipe, upcasts_logits=True, overlap_tp=recipe.overlap_tp and not is_latent(model))


_CURRENT = Framework(
    name="megatron",
    version="0.21",
    rules=Rules(
        # ZeRO-2 and ZeRO-3 are Megatron-FSDP, whose documented partners are tensor, context and expert parallelism.
        zero_with_pipeline=1,
        hybrid_from_zero=1,
        recompute_counts="one-count",
        copies_kv_heads=True,
        free_expert_tp=True,
        experts_need_sequence=True,
        two_stages_need_overlap=True,
        vocab_multiple=128,
    ),
    recipe=Recipe(
        attention="flash3", loss="fused", fused_pointwise=True, spares_further_predictions=True, overlap_tp=True
    ),
    # Before Blackwell, tp and cp want CUDA_DEVICE_MAX_CONNECTIONS=1, and FSDP refuses that value. Megatron
    # only warns, but tensor traffic then does not overlap as it is priced.
    fsdp_with_tensor_needs_blackwell=True,
    narrowed=_narrowed,
    exported=_exported,
)

VERSIONS = (
    replace(_CURRENT, version="0.15", rules=replace(_CURRENT.rules, copies_kv_heads=False)),
    replace(_CURRENT, version="0.16"),
    _CURRENT,
)
