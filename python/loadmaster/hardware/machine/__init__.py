"""One machine, written by hand or detected."""

from loadmaster.hardware.machine.gpu import MachineGpu
from loadmaster.hardware.machine.machine import Machine, MachineLike, machine_in_words

__all__ = ["Machine", "MachineGpu", "MachineLike", "machine_in_words"]
