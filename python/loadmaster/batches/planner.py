"""Regrouping the samples of a step over ranks, under a hard cap on each row's tokens."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec
import numpy as np

from loadmaster import _core, limits
from loadmaster.batches import samples as arguments
from loadmaster.batches.array_plan import (
    GIVEN_COSTS,
    ArrayPlan,
    Bins,
    Flags,
    Floats,
    Int32s,
    Int64s,
    Regrouping,
    against_bound,
    gap_in_words,
    grouped,
    numbers_below,
    read_only,
    score_figures,
)
from loadmaster.batches.cost_model import PARTS, CostSource, Parts, padding_table, read_cost_model, sample_costs
from loadmaster.batches.samples import Budgets, Caps, Numbers
from loadmaster.errors import InfeasibleError, InputError, naming
from loadmaster.files import arrays
from loadmaster.options import Option, checked, choice, count, number
from loadmaster.record import Record
from loadmaster.results.document import Document, Histogram, Profile, Section, Table, section
from loadmaster.results.wording import counted
from loadmaster.units import parse_count, parse_number, shown
from loadmaster.words import parse_choice

BYTES_A_SAMPLE = 100
"""About what regrouping takes."""
Objective = Literal["makespan", "balance"]
_FREE = np.empty(0)


class Window(NamedTuple):
    """The samples of one or more rounds. An assignment is the bin of each."""

    tokens: Int32s
    """An oversize sample counts as `seq_len`, which keeps it alone and free of padding."""
    costs: Floats
    padding: Floats
    budgets: Budgets
    seq_len: int
    slots: int
    """The ranks times the rounds."""
    bins_per_slot: int

    def audit(self, bins: list[Any], lengths: Int32s, whose: str) -> tuple[Int32s, Int32s]:
        """The assignment that `bins` state and their order, if they have each sample once and keep to every limit."""
        with naming(whose):
            # The core copies them before it looks at them, and names a slip of a few.
            if (entries := sum(filter(None, map(arrays.size_of, bins)))) > 2 * len(lengths):
                raise InputError(f"it lists {counted(entries, 'sample')}, but there are {len(lengths):,}")
            try:
                bin_of, order = _core.audit_bins(self, lengths, [name for name, _ in self.budgets.by_name], bins)
            except (TypeError, OverflowError):
                raise InputError(f"it must be a list of bins of sample indices, not {shown(bins)}") from None
        return bin_of, order

    def unbalanced(self) -> Int32s:
        """Any valid assignment."""
        bins = self.slots * self.bins_per_slot
        if len(self.tokens) < bins:
            raise InfeasibleError(
                f"{counted(len(self.tokens), 'sample')} cannot fill {counted(bins, 'bin')}, "
                "none of which may be empty: plan more samples at a time, or fewer bins"
            )
        bin_of, fewest = _core.unbalanced_bins(self)
        if bin_of is None:
            raise InfeasibleError(
                f"the samples take {fewest:,} bins of {self.seq_len:,} tokens at the tightest packing found, and "
                f"there is room for {bins:,}: plan fewer samples at a time, or more rounds"
            )
        return bin_of

    def regroup(self, start: Int32s, ranks: int, objective: str, algorithm: str) -> tuple[Int32s, float]:
        """The best assignment that a built-in algorithm finds, and a bound on the score."""
        return _core.regroup(self, msgspec.json.encode((ranks, objective, algorithm)), start)


def fewest_bins(tokens: Int32s, seq_len: int, budgets: Budgets, *, least: int = 0, multiple: int = 1) -> int:
    """The fewest bins that the samples are packed into, raised to `least` and to a multiple."""
    packed = _core.fewest_bins(tokens, seq_len, budgets)
    return -(-max(packed, least) // multiple) * multiple


def _listed_bins(bins: object, whose: str) -> list[Any]:
    """Bins from any iterable."""
    if not isinstance(bins, Iterable) or isinstance(bins, str | bytes):
        raise InputError(f"{whose} must be a list of bins, each a list of sample indices, not {shown(bins)}")
    return arrays.listed(bins, whose)


class Round(Record, frozen=True):
    """What the ranks run together."""

    step: int
    bins: list[list[list[int]]]
    """For each rank, the samples of each of its bins."""
    loads: list[float]
    """The load of each rank."""


class BatchPlan(ArrayPlan, Regrouping, frozen=True, kw_only=True):
    """The bin of each sample, and what regrouping saved. Bins are numbered by round, then rank, then within it."""

    _KIND: ClassVar[str] = "batches"

    accepted: bool
    """Whether the candidate is in force. If not, this is the reference, untouched."""
    gain: float
    """The share of the reference's score that the candidate saves."""
    min_gain: float
    score: float
    """That of the layout in force. Lower is better, and a window has the sum over its rounds."""
    candidate_score: float
    reference_score: float
    """That of the caller's reference, or without one, of bins filled with no thought for cost."""
    lower_bound: float | None
    """No layout scores less. It is unknown for a custom objective."""
    objective: str
    algorithm: str
    step: int
    """That of the first round."""
    ranks: int
    bins_per_rank: int
    seq_len: int
    budgets: Caps
    version: str
    """The loadmaster that made it."""
    parts: tuple[str, ...]
    """The parts of the cost that were given, `llm` first."""
    part_loads: Floats
    """For each of `parts`, the load of each rank in each round, padding included."""
    reference_loads: Floats
    """The reference's `loads`."""
    part_costs: Floats
    """For each of `parts`, the cost of each sample."""
    lengths: Int32s
    bin_of: Int32s
    order: Int32s
    """The samples, bin after bin."""

    @property
    def loads(self) -> Floats:
        """The load of each rank in each round, in the part that is balanced."""
        return self.part_loads[0, :]

    @property
    def costs(self) -> Floats:
        """The cost of each sample, in that part."""
        return self.part_costs[0, :]

    @cached_property
    def rank_of(self) -> Int32s:
        """The rank of each sample."""
        return read_only(self.bin_of // self.bins_per_rank % self.ranks)

    @cached_property
    def round_of(self) -> Int32s:
        """The round of each sample, from 0."""
        return read_only(self.bin_of // (self.bins_per_rank * self.ranks))

    @cached_property
    def bins(self) -> Bins:
        """The samples of each bin."""
        return Bins(self.order, grouped(self.bin_of, len(self.loads) * self.bins_per_rank).offsets)

    @cached_property
    def bin_tokens(self) -> Int64s:
        """The tokens in each bin."""
        return read_only(np.bincount(self.bin_of, self.lengths).astype(np.int64))

    @property
    def is_oversized(self) -> Flags:
        """For each bin, whether it is one sample that is longer than `seq_len`."""
        return self.bin_tokens > self.seq_len

    @property
    def oversized(self) -> int:
        """The samples that are too long for a bin."""
        return int(np.count_nonzero(self.lengths > self.seq_len))

    @property
    def rounds(self) -> tuple[Round, ...]:
        """The plan of each round, with consecutive steps."""
        slots = [
            self.bins[first : first + self.bins_per_rank] for first in range(0, len(self.bins), self.bins_per_rank)
        ]
        return tuple(
            Round(step, slots[first : first + self.ranks], self.loads[first : first + self.ranks].tolist())
            for step, first in enumerate(range(0, len(slots), self.ranks), self.step)
        )

    @property
    def gap(self) -> float | None:
        """How far the score is above the bound, as a share of it. None where the bound is unknown or 0."""
        return self.score / self.lower_bound - 1 if self.lower_bound else None

    @property
    def optimal(self) -> bool:
        """Whether it is proved that no layout scores less."""
        return self.lower_bound is not None and self.score <= self.lower_bound

    def _groups(self) -> Bins:
        return Bins(self.order, self.bins.offsets[:: self.bins_per_rank])

    def _is_whole(self) -> bool:
        slots, samples = self.reference_loads.size, self.lengths.size
        return (
            1 <= self.ranks * self.bins_per_rank <= limits.BINS
            and slots % self.ranks == 0
            and slots * self.bins_per_rank <= samples
            and self.parts[:1] == ("llm",)
            and (self.part_loads.shape, self.part_costs.shape) == ((len(self.parts), slots), (len(self.parts), samples))
            and self.lengths.shape == self.bin_of.shape == self.order.shape
            and numbers_below(self.bin_of, slots * self.bins_per_rank)
            and numbers_below(self.order, samples)
            and bool((np.diff(self.bin_of[self.order]) >= 0).all() and (np.bincount(self.order) == 1).all())
            and bool(np.diff(self.bins.offsets).all())
        )

    def __repr__(self) -> str:
        decision = "regrouped" if self.accepted else "reference kept"
        samples, ranks = counted(len(self.lengths), "sample"), counted(self.ranks, "rank")
        return f"<BatchPlan {samples} on {ranks}, {decision}, gain {self.gain:.2%}>"

    def _decision(self) -> str:
        gain = "under 0.01%" if 0 < self.gain < 1e-4 else f"{self.gain:.2%}"
        if not self.accepted:
            return f"The gain of {gain} is not above {self.min_gain:.2%}, so the reference is kept."
        if self.gain > self.min_gain:
            return f"The gain of {gain} is used."
        return "No reference was given, so the new layout is used."

    def _view(self, detail: bool) -> Document:
        rounds = len(self.loads) // self.ranks
        scores = {"reference": self.reference_score, self.algorithm: self.candidate_score}
        compared = against_bound(self.objective, scores, self.lower_bound, detail)
        sections = [section("The score, before and after", compared)]
        if len(self.parts) > 1 and rounds:
            figures = zip(self.parts, self.part_loads.mean(axis=1), self.part_loads.max(axis=1), strict=True)
            rows = [[part, f"{mean:,.7g}", f"{largest:,.7g}"] for part, mean, largest in figures]
            sections.append(section("The parts of the cost", Table(["part", "mean load", "largest"], rows)))
        score = "the slowest rank's load, summed over the rounds" if self.objective == "makespan" else self.objective
        rules = [
            GIVEN_COSTS,
            f"Each rank takes {counted(self.bins_per_rank, 'bin')} a round.",
            *(f"A bin has at most {cap:,g} of {name}." for name, cap in self.budgets),
            f"The score is {score}, and the algorithm {self.algorithm}.",
            "The reference is the caller's own grouping, or without one, bins filled with no thought for cost.",
        ]
        too_long = f"{counted(self.oversized, 'sample')} too long for a bin, and alone in one."
        return Document(
            kind="Batch plan",
            title=f"{counted(len(self.lengths), 'sample')} in {counted(len(self.bins), 'bin')} "
            f"of {counted(self.seq_len, 'token')}",
            subtitle=f"on {counted(self.ranks, 'rank')}{f' for {rounds:,} rounds' if rounds != 1 else ''}",
            answer="The samples are regrouped to lower the score. " * self.accepted + self._decision(),
            figures=score_figures("Score", self.reference_score, self.score, self.lower_bound),
            certainty=[gap_in_words(self.optimal, self.gap)],
            sections=sections + self._charts() if detail and rounds else sections,
            warnings=[too_long] if self.oversized else (),
            assumptions=rules,
            version=self.version,
        )

    def _charts(self) -> list[Section]:
        across = "Rank" if len(self.loads) == self.ranks else f"Ranks, round after round, {self.ranks:,} to each"
        loads = Profile(self.loads, across, "Load", "after", ("before", self.reference_loads.ravel()))
        tokens = Profile(self.bin_tokens, "Bin", "Tokens", "tokens", limit=("a full bin", self.seq_len))
        lengths = Histogram(*np.unique(self.lengths, return_counts=True), "Tokens in a sample", "Samples")
        return [
            section("Load of each rank, before and after", loads),
            section("How full the bins are", tokens),
            section("Lengths of the samples", lengths),
        ]


class BatchProblem(Record, frozen=True, kw_only=True, eq=False):
    """What a custom algorithm's `assign` is given. The arrays are read-only."""

    lengths: Int32s
    costs: Mapping[str, Floats]
    """For `llm` and each other part that was given, the cost of each sample."""
    padding_costs: Mapping[str, Floats]
    """For each part that padding has, the cost of each amount of it."""
    footprints: Mapping[str, Floats]
    budgets: Mapping[str, float]
    seq_len: int
    ranks: int
    rounds: int
    bins_per_rank: int
    reference: list[list[int]]
    """A valid layout: the caller's if there is one."""


class RoundLoads(list[float]):
    """What a custom algorithm's `objective` is given: each rank's `llm` load in one round."""

    parts: Mapping[str, list[float]]
    """For `llm` and each other part that was given, each rank's load."""

    def __init__(self, parts: Mapping[str, list[float]]) -> None:
        super().__init__(parts["llm"])
        self.parts = parts


def _read_algorithm(algorithm: Any, what: str) -> Any:
    if isinstance(algorithm, str):
        return parse_choice(algorithm, what, ("refined", "lpt"))
    if not callable(getattr(algorithm, "assign", None)) or isinstance(algorithm, type):
        raise InputError(f"{what} must be 'refined', 'lpt' or an object with assign, not {shown(algorithm)}")
    if (objective := getattr(algorithm, "objective", None)) is not None and not callable(objective):
        raise InputError(f"the algorithm's objective must be a function of loads, not {shown(objective)}")
    arguments.check_name(getattr(algorithm, "objective_name", "custom"), "the algorithm's objective")
    return algorithm


_ALGORITHM = Option(
    '"refined" (LPT, then exchanges), "lpt", or an object with `assign(problem)`, and perhaps `objective(loads)` and '
    "`objective_name`",
    read=_read_algorithm,
)
_OBJECTIVE = choice("a round's score, which is its largest load or the mean of `(load / mean - 1) ** 2`", Objective)
_OVERSIZE = choice("what becomes of a sample longer than a bin", Literal["error", "alone"])
_PADDING_COST = Option(
    "what a bin adds for its unused tokens: a cost a token, or a function of their number, which is called for every "
    "number at once; by default the cost model's `padding_cost`, if it has one"
)
_MIN_GAIN = number("keep the reference unless regrouping saves more than this share of its score", "X", least=0, most=1)
_REFERENCE = Option("the caller's own valid bins of sample indices: one flat list, by round, then rank, then bin")
_COSTS = Option(f"the cost of each sample in place of a cost model, or that for each of its parts: {', '.join(PARTS)}")
_FEATURES = Option("further keywords of the cost model, each with a value for each sample")
_ROUNDS = count(
    "how many to plan; by default the reference's, or the fewest that hold the samples", most=limits.SAMPLES
)


class BatchPlanner:
    """Regroups samples so that the slowest rank finishes early. It never adds, drops, splits or defers one.

    A bin is a row of at most `seq_len` tokens. In a round, each rank runs its bins and then waits for the others.
    """

    @checked()
    def __init__(
        self,
        ranks: Annotated[int, count("data-parallel ranks", most=limits.RANKS)],
        seq_len: arguments.Capacity,
        *,
        bins_per_rank: Annotated[int, count("the bins that a rank runs in a round, none empty", most=limits.BINS)] = 1,
        oversize: Annotated[Literal["error", "alone"], _OVERSIZE] = "error",
        budgets: arguments.BudgetCaps = None,
        cost_model: CostSource = None,
        padding_cost: Annotated[Any, _PADDING_COST] = None,
        objective: Annotated[Objective, _OBJECTIVE] = "makespan",
        algorithm: Annotated[Any, _ALGORITHM] = "refined",
        min_gain: Annotated[float, _MIN_GAIN] = 0.0,
    ) -> None:
        if min_gain == 1:
            raise InputError("min_gain must be below 1, as 0.02 is for 2%")
        self._ranks, self._seq_len, self._oversize, self._budgets = ranks, seq_len, oversize, budgets
        self._bins_per_rank = parse_count(bins_per_rank, "bins_per_rank", most=limits.BINS // ranks)
        self._algorithm, self._min_gain = algorithm, min_gain
        self._own_objective = getattr(algorithm, "objective", None)
        self._objective: str = getattr(algorithm, "objective_name", "custom") if self._own_objective else objective
        self._cost_model = None if cost_model is None else read_cost_model(cost_model)
        padding_cost = getattr(cost_model, "padding_cost", None) if padding_cost is None else padding_cost
        self._padding = padding_table(padding_cost, seq_len)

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

    @checked()
    def plan(
        self,
        lengths: arguments.Lengths,
        *,
        reference: Annotated[Iterable[Sequence[int]] | None, _REFERENCE] = None,
        costs: Annotated[Numbers | Mapping[str, Numbers] | None, _COSTS] = None,
        features: Annotated[Mapping[str, Numbers] | None, _FEATURES] = None,
        footprints: arguments.Footprints = None,
        rounds: Annotated[int | None, _ROUNDS] = None,
        step: Annotated[int, count("the number of the first round", least=0, most=2**62)] = 0,
    ) -> BatchPlan:
        """Plans one round, or a window of several with the sum of their scores and one decision for all.

        Raises InfeasibleError if the samples do not fit, or are fewer than the bins.
        """
        lengths = arguments.checked_lengths(lengths, BYTES_A_SAMPLE)
        if self._oversize == "error":
            remedy = "set oversize to 'alone', or use longer rows"
            arguments.refuse_oversize(lengths, self._seq_len, f"seq_len {self._seq_len:,}", remedy)
        budgets = arguments.checked_budgets(self._budgets, footprints, len(lengths))
        parts = sample_costs(lengths, self._cost_model, costs, features)
        tokens, padding = np.minimum(lengths, self._seq_len), self._padding.get("llm", _FREE)
        bins = None if reference is None else _listed_bins(reference, "reference")
        slots = self._ranks * self._rounds(rounds, bins, tokens, budgets)
        window = Window(tokens, parts["llm"], padding, budgets, self._seq_len, slots, self._bins_per_rank)
        before = (
            self._in_order(window.unbalanced(), slots) if bins is None else window.audit(bins, lengths, "reference")
        )
        candidate, lower_bound = self._candidate(window, before, lengths, parts) if slots else (before, 0.0)

        names = tuple(part for part in PARTS if part in parts or part in self._padding)
        by_part = {"llm": window}
        for part in names[1:]:
            own = parts.get(part, np.zeros(len(lengths)))
            by_part[part] = window._replace(costs=own, padding=self._padding.get(part, _FREE))
        reference_loads, candidate_loads = (
            {part: _core.slot_loads(by_part[part], bin_of) for part in names} for bin_of, _ in (before, candidate)
        )
        reference_score, candidate_score = self._score(reference_loads), self._score(candidate_loads)
        gain = self._gain(reference_score, candidate_score)
        # Moving samples costs traffic. Without a reference, none of them is anywhere yet.
        accepted = bins is None or gain > self._min_gain
        (bin_of, order), loads = (candidate, candidate_loads) if accepted else (before, reference_loads)
        return BatchPlan(
            accepted=accepted,
            gain=gain,
            min_gain=self._min_gain,
            score=candidate_score if accepted else reference_score,
            candidate_score=candidate_score,
            reference_score=reference_score,
            lower_bound=lower_bound,
            objective=self._objective,
            algorithm=self._algorithm if isinstance(self._algorithm, str) else type(self._algorithm).__name__,
            step=step,
            ranks=self._ranks,
            bins_per_rank=self._bins_per_rank,
            seq_len=self._seq_len,
            budgets=budgets.by_name,
            version=_core.__version__,
            parts=names,
            part_loads=np.array(list(loads.values())),
            reference_loads=reference_loads["llm"],
            part_costs=np.array([each.costs for each in by_part.values()]),
            lengths=lengths,
            bin_of=bin_of,
            order=order,
        )

    def _rounds(self, rounds: int | None, reference: list[Any] | None, tokens: Int32s, budgets: Budgets) -> int:
        if rounds is not None:
            return parse_count(rounds, "rounds", most=limits.SAMPLES // self.bin_count)
        bins = (
            fewest_bins(tokens, self._seq_len, budgets, multiple=self.bin_count)
            if reference is None
            else len(reference)
        )
        if bins % self.bin_count:
            raise InputError(f"reference has {counted(bins, 'bin')}, which is not whole rounds of {self.bin_count:,}")
        return bins // self.bin_count

    def _in_order(self, bin_of: Int32s, slots: int) -> tuple[Int32s, Int32s]:
        """A layout: the bin of each sample, and the samples bin after bin."""
        return bin_of, grouped(bin_of, slots * self._bins_per_rank).order

    def _candidate(
        self, window: Window, before: tuple[Int32s, Int32s], lengths: Int32s, parts: Parts
    ) -> tuple[tuple[Int32s, Int32s], float | None]:
        """The algorithm's layout, and a bound on the score. A custom one is checked like any other input."""
        bin_of, order = before
        if isinstance(self._algorithm, str):
            bin_of, lower_bound = window.regroup(bin_of, self._ranks, self._objective, self._algorithm)
            return self._in_order(bin_of, window.slots), lower_bound
        footprints = dict(zip(self._budgets or (), window.budgets.table().T, strict=False))
        problem = BatchProblem(
            lengths=read_only(lengths.copy()),
            costs=_copies(parts),
            padding_costs=_copies(self._padding),
            footprints=_copies(footprints),
            budgets=dict(window.budgets.by_name),
            seq_len=self._seq_len,
            ranks=self._ranks,
            rounds=window.slots // self._ranks,
            bins_per_rank=self._bins_per_rank,
            reference=list(Bins(order, grouped(bin_of, window.slots * self._bins_per_rank).offsets)),
        )
        whose = f"the layout of {type(self._algorithm).__name__}"
        layout = window.audit(_listed_bins(self._algorithm.assign(problem), whose), lengths, whose)
        if self._own_objective:
            return layout, None
        return layout, window.regroup(layout[0], self._ranks, self._objective, "lpt")[1]

    def _score(self, loads: Parts) -> float:
        """The sum over the rounds."""
        if not self._own_objective:  # The core's sum over no rounds is -0.
            return _core.score_loads(msgspec.json.encode(self._objective), loads["llm"], self._ranks) + 0.0
        rounds = zip(*(part.reshape(-1, self._ranks).tolist() for part in loads.values()), strict=True)
        scores = [self._own_objective(RoundLoads(dict(zip(loads, each, strict=True)))) for each in rounds]
        if text := [score for score in scores if isinstance(score, str)]:
            raise InputError(f"the algorithm's objective must be a number, not {shown(text[0])}")
        return sum((parse_number(score, "the algorithm's objective", least=0, most=1e300) for score in scores), 0.0)

    def _gain(self, reference: float, candidate: float) -> float:
        """The share of the reference's score that is saved. The same loads summed in another order save nothing."""
        # A balance is a squared deviation, so near zero its rounding error is no small share of it.
        noise = 1e-20 if self._objective == "balance" else 0.0
        is_same = math.isclose(reference, candidate, rel_tol=1e-9, abs_tol=noise)
        return 0.0 if is_same or not reference else (reference - candidate) / reference

    def __repr__(self) -> str:
        bins, ranks = counted(self.bin_count, "bin"), counted(self._ranks, "rank")
        return f"<BatchPlanner {bins} of {counted(self._seq_len, 'token')} on {ranks}>"


def _copies(parts: Parts) -> Parts:
    return {name: read_only(array.copy()) for name, array in parts.items()}
