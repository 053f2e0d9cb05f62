"""The fitted constants of the speed model, and the figures that stand in for those that a machine leaves out."""

import re
from functools import cache

import msgspec

from loadmaster.constant import Constant
from loadmaster.files import read_builtin
from loadmaster.hardware.machine import Machine
from loadmaster.record import Record

USUAL_DISK_BYTES_PER_S = 3.5e9
"""An NVMe drive on PCIe 3."""
USUAL_VRAM_BYTES_PER_S = 500e9
"""A mid-range card."""
LIKELY_FACTOR = 1.73
"""The likely range goes this far either way, so its top is under three times its bottom."""

# A desktop has two channels of DDR5-5200. A server has one of DDR5-4800 for every four cores, from four to twelve.
_DESKTOP_BYTES_PER_S = 83.2e9
_CHANNEL_BYTES_PER_S, _CORES_A_CHANNEL, _CHANNELS = 38.4e9, 4, (4, 12)
_MOST_DESKTOP_CORES = 16
_SERVER = re.compile(r"epyc|xeon|threadripper|neoverse|graviton|altra", re.IGNORECASE)
_DESKTOP = re.compile(r"ryzen|core(\(tm\))? ?(i[3579]|ultra)", re.IGNORECASE)


class Calibration(Record, frozen=True, kw_only=True):
    """The contents of `data/placement.json`."""

    fitted_by: str
    constants: dict[str, Constant]
    """A name with an engine's in front, as in `colibri.layer_s`, is that engine's alone."""

    @property
    def values(self) -> dict[str, float]:
        """Each constant's value."""
        return {name: constant.value for name, constant in self.constants.items()}


def of_engine(values: dict[str, float], core_name: str) -> dict[str, float]:
    """The constants as the core takes them."""
    own = {name.removeprefix(f"{core_name}."): value for name, value in values.items()}
    return {"metal_layer_s": own["layer_s"]} | own


def usual_ram_bytes_per_s(machine: Machine) -> float:
    """The bandwidth that machines with such a processor tend to have."""
    cpu, (fewest, most) = machine.cpu or "", _CHANNELS
    is_small = machine.cores <= _MOST_DESKTOP_CORES or _DESKTOP.search(cpu)
    if is_small and machine.sockets == 1 and not _SERVER.search(cpu):
        return _DESKTOP_BYTES_PER_S
    channels = min(max(machine.cores // machine.sockets // _CORES_A_CHANNEL, fewest), most)
    return machine.sockets * channels * _CHANNEL_BYTES_PER_S


@cache
def shipped_calibration() -> Calibration:
    """The calibration that comes with the package."""
    return msgspec.convert(read_builtin("placement.json"), Calibration)
