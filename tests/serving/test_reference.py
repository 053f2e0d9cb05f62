"""StreamWise's own figures, which `rules="streamwise"` must reproduce."""

import json

import pytest

import loadmaster as lm

NAMES = {"cost": "cost_gpus", "cost_servers": "cost"}


@pytest.fixture(scope="module")
def references(shared):
    files = {path.stem: json.loads(path.read_text()) for path in sorted(shared.glob("serving/*.*.json"))}
    assert files
    return {name: file | {"workflow": lm.Workflow.from_dict(file["instance"])} for name, file in files.items()}


def agrees(metrics, expected):
    return {name: getattr(metrics, NAMES.get(name, name)) for name in expected} == pytest.approx(expected, rel=1e-9)


def test_evaluations_agree_with_ours_and_with_the_second_evaluator(references, model):
    for reference in references.values():
        second = model(reference["workflow"], "streamwise")
        for case in reference["evaluations"]:
            metrics = lm.evaluate_serving(reference["workflow"], case["allocation"], rules="streamwise")
            assert agrees(metrics, case["expected"])
            second.check(metrics)


def test_naive_plans_are_the_same(references):
    for reference in references.values():
        for case in reference["naive"]:
            plan = lm.plan_serving(
                reference["workflow"], case["fleet"], objective="time", solver="naive", rules="streamwise"
            )
            ours = {(group.stage, group.gpu, group.devices): group.replicas for group in plan.allocation}
            assert ours == {(one["stage"], one["gpu"], one["devices"]): one["replicas"] for one in case["allocation"]}
            assert agrees(plan.metrics, case["expected"])


def test_small_fleets_reach_the_best_known(references):
    reference = references["podcast.streamwise"]
    cases = [case for case in reference["plans"] if sum(case["fleet"].values()) <= 24]
    assert cases
    for case in cases:
        plan = lm.plan_serving(reference["workflow"], case["fleet"], objective=case["objective"], rules="streamwise")
        assert plan.value <= case["best_known"]["value"] * (1 + 1e-9)


def test_many_requests_take_the_same_gpus(references, shared):
    expected = json.loads((shared / "serving" / "multirequest.json").read_text())
    reference = references[expected["instance"]]
    (case,) = [
        one for one in reference["plans"] if (one["fleet"], one["objective"]) == (expected["fleet"], "ttff_cost")
    ]
    groups = case["solvers"]["greedy"]["allocation"]
    for index, rate in enumerate(expected["qpm"]):
        capacity = lm.scale_serving(reference["workflow"], groups, rate, rules="streamwise", utilization=1)
        assert {(need.stage, need.gpu): (need.base_gpus, need.gpus, need.time_s) for need in capacity.stages} == {
            (row["stage"], row["gpu"]): (row["base_gpus"], row["gpus"][index], pytest.approx(row["time_s"], rel=1e-9))
            for row in expected["rows"]
        }
        assert capacity.cost_per_hour == pytest.approx(expected["cost_per_hour"][index], rel=1e-9)
