"""The memory of a pipeline's stages."""

from collections.abc import Sequence
from itertools import groupby

from loadmaster.record import Record
from loadmaster.results.document import Folded, Note, Section, Stack, Stacks, Table, left_out, section, spaced
from loadmaster.training.layout import Layout
from loadmaster.units import GIB, format_bytes

_MOST_STAGE_ROWS, _MOST_STAGE_BARS = 8, 16
_PARTS = ("weights", "gradients", "optimizer", "activations", "logits", "workspace", "reserve")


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


def memory_section(
    heading: str, layout: Layout, memory: Sequence[StageMemory], capacities: Sequence[int], detail: bool
) -> Section:
    """Each run of equal stages against its GPU's capacity. Of a long pipeline, a selection with the fullest."""

    def size(stage: StageMemory, name: str) -> str:
        held = getattr(stage, f"{name}_bytes")
        return format_bytes(held) if detail else f"{held / GIB:.1f}"

    gpus, layers = layout.stage_gpus or (), map(sum, zip(*(layout.layer_counts or ()), strict=True))
    terms = [*_PARTS, "total", *(["host"] if any(stage.host_bytes for stage in memory) else [])]
    cells = [
        [*gpus[at : at + 1], str(count), *(size(stage, name) for name in terms)]
        for at, (count, stage) in enumerate(zip(layers, memory, strict=True))
    ]
    runs = [list(stages) for _, stages in groupby(range(len(cells)), key=cells.__getitem__)]
    fullest = min(runs, key=lambda run: capacities[run[0]] - memory[run[0]].total_bytes)
    ends = runs if len(runs) <= _MOST_STAGE_ROWS else [*runs[:2], *runs[-2:]]
    shown = [fullest, *(spaced(runs, _MOST_STAGE_BARS) if detail else ends)]
    rows: list[list[str]] = []
    bars = []
    for run in runs:
        stage, capacity = memory[run[0]], capacities[run[0]]
        if run in shown:
            word, numbers = ("Stages", f"{run[0]}-{run[-1]}") if len(run) > 1 else ("Stage", str(run[0]))
            rows.append([numbers, *cells[run[0]]])
            over = ": too much" if stage.total_bytes > capacity else ""
            text = f"{format_bytes(stage.total_bytes)} of {format_bytes(capacity)}{over}"
            label = ", ".join([f"{word} {numbers}", *gpus[run[0] : run[0] + 1]])
            bars.append(Stack(label, [getattr(stage, f"{name}_bytes") for name in _PARTS], text, capacity))
        elif rows[-1][0] != "...":
            rows.append(["...", *[""] * len(cells[0])])
    return section(
        heading,
        Note("What one GPU of each stage holds at its peak. The reserve is for CUDA, communication and fragmentation."),
        Stacks(_PARTS, bars, "the GPU's capacity") if detail else None,
        left_out(sum(len(run) for run in runs if run in shown), len(memory), "stages, with the fullest,"),
        Folded("The figures", Table(["stage", *(["GPU"] if gpus else []), "layers", *terms], rows, left=(), indent=8)),
    )
