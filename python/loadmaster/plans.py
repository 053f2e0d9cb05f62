"""Reads a saved plan of any kind."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from loadmaster.batches import array_plan
from loadmaster.batches.balancing import Balance
from loadmaster.batches.epochs import EpochPlan
from loadmaster.batches.micro import MicroBatches
from loadmaster.batches.packing import Packing
from loadmaster.batches.plan import BatchPlan
from loadmaster.errors import InputError, naming
from loadmaster.files import file_label
from loadmaster.files.array_documents import read_array_document
from loadmaster.placement.plan import PlacementPlan
from loadmaster.placement.quantizations import QuantizationTable
from loadmaster.results.result import read_result
from loadmaster.serving.frontier import ServingFrontier
from loadmaster.serving.plan import ServingPlan
from loadmaster.serving.scaling import ServingCapacity
from loadmaster.training import improvement
from loadmaster.training import plan as training
from loadmaster.training.predictions import Predictions
from loadmaster.training.sizing import ClusterSizing
from loadmaster.units import shown

_ARRAY_PLANS = (Packing, Balance, BatchPlan, MicroBatches, EpochPlan)
_RESULTS = (ClusterSizing, ServingPlan, ServingFrontier, ServingCapacity, PlacementPlan, QuantizationTable, Predictions)
_READERS: dict[str, Callable[[Mapping[str, Any]], Any]] = {
    f"loadmaster.{training.KIND}": training.read_plan,
    f"loadmaster.{improvement.KIND}": improvement.read_improvement,
    **{f"loadmaster.{kind._KIND}": functools.partial(array_plan.read_plan, kind) for kind in _ARRAY_PLANS},
    **{f"loadmaster.{kind._KIND}": functools.partial(read_result, kind) for kind in _RESULTS},
}


def load_plan(source: str | os.PathLike[str] | Mapping[str, Any], /) -> Any:
    """The plan that `plan.save` wrote to a file, or that `plan.to_dict` gave. Nothing is planned again.

    It is of the class that was saved: a `TrainingPlan`, `TrainingImprovement`, `ClusterSizing`, `Packing`, `Balance`,
    `BatchPlan`, `MicroBatches`, `EpochPlan`, `ServingPlan`, `ServingFrontier`, `ServingCapacity`, `PlacementPlan`,
    `QuantizationTable` or `Predictions`.
    """
    if isinstance(source, Mapping):
        return _read(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a plan must be a path or a mapping, not {shown(source)}")
    try:
        saved = read_saved(Path(source))
    except InputError as error:
        if Path(source).suffix.lower() in (".csv", ".parquet"):
            raise InputError(f"{error}. A table is no plan: open a sweep's with Sweep.load") from None
        raise
    with naming(file_label(Path(source))):
        return _read(saved)


def read_saved(path: Path) -> object:
    """The JSON of a saved result, with the long arrays of a batch plan as NumPy's."""
    arrays = {name for kind in _ARRAY_PLANS for name in array_plan.array_fields(kind)}
    return read_array_document(path, arrays)


def _read(saved: object) -> Any:
    written = saved.get("format") if isinstance(saved, Mapping) else None
    if not isinstance(saved, Mapping) or not isinstance(written, str):
        raise InputError("not a saved plan: it has no format, such as 'loadmaster.training/1'")
    if written.startswith("loadmaster.sweep/"):
        raise InputError("it is a sweep's table and no plan: open it with Sweep.load")
    read = _READERS.get(written.partition("/")[0])
    if read is None:
        raise InputError(
            f"format {shown(written)} is not a plan that this version reads: it reads {', '.join(_READERS)}"
        )
    return read(saved)
