"""An output replaces an earlier result of its own kind, and nothing else."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import loadmaster as lm
from loadmaster.cli import main

ROOT = Path(__file__).parents[2]
SAVED = ROOT / "tests/saved"
SPEC = {"planner": "batches", "fixed": {"lengths": "lengths.txt"}, "grid": {"capacity": [8, 16]}}
TRAIN = "train gpt2 --cluster 8xA100 --seq-len 1024 --global-batch 64"
SIZE = "size gpt2 --gpus H100=2 --seq-len 1024 --global-batch 64 --tokens 1B --deadline 1d --max-searches 2"
SERVE = "serve examples/workflow/workflow.yaml --fleet 8xA100"
PLACE = "place llama-3.2-1b:Q8_0 --machine examples/machine.yaml"
PACK = "pack lengths.txt --capacity 16"
# Each command with its flag, the ending of its output, and results of its kind that the first release saved.
OUTPUTS = [
    (f"{TRAIN} -o", ".json", ["training-1.json", "improvement-1.json"]),
    (f"{SIZE} -o", ".json", ["cluster_sizing-1.json"]),
    (f"{SERVE} -o", ".json", ["serving-1.json", "serving_frontier-1.json", "serving_capacity-1.json"]),
    (f"{PLACE} -o", ".json", ["placement-1.json", "quantizations-1.json"]),
    ("predict examples/runs.csv -o", ".json", ["predictions-1.json"]),
    ("calibrate examples/logged_runs.csv -o", ".json", ["inputs/calibration-1.json"]),
    (f"{PACK} -o", ".json", ["packing-1.json", "epoch-1.json"]),
    *((f"{PACK} -o", suffix, []) for suffix in (".csv", ".tsv", ".jsonl", ".parquet", ".npy")),
    (f"{PACK} --ranks 2 --oversize split -o", ".csv", []),
    ("detect -o", ".yaml", ["inputs/machine-1-detected.yaml"]),
    ("detect -o", ".json", []),
    ("sweep spec.json -o", ".csv", [f"inputs/{path.name}" for path in SAVED.glob("inputs/sweep-1-*.csv")]),
    ("sweep spec.json -o", ".parquet", ["inputs/sweep-1-training.parquet"]),
    (f"sweep {shlex.quote(str(SAVED / 'inputs/sweep-1-serving.csv'))} -o", ".csv", []),
    (f"{PACK} --report", ".html", []),
    (f"report {shlex.quote(str(SAVED / 'serving-1.json'))} -o", ".html", []),
]
FOREIGN = [
    b"framework,model,gpu,step_s,status\nmegatron,gpt2,A100,1.5,ok\n",
    b'{"text": "hello"}\n',
    b"[" * 5000,
    b"ram: 64GiB\n",
    b"<!doctype html>\n<p>Mine</p>\n",
    b"\x93NUMPY\xff\xfe\x00PAR1",
    (SAVED / "inputs/workflow-1.json").read_bytes(),
    (SAVED / "balance-1.json").read_bytes(),
]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    Path("lengths.txt").write_text("3\n5\n7\n")
    Path("spec.json").write_text(json.dumps(SPEC))
    return lambda line: (main(shlex.split(line)), *capsys.readouterr())


def is_kept(run, line, path):
    before = Path(path).read_bytes(), set(Path().iterdir())
    status, out, err = run(f"{line} {path}")
    return (status, out, "cannot write" in err, (Path(path).read_bytes(), set(Path().iterdir()))) == (
        2,
        "",
        True,
        before,
    )


@pytest.mark.parametrize(("line", "suffix", "released"), OUTPUTS, ids=[f"{line[:5]}{end}" for line, end, _ in OUTPUTS])
def test_only_its_own_kind_is_replaced(run, line, suffix, released):
    path, link = Path(f"out{suffix}"), Path(f"link{suffix}")
    link.symlink_to(path)
    for foreign in FOREIGN:
        path.write_bytes(foreign)
        assert is_kept(run, line, path)
        assert is_kept(run, line, link)
    for earlier in (b"", *((SAVED / name).read_bytes() for name in released)):
        path.write_bytes(earlier)
        assert run(f"{line} {path}")[0] == 0
        assert path.read_bytes() != earlier
    assert (run(f"{line} {link}")[0], link.is_symlink()) == (0, True)


@pytest.mark.parametrize(
    ("line", "name", "edit"),
    [
        ("detect -o", "machine.yaml", lambda text: f"{text}# Measured by hand.\n"),
        ("detect -o", "machine.yaml", lambda text: text.replace("\nsockets: ", "\nsockets:  ")),
        ("detect -o", "machine.yaml", lambda text: text.replace("disk_bytes_per_s:", "disk_bytes_per_s: 2000000000.0")),
        ("detect -o", "machine.json", lambda _: '{\n  "format": "loadmaster.machine/1",\n  "ram": "64GiB"\n}\n'),
        ("sweep spec.json -o", "table.csv", lambda text: text.replace("\n", ",measured\n")),
        (f"{PACK} -o", "rows.csv", lambda text: text.replace("\n", ",label\n")),
        (f"{SERVE} -o", "plans.json", lambda text: 2 * text),
        (f"{PACK} --report", "page.html", lambda text: f"{text}<p>Our conclusions</p>"),
    ],
)
def test_a_result_that_holds_the_users_own_work_is_kept(run, line, name, edit):
    assert run(f"{line} {name}")[0] == 0
    Path(name).write_text(edit(Path(name).read_text("utf-8")), "utf-8")
    assert is_kept(run, line, name)


def test_data_in_a_format_that_pack_writes_is_kept(run):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pq.write_table(pa.table({"sample": [0], "length": [2], "input_ids": [[1, 2]]}), "data.parquet")
    np.save("data.npy", np.arange(5))
    assert is_kept(run, f"{PACK} -o", "data.parquet")
    assert is_kept(run, f"{PACK} -o", "data.npy")
    assert is_kept(run, "sweep spec.json -o", "data.parquet")


def test_a_result_that_the_same_command_reads_is_kept(run):
    run(f"{PACK} -o rows.csv")
    run("sweep spec.json -o table.csv")
    Path("twin.csv").hardlink_to("table.csv")
    Path("again.json").write_text(json.dumps(SPEC | {"fixed": {"lengths": "table.csv", "column": "num_bins"}}))
    assert is_kept(run, "pack rows.csv --capacity 16 -o", "rows.csv")
    assert is_kept(run, "sweep table.csv --minimize num_bins -o", "twin.csv")
    assert is_kept(run, "sweep again.json -o", "table.csv")


def test_sweep_and_report_keep_the_rule_in_python_too(run):
    for name, call in (
        ("a.csv", lambda: lm.sweep(SPEC, output="a.csv")),
        ("a.html", lambda: lm.report(lm.pack([3], 8), "a.html")),
    ):
        Path(name).write_text("mine")
        with pytest.raises(lm.InputError, match="it exists"):
            call()
        assert Path(name).read_text() == "mine"


@pytest.mark.parametrize(
    ("fleets", "status"), [(["8xA100", "1xA100"], 0), (["1xA100", "1xL4"], 1), (["1xL4", "many"], 2)]
)
@pytest.mark.parametrize("flags", ["", "--json", "--minimize cost"])
def test_a_sweep_that_plans_no_point_fails_and_still_saves_its_reasons(run, fleets, status, flags):
    Path("spec.json").write_text(
        json.dumps({"planner": "serving", "fixed": {"workflow": "chat"}, "grid": {"fleet": fleets}})
    )
    got, out, err = run(f"sweep spec.json -o table.csv --report page.html {flags}")
    assert (got, bool(out), "no point has a plan" in err) == (status, True, status > 0)
    assert len(lm.Sweep.load("table.csv")) == 2
