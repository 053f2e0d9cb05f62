"""Planning from the run that a user's own file states."""

import json
import pickle
import shlex
import warnings
from pathlib import Path

import pytest
from run_files import EXAMPLE, LOG, stated

import loadmaster as lm
from loadmaster.cli import main
from loadmaster.training.improve import Change

RUN = "--seq-length 4096 --micro-batch-size 1 --global-batch-size 128 --bf16"
TP, PP = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "run.sh").write_text(text)
        return tmp_path / "run.sh"

    return save


@pytest.fixture(scope="module")
def example():
    return lm.improve_training(EXAMPLE, "H100")


def test_the_gain_is_split_between_settings_and_layout(example):
    job = {"seq_len": 8192, "global_batch": 128}
    assert example.tuned == lm.estimate_training("llama-3.1-70b", "64xH100", example.current.layout, **job)
    assert example.plan.best == lm.plan_training("llama-3.1-70b", "64xH100", **job).best
    assert not example.current.settings.overlap
    assert min(example.settings_gain, example.layout_gain) > 1
    assert example.gain == pytest.approx(example.settings_gain * example.layout_gain)


def test_a_log_gives_what_its_script_does(example):
    logged = lm.improve_training(LOG, "H100")
    assert (logged.current, logged.plan.best) == (example.current, example.plan.best)
    # A log also states the defaults that the script leaves out.
    assert [(each.name, each.new) for each in logged.changes] == [(each.name, each.new) for each in example.changes]


def test_the_result_is_a_plain_record(example):
    assert pickle.loads(pickle.dumps(example)) == example == lm.load_plan(json.loads(json.dumps(example.to_dict())))
    assert f"{example.gain:.2f} times as fast" in str(example)
    assert example.export() == example.plan.export()
    with pytest.raises(AttributeError):
        example.changes = ()


@pytest.mark.parametrize(
    ("model", "flags", "options"),
    [
        ("llama-3.1-8b", f"{TP} 4 {PP} 4 --num-layers-per-virtual-pipeline-stage 2", {}),
        ("llama-3.1-8b", f"{TP} 4 --sequence-parallel --tp-comm-overlap", {"tp": 1, "zero": 3}),
        ("llama-3.1-8b", "--use-megatron-fsdp --ckpt-format fsdp_dtensor --sequence-parallel", {"tp": 2, "pp": 2}),
        ("llama-3.1-8b", "--use-torch-fsdp2 --attention-backend flash", {"zero": 1}),
        ("llama-3.1-8b", f"{PP} 4 --decoder-last-pipeline-num-layers 5 --recompute-activations", {"pp": 2, "vpp": 4}),
        ("qwen3-30b-a3b", f"{TP} 2 --sequence-parallel {PP} 4 --moe-token-dispatcher-type allgather", {}),
        ("qwen3-30b-a3b", f"{PP} 4 --recompute-activations", {"recompute": "selective", "dispatcher": "deepep"}),
    ],
)
def test_the_changes_turn_the_run_into_the_best(model, flags, options, saved):
    result = lm.improve_training(saved(f"{RUN} {flags}"), "16xH100", model=model, **options)
    edited = stated(f"{RUN} {flags}") | {change.name: change.new for change in result.changes}
    words = [
        shlex.join([flag, *([] if value == "on" else value.split() if flag.endswith("-modules") else [value])])
        for flag, value in edited.items()
        if value not in (None, "off") and flag.startswith("--")
    ]
    again = lm.improve_training(saved("\n".join(words)), "16xH100", model=model, **options)
    assert (again.current.layout, again.current.step_s) == (result.plan.best.layout, result.plan.best.step_s)
    assert again.caveats == ()


def test_only_the_changes_that_matter_are_listed(saved):
    flags = f"{RUN} {TP} 2 {PP} 2 --num-virtual-stages-per-pipeline-rank 2 --attention-backend fused --lr 1"
    flags += " --sequence-parallel --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
    pins = {
        "tp": 2,
        "cp": 1,
        "pp": 2,
        "layer_counts": [[8, 8], [8, 8]],
        "micro_batch": 1,
        "zero": 1,
        "recompute": "none",
    }
    assert lm.improve_training(saved(flags), "16xH100", model="llama-3.1-8b", **pins).changes == (
        Change("--cross-entropy-loss-fusion", "off", "on"),
        Change("--tp-comm-overlap", "off", "on"),
    )


