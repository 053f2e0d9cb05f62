"""One step of a pipeline, pass by pass: on times that the user gives, or on those of a layout's estimate."""

from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from loadmaster import _core, limits
from loadmaster.errors import InputError
from loadmaster.options import Option, checked, count, number
from loadmaster.results.document import Block, Lanes, Note, Table, left_out, section, spaced
from loadmaster.results.text import Printable, paragraphs, terminal_width
from loadmaster.training.job import Job
from loadmaster.training.layout import SCHEDULE, V_SCHEDULES, Layout, Schedule, read_matrix
from loadmaster.units import format_duration, parse_number

PASS = np.dtype(
    [("stage", "i4"), ("chunk", "i4"), ("micro_batch", "i4"), ("forward", "?"), ("start_s", "f8"), ("end_s", "f8")]
)
_BESIDE_THE_CHART = len("stage    100.0%  in flight")
_MOST_STAGE_ROWS, _MOST_LANES = 18, 16
_MOST_PASSES = 96
"""On one lane. More would blur on a phone."""
_LEAST_GAP = 1 / 400
# Each has its own share of a lane's height, so that they differ without their colours.
_KINDS = {
    "forward": ("forward pass", 0.42),
    "backward": ("backward pass", 0.8),
    "busy": ("passes", 0.8),
    "closing": ("gradient traffic and optimizer", 0.2),
}

Spans = tuple[NDArray[Any], NDArray[Any]]


class PipelineTimeline(Printable, frozen=True, kw_only=True, eq=False):
    """When each stage runs each forward and backward pass."""

    step_s: float
    closing_s: float
    """The end of the step, after the last pass: data-parallel traffic and the optimizer."""
    in_flight: tuple[int, ...]
    """For each stage, the most forward passes (of one chunk each) whose activations it holds at once."""
    passes: NDArray[np.void]
    """A row for each stage, in its order of work: `stage`, `chunk`, `micro_batch`, `forward`, `start_s`, `end_s`."""

    def __post_init__(self) -> None:
        self.passes.flags.writeable = False

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PipelineTimeline):
            return NotImplemented
        ours, theirs = ((each.step_s, each.closing_s, each.in_flight, each.passes.tobytes()) for each in (self, other))
        return ours == theirs

    def __ne__(self, other: object) -> bool:  # msgspec's own compares identities.
        return not self == other

    def __hash__(self) -> int:
        return hash((self.step_s, self.in_flight))

    @property
    def busy_s(self) -> NDArray[np.float64]:
        """For each stage, the time of its passes."""
        busy: NDArray[np.float64] = (self.passes["end_s"] - self.passes["start_s"]).sum(axis=1)
        return busy

    @property
    def bubble_s(self) -> float:
        """How long the busiest stage waits for the others."""
        return max(self.step_s - self.closing_s - float(self.busy_s.max()), 0.0)

    def to_trace(self) -> dict[str, Any]:
        """The Trace Event Format as plain JSON values, which Perfetto and chrome://tracing open."""
        if self.passes.size > limits.TRACED_PASSES:
            raise InputError(
                f"a trace has at most {limits.TRACED_PASSES:,} passes, and this step has {self.passes.size:,}: "
                "simulate fewer micro-batches"
            )
        events = [
            {
                "name": f"{'F' if forward else 'B'}{micro_batch}",
                "cat": "forward" if forward else "backward",
                "ph": "X",
                "pid": 0,
                "tid": stage,
                "ts": start_s * 1e6,
                "dur": (end_s - start_s) * 1e6,
                "args": {"chunk": chunk},
            }
            for stage, chunk, micro_batch, forward, start_s, end_s in self.passes.ravel().tolist()
        ]
        return {"traceEvents": events}

    def __repr__(self) -> str:
        return f"<PipelineTimeline {self.passes.size:,} passes on {len(self.passes)} stages, {self.step_s:.3g} s>"

    def __str__(self) -> str:
        shown, columns = spaced(range(len(self.passes)), _MOST_STAGE_ROWS), terminal_width() - _BESIDE_THE_CHART
        busy = self.busy_s / self.step_s
        rows = [[str(at), self._chart(at, columns), f"{busy[at]:.1%}", f"{self.in_flight[at]:,}"] for at in shown]
        heading = f"A step takes {format_duration(self.step_s)}, with a bubble of {self.bubble_s / self.step_s:.1%}."
        legend = "F forward, B backward, # both, . idle" + (", = traffic and optimizer" if self.closing_s else "")
        return paragraphs(section("", heading, legend, Table(["stage", "time", "busy", "in flight"], rows, left=[1])))

    def _chart(self, stage: int, columns: int) -> str:
        """Each character is what the stage mostly does in that part of the step."""
        passes, edges = self.passes[stage], np.linspace(0, self.step_s, columns + 1)

        def share(forward: bool) -> NDArray[np.float64]:
            own = passes[passes["forward"] == forward]
            done = np.cumsum(own["end_s"] - own["start_s"])
            times = np.column_stack([own["start_s"], own["end_s"]]).ravel()
            totals = np.column_stack([np.r_[0, done[:-1]], done]).ravel()
            part: NDArray[np.float64] = np.diff(np.interp(edges, times, totals)) / edges[1]
            return part

        forward, backward = share(True), share(False)
        is_idle, is_closing = forward + backward < 0.5, edges[:-1] + edges[1] / 2 > self.step_s - self.closing_s
        marks = [is_closing, is_idle, forward > 3 * backward, backward > 3 * forward]
        if len(passes) > columns:  # Passes are narrower than a character, so only a long run of one kind is shown.
            marks[2:] = [backward < 1e-9, forward < 1e-9]
        return "".join(np.select(marks, ["=", ".", "F", "B"], "#"))

    def _drawn(self) -> list[Block | str | None]:
        """For a page."""
        step_s, (stages, passes) = self.step_s, self.passes.shape
        lanes = {str(stage): self.passes[stage] for stage in spaced(range(stages), _MOST_LANES)}
        closing = np.array([step_s - self.closing_s]), np.array([step_s])
        whole = {
            stage: ({"busy": _merged(lane, step_s)} if passes > _MOST_PASSES else _by_direction(lane))
            | {"closing": closing}
            for stage, lane in lanes.items()
        }
        blocks: list[Block | str | None] = [
            "Each stage holds some of the layers, and hands its micro-batches on to the next. Blank is waiting: "
            f"the busiest stage waits for {self.bubble_s / step_s:.1%} of the step."
            if stages > 1
            else "There is one stage, so no GPU waits for another stage.",
            Lanes("Stage", whole, _KINDS, (0, step_s)),
        ]
        if passes > _MOST_PASSES:
            # Long enough for half of the most passes that a lane can show.
            start_s = step_s / 2 * (1 - _MOST_PASSES / 2 / passes)
            end_s = step_s - start_s
            middle = {
                stage: _by_direction(lane[(lane["end_s"] > start_s) & (lane["start_s"] < end_s)])
                for stage, lane in lanes.items()
            }
            blocks += [
                Note("Waits that are too short to see are left out."),
                "The middle of the step, pass by pass:",
                Lanes("Stage", middle, _KINDS, (start_s, end_s)),
            ]
        return [*blocks, left_out(len(lanes), stages, "stages")]


