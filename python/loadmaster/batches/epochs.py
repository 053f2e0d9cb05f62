"""Whole epochs of packed and balanced batches, for all ranks."""

import bisect
import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, ClassVar

import msgspec
import numpy as np

from loadmaster import _core, limits
from loadmaster.batches.array_plan import ArrayPlan, Bins, Floats, Int32s, Int64s, numbers_below, read_only
from loadmaster.batches.cost_model import CostModel, sample_costs
from loadmaster.batches.packing import Packing, longest_fitting, pieces_of, room_taken
from loadmaster.batches.samples import Budgets
from loadmaster.errors import InputError
from loadmaster.files.arrays import require_memory
from loadmaster.options import Checked, count, switch
from loadmaster.results.document import Bar, Bars, Block, Document, NextStep, Note, Profile, Table, section
from loadmaster.results.wording import counted

BYTES_A_SAMPLE = 44
"""About what planning a whole epoch at once takes."""
_COSTS_AT_ONCE = 2**18

RowsPerBatch = Annotated[int, count("the rows in one batch, which lists them one after the other", most=limits.BINS)]
BatchesPerStep = Annotated[int, count("the batches over which a rank accumulates gradients", most=limits.BINS)]
MatchingWindow = Annotated[
    int,
    count("among this many rounds, rows of like cost run together; 1 leaves it to chance", most=limits.SAMPLES),
]
Shuffle = Annotated[bool, switch("mix and shuffle the rows anew for each epoch")]
Seed = Annotated[int, count("the seed of the shuffle, the same on all ranks", least=-(2**63), most=2**64 - 1)]
DropLast = Annotated[bool, switch("leave out the rows that make no whole step, rather than split rows until they do")]


class EpochSettings(Checked, frozen=True, kw_only=True):
    """How rows become steps: the sampler's options of these names, with `num_replicas` as `ranks`."""

    ranks: Annotated[int, count("data-parallel ranks", most=limits.RANKS)]
    rows_per_batch: RowsPerBatch = 1
    batches_per_step: BatchesPerStep = 1
    window: MatchingWindow = 64
    shuffle: Shuffle = True
    seed: Seed = 0
    drop_last: DropLast = False

    def __post_init__(self) -> None:
        super().__post_init__()
        msgspec.structs.force_setattr(self, "seed", self.seed % 2**64)
        if self._rows_per_step > limits.BINS:
            raise InputError(f"a step may have at most {limits.BINS:,} rows on all ranks, not {self._rows_per_step:,}")

    @property
    def _rows_per_step(self) -> int:
        return self.ranks * self.rows_per_batch * self.batches_per_step


