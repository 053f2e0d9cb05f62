"""The kernels of a transformers model, as the arguments that it is loaded with."""

from collections.abc import Iterator

from loadmaster.errors import InputError
from loadmaster.training.frameworks.features import has_experts
from loadmaster.training.frameworks.launch import Launch
from loadmaster.training.frameworks.transformers import NEED_FLEX, WITHOUT_FLASH, WITHOUT_SDPA, suits_sdpa


def kernel_arguments(launch: Launch) -> dict[str, object]:
    """Raises InputError if transformers does not have the attention kernel for this model and layout."""
    arguments: dict[str, object] = {"attn_implementation": _attention(launch)}
    if has_experts(launch.model) and launch.runtime.grouped_experts:
        arguments["experts_implementation"] = "grouped_mm"
    return arguments


def kernel_departures(launch: Launch) -> Iterator[str]:
    """Where the model will not run as it was priced."""
    kernel = launch.runtime.attention
    if kernel in ("fused-softmax", "flash1") and kernel != launch.runtime.attention_without_flash:
        yield f"transformers has no {kernel} attention, and runs {_attention(launch)}"


def _attention(launch: Launch) -> str:
    name, family, kernel = launch.model.name, launch.model.family, launch.runtime.attention
    if kernel == "plain":
        return "eager"
    if kernel == "fused-softmax":
        return "eager" if family in WITHOUT_SDPA else "sdpa"
    if kernel != "flash3" and suits_sdpa(launch.model, launch.runtime, launch.seq_len):
        return "sdpa"
    if kernel != "flash3" and family in NEED_FLEX:
        return "flex_attention"
    if family in WITHOUT_FLASH:
        instead = "flash2" if kernel == "flash3" and (family not in WITHOUT_SDPA or family in NEED_FLEX) else "plain"
        raise InputError(f"transformers has no {kernel} attention for {name}: plan with attention {instead}")
    generation = {"hopper": 3, "blackwell": 4} if kernel == "flash3" else {}
    versions = (version for start, version in generation.items() if launch.gpu.architecture.startswith(start))
    return f"flash_attention_{next(versions, 2)}"
