"""Plans and frontiers against every allocation of a small fleet, and on the built-in workflows."""

import itertools
import math
import random

import pytest
from printed import in_full

import loadmaster as lm

FACTORS = {"time": "time_s", "ttff": "ttff_s", "cost": "cost", "energy": "energy_j"}
OBJECTIVES = (*FACTORS, "ttff_cost", "time_cost", "energy_cost", "time_energy")
METRICS = (*FACTORS.values(), "first_chunk_s", "tbf_s", "cost_gpus", "cost_per_hour", "gpus")
SOLVERS = ("auto", "greedy", "naive")
HAIR = 1 + 1e-9


def value(metrics, objective):
    return math.prod(getattr(metrics, FACTORS[word]) for word in objective.split("_"))


def small_case(model, rules, seed):
    """A random workflow with room on a small fleet, and every plan."""
    draw = random.Random(seed)
    while True:
        ours = model.random(draw.random(), rules, awkward=seed % 2)
        fleet = {"a": draw.randint(3, 11), "b": draw.randint(0, 6)}
        if len(plans := ours.every_plan(fleet, at_most=500) or []) >= 20:
            return ours, fleet, plans, draw


@pytest.mark.parametrize("seed", range(16))
def test_plans_and_bounds_agree_with_brute_force(model, rules, seed):
    ours, fleet, plans, draw = small_case(model, rules, seed)
    for objective in OBJECTIVES:
        # Limits that a plan meets exactly are the hardest to keep.
        witness = draw.choice(plans)
        limits = {name: getattr(witness, name) or 1 for name in draw.sample(METRICS, draw.randint(0, 2))}
        within = [plan for plan in plans if all(getattr(plan, name) <= most for name, most in limits.items())]
        plan = lm.plan_serving(ours.workflow, fleet, objective=objective, limits=limits, rules=rules)
        ours.check(plan.metrics, fleet)
        assert all(getattr(plan.metrics, name) <= most for name, most in limits.items())
        assert plan.value == pytest.approx(min(value(one, objective) for one in within), rel=1e-9)
        assert plan.lower_bound <= plan.value == value(plan.metrics, objective)
        # Gaps in servers are all that the proof leaves out.
        assert plan.optimal or (rules == "deployable" and seed % 2)


@pytest.mark.parametrize("solver", SOLVERS[1:])
def test_the_baselines_fit_and_carry_true_bounds(model, rules, solver):
    for seed, objective in enumerate(OBJECTIVES * 2, start=100):
        ours, fleet, plans, _ = small_case(model, rules, seed)
        plan = lm.plan_serving(ours.workflow, fleet, objective=objective, rules=rules, solver=solver)
        ours.check(plan.metrics, fleet)
        ours.check(plan.baseline, fleet)
        assert 0 < plan.lower_bound / HAIR <= min(value(one, objective) for one in plans) <= plan.value * HAIR
        assert plan.gap == pytest.approx(1 - plan.lower_bound / plan.value)


def test_a_limit_just_under_the_best_is_refused_with_the_best(model, rules):
    for seed, name in enumerate(("time_s", "first_chunk_s", "ttff_s", "energy_j", "cost", "cost_gpus"), start=200):
        ours, fleet, plans, _ = small_case(model, rules, seed)
        least = min(getattr(plan, name) for plan in plans)
        with pytest.raises(lm.InfeasibleError, match=f"with {name} within") as refusal:
            lm.plan_serving(ours.workflow, fleet, limits={name: least * 0.999}, rules=rules)
        assert getattr(refusal.value.nearest, name) == pytest.approx(least)


def test_a_fleet_is_refused_only_if_it_holds_no_plan(model, rules):
    verdicts = []
    for seed in range(60):
        ours, fleet = model.random(seed, rules, awkward=True), {"a": 1 + seed % 7, "b": seed % 4}
        try:
            verdicts.append(bool(lm.plan_serving(ours.workflow, fleet, rules=rules, solver="naive")))
        except lm.InfeasibleError:
            verdicts.append(False)
        assert verdicts[-1] == bool(ours.every_plan(fleet))
    assert 10 < sum(verdicts) < 50


@pytest.mark.parametrize("seed", range(300, 308))
def test_frontiers_agree_with_brute_force(model, rules, seed):
    ours, fleet, plans, draw = small_case(model, rules, seed)
    x, y = [("ttff_s", "cost"), ("time_s", "energy_j"), draw.sample(METRICS, 2)][seed % 3]
    frontier = lm.serving_frontier(ours.workflow, fleet, axes=(x, y), points=8, rules=rules)
    figures = [(getattr(point.metrics, x), getattr(point.metrics, y)) for point in frontier.points]
    assert all(a[0] < b[0] and a[1] > b[1] for a, b in itertools.pairwise(figures))
    assert figures[0][0] == pytest.approx(min(getattr(plan, x) for plan in plans))
    assert figures[-1][1] == pytest.approx(min(getattr(plan, y) for plan in plans))
    for point, (at, found) in zip(frontier.points, figures, strict=True):
        ours.check(point.metrics, fleet)
        least = min(getattr(plan, y) for plan in plans if getattr(plan, x) <= at)
        assert point.lower_bound / HAIR <= least == pytest.approx(found)


