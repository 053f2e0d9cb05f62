"""Samples into as few rows as possible."""

from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np

from loadmaster import _core, limits
from loadmaster.batches import samples as checks
from loadmaster.batches.array_plan import ArrayPlan, Flags, Int32s, Int64s, numbers_below, read_only
from loadmaster.batches.bins import Bins, grouped
from loadmaster.batches.options import BUDGETS, CAPACITY, EFFORT, MAX_SAMPLES, MULTIPLE, OVERSIZE, Effort, Oversize
from loadmaster.batches.samples import Caps, Numbers
from loadmaster.errors import InputError
from loadmaster.files import arrays
from loadmaster.options import checked
from loadmaster.record import Record
from loadmaster.results.document import Bar, Bars, Document, Finding, Histogram, Section, Table, section
from loadmaster.results.wording import counted
from loadmaster.units import format_count, parse_count

_FATES = {"alone": "left alone in a row", "drop": "dropped", "truncate": "truncated", "split": "split"}
# Narrow near the top, where nearly all the rows of a good packing are.
_BANDS = (0, 0.5, 0.75, 0.9, 0.95, 0.99, 1)


class Packing(ArrayPlan, frozen=True, kw_only=True):
    """The row of each sample, how good that is, and the rules that it keeps to."""

    _KIND: ClassVar[str] = "packing"
    _COLUMNS: ClassVar[dict[str, int]] = {"histogram": 2, "fills": 2, "pieces": 3}

    num_bins: int
    lower_bound: int
    """No packing under the same rules has fewer rows."""
    efficiency: float
    """The share of the rows' room that real tokens take."""
    samples: int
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
        return (
            1 <= self.multiple <= self.capacity <= limits.SAMPLE_TOKENS
            and numbers_below(self.bin_of, self.num_bins, least=-1)
            and all((table >= 0).all() for table in (self.histogram, self.fills, self.pieces))
            and self.lower_bound <= self.num_bins == sum(self.fills[:, 1].tolist()) <= len(self.bin_of)
            and self.samples == sum(self.histogram[:, 1].tolist()) == len(self.bin_of) - len(self.pieces)
        )

    def _check_rules(self) -> None:
        if self.oversized and self.oversize == "error":
            raise InputError("not a whole packing plan: it has oversized samples, but oversize is 'error'")

    def __repr__(self) -> str:
        samples, rows = counted(self.samples, "sample"), counted(self.num_bins, "row")
        return f"<Packing {samples} in {rows} of {self.capacity:,}, {self._quality()}>"

    def _quality(self) -> str:
        return "optimal" if self.optimal else f"at most {self.num_bins - self.lower_bound:,} over the optimum"

    def _view(self, detail: bool) -> Document:
        title, too_long, rule = "No samples, and so no rows.", "", "No sample is longer than a row."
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
        return Document(
            kind="Packing",
            title=title,
            joint="\n",
            subtitle=too_long if self.oversized else "",
            answer="" if self.num_bins else "No sample is left, and so there are no rows.",
            figures={
                "Rows": (f"{self.num_bins:,}", f"{self.gap:.3%} over the lower bound of {self.lower_bound:,}"),
                "Fill": (f"{self.efficiency:.2%}", "real tokens, and not padding"),
                "Tokens": (format_count(self.tokens), f"{self.tokens_lost:,} lost"),
            },
            certainty=["The figures are counted from the plan, so they have no error."],
            sections=self._sections(detail) if self.num_bins and self.samples else (),
            warnings=[too_long] if detail and self.tokens_lost else (),
            assumptions=rules if detail else (),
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
        hint = "" if self.optimal or self.effort == "thorough" else "; thorough effort may use fewer rows"
        verdict = Finding("certainty", f"The packing is {self._quality()}{hint}.")
        if not detail:
            cells = [[name, f"{count:,}", fill] for name, count, fill in rows]
            return [section("", Table(["", "rows", "efficiency"], cells), verdict)]
        answer = (
            f"The samples fit in {counted(self.num_bins, 'row')}, which are {self.efficiency:.2%} full. "
            f"One sample a row would take {padded / self.num_bins:,.1f} times as many."
        )
        bars = [
            Bar(name, count, f"{counted(count, 'row')}, {fill} full", name != "packed") for name, count, fill in rows
        ]
        lengths, samples = self.histogram.T
        return [
            section("Rows needed", Bars(bars), Finding("answer", answer), verdict),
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


class Rules(Record, frozen=True):
    """What a row may hold."""

    capacity: int
    multiple: int
    max_samples: int | None
    oversize: Oversize
    budgets: Caps

    def __post_init__(self) -> None:
        parse_count(self.multiple, "multiple", most=self.capacity)

    def refuse_oversize(self, lengths: Int32s) -> None:
        """Raises if a sample is too long and the policy is to."""
        if self.oversize == "error":
            longest = longest_fitting(self)
            rounded = f" once rounded up to a multiple of {self.multiple:,}" if longest < self.capacity else ""
            remedy = "set oversize to 'alone', 'drop', 'truncate' or 'split', or use longer rows"
            checks.refuse_oversize(lengths, longest, f"a row of {self.capacity:,}{rounded}", remedy)


def longest_fitting(rules: Rules | Packing) -> int:
    """The longest sample that fits in a row once it is rounded up to `multiple`."""
    return rules.capacity - rules.capacity % rules.multiple


def cut_length(packing: Packing) -> int | None:
    """Where long samples were cut, if any were."""
    return longest_fitting(packing) if packing.oversized and packing.oversize in ("truncate", "split") else None


@checked()
def pack(
    lengths: Numbers,
    capacity: Annotated[int, CAPACITY],
    *,
    effort: Annotated[Effort, EFFORT] = "default",
    max_samples: Annotated[int | None, MAX_SAMPLES] = None,
    multiple: Annotated[int, MULTIPLE] = 1,
    oversize: Annotated[Oversize, OVERSIZE] = "error",
    budgets: Annotated[Mapping[str, float] | None, BUDGETS] = None,
    footprints: Mapping[str, Numbers] | None = None,
) -> Packing:
    """Puts samples into as few rows of `capacity` tokens as it can: never more than best-fit decreasing.

    Args:
        lengths: The tokens of each sample, at least 1.
        capacity: The tokens in a row.
        effort: "thorough" goes on toward the optimum, for up to a few seconds.
        max_samples: The most samples in a row.
        multiple: Each sample is first rounded up to a multiple of this. Context parallelism needs `2 * cp`.
        oversize: What becomes of a sample that is longer than a row.
        budgets: Further caps on each row, such as `{"patches": 4096}`.
        footprints: For each budget's name, what each sample takes of it.
    """
    rules = Rules(capacity, multiple, max_samples, oversize, tuple((budgets or {}).items()))
    borrowed = checks.borrowed_lengths(lengths, bytes_each=4)
    return pack_checked(borrowed, rules, checks.checked_budgets(rules.budgets, footprints, len(borrowed)), effort)


def pack_checked(lengths: arrays.Counts, rules: Rules, budgets: checks.Budgets, effort: Effort) -> Packing:
    """`pack`, for arguments that are checked already, except for the range of the lengths."""
    settings = msgspec.structs.asdict(rules)
    core_rules = settings | {"max_samples": rules.max_samples or limits.SAMPLES}
    bin_of = np.empty(len(lengths), np.int32)
    try:
        found = _core.pack(lengths, msgspec.json.encode((core_rules, effort)), budgets, bin_of)
    except InputError:
        # The core notices a wrong length at no cost. Finding it again is left until now, to spare good input a pass.
        rules.refuse_oversize(checks.checked_lengths(lengths))
        raise
    if len(further := found.pop("bin_of_piece")):
        bin_of = np.concatenate([bin_of, further])
    figures = _figures(found["histogram"].reshape(-1, 2), found["num_bins"], rules)
    if figures["oversized"] and rules.oversize == "alone":
        found["fills"] = _with_lone_samples(found["fills"].reshape(-1, 2), lengths, bin_of, rules)
    return Packing(
        **found, **figures, **settings, samples=len(lengths), effort=effort, version=_core.__version__, bin_of=bin_of
    )


def _with_lone_samples(fills: Int64s, lengths: arrays.Counts, bin_of: Int32s, rules: Rules) -> Int64s:
    """`fills` with the true size of each oversize sample's row, which the core counts as just full."""
    tokens, alone = np.repeat(fills[:, 0], fills[:, 1]), lengths > longest_fitting(rules)
    tokens[bin_of[alone]] = -(-lengths[alone].astype(np.int64) // rules.multiple) * rules.multiple
    starts = np.flatnonzero(np.diff(tokens, prepend=0))
    return np.column_stack([tokens[starts], np.diff(starts, append=len(tokens))])


def _figures(histogram: Int64s, rows: int, rules: Rules) -> dict[str, Any]:
    lengths, counts = histogram.T
    too_long = slice(lengths.searchsorted(longest_fitting(rules), "right"), None)
    oversized, whole = int(counts[too_long].sum()), int(lengths[too_long] @ counts[too_long])
    lost = {"drop": whole, "truncate": whole - oversized * longest_fitting(rules)}.get(rules.oversize, 0)
    tokens, room = int(lengths @ counts) - lost, rows * rules.capacity
    if rules.oversize == "alone":  # Such a row is as long as its sample.
        room += int(np.maximum(lengths[too_long] - rules.capacity, 0) @ counts[too_long])
    return {"tokens": tokens, "tokens_lost": lost, "oversized": oversized, "efficiency": tokens / room if room else 1.0}
