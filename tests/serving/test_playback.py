"""The time to first frame against a unit-by-unit simulation, and the search for it against every allocation."""

import itertools
import math
import random
from pathlib import Path

import numpy as np
import pytest

import loadmaster as lm

SAVED = Path(__file__).parents[1] / "saved"


def one_stage(units, playback_s, unit_s):
    configs = [
        {"gpu": "g", "devices": devices, "unit_s": [seconds], "power_w": 1} for devices, seconds in unit_s.items()
    ]
    stages = [{"name": "s", "units": [units], "configs": configs}]
    return {"playback_s": playback_s, "frames": 2, "gpus": {"g": {"price_per_hour": 1}}, "stages": stages}


def test_one_fast_replica_does_not_hide_many_slow_ones():
    workflow, groups = one_stage(30, 60, {1: 50, 8: 10}), [("s", "g", 1, 25), ("s", "g", 8, 1)]
    # The fifth clip is made at 50 s, and is due 8 s into playback.
    metrics = lm.evaluate_serving(workflow, groups)
    assert (metrics.first_chunk_s, metrics.time_s, metrics.ttff_s) == (10, 50, 42)
    assert lm.evaluate_serving(workflow, groups, rules="streamwise").ttff_s == 10


@pytest.mark.parametrize(
    ("name", "fleet", "objective"),
    [
        ("podcast", "256xA100+64xH100", "ttff_cost"),
        ("lecture", "128xH100", "ttff"),
        ("dubbing", "64xA100+32xH200", "cost"),
        ("slide", "16xA100+8xH100", "time"),
        ("chat", "64xGB200", "ttff_cost"),
        ("short", "64xH100", "ttff"),
    ],
)
def test_built_in_plans_start_when_the_simulation_does_and_are_near_their_bound(model, name, fleet, objective):
    plan = lm.plan_serving(name, fleet, objective=objective)
    model(name).check(plan.metrics, plan.fleet)
    assert plan.gap < 0.03


@pytest.mark.parametrize("pace", [0.9, 0.999, 1, 1.001, 1.1])
def test_many_units_at_about_the_pace_of_playback_are_never_late(pace):
    units, unit_s, replicas = 200_000, {1: 0.37, 2: 0.23, 4: 0.11}, {1: 3, 2: 2, 4: 1}
    play_s = pace / sum(replicas[width] / unit_s[width] for width in unit_s)
    ends = [np.repeat(np.arange(1, units + 1) * unit_s[width], replicas[width]) for width in unit_s]
    needed_s = (np.sort(np.concatenate(ends))[:units] - np.arange(units) * play_s).max()
    groups = [("s", "g", *group) for group in replicas.items()]
    ttff_s = lm.evaluate_serving(one_stage(units, units * play_s, unit_s), groups).ttff_s
    assert needed_s - 1e-6 <= ttff_s <= needed_s + sum(replicas.values()) * play_s


@pytest.mark.parametrize("seed", range(8))
def test_plans_and_bounds_agree_with_every_allocation_where_early_units_decide(seed):
    """Wide replicas are fast and wasteful, so the best plans have several widths in a stage."""
    draw, widths, count = random.Random(seed), (1, 2, 4, 8), 40

    def stage(name):
        slowest_s, gain = draw.uniform(20, 60), draw.uniform(0.5, 0.8)
        configs = [{"gpu": "g", "devices": width, "unit_s": [slowest_s / width**gain]} for width in widths]
        return {"name": name, "units": [draw.randint(15, 40)], "configs": configs, "max_replicas": count}

    gpus = {"g": {"price_per_hour": 1}}
    workflow = lm.Workflow.load(
        {"playback_s": draw.uniform(150, 300), "gpus": gpus, "stages": [stage("a"), stage("b")]}
    )
    ways = np.array(list(itertools.product(*(range(count // width + 1) for width in widths)))[1:])
    ways = ways[ways @ widths < count]
    first, second = np.nonzero((ways @ widths)[:, None] + ways @ widths <= count)
    columns = [(name, "g", width) for name in "ab" for width in widths]
    every = lm.evaluate_serving_many(workflow, columns, np.hstack([ways[first], ways[second]]))
    ttff_s, cost = every["ttff_s"], every["cost"]
    most_s = 1.2 * ttff_s.min()
    for objective, limits, least in (
        ("ttff", None, ttff_s.min()),
        ("ttff_cost", None, (ttff_s * cost).min()),
        ("cost", {"ttff": most_s}, cost[ttff_s <= most_s].min()),
    ):
        plan = lm.plan_serving(workflow, {"g": count}, objective=objective, limits=limits)
        assert plan.optimal
        assert math.isclose(plan.value, least)
    # With the naive solver, the bound is the relaxation's alone.
    assert lm.plan_serving(workflow, {"g": count}, solver="naive").lower_bound <= (ttff_s * cost).min()


def test_only_a_plan_whose_units_were_checked_says_that_none_is_late(film):
    assert "never stalls" in lm.report(lm.plan_serving(film, "8xA100"))
    for plan in (lm.plan_serving(film, "8xA100", rules="streamwise"), lm.load_plan(SAVED / "serving-1.json")):
        page = lm.report(plan)
        assert ("never stalls" in page, "no stall" in page, "may stall" in page) == (False, False, True)


def start_of_a_pipeline_s(plan):
    """Each replica takes the units that it was dealt, but waits until the stage before has made their input whole."""
    ready = [0.0]
    for stage in plan.workflow.stages:
        groups, units = [group for group in plan.allocation if group.stage == stage.name], stage.units[0]
        if units == 1:
            ready = [time_s + groups[0].first_s for time_s in ready]
            continue
        turns, free = [], {}
        for group in groups:
            config = next(one for one in stage.configs if (one.gpu, one.devices) == (group.gpu, group.devices))
            unit_s = np.dot(stage.units, config.unit_s) / units
            for rounds, replica in (divmod(unit, group.replicas) for unit in range(group.units)):
                turns.append((config.setup_s + (rounds + 1) * unit_s, unit_s, (group.gpu, group.devices, replica)))
        inputs, ready = ready, []
        for unit, (alone_s, unit_s, replica) in enumerate(sorted(turns)):
            input_s = inputs[(2 * unit + 1) * len(inputs) // (2 * units)]
            free[replica] = max(input_s, free[replica]) + unit_s if replica in free else input_s + alone_s
            ready.append(free[replica])
    return max(time_s - unit * plan.workflow.playback_s / len(ready) for unit, time_s in enumerate(ready))


@pytest.mark.parametrize(("name", "fleet"), [("podcast", "256xA100+64xH100"), ("lecture", "1024xA100+1024xH100")])
def test_waiting_for_inputs_adds_no_more_than_the_manual_says(name, fleet):
    plan = lm.plan_serving(name, fleet)
    assert start_of_a_pipeline_s(plan) < plan.metrics.ttff_s + 8
