"""What the fits of the placement and the inference planner share."""

import csv
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

Constants = dict[str, float]


def rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def fit_constants(
    known: Mapping[str, Mapping[str, float]], residuals: Callable[[Constants], Sequence[float]], steps: int = 6
) -> Constants:
    """Gauss-Newton on the constants' logarithms, each pulled toward its prior."""
    priors, spreads = (np.array([one[name] for one in known.values()]) for name in ("prior", "spread"))

    def values(point: np.ndarray) -> Constants:
        return dict(zip(known, (priors * np.exp(spreads * point)).tolist(), strict=True))

    def errors(point: np.ndarray) -> np.ndarray:
        return np.array([*residuals(values(point)), *point])

    point = np.zeros(len(known))
    for _ in range(steps):
        here = errors(point)
        slopes = np.array([(errors(point + step) - here) / 1e-4 for step in np.eye(len(point)) * 1e-4])
        point -= 0.8 * np.linalg.lstsq(slopes.T, here, rcond=None)[0]
    return {name: float(f"{value:.3g}") for name, value in values(point).items()}
