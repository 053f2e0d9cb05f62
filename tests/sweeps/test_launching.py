"""A saved table's rows hold what is needed to launch them."""

import html
import json
import shlex
from pathlib import Path

import pytest

import loadmaster as lm
from loadmaster.cli import main

MACHINE = Path(__file__).parents[2] / "examples" / "machine.yaml"


@pytest.fixture
def swept(tmp_path):
    def saved(planner, fixed, grid):
        lm.sweep({"planner": planner, "fixed": fixed, "grid": grid}, output=tmp_path / "rows.csv")
        return lm.Sweep.load(tmp_path / "rows.csv")

    return saved


@pytest.mark.parametrize(
    ("model", "cluster", "more"),
    [
        ("llama-3.1-70b", "64xH100", {}),
        ("llama-3.1-70b", "32xH100", {"seq_len": 8192, "tp": 4}),
        ("qwen3-30b-a3b", "32xH100", {}),
        ("llama-3.1-8b", "8xA100+8xH100", {}),
        ("llama-3.1-8b", "14xH100", {"framework": "torchtitan"}),
        ("llama-3.1-8b", "8xH100", {"framework": "deepspeed"}),
        ("llama-3.1-8b", "16xH100", {"framework": "mindformers"}),
        ("mistral-7b", "16xH100", {"framework": "nanotron"}),
        ("llama-3.1-8b", "1xA100", {"framework": "trl", "lora_rank": 8}),
    ],
)
def test_a_training_row_s_flags_export_its_plan(swept, capsys, model, cluster, more):
    job = {"seq_len": 4096} | more
    (row,) = table = swept("training", job | {"model": model, "global_batch": "56..64"}, {"cluster": [cluster]})
    fixed = dict(entry.split("=") for entry in row["fixed"].split(" | "))
    command = ["train", fixed.pop("model"), "--cluster", row["cluster"], *(f"--{k}={v}" for k, v in fixed.items())]
    command += shlex.split(row["flags"])
    assert main([*command, "--export"]) == 0
    assert capsys.readouterr().out == lm.plan_training(model, cluster, global_batch=row["batch"], **job).export()
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["candidates"][0]["step_s"] == row["step_s"]
    assert row["flags"] in html.unescape(lm.report(table)).partition("<h2>Launch</h2>")[2]


def words(script):
    return shlex.split(script.replace("\\\n", ""), comments=True)


def test_an_inference_row_has_its_engine_s_command(swept):
    job = {"model": "qwen3-32b", "gpu": "H100", "input_tokens": 2000, "output_tokens": 300, "request_rate": 10}
    *rows, without = swept("inference", job, {"engine": ["vllm", "sglang", "trtllm"]})
    for row in rows:
        assert words(row["launch"]) == words(lm.plan_inference(**job, engine=row["engine"]).export())
    assert (without["status"], without["launch"]) == ("ok", None)


def test_a_placement_row_has_its_engine_s_command(swept):
    job = {"checkpoint": "qwen3-30b-a3b:Q4_K_M", "machine": MACHINE}
    for row in swept("placement", job, {"context": [4096, 32768]}):
        assert words(row["launch"]) == words(lm.plan_placement(**job, context=row["context"]).export())


def test_a_serving_row_names_the_variants_that_its_allocation_needs(swept):
    job = {"workflow": "podcast", "search_variants": True, "solver": "greedy"}
    (row,) = swept("serving", job, {"fleet": ["16xH100"]})
    groups, *choices = row["allocation"].split("; ")
    parts = (group.replace(": ", " ").replace("xH100", "").split() for group in groups.split(", "))
    allocation = [(stage, "H100", int(devices), int(replicas)) for stage, replicas, _, devices in parts]
    workflow = lm.Workflow.load("podcast", **dict(choice.split("=") for choice in choices))
    assert len(choices) == 3
    assert lm.evaluate_serving(workflow, allocation).cost == row["cost"]


def test_a_table_from_before_that_column_opens_without_a_warning(swept, tmp_path):
    saved = swept("training", {"model": "gpt2", "seq_len": 1024, "global_batch": 8}, {"cluster": ["1xH100"]})
    values = {name: value for name, value in saved.rows[0].items() if name != "flags"}
    lines = (",".join("" if cell is None else str(cell) for cell in line) for line in (values, values.values()))
    (path := tmp_path / "old.csv").write_text("\n".join(lines))
    assert dict(lm.Sweep.load(path).rows[0]) == values | {"flags": None}
