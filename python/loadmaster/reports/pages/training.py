"""The page of a training plan, and that of an improvement on a user's own run."""

from collections.abc import Sequence

import numpy as np

from loadmaster.reports.drawing.bars import Bar, bars
from loadmaster.reports.drawing.columns import histogram
from loadmaster.reports.drawing.markup import Content, Html
from loadmaster.reports.drawing.page import Page, bullets, folded, note, section, table, terms
from loadmaster.reports.pages import estimates
from loadmaster.reports.pages.timeline import timeline
from loadmaster.training import summary
from loadmaster.training.data import DataUse
from loadmaster.training.estimate import TrainingEstimate
from loadmaster.training.improvement import TrainingImprovement, typed
from loadmaster.training.mixed import MixedUse
from loadmaster.training.plan import TrainingPlan
from loadmaster.training.sizing.summary import days_text, money_text
from loadmaster.units import format_bytes, format_count, format_duration

_MOST_RANKED = 20


def training_page(plan: TrainingPlan) -> Page:
    """The best layout, and those that it beat."""
    best = plan.best
    degrees = {"data": best.layout.dp, "tensor": best.layout.tp, "context": best.layout.cp, "pipeline": best.layout.pp}
    pinned = ", within the settings that were fixed," * bool(plan.pins)
    ways = ", ".join(f"{degree}-way {name}" for name, degree in degrees.items() if degree != 1)
    answer = f"The fastest layout that fits{pinned} is {ways} parallel. It" if ways else "On one GPU, training"
    answer += f" takes {format_duration(best.step_s)} a step"
    answer += "." if best.days is None else f", and {days_text(best.days)} for {format_count(plan.tokens or 0)} tokens."
    if plan.baseline:
        pins = ", which ignores fixed settings," * bool(plan.pins)
        ratio = round(summary.time_ratio(plan.baseline, best), 2)
        outcome = "is as fast" if ratio == 1 else f"takes {ratio:.2f} times as long"
        answer += f" The usual rule of thumb{pins} {outcome}."
    else:
        answer += " The usual rule of thumb finds nothing that fits."
    return Page(
        kind="Training plan",
        title=f"{plan.model.name} on {plan.cluster}",
        answer=answer,
        figures=estimates.figures(best),
        certainty=certainty(plan),
        evidence=evidence(plan),
        assumptions=assumptions(plan),
        version=plan.version,
    )


def improvement_page(improvement: TrainingImprovement) -> Page:
    """Today's run beside the best."""
    plan, today, gain = improvement.plan, improvement.current, improvement.gain
    times = f"from {format_duration(today.step_s)} to {format_duration(plan.best.step_s)}"
    if round(gain, 2) > 1:
        answer = f"The changes below make the run {gain:.2f} times as fast: a step goes {times}."
    else:
        answer = f"No layout that was searched is faster than today's: a step would go {times}."
    named = [("Today", today), ("With better settings", improvement.tuned), ("And the best layout", plan.best)]
    changes = [(each.name, " \N{RIGHTWARDS ARROW} ".join(typed(each))) for each in improvement.changes]
    split = f"{improvement.settings_gain:.2f} from settings, {improvement.layout_gain:.2f} from the layout"
    return Page(
        kind="Training improvement",
        title=f"{improvement.source} on {plan.cluster}",
        answer=answer + " By this estimate, today's run does not fit in memory." * (not today.fits),
        figures={"Speed-up": (f"{gain:.2f}\N{MULTIPLICATION SIGN}", split), **estimates.figures(plan.best)},
        certainty=["Today's time is predicted from the file, and was not measured.", *certainty(plan)],
        warnings=improvement.caveats,
        evidence=[
            section(
                "What to change",
                f"Today's layout is {today.layout}.",
                terms(changes) if changes else "Nothing needs to change.",
            ),
            estimates.times_compared(named),
            estimates.memory(plan, today, "Memory of each stage today"),
            evidence(plan),
        ],
        assumptions=assumptions(plan),
        version=plan.version,
    )


def certainty(plan: TrainingPlan) -> list[str]:
    """The error of the prediction, and the gap of the search."""
    placement = summary.balanced(plan.best, plan.balance, plan.framework, plan._headroom_bytes())
    lines = [
        f"Times are predictions. A step is likely to take {estimates.likely(plan.best)}: "
        "four in five measured runs that were left out of the fit lie within such a range.",
        summary.searched(plan.legal_layouts, (), plan.pins) + " None that fits is faster with its layers split evenly.",
        *(line.rstrip(":.") + "." for text in placement for line in text.splitlines() if not line.startswith(" ")),
    ]
    if len(set(plan.best.layout.stage_gpus or ())) > 1:
        lines.append("No prediction for mixed GPUs has been checked against a measured run.")
    if plan.data:
        lines.append("No measured run covers the time of packed rows.")
    return lines


