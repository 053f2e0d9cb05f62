"""Estimates beside llm-analysis, and whole searches beside the same search without what it adds."""

import json

import numpy as np
import pytest
from llm_analysis.analysis import train

import loadmaster as lm

# llm-analysis refuses Llama 3 70B without the expansion ratio.
PEER_MODEL = {"name": "l70", "model_type": "llama", "num_layers": 80, "n_head": 64, "num_key_value_heads": 8}
PEER_MODEL |= {"hidden_dim": 8192, "ffn_embed_dim": 28672, "expansion_ratio": 3.5, "vocab_size": 128256}


def checked(plan, job):
    assert plan.best.fits
    assert lm.estimate_training(layout=plan.best.layout, **job) == plan.best
    return plan


def test_llm_analysis_one_estimate(benchmark, case, tmp_path):
    case("`estimate_training`", "llm-analysis")
    path = tmp_path / "l70.json"
    path.write_text(json.dumps(PEER_MODEL | {"max_seq_len": 8192}))
    job = {"model_name": str(path), "gpu_name": "h100-sxm-80gb", "total_num_gpus": 64, "seq_len": 8192}
    layout = {"tp_size": 8, "pp_size": 8, "batch_size_per_gpu": 1, "ds_zero": 1, "activation_recomputation": 2}
    options = {"global_batch_size": 128, "mlp_gated_linear_units": True, "flops_efficiency": 0.5}
    assert benchmark(train, log_level="CRITICAL", **job, **layout, **options)["latency_per_iter"] > 0


RUN = {"seq_len": 8192, "global_batch": 128}
LAYOUT = {"tp": 8, "pp": 8, "vpp": 1, "micro_batch": 1, "zero": 1, "recompute": "full"}


def test_one_estimate(benchmark, case):
    case("`estimate_training`")
    assert benchmark(lm.estimate_training, "llama-3.1-70b", "64xH100", lm.Layout(**LAYOUT), **RUN).fits


def test_many_estimates(benchmark, case):
    case("`predict_runs`: 1,000")
    run = {"model": "llama-3.1-70b", "gpu": "H100", "gpus": 64, "framework": "megatron", **RUN, **LAYOUT}
    assert len(benchmark(lm.predict_runs, [run | {"seq_len": 8 * k} for k in range(1, 1001)]).runs) == 1000


@pytest.mark.benchmark(min_rounds=10)
@pytest.mark.parametrize(
    ("model", "gpus", "seq_len", "global_batch"),
    [
        ("llama-3.1-70b", 64, 8192, 128),
        ("llama-3.1-70b", 1024, 8192, 2048),
        ("qwen3-30b-a3b", 48, 4096, 384),
        ("deepseek-v3", 2048, 4096, 15360),
        ("llama-3.1-405b", 100_000, 8000, 100_000),
    ],
)
def test_whole_search(benchmark, case, note, model, gpus, seq_len, global_batch):
    case(f"{model} on {gpus:,}")
    job = {"model": lm.Model.load(model), "cluster": lm.Cluster.load(f"{gpus}xH100")}
    job |= {"seq_len": seq_len, "global_batch": global_batch}
    note(f"{checked(benchmark(lm.plan_training, **job), job).legal_layouts:,} legal layouts")


@pytest.mark.parametrize("runner", ["loadmaster", "the H100s alone"])
@pytest.mark.parametrize(
    ("model", "seq_len", "global_batch"),
    [("llama-3.1-70b", 8192, 1536), ("llama-3.1-405b", 8192, 1536), ("deepseek-v3", 4096, 7680)],
)
def test_mixed_search(benchmark, case, note, model, seq_len, global_batch, runner):
    case(f"{model} on 512 + 1,024 A100s", runner)
    cluster = "512xH100+1024xA100" if runner == "loadmaster" else "512xH100"
    job = {"model": model, "cluster": cluster, "seq_len": seq_len, "global_batch": global_batch}
    plan = checked(benchmark.pedantic(lm.plan_training, kwargs=job, rounds=2), job)
    note(f"{plan.best.tokens_per_s:,.0f} tokens/s")


@pytest.mark.parametrize("runner", ["loadmaster", "without the lengths"])
@pytest.mark.parametrize(("model", "gpus"), [("llama-3.1-70b", 1024), ("qwen3-30b-a3b", 96)])
def test_search_with_lengths(benchmark, case, model, gpus, runner):
    case(f"{model} on {gpus:,}, with ten million lengths", runner)
    job = {"model": model, "cluster": f"{gpus}xH100", "seq_len": 49152, "global_batch": 2 * gpus}
    if runner == "loadmaster":
        job |= {"lengths": np.random.default_rng(0).lognormal(7, 1.2, 10**7).astype(np.int32) + 1, "oversize": "split"}
    assert checked(benchmark.pedantic(lm.plan_training, kwargs=job, rounds=3), job).best.fill > 0.98
