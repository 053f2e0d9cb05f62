"""Megatron-LM and megatron-core, with Transformer Engine. NeMo and Megatron Bridge run on it."""

from msgspec.structs import replace

from loadmaster.errors import InputError
from loadmaster.hardware.gpu import Gpu
from loadmaster.hardware.gpu_fields import BEFORE_AMPERE
from loadmaster.models import Model
from loadmaster.training.frameworks.features import has_biased_experts, has_experts, has_sinks, is_latent
from loadmaster.training.frameworks.framework import Constraints, Framework
from loadmaster.training.runtime import RuntimeConfig

_PCIE_BYTES_PER_S = 64e9


def has_nvlink(gpu: Gpu) -> bool:
    """Between NVIDIA GPUs that Transformer Engine can overlap tensor-parallel traffic on."""
    return (
        gpu.architecture.startswith(("ampere", "hopper", "blackwell")) and gpu.scale_up_bytes_per_s > _PCIE_BYTES_PER_S
    )


def has_multicast(gpu: Gpu) -> bool:
    """CUDA's multicast takes Hopper or later, behind an NVSwitch. Boards with fewer than eight GPUs have no switch."""
    return has_nvlink(gpu) and gpu.architecture != "ampere" and gpu.scale_up_domain >= 8 and not gpu.full_mesh


def _narrowed(constraints: Constraints, gpu: Gpu, model: Model, runtime: RuntimeConfig, seq_len: int) -> Constraints:
    """It cannot split experts that have biases. Only its distributed optimizer offloads, and Muon needs no FSDP."""
    if runtime.offload != "none" and runtime.precision == "fp8":
        raise InputError("megatron offloads fp8 weights only with delayed scaling: plan with precision bf16")
    constraints = replace(constraints, two_stages_need_overlap=True)  # Not in the early versions behind logged runs.
    if runtime.offload != "none" or runtime.optimizer == "muon":
        constraints = replace(constraints, zero=(1,) if runtime.offload != "none" else (1, 0), hybrid_from_zero=None)
    return (
        replace(constraints, free_expert_tp=False, splits_experts=False) if has_biased_experts(model) else constraints
    )


def _narrowed_0_15(
    constraints: Constraints, gpu: Gpu, model: Model, runtime: RuntimeConfig, seq_len: int
) -> Constraints:
    """In fp16 it has no expert parallelism, nor the grouped products that selective recomputation needs."""
    if runtime.precision == "fp16" and has_experts(model):
        recompute = ("none", "full") if runtime.attention.startswith("flash") else constraints.recompute
        constraints = replace(constraints, expert=False, recompute=recompute)
    return _narrowed(constraints, gpu, model, runtime, seq_len)


def _exported(runtime: RuntimeConfig, gpu: Gpu, model: Model) -> RuntimeConfig:
    """Its own fused loss is the one that every version accepts. It turns TP overlap off for latent attention."""
    runtime = replace(runtime, upcasts_logits=True, overlap_tp=has_nvlink(gpu) and not is_latent(model))
    runtime = replace(runtime, grouped_experts=gpu.architecture not in BEFORE_AMPERE)
    # Transformer Engine's ring always overlaps, and takes neither sinks nor windows (`attn_forward_func_with_cp`).
    runtime = replace(runtime, cp_comm_type_without_overlap="all_gather")
    if has_sinks(model):
        return replace(runtime, cp_comm_type="a2a")
    has_windows = any(layer.attention.window for layer in model.layer_kinds)
    return replace(runtime, cp_comm_type="a2a_or_all_gather") if has_windows else runtime


_CURRENT = Framework(
    name="megatron",
    version="0.21",
    constraints=Constraints(
        # ZeRO-2 and ZeRO-3 are Megatron-FSDP, whose documented partners are tensor, context and expert parallelism.
        zero_with_pipeline=1,
        hybrid_from_zero=1,
        recompute_counts="one-count",
        copies_kv_heads=True,
        free_expert_tp=True,
        experts_need_sequence=True,
        vocab_multiple=128,
    ),
    runtime=RuntimeConfig(
        attention="flash3", loss="fused", fused_pointwise=True, spares_further_predictions=True, overlap_tp=True
    ),
    optimizers=("muon",),
    offloads=("optimizer",),
    # Before Blackwell, tp and cp want CUDA_DEVICE_MAX_CONNECTIONS=1, and FSDP refuses that value. Megatron
    # only warns, but tensor traffic then does not overlap as it is priced.
    fsdp_with_tensor_needs_blackwell=True,
    packing="own-loader",
    narrowed=_narrowed,
    exported=_exported,
)

VERSIONS = (
    replace(
        _CURRENT,
        version="0.15",
        optimizers=(),
        packing="none",
        constraints=replace(_CURRENT.constraints, copies_kv_heads=False),
        runtime=replace(_CURRENT.runtime, grouped_experts_need_bf16=True),
        narrowed=_narrowed_0_15,
    ),
    replace(_CURRENT, version="0.16", optimizers=(), packing="none"),
    _CURRENT,
)
