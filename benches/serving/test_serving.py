"""The serving planner beside a plain Python evaluator in one run, and beside StreamWise's recorded results."""

import json
import math
import resource
from statistics import median

import numpy as np
import pytest

import loadmaster as lm

RULES = ["deployable", "streamwise"]
LARGE = "1024xA100+1024xH100"
FOUR_TYPES = dict.fromkeys(("A100", "H100", "H200", "GB200"), 4096)
MOST_MEMORY_BYTES = 500e6
ALLOCATIONS = 200_000
EVALUATIONS = f"{ALLOCATIONS:,} evaluations of 11 groups"
PODCAST = lm.Workflow.load("podcast")
GROUPS = [
    *[("gemma", "H100", 4), ("flux", "A100", 16), ("others", "H100", 1), ("ft", "H100", 24)],
    *[(stage, gpu, 1) for stage in ("hf", "hf_vae", "upscaler") for gpu in ("A100", "H100")],
    ("ft", "A100", 1),
]


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


@pytest.fixture(autouse=True)
def _stays_small():
    yield
    assert peak_bytes() < MOST_MEMORY_BYTES


@pytest.fixture(scope="module")
def replicas():
    counts = np.random.default_rng(0).integers(1, 150, (ALLOCATIONS, len(GROUPS)), dtype=np.int32)
    counts[:, :4] = 1
    return counts


def plain_time_s(rows, counts):
    """Total time alone, by the reference's formulas."""
    time_s = 0.0
    for units, groups in rows:
        capacity = sum(counts[column] / config.weight_s for column, config in groups)
        times = []
        for column, config in groups:
            share = counts[column] / config.weight_s / capacity
            taken = [max(1, math.ceil(share * part - 1e-9)) for part in units]
            rounds = [max(n / counts[column], 1) for n in taken]
            setup_s = rounds[0] * config.setup_s / taken[0]
            times.append(setup_s + sum(n * unit_s for n, unit_s in zip(rounds, config.unit_s, strict=True)))
        time_s += max(times)
    return time_s


def test_plain_python(benchmark, case, replicas):
    case(f"{EVALUATIONS}, streamwise", "plain Python, total time alone")
    rows = [
        (
            stage.units,
            [(GROUPS.index(key), c) for c in stage.configs if (key := (stage.name, c.gpu, c.devices)) in GROUPS],
        )
        for stage in PODCAST.stages
    ]
    times = benchmark.pedantic(lambda: [plain_time_s(rows, counts.tolist()) for counts in replicas])
    assert times == pytest.approx(lm.evaluate_serving_many(PODCAST, GROUPS, replicas, rules="streamwise")["time_s"])


@pytest.mark.parametrize("rules", RULES)
def test_many_evaluations(benchmark, case, note, replicas, rules):
    case(f"{EVALUATIONS}, {rules}")
    metrics = benchmark(lm.evaluate_serving_many, PODCAST, GROUPS, replicas, rules=rules)
    last = [(*group, int(count)) for group, count in zip(GROUPS, replicas[-1], strict=True)]
    assert metrics["cost"][-1] == lm.evaluate_serving(PODCAST, last, rules=rules).cost
    note(f"{ALLOCATIONS / benchmark.stats['min'] / 1e6:.1f} million a second")


@pytest.mark.parametrize("solver", ["auto", "greedy"])
@pytest.mark.parametrize(
    ("fleet", "objective"),
    [("64xA100", "ttff_cost"), ("256xA100+64xH100", "ttff_cost"), (LARGE, "ttff_cost"), (LARGE, "time")],
)
def test_plan(benchmark, case, note, fleet, objective, solver):
    case(f"`{objective}` on {fleet}", "loadmaster" if solver == "auto" else "our `greedy`")
    plan = benchmark.pedantic(lm.plan_serving, (PODCAST, fleet), {"objective": objective, "solver": solver}, rounds=3)
    assert lm.evaluate_serving(PODCAST, plan.allocation, fleet=fleet) == plan.metrics
    assert solver == "greedy" or plan.value <= 1.05 * plan.lower_bound
    note(f"{plan.value:,.1f}, " + ("optimal" if plan.optimal else f"gap {plan.gap:.1%}"))


@pytest.mark.parametrize("rules", RULES)
def test_frontier(benchmark, case, note, rules):
    case(f"A frontier over 4 x 4,096 GPUs, {rules}")
    frontier = benchmark.pedantic(lm.serving_frontier, (PODCAST, FOUR_TYPES), {"rules": rules})
    for point in frontier.points:
        assert (
            lm.evaluate_serving(PODCAST, point.allocation, rules=rules, fleet=point.metrics.rented).cost
            == point.metrics.cost
        )
    gaps = [1 - point.lower_bound / point.metrics.cost for point in frontier.points]
    note(f"{len(gaps)} points; gap {median(gaps):.1%} at the median and {max(gaps):.1%} at worst")
    note(f"{peak_bytes() / 1e6:.0f} MB at most so far")


def test_reference_cases(benchmark, case, note, shared):
    case("StreamWise's own cases")
    files = [json.loads(path.read_text()) for path in sorted((shared / "serving").glob("*.*.json"))]
    cases = [(lm.Workflow.from_dict(file["instance"]), known) for file in files for known in file["plans"]]

    def plan_all():
        return [
            lm.plan_serving(flow, known["fleet"], objective=known["objective"], rules="streamwise")
            for flow, known in cases
        ]

    pairs = list(zip(benchmark.pedantic(plan_all), (known for _, known in cases), strict=True))
    over_best = [plan.value / known["best_known"]["value"] for plan, known in pairs]
    greedy = [
        (plan, known["solvers"]["greedy"]) for plan, known in pairs if "value" in known["solvers"].get("greedy", {})
    ]
    assert all(plan.value <= peer["value"] * (1 + 1e-9) for plan, peer in greedy)
    note(
        f"{sum(plan.optimal for plan, _ in pairs)} of {len(pairs)} proved optimal; "
        f"{sum(ratio < 1 - 1e-6 for ratio in over_best)} beat the best known, worst {max(over_best):.5f}; "
        f"StreamWise's greedy is {median(peer['value'] / plan.value for plan, peer in greedy):.2f} times as high, "
        f"in {sum(peer['cpu_s'] for _, peer in greedy):.0f} recorded seconds"
    )