class EpochPlan(ArrayPlan, frozen=True, kw_only=True):
    """One epoch of every rank's batches, and what balancing them gained."""

    _KIND: ClassVar[str] = "epoch"

    epoch: int
    steps: int
    efficiency: float
    """The share of the rows' room that real tokens take."""
    imbalance: float
    """How much longer the epoch takes for waiting on its slowest ranks, as a share of the time with no waiting."""
    baseline_imbalance: float
    """The same, had the ranks taken the packed rows as they came."""
    settings: EpochSettings
    packing: Packing
    """The packing that the epoch's rows were mixed from."""
    loads: Floats
    """The cost of each batch: a row for each round, a column for each rank."""
    order: Int32s
    """The samples, batch after batch."""
    offsets: Int32s
    """Where each batch starts in `order`, and then where the last one ends."""

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "loads", self.loads.reshape(-1, self.settings.ranks))
        super().__post_init__()

    @cached_property
    def batches(self) -> Bins:
        """The samples of each batch, round by round and within a round rank by rank."""
        return Bins(self.order, self.offsets)

    @cached_property
    def dropped(self) -> Int32s:
        """The samples that the epoch leaves out, as too long or under `drop_last`."""
        return read_only(np.flatnonzero(self._times_seen() == 0).astype(np.int32))

    @cached_property
    def repeated(self) -> Int32s:
        """The samples that it has more than once, as it must when there are fewer samples than rows in whole steps."""
        return read_only(np.flatnonzero(self._times_seen() > 1).astype(np.int32))

    def _times_seen(self) -> Int64s:
        return np.bincount(self.order, minlength=len(self.packing.bin_of))

    def _is_whole(self) -> bool:
        return (
            self.packing._is_whole()
            and numbers_below(self.order, len(self.packing.bin_of))
            and len(self.loads) == self.steps * self.settings.batches_per_step
            and self.offsets.shape == (self.loads.size + 1,)
            and (self.offsets[0], self.offsets[-1]) == (0, len(self.order))
            and bool((np.diff(self.offsets) > 0).all())
        )

    def __repr__(self) -> str:
        steps, ranks = counted(self.steps, "step"), counted(self.settings.ranks, "rank")
        return f"<EpochPlan {steps} on {ranks}, {self.imbalance:.2%} imbalance>"

    def _view(self, detail: bool) -> Document:
        packed, settings = self.packing._view(detail), self.settings
        before, after = f"{self.baseline_imbalance:.2%}", f"{self.imbalance:.2%}"
        bars = [
            Bar("rows as they come", self.baseline_imbalance, before, plain=True),
            Bar("balanced", self.imbalance, after),
        ]
        warnings = [f"{counted(len(self.dropped), 'sample')} left out."] if len(self.dropped) else []
        if len(self.repeated):
            repeats = counted(len(self.order) - (len(self.packing.bin_of) - len(self.dropped)), "repeat")
            warnings.append(f"{repeats} of {counted(len(self.repeated), 'sample')}, to fill the last step.")
        answer = f"Waiting for the slowest rank adds {after} to the epoch, against {before} without balancing."
        rules = [
            f"Each rank takes {counted(settings.batches_per_step, 'batch')} of "
            f"{counted(settings.rows_per_batch, 'row')} a step, and all ranks wait for each other after each batch.",
            f"This is epoch {self.epoch}, " + (f"with seed {settings.seed}." if settings.shuffle else "unshuffled."),
            "A batch's time is in proportion to its load: its tokens, or the costs that the plan was made with.",
        ]
        spread = f"on {counted(settings.ranks, 'rank')}, {self.efficiency:.2%} full with the last step's rows"
        waiting = section(
            "Waiting, before and after balancing",
            Bars(bars) if detail else Table(["", "imbalance"], [[bar.label, bar.text] for bar in bars]),
            "Imbalance is the time that waiting for the slowest rank adds.",
            *(self._charts() if detail else ()),
        )
        return msgspec.structs.replace(
            packed,
            kind="Packed and balanced epoch",
            answer=f"{packed.answer} {answer}" if self.steps else packed.answer,
            figures=packed.figures
            | {"Steps": (f"{self.steps:,}", spread), "Waiting": (after, f"{before} before balancing")},
            warnings=[*packed.warnings, *warnings],
            certainty=[packed.certainty[0], f"Even perfect balance would save no more than the {after} of waiting."],
            sections=[*packed.sections, waiting],
            assumptions=[*packed.assumptions, *rules],
            next_step=NextStep("each sample's step and rank", ["-o steps.csv"]),
        )

    def _charts(self) -> list[Block]:
        if not self.loads.any():
            return []
        mean, before = self.loads.mean(), ("the mean before balancing", 100 * self.baseline_imbalance)
        rounds = 100 * (self.loads.max(axis=1) - self.loads.mean(axis=1)).clip(0) / mean
        ranks = Profile(100 * self.loads.mean(axis=0) / mean, "Rank", "% of the mean", "load", limit=("mean", 100))
        return [
            Note("In each round every rank runs one batch, and all wait for the slowest."),
            Profile(rounds, "Round", "Waiting, in % of a mean batch", "balanced", before),
            section("Load of each rank over the epoch", ranks),
        ]


class Epochs:
    """Plans any epoch of one dataset. Every epoch has the same number of steps. The core borrows its arrays."""

    def __init__(
        self,
        lengths: Int32s,
        packing: Packing,
        budgets: Budgets,
        settings: EpochSettings,
        *,
        cost_model: object = None,
        costs: object = None,
    ) -> None:
        require_memory(BYTES_A_SAMPLE * len(packing.bin_of), f"an epoch of {len(packing.bin_of):,} samples")
        self.packing, self.settings = packing, settings
        self.row_of, self.rows, self.capacity = packing.bin_of, packing.num_bins, packing.capacity
        self.multiple, tokens, self.budgets = packing.multiple, lengths, budgets
        if packing.oversized:
            sample_of, _, tokens = pieces_of(packing, lengths)
            self.budgets = budgets.of(sample_of)
        # A saved state has a digest of these, in which a dropped sample counts as cut.
        self.tokens = np.minimum(tokens, longest_fitting(packing)) if packing.oversize == "drop" else tokens
        self.formula, self.given_costs = msgspec.json.encode(CostModel()), None
        if costs is not None:
            self.given_costs = sample_costs(lengths, cost_model, costs)["llm"]
            if packing.oversized:
                self.given_costs = self.given_costs[sample_of] * (self.tokens / lengths[sample_of])
        elif type(cost_model) is CostModel and not cost_model.block_mask:
            self.formula = msgspec.json.encode(cost_model)
        elif cost_model is not None:  # A function is asked once for each length.
            distinct, at = np.unique(self._costed(self.tokens), return_inverse=True)
            self.given_costs = sample_costs(distinct, cost_model)["llm"][at]

        whole_steps, rows_left = divmod(packing.num_bins, settings._rows_per_step)
        self.steps = whole_steps + (rows_left > 0 and not settings.drop_last)
        if self.steps * settings._rows_per_step > limits.SAMPLES - len(tokens):
            raise InputError(f"an epoch may have at most {limits.SAMPLES:,} samples and rows together")
        request = msgspec.structs.asdict(settings) | {
            "capacity": longest_fitting(packing),
            "max_samples": packing.max_samples or limits.SAMPLES,
            "rounds": self.steps * settings.batches_per_step,
            "seed": settings.seed if settings.shuffle else None,
        }
        self.request = msgspec.json.encode(request)
        lengths_that_fit = int(np.count_nonzero(packing.histogram[:, 0] <= packing.capacity))
        self.shards = self.usual_shards = _core.shard_count(len(tokens), lengths_that_fit, self.request)

    def _costed(self, tokens: Int32s) -> Int32s:
        """Rounding is work too."""
        costed: Int32s = np.maximum(room_taken(self.packing, tokens), tokens)
        return costed

    def costs(self, formula: bytes) -> Iterator[Floats]:
        """That of each piece, in parts: as given, or else by the formula."""
        if self.given_costs is not None:
            return iter([self.given_costs])
        model, starts = msgspec.json.decode(formula, type=CostModel), range(0, len(self.tokens), _COSTS_AT_ONCE)
        return (model(self._costed(self.tokens[start : start + _COSTS_AT_ONCE])) for start in starts)

    def plan(self, epoch: int) -> EpochPlan:
        """The same on every rank and platform."""
        return ShardedEpoch(self, epoch).plan


