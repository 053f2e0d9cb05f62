"""The parts of a calibration as text. A part with nothing to say is empty."""

from collections.abc import Mapping, Sequence
from math import log

from loadmaster.results.text import table
from loadmaster.training.calibration.parts import CrossValidation, MovedConstant, SuspectRun
from loadmaster.training.defaults import defaults
from loadmaster.units import masked

_LEAST_MOVE_SHOWN = 0.02
_MOST_SUSPECTS_SHOWN = 10
_VERDICTS = {True: "calibrating helps", False: "calibrating does not help", None: "too few runs to check"}


def errors(by_name: Mapping[str, CrossValidation]) -> str:
    """The errors before and after, each with a verdict."""
    if not by_name:
        return ""
    rows = [["", "runs", "before", "after", ""]]
    for name, error in by_name.items():
        after = "" if error.after is None else f"{error.after:.1%}"
        rows.append([name, f"{error.runs:,}", f"{error.before:.1%}", after, _VERDICTS[error.helps]])
    return f"Median errors, each run predicted from the others:\n{table(rows, left=(0, 4), indent=2)}"


def moves(constants: Sequence[MovedConstant]) -> str:
    """The constants that moved, furthest first."""
    if not constants:
        return "No constant moved."
    known = defaults().constants
    far = [each for each in constants if abs(each.value / each.default - 1) >= _LEAST_MOVE_SHOWN]
    if not far:
        return f"No constant moved by as much as {_LEAST_MOVE_SHOWN:.0%}."
    rows = [["", "default", "fitted", "", ""]]
    for each in sorted(far, key=lambda each: -abs(log(each.value / each.default))):
        meaning = known[each.name].meaning if each.name in known else "Not in this version"
        figures = [f"{each.default:.3g}", f"{each.value:.3g}", f"{each.value / each.default - 1:+.0%}"]
        rows.append([masked(each.name), *figures, meaning])
    return f"Constants that moved by {_LEAST_MOVE_SHOWN:.0%} or more:\n{table(rows, left=(0, 4), indent=2)}"


def suspects(runs: Sequence[SuspectRun]) -> str:
    """The measurements to look at again."""
    lines = [
        f"line {run.line}: {run.column} is {run.measured:g}, where the other runs suggest {run.expected:.3g}"
        for run in runs[:_MOST_SUSPECTS_SHOWN]
    ]
    if rest := len(runs) - len(lines):
        lines.append(f"and {rest:,} more")
    return "\n  ".join(["Check these runs, which may be faulty or wrongly logged:", *lines]) if lines else ""


def ranges(by_name: Mapping[str, tuple[float, float]]) -> str:
    """The likely ranges that plans will have."""
    return "\n".join(
        f"A step of {name} is likely to take {low:.2f} to {high:.2f} times its prediction."
        for name, (low, high) in by_name.items()
    )
