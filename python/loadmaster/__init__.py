"""Plans machine-learning work onto hardware before anyone pays for a GPU hour.

Only the names exported here are public. Deeper modules are private and may change.
"""

from loadmaster._core import __version__
from loadmaster.inputs.cluster import Cluster
from loadmaster.inputs.model import Model
from loadmaster.plans import load_plan
from loadmaster.records.errors import InfeasibleError, InputError, LoadmasterError, LoadmasterWarning
from loadmaster.records.estimate import TrainingEstimate
from loadmaster.records.layout import Layout
from loadmaster.training.plan import TrainingPlan
from loadmaster.training.planner import estimate_training, plan_training
from loadmaster.training.predictions import Predictions, predict_runs

__all__ = [
    "Cluster",
    "InfeasibleError",
    "InputError",
    "Layout",
    "LoadmasterError",
    "LoadmasterWarning",
    "Model",
    "Predictions",
    "TrainingEstimate",
    "TrainingPlan",
    "__version__",
    "estimate_training",
    "load_plan",
    "plan_training",
    "predict_runs",
]
