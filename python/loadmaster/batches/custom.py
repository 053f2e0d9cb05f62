"""A caller's own balancing algorithm, whose answers are checked like any other input."""

from collections.abc import Mapping
from typing import Any

from loadmaster.batches.array_plan import Floats, Int32s
from loadmaster.batches.samples import check_name
from loadmaster.errors import InputError
from loadmaster.record import Record
from loadmaster.units import parse_number, shown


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


class CustomAlgorithm:
    """An object with `assign(problem)`, and perhaps `objective(loads)` and `objective_name`."""

    def __init__(self, algorithm: Any) -> None:
        if not callable(getattr(algorithm, "assign", None)) or isinstance(algorithm, type):
            raise InputError(f"algorithm must be 'refined', 'lpt' or an object with assign, not {shown(algorithm)}")
        self.assign = algorithm.assign
        self.objective = getattr(algorithm, "objective", None)
        if self.objective is not None and not callable(self.objective):
            raise InputError(f"the algorithm's objective must be a function of loads, not {shown(self.objective)}")
        self.name = type(algorithm).__name__
        self.objective_name = getattr(algorithm, "objective_name", "custom")
        check_name(self.objective_name, "the algorithm's objective")

    def score(self, part_loads: Mapping[str, Floats], ranks: int) -> float:
        """The sum of its objective over the rounds."""
        assert self.objective is not None
        rounds = zip(*(loads.reshape(-1, ranks).tolist() for loads in part_loads.values()), strict=True)
        scores = [self.objective(RoundLoads(dict(zip(part_loads, loads, strict=True)))) for loads in rounds]
        if text := [score for score in scores if isinstance(score, str)]:
            raise InputError(f"the algorithm's objective must be a number, not {shown(text[0])}")
        return sum((parse_number(score, "the algorithm's objective", least=0, most=1e300) for score in scores), 0.0)
