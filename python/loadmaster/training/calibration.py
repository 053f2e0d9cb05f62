"""The fitted constants of the cost model, and how far its predictions have been from measured runs."""

from functools import cache
from typing import TypeAlias

import msgspec

from loadmaster.frameworks.framework import Framework
from loadmaster.inputs.gpu import Gpu
from loadmaster.inputs.reading import read_builtin
from loadmaster.records.constant import Constant
from loadmaster.records.errors import InputError
from loadmaster.records.record import Record
from loadmaster.records.units import shown

# Every measured run had NVLink.
_PCIE_BYTES_S = 100e9


class Calibration(Record, frozen=True, kw_only=True):
    """The contents of `data/constants.json`."""

    fitted_by: str
    constants: dict[str, Constant]
    likely_ranges: dict[str, tuple[float, float]]
    """Measured over predicted time, at the 10th and 90th percentile, for runs of a source left out of the fit:
    `dense`, `experts`, and `unfamiliar`, where the framework's name was hidden too."""
    measured_architectures: tuple[str, ...]
    measured_frameworks: tuple[str, ...]

    @property
    def values(self) -> dict[str, float]:
        """The constants as the core takes them."""
        return {name: constant.value for name, constant in self.constants.items()}

    def in_words(self) -> tuple[str, ...]:
        """Lines for a plan's assumptions. The shipped calibration needs none."""
        return ()

    def unmeasured(self, gpu: Gpu, framework: Framework) -> list[str]:
        """Which of the two no measured run has been compared with."""
        is_like_them = gpu.architecture in self.measured_architectures and gpu.scale_up_bytes_s > _PCIE_BYTES_S
        known = (is_like_them, framework.name in self.measured_frameworks)
        return [name for name, is_known in zip((gpu.name, framework.name), known, strict=True) if not is_known]

    def likely_range(self, *, experts: bool, unfamiliar: bool) -> tuple[float, float]:
        """The widest of the ranges that apply, as factors of a predicted time."""
        kinds = {"dense": True, "experts": experts, "unfamiliar": unfamiliar}
        lows, highs = zip(*(self.likely_ranges[kind] for kind, applies in kinds.items() if applies), strict=True)
        return min(lows), max(highs)


CalibrationLike: TypeAlias = Calibration


def load_calibration(source: CalibrationLike | None) -> Calibration:
    """The user's calibration, or with None the shipped one."""
    if not isinstance(source, Calibration | None):
        raise InputError(f"calibration must be a Calibration, not {shown(source)}")
    return shipped_calibration() if source is None else source


@cache
def shipped_calibration() -> Calibration:
    """The calibration that comes with the package."""
    return msgspec.convert(read_builtin("constants.json"), Calibration)