def test_a_frontier_needs_no_fleet_and_keeps_its_limits(film):
    frontier = lm.serving_frontier(film, points=4, limits={"gpus": 16})
    assert frontier.fleet == {"A100": 4096, "H100": 4096}
    assert len(frontier.points) > 1
    for point in frontier.points:
        assert lm.evaluate_serving(film, point.allocation, fleet=point.metrics.rented).gpus <= 16


@pytest.mark.parametrize(("name", "objective"), list(zip(lm.Workflow.builtin_names(), itertools.cycle(OBJECTIVES))))
def test_every_built_in_plans_and_auto_is_never_worse(name, objective):
    plans = [lm.plan_serving(name, "12xA100+4xH100", objective=objective, solver=solver) for solver in SOLVERS]
    assert max(plan.lower_bound for plan in plans) <= plans[0].value == min(plan.value for plan in plans)
    for plan in plans:
        assert plan.baseline == plans[2].metrics
        assert lm.evaluate_serving(name, plan.allocation, fleet=plan.fleet) == plan.metrics


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("name", "fleet"),
    [
        ("podcast", {"A100": 8, "H100": 8, "H200": 8}),
        ("podcast", {"A100": 13}),
        ("podcast", {"A100": 7}),
        ("podcast", {"A100": 3, "H100": 5}),
        ("podcast", {"A100": 8, "H100": 8, "H200": 0}),
        ("podcast", {"A100": 0, "GB200": 8}),
        ("editing", {"A100": 8, "H100": 8}),
        ("short", {"A100": 8, "H100": 8}),
    ],
)
def test_fleets_on_which_streamwise_crashes(name, fleet, solver):
    plan = lm.plan_serving(name, fleet, objective="time", solver=solver, rules="streamwise")
    assert lm.evaluate_serving(name, plan.allocation, fleet=fleet, rules="streamwise").time_s == plan.value


def test_greedy_strands_no_gpus_of_a_large_fleet():
    assert lm.plan_serving("podcast", "2048xH100", objective="time", solver="greedy").metrics.gpus > 2000


def test_a_search_keeps_max_replicas(film):
    film["stages"][2]["max_replicas"] = 2
    for solver in SOLVERS:
        plan = lm.plan_serving(film, "32xA100", objective="time", solver=solver)
        assert max(group.replicas for group in plan.allocation if group.stage == "video") == 2


def test_the_soonest_first_frame_rents_no_more_than_it_needs(film):
    plan = lm.plan_serving(film, "64xH100", objective="ttff")
    assert plan.metrics.cost == lm.plan_serving(film, "64xH100", objective="cost", limits={"ttff": plan.value}).value


def test_more_effort_finds_the_same_proved_plan(film):
    usual, thorough = (lm.plan_serving(film, "16xA100+8xH100", effort=effort) for effort in ("default", "thorough"))
    assert (usual.optimal, usual.gap, usual.value) == (True, 0, thorough.value)


@pytest.mark.parametrize(
    ("searched", "names"), [(True, ["upscaler"]), ("Quality", ["quality"]), (["upscaler", "quality"],) * 2]
)
def test_searching_variants_equals_planning_each(film, searched, names):
    workflow = lm.Workflow.load(film)
    plan = lm.plan_serving(workflow, "16xA100", search_variants=searched)
    each = [lm.plan_serving(workflow.changed(**dict(one.choices)), "16xA100") for one in plan.variants]
    assert len(each) == 2 ** len(names)
    assert [one.value for one in plan.variants] == sorted(one.value for one in each)
    assert (plan.workflow.settings, plan.metrics, plan.optimal) == (each[0].workflow.settings, each[0].metrics, True)


def test_the_best_variant_of_a_large_fleet_gets_the_whole_search():
    plan = lm.plan_serving("podcast", "64xA100+32xH100", search_variants=["upscaler"])
    assert plan.metrics == lm.plan_serving(plan.workflow, "64xA100+32xH100").metrics


def test_a_variant_with_fewer_stages_can_be_the_only_one_that_fits(film):
    plan = lm.plan_serving(film, "2xA100", search_variants=True)
    assert [(one.choices, one.value) for one in plan.variants] == [
        ((("upscaler", "off"),), plan.value),
        ((("upscaler", "on"),), None),
    ]
    assert "no plan" in in_full(plan)
    assert {point.choices for point in lm.serving_frontier(film, "2xA100", search_variants=True).points} == {
        (("upscaler", "off"),)
    }


def test_a_variant_may_bring_a_type_of_gpu_of_its_own(film):
    film["profiles"][6:] = [{"stage": "upscale", "gpu": "L4", "devices": 1, "latency_s": 0.01}]
    workflow = lm.Workflow.load(film, upscaler="off")
    plan = lm.plan_serving(workflow, "16xA100+2xL4", objective="time", search_variants=True)
    assert [group.gpu for group in plan.allocation if group.stage == "upscale"] == ["L4"]
