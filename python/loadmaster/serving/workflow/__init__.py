"""A chain of model stages that makes one output, with each stage's measured latency on each type of GPU.

A file is read into a `Description` (`sources`, `extending`, `describing`, `profiles`), whose formulas and variants are
worked out (`resolving`) into the resolved form, which is checked and made into a `Workflow` (`resolved`).
"""

from loadmaster.serving.workflow.stages import Config, FixedStage, GpuOffer, NaiveShare, Stage
from loadmaster.serving.workflow.starter import starter_files
from loadmaster.serving.workflow.workflow import Workflow, WorkflowLike, listed_prices, searchable_variants

__all__ = [
    "Config",
    "FixedStage",
    "GpuOffer",
    "NaiveShare",
    "Stage",
    "Workflow",
    "WorkflowLike",
    "listed_prices",
    "searchable_variants",
    "starter_files",
]
