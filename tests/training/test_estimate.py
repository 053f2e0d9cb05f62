"""The estimate against published formulas, worked out here from the models' shapes."""

import math

import pytest
from msgspec.structs import asdict

import loadmaster as lm

# Llama 3.1 8B
LAYERS, HIDDEN, FFN, KV_WIDTH, VOCAB, PARAMETERS = 32, 4096, 14336, 1024, 128256, 8_030_261_248
LAYER_WEIGHTS = 2 * HIDDEN * (HIDDEN + KV_WIDTH) + 3 * HIDDEN * FFN
GPT3 = {"model_type": "gpt2", "n_embd": 12288, "n_layer": 96, "n_head": 96, "n_positions": 2048, "vocab_size": 51200}


def estimate(cluster="8xH100", model="llama-3.1-8b", *, seq_len=4096, global_batch=64, options=None, **layout):
    job = {"seq_len": seq_len, "global_batch": global_batch, **(options or {})}
    return lm.estimate_training(model, cluster, lm.Layout(**layout), **job)


def states(stage):
    return stage.weights_bytes + stage.gradients_bytes + stage.optimizer_bytes


@pytest.mark.parametrize(
    ("framework", "zero", "bytes_each"),
    [
        # Rajbhandari et al., over 8 ranks
        ("deepspeed", 0, 16),
        ("deepspeed", 1, 4 + 12 / 8),
        ("deepspeed", 2, 2 + 14 / 8),
        ("deepspeed", 3, 16 / 8),
        ("torchtitan", 3, 16 / 8),
        # Megatron's own table, with fp32 gradients
        ("megatron", 0, 18),
        ("megatron", 1, 6 + 12 / 8),
    ],
)
def test_model_states(framework, zero, bytes_each):
    (stage,) = estimate(zero=zero, options={"framework": framework}).memory
    assert states(stage) == pytest.approx(bytes_each * PARAMETERS, rel=1e-9)


def test_context_ranks_shard_with_data_ranks_and_hybrid_groups_shard_less():
    assert states(estimate(cp=4).memory[0]) == states(estimate().memory[0])
    assert estimate(dp_shard=2).memory[0].optimizer_bytes == pytest.approx(12 / 2 * PARAMETERS)


def test_experts_are_split_by_ep_and_shard_over_their_own_copies():
    routed = 32 * 8 * 3 * 4096 * 14336
    dense = lm.Model.load("mixtral-8x7b").parameters - routed
    (stage,) = estimate("32xH100", "mixtral-8x7b", ep=8).memory
    assert stage.weights_bytes == pytest.approx(2 * (dense + routed / 8))
    assert stage.optimizer_bytes == pytest.approx(12 * (dense / 32 + routed / 8 / 4))


@pytest.mark.parametrize(
    ("sequence_parallel", "recompute", "per_element"),
    [
        # Korthikanti et al., table 2, with t = 8 and 5as/h = 80
        (False, "none", 10 + 24 / 8 + 80 / 8),
        (True, "none", (34 + 80) / 8),
        (False, "selective", 10 + 24 / 8),
        (True, "selective", 34 / 8),
        (False, "full", 2),
    ],
)
def test_gpt_activations(sequence_parallel, recompute, per_element):
    layout = {"tp": 8, "pp": 8, "sequence_parallel": sequence_parallel, "recompute": recompute}
    first = estimate("64xA100", GPT3, seq_len=2048, options={"attention": "fused-softmax"}, **layout).memory[0]
    # Eight micro-batches of twelve layers
    assert first.activations_bytes == pytest.approx(96 * 2048 * 12288 * per_element)


@pytest.mark.parametrize(
    ("layout", "chunks_in_flight"),
    [
        ({}, [4, 3, 2]),
        ({"vpp": 2}, [11 / 2, 9 / 2, 7 / 2]),
        ({"schedule": "gpipe"}, [32, 32, 32]),
        ({"micro_batch": 16}, [32, 32, 32]),
    ],
)
def test_llama_activations_in_flight(layout, chunks_in_flight):
    framework = "torchtitan" if "schedule" in layout else "megatron"
    stages = estimate(pp=4, options={"framework": framework}, **layout).memory
    one_stage = 8 * 4096 * (12 * HIDDEN + 4 * KV_WIDTH + 6 * FFN)
    assert [stage.activations_bytes / one_stage for stage in stages[:3]] == pytest.approx(chunks_in_flight)


