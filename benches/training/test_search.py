"""Whole searches beside one estimate of llm-analysis, in one run. The table's brackets are the ratios."""

import json

import numpy as np
import pytest
from llm_analysis.analysis import train

import loadmaster as lm

pytestmark = pytest.mark.benchmark(group="training", min_rounds=10)

# llm-analysis refuses Llama 3 70B without the expansion ratio.
PEER_MODEL = {"name": "l70", "model_type": "llama", "num_layers": 80, "n_head": 64, "num_key_value_heads": 8}
PEER_MODEL |= {"hidden_dim": 8192, "ffn_embed_dim": 28672, "expansion_ratio": 3.5, "vocab_size": 128256}


def test_llm_analysis_one_estimate(benchmark, tmp_path):
    path = tmp_path / "l70.json"
    path.write_text(json.dumps(PEER_MODEL | {"max_seq_len": 8192}))
    job = {"model_name": str(path), "gpu_name": "h100-sxm-80gb", "total_num_gpus": 64, "seq_len": 8192}
    layout = {"tp_size": 8, "pp_size": 8, "batch_size_per_gpu": 1, "ds_zero": 1, "activation_recomputation": 2}
    options = {"global_batch_size": 128, "mlp_gated_linear_units": True, "flops_efficiency": 0.5}
    assert benchmark(train, log_level="CRITICAL", **job, **layout, **options)["latency_per_iter"] > 0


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
def test_whole_search(benchmark, model, gpus, seq_len, global_batch):
    job = {"model": lm.Model.load(model), "cluster": lm.Cluster.load(f"{gpus}xH100")}
    job |= {"seq_len": seq_len, "global_batch": global_batch}
    plan = benchmark(lm.plan_training, **job)
    benchmark.extra_info["legal_layouts"] = plan.legal_layouts
    assert plan.best.fits
    assert lm.estimate_training(layout=plan.best.layout, **job) == plan.best


@pytest.mark.benchmark(group="training on 512 H100 + 1,024 A100", min_rounds=1)
@pytest.mark.parametrize(
    ("model", "seq_len", "global_batch"),
    [("llama-3.1-70b", 8192, 1536), ("llama-3.1-405b", 8192, 1536), ("deepseek-v3", 4096, 7680)],
)
def test_mixed_search(benchmark, note, model, seq_len, global_batch):
    job = {"model": model, "cluster": "512xH100+1024xA100", "seq_len": seq_len, "global_batch": global_batch}
    plan = benchmark(lm.plan_training, **job)
    assert lm.estimate_training(layout=plan.best.layout, **job) == plan.best
    alone, even = max(own.best.tokens_per_s for own in plan.mixed.alone), plan.mixed.evenly.tokens_per_s
    note(
        f"{plan.best.tokens_per_s / alone:.2f} times one type alone, {plan.best.tokens_per_s / even:.2f} times the even split"
    )


@pytest.mark.benchmark(group="training on ten million lengths", min_rounds=3)
@pytest.mark.parametrize(("model", "gpus"), [("llama-3.1-70b", 1024), ("qwen3-30b-a3b", 96)])
def test_search_with_lengths(benchmark, model, gpus):
    lengths = np.random.default_rng(0).lognormal(7, 1.2, 10**7).astype(np.int32) + 1
    job = {"seq_len": 49152, "global_batch": 2 * gpus, "lengths": lengths, "oversize": "split"}
    assert benchmark(lm.plan_training, model, f"{gpus}xH100", **job).best.fill > 0.99
