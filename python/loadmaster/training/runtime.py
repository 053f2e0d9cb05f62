"""How a framework runs a step. Mirrors `rust/core/src/training/spec/runtime.rs`."""

from collections.abc import Mapping
from typing import Any, Literal

from loadmaster.record import Record

Precision = Literal["bf16", "fp16", "fp8", "mxfp8", "nvfp4", "fp32"]
Fp8Recipe = Literal["tensorwise", "delayed", "blockwise", "mxfp8"]
AttentionKernel = Literal["plain", "fused-softmax", "flash1", "flash2", "flash3"]
Loss = Literal["plain", "fused", "chunked"]
Dispatcher = Literal["alltoall", "deepep", "hybridep"]
CudaGraphs = Literal["none", "partial", "full"]
StatePrecision = Literal["mixed", "bf16", "fp32"]
RecomputedModule = Literal["layernorm", "moe_act", "mla_up_proj", "core_attn", "mlp", "moe", "shared_experts", "gdn"]
CpCommType = Literal["p2p", "a2a", "all_gather", "a2a+p2p"]
"""By Transformer Engine's names."""
GradPrecision = Literal["fp32", "bf16", "fp16"]
Quantization = Literal["none", "int8", "nf4"]
FrozenPart = Literal["embeddings", "head", "vision"]
Optimizer = Literal["adamw", "adamw-8bit", "sgd", "adafactor", "muon"]
Offload = Literal["none", "optimizer", "parameters"]
Method = Literal["sft", "dpo", "grpo"]
VllmMode = Literal["colocate", "sleep", "server"]
Cutting = Literal["error", "drop", "truncate", "split"]
"""What becomes of a sample that is longer than a sequence."""

LOW_PRECISIONS = ("fp8", "mxfp8", "nvfp4")
"""In these, only the layers' matrix products leave bf16."""
OVERLAPS = ("overlap_dp", "overlap_tp", "overlap_cp", "overlap_pp")


class Tuning(Record, frozen=True, kw_only=True):
    """What is trained, by which optimizer, and where its states live. The defaults train everything on the GPU."""

    lora_rank: int = 0
    """The rank of the adapters, which are then all that is trained. 0 for none."""
    lora_targets: tuple[str, ...] = ()
    """The modules that get one, by PEFT's names. `experts` stands for the routed ones, and `gate` for their router."""
    quantization: Quantization = "none"
    """How the linear modules under the adapters are stored."""
    freeze: tuple[FrozenPart, ...] = ()
    freeze_layers: int = 0
    """How many first layers are frozen, and have no adapters."""
    optimizer: Optimizer = "adamw"
    state_precision: StatePrecision = "mixed"
    """`mixed` has fp32 moments and master weights. `bf16` has 16-bit moments, and no master weights but Megatron's
    16-bit remainders. Under `fp32` even frozen weights have 32 bits."""
    offload: Offload = "none"
    """What the host holds. `parameters` includes the optimizer."""
    activation_offload: bool = False
    """Whether activations wait on the host for the backward pass. Under Megatron, those of attention and experts."""
    host_link_bytes_per_s: float | None = None
    """The link between one GPU and its host, in each direction. None if nothing is offloaded."""
    deepspeed: bool = False
    """Whether a trainer that has both shards with DeepSpeed, and not with FSDP."""
    method: Method = "sft"
    reference: bool = False
    """Whether every step also runs the model as it was at the start. Without adapters, that is a second copy."""
    generations: int = 8
    """Under `grpo`, the completions of each prompt."""
    completion_len: int = 512
    iterations: int = 1
    """The steps that learn from each batch of them."""
    vllm_share: float | None = None
    """The share of each GPU that vLLM takes for them. At 0, the model that is trained generates."""
    vllm_mode: VllmMode = "colocate"


class Settings(Tuning, frozen=True, kw_only=True):
    """Those that a user can change, each by an argument of the planner. The defaults are plain PyTorch's."""

    precision: Precision = "bf16"
    """The number format. With `fp8`, `mxfp8` and `nvfp4`, only the layers' matrix products leave bf16."""
    fp8_recipe: Fp8Recipe = "tensorwise"
    """How `fp8` is scaled."""
    attention: AttentionKernel = "flash2"
    """`flash3` stands for any kernel written for the GPU's generation, cuDNN's included."""
    loss: Loss = "plain"
    """`plain` makes fp32 copies of the logits, `fused` works in place, and `chunked` in eight pieces."""
    grad_precision: GradPrecision = "fp32"
    """The format in which gradients are accumulated and reduced."""
    dispatcher: Dispatcher = "alltoall"
    """How tokens reach their experts. A layout for which Megatron's DeepEP has no kernel takes `alltoall`."""
    overlap_ep: bool = False
    """Whether the experts' traffic runs beside another micro-batch's work. It takes an interleaved pipeline or none,
    and no full recomputation."""
    cuda_graphs: CudaGraphs = "none"
    """`partial` leaves out the routed experts, and `full` is the whole step. Full recomputation excludes both, and
    `expert_tp` the latter."""
    recompute_modules: tuple[RecomputedModule, ...] = ()
    """What `recompute="selective"` runs again in Megatron. Empty for the cheap ones that the model has."""
    packing: bool | None = None
    """Whether the trainer's own loader packs samples, or pads them. None for a framework that takes our sampler."""

    @property
    def _batch_of(self) -> str:
        """What a batch counts, in words that a length follows."""
        kinds = {"sft": "samples" if self.packing is False else "", "dpo": "pairs", "grpo": "completions"}
        return f"{kinds[self.method]} of up to" if kinds[self.method] else "sequences of"


