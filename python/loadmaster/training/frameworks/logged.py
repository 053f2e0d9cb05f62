"""The framework behind a logged run, which may be one that loadmaster does not plan for."""

import re
from difflib import get_close_matches

from msgspec.structs import replace

from loadmaster.errors import warn
from loadmaster.training.frameworks import VERSIONS
from loadmaster.training.frameworks.framework import Constraints, Framework
from loadmaster.training.runtime import RuntimeConfig
from loadmaster.units import shown
from loadmaster.words import squeeze


def _priced_only(name: str, runtime: RuntimeConfig) -> Framework:
    return Framework(name=name, version="", constraints=Constraints(free_expert_tp=True), runtime=runtime)


_MEGATRON, _TORCHTITAN = VERSIONS["megatron"][-1], VERSIONS["torchtitan"][-1]
# NVIDIA's performance recipes reduce gradients in 16 bits, and dispatch with DeepEP beside other work.
_NEMO = replace(
    _MEGATRON,
    name="nemo",
    version="",
    runtime=replace(_MEGATRON.runtime, grad_precision="bf16", dispatcher="deepep", overlap_ep=True),
)
_EARLIER_TORCHTITAN = replace(_TORCHTITAN, version="", runtime=replace(_TORCHTITAN.runtime, loss="plain"))
_MEGATRON_DEEPSPEED = _priced_only("megatron-deepspeed", RuntimeConfig(fused_pointwise=True, grad_precision="bf16"))
# Composer's published runs have the speed of the first flash kernel, which its Triton attention was based on.
_COMPOSER = _priced_only(
    "composer",
    RuntimeConfig(
        attention="flash1", loss="fused", grad_precision="bf16", cast_on_gather=True, stops_recompute_early=True
    ),
)
# From the source of Aleph Alpha's Scaling: the head gathers its output, and the optimizer reduces after the last pass.
_SCALING = _priced_only(
    "aa-scaling",
    RuntimeConfig(grad_precision="bf16", overlap_dp=False, gathers_logits=True, all_reduces_gradients=True),
)
# Whoever publishes a run has fused its kernels, and seen to the experts' traffic if there is any.
_UNKNOWN = _priced_only(
    "unknown", RuntimeConfig(fused_pointwise=True, grad_precision="bf16", dispatcher="deepep", overlap_ep=True)
)

# The first word that a name contains decides.
_BY_WORD = {
    "megatrondeepspeed": _MEGATRON_DEEPSPEED,
    **dict.fromkeys(("nemo", "bridge"), _NEMO),
    **{name: versions[-1] for name, versions in VERSIONS.items()},
    "mcore": _MEGATRON,
    **dict.fromkeys(("accelerate", "hugging"), VERSIONS["transformers"][-1]),
    **dict.fromkeys(("composer", "foundry"), _COMPOSER),
    "aascaling": _SCALING,
    "fsdp": replace(
        _UNKNOWN,
        constraints=replace(_UNKNOWN.constraints, zero=(3,)),
        runtime=replace(_UNKNOWN.runtime, cast_on_gather=True),
    ),
}


def logged_framework(text: str | None, *, sharded: bool) -> Framework:
    """The nearest known framework, or sensible defaults. `sharded` says that the run used ZeRO-2 or ZeRO-3."""
    written, _, version = (text or "").casefold().partition("@")
    name = squeeze(written)
    known = next((framework for word, framework in _BY_WORD.items() if word in name), None)
    if known is None:
        for close in get_close_matches(name[:100], VERSIONS, n=1, cutoff=0.8):
            warn(f"the framework {shown(text)} is priced as an unknown one: did you mean {close!r}?")
        return replace(_UNKNOWN, runtime=replace(_UNKNOWN.runtime, cast_on_gather=sharded))
    # Most published logs are older than the chunked loss, so it takes a version to claim it.
    if known is _TORCHTITAN and not re.match(r"v?(0\.([3-9]|[1-9][0-9])|[1-9][0-9]*\.)", version):
        return _EARLIER_TORCHTITAN
    return known
