"""Plans for TRL, axolotl and LLaMA-Factory, and their files. The heavy tests compare with the trainers themselves."""

import json
import pickle
import re

import numpy as np
import pytest
from ruamel.yaml import YAML

import loadmaster as lm

MODEL, GIB = "llama-3.1-8b", 2**30
LENGTHS = np.random.default_rng(0).lognormal(5.5, 0.7, 3000).astype(int).clip(1, 2048)
JOB = {"seq_len": 2048, "global_batch": 16, "framework": "trl", "lora_rank": 16}
AXOLOTL = """\
# My run.
---
base_model: llama-3.1-8b  # not the instruct one
learning_rate: 3.0e-05
datasets:
  - path: nowhere/chats.jsonl
    type: chat_template
adapter: lora
lora_r: 16
lora_target_linear: true
sequence_len: 4096
micro_batch_size: 4  # as many as fit
gradient_checkpointing: no
plugins:
  - my.Plugin
hub_token: hf_secret
resume_from_checkpoint: null
tf32: True
"""
TRL = "model_name_or_path: llama-3.1-8b\n"


def estimate(micro_batch=1, cluster="1xH100", **options):
    return lm.estimate_training(MODEL, cluster, lm.Layout(micro_batch=micro_batch, recompute="full"), **JOB | options)


