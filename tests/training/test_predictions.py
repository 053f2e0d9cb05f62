"""Pricing tables of runs, and fitting the constants to them."""

import csv
import itertools
from statistics import mean

import pytest
from printed import in_full

import loadmaster as lm
from loadmaster.cli import main

LLAMA = {"layers": 32, "hidden": 4096, "ffn": 14336, "heads": 32, "kv_heads": 8, "head_dim": 128, "vocab": 128256}
LLAMA |= {"gated": 1, "tied": 0}
RUN = {"framework": "megatron@0.21", "gpu": "H100-SXM", "gpus": 16, "seq_len": 4096, "global_batch": 64}
RUN |= {"micro_batch": 1, "dp": 4, "tp": 2, "pp": 2, "vpp": 1, "cp": 1, "zero": 1, "recompute": "none"}


@pytest.fixture
def table(tmp_path):
    def write(*rows):
        path = tmp_path / "runs.csv"
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
            writer.writeheader()
            writer.writerows(rows)
        return path

    return write


def test_a_row_is_estimated_as_the_single_estimate(table):
    alone = lm.estimate_training("llama-3.1-8b", "16xH100", lm.Layout(tp=2, pp=2), seq_len=4096, global_batch=64)
    for run in lm.predict_runs(table(RUN | LLAMA, RUN | {"model": "llama-3.1-8b"})).runs:
        assert (run.step_s, run.peak_gib * 2**30, run.layout) == (alone.step_s, alone.peak_bytes, alone.layout)


@pytest.mark.parametrize("blank", ["", 0])
def test_any_cell_but_the_gpu_and_the_size_may_be_empty(table, blank):
    whole = RUN | LLAMA | {"ep": 1, "nic_gbps": 400, "gpus_per_node": 8, "step_s": 1, "peak_gib": 1}
    needed = ("gpu", "layers", "hidden") + (("gpus", "recompute") if blank == 0 else ())
    rows = [whole | {name: blank} for name in whole if name not in needed]
    with pytest.warns(lm.LoadmasterWarning, match="is taken as"):
        full, *emptied = lm.predict_runs(table(whole, *rows, {"gpu": "V100", "layers": 2, "hidden": 64})).runs
    assert len(emptied) == len(rows) + 1
    assert all(0 < run.step_s < 3 * full.step_s and run.peak_gib > 0 for run in emptied)
    assert {(run.layout.dp, run.layout.tp, run.layout.pp) for run in emptied[:-1]} == {(4, 2, 2)}


@pytest.mark.parametrize(
    "tuning",
    [
        {"lora_rank": 16, "lora_targets": ["q_proj", "v_proj"], "quantization": "nf4"},
        {"freeze": "embeddings", "freeze_layers": 0, "optimizer": "sgd"},
        {"offload": "parameters"},
    ],
)
def test_a_fine_tuning_row_is_estimated_as_the_single_estimate(tuning):
    job, layout = {"framework": "transformers", "seq_len": 2048, "global_batch": 8}, {"micro_batch": 1, "zero": 3}
    alone = lm.estimate_training("llama-3.1-8b", "2xH100", lm.Layout(**layout), **job, **tuning)
    row = job | layout | {"model": "llama-3.1-8b", "gpu": "H100", "gpus": 2, "recompute": "none"}
    tuned, full = lm.predict_runs([row | tuning, row]).runs
    assert (tuned.step_s, tuned.peak_gib * 2**30) == (alone.step_s, alone.peak_bytes)
    assert tuned.peak_gib < full.peak_gib


def test_shape_cells_change_a_named_model(table):
    named, restated, cut = lm.predict_runs(
        table(
            *(RUN | {"model": "mixtral-8x7b"} | cells for cells in ({}, {"layers": 32, "hidden": 4096}, {"layers": 4}))
        )
    ).runs
    assert (restated.step_s, restated.peak_gib) == (named.step_s, named.peak_gib)
    assert cut.layout.layer_counts == ((2, 2),)


