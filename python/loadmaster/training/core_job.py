"""A job as the core takes it."""

from loadmaster.frameworks.framework import Rules
from loadmaster.inputs.gpu import Gpu
from loadmaster.inputs.model import Model
from loadmaster.records.recipe import Recipe
from loadmaster.records.record import Record


class CoreJob(Record, frozen=True, kw_only=True):
    """Mirrors `Job` in `rust/core/src/training/spec/job.rs`."""

    model: Model
    gpu: Gpu
    gpus: int
    seq_len: int
    global_batch: int
    image_patches: int = 0
    runtime: Recipe
    constraints: Rules
    constants: dict[str, float]
    samples: list[tuple[int, int]] | None = None
