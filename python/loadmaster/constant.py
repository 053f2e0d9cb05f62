"""A constant of a cost model, as its data file keeps it."""

from loadmaster.record import Record


class Constant(Record, frozen=True, kw_only=True):
    """One fitted constant."""

    value: float
    prior: float
    """Where physics or published microbenchmarks put it. The fit is pulled toward this."""
    spread: float
    """How far it may stray from the prior: a standard deviation of its logarithm."""
    meaning: str