class ShardedEpoch:
    """One epoch, which plans a shard when it is asked for and keeps only the latest."""

    def __init__(self, epochs: Epochs, epoch: int) -> None:
        self._epochs, self._epoch = epochs, epoch
        self._dealt = _core.EpochShards(epochs, epochs.shards, epoch)
        self._first_rounds = self._dealt.first_rounds
        self._totals: dict[int, Int64s] = {}
        self._latest: tuple[int, Bins] | None = None

    def __reduce__(self) -> tuple[type["ShardedEpoch"], tuple[Epochs, int]]:
        return type(self), (self._epochs, self._epoch)

    @cached_property
    def plan(self) -> EpochPlan:
        """All of it at once."""
        found = self._dealt.plan(self._epochs, 0, len(self._first_rounds) - 1)
        steps, settings, packing = self._epochs.steps, self._epochs.settings, self._epochs.packing
        return EpochPlan(epoch=self._epoch, steps=steps, settings=settings, packing=packing, **found)

    def _shard(self, shard: int) -> Bins:
        if self._latest is None or self._latest[0] != shard:
            found = self._dealt.plan(self._epochs, shard, shard + 1)
            self._latest = shard, Bins(found["order"], found["offsets"])
        return self._latest[1]

    def batches(self, start: int, step: int) -> Iterator[list[int]]:
        """Of all ranks' batches in turn, those from `start` on that are `step` apart. That is 1, or the ranks."""
        edges = [first * self._epochs.settings.ranks for first in self._first_rounds]
        return itertools.chain.from_iterable(
            self._shard(shard)._every(max(start - first, start % step), step)
            for shard, (first, end) in enumerate(itertools.pairwise(edges))
            if start < end
        )

    def totals(self, step: int, loss_tokens: Int32s | None) -> list[int]:
        """A step's labels and samples. Without `loss_tokens`, every token but a sample's first is a label."""
        epochs, rounds, firsts = self._epochs, self._epochs.settings.batches_per_step, self._first_rounds
        shard = bisect.bisect_right(firsts, step * rounds) - 1
        if shard not in self._totals:
            batches = self._shard(shard)
            starts = batches.offsets[:: epochs.settings.ranks * rounds]
            labels = epochs.tokens[batches.order] - 1 if loss_tokens is None else loss_tokens[batches.order]
            summed = np.add.reduceat(labels, starts[:-1], dtype=np.int64)
            self._totals[shard] = np.column_stack([summed, np.diff(starts)])
        totals: list[int] = self._totals[shard][step - firsts[shard] // rounds].tolist()
        return totals


def as_columns(plan: Packing | EpochPlan, lengths: Int32s) -> dict[str, Int32s]:
    """A line for each sample or piece, in their order. Which columns there are depends only on the options."""
    packing = plan if isinstance(plan, Packing) else plan.packing
    columns = pieces_of(packing, lengths)._asdict() | {"row": packing.bin_of}
    if isinstance(plan, EpochPlan):
        # An epoch mixes the rows, so the packing's numbers no longer hold. Each of its batches is one row.
        rows = np.repeat(np.arange(len(plan.batches), dtype=np.int32), np.diff(plan.offsets))
        if len(plan.order) > np.count_nonzero(packing.bin_of >= 0):  # Repeats, seen without counting each sample.
            columns = {name: values[np.concatenate([plan.order, plan.dropped])] for name, values in columns.items()}
            row = np.pad(rows, (0, len(plan.dropped)), constant_values=-1)
        else:
            row = np.full_like(packing.bin_of, -1)
            row[plan.order] = rows
        step, rank = np.divmod(row, plan.settings.ranks)
        columns |= {"row": row, "step": step, "rank": np.where(row < 0, row, rank)}
    order = np.lexsort([columns["start"], columns["sample"]]) if (np.diff(columns["sample"]) < 0).any() else slice(None)
    return {name: values[order] for name, values in columns.items() if name != "start" or packing.oversize == "split"}
