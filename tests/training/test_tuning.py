"""Fine-tuning by hand-worked numbers. `tests/heavy` checks it against PEFT, bitsandbytes and PyTorch."""

import re
from pathlib import Path

import pytest

import loadmaster as lm

# Llama 3.1 8B: 32 layers of width 4,096, with keys 1,024 wide and an MLP of 14,336.
HIDDEN, WIDTH, TOKENS = 4096, 14336, 2048
MATRICES = HIDDEN * (2 * HIDDEN + 2 * 1024 + 3 * WIDTH)
LAYER, VOCABULARY = MATRICES + 2 * HIDDEN, 128_256 * HIDDEN
ALL = 32 * LAYER + 2 * VOCABULARY + HIDDEN
ADAPTERS = 32 * 16 * (2 * (HIDDEN + HIDDEN) + 2 * (HIDDEN + 1024) + 3 * (HIDDEN + WIDTH))
LORA = {"lora_rank": 16}


def estimate(model="llama-3.1-8b", cluster="1xH100", layout=None, **options):
    job = {"seq_len": TOKENS, "global_batch": 16, "framework": "transformers"} | options
    return lm.estimate_training(model, cluster, lm.Layout(**{"zero": 0} | (layout or {})), **job)


def states(result):
    memory = result.memory[0]
    return memory.weights_bytes, memory.gradients_bytes, memory.optimizer_bytes, memory.host_bytes