@pytest.mark.parametrize(
    ("written", "estimated_as"),
    [
        ("Megatron-LM@main", "megatron@0.21"),
        ("Megatron DeepSpeed", "megatron-deepspeed"),
        ("megatron-bridge", "nemo"),
        ("Torch Titan", "torchtitan"),
        ("torchtitan@v0.3.1", "torchtitan@0.3"),
        ("ours", "unknown"),
    ],
)
def test_any_framework_name_is_estimated(table, written, estimated_as):
    assert lm.predict_runs(table(RUN | LLAMA | {"framework": written})).runs[0].framework == estimated_as


def test_a_run_that_is_silent_on_how_it_fitted_takes_the_least_that_explains_it(table):
    silent = {
        "framework": "megatron",
        "gpu": "H100",
        "gpus": 64,
        "seq_len": 8192,
        "global_batch": 128,
        "micro_batch": 1,
    }
    rows = [
        {"model": "llama-3.1-8b"},
        {"model": "llama-3.1-8b", "seq_len": 65536},
        {"model": "qwen3-32b", "seq_len": 4096},
    ]
    *runs, chunked = lm.predict_runs(
        table(*(silent | row for row in [*rows, {"model": "llama-3.1-70b", "tp": 4, "pp": 8}]))
    ).runs
    assert [(run.layout.zero, run.layout.recompute) for run in runs] == [(1, "none"), (1, "full"), (3, "none")]
    assert chunked.fits, "chunks that do not fit gain too little to be believed"


def test_rows_that_no_framework_would_accept_are_estimated(table):
    changes = [
        {"global_batch": 61},
        {"vpp": 40},
        {"vpp": 2, "global_batch": 4},
        {"zero": 3},
        {"ep": 64},
        {"heads": 33, "kv_heads": 11},
    ]
    runs = lm.predict_runs(table(*(RUN | LLAMA | change for change in changes))).runs
    assert [run.step_s > 0 and run.peak_gib > 0 for run in runs] == [True] * len(changes)


def test_each_kind_of_reading_takes_in_more(table):
    kinds = ["allocated_max", "reserved_rank0", "reserved_max", "device_max"]
    allocated, first, reserved, device = (
        run.peak_gib
        for run in lm.predict_runs(
            table(*(RUN | LLAMA | {"peak_kind": kind, "loss": "plain", "recompute": "full"} for kind in kinds))
        ).runs
    )
    assert first < allocated < reserved < device


def test_predictions_come_back_equal_with_errors_of_either_sign(table, tmp_path):
    runs = table(*(RUN | LLAMA | {"step_s": step_s, "peak_gib": 79} for step_s in (0.5, 50, 60)))
    assert main(["predict", str(runs), "-o", str(saved := tmp_path / "predictions.json")]) == 0
    assert lm.load_plan(saved) == lm.predict_runs(runs)
    assert [run.step_error > 0 for run in lm.load_plan(saved).runs] == [True, False, False]
    assert main(["predict", str(runs), "-o", str(runs)]) == 2


def test_errors_are_reported_by_source(table):
    assert lm.predict_runs(table(RUN | LLAMA)).errors == ()
    (plain,) = lm.predict_runs(table(RUN | LLAMA)).runs
    measured = [{"step_s": plain.step_s / factor, "oom": "no"} for factor in (0.7, 0.9, 1.2)]
    measured += [{"oom": "yes"}, {"oom": "unknown", "peak_gib": plain.peak_gib / 1.05}]
    predictions = lm.predict_runs(table(*(RUN | LLAMA | {"source": "ours"} | cells for cells in measured)))
    (errors,) = predictions.errors
    assert (errors.median_step_error, errors.median_step_bias, errors.median_peak_error) == pytest.approx(
        (0.2, -0.1, 0.05)
    )
    assert (errors.runs, errors.fit_calls, errors.fit_calls_right, errors.false_fits) == (5, 4, 3, 1)
    assert "3 of 4" in in_full(predictions)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gpus": 24}, "line 3: dp x tp x pp x cp is 16, but gpus is 24"),
        ({"gpu": "H10O"}, "line 3: "),
        ({"gpu": ""}, "line 3: gpu is empty"),
        ({"hidden": ""}, "line 3: hidden is empty"),
        ({"tp": "two"}, "line 3: tp must be a whole number"),
        ({"step_s": -1}, "line 3: step_s must be a number above zero"),
        ({"quantization": "nf4"}, "line 3: quantization .* give lora_rank too"),
        ({"precision": "int4"}, "line 3: precision cannot be 'int4'"),
    ],
)
def test_a_wrong_cell_is_named(table, change, message):
    with pytest.raises(lm.InputError, match=message):
        lm.predict_runs(table(RUN | LLAMA, RUN | LLAMA | change))


