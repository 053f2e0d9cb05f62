"""Takes a spec to its table: cuts the missing points into chunks, keeps a pool busy with them, and stores the rows."""

from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from loadmaster.errors import warn
from loadmaster.sweeps.notes import DIVERSION, summarize
from loadmaster.sweeps.pools import Pool, Threads
from loadmaster.sweeps.progress import Progress
from loadmaster.sweeps.ray_pool import RayPool, import_ray
from loadmaster.sweeps.resolving import Resolver
from loadmaster.sweeps.result import Sweep, cells_of, table_of
from loadmaster.sweeps.saved import check_table_output
from loadmaster.sweeps.spec import Spec
from loadmaster.sweeps.store import Store, open_store
from loadmaster.sweeps.work import CHUNK_S, Chunk, Work

_MOST_CHUNK_POINTS = 2048
_TASKS_A_WORKER = 2  # One to work on, and one to start on while the first is stored.


def run(
    spec: Spec, output: Path | None, *, on_ray: bool, address: str | None, workers: int | None, progress: bool | None
) -> Sweep:
    """`sweep`, for arguments that are checked."""
    if on_ray:
        import_ray()
    resolver = Resolver(spec)
    with spec.named():
        work = Work.of(spec, resolver)
        fingerprint = work.fingerprint()
    if output:
        check_table_output(output, resolver.paths)
    for note in work.notes:
        warn(note)

    def start_pool() -> Pool:
        return RayPool(work, fingerprint, workers, address) if on_ray else Threads(work, workers)

    with open_store(output, fingerprint, work.could_give) as store:
        _fill(store, work.points, start_pool, progress)
        table = table_of(work.shape, store.rows())
        if output:
            check_table_output(output, resolver.paths)  # Hours may have passed.
            table.save(output)
    summarize((cells[-1] for cells in cells_of(table)), set(work.notes))
    return table


def _fill(store: Store, points: int, start_pool: Callable[[], Pool], shown: bool | None) -> None:
    if not (missing := store.missing(points)):
        return
    backlog, pool = _Backlog(missing), start_pool()
    progress = Progress(points, points - backlog.points, shown=shown)
    tasks: dict[Any, range] = {}
    with DIVERSION:
        try:
            while tasks or backlog.points:
                most = _TASKS_A_WORKER * pool.workers()
                while backlog.points and len(tasks) < most:
                    taken = backlog.take(most)
                    tasks[pool.submit(taken)] = taken
                finished = pool.finished(tasks)
                store.add(finished.values())
                for task, chunk in finished.items():
                    backlog.settle(tasks.pop(task), chunk)
                progress.advance(sum(chunk.stop - chunk.start for chunk in finished.values()))
        finally:
            progress.close()
            store.add(pool.stop(tasks))


class _Backlog:
    """The points that no task has. A point may take microseconds or seconds, so chunks are sized by the latest one.

    No row depends on where its chunk starts or ends, so the clock has no say in the table.
    """

    def __init__(self, missing: list[range]) -> None:
        self._runs, self._size = deque(missing), 1
        self.points = sum(map(len, missing))

    def take(self, tasks: int) -> range:
        """The next chunk. Near the end they shrink, so that the workers finish together."""
        run, size = self._runs.popleft(), min(self._size, max(self.points // tasks, 1))
        if rest := run[size:]:
            self._runs.appendleft(rest)
        self.points -= len(run[:size])
        return run[:size]

    def settle(self, taken: range, chunk: Chunk) -> None:
        """Takes back what a task had no time for."""
        if rest := range(chunk.stop, taken.stop):
            self._runs.appendleft(rest)
            self.points += len(rest)
        done = chunk.stop - chunk.start
        in_time = int(done * CHUNK_S / 2 / max(chunk.seconds, 1e-6))
        self._size = max(min(in_time, 8 * done, _MOST_CHUNK_POINTS), 1)
