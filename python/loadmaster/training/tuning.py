"""The options of fine-tuning: checked against the model, and put into words."""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, TypedDict, get_args

from msgspec.structs import replace

from loadmaster.errors import InputError
from loadmaster.hardware.gpu import Gpu
from loadmaster.models import Model
from loadmaster.models.modules import EXPERTS, adaptable, all_linear, linear_modules, modules_of
from loadmaster.training.layout import as_list
from loadmaster.training.runtime import CHOICES, FrozenPart, Offload, Optimizer, Quantization, Recipe, Tuning
from loadmaster.units import format_rate, parse_count, parse_number, parse_rate, shown
from loadmaster.words import parse_choice

OPTIMIZERS = {
    "adamw": "Adam",
    "adamw-8bit": "8-bit Adam",
    "sgd": "SGD with momentum",
    "adafactor": "Adafactor",
    "muon": "Muon",
}
_MOST_RANK = 4096
_HOST_LINKS = (1e8, 1e13)
_BITS = {**dict.fromkeys((4, "4", "4bit", "4-bit"), "nf4"), **dict.fromkeys((8, "8", "8bit", "8-bit"), "int8")}
# Sixteen lanes of each generation's PCIe: 3.0, and 5.0. The others have 4.0.
_PCIE_BYTES_PER_S = {
    **dict.fromkeys(("volta", "turing"), 16e9),
    **dict.fromkeys(("hopper", "blackwell", "blackwell-ultra", "rtx-blackwell", "cdna"), 63e9),
}
_USUAL_PCIE_BYTES_PER_S = 32e9


class TuningOptions(TypedDict, total=False):
    """The arguments that say what is trained, and how. None takes the default."""

    lora_rank: int | None
    lora_targets: str | Iterable[str] | None
    quantization: Quantization | None
    freeze: FrozenPart | Iterable[FrozenPart] | None
    freeze_layers: int | None
    optimizer: Optimizer | None
    offload: Offload | None
    host_link_bytes_per_s: float | str | None


def checked_tuning(given: Mapping[str, object], gpu: Gpu, model: Model) -> dict[str, Any]:
    """The fields of `Tuning` for a user's options, with names and defaults resolved."""
    rank = parse_count(given.get("lora_rank", 0), "lora_rank", least=0, most=_MOST_RANK)
    quantization = given.get("quantization", "none")
    if isinstance(quantization, str | int):
        bits = quantization.casefold() if isinstance(quantization, str) else quantization
        quantization = _BITS.get(bits, quantization)
    offload = parse_choice(given.get("offload", "none"), "offload", CHOICES["offload"])
    layers = len(model.layer_order)
    fields: dict[str, Any] = {
        "lora_rank": rank,
        "lora_targets": _targets(_names(given.get("lora_targets", ()), "lora_targets"), rank, model),
        "quantization": parse_choice(quantization, "quantization", CHOICES["quantization"]),
        "freeze": _frozen(_names(given.get("freeze", ()), "freeze"), model),
        "freeze_layers": parse_count(given.get("freeze_layers", 0), "freeze_layers", least=0, most=layers),
        "optimizer": parse_choice(given.get("optimizer", "adamw"), "optimizer", CHOICES["optimizer"]),
        "offload": offload,
        "host_link_bytes_per_s": _host_link(given.get("host_link_bytes_per_s"), offload, gpu),
    }
    _check_together(Tuning(**fields), model)
    return fields


def _names(value: object, what: str) -> list[str]:
    names = []
    for item in [value] if (items := as_list(value)) is None else items:
        if not isinstance(item, str):
            raise InputError(f"{what} must be names, in a list or with commas between, not {shown(value)}")
        names += item.replace(",", " ").split()
    return names


def _targets(names: list[str], rank: int, model: Model) -> tuple[str, ...]:
    if not rank:
        if names:
            raise InputError(f"lora_targets is {shown(','.join(names))}, but there are no adapters: give lora_rank too")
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
                f"lora_targets has {shown(name)}, which is in no layer of {model.name}: "
                f"choose from {', '.join(meanings)}"
            )
        chosen.update(meant)
    return tuple(path for path in known if path in chosen) or linear_modules(model)


