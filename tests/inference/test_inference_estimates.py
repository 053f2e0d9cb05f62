"""One replica, against physical bounds, the model's own counts and published runs.

The scheduler is compared with a simulation of every step in `rust/core/src/inference/tests.rs`.
"""

import csv
import math
import random
from itertools import pairwise
from statistics import median

import numpy as np
import pytest

import loadmaster as lm
from loadmaster.models.sources import builtin_config

H100 = lm.Cluster.load("1xH100").groups[0].gpu
LLAMA = lm.Model.load("llama-3.1-8b")


def estimate(model=LLAMA, gpu="H100", replica=None, **options):
    load = {} if {"request_rate", "requests"} & options.keys() else {"concurrency": 1}
    lengths = {"input_tokens": 1000, "output_tokens": 200}
    return lm.estimate_inference(model, gpu, replica or lm.Replica(), **lengths | load | options)


@pytest.mark.parametrize("name", ["llama-3.1-8b", "qwen3-32b", "qwen3-30b-a3b", "granite-4.0-h-small"])
def test_a_lone_request_is_near_its_roofline(name):
    model = lm.Model.load(name)
    one, used = estimate(model, input_tokens=16_000), model.active_parameters - model.vocab * model.hidden
    assert 1 < one.tpot_s / (2 * used / H100.memory_bytes_per_s) < 4
    assert 1 < one.ttft_s / (2 * used * 16_000 / H100.peak_flops) < 8
    assert one.output_tokens_per_s == pytest.approx(200 / (one.ttft_s + 199 * one.tpot_s))


@pytest.mark.parametrize("name", ["llama-3.1-8b", "gemma-3-27b", "gpt-oss-20b", "deepseek-v3.2", "deepseek-v4-flash"])
def test_memory_is_what_the_model_counts(name):
    model = lm.Model.load(name)
    one = estimate(model, {"base": "H100", "memory": "4 TiB"}, input_tokens=7992, weights="bf16")
    assert one.weight_bytes == pytest.approx(2 * model.parameters, rel=1e-3)
    assert one.kv_tokens == pytest.approx(one.kv_bytes / model.cache_bytes(8192) * 8192, rel=0.01)
    assert one.weight_bytes + one.reserve_bytes + one.kv_bytes == pytest.approx(0.9 * one.memory_bytes)


def test_a_latent_is_copied_to_every_tp_rank_but_not_to_every_attention_rank():
    by_tp, by_dp = (estimate("deepseek-v3", "H200", lm.Replica(**{key: 8}, ep=8)) for key in ("tp", "dp"))
    each = lm.Model.load("deepseek-v3").cache_bytes(1000) / 1000
    assert (by_tp.kv_tokens, by_dp.kv_tokens) == pytest.approx((by_tp.kv_bytes / each, 8 * by_dp.kv_bytes / each), 1e-3)


