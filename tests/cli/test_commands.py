"""The command line, from arguments to output and exit status."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import loadmaster as lm
from loadmaster.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"
TRAIN = "train llama-3.1-70b --cluster 64xH100 --seq-len 8192 --global-batch 128"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(shlex.split(line)), *capsys.readouterr())


def test_the_main_job_runs_as_a_module():
    done = subprocess.run(
        [sys.executable, "-m", "loadmaster", *TRAIN.split()], capture_output=True, text=True, check=True
    )
    plan = lm.plan_training("llama-3.1-70b", "64xH100", seq_len=8192, global_batch=128)
    assert done.stdout.splitlines()[:15] == str(plan).splitlines()[:15]  # The next command takes some rows' room.
    assert done.stderr == ""


def test_flags_mirror_the_arguments(run):
    flags = "--tp 4,8 --layer-counts 9,11,11,10/10,10,10,9 --sequence-parallel yes --precision fp8 --overlap no"
    status, out, err = run(f"{TRAIN} {flags} --tokens 15T --price-per-gpu-hour 2.5 --top 3 --json -o plan.json")
    options = {"tp": [4, 8], "layer_counts": [[9, 11, 11, 10], [10, 10, 10, 9]], "sequence_parallel": True}
    options |= {"precision": "fp8", "overlap": False, "tokens": 15e12, "price_per_gpu_hour": 2.5, "top": 3}
    plan = lm.plan_training("llama-3.1-70b", "64xH100", seq_len=8192, global_batch=128, **options)
    assert (status, json.loads(out), err) == (0, plan.to_dict(), "")
    assert lm.load_plan("plan.json") == plan


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        (f"{TRAIN} --cluster 0xH100", 2, "the number of GPUs must be at least 1"),
        (f"{TRAIN} --cluster 64xH10O", 2, "H10O"),
        (f"{TRAIN} --cluster 97xH100", 2, "must divide the global batch"),
        (f"{TRAIN} --seq-len 8k", 2, "8000 or 8192"),
        (f"{TRAIN} --global-batch -1", 2, "--global-batch must be at least 1"),
        (f"{TRAIN} --tp 4,", 2, "--tp must be a whole number"),
        (f"{TRAIN} --layer-counts 10,10", 2, "--layer-counts places 20 layers"),
        (f"{TRAIN} --layer-counts 40,40 --pp 4", 2, "for --pp 2 and --vpp 1, which the given --pp excludes"),
        (TRAIN.replace("llama-3.1-70b", "gpt2"), 2, "too few for --seq-len 8192"),
        (f"{TRAIN} --grad-precision fp4", 2, "--grad-precision cannot be 'fp4'"),
        ("serve podcast --fleet 8xH100 --requests-per-minute 0", 2, "--requests-per-minute must be at least"),
        ("place gpt2:Q8_0 --ram-cap 48", 2, "--ram-cap must be a size"),
        ("place gpt2:Q8_0 --gpus first", 2, "--gpus chooses among the machine's GPUs"),
        (f"{TRAIN} --script-var TP=2", 2, "--script-var goes with --from"),
        (f"{TRAIN} --microbatch 2", 2, "did you mean --micro-batch?"),
        (f"{TRAIN} --batch-size 2", 2, "did you mean --global-batch?"),
        (f"{TRAIN} --export -o run.sh", 2, "write --export > run.sh"),
        (f"{TRAIN} -o run.sh", 2, "write --export > run.sh"),
        (f"{TRAIN} -o plan.html", 2, "write --report plan.html"),
        ("predict runs.csv -o predicted.csv", 2, "end its name in .json"),
        (f"{TRAIN} --seq_len 1M", 2, "1000000 or 1048576"),
        (f"{TRAIN} -o missing/plan.json", 2, "its folder does not exist"),
        (TRAIN.replace("llama-3.1-70b", "broken.json"), 2, "hidden_size"),
        ("train llama-3.1-70b --cluster 64xH100", 2, "required: --seq-len, --global-batch"),
        ("predict missing.csv", 2, "missing.csv"),
        (TRAIN.replace("--cluster", "--clustr"), 2, "did you mean --cluster?"),
        ("pack lengths.csv --Capacity 8", 2, "did you mean --capacity?"),
        ("pack lengths.csv --seq_len 8", 2, "did you mean --capacity?"),
        ("pak lengths.csv", 2, "unknown command 'pak': did you mean 'pack'?"),
        (f"{TRAIN} --cluster 8xH100 --json", 1, "the fewest GPUs that would do are"),
    ],
)
def test_a_failure_is_one_line_and_a_status(run, line, status, message):
    Path("broken.json").write_text('{"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 4}')
    got, out, err = run(line)
    assert (got, out, len(err.splitlines())) == (status, "", 1)
    assert message in err


@pytest.mark.parametrize(("line", "shown"), [("", "commands:"), ("help", "commands:"), ("help pack", "--capacity")])
def test_a_newcomer_gets_help(line, shown, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(line.split())
    assert shown in capsys.readouterr().out


def test_a_warning_stays_out_of_the_json(run):
    config = {"model_type": "novel", "hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8}
    Path("config.json").write_text(json.dumps(config | {"intermediate_size": 2048, "vocab_size": 32000}))
    status, out, err = run("train . --cluster 8xH100 --seq-len 1024 --global-batch 64 --json")
    assert (status, json.loads(out)["model"]["family"]) == (0, "novel")
    assert err.startswith("loadmaster: warning: ")


def test_predict_prints_a_row_for_each_run(run):
    predictions = lm.predict_runs(EXAMPLES / "runs.csv")
    path = shlex.quote(str(EXAMPLES / "runs.csv"))
    assert json.loads(run(f"predict {path} --json")[1]) == predictions.to_dict()
    assert len(run(f"predict {path}")[1].split("\n\n")[2].splitlines()) == 1 + len(predictions.runs)


def test_flags_are_named_only_while_a_command_runs(capsys):
    assert main(shlex.split("train gpt2 --cluster 1xH100 --seq-len 0 --global-batch 1")) == 2
    assert "--seq-len must be" in capsys.readouterr().err
    with pytest.raises(lm.InputError, match=r"^seq_len must be"):
        lm.plan_training("gpt2", "1xH100", seq_len=0, global_batch=1)


@pytest.mark.parametrize(
    ("kind", "load"),
    [("models", lm.Model.load), ("GPUs", lambda name: lm.Cluster.load(f"1x{name}")), ("workflows", lm.Workflow.load)],
)
def test_every_listed_name_loads(run, kind, load):
    status, printed, _ = run(f"list {kind}")
    names = [row["name"] for row in json.loads(run(f"list {kind} --json")[1])]
    assert (status, [line.split("  ")[0] for line in printed.splitlines()[1:]]) == (0, names)
    assert len({load(name) for name in names}) == len(names) > 8
    assert max(map(len, printed.splitlines())) <= 80


def test_frameworks_are_listed_with_the_flag_that_takes_them(run):
    rows = {row["name"]: row["for"] for row in json.loads(run("list frameworks --json")[1])}
    assert [rows[name] for name in ("trl", "sglang", "llama.cpp")] == [
        "train --framework",
        "infer --engine",
        "place --engine",
    ]
    assert "did you mean 'models'" in run("list model")[2]


def test_the_examples_are_written_but_never_over_an_edited_one(run):
    def contents(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*") if path.suffix != ".pyc"}

    assert [run("examples a/b")[0] for _ in range(2)] == [0, 0]
    assert contents(Path("a/b")) == contents(EXAMPLES)
    Path("a/b/sweep.yaml").write_text("mine")
    status, _, message = run("examples a/b")
    assert (status, Path("a/b/sweep.yaml").read_text()) == (2, "mine")
    assert "sweep.yaml" in message
    assert run("examples a/b/sweep.yaml")[0] == 2
