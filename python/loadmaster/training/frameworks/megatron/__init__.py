"""Megatron-LM and megatron-core, with Transformer Engine. NeMo and Megatron Bridge run on it."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from msgspec.structs import replace

from loadmaster.errors import InputError, as_given, named
from loadmaster.hardware.gpu import BEFORE_AMPERE, Gpu
from loadmaster.models import Model
from loadmaster.training.frameworks.framework import (
    Constraints,
    Edits,
    Export,
    Framework,
    Launch,
    RunFile,
    StatedRun,
    has_biased_experts,
    has_experts,
    has_nvlink,
    has_windows,
    is_compressed,
    is_hybrid,
    is_indexed,
    is_latent,
    refuse_special_layers,
    selective_modules,
    special_layers,
    tuned_for_experts,
)
from loadmaster.training.runtime import LOW_PRECISIONS, RuntimeConfig

_IN_A_GPT = ("gated DeltaNet layers", "sparse attention", "compressed attention", "residual streams", "latent experts")
_IN_A_HYBRID = ("layers of one part", "Mamba-2 layers", "gated DeltaNet layers", "latent experts")
"""The special layers that `pretrain_gpt.py` and `pretrain_hybrid.py` build from flags."""
_DEEPEP_RANKS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)
"""The groups that it has kernels for (`csrc/kernels/launch.cuh`). On Ampere it has only those within a node."""


class Megatron(Framework, frozen=True):
    """Its export is a script with its flags. It parses such scripts, bare lists of flags, and its logs."""

    ACCEPTS: ClassVar = {
        "attention": ("flash3", "flash2", "fused-softmax", "plain"),
        "loss": ("fused", "plain"),
        "state_precision": ("mixed", "bf16"),
        **dict.fromkeys(("fp8_recipe", "overlap_ep", "cuda_graphs", "recompute_modules")),
        **dict.fromkeys(("cp_comm_type", "activation_offload")),
    }
    FILE_SIGN = r"[-\u2013\u2014](micro.batch.size|\w+.model.parallel.size|num.layers)\b|^[^\S\n]*(source|\.) "

    def runtime_for(self, gpu: Gpu, model: Model, *, packs_samples: bool) -> RuntimeConfig:
        # Transformer Engine's ring always overlaps, and takes neither sinks nor windows (`attn_forward_func_with_cp`).
        kind: Any = "a2a" if _has_sinks(model) else "a2a_or_all_gather" if has_windows(model) else "p2p"
        return replace(
            self.runtime,
            packs_samples=packs_samples,
            upcasts_logits=True,  # Its own fused loss is the one that every version accepts.
            overlap_tp=has_nvlink(gpu) and not (is_latent(model) or is_compressed(model)),
            grouped_experts=gpu.architecture not in BEFORE_AMPERE,
            cp_comm_type="all_gather" if is_indexed(model) else kind,
            cp_comm_type_without_overlap="all_gather",
        )

    def tuned(self, gpu: Gpu, model: Model, runtime: RuntimeConfig) -> dict[str, tuple[object, ...]]:
        """As in Megatron-Bridge's performance recipes, which are for the newest version and train every weight."""
        is_sparse, is_blackwell = has_experts(model), gpu.architecture.startswith("blackwell")
        tuned = tuned_for_experts(gpu, runtime) if is_sparse else {}
        is_usual = runtime.attention.startswith("flash") and runtime.precision not in ("fp16", "fp32")
        if self.version != _CURRENT.version or runtime.has_frozen_weights or not (is_usual and has_nvlink(gpu)):
            return tuned
        tuned["overlap_ep"] = (True,) if is_sparse else ()
        is_fixed = not (model.vision or model.dropout or runtime.activation_offload or runtime.offload != "none")
        if is_fixed and (is_blackwell or (is_sparse and gpu.architecture == "hopper")):
            is_fused = is_sparse and runtime.precision in ("fp8", "mxfp8")
            tuned["cuda_graphs"] = ("full", "partial") if is_fused else ("partial",)
        return tuned

    def constraints_for(self, gpu: Gpu, model: Model, runtime: RuntimeConfig, seq_len: int) -> Constraints:
        is_delayed = runtime.precision == "fp8" and runtime.fp8_recipe == "delayed"
        if runtime.offload != "none" and runtime.precision in LOW_PRECISIONS and not is_delayed:
            raise InputError(f"megatron offloads fp8 weights only with delayed scaling: use {named('precision')} bf16")
        # Not in the early versions and the forks behind logged runs.
        rules = replace(self.constraints, two_stages_need_overlap=True, graphs_only_whole_experts=True)
        rules = replace(rules, fsdp_always_overlaps=True, fsdp_overlap_excludes_graphs=True)
        if runtime.dispatcher == "deepep":
            rules = replace(rules, dispatcher_ranks=_DEEPEP_RANKS[: 3 if gpu.architecture == "ampere" else None])
        is_early = self.version != _CURRENT.version and (runtime.overlap_ep or runtime.cuda_graphs != "none")
        if runtime.offload != "none" or runtime.optimizer == "muon" or runtime.has_frozen_weights or is_early:
            # Only its distributed optimizer offloads, and Muon takes no FSDP. Nor do Bridge's recipes for adapters.
            rules = replace(rules, zero=(1,) if runtime.offload != "none" else (1, 0), hybrid_from_zero=None)
        if runtime.state_precision == "bf16":  # The precision-aware optimizer is a distributed one.
            rules = replace(rules, zero=tuple(filter(None, rules.zero)))
        # Delayed scaling cannot make a dropped output again, nor a graph the same dropout.
        drops_outputs = {"layernorm", "moe_act"} & {*selective_modules(model, runtime)}
        if (is_delayed and drops_outputs) or (model.dropout and runtime.cuda_graphs != "none"):
            rules = replace(rules, recompute=("none", "full"))
        if is_compressed(model):  # Its context parallelism needs a packing scheduler, and its streams a whole MTP.
            rules = replace(rules, context=False, trains_mtp="without-pp-and-cp")
        if has_biased_experts(model):
            rules = replace(rules, free_expert_tp=False, splits_experts=False)
        if self.version == "0.15" and runtime.precision == "fp16" and has_experts(model):
            # It then has no expert parallelism, nor the grouped products that selective recomputation needs.
            recompute = ("none", "full") if runtime.attention.startswith("flash") else rules.recompute
            rules = replace(rules, expert=False, recompute=recompute)
        if self.only_advisable and not gpu.architecture.startswith("blackwell"):
            # tp and cp want CUDA_DEVICE_MAX_CONNECTIONS=1, and FSDP refuses that value. Megatron only warns, but
            # tensor traffic then does not overlap as it is estimated to.
            rules = replace(rules, zero_with_tensor=1)
        return rules

    def lacks(self, runtime: RuntimeConfig) -> str | None:
        return "a quantized base" if runtime.quantization != "none" else super().lacks(runtime)

    def check(self, gpu: Gpu, model: Model, runtime: RuntimeConfig, seq_len: int) -> None:
        if 0 < model.learned_positions < seq_len:
            too_many = as_given("seq_len", seq_len)
            raise InputError(f"{model.name} has {model.learned_positions} learned positions, too few for {too_many}")
        if self.version != _CURRENT.version and special_layers(model):
            _CURRENT.check(gpu, model, runtime, seq_len)
            raise InputError(
                f"{self} cannot state the {special_layers(model)[0]} of {model.name}: plan with {_CURRENT}"
            )
        refuse_special_layers(self.name, model, _IN_A_HYBRID if is_hybrid(model) else _IN_A_GPT)
        if not _has_one_shape(model):
            raise InputError(
                f"Megatron's flags cannot state the layers of {model.name}: they give every layer the same "
                "attention and MLP sizes, with values as wide as keys. Plan it for transformers"
            )
        super().check(gpu, model, runtime, seq_len)

    def conflicts(self, gpu: Gpu, model: Model, runtime: RuntimeConfig) -> Iterator[str]:
        yield from super().conflicts(gpu, model, runtime)
        if _backend(gpu, runtime) == "flash" and _has_sinks(model):
            yield f"{named('attention')} is flash2, which cannot have the sinks of {model.name}: use flash3"
        if is_indexed(model) and not gpu.architecture.startswith(("hopper", "blackwell")):
            yield "megatron's sparse attention is cuDNN's, which needs Hopper or later: plan on that, or for deepspeed"
        for setting, value, needs in _needs(self.version, gpu, model, runtime):
            if unmet := next((need for need, is_met in needs.items() if not is_met), None):
                yield f"with {named(setting)}{f' {value}' if value else ''}, {self} needs {unmet}"

    def export(self, launch: Launch) -> Export:
        from loadmaster.training.frameworks.megatron.export import write

        # CUDA's multicast takes Hopper or later, behind an NVSwitch. Boards with fewer than eight GPUs have no switch.
        gpu = launch.gpu
        has_switch = gpu.architecture != "ampere" and gpu.scale_up_domain >= 8 and not gpu.full_mesh
        return write(launch, _backend(gpu, launch.runtime), has_multicast=has_nvlink(gpu) and has_switch)

    def find_log(self, pieces: Iterable[str]) -> dict[str, str] | None:
        from loadmaster.training.frameworks.megatron.script import find_dump

        return find_dump(pieces)

    def parse(self, file: RunFile) -> StatedRun:
        from loadmaster.training.frameworks.megatron.parse import stated_run

        return stated_run(file, {each.version: each for each in VERSIONS})

    def edits(self, run: StatedRun, launch: Launch) -> Edits:
        from loadmaster.training.frameworks.megatron.edits import edits

        self.check(launch.gpu, launch.model, launch.runtime, launch.seq_len)
        return edits(run, launch.model, self.export(launch).text)


