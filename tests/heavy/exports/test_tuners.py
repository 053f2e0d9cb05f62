"""Files for TRL, which then trains on a CPU, and for axolotl and LLaMA-Factory, whose validators read them."""

import importlib
import json
import math
import random
import re
from pathlib import Path
from unittest import mock

import datasets
import pytest
import tokenizers
import transformers
import trl
import yaml

import loadmaster as lm

pytestmark = pytest.mark.filterwarnings("ignore")
RANDOM, WORDS = random.Random(0), list("abcdefghijkl")
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
TEMPLATE += "{{ 'assistant ' * add_generation_prompt }}"
SHAPE = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
SHAPE["num_key_value_heads"] = 2


def say():
    return " ".join(RANDOM.choices(WORDS, k=1 + int(12 * RANDOM.lognormvariate(0, 0.6))))


def turn(role):
    return [{"role": role, "content": say()}]


ROWS = {
    "chats": [{"messages": turn("user") + turn("assistant")} for _ in range(1200)],
    "pairs": [{"prompt": say(), "chosen": f" {say()}", "rejected": f" {say()}"} for _ in range(100)],
    "prompts": [{"prompt": turn("user")} for _ in range(21)],
    "sharegpt": [{"conversations": [{"from": who, "value": say()} for who in ("human", "gpt")]} for _ in range(40)],
    "alpaca": [{"instruction": say(), "output": say()} for _ in range(40)],
}
ROWS["turns from"] = [{"messages": row["conversations"]} for row in ROWS["sharegpt"]]
ROWS["capitals"] = [{"Prompt": say(), "Completion": f" {say()}"} for _ in range(10)]
ROWS["sharegpt pairs"] = [
    {"conversations": [asked], "chosen": answer, "rejected": {"from": "gpt", "value": say()}}
    for asked, answer in (row["conversations"] for row in ROWS["sharegpt"])
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuners")
    vocabulary = {word: number for number, word in enumerate(["<u>", "</s>", "user", "assistant", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<u>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=TEMPLATE)
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": [0]}
    for name, family, more in ("dense", "llama", {}), ("moe", "qwen3_moe", experts):
        config = transformers.AutoConfig.for_model(family, **SHAPE, **more)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    for name, rows in ROWS.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with mock.patch.object(datasets.config, "HF_DATASETS_CACHE", folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        yield folder


def planned(folder, rows, framework="trl", model="dense", gpus=1, **options):
    job = {"seq_len": 128, "global_batch": 8, "epochs": 2, "goodput": 1, "lengths": folder / f"{rows}.jsonl"}
    if model == "moe":  # Its family has a tokenizer's class of its own.
        job = {"seq_len": 128, "global_batch": 8}
    return lm.plan_training(folder / model, f"{gpus}xA100", framework=framework, **job | options)


def started(method, text, folder, *flags):
    """The trainer that `trl METHOD --config` is about to run. An unknown key is an error."""
    (file := folder / "run.yaml").write_text(text)
    flags += ("--use_vllm", "false", "--reward_funcs", "think_format_reward") * (method == "grpo")
    script = importlib.import_module(f"trl.scripts.{method}")
    cpu = ["--use_cpu", "--attn_implementation", "eager", "--save_strategy", "no", "--output_dir", str(folder / "out")]
    parsed = script.make_parser().parse_args_and_config(["--config", str(file), *cpu, *flags])
    trainer = getattr(trl, f"{method.upper()}Trainer")
    with mock.patch.object(trainer, "train", autospec=True, side_effect=EOFError) as train, pytest.raises(EOFError):
        script.main(*parsed)
    return train.call_args.args[0]


def assert_same(run, trainer):
    args, models = trainer.args, [trainer.model, *filter(None, [getattr(trainer, "ref_model", None)])]
    assert (run.layout.micro_batch, run.micro_batches) == (
        args.per_device_train_batch_size,
        args.gradient_accumulation_steps,
    )
    assert (run.layout.recompute == "full") == args.activation_checkpointing
    assert run.trainable_parameters == sum(each.numel() for each in trainer.model.parameters() if each.requires_grad)
    held = sum(each.nbytes for model in models for each in model.parameters())
    assert run.memory[0].weights_bytes == pytest.approx(held, rel=0.01)
    steps = args.num_train_epochs * math.ceil(len(trainer.get_train_dataloader()) / args.gradient_accumulation_steps)
    assert run.gpu_hours * 3600 / run.step_s == pytest.approx(steps, rel=0.03)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ("chats", {"lora_rank": 2}),
        ("chats", {"packing": False, "micro_batch": 2, "recompute": "full"}),
        ("chats", {"lora_rank": 2, "lora_targets": "v_proj"}),
        ("pairs", {"method": "dpo", "lora_rank": 2}),
        ("pairs", {"method": "dpo", "state_precision": "bf16"}),
        ("prompts", {"method": "grpo", "completion_len": 8, "generations": 4, "reference": True}),
        ("prompts", {"method": "grpo", "completion_len": 8, "generations": 4, "iterations": 3}),
    ],
)
def test_trl_trains_from_the_export_as_planned(folder, rows, options):
    plan = planned(folder, rows, **options)
    trainer = started(plan.settings.method, plan.export(), folder)
    assert_same(plan.best, trainer)
    trainer.args.max_steps = 2
    assert math.isfinite(trainer.train().training_loss)
    assert trainer.state.global_step == 2


@pytest.mark.parametrize("targets", [None, "all-linear", "q_proj,k_proj", "gate_proj,up_proj,down_proj,experts"])
def test_trl_adapts_the_experts_only_if_the_plan_does(folder, targets):
    plan = planned(folder, "", model="moe", lora_rank=2, lora_targets=targets)
    config = trl.ModelConfig(**{key: value for key, value in yaml.safe_load(plan.export()).items() if "lora" in key})
    config.use_peft = True
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "moe")
    adapted = importlib.import_module("peft").get_peft_model(model, trl.get_peft_config(config))
    assert adapted.get_nb_trainable_parameters()[0] == plan.best.trainable_parameters


@pytest.mark.parametrize("more", ["", "use_peft: true\n", "gradient_checkpointing: false\ndtype: bfloat16\n"])
def test_a_file_has_trls_defaults_and_comes_back_as_planned(folder, more):
    text = f"model_name_or_path: {folder}/dense\ndatasets:\n- path: json\n  data_files: {folder}/chats.jsonl\n{more}"
    (folder / "own.yaml").write_text(text)
    result, trainer = lm.improve_training(folder / "own.yaml", "1xA100", goodput=1), started("sft", text, folder)
    assert_same(result.current, trainer)
    masks = [batch["attention_mask"] for batch in trainer.get_train_dataloader()]
    assert result.current.fill == pytest.approx(
        sum(int(m.sum()) for m in masks) / sum(m.numel() for m in masks), abs=0.02
    )
    assert_same(result.plan.best, started("sft", result.export(), folder))


def test_trl_without_a_limit_is_estimated_at_the_longest_sample(folder):
    text = f"model_name_or_path: {folder}/dense\nmax_length: null\n"
    text += f"datasets:\n- path: json\n  data_files: {folder}/chats.jsonl\n"
    (folder / "own.yaml").write_text(text)
    result = lm.improve_training(folder / "own.yaml", "1xA100", goodput=1)
    trainer = started("sft", result.export(), folder)
    assert result.plan.seq_len == max(map(len, trainer.train_dataset["input_ids"]))
    assert_same(result.plan.best, trainer)


def test_data_that_cannot_be_counted_is_a_caveat_with_its_line(folder):
    (folder / "bad.jsonl").write_text(json.dumps(ROWS["chats"][0]) + '\n{"messages": [{"role": "user"}]}\n')
    (folder / "own.yaml").write_text("base_model: dense\ndatasets:\n- path: bad.jsonl\n")
    (caveat,) = lm.improve_training(folder / "own.yaml", "1xA100").caveats
    assert re.search("taken to be full.*line 2", caveat)


@pytest.mark.parametrize("zero", [2, 3])
def test_trl_takes_qlora_with_fsdp_and_offload(folder, zero):
    plan = planned(
        folder, "chats", gpus=2, lora_rank=2, quantization="nf4", zero=zero, offload="parameters" if zero == 3 else None
    )
    (file := folder / "run.yaml").write_text(plan.export())
    parser = importlib.import_module("trl.scripts.sft").make_parser()
    _, args, model, _ = parser.parse_args_and_config(["--config", str(file), "--use_cpu"])
    fsdp = args.fsdp_plugin_args
    assert (fsdp["fsdp_version"], fsdp["reshard_after_forward"], fsdp.get("cpu_offload", False)) == (
        2,
        zero == 3,
        zero == 3,
    )
    assert str(trl.get_quantization_config(model).bnb_4bit_quant_storage) == f"torch.{model.dtype}"


SPREAD = {
    "fsdp": {"zero": 3, "recompute": "full"},
    "qlora with fsdp and offload": {"lora_rank": 2, "quantization": "nf4", "offload": "parameters"},
    "8-bit adam": {"zero": 3, "optimizer": "adamw-8bit"},
    "deepspeed": {"lora_rank": 2, "deepspeed": True, "zero": 2},
}


@pytest.mark.parametrize("name", SPREAD)
def test_trl_trains_from_the_export_on_two_ranks(folder, exports, name):
    plan = planned(folder, "chats", gpus=2, micro_batch=2, attention="plain", **SPREAD[name])
    (own := folder / name.replace(" ", "-")).mkdir()
    (own / "run.yaml").write_text(plan.export())
    argv = [str(Path(trl.__file__).with_name("scripts") / "sft.py"), "--config", "run.yaml", "--max_steps", "2"]
    environment = {"HF_DATASETS_CACHE": str(own), "HF_HUB_DISABLE_TELEMETRY": "1", "MASTER_ADDR": "127.0.0.1"}
    case = {"folder": str(own), "world": 2, "argv": argv, "environment": environment, "real": True}
    needed = {"deepspeed": ["deepspeed"], "8-bit adam": ["torchtitan"]}.get(name, [])  # That brings torchao.
    report = exports.run("trainer", {name: case}, *needed)[name]
    assert "error" not in report, report["error"]
    assert (report["rows_a_step"], len(report["steps"]), report["whole_gradients"]) == (8, 2, False)
    assert report["own_share"] == pytest.approx(1 if name == "deepspeed" else 0.5, abs=0.25)
    assert (report["wrapper"] == "DeepSpeedEngine") == (name == "deepspeed")


def assert_same_lengths(folder, rows, trainer):
    lengths = lm.load_lengths(folder / f"{rows}.jsonl", tokenizer=folder / "dense").tolist()
    if "input_ids" in (seen := trainer.train_dataset).column_names:
        assert [len(row["input_ids"]) for row in seen] == lengths
    else:
        assert [
            [len(row["prompt_ids"] + row[f"{side}_ids"]) for side in ("chosen", "rejected")] for row in seen
        ] == lengths


@pytest.mark.parametrize("rows", ["sharegpt", "alpaca", "turns from", "capitals", "sharegpt pairs"])
def test_rows_that_trl_would_misread_are_converted_for_it(folder, rows):
    plan = planned(folder, rows, seq_len=512, packing=False, method="dpo" if "pairs" in rows else "sft")
    assert_same_lengths(folder, rows, started(plan.settings.method, plan.export(), folder))


def test_a_file_with_such_rows_comes_back_with_the_converted_ones(folder):
    (data := folder / "own.jsonl").write_bytes((folder / "sharegpt.jsonl").read_bytes())
    (folder / "own.yaml").write_text(
        f"model_name_or_path: {folder}/dense\ndatasets:\n- path: json\n  data_files: {data}\n"
    )
    result = lm.improve_training(folder / "own.yaml", "1xA100", packing=False)
    assert f"trl misreads {data}: the export has a converted copy" in result.caveats
    assert "datasets" in [change.name for change in result.changes]
    assert not (folder / "own.jsonl.loadmaster").exists()
    assert_same_lengths(folder, "own", started("sft", result.export(), folder))


@pytest.mark.parametrize(("packing", "micro_batch"), [(True, 1), (True, 4), (False, 64)])
@pytest.mark.parametrize("seq_len", [1024, 4096])
def test_a_short_step_takes_the_time_of_what_trl_puts_in_it(folder, seq_len, packing, micro_batch):
    job = {"seq_len": seq_len, "global_batch": 64, "packing": packing, "lora_rank": 2, "recompute": "none"}
    plan = planned(folder, "alpaca", **job, micro_batch=micro_batch)
    shapes = [batch["input_ids"].shape for batch in started("sft", plan.export(), folder).get_train_dataloader()]
    assert len(plan.timeline().passes[0]) == 2 * len(shapes)

    def products_s(rows, tokens, **more):  # Of a large model, whose time is that of its products.
        job = {"seq_len": tokens, "global_batch": rows, "framework": "trl", "lora_rank": 2} | more
        layout = lm.Layout(micro_batch=micro_batch if more else rows)
        return lm.estimate_training("llama-3.1-8b", "1xA100", layout, **job).time.compute_s

    lengths = lm.load_lengths(folder / "alpaca.jsonl", tokenizer=folder / "dense")
    estimated = products_s(64, seq_len, lengths=lengths, packing=packing)
    assert estimated == pytest.approx(sum(products_s(*shape) for shape in shapes), rel=0.05)


QLORA = {"lora_rank": 2, "quantization": "nf4"}
SHARED = {
    "qlora": ("chats", QLORA),
    "full": ("sharegpt", {"packing": False, "recompute": "full"}),
    "alpaca": (
        "alpaca",
        {"lora_rank": 4, "lora_targets": "q_proj,v_proj", "optimizer": "adamw-8bit", "packing": False},
    ),
    "dpo": ("pairs", {"method": "dpo", "lora_rank": 2}),
    "fsdp": ("chats", QLORA | {"gpus": 2, "offload": "parameters"}),
}
CASES = {f"{name} {kind}": (name, *case) for name in ("axolotl", "llamafactory") for kind, case in SHARED.items()}
CASES["axolotl grpo"] = ("axolotl", "prompts", {"method": "grpo", "completion_len": 8, "lora_rank": 2, "iterations": 2})
CASES["axolotl 8-bit adam"] = ("axolotl", "chats", {"gpus": 2, "zero": 3, "optimizer": "adamw-8bit"})
CASES["axolotl deepspeed"] = ("axolotl", "chats", {"gpus": 2, "offload": "optimizer"})
OWN = "base_model: {0}/dense\nlearning_rate: 1.0e-4\nadapter: lora\nlora_r: 4\nlora_alpha: 4\nsdp_attention: true\n"
OWN += "gradient_accumulation_steps: 4\ndatasets:\n  - path: {0}/chats.jsonl\n    type: chat_template\n"


@pytest.fixture(scope="module")
def validated(folder, exports):
    """Each plan with its file, and what the validator made of that."""
    plans = {name: planned(folder, rows, framework, **options) for name, (framework, rows, options) in CASES.items()}
    texts = {name: plan.export() for name, plan in plans.items()}
    (folder / "own.yaml").write_text(OWN.format(folder))
    improved = lm.improve_training(folder / "own.yaml", "1xA100")
    plans["axolotl edited"], texts["axolotl edited"] = improved.plan, improved.export()
    texts["spoilt"] = texts["llamafactory qlora"] + "sequence_len: 128\n"
    for name, text in texts.items():
        (own := folder / name).mkdir()
        (own / "run.yaml").write_text(text + f"cache_dir: '{own}'\n" * ("dataset_dir" in text))
    return plans, exports.run("tuners", {name: {"folder": str(folder / name)} for name in texts}, "tuners")


@pytest.mark.parametrize("name", [*CASES, "axolotl edited"])
def test_the_validator_keeps_every_key_and_the_file_reads_back(folder, validated, name):
    plan, report = validated[0][name], validated[1][name]
    best = plan.best
    assert {key: value for key, value in report.items() if key != "rows"} == {
        "dropped": [],
        "batch": [best.layout.micro_batch, best.micro_batches, plan.seq_len],
        "recomputes": best.layout.recompute == "full",
        "packs": best.settings.packing,
        "rank": best.settings.lora_rank,
    }
    if "rows" in report:  # LLaMA-Factory has read the data by our entry.
        assert math.ceil(report["rows"] / 8) == pytest.approx(plan.data.epoch_steps, rel=0.03)
    read = lm.improve_training(Path(folder, name, "run.yaml"), plan.cluster).current
    assert (read.layout, read.settings) == (best.layout, best.settings)


def test_the_validator_refuses_a_spoilt_file(validated):
    assert "sequence_len" in validated[1]["spoilt"]["error"]
