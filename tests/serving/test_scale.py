"""From one request's allocation to a rate of requests."""

import random
import re

import pytest

import loadmaster as lm

GROUPS = [("script", "A100", 1, 1), ("video", "A100", 4, 2), ("upscale", "H100", 1, 2)]


def test_a_worked_example(film):
    capacity = lm.scale_serving(film, GROUPS, 10, utilization=0.5)
    assert [(need.stage, need.time_s, need.replicas, need.gpus) for need in capacity.stages] == [
        ("script", 6, 2, 2),
        ("video", 78, 52, 208),
        ("upscale", 15, 10, 10),
    ]
    assert capacity.rented == {"A100": 216, "H100": 16}
    assert capacity.cost_per_hour == pytest.approx(216 * 1.5 + 16 * 3 + 600 * 0.01)
    assert re.search(r"Cost an hour +378.00 .*\n +Cost a request +0.630 ", str(capacity))


def test_each_group_gets_the_fewest_whole_replicas_that_keep_up(model):
    for seed in range(60):
        ours, draw = model.random(seed, "deployable", awkward=True, units=40), random.Random(seed)
        if not (groups := ours.any_allocation(draw)):
            continue
        rate, target = draw.choice([0.01, 1, 7, 30]), draw.choice([0.3, 0.8, 1])
        capacity = lm.scale_serving(ours.workflow, groups, rate, utilization=target)
        scaled = [(need.stage, need.gpu, need.devices, need.replicas) for need in capacity.stages]
        assert {group[:3] for group in scaled} == {group[:3] for group in groups}
        ours.check_layout(capacity.servers, scaled)
        for need in capacity.stages:
            busy_gpus = rate / 60 * need.time_s * need.base_gpus
            assert need.utilization == pytest.approx(busy_gpus / need.gpus)
            assert need.utilization <= target + 1e-9
            assert need.gpus == need.base_gpus or busy_gpus > (target + 1e-9) * (need.gpus - need.devices) > 0


def test_a_load_that_fits_exactly_takes_no_further_replica():
    for tenths in range(1, 60):
        stages = [{"name": "s", "units": [1], "configs": [{"gpu": "g", "devices": 1, "unit_s": [tenths * 0.7]}]}]
        capacity = lm.scale_serving({"stages": stages}, [("s", "g", 1, 1)], 60, utilization=0.7)
        assert (capacity.stages[0].replicas, capacity.cost_per_hour) == (tenths, None)


def test_a_mix_takes_the_weighted_mean_of_its_times(film, rules):
    capacity = lm.scale_serving(film, GROUPS, 10, mix={"quality": {"full": 1, "draft": 3}}, rules=rules)
    assert capacity.mix == (("quality", "full", 0.25), ("quality", "draft", 0.75))
    assert [need.time_s for need in capacity.stages] == [6, 78 / 4 + 78 / 4 * 3 / 4, 15]


def test_a_plan_scales_under_its_own_rules_and_prices(film, rules):
    plan = lm.plan_serving(film, "16xA100", rules=rules, pricing="reserved")
    assert plan.scale(5) == lm.scale_serving(film, plan.allocation, 5, rules=rules, pricing="reserved")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"requests_per_minute": 0}, "requests_per_minute must be at least"),
        ({"requests_per_minute": 1e9, "utilization": 1e-3}, "more than a million million GPUs"),
        ({"utilization": 80}, "utilization must be at most 1"),
        ({"mix": {"full": 1, "draft": 1}}, "the shares of one variant"),
        ({"mix": {"quality": {"full": 0}}}, "a share above zero"),
        ({"mix": {"quality": {"daft": 1}}}, "did you mean 'draft'"),
        ({"mix": {"upscaler": {"on": 1, "off": 1}}}, "upscaler=off has other stages"),
        ({"mix": {"pricing": {"spot": 1, "reserved": 1}}}, "choose one price list"),
    ],
)
def test_a_wrong_argument_is_named(film, options, message):
    with pytest.raises(lm.InputError, match=message):
        lm.scale_serving(film, GROUPS, **{"requests_per_minute": 1} | options)
