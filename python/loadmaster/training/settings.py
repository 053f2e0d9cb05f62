"""Applies a user's or a log's settings to a framework's runtime config, checked against the GPU and the model."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import asdict, replace

from loadmaster.errors import InputError, named
from loadmaster.hardware.gpu import BEFORE_AMPERE, Gpu
from loadmaster.models import Model
from loadmaster.models.modules import EXPERTS, adaptable, all_linear, linear_modules, modules_of
from loadmaster.training.options import SettingOptions
from loadmaster.training.runtime import LOW_PRECISIONS, OVERLAPS, AttentionKernel, RuntimeConfig, Tuning
from loadmaster.units import format_rate, parse_count, shown


def with_settings(runtime: RuntimeConfig, gpu: Gpu, model: Model, settings: dict[str, Any]) -> RuntimeConfig:
    """`runtime` with what this GPU lacks replaced, and then with `settings`, which may include `overlap`."""
    changes: dict[str, Any] = {"precision": runtime.precision if gpu.has_bf16 else "fp16"}
    if gpu.architecture in BEFORE_AMPERE or settings.get("precision") == "fp32":
        changes["attention"] = runtime.attention_without_flash
    else:
        changes["attention"] = attention_on(gpu, runtime.attention)
    changes |= {name: value for name, value in settings.items() if value is not None}
    if not changes.pop("overlap", True):
        changes = {"overlap_ep": False} | changes | dict.fromkeys(OVERLAPS, False)
        if runtime.cp_comm_type == "p2p":
            changes.setdefault("cp_comm_type", runtime.cp_comm_type_without_overlap)
    working = "bf16" if changes["precision"] in LOW_PRECISIONS else changes["precision"]
    if changes["precision"] == "mxfp8":
        changes["fp8_recipe"] = "mxfp8"
    if changes.get("state_precision") == "bf16" and not runtime.transformer_engine:
        changes.setdefault("grad_precision", "bf16")  # They are in the format of the weights.
    if changes.get("deepspeed"):
        changes = {"cast_on_gather": False, "overlap_dp_needs_zero": True, "grad_precision": "bf16"} | changes
    if changes.get("loss") == "chunked" and runtime.fuses_linear_loss:
        # The library that fuses the loss replaces the layers' other kernels too.
        changes = {"fused_norm": True, "fused_pointwise": True} | changes
    # Gradients are in fp32 or in the working format, whichever 16-bit name they were given.
    if changes.get("grad_precision", runtime.grad_precision) != "fp32":
        changes["grad_precision"] = working
    if runtime.grouped_experts_need_bf16 and working != "bf16":
        changes["grouped_experts"] = False
    runtime = replace(runtime, **changes)
    # An 8-bit product holds its input where only a reentrant checkpoint frees it, but such a checkpoint needs a
    # backward pass through frozen layers.
    stops_early = runtime.quantization != "int8" and (runtime.stops_recompute_early or runtime.freeze_layers > 0)
    return replace(runtime, stops_recompute_early=stops_early, lora_modules=modules_of(model, runtime.lora_targets))


def with_checked_settings(runtime: RuntimeConfig, gpu: Gpu, model: Model, options: Mapping[str, Any]) -> RuntimeConfig:
    """`runtime` with the settings among a user's options, which must be possible on this GPU."""
    settings = {name: options[name] for name in SettingOptions.__annotations__ if name in options}
    result = with_settings(runtime, gpu, model, settings | checked_tuning(options, gpu, model))
    precision, attention, instead = result.precision, result.attention, runtime.attention_without_flash
    needs_flash = attention.startswith("flash") and attention != instead

    def wrong(name: str, why: str) -> InputError:
        return InputError(f"{named(name)} is {settings.get(name) or getattr(result, name)}, {why}")

    if precision == "fp32" and settings.get("grad_precision", "fp32") != "fp32":
        raise wrong("grad_precision", f"but with {named('precision')} fp32 it can only be fp32")
    if precision == "fp32" and needs_flash:
        raise wrong("attention", "which has no fp32 form: use plain, or a 16-bit precision")
    if not has_precision(gpu, precision):
        raise wrong("precision", f"which the {gpu} does not have: use {'bf16' if gpu.has_bf16 else 'fp16'}")
    if precision == "fp8" and not has_precision(gpu, result.fp8_recipe):
        raise wrong("fp8_recipe", f"which the {gpu} does not have: use tensorwise")
    recipe = settings.get("fp8_recipe", result.fp8_recipe)
    if precision != "fp8" and recipe != ("mxfp8" if precision == "mxfp8" else runtime.fp8_recipe):
        raise wrong("fp8_recipe", f"so {named('precision')} must be fp8, not {precision}")
    if attention != attention_on(gpu, attention):
        raise wrong("attention", f"which needs Hopper, Blackwell or CDNA, not the {gpu}: use flash2")
    if needs_flash and gpu.architecture in BEFORE_AMPERE:
        raise wrong("attention", f"which does not run on the {gpu}: use {instead}")
    return result


