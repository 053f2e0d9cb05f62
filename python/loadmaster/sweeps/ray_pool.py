"""Chunks as Ray tasks. Ray places them, and runs again those whose worker or node is lost."""

import contextlib
import logging
import time
from collections.abc import Collection, Iterator
from typing import Any

from loadmaster import _core
from loadmaster.errors import InputError
from loadmaster.extras import require_extra
from loadmaster.sweeps.pools import POLL_S
from loadmaster.sweeps.work import Chunk, Work
from loadmaster.units import shown

_RECOUNT_S = 5.0
_held: dict[bytes, Work] = {}
"""In a worker's process: the latest work by its fingerprint, so that it is unpickled once and not for every chunk."""


def import_ray() -> Any:
    """The module, or the way to get it."""
    require_extra("ray", "a sweep on Ray")
    import ray

    return ray


class RayPool:
    """Joins a running cluster, and never starts one. A connection that the caller made is used, and left open."""

    def __init__(self, work: Work, fingerprint: bytes, workers: int | None, address: str | None) -> None:
        self._ray = ray = import_ray()
        self._is_ours = not ray.is_initialized()
        if self._is_ours:
            try:
                ray.init(address=address or "auto", log_to_driver=False, logging_level=logging.ERROR)
            except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
                ray.shutdown()
                raise InputError(
                    f"cannot join a Ray cluster at {shown(address or 'auto')}: start one with `ray start --head`, "
                    f"or give its address. Ray says: {_last_line(error)}"
                ) from None
        elif address:
            raise InputError(
                f"address is {shown(address)}, but this process has joined a cluster already: leave it out"
            )
        self._most, self._cpus, self._counted = workers, 0, 0.0
        # Inside a list, Ray passes the reference and not the object.
        self._shared = (_core.__version__, fingerprint, [ray.put(work)])
        self._plan = ray.remote(num_cpus=1)(_chunk)

    def workers(self) -> int:
        if not self._cpus or time.monotonic() - self._counted > _RECOUNT_S:  # Nodes come and go.
            with self._reported():
                self._cpus, self._counted = int(self._ray.cluster_resources().get("CPU", 0)), time.monotonic()
        return self._most or max(self._cpus, 1)

    def submit(self, points: range) -> Any:
        return self._plan.remote(*self._shared, points)

    def finished(self, tasks: Collection[Any]) -> dict[Any, Chunk]:
        with self._reported():
            self._ray.wait(list(tasks), timeout=POLL_S)
            ready, _ = self._ray.wait(list(tasks), num_returns=len(tasks), timeout=0)
            return dict(zip(ready, self._ray.get(ready), strict=True))

    def stop(self, tasks: Collection[Any]) -> list[Chunk]:
        if self._is_ours:
            self._ray.shutdown()  # The job's tasks end with it.
        else:
            for task in tasks:
                self._ray.cancel(task)
        return []

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except (self._ray.exceptions.RayError, ConnectionError) as error:
            raise InputError(
                f"Ray gave up on a chunk: {_last_line(error)}. Check that the cluster is up, and that every node has "
                f"loadmaster {_core.__version__}"
            ) from None


def _chunk(version: str, fingerprint: bytes, references: list[Any], points: range) -> Chunk:
    if version != _core.__version__:
        raise InputError(f"a node has loadmaster {_core.__version__}, whose plans may differ")
    if fingerprint not in _held:
        _held.clear()
        _held[fingerprint] = import_ray().get(references[0])
    return _held[fingerprint].chunk(points)


def _last_line(error: Exception) -> str:
    """Ray's messages hold the remote traceback."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1].rstrip(".")