@pytest.fixture
def improve(tmp_path):
    def improved(text, cluster="1xH100", **options):
        (path := tmp_path / "run.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return lm.improve_training(path, cluster, **options)

    return improved


@pytest.mark.parametrize("micro_batch", [1, 4, 16])
def test_a_padded_batch_takes_the_time_of_the_mean_one_and_the_memory_of_the_longest(micro_batch):
    run = estimate(micro_batch, "1xA100", lengths=LENGTHS, packing=False)
    longest = np.random.default_rng(1).choice(LENGTHS, (40_000, micro_batch)).max(axis=1).mean()
    assert run.fill == pytest.approx(LENGTHS.mean() / longest, rel=0.02)
    assert run.step_s == pytest.approx(estimate(micro_batch, "1xA100", seq_len=round(longest)).step_s, rel=0.02)
    assert run.peak_bytes == estimate(micro_batch, "1xA100", seq_len=int(LENGTHS.max())).peak_bytes


def test_the_search_ranks_padded_batches_as_single_estimates_do():
    plan = lm.plan_training(MODEL, "4xA100", **JOB, lengths=LENGTHS, packing=False)
    layouts = [
        lm.Layout(micro_batch=n, zero=z, recompute=r) for n in (1, 2, 4) for z in (0, 2, 3) for r in ("none", "full")
    ]
    runs = [lm.estimate_training(MODEL, "4xA100", each, **JOB, lengths=LENGTHS, packing=False) for each in layouts]
    assert plan.best.step_s == min(run.step_s for run in runs if run.spare >= plan.margin)
    with pytest.raises(lm.InputError, match="has no sampler"):
        plan.sampler(0)


def test_dpo_runs_two_sequences_and_a_reference():
    sft, dpo = estimate(2, global_batch=32), estimate(method="dpo")
    assert dpo.step_s / sft.step_s == pytest.approx(1.33, rel=0.05)  # As counted in TRL.
    assert dpo.peak_bytes == sft.peak_bytes
    assert estimate(method="dpo", reference=False).step_s == pytest.approx(sft.step_s)
    whole = {"lora_rank": 0, "state_precision": "bf16"}
    assert estimate(method="dpo", **whole).memory[0].weights_bytes == 2 * estimate(**whole).memory[0].weights_bytes


def test_vllm_takes_its_share_or_gives_it_back():
    beside, asleep, apart = (estimate(method="grpo", vllm_mode=mode) for mode in ("colocate", "sleep", "server"))
    assert beside.peak_bytes - apart.peak_bytes == pytest.approx(0.3 * beside.capacity_bytes)
    assert apart.peak_bytes < asleep.peak_bytes < beside.peak_bytes
    assert 512 * 15e9 / 3.35e12 < beside.time.generation_s < estimate(method="grpo", vllm_share=0).time.generation_s
    assert beside.step_range_s[1] > beside.step_s + 2 * beside.time.generation_s
    assert estimate(cluster="1xL40S", method="grpo").settings.vllm_share == 0.4
    assert "no room for its weights" in str(estimate(method="grpo", vllm_share=0.15))
    with pytest.raises(lm.InfeasibleError, match=r"vllm_share 0\.15"):
        lm.plan_training(MODEL, "1xH100", **JOB, method="grpo", vllm_share=0.15)


@pytest.mark.parametrize(
    "options",
    [
        {"lengths": LENGTHS, "epochs": 2},
        {"lengths": LENGTHS, "method": "dpo", "framework": "axolotl"},
        {"lengths": LENGTHS // 2 + 1, "method": "grpo", "vllm_mode": "sleep"},
        {"framework": "llamafactory", "loss": "plain", "offload": "optimizer", "lora_rank": 0},
    ],
)
def test_a_saved_plan_exports_and_simulates_the_same(tmp_path, options):
    plan = lm.plan_training(MODEL, "2xH100", **JOB | options)
    plan.save(tmp_path / "plan.json")
    saved = lm.load_plan(tmp_path / "plan.json")
    assert (saved, saved.export()) == (plan, plan.export())
    assert saved.timeline().step_s == pytest.approx(plan.best.step_s)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"method": "dpo", "framework": "megatron"}, "cannot plan DPO for megatron: plan with framework trl"),
        ({"method": "grpo", "framework": "llamafactory"}, "cannot plan GRPO for llamafactory"),
        ({"packing": False, "framework": "transformers"}, "cannot plan padded batches"),
        ({"method": "dpo", "packing": True}, "packs only for sft"),
        ({"method": "grpo", "generations": 5}, "a multiple of the 5 generations"),
        ({"method": "grpo", "completion_len": 2048}, "must exceed completion_len"),
        ({"method": "grpo", "lengths": LENGTHS}, "longer than a sequence"),
        ({"method": "grpo", "lengths": [10]}, "too few prompts"),
        ({"vllm_share": 0.5}, "goes with method grpo"),
        ({"reference": True}, "goes with method dpo or grpo"),
        ({"freeze_layers": 2}, "cannot plan frozen parts for trl"),
        ({"lora_rank": 0, "state_precision": "mixed"}, "trains the weights as it loads them"),
        ({"lengths": LENGTHS, "oversize": "split"}, "cannot split long samples"),
    ],
)
def test_what_cannot_run_is_refused(options, why):
    with pytest.raises(lm.InputError, match=why):
        lm.plan_training(MODEL, "1xH100", **JOB | options).export()


@pytest.mark.parametrize(
    ("model", "options", "framework"),
    [
        (MODEL, {}, "megatron"),
        ("gpt2", {}, "transformers"),
        (MODEL, {"quantization": "nf4"}, "transformers"),
        (MODEL, {"method": "dpo"}, "trl"),
    ],
)
def test_with_no_framework_named_one_is_found_that_can(model, options, framework):
    plan = lm.plan_training(model, "1xH100", seq_len=2048, global_batch=8, lora_rank=8, **options)
    assert plan.framework.startswith(framework)


def test_an_mlp_is_not_adapted_without_the_experts_that_peft_would_add():
    job = JOB | {"global_batch": 64, "lora_targets": "o_proj,up_proj"}
    with pytest.raises(lm.InputError, match="for the routed experts too"):
        lm.plan_training("deepseek-v3", "64xH200", **job)


def test_a_plan_for_one_gpu_says_nothing_of_pipelines_or_networks():
    text = str(lm.plan_training(MODEL, "1xH100", **JOB, lengths=LENGTHS))
    assert not re.findall(r"pipeline|network|stage|\bpp\b|\btp\b|traffic|ranks", text)


