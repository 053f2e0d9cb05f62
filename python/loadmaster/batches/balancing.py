"""Samples, or whole units of work, over ranks, so that the last one finishes as early as possible."""

import numbers
from typing import Annotated, ClassVar

import numpy as np

from loadmaster import _core, limits
from loadmaster.batches.array_plan import ArrayPlan, Floats, Int32s, numbers_below
from loadmaster.batches.bins import Bins, Regrouping, grouped
from loadmaster.batches.bounds import GIVEN_COSTS, MakespanBound, against_bound, gap_in_words, saving, score_figures
from loadmaster.batches.samples import Numbers
from loadmaster.errors import InputError
from loadmaster.files import arrays
from loadmaster.options import checked, count, switch
from loadmaster.results.document import Document, Profile, section
from loadmaster.results.wording import counted
from loadmaster.units import parse_count

_BYTES_A_SAMPLE = 36


class Balance(ArrayPlan, Regrouping, MakespanBound, frozen=True, kw_only=True):
    """The rank of each sample, and how near the slowest rank is to the best that is possible."""

    _KIND: ClassVar[str] = "balance"

    makespan: float
    """When the last rank finishes: its load, over its speed if speeds were given."""
    lower_bound: float
    """No assignment under the same rules has a smaller makespan."""
    baseline_makespan: float
    """That of equal slices of the samples in their order."""
    equal_counts: bool
    speeds: tuple[float, ...] | None
    version: str
    """The loadmaster that made it."""
    loads: Floats
    """The summed cost of each rank."""
    rank_of: Int32s

    def _groups(self) -> Bins:
        return grouped(self.rank_of, len(self.loads))

    def _is_whole(self) -> bool:
        return self.loads.ndim == 1 and numbers_below(self.rank_of, len(self.loads))

    def _heading(self) -> str:
        return f"{counted(len(self.rank_of), 'sample')} on {counted(len(self.loads), 'rank')}"

    def __repr__(self) -> str:
        return f"<Balance {self._heading()}, {self.gap:.4%} over the bound>"

    def _view(self, detail: bool) -> Document:
        before = self.baseline_makespan
        scores = against_bound(
            "makespan", {"equal slices": before, "balanced": self.makespan}, self.lower_bound, detail
        )
        counts = (
            "The ranks' counts differ by at most one."
            if self.equal_counts
            else "A rank may take any number of samples."
        )
        speeds = "Each rank has its own speed." if self.speeds else "All ranks are equally fast."
        return Document(
            kind="Balance",
            title=self._heading(),
            answer=f"The slowest rank finishes {saving(before, self.makespan)} sooner "
            "than if each took an equal slice of the samples in their order.",
            figures=score_figures("Slowest rank", before, self.makespan, self.lower_bound),
            certainty=[gap_in_words(self.optimal, self.gap)],
            sections=[
                section("The slowest rank, before and after", scores),
                section("Load of each rank", self._profile()) if detail and len(self.loads) else None,
            ],
            assumptions=[GIVEN_COSTS, speeds, counts] if detail else (),
            version=self.version,
        )

    def _profile(self) -> Profile:
        if self.speeds and (len(self.speeds) != len(self.loads) or min(self.speeds) <= 0):
            raise InputError("not a whole balance plan: it needs a speed above zero for each rank")
        before, bound = ("the slowest with equal slices", self.baseline_makespan), ("lower bound", self.lower_bound)
        times = self.loads / np.array(self.speeds or 1)
        return Profile(times, "Rank", "Load over speed" if self.speeds else "Load", "balanced", before, bound)


