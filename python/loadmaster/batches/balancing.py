"""Work shared out so that the last to finish is early: samples over ranks or micro-batches, and units over workers."""

import numbers
from typing import Annotated, Any, ClassVar

import numpy as np

from loadmaster import _core, limits
from loadmaster.batches.array_plan import (
    GIVEN_COSTS,
    ArrayPlan,
    Bins,
    Floats,
    Int32s,
    Int64s,
    Regrouping,
    against_bound,
    gap_in_words,
    grouped,
    numbers_below,
    saving,
    score_figures,
)
from loadmaster.batches.cost_model import Costs, CostSource, sample_costs
from loadmaster.batches.planner import BYTES_A_SAMPLE, Window, fewest_bins
from loadmaster.batches.samples import NO_BUDGETS, Lengths, Numbers, checked_lengths, refuse_oversize
from loadmaster.errors import InputError, warn
from loadmaster.files import arrays
from loadmaster.options import Option, checked, count, switch
from loadmaster.results.document import Document, Profile, section
from loadmaster.results.wording import counted
from loadmaster.units import parse_count, shown


class _Makespan(Regrouping):
    """For a plan that has a makespan and a lower bound on it."""

    __slots__ = ()

    @property
    def optimal(self: Any) -> bool:
        """Whether it is proved that no assignment is better."""
        return bool(self.makespan <= self.lower_bound)

    @property
    def gap(self: Any) -> float:
        """How far the makespan is above the bound, as a share of it."""
        return float(self.makespan / self.lower_bound - 1) if self.lower_bound else 0.0


class Balance(ArrayPlan, _Makespan, frozen=True, kw_only=True):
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
    """The rank of each sample."""

    def _groups(self) -> Bins:
        return grouped(self.rank_of, len(self.loads))

    def _is_whole(self) -> bool:
        has_speeds = not self.speeds or (len(self.speeds) == self.loads.size and min(self.speeds) > 0)
        return has_speeds and self.loads.ndim == 1 and numbers_below(self.rank_of, len(self.loads))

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
            assumptions=[GIVEN_COSTS, speeds, counts],
            version=self.version,
        )

    def _profile(self) -> Profile:
        before, bound = ("the slowest with equal slices", self.baseline_makespan), ("lower bound", self.lower_bound)
        times = self.loads / np.array(self.speeds or 1)
        return Profile(times, "Rank", "Load over speed" if self.speeds else "Load", "balanced", before, bound)


def _read_speeds(speeds: Numbers, what: str) -> Floats:
    arrays.check_size(speeds, what, most=limits.RANKS, bytes_each=0)
    rates, (least, most) = arrays.amounts(speeds, what), limits.SPEEDS
    if (wrong := (rates > most) | ((rates < least) & (rates > 0))).any():
        raise InputError(f"{what}[{wrong.argmax()}] must be from {least:g} to {most:g}, not {rates[wrong.argmax()]:g}")
    return rates


_GROUPS = Option("samples that stay together: a label for each sample, or a number of neighbours")


@checked()
def balance(
    costs: Annotated[Numbers, Option("the work of each sample, from 0: its tokens, or what a `CostModel` gives")],
    ranks: Annotated[int, count("the ranks to share them over", most=limits.RANKS)],
    *,
    equal_counts: Annotated[bool, switch("the ranks' numbers of samples, or of groups, differ by one at most")] = False,
    speeds: Annotated[Numbers | None, Option("each rank's relative speed, above 0", read=_read_speeds)] = None,
    groups: Annotated[int | Numbers | None, _GROUPS] = None,
) -> Balance:
    """Shares samples over ranks with no cap on tokens. It is never worse than LPT.

    Each rank gets a sample, unless there are too few, or it is too slow to be of use.
    """
    arrays.check_size(costs, "costs", bytes_each=36)
    costs = arrays.amounts(costs, "costs")
    if speeds is not None and (len(speeds) != ranks or not speeds.all()):
        raise InputError(f"speeds must have an entry above 0 for each of the {ranks:,} ranks, not {shown(speeds)}")
    if groups is not None:
        groups = _group_of(groups, len(costs), equal_counts)
        costs = np.bincount(groups, costs).astype(np.float64)
    found = _core.balance(costs, ranks, equal_counts, np.empty(0) if speeds is None else speeds)
    if groups is not None:
        found["rank_of"] = found["rank_of"][groups]
    speeds = None if speeds is None else tuple(speeds.tolist())
    return Balance(**found, equal_counts=equal_counts, speeds=speeds, version=_core.__version__)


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


@checked()
def split_work(
    units: Annotated[int, count("the equal units of work to share out", least=0, most=limits.UNITS)],
    speeds: Annotated[Numbers, Option("each worker's relative speed, which may be 0", read=_read_speeds)],
) -> tuple[int, ...]:
    """The whole units of equal work that each worker takes, so that the last finishes as early as possible.

    The answer is optimal. A worker may get none: one of speed 0, or one so slow that it would only hold others up.
    """
    if not speeds.any():
        raise InputError("speeds must have at least one worker whose speed is above 0")
    return tuple(_core.split_work(units, speeds))


