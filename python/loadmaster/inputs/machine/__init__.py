"""One machine, written by hand or detected."""

from loadmaster.inputs.machine.gpu import MachineGpu
from loadmaster.inputs.machine.machine import Machine, MachineLike, machine_in_words

__all__ = ["Machine", "MachineGpu", "MachineLike", "machine_in_words"]
