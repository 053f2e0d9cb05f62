"""DeepSpeed reads every key of each exported JSON file, and trains with it under the `Trainer`."""

import pytest

import loadmaster as lm

VARIABLES = {"MODEL": "unused", "DATASET": "unused"}
FORMATS = {"bf16": "torch.bfloat16", "fp16": "torch.float16", "fp32": "torch.float32"}


def plan(model, gpus, **options):
    return lm.plan_training(model, f"{gpus}xH100", seq_len=4096, global_batch=256, framework="deepspeed", **options)


def top(model, *clusters):
    plans = {gpus: plan(model, gpus, top=2) for gpus in clusters}
    return {f"{model} on {gpus} #{i}": (plans[gpus], i) for gpus in clusters for i in range(2)}


READ = top("llama-3.1-8b", 8, 32) | top("llama-3.1-70b", 64) | top("llama-3.2-1b", 1, 16) | top("qwen3-30b-a3b", 16, 64)
READ["fp16"] = (plan("llama-3.2-1b", 8, precision="fp16", zero=2, overlap=False), 0)
READ["fp32"] = (plan("llama-3.2-1b", 8, precision="fp32", zero=0), 0)
TRAINED = {
    "zero 0": ("dense", {"zero": 0}),
    "zero 1": ("tied", {"zero": 1, "recompute": "full"}),
    "zero 2": ("dense", {"zero": 2, "grad_precision": "fp32"}),
    "zero 3": ("moe", {"zero": 3, "recompute": "full"}),
}
SPOILT = {
    "train_batch_size is not equal": ('"train_batch_size": 256', '"train_batch_size": 128'),
    "overlap_com\n  Extra inputs are not permitted": ("overlap_comm", "overlap_com"),
}


@pytest.fixture(scope="module")
def read(exports):
    cases = {name: exports.case(*READ[name], **VARIABLES) for name in READ}
    edits = SPOILT | {"misspelt": ("communication_data_type", "communication_dtype")}
    cases |= {why: exports.case(*READ["fp16"], edit=edit, **VARIABLES) for why, edit in edits.items()}
    return exports.run("deepspeed_config", cases, "deepspeed")


@pytest.fixture(scope="module")
def trained(exports, tiny):
    cases = {}
    for name, (kind, pins) in TRAINED.items():
        planned, arguments = tiny.plan(kind, "deepspeed", micro_batch=2, **pins), ["--max_grad_norm", "0.5"]
        cases[name] = exports.case(planned, arguments=arguments, **tiny.variables(kind)) | {"real": True}
    planned = tiny.plan("dense", "deepspeed", micro_batch=2, zero=3, lengths=[16] * 16, attention="plain")
    cases["packed"] = exports.case(planned, **tiny.variables("dense", "samples")) | {"real": True}
    return exports.run("trainer", cases, "deepspeed")


@pytest.mark.parametrize("name", READ)
def test_it_reads_the_layout(read, name):
    planned, candidate = READ[name]
    layout, settings = planned.candidates[candidate].layout, planned.settings
    assert read[name] == {
        "ignored": [],
        "batch": [planned.global_batch, layout.micro_batch],
        "stage": layout.zero,
        "overlap": settings.overlap and layout.zero > 0,
        "bf16": settings.precision == "bf16",
        "gradients": [settings.grad_precision, FORMATS[settings.grad_precision]],
    }


@pytest.mark.parametrize("why", SPOILT)
def test_it_refuses_a_spoilt_export(read, why):
    assert why in read[why]["error"]


def test_a_key_that_it_ignores_would_be_noticed(read):
    assert read["misspelt"]["ignored"] == ["communication_dtype"]


@pytest.mark.parametrize("name", TRAINED)
def test_two_ranks_take_the_step_that_one_process_takes(trained, tiny, name):
    (kind, pins), report = TRAINED[name], trained[name]
    assert "error" not in report, report["error"]
    gradients = FORMATS[pins.get("grad_precision", "bf16")]
    formats = ["torch.bfloat16", gradients, gradients]
    assert report["deepspeed"] == {"stage": pins["zero"], "formats": formats, "clipping": 0.5}
    assert (report["recomputes"], report["attention"]) == ("recompute" in pins, "sdpa")
    first, _ = report["steps"]
    assert {key: float(first[key]) for key in ("loss", "grad_norm")} == pytest.approx(tiny.first_step[kind], rel=0.02)
    assert report["rows"] == {str(row): 2 for row in range(8)}
    assert 0.9 < tiny.saved_loss(report) / float(report["steps"][-1]["loss"]) < 1


def test_a_plan_for_samples_trains_on_them_packed(trained, tiny):
    report = trained["packed"]
    assert "error" not in report, report["error"]
    assert set(map(tuple, report["positions"])) == {tuple(range(16)) * 4}
    assert float(report["steps"][0]["loss"]) == pytest.approx(tiny.first_loss_of_samples["dense"], rel=0.02)
