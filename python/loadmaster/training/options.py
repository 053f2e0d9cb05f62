"""The options that the planners of training share. None takes the default."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, TypeAlias, TypedDict, TypeVar, get_args

from msgspec.structs import asdict

from loadmaster import limits
from loadmaster.errors import InputError
from loadmaster.hardware.cluster import parse_price
from loadmaster.options import (
    COLUMN,
    SAMPLE,
    TOKENIZER,
    Effort,
    Option,
    arguments_of,
    as_list,
    choice,
    count,
    number,
    some,
    switch,
)
from loadmaster.training.calibration import CalibrationLike, load_calibration
from loadmaster.training.frameworks import NAMES, load_framework
from loadmaster.training.layout import LAYER_COUNTS, RECOMPUTE_COUNTS, STAGE_GPUS, Layout, Schedule
from loadmaster.training.pipeline import PipelinePlacement
from loadmaster.training.runtime import (
    AttentionKernel,
    CpCommType,
    CudaGraphs,
    Cutting,
    Dispatcher,
    Fp8Recipe,
    FrozenPart,
    GradPrecision,
    Loss,
    Method,
    Offload,
    Optimizer,
    Precision,
    Quantization,
    RecomputedModule,
    StatePrecision,
    VllmMode,
)
from loadmaster.units import parse_bytes, parse_count, parse_number, parse_rate, shown
from loadmaster.words import SPAN, parse_choice, read_span

T = TypeVar("T")
Pin: TypeAlias = T | Iterable[T] | None
Counts: TypeAlias = Sequence[Sequence[int]] | Sequence[int] | None
RecomputeKind = Literal["none", "selective", "full", "some"]


class Unnamed(str):
    """The default framework, which gives way to another where it cannot fine-tune as asked."""


DEFAULT_FRAMEWORK, DEFAULT_TOP, DEFAULT_GOODPUT = Unnamed("megatron"), 10, 0.9
EVERY_RECOMPUTE = get_args(RecomputeKind)
_MOST_BATCHES = 2**16
_HOST_LINKS = (1e8, 1e13)
_BITS = {**dict.fromkeys((4, "4", "4bit", "4-bit"), "nf4"), **dict.fromkeys((8, "8", "8bit", "8-bit"), "int8")}

SEQ_LEN = count("tokens in a sequence", most=limits.SEQ_LEN)
GLOBAL_BATCH = count("sequences in a step", most=limits.GLOBAL_BATCH)
TOKENS = count("tokens to train on, such as 15T", most=limits.TOKENS)
EPOCHS = number("passes over the lengths, in place of tokens", "N", least=0.001, most=10**4)
TOP = count("how many layouts to rank", most=limits.CANDIDATES)
CLUSTER = Option("such as 64xH100 or 32xH100+64xA100, or a cluster file", "CLUSTER")
FRAMEWORK = Option(
    f"one of {', '.join(NAMES)}; unnamed, megatron gives way to one that can fine-tune as asked",
    "NAME[@VERSION]",
    lambda name, what: name if isinstance(name, Unnamed) else str(load_framework(name, what)),
)
CALIBRATION = Option("what `loadmaster calibrate` fitted to your runs", "FILE", lambda file, _: load_calibration(file))
RECOMPUTE_KIND = choice(
    "activation checkpointing, where full is every layer and some as many as is best", RecomputeKind
)
EXPERT_IMBALANCE = number(
    "tokens on the busiest expert rank over the mean (default 1 + 0.04 log2 ep)", "RATIO", least=1, most=100
)


def _layout(layout: object, what: str) -> Layout:
    if not isinstance(layout, Layout):
        raise InputError(f"{what} must be a Layout, such as Layout(tp=8, pp=4), not {shown(layout)}")
    # Built again, since msgspec's `replace` does not check what it is given on every version.
    return Layout(**asdict(layout))


LAYOUT = Option("the layout to estimate", read=_layout)


def _pin(field: str, option: Option | None = None) -> Option:
    """One value of a layout's field, or a list of allowed ones."""
    option = option or arguments_of(Layout)[field].option
    assert option
    return some(option)


def read_batches(value: object, what: str) -> tuple[int, ...]:
    """The allowed batches, ascending, from one, a list or a range, which may be text."""
    if isinstance(value, str):
        value = read_span(value, what) or value
    if isinstance(value, range) and value[_MOST_BATCHES:]:
        raise InputError(f"{what} has over {_MOST_BATCHES:,} values: narrow the range, or give it a step")
    if not (listed := list(value) if isinstance(value, range) else as_list(value)):
        raise InputError(f"{what} is empty: give at least one value")
    return tuple(sorted({parse_count(each, what, most=limits.GLOBAL_BATCH) for each in listed}))


