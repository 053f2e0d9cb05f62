"""Expert placement beside vLLM's and SGLang's own code, and context groups beside Megatron's, in one run."""

import itertools
import runpy
import socket
import time
from importlib import metadata
from pathlib import Path

import engines
import numpy as np
import pytest
import torch
from expert_plans import drifted, imbalances, skewed_loads

import loadmaster as lm

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    pytest.skip("vLLM and SGLang probe outside addresses: run `make bench-experts`", allow_module_level=True)

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
MODEL = lm.CostModel(linear=24_576, quadratic=1)
pytestmark = pytest.mark.benchmark(timer=time.process_time, max_time=0.5, min_rounds=3)


def loads(name):
    if not DATA.is_dir():
        return drifted(skewed_loads(58, 256), seed=sum(name.encode()))
    return np.loadtxt(DATA / f"experts/deepseek_v3_{name}.csv", delimiter=",", skiprows=1)[:, 1:]


def planner(runner, weight, gpus, nodes, previous=None):
    """Each takes tensors and gives one."""
    engines.vllm_parser()
    from vllm.distributed.eplb.policy import DefaultEplbPolicy, EplbStats

    if runner == "sglang":
        # The file stands alone, and the rest of the package needs another transformers.
        file = metadata.distribution("sglang").locate_file("sglang/srt/eplb/eplb_algorithms/deepseek.py")
        rebalance = runpy.run_path(file)["rebalance_experts"]
        return lambda: rebalance(torch.tensor(weight), 288, 8, nodes, gpus, 8 % nodes == 0)[0]
    policy = lm.VllmPolicy() if runner == "loadmaster" else DefaultEplbPolicy()
    return lambda: policy.rebalance_experts(EplbStats(torch.tensor(weight), 288, 8, nodes, gpus), previous)


@pytest.mark.parametrize("runner", ["loadmaster", "vllm", "sglang"])
@pytest.mark.parametrize(("gpus", "nodes", "name"), [(32, 4, "prefill_in4096"), (72, 9, "decode_in2000out100")])
def test_a_fresh_plan(benchmark, case, note, runner, gpus, nodes, name):
    case(f"{gpus} GPUs, {nodes} nodes", runner)
    found = benchmark(planner(runner, loads(name), gpus, nodes))
    note(f"imbalance {imbalances(loads(name), found, gpus).mean():.2%}")


@pytest.mark.parametrize("runner", ["loadmaster", "vllm"])
def test_a_replan(benchmark, case, note, runner):
    case("Replan, 72 GPUs", runner)
    previous, later = planner("vllm", loads("decode_in2000out100"), 72, 9)(), loads("decode_in1800out100")
    found = benchmark(planner(runner, later, 72, 9, previous))
    note(f"imbalance {imbalances(later, found, 72).mean():.2%}, {(found != previous).float().mean():.1%} moved")


def lengths_of(count):
    random = np.random.default_rng(0)
    if not DATA.is_dir():
        return random.lognormal(np.log(7000), 0.8, count).clip(1, 126_000).astype(int)
    table = np.loadtxt(DATA / "batches/mooncake_conversation.csv", delimiter=",", skiprows=1, dtype=int)
    return random.choice(table[:, 0], count, p=table[:, 1] / table[:, 1].sum())


@pytest.mark.parametrize("runner", ["loadmaster", "megatron-core"])
@pytest.mark.parametrize("ranks", [64, 256])
def test_context_groups(benchmark, case, note, runner, ranks):
    engines.prepare_for_megatron()
    from megatron.core.datasets.data_schedule import DefaultDynamicCPScheduler

    class Scheduler(lm.ContextGroupsMixin, DefaultDynamicCPScheduler):
        cost_model, traffic = MODEL, 1024

    case(f"Context groups, {ranks} ranks", runner)
    lengths = lengths_of(8 * ranks)
    scheduler = (Scheduler if runner == "loadmaster" else DefaultDynamicCPScheduler)(16_384, 1, ranks, None)
    batches = benchmark(scheduler.get_groups_and_subsamples, list(enumerate(lengths.tolist())))

    def time_of(samples, size):
        return (MODEL(lengths[samples]).sum() + 1024 * lengths[samples].sum() * (size - 1)) / size

    def slowest(batch):
        return max(time_of(samples, len(list(members))) for samples, members in itertools.groupby(batch))

    note(f"{len(batches)} micro-batches")
    note(f"{sum(map(slowest, batches)) * ranks / MODEL(lengths).sum() - 1:.1%} over perfect balance")
