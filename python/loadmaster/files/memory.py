"""Refuses work that is within the limits, but that this machine has no memory for."""

import numpy as np

from loadmaster.errors import InputError
from loadmaster.units import format_bytes

_WORTH_ASKING = 2**28


def require_memory(size: int, task: str) -> None:
    """Raises InputError unless the system would lend `size` more bytes. The core aborts if it is refused any."""
    if size >= _WORTH_ASKING:
        try:
            np.empty(size, np.uint8)  # Pages that are never touched take neither time nor memory.
        except (MemoryError, ValueError):
            raise InputError(
                f"{task} would take about {format_bytes(size)} of memory, more than this process can have"
            ) from None