def test_when_no_change_alone_fits_several_are_named():
    job = JOB | {"seq_len": 8192}
    with pytest.raises(lm.InfeasibleError) as refusal:
        lm.plan_training("qwen3-32b", "1xRTX-5090", **job | {"seq_len": 65536})
    need = lm.plan_training(
        "qwen3-32b", "1xRTX-5090", **job, quantization="nf4", activation_offload=True
    ).best.peak_bytes
    assert f"seq_len=8192 and quantization=nf4 and activation_offload=True ({need / GIB:.1f} GiB)" in str(refusal.value)


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_sizing_finds_the_fewest_gpus_that_plans_confirm(method):
    job = JOB | {"lengths": LENGTHS, "epochs": 3, "method": method}
    one, two = (lm.plan_training(MODEL, f"{gpus}xA100", **job).best.days for gpus in (1, 2))
    assert lm.size_cluster(MODEL, "A100", **job, deadline=f"{(one + two) * 12:.4f}h").best.gpus == 2


def test_qlora_is_sharded_and_offloaded():
    job = JOB | {"quantization": "nf4", "zero": 3, "micro_batch": 1, "recompute": "full"}
    held, offloaded = (
        lm.plan_training("llama-3.1-70b", "2xA100", **job, offload=kind) for kind in ("none", "parameters")
    )
    assert offloaded.best.peak_bytes < 20 * GIB < held.best.peak_bytes  # PEFT measured 19.6 and 35.6 GB.
    config = YAML().load(offloaded.export())
    assert (config["bnb_4bit_quant_storage"], config["fsdp_config"]["cpu_offload"]) == ("bfloat16", True)


def test_a_file_comes_back_fitting_with_only_its_changes(improve):
    result = improve(AXOLOTL, "1xRTX-4090")
    assert not result.current.fits
    assert "'nowhere/chats.jsonl' is not found" in result.caveats[0]
    changed, text = {change.name for change in result.changes}, result.export()
    assert [line for line in AXOLOTL.splitlines() if line.partition(":")[0] not in changed and line not in text] == []
    assert "# as many as fit" in text
    again = improve(text, "1xRTX-4090")
    assert (again.current, again.changes, again.export()) == (result.plan.best, (), text)
    assert pickle.loads(pickle.dumps(result)).export() == text


def test_a_saved_result_has_nothing_of_the_file(improve, tmp_path):
    (result := improve(AXOLOTL)).save(tmp_path / "saved.json")
    assert "hf_secret" not in (tmp_path / "saved.json").read_text()
    assert lm.load_plan(tmp_path / "saved.json").export() == result.plan.export()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(improve, encoding):
    assert improve(AXOLOTL.replace("\n", "\r\n").encode(encoding)).export() == improve(AXOLOTL).export()


ZERO = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            f"{TRL}use_peft: true",
            {"state_precision": "fp32", "lora_targets": ("q_proj", "v_proj"), "recompute": "full"},
        ),
        (
            f"{TRL}beta: 0.1\ndtype: bfloat16\nfsdp: full_shard offload",
            {"method": "dpo", "zero": 3, "offload": "parameters"},
        ),
        (f"{TRL}deepspeed: {json.dumps(ZERO)}\nactivation_checkpointing: no", {"zero": 2, "offload": "optimizer"}),
        (f"{TRL}stage: sft\ndeepspeed: ds_z3_config.json\nbf16: true", {"zero": 3, "lora_rank": 8, "deepspeed": True}),
        (f"{TRL}stage: dpo\nquantization_bit: 4\nfp16: true", {"quantization": "nf4", "precision": "fp16"}),
        (f"{AXOLOTL}fsdp_config:\n  fsdp_activation_checkpointing: true", {"zero": 3, "recompute": "full"}),
        (f"{AXOLOTL}sample_packing: true\noptimizer: paged_adamw_8bit", {"packing": True, "optimizer": "adamw-8bit"}),
        (f"{AXOLOTL}rl: grpo\ntrl:\n  beta: 0.04", {"method": "grpo", "reference": True, "vllm_share": 0}),
        (json.dumps({"model_name_or_path": MODEL, "use_peft": True, "load_in_8bit": True}), {"quantization": "int8"}),
    ],
)
def test_a_file_is_read_and_its_edit_reads_as_the_plan(improve, text, expected):
    result = improve(text, "8xH100")
    run, best = result.current, result.plan.best
    assert {name: getattr(run.layout, name, None) or getattr(run.settings, name) for name in expected} == expected
    edited = improve(result.export(), "8xH100").current
    assert (edited.layout, edited.settings, edited.step_s) == (best.layout, best.settings, best.step_s)