def _frozen(names: list[str], model: Model) -> tuple[str, ...]:
    parts = {parse_choice(name, "freeze", get_args(FrozenPart)) for name in names}
    if "vision" in parts and model.vision is None:
        raise InputError(f"freeze has vision, but {model.name} has no vision tower: leave it out")
    if model.tied and parts & {"embeddings", "head"}:
        parts |= {"embeddings", "head"}
    return tuple(sorted(parts))


def _host_link(value: object, offload: str, gpu: Gpu) -> float | None:
    what = "host_link_bytes_per_s"
    if value is None:
        return None if offload == "none" else _PCIE_BYTES_PER_S.get(gpu.architecture, _USUAL_PCIE_BYTES_PER_S)
    if offload == "none":
        raise InputError(f"{what} is {shown(value)}, but nothing is offloaded: give offload too")
    has_unit = isinstance(value, str) and value.strip()[-1:].isalpha()
    rate = parse_rate(value, what) if has_unit else parse_number(value, what)
    if not _HOST_LINKS[0] <= rate <= _HOST_LINKS[1]:
        raise InputError(f"{what} must be from 100 MB/s to 10 TB/s, such as 16GB/s, not {shown(value)}")
    return rate


def _check_together(tuning: Tuning, model: Model) -> None:
    rest = model.layers[tuning.freeze_layers :]
    if tuning.quantization != "none" and not tuning.lora_rank:
        raise InputError(
            f"quantization is {tuning.quantization}, and such weights cannot be trained: give lora_rank too"
        )
    if not rest and (tuning.lora_rank or "head" in tuning.freeze):
        raise InputError(f"freeze_layers is {tuning.freeze_layers}, which leaves nothing to train: freeze fewer")
    if tuning.lora_rank:
        modules = set(modules_of(tuning.lora_targets))
        absent = {"gate", "up", "gate-up", "down"} if not any(layer.mlp_width for layer in rest) else set()
        absent |= {"router", "experts-up", "experts-down"} if not any(layer.experts for layer in rest) else set()
        if modules <= absent:
            raise InputError(
                f"freeze_layers is {tuning.freeze_layers}, and no later layer has {' or '.join(tuning.lora_targets)}: "
                "freeze fewer, or change lora_targets"
            )


def with_frozen_kinds(model: Model, tuning: Tuning) -> Model:
    """The same model, in which no frozen layer shares its kind with another. The core prices each kind once."""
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
        "offloading": tuning.offload != "none",
    }
    return [name for name, is_used in used.items() if is_used]


def tuning_in_words(recipe: Recipe, model: Model, measured: Container[str]) -> Iterator[str]:
    """A line for each option in use, and one for the techniques that are not among the `measured`."""
    has_experts = any(layer.experts for layer in model.layer_kinds)
    if recipe.lora_rank:
        spared = "; the routed experts have none" if has_experts and EXPERTS not in recipe.lora_targets else ""
        yield f"only LoRA adapters are trained, of rank {recipe.lora_rank}, on {', '.join(recipe.lora_targets)}{spared}"
    if recipe.quantization != "none":
        stored = "4 bits (NF4, with double quantization)" if recipe.quantization == "nf4" else "8 bits"
        rest = "embeddings, head and routed experts" if has_experts else "embeddings and head"
        yield f"bitsandbytes holds the linear modules in {stored}, and leaves the {rest} in {recipe.precision}"
    if frozen := [*recipe.freeze, *[f"the layers below {recipe.freeze_layers}"] * bool(recipe.freeze_layers)]:
        passed = recipe.freeze_layers and not recipe.lora_rank and "embeddings" not in recipe.freeze
        yield f"frozen: {', '.join(frozen)}{'; gradients still pass them, to the embeddings' if passed else ''}"
    if recipe.host_link_bytes_per_s:
        held = "the optimizer" if recipe.offload == "optimizer" else "the weights and the optimizer"
        link = format_rate(recipe.host_link_bytes_per_s)
        yield f"the host holds {held}, over {link} a GPU"
    if names := [name for name in techniques(recipe) if name not in measured]:
        yield f"not checked against measured runs, so the likely range may be too narrow: {', '.join(names)}"