@pytest.mark.parametrize(
    ("stated", "weights"),
    [
        (None, "bf16"),
        ({"quant_method": "fp8"}, "fp8"),
        ({"quant_method": "awq", "bits": 4}, "int4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4"),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"a": {"weights": {"num_bits": 8, "type": "float"}}},
            },
            "fp8",
        ),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 4, "type": "int"}}}},
            "int4",
        ),
    ],
)
def test_the_weights_are_the_configs(stated, weights):
    config = {"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 512, "num_attention_heads": 8}
    model = lm.Model.load(config | {"intermediate_size": 1024, "vocab_size": 1000, "quantization_config": stated})
    assert estimate(lm.Model.load(model.to_dict())).deployment.weights == weights


def test_defaults_follow_the_checkpoint_and_the_gpu():
    found = [estimate(*job).deployment.weights for job in (("gpt-oss-20b",), ("deepseek-v3",), ("qwen3-0.6b",))]
    assert found == ["mxfp4", "fp8", "bf16"]
    limits = [estimate(gpu=gpu).replica for gpu in ("L40S", "A100", "H100", "B200")]
    assert [(one.max_sequences, one.max_batch_tokens) for one in limits] == [
        *[(256, 2048)] * 2,
        (1024, 8192),
        (1024, 16384),
    ]


@pytest.mark.parametrize("seed", range(40))
def test_latency_rises_with_the_load_until_it_saturates(seed):
    draw = random.Random(seed)
    name = draw.choice(["llama-3.1-8b", "qwen3-30b-a3b", "qwen3-next-80b-a3b", "gpt-oss-120b", "deepseek-v3"])
    widths = draw.choice([{"tp": 8}, {"tp": 4, "pp": 2}, {"tp": 2, "dp": 4}, {"dp": 8}])
    limits = {"max_sequences": draw.choice([1, 8, 256]), "max_batch_tokens": draw.choice([256, 2048, 16384])}
    replica = lm.Replica(**widths, **limits, role=draw.choice(["both", "both", "prefill", "decode"]))
    job = {"input_tokens": draw.choice([1, 300, 20_000]), "output_tokens": draw.choice([1, 2, 50, 4000])}
    job |= {"engine": draw.choice(["vllm", "sglang", "trtllm"]), "cached_share": draw.choice([0, 0.5, 1])}
    most = estimate(name, "B200", replica, **job).max_request_rate
    ones = [estimate(name, "B200", replica, request_rate=most * load, **job) for load in (0.01, 0.3, 0.6, 0.9, 1.01)]
    assert [one.saturated for one in ones] == [False] * 4 + [True]
    assert all(0 < a.ttft_s <= b.ttft_s and a.ttft_s <= a.ttft_p99_s for a, b in pairwise(ones))
    assert all(a.tpot_s <= b.tpot_s * (1 + 1e-9) for a, b in pairwise(ones[:4]))
    assert (ones[-1].ttft_s, ones[-1].requests_per_s) == (math.inf, most)
    clients = [estimate(name, "B200", replica, concurrency=count, **job) for count in (1, 7, 100, 100_000)]
    assert all(a.requests_per_s <= b.requests_per_s * (1 + 1e-9) <= most * 1.001 for a, b in pairwise(clients))
    for one in (*ones, *clients, *(estimate(name, "B200", replica, requests=count, **job) for count in (1, 9, 5000))):
        assert lm.load_plan(one.to_dict()) == one


def test_a_cached_prefix_spares_its_prefill():
    whole, cached = (estimate(input_tokens=20_000, cached_share=share) for share in (0, "90%"))
    assert cached.ttft_s < 0.25 * whole.ttft_s
    assert cached.tpot_s == whole.tpot_s


def test_a_trace_of_equal_requests_is_its_mean_and_a_wide_one_has_a_longer_tail():
    mean, equal = (estimate(input_tokens=one, request_rate=10) for one in (1000, [1000] * 50))
    assert (equal.ttft_p99_s, equal.tpot_s) == pytest.approx((mean.ttft_p99_s, mean.tpot_s))
    wide = estimate(input_tokens=np.array([500] * 19 + [10_500]), request_rate=10)
    assert wide.ttft_p99_s > 3 * mean.ttft_p99_s
    assert not estimate(input_tokens=[100, 130_000], memory_utilization=0.4).fits


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("trace.csv", "time,ContextTokens,GeneratedTokens\n0,700,1\n1,3000,90\n"),
        ("trace.csv", "\ufeffA day's requests\r\n\r\ncontexttokens;generatedtokens\r\n700;1\r\n3000;90\r\n"),
        (
            "trace.jsonl",
            '{"ContextTokens": 700, "GeneratedTokens": 1}\n{"ContextTokens": 3000, "GeneratedTokens": 90}\n',
        ),
    ],
)
def test_a_trace_is_read_from_a_files_columns(tmp_path, name, text):
    (path := tmp_path / name).write_text(text, encoding="utf-8")
    read = estimate(input_tokens=f"{path}:ContextTokens", output_tokens=f"{path}:GeneratedTokens")
    assert read == estimate(input_tokens=[700, 3000], output_tokens=[1, 90])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"request_rate": 0}, "request_rate must be at least"),
        ({"input_tokens": []}, "input_tokens is an empty trace"),
        ({"input_tokens": [1, 2], "output_tokens": [1, 2, 3]}, "input_tokens has 2 requests, but output_tokens 3"),
        ({"engine": "tgi"}, "choose from vllm, sglang, trtllm"),
        ({"request_rate": 1, "concurrency": 1}, "either as request_rate"),
        ({"replica": lm.Replica(tp=3)}, "does not divide the model's 32 heads"),
        ({"replica": lm.Replica(tp=2, ep=2)}, "has no experts"),
        ({"replica": lm.Replica(max_sequences=512, max_batch_tokens=256)}, "room for only 256 tokens"),
        ({"replica": lm.Replica(tp=4), "gpu": "2xH100"}, "takes 4 GPUs, but the cluster has 2"),
    ],
)
def test_bad_input_gets_its_cause(options, words):
    with pytest.raises(lm.InputError, match=words):
        estimate(**options)


