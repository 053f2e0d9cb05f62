"""What the serving pages show of an allocation: its stages and its servers."""

from collections.abc import Mapping, Sequence

from loadmaster.batches.summary import counted
from loadmaster.reports.drawing.bars import Bar, Stack, bars, stacks
from loadmaster.reports.drawing.markup import Content, Html
from loadmaster.reports.drawing.page import folded, note, partial, section, table
from loadmaster.serving.metrics import GpuUsage, Servers, ServingMetrics, usage_line
from loadmaster.units import format_seconds

_MOST_SERVER_RUNS = 32


def in_words(counts: Mapping[str, int]) -> str:
    """Such as `256 A100 + 64 H100`."""
    return " + ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "no GPU"


def gpus_by_stage(held: Sequence[tuple[str, str, int]]) -> Content:
    """A bar for each stage, from each (stage, type of GPU, count)."""
    types = list(dict.fromkeys(gpu for _, gpu, _ in held))
    counts = {stage: dict.fromkeys(types, 0) for stage, _, _ in held}
    for stage, gpu, count in held:
        counts[stage][gpu] += count
    rows = [Stack(stage, list(own.values()), in_words(own)) for stage, own in counts.items()]
    return stacks(types, rows)


def stages(metrics: ServingMetrics) -> Content:
    """The GPUs and the time of each stage."""
    groups = [
        [
            group.stage,
            f"{group.replicas:,}",
            f"{group.devices} {group.gpu}",
            f"{group.units:,}",
            *(("idle", "") if group.first_s is None else map(format_seconds, (group.time_s, group.first_s))),
        ]
        for group in metrics.groups
    ]
    times = [
        Bar(stage.name, stage.time_s, format_seconds(stage.time_s) + ", with no GPU" * (not stage.gpus))
        for stage in metrics.stages
    ]
    return [
        section(
            "GPUs of each stage",
            gpus_by_stage([(group.stage, group.gpu, group.gpus) for group in metrics.groups]),
            table(["Stage", "Replicas", "Each on", "Units", "Time", "First output"], groups),
        ),
        section("Time of each stage", bars(times)),
    ]


def servers(runs: Sequence[Servers], usage: Sequence[GpuUsage], stage_names: Sequence[str]) -> Html:
    """A bar for each run of servers that are filled alike."""
    if not runs:
        return section("Servers", usage_line(usage), "The replicas were not assigned to servers.")
    sizes, kept = {held.gpu: held.server_size for held in usage}, runs[:_MOST_SERVER_RUNS]
    names = list(dict.fromkeys([*stage_names, *(tenant.stage for run in kept for tenant in run.holds)]))
    rows, cells = [], []
    for run in kept:
        numbers = f"servers {run.first}-{run.first + run.count - 1}" if run.count > 1 else f"server {run.first}"
        label = f"{run.gpu} {numbers}"
        gpus = [sum(each.devices * each.replicas for each in run.holds if each.stage == name) for name in names]
        size = sizes.get(run.gpu) or sum(gpus) or 1
        # A replica that is wider than a server runs on over the next ones.
        span = max(-(-sum(gpus) // size), 1)
        free = size * span - sum(gpus)
        text = in_words(dict(zip(names, gpus, strict=True))) + f", {free} free" * bool(free)
        rows.append(Stack(label, gpus, text, size * span))
        holds = (f"{each.replicas} of {each.stage} on {counted(each.devices, 'GPU')}" for each in run.holds)
        cells.append([label, ", ".join(holds)])
    return section(
        "Servers",
        usage_line(usage),
        note("A bar shows the GPUs of each server in its range, or of one replica that is wider than a server."),
        stacks(names, rows, limit="all of its GPUs", own_scales=True),
        partial(sum(run.count for run in kept), sum(run.count for run in runs), "servers"),
        folded("The replicas on each", table(["Servers", "Replicas on each"], cells, text=(0, 1))),
    )