def has_precision(gpu: Gpu, name: str) -> bool:
    """Whether Transformer Engine has this format, or this recipe of fp8, on the GPU."""
    needs = {
        "bf16": gpu.has_bf16,
        "fp8": gpu.fp8_flops,
        "blockwise": gpu.architecture.startswith(("hopper", "blackwell")),
        "mxfp8": gpu.fp8_flops and gpu.architecture.startswith("blackwell"),
        "nvfp4": gpu.architecture.endswith(("blackwell", "blackwell-ultra")),
    }
    return bool(needs.get(name, True))


def attention_on(gpu: Gpu, kernel: AttentionKernel) -> AttentionKernel:
    """What a GPU runs when it is asked for this kernel."""
    has_flash3 = gpu.architecture.startswith(("hopper", "blackwell", "cdna"))
    return "flash2" if kernel == "flash3" and not has_flash3 else kernel


OPTIMIZERS = {
    "adamw": "Adam",
    "adamw-8bit": "8-bit Adam",
    "sgd": "SGD with momentum",
    "adafactor": "Adafactor",
    "muon": "Muon",
}
# Sixteen lanes of each generation's PCIe: 3.0, and 5.0. The others have 4.0.
_PCIE_BYTES_PER_S = {
    **dict.fromkeys(("volta", "turing"), 16e9),
    **dict.fromkeys(("hopper", "blackwell", "blackwell-ultra", "rtx-blackwell", "cdna"), 63e9),
}
_PCIE_4_BYTES_PER_S = 32e9
_OF_GRPO = {"generations", "completion_len", "iterations", "vllm_share", "vllm_mode"}


def checked_tuning(options: Mapping[str, Any], gpu: Gpu, model: Model) -> dict[str, Any]:
    """The fields of `Tuning` for a user's options, with names and defaults resolved."""
    given = Tuning(**{name: options[name] for name in options.keys() & Tuning.__struct_fields__})
    if given == Tuning():
        return asdict(given)
    parse_count(given.freeze_layers, named("freeze_layers"), least=0, most=len(model.layer_order))
    tuning = replace(
        given,
        lora_targets=_targets(given.lora_targets, given.lora_rank, model),
        freeze=_frozen(set(given.freeze), model),
        host_link_bytes_per_s=_host_link(given, gpu),
    )
    _check_together(tuning, model)
    stray = [name for name in _OF_GRPO if getattr(given, name) != getattr(Tuning(), name)]
    if given.method != "grpo" and stray:
        raise InputError(f"{named(min(stray))} goes with {named('method')} grpo")
    if given.method == "sft" and given.reference:
        raise InputError(f"{named('reference')} goes with {named('method')} dpo or grpo")
    return asdict(tuning)


def _targets(names: Sequence[str], rank: int, model: Model) -> tuple[str, ...]:
    if not rank:
        if names:
            raise InputError(
                f"{named('lora_targets')} is given, but there are no adapters: give {named('lora_rank')} too"
            )
        return ()
    known = adaptable(model)
    # As in PEFT, a name stands for every module whose path ends with it.
    meanings = {"all-linear": all_linear(model), **{path: (path,) for path in known}}
    for last in (path.rpartition(".")[2] for path in known if "." in path):
        meanings[last] = tuple(path for path in known if path.endswith(f".{last}"))
    chosen: set[str] = set()
    for name in names:
        if (meant := meanings.get(name, meanings.get(name.casefold().replace("_", "-")))) is None:
            raise InputError(
                f"{named('lora_targets')} has {shown(name)}, which is in no layer of {model.name}: "
                f"choose from {', '.join(meanings)}"
            )
        chosen.update(meant)
    return tuple(path for path in known if path in chosen) or linear_modules(model)


def _frozen(parts: set[str], model: Model) -> tuple[str, ...]:
    if "vision" in parts and model.vision is None:
        raise InputError(f"{named('freeze')} has vision, but {model.name} has no vision tower: leave it out")
    if model.tied and parts & {"embeddings", "head"}:
        parts |= {"embeddings", "head"}
    return tuple(sorted(parts))


def _host_link(given: Tuning, gpu: Gpu) -> float | None:
    rate = given.host_link_bytes_per_s
    if given.offload != "none" or given.activation_offload:
        return rate or _PCIE_BYTES_PER_S.get(gpu.architecture, _PCIE_4_BYTES_PER_S)
    if rate:
        raise InputError(
            f"{named('host_link_bytes_per_s')} is given, but nothing is offloaded: give {named('offload')} too"
        )
    return None


