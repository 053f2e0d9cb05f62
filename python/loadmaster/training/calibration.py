"""The cost model's constants as a user's runs moved them, and what those runs say of a plan's accuracy."""

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from loadmaster.frameworks.framework import Framework
from loadmaster.inputs.gpu import Gpu
from loadmaster.inputs.reading import check_format, file_label, known_fields, read_document
from loadmaster.inputs.writing import write_json
from loadmaster.records.calibration import Count, CrossValidation, MovedConstant, Positive, SuspectRun
from loadmaster.records.errors import InputError, naming, warn
from loadmaster.records.record import json_values
from loadmaster.records.text import Printable
from loadmaster.records.units import masked, shown
from loadmaster.records.words import nearest
from loadmaster.training import calibration_summary as summary
from loadmaster.training.defaults import defaults

KIND, _FORMAT_VERSION = "calibration", 1
FURTHEST_MOVE = 100
"""No constant may be further from its default than this factor."""
# Every published run had NVLink.
_PCIE_BYTES_S = 100e9


class Calibration(Printable, frozen=True, kw_only=True):
    """Constants fitted to a user's runs, as `calibrate` returns them. Any planner of training takes it."""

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
    """The likely range, as factors of a predicted time. None if no such model was timed."""
    experts_range: tuple[Positive, Positive] | None = None
    version: str = ""
    """The loadmaster that made it."""

    def __post_init__(self) -> None:
        shipped, names = defaults().values, [each.name for each in self.constants]
        for each in self.constants:
            usual = shipped.get(each.name, each.value)
            if not usual / FURTHEST_MOVE <= each.value <= usual * FURTHEST_MOVE:
                raise InputError(
                    f"{each.name} is {each.value:g}, but must be within {FURTHEST_MOVE} times of its default, {usual:g}"
                )
            if names.count(each.name) > 1:
                raise InputError(f"the constant {shown(each.name)} is listed twice: keep one")
        for name, bounds in (("dense_range", self.dense_range), ("experts_range", self.experts_range)):
            if bounds and not bounds[0] <= 1 <= bounds[1]:
                raise InputError(f"{name} must be a factor up to 1 and one from 1 up, not {list(bounds)}")

    @classmethod
    def load(cls, source: "CalibrationLike") -> "Calibration":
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
    def from_dict(cls, mapping: Mapping[str, object]) -> "Calibration":
        """The calibration that `to_dict` gave. A constant that this version lacks is passed over, with a warning."""
        if isinstance(mapping, Mapping) and "format" in mapping:  # First, since a newer format may have new keys.
            check_format(mapping["format"], KIND, _FORMAT_VERSION)
        fields = known_fields(mapping, ("format", *cls.__struct_fields__), "the calibration")
        if "format" in fields:
            check_format(fields.pop("format"), KIND, _FORMAT_VERSION)
        try:
            calibration = msgspec.convert(fields, cls, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"not a calibration as `loadmaster calibrate` writes it: {error}") from None
        known = defaults().constants
        for name in (each.name for each in calibration.constants if each.name not in known):
            warn(f"the calibration's constant {shown(name)} is not in this version, and unused: {nearest(name, known)}")
        return calibration

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, which `from_dict` reads back."""
        return {"format": f"loadmaster.{KIND}/{_FORMAT_VERSION}", **json_values(self)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as JSON, whole or not at all."""
        write_json(path, self.to_dict())

    @property
    def values(self) -> dict[str, float]:
        """Every constant of this version's cost model, moved or not."""
        values = defaults().values
        return values | {each.name: each.value for each in self.constants if each.name in values}

    @property
    def is_stale(self) -> bool:
        """Whether it was fitted against other defaults than this version's, so that it is best made again."""
        shipped = defaults().values
        return any(shipped.get(each.name) != each.default for each in self.constants)

    def in_words(self) -> tuple[str, ...]:
        """Lines for a plan's assumptions. The defaults need none."""
        if not (self.runs or self.constants):
            return ()
        error = self.step_error and self.step_error.after
        checked = "" if error is None else f", whose times it predicts within {error:.1%}"
        stale = ("that calibration was made for other defaults: calibrate again",) * self.is_stale
        return (f"a calibration to {self._runs_in_words()}{checked}", *stale)

    def unmeasured(self, gpu: Gpu, framework: Framework) -> list[str]:
        """Which of the two no measured run has been compared with, under these constants."""
        shipped = defaults()
        published = {
            gpu.name: gpu.architecture in shipped.measured_architectures and gpu.scale_up_bytes_per_s > _PCIE_BYTES_S,
            framework.name: framework.name in shipped.measured_frameworks,
        }
        others = [name for name in published if name not in (*self.gpus, *self.frameworks)]
        # The published runs vouch for the default constants, not for those that other hardware or software moved.
        if others and self.gpus and self.constants:
            return [f"{' or '.join(others)} with this calibration"]
        return [name for name in others if not published[name]]

    def likely_range(self, *, experts: bool, unfamiliar: bool) -> tuple[float, float]:
        """The widest of the ranges that apply, as factors of a predicted time."""
        shipped = defaults().likely_ranges
        own, other = (self.experts_range, self.dense_range) if experts else (self.dense_range, self.experts_range)
        ranges = [own] if own else [shipped["dense"], shipped["experts" if experts else "dense"], other or (1, 1)]
        lows, highs = zip(*ranges, *[shipped["unfamiliar"]] * unfamiliar, strict=True)
        return min(lows), max(highs)

    def _runs_in_words(self) -> str:
        words = f"{self.runs:,} run{'s' * (self.runs != 1)}"
        if self.frameworks:
            words += f" of {' and '.join(self.frameworks)}"
        if self.gpus and self.gpu_counts:
            counts = " to ".join(f"{count:,}" for count in sorted(set(self.gpu_counts)))
            words += f" on {counts} {' or '.join(self.gpus)}"
        return masked(words)

    def __repr__(self) -> str:
        return f"<Calibration to {self._runs_in_words()}: {len(self.constants)} constants moved>"

    def __str__(self) -> str:
        errors = {"step time": self.step_error, "peak memory": self.peak_error, "wrong fit calls": self.wrong_fit_calls}
        ranges = {"dense models": self.dense_range, "models with experts": self.experts_range}
        paragraphs = [
            f"Calibration to {self._runs_in_words()}",
            summary.errors({name: error for name, error in errors.items() if error}),
            summary.moves(self.constants),
            summary.suspects(self.suspects),
            summary.ranges({name: bounds for name, bounds in ranges.items() if bounds}),
            "It was made for other defaults than this version's: calibrate again." * self.is_stale,
        ]
        return "\n\n".join(filter(None, paragraphs))


CalibrationLike: TypeAlias = Calibration | Mapping[str, object] | str | os.PathLike[str]


def load_calibration(source: CalibrationLike | None) -> Calibration:
    """The user's calibration, or with None the shipped one."""
    return shipped_calibration() if source is None else Calibration.load(source)


@cache
def shipped_calibration() -> Calibration:
    """The defaults, which no run of the user's has moved."""
    return Calibration(constants=())
