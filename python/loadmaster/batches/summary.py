"""What the reports of the batch plans share."""

from collections.abc import Mapping

from loadmaster.records.text import table


def against_bound(measure: str, scores: Mapping[str, float], lower_bound: float | None) -> str:
    """A table of scores, and of how far each is over the bound if there is one above zero."""
    if not lower_bound:
        return table([["", measure], *([name, f"{score:,.7g}"] for name, score in scores.items())], left=[0])
    rows = [[name, f"{score:,.7g}", f"{score / lower_bound - 1:.4%}"] for name, score in scores.items()]
    return table([["", measure, "over the bound"], *rows, ["lower bound", f"{lower_bound:,.7g}", ""]], left=[0])
