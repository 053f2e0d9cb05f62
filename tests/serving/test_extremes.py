"""Workflows at the edges of what is legal."""

import math
import random
import re

import pytest

import loadmaster as lm

MOST_UNITS = 2**31 - 1


def workflow(*, stages=2, types=1, widths=(1, 2), size=8, units=12, times=(1, 2.5), power_w=300, price=1):
    draw = random.Random(0)

    def config(gpu, devices):
        unit_s, setup_s, first_s = draw.choices(times, k=3)
        figures = {"unit_s": [unit_s], "setup_s": setup_s, "first_s": first_s, "power_w": power_w}
        return {"gpu": gpu, "devices": devices, **figures}

    gpus = {f"g{index}": {"price_per_hour": price, "server_size": size, "idle_w": 0.1} for index in range(types)}
    chain = [
        {"name": f"s{index}", "units": [units], "configs": [config(gpu, width) for gpu in gpus for width in widths]}
        for index in range(stages)
    ]
    return {"gpus": gpus, "stages": chain, "frames": MOST_UNITS, "playback_s": times[0]}


@pytest.mark.parametrize("solver", ["auto", "greedy", "naive"])
@pytest.mark.parametrize(
    ("shape", "count", "objective"),
    [
        ({"times": [1e-9], "price": 1e-6}, 16, "ttff_cost"),
        ({"times": [1e9], "price": 1e9, "power_w": 1e9, "units": MOST_UNITS}, 16, "energy_cost"),
        ({"times": [1e-9, 1e9], "units": MOST_UNITS}, 16, "time_energy"),
        ({"times": [0.1, 0.7], "power_w": 0, "stages": 1}, 16, "energy"),
        ({"stages": 64, "widths": [1]}, 64, "time"),
        ({"types": 32, "units": 1}, 2, "cost"),
        ({"size": 1024, "widths": [3, 97, 511, 1000, 1024], "units": 2}, 2000, "time_cost"),
        ({}, 10**6, "time"),
    ],
    ids=["least", "most", "both", "no power", "64 stages", "32 types", "wide servers", "a million GPUs"],
)
def test_extreme_workflows_give_finite_figures(shape, count, objective, solver):
    loaded = lm.Workflow.from_dict(workflow(**shape))
    plan = lm.plan_serving(loaded, {gpu.name: count for gpu in loaded.gpus}, objective=objective, solver=solver)
    assert 0 <= plan.lower_bound <= plan.value < math.inf
    assert lm.evaluate_serving(loaded, plan.allocation, fleet=plan.fleet) == plan.metrics
    for result in (plan, plan.scale(1e-9)):
        assert lm.load_plan(result.to_dict()) == result
        assert not re.search(r"\b(nan|inf)\b", str(result))


def test_rounding_never_makes_energy_negative():
    loaded = lm.Workflow.from_dict(workflow(stages=1, widths=[1], times=[0.7], power_w=0, units=5040))
    replicas = [[count] for count in range(1, 5041) if 5040 % count == 0]
    energy_j = lm.evaluate_serving_many(loaded, [("s0", "g0", 1)], replicas)["energy_j"]
    assert 0 <= energy_j.min() <= energy_j.max() < 1e-9
