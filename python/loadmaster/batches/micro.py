"""One rank's samples into balanced micro-batches under a cap on tokens."""

from typing import Annotated, Any, ClassVar

import numpy as np

from loadmaster import _core, limits
from loadmaster.batches import pricing
from loadmaster.batches import samples as checks
from loadmaster.batches.array_plan import ArrayPlan, Floats, Int32s, Int64s, numbers_below
from loadmaster.batches.bins import Bins, Regrouping, grouped
from loadmaster.batches.bounds import GIVEN_COSTS, MakespanBound, against_bound, gap_in_words, saving, score_figures
from loadmaster.batches.samples import NO_BUDGETS, Numbers
from loadmaster.batches.window import BYTES_A_SAMPLE, Window, fewest_bins
from loadmaster.errors import warn
from loadmaster.options import checked, count
from loadmaster.results.document import Document, Profile, section
from loadmaster.results.wording import counted

_MAX_TOKENS = count("the most tokens in a micro-batch", most=limits.SAMPLE_TOKENS)
_MIN_COUNT = count("the fewest micro-batches", least=0, most=limits.BINS)
_COUNT_MULTIPLE = count("their number is a multiple of this", most=limits.BINS)


class MicroBatches(ArrayPlan, Regrouping, MakespanBound, frozen=True, kw_only=True):
    """The lightest come first and last, where a pipeline is filling and draining."""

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
    batch_of: Int32s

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
            assumptions=[GIVEN_COSTS] if detail else (),
            version=self.version,
        )


@checked()
def count_micro_batches(
    lengths: Numbers,
    max_tokens: Annotated[int, _MAX_TOKENS],
    *,
    min_count: Annotated[int, _MIN_COUNT] = 0,
    count_multiple: Annotated[int, _COUNT_MULTIPLE] = 1,
) -> int:
    """How many `micro_batches` would make. Take the largest over the ranks, and pass that to it as `min_count`."""
    return _checked(lengths, max_tokens, min_count, count_multiple)[1]


@checked()
def micro_batches(
    lengths: Numbers,
    max_tokens: Annotated[int, _MAX_TOKENS],
    *,
    min_count: Annotated[int, _MIN_COUNT] = 0,
    count_multiple: Annotated[int, _COUNT_MULTIPLE] = 1,
    cost_model: Any = None,
    costs: Numbers | None = None,
) -> MicroBatches:
    """Puts samples into the fewest micro-batches that it can, and balances those. None is over the cap.

    None is empty either, unless more are asked for than there are samples. That is a warning, because an error on
    one rank would leave the others waiting.

    Args:
        lengths: The tokens of each sample.
        max_tokens: The most tokens in a micro-batch.
        min_count: The fewest micro-batches.
        count_multiple: Their number is a multiple of this.
        cost_model: What is balanced, if not tokens: a model, a `CostModel`, or a function of a sample's tokens.
        costs: Or that, as a number for each sample.
    """
    tokens, count = _checked(lengths, max_tokens, min_count, count_multiple)
    amounts = pricing.price(tokens, pricing.pricer(cost_model), costs)["llm"]
    filled = min(count, len(tokens))
    if filled < count:
        samples, batches = counted(filled, "sample"), counted(count, "micro-batch")
        warn(f"only {samples} for {batches}, which leaves {count - filled:,} empty")
    window = Window(tokens, amounts, np.empty(0), NO_BUDGETS, max_tokens, filled, 1)
    before = window.unbalanced()
    balanced, lower_bound = window.regroup(before, filled, "makespan", "even") if filled else (before, 0.0)
    loads = np.concatenate([window.loads(balanced), np.zeros(count - filled)])
    rising = loads.argsort(kind="stable")
    sequence = np.concatenate([rising[::2], rising[1::2][::-1]])
    batch_of = sequence.argsort().astype(np.int32)[balanced.bin_of]
    return MicroBatches(
        max_tokens=max_tokens,
        lower_bound=lower_bound,
        baseline_makespan=float(window.loads(before).max(initial=0)),
        version=_core.__version__,
        loads=loads[sequence],
        tokens=np.bincount(batch_of, tokens, count).astype(np.int64),
        batch_of=batch_of,
    )


def _checked(lengths: Numbers, cap: int, fewest: int, multiple: int) -> tuple[Int32s, int]:
    tokens = checks.checked_lengths(lengths, BYTES_A_SAMPLE)
    checks.refuse_oversize(tokens, cap, f"max_tokens {cap:,}", "raise max_tokens")
    return tokens, fewest_bins(tokens, cap, NO_BUDGETS, least=fewest, multiple=multiple)
