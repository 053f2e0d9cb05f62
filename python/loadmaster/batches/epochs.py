"""Whole epochs of packed and balanced batches, for all ranks."""

from functools import cached_property
from typing import ClassVar, NamedTuple

import msgspec
import numpy as np

from loadmaster import _core, limits
from loadmaster.batches import pricing
from loadmaster.batches.array_plan import ArrayPlan, Floats, Int32s, Int64s, numbers_below, read_only
from loadmaster.batches.bins import Bins
from loadmaster.batches.packing import Packing, longest_fitting
from loadmaster.batches.samples import Budgets
from loadmaster.errors import InputError
from loadmaster.files.arrays import require_memory
from loadmaster.record import Record
from loadmaster.results.document import Bar, Bars, Block, Document, Finding, Note, Profile, Table, section
from loadmaster.results.wording import counted
from loadmaster.units import parse_count
from loadmaster.words import parse_flag

USUAL_WINDOW = 64
LARGEST_SEED = 2**64 - 1
BYTES_A_SAMPLE = 40
"""About what planning an epoch takes."""


class EpochSettings(Record, frozen=True, kw_only=True):
    """How rows become steps: the sampler's options of these names, with `num_replicas` as `ranks`."""

    ranks: int
    rows_per_batch: int = 1
    batches_per_step: int = 1
    window: int = USUAL_WINDOW
    shuffle: bool = True
    seed: int = 0
    drop_last: bool = False

    def __post_init__(self) -> None:
        counts = {
            "ranks": limits.RANKS,
            "rows_per_batch": limits.BINS,
            "batches_per_step": limits.BINS,
            "window": limits.SAMPLES,
        }
        checked = {name: parse_count(getattr(self, name), name, most=most) for name, most in counts.items()}
        checked |= {name: parse_flag(getattr(self, name), name) for name in ("shuffle", "drop_last")}
        checked["seed"] = parse_count(self.seed, "seed", least=-(2**63), most=LARGEST_SEED) & LARGEST_SEED
        for name, value in checked.items():
            msgspec.structs.force_setattr(self, name, value)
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
    """The same, had the packed rows been dealt as they came."""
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

    def _check_rules(self) -> None:
        self.packing._check_rules()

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
        spread = f"on {counted(settings.ranks, 'rank')}, with rows {self.efficiency:.2%} full"
        waiting = section(
            "Waiting, before and after balancing",
            Bars(bars) if detail else Table(["", "imbalance"], [[bar.label, bar.text] for bar in bars]),
            "Imbalance is the time that waiting for the slowest rank adds.",
            *([Finding("answer", answer), *self._charts()] if detail else ()),
            *(Finding("warnings", warning) for warning in warnings),
        )
        return msgspec.structs.replace(
            packed,
            kind="Packed and balanced epoch",
            figures=packed.figures
            | {"Steps": (f"{self.steps:,}", spread), "Waiting": (after, f"{before} before balancing")},
            certainty=[f"Even perfect balance would save no more than the {after} of waiting."],
            sections=[*packed.sections, section("", lead=f"{counted(self.steps, 'step')} {spread}"), waiting],
            assumptions=[*packed.assumptions, *rules] if detail else (),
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


class _PackedSamples(NamedTuple):
    sizes: Int32s
    costs: Floats
    budgets: Budgets
    row_of: Int32s
    rows: int


class Epochs:
    """Plans any epoch of one dataset. Every epoch has the same number of steps."""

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
        sample_of = (
            np.concatenate([np.arange(len(lengths)), packing.pieces[:, 0]]) if len(packing.pieces) else slice(None)
        )
        cut = (
            np.minimum(lengths, longest_fitting(packing))
            if packing.oversized and packing.oversize != "alone"
            else lengths
        )
        self.tokens: Int32s = np.concatenate([cut, np.diff(packing.pieces[:, 1:]).ravel()], dtype=np.int32)
        """The real tokens that each index stands for."""
        sizes = -(-np.minimum(self.tokens, longest_fitting(packing)) // packing.multiple) * packing.multiple
        if costs is None:  # Rounding is work too.
            amounts = pricing.price(np.maximum(sizes, self.tokens), pricing.pricer(cost_model))["llm"]
        else:
            amounts = pricing.price(lengths, pricing.pricer(cost_model), costs)["llm"]
            if packing.oversized:
                amounts = amounts[sample_of] * (self.tokens / lengths[sample_of])
        self.samples = _PackedSamples(sizes, amounts, budgets.of(sample_of), packing.bin_of, packing.num_bins)
        whole_steps, rows_left = divmod(packing.num_bins, settings._rows_per_step)
        self.steps = whole_steps + (rows_left > 0 and not settings.drop_last)
        if self.rows > limits.SAMPLES - len(sizes):
            raise InputError(f"an epoch may have at most {limits.SAMPLES:,} samples and rows together")

    @property
    def rows(self) -> int:
        """The rows of an epoch, on all ranks."""
        return self.steps * self.settings._rows_per_step

    def plan(self, epoch: int) -> EpochPlan:
        """The same on every rank and platform."""
        settings, packing = self.settings, self.packing
        core_settings = {
            "capacity": longest_fitting(packing),
            "max_samples": packing.max_samples or limits.SAMPLES,
            "ranks": settings.ranks,
            "rows_per_batch": settings.rows_per_batch,
            "rounds": self.steps * settings.batches_per_step,
            "window": settings.window,
            "seed": settings.seed if settings.shuffle else None,
        }
        found = _core.plan_epoch(self.samples, msgspec.json.encode(core_settings), epoch)
        unbalanced = found.pop("unbalanced_makespan")
        makespan = _core.score_loads(b'"makespan"', found["loads"], settings.ranks)
        ideal = float(found["loads"].sum()) / settings.ranks
        tokens = self.tokens[found["order"]]
        room = self.rows * packing.capacity + int(
            (tokens[tokens > packing.capacity] - packing.capacity).sum(dtype=np.int64)
        )
        return EpochPlan(
            epoch=epoch,
            steps=self.steps,
            efficiency=int(tokens.sum(dtype=np.int64)) / room if room else 1.0,
            imbalance=max(makespan / ideal - 1, 0.0) if ideal else 0.0,
            baseline_imbalance=max(unbalanced / ideal - 1, 0.0) if ideal else 0.0,
            settings=settings,
            packing=packing,
            **found,
        )
