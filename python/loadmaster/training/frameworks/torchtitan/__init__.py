"""torchtitan, with `torch.compile` wherever its schedule allows."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from msgspec.structs import replace

from loadmaster.errors import InputError, named
from loadmaster.hardware.gpu import Gpu
from loadmaster.models import Model
from loadmaster.models.layers import attention_of
from loadmaster.training.frameworks.framework import (
    Constraints,
    Export,
    Framework,
    Launch,
    has_experts,
    refuse_special_layers,
    tuned_for_experts,
)
from loadmaster.training.frameworks.torchtitan.flavors import LOSS_CHUNKS, PACKAGES, match
from loadmaster.training.layout import V_SCHEDULES
from loadmaster.training.runtime import LOW_PRECISIONS, RuntimeConfig

_NVFP4_BLOCK = 128


class Torchtitan(Framework, frozen=True):
    """Its export is a script that writes its config module and runs it."""

    ACCEPTS: ClassVar = {
        "precision": ("bf16", "fp8", "mxfp8", "nvfp4", "fp32"),
        "fp8_recipe": ("tensorwise", "mxfp8"),
        "state_precision": ("mixed", "bf16"),
        "cuda_graphs": ("none", "full"),
        "grad_precision": ("fp32",),
        "loss": ("chunked", "plain"),
    }

    def with_defaults(
        self, options: Mapping[str, Any], model: Model, gpus: int, *, has_samples: bool
    ) -> Mapping[str, Any]:
        """Its chunked loss reshards the last norm, which a split backward pass then leaves without a gradient."""
        own = {"loss": "plain"} if set(options.get("schedule", ())) & set(V_SCHEDULES) else {}
        return {**own, **super().with_defaults(options, model, gpus, has_samples=has_samples)}

    def tuned(self, gpu: Gpu, model: Model, runtime: RuntimeConfig) -> dict[str, tuple[object, ...]]:
        return super().tuned(gpu, model, runtime) | (tuned_for_experts(gpu, runtime) if has_experts(model) else {})

    def conflicts(self, gpu: Gpu, model: Model, runtime: RuntimeConfig) -> Iterator[str]:
        yield from super().conflicts(gpu, model, runtime)
        if runtime.cuda_graphs == "full" and (runtime.packs_samples or runtime.offload != "none"):
            yield f"torchtitan's {named('cuda_graphs')} go with neither {named('lengths')} nor {named('offload')}"
        if runtime.precision == "nvfp4" and (has_experts(model) or model.vision or not _has_blocks(model)):
            yield f"torchtitan has nvfp4 only for dense text models with widths in {_NVFP4_BLOCK}s: use mxfp8"
        if has_experts(model) and runtime.dispatcher != "alltoall" and gpu.architecture == "ampere":
            yield f"torchtitan's {named('dispatcher')} {runtime.dispatcher} needs Hopper or later: plan with alltoall"
        if has_experts(model) and runtime.dispatcher == "deepep" and runtime.precision in LOW_PRECISIONS:
            yield f"torchtitan's {named('dispatcher')} deepep cannot pad for {runtime.precision}: plan with hybridep"

    def constraints_for(self, gpu: Gpu, model: Model, runtime: RuntimeConfig, seq_len: int) -> Constraints:
        """Each context rank cuts its tokens into equal chunks for the loss. AMD's flash3 takes only whole sequences."""
        is_whole = runtime.attention == "flash3" and gpu.architecture.startswith("cdna")
        pieces = LOSS_CHUNKS if runtime.loss == "chunked" else 1
        constraints = replace(
            self.constraints, context=not (is_whole or PACKAGES.get(model.family) == "qwen3_5"), loss_pieces=pieces
        )
        if PACKAGES.get(model.family) != "deepseek_v3" or runtime.loss == "chunked":
            constraints = replace(constraints, trains_mtp="never")
        if runtime.cuda_graphs == "full":  # Its dispatchers wait for the GPU, unless they may drop tokens.
            constraints = replace(constraints, schedules=(), expert=False)
        # A pipeline keeps its weights gathered, and so on the GPU.
        return constraints if runtime.offload == "none" else replace(constraints, zero=(3,), schedules=())

    def check(self, gpu: Gpu, model: Model, runtime: RuntimeConfig, seq_len: int) -> None:
        refuse_special_layers(self.name, model, ["gated DeltaNet layers"])
        match(model)
        if runtime.precision == "fp16" and not gpu.has_bf16:
            raise InputError(
                f"torchtitan has no precision fp16: plan with {named('precision')} fp32, or for another framework"
            )
        super().check(gpu, model, runtime, seq_len)
        if runtime.loss == "chunked" and seq_len % LOSS_CHUNKS:
            raise InputError(
                f"{named('seq_len')} is {seq_len}, which torchtitan's chunked loss cannot cut into equal pieces: "
                f"plan with a multiple of {LOSS_CHUNKS}, or with {named('loss')} plain"
            )

    def export(self, launch: Launch) -> Export:
        from loadmaster.training.frameworks.torchtitan.export import write

        return write(launch)


def _has_blocks(model: Model) -> bool:
    attention = attention_of(first := model.layers[-1])
    widths = (model.hidden, first.mlp_width, attention.kv_heads * attention.head_dim)
    return not any(width % _NVFP4_BLOCK for width in widths)


VERSIONS = (
    Torchtitan(
        name="torchtitan",
        version="0.3",
        constraints=Constraints(
            schedules=("1f1b", "interleaved", "gpipe", *V_SCHEDULES),
            # FSDP that reshards after the forward pass, FSDP that does not, and plain replication.
            zero=(3, 2, 0),
            hybrid_from_zero=2,
            experts_within_shards=True,
            experts_need_sequence=True,
            tied_with_pipeline=False,
            least_micro_batches="stages",
            rounds="equal",
            # Each virtual stage has an optimizer of its own, which refuses to have no parameters.
            stage_split="empty-ends",
            context_needs_zero=True,
            trains_mtp="without-pp-and-cp",
        ),
        runtime=RuntimeConfig(
            loss="chunked",
            selective="operators",
            fused_pointwise=True,
            cast_on_gather=True,
            holds_gathered_inputs=True,
            always_sums_replicas=True,
        ),
        offloads=("parameters",),
        packing="own-loader",
    ),
)
