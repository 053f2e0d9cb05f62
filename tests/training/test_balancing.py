"""Balanced stages as users ask for them. The balancer also meets brute force in Rust, on random jobs."""

import itertools

import numpy as np
import pytest
from printed import in_full

import loadmaster as lm
from loadmaster.cli import main

JOB = {"seq_len": 8192, "global_batch": 64}
SMALL = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
SMALL |= {"num_key_value_heads": 8, "num_hidden_layers": 6, "vocab_size": 128256}
PINS = {"tp": 1, "cp": 1, "micro_batch": 1, "zero": 1}


def matrices(values, pp):
    return np.reshape(values, (-1, pp)).tolist()


@pytest.mark.parametrize("framework", ["megatron", "mindformers"])
@pytest.mark.parametrize(("pp", "vpp", "gib"), [(3, 1, 80), (3, 1, 33), (2, 1, 40), (2, 2, 42), (1, 1, 64)])
def test_a_pinned_layout_equals_brute_force(framework, pp, vpp, gib):
    model = lm.Model.load(SMALL)
    cluster = lm.Cluster.load({"gpu": {"base": "H100", "memory": f"{gib}GiB"}, "count": pp})
    job, pins, times = JOB | {"framework": framework}, PINS | {"pp": pp, "vpp": vpp}, []
    for counts in itertools.product(range(7), repeat=pp * vpp):
        if sum(counts) != 6 or 0 in counts[1:-1]:
            continue
        for redone in itertools.product(*(range(count + 1) for count in counts)):
            layout = lm.Layout(**pins, layer_counts=matrices(counts, pp), recompute_counts=matrices(redone, pp))
            if framework == "mindformers" or redone == tuple(min(count, max(redone)) for count in counts):
                estimate = lm.estimate_training(model, cluster, layout, **job)
                times += [estimate.step_s] * estimate.fits
    plan = lm.plan_training(model, cluster, **job, **pins, recompute=["none", "some"], headroom=0)
    assert plan.best.step_s == pytest.approx(min(times), rel=1e-11)
    assert plan.balance.lower_bound_s == plan.best.step_s


def test_the_head_gets_a_lighter_stage():
    plan = lm.plan_training("llama-3.1-8b", "8xH200", **JOB, **PINS, pp=8, vpp=1, recompute="none")
    assert plan.best.layout.layer_counts[0][-1] < 4
    assert plan.balance.even == lm.estimate_training("llama-3.1-8b", "8xH200", lm.Layout(**PINS, pp=8), **JOB)
    assert f"would take {plan.balance.even.step_s / plan.best.step_s - 1:.1%} longer. No placement is" in in_full(plan)


def test_a_vision_tower_stays_on_the_first_stage_and_displaces_layers():
    def first(patches):
        plan = lm.plan_training("qwen3-vl-8b", "4xH200", **JOB, **PINS, pp=4, vpp=1, image_patches=patches)
        return plan.best.layout.layer_counts[0][0]

    assert first(32768) < first(0)


def test_a_model_that_fits_only_when_balanced():
    job = JOB | PINS | {"pp": 4, "vpp": 1, "recompute": "none", "seq_len": 10240}
    with pytest.raises(lm.InfeasibleError) as even:
        lm.plan_training("llama-3.1-8b", "4xH100", **job, placement="even")
    assert even.value.nearest.layout.layer_counts == ((8, 8, 8, 8),)
    plan = lm.plan_training("llama-3.1-8b", "4xH100", **job)
    assert plan.best.layout.layer_counts[0][0] < 8
    assert "and not fit" in in_full(plan)


