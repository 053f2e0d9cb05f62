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
def test_a_plan_says_at_once_that_it_has_no_export(framework, model, options, why):
    with pytest.warns(lm.LoadmasterWarning, match=why) as warned:
        plan = lm.plan_training(model, "8xH100", **JOB, framework=framework, **options)
    with pytest.raises(lm.InputError) as refused:
        plan.export()
    assert [str(each.message) for each in warned] == [f"this plan cannot be exported: {refused.value}"]
    assert str(warned[0].message) in plan.assumptions


def test_what_only_runs_otherwise_warns_only_at_export():
    plan = lm.plan_training("llama-3.2-1b", "8xH100", **JOB, framework="nanotron")
    with pytest.warns(lm.LoadmasterWarning, match="differs from the plan"):
        plan.export()


def test_sizing_says_so_once_for_all_its_searches(capsys):
    job = "size qwen3-0.6b --gpus H100 --seq-len 2048 --global-batch 32 --tokens 1B --deadline 1h --framework nanotron"
    assert main(job.split()) == 0
    assert "".join(capsys.readouterr()).count("cannot be exported") == 1
