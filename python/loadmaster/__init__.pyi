# What editors and type checkers see of `__init__.py`. stubtest holds the two together.

from loadmaster._core import __version__
from loadmaster.batches.balancing import Balance, balance, split_work
from loadmaster.batches.collator import PackedCollator
from loadmaster.batches.cost_model import CostModel
from loadmaster.batches.epochs import EpochPlan
from loadmaster.batches.micro import MicroBatches, count_micro_batches, micro_batches
from loadmaster.batches.packed_dataset import pack_dataset
from loadmaster.batches.packing import Packing, pack
from loadmaster.batches.plan import BatchPlan
from loadmaster.batches.planner import BatchPlanner
from loadmaster.batches.sampler import PackedBatchSampler
from loadmaster.batches.trainer import PackedTrainerMixin
from loadmaster.errors import InfeasibleError, InputError, LoadmasterError, LoadmasterWarning
from loadmaster.files.lengths import load_lengths
from loadmaster.hardware.cluster import Cluster
from loadmaster.hardware.machine import Machine
from loadmaster.models import Model
from loadmaster.models.checkpoint import Checkpoint
from loadmaster.placement.plan import PlacementPlan
from loadmaster.placement.planner import plan_placement
from loadmaster.placement.quantizations import QuantizationTable, compare_quantizations
from loadmaster.plans import load_plan
from loadmaster.reports import report
from loadmaster.serving.evaluation import evaluate_serving, evaluate_serving_many
from loadmaster.serving.frontier import ServingFrontier, serving_frontier
from loadmaster.serving.metrics import ServingMetrics
from loadmaster.serving.plan import ServingPlan
from loadmaster.serving.planner import plan_serving
from loadmaster.serving.scaling import ServingCapacity, scale_serving
from loadmaster.serving.workflow import Workflow
from loadmaster.sweeps.result import Sweep
from loadmaster.sweeps.sweeping import sweep
from loadmaster.training.calibration.calibrate import calibrate
from loadmaster.training.calibration.result import Calibration
from loadmaster.training.estimate import TrainingEstimate
from loadmaster.training.improve import improve_training
from loadmaster.training.improvement import TrainingImprovement
from loadmaster.training.layout import Layout
from loadmaster.training.offsets import adapt_pipeline
from loadmaster.training.pipeline import PipelinePlacement
from loadmaster.training.plan import TrainingPlan
from loadmaster.training.planner import estimate_training, plan_training, simulate_training
from loadmaster.training.predictions import Predictions, predict_runs
from loadmaster.training.simulation import simulate_pipeline
from loadmaster.training.sizing import ClusterSizing, size_cluster
from loadmaster.training.timeline import PipelineTimeline

__all__ = [
    "Balance",
    "BatchPlan",
    "BatchPlanner",
    "Calibration",
    "Checkpoint",
    "Cluster",
    "ClusterSizing",
    "CostModel",
    "EpochPlan",
    "InfeasibleError",
    "InputError",
    "Layout",
    "LoadmasterError",
    "LoadmasterWarning",
    "Machine",
    "MicroBatches",
    "Model",
    "PackedBatchSampler",
    "PackedCollator",
    "PackedTrainerMixin",
    "Packing",
    "PipelinePlacement",
    "PipelineTimeline",
    "PlacementPlan",
    "Predictions",
    "QuantizationTable",
    "ServingCapacity",
    "ServingFrontier",
    "ServingMetrics",
    "ServingPlan",
    "Sweep",
    "TrainingEstimate",
    "TrainingImprovement",
    "TrainingPlan",
    "Workflow",
    "__version__",
    "adapt_pipeline",
    "balance",
    "calibrate",
    "compare_quantizations",
    "count_micro_batches",
    "estimate_training",
    "evaluate_serving",
    "evaluate_serving_many",
    "improve_training",
    "load_lengths",
    "load_plan",
    "micro_batches",
    "pack",
    "pack_dataset",
    "plan_placement",
    "plan_serving",
    "plan_training",
    "predict_runs",
    "report",
    "scale_serving",
    "serving_frontier",
    "simulate_pipeline",
    "simulate_training",
    "size_cluster",
    "split_work",
    "sweep",
]