class MicroBatches(ArrayPlan, _Makespan, frozen=True, kw_only=True):
    """The micro-batch of each sample. The lightest come first and last, where a pipeline is filling and draining."""

    _KIND: ClassVar[str] = "micro_batches"

    max_tokens: int
    lower_bound: float
    """With this many micro-batches, the heaviest can be no lighter."""
    baseline_makespan: float
    """The heaviest, had they been filled with no thought for cost."""
    version: str
    """The loadmaster that made it."""
    loads: Floats
    """The summed cost of each micro-batch."""
    tokens: Int64s
    """The tokens in each."""
    batch_of: Int32s
    """The micro-batch of each sample."""

    @property
    def count(self) -> int:
        """How many there are."""
        return len(self.loads)

    @property
    def makespan(self) -> float:
        """The load of the heaviest."""
        return float(self.loads.max(initial=0))

    def _groups(self) -> Bins:
        return grouped(self.batch_of, self.count)

    def _is_whole(self) -> bool:
        return self.loads.shape == self.tokens.shape == (self.count,) and numbers_below(self.batch_of, self.count)

    def _heading(self) -> str:
        samples, batches = counted(len(self.batch_of), "sample"), counted(self.count, "micro-batch")
        return f"{samples} in {batches} of up to {counted(self.max_tokens, 'token')}"

    def __repr__(self) -> str:
        return f"<MicroBatches {self._heading()}>"

    def _view(self, detail: bool) -> Document:
        before, bound = self.baseline_makespan, self.lower_bound
        scores = against_bound("heaviest", {"unbalanced": before, "balanced": self.makespan}, bound, detail)
        sections = [section("The heaviest micro-batch, before and after", scores)]
        if detail and self.count:
            loads = Profile(
                self.loads, "Micro-batch", "Load", "balanced", ("the heaviest before", before), ("lower bound", bound)
            )
            tokens = Profile(self.tokens, "Micro-batch", "Tokens", "tokens", limit=("cap", self.max_tokens))
            order = "The lightest come first and last, where a pipeline is filling and draining."
            sections += [section("Load of each micro-batch", order, loads), section("How full they are", tokens)]
        return Document(
            kind="Micro-batches",
            title=self._heading(),
            answer=f"The heaviest micro-batch is {saving(before, self.makespan)} lighter "
            "than if they were filled with no thought for cost.",
            figures=score_figures("Heaviest load", before, self.makespan, bound),
            certainty=[gap_in_words(self.optimal, self.gap), "The bound is for this number of micro-batches."],
            sections=sections,
            assumptions=[GIVEN_COSTS],
            version=self.version,
        )


_MaxTokens = Annotated[int, count("the most tokens in a micro-batch", most=limits.SAMPLE_TOKENS)]
_MinCount = Annotated[int, count("the fewest micro-batches", least=0, most=limits.BINS)]
_CountMultiple = Annotated[int, count("their number is a multiple of this", most=limits.BINS)]


@checked()
def count_micro_batches(
    lengths: Lengths, max_tokens: _MaxTokens, *, min_count: _MinCount = 0, count_multiple: _CountMultiple = 1
) -> int:
    """How many `micro_batches` would make. Take the largest over the ranks, and pass that to it as `min_count`."""
    return fewest_bins(_fitting(lengths, max_tokens), max_tokens, NO_BUDGETS, least=min_count, multiple=count_multiple)


@checked()
def micro_batches(
    lengths: Lengths,
    max_tokens: _MaxTokens,
    *,
    min_count: _MinCount = 0,
    count_multiple: _CountMultiple = 1,
    cost_model: CostSource = None,
    costs: Costs = None,
) -> MicroBatches:
    """Puts samples into the fewest micro-batches that it can, and balances those. None is over the cap.

    None is empty either, unless more are asked for than there are samples. That is a warning, because an error on
    one rank would leave the others waiting.
    """
    tokens = _fitting(lengths, max_tokens)
    count = fewest_bins(tokens, max_tokens, NO_BUDGETS, least=min_count, multiple=count_multiple)
    filled, costs = min(count, len(tokens)), sample_costs(tokens, cost_model, costs)["llm"]
    if filled < count:
        samples, batches = counted(filled, "sample"), counted(count, "micro-batch")
        warn(f"only {samples} for {batches}, which leaves {count - filled:,} empty")
    window = Window(tokens, costs, np.empty(0), NO_BUDGETS, max_tokens, filled, 1)
    before = window.unbalanced()
    balanced, lower_bound = window.regroup(before, filled, "makespan", "even") if filled else (before, 0.0)
    loads = np.concatenate([_core.slot_loads(window, balanced), np.zeros(count - filled)])
    rising = loads.argsort(kind="stable")
    sequence = np.concatenate([rising[::2], rising[1::2][::-1]])
    batch_of = sequence.argsort().astype(np.int32)[balanced]
    return MicroBatches(
        max_tokens=max_tokens,
        lower_bound=lower_bound,
        baseline_makespan=float(_core.slot_loads(window, before).max(initial=0)),
        version=_core.__version__,
        loads=loads[sequence],
        tokens=np.bincount(batch_of, tokens, count).astype(np.int64),
        batch_of=batch_of,
    )


def _fitting(lengths: Numbers, max_tokens: int) -> Int32s:
    tokens = checked_lengths(lengths, BYTES_A_SAMPLE)
    refuse_oversize(tokens, max_tokens, f"max_tokens {max_tokens:,}", "raise max_tokens")
    return tokens
