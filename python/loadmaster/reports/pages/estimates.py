"""What the training pages show of one layout."""

from collections.abc import Sequence
from itertools import groupby

from msgspec.structs import asdict

from loadmaster.reports.drawing.bars import Bar, Stack, bars, stacks
from loadmaster.reports.drawing.markup import Html
from loadmaster.reports.drawing.page import Figures, between, folded, note, partial, section, spaced, table, terms
from loadmaster.training import gpu_types
from loadmaster.training.estimate import TrainingEstimate
from loadmaster.training.layout import SlotCounts, matrix_text
from loadmaster.training.plan import TrainingPlan
from loadmaster.training.sizing.summary import days_text, money_text
from loadmaster.units import format_bytes, format_count, format_duration

_MOST_STAGES = 16
_LONGEST_COUNTS = 160
_MEMORY = ("weights", "gradients", "optimizer", "activations", "logits", "workspace", "reserve")
_TIME = {
    "compute_s": "Computing",
    "recompute_s": "Recomputing, to save memory",
    "launch_s": "Waiting for kernel launches",
    "tp_s": "Tensor-parallel traffic",
    "cp_s": "Context-parallel traffic",
    "ep_s": "Expert-parallel traffic",
    "pp_s": "Traffic between stages",
    "dp_s": "Data-parallel traffic",
    "bubble_s": "Waiting for other stages",
    "optimizer_s": "Updating the weights",
    "imbalance_s": "Waiting for the slowest rank",
}
_FIELDS = {
    "dp": "Copies of the model, each with its own rows",
    "tp": "GPUs that split each layer's matrices",
    "pp": "Pipeline stages, each with some of the layers",
    "vpp": "Chunks of layers on each stage",
    "cp": "GPUs that split each row's tokens",
    "ep": "GPUs that share out the experts",
    "expert_tp": "GPUs that split each expert",
    "micro_batch": "Rows in one pass",
    "zero": "What is sharded: 0 nothing, 1 optimizer state, 2 gradients too, 3 weights too",
    "dp_shard": "Ranks that share one copy of what is sharded",
    "sequence_parallel": "Whether the tp GPUs also split the activations between matrices",
    "recompute": "Which activations are computed again in place of being kept",
    "schedule": "The order of the pipeline's passes",
    "stage_gpus": "The type of GPU of each stage, in order",
}


def likely(estimate: TrainingEstimate) -> str:
    """The range of its step."""
    return between(*map(format_duration, estimate.step_range_s))


def figures(estimate: TrainingEstimate) -> Figures:
    """Its headline figures."""
    days, cost, hours = estimate.days, estimate.cost, f"{format_count(estimate.gpu_hours or 0)} GPU hours"
    return {
        "One step": (format_duration(estimate.step_s), f"likely {likely(estimate)}"),
        "Tokens a second": (format_count(estimate.tokens_per_s), "over the whole cluster"),
        "Use of the GPUs": (f"{estimate.mfu:.1%}", "of their peak arithmetic (MFU)"),
        "Memory": (format_bytes(estimate.peak_bytes), f"of {format_bytes(estimate.capacity_bytes)} on the fullest GPU"),
        "Whole run": None if days is None else (days_text(days), hours),
        "Cost": None if cost is None else (money_text(cost), "in the prices' currency"),
    }


def layout(estimate: TrainingEstimate) -> Html:
    """Each field that its short form has, explained."""
    own, words = estimate.layout, f" {estimate.layout}"
    # A GPU's name may hold spaces, and comes last.
    words, _, stage_gpus = words.partition(" stage_gpus=")
    values = dict(word.split("=") for word in words.split()) | ({"stage_gpus": stage_gpus} if stage_gpus else {})
    rows = [(f"{name} = {value}", _FIELDS.get(name, "")) for name, value in values.items()]
    if (own.pp or 1) > 1:
        rows.append((f"layer_counts = {_counts(own.layer_counts)}", "Layers on each stage, with / between chunks"))
    if own.recomputes_some:
        rows.append((f"recompute_counts = {_counts(own.recompute_counts)}", "How many of them are recomputed"))
    return section("The best layout", terms(rows))


def _counts(counts: SlotCounts | None) -> str:
    text = matrix_text(counts or ())
    return text if len(text) <= _LONGEST_COUNTS else f"{text[:_LONGEST_COUNTS]}... (the saved plan has all)"


def memory(plan: TrainingPlan, estimate: TrainingEstimate, heading: str = "Memory of each stage") -> Html:
    """Each run of equal stages against its GPU's capacity. Of a long pipeline, a selection with the fullest."""
    stages, names = estimate.memory, estimate.layout.stage_gpus or ()
    groups = gpu_types.named(plan.cluster)
    gpus = names or [""] * len(stages)
    room = [groups[name].gpu.memory_bytes if name in groups else estimate.capacity_bytes for name in gpus]
    runs = [list(run) for _, run in groupby(range(len(stages)), key=lambda at: (stages[at], gpus[at]))]
    fullest = min(runs, key=lambda run: room[run[0]] - stages[run[0]].total_bytes)
    kept = spaced(runs, _MOST_STAGES)
    kept = kept if fullest in kept else sorted([*kept, fullest])
    rows, cells = [], []
    for run in kept:
        stage, capacity = stages[run[0]], room[run[0]]
        label = f"Stage {run[0]}" if len(run) == 1 else f"Stages {run[0]}-{run[-1]}"
        parts = [getattr(stage, f"{name}_bytes") for name in _MEMORY]
        text = f"{format_bytes(stage.total_bytes)} of {format_bytes(capacity)}"
        over = ": too much" * (stage.total_bytes > capacity)
        rows.append(Stack(f"{label}, {gpus[run[0]]}" if names else label, parts, text + over, capacity))
        cells.append([label, *map(format_bytes, parts), format_bytes(stage.host_bytes) if stage.host_bytes else ""])
    return section(
        heading,
        "What one GPU of each stage holds at its peak. The reserve is for CUDA, communication and fragmentation.",
        stacks(_MEMORY, rows, limit="the GPU's capacity"),
        partial(sum(map(len, kept)), len(stages), "stages, with the fullest,"),
        folded("The figures", table(["", *_MEMORY, "offloaded to the host"], cells)),
    )


def time(estimate: TrainingEstimate) -> Html:
    """The terms of its step, longest first."""
    longest_first = sorted(asdict(estimate.time).items(), key=lambda term: -term[1])
    rows = [
        Bar(_TIME[name], seconds, f"{format_duration(seconds)}, {seconds / estimate.step_s:.1%}")
        for name, seconds in longest_first
        if seconds >= 0.0005 * estimate.step_s
    ]
    small_print = note("On the busiest stage. Traffic that runs beside computation takes no time of its own.")
    return section("Where a step's time goes", bars(rows), small_print)


def times_compared(named: Sequence[tuple[str, TrainingEstimate]]) -> Html:
    """The terms of several steps, on one scale."""
    used = [name for name in _TIME if any(getattr(each.time, name) >= 0.0005 * each.step_s for _, each in named)]
    times = {label: [getattr(each.time, name) for name in used] for label, each in named}
    rows = [Stack(label, times[label], format_duration(each.step_s)) for label, each in named]
    cells = [[_TIME[name], *(format_duration(own[at]) for own in times.values())] for at, name in enumerate(used)]
    chart = stacks([_TIME[name] for name in used], rows)
    return section("Where the gain comes from", chart, folded("The figures", table(["", *times], cells)))
