"""A chain of model stages that makes one output, with each stage's measured latency on each type of GPU.

A file is read (`parse`) into a `Description` (`spec`), whose formulas and variants are worked out (`resolve`) into the
resolved form. That is read, like a saved one, into a `Workflow` and its parts (`stages`).
"""

import functools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeAlias

import msgspec
from msgspec.structs import replace

from loadmaster.errors import InputError, naming
from loadmaster.files import file_label, read_document
from loadmaster.files.records import Stored, convert, without_format
from loadmaster.options import Option, count
from loadmaster.results.document import Bullets, Table, section
from loadmaster.results.text import Printable, paragraphs
from loadmaster.results.wording import counted
from loadmaster.serving.workflow import parse
from loadmaster.serving.workflow import stages as parts
from loadmaster.serving.workflow.formulas import plain
from loadmaster.serving.workflow.resolve import resolve
from loadmaster.serving.workflow.spec import Description, Overlap, WorkflowName, parse_gpus
from loadmaster.serving.workflow.stages import MAX_UNITS, FixedStage, GpuOffer, Stage, amount, parse_time
from loadmaster.units import format_duration, shown

_LABELS = ("workflow", "variant")  # Keys that only say where a resolved workflow came from.


_DESCRIPTION = Option("what `changed` resolves again, if it has settings", "MAPPING", parse.read_saved_description)


class Workflow(Stored, Printable, frozen=True, kw_only=True):
    """A chain of stages that makes one output, under one value for each parameter and one choice for each variant."""

    _KIND: ClassVar[str] = "workflow"

    name: WorkflowName = "workflow"
    playback_s: Annotated[float | None, amount("how long the output plays for, if it does", parse_time)] = None
    frames: Annotated[int | None, count("the frames in the output", least=2, most=MAX_UNITS)] = None
    first_chunk_frames: Annotated[int | None, count("those in its first piece; by default 1", most=MAX_UNITS)] = None
    overlap: Overlap = False
    naive_extra_weight: Annotated[int, parts.EXTRA_WEIGHT] = 0
    gpus: Annotated[tuple[GpuOffer, ...], parts.GPUS] = ()
    stages: Annotated[tuple[Stage | FixedStage, ...], parts.STAGES]
    _description: Annotated[Description | None, _DESCRIPTION] = msgspec.field(default=None, name="description")

    def __hash__(self) -> int:
        return hash((self.name, self.gpus, self.stages))

    def __repr__(self) -> str:
        return f"<Workflow {self.name!r}: {', '.join(stage.name for stage in self.stages)}>"

    def __str__(self) -> str:
        facts = [counted(len(self.stages), "overlapping stage" if self.overlap else "stage")]
        facts += [f"{format_duration(self.playback_s)} of playback"] if self.playback_s else []
        facts += [f"{self.frames:,} frames"] if self.frames else []
        stages = section("", Table(("stage", "units", "replicas", "runs on"), [*map(_row, self.stages)], left=(0, 3)))
        lines, settings, variants = list[str](), self.settings, self.variants
        if parameters := [f"{name}={value:.12g}" for name, value in settings.items() if name not in variants]:
            lines.append(f"parameters: {', '.join(parameters)}")
        for name, choices in variants.items():
            others = ", ".join(choice for choice in choices if choice != settings[name])
            lines.append(f"{name}={settings[name]}" + (f" (or {others})" if others else ""))
        return paragraphs(section("", f"{self.name}: {', '.join(facts)}", stages, Bullets(lines)))

    @property
    def settings(self) -> dict[str, float | str]:
        """Each parameter's value and each variant's choice."""
        if self._description is None:
            return {}
        values = self._description.values()
        return {**{name: plain(value) for name, value in values.items()}, **self._description.chosen}

    @property
    def variants(self) -> dict[str, tuple[str, ...]]:
        """The choices of each variant. The price lists, if there are any, are those of `pricing`."""
        return self._description.choices if self._description else {}

    @classmethod
    def builtin_names(cls) -> tuple[str, ...]:
        """The names of the built-in workflows."""
        return parse.builtin_names()

    @classmethod
    def load(cls, source: "WorkflowLike", /, **settings: object) -> "Workflow":
        """A workflow from a built-in name, the path of a YAML or JSON file, or a mapping, with `settings` changed."""
        if isinstance(source, Workflow | Mapping):
            return super().load(source).changed(**settings)
        if isinstance(found := parse.locate(source, Path()), str):
            return _builtin(found).changed(**settings)
        document = read_document(found)
        with naming(file_label(found)):
            workflow = _from_document(document, found)
        return workflow.changed(**settings)

    @classmethod
    def from_dict(cls, mapping: Mapping[str, object], /) -> "Workflow":
        """A workflow from the contents of a workflow file, from the resolved form, or from what `to_dict` gave."""
        return _from_document(mapping, None)

    def changed(self, /, **settings: object) -> "Workflow":
        """The workflow with other values for some parameters, or other choices for some variants."""
        if not settings:
            return self
        with naming(f"workflow {self.name!r}"):
            if self._description is None:
                raise InputError(f"it is in the resolved form, so it has no setting {shown(next(iter(settings)))}")
            return _from_description(self._description.changed(settings))

    def _with_gpus(self, written: Iterable[object]) -> "Workflow":
        """With further GPUs of the catalogue, if a stage is estimated from its model and so can run on any."""
        if (own := self._description) is None:
            return self
        profiled = {row.stage for row in own.profiles}
        if not any(step.model and step.name not in profiled for step in own.stages):
            return self
        unlisted = (str(name) for name in written if not parts.same_gpus(str(name), own.gpus))
        added = parse_gpus(dict.fromkeys(filter(None, map(parts.catalogued, unlisted))), "gpus")
        return _from_description(replace(own, gpus=own.gpus | added)) if added else self

    def to_dict(self) -> dict[str, Any]:
        """The resolved form, with all that `changed` needs, so that it depends on no other file."""
        values = super().to_dict()
        return values | {"gpus": {gpu.pop("name"): gpu for gpu in values["gpus"]}}


