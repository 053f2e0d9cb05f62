"""Samples into as few rows as possible."""

from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np

from loadmaster import _core, limits
from loadmaster.batches import samples as arguments
from loadmaster.batches.array_plan import ArrayPlan, Bins, Flags, Int32s, Int64s, grouped, numbers_below, read_only
from loadmaster.batches.samples import Budgets, Caps, Oversize
from loadmaster.errors import InputError, as_given, named, warn
from loadmaster.files.arrays import Counts
from loadmaster.options import Effort, checked
from loadmaster.results.document import Bar, Bars, Document, Histogram, NextStep, Section, Table, section
from loadmaster.results.wording import counted
from loadmaster.units import format_count, parse_count, shown

_FATES = {"alone": "left alone in a row", "drop": "dropped", "truncate": "truncated", "split": "split"}
# Narrow near the top, where nearly all the rows of a good packing are.
_BANDS = (0, 0.5, 0.75, 0.9, 0.95, 0.99, 1)


class Packing(ArrayPlan, frozen=True, kw_only=True):
    """The row of each sample, how good that is, and the rules that it keeps to."""

    _KIND: ClassVar[str] = "packing"
    _COLUMNS: ClassVar[dict[str, int]] = {"histogram": 2, "fills": 2, "pieces": 3}

    num_bins: int
    lower_bound: int
    """No packing under the same rules has fewer rows. It counts what cannot share a row, and is proved."""
    efficiency: float
    """The share of the rows' room that real tokens take."""
    samples: int
    """Those that were given."""
    tokens: int
    """The tokens that are in rows."""
    oversized: int
    """The samples that were too long for a row."""
    tokens_lost: int
    """By dropping or truncating those."""
    capacity: int
    multiple: int
    max_samples: int | None
    oversize: Oversize
    budgets: Caps
    effort: Effort
    version: str
    """The loadmaster that made it."""
    histogram: Int64s
    """Each length that was given, rising, with its count."""
    fills: Int64s
    """`bin_tokens` in brief: each value, with the number of rows in a run that have it."""
    pieces: Int64s
    """The sample, start and stop of each piece after a split sample's first. Piece `j` has index `samples + j`."""
    bin_of: Int32s
    """The row of each sample, or -1 if it was dropped; and then that of each of `pieces`."""

    @property
    def optimal(self) -> bool:
        """Whether it is proved that no packing has fewer rows."""
        return self.num_bins == self.lower_bound

    @property
    def gap(self) -> float:
        """How far the rows are above the bound, as a share of it."""
        return self.num_bins / self.lower_bound - 1 if self.lower_bound else 0.0

    @cached_property
    def bins(self) -> Bins:
        """The indices in each row. Rows come by their longest sample, so shuffle them before training."""
        return grouped(self.bin_of, self.num_bins)

    @cached_property
    def bin_tokens(self) -> Int64s:
        """The room taken in each row, rounding included."""
        return read_only(np.repeat(self.fills[:, 0], self.fills[:, 1]))

    @property
    def is_oversized(self) -> Flags:
        """For each row, whether it is one sample that is longer than `capacity`, as under `oversize="alone"`."""
        return self.bin_tokens > self.capacity

    def _is_whole(self) -> bool:
        sample, start, stop = self.pieces.T
        return (
            1 <= self.multiple <= self.capacity <= limits.SAMPLE_TOKENS
            and not (self.oversized and self.oversize == "error")
            and (not len(self.pieces) or (self.oversized > 0 and self.oversize == "split"))
            and bool(((sample < self.samples) & (start < stop) & (stop <= limits.SAMPLE_TOKENS)).all())
            and numbers_below(self.bin_of, self.num_bins, least=-1)
            and self.lower_bound <= self.num_bins == sum(self.fills[:, 1].tolist()) <= len(self.bin_of)
            and self.samples == sum(self.histogram[:, 1].tolist()) == len(self.bin_of) - len(self.pieces)
        )

    def __repr__(self) -> str:
        samples, rows = counted(self.samples, "sample"), counted(self.num_bins, "row")
        return f"<Packing {samples} in {rows} of {self.capacity:,}, {self._quality()}>"

    def _quality(self) -> str:
        return (
            "optimal"
            if self.optimal
            else f"at most {counted(self.num_bins - self.lower_bound, 'row')} over the optimum"
        )

    def _view(self, detail: bool) -> Document:
        title, too_long, rule = "No samples", "", "No sample is longer than a row."
        if self.samples:
            shortest, longest = self.histogram[[0, -1], 0]
            span = f"{shortest:,} to " if shortest < longest else ""
            title = (
                f"{counted(self.samples, 'sample')} of {span}{counted(longest, 'token')}, in rows of {self.capacity:,}"
            )
        if fate := _FATES.get(self.oversize):
            rule = f"A sample that is longer than a row is {fate}."
            too_long = f"{self.oversized:,} too long and {fate}: {counted(self.tokens_lost, 'token')} lost"
        rules = [
            "Any samples may share a row.",
            rule,
            f"Each sample is rounded up to a multiple of {self.multiple:,} tokens." if self.multiple > 1 else "",
            f"A row has at most {counted(self.max_samples, 'sample')}." if self.max_samples else "",
            *(f"A row has at most {cap:,g} of {name}." for name, cap in self.budgets),
            f"The search had {self.effort} effort.",
        ]
        answer = "No sample is left, and so there are no rows."
        if self.num_bins:
            answer = (
                f"The samples fit in {counted(self.num_bins, 'row')}, which are {self.efficiency:.2%} full. "
                f"One sample a row would take {np.count_nonzero(self.bin_of >= 0) / self.num_bins:,.1f} times as many."
            )
        hint = "" if self.optimal or self.effort == "thorough" else f"; {as_given('effort', 'thorough')} may use fewer"
        return Document(
            kind="Packing",
            title=title,
            answer=answer,
            figures={
                "Rows": (f"{self.num_bins:,}", f"{self.gap:.3%} over the lower bound of {self.lower_bound:,}"),
                "Fill": (f"{self.efficiency:.2%}", "real tokens, and not padding"),
                "Tokens": (
                    format_count(self.tokens),
                    f"and {self.tokens_lost:,} lost" if self.tokens_lost else "none lost",
                ),
            },
            certainty=[f"The packing is {self._quality()}{hint}.", "Its figures are counted, so they have no error."],
            sections=self._sections(detail) if self.num_bins and self.samples else (),
            warnings=[too_long] if self.oversized else (),
            assumptions=rules,
            next_step=NextStep("each sample's row", ["-o rows.csv"], ".bin_of"),
            version=self.version,
        )

    def _sections(self, detail: bool) -> list[Section]:
        padded = int(np.count_nonzero(self.bin_of >= 0))
        counts = {"one sample a row": padded, "packed": self.num_bins, "lower bound": self.lower_bound}
        room = self.tokens / self.efficiency if self.efficiency else np.inf
        rows = [
            (name, count, f"{self.tokens / max(room + (count - self.num_bins) * self.capacity, 1):.2%}")
            for name, count in counts.items()
        ]
        if not detail:
            cells = [[name, f"{count:,}", fill] for name, count, fill in rows]
            return [section("Rows needed", Table(["", "rows", "fill"], cells))]
        bars = [
            Bar(name, count, f"{counted(count, 'row')}, {fill} full", name != "packed") for name, count, fill in rows
        ]
        lengths, samples = self.histogram.T
        return [
            section("Rows needed", Bars(bars)),
            section("Lengths of the samples", Histogram(lengths, samples, "Tokens in a sample, as given", "Samples")),
            section("How full the rows are", self._bands()),
        ]

    def _bands(self) -> Bars:
        tokens, rows = self.fills.T
        names = [*(f"{low:.0%} to under {high:.0%}" for low, high in pairwise(_BANDS)), "Full"]
        band_of = np.searchsorted(_BANDS[1:], tokens / longest_fitting(self), side="right")
        bands = zip(names, np.bincount(band_of, rows, len(names)).astype(np.int64).tolist(), strict=True)
        bars = [
            Bar(name, count, f"{counted(count, 'row')}, {count / self.num_bins:.1%}") for name, count in bands if count
        ]
        return Bars(bars[::-1])