def _check_together(tuning: Tuning, model: Model) -> None:
    rest = model.layers[tuning.freeze_layers :]
    if tuning.quantization != "none" and not tuning.lora_rank:
        raise InputError(f"{named('quantization')} leaves no weight that can be trained: give {named('lora_rank')} too")
    if not rest and (tuning.lora_rank or "head" in tuning.freeze):
        raise InputError(
            f"{named('freeze_layers')} is {tuning.freeze_layers}, which leaves nothing to train: freeze fewer"
        )
    if tuning.lora_rank and not modules_of(model, tuning.lora_targets, tuning.freeze_layers):
        raise InputError(
            f"{named('freeze_layers')} is {tuning.freeze_layers}, and no later layer has "
            f"{' or '.join(tuning.lora_targets)}: freeze fewer, or change {named('lora_targets')}"
        )


def with_frozen_kinds(model: Model, tuning: Tuning) -> Model:
    """The same model, in which no frozen layer shares its kind with another. The core estimates each kind once."""
    if not tuning.freeze_layers:
        return model
    variants = [(kind, index < tuning.freeze_layers) for index, kind in enumerate(model.layer_order)]
    numbers = {variant: number for number, variant in enumerate(dict.fromkeys(variants))}
    kinds = tuple(model.layer_kinds[kind] for kind, _ in numbers)
    return replace(model, layer_kinds=kinds, layer_order=tuple(numbers[variant] for variant in variants), design=None)


def techniques(tuning: Tuning) -> list[str]:
    """The names of those in use, none of which a published run covers."""
    used = {
        "LoRA": tuning.lora_rank,
        "a quantized base": tuning.quantization != "none",
        "frozen parts": tuning.freeze or tuning.freeze_layers,
        OPTIMIZERS[tuning.optimizer]: tuning.optimizer != "adamw",
        tuning.method.upper(): tuning.method != "sft",
        "offloading": tuning.offload != "none" or tuning.activation_offload,
    }
    return [name for name, is_used in used.items() if is_used]


def tuning_in_words(runtime: RuntimeConfig, model: Model, measured: Container[str]) -> Iterator[str]:
    """A line for each option in use, and one for the techniques that are not among the `measured`."""
    has_experts = any(layer.experts for layer in model.layer_kinds)
    if runtime.lora_rank:
        spared = "; the routed experts have none" if has_experts and EXPERTS not in runtime.lora_targets else ""
        targets = ", ".join(runtime.lora_targets)
        yield f"only LoRA adapters are trained, of rank {runtime.lora_rank}, on {targets}{spared}"
    if runtime.quantization != "none":
        stored = "4 bits (NF4, with double quantization)" if runtime.quantization == "nf4" else "8 bits"
        rest = "embeddings, head and routed experts" if has_experts else "embeddings and head"
        yield f"bitsandbytes holds the linear modules in {stored}, and leaves the {rest} in {runtime.precision}"
    if frozen := [*runtime.freeze, *([f"the layers below {runtime.freeze_layers}"] if runtime.freeze_layers else [])]:
        passed = runtime.freeze_layers and not runtime.lora_rank and "embeddings" not in runtime.freeze
        yield f"frozen: {', '.join(frozen)}{'; gradients still pass them, to the embeddings' if passed else ''}"
    if runtime.host_link_bytes_per_s:
        states = {"none": [], "optimizer": ["the optimizer"], "parameters": ["the weights", "the optimizer"]}
        held = " and ".join(states[runtime.offload] + (["activations"] if runtime.activation_offload else []))
        yield f"the host holds {held}, over {format_rate(runtime.host_link_bytes_per_s)} a GPU"
    if runtime.method != "sft":
        samples = "pairs, each two sequences" if runtime.method == "dpo" else "completions"
        reference = "these weights with the adapters off" if runtime.lora_rank else "a second copy of the weights"
        without = "precomputed, in one more pass that is not counted" if runtime.method == "dpo" else "not run"
        yield f"the batch counts {samples}, and the reference model is {reference if runtime.reference else without}"
    if runtime.method == "grpo":
        places = {"colocate": "on these GPUs", "sleep": "asleep while they train", "server": "on as many other GPUs"}
        writer = "transformers" if runtime.vllm_share == 0 else f"vLLM, {places[runtime.vllm_mode]},"
        yield f"{writer} writes {runtime.generations} completions a prompt, all of {runtime.completion_len:,} tokens"
        yield "no measured run covers the time of generation, which may be a third as long or three times as long"
    if names := [name for name in techniques(runtime) if name not in measured]:
        yield f"not checked against measured runs, so the likely range may be too narrow: {', '.join(names)}"