WorkflowLike: TypeAlias = Workflow | Mapping[str, object] | str | os.PathLike[str]


@functools.cache
def _builtin(name: str) -> Workflow:
    return _from_description(parse.builtin_description(name))


def _from_document(document: object, path: Path | None) -> Workflow:
    if not parse.is_resolved(document):
        return _from_description(parse.read_description(document, path))
    entries = without_format(document, "workflow")
    return _from_resolved({key: value for key, value in entries.items() if key not in _LABELS})


def _from_description(description: Description) -> Workflow:
    return replace(_from_resolved(resolve(description)), _description=description)


def _from_resolved(entries: Mapping[str, object]) -> Workflow:
    """Every workflow passes through here, for the checks and the defaults that compare its parts."""
    workflow = convert(entries, Workflow, "the workflow")
    frames, first = workflow.frames, workflow.first_chunk_frames
    if first and not frames:
        raise InputError("first_chunk_frames needs frames: give both, or neither")
    if first and frames and first >= frames:
        raise InputError(f"first_chunk_frames is {first:,}, but must be less than frames, which is {frames:,}")
    gpus, stages = parts.completed(workflow.gpus, workflow.stages)
    return replace(workflow, first_chunk_frames=frames and (first or 1), gpus=gpus, stages=stages)


def _row(stage: Stage | FixedStage) -> tuple[str, str, str, str]:
    if isinstance(stage, FixedStage):
        return stage.name, "", "", f"no GPU: {format_duration(stage.time_s)}"
    return (
        stage.name,
        " + ".join(f"{units:,}" for units in stage.units),
        f"up to {stage.max_replicas:,}" if stage.split else "1",
        ", ".join(dict.fromkeys(config.gpu for config in stage.configs)),
    )