def _listed(text: str, _: str) -> str | list[str]:
    """1,024 is one batch, and 64,128 two."""
    is_one = re.fullmatch(r"[0-9],[0-9]{3}|[0-9]{2},0[0-9]{2}", text) or SPAN.fullmatch(text)
    return text if is_one else text.split(",")


BATCHES = Option("sequences in a step: 1024, a list as 1024,1536, or a range as 1024..2048", "N", read_batches, _listed)


def _placement(value: object, what: str) -> object:
    return value if isinstance(value, PipelinePlacement) else parse_choice(value, what, ("balanced", "even"))


def _headroom(value: object, what: str) -> int:
    """A size with its unit, which zero does not need."""
    return 0 if type(value) in (int, str) and value in (0, "0") else parse_bytes(value, what)


def _lengths(value: object, _: str) -> object:
    """A file is read later, when the model whose tokenizer it may need is known."""
    from loadmaster.batches.samples import checked_lengths  # It loads NumPy.

    return value if isinstance(value, str | os.PathLike) else checked_lengths(value)


def _names(value: object, what: str) -> list[str]:
    names = []
    for item in as_list(value):
        if not isinstance(item, str):
            raise InputError(f"{what} must be names, in a list or with commas between, not {shown(value)}")
        names += item.replace(",", " ").split()
    return names


def _several(help: str, literal: object) -> Option:
    one = choice(f"{help}, any of", literal)

    def read(value: object, what: str) -> tuple[str, ...]:
        return tuple(sorted({one.read(name, what) for name in _names(value, what)}))

    return Option(one.help, "NAMES", read)


def _quantization(value: object, what: str) -> str:
    if isinstance(value, str | int):
        value = _BITS.get(value.casefold() if isinstance(value, str) else value, value)
    return str(parse_choice(value, what, get_args(Quantization)))


def _host_link(value: object, what: str) -> float:
    has_unit = isinstance(value, str) and value.strip()[-1:].isalpha()
    rate = parse_rate(value, what) if has_unit else parse_number(value, what)
    if not _HOST_LINKS[0] <= rate <= _HOST_LINKS[1]:
        raise InputError(f"{what} must be from 100 MB/s to 10 TB/s, such as 16GB/s, not {shown(value)}")
    return rate


class SettingOptions(TypedDict, total=False):
    """Settings (by default, the framework's)."""

    precision: Annotated[Precision | None, choice("the number format", Precision)]
    fp8_recipe: Annotated[Fp8Recipe | None, choice("how fp8 is scaled", Fp8Recipe)]
    attention: Annotated[AttentionKernel | None, choice("the attention kernel", AttentionKernel)]
    loss: Annotated[Loss | None, choice("the loss kernel", Loss)]
    grad_precision: Annotated[GradPrecision | None, choice("the format of the gradients", GradPrecision)]
    dispatcher: Annotated[Dispatcher | None, choice("how tokens reach their experts", Dispatcher)]
    overlap: Annotated[bool | None, switch("whether traffic runs beside computation", "yes|no")]
    overlap_ep: Annotated[bool | None, switch("the same for the experts' traffic alone", "yes|no")]
    expert_imbalance: Annotated[float | None, EXPERT_IMBALANCE]
    cp_comm_type: Annotated[CpCommType | None, choice("the traffic of context parallelism", CpCommType)]
    cuda_graphs: Annotated[CudaGraphs | None, choice("all but the routed experts, or the whole step", CudaGraphs)]
    recompute_modules: Annotated[Pin[RecomputedModule], _several("what selective recomputes", RecomputedModule)]
    packing: Annotated[bool | None, switch("whether trl, axolotl or llamafactory packs samples, or pads", "yes|no")]


class TuningOptions(TypedDict, total=False):
    """Fine-tuning."""

    lora_rank: Annotated[int | None, count("train only LoRA adapters of this rank", least=0, most=4096)]
    lora_targets: Annotated[
        str | Iterable[str] | None,
        Option("their modules as in PEFT (q_proj,v_proj), or all-linear; by default no experts", "NAMES", _names),
    ]
    quantization: Annotated[
        Quantization | None,
        choice("how the weights under the adapters are stored", Quantization, _quantization),
    ]
    freeze: Annotated[Pin[FrozenPart], _several("the parts that are not trained", FrozenPart)]
    freeze_layers: Annotated[int | None, count("freeze so many first layers", least=0, most=limits.VIRTUAL_STAGES)]
    optimizer: Annotated[Optimizer | None, choice("what updates the weights", Optimizer)]
    state_precision: Annotated[StatePrecision | None, choice("the format of its state", StatePrecision)]
    offload: Annotated[Offload | None, choice("what the host holds", Offload)]
    activation_offload: Annotated[bool | None, switch("keep activations on the host")]
    host_link_bytes_per_s: Annotated[
        float | str | None, Option("a GPU's link to its host, such as 16GB/s (default: PCIe)", "RATE", _host_link)
    ]
    deepspeed: Annotated[bool | None, switch("have trl, axolotl or llamafactory shard with DeepSpeed, not FSDP")]
    method: Annotated[Method | None, choice("whether a batch counts samples, pairs or completions", Method)]
    reference: Annotated[bool | None, switch("whether each step runs a reference model (by default for dpo)", "yes|no")]
    generations: Annotated[int | None, count("completions of each prompt (default 8)", least=2, most=2**16)]
    completion_len: Annotated[int | None, count("the most tokens in one (default 512)", most=limits.SEQ_LEN)]
    iterations: Annotated[int | None, count("steps that learn from each batch of them (default 1)", most=2**10)]
    vllm_share: Annotated[
        float | None, number("vLLM's share of a GPU, or 0 for no vLLM (by default from 0.3)", "SHARE", least=0, most=1)
    ]
    vllm_mode: Annotated[VllmMode | None, choice("where vLLM runs", VllmMode)]