def test_each_stage_holds_its_own_layers_and_ends():
    result = estimate("3xH200", pp=3)
    assert result.layout.layer_counts == ((11, 11, 10),)
    layer = LAYER_WEIGHTS + 2 * HIDDEN
    expected = [11 * layer + VOCAB * HIDDEN, 11 * layer, 10 * layer + VOCAB * HIDDEN + HIDDEN]
    assert [stage.weights_bytes / 2 for stage in result.memory] == expected
    assert [stage.logits_bytes > 0 for stage in result.memory] == [False, False, True]


def test_a_tied_embedding_is_held_once_or_on_both_ends():
    model = lm.Model.load("qwen3-0.6b")
    assert estimate(model=model).memory[0].weights_bytes == 2 * model.parameters
    split = sum(stage.weights_bytes for stage in estimate(model=model, pp=2).memory)
    assert split == 2 * (model.parameters + model.vocab * model.hidden)


def test_multi_token_prediction_adds_a_layer_and_an_embedding_to_the_last_stage():
    saved = lm.Model.load("llama-3.1-8b").to_dict()
    plain, deeper = (estimate(model=saved | {"mtp_layers": depth}, pp=2) for depth in (0, 1))
    added = LAYER_WEIGHTS + 2 * HIDDEN + 2 * HIDDEN * HIDDEN + VOCAB * HIDDEN
    assert [b.weights_bytes - a.weights_bytes for a, b in zip(plain.memory, deeper.memory, strict=True)] == [
        0,
        2 * added,
    ]
    assert deeper.memory[1].logits_bytes > plain.memory[1].logits_bytes


def test_a_vision_tower_sits_on_the_first_stage_and_works_only_on_images():
    model = lm.Model.load("qwen3-vl-8b")
    text, blind, seeing = (
        estimate(model=which, pp=2, options={"image_patches": patches})
        for which, patches in (("qwen3-8b", 0), (model, 0), (model, 8192))
    )
    assert blind.memory[0].weights_bytes - text.memory[0].weights_bytes == 2 * model.vision_parameters
    assert blind.time.compute_s == text.time.compute_s
    assert seeing.step_s > blind.step_s
    assert seeing.memory[0].activations_bytes > blind.memory[0].activations_bytes == text.memory[0].activations_bytes


def test_some_layers_recomputed_lie_between_none_and_all():
    none, some, full = (estimate(pp=2, recompute_counts=[k, k]) for k in (0, 4, 16))
    assert (none.layout.recompute, some.layout.recompute) == ("none", "full")
    assert full == estimate(pp=2, recompute="full")
    assert some.time.recompute_s == pytest.approx(full.time.recompute_s / 4)
    kept = [each.memory[0].activations_bytes for each in (none, some, full)]
    assert kept[1] == pytest.approx(0.75 * kept[0] + 0.25 * kept[2])


def test_megatron_selective_saves_only_what_transformer_engine_leaves_unfused():
    def saved(model):
        kept = [estimate(model=model, recompute=kind).memory[0].activations_bytes for kind in ("none", "selective")]
        return kept[0] - kept[1]

    assert saved("llama-3.1-8b") == 0
    # The norm before the experts, and the activation's output in two of them
    assert saved("mixtral-8x7b") == 32 * 4096 * 2 * (4096 + 2 * 14336)


def test_mfu_counts_causal_attention_and_not_recomputation():
    flops = 6 * (LAYERS * LAYER_WEIGHTS + VOCAB * HIDDEN) + 6 * LAYERS * 4096 * HIDDEN
    for result in (estimate(), estimate(recompute="full")):
        assert result.tokens_per_s == pytest.approx(64 * 4096 / result.step_s)
        assert result.mfu == pytest.approx(result.tokens_per_s * flops / (8 * 989e12))


