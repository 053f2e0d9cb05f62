"""Estimates a table of runs, and compares the predictions with whatever was measured."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from statistics import median
from typing import Annotated, Any, ClassVar

from loadmaster.errors import InputError
from loadmaster.options import Option, checked
from loadmaster.record import Record
from loadmaster.results.document import Document, NextStep, Point, Scatter, Table, left_out, section, spaced
from loadmaster.results.result import SavedResult
from loadmaster.results.wording import counted
from loadmaster.training.calibration import CalibrationLike, load_calibration
from loadmaster.training.job import constants_of
from loadmaster.training.layout import Layout
from loadmaster.training.options import CALIBRATION
from loadmaster.training.runs import LoggedRun, RunsLike, estimated, read_runs
from loadmaster.units import GIB

_MOST_POINTS = 400


class RunPrediction(Record, frozen=True, kw_only=True):
    """One row's prediction. An error is predicted over measured, less one; None if nothing was measured."""

    line: int
    source: str | None
    framework: str
    """This and the next three are as they were estimated, with empty cells filled in."""
    seq_len: int
    global_batch: int
    layout: Layout
    step_s: float
    peak_gib: float
    """The reading of the row's `peak_kind`; without one, all that the fullest GPU needs."""
    fits: bool
    step_error: float | None
    peak_error: float | None
    ran: bool | None
    """False if the run went out of memory."""


class SourceErrors(Record, frozen=True, kw_only=True):
    """The errors on the rows of one source."""

    source: str | None
    runs: int
    median_step_error: float | None
    """Of the absolute errors."""
    median_step_bias: float | None
    """Of the errors with their signs."""
    median_peak_error: float | None
    fit_calls: int
    """Rows that say whether they ran."""
    fit_calls_right: int
    false_fits: int
    """Rows that went out of memory and were called fitting."""


class Predictions(SavedResult, frozen=True, kw_only=True):
    """A prediction for each row of a table, in order, and the errors by source."""

    _KIND: ClassVar[str] = "predictions"
    _DESCRIPTIONS: ClassVar[Mapping[str, Callable[[Any], object]]] = {}
    _SIGNED: ClassVar[Collection[str]] = ("step_error", "peak_error", "median_step_bias")

    runs: tuple[RunPrediction, ...]
    errors: tuple[SourceErrors, ...]
    """Empty if the table has no measurements."""

    def __post_init__(self) -> None:
        if not self.runs:
            raise InputError("predictions need at least one run")

    def __repr__(self) -> str:
        return f"<Predictions of {len(self.runs):,} runs>"

    def _view(self, detail: bool) -> Document:
        runs, fitting = self.runs, sum(run.fits for run in self.runs)
        timed = [
            Point(run.step_s, 100 * run.step_error, f"line {run.line}") for run in runs if run.step_error is not None
        ]
        errors = {
            "Error in time": [abs(run.step_error) for run in runs if run.step_error is not None],
            "Error in memory": [abs(run.peak_error) for run in runs if run.peak_error is not None],
        }
        medians = {
            name: (f"{median(own):.1%}", f"the median of {counted(len(own), 'run')}")
            for name, own in errors.items()
            if own
        }
        kept = spaced(timed, _MOST_POINTS)
        plot = Scatter({"a run": kept}, "Predicted seconds a step", "Error, in %", y_limit=("as measured", 0))
        each_run, by_source = _runs_table(runs), _errors_table(self.errors)
        assumptions = ["An empty cell takes what the run's framework would do.", "No framework's rules refuse a row."]
        return Document(
            kind="Predictions",
            title=counted(len(runs), "training run"),
            answer=f"By the estimate, {fitting:,} of {len(runs):,} fit in memory.",
            figures={
                "Fit in memory": (f"{fitting:,}", f"of {counted(len(runs), 'run')}") if detail else None,
                **medians,
            },
            brief=[by_source if len(self.errors) > 1 else each_run],
            certainty=[
                "An error is the prediction over the measurement, less one. "
                "It flatters runs that the model was fitted to."
                if medians
                else "The table has no measured time or memory, so the errors on these runs are unknown."
            ],
            sections=[
                section("Predicted against measured time", plot, left_out(len(kept), len(timed), "runs"))
                if detail and timed
                else None,
                section("Each run", each_run),
                section("Median errors, by source", by_source) if self.errors else None,
            ],
            assumptions=assumptions,
            next_step=NextStep("a fit to these runs", (), "calibrate(runs)") if medians else None,
        )