def test_options_and_lengths_given_beside_a_file_are_written_into_it(improve):
    result = improve(TRL, "1xRTX-4090", lora_rank=8, quantization="nf4", seq_len=512, lengths=LENGTHS)
    config = YAML().load(result.export())
    assert [config[key] for key in ("use_peft", "lora_r", "load_in_4bit", "max_length", "packing")] == [
        True,
        8,
        True,
        512,
        True,
    ]
    assert result.gain == pytest.approx(result.current.days / result.plan.best.days, rel=0.01)
    assert "for an epoch" in result.caveats[-1]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (f"{TRL}per_device_train_batch_size: many", "run.yaml: per_device_train_batch_size must be"),
        (f"{TRL}use_peft: true\nlora_target_modules: [wq]", "in no layer"),
        (f"{TRL}deepspeed: mine.json", "'mine.json', which is not found"),
        (f"{TRL}num_generations: 8", "does not give seq_len"),
        (f"{TRL}stage: ppo", "it runs 'ppo'"),
        ("base_model: llama-3.1-8b\nadapter: lora", "lora_r must be"),
        ("base_model: llama-3.1-8b\nadapter: llama-adapter", "only lora and qlora are estimated"),
        ("base_model: llama-3.1-8b\nload_in_4bit: true", "run.yaml: it loads quantized weights.* no adapters"),
        (f"{TRL}finetuning_type: freeze", "only lora and full are estimated"),
        (f"{AXOLOTL}reward_model: true", "it runs 'reward_model'"),
        (f"{TRL}max_length: null", "does not give seq_len"),
        ("base_model: [", "not YAML"),
    ],
)
def test_what_is_wrong_in_a_file_is_named(improve, text, why):
    with pytest.raises(lm.InputError, match=why):
        improve(text)


def test_a_key_that_is_not_priced_gets_a_caveat(improve):
    assert "does not follow its use_dora" in improve(f"{TRL}use_peft: true\nuse_dora: true").caveats[0]


def test_a_hybrid_is_told_of_the_kernels_that_keep_its_samples_apart():
    text = lm.plan_training("lfm2.5-1.2b", "1xH100", **JOB, lengths=LENGTHS, packing=True).export()
    assert "# Install causal-conv1d. Without those kernels, packed samples leak into each other." in text


@pytest.mark.parametrize(
    ("pattern", "targets"),
    [
        (r"model.layers.[\d]+.(mlp|self_attn).(up|gate|q)_proj", ("q_proj", "gate_proj", "up_proj")),
        (r".*\.(?:k|v)_proj|.*\.down_proj", ("k_proj", "v_proj", "down_proj")),
    ],
)
def test_a_pattern_gives_the_targets_in_its_groups(improve, pattern, targets):
    assert improve(f"{TRL}use_peft: true\nlora_target_modules: '{pattern}'").current.settings.lora_targets == targets