@pytest.mark.parametrize(
    "layout",
    [{}, {"zero": 3}, {"tp": 2, "cp": 2, "pp": 2, "ep": 2}, {"pp": 4, "vpp": 3, "ep": 4, "recompute": "full"}],
)
def test_the_terms_add_up(layout):
    result = estimate("16xH100", "glm-4.5-air", **layout)
    assert sum(asdict(result.time).values()) == pytest.approx(result.step_s, rel=1e-12)
    assert all(sum(asdict(stage).values()) == 2 * stage.total_bytes for stage in result.memory)
    assert result.peak_bytes == max(stage.total_bytes for stage in result.memory)
    assert result.step_range_s[0] < result.step_s < result.step_range_s[1]


def test_traffic_follows_the_links_that_the_rank_order_crosses():
    def times(nic, **layout):
        return estimate({"gpu": "H100", "count": 16, "nic": nic}, **layout).time

    fast, slow = times("400Gbps", tp=4, cp=2), times("25Gbps", tp=4, cp=2)
    assert (slow.tp_s, slow.cp_s) == (fast.tp_s, fast.cp_s)
    assert slow.dp_s > 4 * fast.dp_s
    assert times("25Gbps", tp=8, cp=2).cp_s > 4 * times("400Gbps", tp=8, cp=2).cp_s
    assert times("25Gbps", pp=2).dp_s == times("400Gbps", pp=2).dp_s


@pytest.mark.parametrize(
    ("option", "better", "worse"),
    [
        ("precision", "fp8", "bf16"),
        ("precision", "fp16", "fp32"),
        ("attention", "flash2", "plain"),
        ("loss", "fused", "plain"),
        ("grad_precision", "bf16", "fp32"),
        ("expert_imbalance", 1, 2),
    ],
)
def test_settings_move_time_and_memory(option, better, worse):
    good, bad = (
        estimate(model="qwen3-30b-a3b", ep=8, micro_batch=2, options={option: value}) for value in (better, worse)
    )
    assert getattr(good.settings, option) == better
    assert good.step_s < bad.step_s
    assert good.peak_bytes < bad.peak_bytes


def test_defaults_follow_the_framework_and_the_gpu():
    def defaults(cluster, framework):
        result = estimate(cluster, options={"framework": framework})
        settings = result.settings
        return settings.precision, settings.attention, settings.loss, settings.grad_precision, result.layout.zero

    assert defaults("8xH100", "megatron") == ("bf16", "flash3", "fused", "fp32", 1)
    assert defaults("8xA100", "torchtitan") == ("bf16", "flash2", "chunked", "fp32", 3)
    assert defaults("8xV100", "deepspeed") == ("fp16", "flash1", "plain", "fp16", 1)


def test_a_budget_gives_days_cost_and_energy():
    result = estimate(options={"tokens": "2B", "goodput": 0.8, "price_per_gpu_hour": 2.5})
    run_s = 2e9 / result.tokens_per_s / 0.8
    assert (result.days, result.gpu_hours) == pytest.approx((run_s / 86400, 8 * run_s / 3600))
    assert (result.cost, result.energy_j) == pytest.approx((2.5 * result.gpu_hours, 8 * 700 * run_s))


def test_what_is_unknown_is_none_and_never_zero():
    assert estimate(options={"tokens": 1e9}).cost is None
    assert estimate("8xH20", options={"tokens": 1e9}).energy_j is None
    with pytest.warns(lm.LoadmasterWarning, match="only with a budget of tokens"):
        assert estimate(options={"price_per_gpu_hour": 2}).days is None
    priced = {
        "groups": [{"gpu": "H100", "count": count, "price_per_gpu_hour": price} for count, price in ((6, 2), (2, 4))]
    }
    result = estimate(priced, options={"tokens": 1e9})
    assert math.isclose(result.cost, 2.5 * result.gpu_hours)
