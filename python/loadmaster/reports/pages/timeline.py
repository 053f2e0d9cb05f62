"""A pipeline's step, drawn pass by pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadmaster.errors import InputError
from loadmaster.reports.drawing.axes import GRID, Axis, frame, linear, stretched
from loadmaster.reports.drawing.bars import legend
from loadmaster.reports.drawing.markup import Content, Html, tag
from loadmaster.reports.drawing.page import note, partial, section, spaced
from loadmaster.training.plan import TrainingPlan
from loadmaster.training.timeline import PipelineTimeline
from loadmaster.units import format_duration

_MOST_LANES = 16
_MOST_PASSES = 96
"""On one lane. More would blur on a phone."""
_LEAST_GAP = 1 / 400
# Each kind's share of a lane's height, so that they differ without their colours.
_HEIGHTS = {"forward": 0.42, "backward": 0.8, "busy": 0.8, "closing": 0.2}
_MEANINGS = {
    "forward": "forward pass",
    "backward": "backward pass",
    "busy": "passes",
    "closing": "gradient traffic and optimizer",
}

Spans = tuple[NDArray[Any], NDArray[Any]]


def timeline(plan: TrainingPlan) -> Html:
    """The best layout's step. A saved plan has no passes, so they are simulated again."""
    heading = "The pipeline during one step"
    try:
        step = plan.timeline()
    except InputError as error:
        return section(heading, f"It cannot be drawn: {error}.")
    stages = spaced(range(len(step.passes)), _MOST_LANES)
    lanes = [step.passes[stage] for stage in stages]
    closing = np.array([step.step_s - step.closing_s]), np.array([step.step_s])
    is_crowded = len(lanes[0]) > _MOST_PASSES
    whole = [
        ({"busy": _merged(lane, step.step_s)} if is_crowded else _by_direction(lane)) | {"closing": closing}
        for lane in lanes
    ]
    content: list[Content] = [_in_words(step), _drawn(stages, whole, linear("Seconds", 0, step.step_s))]
    if is_crowded:
        content.append(note("Waits that are too short to see are left out."))
        content += ["The middle of the step, pass by pass:", _middle(stages, lanes, step.step_s)]
    content.append(partial(len(stages), len(step.passes), "stages"))
    if abs(step.step_s / plan.best.step_s - 1) > 0.01:
        content.append(note(f"This simulation takes {format_duration(step.step_s)}, which is not the plan's time."))
    return section(heading, *content)


def _in_words(step: PipelineTimeline) -> str:
    if len(step.passes) == 1:
        return "There is one stage, so no GPU waits for another stage."
    return (
        "Each stage holds some of the layers, and hands its micro-batches on to the next. Blank is waiting: "
        f"the busiest stage waits for {step.bubble_s / step.step_s:.1%} of the step."
    )


def _by_direction(lane: NDArray[np.void]) -> dict[str, Spans]:
    kinds = {"forward": lane[lane["forward"]], "backward": lane[~lane["forward"]]}
    return {kind: (passes["start_s"], passes["end_s"]) for kind, passes in kinds.items()}


def _merged(lane: NDArray[np.void], step_s: float) -> Spans:
    """Runs of work, without the waits that are too short to see."""
    waits = np.flatnonzero(lane["start_s"][1:] - lane["end_s"][:-1] > step_s * _LEAST_GAP)
    return lane["start_s"][np.r_[0, waits + 1]], lane["end_s"][np.r_[waits, -1]]


def _middle(stages: Sequence[int], lanes: Sequence[NDArray[np.void]], step_s: float) -> Content:
    """Long enough for half of the most passes that a lane can show."""
    start_s = step_s / 2 * (1 - _MOST_PASSES / 2 / len(lanes[0]))
    end_s = step_s - start_s
    within = [lane[(lane["end_s"] > start_s) & (lane["start_s"] < end_s)] for lane in lanes]
    return _drawn(stages, [*map(_by_direction, within)], linear("Seconds", start_s, end_s))


def _drawn(stages: Sequence[int], lanes: Sequence[dict[str, Spans]], x: Axis) -> Content:
    count = len(lanes)
    y = Axis("Stage", 0, count, [(count - lane - 0.5, str(stage)) for lane, stage in enumerate(stages)])
    paths = []
    for kind in lanes[0]:
        height = round(GRID * _HEIGHTS[kind] / count)
        boxes = (
            f"M{GRID * x.at(max(start, x.low)):.1f} {GRID * (index + 0.9) / count:.0f}v-{height}"
            f"H{GRID * x.at(min(end, x.high)):.1f}v{height}z"
            for index, lane in enumerate(lanes)
            for start, end in zip(*lane[kind], strict=True)
        )
        paths.append(tag("path", d="".join(boxes), class_=f"{kind} apart"))
    height_rem = max(count * (1.9 if count <= 8 else 1.2), 3)
    plot = frame(x, y, stretched(paths), "When each stage works", height_rem=height_rem, rules=False)
    return [legend((kind, _MEANINGS[kind]) for kind in lanes[0]), plot]
