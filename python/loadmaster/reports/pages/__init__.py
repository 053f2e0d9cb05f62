"""A page for each kind of result."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from loadmaster.batches.balancing import Balance
from loadmaster.batches.epochs import EpochPlan
from loadmaster.batches.micro import MicroBatches
from loadmaster.batches.packing import Packing
from loadmaster.batches.plan import BatchPlan
from loadmaster.inputs.reading.text import opened
from loadmaster.placement.plan import PlacementPlan
from loadmaster.placement.quantizations import QuantizationTable
from loadmaster.plans import load_plan
from loadmaster.records.errors import InputError
from loadmaster.records.units import shown
from loadmaster.reports.drawing.page import Page
from loadmaster.reports.pages import accuracy, balancing, packing, placement, serving, sizing, sweeps, training
from loadmaster.serving.frontier import ServingFrontier
from loadmaster.serving.plan import ServingPlan
from loadmaster.serving.scaling import ServingCapacity
from loadmaster.sweeps.files import SUFFIXES
from loadmaster.sweeps.result import Sweep
from loadmaster.training import calibration
from loadmaster.training.calibration import Calibration
from loadmaster.training.improvement import TrainingImprovement
from loadmaster.training.plan import TrainingPlan
from loadmaster.training.predictions import Predictions
from loadmaster.training.sizing import ClusterSizing

_CALIBRATION, _START_BYTES = f"loadmaster.{calibration.KIND}/", 64

PAGES: dict[type, Callable[[Any], Page]] = {
    TrainingPlan: training.training_page,
    TrainingImprovement: training.improvement_page,
    ClusterSizing: sizing.sizing_page,
    Predictions: accuracy.predictions_page,
    Calibration: accuracy.calibration_page,
    Packing: packing.packing_page,
    EpochPlan: packing.epoch_page,
    Balance: balancing.balance_page,
    BatchPlan: balancing.batches_page,
    MicroBatches: balancing.micro_batches_page,
    ServingPlan: serving.serving_page,
    ServingFrontier: serving.frontier_page,
    ServingCapacity: serving.capacity_page,
    PlacementPlan: placement.placement_page,
    QuantizationTable: placement.quantizations_page,
    Sweep: sweeps.sweep_page,
}


def html_of(source: object) -> str:
    """The page of a result, or of one that was saved."""
    result = _loaded(source) if isinstance(source, str | os.PathLike | Mapping) else source
    if type(result) not in PAGES:
        kinds = ", ".join(kind.__name__ for kind in PAGES)
        raise InputError(f"there is no report of {shown(result)}: give a saved plan's path, or one of {kinds}")
    return PAGES[type(result)](result).html()


def _loaded(source: str | os.PathLike[str] | Mapping[str, Any]) -> object:
    if isinstance(source, Mapping):
        return Calibration.from_dict(source) if _CALIBRATION in str(source.get("format")) else load_plan(source)
    if Path(source).suffix.lower() in SUFFIXES:
        return Sweep.load(source)
    # Only the start is read, since a plan may be very large. The format is the first thing that is saved.
    if os.path.isfile(os.path.expanduser(source)):  # noqa: PTH111, PTH113 (Those of Path may raise.)
        with opened(Path(source)) as file:
            if _CALIBRATION.encode() in file.read(_START_BYTES):
                return Calibration.load(source)
    return load_plan(source)
