"""A chain of model stages that makes one output, with each stage's measured latency on each type of GPU."""

from loadmaster.inputs.workflow.stages import Config, FixedStage, GpuOffer, NaiveShare, Stage
from loadmaster.inputs.workflow.workflow import Workflow, WorkflowLike

__all__ = ["Config", "FixedStage", "GpuOffer", "NaiveShare", "Stage", "Workflow", "WorkflowLike"]
