"""Takes a spec to its table: cuts the missing points into chunks, keeps threads or Ray busy, and stores the rows."""

import contextlib
import logging
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Collection, Iterator
from concurrent import futures
from typing import Annotated, Any, Literal

from loadmaster import _core
from loadmaster.errors import InputError, as_given, named, naming, require_extra, warn
from loadmaster.files import as_path, file_label
from loadmaster.options import Option, checked, choice, count, switch
from loadmaster.results import text
from loadmaster.results.wording import counted
from loadmaster.sweeps.rows import SEPARATOR
from loadmaster.sweeps.spec import Spec, SpecLike, read_spec
from loadmaster.sweeps.store import Store, open_store
from loadmaster.sweeps.table import Sweep, check_table_output, check_table_path, table_of
from loadmaster.sweeps.work import CHUNK_S, Chunk, Resolver, Searches, Work
from loadmaster.units import shown

Executor = Literal["threads", "ray"]

_MOST_CHUNK_POINTS, _MOST_WARNINGS = 2048, 5
_TASKS_A_WORKER = 2  # One to work on, and one to start on while the first is stored.
_POLL_S, _RECOUNT_S = 0.25, 5.0


@checked()
def sweep(
    spec: SpecLike,
    *,
    output: str | os.PathLike[str] | None = None,
    executor: Annotated[Executor, choice("this machine, or a Ray cluster that is running", Executor)] = "threads",
    address: Annotated[str | None, Option("that cluster's, if this machine has not joined it", "HOST:PORT")] = None,
    workers: Annotated[int | None, count("cores to keep busy (default all)", most=2**16)] = None,
    progress: Annotated[bool | None, switch("show progress on standard error; by default, on a terminal")] = None,
) -> Sweep:
    """One row for each point of a spec, in grid order. A point that is wrong or does not fit is a row with a reason.

    Args:
        spec: A mapping, or a YAML or JSON file, with `planner`, `fixed`, and `grid` or `points`.
        output: A .csv or .parquet file to write, which replaces only an earlier table. With one, a sweep
            that was stopped goes on from where it was.

    Raises:
        InputError: If the spec is wrong, before any work. Or if the output cannot be written.
    """
    if address is not None and not (executor == "ray" and isinstance(address, str)):
        raise InputError(f"{named('address')} takes a host:port, with {as_given('executor', 'ray')}")
    if path := None if output is None else as_path(output, "output"):
        check_table_path(path)
    read = spec if isinstance(spec, Spec) else read_spec(spec)
    if executor == "ray":
        require_extra("ray", "a sweep on Ray")
    resolver = Resolver(read)
    with naming(file_label(read.path)) if read.path else contextlib.nullcontext():
        work = Work.of(read, resolver)
        fingerprint = work.fingerprint()
    if path:
        check_table_output(path, resolver.paths)
    for note in work.notes:
        warn(note)
    with open_store(path, fingerprint, work.could_give) as store:
        if missing := store.missing(work.points):
            pool = _Ray(work, fingerprint, workers, address) if executor == "ray" else _Threads(work, workers)
            _fill(store, _Backlog(missing), pool, work.points, progress)
        table = table_of(work.shape, store.rows())
        if path:
            check_table_output(path, resolver.paths)  # Hours may have passed.
            table.save(path)
    _warn_of_rows(table, set(work.notes))
    return table


def _fill(store: Store, backlog: "_Backlog", pool: "_Threads | _Ray", points: int, is_shown: bool | None) -> None:
    tasks: dict[Any, range] = {}
    with text.progress(points, "point", done=points - backlog.points, is_shown=is_shown) as advance:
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
                advance(sum(chunk.stop - chunk.start for chunk in finished.values()))
        finally:
            store.add(pool.stop(tasks))


def _warn_of_rows(table: Sweep, shown_before: Collection[str]) -> None:
    """Issues the first few distinct warnings of the rows, each with its number of rows."""
    counts, others = Counter[str](), 0
    for cell in filter(None, (cells[-1] for cells in table.rows._cells())):
        notes = [note for note in str(cell).split(SEPARATOR) if note not in shown_before]
        for note in notes:
            if note in counts or len(counts) < _MOST_WARNINGS:
                counts[note] += 1
        others += any(note not in counts for note in notes)
    for note, rows in counts.items():
        warn(f"in {counted(rows, 'row')}: {note}")
    if others:
        warn(f"other warnings are in {counted(others, 'row')}: see the column warnings")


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


class _Threads:
    """The planners release the GIL, so threads use every core and share the inputs."""

    def __init__(self, work: Work, workers: int | None) -> None:
        self._work, self._searches, self._workers = work, Searches(), min(workers or 2**16, _core.threads())
        # Only with fewer points than cores does a point's own search get more than one.
        each = max(self._workers // work.points, 1)
        self._executor = futures.ThreadPoolExecutor(self._workers, "loadmaster-sweep", _core.limit_threads, (each,))
        self._stopping = threading.Event()

    def workers(self) -> int:
        return self._workers

    def submit(self, points: range) -> futures.Future[Chunk]:
        return self._executor.submit(self._work.chunk, points, self._searches, self._stopping.is_set)

    def finished(self, tasks: Collection[futures.Future[Chunk]]) -> dict[Any, Chunk]:
        """Those of the tasks that are done, after waiting a little for one."""
        return {task: task.result() for task in futures.wait(tasks, _POLL_S, futures.FIRST_COMPLETED).done}

    def stop(self, tasks: Collection[futures.Future[Chunk]]) -> list[Chunk]:
        """Ends the tasks and the pool, and returns what they had finished."""
        self._stopping.set()
        self._executor.shutdown(cancel_futures=True)
        return [task.result() for task in tasks if not task.cancelled() and task.exception() is None]


class _Ray:
    """The same as tasks of a running cluster, which runs again those whose node is lost. It never starts one.

    A connection that the caller made is used, and left open.
    """

    def __init__(self, work: Work, fingerprint: bytes, workers: int | None, address: str | None) -> None:
        import ray

        self._ray, self._is_ours = ray, not ray.is_initialized()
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
            raise InputError(f"this process has joined a cluster already, so leave out {named('address')}")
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
            self._ray.wait(list(tasks), timeout=_POLL_S)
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


_held: dict[bytes, tuple[Work, Searches]] = {}
"""In a worker's process: the latest work by its fingerprint, so that it is unpickled once and not for every chunk."""


def _chunk(version: str, fingerprint: bytes, references: list[Any], points: range) -> Chunk:
    import ray

    if version != _core.__version__:
        raise InputError(f"a node has loadmaster {_core.__version__}, whose plans may differ")
    if fingerprint not in _held:
        _held.clear()
        _held[fingerprint] = ray.get(references[0]), Searches()
    _core.limit_threads(1)  # The task holds one CPU.
    work, searches = _held[fingerprint]
    return work.chunk(points, searches)


def _last_line(error: Exception) -> str:
    """Ray's messages hold the remote traceback."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1].rstrip(".")
