"""What a checkpoint holds, from the headers of its files or estimated from a model."""

from loadmaster.models.checkpoint.checkpoint import Checkpoint, CheckpointLike
from loadmaster.models.checkpoint.layers import CheckpointLayer, LayerCache, typical_expert_bytes
from loadmaster.models.checkpoint.mixes import quantizations

__all__ = ["Checkpoint", "CheckpointLayer", "CheckpointLike", "LayerCache", "quantizations", "typical_expert_bytes"]
