"""What the export for torchtitan says, and what it refuses. `tests/heavy/exports` has torchtitan read it."""

import ast
import re

import pytest

import loadmaster as lm

SMALL = {"model_type": "llama", "hidden_size": 256, "num_hidden_layers": 4, "intermediate_size": 512}
SMALL |= {"vocab_size": 1024, "num_attention_heads": 8, "rope_theta": 12345, "rms_norm_eps": 1e-6}
PLAIN = {"tp": 1, "cp": 1, "pp": 1, "zero": 3, "dp_shard": 8, "micro_batch": 1}


def export(model="llama-3.1-8b", cluster="8xH100", seq_len=2048, **options):
    job = {"seq_len": seq_len, "global_batch": 32, "framework": "torchtitan"}
    return lm.plan_training(model, cluster, **job, **(PLAIN | options)).export()


def test_virtual_stages_follow_the_model_with_its_ends():
    text = export(SMALL | {"num_hidden_layers": 3}, pp=2, vpp=2, dp_shard=4, layer_counts=[[0, 2], [1, 0]])
    assert ast.literal_eval(re.search(r"per_model_part=(\[.*?\n +\]),", text, re.DOTALL)[1]) == [
        ["tok_embeddings"],
        ["layers.0", "layers.1"],
        ["layers.2"],
        ["norm", "lm_head"],
    ]


@pytest.mark.parametrize(("schedule", "name"), [("zbv", "ZBVZeroBubble"), ("dualpipev", "DualPipeV")])
def test_a_v_comes_back_to_the_first_stage_and_is_not_compiled(schedule, name):
    text = export(SMALL, pp=2, dp_shard=4, schedule=schedule, layer_counts=[[1, 2], [0, 1]])
    assert ast.literal_eval(re.search(r"per_model_part=(\[.*?\n +\]),", text, re.DOTALL)[1]) == [
        ["tok_embeddings", "layers.0"],
        ["layers.1", "layers.2"],
        ["layers.3"],
        ["norm", "lm_head"],
    ]
    assert all(words in text for words in (f'schedule="{name}"', "enable=False", '"varlen"', "checkpoint=None"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"recompute": "full"}, "split-recompute"),
        ({"recompute": "selective"}, "split-recompute"),
        ({"cp": 2, "dp_shard": 2}, "uncompiled-schedule"),
        ({"precision": "fp8"}, "uncompiled-schedule"),
        ({"loss": "chunked"}, "split-loss"),
        ({"vpp": 3}, "schedule-chunks"),
        ({"schedule": "dualpipev", "micro_batch": 4}, "paired-micro-batches"),
        ({"layer_counts": [[1, 2], [1, 0]]}, "empty virtual stage"),
    ],
)
def test_what_a_v_cannot_run_is_refused(options, words):
    with pytest.raises(lm.InputError, match=words):
        export(SMALL, **{"pp": 2, "dp_shard": 4, "schedule": "zbv"} | options)


def test_a_v_trades_compiling_and_memory_for_its_bubble():
    job = {"seq_len": 4096, "global_batch": 8, "framework": "torchtitan", "pp": 4, "micro_batch": 1}
    usual, v = (lm.plan_training("llama-3.1-8b", "4xH200", **job, schedule=name).best for name in ("1f1b", "zbv"))
    assert v.time.bubble_s < usual.time.bubble_s / 2
    assert v.memory[-1].activations_bytes > 4 * usual.memory[-1].activations_bytes
    assert [stage.logits_bytes > 0 for stage in v.memory] == [True, False, False, False]
    assert sum(s.weights_bytes for s in v.memory) == pytest.approx(sum(s.weights_bytes for s in usual.memory))
    job = {"seq_len": 4096, "global_batch": 8, "framework": "torchtitan"}
    assert lm.estimate_training("llama-3.1-8b", "4xH200", v.layout, **job) == v
    job["loss"] = "plain"
    even = [lm.Layout(pp=4, vpp=2, schedule=name) for name in ("interleaved", "zbv")]
    compiled, eager = (lm.estimate_training("llama-3.1-8b", "4xH200", layout, **job) for layout in even)
    assert eager.time.compute_s > 1.03 * compiled.time.compute_s
    assert v.step_s < eager.step_s  # The plan gives the stage with the head fewer layers.


