"""The layout and the runtime config that a set of flags gives."""

import re
from typing import Any, NamedTuple

from loadmaster import limits
from loadmaster.errors import InputError
from loadmaster.models import Model
from loadmaster.training.frameworks.features import has_experts, is_latent
from loadmaster.training.frameworks.megatron.flags import FORK_SIGNS, NOT_PRICED, OFF, ON, UNSET, Flags
from loadmaster.training.frameworks.megatron.pipeline import read_counts
from loadmaster.training.frameworks.megatron.recompute import selective_modules
from loadmaster.training.layout import Layout, SlotCounts

_ZERO = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}


class Outline(NamedTuple):
    """The little that the meaning of the other flags owes to the model."""

    layers: int
    mtp_layers: int
    has_experts: bool
    is_latent: bool


class Run(NamedTuple):
    """All but `dp` and `dp_shard`, which depend on the number of GPUs."""

    layout: Layout
    shard_groups: int
    runtime_fields: dict[str, Any]
    caveats: list[str]


def outline_of(model: Model) -> Outline:
    """Worked out once, since finding the edits reads a run many times."""
    return Outline(len(model.layer_order), model.mtp_layers, has_experts(model), is_latent(model))


def run_of(flags: Flags, model: Outline | None) -> Run:
    """Without a model, the layers are not placed."""
    caveats: list[str] = []
    is_sparse = model is not None and model.has_experts
    tp, cp = (flags.count(f"--{kind}-parallel-size", most=limits.RANKS) for kind in ("tensor-model", "context"))
    pp = flags.count("--pipeline-model-parallel-size", most=limits.LAYOUT["pp"])
    counts = model and read_counts(flags, pp, model.layers, model.mtp_layers, caveats)
    vpp, zero, attention = counts and len(counts), _zero(flags, caveats), _attention(flags)
    layout = Layout(
        tp=tp,
        cp=cp,
        pp=pp,
        vpp=vpp or None,
        **_expert_degrees(flags, tp, is_sparse=is_sparse),
        micro_batch=flags.count("--micro-batch-size", most=limits.GLOBAL_BATCH),
        zero=zero,
        sequence_parallel=tp > 1 and flags.on("--sequence-parallel"),
        schedule=None if not vpp else "1f1b" if vpp == 1 else "interleaved",
        layer_counts=counts,
        **(_recompute(flags, model, counts, attention, caveats) if model and counts else {}),
    )
    if layout.vpp != 1 and flags.optional("--microbatch-group-size-per-virtual-pipeline-stage") not in (None, pp):
        caveats.append("micro-batches are priced in rounds of one for each stage, not in the groups that it sets")
    runtime_fields = {
        **_numbers(flags),
        "attention": attention,
        "loss": "fused" if flags.on("--cross-entropy-loss-fusion") else "plain",
        "upcasts_logits": flags.text("--cross-entropy-fusion-impl") != "te",
        "dispatcher": _dispatcher(flags, layout, caveats) if is_sparse else "alltoall",
        "grouped_experts": not is_sparse or (flags.on("--moe-grouped-gemm") and not flags.on("--no-moe-grouped-gemm")),
        "fused_pointwise": _fuses(flags),
        "cast_on_gather": flags.on("--use-torch-fsdp2"),
        **_overlaps(flags, layout, model, caveats),
    }
    return Run(layout, flags.count("--num-distributed-optimizer-instances") if zero else 1, runtime_fields, caveats)


def not_priced(flags: Flags) -> list[str]:
    """The flags that change the cost in ways that the estimate has no term for."""
    found = []
    for flag, usual in NOT_PRICED.items():
        try:
            value = flags.text(flag)
        except InputError:
            value = ON
        if value != usual:
            # A flag without a usual value may take any text, which is not for a report to repeat.
            found.append(
                f"{flag} {value}" if usual not in (OFF, UNSET) and re.fullmatch(r"[a-z0-9_]{3,20}", value) else flag
            )
    return found


def is_fork(flags: Flags) -> bool:
    """Whether the run is on a version from before Megatron Core, or on a fork that keeps its own layers."""
    return any(map(flags.has, FORK_SIGNS)) or flags.on("--deepspeed")