@pytest.mark.parametrize(
    ("gpu", "head", "is_listed"), [("A100", "", True), ("A100", "export UB_SKIPMC=1", False), ("H100", "", False)]
)
def test_an_overlap_without_multicast_comes_with_the_variable_that_lets_it_start(gpu, head, is_listed, saved):
    script = saved(f"{head}\ntorchrun pretrain_gpt.py {RUN} {TP} 4 --sequence-parallel")
    result = lm.improve_training(script, f"16x{gpu}", model="llama-3.1-8b", tp=4)
    assert Change("--tp-comm-overlap", "off", "on") in result.changes
    assert (Change("UB_SKIPMC", None, "1") in result.changes) == is_listed
    assert result.caveats == ()


@pytest.mark.parametrize("is_off", [False, True])
def test_longer_rows_come_without_the_loaders_dense_mask(is_off, saved):
    change = Change("--no-create-attention-mask-in-dataloader", "off", "on")
    script = saved(f"{RUN} {TP} 8 {change.name * is_off}")
    assert (change in lm.improve_training(script, "16xH100", model="llama-3.1-8b", seq_len=65536).changes) != is_off


@pytest.mark.parametrize("framework", ["megatron", "megatron@0.15", "mindformers"])
@pytest.mark.parametrize("model", ["llama-3.1-8b", "qwen3-30b-a3b"])
def test_an_export_cannot_be_improved(model, framework, saved):
    plan = lm.plan_training(model, "32xH100", seq_len=4096, global_batch=128, framework=framework)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lm.LoadmasterWarning)
        result = lm.improve_training(saved(plan.export()), "H100")
    assert (result.current, result.gain, result.changes) == (plan.best, 1, ())


def test_the_keys_of_a_yaml_file_change(saved):
    job = {"seq_len": 4096, "global_batch": 128, "framework": "mindformers"}
    text = lm.plan_training("qwen3-8b", "16xH100", **job, tp=4, pp=1).export().replace("FILL_IN", "1")
    changes = lm.improve_training(saved(text), "H100", tp=2).changes
    assert Change("parallel_config.model_parallel", "4", "2") in changes
    assert not any("FILL_IN" in str(change) for change in changes)


def test_the_numerics_stay_unless_asked(saved):
    file = saved(f"{RUN} {TP} 8 --fp8-format hybrid --grad-reduce-in-bf16")
    kept = lm.improve_training(file, "8xH100", model="llama-3.1-8b").plan.settings
    assert (kept.precision, kept.grad_precision) == ("fp8", "bf16")
    changed = lm.improve_training(file, "8xH100", model="llama-3.1-8b", precision="bf16")
    assert (changed.current.settings.precision, changed.plan.settings.precision) == ("fp8", "bf16")
    assert Change("--fp8-format", "hybrid", None) in changed.changes


def test_todays_run_need_not_fit_or_be_advisable(saved):
    assert not lm.improve_training(saved(RUN), "8xH100", model="llama-3.1-8b").current.fits
    file = saved(f"{RUN} {TP} 2 --use-megatron-fsdp --num-distributed-optimizer-instances 2")
    layout = lm.improve_training(file, "16xH100", model="llama-3.1-8b").current.layout
    assert (layout.tp, layout.zero, layout.dp_shard) == (2, 3, 4)


def test_another_number_of_gpus_changes_dp():
    result = lm.improve_training(EXAMPLE, "128xH100")
    assert (result.current.layout.dp, result.caveats) == (
        4,
        ("it launches 64 GPUs, and is estimated on the cluster's 128",),
    )


def test_a_plan_that_cannot_be_exported_lists_fields():
    result = lm.improve_training(EXAMPLE, "H100", loss="chunked", tp=4)
    assert Change("tp", "8", "4") in result.changes
    assert "no chunked loss" in result.caveats[0]


