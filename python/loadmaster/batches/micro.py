"""One rank's samples into balanced micro-batches under a cap on tokens."""

from typing import Any, ClassVar

import numpy as np

from loadmaster import _core
from loadmaster.batches import pricing
from loadmaster.batches import samples as checks
from loadmaster.batches.array_plan import ArrayPlan, Floats, Int32s, Int64s, numbers_below
from loadmaster.batches.bins import Regrouping
from loadmaster.batches.samples import NO_BUDGETS, Numbers
from loadmaster.batches.summary import against_bound
from loadmaster.batches.window import Window, fewest_bins
from loadmaster.records import limits
from loadmaster.records.units import parse_count


class MicroBatches(ArrayPlan, Regrouping, frozen=True, kw_only=True):
    """The lightest come first and last, where a pipeline is filling and draining."""

    KIND: ClassVar[str] = "micro_batches"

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

    def _groups(self) -> tuple[Int32s, Floats]:
        return self.batch_of, self.loads

    def _is_whole(self) -> bool:
        return self.loads.shape == self.tokens.shape == (self.count,) and numbers_below(self.batch_of, self.count)

    def _heading(self) -> str:
        return f"{len(self.batch_of):,} samples in {self.count:,} micro-batches of up to {self.max_tokens:,} tokens"

    def __repr__(self) -> str:
        return f"<MicroBatches {self._heading()}>"

    def __str__(self) -> str:
        scores = {"unbalanced": self.baseline_makespan, "balanced": self.makespan}
        return f"{self._heading()}\n\n{against_bound('heaviest', scores, self.lower_bound)}"


def count_micro_batches(lengths: Numbers, max_tokens: int, *, least: int = 0, multiple: int = 1) -> int:
    """How many `micro_batches` would make. Take the largest over the ranks, and pass that to it as `least`."""
    return _counted(lengths, max_tokens, least, multiple)[2]


def micro_batches(
    lengths: Numbers,
    max_tokens: int,
    *,
    least: int = 0,
    multiple: int = 1,
    cost_model: Any = None,
    costs: Numbers | None = None,
) -> MicroBatches:
    """Puts samples into the fewest micro-batches that it can, and balances those. None is empty or over the cap.

    Args:
        lengths: The tokens of each sample.
        max_tokens: The most tokens in a micro-batch.
        least: The fewest micro-batches.
        multiple: Their number is a multiple of this.
        cost_model: What is balanced, if not tokens: a model, a `CostModel`, or a function of a sample's tokens.
        costs: Or that, as a number for each sample.
    """
    tokens, max_tokens, count = _counted(lengths, max_tokens, least, multiple)
    amounts = pricing.price(tokens, pricing.pricer(cost_model), costs)["llm"]
    window = Window(tokens, amounts, np.empty(0), NO_BUDGETS, max_tokens, count, 1)
    before = window.unbalanced()
    balanced, lower_bound = window.regroup(before, count, "makespan", "even") if count else (before, 0.0)
    loads = window.loads(balanced)
    rising = loads.argsort(kind="stable")
    sequence = np.concatenate([rising[::2], rising[1::2][::-1]])
    batch_of = sequence.argsort().astype(np.int32)[balanced.bin_of]
    return MicroBatches(
        max_tokens=max_tokens,
        lower_bound=lower_bound,
        baseline_makespan=float(window.loads(before).max(initial=0)),
        version=_core.__version__,
        loads=loads[sequence],
        tokens=np.bincount(batch_of, tokens).astype(np.int64),
        batch_of=batch_of,
    )


def _counted(lengths: Numbers, max_tokens: object, least: object, multiple: object) -> tuple[Int32s, int, int]:
    cap = parse_count(max_tokens, "max_tokens", most=limits.SAMPLE_TOKENS)
    fewest = parse_count(least, "least", least=0, most=limits.BINS)
    step = parse_count(multiple, "multiple", most=limits.BINS)
    tokens = checks.checked_lengths(lengths)
    checks.refuse_oversize(tokens, cap, f"max_tokens {cap:,}", "raise max_tokens")
    return tokens, cap, fewest_bins(tokens, cap, NO_BUDGETS, least=fewest, multiple=step)
