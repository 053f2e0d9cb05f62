"""A workflow, resolved to the figures that the serving planner reads."""

import functools
import os
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from loadmaster.errors import InputError, naming
from loadmaster.files import file_label, read_document
from loadmaster.files.writing import write_json
from loadmaster.record import json_values
from loadmaster.results.text import Printable, table
from loadmaster.results.wording import counted
from loadmaster.serving.workflow import resolved, sources
from loadmaster.serving.workflow.fields import stated
from loadmaster.serving.workflow.formulas import plain
from loadmaster.serving.workflow.resolving import resolve
from loadmaster.serving.workflow.settings import parameter_values, with_settings
from loadmaster.serving.workflow.spec import Description
from loadmaster.serving.workflow.stages import FixedStage, GpuOffer, Stage
from loadmaster.units import format_duration, shown

# `workflow` and `variant` are labels that say where a resolved workflow came from.
_RESOLVED_KEYS = ("format", *resolved.KEYS, "description", "workflow", "variant")
_WIDTH = 100


class Workflow(Printable, frozen=True, kw_only=True):
    """A chain of stages that makes one output, under one value for each parameter and one choice for each variant."""

    name: str
    playback_s: float | None
    """How long the output plays for. None for a batch pipeline."""
    frames: int | None
    first_chunk_frames: int | None
    overlap: bool
    """Whether a stage works on the first output of the one before it while that one goes on."""
    naive_extra_weight: int
    """The naive weights of the stages that are fused away."""
    gpus: tuple[GpuOffer, ...]
    stages: tuple[Stage | FixedStage, ...]
    _description: Description | None = msgspec.field(default=None, name="description")
    """What `changed` resolves again. None if the workflow was given in the resolved form."""

    def __hash__(self) -> int:
        return hash((self.name, self.gpus, self.stages))

    def __repr__(self) -> str:
        return f"<Workflow {self.name!r}: {', '.join(stage.name for stage in self.stages)}>"

    def __str__(self) -> str:
        facts = [counted(len(self.stages), "overlapping stage" if self.overlap else "stage")]
        facts += [f"{format_duration(self.playback_s)} of playback"] if self.playback_s else []
        facts += [f"{self.frames:,} frames"] if self.frames else []
        stages = table([("stage", "units", "replicas", "runs on"), *map(_row, self.stages)], left=(0, 3), indent=2)
        lines, settings, variants = [f"{self.name}: {', '.join(facts)}", stages], self.settings, self.variants
        if parameters := [f"{name}={value:.12g}" for name, value in settings.items() if name not in variants]:
            lines += textwrap.wrap(f"parameters: {', '.join(parameters)}", _WIDTH, subsequent_indent="  ")
        for name, choices in variants.items():
            others = ", ".join(choice for choice in choices if choice != settings[name])
            lines.append(f"{name}={settings[name]}" + (f" (or {others})" if others else ""))
        return "\n".join(lines)

    @property
    def settings(self) -> dict[str, float | str]:
        """Each parameter's value and each variant's choice."""
        if self._description is None:
            return {}
        values = parameter_values(self._description)
        return {**{name: plain(value) for name, value in values.items()}, **self._description.chosen}

    @property
    def variants(self) -> dict[str, tuple[str, ...]]:
        """The choices of each variant. The price lists, if there are any, are those of `pricing`."""
        return self._description.choices if self._description else {}

    @classmethod
    def builtin_names(cls) -> tuple[str, ...]:
        """The names of the built-in workflows."""
        return sources.builtin_names()

    @classmethod
    def load(cls, source: "WorkflowLike", /, **settings: object) -> "Workflow":
        """A workflow from a built-in name, the path of a YAML or JSON file, or a mapping, with `settings` changed."""
        if isinstance(source, Workflow):
            workflow = source
        elif isinstance(source, Mapping):
            workflow = cls.from_dict(source)
        elif isinstance(found := sources.locate(source, Path()), str):
            workflow = _builtin(found)
        else:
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
            return _from_description(with_settings(self._description, settings))

    def to_dict(self) -> dict[str, Any]:
        """Every figure written out, with all that `changed` needs, so that it depends on no other file."""
        values = json_values(self)
        values["gpus"] = {gpu.pop("name"): gpu for gpu in values["gpus"]}
        return {"format": f"loadmaster.workflow/{sources.FORMAT_VERSION}", **values}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `to_dict` as JSON, which `load` reads back."""
        write_json(path, self.to_dict())


WorkflowLike: TypeAlias = Workflow | Mapping[str, object] | str | os.PathLike[str]


def listed_prices(workflow: Workflow) -> dict[str, float]:
    """The price of each GPU in the chosen price list. One with a single price is in no list."""
    description = workflow._description
    if description is None or description.pricing is None:
        return {}
    prices = {name: offer["price_per_hour"] for name, offer in description.gpus.items()}
    return {name: price[description.pricing] for name, price in prices.items() if isinstance(price, dict)}


def searchable_variants(workflow: Workflow) -> tuple[str, ...]:
    """Those that are marked as leaving the output the same, and whose choices differ."""
    return tuple(
        name
        for name, variant in (workflow._description.variants if workflow._description else {}).items()
        if variant.searchable and any(one != variant.choices[variant.default] for one in variant.choices.values())
    )


@functools.cache
def _builtin(name: str) -> Workflow:
    return _from_description(sources.builtin_description(name))


def _from_description(description: Description) -> Workflow:
    return Workflow(**resolved.read_resolved(resolve(description)), _description=description)


def _from_document(document: object, path: Path | None) -> Workflow:
    if not isinstance(document, Mapping) or not resolved.is_resolved(document):
        return _from_description(sources.read_description(document, path))
    sources.check_version(document)
    entries = stated(document, _RESOLVED_KEYS, "the workflow")
    description = sources.read_saved_description(entries["description"]) if "description" in entries else None
    return Workflow(**resolved.read_resolved(entries), _description=description)


def _row(stage: Stage | FixedStage) -> tuple[str, str, str, str]:
    if isinstance(stage, FixedStage):
        return stage.name, "", "", f"no GPU: {format_duration(stage.time_s)}"
    return (
        stage.name,
        " + ".join(f"{units:,}" for units in stage.units),
        f"up to {stage.max_replicas:,}" if stage.split else "1",
        ", ".join(dict.fromkeys(config.gpu for config in stage.configs)),
    )
