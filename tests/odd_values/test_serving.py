"""Odd values in every argument of the serving planner, and anywhere in a workflow or a saved result."""

import json
import re
from pathlib import Path

import pytest
from odd_calls import check_arguments, check_document

import loadmaster as lm

ROWS = [("text", "A100", 1, 2), ("video", "A100", 1, 10), ("video", "H100", 2, 4), ("decode", "A100", 1, 0.25)]
FILM = {
    "format": "loadmaster.workflow/1",
    "name": "film",
    "profiles": [
        dict(zip(("stage", "gpu", "devices", "latency_s"), row, strict=True), power_w=300, note="guessed")
        for row in ROWS
    ],
    "parameters": {"clips": "ceil(duration_s / 5)", "duration_s": 10, "steps": 2},
    "playback_s": "duration_s",
    "frames": "duration_s * 10",
    "first_chunk_frames": 2,
    "overlap": False,
    "pricing": "spot",
    "gpus": {"A100": {"price_per_hour": {"spot": 1, "reserved": 3}, "idle_w": 60}, "H100": {"price_per_hour": 4}},
    "stages": [
        {"name": "text", "units": 4, "split": False},
        {"name": "speech", "time_s": "duration_s / 10", "first_s": 1, "price": 0.02},
        {"name": "video", "units": "clips", "unit_s": "latency_s * steps", "first_s": "unit_s / 4", "max_replicas": 2},
        {"name": "decode", "weight_s": 1, "naive": {"weight": 3, "grow": "devices", "replica_cap": None}},
    ],
    "variants": {
        "decoder": {"searchable": True, "choices": {"separate": None, "fused": {"fuse": {"decode": "video"}}}},
        "sound": {"default": "on", "choices": {"on": {}, "off": {"drop": ["speech"]}}},
        "quality": {"choices": {"full": {}, "draft": {"set": {"steps": 1}, "multiply": {"video": "1/2"}}}},
    },
}
DERIVED = {
    "base": "film.json",
    "drop": ["speech"],
    "parameters": {"duration_s": 60},
    "profiles": [FILM["profiles"][0]],
    "gpus": {"A100": {"server_size": 2}},
    "stages": [{"name": "check", "time_s": 1, "before": "text"}, {"name": "video", "naive": {"start": 2}}],
    "variants": {"quality": {"default": "draft"}},
}
WORKFLOW = lm.Workflow.from_dict(FILM)
GROUPS = [("text", "A100", 1, 1), ("video", "A100", 1, 2), ("decode", "A100", 1, 1)]
MIX = {"quality": {"full": 1, "draft": 1}}
SEARCH = ("limits", "rules", "pricing", "search_variants", "effort")


@pytest.fixture(autouse=True)
def _apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def results():
    plan = lm.plan_serving(WORKFLOW, "4xA100", limits={"cost": 5}, search_variants=True)
    return plan, lm.serving_frontier(WORKFLOW, "4xA100", points=2, limits={"cost": 5}), plan.scale(5, mix=MIX)


@pytest.mark.parametrize(
    ("call", "needed", "optional"),
    [
        (lm.plan_serving, {"fleet": "3xA100"}, ("objective", "solver", *SEARCH)),
        (lm.serving_frontier, {"fleet": "3xA100", "points": 2, "limits": {"gpus": 3}}, ("axes", *SEARCH[1:])),
        (lm.evaluate_serving, {"allocation": GROUPS}, ("rules", "fleet", "stages", "pricing")),
        (
            lm.evaluate_serving_many,
            {"groups": [group[:3] for group in GROUPS], "replicas": [[1, 1, 1]]},
            ("rules", "pricing"),
        ),
        (
            lm.scale_serving,
            {"allocation": GROUPS, "requests_per_minute": 1},
            ("utilization", "mix", "rules", "pricing"),
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_functions(call, needed, optional):
    check_arguments(call, {"workflow": WORKFLOW, **needed}, optional)


def test_values_inside_arguments():
    def plan(count=3, gpu="A100", metric="time", most=1e6, variant="sound"):
        fleet, limits = ({key: value} if key.__hash__ else key for key, value in ((gpu, count), (metric, most)))
        return lm.plan_serving(WORKFLOW, fleet, limits=limits, search_variants=[variant], solver="naive")

    def scale(stage="video", gpu="A100", devices=1, replicas=2, variant="quality", choice="full", share=1):
        mix = {variant: {choice: share}} if variant.__hash__ and choice.__hash__ else None
        return lm.scale_serving(WORKFLOW, [(stage, gpu, devices, replicas), *GROUPS[::2]], 1, mix=mix)

    check_arguments(plan, {}, ("count", "gpu", "metric", "most", "variant"))
    check_arguments(scale, {}, ("stage", "gpu", "devices", "replicas", "variant", "choice", "share"))
    check_arguments(lambda axis: lm.serving_frontier(WORKFLOW, "3xA100", axes=[axis, "cost"]), {"axis": "time"})
    check_arguments(lambda n: lm.evaluate_serving_many(WORKFLOW, [g[:3] for g in GROUPS], [[1, n, 1]]), {"n": 1})


def test_methods():
    settings = ("duration_s", "quality", "pricing")
    check_arguments(lambda source, **changes: lm.Workflow.load(source, **changes), {"source": WORKFLOW}, settings)
    check_arguments(lambda mapping: lm.Workflow.from_dict(mapping), {"mapping": FILM})
    check_arguments(WORKFLOW.changed, {}, (*settings, "unknown"))
    check_arguments(results()[0].scale, {"requests_per_minute": 1}, ("utilization", "mix"))
    for result in results():
        check_arguments(result.save, {"path": "plan.json"})


@pytest.mark.parametrize("document", [FILM, DERIVED, WORKFLOW.to_dict()], ids=["typed", "derived", "saved"])
def test_a_workflow_that_is_read_can_be_saved_and_changed(document):
    def read(mapping):
        workflow = lm.Workflow.from_dict(mapping)
        assert lm.Workflow.from_dict(json.loads(json.dumps(workflow.to_dict(), allow_nan=False))) == workflow
        return str(workflow), workflow.changed(decoder="fused", quality="draft")

    Path("film.json").write_text(json.dumps(FILM))
    check_document(read, document, cases=400)


@pytest.mark.parametrize("index", range(3), ids=["plan", "frontier", "capacity"])
def test_a_saved_result_that_opens_prints_and_has_a_page(index):
    saved = results()[index].to_dict()
    workflow = saved.pop("workflow") | {"description": None}

    def read(mapping):
        result = lm.load_plan(mapping | {"workflow": workflow})
        assert not re.search(r"\d (nan|inf)\b|\binf\b", f"{result} {result!r}")
        return lm.report(result), isinstance(result, lm.ServingPlan) and result.scale(1)

    check_document(read, saved, cases=400)
