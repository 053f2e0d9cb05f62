"""`loadmaster pack`, from a file of lengths to the report, the plan and the table."""

import csv
import errno
import json
import os
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import loadmaster as lm
from loadmaster.cli import main

LENGTHS = [1 + index * index % 97 for index in range(200)]
PACK = "pack lengths.csv --capacity 128"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(LENGTHS)
    return lambda line: (main(shlex.split(line)), *capsys.readouterr())


def write(lengths):
    Path("lengths.csv").write_text("\n".join(["length", *map(str, lengths)]))


def table(name):
    if name.endswith(".parquet"):
        return pq.read_table(name).to_pylist()
    if name.endswith(".npy"):
        array = np.load(name)
        return [dict(zip(array.dtype.names, line, strict=True)) for line in array.tolist()]
    lines = Path(name).read_text().splitlines()
    if name.endswith(".jsonl"):
        return list(map(json.loads, lines))
    reader = csv.DictReader(lines, delimiter="\t" if name.endswith(".tsv") else ",")
    return [{key: int(value) for key, value in line.items()} for line in reader]


def epoch(seq_len=128, **options):
    return lm.PackedBatchSampler(LENGTHS, seq_len, rank="all", **options).plan


def test_the_report_has_efficiency_bound_and_imbalance(run):
    status, out, err = run(f"{PACK} --ranks 3 --verbose")
    assert (status, err) == (0, "")
    assert out.rstrip().split("\n\n")[2:] == epoch(num_replicas=3).details().split("\n\n")[2:]
    assert all(word in out for word in ("fill", "lower bound", "imbalance", "rows as they come", "balanced"))


def test_without_ranks_none_are_made_up(run):
    assert run(f"{PACK} --verbose --report page.html") == (0, f"{lm.pack(LENGTHS, 128).details()}\n", "")
    assert "rank" not in Path("page.html").read_text()


def test_without_ranks_the_plan_is_the_packing(run):
    flags = "--capacity 64 --effort thorough --oversize Split --multiple 4 --max_samples 3"
    status, out, err = run(f"pack lengths.csv {flags} --json -o plan.JSON")
    plan = lm.pack(LENGTHS, 64, effort="thorough", oversize="split", multiple=4, max_samples=3)
    assert (status, json.loads(out), err) == (0, plan.to_dict(), "")
    assert lm.load_plan("plan.JSON") == plan


def test_with_ranks_the_plan_is_the_samplers_first_epoch(run):
    status, out, err = run(f"{PACK} --ranks 4 --cost-model gpt2 --seed 7 --json -o plan.json")
    plan = epoch(num_replicas=4, cost_model="gpt2", seed=7)
    assert (status, json.loads(out), err) == (0, plan.to_dict(), "")
    assert lm.load_plan("plan.json") == plan


@pytest.mark.parametrize("flag", ["--seed 1", "--cost-model gpt2"])
def test_a_flag_that_does_not_reach_the_plan_is_pointed_out(run, flag):
    status, out, err = run(f"{PACK} {flag} --json")
    assert (status, json.loads(out)) == (0, lm.pack(LENGTHS, 128).to_dict())
    assert "only when --ranks is given" in err


def test_a_histogram_and_a_named_column(run):
    Path("histogram.csv").write_text("length,count\n3,4\n5,2\n")
    Path("data.jsonl").write_text('{"a": [1, 2, 3], "b": [1]}\n{"a": [4], "b": [1]}\n')
    assert json.loads(run("pack histogram.csv --capacity 8 --json")[1]) == lm.pack([3, 3, 3, 3, 5, 5], 8).to_dict()
    assert json.loads(run("pack data.jsonl --column a --capacity 8 --json")[1]) == lm.pack([3, 1], 8).to_dict()


