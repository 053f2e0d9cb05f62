"""The memory of a pipeline's stages."""

from collections.abc import Sequence
from itertools import groupby

from loadmaster.record import Record
from loadmaster.results.text import table
from loadmaster.training.layout import Layout
from loadmaster.units import GIB

_MOST_STAGE_ROWS = 8


class StageMemory(Record, frozen=True, kw_only=True):
    """The memory of one GPU of a pipeline stage, at its peak."""

    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    """Kept for the micro-batches in flight."""
    logits_bytes: int
    workspace_bytes: int
    """Gathered weights, gradients on their way, and the layer whose backward pass is running."""
    reserve_bytes: int
    """The CUDA context, communication buffers and fragmentation."""
    total_bytes: int
    host_bytes: int = 0
    """What this GPU offloads to its host's memory. It is no part of the total."""


def memory_table(layout: Layout, memory: Sequence[StageMemory], gpus: Sequence[str] = ()) -> str:
    """A row for each run of equal stages, on these `gpus`. Of a long pipeline, only the ends and the fullest."""
    layers = [sum(column) for column in zip(*(layout.layer_counts or ()), strict=True)]
    offloads = any(stage.host_bytes for stage in memory)
    terms = [name for name in StageMemory.__struct_fields__ if offloads or name != "host_bytes"]
    cells = [
        [str(count), *(f"{getattr(stage, name) / GIB:.1f}" for name in terms)]
        for count, stage in zip(layers, memory, strict=True)
    ]
    cells = [[*gpus[stage : stage + 1], *row] for stage, row in enumerate(cells)]
    runs = [list(stages) for _, stages in groupby(range(len(cells)), key=cells.__getitem__)]
    fullest = max(runs, key=lambda stages: memory[stages[0]].total_bytes)
    shown = runs if len(runs) <= _MOST_STAGE_ROWS else [*runs[:2], fullest, *runs[-2:]]
    header = [
        "stage",
        *["GPU"] * bool(gpus),
        "layers",
        *(name.removesuffix("_bytes") for name in terms),
    ]
    rows: list[list[str]] = []
    for run in runs:
        if run in shown:
            rows.append([f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]), *cells[run[0]]])
        elif rows[-1][0] != "...":
            rows.append(["...", *[""] * len(cells[0])])
    return table([header, *rows], indent=10)
