"""The parts of a calibration: what moved, what that gained, and which runs look wrong."""

from typing import Annotated, Literal

from msgspec import Meta

from loadmaster.record import Record

Positive = Annotated[float, Meta(ge=1e-100, le=1e100)]
Share = Annotated[float, Meta(ge=0, le=1e100)]
Count = Annotated[int, Meta(ge=0, le=2**53)]

_WORTHWHILE = 0.9


class MovedConstant(Record, frozen=True, kw_only=True):
    """A constant that the runs moved."""

    name: str
    value: Positive
    default: Positive
    """As it was shipped when the calibration was made."""


class CrossValidation(Record, frozen=True, kw_only=True):
    """The error on one kind of measurement: the median of its size, or for fit calls the share that is wrong."""

    runs: Count
    before: Share
    """With the default constants."""
    after: Share | None
    """Each run predicted by constants fitted to the others. None if there are no others."""

    @property
    def helps(self) -> bool | None:
        """Whether calibrating took a tenth or more off the error. None if it could not be checked."""
        return None if self.after is None else self.after < _WORTHWHILE * self.before


class SuspectRun(Record, frozen=True, kw_only=True):
    """A measurement that is far from what the other runs predict."""

    line: Count
    column: Literal["step_s", "peak_gib"]
    measured: Positive
    expected: Positive
