"""What every page promises, and that each shows its own plan's figures."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from printed import in_full

import loadmaster as lm
from loadmaster.units import format_bytes, format_duration

SAVED = sorted(Path(__file__).parents[1].glob("saved/*.json"))
MODEST = 150_000


def check(page):
    assert not page.open
    assert len(page.html) < MODEST
    assert not {"script", "img", "iframe", "a"} & {name for name, _ in page.tags}
    assert not re.search(r"url\(|@import|https?:|\bnan\b|\binf\b|>None<", page.html)
    assert re.search(r"How sure this is</h2>\s*<ul><li>", page.html)
    assert re.search(r"Assumptions</h2>\s*<ul><li>", page.html)


def test_every_kind_has_a_whole_page_that_needs_nothing_else(results, read):
    public = (getattr(lm, name) for name in lm.__all__)
    kinds = {kind for kind in public if isinstance(kind, type) and hasattr(kind, "save")}
    assert {type(result) for result in results.values()} == kinds - {
        lm.Checkpoint,
        lm.Cluster,
        lm.Machine,
        lm.Model,
        lm.Workflow,
    }
    for result in results.values():
        page = read(result)
        check(page)
        assert set(getattr(result, "assumptions", ())) <= set(page.texts)


def test_all_that_can_be_loaded_has_a_page(read):
    with pytest.raises(lm.InputError) as refusal:
        lm.load_plan({"format": "other"})
    known = set(re.findall(r"loadmaster\.\w+", str(refusal.value)))
    assert {lm.load_plan(path).to_dict()["format"].partition("/")[0] for path in SAVED} == known
    for path in SAVED:
        check(read(path))


def test_a_saved_plan_gives_the_same_bytes(results, tmp_path):
    for name, result in results.items():
        if hasattr(result, "save"):
            result.save(path := tmp_path / f"{name}.{'csv' if 'sweep' in name else 'json'}")
            assert lm.report(path) == lm.report(result), name


def test_another_process_gives_the_same_bytes(monkeypatch):
    code = "import sys, loadmaster as lm; sys.stdout.buffer.write(''.join(map(lm.report, sys.argv[1:])).encode())"
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    other = subprocess.run([sys.executable, "-c", code, *SAVED], capture_output=True, check=True)
    assert other.stdout.decode() == "".join(map(lm.report, SAVED))


def test_only_a_page_loads_the_templates():
    code = (
        "import sys, loadmaster as lm; [str(lm.load_plan(x)) for x in sys.argv[1:]]; sys.exit('jinja2' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, *SAVED], check=False).returncode == 0


@pytest.mark.parametrize("name", ["named-stages", "named-sweep"])
def test_names_stay_text(results, examples, read, name):
    page = read(results[name])
    assert set(examples.NAMES) <= set(page.texts)
    assert "<script" not in page.html


def test_a_name_can_neither_end_an_attribute_nor_steer_a_terminal(examples, read):
    name = '"><b>&\x1b[2J\x00'
    sweep = examples.sweep_of("training", [name], [((name * 4,), {"days": 1, "cost": 1}), (("x",), name)])
    page, masked = read(sweep), '"><b>&?[2J?'
    assert masked in page.texts
    assert masked in [attributes.get("data-label") for _, attributes in page.tags]
    assert "b" not in dict(page.tags)
    assert f"1  {masked}" in in_full(sweep)
    assert not {"\x1b", "\x00"} & {*page.html, *str(sweep), *sweep.details()}


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("packing", "The packing is"),
        ("training", "With its layers split"),
        ("quantizations", "Q4_K_M is"),
        ("calibration", "A step of"),
    ],
)
def test_a_printed_verdict_stands_once_on_the_page_before_the_evidence(results, read, name, start):
    verdict = next(line for line in map(str.strip, in_full(results[name]).splitlines()) if line.startswith(start))
    page = read(results[name])
    assert page.texts.count(verdict) == 1
    assert page.html.index(start) < page.html.index("<section>")


def test_training_shows_each_layout_stage_and_pass(results, read):
    plan = results["training"]
    page = read(plan)
    for each in (*plan.candidates, plan.baseline):
        assert f"\n{each.layout.dp}\n{each.layout.tp}\n{each.layout.pp}\n" in page.text
        assert f"\n{each.step_s:.2f}\n{each.tokens_per_s:,.0f}\n" in page.text
    assert f"takes {format_duration(plan.best.step_s)} a step" in page.text
    weights = [each["style"] for each in page.of_class("fill0") if each.get("title") == "weights"]
    for stage, style in zip(plan.best.memory, weights, strict=True):
        assert f"{format_bytes(stage.total_bytes)} of {format_bytes(plan.best.capacity_bytes)}" in page.texts
        assert float(style[6:-1]) == pytest.approx(100 * stage.weights_bytes / plan.best.capacity_bytes, abs=0.01)
    assert page.of_class("forward")[-1]["d"].count("M") == plan.best.micro_batches * plan.best.layout.pp


def test_each_stage_is_held_against_its_own_gpu(read):
    plan = lm.plan_training(
        "llama-3.2-1b", "8xH200+8xA100", seq_len=1024, global_batch=64, stage_gpus=["H200", "A100"], top=1
    )
    page = read(plan)
    for stage, group in zip(plan.best.memory, plan.cluster.groups, strict=True):
        assert f"{format_bytes(stage.total_bytes)} of {format_bytes(group.gpu.memory_bytes)}" in page.texts


def test_a_long_pipeline_keeps_its_fullest_stage(results, read):
    plan = results["long-pipeline"]
    memory = list(plan.best.memory)
    memory[77] = replace(memory[77], total_bytes=plan.best.capacity_bytes - 1)
    page = read(replace(plan, candidates=(replace(plan.best, memory=tuple(memory)),)))
    assert {"Stage 77", "16 of 512 stages are shown."} <= set(page.texts)


def test_a_timeline_that_is_too_long_is_explained(examples, read):
    page = read(examples.training("gpt2", "8xH100", seq_len=128, global_batch=2**19 * 2 - 8, pp=8, micro_batch=1))
    assert "It cannot be drawn: a timeline has at most" in page.text


def test_a_timeline_that_differs_from_the_saved_estimate_says_so(results, read):
    plan = results["training"]
    older = replace(plan, candidates=(replace(plan.best, step_s=plan.best.step_s * 1.1),))
    assert ["not the plan's time" in read(each).text for each in (plan, older)] == [False, True]


def test_rows_are_counted_by_how_full_they_are(read):
    texts = read(lm.pack([100, 60, 40, 99, 70], 100)).texts
    bands = {label: texts[texts.index(label) + 1] for label in ("Full", "99% to under 100%", "50% to under 75%")}
    assert list(bands.values()) == ["2 rows, 50.0%", "1 row, 25.0%", "1 row, 25.0%"]


def test_thousands_of_servers_are_all_accounted_for(results, read):
    capacity = results["capacity"]
    assert sum(held.servers for held in capacity.usage) > 1000
    ranges = re.findall(r"servers? (\d+)-?(\d*)\n", read(capacity).text.partition("The replicas on each")[0])
    assert sum(int(last or first) - int(first) + 1 for first, last in ranges) == sum(x.servers for x in capacity.usage)


@pytest.mark.filterwarnings("ignore::loadmaster.LoadmasterWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: lm.pack([], 8),
        lambda: lm.pack([1], 1),
        lambda: lm.pack([9], 8, oversize="drop"),
        lambda: lm.pack([9, 2], 8, oversize="alone", multiple=2, max_samples=3),
        lambda: lm.pack(np.arange(1, 10**6), 10**6),
        lambda: lm.PackedBatchSampler([3], 8, num_replicas=4, rank=0).plan,
        lambda: lm.balance([], 2),
        lambda: lm.balance([0, 0], 2),
        lambda: lm.balance([1e-30, 1e30, 3], 3, speeds=[1, 2, 3]),
        lambda: lm.balance(np.arange(100_000), 50_000),
        lambda: lm.micro_batches([], 8),
        lambda: lm.micro_batches([3], 8, min_count=4),
        lambda: lm.BatchPlanner(ranks=2, seq_len=8, objective="balance").plan([4, 4]),
        lambda: lm.BatchPlanner(ranks=2, seq_len=8).plan([4, 4, 3], reference=[[0, 2], [1]]),
        lambda: lm.plan_training("gpt2", "1xA100", seq_len=128, global_batch=1),
        lambda: lm.plan_serving("podcast", {"A100": 16}, solver="naive", rules="streamwise").scale(1),
        lambda: lm.plan_serving("chat", {"A100": 16}, solver="naive", rules="streamwise"),
        lambda: lm.compare_quantizations("llama-3.1-70b", {"os": "linux", "ram": "2GB", "cores": 2}),
    ],
)
def test_extreme_results_have_pages(read, make):
    check(read(make()))


@pytest.mark.parametrize("values", [[0], [5, 5], [1, 1 + 1e-15], [-3, 40], [1e-9, 1e12], [1000, 1001], [3, 40]])
def test_an_axis_holds_its_values_and_tells_its_ticks_apart(examples, read, values):
    table = examples.sweep_of("training", ["count"], [((at,), {"cost": 9 - at}) for at in range(len(values))])
    # No table that is loaded has a figure below zero, so the days go in afterwards.
    cells = [[*{**row, "days": days}.values()] for row, days in zip(table, values, strict=True)]
    page = read(replace(table, rows=type(table.rows)(table.columns, cells)))
    places = [float(attributes["x"][:-1]) for tag, attributes in page.tags if tag == "svg" and "x" in attributes]
    assert places
    assert all(0 < place < 100 for place in places) or places == values == [0]
    ticks = re.findall(r">([^<]+)</span>", re.search(r'class="x-ticks">(.*?)</div>', page.html)[1])
    assert 2 <= len(set(ticks)) == len(ticks) <= 6