def test_columns_that_are_not_read_are_named_in_one_warning(table):
    with pytest.warns(
        lm.LoadmasterWarning, match=r"'microbatch' \(did you mean 'micro_batch'\?\), 'wandb url'"
    ) as caught:
        lm.predict_runs(table(RUN | LLAMA | {"microbatch": 4, "wandb url": "x"}))
    assert len(caught) == 1


def test_the_fit_recovers_other_hardware_despite_an_outlier(table):
    moved = {"matmul_hopper": 0.7, "scale_up_efficiency": 0.5}
    truth = {"constants": [{"name": name, "value": value, "default": 1} for name, value in moved.items()]}
    grid = itertools.product((1, 2, 4, 8), (1, 2), (1, 4), (2048, 16384))
    rows = [
        RUN | LLAMA | {"dp": "", "tp": tp, "pp": pp, "micro_batch": size, "seq_len": length}
        for tp, pp, size, length in grid
    ]
    times = [run.step_s for run in lm.predict_runs(table(*rows), calibration=truth).runs]
    times[0] *= 5
    runs = table(*(row | {"step_s": time} for row, time in zip(rows, times, strict=True)))
    before, after = (
        lm.predict_runs(runs, calibration=each).errors[0].median_step_error for each in (None, lm.calibrate(runs))
    )
    assert after < 0.02 < 0.15 < before


def test_published_runs_are_predicted_as_well_as_the_manual_says(shared):
    errors = {each.source: each for each in lm.predict_runs(shared / "training/measured_runs.csv").errors}
    times = [each.median_step_error for name, each in errors.items() if name not in ("sailor", "ultrascale-playbook")]
    assert mean(times) < 0.065
    assert max(times) < 0.18
    assert errors["simumax"].median_peak_error < 0.01
    assert mean(each.median_peak_error for each in errors.values() if each.median_peak_error) < 0.09
    assert errors["aleph-alpha"].fit_calls_right / errors["aleph-alpha"].fit_calls > 0.95


TYPED = {"framework": "megatron", "model": "gpt2", "gpu": "H100", "gpus": 8}
TYPED |= {"seq_len": 1024, "global_batch": 64, "step_s": 0.05}


def test_a_source_is_one_however_it_is_typed():
    rows = [TYPED | {"source": name} for name in ("Caf\u00e9 run", "CAFE\u0301_RUN.", "other")]
    assert [(each.source, each.runs) for each in lm.predict_runs(rows).errors] == [("Caf\u00e9 run", 2), ("other", 1)]
    assert lm.calibrate(rows, source="caf\u00e9-run").runs == 2


def test_a_misspelt_framework_is_not_passed_over_in_silence():
    with pytest.warns(lm.LoadmasterWarning, match="'megtron' is estimated as an unknown one: did you mean 'megatron'"):
        assert lm.predict_runs([TYPED | {"framework": "megtron"}]).runs[0].framework == "unknown"


def test_a_nul_in_a_row_is_refused_as_in_a_file():
    with pytest.raises(lm.InputError, match="runs has a NUL character"):
        lm.predict_runs([TYPED | {"source": "a\0b"}])


@pytest.mark.parametrize(
    ("framework", "is_sharded"), [("torchtitan", True), ("transformers", True), ("megatron", False)]
)
def test_a_run_is_sharded_over_cp_where_its_framework_always_does_so(framework, is_sharded, tmp_path):
    (tmp_path / "runs.csv").write_text(
        "model,gpu,gpus,framework,seq_len,global_batch,micro_batch,cp,zero\n"
        f"llama-3.1-8b,H100,16,{framework},8192,16,1,8,0\n"
    )
    (run,) = lm.predict_runs(tmp_path / "runs.csv").runs
    # Unsharded, the weights and their optimizer state alone take 120 GiB.
    assert run.fits == is_sharded
