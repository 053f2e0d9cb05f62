"""A page for each kind of result."""

from collections.abc import Callable
from typing import Any

from loadmaster.errors import InputError
from loadmaster.reports.drawing.page import Page
from loadmaster.reports.pages import sweeps
from loadmaster.results.html import as_html
from loadmaster.results.result import Result
from loadmaster.sweeps.result import Sweep
from loadmaster.units import shown

PAGES: dict[type, Callable[[Any], Page]] = {
    Sweep: sweeps.sweep_page,
}


def html_of(result: object) -> str:
    """The whole page."""
    if type(result) in PAGES:
        return PAGES[type(result)](result).html()
    if not isinstance(result, Result):
        raise InputError(
            f"there is no report of {shown(result)}: give a saved plan's path, or a result such as a TrainingPlan"
        )
    return as_html(result._view(detail=True))