def _by_direction(lane: NDArray[np.void]) -> dict[str, Spans]:
    kinds = {"forward": lane[lane["forward"]], "backward": lane[~lane["forward"]]}
    return {kind: (passes["start_s"], passes["end_s"]) for kind, passes in kinds.items()}


def _merged(lane: NDArray[np.void], step_s: float) -> Spans:
    """Runs of work, without the waits that are too short to see."""
    waits = np.flatnonzero(lane["start_s"][1:] - lane["end_s"][:-1] > step_s * _LEAST_GAP)
    return lane["start_s"][np.r_[0, waits + 1]], lane["end_s"][np.r_[waits, -1]]


_LONGEST_S = 1e100
_read_times = partial(read_matrix, read=partial(parse_number, least=0, most=_LONGEST_S))


@checked()
def simulate_pipeline(
    forward_s: Annotated[Any, Option("a micro-batch's time in each virtual stage: `[chunk][stage]`", read=_read_times)],
    backward_s: Annotated[
        Any, Option("the same for the backward pass; by default twice that", read=_read_times)
    ] = None,
    *,
    micro_batches: Annotated[int, count("how many there are in the step", most=limits.GLOBAL_BATCH)],
    schedule: Annotated[Schedule | None, SCHEDULE] = None,
    delay_s: Annotated[float, number("how long a message between stages takes", "S", least=0, most=_LONGEST_S)] = 0.0,
) -> PipelineTimeline:
    """Every pass of one step, for stages of any times. With several chunks the schedule is `interleaved`.

    `zbv` and `dualpipev` take two, and halve each backward pass.
    """
    forward = np.array(forward_s)
    backward = 2 * forward if backward_s is None else np.array(backward_s)
    if forward.shape != backward.shape:
        raise InputError(f"backward_s must have the shape of forward_s, {forward.shape}, not {backward.shape}")
    if not forward.any() and not backward.any():
        raise InputError("forward_s and backward_s are all zero, so there is no step")
    chunks = len(forward)
    if schedule in V_SCHEDULES and (chunks != 2 or forward.shape[1] == 1):
        raise InputError(f"schedule {schedule} takes two rows of times for two stages or more, not {forward.shape}")
    if schedule not in (None, *V_SCHEDULES) and (schedule == "interleaved") != (chunks > 1):
        raise InputError(f"schedule is {schedule} with {chunks} rows of times: only interleaved has a row a chunk")
    pipeline = {
        "forward_s": forward_s,
        "backward_s": backward.tolist(),
        "micro_batches": micro_batches,
        "schedule": schedule or ("interleaved" if chunks > 1 else "1f1b"),
        "delay_s": delay_s,
    }
    return _timeline(_core.simulate_pipeline(msgspec.json.encode(pipeline)), 0.0)


def timeline_of(job: Job, layout: Layout) -> PipelineTimeline:
    """The step whose time the layout's estimate gives."""
    return _timeline(*_core.simulate_training(job.for_core()[0], job.request(layout)))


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
