"""The ranked layouts of one training run."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from loadmaster.frameworks import load_framework
from loadmaster.frameworks.exports import export
from loadmaster.frameworks.launch import Launch
from loadmaster.inputs.cluster import Cluster
from loadmaster.inputs.model import Model
from loadmaster.inputs.reading import check_format, known_fields
from loadmaster.inputs.writing import write_json
from loadmaster.records.errors import InputError
from loadmaster.records.estimate import Rejection, StageBalance, TrainingEstimate
from loadmaster.records.recipe import TrainingSettings
from loadmaster.records.record import json_values
from loadmaster.records.text import Printable
from loadmaster.records.timeline import PipelineTimeline
from loadmaster.records.units import parse_count
from loadmaster.training import summary
from loadmaster.training.calibration import Calibration, load_calibration
from loadmaster.training.job import Job
from loadmaster.training.recipes import with_settings
from loadmaster.training.simulation import timeline_of

KIND, _FORMAT_VERSION = "training", 1


class TrainingPlan(Printable, frozen=True, kw_only=True):
    """The fastest layouts that fit, with the resolved inputs that they were found for."""

    candidates: tuple[TrainingEstimate, ...]
    """Fastest first: the best variant of each (`tp`, `cp`, `pp`, `ep`, `micro_batch`)."""
    baseline: TrainingEstimate | None
    """What the usual rule of thumb gives, whatever was pinned. None if it finds nothing that fits."""
    balance: StageBalance | None = None
    """How well the layers of `best` are placed. None only in a file that was saved without it."""
    legal_layouts: int
    """How many of the searched layouts the framework accepts. None that fits, split evenly, is faster than `best`."""
    rejected: tuple[Rejection, ...]
    assumptions: tuple[str, ...]
    model: Model
    cluster: Cluster
    seq_len: int
    global_batch: int
    framework: str
    """With its version, as in `megatron@0.21`."""
    image_patches: int
    tokens: int | None
    goodput: float
    pins: tuple[tuple[str, tuple[Any, ...]], ...]
    """Each field of the layout that was pinned or limited, with its allowed values."""
    calibration: Calibration | None = None
    """The user's own, if it was planned with one."""
    version: str
    """The loadmaster that made it, which fixes the cost model and its constants."""

    def __post_init__(self) -> None:
        if not self.candidates:
            raise InputError("a training plan needs at least one candidate")

    @property
    def best(self) -> TrainingEstimate:
        """The fastest layout."""
        return self.candidates[0]

    @property
    def settings(self) -> TrainingSettings:
        """The precision, kernels and the like that every estimate assumes."""
        return self.best.settings

    def export(self, candidate: int = 0) -> str:
        """What the plan's framework needs to run a candidate, with every setting that its estimate assumed."""
        return export(self._launch(candidate))

    def timeline(self, candidate: int = 0) -> PipelineTimeline:
        """Every pass of a candidate's step."""
        launch = self._launch(candidate)
        job = Job(
            model=self.model,
            cluster=self.cluster,
            seq_len=self.seq_len,
            global_batch=self.global_batch,
            image_patches=self.image_patches,
            framework=launch.framework,
            recipe=launch.recipe,
            calibration=load_calibration(self.calibration),
            tokens=self.tokens,
            goodput=self.goodput,
        )
        return timeline_of(job, launch.layout)

    def _launch(self, candidate: object) -> Launch:
        estimate = self.candidates[parse_count(candidate, "candidate", least=0, most=len(self.candidates) - 1)]
        framework, gpu = load_framework(self.framework), self.cluster.groups[0].gpu
        return Launch(
            framework=framework,
            model=self.model,
            gpu=gpu,
            gpus=self.cluster.gpus,
            seq_len=self.seq_len,
            global_batch=self.global_batch,
            layout=estimate.layout,
            recipe=with_settings(framework.recipe_for(self.model), gpu, msgspec.structs.asdict(estimate.settings)),
            tokens=self.tokens,
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, which `load_plan` reads back."""
        fields = msgspec.structs.asdict(self)
        fields |= {"model": self.model.to_dict(), "cluster": self.cluster.to_dict(), "pins": dict(self.pins)}
        return {"format": f"loadmaster.{KIND}/{_FORMAT_VERSION}", **json_values(fields)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan as JSON, whole or not at all."""
        write_json(Path(path), self.to_dict())

    def __repr__(self) -> str:
        return (
            f"<TrainingPlan {self.model.name} on {self.cluster}: {self.best.layout}, {self.best.step_s:.3g} s a step>"
        )

    def __str__(self) -> str:
        return "\n\n".join(
            [
                summary.heading(self.model, self.cluster, self.seq_len, self.global_batch, self.framework),
                summary.ranking(self.candidates, self.baseline, pinned=bool(self.pins)),
                f"Best: {self.best}",
                *summary.balanced(self.best, self.balance, self.framework, *dict(self.pins).get("headroom", [0])),
                summary.searched(self.legal_layouts, self.rejected, self.pins),
                "\n  ".join(["Assumed:", *self.assumptions]),
            ]
        )


def read_plan(saved: Mapping[str, Any]) -> TrainingPlan:
    """The plan that `to_dict` wrote."""
    check_format(saved["format"], KIND, _FORMAT_VERSION)
    fields: dict[str, Any] = known_fields(saved, ("format", *TrainingPlan.__struct_fields__), "the plan")
    del fields["format"]
    for name, load in (("model", Model.from_dict), ("cluster", Cluster.from_dict)):
        if name in fields:
            fields[name] = load(fields[name])
    if isinstance(pins := fields.get("pins"), dict):
        fields["pins"] = [(name, _frozen(values)) for name, values in pins.items()]
    try:
        return msgspec.convert(fields, TrainingPlan)
    except msgspec.ValidationError as error:
        raise InputError(f"not a whole training plan: {error}") from None


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
