"""A user's own samples: their lengths as the planner takes them, and what planning from them gains."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from loadmaster import limits
from loadmaster.errors import InputError, named
from loadmaster.record import Record
from loadmaster.results.document import Histogram, Note, Section, section
from loadmaster.results.wording import counted
from loadmaster.training.estimate import TrainingEstimate, speeds_compared, time_ratio
from loadmaster.training.frameworks.framework import Sources
from loadmaster.training.runtime import Cutting, Tuning
from loadmaster.units import format_count

if TYPE_CHECKING:
    from loadmaster.batches.array_plan import Int32s


class HeldLengths:
    """The lengths in the dataset's order, which a plan keeps for its sampler. They are not saved, nor compared."""

    def __init__(
        self,
        array: "Int32s | None" = None,
        tokenizer: str | None = None,
        tokenized: int = 0,
        sources: Sources | None = None,
    ) -> None:
        self.array, self.tokenizer, self.tokenized, self.sources = array, tokenizer, tokenized, sources or Sources()

    @property
    def estimated(self) -> int:
        """The rows of text whose lengths were scaled from their bytes."""
        return 0 if self.array is None or self.tokenizer is None else len(self.array) - self.tokenized

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HeldLengths)

    def __hash__(self) -> int:
        return 0


class Samples(NamedTuple):
    """A dataset's lengths, and their histogram once those longer than a sequence have been cut."""

    held: HeldLengths
    oversize: Cutting
    lengths: tuple[int, ...]
    counts: tuple[int, ...]
    tokens_lost: int = 0
    pair_tokens: int | None = None
    """Those of both sides, where a sample is a pair and has the length of the longer."""

    @property
    def tokens(self) -> int:
        return self.pair_tokens or sum(length * count for length, count in zip(self.lengths, self.counts, strict=True))


class DataUse(Record, frozen=True, kw_only=True):
    """The samples, and what packing and balancing them gain."""

    samples: int
    tokens: int
    """Those that are trained on in an epoch."""
    oversize: Cutting
    tokens_lost: int
    epoch_steps: int
    unbalanced_tokens_per_s: float
    """The best layout's real tokens a second, with its packed sequences dealt as they come."""
    padded_tokens_per_s: float | None
    """With each sample padded to a sequence of its own, in the layout that is best for that."""
    best_for_full_rows: TrainingEstimate | None
    """The layout that is best for full sequences, estimated on these samples."""
    lengths: tuple[int, ...]
    """Each length that occurs once long samples are cut, rising."""
    counts: tuple[int, ...]

    def __post_init__(self) -> None:
        # Only an edited file can fail this.
        is_rising = all(a < b for a, b in zip((0, *self.lengths), self.lengths, strict=False))
        if not (
            is_rising and len(self.lengths) == len(self.counts) > 0 and 0 < min(self.counts) <= sum(self.counts) < 2**31
        ):
            raise InputError("a plan's data needs rising lengths, each with a count above zero")


def data_section(best: TrainingEstimate, data: DataUse, detail: bool) -> Section:
    """What packing, balancing and planning from the samples gain."""
    lost = f", {format_count(data.tokens_lost)} more lost" if data.tokens_lost else ""
    steps = counted(data.epoch_steps, "step")
    speeds = {"one sample a sequence, padded": data.padded_tokens_per_s, "packed": data.unbalanced_tokens_per_s}
    speeds |= {"packed and balanced": best.tokens_per_s} if best.settings.packing is None else {}
    waiting = f", and waiting for the slowest rank adds {best.imbalance:.1%}" if best.gpus > 1 else ""
    is_padded = best.settings.packing is False
    other = data.best_for_full_rows or best
    loss = time_ratio(other, best) - 1
    return section(
        "The samples" if is_padded else "What packing the samples gains",
        f"{data.samples:,} samples, {format_count(data.tokens)} tokens{lost}: {steps} an epoch",
        None if is_padded else speeds_compared(speeds, best, detail),
        Note(f"They fill {best.fill:.1%} of their sequences{waiting}."),
        f"The best layout for full sequences would take {loss:.1%} longer on these: {other.layout}"
        if loss >= 0.0005
        else None,
        Histogram(data.lengths, data.counts, "Tokens in a sample", "Samples") if detail else None,
    )


