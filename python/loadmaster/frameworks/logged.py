"""The framework behind a logged run, which may be one that loadmaster does not plan for."""

from msgspec.structs import replace

from loadmaster.frameworks import VERSIONS, load_framework
from loadmaster.frameworks.framework import Framework, Rules
from loadmaster.records.recipe import Recipe


def _priced_only(name: str, recipe: Recipe) -> Framework:
    return Framework(name=name, version="", rules=Rules(free_expert_tp=True), recipe=recipe)


_MEGATRON = VERSIONS["megatron"][0]
# NVIDIA's performance recipes reduce gradients in 16 bits, and dispatch with DeepEP beside other work.
_NEMO = replace(
    _MEGATRON,
    version="",
    recipe=replace(_MEGATRON.recipe, grad_precision="bf16", dispatcher="deepep", overlap_ep=True),
)
_MEGATRON_DEEPSPEED = _priced_only("megatron-deepspeed", Recipe(fused_pointwise=True, grad_precision="bf16"))
# Composer's published runs have the speed of the first flash kernel, which its Triton attention was based on.
_COMPOSER = _priced_only(
    "composer",
    Recipe(attention="flash1", loss="fused", grad_precision="bf16", cast_on_gather=True, stops_recompute_early=True),
)
# From the source of Aleph Alpha's Scaling: the head gathers its output, and the optimizer reduces after the last pass.
_SCALING = _priced_only(
    "aa-scaling", Recipe(grad_precision="bf16", overlap_dp=False, gathers_logits=True, all_reduces_gradients=True)
)
# Whoever publishes a run has fused its kernels, and seen to the experts' traffic if there is any.
_UNKNOWN = _priced_only(
    "unknown", Recipe(fused_pointwise=True, grad_precision="bf16", dispatcher="deepep", overlap_ep=True)
)

# The first word that a name contains decides. A log without a version is taken to be from the oldest one known,
# since what has been published is older than what is installed today.
_BY_WORD = {
    "megatron-deepspeed": _MEGATRON_DEEPSPEED,
    **dict.fromkeys(("nemo", "bridge"), _NEMO),
    **{name: versions[0] for name, versions in VERSIONS.items()},
    "mcore": _MEGATRON,
    **dict.fromkeys(("accelerate", "hugging"), VERSIONS["transformers"][0]),
    **dict.fromkeys(("composer", "foundry"), _COMPOSER),
    "aa-scaling": _SCALING,
}


def logged_framework(text: str | None, *, sharded: bool) -> Framework:
    """The nearest known framework, or sensible defaults. `sharded` says that the run used ZeRO-2 or ZeRO-3."""
    name, at, version = (text or "").casefold().replace("_", "-").partition("@")
    for word, framework in _BY_WORD.items():
        if word in name:
            return load_framework(f"{framework.name}@{version}") if at and framework.version else framework
    return replace(_UNKNOWN, recipe=replace(_UNKNOWN.recipe, cast_on_gather=sharded))