@pytest.mark.parametrize("framework", ["megatron", "torchtitan", "mindformers", "nanotron", "deepspeed"])
def test_every_candidate_can_be_stated_and_none_is_slower_than_an_even_one(framework):
    job = JOB | {"framework": framework}
    plan = lm.plan_training("llama-3.1-70b", "32xH100", **job)
    even = lm.plan_training(
        "llama-3.1-70b", "32xH100", **job, placement="even", recompute=["none", "selective", "full"]
    )
    for candidate, other in zip(plan.candidates, even.candidates, strict=False):
        assert lm.estimate_training("llama-3.1-70b", "32xH100", candidate.layout, **job) == candidate
        assert candidate.step_s <= other.step_s


def test_it_says_what_a_count_for_each_slot_would_gain():
    job = JOB | PINS | {"pp": 4, "vpp": 1, "seq_len": 16384, "zero": 0}
    plan = lm.plan_training("llama-3.1-8b", "4xH100", **job, framework="torchtitan", headroom=0)
    wished = plan.balance.per_slot_recompute
    assert wished.fits
    assert wished.step_s < 0.97 * plan.best.step_s
    assert f"cannot state, would save {1 - wished.step_s / plan.best.step_s:.1%}" in in_full(plan)
    with pytest.raises(lm.InputError, match="all layers or none"):
        lm.estimate_training(
            "llama-3.1-8b", "4xH100", wished.layout, seq_len=16384, global_batch=64, framework="torchtitan"
        )
    assert lm.plan_training("llama-3.1-8b", "4xH100", **job, framework="mindformers").balance.per_slot_recompute is None


@pytest.mark.parametrize(("options", "most"), [({"recompute": "full"}, 99), ({"recompute_layers": 2}, 2)])
def test_one_recomputation_for_all_candidates(options, most):
    for candidate in lm.plan_training("llama-3.1-8b", "8xH100", **JOB, **options).candidates:
        assert (np.minimum(candidate.layout.layer_counts, most) == candidate.layout.recompute_counts).all()


@pytest.mark.parametrize("framework", ["mindformers", "megatron", "torchtitan"])
def test_a_kept_placement_is_adapted_and_its_recomputation_rounded_up_to_what_can_be_stated(framework):
    tuned = ([1, 0, 0, -1], [4, 3, 2, 1])
    placement = lm.PipelinePlacement(32, *tuned)
    plan = lm.plan_training("llama-3.1-8b", "8xH100", **JOB, framework=framework, placement=placement, pp=[2, 8])
    assert lm.load_plan(plan.to_dict()) == plan
    for layout in (candidate.layout for candidate in plan.candidates):
        adapted = lm.adapt_pipeline(32, *tuned, pp=layout.pp, vpp=layout.vpp)
        most = {"mindformers": adapted.recompute_counts, "megatron": np.max(adapted.recompute_counts), "torchtitan": 32}
        assert layout.layer_counts == adapted.layer_counts
        assert (np.minimum(layout.layer_counts, most[framework]) == layout.recompute_counts).all()


def test_headroom_is_left_free():
    plan = lm.plan_training("llama-3.1-70b", "64xH100", **JOB, headroom="8GiB")
    assert all(each.capacity_bytes - each.peak_bytes >= 8 * 2**30 for each in plan.candidates)
    assert lm.estimate_training("llama-3.1-70b", "64xH100", plan.best.layout, **JOB) == plan.best
    with pytest.raises(lm.InfeasibleError) as refusal:
        lm.plan_training("llama-3.1-8b", "2xH100", **JOB, headroom="40GiB")
    nearest = refusal.value.nearest
    assert refusal.value.overshoot_bytes == nearest.peak_bytes + 40 * 2**30 - nearest.capacity_bytes > 0


def test_an_even_split_that_eats_the_headroom_is_not_called_faster():
    plan = lm.plan_training("qwen3-0.6b", "2xH100", seq_len=32768, global_batch=16, pp=2, headroom="43GiB")
    assert plan.balance.even.step_s < plan.best.step_s
    assert "and leave too little headroom" in in_full(plan)


