"""Measures how fast all the cores together read RAM, which is what decoding on the CPU does."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from loadmaster.hardware.detect.host import Host
from loadmaster.units import GIB, format_bytes

DURATION_S = 1.0
# Far more than the caches hold: the largest have about 12 MiB a core, and a small virtual machine may see all of one.
BYTES_PER_THREAD, WANTED_BYTES, LEAST_BYTES = 64 * 2**20, 2 * GIB, GIB // 4

_MOST_THREADS = 128


def measure_memory(host: Host, cores: int, available_bytes: int) -> float | None:
    """Bytes a second, using at most a quarter of the available RAM."""
    threads = min(cores, _MOST_THREADS)
    size = min(max(WANTED_BYTES, threads * BYTES_PER_THREAD), available_bytes // 4)
    if size >= LEAST_BYTES:
        try:
            return _read_bytes_per_s(threads, size // threads)
        except (MemoryError, RuntimeError):  # A limit on address space, or on threads.
            pass
    host.warn(f"memory bandwidth was not measured: that needs {format_bytes(4 * LEAST_BYTES)} of RAM to be available")
    return None


def _read_bytes_per_s(threads: int, bytes_each: int) -> float:
    with ThreadPoolExecutor(threads) as pool:
        # Filled by the threads, so that the pages are real, and spread over the memory nodes.
        arrays = list(pool.map(lambda _: np.ones(bytes_each // 4, np.uint32), range(threads)))
        start = time.perf_counter()
        read_bytes = sum(pool.map(lambda array: _read_until(array, start + DURATION_S), arrays))
        return read_bytes / (time.perf_counter() - start)


def _read_until(array: NDArray[np.uint32], deadline: float) -> int:
    passes = 0
    while not passes or time.perf_counter() < deadline:
        array.max()  # It is vectorized and releases the GIL, so memory is what it waits for.
        passes += 1
    return passes * array.nbytes