@pytest.mark.parametrize(
    ("text", "cluster", "options", "message"),
    [
        (RUN, "8xH100", {}, r"does not give the model \(it has no --num-layers"),
        (RUN, "H100", {"model": "gpt2"}, "as in 8xH100, since .* does not give it"),
        ("--micro-batch-size 1", "8xH100", {"model": "gpt2"}, "does not give seq_len or global_batch"),
        (f"{RUN} {TP} 5", "8xH100", {"model": "gpt2"}, "its layout on 8xH100-SXM is not legal"),
        (RUN, "8xH100", {"framework": "torchtitan"}, "is for megatron, but framework is torchtitan"),
        ("a,b\n1,2\n", "8xH100", {}, "is no Megatron script or log, and no YAML of"),
        ('{"format": "loadmaster.improvement/1"}', "8xH100", {}, "is a plan that loadmaster saved"),
    ],
)
def test_what_is_missing_or_wrong_is_named(text, cluster, options, message, saved):
    with pytest.raises(lm.InputError, match=message):
        lm.improve_training(saved(text), cluster, **options)


def test_the_command(example, tmp_path, capsys):
    def printed(*flags):
        assert main(["train", "--from", str(EXAMPLE), "--cluster", "H100", *flags]) == 0
        return capsys.readouterr().out

    assert printed("--verbose") == f"{example.details()}\n"
    assert printed("--export", "-o", str(tmp_path / "out.json")) == example.export()
    assert json.loads(printed("--json")) == json.loads((tmp_path / "out.json").read_text()) == example.to_dict()


def test_a_script_in_place_of_the_model_is_sent_to_the_flag(capsys):
    assert main(["train", str(EXAMPLE), "--cluster", "64xH100"]) == 2
    assert "put --from before it" in capsys.readouterr().err


def test_a_layout_is_printed_with_the_quotes_that_a_script_needs(example):
    (layout,) = (change.new for change in example.changes if change.name.endswith("layout"))
    assert f"(not set)  '{layout}'" in str(example)


def test_a_terminal_escape_in_the_file_is_not_printed_or_saved(saved):
    result = lm.improve_training(saved(f"{RUN} --spec '\x1b[2J'"), "8xH100", model="llama-3.2-1b", top=1)
    assert "no term for --spec" in str(result)
    assert "\x1b" not in str(result)
    assert lm.load_plan(result.to_dict()) == result


def test_the_options_are_read_once(saved):
    with pytest.warns(lm.LoadmasterWarning, match="only with a budget") as warned:
        result = lm.improve_training(saved(RUN), "8xH100", model="llama-3.2-1b", goodput=0.5, tp=iter([2]), top=1)
    assert (len(warned), result.plan.best.layout.tp) == (1, 2)


def test_what_the_framework_cannot_tune_is_not_blamed_on_the_layout():
    with pytest.raises(lm.InputError, match=r"^loadmaster cannot plan a quantized base for megatron"):
        lm.improve_training(EXAMPLE, "H100", lora_rank=8, quantization="nf4")


