"""The pages of the plans that even out loads: over ranks, over the bins of a step, and over micro-batches."""

import numpy as np

from loadmaster.batches.balancing import Balance
from loadmaster.batches.micro import MicroBatches
from loadmaster.batches.plan import BatchPlan
from loadmaster.batches.summary import counted
from loadmaster.errors import InputError
from loadmaster.reports.drawing.bars import Bar, bars
from loadmaster.reports.drawing.columns import histogram, profile
from loadmaster.reports.drawing.markup import Content
from loadmaster.reports.drawing.page import Figures, Page, section, table
from loadmaster.units import format_count

_LOAD = "Time is in proportion to load, which is the sum of the costs that were given, or else of the tokens."


def balance_page(plan: Balance) -> Page:
    """The slowest rank, before and after."""
    if plan.speeds and (len(plan.speeds) != len(plan.loads) or min(plan.speeds) <= 0):
        raise InputError("not a whole balance plan: it needs a speed above zero for each rank")
    times = plan.loads / np.array(plan.speeds or 1)
    chart = len(times) and profile(
        times,
        "Rank",
        "Load over speed" if plan.speeds else "Load",
        name="balanced",
        before=("the slowest with equal slices", plan.baseline_makespan),
        limit=("lower bound", plan.lower_bound),
    )
    return Page(
        kind="Balance",
        title=f"{counted(len(plan.rank_of), 'sample')} on {counted(len(plan.loads), 'rank')}",
        answer=f"The slowest rank finishes {_saved(plan.baseline_makespan, plan.makespan):.1%} sooner "
        "than if each took an equal slice of the samples in their order.",
        figures=_figures("Slowest rank", plan.makespan, plan.baseline_makespan, plan.lower_bound),
        certainty=[_gap(plan.optimal, plan.gap)],
        evidence=[
            _compared("The slowest rank", plan.baseline_makespan, plan.makespan, plan.lower_bound),
            section("Load of each rank", chart or None),
        ],
        assumptions=[
            _LOAD,
            "Each rank has its own speed." if plan.speeds else "All ranks are equally fast.",
            "The ranks' counts differ by at most one."
            if plan.equal_counts
            else "A rank may take any number of samples.",
        ],
        version=plan.version,
    )


def micro_batches_page(plan: MicroBatches) -> Page:
    """The heaviest micro-batch, before and after."""
    evidence = [_compared("The heaviest micro-batch", plan.baseline_makespan, plan.makespan, plan.lower_bound)]
    if plan.count:
        before, bound = ("the heaviest before", plan.baseline_makespan), ("lower bound", plan.lower_bound)
        loads = profile(plan.loads, "Micro-batch", "Load", name="balanced", before=before, limit=bound)
        tokens = profile(plan.tokens, "Micro-batch", "Tokens", name="tokens", limit=("cap", plan.max_tokens))
        order = "The lightest come first and last, where a pipeline is filling and draining."
        evidence += [section("Load of each micro-batch", order, loads), section("How full they are", tokens)]
    return Page(
        kind="Micro-batches",
        title=f"{counted(len(plan.batch_of), 'sample')} in {counted(plan.count, 'micro-batch')}",
        answer=f"The heaviest micro-batch is {_saved(plan.baseline_makespan, plan.makespan):.1%} lighter "
        "than if they were filled with no thought for cost.",
        figures=_figures("Heaviest load", plan.makespan, plan.baseline_makespan, plan.lower_bound),
        certainty=[_gap(plan.optimal, plan.gap), "The bound is for this number of micro-batches."],
        evidence=evidence,
        assumptions=[_LOAD, f"A micro-batch holds up to {counted(plan.max_tokens, 'token')}."],
        version=plan.version,
    )


def batches_page(plan: BatchPlan) -> Page:
    """Each rank's load, before and after."""
    rounds = len(plan.loads) // plan.ranks
    score = "the slowest rank's load" if plan.objective == "makespan" else f"the score ({plan.objective})"
    if plan.accepted:
        answer = f"The samples are regrouped, which lowers {score} by {plan.gain:.2%}."
    else:
        answer = f"The grouping is kept: another would gain {plan.gain:.2%}, which is not above {plan.min_gain:.2%}."
    return Page(
        kind="Batch plan",
        title=f"{counted(len(plan.lengths), 'sample')} on {counted(plan.ranks, 'rank')}, in {counted(rounds, 'round')}",
        answer=answer,
        figures=_figures("Score", plan.score, plan.reference_score, plan.lower_bound),
        certainty=[_gap(plan.optimal, plan.gap)],
        warnings=[f"{counted(plan.oversized, 'sample')} too long for a row, and alone in one."] * bool(plan.oversized),
        evidence=[
            _compared("The score", plan.reference_score, plan.score, plan.lower_bound),
            _rows(plan) if rounds else None,
        ],
        assumptions=[
            _LOAD,
            f"Each rank takes {counted(plan.bins_per_rank, 'row')} of up to {counted(plan.seq_len, 'token')} a round.",
            *(f"A row has at most {cap:,g} of {name}." for name, cap in plan.budgets),
            "The score is the slowest rank's load, summed over the rounds." * (plan.objective == "makespan"),
            f"The objective is {plan.objective}, and the algorithm {plan.algorithm}.",
            "Before is the caller's own grouping, or without one, rows filled with no thought for cost.",
        ],
        version=plan.version,
    )


def _rows(plan: BatchPlan) -> Content:
    across = "Rank" if len(plan.loads) == plan.ranks else f"Ranks, round after round, {plan.ranks:,} to each"
    loads = profile(plan.loads, across, "Load", name="after", before=("before", plan.reference_loads.ravel()))
    parts = [
        [part, format_count(own.mean()), format_count(own.max())]
        for part, own in zip(plan.parts, plan.part_loads, strict=True)
    ]
    tokens = profile(plan.bin_tokens, "Row", "Tokens", name="tokens", limit=("a full row", plan.seq_len))
    lengths = histogram(*np.unique(plan.lengths, return_counts=True), "Tokens in a sample", "Samples")
    return [
        section(
            "Load of each rank, before and after",
            loads,
            table(["Part of the cost", "Mean load", "Largest"], parts) if len(parts) > 1 else None,
        ),
        section("How full the rows are", tokens),
        section("Lengths of the samples", lengths),
    ]


def _saved(before: float, after: float) -> float:
    return 1 - after / before if before else 0


def _figures(name: str, after: float, before: float, bound: float | None) -> Figures:
    return {
        name: (format_count(after), f"{format_count(before)} before"),
        "Saved": (f"{_saved(before, after):.1%}", "by balancing"),
        "Gap": (f"{after / bound - 1:.3%}", "over the lower bound") if bound else None,
    }


def _gap(is_optimal: bool, gap: float | None) -> str:
    if is_optimal:
        return "The plan is optimal: it is proved that no other does better."
    if gap is None:
        return "No useful lower bound is known for this objective, so a better plan may exist."
    return f"The plan is at most {max(gap, 1e-5):.3%} above the best that is possible."


def _compared(heading: str, before: float, after: float, bound: float | None) -> Content:
    scores = {"Before": before, "After": after, "Lower bound": bound}

    def words(score: float) -> str:
        return format_count(score) + (f", {score / bound - 1:.2%} over the bound" if bound and score > bound else "")

    rows = [Bar(name, score, words(score), name != "After") for name, score in scores.items() if score is not None]
    return section(f"{heading}, before and after", bars(rows))
