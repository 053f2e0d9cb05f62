"""The Rust core. Descriptions and results cross as JSON, and whatever has an entry for each sample as an array."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

__all__ = [
    "__version__",
    "adapt_counts",
    "audit_bins",
    "balance",
    "count_parameters",
    "estimate_training",
    "even_counts",
    "fewest_bins",
    "fit_constants",
    "group",
    "model_cost",
    "pack",
    "plan_epoch",
    "plan_training",
    "predict_runs",
    "regroup",
    "repair_counts",
    "sample_costs",
    "score_loads",
    "slot_loads",
    "split_work",
    "unbalanced_bins",
]

__version__: str

def count_parameters(model: bytes) -> tuple[int, int, int]: ...
def estimate_training(job: bytes, outlook: bytes, layout: bytes) -> bytes: ...
def plan_training(job: bytes, outlook: bytes, choices: bytes, top: int) -> bytes: ...
def predict_runs(runs: bytes) -> bytes: ...
def fit_constants(observations: bytes, prior: bytes) -> bytes: ...
def adapt_counts(
    layer_counts: Sequence[Sequence[int]], recompute_counts: Sequence[Sequence[int]] | None, pp: int, vpp: int
) -> tuple[list[list[int]], list[list[int]] | None]: ...
def even_counts(layers: int, pp: int, vpp: int) -> list[list[int]]: ...
def repair_counts(counts: Sequence[int], layers: int, pp: int) -> list[list[int]]: ...
def pack(
    lengths: NDArray[np.int32] | NDArray[np.int64], settings: bytes, budgets: object, bin_of: NDArray[np.int32]
) -> dict[str, Any]: ...
def balance(
    costs: NDArray[np.float64], ranks: int, equal_counts: bool, speeds: NDArray[np.float64]
) -> tuple[NDArray[np.int32], NDArray[np.float64], float]: ...
def split_work(units: int, speeds: NDArray[np.float64]) -> list[int]: ...
def group(group_of: NDArray[np.int32], groups: int) -> list[NDArray[np.int32]]: ...
def model_cost(model: bytes, passes: float) -> bytes: ...
def sample_costs(
    model: bytes,
    prefixes: NDArray[np.int32],
    tails: NDArray[np.float64],
    images: NDArray[np.float64],
    image_ends: NDArray[np.int32],
) -> NDArray[np.float64]: ...
def audit_bins(
    job: object, lengths: NDArray[np.int32], budgets: Sequence[str], bins: Sequence[Sequence[int]]
) -> list[NDArray[np.int32]]: ...
def fewest_bins(tokens: NDArray[np.int32], seq_len: int, budgets: object) -> int: ...
def unbalanced_bins(job: object) -> tuple[NDArray[np.int32] | None, int]: ...
def regroup(job: object, settings: bytes, start: NDArray[np.int32]) -> tuple[NDArray[np.int32], float]: ...
def slot_loads(job: object, bin_of: NDArray[np.int32]) -> NDArray[np.float64]: ...
def score_loads(objective: bytes, loads: NDArray[np.float64], ranks: int) -> float: ...
def plan_epoch(samples: object, settings: bytes, epoch: int) -> dict[str, Any]: ...
