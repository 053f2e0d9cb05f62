"""What loadmaster knows of a training framework at one version."""

from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace

from loadmaster.hardware.gpu import Gpu
from loadmaster.models import Model
from loadmaster.record import Record
from loadmaster.training.layout import Recompute, Schedule
from loadmaster.training.runtime import Offload, Optimizer, RuntimeConfig


class Constraints(Record, frozen=True, kw_only=True):
    """The layouts that it accepts. `rust/core/src/training/spec/constraints.rs` explains each field."""

    tensor: bool = True
    sequence: bool = True
    context: bool = True
    tensor_with_context: bool = True
    expert: bool = True
    schedules: tuple[Schedule, ...] = ("1f1b", "interleaved")
    zero: tuple[int, ...] = (1, 0, 2, 3)
    zero_with_pipeline: int = 3
    zero_with_tensor: int = 3
    hybrid_from_zero: int | None = None
    replicates_with_tensor: bool = True
    recompute: tuple[Recompute, ...] = ("none", "selective", "full")
    recompute_counts: Literal["all-or-none", "one-count", "per-slot"] = "all-or-none"
    copies_kv_heads: bool = False
    free_expert_tp: bool = False
    splits_experts: bool = True
    experts_over_context: bool = True
    experts_within_shards: bool = False
    experts_need_sequence: bool = False
    tied_with_pipeline: bool = True
    two_stages_need_overlap: bool = False
    least_micro_batches: Literal["one", "stages-less-one", "stages"] = "one"
    rounds: Literal["of-stages", "equal"] = "of-stages"
    stage_split: Literal["free", "empty-ends", "by-size"] = "free"
    slots_for_the_ends: bool = True
    splits_whole_vocab: bool = False
    loss_pieces: int = 1
    vocab_multiple: int = 1
    offloads_only_shards: bool = False
    context_needs_zero: bool = False
    zero_needs_one_replica: bool = False
    trains_mtp: Literal["always", "without-pp-and-cp", "never"] = "always"


class Framework(Record, frozen=True, kw_only=True):
    """Its constraints, and the runtime config that a tuned run of it uses."""

    name: str
    version: str
    constraints: Constraints
    runtime: RuntimeConfig
    freezes: bool = False
    """Whether its export has adapters, a quantized base and frozen parts."""
    optimizers: tuple[Optimizer, ...] = ()
    """Those besides AdamW."""
    offloads: tuple[Offload, ...] = ()
    fsdp_with_tensor_needs_blackwell: bool = False
    packing: Literal["none", "own-loader", "sampler"] = "none"
    """Where an export's packed rows come from, if it can keep their samples apart."""
    narrowed: Callable[[Constraints, Gpu, Model, RuntimeConfig, int], Constraints] | None = None
    """For a framework whose parallelism depends on the GPU, the model, the kernels or the length of a row."""
    exported: Callable[[RuntimeConfig, Gpu, Model], RuntimeConfig] | None = None
    """For one whose export does not run every model, on every GPU, with all of `runtime`."""

    def __str__(self) -> str:
        return f"{self.name}@{self.version}" if self.version else self.name

    def runtime_for(self, gpu: Gpu, model: Model, *, packs_samples: bool) -> RuntimeConfig:
        """How its export runs this model."""
        runtime = replace(self.runtime, packs_samples=packs_samples)
        return self.exported(runtime, gpu, model) if self.exported else runtime

    def lacks(self, runtime: RuntimeConfig) -> str | None:
        """The first option of fine-tuning that its export cannot run."""
        if runtime.has_frozen_weights and not self.freezes:
            return "LoRA" if runtime.lora_rank else "frozen parts"
        if runtime.optimizer not in ("adamw", *self.optimizers):
            return f"optimizer {runtime.optimizer}"
        return None if runtime.offload in ("none", *self.offloads) else f"offload {runtime.offload}"

    def constraints_for(self, gpu: Gpu, model: Model, runtime: RuntimeConfig, seq_len: int) -> Constraints:
        """The constraints that hold for one job."""
        constraints = (
            self.narrowed(self.constraints, gpu, model, runtime, seq_len) if self.narrowed else self.constraints
        )
        if self.fsdp_with_tensor_needs_blackwell and not gpu.architecture.startswith("blackwell"):
            return replace(constraints, zero_with_tensor=1)
        return constraints