def _expert_degrees(flags: Flags, tp: int, *, is_sparse: bool) -> dict[str, Any]:
    ep = flags.count("--expert-model-parallel-size", most=limits.RANKS)
    if not is_sparse:
        return {"ep": ep, "expert_tp": 1}
    if flags.on("--moe-tp-extend-ep"):
        return {"ep": ep * tp, "expert_tp": 1}
    is_whole = flags.on("--deepspeed") and not flags.on("--enable-expert-tensor-parallelism")
    return {
        "ep": ep,
        "expert_tp": flags.optional("--expert-tensor-parallel-size", most=limits.RANKS) or (1 if is_whole else tp),
    }


def _zero(flags: Flags, caveats: list[str]) -> int:
    stage = flags.optional("--zero-stage", least=0, most=3)
    if flags.on("--deepspeed"):
        if stage is None:
            caveats.append("DeepSpeed's config is not here, so its ZeRO stage is priced as 0: add --zero-stage")
        # Its pipeline engine shards the state of a bf16 optimizer even without ZeRO (`runtime/engine.py`).
        return stage or int(flags.on("--bf16") and not flags.on("--no-pipeline-parallel"))
    if stage:
        return stage
    if flags.on("--use-megatron-fsdp"):
        return _ZERO[flags.choice("--data-parallel-sharding-strategy", _ZERO)]
    if flags.on("--use-torch-fsdp2"):
        return 2 if flags.on("--torch-fsdp2-no-reshard-after-forward") else 3
    return int(flags.on("--use-distributed-optimizer"))


def _recompute(flags: Flags, model: Outline, counts: SlotCounts, attention: str, caveats: list[str]) -> dict[str, Any]:
    kind = flags.choice("--recompute-granularity", ("full", "selective", "none"))
    if flags.on("--recompute-activations") or flags.on("--moe-layer-recompute"):
        kind = "selective"
    # Before there was a granularity, one flag recomputed every layer.
    is_old = flags.on("--checkpoint-activations") or flags.on("--activations-checkpoint-method")
    kind, first = "full" if is_old else kind, 0
    if kind == "full":
        method = flags.choice("--recompute-method", ("uniform", "block")) or ("uniform" if is_old else "")
        if not method:
            raise InputError("--recompute-granularity full needs --recompute-method uniform or block")
        # Older versions have a default of one layer.
        size = flags.count("--recompute-num-layers", least=0) if flags.on("--recompute-num-layers") else 1
        first = size if method == "block" else model.layers
        if method == "uniform" and size > 1:
            caveats.append(f"layers are recomputed in groups of {size}, but their memory is priced one by one")
        if flags.on("--distribute-saved-activations"):
            caveats.append("the memory that --distribute-saved-activations saves is not priced")
        kind = kind if first else ""
    elif kind == "selective":
        modules = {*(flags.text("--recompute-modules") or "core_attn").split()}
        modules |= {"moe"} if flags.on("--moe-layer-recompute") else set()
        priced = selective_modules(attention, has_experts=model.has_experts, is_latent=model.is_latent)
        if modules != set(priced):
            kind = "" if modules == {"core_attn"} else kind
            stand_in = f"that of {' '.join(priced)}" if kind else "none"
            caveats.append(f"the recomputation of {' '.join(sorted(modules))} is priced as {stand_in}")
    redone = tuple(tuple(min(first, count) for count in row) for row in counts)
    return {"recompute": kind or "none", "recompute_counts": redone}


def _numbers(flags: Flags) -> dict[str, str]:
    if flags.on("--bf16") and flags.on("--fp16"):
        raise InputError("--bf16 and --fp16 cannot be used together")
    working = "bf16" if flags.on("--bf16") else "fp16" if flags.on("--fp16") else "fp32"
    if working == "bf16":
        in_fp32 = not flags.on("--grad-reduce-in-bf16")
    else:
        in_fp32 = flags.on("--accumulate-allreduce-grads-in-fp32")
    if flags.on("--use-megatron-fsdp") and (own := flags.text("--megatron-fsdp-main-grads-dtype")) != "auto":
        in_fp32 = own == "fp32"
    return {
        "precision": "fp8" if any(map(flags.on, ("--fp8-format", "--fp8-hybrid", "--fp8-e4m3"))) else working,
        "grad_precision": "fp32" if in_fp32 else working,
    }


