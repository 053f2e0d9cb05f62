"""The speed model: by hand, and against the published runs."""

import json
import runpy
from pathlib import Path
from statistics import mean

import pytest

import loadmaster as lm

FITTED = json.loads((Path(lm.__file__).parent / "data/placement.json").read_text())
CONSTANTS = {name: constant["value"] for name, constant in FITTED["constants"].items()}


def test_a_token_s_time_by_hand(moe, machine):
    described = machine(16, ram_bandwidth="50GB/s", disk_bandwidth="2GB/s")
    plan = lm.plan_placement(moe, described, usage=[[1] * 128] * 10)
    expert_bytes = 10 * 8 * 25e6
    read_bytes = 0.5e9 + expert_bytes + 10 * 2048 * 6 * 4  # The embedding is only looked up.
    cold_bytes, ram_rate = expert_bytes * (1 - plan.resident_share), 50e9 * CONSTANTS["colibri.ram_efficiency"]
    expected = {
        "disk_s": cold_bytes / (2e9 * CONSTANTS["colibri.disk_efficiency"]) + 2 * cold_bytes / ram_rate,
        "ram_s": read_bytes / ram_rate,
        "compute_s": read_bytes / (16 * CONSTANTS["colibri.core_bytes_per_s"]) + 10 * CONSTANTS["colibri.layer_s"],
    }
    assert {name: getattr(plan.speed, name) for name in expected} == pytest.approx(expected)
    assert plan.speed.tokens_per_s == pytest.approx(1 / sum(expected.values()))


@pytest.mark.parametrize("engine", ["colibri", "llama.cpp"])
def test_more_memory_is_never_slower(gguf, machine, engine):
    def speed(*sizes):
        return lm.plan_placement(gguf, machine(*sizes), engine=engine).speed.tokens_per_s

    for speeds in ([speed(ram) for ram in (8, 12, 16, 32, 64)], [speed(12, vram) for vram in (1, 3, 6, 12, 24)]):
        assert speeds == sorted(speeds)
        assert speeds[-1] > 2 * speeds[0]


def test_what_a_machine_leaves_out_is_stated(moe, machine):
    assumed = " ".join(lm.plan_placement(moe, machine(16, 8)).assumptions)
    assert all(words in assumed for words in ("RAM reads 83.2 GB/s", "disk reads 3.5 GB/s", "reads 500 GB/s"))
    known = {"ram": "16GB", "gpus": "RTX 3070", "ram_bandwidth": "50GB/s", "disk_bandwidth": "2GB/s"}
    assert "GB/s" not in " ".join(lm.plan_placement(moe, known).assumptions)


def test_the_range_covers_four_in_five_published_runs(shared, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools/fit_placement.py"))
    folder = shared / "placement"
    runs = [*tool["streamed"](folder / "streamed_decode.csv"), *tool["resident"](folder / "resident_decode.csv")]
    outcomes = [tool["outcome"](run, {}) for run in runs]
    for is_streamed, count in (True, 19), (False, 25):
        own = [one for one in outcomes if bool(one.disk_share) == is_streamed]
        assert len(own) == count
        assert 0.8 <= mean(one.is_within(FITTED["likely_factors"]) for one in own) < 1


def test_the_range_widens_gradually_as_more_is_streamed(moe, machine):
    def factor(ram_cap, disk="7GB/s"):
        speed = lm.plan_placement(moe, machine(64, disk_bandwidth=disk), ram_cap=ram_cap).speed
        assert speed.low_tokens_per_s * speed.high_tokens_per_s == pytest.approx(speed.tokens_per_s**2)
        return speed.high_tokens_per_s / speed.tokens_per_s

    ram = lm.plan_placement(moe, machine(64)).tiers.ram
    needed = ram.weight_bytes + ram.kv_bytes + ram.runtime_bytes
    factors = [factor(needed - short) for short in (0, 1, 10**9, 10**10, 3 * 10**10)]
    assert factors == sorted(set(factors))
    assert factors[:2] == pytest.approx([FITTED["likely_factors"]["resident"]] * 2, rel=0.001)
    assert factor("8GB", "10MB/s") == pytest.approx(FITTED["likely_factors"]["streamed"], rel=0.01)


HYBRIDS = ("qwen3-next-80b-a3b", "qwen3.5-35b-a3b", "nemotron-3-nano-30b-a3b", "kimi-linear-48b-a3b")


@pytest.mark.parametrize("name", [*HYBRIDS, "deepseek-v4-flash", "gemma-4-31b"])
@pytest.mark.parametrize(("engine", "element_bytes"), [("llama.cpp", 2), ("colibri", 4)])
def test_a_hybrid_s_cache_is_held_once(machine, name, engine, element_bytes):
    def held_bytes(context):
        plan = lm.plan_placement(name, machine(256, 12, 12), engine=engine, quantization="Q4_K_M", context=context)
        return sum(tier.kv_bytes for tier in plan.tiers.values())

    model = lm.Model.load(name)
    short, long = 2**15, 2**17
    growth = model.cache_bytes(long) - model.cache_bytes(short)
    assert held_bytes(long) - held_bytes(short) == growth * element_bytes // 2
    if name in HYBRIDS:  # Either engine holds a state in 32 bits, and one input fewer of each convolution.
        state_bytes = held_bytes(short) - growth // 3 * element_bytes // 2
        assert state_bytes == pytest.approx(2 * model.cache_bytes(0), rel=0.03)


def test_a_token_reads_and_writes_a_recurrent_state(machine):
    plan = lm.plan_placement("qwen3.5-27b:Q8_0", machine(64, ram_bandwidth="50GB/s"), context=1)
    weights = sum(layer.dense_bytes for layer in plan.checkpoint.layers) + plan.checkpoint.head_bytes
    state_bytes = 48 * 4 * (48 * 128 * 128 + 3 * (48 + 2 * 16) * 128)
    moved_bytes = plan.speed.ram_s * 50e9 * CONSTANTS["llama_cpp.ram_efficiency"]
    assert moved_bytes == pytest.approx(weights + 2 * state_bytes)
    assert "covers recurrent layers" in lm.plan_placement(f"{HYBRIDS[0]}:Q8_0", machine(128)).assumptions[-1]


def test_a_layer_costs_more_under_metal_than_under_cuda():
    apple, nvidia = (
        lm.plan_placement("llama-3.2-1b:Q4_K_M", {"ram": "64GiB", "gpus": gpu}).speed
        for gpu in ("M2 Ultra", "RTX 3090")
    )
    expected = (16 * CONSTANTS["llama_cpp.metal_layer_s"], 16 * CONSTANTS["llama_cpp.layer_s"])
    assert (apple.compute_s, nvidia.compute_s) == pytest.approx(expected)