@checked()
def predict_runs(
    runs: Annotated[RunsLike, Option("one run a row: the model's shape, the GPUs and the layout", "RUNS.csv")],
    *,
    calibration: Annotated[CalibrationLike | None, CALIBRATION] = None,
) -> Predictions:
    """Estimates each run as the search would, but no constraint refuses one.

    `runs` is the path of a CSV file, or its rows as mappings.
    """
    return predict(read_runs(runs), constants_of(load_calibration(calibration)))


def predict(runs: Sequence[LoggedRun], constants: dict[str, float]) -> Predictions:
    """The predictions under some constants."""
    predictions = tuple(
        RunPrediction(
            line=run.line,
            source=run.source,
            framework=str(run.framework),
            seq_len=run.seq_len,
            global_batch=run.global_batch,
            layout=Layout._of_core(figures["layout"]),
            step_s=figures["step_s"],
            peak_gib=figures["peak_bytes"] / GIB,
            fits=figures["fits"],
            step_error=run.step_s and figures["step_s"] / run.step_s - 1,
            peak_error=run.peak_bytes and figures["peak_bytes"] / run.peak_bytes - 1,
            ran=run.ran,
        )
        for run, figures in zip(runs, estimated(runs, constants), strict=True)
    )
    by_source: dict[str | None, list[RunPrediction]] = {}
    for prediction in predictions:
        by_source.setdefault(prediction.source, []).append(prediction)
    measured = any(run.is_measured for run in runs)
    errors = tuple(_errors(source, rows) for source, rows in by_source.items()) if measured else ()
    return Predictions(runs=predictions, errors=errors)


def _errors(source: str | None, rows: Sequence[RunPrediction]) -> SourceErrors:
    def middle(errors: Iterable[float | None], *, signed: bool = False) -> float | None:
        known = [error if signed else abs(error) for error in errors if error is not None]
        return median(known) if known else None

    return SourceErrors(
        source=source,
        runs=len(rows),
        median_step_error=middle(row.step_error for row in rows),
        median_step_bias=middle((row.step_error for row in rows), signed=True),
        median_peak_error=middle(row.peak_error for row in rows),
        fit_calls=sum(row.ran is not None for row in rows),
        fit_calls_right=sum(row.ran == row.fits for row in rows),
        false_fits=sum(row.ran is False and row.fits for row in rows),
    )


def _percent(error: float | None, sign: str = "") -> str:
    return "" if error is None else f"{error:{sign}.1%}"


def _runs_table(runs: Sequence[RunPrediction]) -> Table:
    rows, words = [], {True: "yes", False: "no", None: ""}
    for run in runs:
        time = f"{run.step_s:,.3f}", _percent(run.step_error, "+")
        memory = f"{run.peak_gib:.1f}", _percent(run.peak_error, "+"), words[run.fits], words[run.ran]
        rows.append([str(run.line), run.framework, *time, *memory, str(run.layout)])
    header = ["line", "framework", "step s", "error", "GiB", "error", "fits", "ran", "layout"]
    return Table(header, rows, left=(1, 8), optional=["layout"])


def _errors_table(errors: Sequence[SourceErrors]) -> Table:
    rows = []
    for each in errors:
        time = _percent(each.median_step_error), _percent(each.median_step_bias, "+")
        calls = [f"{each.fit_calls_right} of {each.fit_calls}", str(each.false_fits)] if each.fit_calls else ["", ""]
        rows.append([each.source or "(no source)", str(each.runs), *time, _percent(each.median_peak_error), *calls])
    header = ["source", "runs", "time error", "time bias", "memory error", "fits or not: right", "wrongly fits"]
    return Table(header, rows, optional=["fits or not: right", "time bias"])