@checked()
def balance(
    costs: Numbers,
    ranks: Annotated[int, count("how many there are", most=limits.RANKS)],
    *,
    equal_counts: Annotated[bool, switch("give each rank as many samples")] = False,
    speeds: Numbers | None = None,
    groups: int | Numbers | None = None,
) -> Balance:
    """Shares samples over ranks with no cap on tokens. It is never worse than LPT.

    Args:
        costs: The work of each sample, such as its tokens or what a `CostModel` gives.
        ranks: How many ranks there are. Each gets a sample, unless there are too few, or it is too slow to be of use.
        equal_counts: Whether the ranks' numbers of samples (or of groups) may differ only by one.
        speeds: The relative speed of each rank.
        groups: Samples that stay together: a label for each sample, or a number of neighbours.
    """
    arrays.check_size(costs, "costs", bytes_each=_BYTES_A_SAMPLE)
    amounts = arrays.amounts(costs, "costs")
    rates = np.empty(0) if speeds is None else _speeds(speeds, idle=False)
    if speeds is not None and len(rates) != ranks:
        raise InputError(f"speeds must have one entry for each of the {ranks:,} ranks, not {len(rates):,}")

    if groups is None:
        rank_of, loads, lower_bound = _core.balance(amounts, ranks, equal_counts, rates)
    else:
        group_of = _group_of(groups, len(amounts), equal_counts)
        amounts = np.bincount(group_of, amounts).astype(np.float64)
        rank_of, loads, lower_bound = _core.balance(amounts, ranks, equal_counts, rates)
        rank_of = rank_of[group_of]
    edges = np.arange(ranks + 1) * len(amounts) // ranks
    slices = np.add.reduceat(np.append(amounts, 0), edges[:-1]) * (np.diff(edges) > 0)
    divisors = 1 if speeds is None else rates
    return Balance(
        makespan=float((loads / divisors).max()),
        lower_bound=lower_bound,
        baseline_makespan=float((slices / divisors).max()),
        equal_counts=equal_counts,
        speeds=None if speeds is None else tuple(rates.tolist()),
        version=_core.__version__,
        loads=loads,
        rank_of=rank_of,
    )


@checked()
def split_work(
    units: Annotated[int, count("of equal work", least=0, most=limits.UNITS)], speeds: Numbers
) -> tuple[int, ...]:
    """The whole units of equal work that each worker takes, so that the last finishes as early as possible.

    The answer is optimal. A worker may get none: one of speed 0, or one so slow that it would only hold others up.
    """
    rates = _speeds(speeds, idle=True)
    if not rates.any():
        raise InputError("speeds must have at least one worker whose speed is above 0")
    return tuple(_core.split_work(units, rates))


def _speeds(speeds: Numbers, *, idle: bool) -> Floats:
    arrays.check_size(speeds, "speeds", most=limits.RANKS, bytes_each=0)
    rates = arrays.amounts(speeds, "speeds")
    least, most = limits.SPEEDS
    if (wrong := (rates > most) | ((rates < least) & ~(idle & (rates == 0)))).any():
        raise InputError(f"speeds[{wrong.argmax()}] must be from {least:g} to {most:g}, not {rates[wrong.argmax()]:g}")
    return rates


def _group_of(groups: object, samples: int, equal_counts: bool) -> Int32s:
    """Groups are numbered as they first appear, so that the plan does not depend on how they are named."""
    if isinstance(groups, numbers.Number):
        size = parse_count(groups, "groups", most=limits.SAMPLES)
        if samples % size:
            raise InputError(f"groups is {size:,}, which does not divide the {counted(samples, 'sample')}")
        return np.arange(samples, dtype=np.int32) // size
    labels = arrays.as_array(groups, "groups")
    arrays.one_each(labels, "groups", samples)
    if labels.dtype.kind == "f" and (missing := np.isnan(labels)).any():
        raise InputError(f"groups[{missing.argmax()}] is missing: every sample needs a label")
    try:
        _, first, label_of, sizes = np.unique(labels, return_index=True, return_inverse=True, return_counts=True)
    except (TypeError, ValueError, ArithmeticError):
        raise InputError("groups must be labels of one kind, such as all numbers or all text") from None
    if equal_counts and samples and sizes.min() != sizes.max():
        raise InputError(
            f"equal_counts needs groups of one size, but they have {sizes.min():,} to {sizes.max():,} samples"
        )
    return first.argsort().argsort().astype(np.int32)[label_of]
