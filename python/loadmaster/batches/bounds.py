"""How near a plan that evens out loads is to its lower bound."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from loadmaster.results.document import Bar, Bars, Figures, Table
from loadmaster.units import format_count

GIVEN_COSTS = "Time is in proportion to load, which is the sum of the costs that were given, or else of the tokens."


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


def saving(before: float, after: float) -> str:
    """As a share of what it was before."""
    return f"{1 - after / before if before else 0:.1%}"


def score_figures(name: str, before: float, after: float, bound: float | None) -> Figures:
    """The score, what balancing saved, and the gap."""
    return {
        name: (format_count(after), f"{format_count(before)} before"),
        "Saved": (saving(before, after), "by balancing"),
        "Gap": (f"{after / bound - 1:.3%}", "over the lower bound") if bound else None,
    }


def gap_in_words(is_optimal: bool, gap: float | None) -> str:
    """How much better another plan could be."""
    if is_optimal:
        return "The plan is optimal: it is proved that no other does better."
    if gap is None:
        return "No useful lower bound is known for this objective, so a better plan may exist."
    return f"The plan is at most {max(gap, 1e-5):.3%} above the best that is possible."


def against_bound(measure: str, scores: Mapping[str, float], bound: float | None, detail: bool) -> Bars | Table:
    """The scores before and after, and how far each is over the bound if there is one above zero."""
    rows = [(name, score, f"{score / bound - 1:.4%}" if bound else "") for name, score in scores.items()]
    if bound:
        rows.append(("lower bound", bound, ""))
    if not detail:
        cells = [[name, f"{score:,.7g}", over] for name, score, over in rows]
        return Table(["", measure, "over the bound"], cells).filled()
    return Bars(
        [
            Bar(name, score, format_count(score) + (over and f", {over} over the bound"), plain=at != 1)
            for at, (name, score, over) in enumerate(rows)
        ]
    )
