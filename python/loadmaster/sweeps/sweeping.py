"""Plans every point of a grid."""

import os
from typing import TYPE_CHECKING, Annotated, Literal

from loadmaster.errors import InputError
from loadmaster.files import as_path
from loadmaster.options import Option, checked, choice, count, switch
from loadmaster.sweeps import limits
from loadmaster.sweeps.result import Sweep
from loadmaster.sweeps.saved import check_table_path
from loadmaster.units import shown

if TYPE_CHECKING:
    from loadmaster.sweeps.spec import SpecLike

Executor = Literal["threads", "ray"]


@checked()
def sweep(
    spec: "SpecLike",
    *,
    output: str | os.PathLike[str] | None = None,
    executor: Annotated[Executor, choice("this machine, or a Ray cluster that is running", Executor)] = "threads",
    address: Annotated[str | None, Option("of that cluster, if this machine has not joined it", "HOST:PORT")] = None,
    workers: Annotated[int | None, count("cores to keep busy (default all)", most=limits.WORKERS)] = None,
    progress: Annotated[bool | None, switch("show progress on standard error")] = None,
) -> Sweep:
    """One row for each point of a spec, in grid order. A point that is wrong or does not fit is a row with a reason.

    Args:
        spec: A mapping, or a YAML or JSON file, with `planner`, `fixed`, and `grid` or `points`.
        output: A .csv or .parquet file to write, which replaces only an earlier table. With one, a sweep
            that was stopped goes on from where it was.
        executor: "ray" plans on a Ray cluster that is running.
        address: That cluster's. By default, the one that this process or this machine has joined.
        workers: The most cores to keep busy. By default, all of this machine's or of the cluster's.
        progress: Whether to show progress on standard error. By default, if that is a terminal.

    Raises:
        InputError: If the spec is wrong, before any work. Or if the output cannot be written.
    """
    # Most programs never sweep, and need not load SQLite and the thread pool.
    from loadmaster.sweeps.running import run
    from loadmaster.sweeps.spec import Spec, read_spec

    on_ray = executor == "ray"
    if address is not None and not (on_ray and isinstance(address, str)):
        raise InputError(f"address is {shown(address)}, but it takes a Ray cluster's host:port, with executor 'ray'")
    path = None if output is None else as_path(output, "output")
    if path:
        check_table_path(path)
    read = spec if isinstance(spec, Spec) else read_spec(spec)
    return run(read, path, on_ray=on_ray, address=address, workers=workers, progress=progress)
