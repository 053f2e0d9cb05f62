"""What a sweep adds to the bare calls, what a second core gains, and how memory grows with the points."""

import itertools
import json
import math
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import loadmaster as lm

MOST_OVERHEAD, LEAST_GAIN, MOST_GROWTH = 1.2, 1.7, 1.5
ROUNDS = 3
LENGTHS = np.random.default_rng(0).integers(1, 4096, 20_000).astype(np.int32)
# Every point fits, since a bare call that does not goes on to hunt for a remedy. Inputs are loaded beforehand.
CASES = {
    "training": (
        lm.plan_training,
        {"model": lm.Model.load("llama-3.1-70b")},
        {
            "cluster": [lm.Cluster.load(f"{count}x{gpu}") for gpu in ("A100", "H100") for count in (64, 128, 256)],
            "seq_len": [4096, 8192],
            "global_batch": range(256, 2049, 256),
        },
    ),
    "batches": (lm.pack, {"lengths": LENGTHS}, {"capacity": range(4096, 6096)}),
    "serving": (
        lm.plan_serving,
        {"workflow": lm.Workflow.load("podcast")},
        {"fleet": [f"{count}xH100" for count in range(16, 129, 2)], "objective": ["time", "cost", "ttff_cost"]},
    ),
    "placement": (
        lm.plan_placement,
        {
            "checkpoint": lm.Checkpoint.load("qwen3-235b-a22b:Q4_K_M"),
            "machine": lm.Machine.load({"ram": "192GiB", "gpus": "2x RTX 3090"}),
        },
        {"context": range(1024, 32769, 16)},
    ),
}
BATCH = {"seq_len": 4096, "global_batch": 1536}
THREADED = {
    "Mixed search": lambda: lm.plan_training("deepseek-v3", "512xH100+1024xA100", **BATCH),
    "Thorough search": lambda: lm.plan_training("llama-3.1-70b", "64xH100", **BATCH, effort="thorough"),
    "Sizing": lambda: lm.size_cluster("llama-3.1-70b", "H100", **BATCH, tokens="1T", deadline="30 days"),
    "Frontier": lambda: lm.serving_frontier("podcast"),
    "Variants": lambda: lm.plan_serving("podcast", "64xA100+64xH100", search_variants=True),
}
# Not ru_maxrss, which starts from the peak of the parent process.
PEAK = """
import pathlib, sys
from loadmaster.cli import main
assert main(["sweep", *sys.argv[1:]]) == 0
print(int(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024)
"""

pytestmark = pytest.mark.filterwarnings("ignore::loadmaster.LoadmasterWarning")


def points(planner):
    return math.prod(map(len, CASES[planner][2].values()))


def bare_calls(planner):
    call, fixed, grid = CASES[planner]
    for values in itertools.product(*grid.values()):
        call(**fixed, **dict(zip(grid, values, strict=True)))


def swept(planner, folder, workers):
    _, fixed, grid = CASES[planner]
    table = lm.sweep({"planner": planner, "fixed": fixed, "grid": grid}, output=folder / "t.csv", workers=workers)
    assert table.counts["ok"] == points(planner)
    return table


def against(benchmark, ours, other, rounds=ROUNDS):
    """The least time of `ours` over that of `other`. They take turns, so that both meet the same machine."""
    others_s = []

    def time_other():
        began = time.perf_counter()
        other()
        others_s.append(time.perf_counter() - began)

    table = benchmark.pedantic(ours, setup=time_other, rounds=rounds)
    return table, benchmark.stats.stats.min / min(others_s)


@pytest.mark.parametrize("planner", CASES)
def test_overhead(benchmark, case, note, planner, tmp_path, monkeypatch):
    monkeypatch.setenv("LOADMASTER_THREADS", "1")
    case(f"{points(planner):,} {planner} points to CSV, one core")
    _, ratio = against(benchmark, lambda: swept(planner, tmp_path, 1), lambda: bare_calls(planner))
    note(f"{ratio:.2f} times the bare calls")
    assert ratio <= MOST_OVERHEAD


@pytest.mark.skipif(psutil.cpu_count() < 2, reason="needs two cores")
@pytest.mark.parametrize("planner", CASES)
def test_two_cores(benchmark, case, note, planner, tmp_path):
    case(f"{points(planner):,} {planner} points to CSV, two cores")
    table, ratio = against(benchmark, lambda: swept(planner, tmp_path, 2), lambda: swept(planner, tmp_path, 1))
    note(f"{1 / ratio:.2f} times as fast")
    assert table == swept(planner, tmp_path, 1)
    assert 1 / ratio >= LEAST_GAIN


def test_prices(benchmark, case, note):
    case("50 prices")
    job = {"model": "llama-3.1-70b", "cluster": "64xH100", "seq_len": 8192, "global_batch": 128, "tokens": "1T"}
    spec = {"planner": "training", "fixed": job, "grid": {"price": [1 + step / 20 for step in range(50)]}}
    table, ratio = against(benchmark, lambda: lm.sweep(spec), lambda: lm.plan_training(**job))
    assert table.column("cost")[0] == lm.plan_training(**job, price_per_gpu_hour=1).best.cost
    note(f"{ratio:.1f} times one search")


@pytest.mark.skipif(psutil.cpu_count() < 2, reason="needs two cores")
@pytest.mark.parametrize("name", THREADED)
def test_one_call_on_two_cores(benchmark, case, note, name, monkeypatch):
    def on(threads):
        monkeypatch.setenv("LOADMASTER_THREADS", str(threads))
        return THREADED[name]()

    case(f"{name}, two cores")
    plan, ratio = against(benchmark, lambda: on(2), lambda: on(1), rounds=2)
    note(f"{1 / ratio:.2f} times as fast")
    assert plan == on(1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory(benchmark, case, note, tmp_path):
    def peak_bytes(count):
        grid = {"capacity": {"from": 100, "to": 99 + count}}
        (tmp_path / "s.json").write_text(
            json.dumps({"planner": "batches", "fixed": {"lengths": [60, 50]}, "grid": grid})
        )
        command = [sys.executable, "-c", PEAK, "s.json", "-o", "t.csv"]
        printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
        assert f"{count:,} can be planned" in printed
        return int(printed.split()[-1])

    case("1,000,000 points of two samples each to CSV")
    small, large = peak_bytes(100_000), benchmark.pedantic(peak_bytes, (1_000_000,))
    note(f"peak memory {large / 1e6:.0f} MB, {large / small:.2f} times that at 100,000")
    assert large / small <= MOST_GROWTH
