"""Whole plans of large checkpoints, beside the peers that only read them or fit them to this machine."""

import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import sparse_checkpoints

import loadmaster as lm

MACHINE = {"ram": "256GB", "cores": 32, "gpus": "2x RTX 4090"}
SHARDED, WORDY = "400 GB in 163 shards", "A GGUF with 150,000 tokens"
MOST_MEMORY_BYTES = 200e6
# The peak is read from the kernel's own count, since `ru_maxrss` starts from that of the parent.
PEAK = """
import re, sys, loadmaster as lm
lm.plan_placement(sys.argv[1], {machine})
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    parts = [f"{name}_proj.{kind}" for name in ("gate", "up", "down") for kind in ("weight", "weight_scale_inv")]
    tensors = {
        f"model.layers.{layer}.mlp.experts.{expert}.{part}": 1000 if "scale" in part else 9 * 10**6
        for layer in range(58)
        for expert in range(256)
        for part in parts
    }
    config = {"model_type": "glm", "num_hidden_layers": 58, "n_routed_experts": 256, "num_experts_per_tok": 8}
    folder = tmp_path_factory.mktemp("sharded")
    return sparse_checkpoints.write_safetensors(
        folder, {"model.embed_tokens.weight": 10**9} | tensors, config, shards=163
    )


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    words = [f"token{number}" for number in range(150_000)]
    vocabulary = {"tokenizer.ggml.tokens": words, "tokenizer.ggml.merges": [f"{word} s" for word in words]}
    return sparse_checkpoints.write_gguf(
        tmp_path_factory.mktemp("wordy") / "model.gguf", vocab=150_000, metadata=vocabulary
    )


def note_memory(note, path):
    code = PEAK.format(machine=MACHINE)
    peak_bytes = 1024 * int(subprocess.run([sys.executable, "-c", code, path], capture_output=True, check=True).stdout)
    note(f"a whole process peaks at {peak_bytes / 1e6:.0f} MB")
    assert peak_bytes < MOST_MEMORY_BYTES


def test_plan_shards(benchmark, case, note, sharded):
    case(SHARDED)
    plan = benchmark(lm.plan_placement, sharded, MACHINE)
    assert sum(tier.weight_bytes for tier in plan.tiers.values()) > 400e9
    note_memory(note, sharded)


def test_json_loads_of_the_headers(benchmark, case, sharded):
    case(SHARDED, "`json.loads` of the headers")

    def header(path):
        with path.open("rb") as file:
            return json.loads(file.read(int.from_bytes(file.read(8), "little")))

    assert sum(benchmark(lambda: [len(header(path)) for path in sharded.glob("*.safetensors")])) > 89_000


def test_plan_gguf(benchmark, case, note, wordy):
    case(WORDY)
    assert benchmark(lm.plan_placement, wordy, MACHINE).checkpoint.vocab == 150_000
    note_memory(note, wordy)


def test_gguf_reader(benchmark, case, wordy):
    case(WORDY, "gguf")
    tensors = benchmark.pedantic(gguf.GGUFReader, (wordy,)).tensors
    assert sum(int(tensor.n_bytes) for tensor in tensors) == lm.Checkpoint.load(wordy).model_bytes


def test_llama_fit_params_pricing_one_set_of_flags(benchmark, case, wordy):
    case(WORDY, "`llama-fit-params` 9222")
    command = [Path(os.environ["LOADMASTER_LLAMA"], "bin/llama-fit-params"), "-m", wordy, "-c", "4096", "-fitp", "on"]
    printed = benchmark(subprocess.run, command, capture_output=True, text=True, check=True).stdout
    assert int(printed.split()[1]) == lm.Checkpoint.load(wordy).model_bytes >> 20
