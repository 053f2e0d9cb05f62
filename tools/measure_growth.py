"""Runs each job at a typical size and at ten times that, and writes `docs/performance/growth.md`. It needs Linux.

Each run has a process of its own, so that none finds memory that another has freed.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from bench_tables import with_table

import loadmaster as lm
from loadmaster.files.writing import write_whole
from loadmaster.models.sources import builtin_config
from loadmaster.units import format_duration

Call = Callable[[], object]

_ROUNDS, _IMPORT_ROUNDS = 3, 25
_RUN = {"framework": "megatron", "model": "llama-3.1-8b", "gpu": "H100", "seq_len": 8192, "micro_batch": 1, "zero": 1}


def lengths(samples: int, longest: int = 8192) -> Any:
    drawn = np.random.default_rng(0).lognormal(0, 1, min(samples, 10**6)) * longest / 16
    return np.resize(drawn.clip(1, longest).astype(np.int32), samples)


def deepened(name: str, layers: int) -> lm.Model:
    return lm.Model.from_dict(builtin_config(name) | {"num_hidden_layers": layers})


def training(model: Any = "llama-3.1-70b", cluster: str = "1024xH100", rows: int = 2048, **options: Any) -> Call:
    return partial(lm.plan_training, model, cluster, seq_len=8192, global_batch=rows, **options)


def runs(count: int) -> list[dict[str, Any]]:
    rows = [_RUN | {"gpus": 8 << run % 4, "tp": 2 << run % 3, "global_batch": 64 * (1 + run)} for run in range(count)]
    return [row | {"step_s": 1.1 * run.step_s} for row, run in zip(rows, lm.predict_runs(rows).runs, strict=True)]


def file_of_lengths(samples: int) -> Call:
    Path("lengths.csv").write_text("length\n" + "\n".join(map(str, lengths(samples).tolist())))
    return partial(lm.load_lengths, "lengths.csv")


def saved_packing(samples: int) -> Call:
    packing = lm.pack(lengths(samples), 8192)

    def save_and_load() -> object:
        packing.save("packing.json")
        return lm.load_plan("packing.json")

    return save_and_load


def workflow(stages: int) -> lm.Workflow:
    profiles = [
        {"stage": f"s{stage}", "gpu": gpu, "devices": devices, "latency_s": (1 + stage % 7) / speed / devices**0.8}
        for stage in range(stages)
        for gpu, speed in (("A100", 1), ("H100", 2.2))
        for devices in (1, 2, 4, 8)
    ]
    steps = [{"name": f"s{stage}", "units": 100} for stage in range(stages)]
    prices = {"A100": {"price_per_hour": 1.5}, "H100": {"price_per_hour": 3}}
    return lm.Workflow.from_dict({"stages": steps, "profiles": profiles, "gpus": prices})


def placement(layers: int = 94, gpus: int = 2, engine: str = "llama.cpp") -> Call:
    checkpoint = lm.Checkpoint.load(deepened("qwen3-235b-a22b", layers), quantization="Q4_K_M")
    return partial(lm.plan_placement, checkpoint, {"ram": f"{layers}GiB", "gpus": f"{gpus}x RTX 3090"}, engine=engine)


def inference(requests: int = 1, types: int = 3) -> Call:
    trace = {"input_tokens": lengths(requests), "output_tokens": lengths(requests, 2048)[::-1].copy()}
    gpus = [{"base": "H100", "name": f"g{number}", "memory": f"{80 + number} GiB"} for number in range(types)]
    return partial(lm.plan_inference, "qwen3-235b-a22b", gpus, request_rate=100, limits={"tpot_s": 0.05}, **trace)


def experts(layers: int = 58, scale: int = 1, *, is_replan: bool = False) -> Call:
    random, shape = np.random.default_rng(0), {"gpus": 32 * scale, "slots": 288 * scale}
    loads = random.lognormal(8, 0.7, (layers, 256 * scale))
    previous = lm.place_experts(loads * random.lognormal(0, 0.1, loads.shape), **shape) if is_replan else None
    return partial(lm.place_experts, loads, previous=previous, **shape)


class Words:
    """Stands for a tokenizer, whose own time is in `docs/performance/batches.md`."""

    name_or_path, eos_token = "words", ""

    def __call__(self, texts: list[str], **_: object) -> dict[str, list[list[str]]]:
        return {"input_ids": [text.split() for text in texts]}

    def apply_chat_template(self, turns: list[dict[str, str]], **_: object) -> str:
        return " ".join(turn["content"] for turn in turns)


def chats(rows: int) -> Call:
    with Path("chats.jsonl").open("w") as file:
        for words in lengths(rows, 1024).tolist():
            turns = [{"role": role, "content": "word " * words} for role in ("user", "assistant")]
            print(json.dumps({"messages": turns}), file=file)
    return partial(lm.load_lengths, "chats.jsonl", tokenizer=Words())


def sweep(points: int) -> Call:
    spec = {"planner": "batches", "fixed": {"lengths": [3, 5]}, "grid": {"capacity": range(8, 8 + points)}}
    return partial(lm.sweep, spec, output="results.csv", workers=1, progress=False)


# What grows, its typical size, and from a size to the call that is measured.
JOBS: dict[str, tuple[int, Callable[[int], Call]]] = {
    "`plan_training`: GPUs, and the batch with them": (1024, lambda n: training(cluster=f"{n}xH100", rows=2 * n)),
    "`plan_training`: GPUs of two types": (384, lambda n: training(cluster=f"{n // 3}xH100+{n // 3 * 2}xA100", rows=n)),
    "`plan_training`: layers": (80, lambda n: training(deepened("llama-3.1-70b", n))),
    "`plan_training`: rows in a batch": (2048, lambda n: training(rows=n)),
    "`plan_training`: samples": (10**6, lambda n: training(lengths=lengths(n))),
    "`predict_runs`: runs": (1000, lambda n: partial(lm.predict_runs, runs(n))),
    "`calibrate`: runs": (10, lambda n: partial(lm.calibrate, runs(n))),
    "`simulate_pipeline`: micro-batches": (1000, lambda n: partial(lm.simulate_pipeline, [1] * 16, micro_batches=n)),
    "`load_lengths`: lines of CSV": (10**6, file_of_lengths),
    "`load_lengths`: chats, less the tokenizer": (10_000, chats),
    "`pack`: samples": (10**7, lambda n: partial(lm.pack, lengths(n), 8192)),
    "`pack`: tokens in a row, and in each sample": (2**17, lambda n: partial(lm.pack, lengths(10**6, n), n)),
    "`save` and `load_plan`: samples": (10**6, saved_packing),
    "`balance`: ranks, with 64 samples each": (1024, lambda n: partial(lm.balance, lengths(64 * n), n)),
    "`micro_batches`: samples": (512, lambda n: partial(lm.micro_batches, lengths(n), 16384)),
    "`BatchPlanner`: ranks": (256, lambda n: partial(lm.BatchPlanner(n, 16384).plan, lengths(16 * n))),
    "A sampler's epoch: samples": (
        10**6,
        lambda n: partial(lambda given: lm.PackedBatchSampler(given, 8192, num_replicas=64, rank=0).plan, lengths(n)),
    ),
    "`context_groups`: ranks, with 8 samples each": (
        64,
        lambda n: partial(lm.context_groups, lengths(8 * n, 65536), n, 16384),
    ),
    "`plan_inference`: requests in a trace": (10**6, inference),
    "`plan_inference`: types of GPU": (3, lambda n: inference(1000, n)),
    "`place_experts`: layers": (58, experts),
    "`place_experts`: experts, and GPUs with them": (256, lambda n: experts(scale=n // 256)),
    "`place_experts`: the same, in a replan": (256, lambda n: experts(scale=n // 256, is_replan=True)),
    "`plan_serving`: GPUs": (320, lambda n: partial(lm.plan_serving, "podcast", {"A100": n * 4 // 5, "H100": n // 5})),
    "`plan_serving`: stages": (6, lambda n: partial(lm.plan_serving, workflow(n), "256xA100+64xH100")),
    "`plan_placement`: layers, for llama.cpp": (94, placement),
    "`plan_placement`: layers, for colibri": (94, lambda n: placement(n, engine="colibri")),
    "`plan_placement`: GPUs": (4, lambda n: placement(gpus=n)),
    "`sweep`: points": (10_000, sweep),
}


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def run_here(name: str, size: int) -> None:
    """Prints the seconds that the call takes, and how far memory rises above what its inputs hold."""
    for export in dir(lm):
        getattr(lm, export)
    call = JOBS[name][1](size)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before, started = resident_bytes("VmRSS"), time.perf_counter()
    call()
    print(time.perf_counter() - started, resident_bytes("VmHWM") - before)


def measured(name: str, size: int) -> tuple[float, float]:
    rounds = []
    for _ in range(_ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-W", "ignore", str(Path(__file__).resolve()), "--run", name, str(size)]
            seconds, extra_bytes = subprocess.check_output(command, cwd=folder).split()
        rounds.append((float(seconds), float(extra_bytes)))
    return min(rounds)


def growth_table() -> Iterator[str]:
    yield "| What grows | Typical | Time | At ten times | Ratio | Memory, MB | At ten times |"
    yield "|---|--:|--:|--:|--:|--:|--:|"
    for name, (typical, _) in JOBS.items():
        (typical_s, typical_bytes), (large_s, large_bytes) = measured(name, typical), measured(name, 10 * typical)
        times = f"{format_duration(typical_s)} | {format_duration(large_s)} | {large_s / typical_s:.1f}"
        yield f"| {name} | {typical:,} | {times} | {typical_bytes / 1e6:,.0f} | {large_bytes / 1e6:,.0f} |"


def import_table() -> Iterator[str]:
    cases = ["import numpy", "import loadmaster", "from loadmaster import pack", "from loadmaster import plan_training"]
    timer = "import time\nstarted = time.perf_counter()\n{}\nprint(time.perf_counter() - started)"
    with tempfile.TemporaryDirectory() as cache:  # Compiled once, as an installed package is.
        compiling = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        seconds = [
            [
                float(subprocess.check_output([sys.executable, "-c", timer.format(code)], env=compiling))
                for code in cases
            ]
            for _ in range(_IMPORT_ROUNDS)
        ]
    least = np.min(seconds, axis=0)
    yield "| Statement | Time | Over NumPy's |\n|---|--:|--:|"
    for code, least_s in zip(cases, least, strict=True):
        yield f"| `{code}` | {format_duration(least_s)} | {least_s / least[0]:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page", type=Path, help="rewrite the tables of this page")
    parser.add_argument("--run", nargs=2, metavar=("JOB", "SIZE"), help="run one job once, in this process")
    options = parser.parse_args()
    if options.run:
        run_here(options.run[0], int(options.run[1]))
        return
    for part, table in (("growth", growth_table), ("import", import_table)):
        lines = []
        for line in table():
            print(line, flush=True)
            lines.append(line)
        if options.page:
            page = with_table(options.page.read_text(encoding="utf-8"), part, "\n".join(lines))
            write_whole(options.page, page.encode())


if __name__ == "__main__":
    main()