@pytest.mark.skipif(not Path("/dev/stdin").exists(), reason="standard input has no path")
def test_a_dash_reads_standard_input():
    command = [sys.executable, "-m", "loadmaster", "pack", "-", "--capacity", "8", "--json"]
    done = subprocess.run(command, input="3\n4\n5\n", capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == lm.pack([3, 4, 5], 8).to_dict()


def test_a_file_may_be_named_like_a_flag(run):
    Path("lengths.csv").rename("--lengths")
    assert run("pack --capacity 128 -- --lengths")[0] == 0


@pytest.mark.parametrize("name", ["rows.csv", "rows.tsv", "rows.jsonl", "rows.parquet", "rows.npy"])
def test_the_table_has_each_samples_row(run, name):
    assert run(f"{PACK} -o {name}")[0] == 0
    rows = lm.pack(LENGTHS, 128).bin_of.tolist()
    assert table(name) == [{"sample": at, "length": LENGTHS[at], "row": rows[at]} for at in range(len(LENGTHS))]


def test_with_ranks_the_table_has_the_samplers_batches(run):
    assert run(f"{PACK} --ranks 3 -o rows.csv")[0] == 0
    lines = table("rows.csv")
    assert [line["sample"] for line in lines] == list(range(len(LENGTHS)))
    assert all(line["row"] == 3 * line["step"] + line["rank"] for line in lines)
    for rank in range(3):
        for step, batch in enumerate(lm.PackedBatchSampler(LENGTHS, 128, num_replicas=3, rank=rank)):
            assert [line["sample"] for line in lines if (line["step"], line["rank"]) == (step, rank)] == sorted(batch)


@pytest.mark.parametrize("ranks", ["", "--ranks 2"])
@pytest.mark.parametrize(
    ("policy", "pieces"),
    [
        ("alone", [(0, 0, 25), (1, 0, 4), (2, 0, 11), (3, 0, 3)]),
        ("drop", [(0, 0, 25), (1, 0, 4), (2, 0, 11), (3, 0, 3)]),
        ("truncate", [(0, 0, 10), (1, 0, 4), (2, 0, 10), (3, 0, 3)]),
        ("split", [(0, 0, 10), (0, 10, 10), (0, 20, 5), (1, 0, 4), (2, 0, 10), (2, 10, 1), (3, 0, 3)]),
    ],
)
def test_the_table_shows_what_became_of_long_samples(run, policy, pieces, ranks):
    write([25, 4, 11, 3])
    assert run(f"pack lengths.csv --capacity 10 --oversize {policy} {ranks} -o rows.csv")[0] == 0
    lines = table("rows.csv")
    assert [(line["sample"], line.get("start", 0), line["length"]) for line in lines] == pieces
    used = Counter()
    for line in lines:
        places = {line[name] < 0 for name in ("row", "step", "rank") if name in line}
        assert places == {policy == "drop" and line["length"] > 10}
        used[line["row"]] += min(line["length"], 10)
    assert all(tokens <= 10 for row, tokens in used.items() if row >= 0)


def test_a_sample_that_is_repeated_to_fill_a_step_has_a_line_each_time(run):
    write([3, 99, 4])
    status, out, _ = run("pack lengths.csv --capacity 10 --oversize drop --ranks 4 -o rows.csv")
    lines = table("rows.csv")
    assert (status, "to fill the last step" in out) == (0, True)
    assert sorted(line["rank"] for line in lines) == [-1, 0, 1, 2, 3]
    assert {(line["sample"], line["length"]) for line in lines} == {(0, 3), (1, 99), (2, 4)}


def test_dropping_every_sample_is_said(run):
    write([20, 30])
    status, out, _ = run("pack lengths.csv --capacity 10 --oversize drop")
    assert (status, "50 tokens lost" in out, "No sample is left" in out) == (0, True, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--capacity 0", "--capacity must be at least 1"),
        ("--capacity 8k", "8000 or 8192"),
        ("--capacity 64", "lengths.csv: lengths[8] is 65, longer than a row of 64"),
        ("--capacity 64", "set --oversize to 'alone', 'drop', 'truncate' or 'split', or use longer rows"),
        ("--effort through", "--effort cannot be 'through': did you mean 'thorough'?"),
        ("--oversize cut", "--oversize cannot be 'cut'"),
        ("--multiple 256", "--multiple must be at most 128"),
        ("--max-samples 0", "--max-samples must be at least 1"),
        ("--ranks 0", "--ranks must be at least 1"),
        ("--seed x", "--seed must be a whole number"),
        ("--cost-model missing.json", "--cost-model: "),
        ("--column size", "'size'"),
        ("--rank 2", "did you mean --ranks?"),
        ("--num_replicas=2", "did you mean --ranks?"),
        ("--model gpt2", "did you mean --cost-model?"),
        ("--thorough", "did you mean --effort thorough?"),
        ("--file lengths.csv", "unknown argument '--file': see loadmaster pack --help"),
        ("more.csv", "unexpected argument 'more.csv' (see loadmaster pack --help)"),
    ],
)
def test_a_failure_is_one_line_that_names_the_flag(run, flags, message):
    status, out, err = run(f"{PACK} {flags} -o rows.csv")
    assert (status, out, len(err.splitlines()), Path("rows.csv").exists()) == (2, "", 1, False)
    assert message in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lengths.csv -o rows.xlsx", "ends in .json: cannot write rows.xlsx: a table's name must end in .csv"),
        ("lengths.csv -o missing/plan.json", "its folder does not exist"),
        ("lengths.csv -o lengths.csv/rows.csv", "its folder does not exist"),
        ("lengths.csv -o shards", "it is a folder"),
        ("lengths.csv -o lengths.csv", "it is an input"),
        ("lengths.csv -o shards/../lengths.csv", "it is an input"),
        ("lengths.csv -o link.csv", "it is an input"),
        ("lengths.csv --cost-model . -o config.json", "is not a packing plan"),
        ("shards -o shards/0.parquet", "in the folder of shards"),
        ("shards -o shards/rows.parquet", "in the folder of shards"),
    ],
)
def test_a_bad_output_is_refused_before_the_work(run, line, message):
    Path("shards").mkdir()
    pq.write_table(pa.table({"length": [1]}), "shards/0.parquet")
    Path("config.json").write_text("{}")
    os.link("lengths.csv", "link.csv")
    status, out, err = run(f"pack {line} --capacity 128 --column absent")  # Reading the lengths would fail.
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("out.CSV", b"sample,length,row\n0,2147483647,-1\n1,120,0\n"),
        ("out.tsv", b"sample\tlength\trow\n0\t2147483647\t-1\n1\t120\t0\n"),
        ("out.jsonl", b'{"sample":0,"length":2147483647,"row":-1}\n{"sample":1,"length":120,"row":0}\n'),
    ],
)
def test_the_text_of_a_table(run, name, text):
    write([2**31 - 1, 120])
    assert run(f"pack lengths.csv --capacity 128 --oversize drop -o {name}")[0] == 0
    assert Path(name).read_bytes() == text


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".parquet", ".npy"])
def test_a_long_table_is_whole_and_a_full_disk_leaves_it_so(run, monkeypatch, suffix):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write(lengths := [1 + index % 100 for index in range(40_000)])
    run(f"pack lengths.csv --capacity 128 -o rows{suffix}")
    assert [line["length"] for line in table(f"rows{suffix}")] == lengths
    before = {path: path.read_bytes() for path in Path().iterdir()}
    monkeypatch.setattr(os, "fsync", fail)
    assert "no space left" in run(f"pack lengths.csv --capacity 256 -o rows{suffix}")[2]
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_only_parquet_needs_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert run("pack lengths.csv --capacity 128 -o rows.csv")[0] == 0
    assert 'pip install "pyarrow>=' in run("pack lengths.csv --capacity 128 -o rows.parquet")[2]
