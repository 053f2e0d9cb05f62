"""The pages that hold predictions against measured runs."""

from statistics import median

from loadmaster.reports.drawing.bars import Bar, bars
from loadmaster.reports.drawing.markup import Content
from loadmaster.reports.drawing.page import Page, note, partial, section, spaced, table
from loadmaster.reports.drawing.scatter import Point, scatter
from loadmaster.results.wording import counted
from loadmaster.training.calibration import summary as calibration_summary
from loadmaster.training.calibration.result import Calibration
from loadmaster.training.defaults import defaults
from loadmaster.training.predictions import Predictions
from loadmaster.units import GIB, format_bytes, format_duration

_MOST_POINTS = 400
_WORDS = {True: "yes", False: "no", None: ""}


def predictions_page(predictions: Predictions) -> Page:
    """Each run's prediction, and the errors where something was measured."""
    runs = predictions.runs
    errors = {
        "Error in time": [abs(run.step_error) for run in runs if run.step_error is not None],
        "Error in memory": [abs(run.peak_error) for run in runs if run.peak_error is not None],
    }
    medians = {
        name: (f"{median(own):.1%}", f"the median of {counted(len(own), 'run')}") for name, own in errors.items() if own
    }
    fitting = sum(run.fits for run in runs)
    sources = [
        [
            each.source or "(no source)",
            f"{each.runs:,}",
            _share(each.median_step_error),
            _share(each.median_step_bias, "+"),
            _share(each.median_peak_error),
            f"{each.fit_calls_right:,} of {each.fit_calls:,}" if each.fit_calls else "",
        ]
        for each in predictions.errors
    ]
    rows = [
        [
            str(run.line),
            format_duration(run.step_s),
            _share(run.step_error, "+"),
            format_bytes(run.peak_gib * GIB),
            _share(run.peak_error, "+"),
            _WORDS[run.fits],
            _WORDS[run.ran],
            f"{run.layout}, {run.framework}",
        ]
        for run in runs
    ]
    by_source = table(["Source", "Runs", "Time error", "Time bias", "Memory error", "Fit calls right"], sources)
    return Page(
        kind="Predictions",
        title=counted(len(runs), "training run"),
        answer=f"By the estimate, {fitting:,} of {len(runs):,} fit in memory."
        + "".join(f" The median {name.lower()} is {figure}." for name, (figure, _) in medians.items()),
        figures={"Fit in memory": (f"{fitting:,}", f"of {counted(len(runs), 'run')}"), **medians},
        certainty=[
            "An error is the prediction over the measurement, less one. It flatters runs that the model was fitted to."
            if medians
            else "The table has no measured time or memory, so the errors on these runs are unknown."
        ],
        evidence=[
            _against_measured(predictions),
            section("Median errors by source", by_source) if sources else None,
            section(
                "Each run",
                table(["Line", "Step", "Error", "Memory", "Error", "Fits", "Ran", "Priced as"], rows, text=[7]),
            ),
        ],
        assumptions=["An empty cell takes what the run's framework would do.", "No framework's rules refuse a row."],
    )


def calibration_page(calibration: Calibration) -> Page:
    """What fitting to the user's runs gained."""
    named = {"time": calibration.step_error, "memory": calibration.peak_error, "fit calls": calibration.wrong_fit_calls}
    errors = {name: error for name, error in named.items() if error}
    helped = [name for name, error in errors.items() if error.helps]
    rows = [
        Bar(f"{name.capitalize()}, {when}", share, f"{share:.1%}", plain=when == "before")
        for name, error in errors.items()
        for when, share in (("before", error.before), ("after", error.after))
        if share is not None
    ]
    known = defaults().constants
    moved = [
        [each.name, f"{each.default:.3g}", f"{each.value:.3g}", known[each.name].meaning if each.name in known else ""]
        for each in calibration.constants
    ]
    spans = {"a dense model": calibration.dense_range, "a mixture of experts": calibration.experts_range}
    return Page(
        kind="Calibration",
        title=f"The training estimate, fitted to {counted(calibration.runs, 'run')}",
        answer=f"Calibrating lowers the error in {' and '.join(helped)} by a tenth or more."
        if helped
        else "These runs do not show that calibrating helps.",
        figures={
            f"Error in {name}": (_share(error.after) or "unknown", f"{error.before:.1%} before")
            for name, error in errors.items()
        },
        certainty=[
            "Each run was predicted by constants that were fitted to the others.",
            *calibration_summary.ranges({name: span for name, span in spans.items() if span}).splitlines(),
        ],
        warnings=[
            f"Check {line.strip()}" for line in calibration_summary.suspects(calibration.suspects).splitlines()[1:]
        ],
        evidence=[
            section("Errors before and after", bars(rows), note("The median error, or the share of wrong fit calls.")),
            section("Constants that moved", table(["", "Default", "Fitted", "Meaning"], moved, text=(0, 3)) or "None."),
        ],
        assumptions=[
            "Later runs are like those that were logged.",
            f"The timed runs were on {', '.join(calibration.gpus)}." * bool(calibration.gpus),
            f"They used {', '.join(calibration.frameworks)}." * bool(calibration.frameworks),
        ],
        version=calibration.version,
    )


def _share(error: float | None, sign: str = "") -> str:
    return "" if error is None else format(error, f"{sign}.1%")


def _against_measured(predictions: Predictions) -> Content:
    timed = [
        Point(run.step_s, 100 * run.step_error, f"line {run.line}")
        for run in predictions.runs
        if run.step_error is not None
    ]
    if not timed:
        return None
    kept = spaced(timed, _MOST_POINTS)
    plot = scatter({"a run": kept}, "Predicted seconds a step", "Error, in %", y_limit=("as measured", 0))
    return section("Predicted against measured time", plot, partial(len(kept), len(timed), "runs"))