@pytest.mark.parametrize(
    ("model", "options", "count"),
    [
        ("llama-3.1-8b", {}, ALL),
        ("llama-3.1-8b", LORA, 41_943_040),
        ("llama-3.1-8b", {"lora_rank": 8, "lora_targets": "q_proj, v_proj"}, 32 * 8 * (8192 + 5120)),
        ("llama-3.1-8b", LORA | {"freeze_layers": 24}, ADAPTERS // 4),
        ("llama-3.1-8b", {"freeze": "head"}, ALL - VOCABULARY),
        ("llama-3.1-8b", {"freeze": ["embeddings"], "freeze_layers": 32}, VOCABULARY + HIDDEN),
        # One adapter on the fused queries, keys and values: 40 layers of width 5,120, with keys 1,280 wide.
        ("phi-4", LORA | {"lora_targets": "qkv_proj"}, 40 * 16 * (5120 + 7680)),
        ("gpt2", LORA | {"lora_targets": "c_proj"}, 12 * 16 * (768 + 768 + 3072 + 768)),
        ("deepseek-v3", LORA | {"lora_targets": "kv_b_proj"}, 61 * 16 * (512 + 128 * 256)),
        ("mixtral-8x7b", LORA, 32 * 16 * (2 * 8192 + 2 * 5120)),
        ("mixtral-8x7b", LORA | {"lora_targets": "experts"}, 32 * 8 * (32 * (4096 + 28672) + 16 * (14336 + 4096))),
    ],
)
def test_trainable_parameters(model, options, count):
    assert estimate(model, **options).trainable_parameters == count


def test_a_frozen_vision_tower_keeps_nothing_and_has_no_backward_pass():
    model = lm.Model.load("qwen3-vl-8b")
    trained, frozen = ([estimate(model, image_patches=n, freeze=parts) for n in (0, 4096)] for parts in ((), "vision"))
    assert frozen[0].trainable_parameters == model.parameters - model.vision_parameters
    assert frozen[1].memory[0].activations_bytes == frozen[0].memory[0].activations_bytes
    assert 0 < frozen[1].time.compute_s - frozen[0].time.compute_s < (trained[1].step_s - trained[0].step_s) / 2.5


def test_a_tied_matrix_is_frozen_at_both_ends():
    assert estimate("llama-3.2-1b", freeze="head") == estimate("llama-3.2-1b", freeze="Embeddings")


@pytest.mark.parametrize(
    ("quantization", "matrices"),
    [
        ("none", 2 * MATRICES),
        ("int8", MATRICES + 4 * (3 * HIDDEN + 2 * 1024 + 2 * WIDTH)),
        (4, MATRICES // 2 + MATRICES // 64 + 4 * MATRICES // 64 // 256),
    ],
)
def test_only_adapters_have_gradients_and_moments(quantization, matrices):
    base = 32 * matrices + 2 * (ALL - 32 * MATRICES)
    assert states(estimate(**LORA, quantization=quantization)) == (
        base + (4 + 2) * ADAPTERS,
        4 * ADAPTERS,
        8 * ADAPTERS,
        0,
    )


def test_one_gpu_holds_the_same_at_any_zero_stage():
    assert len({estimate(layout={"zero": zero}, freeze="head").memory for zero in (0, 2, 3)}) == 1


def test_frozen_weights_are_sharded_only_where_the_framework_gathers_them():
    def weights(framework, zero):
        return estimate(cluster="8xH100", layout={"zero": zero}, framework=framework, **LORA).memory[0].weights_bytes

    assert weights("deepspeed", 2) == 2 * (ALL + ADAPTERS)
    assert weights("deepspeed", 3) == 2 * (ALL + ADAPTERS) // 8
    assert weights("transformers", 3) == (2 * ALL + 4 * ADAPTERS) // 8


VECTORS = 65 * HIDDEN
EIGHT_BIT = 2 * (1 + 4 / 256)


@pytest.mark.parametrize(
    ("optimizer", "framework", "moments"),
    [
        ("adamw", "transformers", 8 * ALL),
        ("sgd", "transformers", 4 * ALL),
        ("adamw-8bit", "transformers", EIGHT_BIT * (32 * MATRICES + VOCABULARY) + 8 * (VOCABULARY + VECTORS)),
        ("muon", "megatron", 4 * 32 * MATRICES + 8 * (2 * VOCABULARY + VECTORS)),
    ],
)
def test_each_optimizer_has_its_moments_beside_the_master_weights(optimizer, framework, moments):
    assert estimate(optimizer=optimizer, framework=framework).memory[0].optimizer_bytes == 4 * ALL + moments


def test_adafactor_has_a_value_for_each_row_and_column():
    # The two thin matrices have the module's sides, and the rank twice.
    result = estimate(**LORA, lora_targets="q_proj", optimizer="adafactor")
    assert result.memory[0].optimizer_bytes == 32 * 4 * (2 * HIDDEN + 2 * 16)


def test_a_frozen_product_keeps_no_input():
    def each_token(**options):
        return estimate(**options).memory[0].activations_bytes / TOKENS

    # Two norms' inputs in fp32, attention's four tensors, and three across the MLP.
    frozen = 2 * 4 * HIDDEN + 2 * (2 * HIDDEN + 2 * 1024) + 3 * 2 * WIDTH
    last_norm = 4 * HIDDEN
    assert each_token(freeze_layers=32) == 32 * frozen + last_norm
    assert each_token(**LORA, lora_targets="q_proj,v_proj") == 32 * (frozen + 2 * HIDDEN + 2 * 2 * 16) + last_norm
    assert each_token(**LORA) == 32 * (frozen + 2 * (2 * HIDDEN + WIDTH) + 7 * 2 * 16) + last_norm
    assert each_token(freeze_layers=32, freeze="embeddings") == last_norm


def test_mfu_counts_only_the_gradients_that_are_needed():
    def flops(**options):
        result = estimate(**options)
        return result.mfu * 989e12 / result.tokens_per_s

    attention = 32 * 2 * HIDDEN * TOKENS / 2
    assert flops(**LORA) == pytest.approx(4 * (32 * MATRICES + VOCABULARY) + 6 * (ADAPTERS + attention))
    assert flops(freeze="embeddings", freeze_layers=32) == pytest.approx(
        2 * (32 * MATRICES + attention) + 6 * VOCABULARY
    )


def test_each_option_moves_the_time_the_way_that_it_should():
    steps = [
        estimate(cluster="1xA100", **options).step_s
        for options in (
            LORA | {"freeze_layers": 16},
            LORA,
            LORA | {"quantization": "nf4"},
            LORA | {"quantization": "int8"},
        )
    ]
    assert steps == sorted(set(steps))
    assert steps[1] < estimate(cluster="1xA100").step_s
    passed, skipped = (estimate(freeze_layers=16, freeze=parts).step_s for parts in ((), "embeddings"))
    assert skipped < 0.9 * passed < 0.9 * estimate().step_s
    full, lora = (estimate(cluster="16xH100", **options).time.dp_s for options in ({}, LORA))
    assert lora < full / 20


@pytest.mark.parametrize(
    ("framework", "zero", "offload", "each"),
    [
        ("deepspeed", 2, "optimizer", (2, 0, 0, (12 + 4 + 2) / 2)),
        ("deepspeed", 3, "parameters", (0, 0, 0, (12 + 4 + 2 + 2) / 2)),
        ("transformers", 3, "parameters", (0, 0, 0, 16 / 2)),
        ("megatron", 1, "optimizer", (2, 4, 0, (12 + 4) / 2)),
    ],
)
def test_offloading_moves_states_to_the_host(framework, zero, offload, each):
    result = estimate(cluster="2xH100", layout={"zero": zero}, framework=framework, offload=offload)
    assert states(result) == tuple(ALL * size for size in each)
    assert re.search(r"total .*\n +host ", str(result))


def test_offloading_pays_for_the_link_and_the_hosts_step():
    result = estimate(layout={"zero": 2}, framework="deepspeed", offload="optimizer", host_link_bytes_per_s="10GB/s")
    # Each of 16 micro-batches moves the gradients both ways, and the step returns the weights.
    assert result.time.optimizer_s == pytest.approx((16 * 2 + 1) * 2 * ALL / 8e9 + 0.3e-9 * ALL)
    assert result.time.dp_s == pytest.approx(0, abs=1e-9)
    assert result.step_s == pytest.approx(result.time.compute_s + result.time.launch_s + result.time.optimizer_s)


def plan(model="llama-3.1-8b", cluster="8xH100", **options):
    return lm.plan_training(
        model, cluster, **{"seq_len": 1024, "global_batch": 16, "framework": "transformers"} | options
    )


@pytest.mark.parametrize(
    "options",
    [
        LORA
        | {
            "quantization": "4-bit",
            "freeze_layers": 4,
            "optimizer": "AdamW 8bit",
            "lora_targets": {"v_proj", "q_proj"},
        },
        {"framework": "deepspeed", "offload": "optimizer", "freeze": "head,embeddings"},
    ],
)
def test_a_saved_plan_exports_and_estimates_the_same(options):
    planned = plan(**options)
    saved = planned.to_dict()
    assert lm.load_plan(saved) == planned
    assert lm.load_plan(saved).export() == planned.export()
    job = {name: saved[name] for name in ("model", "cluster", "seq_len", "global_batch", "framework")}
    assert lm.estimate_training(layout=planned.best.layout, **job, **saved["candidates"][0]["settings"]) == planned.best
    assert any(line.startswith("not checked against measured runs") for line in planned.assumptions)


def test_a_plan_without_these_options_does_not_mention_them():
    assert not re.search("LoRA|frozen|host|not checked|peft", f"{plan()}{plan().export()}")


@pytest.mark.parametrize(
    ("options", "stated"),
    [
        (LORA, ["r=16", '".gate_proj"', "dtype=torch.bfloat16", "autocast_adapter_dtype=True"]),
        (LORA | {"quantization": "nf4"}, ["load_in_4bit=True", "bnb_4bit_use_double_quant=True"]),
        (LORA | {"quantization": "int8", "recompute": "full"}, ["load_in_8bit=True", "use_reentrant=True"]),
        ({"freeze_layers": 8, "optimizer": "sgd"}, ["layers[:8].requires_grad_(False)", "momentum=0.9"]),
        ({"offload": "parameters"}, ["cpu_offload=True"]),
        ({"offload": "parameters", "framework": "deepspeed"}, ['"offload_optimizer"', '"offload_param"', '"stage": 3']),
        ({"offload": "parameters", "framework": "torchtitan"}, ["enable_cpu_offload=True"]),
        ({"offload": "optimizer", "framework": "megatron"}, ["--optimizer-cpu-offload", "--use-distributed-optimizer"]),
        ({"optimizer": "muon", "framework": "megatron"}, ["--optimizer muon"]),
    ],
)
def test_the_export_states_it(options, stated):
    text = plan(**options).export()
    assert [words for words in stated if words not in text] == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lora_rank": -1}, "lora_rank"),
        ({"lora_rank": 10**9}, "lora_rank"),
        ({"lora_targets": "q_proj"}, "give lora_rank too"),
        (LORA | {"lora_targets": "c_attn"}, "'c_attn', which is in no layer.*all-linear, q_proj"),
        (LORA | {"lora_targets": 7}, "lora_targets must be names"),
        (LORA | {"model": "phi-4", "lora_targets": "q_proj"}, "qkv_proj"),
        ({"quantization": "nf4"}, "give lora_rank too"),
        (LORA | {"quantization": 3}, "quantization cannot be 3"),
        ({"freeze": "embedding"}, "embeddings"),
        ({"freeze": "vision"}, "no vision tower"),
        ({"freeze_layers": 33}, "freeze_layers.*32"),
        (LORA | {"freeze_layers": 32}, "nothing to train"),
        ({"optimizer": "adam"}, "adamw"),
        ({"host_link_bytes_per_s": "16GB/s"}, "give offload too"),
        ({"offload": "parameters", "host_link_bytes_per_s": 16}, "such as 16GB/s"),
        (LORA | {"framework": "torchtitan"}, "LoRA for torchtitan: plan with framework transformers or deepspeed"),
        (LORA | {"framework": "megatron@0.16"}, "LoRA for megatron@0.16: plan with megatron@0.21"),
        ({"freeze": "head", "framework": "nanotron"}, "frozen parts for nanotron"),
        ({"optimizer": "muon"}, "plan with framework megatron"),
        ({"optimizer": "muon", "framework": "megatron@0.16"}, "megatron@0.21"),
        (LORA | {"optimizer": "muon", "quantization": "nf4"}, "nor all these options for any"),
        ({"offload": "optimizer"}, "plan with framework deepspeed or megatron"),
        ({"offload": "parameters", "cluster": "1xH100"}, "deepspeed can on one"),
        ({"offload": "optimizer", "optimizer": "sgd", "framework": "deepspeed"}, "only adamw is offloaded"),
        ({"offload": "optimizer", "precision": "fp8", "framework": "megatron"}, "precision bf16"),
        (LORA | {"offload": "parameters", "quantization": "int8"}, "stay on the GPU"),
        (LORA | {"quantization": "int8", "zero": 3}, "ZeRO stage with these settings"),
    ],
)
def test_what_cannot_run_is_refused_with_a_remedy(options, words):
    with pytest.raises(lm.InputError, match=words):
        plan(**options)