class TrainingSettings(Settings, frozen=True, kw_only=True):
    """The settings that an estimate assumes, as they come to in its layout."""

    overlap: bool
    """Whether traffic runs beside computation, wherever the framework can do that."""
    expert_imbalance: float
    """Tokens on the busiest expert-parallel rank over the mean."""
    cp_comm_type: CpCommType | None = None
    """How context-parallel ranks reach each other's keys and values. None without `cp`."""


class RuntimeConfig(Settings, frozen=True, kw_only=True):
    """The settings, and whatever else of a framework changes a cost."""

    expert_imbalance: float | None = None
    """None for an allowance that grows with `ep`."""
    transformer_engine: bool = False
    """Whether layers are its modules, which take longer to launch, can hold frozen weights in fp8, and keep master
    weights under any optimizer."""
    fuses_linear_loss: bool = False
    """Whether a chunked loss takes pieces of a bounded size, as Liger Kernel's does, and not eighths."""
    tiles_loss: bool = False
    """Whether it takes TRL's tiles, each of which the backward pass forms again."""
    autocasts: bool = False
    """Whether weights that are trained in fp32 and not sharded have no 16-bit copy between steps."""
    packing_window: int = 0
    """The samples that its own loader packs at a time."""
    packed_padding: Literal["full", "longest", "none"] = "full"
    """Whether that pads what it has packed to `seq_len`, to the longest sequence of a micro-batch, or not at all."""
    pad_multiple: int = 1
    """What it rounds the longest sample of a micro-batch up to."""
    optimizer_copies: bool = False
    """Whether Adam's step makes a copy of one moment, as PyTorch's unfused one does."""
    grouped_experts: bool = True
    """Whether a GPU's experts run as one grouped product, or one after another."""
    grouped_experts_need_bf16: bool = False
    cp_comm_type: CpCommType | Literal["a2a_or_all_gather"] = "p2p"
    """The last is `a2a` in a layout whose heads allow it."""
    cp_all_to_all: int = 1
    """In a launch, how many of the `cp` ranks that all-to-all is among."""
    cp_comm_type_without_overlap: CpCommType = "p2p"
    """What takes the place of `p2p` under `overlap=False`."""
    attention_without_flash: AttentionKernel = "fused-softmax"
    """The kernel in fp32, and on a GPU from before Ampere."""
    packs_samples: bool = False
    """Whether a sequence holds several samples, which must not attend to each other."""
    selective: Literal["modules", "operators"] = "modules"
    """What `recompute="selective"` means: Megatron's cheap modules, or PyTorch's every second product."""
    fused_norm: bool = True
    fused_pointwise: bool = False
    """Whether rotary embedding and the activation function are one kernel each."""
    cast_on_gather: bool = False
    """Whether sharded weights exist in fp32 only, as in PyTorch's FSDP."""
    stops_recompute_early: bool = False
    """Whether recomputation skips a layer's last product, as PyTorch's non-reentrant checkpoint does."""
    spares_further_predictions: bool = False
    """Whether multi-token prediction is recomputed only when every layer is."""
    holds_gathered_inputs: bool = False
    """Whether sequence parallelism holds a layer's two gathered inputs, or gathers them again."""
    gathers_logits: bool = False
    """Whether every tensor-parallel rank computes the whole loss."""
    upcasts_logits: bool = False
    """Whether a fused loss keeps an fp32 copy of the logits in their place."""
    all_reduces_gradients: bool = False
    """Whether ZeRO-1 all-reduces the gradients in fp32, where scattering them would do."""
    always_sums_replicas: bool = False
    """Whether, without a pipeline, replicas sum their gradients after every micro-batch and not once a step."""
    scatters_messages: bool = False
    """Whether tensor-parallel ranks that hold the same activation each send the next stage only a piece."""
    overlap_dp: bool = True
    overlap_dp_needs_zero: bool = False
    overlap_tp: bool = False
    overlap_cp: bool = True
    overlap_pp: bool = True
    lora_modules: tuple[str, ...] = ()
    """`lora_targets` in the core's words."""

    def settings(self, decided: Mapping[str, object]) -> TrainingSettings:
        """The part that users see, with what the core `decided` for a layout."""
        names = TrainingSettings.__struct_fields__
        shared: dict[str, Any] = {name: decided[name] if name in decided else getattr(self, name) for name in names}
        return TrainingSettings(**shared)

    @property
    def overlap(self) -> bool:
        """Whether any traffic but the experts' runs beside computation."""
        return any(getattr(self, name) for name in OVERLAPS)

    @property
    def has_frozen_weights(self) -> bool:
        """Whether any weight is left as it is."""
        return bool(self.lora_rank or self.freeze or self.freeze_layers)