class PinOptions(TypedDict, total=False):
    """Layout (one value pins a field; a list such as 4,8 limits it)."""

    dp: Annotated[Pin[int], _pin("dp")]
    tp: Annotated[Pin[int], _pin("tp")]
    pp: Annotated[Pin[int], _pin("pp")]
    vpp: Annotated[Pin[int], _pin("vpp")]
    cp: Annotated[Pin[int], _pin("cp")]
    ep: Annotated[Pin[int], _pin("ep")]
    expert_tp: Annotated[Pin[int], _pin("expert_tp")]
    micro_batch: Annotated[Pin[int], _pin("micro_batch")]
    zero: Annotated[Pin[int], _pin("zero")]
    dp_shard: Annotated[Pin[int], _pin("dp_shard")]
    sequence_parallel: Annotated[Pin[bool], _pin("sequence_parallel")]
    recompute: Annotated[Pin[RecomputeKind], _pin("recompute", RECOMPUTE_KIND)]
    schedule: Annotated[Pin[Schedule], _pin("schedule")]


class StageOptions(TypedDict, total=False):
    """Stages."""

    layer_counts: Annotated[Counts, LAYER_COUNTS]
    recompute_counts: Annotated[Counts, RECOMPUTE_COUNTS]
    recompute_layers: Annotated[
        int | None, count("recompute so many first layers of every virtual stage", least=0, most=limits.VIRTUAL_STAGES)
    ]
    placement: Annotated[
        Literal["balanced", "even"] | PipelinePlacement | None,
        Option("how the layers are split: balanced (the default) or even", "NAME", _placement),
    ]
    effort: Annotated[Effort | None, choice("how long layers are balanced, for milliseconds or seconds", Effort)]
    headroom: Annotated[
        str | Literal[0] | None,
        Option("memory that every GPU must have to spare, such as 4GiB; by default 8%", "SIZE", _headroom),
    ]


class DataOptions(TypedDict, total=False):
    """Your own data and measurements."""

    lengths: Annotated[
        Any, Option("the length of each sample, or a dataset of tokens, chats or text", "FILE", _lengths)
    ]
    column: Annotated[str | None, COLUMN]
    tokenizer: Annotated[Any, TOKENIZER._replace(help=f"{TOKENIZER.help} (by default the model)")]
    sample: Annotated[int | Literal["all"] | None, SAMPLE._replace(help=f"{SAMPLE.help} (by default up to 8 MiB)")]
    oversize: Annotated[
        Cutting | None,
        choice("for a sample longer than a sequence (by default an error, or as the trainer does)", Cutting),
    ]
    image_patches: Annotated[
        int | None, count("patches that the vision tower encodes for each sequence", least=0, most=limits.SEQ_LEN)
    ]
    calibration: Annotated[CalibrationLike | None, CALIBRATION]


class CostOptions(TypedDict, total=False):
    """Days, cost and energy."""

    epochs: Annotated[float | None, EPOCHS]
    goodput: Annotated[
        float | None,
        number(f"the share of the run that makes progress (default {DEFAULT_GOODPUT})", "SHARE", least=0.01, most=1),
    ]
    price_per_gpu_hour: Annotated[float | None, Option("in place of the cluster file's", "PRICE", parse_price)]


GROUPS = (SettingOptions, PinOptions, StageOptions, TuningOptions, DataOptions, CostOptions)
"""The command line's help lists each under its docstring."""


class EstimateOptions(SettingOptions, TuningOptions, DataOptions, CostOptions, total=False):
    """Those of `estimate_training`."""

    tokens: Annotated[int | float | str | None, TOKENS]


class SizingOptions(SettingOptions, PinOptions, StageOptions, TuningOptions, DataOptions, CostOptions, total=False):
    """Those of `size_cluster`."""


class PlanOptions(SizingOptions, total=False):
    """Those of `plan_training`."""

    tokens: Annotated[int | float | str | None, TOKENS]
    stage_gpus: Annotated[Sequence[str] | None, STAGE_GPUS]