def _attention(flags: Flags) -> str:
    """`flash3` is the GPU's best kernel, and becomes `flash2` on one that is too old for it."""
    backend = flags.choice("--attention-backend", ("auto", "fused", "flash", "unfused", "local"))
    has_own_layers = flags.on("--use-legacy-models") or is_fork(flags)
    if flags.on("--use-flash-attn-v1"):
        return "flash1"
    if has_own_layers and flags.on("--use-flash-attn"):
        return "flash2"
    is_local = flags.text("--transformer-impl") == "local" or (is_fork(flags) and not flags.has("--transformer-impl"))
    if is_local or backend in ("unfused", "local") or not (flags.on("--bf16") or flags.on("--fp16")):
        return "plain" if flags.on("--no-masked-softmax-fusion") else "fused-softmax"
    if backend == "flash" and flags.text("--flash-attention-version") in ("", "2"):
        return "flash2"
    return "flash3"


def _fuses(flags: Flags) -> bool:
    # Latent attention has no fused kernel for plain rotary positions, which are a small part of its work.
    may_fuse_rope = not (flags.on("--multi-latent-attention") and flags.text("--rope-type") == "rope")
    return not (flags.on("--no-bias-swiglu-fusion") or (may_fuse_rope and flags.on("--no-rope-fusion")))


def _dispatcher(flags: Flags, layout: Layout, caveats: list[str]) -> str:
    kind = flags.choice("--moe-token-dispatcher-type", ("allgather", "alltoall", "alltoall_seq", "flex", "deepep"))
    if kind == "allgather" and (layout.ep, layout.expert_tp) != (1, 1):
        caveats.append("the allgather dispatcher is priced as alltoall")
    if kind == "flex" and (backend := flags.text("--moe-flex-dispatcher-backend")) != "deepep":
        caveats.append(f"the {backend} dispatcher is priced as deepep")
    if not flags.on("--moe-permute-fusion"):
        caveats.append("the experts are priced with --moe-permute-fusion, which it lacks")
    return "deepep" if kind in ("flex", "deepep") else "alltoall"


def _overlaps(flags: Flags, layout: Layout, model: Outline | None, caveats: list[str]) -> dict[str, Any]:
    """Where the layout has no such traffic, it is taken to overlap as the data-parallel traffic does."""
    fsdp = (layout.zero or 0) >= 2
    dp = fsdp or flags.on("--overlap-grad-reduce")
    if dp and layout.zero == 1 and not flags.on("--overlap-param-gather"):
        caveats.append("the gathering of weights is priced with --overlap-param-gather, which it lacks")
    kinds = set(flags.text("--cp-comm-type").split()) if layout.cp != 1 else {"p2p"}
    cp_comm_type = next((kind for kind in ("all_gather", "a2a") if kind in kinds), "p2p")
    if kinds != {cp_comm_type}:
        caveats.append(f"--cp-comm-type {' and '.join(sorted(kinds))} is priced as {cp_comm_type} in every layer")
    is_ulysses = flags.text("--context-parallel-algo") not in ("", "megatron_cp_algo")
    if layout.cp != 1 and (is_ulysses or flags.on("--ds-sequence-parallel-size")):
        cp_comm_type = "a2a_or_all_gather"  # A fork's may go beyond the key heads, with copies or a ring.
    tp = flags.on("--tp-comm-overlap") if layout.sequence_parallel else dp
    return {
        "overlap_dp": dp,
        "overlap_tp": tp and not (model and model.is_latent),  # Megatron turns it off.
        "cp_comm_type": cp_comm_type,
        "overlap_cp": cp_comm_type == "p2p" if layout.cp != 1 else dp,
        "overlap_ep": flags.on("--overlap-moe-expert-parallel-comm"),
        "overlap_pp": not flags.on("--no-overlap-p2p-communication") if layout.vpp != 1 else dp,
    }
