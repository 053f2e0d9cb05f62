"""How many GPUs a training run needs to meet a deadline or a budget."""

from loadmaster.training.sizing.planner import size_cluster
from loadmaster.training.sizing.result import ClusterSizing

__all__ = ["ClusterSizing", "size_cluster"]
