"""The export for Megatron: its text, what it cannot state, and that it reads back."""

import os
import subprocess
import warnings
from pathlib import Path

import pytest
from msgspec.structs import replace
from run_files import improved, stated

import loadmaster as lm
from loadmaster.models.sources import builtin_config
from loadmaster.training.frameworks.framework import special_layers

GOLDEN = Path(__file__).with_name("golden")
OWN_SCRIPT = {"gemma-3-4b", "gemma-3-27b", "qwen3-vl-8b"}
PIPELINE = {"tp": 2, "cp": 1, "pp": 4, "vpp": 2, "micro_batch": 1, "zero": 1, "sequence_parallel": True}
PIPELINE["layer_counts"] = [[0, 5, 5, 5], [6, 6, 5, 0]]


def plan(model="llama-3.1-8b", cluster="16xH100", **options):
    return lm.plan_training(model, cluster, **{"seq_len": 1024, "global_batch": 128, "top": 3} | options)


def quietly(planned, candidate=0):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lm.LoadmasterWarning)
        return planned.export(candidate)


def read_back(planned, candidate, folder):
    (folder / "run.sh").write_text(quietly(planned, candidate))
    model = planned.model if planned.model.name in OWN_SCRIPT else None
    result = improved(folder / "run.sh", planned.cluster, model=model)
    today, wanted = result.current, planned.candidates[candidate]
    assert (today.layout, today.step_s, today.memory, result.caveats) == (
        wanted.layout,
        wanted.step_s,
        wanted.memory,
        (),
    )
    assert (result.plan.seq_len, result.plan.global_batch) == (planned.seq_len, planned.global_batch)
    assert result.plan.framework == planned.framework
    return result.plan


def test_a_whole_script():
    planned = plan(**PIPELINE, recompute_counts=[[0, 2, 2, 2], [2, 2, 2, 0]], tokens="1B")
    assert planned.export() == (GOLDEN / "megatron.sh").read_text()


@pytest.mark.parametrize("version", ["0.15", "0.16", "0.21"])
@pytest.mark.parametrize("name", [name for name in lm.Model.builtin_names() if not special_layers(lm.Model.load(name))])
def test_every_built_in_model_reads_back(name, version, tmp_path):
    model = lm.Model.load(name)
    gpus = 8 if model.parameters < 1e10 else 64 if model.parameters < 1.5e11 else 512
    pins = {"expert_tp": 1} if "oss" in name else {}
    planned = plan(model, f"{gpus}xH100", global_batch=4 * gpus, framework=f"megatron@{version}", **pins)
    for candidate in range(len(planned.candidates)):
        copy = read_back(planned, candidate, tmp_path).model
        if name in OWN_SCRIPT:
            with pytest.raises(lm.InputError, match="give only a part of it"):
                improved(tmp_path / "run.sh", planned.cluster)
        else:
            assert (copy.parameters, copy.layers, copy.mtp_layers) == (model.parameters, model.layers, model.mtp_layers)
            assert (copy.dropout, copy.design.router) == (model.dropout, model.design.router)


@pytest.mark.parametrize(
    "name",
    [
        "qwen3-next-80b-a3b",
        "nemotron-3-nano-30b-a3b",
        "nemotron-3-super-120b-a12b",
        "deepseek-v3.2",
        "deepseek-v4-flash",
    ],
)
def test_recent_families_read_back_and_need_the_newest_version(name, tmp_path):
    model, job = lm.Model.load(name), {"cluster": "512xB200", "global_batch": 2048, "top": 1}
    for pp in (1, 4):
        copy = read_back(plan(model, **job, pp=pp, expert_tp=1, overlap_ep=False), 0, tmp_path).model
        assert (copy.parameters, copy.layers, copy.design.router) == (
            model.parameters,
            model.layers,
            model.design.router,
        )
    with pytest.raises(lm.InputError, match=r"plan with megatron@0\.21"):
        plan(model, **job, framework="megatron@0.16")


