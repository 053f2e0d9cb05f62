"""Regrouping the samples of a step over ranks, under a hard cap on each row's tokens."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, get_args

import msgspec
import numpy as np

from loadmaster import _core, limits
from loadmaster.batches import pricing
from loadmaster.batches import samples as checks
from loadmaster.batches.array_plan import Int32s, read_only
from loadmaster.batches.bins import Bins, grouped
from loadmaster.batches.custom import BatchProblem, CustomAlgorithm
from loadmaster.batches.plan import BatchPlan
from loadmaster.batches.samples import Numbers
from loadmaster.batches.window import BYTES_A_SAMPLE, Assignment, Window, fewest_bins, listed_bins
from loadmaster.errors import InputError
from loadmaster.results.wording import counted
from loadmaster.units import parse_count, parse_number
from loadmaster.words import parse_choice

Objective = Literal["makespan", "balance"]
_FREE = np.empty(0)
# Scores this near each other may be the same loads summed in another order. A balance is a squared deviation, so near
# zero its rounding error is no small share of it.
_SAME_SCORE = 1e-9
_SAME_BALANCE = 1e-20


class BatchPlanner:
    """Regroups samples so that the slowest rank finishes early. It never adds, drops, splits or defers one.

    Args:
        ranks: The data-parallel ranks.
        seq_len: The most tokens in a bin.
        bins_per_rank: The bins that each rank runs in a round. None is left empty.
        oversize: "alone" gives a sample that is longer than `seq_len` a bin to itself.
        budgets: Further caps on each bin, such as `{"patches": 4096}`.
        cost_model: What is balanced, if not tokens: a model, a `CostModel`, or a function of a sample's tokens.
        padding_cost: What a bin adds for its unused tokens: a cost a token, or a function of their number. By
            default it is the cost model's own `padding_cost` if it has one, and otherwise nothing.
        objective: "makespan" is a round's largest load, and "balance" the mean of `(load / mean - 1) ** 2`.
        algorithm: "refined" (LPT, then exchanges), "lpt", or an object with `assign(problem)`. That may also have
            `objective(loads)`, to score a round from its ranks' `llm` loads, or from any of `loads.parts`.
        min_gain: The reference is kept unless regrouping saves more than this share of its score.
    """

    def __init__(
        self,
        ranks: int,
        seq_len: int,
        *,
        bins_per_rank: int = 1,
        oversize: Literal["error", "alone"] = "error",
        budgets: Mapping[str, float] | None = None,
        cost_model: Any = None,
        padding_cost: Any = None,
        objective: Objective = "makespan",
        algorithm: Any = "refined",
        min_gain: float = 0.0,
    ) -> None:
        self._ranks = parse_count(ranks, "ranks", most=limits.RANKS)
        self._seq_len = parse_count(seq_len, "seq_len", most=limits.SAMPLE_TOKENS)
        self._bins_per_rank = parse_count(bins_per_rank, "bins_per_rank", most=limits.BINS // self._ranks)
        self._oversize = parse_choice(oversize, "oversize", ("error", "alone"))
        self._caps = checks.checked_caps(budgets)
        self._objective = parse_choice(objective, "objective", get_args(Objective))
        self._algorithm: str | CustomAlgorithm = (
            parse_choice(algorithm, "algorithm", ("refined", "lpt"))
            if isinstance(algorithm, str)
            else CustomAlgorithm(algorithm)
        )
        self._min_gain = parse_number(min_gain, "min_gain", least=0)
        if self._min_gain >= 1:
            raise InputError(f"min_gain must be below 1, as 0.02 is for 2%, not {self._min_gain:g}")
        self._cost_model = pricing.pricer(cost_model)
        if padding_cost is None:
            padding_cost = getattr(cost_model, "padding_cost", None)
        self._padding = pricing.padding_table(padding_cost, self._seq_len)

    @property
    def bin_count(self) -> int:
        """The bins of one round, on all ranks."""
        return self._ranks * self._bins_per_rank

    @property
    def token_budget(self) -> int:
        """The tokens that they can hold."""
        return self.bin_count * self._seq_len

    def padding_cost(self, tokens: int) -> float:
        """What a bin with this many unused tokens adds to its rank's load."""
        tokens = parse_count(tokens, "tokens", least=0, most=self._seq_len)
        return float(self._padding["llm"][tokens]) if self._padding else 0.0

    def plan(
        self,
        lengths: Numbers,
        *,
        reference: Iterable[Sequence[int]] | None = None,
        costs: Numbers | Mapping[str, Numbers] | None = None,
        features: Mapping[str, Numbers] | None = None,
        footprints: Mapping[str, Numbers] | None = None,
        rounds: int | None = None,
        step: int = 0,
    ) -> BatchPlan:
        """Plans one round, or a window of several with one decision for all.

        Args:
            lengths: The tokens of each sample. A sample is known by its index here.
            reference: The caller's own valid bins of those indices, by round, then rank, then bin.
            costs: The cost of each sample in place of a cost model, or that for each of its parts.
            features: Further arguments of the cost model, each with a value for each sample.
            footprints: For each budget's name, what each sample takes of it.
            rounds: By default, as many as the reference has, or the fewest that the samples are packed into.
            step: The number of the first round.
        """
        lengths = checks.checked_lengths(lengths, BYTES_A_SAMPLE)
        if self._oversize == "error":
            remedy = "set oversize to 'alone', or use longer rows"
            checks.refuse_oversize(lengths, self._seq_len, f"seq_len {self._seq_len:,}", remedy)
        step = parse_count(step, "step", least=0, most=2**62)
        budgets = checks.checked_budgets(self._caps, footprints, len(lengths))
        parts = pricing.price(lengths, self._cost_model, costs, features)
        tokens = np.minimum(lengths, self._seq_len)
        window = Window(
            tokens, parts["llm"], self._padding.get("llm", _FREE), budgets, self._seq_len, 0, self._bins_per_rank
        )

        bins = None if reference is None else listed_bins(reference, "reference")
        window = window._replace(slots=self._ranks * self._rounds(rounds, bins, window))
        before = window.unbalanced() if bins is None else window.audit(bins, lengths, self._caps, "reference")
        candidate, lower_bound = self._candidate(window, before, lengths, parts)

        names = tuple(part for part in pricing.PARTS if part in parts or part in self._padding)
        part_costs = np.array([parts.get(part, np.zeros(len(lengths))) for part in names])
        priced = {
            part: window._replace(costs=part_costs[at], padding=self._padding.get(part, _FREE))
            for at, part in enumerate(names)
        }
        reference_loads, candidate_loads = (
            {part: priced[part].loads(layout) for part in names} for layout in (before, candidate)
        )
        reference_score, candidate_score = self._score(reference_loads), self._score(candidate_loads)
        custom = self._algorithm if isinstance(self._algorithm, CustomAlgorithm) else None
        objective = custom.objective_name if custom and custom.objective else self._objective
        gain = _gain(reference_score, candidate_score, objective)
        # Moving samples costs traffic. Without a reference, none of them is anywhere yet.
        accepted = bins is None or gain > self._min_gain
        chosen, loads = (candidate, candidate_loads) if accepted else (before, reference_loads)
        return BatchPlan(
            accepted=accepted,
            gain=gain,
            min_gain=self._min_gain,
            score=candidate_score if accepted else reference_score,
            candidate_score=candidate_score,
            reference_score=reference_score,
            lower_bound=lower_bound,
            objective=objective,
            algorithm=custom.name if custom else str(self._algorithm),
            step=step,
            ranks=self._ranks,
            bins_per_rank=self._bins_per_rank,
            seq_len=self._seq_len,
            budgets=self._caps,
            version=_core.__version__,
            parts=names,
            part_loads=np.array(list(loads.values())),
            reference_loads=reference_loads["llm"],
            part_costs=part_costs,
            lengths=lengths,
            bin_of=chosen.bin_of,
            order=self._bins(window, chosen).order if chosen.order is None else chosen.order,
        )

    def _rounds(self, rounds: object, reference: list[Any] | None, window: Window) -> int:
        if rounds is not None:
            return parse_count(rounds, "rounds", most=limits.SAMPLES // self.bin_count)
        if reference is None:
            return fewest_bins(window.tokens, self._seq_len, window.budgets, multiple=self.bin_count) // self.bin_count
        if len(reference) % self.bin_count:
            raise InputError(
                f"reference has {counted(len(reference), 'bin')}, which is not whole rounds of {self.bin_count:,}"
            )
        return len(reference) // self.bin_count

    def _candidate(
        self, window: Window, before: Assignment, lengths: Int32s, parts: pricing.Parts
    ) -> tuple[Assignment, float | None]:
        if not window.slots:
            return before, 0.0
        if isinstance(self._algorithm, str):
            return window.regroup(before, self._ranks, self._objective, self._algorithm)
        bins = self._bins(window, before)
        problem = BatchProblem(
            lengths=read_only(lengths.copy()),
            costs={part: read_only(costs.copy()) for part, costs in parts.items()},
            padding_costs={part: read_only(costs.copy()) for part, costs in self._padding.items()},
            footprints={
                name: read_only(window.budgets.table()[:, at].copy()) for at, (name, _) in enumerate(self._caps)
            },
            budgets=dict(self._caps),
            seq_len=self._seq_len,
            ranks=self._ranks,
            rounds=window.slots // self._ranks,
            bins_per_rank=self._bins_per_rank,
            reference=list(bins if before.order is None else Bins(before.order, bins.offsets)),
        )
        whose = f"the layout of {self._algorithm.name}"
        candidate = window.audit(listed_bins(self._algorithm.assign(problem), whose), lengths, self._caps, whose)
        if self._algorithm.objective:
            return candidate, None
        return candidate, window.regroup(candidate, self._ranks, self._objective, "lpt")[1]

    def _bins(self, window: Window, assignment: Assignment) -> Bins:
        return grouped(assignment.bin_of, window.slots * self._bins_per_rank)

    def _score(self, loads: pricing.Parts) -> float:
        if isinstance(self._algorithm, CustomAlgorithm) and self._algorithm.objective:
            return self._algorithm.score(loads, self._ranks)
        # The core's sum over no rounds is -0.
        return _core.score_loads(msgspec.json.encode(self._objective), loads["llm"], self._ranks) + 0.0

    def __repr__(self) -> str:
        bins, ranks = counted(self.bin_count, "bin"), counted(self._ranks, "rank")
        return f"<BatchPlanner {bins} of {counted(self._seq_len, 'token')} on {ranks}>"


def _gain(reference: float, candidate: float, objective: str) -> float:
    """The share of the reference's score that is saved. Rounding error is no reason to move samples."""
    noise = _SAME_BALANCE if objective == "balance" else 0.0
    if not reference or math.isclose(reference, candidate, rel_tol=_SAME_SCORE, abs_tol=noise):
        return 0.0
    return (reference - candidate) / reference