_CURRENT = Megatron(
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
        attention="flash3",
        loss="fused",
        fused_pointwise=True,
        spares_further_predictions=True,
        overlap_tp=True,
        transformer_engine=True,
    ),
    freezes=True,
    optimizers=("muon",),
    offloads=("optimizer",),
    packing="own-loader",
)
_EARLIER = replace(_CURRENT, version="0.16", freezes=False, optimizers=(), packing="none")
_OLDEST = replace(
    _EARLIER,
    version="0.15",
    constraints=replace(_CURRENT.constraints, copies_kv_heads=False),
    runtime=replace(_CURRENT.runtime, grouped_experts_need_bf16=True),
)
VERSIONS = (_OLDEST, _EARLIER, _CURRENT)


def _needs(version: str, gpu: Gpu, model: Model, runtime: RuntimeConfig) -> Iterator[tuple[str, str, dict[str, bool]]]:
    """Each setting in use, with its value and its needs. From `TransformerConfig`, and Transformer Engine for `cp`."""
    is_sparse, modules, graphs = has_experts(model), runtime.recompute_modules, runtime.cuda_graphs
    is_current, has_streams = version == _CURRENT.version, any(layer.streams for layer in model.layer_kinds)
    has_delta = any(layer.recurrent and layer.recurrent.kind == "gated-delta" for layer in model.layer_kinds)
    recent, keeps_moe = {"version 0.16 or later": version != _OLDEST.version}, "moe" not in modules
    whole_experts = {f"{named('recompute_modules')} without moe": keeps_moe}
    if is_sparse and runtime.dispatcher == "hybridep":
        yield "dispatcher", "hybridep", recent
    if is_sparse and runtime.overlap_ep:
        needs = {"a 16-bit precision or less": runtime.precision != "fp32", **whole_experts}
        needs["version 0.21 for multi-token prediction"] = is_current or not model.mtp_layers
        needs["layers of two parts, in one residual stream"] = not (is_hybrid(model) or has_streams)
        # Under the overlap, `pretrain_gpt.py` does not pass on the boundaries of samples.
        needs[f"whole sequences, without {named('lengths')}"] = not runtime.packs_samples
        yield "overlap_ep", "", needs
    if graphs != "none":
        needs = {**recent, "an NVIDIA GPU": not gpu.architecture.startswith(("cdna", "other"))}
        needs[f"rows of one shape, without {named('lengths')}"] = not runtime.packs_samples
        yield "cuda_graphs", graphs, needs | (whole_experts if graphs == "partial" else {})
    if graphs == "full":
        needs = {"version 0.21": is_current, f"no {named('activation_offload')}": not runtime.activation_offload}
        if is_sparse:  # Only its fused experts run without telling the host how many tokens each has.
            needs["Blackwell for experts"] = gpu.architecture.startswith("blackwell")
            needs[f"{named('dispatcher')} hybridep"] = runtime.dispatcher == "hybridep"
            needs["gated experts"] = all(layer.gated for layer in model.layer_kinds if layer.experts)
        yield "cuda_graphs", graphs, needs
    if runtime.activation_offload:
        yield "activation_offload", "", recent | whole_experts
        if has_streams:
            yield "activation_offload", "", {"no CUDA graphs of residual streams": graphs == "none"}
    if runtime.lora_rank:
        yield "lora_rank", "", {"attention that is not compressed": not is_compressed(model)}
    if runtime.state_precision == "bf16":
        yield "state_precision", "bf16", {"adamw on the GPU": (runtime.optimizer, runtime.offload) == ("adamw", "none")}
    for module in modules:
        needs = {
            "a model with experts": is_sparse or module not in ("moe", "moe_act", "shared_experts"),
            "grouped experts": runtime.grouped_experts or module != "moe_act",
            "latent attention": is_latent(model) or module != "mla_up_proj",
            "gated DeltaNet layers": has_delta or module != "gdn",
        }
        is_delayed = runtime.precision == "fp8" and runtime.fp8_recipe == "delayed"
        needs[f"another {named('fp8_recipe')} than delayed"] = not (is_delayed and module in ("layernorm", "moe_act"))
        yield "recompute_modules", module, needs
    if is_indexed(model):
        yield (
            "cp_comm_type",
            runtime.cp_comm_type,
            {"attention that is not sparse": runtime.cp_comm_type == "all_gather"},
        )
    elif (kind := runtime.cp_comm_type) not in ("a2a", "a2a_or_all_gather"):
        needs = {"a model without attention sinks": not _has_sinks(model)}
        needs["a model without sliding windows"] = kind == "all_gather" or not has_windows(model)
        yield "cp_comm_type", kind, needs