def test_the_changes_to_a_script_include_offloading():
    script = Path(__file__).parents[2] / "examples" / "megatron.sh"
    changes = lm.improve_training(script, "64xH100", offload="optimizer").changes
    assert "--optimizer-cpu-offload" in str(changes)


def test_a_card_without_a_listed_speed_gets_a_cluster_file_that_works(tmp_path):
    with pytest.raises(lm.InputError, match="speed is not listed") as refusal:
        plan(cluster="1xP40")
    (tmp_path / "ours.yaml").write_text(re.search(r"\{.*\}", str(refusal.value))[0].replace("...", "71"))
    assert plan(cluster=tmp_path / "ours.yaml", **LORA).best.fits


def test_context_ranks_of_transformers_are_never_priced_as_unsharded():
    job = {"seq_len": 4096, "global_batch": 96, "framework": "transformers", "lora_rank": 8}
    plan = lm.plan_training("llama-3.1-8b", "2xL40S", **job, cp=2)
    assert all(candidate.layout.zero for candidate in plan.candidates)
    with pytest.raises(lm.InputError, match="zero=0, tp=1, cp=2"):
        lm.estimate_training("llama-3.1-8b", "2xL40S", lm.Layout(cp=2, zero=0), **job)


def test_a_run_of_today_is_priced_with_the_options_that_its_file_cannot_give(tmp_path):
    plan = lm.plan_training("llama-3.1-8b", "8xH100", seq_len=4096, global_batch=96, offload="optimizer")
    (script := tmp_path / "today.sh").write_text(plan.export())
    today = lm.improve_training(script, "8xH100", offload="optimizer").current
    assert (today.step_s, today.peak_bytes) == pytest.approx((plan.best.step_s, plan.best.peak_bytes))


@pytest.mark.parametrize(
    ("model", "seq_len", "is_advised"),
    [("llama-3.1-8b", 2048, True), ("llama-3.1-405b", 2048, False), ("llama-3.1-8b", 2**20, False)],
)
def test_adapters_are_advised_only_where_they_could_free_enough(model, seq_len, is_advised):
    with pytest.raises(lm.InfeasibleError) as raised:
        lm.plan_training(model, "1xH100", seq_len=seq_len, global_batch=1)
    assert ("framework=transformers and lora_rank=16" in str(raised.value)) == is_advised
