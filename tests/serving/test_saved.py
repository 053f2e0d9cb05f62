"""Workflows as users typed them for the first release, and as it saved them."""

import json
from pathlib import Path

import pytest

import loadmaster as lm

SAVED = Path(__file__).parents[1] / "saved"


@pytest.fixture(scope="module")
def saved():
    return lm.Workflow.load(SAVED / "inputs/workflow-1.json")


def test_a_saved_workflow_opens_whole(saved):
    assert saved.to_dict() == json.loads((SAVED / "inputs/workflow-1.json").read_text())
    assert saved.changed(duration_s=40) == saved


def test_a_typed_one_and_its_profiles_mean_what_they_did(saved):
    assert lm.Workflow.load(SAVED / "inputs/workflow-1.yaml") == saved


def test_one_that_is_built_on_it_plans():
    workflow = lm.Workflow.load(SAVED / "inputs/workflow-1-derived.yaml", decoder="fused")
    assert [stage.name for stage in workflow.stages] == ["check", "text", "video"]
    assert lm.plan_serving(workflow, "2xA100", objective="time").value == 1 + (3 + 4 * 2) + (2 * 20 + 100 * 0.25)


def test_a_saved_plan_is_still_scored_the_same_and_scales():
    plan = lm.load_plan(SAVED / "serving-1.json")
    assert lm.evaluate_serving(plan.workflow, plan.allocation, fleet=plan.fleet, rules=plan.rules) == plan.metrics
    assert plan.scale(100).rented
