"""`loadmaster place`."""

import json
import os
import shlex
import sys
from pathlib import Path

import manual
import pytest
from processes import posix_only

import loadmaster as lm
from loadmaster.cli import main

PLACE = "place model.gguf --machine machine.yaml"


@pytest.fixture
def run(sparse, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sparse.write_gguf(Path("model.gguf"))
    Path("machine.yaml").write_text("ram: 12GB\ngpus: [RTX 3060, RTX 3070]\n")
    Path("usage.csv").write_text("layer,expert,weight\n0,0,1\n")
    return lambda line: (main(shlex.split(line)), *capsys.readouterr())


def planned(**options):
    return lm.plan_placement("model.gguf", "machine.yaml", **options)


def test_it_prints_the_plan(run):
    assert run(f"{PLACE} --verbose") == (0, f"{planned().details()}\n", "")
    assert run(f"{PLACE} --export") == (0, planned().export(), "")


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--gpus none", {"gpus": []}),
        ("--gpu 0 --gpu 1", {"gpus": [0, 1]}),
        ("--gpu 1 --context 512 --kv-type Q8_0", {"gpus": [1], "context": 512, "kv_type": "q8_0"}),
        ("--engine colibri --policy balanced", {"engine": "colibri", "policy": "balanced"}),
        ("--ram-cap 6GB --vram-cap 4GiB --usage usage.csv", {"ram_cap": 6e9, "vram_cap": 2**32, "usage": "usage.csv"}),
    ],
)
def test_json_is_the_plan_and_warnings_go_to_standard_error(run, flags, options):
    status, out, err = run(f"{PLACE} {flags} --json -o plan.json")
    plan = planned(**options)
    assert (status, json.loads(out), lm.load_plan("plan.json")) == (0, plan.to_dict(), plan)
    assert err.splitlines() == [f"loadmaster: warning: {line}" for line in plan.warnings]


@pytest.mark.parametrize("flags", ["", "--quantization all"])
def test_a_model_s_name_gives_the_table_of_quantizations(run, flags):
    expected = lm.compare_quantizations("qwen3-8b", "machine.yaml", context=100)
    assert run(f"place qwen3-8b --machine machine.yaml --context 100 {flags} --verbose") == (
        0,
        f"{expected.details()}\n",
        "",
    )


def test_an_export_warns_of_a_twin(run, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CPU_MOE", "1")
    assert "LLAMA_ARG_CPU_MOE" in run(f"{PLACE} --export")[2]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        (f"{PLACE} --ram-cap 100MB", 1, "short of RAM"),
        (f"{PLACE} --json --export", 2, "give one"),
        (f"{PLACE} --ram 8GB", 2, "did you mean --ram-cap"),
        (f"{PLACE} -o machine.yaml", 2, "it is an input"),
        (f"{PLACE} -o model-00002-of-00002.gguf", 2, "end its name in .json"),
        (f"{PLACE} -o model.safetensors.index.json", 2, "a checkpoint's files have such names"),
        (f"{PLACE} --quantization all", 2, "a GGUF file has one quantization"),
        ("place qwen3-8b --export", 2, "--quantization Q4_K_M"),
        ("place none.gguf", 2, "none.gguf does not exist"),
    ],
)
def test_a_refusal_is_one_line_and_writes_nothing(run, line, status, message):
    before = sorted(Path().iterdir())
    found, out, err = run(line)
    assert (found, out, len(err.splitlines())) == (status, "", 1)
    assert message in err
    assert sorted(Path().iterdir()) == before


@posix_only
def test_the_manual_s_ways_to_start_the_server(sparse, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    model = sparse.write_gguf(tmp_path / "model.gguf", layers=1)
    scripts = {
        "llama-server": 'echo "$@" >> started',
        "loadmaster": f'{shlex.quote(sys.executable)} -m loadmaster "$@"',
    }
    for name, line in scripts.items():
        Path(name).write_text(f"#!/bin/sh\n{line}\n")
        Path(name).chmod(0o755)
    commands, code = manual.left_to(__file__, "docs/placement.md")
    assert "tokens a second" in manual.shell(commands)
    exec(code, {})
    from_shell, from_python = Path("started").read_text().splitlines()
    assert all(line.startswith(f"-m {model} -c 4096 ") for line in (from_shell, from_python))
    assert from_python.endswith(" --port 8081")
