"""What a training framework is to the planner, and a run as one states it: in an export, or in a user's own file."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from msgspec import field
from msgspec.structs import replace

from loadmaster.errors import InputError, named
from loadmaster.hardware.gpu import Gpu
from loadmaster.models import Model
from loadmaster.models.layers import RECURRENT_NAMES, Layer
from loadmaster.record import Record
from loadmaster.training.layout import Layout, RankRun, Recompute, Schedule
from loadmaster.training.runtime import Cutting, Dispatcher, Offload, Optimizer, RuntimeConfig

Edits: TypeAlias = dict[str, tuple[str, str]]
"""The old and the new value of each flag or dotted key. An empty value is one that is not set."""

_PLAIN: dict[str, tuple[object, ...] | None] = {
    "precision": None,  # First, since a recipe is no way out for a framework without fp8.
    "fp8_recipe": ("tensorwise",),
    "overlap_ep": (False,),
    "cuda_graphs": ("none",),
    "recompute_modules": ((),),
    "cp_comm_type": ("p2p",),
    "state_precision": ("mixed",),
    "activation_offload": (False,),
}
"""The values that a framework is held to, unless its `ACCEPTS` says otherwise."""
_PCIE_BYTES_PER_S = 64e9
_RDMA_BYTES_PER_S = 12.5e9
"""A network of 100 Gbit/s for each GPU is taken to have RDMA."""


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
    recompute_counts: Literal["all-or-none", "one-count", "per-virtual-stage"] = "all-or-none"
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
    virtual_stages_for_the_ends: bool = True
    splits_whole_vocab: bool = False
    loss_pieces: int = 1
    vocab_multiple: int = 1
    offloads_only_shards: bool = False
    context_needs_zero: bool = False
    zero_needs_one_replica: bool = False
    masks_sparse_attention: bool = False
    dispatcher_ranks: tuple[int, ...] = ()
    graphs_only_whole_experts: bool = False
    fsdp_always_overlaps: bool = False
    fsdp_overlap_excludes_graphs: bool = False
    trains_mtp: Literal["always", "without-pp-and-cp", "never"] = "always"


class Framework(Record, frozen=True, kw_only=True):
    """A framework at one version. Each has a subclass, which overrides `export` and whatever else differs."""

    ACCEPTS: ClassVar[Mapping[str, tuple[object, ...] | None]] = {}
    """The values that its export can state, for each setting of which it lacks some. None is every value."""
    FILE_SIGN: ClassVar[str | None] = None
    """For one that has `parse`, a pattern that is found in the files of its runs."""
    METHODS: ClassVar[tuple[str, ...]] = ("sft",)
    OVERSIZE: ClassVar[tuple[Cutting, ...]] = ("error",)
    """What it does with a long sample unless told, and for a trainer's own loader what else it can do."""

    name: str
    version: str
    constraints: Constraints
    runtime: RuntimeConfig
    """That of a tuned run."""
    freezes: bool = False
    """Whether its export has adapters, a quantized base and frozen parts."""
    optimizers: tuple[Optimizer, ...] = ()
    """Those besides AdamW."""
    offloads: tuple[Offload, ...] = ()
    packing: Literal["none", "own-loader", "sampler", "trainer"] = "none"
    """Where an export's packed rows come from, if it can keep their samples apart."""
    only_advisable: bool = True
    """Whether its constraints also rule out layouts that start, but run slower than their estimate."""

    def __str__(self) -> str:
        return f"{self.name}@{self.version}" if self.version else self.name

    def with_defaults(
        self, options: Mapping[str, Any], model: Model, gpus: int, *, has_samples: bool
    ) -> Mapping[str, Any]:
        """A user's options, with those of its defaults that depend on them."""
        return {name: value for name, value in options.items() if name != "packing" or not value}

    def runtime_for(self, gpu: Gpu, model: Model, *, packs_samples: bool) -> RuntimeConfig:
        """How its export runs this model on this GPU."""
        return replace(self.runtime, packs_samples=packs_samples)

    def tuned(self, gpu: Gpu, model: Model, runtime: RuntimeConfig) -> dict[str, tuple[object, ...]]:
        """What a tuned run sets beside these settings, each with its best value first. See `with_tuned_defaults`."""
        # PyTorch keeps a gradient in the format of its weight.
        return {"grad_precision": ("bf16",)} if runtime.cast_on_gather and runtime.state_precision == "bf16" else {}

    def constraints_for(self, gpu: Gpu, model: Model, runtime: RuntimeConfig, seq_len: int) -> Constraints:
        """The layouts that it accepts for one job. `export` can state every one of them."""
        return self.constraints

    def lacks(self, runtime: RuntimeConfig) -> str | None:
        """The first option of fine-tuning that it cannot run."""
        if runtime.method not in self.METHODS:
            return runtime.method.upper()
        if self.packing != "trainer" and (runtime.deepspeed or runtime.packing is False):
            return named("deepspeed") if runtime.deepspeed else "padded batches"
        if runtime.has_frozen_weights and not self.freezes:
            return "LoRA" if runtime.lora_rank else "frozen parts"
        if runtime.optimizer not in ("adamw", *self.optimizers):
            return f"optimizer {runtime.optimizer}"
        return None if runtime.offload in ("none", *self.offloads) else f"offload {runtime.offload}"

    def check(self, gpu: Gpu, model: Model, runtime: RuntimeConfig, seq_len: int) -> None:
        """Raises InputError for a model or a setting that `export` cannot state in any layout."""
        for conflict in self.conflicts(gpu, model, runtime):
            raise InputError(conflict)

    def conflicts(self, gpu: Gpu, model: Model, runtime: RuntimeConfig) -> Iterator[str]:
        """Why it cannot run these settings together, on this GPU and with this model."""
        for setting, accepted in {**_PLAIN, **self.ACCEPTS, **Framework.tuned(self, gpu, model, runtime)}.items():
            if accepted and (value := getattr(runtime, setting)) not in accepted:
                what = f"{value} {setting}" if setting in ("attention", "loss") else f"{setting} {value}"
                if isinstance(value, str):
                    yield f"{self.name} has no {what}: plan with {named(setting)} {' or '.join(map(str, accepted))}"
                else:
                    yield f"{self.name} has no {named(setting)}: leave it out, or plan for megatron"
        if runtime.state_precision == "bf16" and runtime.precision in ("fp16", "fp32"):
            yield f"{named('state_precision')} bf16 does not go with {named('precision')} {runtime.precision}"
        if runtime.dispatcher != "alltoall" and has_experts(model):
            dispatcher = f"{named('dispatcher')} {runtime.dispatcher}"
            if runtime.dispatcher not in (able := (*dispatchers(gpu), "alltoall")):
                yield f"{dispatcher} does not run on the {gpu}: plan with {' or '.join(able)}"
            if runtime.precision in ("fp16", "fp32"):
                yield f"{dispatcher} sends bf16, not {runtime.precision}: plan with alltoall"

    def export(self, launch: "Launch") -> "Export":
        """The text that runs a launch which has passed `check`."""
        raise NotImplementedError

    def find_log(self, pieces: Iterable[str]) -> dict[str, str] | None:
        """The settings that it printed at start-up, if the text is one of its logs. That may be too large to hold."""
        return None

    def parse(self, file: "RunFile") -> "StatedRun":
        """Raises InputError, naming the file and the flag or key, for a file that it would not train from."""
        raise NotImplementedError

    def edits(self, run: "StatedRun", launch: "Launch") -> Edits:
        """What must change in a parsed file for it to run as `launch`. Raises InputError if nothing would do."""
        raise NotImplementedError

    def edited(self, run: "StatedRun", launch: "Launch") -> str | None:
        """The file with those changes made, if it can make them."""
        return None