def held_lengths(model: object, options: Mapping[str, Any]) -> HeldLengths | None:
    """The user's `lengths`, if any. `model` is as they gave it, since its tokenizer is found in the same place."""
    lengths = options.get("lengths")
    if isinstance(lengths, HeldLengths):
        return lengths
    if lengths is None and "oversize" in options:
        raise InputError(f"{named('oversize')} says what becomes of long samples, so it goes with {named('lengths')}")
    if not isinstance(lengths, str | os.PathLike):
        if stray := options.keys() & {"column", "tokenizer", "sample"}:
            raise InputError(f"{named(min(stray))} goes with {named('lengths')}, when that is a file")
        return None if lengths is None else HeldLengths(lengths)
    from loadmaster.batches.samples import checked_lengths, read_lengths  # It loads NumPy.

    source = model if isinstance(model, str | os.PathLike) else getattr(model, "name", None)
    held = read_lengths(lengths, options.get("column"), options.get("tokenizer"), options.get("sample", "auto"), source)
    path = os.path.expanduser(lengths)  # noqa: PTH111
    text = Sources(data=path, fields=held.fields, is_chat=held.is_chat, is_sharegpt=held.is_sharegpt)
    array = checked_lengths(held.array.ravel()).reshape(held.array.shape)
    return HeldLengths(array, held.tokenizer, held.tokenized, text if held.fields else None)


def read_samples(model: object, options: Mapping[str, Any], seq_len: int, usual: Cutting) -> Samples | None:
    """Those of the user's `lengths`, cut as their `oversize` says, or else in the `usual` way."""
    if (held := held_lengths(model, options)) is None or held.array is None:
        return None
    import numpy as np  # It takes longer to load than a plan does to make.

    from loadmaster.batches.array_plan import read_only
    from loadmaster.batches.samples import refuse_oversize

    given, method = read_only(held.array), options.get("method", "sft")
    array, policy = given, options.get("oversize", "error" if method == "grpo" else usual)
    if given.ndim > 1 and method != "dpo":
        raise InputError(f"{named('lengths')} holds preference pairs, which go with {named('method')} dpo")
    if method == "dpo" and given.ndim == 1 and held.tokenizer is not None:
        raise InputError(f"{named('method')} is dpo, but the rows of {named('lengths')} have no chosen and rejected")
    if method != "sft" and policy == "split":
        raise InputError(f"{method} cannot split a sample: set {named('oversize')} to 'drop' or 'truncate'")
    pair_tokens = None
    if method == "dpo":  # With one length a sample, both sides have it.
        pairs = given if given.ndim > 1 else np.stack([given, given], axis=1)
        array = pairs.max(axis=1)
        pair_tokens = int(
            np.minimum(pairs[array <= seq_len] if policy == "drop" else pairs, seq_len).sum(dtype=np.int64)
        )
    elif method == "grpo":
        written = options.get("completion_len", Tuning().completion_len)
        array = np.minimum(given, limits.SAMPLE_TOKENS - written) + np.int32(written)
    if policy == "error":
        remedy = f"set {named('oversize')} to 'drop', 'truncate' or 'split', or raise {named('seq_len')}"
        refuse_oversize(array, seq_len, f"a sequence of {seq_len:,}", remedy)
    long = array[array > seq_len].astype(np.int64)
    rests = long % seq_len if policy == "split" else long[:0]
    whole = {"split": int((long // seq_len).sum()), "truncate": len(long)}.get(policy, 0)
    short = np.concatenate([array[array <= seq_len], rests[rests > 0]]) if len(long) else array
    if short.max(initial=0) > len(short):  # A table would be larger than the samples.
        values, counts = np.unique(short, return_counts=True)
    else:
        values = np.flatnonzero(table := np.bincount(short))
        counts = table[values]
    histogram = dict(zip(values.tolist(), counts.tolist(), strict=True))
    if whole:
        histogram[seq_len] = histogram.get(seq_len, 0) + whole
    if not histogram:
        raise InputError(f"lengths has no sample{f' that fits a sequence of {seq_len:,}' if len(array) else ''}")
    if (pieces := sum(histogram.values())) > limits.SAMPLES:
        raise InputError(f"splitting would cut the samples into {pieces:,} pieces: check the longest lengths")
    lost = int(long.sum()) - whole * seq_len - int(rests.sum())
    held = HeldLengths(given, held.tokenizer, held.tokenized, held.sources)
    return Samples(held, policy, tuple(histogram), tuple(histogram.values()), lost, pair_tokens)
