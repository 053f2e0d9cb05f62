"""A job as the core takes it."""

from loadmaster.hardware.gpu import Gpu
from loadmaster.models import Model
from loadmaster.record import Record
from loadmaster.training.frameworks.framework import Rules
from loadmaster.training.runtime import Recipe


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