@pytest.mark.parametrize(
    ("text", "precision"),
    [
        (f"{TRL}stage: sft", "fp32"),
        (f"{TRL}use_peft: true\nbf16: false", "fp32"),
        (f"{AXOLOTL}bf16: false\nfloat16: true", "fp16"),
    ],
)
def test_a_file_without_autocast_keeps_its_format(improve, text, precision):
    result = improve(text)
    assert result.current.settings.precision == improve(result.export()).current.settings.precision == precision


@pytest.mark.parametrize(("cluster", "precision"), [("1xT4", "fp16"), ("1xA100", "bf16")])
def test_bf16_auto_follows_the_gpu(improve, cluster, precision):
    result = improve(f"{AXOLOTL}bf16: auto\nload_in_4bit: true", cluster)
    assert result.current.settings.precision == result.plan.settings.precision == precision
    assert "bf16: auto" in result.export()


@pytest.mark.parametrize(
    "text",
    [f"{TRL}stage: pt\nbf16: true\npacking: false", f"{AXOLOTL}processor_type: AutoProcessor", f"{TRL}max_length:"],
)
def test_a_file_that_its_trainer_would_not_pack_stays_unpacked(improve, text):
    assert not improve(text, lengths=LENGTHS, seq_len=2048, lora_rank=8).plan.settings.packing


def test_a_sharded_file_with_an_8_bit_optimizer_stays_sharded(improve):
    result = improve("base_model: llama-3.1-8b\noptimizer: adamw_torch_8bit\nfsdp_config: {version: 2}", "8xH100")
    assert result.plan.best.layout.zero
    assert "optimizer: adamw_torch_8bit" in result.export()
    wide = improve("base_model: llama-3.1-8b\nfsdp_config: {version: 2}", "8xH100").current
    saved = wide.memory[0].optimizer_bytes - result.current.memory[0].optimizer_bytes
    assert saved == pytest.approx((8 - 2) * wide.trainable_parameters / 8, rel=0.02)
    assert not any("optimizer" in caveat for caveat in result.caveats)


@pytest.mark.parametrize("framework", ["trl", "axolotl", "llamafactory"])
@pytest.mark.parametrize(("zero", "name"), [(0, "adamw_bnb_8bit"), (3, "adamw_torch_8bit")])
def test_8_bit_adam_is_the_one_that_takes_the_layouts_tensors(framework, zero, name):
    plan = lm.plan_training(MODEL, "2xH100", **JOB | {"framework": framework}, optimizer="adamw-8bit", zero=zero)
    assert f": {name}\n" in plan.export()