def test_a_kept_placement_may_have_empty_slots_in_its_own_shape():
    job, kept = JOB | {"pp": 8, "vpp": 1}, lm.PipelinePlacement.from_counts([0, 1, 1, 1, 1, 1, 1, 0])
    assert lm.plan_training(SMALL, "8xH100", **job, placement=kept).best.layout.layer_counts == kept.layer_counts


def test_megatron_recomputes_multi_token_prediction_only_with_every_layer():
    def last_stage(counts):
        layout = lm.Layout(pp=2, ep=8, layer_counts=[46, 0], recompute_counts=counts)
        return lm.estimate_training("glm-4.5-air", "64xH200", layout, **JOB).memory[1].activations_bytes

    assert last_stage([45, 0]) > 2 * last_stage([46, 0])


def test_thorough_is_no_slower():
    job = JOB | {"pp": 4, "tp": 8, "vpp": [5, 7], "top": 1}
    default, thorough = (lm.plan_training("llama-3.1-70b", "64xH100", **job, effort=e) for e in ("default", "thorough"))
    assert thorough.balance.lower_bound_s <= thorough.best.step_s <= default.best.step_s


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"placement": "evn"}, "did you mean 'even'"),
        ({"placement": lm.PipelinePlacement(30, [0, 0])}, "for 30 layers, but llama-3.1-8b has 32"),
        ({"placement": lm.PipelinePlacement(32, [0, 0]), "layer_counts": [16, 16]}, "give one of them"),
        ({"placement": lm.PipelinePlacement(32, [0, 0]), "framework": "nanotron"}, "splits the layers itself"),
        (
            {"placement": lm.PipelinePlacement.front_loaded(32, pp=4), "framework": "mindformers"},
            "an empty virtual stage",
        ),
        ({"recompute": "some", "framework": "torchtitan"}, "all layers or none"),
        ({"recompute_layers": 2, "framework": "torchtitan"}, "all layers or none"),
        ({"recompute_layers": 2, "recompute": "selective"}, "leave out recompute"),
        ({"effort": "hard"}, "effort cannot be 'hard'"),
    ],
)
def test_a_wrong_choice_is_named(options, message):
    with pytest.raises(lm.InputError, match=message):
        lm.plan_training("llama-3.1-8b", "8xH100", **JOB, **options)


TRAIN = "train llama-3.1-8b --cluster 8xH100 --seq-len 8192 --global-batch 64"


@pytest.mark.parametrize(
    ("flags", "options", "shown"),
    [
        ("--placement even --recompute-layers 1", {"placement": "even", "recompute_layers": 1}, in_full),
        ("--offset [1,-1] --offset-recompute 2,0", {"placement": lm.PipelinePlacement(32, [1, -1], [2, 0])}, in_full),
        ("--export --candidate 2", {}, lambda plan: plan.export(1).rstrip("\n")),
        ("--pp 4 --timeline", {"pp": 4}, lambda plan: f"{plan.best.layout}\n{plan.timeline()}"),
    ],
)
def test_the_command_mirrors_it(flags, options, shown, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "10000" if shown is in_full else "80")
    assert main(f"{TRAIN} {flags} --verbose".split()) == 0
    assert capsys.readouterr().out == shown(lm.plan_training("llama-3.1-8b", "8xH100", **JOB, **options)) + "\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{TRAIN} --offset [1,x]", "--offset[1] must be a whole number"),
        (f"{TRAIN} --offset [1,1]", "offset sums to 2"),
        (f"{TRAIN} --offset-recompute true", "goes with --offset"),
        (f"{TRAIN} --export --json", "give one"),
        (f"{TRAIN} --candidate 2", "--export or --timeline"),
        (f"{TRAIN} --export --candidate 11", "the ranking has 10"),
        ("train --cluster 8xH100 --seq-len 8192", "required: MODEL, --global-batch"),
    ],
)
def test_a_wrong_command_is_named(line, message, capsys):
    assert main(line.split()) == 2
    assert message in capsys.readouterr().err
