"""The pages of a packing, and of an epoch that is made from one."""

from itertools import pairwise

import numpy as np

from loadmaster.batches.epochs import EpochPlan
from loadmaster.batches.packing import Packing, longest_fitting
from loadmaster.batches.summary import counted
from loadmaster.reports.drawing.bars import Bar, bars
from loadmaster.reports.drawing.columns import histogram, profile
from loadmaster.reports.drawing.markup import Content
from loadmaster.reports.drawing.page import Figures, Page, section
from loadmaster.units import format_count

_OVERSIZE = {
    "error": "No sample is longer than a row.",
    "alone": "A sample that is longer than a row gets a row to itself.",
    "drop": "A sample that is longer than a row is dropped.",
    "truncate": "A sample that is longer than a row loses its end.",
    "split": "A sample that is longer than a row is split into pieces.",
}
# Narrow near the top, where nearly all the rows of a good packing are.
_BANDS = (0, 0.5, 0.75, 0.9, 0.95, 0.99, 1)


def packing_page(packing: Packing) -> Page:
    """The rows, against padding and against the bound."""
    return Page(
        kind="Packing",
        title=f"{counted(packing.samples, 'sample')} in rows of {counted(packing.capacity, 'token')}",
        answer=_answer(packing),
        figures=_figures(packing),
        certainty=[_gap(packing), "The figures are counted from the plan, so they have no error."],
        warnings=_losses(packing),
        evidence=_evidence(packing),
        assumptions=_rules(packing),
        version=packing.version,
    )


def epoch_page(epoch: EpochPlan) -> Page:
    """The waiting that balancing saves, and then the packing."""
    packing, settings = epoch.packing, epoch.settings
    waiting = f"{epoch.imbalance:.2%}", f"{epoch.baseline_imbalance:.2%}"
    warnings = _losses(packing)
    if len(epoch.dropped):
        warnings.append(f"The epoch leaves out {counted(len(epoch.dropped), 'sample')}.")
    if len(epoch.repeated):
        warnings.append(f"It repeats {counted(len(epoch.repeated), 'sample')}, to fill the last step.")
    return Page(
        kind="Packed and balanced epoch",
        title=f"{counted(packing.samples, 'sample')} on {counted(settings.ranks, 'rank')}",
        answer=f"{_answer(packing)} Waiting for the slowest rank adds {waiting[0]} to the epoch, "
        f"against {waiting[1]} without balancing.",
        figures={
            **_figures(packing),
            "Steps": (f"{epoch.steps:,}", f"with rows {epoch.efficiency:.2%} full"),
            "Waiting": (waiting[0], f"{waiting[1]} before balancing"),
        },
        certainty=[_gap(packing), f"Even perfect balance would save no more than the {waiting[0]} of waiting."],
        warnings=warnings,
        evidence=[_balance(epoch) if epoch.loads.any() else None, _evidence(packing)],
        assumptions=[
            *_rules(packing),
            f"Each rank takes {counted(settings.batches_per_step, 'batch')} of "
            f"{counted(settings.rows_per_batch, 'row')} a step, and all ranks wait for each other after each batch.",
            f"This is epoch {epoch.epoch}, " + (f"with seed {settings.seed}." if settings.shuffle else "unshuffled."),
            "A batch's time is in proportion to its load: its tokens, or the costs that the plan was made with.",
        ],
        version=packing.version,
    )


def _unpacked_rows(packing: Packing) -> int:
    return int(np.count_nonzero(packing.bin_of >= 0))


def _answer(packing: Packing) -> str:
    if not packing.num_bins:
        return "No sample is left, and so there are no rows."
    return (
        f"The samples fit in {counted(packing.num_bins, 'row')}, which are {packing.efficiency:.2%} full. "
        f"One sample a row would take {_unpacked_rows(packing) / packing.num_bins:,.1f} times as many."
    )


def _figures(packing: Packing) -> Figures:
    return {
        "Rows": (f"{packing.num_bins:,}", f"the lower bound is {packing.lower_bound:,}"),
        "Fill": (f"{packing.efficiency:.2%}", "real tokens, and not padding"),
        "Tokens": (format_count(packing.tokens), f"{packing.tokens_lost:,} lost"),
    }


def _gap(packing: Packing) -> str:
    if packing.optimal:
        return "The packing is optimal: it is proved that no other has fewer rows."
    spare = counted(packing.num_bins - packing.lower_bound, "row")
    return f"No packing saves more than {spare}: this one is {packing.gap:.3%} over the lower bound."


def _losses(packing: Packing) -> list[str]:
    lost = counted(packing.tokens_lost, "token")
    return [f"{lost} lost, from {counted(packing.oversized, 'sample')} longer than a row."] * bool(packing.tokens_lost)


def _rules(packing: Packing) -> list[str]:
    return [
        f"A row holds up to {counted(packing.capacity, 'token')}, and any samples may share it.",
        _OVERSIZE[packing.oversize],
        f"Each sample is rounded up to a multiple of {packing.multiple:,} tokens." * (packing.multiple > 1),
        f"A row has at most {counted(packing.max_samples, 'sample')}." if packing.max_samples else "",
        *(f"A row has at most {cap:,g} of {name}." for name, cap in packing.budgets),
        f"The search had {packing.effort} effort.",
    ]


def _evidence(packing: Packing) -> Content:
    if not packing.num_bins or not packing.samples:
        return None
    counts = {
        "One sample a row": _unpacked_rows(packing),
        "Packed": packing.num_bins,
        "Lower bound": packing.lower_bound,
    }
    rows = [Bar(name, count, counted(count, "row"), plain=name != "Packed") for name, count in counts.items()]
    lengths, samples = packing.histogram.T
    return [
        section("Rows needed", bars(rows)),
        section(
            "Lengths of the samples",
            f"From {lengths[0]:,} to {counted(lengths[-1], 'token')}, as they were given.",
            histogram(lengths, samples, "Tokens in a sample", "Samples"),
        ),
        section("How full the rows are", _fills(packing)),
    ]


def _fills(packing: Packing) -> Content:
    tokens, rows = packing.fills.T
    names = [*(f"{low:.0%} to under {high:.0%}" for low, high in pairwise(_BANDS)), "Full"]
    band_of = np.searchsorted(_BANDS[1:], tokens / longest_fitting(packing), side="right")
    counts = np.bincount(band_of, rows, len(names)).astype(np.int64).tolist()
    return bars(
        [
            Bar(name, count, f"{counted(count, 'row')}, {count / packing.num_bins:.1%}")
            for name, count in reversed(list(zip(names, counts, strict=True)))
            if count
        ]
    )


def _balance(epoch: EpochPlan) -> Content:
    mean = epoch.loads.mean()
    rounds = 100 * (epoch.loads.max(axis=1) - epoch.loads.mean(axis=1)).clip(0) / mean
    compared = [
        Bar("Rows as they come", epoch.baseline_imbalance, f"{epoch.baseline_imbalance:.2%}", plain=True),
        Bar("Balanced", epoch.imbalance, f"{epoch.imbalance:.2%}"),
    ]
    return [
        section(
            "Waiting, before and after balancing",
            "In each round every rank runs one batch, and all wait for the slowest. This is the time that adds.",
            bars(compared),
            profile(
                rounds,
                "Round",
                "Waiting, in % of a mean batch",
                name="balanced",
                before=("the mean before balancing", 100 * epoch.baseline_imbalance),
            ),
        ),
        section(
            "Load of each rank over the epoch",
            profile(100 * epoch.loads.mean(axis=0) / mean, "Rank", "% of the mean", name="load", limit=("mean", 100)),
        ),
    ]