@pytest.mark.parametrize("name", ["run.sh", "cluster.json", "model/config.json"])
def test_the_output_never_replaces_an_input(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    texts = {
        "run.sh": RUN,
        "cluster.json": '{"gpu": "H100", "count": 8}',
        "model/config.json": json.dumps(lm.Model.load("llama-3.2-1b").to_dict()),
    }
    for path, text in texts.items():
        Path(path).write_text(text)
    assert main(["train", "model", "--from", "run.sh", "--cluster", "cluster.json", "-o", f"./{name}"]) == 2
    assert f"cannot write {name}" in capsys.readouterr().err
    assert Path(name).read_text() == texts[name]


def test_an_offset_may_start_with_a_minus(capsys):
    job = "train llama-3.1-8b --cluster 8xH100 --seq-len 4096 --global-batch 64 --pp 4 --vpp 1 --json"
    assert main([*job.split(), "--offset", "-1,1,1,-1"]) == 0
    assert lm.load_plan(json.loads(capsys.readouterr().out)).best.layout.layer_counts == ((7, 9, 9, 7),)


def test_a_size_that_is_given_need_not_be_resolved(saved):
    file = saved("torchrun pretrain_gpt.py --bf16 --micro-batch-size 1 --seq-length $LEN --global-batch-size $GBS")
    with pytest.raises(lm.InputError, match=r"\$GBS"):
        lm.improve_training(file, "8xH100", model="llama-3.2-1b", seq_len=2048)
    plan = lm.improve_training(file, "8xH100", model="llama-3.2-1b", seq_len=2048, global_batch=64).plan
    assert (plan.seq_len, plan.global_batch) == (2048, 64)


def test_a_named_model_of_another_size_is_pointed_out():
    assert lm.improve_training(EXAMPLE, "H100", model="llama-3.1-70b").caveats == ()
    caveats = lm.improve_training(EXAMPLE, "H100", model="llama-3.1-8b").caveats
    assert caveats[0] == "--num-layers is 80, but it is estimated with the 32 of llama-3.1-8b"


FINETUNE = """
use_legacy: False
use_parallel: True
pretrained_model_dir: /absent
parallel: {parallel_mode: 1, enable_parallel_optimizer: True, dataset_strategy: [[1, 1], [1, 1, 1, 1]]}
parallel_config: {model_parallel: 2, pipeline_stage: 4, micro_batch_num: 16, vocab_emb_dp: False}
recompute_config: {recompute: [3, 2, 1, 0]}
train_dataset: {data_loader: {config: {seq_length: 4096}}}
model: {model_config: {offset: [1, 1, 0, -2]}}
"""


def test_a_named_model_is_placed_by_a_yaml_files_offset(saved):
    with pytest.raises(lm.InputError, match="name the model"):
        lm.improve_training(saved(FINETUNE), "H100")
    result = lm.improve_training(saved(FINETUNE), "H100", model="qwen3-8b")
    layout = result.current.layout
    assert (layout.layer_counts, layout.recompute_counts, result.caveats) == (((10, 10, 9, 7),), ((3, 2, 1, 0),), ())


def test_a_yaml_file_changes_only_where_its_bases_and_defaults_differ(saved, tmp_path):
    (tmp_path / "base.yaml").write_text(FINETUNE)
    pins = {"tp": 2, "cp": 1, "pp": 1, "micro_batch": 1, "zero": 1, "sequence_parallel": False, "recompute": "full"}
    result = lm.improve_training(saved("base_config: base.yaml"), "H100", model="qwen3-8b", **pins)
    assert set(result.changes) == {
        Change("runner_config.gradient_accumulation_steps", None, "4"),
        Change("parallel_config.data_parallel", None, "4"),
        Change("parallel_config.pipeline_stage", "4", "1"),
        Change("parallel_config.micro_batch_num", "16", "1"),
        Change("parallel.dataset_strategy", "[[1, 1], [1, 1, 1, 1]]", "[[4, 1], [4, 1, 1, 1]]"),
        Change("recompute_config.recompute", "[3, 2, 1, 0]", "true"),
        Change("model.model_config.offset", "[1, 1, 0, -2]", "[0]"),
    }


def test_a_yaml_files_model_needs_no_export_for_its_keys_to_change(saved):
    result = lm.improve_training(saved(FINETUNE), "H100", model="qwen3-vl-8b", tp=4)
    assert Change("parallel_config.model_parallel", "2", "4") in result.changes
    assert result.caveats == ()


def test_a_saved_improvement_opens_and_exports(example, tmp_path):
    example.save(tmp_path / "out.json")
    loaded = lm.load_plan(tmp_path / "out.json")
    assert (loaded, str(loaded), loaded.export()) == (example, str(example), example.export())


@pytest.mark.parametrize("flag", ["--tensor-model-paralel-size", "--tensor-parallel-size", TP[1:], TP[:-5]])
def test_a_misspelt_parallel_size_is_pointed_out(flag, saved):
    result = lm.improve_training(saved(EXAMPLE.read_text().replace(TP, flag)), "H100", top=1)
    assert result.caveats == (f"'{flag}' is left out: did you mean {TP}?",)


def test_a_misspelt_section_is_not_read_as_one_device(saved):
    with pytest.raises(lm.InputError, match="did you mean parallel_config"):
        lm.improve_training(saved(FINETUNE.replace("parallel_config", "paralel_config")), "H100", model="qwen3-8b")
