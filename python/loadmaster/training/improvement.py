"""A run as it is today, beside the best plan for it."""

import os
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import asdict

from loadmaster.inputs.reading import check_format, known_fields
from loadmaster.inputs.writing import write_json
from loadmaster.records.errors import InputError
from loadmaster.records.estimate import TrainingEstimate
from loadmaster.records.record import Record, json_values
from loadmaster.records.text import Printable, headed, table
from loadmaster.training import summary
from loadmaster.training.plan import TrainingPlan, read_plan

KIND, _FORMAT_VERSION = "improvement", 1
_GAINS = ("gain", "settings_gain", "layout_gain")


class Change(Record, frozen=True):
    """A flag or a key to edit. None is not set; a switch is `on` or `off`."""

    name: str
    old: str | None
    new: str | None


class TrainingImprovement(Printable, frozen=True, kw_only=True):
    """What a user's own configuration costs, the best alternative, and the edits between them."""

    source: str
    """The name of the file."""
    current: TrainingEstimate
    """The run as the file states it, with its own kernels and overlap. It need not fit."""
    tuned: TrainingEstimate
    """The same layout with the plan's settings."""
    plan: TrainingPlan
    changes: tuple[Change, ...]
    """What turns the file into the plan's best."""
    caveats: tuple[str, ...]
    """What was assumed about the file, and what in it the estimate cannot follow."""

    @property
    def gain(self) -> float:
        """How many times as fast the plan's best is. It is `settings_gain` times `layout_gain`."""
        return summary.time_ratio(self.current, self.plan.best)

    @property
    def settings_gain(self) -> float:
        """The part that comes from overlap, fusions and other settings, in today's layout."""
        return summary.time_ratio(self.current, self.tuned)

    @property
    def layout_gain(self) -> float:
        """The part that then comes from the layout."""
        return summary.time_ratio(self.tuned, self.plan.best)

    def export(self, candidate: int = 0) -> str:
        """The plan's export."""
        return self.plan.export(candidate)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, which `load_plan` reads back."""
        gains = {name: getattr(self, name) for name in _GAINS}
        fields = {**gains, **asdict(self), "plan": self.plan.to_dict()}
        return {"format": f"loadmaster.{KIND}/{_FORMAT_VERSION}", **json_values(fields)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as JSON, whole or not at all."""
        write_json(path, self.to_dict())

    def __repr__(self) -> str:
        return f"<TrainingImprovement {self.source}: {self.gain:.2f} times as fast with {self.plan.best.layout}>"

    def __str__(self) -> str:
        plan = self.plan
        parts = [
            summary.heading(plan.model, plan.cluster, plan.seq_len, plan.global_batch, plan.framework),
            f"Today: {self.current}",
            f"Best: {plan.best}",
            self._verdict(),
        ]
        if self.changes:
            rows = [[each.name, each.old or "(not set)", "->", each.new or "(not set)"] for each in self.changes]
            parts[-1] += f" Change:\n{table(rows, left=range(4), indent=2)}"
        if self.caveats:
            parts.append("\n  ".join([f"About {self.source}:", *self.caveats]))
        return "\n\n".join([*parts, *headed("Assumed", plan.assumptions)])

    def _verdict(self) -> str:
        if round(self.gain, 2) > 1:
            return (
                f"That is {self.gain:.2f} times as fast: {self.settings_gain:.2f} from the settings in today's layout, "
                f"then {self.layout_gain:.2f} from the layout."
            )
        if round(self.gain, 2) == 1:
            return "That is as fast as today's run."
        reason = "which may be kept" if self.current.fits else "which does not fit by this estimate"
        return f"That takes {1 / self.gain:.2f} times as long as today's run, {reason}."


def read_improvement(saved: Mapping[str, Any]) -> TrainingImprovement:
    """What `to_dict` wrote."""
    check_format(saved["format"], KIND, _FORMAT_VERSION)
    fields = known_fields(saved, ("format", *_GAINS, *TrainingImprovement.__struct_fields__), "the improvement")
    fields = {name: value for name, value in fields.items() if name in TrainingImprovement.__struct_fields__}
    if isinstance(plan := fields.get("plan"), Mapping):
        fields["plan"] = read_plan({"format": None, **plan})
    try:
        return msgspec.convert(fields, TrainingImprovement)
    except msgspec.ValidationError as error:
        raise InputError(f"not a whole improvement: {error}") from None
