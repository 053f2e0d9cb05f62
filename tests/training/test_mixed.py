"""Training on several types of GPU. The core's tests compare many more cases with brute force."""

import contextlib
import itertools
import json
import pickle
import re
import subprocess

import pytest
from printed import in_full

import loadmaster as lm
from loadmaster.cli import main

A, H = "A100-SXM-80GB", "H100-SXM"
JOB = {"seq_len": 4096, "global_batch": 96}
SMALL = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 8192, "num_attention_heads": 2}
SMALL |= {"num_hidden_layers": 6, "vocab_size": 32_000}


def planned(cluster, model="llama-3.1-8b", **options):
    return lm.plan_training(model, cluster, **JOB | options)


@pytest.fixture(scope="module")
def plan():
    return planned("8xH100+16xA100")


def test_layers_follow_speed_and_it_beats_the_plain_ways(plan):
    layout = plan.best.layout
    layers = dict.fromkeys((A, H), 0)
    for gpu, counts in zip(layout.stage_gpus, zip(*layout.layer_counts, strict=True), strict=True):
        layers[gpu] += sum(counts) / layout.stage_gpus.count(gpu)
    assert layers[H] > 1.7 * layers[A]
    assert (plan.best.gpus, plan.mixed.together) == (24, plan.best)
    assert plan.best.step_s < 0.85 * plan.mixed.evenly.step_s
    assert [(own.gpu, own.best.step_s) for own in plan.mixed.alone] == [
        (H, planned("8xH100").best.step_s),
        (A, planned("16xA100").best.step_s),
    ]
    assert any("mixed GPUs has been checked" in line for line in plan.assumptions)
    assert all(
        words in in_full(plan) for words in ("layers split evenly", f"8 {H} alone", "Number the nodes in this order:")
    )


def test_every_candidate_is_what_a_single_estimate_gives(plan):
    for number, candidate in enumerate(plan.candidates):
        assert lm.estimate_training("llama-3.1-8b", "8xH100+16xA100", candidate.layout, **JOB) == candidate
        assert plan.timeline(number).step_s == pytest.approx(candidate.step_s)
    assert lm.load_plan(json.loads(json.dumps(plan.to_dict()))) == pickle.loads(pickle.dumps(plan)) == plan


def test_it_equals_brute_force():
    job, cluster, times = {"seq_len": 2048, "global_batch": 4}, "1xH100+2xA100", []
    model = lm.Model.from_dict(SMALL)
    for stages in ([H, A], [A, H], [H, A, A], [A, A, H]):
        for vpp, micro_batch in itertools.product((1, 2), (1, 2, 4)):
            slots = vpp * len(stages)
            for cuts in itertools.combinations(range(7), slots - 1):
                counts = [b - a for a, b in itertools.pairwise((0, *cuts, 6))]
                rows = [counts[start : start + len(stages)] for start in range(0, slots, len(stages))]
                layout = lm.Layout(stage_gpus=stages, dp=1, micro_batch=micro_batch, layer_counts=rows)
                with contextlib.suppress(lm.InputError):
                    times.append(lm.estimate_training(model, cluster, layout, **job).step_s)
    mixed = lm.plan_training(model, cluster, **job).mixed
    assert (mixed.together.step_s, mixed.optimal) == (pytest.approx(min(times)), True)


def test_two_groups_of_one_type_are_one_group():
    groups = {"groups": [{"gpu": "H100", "count": 8}, {"gpu": "H100", "count": 16}]}
    assert planned(groups) == planned("8xH100+16xH100") == planned("24xH100")


def test_two_names_for_one_type_cost_only_the_network_between_them():
    twins = {"groups": [{"gpu": {"base": "H100", "name": name}, "count": 8} for name in ("left", "right")]}
    layout = {"tp": 2, "dp": 4, "micro_batch": 2, "layer_counts": [17, 15]}
    mixed = lm.estimate_training("llama-3.1-8b", twins, lm.Layout(stage_gpus=["left", "right"], **layout), **JOB)
    alike = lm.estimate_training("llama-3.1-8b", "16xH100", lm.Layout(**layout), **JOB)
    assert (mixed.step_s, mixed.memory, mixed.mfu, mixed.time) == (alike.step_s, alike.memory, alike.mfu, alike.time)


@pytest.mark.parametrize("framework", ["megatron", "torchtitan", "deepspeed", "nanotron"])
def test_adding_a_type_never_slows_the_plan(framework):
    clusters = itertools.accumulate(("8xH100", "+4xA100", "+8xV100"))
    times = [planned(cluster, framework=framework, top=1).best.step_s for cluster in clusters]
    assert times == sorted(times, reverse=True)


def test_it_says_when_slow_gpus_are_better_left_out():
    plan = planned("32xB200+2xL4")
    assert (plan.best.gpus, set(plan.best.layout.stage_gpus)) == (32, {"B200"})
    assert "It is better to leave the L4 out." in in_full(plan)
    assert "does not fit" in plan.mixed.alone[1].why_none
    assert plan.export().split("set -eu")[1] == planned("32xB200").export().split("set -eu")[1]


def test_a_smaller_gpu_gets_fewer_layers_at_the_same_speed():
    plan = planned("8xA100-SXM-40GB+8xA100-SXM-80GB", "qwen3-32b")
    stages = dict(zip(plan.best.layout.stage_gpus, plan.best.memory, strict=True))
    assert stages["A100-SXM-40GB"].total_bytes <= 40 * 2**30 < stages[A].total_bytes
    assert plan.best.peak_bytes <= plan.best.capacity_bytes


