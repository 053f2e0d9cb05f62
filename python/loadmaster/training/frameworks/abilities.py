"""The kinds of fine-tuning that each framework's export can run. They are in one table so that a refusal can name
a framework that would do."""

from typing import NamedTuple

from loadmaster.errors import InputError
from loadmaster.training.runtime import Offload, Optimizer, Recipe


class _Abilities(NamedTuple):
    freezes: bool = False
    """Whether it has adapters, a quantized base and frozen parts."""
    optimizers: tuple[Optimizer, ...] = ()
    offloads: tuple[Offload, ...] = ()


_ABILITIES = {
    "transformers": _Abilities(True, ("adamw-8bit", "sgd", "adafactor"), ("parameters",)),
    "deepspeed": _Abilities(True, ("sgd",), ("optimizer", "parameters")),
    "megatron": _Abilities(False, ("muon",), ("optimizer",)),
    "torchtitan": _Abilities(False, (), ("parameters",)),
}
_BEFORE_MUON = ("0.15", "0.16")


def refuse_missing(name: str, version: str, recipe: Recipe) -> None:
    """Raises InputError if the export for this framework cannot fine-tune as the recipe says."""
    _refuse_clashes(recipe)
    if missing := _missing(_ABILITIES.get(name, _Abilities()), recipe):
        able = [other for other, abilities in _ABILITIES.items() if not _missing(abilities, recipe)]
        if able:
            raise InputError(f"loadmaster cannot plan {missing} for {name}: plan with framework {' or '.join(able)}")
        raise InputError(f"loadmaster cannot plan {missing} for {name}, nor all these options for any: leave it out")
    if name == "megatron" and recipe.optimizer == "muon" and version in _BEFORE_MUON:
        raise InputError(f"loadmaster cannot plan optimizer muon for megatron@{version}: plan with megatron@0.21")
    if name == "megatron" and recipe.offload != "none" and recipe.precision == "fp8":
        raise InputError("megatron offloads fp8 weights only with delayed scaling: plan with precision bf16")


def _refuse_clashes(recipe: Recipe) -> None:
    if recipe.offload != "none" and recipe.optimizer != "adamw":
        raise InputError(f"optimizer is {recipe.optimizer}, but only adamw is offloaded: leave out one of the two")
    if recipe.offload == "parameters" and recipe.quantization != "none":
        raise InputError(
            f"quantization is {recipe.quantization}, whose weights stay on the GPU: leave out it or offload"
        )


def _missing(abilities: _Abilities, recipe: Recipe) -> str | None:
    """The first option that it lacks."""
    if recipe.has_frozen_weights and not abilities.freezes:
        return "LoRA" if recipe.lora_rank else "frozen parts"
    if recipe.optimizer not in ("adamw", *abilities.optimizers):
        return f"optimizer {recipe.optimizer}"
    return None if recipe.offload in ("none", *abilities.offloads) else f"offload {recipe.offload}"