class Rules(NamedTuple):
    """What a row may hold, apart from its budgets."""

    capacity: int
    multiple: int
    max_samples: int | None
    oversize: Oversize

    def refuse_oversize(self, lengths: Int32s) -> None:
        """Raises if a sample is too long and the policy is to."""
        if self.oversize == "error":
            longest = longest_fitting(self)
            rounded = f" once rounded up to a multiple of {self.multiple:,}" if longest < self.capacity else ""
            remedy = f"set {named('oversize')} to 'alone', 'drop', 'truncate' or 'split', or use longer rows"
            arguments.refuse_oversize(lengths, longest, f"a row of {self.capacity:,}{rounded}", remedy)


def longest_fitting(rules: Rules | Packing) -> int:
    """The longest sample that fits in a row once it is rounded up to `multiple`, which must leave room for one."""
    return rules.capacity - rules.capacity % parse_count(rules.multiple, named("multiple"), most=rules.capacity)


@checked()
def pack(
    lengths: arguments.Lengths,
    capacity: arguments.Capacity,
    *,
    effort: arguments.PackingEffort = "default",
    max_samples: arguments.MaxSamples = None,
    multiple: arguments.Multiple = 1,
    oversize: arguments.OversizeRule = "error",
    budgets: arguments.BudgetCaps = None,
    footprints: arguments.Footprints = None,
) -> Packing:
    """Puts samples into as few rows of `capacity` tokens as it can: never more than best-fit decreasing.

    Thorough effort goes on toward the optimum for a fixed amount of work, which takes up to a few seconds. A sample
    that alone is over a budget is always an error, and each piece of a split sample takes its whole footprint.
    """
    lengths = arguments.borrowed_lengths(lengths, bytes_each=4)
    rules = Rules(capacity, multiple, max_samples, oversize)
    return pack_checked(lengths, rules, arguments.checked_budgets(budgets, footprints, len(lengths)), effort)


