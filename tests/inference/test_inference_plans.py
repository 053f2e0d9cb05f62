"""The search against trying everything, and a plan's exports, command, sweep and workflow stage."""

import itertools
import json
import random
import shlex
import subprocess

import manual
import pytest

import loadmaster as lm
from loadmaster.cli import main
from loadmaster.models.sources import builtin_config

PRICES = {"H100": 2.5, "H200": 3.2, "L40S": 0.9}
JOB = {"input_tokens": 4000, "output_tokens": 500, "weights": "fp8"}
LIMITS = {"ttft_s": 2, "tpot_s": 0.03}
INFER = "infer llama-3.1-70b --gpu H100,H200 --input-tokens 4000 --output-tokens 500 --weights fp8"


def plan(model="llama-3.1-70b", gpu="H100", **options):
    return lm.plan_inference(model, gpu, **JOB | {"request_rate": 20, "limits": LIMITS} | options)


def meets(model, gpu, replica, rate, limits, **job):
    try:
        one = lm.estimate_inference(model, gpu, replica, request_rate=rate, **job)
    except lm.InputError:
        return False
    return (
        one.fits and not one.saturated and all(getattr(one, name) <= most * 1.000001 for name, most in limits.items())
    )


@pytest.mark.parametrize("seed", range(24))
def test_no_replica_is_cheaper_than_the_plan(seed):
    draw = random.Random(seed)
    model = lm.Model.load(
        draw.choice(["llama-3.1-8b", "qwen3-32b", "qwen3-30b-a3b", "qwen3.5-35b-a3b", "gpt-oss-120b"])
    )
    prompts = draw.choice([300, 2000, 9000, [200, 900, 1000, 12_000]])
    job = {
        "input_tokens": prompts,
        "output_tokens": draw.choice([1, 60, 800]),
        "engine": draw.choice(["vllm", "sglang"]),
    }
    limits = dict(draw.sample([("ttft_s", 0.8), ("ttft_p99_s", 2), ("tpot_s", draw.choice([0.015, 0.05]))], seed % 4))
    rate = draw.choice([0.5, 30, 400])
    found = lm.plan_inference(model, [*PRICES], prices=PRICES, request_rate=rate, limits=limits, top=3, **job)
    assert [one.cost_per_hour for one in found.candidates] == sorted(one.cost_per_hour for one in found.candidates)
    for one in found.candidates:
        assert meets(model, one.gpu, one.replica, rate / 0.8 / one.replicas, limits, **job)
        assert one.estimate == lm.estimate_inference(
            model, one.gpu, one.replica, request_rate=rate / one.replicas, **job
        )
    widths = [(tp, pp, 1) for tp in (1, 2, 4, 8) for pp in (1, 2)] + [(1, 1, 2), (2, 1, 2), (1, 1, 8)]
    for (gpu, price), (tp, pp, dp), tokens in itertools.product(PRICES.items(), widths, (1024, 4096, 16384)):
        fewer = int((found.best.cost_per_hour - 1e-6) / (price * tp * pp * dp))
        if fewer and (dp == 1 or model.active_parameters < model.parameters):
            for ep, sequences in itertools.product({1, tp * dp}, (64, 256)):
                replica = lm.Replica(tp=tp, pp=pp, dp=dp, ep=ep, max_sequences=sequences, max_batch_tokens=tokens)
                assert not meets(model, gpu, replica, rate / 0.8 / fewer, limits, **job), (gpu, replica)


def test_costs_the_baseline_and_the_frontier():
    found = plan(gpu=[*PRICES], prices=PRICES)
    best, points = found.best, found.frontier
    assert best.cost_per_hour == pytest.approx(best.replicas * best.replica.gpus * PRICES[best.gpu.partition("-")[0]])
    assert best.cost_per_million_tokens == pytest.approx(best.cost_per_hour / (3600 * 20 * 500) * 1e6)
    assert (best.limited_by, found.baseline.replica.max_batch_tokens) == ("tpot_s", 8192)
    assert found.baseline.gpus >= best.gpus
    assert points[0].cost_per_hour <= best.cost_per_hour < points[-1].cost_per_hour
    assert all(a.cost_per_hour < b.cost_per_hour and a.latency_s > b.latency_s for a, b in itertools.pairwise(points))
    assert {one.reason for one in found.rejected} == {"memory", "tpot_s"}
    assert lm.load_plan(json.loads(json.dumps(found.to_dict()))) == found
    assert max(map(len, str(found).splitlines())) <= 80


