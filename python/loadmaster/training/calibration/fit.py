"""Fits the cost model's constants to measured runs: the defaults to published runs, and a user's to a few."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from math import exp, log, sqrt
from statistics import median
from typing import NamedTuple

import msgspec

from loadmaster import _core
from loadmaster.record import Record
from loadmaster.training.calibration.result import FURTHEST_MOVE
from loadmaster.training.defaults import defaults
from loadmaster.training.logged_jobs import core_run, priced
from loadmaster.training.runs import LoggedRun

# What a source's only run would count for against the priors. Runs of one source share their faults, so
# n of them count for the square root of n.
_RUN_WEIGHT = 5
# A run that only says whether it fitted has no error unless it is near the limit, so each counts for more.
_FIT_CALL_WEIGHT = 3
_PUBLISHED_ERROR = 0.1

MEMORY_CONSTANTS = frozenset(("fragmentation", "fragmentation_eager", "communicator_gib"))
# On a system that is faster all round, these rise and those fall.
_RATES = (
    *("matmul_ampere", "matmul_hopper", "matmul_blackwell", "matmul_fp8"),
    *("memory_efficiency", "scale_up_efficiency", "network_efficiency"),
)
_DELAYS = ("launch_s", "message_s")


class _Kinship(NamedTuple):
    """How unlike the published systems a user's may be."""

    odds: float
    own_spread: float
    """As a share of each constant's `spread`."""
    speed_spread: float
    """The standard deviation of the logarithm of its speed all round."""
    usual_errors: tuple[float, ...]
    """How far its runs may scatter about the best that any constants can do."""


_CLOSE, _WIDE = (0.012, 0.03, 0.075), (0.2, 0.5)
# Constants may move far only if they then explain the runs closely. Wide scatter has causes that they do not describe.
_KINSHIPS = (
    _Kinship(4, 0.25, 0, _CLOSE),
    _Kinship(1, 0.25, 0, _WIDE),
    _Kinship(2, 1, 0, _CLOSE),
    _Kinship(2, 1, 0.2, _CLOSE),
)
# With this weight the core's loss is the likelihood of Cauchy errors, whose tails excuse a wild run.
_OWN_RUN_WEIGHT = 2
# On one system, memory runs out at much the same point every time.
_OWN_CALL_ERROR = 0.02
# A run is wild if it is off by this factor, and by this many times the usual error of the runs.
_WILD_FACTOR, _WILD_ERRORS = 1.3, 4


class _Fitted(Record, frozen=True):
    constants: dict[str, float]
    log_evidence: float


def fit_defaults(runs: Sequence[LoggedRun], *, trust_in_time: Callable[[LoggedRun], float]) -> dict[str, float]:
    """The constants that explain the runs of many sources best, starting from the physical priors.

    `trust_in_time` weighs each run's step time, from 0 (ignore it) to 1.
    """
    priors = {name: constant.prior for name, constant in defaults().constants.items()}
    spreads = {name: constant.spread for name, constant in defaults().constants.items()}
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
    prior = {"centre": priors, "spread": spreads, "usual_error": _PUBLISHED_ERROR, "usual_call_error": _PUBLISHED_ERROR}
    return _fit(msgspec.json.encode(observations), prior).constants


def fit_own(runs: Sequence[LoggedRun], start: Mapping[str, float]) -> dict[str, float]:
    """The constants for one user's system, pulled toward `start`.

    Time and memory are fitted apart, since one may repeat well where the other scatters.
    """
    values = dict(start)
    for kinds, free in ((("peak_bytes", "ran"), MEMORY_CONSTANTS), (("step_s",), frozenset(start) - MEMORY_CONSTANTS)):
        fitted, kind = _averaged(runs, kinds, values, free), kinds[0]
        read = [run for run in runs if getattr(run, kind)]
        ratios = [
            getattr(run, kind) / each[kind] for run, each in zip(read, priced(read, values | fitted), strict=True)
        ]
        # A wild run does not drag the constants, but it does make the others seem to scatter, and so to say less.
        if wild := {run.line for run, is_wild in zip(read, are_wild(ratios), strict=True) if is_wild}:
            fitted = _averaged([run for run in runs if run.line not in wild], kinds, values, free)
        values |= fitted
    return values


def are_wild(ratios: Sequence[float]) -> list[bool]:
    """Which ratios of measured to predicted stand out. Of two that disagree, either may be the wrong one."""
    if len(ratios) < 3:
        return [False] * len(ratios)
    middle = median(ratios)
    misses = [min(abs(log(ratio)), abs(log(ratio / middle))) for ratio in ratios]
    most = max(log(_WILD_FACTOR), _WILD_ERRORS * median(misses))
    return [miss > most for miss in misses]


def _averaged(
    runs: Sequence[LoggedRun], kinds: Sequence[str], start: dict[str, float], free: frozenset[str]
) -> dict[str, float]:
    """The `free` constants, averaged over every kinship and scatter by how likely each makes the measurements.

    A handful of runs cannot say outright whether they differ from the defaults by nature or by chance. With one
    fixed prior, runs that only scatter drag the constants about, or else runs that agree barely move them.
    """
    observations = []
    for run in runs:
        if seen := {kind: (value, _OWN_RUN_WEIGHT) for kind in kinds if (value := getattr(run, kind)) is not None}:
            observations.append({"run": core_run(run, start), **seen})
    if not observations:
        return {}
    encoded, known = msgspec.json.encode(observations), defaults().constants
    faster = {name: ((name in _RATES) - (name in _DELAYS)) * (name in free) for name in start}
    fits = []
    for kinship, usual_error in ((each, error) for each in _KINSHIPS for error in each.usual_errors):
        prior = {
            "centre": start,
            "spread": {name: known[name].spread * kinship.own_spread * (name in free) for name in start},
            "together": {name: sign * kinship.speed_spread for name, sign in faster.items()},
            "usual_error": usual_error,
            "usual_call_error": _OWN_CALL_ERROR,
            "rough": True,
        }
        fitted = _fit(encoded, prior)
        fits.append((fitted.log_evidence + log(kinship.odds), fitted.constants))
    likeliest = max(evidence for evidence, _ in fits)
    weighed = [(exp(evidence - likeliest), constants) for evidence, constants in fits]
    total = sum(weight for weight, _ in weighed)

    def averaged(name: str) -> float:
        move = exp(sum(weight * log(constants[name] / start[name]) for weight, constants in weighed) / total)
        # Rounded, which also hides the last bits in which platforms' logarithms differ.
        return float(f"{start[name] * min(max(move, 2 / FURTHEST_MOVE), FURTHEST_MOVE / 2):.3g}")

    return {name: averaged(name) for name in start if name in free}


def _fit(observations: bytes, prior: Mapping[str, object]) -> _Fitted:
    return msgspec.json.decode(_core.fit_constants(observations, msgspec.json.encode(prior)), type=_Fitted)