def pack_checked(lengths: Counts, rules: Rules, budgets: Budgets, effort: Effort) -> Packing:
    """`pack`, for arguments that are checked already, except for the range of the lengths."""
    longest_fitting(rules)
    settings, bin_of = rules._asdict(), np.empty(len(lengths), np.int32)
    request = msgspec.json.encode((settings | {"max_samples": rules.max_samples or limits.SAMPLES}, effort))
    try:
        found = _core.pack(lengths, request, budgets, bin_of)
    except InputError:
        # The core notices a wrong length at no cost. Finding it again is left until now, to spare good input a pass.
        rules.refuse_oversize(arguments.checked_lengths(lengths))
        raise
    if len(further := found.pop("bin_of_piece")):
        bin_of = np.concatenate([bin_of, further])
    settings |= {"budgets": budgets.by_name, "effort": effort, "version": _core.__version__}
    return Packing(**found, **settings, samples=len(lengths), bin_of=bin_of)


class Pieces(NamedTuple):
    """What each index of a packing stands for: a whole sample, or a piece of one that was cut."""

    sample: Int32s
    start: Int32s
    length: Int32s


def cut_length(packing: Packing) -> int | None:
    """Where long samples were cut, if any were."""
    return longest_fitting(packing) if packing.oversized and packing.oversize in ("truncate", "split") else None


def pieces_of(packing: Packing, lengths: Int32s) -> Pieces:
    """Those of a packing of these lengths."""
    first = Pieces(np.arange(len(lengths), dtype=np.int32), np.zeros(len(lengths), np.int32), lengths)
    if not (cut_at := cut_length(packing)):
        return first
    sample, start, stop = packing.pieces.astype(np.int32).T
    pairs = zip(first._replace(length=np.minimum(lengths, cut_at)), (sample, start, stop - start), strict=True)
    return Pieces(*map(np.concatenate, pairs))


def room_taken(packing: Packing, tokens: Int32s) -> Int32s:
    """What each piece takes of its row. One that is too long counts as just full."""
    room: Int32s = -(-np.minimum(tokens, longest_fitting(packing)) // packing.multiple) * packing.multiple
    return room


def warn_of_lost_tokens(packing: Packing) -> None:
    """For callers whose result is not the packing, so that its count would go unseen."""
    if lost := packing.tokens_lost:
        warn(f"oversize={packing.oversize!r} lost {lost:,} of {packing.tokens + lost:,} tokens")


def checked_packing(packing: object, lengths: Int32s, rules: Rules, budgets: Budgets) -> Packing:
    """A packing that was made earlier, if it keeps to `rules` and `budgets` for these very samples."""
    if not isinstance(packing, Packing):
        raise InputError(f"packing must be what pack gave, or load_plan read back, not {shown(packing)}")
    for name, ours in (*rules._asdict().items(), ("budgets", budgets.by_name)):
        if (theirs := getattr(packing, name)) != ours:
            raise InputError(f"the packing was made with {name}={theirs!r}, but here it is {ours!r}")
    if not np.array_equal(packing.histogram.T, np.unique(lengths, return_counts=True)):
        raise InputError("the packing was made for other lengths")
    pieces, longest, kept = pieces_of(packing, lengths), longest_fitting(rules), packing.bin_of >= 0
    rows = packing.bin_of[kept]
    loads: list[Any] = [np.ones(len(kept)), room_taken(packing, pieces.length), *budgets.of(pieces.sample).table().T]
    caps = [rules.max_samples or len(rows), longest, *budgets.caps]
    if not (
        np.array_equal(~kept, (pieces.length > longest) & (rules.oversize == "drop"))
        and (pieces.start + pieces.length <= lengths[pieces.sample]).all()
        and np.bincount(rows, minlength=packing.num_bins).all()
        and all((np.bincount(rows, load[kept]) <= cap).all() for load, cap in zip(loads, caps, strict=False))
    ):
        raise InputError("the packing does not fit these samples: were they in another order when it was made?")
    return packing
