"""A run of `epochs`, against the steps that the plan's own sampler really takes."""

import math
import re

import numpy as np
import pytest

import loadmaster as lm
from loadmaster.cli import main

LENGTHS = np.random.default_rng(0).lognormal(5.5, 0.8, 3000).astype(int).clip(1, 1024)
JOB = {"seq_len": 1024, "global_batch": 16, "lengths": LENGTHS}


def sampled_steps(plan):
    return len(list(plan.sampler(0))) // plan.best.micro_batches


@pytest.mark.filterwarnings("ignore:whole steps take")
@pytest.mark.parametrize("epochs", [1, 3, 0.3])
@pytest.mark.parametrize("lengths", [LENGTHS, LENGTHS[:70], LENGTHS[:5]], ids=len)
def test_the_run_is_the_samplers_steps(epochs, lengths):
    job = JOB | {"lengths": lengths, "epochs": epochs, "goodput": 0.8, "price_per_gpu_hour": 2}
    plan = lm.plan_training("gpt2", "2xA100", **job)
    hours = math.ceil(epochs * sampled_steps(plan)) * plan.best.step_s / 0.8 / 3600
    assert (plan.best.days, plan.best.gpu_hours, plan.best.cost) == pytest.approx((hours / 24, 2 * hours, 4 * hours))
    assert (plan.epochs, plan.tokens) == (epochs, math.ceil(epochs * lengths.sum()))
    assert lm.estimate_training("gpt2", "2xA100", plan.best.layout, **job).cost == plan.best.cost


@pytest.mark.parametrize(
    ("framework", "key"), [("megatron", "--train-iters"), ("torchtitan", "steps"), ("transformers", "max_steps")]
)
def test_the_export_takes_those_steps_after_saving_too(framework, key, tmp_path):
    plan = lm.plan_training("llama-3.2-1b", "2xA100", **JOB, epochs=2.5, framework=framework)
    plan.save(tmp_path / "plan.json")
    export = lm.load_plan(tmp_path / "plan.json").export()
    assert re.search(rf"{key}\W+{math.ceil(2.5 * sampled_steps(plan))}\b", export)


def test_a_cluster_is_sized_for_epochs():
    job = JOB | {"global_batch": 64, "epochs": 200}
    days = {gpus: lm.plan_training("gpt2", f"{gpus}xA100", **job).best.days for gpus in (1, 2, 4)}
    sizing = lm.size_cluster("gpt2", "A100", **job, deadline=f"{1.01 * days[4] * 86_400:.0f}s")
    assert days[2] > 1.01 * days[4]
    assert (sizing.best.gpus, sizing.best.days, sizing.plan.epochs) == (4, days[4], 200)
    with pytest.raises(lm.InfeasibleError, match=r"train for 99\.5 epochs"):
        lm.size_cluster("gpt2", "1xA100", **job, deadline=f"{days[1] * 43_200:.3f}s")


def test_a_sweep_of_epochs():
    fixed = JOB | {"model": "gpt2", "cluster": "1xA100"}
    one, two = lm.sweep({"planner": "training", "fixed": fixed, "grid": {"epochs": [1, 2]}}).rows
    assert two["days"] == pytest.approx(2 * one["days"])


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("train --cluster 1xA100 --lengths a.txt --epochs 3", 0, "900 tokens in 3 epochs at 90% goodput"),
        ("size --gpus A100 --deadline 1h --lengths a.txt --epochs 3", 0, "900 tokens"),
        ("train --cluster 1xA100 --epochs 3", 2, "--epochs goes with --lengths, and in place of --tokens"),
        ("train --cluster 1xA100 --lengths a.txt --epochs 3 --tokens 1B", 2, "in place of --tokens"),
        ("size --gpus A100 --deadline 1h --epochs 3", 2, "--epochs goes with --lengths"),
        ("size --gpus A100 --deadline 1h", 2, "give the run's --tokens, or its --epochs over --lengths"),
    ],
)
def test_the_commands(flags, status, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("100\n200\n")
    command, *rest = flags.split()
    assert main([command, "gpt2", "--seq-len", "512", "--global-batch", "2", *rest, "--verbose"]) == status
    assert words in "".join(capsys.readouterr())