def test_pins_and_a_clusters_price_apply():
    found = plan(gpu={"gpu": "H100", "count": 200, "price_per_gpu_hour": 2}, tp=[2, 8], pp=1, max_sequences=100)
    assert {(one.replica.tp, one.replica.max_sequences) for one in found.candidates} == {(2, 100), (8, 100)}
    assert found.best.cost_per_hour == 2 * found.best.gpus


@pytest.mark.parametrize("pins", [{}, {"max_batch_tokens": [512, 8192]}])
def test_a_step_has_room_for_pinned_sequences(pins):
    found = plan("llama-3.1-8b", max_sequences=3000, **pins)
    assert {one.replica.max_sequences for one in (*found.candidates, *found.frontier)} == {3000}


def test_limits_have_the_names_that_benchmarks_give_them():
    assert plan(limits={"p99_ttft": "3s", "ITL (ms)": 30}).limits == {"ttft_p99_s": 3, "tpot_s": 0.03}


@pytest.mark.parametrize(
    ("model", "gpu", "rate", "gpus"),
    [("llama-3.1-70b", "3xA100", 0.2, 3), ("llama-3.1-70b", "6xRTX-5090", 0.01, 6), ("glm-5", "H100", 0.1, 24)],
)
def test_a_pipeline_need_not_be_a_power_of_two(model, gpu, rate, gpus):
    best = plan(model, gpu, request_rate=rate, limits=None, weights="bf16").best
    assert (best.gpus, best.replica.pp % 3) == (gpus, 0)


def test_a_gpu_without_bf16_does_not_change_the_others():
    best = plan("llama-3.1-8b", ["H100", "T4"], weights=None).best
    assert (best.gpu, best.estimate.deployment.weights) == ("H100-SXM", "bf16")


@pytest.mark.parametrize(
    ("model", "gpu", "options", "words"),
    [
        ("gpt-oss-20b", "T4", {"weights": None}, "vLLM cannot run mxfp4 weights on T4"),
        ("qwen3-0.6b", "V100", {}, "vLLM cannot run fp8 weights on V100"),
        ("qwen3-0.6b", "T4", {"kv_dtype": "fp8"}, "vLLM cannot run an fp8 cache on T4"),
        ("qwen3-0.6b", "V100", {"engine": "sglang", "weights": "fp16"}, "SGLang does not run on V100"),
        ("gemma-3-4b", "T4", {"weights": "int4"}, "vLLM refuses fp16 for gemma-3-4b, and T4 has no bf16"),
    ],
)
def test_what_an_engine_would_not_start_is_estimated_but_neither_planned_nor_exported(model, gpu, options, words):
    job = JOB | {"input_tokens": 100} | options
    one = lm.estimate_inference(model, gpu, lm.Replica(tp=2), concurrency=1, **job)
    assert words in " ".join(str(one).split())
    for refused in (one.export, lambda: plan(model, gpu, **job)):
        with pytest.raises(lm.InputError, match=words):
            refused()
    with pytest.warns(lm.LoadmasterWarning, match=f"{words}.* left out"):
        assert {one.gpu for one in plan(model, [gpu, "L40S"], **job).candidates} == {"L40S"}
    with pytest.warns(lm.LoadmasterWarning, match=f"{words}.* left out"):
        lm.Workflow.load(workflow(model=model, **job) | {"gpus": {gpu: {}, "H100": {}}})


