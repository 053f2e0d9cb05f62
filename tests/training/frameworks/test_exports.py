"""What holds for the export of every framework."""

import pytest

import loadmaster as lm
from loadmaster.cli import main

JOB = {"seq_len": 2048, "global_batch": 32}


@pytest.mark.parametrize(
    ("framework", "model", "options", "why"),
    [
        ("megatron", "gpt2", {}, "1024 learned positions"),
        ("torchtitan", "qwen2.5-7b", {}, "is a qwen2"),
        ("deepspeed", "llama-3.2-1b", {"precision": "fp8"}, "no precision fp8"),
        ("transformers", "llama-3.2-1b", {"loss": "fused"}, "no fused loss"),
        ("mindformers", "qwen3-vl-8b", {}, "its vision tower"),
        ("nanotron", "qwen3-0.6b", {}, "its query and key norms"),
    ],
)
def test_what_has_no_export_is_estimated_but_not_ranked(framework, model, options, why):
    for cluster in ("8xH100", "1xL4"):  # That nothing fits is the lesser trouble.
        with pytest.raises(lm.InputError, match=why):
            lm.plan_training(model, cluster, **JOB, framework=framework, **options)
    assert lm.estimate_training(model, "8xH100", lm.Layout(), **JOB, framework=framework, **options).step_s > 0


def test_what_only_runs_otherwise_warns_only_at_export():
    plan = lm.plan_training("llama-3.2-1b", "8xH100", **JOB, framework="nanotron")
    with pytest.warns(lm.LoadmasterWarning, match="differs from the plan"):
        plan.export()


def test_nor_is_it_sized(capsys):
    job = "size qwen3-0.6b --gpus H100 --seq-len 2048 --global-batch 32 --tokens 1B --deadline 1h --framework nanotron"
    assert main(job.split()) == 2
    assert "its query and key norms" in capsys.readouterr().err
