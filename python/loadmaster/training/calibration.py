"""The cost model's constants as a user's runs moved them, and what those runs say of a plan's accuracy."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from math import log
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from msgspec import Meta

from loadmaster.errors import InputError, naming, warn
from loadmaster.files import file_label, known_fields, read_document
from loadmaster.files.records import without_format
from loadmaster.record import Record
from loadmaster.results.document import Bar, Bars, Document, Folded, NextStep, Note, Section, Table, section
from loadmaster.results.result import SavedResult, result_of
from loadmaster.results.wording import counted
from loadmaster.training.constants import defaults
from loadmaster.units import masked, shown
from loadmaster.words import nearest

Positive = Annotated[float, Meta(ge=1e-100, le=1e100)]
Share = Annotated[float, Meta(ge=0, le=1e100)]
Count = Annotated[int, Meta(ge=0, le=2**53)]

_FURTHEST_MOVE = 100
"""No constant may be further from its default than this factor."""
_WORTHWHILE, _LEAST_MOVE_SHOWN, _MOST_SUSPECTS_SHOWN = 0.9, 0.02, 10
_VERDICTS = {True: "calibrating helps", False: "calibrating does not help", None: "too few runs to check"}


class MovedConstant(Record, frozen=True, kw_only=True):
    """A constant that the runs moved."""

    name: str
    value: Positive
    default: Positive
    """As it was shipped when the calibration was made."""


class CrossValidation(Record, frozen=True, kw_only=True):
    """The error on one kind of measurement: the median of its size, or for fit calls the share that is wrong."""

    runs: Count
    before: Share
    """With the default constants."""
    after: Share | None
    """Each run predicted by constants fitted to the others. None if there are no others."""

    @property
    def helps(self) -> bool | None:
        """Whether calibrating took a tenth or more off the error. None if it could not be checked."""
        return None if self.after is None else self.after < _WORTHWHILE * self.before


class SuspectRun(Record, frozen=True, kw_only=True):
    """A measurement that is off by over 1.3 times, and by four times the runs' median error."""

    line: Count
    column: Literal["step_s", "peak_gib"]
    measured: Positive
    expected: Positive


