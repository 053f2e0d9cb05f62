"""A page for each kind of result."""

from collections.abc import Callable
from typing import Any

from loadmaster.errors import InputError
from loadmaster.reports.drawing.page import Page
from loadmaster.reports.pages import accuracy, sizing, sweeps, training
from loadmaster.results.html import as_html
from loadmaster.results.result import Result
from loadmaster.sweeps.result import Sweep
from loadmaster.training.calibration.result import Calibration
from loadmaster.training.improvement import TrainingImprovement
from loadmaster.training.plan import TrainingPlan
from loadmaster.training.predictions import Predictions
from loadmaster.training.sizing import ClusterSizing
from loadmaster.units import shown

PAGES: dict[type, Callable[[Any], Page]] = {
    TrainingPlan: training.training_page,
    TrainingImprovement: training.improvement_page,
    ClusterSizing: sizing.sizing_page,
    Predictions: accuracy.predictions_page,
    Calibration: accuracy.calibration_page,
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