def test_a_setting_that_one_type_lacks_leaves_that_type_out():
    plan = planned("8xH100+8xA100", precision="fp8")
    assert (plan.mixed.together, plan.best.gpus) == (None, 8)
    assert "fp8" in plan.mixed.alone[1].why_none


def test_cost_and_energy_count_each_type_that_is_used():
    groups = [
        {"gpu": "H100", "count": 8, "price_per_gpu_hour": 3},
        {"gpu": "A100", "count": 17, "price_per_gpu_hour": 1},
    ]
    plan = planned({"groups": groups}, tokens="1B", stage_gpus="A100*2,H100")
    hours = plan.best.days * 24
    assert (plan.best.gpus, plan.best.layout.stage_gpus) == (24, (A, A, H))
    assert (plan.best.cost, plan.best.energy_j) == pytest.approx((40 * hours, (8 * 700 + 16 * 400) * hours * 3600))


@pytest.mark.parametrize("framework", ["megatron", "torchtitan", "mindformers", "nanotron"])
def test_an_export_has_the_rank_order(framework):
    plan = planned(
        "12xH100+6xA100", "mistral-7b", framework=framework, stage_gpus=[A, H, H], tp=2, cp=1, dp=3, global_batch=36
    )
    order = [f"stage 0 on {A}: ranks 0-5, node 0", f"stages 1-2 on {H}: ranks 6-17, nodes 1-2"]
    assert list(map(str, plan.rank_order())) == order
    text = plan.export()
    assert all(line in text for line in [*order, "cannot state which type of GPU"])
    if word := re.search(r"--nnodes 3 --nproc-per-node (.*) \\", text):
        script = f"for NODE_RANK in 0 1 2; do echo {word[1]}; done"
        assert subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout.split() == ["6", "8", "4"]
    assert bool(word) == (framework in ("megatron", "torchtitan"))


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"pp": 2}, "needs stage_gpus"),
        ({"stage_gpus": ["A100", "B200"]}, f"stage_gpus has 'B200', but the cluster has {H}, {A}"),
        ({"stage_gpus": [A, H, A]}, "stages together"),
        ({"stage_gpus": [A, H], "pp": 3}, "names 2 stages, but pp is 3"),
        ({"stage_gpus": [H, H, A], "tp": 8}, f"2 stages of 8 GPUs need more than the cluster's 8x{H}"),
        ({"stage_gpus": [H, A], "dp": 5}, "global_batch"),
        ({"stage_gpus": [1]}, "must name each stage's GPU"),
    ],
)
def test_a_wrong_layout_is_named(layout, message):
    with pytest.raises(lm.InputError, match=message):
        lm.estimate_training("llama-3.1-8b", "8xH100+16xA100", lm.Layout(**layout), **JOB)


@pytest.mark.parametrize(
    ("cluster", "options", "error", "message"),
    [
        ("1xH100+1xA100", {"model": "llama-3.1-70b"}, lm.InfeasibleError, "fits neither on"),
        ("8xH100+8xA100", {"price_per_gpu_hour": 2}, lm.InputError, "give each its own"),
        ("8xH100+8xA100", {"tp": 3}, lm.InputError, "alone or with others. On the first, no layout is legal"),
        ("8xH100+8xA100", {"zero": 7}, lm.InputError, "^zero"),
        ("8xH100+8xA100", {"stage_gpus": "H100*9,A100"}, lm.InputError, f"9 stages on {H}, but the cluster has only 8"),
        ("8xH100+8xA100", {"stage_gpus": [A, H], "framework": "deepspeed"}, lm.InputError, "no legal pipeline"),
        ("1xH100+1xA100+1xL4+1xB200+1xH200", {}, lm.InputError, "at most 4"),
    ],
)
def test_no_plan_comes_with_its_cause(cluster, options, error, message):
    with pytest.raises(error, match=message):
        planned(cluster, **options)


def test_the_command_line_pins_the_stages(capsys):
    line = (
        "train llama-3.1-8b --cluster 8xH100+16xA100 --seq-len 4096 --global-batch 96 --stage-gpus A100*2,H100 --json"
    )
    assert main(line.split()) == 0
    assert json.loads(capsys.readouterr().out) == planned("8xH100+16xA100", stage_gpus=[A, A, H]).to_dict()


def test_offloading_goes_over_the_slower_link_to_a_host():
    plan = planned("8xH100+8xA100", offload="optimizer", stage_gpus=[H, A], top=1)
    assert plan.settings.host_link_bytes_per_s == planned("8xA100", offload="optimizer").settings.host_link_bytes_per_s


def test_each_type_is_said_to_run_its_own_kernel(plan):
    kernels = [(line.split(":")[0], re.search(r"flash\d", line)[0]) for line in plan.assumptions if "flash" in line]
    assert kernels == [(H, "flash3"), (A, "flash2")]


def test_pinned_stages_still_show_their_rank_order():
    assert f"in this order:\n    stage 0 on {A}: ranks 0-7" in in_full(
        planned("8xH100+8xA100", stage_gpus=[A, H], top=1)
    )


@pytest.mark.parametrize(
    ("options", "why"),
    [({"framework": "deepspeed"}, "deepspeed@0.20 has no legal pipeline"), ({"precision": "fp8"}, "precision is fp8")],
)
def test_it_says_why_the_types_cannot_work_together(options, why):
    assert f"The types cannot work together: {why}" in in_full(planned("8xH100+8xA100", **options))


def test_a_generator_of_values_serves_every_search():
    assert planned("8xH100+8xA100", tp=(2**n for n in (1, 2)), top=1) == planned("8xH100+8xA100", tp=[2, 4], top=1)