@pytest.mark.parametrize(("framework", "row"), [("trl", 2100), ("axolotl", 4096), ("llamafactory", 4096)])
@pytest.mark.parametrize("micro_batch", [1, 16])
def test_samples_that_fill_no_step_cost_their_one_sequence(framework, row, micro_batch):
    few = estimate(micro_batch, framework=framework, seq_len=4096, lengths=[100] * 21)
    alone = estimate(framework=framework, seq_len=row, global_batch=1, lengths=[100] * (row // 100))
    assert (few.step_s, few.peak_bytes, few.fill) == (alone.step_s, alone.peak_bytes, 2100 / 4096)
    assert few.tokens_per_s == pytest.approx(2100 / few.step_s)


@pytest.mark.parametrize(("gpus", "micro_batches"), [(1, 17), (2, 9), (8, 3)])
@pytest.mark.parametrize("packing", [True, False])
def test_an_epoch_takes_only_the_micro_batches_of_its_short_last_step(gpus, micro_batches, packing):
    job = {"cluster": f"{gpus}xA100", "packing": packing}
    short, whole = (estimate(**job, lengths=[2048] * count) for count in (17, 32))
    assert short.time.compute_s / whole.time.compute_s == pytest.approx(micro_batches / (32 // gpus))
    assert short.tokens_per_s * short.step_s == pytest.approx(17 * 2048 / 2)


def test_a_micro_batch_of_all_the_samples_is_padded_to_the_longest():
    few, alike = estimate(16, "1xA100", lengths=[10, 20, 900], packing=False), {"seq_len": 900, "global_batch": 3}
    assert few.step_s == pytest.approx(estimate(3, "1xA100", **alike).step_s)


@pytest.mark.parametrize("framework", ["trl", "transformers"])
def test_one_gpu_is_given_no_sharding(framework):
    assert lm.plan_training(MODEL, "1xH100", **JOB | {"global_batch": 1, "framework": framework}).best.layout.zero == 0


def test_grpo_generates_and_scores_once_for_all_its_iterations(improve):
    job = {"method": "grpo", "lengths": [300] * 64, "epochs": 1, "goodput": 1}
    once, with_reference = estimate(**job), estimate(**job, reference=True)
    often, forward_s = estimate(**job, iterations=4), with_reference.time.compute_s - once.time.compute_s
    assert often.time.generation_s == pytest.approx(once.time.generation_s / 4)
    assert often.time.compute_s == pytest.approx(once.time.compute_s + forward_s / 4)
    assert often.gpu_hours * 3600 / often.step_s == pytest.approx(4 * 32)
    result = improve(f"{TRL}use_peft: true\nnum_iterations: 4", seq_len=1024)
    assert result.current.settings.iterations == result.plan.settings.iterations == 4
    assert not any("num_iterations" in caveat for caveat in result.caveats)


def test_padding_to_the_sequence_length_is_paid_for_and_ended(improve):
    text = f"{AXOLOTL}pad_to_sequence_len: true\n"
    result = improve(text, lengths=LENGTHS, packing=False)
    assert result.current.fill == pytest.approx(LENGTHS.mean() / 4096)
    assert result.current.peak_bytes == improve(text).current.peak_bytes
    assert improve(result.export(), lengths=LENGTHS).current.step_s == result.plan.best.step_s


def test_axolotl_gets_no_pair_of_keys_that_it_refuses(improve):
    offloaded = improve(AXOLOTL, activation_offload=True, seq_len=128)
    assert {each.layout.recompute for each in offloaded.plan.candidates} == {"full"}
    assert "liger" not in improve(f"{AXOLOTL}use_eaft: true").export()


def test_comments_stay_above_their_keys_and_cleared_keys_become_comments(improve):
    more = "\n# Sharding.\nfsdp_config:\n  # Why not.\n  offload_params: false  # slow\n\n# Last.\nseed: 1\n"
    text = improve(AXOLOTL.replace("hub_token", "\n# Secrets.\nhub_token") + more, "2xH100", zero=0).export()
    assert "LigerPlugin\n  - my.Plugin\n\n# Secrets.\nhub_token" in text
    assert "# Sharding.\n# fsdp_config:\n  # Why not.\n#   offload_params: false  # slow\n\n# Last.\nseed: 1\n" in text


@pytest.mark.parametrize("zero", [2, 3])
def test_the_users_deepspeed_config_stays_and_takes_the_batch(improve, tmp_path, zero):
    own = {"scheduler": {"type": "WarmupLR"}, "comet": {"api_key": "secret"}, "train_micro_batch_size_per_gpu": 8}
    (tmp_path / "ds.json").write_text(json.dumps(own | {"zero_optimization": {"stage": 3, "sub_group_size": 7}}))
    result = improve(f"{TRL}deepspeed: ds.json  # mine\n\n### method\nstage: sft\nbf16: true\n", "8xH100", zero=zero)
    config = YAML().load(text := result.export())["deepspeed"]
    assert {key: config[key] for key in own} == own | {"train_micro_batch_size_per_gpu": "auto"}
    assert (config["zero_optimization"]["stage"], config["zero_optimization"]["sub_group_size"]) == (zero, 7)
    assert "# mine\n\n### method\nstage: sft\n" in text
    assert "secret" not in f"{result}{result.to_dict()}"
