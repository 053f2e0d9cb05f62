"""The parts of a training plan as text."""

from collections.abc import Callable, Sequence
from typing import Any

from loadmaster.inputs.cluster import Cluster
from loadmaster.inputs.model import Model
from loadmaster.records.estimate import Rejection, StageBalance, TrainingEstimate
from loadmaster.records.layout import matrix_text
from loadmaster.records.text import table
from loadmaster.records.units import GIB, format_bytes, format_count

_MOST_REJECTIONS = 6

# A column with a plain value is left out when every row has it.
_COLUMNS: dict[str, tuple[Callable[[TrainingEstimate], object], object]] = {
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
    "tokens/s": (lambda e: f"{e.tokens_per_s:,.0f}", None),
    "MFU": (lambda e: f"{e.mfu:.1%}", None),
    "GiB": (lambda e: f"{e.peak_bytes / GIB:.1f}", None),
    "days": (lambda e: "" if e.days is None else f"{e.days:,.{1 if e.days >= 1 else 3}f}", ""),
    "cost": (lambda e: "" if e.cost is None else f"{e.cost:,.0f}", ""),
}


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
    ratio = baseline and baseline.step_s / candidates[0].step_s
    outcome = f"takes {ratio:.2f} times as long" if ratio else "finds nothing that fits"
    return f"{lines}\nThe usual rule of thumb ({rule}) {outcome}."


def balanced(best: TrainingEstimate, balance: StageBalance | None, framework: str, headroom: int) -> list[str]:
    """A paragraph on the placement of the layers, if there is anything to say."""
    if balance is None:
        return []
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
            f"{1 - wished.step_s / best.step_s:.1%}:\n  {wished.layout}\n  Layers  {layers}\n  Redone  {redone}"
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
