"""Plans every point of a grid."""

import os
from typing import TYPE_CHECKING, Literal, get_args

from loadmaster.errors import InputError
from loadmaster.files import as_path
from loadmaster.sweeps import limits
from loadmaster.sweeps.result import Sweep
from loadmaster.sweeps.saved import check_table_path
from loadmaster.units import parse_count, shown
from loadmaster.words import parse_choice, parse_flag

if TYPE_CHECKING:
    from loadmaster.sweeps.spec import SpecLike

Executor = Literal["threads", "ray"]


def sweep(
    spec: "SpecLike",
    *,
    output: str | os.PathLike[str] | None = None,
    executor: Executor = "threads",
    address: str | None = None,
    workers: int | None = None,
    progress: bool | None = None,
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

    on_ray = parse_choice(executor, "executor", get_args(Executor)) == "ray"
    if address is not None and not (on_ray and isinstance(address, str)):
        raise InputError(f"address is {shown(address)}, but it takes a Ray cluster's host:port, with executor 'ray'")
    path = None if output is None else as_path(output, "output")
    if path:
        check_table_path(path)
    return run(
        spec if isinstance(spec, Spec) else read_spec(spec),
        path,
        on_ray=on_ray,
        address=address,
        workers=None if workers is None else parse_count(workers, "workers", most=limits.WORKERS),
        progress=None if progress is None else parse_flag(progress, "progress"),
    )
