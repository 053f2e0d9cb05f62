"""Runs a pipeline's schedule: on times that the user gives, or on those of a layout's estimate."""

from typing import Any

import msgspec
import numpy as np

from loadmaster import _core, limits
from loadmaster.errors import InputError
from loadmaster.training.job import Job
from loadmaster.training.layout import Layout, Schedule, as_rows, parse_field
from loadmaster.training.pipeline import parse_shape
from loadmaster.training.timeline import PASS, PipelineTimeline
from loadmaster.units import parse_count, parse_number, shown

_LONGEST_S = 1e100


def simulate_pipeline(
    forward_s: object,
    backward_s: object = None,
    *,
    micro_batches: int,
    schedule: Schedule | None = None,
    delay_s: float = 0.0,
) -> PipelineTimeline:
    """Every pass of one step, for stages of any times.

    Args:
        forward_s: One micro-batch's time in each slot, as `[chunk][stage]`. A flat list is one chunk.
        backward_s: The same for the backward pass. By default it is twice the forward pass.
        micro_batches: How many there are in the step.
        schedule: "1f1b" or "gpipe" with one chunk, and "interleaved" with several.
        delay_s: How long a message between stages is on its way.
    """
    forward = _times(forward_s, "forward_s")
    backward = (
        [[2 * time for time in row] for row in forward] if backward_s is None else _times(backward_s, "backward_s")
    )
    if np.shape(forward) != np.shape(backward):
        raise InputError(f"backward_s must have the shape of forward_s, {np.shape(forward)}, not {np.shape(backward)}")
    if not np.any(forward) and not np.any(backward):
        raise InputError("forward_s and backward_s are all zero, so there is no step")
    chunks = len(forward)
    order = ("interleaved" if chunks > 1 else "1f1b") if schedule is None else parse_field("schedule", schedule)
    if (order == "interleaved") != (chunks > 1):
        raise InputError(f"schedule is {order} with {chunks} rows of times: only interleaved has a row for each chunk")
    pipeline = {
        "forward_s": forward,
        "backward_s": backward,
        "micro_batches": parse_count(micro_batches, "micro_batches", most=limits.GLOBAL_BATCH),
        "schedule": order,
        "delay_s": parse_number(delay_s, "delay_s", least=0, most=_LONGEST_S),
    }
    return _timeline(_core.simulate_pipeline(msgspec.json.encode(pipeline)), 0.0)


def timeline_of(job: Job, layout: Layout) -> PipelineTimeline:
    """The step whose time the layout's estimate gives."""
    return _timeline(*_core.simulate_training(job.for_core()[0], job.request(layout)))


def _times(value: object, what: str) -> list[list[float]]:
    rows = as_rows(value)
    if not rows[0] or any(len(row) != len(rows[0]) for row in rows):
        raise InputError(f"{what} must be a time for each stage, or equal rows of them, not {shown(value)}")
    parse_shape(len(rows[0]), len(rows))
    return [[parse_number(time, f"a time in {what}", least=0, most=_LONGEST_S) for time in row] for row in rows]


def _timeline(simulated: tuple[float, list[int], Any, Any], closing_s: float) -> PipelineTimeline:
    end_s, in_flight, numbers, times = simulated
    passes = np.empty(len(times) // 2, PASS)
    for name, column in zip(PASS.names or (), [*numbers.reshape(-1, 4).T, *times.reshape(-1, 2).T], strict=True):
        passes[name] = column
    return PipelineTimeline(
        step_s=end_s + closing_s,
        closing_s=closing_s,
        in_flight=tuple(in_flight),
        passes=passes.reshape(len(in_flight), -1),
    )