class Sources(Record, frozen=True, kw_only=True):
    """Where the model and the data are, for an export that names them."""

    model: str | None = None
    """A folder or a Hub id."""
    revision: str | None = None
    data: str | None = None
    """A file or a folder of text."""
    fields: tuple[tuple[str, str], ...] = ()
    """Those of its rows, each with the file's own spelling."""
    is_chat: bool = False
    """Whether they hold turns, and not plain text."""
    is_sharegpt: bool = False
    """Whether those have `from` and `value`."""


class Launch(Record, frozen=True, kw_only=True):
    """One layout with all that its estimate assumed. The framework accepts it."""

    framework: Framework
    model: Model
    """Without the multi-token prediction that this layout does not train."""
    gpu: Gpu
    gpus: int
    seq_len: int
    global_batch: int
    layout: Layout
    """With every field filled in."""
    runtime: RuntimeConfig
    """As it comes to in this layout."""
    oversize: Cutting | None = None
    """With packed samples, what becomes of one that is longer than a row."""
    tokens: int | None
    """The budget of the whole run, if there is one."""
    epochs: float | None = None
    sources: Sources = Sources()
    mixed: tuple[RankRun, ...] = ()
    """With several types of GPU, the ranks of each. `gpu` is then the slowest."""

    @property
    def micro_batches(self) -> int:
        """Forward passes of each data-parallel rank in a step."""
        return self.global_batch // ((self.layout.dp or 1) * (self.layout.micro_batch or 1))

    @property
    def replicas(self) -> int:
        """Copies of what is sharded."""
        return (self.layout.dp or 1) // (self.layout.dp_shard or 1)

    @property
    def steps(self) -> int | None:
        """Steps that use up the budget of tokens, if there is one."""
        return -(-self.tokens // (self.global_batch * self.seq_len)) if self.tokens else None


class Export(NamedTuple):
    """A launch in its framework's words."""

    text: str
    departures: Sequence[str]
    """The ways in which the run will differ from its plan. The text has them as comments."""


class RunFile(NamedTuple):
    """The file of a user's run, with what the user gave beside it."""

    path: Path
    content: str | dict[str, str]
    """Its text, or what `find_log` found."""
    model: Model | None
    """This and `version` take the place of what the file says."""
    version: str | None
    replaced: Collection[str]
    """Those of `seq_len` and `global_batch` that the user gave, and that the file need not resolve."""
    arguments: Sequence[str] | None
    """This and `variables` are what a script is started with."""
    variables: Mapping[str, str]
    options: Mapping[str, Any] = {}
    """The user's, and `model` as they named it."""

    def refuse_arguments(self) -> None:
        """For a file that is no shell script."""
        if self.arguments is not None or self.variables:
            raise InputError("it is no shell script, so it takes no arguments or variables: leave them out")


class StatedRun(Record, frozen=True, kw_only=True):
    """What a user's own configuration says. None is what it leaves open."""

    framework: Framework
    settings: dict[str, str]
    """Each flag or dotted key that it sets, spelt in one way, so that two files can be compared."""
    model: Model | None
    gpus: int | None
    seq_len: int | None
    global_batch: int | None
    layout: Layout
    runtime_fields: dict[str, Any]
    """The fields of `RuntimeConfig`, as the file sets them or as the framework does when the file is silent."""
    caveats: tuple[str, ...] = ()
    """Settings in the file that change the cost, and that the estimate cannot follow."""
    shard_groups: int = 1
    """How many copies there are of what is sharded. It gives `dp_shard` on any number of GPUs."""
    why_no_model: str = ""
    """What the file lacks, when `model` is None."""
    gpu_batch: int | None = None
    """Each GPU's part of the batch, in a file that states no more."""
    options: dict[str, Any] = field(default_factory=dict)
    """Those of the planner that it states, such as its data."""
    free: tuple[str, ...] = ()
    """The ones among them that a plan may change."""
    source: str | None = None
    """The model, as it names it."""
    text: str = ""


def with_tuned_defaults(
    framework: Framework, gpus: Sequence[Gpu], model: Model, runtime: RuntimeConfig, options: Mapping[str, object]
) -> RuntimeConfig:
    """Each setting that the `options` leave open takes the first tuned value that adds no conflict on any GPU."""

    def conflicts(settings: RuntimeConfig) -> set[str]:
        return {conflict for gpu in gpus for conflict in framework.conflicts(gpu, model, settings)}

    stated = {*options, *(["overlap_ep"] if options.get("overlap") is False else [])}
    first, *others = (framework.tuned(gpu, model, runtime) for gpu in gpus)
    for name in (name for name in first if name not in stated):
        shared = (value for value in first[name] if all(value in other.get(name, ()) for other in others))
        changed = (replace(runtime, **{name: value}) for value in shared)
        runtime = next((each for each in changed if not (new := conflicts(each)) or new <= conflicts(runtime)), runtime)
    return runtime


def has_nvlink(gpu: Gpu) -> bool:
    """Between NVIDIA GPUs from Ampere on."""
    is_recent = gpu.architecture.startswith(("ampere", "hopper", "blackwell"))
    return is_recent and gpu.scale_up_bytes_per_s > _PCIE_BYTES_PER_S


def dispatchers(gpu: Gpu) -> tuple[Dispatcher, ...]:
    """Those that run on it besides the all-to-all, the best first. AMD has a port of DeepEP."""
    if not has_nvlink(gpu):
        return ("deepep",) if gpu.architecture.startswith("cdna") else ()
    if gpu.scale_up_domain > gpu.gpus_per_node:  # DeepEP cannot use NVLink between nodes.
        return ("hybridep",)
    is_older = gpu.architecture == "ampere" or (gpu.architecture == "hopper" and gpu.gpus_per_node == 8)
    return ("deepep", "hybridep") if is_older else ("hybridep", "deepep")


def tuned_for_experts(gpu: Gpu, runtime: RuntimeConfig) -> dict[str, tuple[object, ...]]:
    """The dispatchers and the recipe of fp8 that NVIDIA's recipes use on this GPU."""
    has_rdma = gpu.nic_bytes_per_s >= _RDMA_BYTES_PER_S or gpu.scale_up_domain > gpu.gpus_per_node
    is_joined = has_nvlink(gpu) and gpu.scale_up_domain >= gpu.gpus_per_node > 1 and has_rdma
    recipe = {"hopper": "blockwise", "blackwell": "mxfp8"}.get(gpu.architecture.partition("-")[0])
    return {
        "dispatcher": dispatchers(gpu) if is_joined else (),
        "fp8_recipe": (recipe,) if recipe and runtime.precision == "fp8" else (),
    }


def as_run(model: Model, sizes: Mapping[str, int | None], mtp_layers: int, caveats: list[str]) -> Model:
    """A model that the user named, without the layers that their file leaves out, as a trial run does.

    `sizes` has the file's number of layers and then its hidden size, under its names for them.
    """
    (count, hidden), whole = sizes.values(), len(model.layer_order)
    if count and count < whole and hidden in (None, model.hidden):
        caveats.append(f"it runs {count} layers, which are estimated as the first of the {whole} of {model.name}")
        kinds = list(dict.fromkeys(order := model.layer_order[:count]))
        kept = tuple(model.layer_kinds[kind] for kind in kinds)
        model = replace(model, layer_kinds=kept, layer_order=tuple(map(kinds.index, order)))
    # Naming the wrong model is an easy slip, and changes every figure.
    for (name, stated), size in zip(sizes.items(), (len(model.layer_order), model.hidden), strict=True):
        if stated not in (None, size):
            caveats.append(f"{name} is {stated}, but it is estimated with the {size} of {model.name}")
    return replace(model, mtp_layers=mtp_layers)


def special_layers(model: Model) -> list[str]:
    """What its layers have beyond attention and an MLP or experts, in words. An export states each, or is refused."""
    found: dict[str, object] = {}
    for layer in model.layer_kinds:
        attention, experts = layer.attention, layer.experts
        parts = {
            f"{RECURRENT_NAMES[layer.recurrent.kind] if layer.recurrent else ''} layers": layer.recurrent,
            "layers of one part": not ((attention or layer.recurrent) and (layer.mlp_width or experts)),
            "compressed attention": attention and attention.compression,
            "sparse attention": layer.indexer_width,
            "shared keys and values": attention and attention.key_values != "own",
            "latent experts": experts and experts.latent_width,
            "residual streams": layer.streams,
            "embeddings for each layer": layer.input_width,
        }
        found |= {name: part for name, part in parts.items() if part}
    return list(found)


def refuse_special_layers(framework: str, model: Model, stated: Collection[str] = ()) -> None:
    """Raises InputError for any of the model's `special_layers` that are not `stated` by the export."""
    if lacking := [name for name in special_layers(model) if name not in stated]:
        raise InputError(
            f"an export for {framework} cannot state the {lacking[0]} of {model.name}: "
            "plan it for transformers or deepspeed"
        )


def has_experts(model: Model) -> bool:
    """In any layer."""
    return any(layer.experts for layer in model.layer_kinds)


def has_biased_experts(model: Model) -> bool:
    """In any layer."""
    return any(layer.experts and layer.experts.bias for layer in model.layer_kinds)


def has_recurrent(model: Model) -> bool:
    """Whether any layer has a recurrent mixer."""
    return any(layer.recurrent for layer in model.layer_kinds)


def has_windows(model: Model) -> bool:
    """Whether any layer has a sliding window."""
    return any(layer.attention and layer.attention.window for layer in model.layer_kinds)


def is_latent(model: Model) -> bool:
    """Whether its attention goes through latents, as DeepSeek's does."""
    return any(layer.attention and layer.attention.latent for layer in model.layer_kinds)


def is_hybrid(model: Model) -> bool:
    """Whether each layer has one part, as in Megatron's `HybridModel`."""
    return all(
        bool(layer.attention or layer.recurrent) != bool(layer.mlp_width or layer.experts)
        for layer in model.layer_kinds
    )


def is_indexed(model: Model) -> bool:
    """Whether an indexer picks the keys that a token sees."""
    return any(layer.indexer_width for layer in model.layer_kinds)


def is_compressed(model: Model) -> bool:
    """Whether it has DeepSeek-V4's attention."""
    return any(layer.attention and layer.attention.compression for layer in model.layer_kinds)


def selective_modules(model: Model, runtime: RuntimeConfig) -> tuple[str, ...]:
    """What `recompute="selective"` stands for, as `Job::recomputed_modules` in the core chooses it."""
    cheap = [name for name, applies in (("mla_up_proj", is_latent), ("moe_act", has_experts)) if applies(model)]
    return runtime.recompute_modules or (
        ("layernorm", *cheap) if cheap and runtime.attention.startswith("flash") else ("core_attn",)
    )


def filled_window(layer: Layer, seq_len: int) -> int | None:
    """The layer's sliding window, unless a sequence is too short for it to hide anything."""
    window = layer.attention and layer.attention.window
    return window if window and window < seq_len else None
