"""Fleets, prices and limits as users give them, and what they are told when there is no plan."""

import json

import pytest
from printed import in_full

import loadmaster as lm


@pytest.mark.parametrize(
    "fleet",
    [
        "8xa100 + 8xh100",
        "4xA100+8xH100+4xA100",
        {"a100": "8", "H100": 8.0},
        lm.Cluster.load("8xA100+8xH100"),
        {"groups": [{"gpu": "A100", "count": 8}, {"gpu": "H100", "count": 8}]},
    ],
    ids=["spelling", "repeated", "mapping", "cluster", "cluster's mapping"],
)
def test_a_fleet_comes_in_any_form(film, fleet):
    assert lm.plan_serving(film, fleet) == lm.plan_serving(film, "8xA100+8xH100")


def test_a_cluster_file_s_terms_replace_the_workflow_s_from_then_on(film, tmp_path):
    path = tmp_path / "ours.json"
    path.write_text(json.dumps({"gpu": "A100", "count": 12, "gpus_per_node": 4, "price_per_gpu_hour": 10}))
    for fleet in (path, str(path), lm.Cluster.load(path)):
        plan = lm.plan_serving(film, fleet, objective="time", pricing="reserved", search_variants="quality")
        assert (plan.metrics.rented, plan.metrics.cost_per_hour) == ({"A100": 12}, 120)
    capacity = lm.load_plan(plan.to_dict()).scale(10, mix={"quality": {"full": 1, "draft": 1}})
    assert capacity.cost_per_hour == pytest.approx(10 * capacity.rented["A100"] + 600 * 0.01)


def test_a_cluster_without_terms_keeps_the_workflow_s(film):
    film["gpus"]["A100"]["server_size"] = 4
    metrics = lm.plan_serving(film, lm.Cluster.load("4xA100")).metrics
    assert (metrics.rented, metrics.cost_per_hour) == ({"A100": 4}, 6)


def test_a_price_list_can_be_chosen(film):
    assert [lm.plan_serving(film, "8xA100", pricing=name).metrics.cost_per_hour for name in (None, "reserved")] == [
        12,
        24,
    ]


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ({"ttff": "2 min"}, ("ttff_s", 120)),
        ({"Time_s": "1.5h"}, ("time_s", 5400)),
        ({"tbf": "900 MS"}, ("tbf_s", 0.9)),
        ({"time": "1e3"}, ("time_s", 1000)),
        ({"cost": "$40"}, ("cost", 40)),
        ({"energy": "2kwh"}, ("energy_j", 7.2e6)),
        ({"gpus": "8"}, ("gpus", 8)),
    ],
)
def test_limits_come_with_or_without_units(film, given, read):
    assert lm.plan_serving(film, "8xA100", limits=given).limits == (read,)


@pytest.mark.parametrize(("given", "read"), [("ttff_s", "ttff"), ("Energy_J", "energy"), ("time-cost", "time_cost")])
def test_an_objective_may_be_named_as_its_metric_is(film, given, read):
    assert lm.plan_serving(film, "8xA100", objective=given).objective == read


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fleet": None}, "a plan needs a fleet"),
        ({"fleet": "8xL4"}, "no profile for the GPU 'L4': choose from A100, H100"),
        ({"fleet": {"A100": 0}}, "from 1 to 1,000,000 GPUs, not 0"),
        ({"fleet": {"A100": 10**6, "H100": 1}}, "not 1,000,001"),
        ({"fleet": {"A100": 2.5}}, "the number of A100"),
        ({"fleet": 8}, "text such as '64xH100'"),
        ({"objective": "tim"}, "did you mean 'time'"),
        ({"solver": "milp"}, "choose from auto, greedy, naive"),
        ({"pricing": "free"}, "pricing"),
        ({"limits": [30]}, "limits must be a mapping"),
        ({"limits": {"ttf": 30}}, "did you mean 'ttff_s'"),
        ({"limits": {"ttff": 30, "ttff_s": 40}}, "ttff_s twice"),
        ({"limits": {"ttff": 0}}, "must be above zero"),
        ({"limits": {"ttff": "3 days"}}, "the unit of the limit on ttff_s cannot be 'days': choose from ms, s, min, h"),
        ({"limits": {"gpus": 3.5}}, "the limit on gpus must be a whole number"),
        ({"search_variants": "pricing"}, "choose from upscaler, quality"),
    ],
)
def test_a_wrong_argument_is_named(film, options, message):
    with pytest.raises(lm.InputError, match=message):
        lm.plan_serving(film, **{"fleet": "8xA100"} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"axes": "time"}, "two metrics"), ({"axes": ("time", "time_s")}, "time_s twice"), ({"points": 1}, "points")],
)
def test_a_wrong_argument_of_a_frontier_is_named(film, options, message):
    with pytest.raises(lm.InputError, match=message):
        lm.serving_frontier(film, "8xA100", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "cost needs a price_per_hour for H100"),
        ({"objective": "energy"}, "energy_j needs a power_w for stage 'script' on 1xH100"),
        ({"objective": "time", "limits": {"cost_per_hour": 9}}, "cost_per_hour needs a price_per_hour"),
        ({"objective": "time", "limits": {"tbf": 1}}, "tbf_s needs frames"),
    ],
)
def test_a_metric_that_cannot_be_told_is_never_taken_for_zero(film, options, message):
    del film["frames"], film["gpus"]["H100"]["price_per_hour"], film["profiles"][1]["power_w"]
    with pytest.raises(lm.InputError, match=message):
        lm.plan_serving(film, "8xA100+8xH100", **options)
    assert lm.plan_serving(film, "8xA100", objective="energy_cost").value > 0
    assert "cost" not in in_full(lm.plan_serving(film, "8xH100", objective="time"))


@pytest.mark.parametrize("search", [lm.plan_serving, lm.serving_frontier])
@pytest.mark.parametrize(
    ("without", "fleet", "limits", "message"),
    [
        ([], "2xA100", {}, "2xA100 has no room for stage 'upscale': the 3 stages need at least 3 GPUs"),
        ([6], "8xA100", {}, "'upscale' cannot run on 8xA100: its profile has no row for A100, only for H100"),
        ([2], "3xA100", {}, "'video' cannot run on 3xA100: its narrowest replica takes 4 A100"),
        ([0, 6], "8xA100+1xH100", {}, r"the other stages take the GPUs that it runs on \(H100\)"),
        ([], "8xA100", {"cost": 9, "ttff": 1}, "no plan on 8xA100 with ttff_s within 1 s: the least possible is 88 s"),
        ([], "8xA100", {"time": 147.9}, r"within 148 s: the least possible is 148 s \(148.0 against 147.9\)"),
        (
            [],
            "16xA100",
            {"time": 100, "gpus": 4},
            "time_s within 100 s and gpus within 4, though each can be kept alone",
        ),
    ],
)
def test_no_plan_comes_with_the_stage_or_the_limit(film, search, without, fleet, limits, message):
    film["profiles"] = [row for index, row in enumerate(film["profiles"]) if index not in without]
    with pytest.raises(lm.InfeasibleError, match=message):
        search(film, fleet, limits=limits)


def test_a_baseline_that_breaks_a_limit_says_so(film):
    with pytest.raises(lm.InfeasibleError, match=r"the naive plan does not keep gpus within 4: .* Try solver=auto"):
        lm.plan_serving(film, "16xA100", limits={"gpus": 4}, solver="naive")
    assert "The naive plan does not keep gpus within 4." in in_full(
        lm.plan_serving(film, "16xA100", limits={"gpus": 4})
    )