class Calibration(SavedResult, frozen=True, kw_only=True):
    """Constants fitted to a user's runs, as `calibrate` returns them. Any planner of training takes it."""

    _KIND: ClassVar[str] = "calibration"
    _DESCRIPTIONS: ClassVar[Mapping[str, Callable[[Any], object]]] = {}

    constants: tuple[MovedConstant, ...]
    """Only those that moved, so the rest follow the defaults of whichever version reads them."""
    runs: Count = 0
    step_error: CrossValidation | None = None
    """This and the next two are None if no run had such a measurement."""
    peak_error: CrossValidation | None = None
    wrong_fit_calls: CrossValidation | None = None
    suspects: tuple[SuspectRun, ...] = ()
    gpus: tuple[str, ...] = ()
    """This and the next three describe the timed runs."""
    frameworks: tuple[str, ...] = ()
    techniques: tuple[str, ...] = ()
    """Those of fine-tuning, such as "LoRA"."""
    gpu_counts: tuple[Count, Count] | None = None
    """The fewest and the most."""
    dense_range: tuple[Positive, Positive] | None = None
    """The likely range, as factors of a predicted time: the published one pooled with the runs' own errors."""
    experts_range: tuple[Positive, Positive] | None = None
    version: str = ""
    """The loadmaster that made it."""

    def __post_init__(self) -> None:
        shipped, listings = defaults().values, Counter(each.name for each in self.constants)
        for each in self.constants:
            default = shipped.get(each.name, each.value)
            if not default / _FURTHEST_MOVE <= each.value <= default * _FURTHEST_MOVE:
                raise InputError(
                    f"{each.name} is {each.value:g}, but must be within {_FURTHEST_MOVE} times of {default:g}"
                )
            if listings[each.name] > 1:
                raise InputError(f"the constant {shown(each.name)} is listed twice: keep one")
        for name, bounds in (("dense_range", self.dense_range), ("experts_range", self.experts_range)):
            if bounds and not bounds[0] <= 1 <= bounds[1]:
                raise InputError(f"{name} must be a factor up to 1 and one from 1 up, not {list(bounds)}")

    @classmethod
    def load(cls, source: "CalibrationLike", /) -> "Calibration":
        """A calibration from the path of a file that `save` wrote, or from a mapping."""
        if isinstance(source, Calibration):
            return source
        if isinstance(source, Mapping):
            return cls.from_dict(source)
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"calibration must be a Calibration, a path or a mapping, not {shown(source)}")
        path = Path(os.fsdecode(source))
        if path.suffix.lower() in (".csv", ".tsv"):
            raise InputError(f"{file_label(path)} is a table: `loadmaster calibrate` makes a calibration from it")
        document: Any = read_document(path)
        with naming(file_label(path)):
            return cls.from_dict(document)

    @classmethod
    def from_dict(cls, mapping: Mapping[str, object], /) -> "Calibration":
        """The calibration that `to_dict` gave. A constant that this version lacks is passed over, with a warning."""
        fields = known_fields(without_format(mapping, cls._KIND), cls.__struct_fields__, "the calibration")
        calibration = result_of(cls, fields, "not a calibration as `loadmaster calibrate` writes it", strict=False)
        known = defaults().constants
        for name in (each.name for each in calibration.constants if each.name not in known):
            warn(f"the calibration's constant {shown(name)} is not in this version, and unused: {nearest(name, known)}")
        return calibration

    @property
    def is_stale(self) -> bool:
        """Whether it was fitted against other defaults than this version's, so that it is best made again."""
        shipped = defaults().values
        return any(shipped.get(each.name) != each.default for each in self.constants)

    def __repr__(self) -> str:
        return f"<Calibration to {runs_in_words(self)}: {len(self.constants)} constants moved>"

    def _view(self, detail: bool) -> Document:
        named = {"step time": self.step_error, "peak memory": self.peak_error, "wrong fit calls": self.wrong_fit_calls}
        errors = {name: error for name, error in named.items() if error}
        helped = " and ".join(name for name, error in errors.items() if error.helps)
        spans = {"dense models": self.dense_range, "models with experts": self.experts_range}
        ranges = [
            f"A step of {name} is now likely to take {span[0]:.2f} to {span[1]:.2f} times its prediction."
            for name, span in spans.items()
            if span
        ]
        afters = {name: "unknown" if error.after is None else f"{error.after:.1%}" for name, error in errors.items()}
        stale = "It was made for other defaults than this version's: calibrate again."
        suspects = [
            f"line {run.line}: {run.column} is {run.measured:g}, where the other runs suggest {run.expected:.3g}"
            for run in self.suspects[:_MOST_SUSPECTS_SHOWN]
        ]
        if rest := len(self.suspects) - len(suspects):
            suspects.append(f"{rest:,} more runs may be faulty or wrongly logged")
        return Document(
            kind="Calibration",
            title=f"Calibration to {runs_in_words(self)}",
            answer=f"Calibrating lowers the error in {helped} by a tenth or more."
            if helped
            else "These runs do not show that calibrating helps.",
            figures={
                f"Error in {name}": (afters[name], f"{errors[name].before:.1%} before: {_VERDICTS[errors[name].helps]}")
                for name in errors
            },
            warnings=[stale if self.is_stale else "", *suspects],
            certainty=["Each run was predicted by constants that were fitted to the others.", *ranges],
            sections=[_errors_section(errors, detail) if errors else None, self._moves(detail)],
            assumptions=["Later runs are like those that were logged."],
            next_step=NextStep(
                "a file to give as the calibration", ["-o calibration.json"], '.save("calibration.json")'
            ),
            version=self.version,
        )

    def _moves(self, detail: bool) -> Section:
        """The constants that moved, furthest first. A page has them all."""
        known, rows = defaults().constants, []
        for each in sorted(self.constants, key=lambda each: -abs(log(each.value / each.default))):
            if abs(move := each.value / each.default - 1) >= _LEAST_MOVE_SHOWN or detail:
                meaning = known[each.name].meaning if each.name in known else "Not in this version"
                rows.append([each.name, f"{each.default:.3g}", f"{each.value:.3g}", f"{move:+.0%}", meaning])
        least = f"{_LEAST_MOVE_SHOWN:.0%}"
        if not rows:
            return section(
                "Constants that moved",
                f"No constant moved by as much as {least}." if self.constants else "No constant moved.",
            )
        table = Table(["constant", "default", "fitted", "change", "meaning"], rows, left=(0, 4))
        return section("Constants that moved" + f" by {least} or more" * (not detail), table)


CalibrationLike: TypeAlias = Calibration | Mapping[str, object] | str | os.PathLike[str]


def _errors_section(errors: Mapping[str, CrossValidation], detail: bool) -> Section:
    rows, bars = [], []
    for name, error in errors.items():
        before, after = f"{error.before:.1%}", "" if error.after is None else f"{error.after:.1%}"
        rows.append([name, f"{error.runs:,}", before, after, _VERDICTS[error.helps]])
        bars.append(Bar(f"{name}, before", error.before, before, plain=True))
        if error.after is not None:
            bars.append(Bar(f"{name}, after", error.after, after))
    return section(
        "Errors before and after",
        Bars(bars) if detail else None,
        Note("The median error, or the share of wrong fit calls."),
        Folded("The figures", Table(["", "runs", "before", "after", ""], rows, left=(0, 4))),
    )


def runs_in_words(calibration: Calibration) -> str:
    """Such as `6 runs of megatron on 8 to 64 H100-SXM`."""
    words = counted(calibration.runs, "run")
    if calibration.frameworks:
        words += f" of {' and '.join(calibration.frameworks)}"
    if calibration.gpus and calibration.gpu_counts:
        counts = " to ".join(f"{count:,}" for count in sorted(set(calibration.gpu_counts)))
        words += f" on {counts} {' or '.join(calibration.gpus)}"
    return masked(words)


@cache
def _shipped() -> Calibration:
    return Calibration(constants=())


def load_calibration(source: CalibrationLike | None) -> Calibration:
    """The user's calibration, or with None the shipped one."""
    return _shipped() if source is None else Calibration.load(source)
