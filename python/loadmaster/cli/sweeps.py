"""`loadmaster sweep` and `report`."""

import argparse
import sys
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from loadmaster.cli.command import Command, Outcome, add_flags, refuse_given, with_flags
from loadmaster.errors import InfeasibleError, InputError, LoadmasterError
from loadmaster.files import as_path, file_label
from loadmaster.reports import report
from loadmaster.results.wording import counted
from loadmaster.sweeps.runner import sweep
from loadmaster.sweeps.spec import read_spec
from loadmaster.sweeps.table import SUFFIXES, Sweep, check_table_output, goals

_RUNNING = ("executor", "address", "workers")


def _sweep_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "spec", metavar="SPEC", help="a YAML or JSON file with planner, fixed, and grid or points; or a saved table"
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="save every row as .csv or .parquet. If the sweep is stopped, the same command goes on from there",
    )
    where = parser.add_argument_group("where it runs")
    add_flags(where, sweep, without=["progress"])
    where.add_argument("--no-progress", action="store_true", help="show no progress on standard error")
    pareto = parser.add_argument_group(
        "Pareto filter", "Print only the rows that no other beats on all of these. From a saved table, -o saves those."
    )
    for flag in ("--minimize", "--maximize"):
        pareto.add_argument(
            flag, action="append", default=[], metavar="COLUMNS", help=f"columns to {flag[2:]}, with commas between"
        )


def _sweep(options: argparse.Namespace) -> Outcome:
    table, failure = _table(options)
    if options.json or not (options.minimize or options.maximize):
        return Outcome(table, failure=failure)
    view = table._view(detail=False)
    answer = f"The Pareto frontier has {counted(len(table), 'point')}."
    return Outcome(table, None, failure, replace(view, answer=answer))


def _table(options: argparse.Namespace) -> tuple[Sweep, LoadmasterError | None]:
    """The table that the command prints, after any filter, and its failure if it planned no point."""
    wanted: dict[str, Any] = {
        name: [column.strip() for listed in getattr(options, name) for column in listed.split(",")]
        for name in ("minimize", "maximize")
    }
    if Path(options.spec).suffix.lower() in SUFFIXES:
        return _saved(options, wanted), None
    spec: Any = read_spec(options.spec)
    if any(wanted.values()):
        goals(spec.shape, **wanted)  # A misspelt column is refused now, and not after the work.
    try:
        table = with_flags(sweep, options, progress=not options.no_progress)(spec, output=options.output)
    except KeyboardInterrupt:
        kept = "the same command goes on from here" if options.output else "with -o, a sweep can go on afterwards"
        print(f"loadmaster: stopped; {kept}", file=sys.stderr)
        raise
    return table.pareto(**wanted) if any(wanted.values()) else table, _failure(table)


def _failure(table: Sweep) -> LoadmasterError | None:
    counts = table.counts
    if counts["ok"]:
        return None
    status, error = ("infeasible", InfeasibleError) if counts["infeasible"] else ("error", InputError)
    return error(f"no point has a plan: {next(row['reason'] for row in table if row['status'] == status)}")


def _saved(options: argparse.Namespace, wanted: dict[str, Any]) -> Sweep:
    refuse_given(options, _RUNNING, f"is for running a spec, and {file_label(Path(options.spec))} is a table")
    if options.output is not None:
        check_table_output(as_path(options.output, "-o"), [options.spec])
    table = Sweep.load(options.spec)
    if any(wanted.values()):
        table = table.pareto(**wanted)
    if options.output is not None:
        table.save(options.output)
    return table


SWEEP = Command(
    _sweep_arguments,
    _sweep,
    meant={
        **dict.fromkeys(("--jobs", "--threads", "--cores"), "--workers"),
        "--pareto": "--minimize",
        "--ray": "--executor ray",
    },
)


def _report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a plan, a calibration or a sweep's table, as -o saved it")
    parser.add_argument("-o", "--output", required=True, metavar="PAGE.html", help="where to write the page")


def _report(options: argparse.Namespace) -> Outcome:
    report(options.file, options.output)
    return Outcome(None, f"Wrote {file_label(Path(options.output))}.")


REPORT = Command(
    _report_arguments,
    _report,
    meant={"--report": "-o"},
    has_json=False,
    has_report=False,
)
