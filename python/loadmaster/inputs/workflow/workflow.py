"""A workflow, resolved to the figures that the serving planner reads."""

import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from loadmaster.inputs.workflow import resolved
from loadmaster.inputs.workflow.fields import stated
from loadmaster.inputs.workflow.stages import FixedStage, GpuOffer, Stage
from loadmaster.records.errors import InputError
from loadmaster.records.record import json_values
from loadmaster.records.text import Printable


class Workflow(Printable, frozen=True, kw_only=True):
    """A chain of stages that makes one output."""

    name: str
    playback_s: float | None
    frames: int | None
    first_chunk_frames: int | None
    overlap: bool
    naive_extra_weight: int
    gpus: tuple[GpuOffer, ...]
    stages: tuple[Stage | FixedStage, ...]

    @classmethod
    def load(cls, source: "WorkflowLike", /, **settings: object) -> "Workflow":
        """A workflow from a mapping."""
        if isinstance(source, Workflow):
            return source
        if isinstance(source, Mapping):
            return cls.from_dict(source)
        raise InputError("a workflow must be a mapping")

    @classmethod
    def from_dict(cls, mapping: Mapping[str, object]) -> "Workflow":
        """A workflow from its resolved form."""
        return cls(**resolved.read_resolved(stated(mapping, ("format", *resolved.KEYS, "workflow", "variant"), "it")))

    def to_dict(self) -> dict[str, Any]:
        """Every figure written out."""
        values = json_values(self)
        return {"format": "loadmaster.workflow/1", **values, "gpus": {gpu.pop("name"): gpu for gpu in values["gpus"]}}


WorkflowLike: TypeAlias = Workflow | Mapping[str, object] | str | os.PathLike[str]