def test_slices_keep_a_checkpoints_blocks_whole():
    config = builtin_config("qwen3-235b-a22b") | {"quantization_config": {"quant_method": "fp8"}}

    def slices(model, **options):  # Of experts that are 12 blocks wide.
        ones = plan(model, "H200", limits=None, top=1000, **options).candidates
        return max(one.replica.tp * one.replica.dp // one.replica.ep for one in ones)

    assert [slices(config, engine="sglang"), slices(config), slices("qwen3-235b-a22b")] == [4, 16, 64]
    assert slices(config, engine="sglang", tp=8, ep=1) >= 8


def test_vllm_gets_batch_limits_that_it_starts_with():
    assert min(one.replica.max_batch_tokens for one in plan("gemma-4-31b", "A100", limits=None).candidates) > 2496
    assert "--max-num-batched-tokens 2496" in exported("gemma-4-31b", gpu="A100")
    one = lm.estimate_inference("qwen3.5-27b", "H100", lm.Replica(), concurrency=1000, **JOB | {"weights": "bf16"})
    flags = one.export().split()
    states = one.kv_bytes / (48 * 48 * 128 * 128 * 4)  # Layers, heads, and a square matrix in fp32.
    assert one.batch_size < int(flags[flags.index("--max-num-seqs") + 1]) <= states < one.replica.max_sequences


def test_nodes_share_a_replica_equally():
    assert "--nnodes 4 " in exported(replica={"tp": 2, "pp": 8}, gpu={"base": "H200", "gpus_per_node": 6})


def test_separate_workers_share_the_limit_on_ttft():
    best = plan(disaggregate=True, request_rate=100).best
    assert best.gpus < plan(request_rate=100).best.gpus
    prefill, decode = (
        lm.estimate_inference("llama-3.1-70b", "H100", pool.replica, request_rate=125 / pool.replicas, **JOB)
        for pool in (best.prefill, best)
    )
    assert prefill.ttft_s + decode.ttft_s <= 2
    assert decode.tpot_s <= 0.03
    assert best.replica.max_batch_tokens == 1024  # vLLM's default number of sequences, each with one token.
    assert best.gpus == best.replicas * best.replica.gpus + best.prefill.replicas * best.prefill.replica.gpus
    assert best.export().index("kv_producer") < best.export().index("kv_consumer")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "deepseek-v3", "gpu": "T4", "tp": 8, "pp": 1, "dp": 1}, r"fit no replica: .* short on each GPU"),
        ({"limits": {"tpot": "2ms"}}, r"limit of 2 ms on TPOT: the nearest, tp=8 on H100-SXM, takes [\d.]+ ms"),
        ({"gpu": "8xH100"}, r"within these limits takes at least 48 GPUs, as tp=\d on H100-SXM, but the cluster has 8"),
        ({"gpu": "2xL40S", "weights": "bf16", "limits": None}, r"take 4 L40S at any rate, .* weights=fp8"),
    ],
)
def test_when_nothing_will_do_it_names_what_came_nearest(options, words):
    with pytest.raises(lm.InfeasibleError, match=words) as refusal:
        plan(**options)
    assert isinstance(refusal.value.nearest, lm.InferenceEstimate)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"limits": {"tpot": 30}}, "with its unit"),
        ({"limits": {"ttff_s": 1}}, "did you mean 'ttft_s'"),
        ({"gpu": ["H100", "H200"], "prices": {"H100": 2}}, "prices has none for H200"),
        ({"prices": {"A100": 2}}, "A100-SXM-80GB is not among the GPUs"),
        ({"model": "mixtral-8x7b", "tp": 4, "dp": 1, "ep": 2}, "takes only 1 or tp x dp = 4"),
        ({"max_sequences": 512, "max_batch_tokens": 256}, "room for only 256 tokens"),
        ({"tp": 3}, "does not divide the model's 64 heads"),
        ({"tp": range(1, 200), "pp": range(1, 80)}, "at most 10,000 are tried"),
    ],
)
def test_bad_input_gets_its_cause(options, words):
    with pytest.raises(lm.InputError, match=words):
        plan(**options)


def exported(model="mixtral-8x7b", replica=(), gpu="H200", **options):
    layout = lm.Replica(**{"tp": 4} | dict(replica))
    return lm.estimate_inference(model, gpu, layout, concurrency=1, **JOB | options).export()


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_export_states_every_setting(engine):
    fields = {"tp": 2, "pp": 2, "dp": 2, "ep": 4, "max_sequences": 9, "max_batch_tokens": 4096, "role": "decode"}
    options = [{"weights": one} for one in ("bf16", "fp16", "int4", "nvfp4", "mxfp4")]
    options += [{"kv_dtype": "fp8"}, {"memory_utilization": 0.8}, {}, *({"replica": [one]} for one in fields.items())]
    assert len({exported(engine=engine, **one) for one in options}) == len(options)


def test_a_checkpoints_path_stays_one_word(tmp_path):
    (folder := tmp_path / "$(touch x) 'a'").mkdir()
    config = {"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 512, "num_attention_heads": 8}
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 1024, "vocab_size": 1000}))
    script = 'vllm() { printf "%s\\n" "$@"; }\n' + exported(folder, input_tokens=9)
    assert subprocess.check_output(["sh", "-c", script], text=True, cwd=tmp_path).splitlines()[1] == str(folder)


def test_a_format_that_the_checkpoint_lacks_takes_one_of_its_own():
    assert "mistralai/Mixtral" in exported(weights="fp8")
    assert "${MODEL:?" in exported(weights="int4")
    assert "${MODEL:?" in exported("gpt-oss-20b", weights="bf16")
    with pytest.raises(lm.InputError, match="no export for TensorRT-LLM"):
        exported(engine="trtllm")