def assumptions(plan: TrainingPlan) -> list[str]:
    """The job, and what its estimates take for granted."""
    return [
        summary.heading(plan.model, plan.cluster, plan.seq_len, plan.global_batch, plan.framework),
        *plan.assumptions,
    ]


def evidence(plan: TrainingPlan) -> list[Content]:
    """The sections on the best layout and its rivals."""
    return [
        estimates.layout(plan.best),
        _ranking(plan),
        _types(plan, plan.mixed) if plan.mixed else None,
        _samples(plan.best, plan.data) if plan.data else None,
        estimates.memory(plan, plan.best),
        estimates.time(plan.best),
        timeline(plan),
    ]


def _ranking(plan: TrainingPlan) -> Html:
    named = [(str(rank), each) for rank, each in enumerate(plan.candidates[:_MOST_RANKED], start=1)]
    named += [("usual", plan.baseline)] if plan.baseline else []
    rows = [
        [
            rank,
            format_duration(each.step_s),
            f"{summary.time_ratio(each, plan.best) - 1:+.1%}" if each is not plan.best else "",
            str(each.layout),
            f"{each.tokens_per_s:,.0f}",
            f"{each.mfu:.1%}",
            format_bytes(each.peak_bytes),
            "" if each.days is None else days_text(each.days),
            "" if each.cost is None else money_text(each.cost),
        ]
        for rank, each in named
    ]
    header = ["Rank", "Step", "Slower", "Layout", "Tokens/s", "MFU", "Memory", "Run", "Cost"]
    rejected = [[f"{each.count:,}", each.reason] for each in plan.rejected]
    more = f"The saved plan ranks {len(plan.candidates):,}. " * (len(plan.candidates) > _MOST_RANKED)
    return section(
        "Ranked layouts",
        table(header, rows, text=(0, 3), chosen=0),
        note(f"{more}The usual rule of thumb is tp within a node, then pp until it fits."),
        folded("Why others were rejected", table(["Layouts", "Reason"], rejected, text=[1])) if rejected else None,
    )


def _speeds(named: Sequence[tuple[str, float | None]], best: TrainingEstimate) -> Content:
    def words(speed: float) -> str:
        return f"{format_count(speed)} tokens/s, {speed / best.tokens_per_s:.1%}"

    return bars(
        [
            Bar(label, speed or 0, words(speed) if speed else "no plan", plain=speed != best.tokens_per_s)
            for label, speed in named
        ]
    )


def _types(plan: TrainingPlan, mixed: MixedUse) -> Html:
    named = [("Together, with layers by speed", mixed.together), ("Together, with layers split evenly", mixed.evenly)]
    named += [(f"Only the {own.gpus:,} {own.gpu}", own.best) for own in mixed.alone]
    order = plan.rank_order()
    used = {run.gpu: run.ranks for run in order}
    idle = [f"{spare:,} {own.gpu}" for own in mixed.alone if (spare := own.gpus - used.get(own.gpu, 0)) > 0]
    return section(
        "The types of GPU, together and alone",
        _speeds([(label, each.tokens_per_s if each else None) for label, each in named], plan.best),
        f"The best layout leaves {' and '.join(idle)} unused." if idle else None,
        "It is proved that no layout of several types is faster than the first." if mixed.optimal else None,
        "Number the nodes in this order:",
        bullets(map(str, order)),
    )


def _samples(best: TrainingEstimate, data: DataUse) -> Html:
    named = [
        ("One sample a row, padded", data.padded_tokens_per_s),
        ("Packed", data.unbalanced_tokens_per_s),
        ("Packed and balanced", best.tokens_per_s),
    ]
    loss = summary.time_ratio(data.best_for_full_rows, best) - 1 if data.best_for_full_rows else 0
    return section(
        "What packing the samples gains",
        f"{data.samples:,} samples with {format_count(data.tokens)} tokens fill {best.fill:.1%} of their rows, "
        f"and waiting for the slowest rank adds {best.imbalance:.1%}.",
        f"{data.tokens_lost:,} more tokens are lost from samples longer than a row." if data.tokens_lost else None,
        _speeds(named, best),
        f"The layout that is best for full rows would take {loss:.1%} longer on these." if loss >= 0.0005 else None,
        histogram(np.array(data.lengths), np.array(data.counts), "Tokens in a sample", "Samples"),
    )
