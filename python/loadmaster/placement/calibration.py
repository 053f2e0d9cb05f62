"""The fitted constants of the speed model, and the figures that stand in for those that a machine leaves out."""

from functools import cache

import msgspec

from loadmaster.inputs.machine import Machine
from loadmaster.inputs.reading import read_builtin
from loadmaster.records.constant import Constant
from loadmaster.records.record import Record

USUAL_DISK_BYTES_S = 3.5e9
"""An NVMe drive on PCIe 3."""
USUAL_VRAM_BYTES_S = 500e9
"""A mid-range card."""
LIKELY_FACTOR = 1.7
"""The likely range goes this far either way. One machine has moved by a factor of 2 on its usage history alone."""

# Two channels of DDR5-5600, and twelve. Servers have about one channel of DDR5-4800 for every six cores.
_DESKTOP_BYTES_S, _LARGEST_SOCKET_BYTES_S, _CORE_BYTES_S = 90e9, 540e9, 6.4e9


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
    return {name.removeprefix(f"{core_name}."): value for name, value in values.items()}


def usual_ram_bytes_s(machine: Machine) -> float:
    """The bandwidth that machines with so many cores and sockets tend to have."""
    socket = _CORE_BYTES_S * machine.cores / machine.sockets
    return machine.sockets * min(max(socket, _DESKTOP_BYTES_S), _LARGEST_SOCKET_BYTES_S)


@cache
def shipped_calibration() -> Calibration:
    """The calibration that comes with the package."""
    return msgspec.convert(read_builtin("placement.json"), Calibration)
