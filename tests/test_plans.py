"""Saving, loading and printing plans."""

import json
import pickle
import re
from pathlib import Path

import manual
import pytest

import loadmaster as lm

SAVED = Path(__file__).with_name("saved")


@pytest.fixture(scope="module")
def plan():
    cluster = {"gpu": {"base": "H100", "name": "<b>ours</b>"}, "count": 16, "price_per_gpu_hour": 2}
    pins = {"tp": [1, 2], "layer_counts": [24, 24]}
    return lm.plan_training("qwen3-30b-a3b", cluster, seq_len=4096, global_batch=64, tokens="1T", top=3, **pins)


def test_a_plan_comes_back_equal(plan, tmp_path):
    plan.save(tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text()) == plan.to_dict()
    assert (
        lm.load_plan(tmp_path / "plan.json") == lm.load_plan(plan.to_dict()) == pickle.loads(pickle.dumps(plan)) == plan
    )


def test_a_plan_holds_what_it_takes_to_plan_again(plan):
    saved = plan.to_dict()
    job = {
        name: saved[name] for name in ("model", "cluster", "seq_len", "global_batch", "framework", "tokens", "goodput")
    }
    best = saved["candidates"][0]
    assert lm.estimate_training(layout=lm.Layout(**best["layout"]), **job, **best["settings"]) == plan.best


def trimmed(loaded, saved):
    """Without the fields that have been added since."""
    if isinstance(saved, dict):
        return {name: trimmed(loaded[name], value) for name, value in saved.items()}
    if isinstance(saved, list):
        return [trimmed(*pair) for pair in zip(loaded, saved, strict=True)]
    return loaded


@pytest.mark.parametrize("path", sorted(SAVED.glob("*.json")), ids=lambda path: path.name)
def test_each_format_that_was_ever_written_opens_whole(path):
    saved, loaded = json.loads(path.read_text()), lm.load_plan(path).to_dict()
    assert trimmed(loaded, saved) == saved


def test_every_format_is_in_the_manual_and_has_a_saved_file():
    def formats(pattern, paths):
        return {found for path in paths for found in re.findall(pattern, path.read_text("utf-8", "replace"))}

    listed = formats(r"`(\w+/\d+)`", [manual.ROOT / "docs/formats.md"])
    assert listed == formats(r"loadmaster\.(\w+/\d+)", SAVED.rglob("*.*"))
    with pytest.raises(lm.InputError) as refusal:
        lm.load_plan({"format": "other"})
    assert set(re.findall(r"loadmaster\.(\w+)", str(refusal.value))) < {name.partition("/")[0] for name in listed}


@pytest.mark.parametrize("change", [{"memory": []}, {"layout": {"tp": 2}}, {"step_s": 0}])
def test_an_edited_estimate_is_refused_and_not_left_to_fail_later(plan, change):
    saved = plan.to_dict()
    saved["candidates"][0] |= change
    with pytest.raises(lm.InputError, match=r"candidates\[0\]"):
        lm.load_plan(saved)


def test_a_plan_is_immutable(plan):
    for record, field in ((plan, "seq_len"), (plan.best, "step_s"), (plan.best.layout, "tp")):
        with pytest.raises(AttributeError):
            setattr(record, field, 1)


def test_a_notebook_shows_the_report_with_names_escaped(plan):
    assert "16x<b>ours</b>" in str(plan)
    assert "16x&lt;b&gt;ours&lt;/b&gt;" in plan._repr_html_()
    assert len(repr(plan).splitlines()) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "loadmaster.training/2"}, "'loadmaster.training/2' is newer"),
        ({"format": "loadmaster.cluster/1"}, "is not a plan"),
        ({"format": None}, "it has no format"),
        ({"candidates": []}, "at least one candidate"),
        ({"seq_len": "long"}, "seq_len"),
        ({"seqlen": 1}, "did you mean 'seq_len'"),
        ({"model": 7}, "a mapping"),
    ],
)
def test_a_broken_file_is_named(plan, tmp_path, change, message):
    path = tmp_path / "plan.json"
    path.write_text(json.dumps(plan.to_dict() | change))
    with pytest.raises(lm.InputError, match=rf"plan\.json: .*{message}"):
        lm.load_plan(path)
