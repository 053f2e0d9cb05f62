"""Fits the cost model's constants to measured runs."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import sqrt

import msgspec

from loadmaster import _core
from loadmaster.inputs.runs import LoggedRun
from loadmaster.training.calibration import Calibration
from loadmaster.training.logged_jobs import core_run

# What a source's only run would count for against the priors. Runs of one source share their faults, so
# n of them count for the square root of n.
_RUN_WEIGHT = 5
# A run that only says whether it fitted has no error unless it is near the limit, so each counts for more.
_FIT_CALL_WEIGHT = 3


def fit(
    runs: Sequence[LoggedRun], calibration: Calibration, *, trust_in_time: Callable[[LoggedRun], float]
) -> dict[str, float]:
    """The constants that explain `runs` best, starting from the priors of `calibration`.

    `trust_in_time` weighs each run's step time, from 0 (ignore it) to 1.
    """
    priors = {name: constant.prior for name, constant in calibration.constants.items()}
    spreads = {name: constant.spread for name, constant in calibration.constants.items()}
    # That a run fitted says little unless its source also reports those that did not.
    reports_failures = {run.source for run in runs if run.ran is False}
    measurements: dict[str, list[tuple[float | None, float]]] = {
        "step_s": [(run.step_s, trust_in_time(run)) for run in runs],
        "peak_bytes": [(run.peak_bytes, 1) for run in runs],
        "ran": [(run.ran, _FIT_CALL_WEIGHT * (run.source in reports_failures)) for run in runs],
    }
    observed: list[dict[str, object]] = [{} for _ in runs]
    for kind, values in measurements.items():
        used = [index for index, (value, trust) in enumerate(values) if value is not None and trust]
        sizes = Counter(runs[index].source for index in used)
        for index in used:
            value, trust = values[index]
            observed[index][kind] = (value, trust * _RUN_WEIGHT / sqrt(sizes[runs[index].source]))
    observations = [each | {"run": core_run(run, priors)} for run, each in zip(runs, observed, strict=True) if each]
    encoded = msgspec.json.encode(observations), msgspec.json.encode({"centre": priors, "spread": spreads})
    return msgspec.json.decode(_core.fit_constants(*encoded), type=dict[str, float])
