"""A run as it is today, beside the best plan for it."""

import re
import shlex
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from msgspec.structs import replace

from loadmaster.errors import InputError
from loadmaster.record import Record
from loadmaster.results.document import Document, Finding, Table, Terms, section
from loadmaster.results.result import SavedResult
from loadmaster.training.estimate import TrainingEstimate, time_ratio, times_compared
from loadmaster.training.plan import TrainingPlan
from loadmaster.units import format_duration, shown

if TYPE_CHECKING:
    Plan = TrainingPlan
else:  # msgspec would convert a plan that is already read.
    Plan = Any

KIND = "improvement"
_GAINS = ("gain", "settings_gain", "layout_gain")


class Change(Record, frozen=True):
    """A flag or a key to edit. None is not set; a switch is `on` or `off`."""

    name: str
    old: str | None
    new: str | None


def _typed(change: Change) -> tuple[str, str]:
    """The old and the new value as they stand in the file. In a script, a pipeline's layout needs quotes."""

    def spelt(value: str | None) -> str:
        if value is None:
            return "(not set)"
        return shlex.quote(value) if change.name.startswith("--") and re.search(r"[|*]", value) else value

    return spelt(change.old), spelt(change.new)


def _read_plan(saved: object) -> TrainingPlan:
    if not isinstance(saved, Mapping) or "format" not in saved:
        raise InputError(f"expected a training plan, not {shown(saved)}")
    return TrainingPlan._read(saved)


class TrainingImprovement(SavedResult, frozen=True, kw_only=True):
    """What a user's own configuration costs, the best alternative, and the edits between them."""

    _KIND: ClassVar[str] = KIND
    _DESCRIPTIONS: ClassVar[Mapping[str, Callable[[Any], object]]] = {"plan": _read_plan}

    source: str
    """The name of the file."""
    current: TrainingEstimate
    """The run as the file states it, with its own kernels and overlap. It need not fit."""
    tuned: TrainingEstimate
    """The same layout with the plan's settings."""
    plan: Plan
    changes: tuple[Change, ...]
    """What turns the file into the plan's best."""
    caveats: tuple[str, ...]
    """What was assumed about the file, and what in it the estimate cannot follow."""

    @property
    def gain(self) -> float:
        """How many times as fast the plan's best is. It is `settings_gain` times `layout_gain`."""
        return time_ratio(self.current, self.plan.best)

    @property
    def settings_gain(self) -> float:
        """The part that comes from overlap, fusions and other settings, in today's layout."""
        return time_ratio(self.current, self.tuned)

    @property
    def layout_gain(self) -> float:
        """The part that then comes from the layout."""
        return time_ratio(self.tuned, self.plan.best)

    def export(self, candidate: int = 0) -> str:
        """The plan's export."""
        return self.plan.export(candidate)

    @classmethod
    def _read(cls, saved: Mapping[str, Any]) -> "TrainingImprovement":
        return super()._read({name: value for name, value in saved.items() if name not in _GAINS})

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, which `load_plan` reads back."""
        saved = SavedResult.to_dict(self)
        return {"format": saved["format"], **{name: getattr(self, name) for name in _GAINS}, **saved}

    def __repr__(self) -> str:
        return f"<TrainingImprovement {self.source}: {self.gain:.2f} times as fast with {self.plan.best.layout}>"

    def _view(self, detail: bool) -> Document:
        plan, today, planned = self.plan, self.current, self.plan._view(detail)
        edits = [(each.name, *_typed(each)) for each in self.changes]
        caveats = [Finding("warnings", caveat) for caveat in self.caveats]
        if detail:
            changes = Terms([(name, f"{old} \N{RIGHTWARDS ARROW} {new}") for name, old, new in edits])
            steps = {"Today": today, "With better settings": self.tuned, "And the best layout": plan.best}
            sections = [
                section(
                    "What to change",
                    f"Today's layout is {today.layout}.",
                    changes if edits else "Nothing needs to change.",
                ),
                times_compared("Where the gain comes from", steps),
                today._memory("Memory of each stage today", plan._capacities(), detail),
                *planned.sections,
            ]
        else:
            rows = [[name, old, "->", new] for name, old, new in edits]
            verdict = section("", Table((), rows, left=range(4)), lead=self._verdict() + (" Change:" if rows else ""))
            sections = [today._summary("Today: "), plan.best._summary("Best: "), verdict]
        times = f"from {format_duration(today.step_s)} to {format_duration(plan.best.step_s)}"
        too_large = "" if today.fits else " By this estimate, today's run does not fit in memory."
        split = f"{self.settings_gain:.2f} from settings, {self.layout_gain:.2f} from the layout"
        return replace(
            planned,
            kind="Training improvement",
            answer=f"With the changes below, a step of {self.source} goes {times}. {self._verdict()}{too_large}",
            figures={"Speed-up": (f"{self.gain:.2f}\N{MULTIPLICATION SIGN}", split), **planned.figures},
            certainty=["Today's time is predicted from the file, and was not measured.", *planned.certainty],
            sections=[*sections, section("", *caveats, lead=f"About {self.source}:") if caveats else None],
        )

    def _verdict(self) -> str:
        if round(self.gain, 2) > 1:
            return (
                f"That is {self.gain:.2f} times as fast: {self.settings_gain:.2f} from the settings in today's layout, "
                f"then {self.layout_gain:.2f} from the layout."
            )
        if round(self.gain, 2) == 1:
            return "That is as fast as today's run."
        reason = "which may be kept" if self.current.fits else "which does not fit by this estimate"
        if self.current.fits and self.current.spare < self.plan.margin:
            reason = f"which leaves only {self.current.spare:.1%} of the memory free. If it runs, it may be kept"
        return f"That takes {1 / self.gain:.2f} times as long as today's run, {reason}."