def test_a_request_beyond_the_context_is_estimated_but_not_exported():
    with pytest.warns(lm.LoadmasterWarning, match="context is 131,072"):
        one = estimate(input_tokens=200_000)
    assert one.fits
    with pytest.raises(lm.InputError, match=r"200,200 tokens while llama-3.1-8b's context is 131,072"):
        one.export()
    stretched = builtin_config("llama-3.1-8b") | {"rope_scaling": {"rope_type": "linear", "factor": 2}}
    assert "--max-model-len 262144" in estimate(stretched, input_tokens=200_000).export()


@pytest.mark.parametrize("weights", [None, "bf16"])
def test_without_bf16_the_weights_run_as_fp16(weights):
    with pytest.warns(lm.LoadmasterWarning, match="T4 has no bf16, so the weights run as fp16"):
        one = estimate("qwen3-0.6b", "T4", weights=weights)
    assert one == estimate("qwen3-0.6b", "T4", weights="fp16")
    assert "--dtype float16" in one.export()


def test_one_that_does_not_fit_says_whether_smaller_batches_would():
    ones = [estimate("llama-3.1-70b", weights=weights) for weights in ("fp8", "bf16")]
    assert ["Smaller batch limits" in str(one) for one in ones] == [True, False]
    assert estimate("llama-3.1-70b", replica=lm.Replica(max_sequences=8, max_batch_tokens=512), weights="fp8").fits


def test_a_cache_has_the_names_that_engines_give_it():
    for own, names in (("auto", "bf16 bfloat16 fp16 float16"), ("fp8", "fp8_e4m3 fp8_e5m2 FP8")):
        assert all(estimate(kv_dtype=name) == estimate(kv_dtype=own) for name in names.split())


def test_any_spread_of_experts_is_estimated_and_only_vllms_export_refuses_it():
    ones = [estimate("mixtral-8x7b", replica=lm.Replica(tp=4, ep=2), engine=engine) for engine in ("vllm", "sglang")]
    assert ones[0].tpot_s == ones[1].tpot_s
    assert "--ep-size 2" in ones[1].export()
    with pytest.raises(lm.InputError, match="vLLM takes only 1 or tp x dp = 4"):
        ones[0].export()


@pytest.mark.parametrize("prompt", [1, 20, 100])
def test_short_prompts_wait_for_a_step_or_two_at_worst(prompt):
    lone, busy = (estimate(input_tokens=prompt, output_tokens=1, request_rate=rate) for rate in (1e-3, 50))
    assert lone.ttft_s < busy.ttft_p99_s < lone.ttft_s + 3 * estimate().tpot_s


def test_a_trace_may_be_bare_numbers_but_not_text(tmp_path):
    (path := tmp_path / "trace.txt").write_text("700\n3000\n")
    assert estimate(input_tokens=path) == estimate(input_tokens=[700, 3000])
    path.write_text('{"messages": [{"role": "user", "content": "Hello"}]}\n' * 2)
    with pytest.raises(lm.InputError, match=r"input_tokens, as FILE:COLUMN: .* choose from messages"):
        estimate(input_tokens=path)
    with pytest.raises(lm.InputError, match="holds text: a trace has numbers of tokens"):
        estimate(input_tokens=f"{path}:messages")


def test_published_runs(shared):
    folder, errors = shared / "inference", {"tpot_s": [], "output_tokens_per_s": []}
    with (folder / "measured_serving.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["load"] == "closed" and row["engine"] != "tgis"]
    for row in rows[::3]:
        one = lm.estimate_inference(
            folder / "models" / f"{row['model']}.json",
            row["gpu"],
            lm.Replica(**{key: int(row[key]) for key in ("tp", "pp", "dp", "ep")}),
            **{
                key: row[key] or None for key in ("input_tokens", "output_tokens", "concurrency", "weights", "kv_dtype")
            },
            engine=row["engine"].replace("nim", "trtllm"),
        )
        for name, own in errors.items():
            own += [abs(getattr(one, name) / float(row[name]) - 1)] if row[name] else []
    assert max(map(median, errors.values())) < 0.13
