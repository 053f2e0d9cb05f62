"""The part of a training plan that comes from the user's own samples."""

from typing import Literal

from loadmaster.errors import InputError
from loadmaster.record import Record
from loadmaster.training.estimate import TrainingEstimate

Cutting = Literal["error", "drop", "truncate", "split"]


class DataUse(Record, frozen=True, kw_only=True):
    """The samples, and what packing and balancing them gain."""

    samples: int
    tokens: int
    """Those that are trained on in an epoch."""
    oversize: Cutting
    tokens_lost: int
    epoch_steps: int
    unbalanced_tokens_per_s: float
    """The best layout's real tokens a second, with its packed rows dealt as they come."""
    padded_tokens_per_s: float | None
    """With each sample padded to a row of its own, in the layout that is best for that."""
    best_for_full_rows: TrainingEstimate | None
    """The layout that is best for full rows, priced on these samples."""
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