@pytest.mark.parametrize(
    "options",
    [
        PIPELINE | {"recompute_counts": [[0, 5, 5, 5], [5, 5, 5, 0]]},
        PIPELINE | {"recompute": "full", "overlap": False},
        {"cp": 2, "overlap": False, "zero": 1},
        {"zero": 0, "precision": "fp16", "attention": "plain", "loss": "plain", "recompute": "selective"},
        {"precision": "fp16", "grad_precision": "fp16", "attention": "fused-softmax"},
        {"precision": "fp32"},
        {"precision": "fp8", "grad_precision": "bf16", "attention": "flash2"},
        {"zero": 2, "grad_precision": "bf16"},
        {"zero": 3, "dp_shard": 8},
        {"zero": 1, "dp": 8, "dp_shard": 2},
        {"cluster": "12xA100", "global_batch": 96},
        {"cluster": "16xB200", "zero": 3, "tp": 2},
        {"model": "qwen3-30b-a3b", "dispatcher": "deepep", "ep": 8, "recompute": "selective"},
        {"model": "qwen3-30b-a3b", "dispatcher": "deepep", "ep": 8, "framework": "megatron@0.15"},
    ],
    ids=str,
)
def test_every_setting_reads_back(options, tmp_path):
    read_back(plan(**options), 0, tmp_path)


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({"zero": 3, "dp_shard": 8}, {"--ckpt-format": "fsdp_dtensor", "CUDA_DEVICE_MAX_CONNECTIONS": None}),
        ({"cluster": "16xB200", "tp": 2, "zero": 1}, {"CUDA_DEVICE_MAX_CONNECTIONS": None}),
        ({"model": "qwen2.5-7b", "tp": 4}, {"--add-qkv-bias": "on", "--norm-epsilon": "1e-06"}),
        ({"model": "qwen3-0.6b", "tp": 4}, {"--padded-vocab-size": "152064", "--rotary-base": "1000000"}),
        ({"model": "llama-3.2-1b"}, {"--rope-scaling-factor": "32.0", "--untie-embeddings-and-output-weights": None}),
        ({"model": "gpt-oss-20b", "expert_tp": 1}, {"--window-size": "127,0", "--position-embedding-type": "yarn"}),
        ({"model": "gpt2"}, {"--normalization": "LayerNorm", "--hidden-dropout": "0.1", "--swiglu": None}),
        ({"model": "glm-4.5-air", "cluster": "64xH100"}, {"--rotary-percent": "0.5", "--mtp-num-layers": "1"}),
    ],
    ids=str,
)
def test_flags(options, flags):
    found = stated(plan(**options).export())
    assert {flag: found.get(flag) for flag in flags} == flags


SMALL = builtin_config("deepseek-v3") | {"hidden_size": 256, "n_routed_experts": 8, "n_group": 1, "topk_group": 1}


@pytest.mark.parametrize(
    ("counts", "mtp_layers", "text"),
    [
        ([[9, 11, 11, 10], [10, 10, 10, 9]], 0, "Et*9|t*11|t*11|(t*10|)*4t*9L"),
        ([[0, 2, 1, 0]], 1, "E|tt|t|mL"),
        ([[4, 0, 0, 0, 0]], 3, "Et*4|(|)*3m*3L"),
    ],
)
def test_layout_strings(counts, mtp_layers, text):
    model = SMALL | {"num_hidden_layers": sum(map(sum, counts)), "num_nextn_predict_layers": mtp_layers}
    planned = plan(model, f"{len(counts[0])}xH100", global_batch=20, layer_counts=counts)
    assert stated(quietly(planned))["--pipeline-model-parallel-layout"] == text


def test_layer_lists():
    assert stated(quietly(plan(SMALL)))["--moe-layer-freq"] == "([0]*3+[1]*58)"
    assert stated(quietly(plan("gpt-oss-20b")))["--window-attn-skip-freq"] == "([1]*1+[0]*1)*12"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "chunked"}, "megatron has no chunked loss: plan with loss fused or plain"),
        ({"attention": "flash1"}, "no flash1 attention"),
        ({"model": "gpt2", "seq_len": 2048}, "gpt2 has 1024 learned positions, too few for seq_len=2048"),
        ({"model": "gpt-oss-20b", "expert_tp": 2}, "fixed-expert-tp"),
        ({"model": builtin_config("llama-3.2-1b") | {"v_head_dim": 32}}, "cannot state the layers"),
    ],
    ids=range(5),
)
def test_what_cannot_run_is_refused(options, message):
    with pytest.raises(lm.InputError, match=message):
        plan(**options).export()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "qwen3-vl-8b"}, "without its vision tower"),
        ({"model": builtin_config("llama-3.2-1b") | {"model_type": "granite"}}, "the granite family"),
        ({"model": builtin_config("llama-3.2-1b") | {"rope_theta": None}}, "add --rotary-base"),
        ({"model": "llama-3.2-1b", "framework": "megatron@0.16"}, "stretched 8 times, not 32"),
        ({"model": "gpt-oss-20b", "framework": "megatron@0.16", "expert_tp": 1}, "not stretched"),
    ],
    ids=range(5),
)
def test_what_runs_otherwise_is_said(options, message):
    with pytest.warns(lm.LoadmasterWarning, match=message):
        assert message in plan(**options).export().replace("\n# ", " ")


@pytest.mark.skipif(os.name == "nt", reason="needs a POSIX shell")
def test_the_shell_passes_on_the_layout_and_the_users_arguments(tmp_path, with_torchrun):
    model = replace(lm.Model.load("llama-3.1-8b"), name="a'b\n$(touch name)")
    (tmp_path / "run.sh").write_text(plan(model, **PIPELINE).export())
    environment = {"PATH": with_torchrun, "NODE_RANK": "0", "MASTER_ADDR": "node0"}
    done = subprocess.run(["sh", "run.sh", "a b"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    words = done.stdout.splitlines()
    assert (words[words.index("--pipeline-model-parallel-layout") + 1], words[-1]) == ("E|(t*5|)*3t*6|t*6|t*5|L", "a b")
    assert not (tmp_path / "name").exists()
