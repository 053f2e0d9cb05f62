"""How the batch plans say what they hold, and how good that is."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from loadmaster.results.text import table


class MakespanBound:
    """For a plan that has a makespan and a lower bound on it."""

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def makespan(self) -> float: ...
        @property
        def lower_bound(self) -> float: ...

    @property
    def optimal(self) -> bool:
        """Whether it is proved that no assignment is better."""
        return self.makespan <= self.lower_bound

    @property
    def gap(self) -> float:
        """How far the makespan is above the bound, as a share of it."""
        return self.makespan / self.lower_bound - 1 if self.lower_bound else 0.0


def counted(count: int, noun: str) -> str:
    """Such as `1 row`, `2,000 rows` and `2 batches`."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def against_bound(measure: str, scores: Mapping[str, float], lower_bound: float | None) -> str:
    """A table of scores, and of how far each is over the bound if there is one above zero."""
    if not lower_bound:
        return table([["", measure], *([name, f"{score:,.7g}"] for name, score in scores.items())], left=[0])
    rows = [[name, f"{score:,.7g}", f"{score / lower_bound - 1:.4%}"] for name, score in scores.items()]
    return table([["", measure, "over the bound"], *rows, ["lower bound", f"{lower_bound:,.7g}", ""]], left=[0])
