"""A job as the core takes it."""

from loadmaster.hardware.gpu import Gpu
from loadmaster.models import Model
from loadmaster.record import Record
from loadmaster.training.frameworks.framework import Constraints
from loadmaster.training.runtime import RuntimeConfig


class CoreJob(Record, frozen=True, kw_only=True):
    """Mirrors `Job` in `rust/core/src/training/spec/job.rs`."""

    model: Model
    gpu: Gpu
    gpus: int
    seq_len: int
    global_batch: int
    image_patches: int = 0
    runtime: RuntimeConfig
    constraints: Constraints
    constants: dict[str, float]
    samples: list[tuple[int, int]] | None = None
