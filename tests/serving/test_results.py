"""Repeating, printing, saving and opening the three results."""

import copy
import functools
import json
import operator
import pickle

import pytest
from printed import in_full

import loadmaster as lm

MAKERS = {
    "serving": lambda film: lm.plan_serving(film, "8xA100", limits={"cost": 5}, search_variants=True),
    "serving_frontier": lambda film: lm.serving_frontier(film, "16xA100", points=2, limits={"cost": 5}),
    "serving_capacity": lambda film: lm.plan_serving(film, "8xA100").scale(5, mix={"quality": {"full": 1, "draft": 1}}),
}


def edited(saved, path, value):
    changed = saved | {path[0]: copy.deepcopy(saved[path[0]])}
    functools.reduce(operator.getitem, path[:-1], changed)[path[-1]] = value
    return changed


@pytest.mark.parametrize("kind", MAKERS)
def test_a_result_repeats_and_comes_back_equal(film, kind, tmp_path):
    result, path = MAKERS[kind](film), tmp_path / "plan.json"
    result.save(path)
    assert json.loads(path.read_text()) == result.to_dict()
    assert result.to_dict()["format"] == f"loadmaster.{kind}/1"
    for other in (MAKERS[kind](film), lm.load_plan(path), pickle.loads(pickle.dumps(result))):
        assert (other, hash(other), str(other)) == (result, hash(result), str(result))
    with pytest.raises(AttributeError):
        result.rules = "streamwise"


@pytest.mark.parametrize("kind", MAKERS)
def test_a_result_prints_with_its_assumptions_and_its_names_escaped(film, kind):
    result = MAKERS[kind](film | {"name": "<b>ours</b>"})
    assert str(result).startswith("<b>ours</b>")
    assert in_full(result).endswith("\n  ".join(result.assumptions))
    assert "&lt;b&gt;ours" in result._repr_html_()
    assert len(repr(result).splitlines()) == 1


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize(
    ("pricing", "words"),
    [
        ("spot", "A100 1.50 (spot). The workflow also has reserved prices."),
        ("reserved", "A100 3.00 (reserved). The workflow also has spot prices."),
    ],
)
def test_a_result_names_its_price_list(film, kind, pricing, words):
    result = MAKERS[kind](film | {"pricing": pricing})
    assert result.pricing == result.to_dict()["pricing"] == pricing
    assert words in in_full(result)
    assert words in lm.report(result)


def test_a_clusters_own_price_is_in_no_list(film):
    own = {"gpu": "A100", "count": 8, "price_per_gpu_hour": 2}
    plan = lm.plan_serving(film, own)
    assert (plan.pricing, "spot" in in_full(plan).replace("spot eviction", "")) == (None, False)
    mixed = lm.plan_serving(film, {"groups": [own, {"gpu": "H100", "count": 8}]})
    assert "A100 2.00, H100 3.00 (spot)." in in_full(mixed)


def test_a_plan_repeats_the_notes_on_the_rows_that_it_uses(film):
    film["profiles"][0]["note"], film["profiles"][1]["note"] = "guessed", "unused"
    notes = [line for line in lm.plan_serving(film, "8xA100").assumptions if line.startswith("Marked")]
    assert notes == ["Marked 'guessed' in the profiles: script on 1xA100."]


def test_a_saved_plan_holds_what_it_takes_to_plan_again(film, rules):
    plan = lm.plan_serving(film, "8xA100+4xH100", rules=rules, objective="energy", limits={"ttff": 50})
    saved = plan.to_dict()
    again = {name: saved[name] for name in ("objective", "solver", "rules")}
    assert saved["metrics"] == plan.metrics.to_dict()
    assert lm.plan_serving(saved["workflow"], plan.fleet, limits=dict(saved["limits"]), **again) == plan
    assert (
        lm.evaluate_serving(saved["workflow"], saved["metrics"]["groups"], fleet=plan.fleet, rules=rules)
        == plan.metrics
    )


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["format"], "loadmaster.serving/2", "is newer"),
        (["metrics", "groups", 0, "replicas"], -1, r"metrics\.groups\[0\]\.replicas must be 0 or from"),
        (["metrics", "cost"], None, "needs its stages and its ttff_s, cost"),
        (["value"], 1, "value must be its ttff_cost"),
        (["lower_bound"], 1e9, "no less than its lower_bound"),
        (["workflow", "stages", 0, "units"], [0], "stage 'script': units"),
    ],
)
def test_a_broken_file_is_named(film, tmp_path, path, value, message):
    (tmp_path / "plan.json").write_text(json.dumps(edited(MAKERS["serving"](film).to_dict(), path, value)))
    with pytest.raises(lm.InputError, match=rf"plan\.json: .*{message}"):
        lm.load_plan(tmp_path / "plan.json")
