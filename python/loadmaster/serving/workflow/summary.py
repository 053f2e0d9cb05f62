"""The stages and settings of a workflow, as lines of text."""

import textwrap
from collections.abc import Mapping, Sequence

from loadmaster.results.text import table
from loadmaster.serving.workflow.stages import FixedStage, Stage
from loadmaster.units import format_duration

_WIDTH = 100


def summary_lines(
    stages: Sequence[Stage | FixedStage], settings: Mapping[str, float | str], variants: Mapping[str, Sequence[str]]
) -> list[str]:
    lines = [table([("stage", "units", "replicas", "runs on"), *map(_row, stages)], left=(0, 3), indent=2)]
    if parameters := [f"{name}={value:.12g}" for name, value in settings.items() if name not in variants]:
        lines += textwrap.wrap(f"parameters: {', '.join(parameters)}", _WIDTH, subsequent_indent="  ")
    for name, choices in variants.items():
        others = ", ".join(choice for choice in choices if choice != settings[name])
        lines.append(f"{name}={settings[name]}" + (f" (or {others})" if others else ""))
    return lines


def _row(stage: Stage | FixedStage) -> tuple[str, str, str, str]:
    if isinstance(stage, FixedStage):
        return stage.name, "", "", f"no GPU: {format_duration(stage.time_s)}"
    return (
        stage.name,
        " + ".join(f"{units:,}" for units in stage.units),
        f"up to {stage.max_replicas:,}" if stage.split else "1",
        ", ".join(dict.fromkeys(config.gpu for config in stage.configs)),
    )
