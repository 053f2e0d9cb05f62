"""What plans the chunks, and the usual one: this machine's threads."""

import os
import threading
from collections.abc import Collection
from concurrent import futures
from typing import Any, Protocol

from loadmaster.sweeps.work import Chunk, Work

POLL_S = 0.25


class Pool(Protocol):
    """A task is whatever `submit` returns."""

    def workers(self) -> int:
        """How many chunks can be planned at once, just now."""

    def submit(self, points: range) -> Any:
        """Starts a task."""

    def finished(self, tasks: Collection[Any]) -> dict[Any, Chunk]:
        """Those of the tasks that are done, after waiting a little for one."""

    def stop(self, tasks: Collection[Any]) -> list[Chunk]:
        """Ends the tasks and the pool, and returns what they had finished."""


class Threads:
    """The planners release the GIL, so threads use every core and share the inputs."""

    def __init__(self, work: Work, workers: int | None) -> None:
        self._work, self._workers = work, min(workers or _cores(), _cores())
        self._executor = futures.ThreadPoolExecutor(self._workers, "loadmaster-sweep")
        self._stopping = threading.Event()

    def workers(self) -> int:
        return self._workers

    def submit(self, points: range) -> futures.Future[Chunk]:
        return self._executor.submit(self._work.chunk, points, self._stopping.is_set)

    def finished(self, tasks: Collection[futures.Future[Chunk]]) -> dict[Any, Chunk]:
        return {task: task.result() for task in futures.wait(tasks, POLL_S, futures.FIRST_COMPLETED).done}

    def stop(self, tasks: Collection[futures.Future[Chunk]]) -> list[Chunk]:
        self._stopping.set()
        self._executor.shutdown(cancel_futures=True)
        return [task.result() for task in tasks if not task.cancelled() and task.exception() is None]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
