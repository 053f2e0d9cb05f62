"""The parts of a training plan as text."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from loadmaster.hardware.cluster import Cluster
from loadmaster.models import Model
from loadmaster.results.text import headed, table
from loadmaster.training.data import DataUse
from loadmaster.training.estimate import Rejection, StageBalance, TrainingEstimate
from loadmaster.training.layout import matrix_text
from loadmaster.training.mixed import MixedUse, RankRun
from loadmaster.units import GIB, format_bytes, format_count

_MOST_REJECTIONS = 6

# A column with a plain value is left out when every row has it.
_COLUMNS: dict[str, tuple[Callable[[TrainingEstimate], object], object]] = {
    "stages": (lambda e: _stages(e.layout.stage_gpus or ()), ""),
    "dp": (lambda e: e.layout.dp, None),
    "tp": (lambda e: e.layout.tp, None),
    "pp": (lambda e: e.layout.pp, None),
    "vpp": (lambda e: e.layout.vpp, 1),
    "cp": (lambda e: e.layout.cp, 1),
    "ep": (lambda e: e.layout.ep, 1),
    "etp": (lambda e: e.layout.expert_tp, 1),
    "micro": (lambda e: e.layout.micro_batch, None),
    "zero": (lambda e: e.layout.zero, None),
    "shard": (lambda e: e.layout.dp_shard if e.layout.zero and e.layout.dp_shard != e.layout.dp else "-", "-"),
    "sp": (lambda e: "yes" if e.layout.sequence_parallel else "no", "no"),
    "recompute": (lambda e: "some" if e.layout.recomputes_some else e.layout.recompute, None),
    "gpipe": (lambda e: "yes" if e.layout.schedule == "gpipe" else "no", "no"),
    "step s": (lambda e: f"{e.step_s:,.{2 if e.step_s >= 1 else 4}f}", None),
    "fill": (lambda e: f"{e.fill:.1%}", "100.0%"),
    "wait": (lambda e: f"{e.imbalance:.1%}", "0.0%"),
    "tokens/s": (lambda e: f"{e.tokens_per_s:,.0f}", None),
    "MFU": (lambda e: f"{e.mfu:.1%}", None),
    "GiB": (lambda e: f"{e.peak_bytes / GIB:.1f}", None),
    "days": (lambda e: "" if e.days is None else f"{e.days:,.{1 if e.days >= 1 else 3}f}", ""),
    "cost": (lambda e: "" if e.cost is None else f"{e.cost:,.0f}", ""),
}


def time_ratio(one: TrainingEstimate, other: TrainingEstimate) -> float:
    """How many times as long the first takes for the same real tokens."""
    return (one.step_s / one.fill) / (other.step_s / other.fill)


def _stages(stage_gpus: Sequence[str]) -> str:
    return " + ".join(f"{len(list(run))} {name}" for name, run in groupby(stage_gpus))


def heading(model: Model, cluster: Cluster, seq_len: int, global_batch: int, framework: str) -> str:
    """What was planned."""
    size = format_count(model.parameters)
    if model.active_parameters != model.parameters:
        size += f", {format_count(model.active_parameters)} active"
    return f"{model.name} ({size}) on {cluster}, {global_batch:,} rows of {seq_len:,} tokens a step, {framework}"


def ranking(candidates: Sequence[TrainingEstimate], baseline: TrainingEstimate | None, *, pinned: bool) -> str:
    """The candidates, and the baseline under them."""
    named = [(str(rank), estimate) for rank, estimate in enumerate(candidates, start=1)]
    if baseline:
        named.append(("usual", baseline))
    shown = {name: cell for name, (cell, plain) in _COLUMNS.items() if any(cell(e) != plain for _, e in named)}
    lines = table([["", *shown], *([label, *(str(cell(e)) for cell in shown.values())] for label, e in named)])
    rule = f"tp within a node, then pp until it fits{'; it ignores your pins' if pinned else ''}"
    ratio = baseline and time_ratio(baseline, candidates[0])
    outcome = f"takes {ratio:.2f} times as long" if ratio else "finds nothing that fits"
    return f"{lines}\nThe usual rule of thumb ({rule}) {outcome}."


def _compared(rows: Sequence[tuple[str, float | None]], best: TrainingEstimate) -> str:
    def cells(tokens_per_s: float | None) -> list[str]:
        return [f"{tokens_per_s:,.0f}", f"{tokens_per_s / best.tokens_per_s:.1%}"] if tokens_per_s else ["no plan", ""]

    return table([["", "tokens/s", "of the best"], *([label, *cells(speed)] for label, speed in rows)], left=(0,))


def of_the_types(best: TrainingEstimate, mixed: MixedUse | None, order: Sequence[RankRun]) -> list[str]:
    """A paragraph on the use of a mixed cluster, if there is anything to say."""
    lines = _beside_the_plain_ways(best, mixed, order) if mixed else []
    if len(order) > 1:
        lines += headed("Rank order", [str(run) for run in order])
    return ["\n".join(lines)] if lines else []


def _beside_the_plain_ways(best: TrainingEstimate, mixed: MixedUse, order: Sequence[RankRun]) -> list[str]:
    named = [("together, layers by speed", mixed.together), ("together, layers split evenly", mixed.evenly)]
    named += [(f"{own.gpus:,} {own.gpu} alone", own.best) for own in mixed.alone]
    lines = [_compared([(label, each.tokens_per_s if each else None) for label, each in named], best)]
    used = {run.gpu: run.ranks for run in order}
    if mixed.together is None:
        lines.append(f"The types cannot work together{f': {mixed.why_apart}' * bool(mixed.why_apart)}.")
    elif left_out := [own.gpu for own in mixed.alone if own.gpu not in used]:
        lines.append(f"It is better to leave the {' and '.join(left_out)} out.")
    if idle := [
        f"{own.gpus - used[own.gpu]:,} {own.gpu}" for own in mixed.alone if used.get(own.gpu, own.gpus) < own.gpus
    ]:
        lines.append(f"{' and '.join(idle)} are not used.")
    if mixed.optimal:
        lines.append("No layout of several types is faster, with any placement.")
    return lines


def of_the_data(best: TrainingEstimate, data: DataUse) -> str:
    """What packing, balancing and planning from the samples gain."""
    lost = f", {format_count(data.tokens_lost)} more lost" * bool(data.tokens_lost)
    steps = f"{data.epoch_steps:,} step{'s' * (data.epoch_steps > 1)}"
    rows = [
        ("one sample a row, padded", data.padded_tokens_per_s),
        ("packed", data.unbalanced_tokens_per_s),
        ("packed and balanced", best.tokens_per_s),
    ]
    lines = [
        f"{data.samples:,} samples, {format_count(data.tokens)} tokens{lost}: {steps} an epoch",
        _compared(rows, best),
    ]
    if (other := data.best_for_full_rows) and (loss := time_ratio(other, best) - 1) >= 0.0005:
        lines.append(f"The best layout for full rows would take {loss:.1%} longer on these: {other.layout}")
    return "\n".join(lines)


def balanced(best: TrainingEstimate, balance: StageBalance, framework: str, headroom: int) -> list[str]:
    """A paragraph on the placement of the layers, if there is anything to say."""
    lines = []
    if even := balance.even:
        if even.layout.layer_counts == best.layout.layer_counts:
            lines.append("The even split of the layers is the best that was found.")
        elif even.peak_bytes + headroom <= even.capacity_bytes:
            lines.append(f"With its layers split evenly, it would take {even.step_s / best.step_s - 1:.1%} longer.")
        else:
            verdict = "leave too little headroom" if even.fits else "not fit"
            lines.append(f"With its layers split evenly, it would need {format_bytes(even.peak_bytes)} and {verdict}.")
        gap = 1 - balance.lower_bound_s / best.step_s
        lines[0] += f" No placement saves more than {max(gap, 0.001):.1%}." if gap > 0 else " No placement is faster."
    if wished := balance.per_slot_recompute:
        layers, redone = (
            matrix_text(counts or ()) for counts in (wished.layout.layer_counts, wished.layout.recompute_counts)
        )
        lines.append(
            f"A recompute count for each slot, which {framework} cannot state, would save "
            f"{1 - time_ratio(wished, best):.1%}:\n  {wished.layout}\n  Layers  {layers}\n  Redone  {redone}"
        )
    return ["\n".join(lines)] if lines else []


def searched(legal: int, rejected: Sequence[Rejection], pins: Sequence[tuple[str, Sequence[Any]]]) -> str:
    """How much was searched, and what became of it."""
    limited = ", ".join(
        f"{name}={' or '.join(map(format_bytes if name == 'headroom' else str, values))}" for name, values in pins
    )
    lines = [f"Searched {legal:,} legal layout{'s' * (legal != 1)}{f' with {limited}' if limited else ''}."]
    rows = [[f"{each.count:,}", each.rule, each.reason] for each in rejected[:_MOST_REJECTIONS]]
    if rest := rejected[_MOST_REJECTIONS:]:
        rows.append([f"{sum(each.count for each in rest):,}", "others", ", ".join(each.rule for each in rest)])
    if rows:
        lines = [f"{lines[0]} Rejected:", table(rows, left=(1, 2), indent=2)]
    return "\n".join(lines)