def _has_sinks(model: Model) -> bool:
    """In Transformer Engine's attention. Compressed attention has kernels of its own."""
    return bool(model.design and model.design.sinks) and not is_compressed(model)


def _backend(gpu: Gpu, runtime: RuntimeConfig) -> str:
    """Left to itself, Transformer Engine takes the best kernel that the GPU and the model's attention allow."""
    if not runtime.attention.startswith("flash"):
        return "unfused"
    return "auto" if runtime.attention == "flash3" or gpu.architecture.startswith(("ampere", "ada", "rtx")) else "flash"


def _has_one_shape(model: Model) -> bool:
    """Its layers may differ only in which they have of the one mixer, attention, window, MLP and kind of experts."""
    kinds = (*model.layer_kinds, *model.mtp_block)
    attentions = [layer.attention for layer in kinds if layer.attention]
    mlps = {(layer.mlp_width, layer.experts) for layer in kinds if layer.mlp_width or layer.experts}
    if is_compressed(model):
        return all(each.compression and each.compression.ratio in (0, 4, 128) for each in attentions)
    return (
        len({replace(each, window=None, qk_norm=False) for each in attentions}) <= 1
        and len({each.window for each in attentions} - {None}) <= 1
        and len(mlps) == len({experts is None for _, experts in mlps})
        and all(each.latent or each.head_dim == each.value_dim for each in attentions)
        # A layer without an indexer could not start a stage.
        and len({layer.indexer_width for layer in kinds}) == 1
        and not any(layer.attention and layer.recurrent for layer in kinds)
        and all(own.taps == 4 for layer in kinds if (own := layer.recurrent) and own.kind == "mamba2")
    )