def test_the_command_line_mirrors_python(capsys):
    def printed(flags):
        assert main(shlex.split(f"{INFER} {flags}")) == 0
        return capsys.readouterr().out

    found = plan(gpu=["H100", "H200"], prices={"H100": 2.5, "H200": 3.2})
    flags = "--request-rate 20 --limits ttft=2s,tpot=30ms --prices H100=2.5 --prices H200=3.2"
    assert (json.loads(printed(f"{flags} --json")), printed(f"{flags} --export")) == (found.to_dict(), found.export())
    one = lm.estimate_inference("llama-3.1-70b", "H200", lm.Replica(tp=2), concurrency=32, **JOB)
    assert main(shlex.split(f"{INFER.replace('H100,', '')} --tp 2 --concurrency 32 --verbose")) == 0
    assert capsys.readouterr().out == f"{one.details()}\n"
    assert main(["serve", "llama-3.1-70b"]) == 2
    assert "loadmaster infer" in capsys.readouterr().err


def test_a_sweeps_rows_are_the_single_plans():
    fixed = {"model": "llama-3.1-70b", "request_rate": 20, "prices": {"H100": 2.5}, "gpu": "H100", **JOB}
    rows = lm.sweep({"planner": "inference", "fixed": fixed, "grid": {"limits.tpot": ["1ms", "30ms"]}}).rows
    best = plan(limits={"tpot_s": 0.03}, prices={"H100": 2.5}).best
    assert [row["status"] for row in rows] == ["infeasible", "ok"]
    assert (rows[1]["cost_per_hour"], rows[1]["tpot_s"]) == (best.cost_per_hour, best.tpot_s)


def test_a_sweeps_trace_lies_beside_its_spec(tmp_path):
    (tmp_path / "trace.csv").write_text("prompt,output_tokens\n900,40\n7000,300\n")
    fixed = {"model": "llama-3.1-70b", "gpu": "H100", "input_tokens": "trace.csv:prompt", "output_tokens": "trace.csv"}
    spec = {"planner": "inference", "fixed": fixed, "grid": {"request_rate": [20]}}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    alone = plan(input_tokens=[900, 7000], output_tokens=[40, 300], weights=None, limits=None)
    assert lm.sweep(tmp_path / "spec.json").rows[0]["ttft_s"] == alone.best.ttft_s


def workflow(**keys):
    stage = {"name": "answer", "model": "llama-3.1-70b", "limits": LIMITS, **JOB} | keys
    return {"gpus": {"H100": {"price_per_hour": 2.5}}, "stages": [stage]}


def test_a_stage_that_names_a_model_is_scaled_as_it_is_planned_alone():
    served = lm.plan_serving(workflow(units=2), "16xH100", objective="time")
    lone = lm.estimate_inference("llama-3.1-70b", "H100", lm.Replica(tp=8), concurrency=1, **JOB)
    assert served.metrics.time_s == pytest.approx(lone.ttft_s + 499 * lone.tpot_s)
    scaled, alone = lm.load_plan(served.to_dict()).scale(10 * 60), plan().best
    (stage,) = scaled.stages
    assert (stage.replicas, stage.gpus, stage.launch) == (alone.replicas, alone.gpus, alone.estimate.export())
    assert scaled.cost_per_hour == 2.5 * 8 * -(-alone.gpus // 8)


def test_a_stage_that_names_a_model_runs_on_a_gpu_that_only_the_fleet_names():
    listed = workflow() | {"gpus": {"H200": {}}}
    served, expected = (lm.plan_serving(one, "8xH200", objective="time") for one in (workflow(), listed))
    assert served.metrics.time_s == expected.metrics.time_s
    assert lm.load_plan(served.to_dict()).scale(600).stages == expected.scale(600).stages


def test_a_mix_of_lengths_is_scaled_as_a_trace():
    choices = {"short": {"set": {"prompt": 1000}}, "long": {"set": {"prompt": 9000}}}
    described = workflow(input_tokens="prompt") | {
        "parameters": {"prompt": 1},
        "variants": {"kind": {"choices": choices}},
    }
    scaled = lm.plan_serving(described, "8xH100").scale(1200, mix={"kind": {"short": 3, "long": 1}})
    assert scaled.stages[0].gpus == plan(input_tokens=[1000] * 3 + [9000]).best.gpus


def test_a_workflow_keeps_its_models_shape():
    loaded = lm.Workflow.load(manual.ROOT / "examples/rag.yaml")
    assert lm.Workflow.load(json.loads(json.dumps(loaded.to_dict()))).changed(passages=2) == loaded.changed(passages=2)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"output_tokens": None}, "it has model, so it also needs output_tokens"),
        ({"engine": "tgi"}, "engine cannot be 'tgi'"),
        ({"limits": {"tpot": "1ms"}}, "on no number of H100 does one request"),
        ({"time_s": 1}, "it uses no GPU, so it cannot have model"),
    ],
)
def test_a_bad_stage_gets_its_cause(keys, words):
    with pytest.raises(lm.InputError, match=f"stage 'answer'.*{words}"):
        lm.Workflow.load(workflow(**keys))
