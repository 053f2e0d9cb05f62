"""Each planner as a sweep calls it."""

from collections.abc import Mapping

from loadmaster.sweeps.planners import batches, placement, serving, training
from loadmaster.sweeps.planners.planner import Planner

PLANNERS: Mapping[str, Planner] = {
    "training": training.PLANNER,
    "batches": batches.PLANNER,
    "serving": serving.PLANNER,
    "placement": placement.PLANNER,
}
