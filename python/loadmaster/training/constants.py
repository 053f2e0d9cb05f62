"""The shipped constants of the cost model, and how far its predictions have been from published runs."""

from functools import cache, cached_property

import msgspec

from loadmaster.files import read_builtin
from loadmaster.hardware.gpu import Gpu
from loadmaster.models import Model
from loadmaster.record import Constant, Record
from loadmaster.training.frameworks.framework import has_experts, has_recurrent
from loadmaster.training.runtime import Tuning

_LONG_SEQ_LEN, _MOST_PCIE_BYTES_PER_S = 32_768, 100e9


class Defaults(Record, frozen=True, kw_only=True, dict=True):
    """The contents of `data/constants.json`."""

    fitted_by: str
    constants: dict[str, Constant]
    likely_ranges: dict[str, tuple[float, float]]
    """What measured over predicted time lies between, for about four in five runs of a source left out of the fit:
    for each `category`, and `unfamiliar`, where the framework's name was hidden too. `memory` is the same for peaks."""
    measured_architectures: tuple[str, ...]
    measured_frameworks: tuple[str, ...]
    measured_techniques: tuple[str, ...]

    @cached_property
    def values(self) -> dict[str, float]:
        """The constants as the core takes them. Every caller gets the same object, so none may change it."""
        return {name: constant.value for name, constant in self.constants.items()}


@cache
def defaults() -> Defaults:
    """Those that come with the package."""
    return msgspec.convert(read_builtin("constants.json"), Defaults)


def category(model: Model, gpu: Gpu, seq_len: int, tuning: Tuning) -> str:
    """The first kind of run that this is, among those whose errors are kept apart."""
    kinds = {
        "hybrid": has_recurrent(model),
        "AMD": gpu.architecture == "cdna",
        "PCIe": gpu.scale_up_bytes_per_s <= _MOST_PCIE_BYTES_PER_S,
        "long context": seq_len >= _LONG_SEQ_LEN,
        "experts": has_experts(model),
        "Blackwell": gpu.architecture.startswith("blackwell"),
        "LoRA": tuning.lora_rank > 0,
    }
    return next((kind for kind, applies in kinds.items() if applies), "dense")
