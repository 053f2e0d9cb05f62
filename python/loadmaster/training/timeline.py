"""One step of a pipeline, pass by pass."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadmaster import limits
from loadmaster.errors import InputError
from loadmaster.results.text import Printable, table
from loadmaster.units import format_duration

PASS = np.dtype(
    [("stage", "i4"), ("chunk", "i4"), ("micro_batch", "i4"), ("forward", "?"), ("start_s", "f8"), ("end_s", "f8")]
)
_COLUMNS = 80
_MOST_STAGE_ROWS = 32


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
        stages = range(len(self.passes))
        shown = stages if len(stages) <= _MOST_STAGE_ROWS else [*stages[:: len(stages) // 16][:-1], stages[-1]]
        busy = self.busy_s / self.step_s
        rows = [[str(at), self._chart(at), f"{busy[at]:.1%}", f"{self.in_flight[at]:,}"] for at in shown]
        heading = f"A step takes {format_duration(self.step_s)}, with a bubble of {self.bubble_s / self.step_s:.1%}."
        legend = "F forward, B backward, # both, . idle" + (", = traffic and optimizer" if self.closing_s else "")
        return f"{heading}\n{table([['stage', legend, 'busy', 'in flight'], *rows], left=[1])}"

    def _chart(self, stage: int) -> str:
        """Each character is what the stage mostly does in that part of the step."""
        passes, edges = self.passes[stage], np.linspace(0, self.step_s, _COLUMNS + 1)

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
        if len(passes) > _COLUMNS:  # Passes are narrower than a character, so only a long run of one kind is shown.
            marks[2:] = [backward < 1e-9, forward < 1e-9]
        return "".join(np.select(marks, ["=", ".", "F", "B"], "#"))