def test_a_pipeline_takes_the_whole_local_batch_and_keeps_its_weights():
    text = export(pp=2, vpp=2, dp_shard=4, micro_batch=2, layer_counts=[[8, 9], [9, 6]], recompute="selective")
    for line in (
        "local_batch_size=8,",
        "pipeline_parallel_microbatch_size=2,",
        'pipeline_parallel_schedule="Interleaved1F1B",',
        'fsdp_reshard_after_forward="never",',
        "activation_checkpoint=SelectiveAC.Config(),",
        '"layers.31", "norm", "lm_head"],',
    ):
        assert line in text


def test_an_empty_virtual_stage_is_only_at_an_end():
    with pytest.raises(lm.InputError, match="layer_counts"):
        export(pp=4, dp_shard=2, layer_counts=[16, 0, 8, 8])


@pytest.mark.parametrize(("model", "flavor"), [("llama-3.2-1b", "1B"), ("qwen3-8b", "8B"), ("gpt-oss-20b", "20b")])
def test_a_flavor_is_named(model, flavor):
    text = export(model)
    assert f'flavor="{flavor}"' in text
    assert "resized" not in text


def test_another_shape_is_built_with_its_own_constants():
    text = export(SMALL)
    for line in ("llama3._build_llama3_layers(", "hidden_dim=512,", "theta=12345.0", 'scaling="none"', "eps=1e-06"):
        assert line in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "qwen2.5-7b"}, "qwen2.5-7b is a qwen2, and an export for torchtitan needs one of llama, "),
        ({"model": SMALL | {"attention_bias": True}}, "llama3 cannot have the MLPs, experts or biases of"),
        ({"model": SMALL | {"head_dim": 64}}, "llama3 cannot have the attention of"),
        ({"model": SMALL | {"model_type": "mistral", "sliding_window": 64}}, "cannot have the attention of"),
        ({"precision": "fp16"}, "no precision fp16: plan with precision bf16"),
        ({"model": SMALL, "cluster": "8xV100"}, "no precision fp16: plan with precision fp32"),
        ({"grad_precision": "bf16"}, "no grad_precision bf16"),
        ({"loss": "fused"}, "no fused loss"),
        ({"model": SMALL, "zero": 0, "dp_shard": 1, "cp": 8}, "rule context-shards"),
        ({"seq_len": 2040, "cp": 2, "dp_shard": 4}, "rule loss-pieces"),
        ({"seq_len": 2044}, "seq_len is 2044, .* a multiple of 8"),
        ({"seq_len": 2064, "cp": 4, "dp_shard": 2}, "rule loss-pieces"),
        ({"cluster": "8xMI300X", "attention": "flash3", "cp": 2, "dp_shard": 4}, "no context parallelism"),
    ],
)
def test_what_it_cannot_run_is_refused(options, message):
    with pytest.raises(lm.InputError, match=message):
        export(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": SMALL | {"rope_theta": None}}, "the model's config has no rope_theta"),
        ({"model": SMALL | {"rope_scaling": {"type": "linear", "factor": 2}}}, "torchtitan's llama3 has no linear"),
        ({"model": SMALL | {"hidden_act": "gelu"}}, "torchtitan's llama3 has SiLU in place of gelu"),
        ({"model": SMALL | {"attention_dropout": 0.1}}, "torchtitan's models have no dropout"),
        ({"attention": "plain"}, "torchtitan has no plain attention"),
        ({"overlap": False}, "torchtitan always overlaps"),
    ],
)
def test_what_will_run_otherwise_is_said_twice(options, message):
    with pytest.warns(lm.LoadmasterWarning, match=message):
        text = export(**options)
    assert f"# Differs from the plan: {message}" in text
