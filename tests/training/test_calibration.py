"""Calibrating on a user's runs, and using, saving and reading the result."""

import csv
import json
import pickle
import warnings
from pathlib import Path

import pytest
from printed import in_full

import loadmaster as lm
from loadmaster.cli import main
from loadmaster.training.job import constants_of

EXAMPLE = Path(__file__).parents[2] / "examples/logged_runs.csv"
JOB = {"seq_len": 4096, "global_batch": 64}
RUN = {"framework": "megatron", "model": "llama-3.1-8b", "gpu": "H100", "micro_batch": 1, "vpp": 1, "zero": 1}
RUN |= JOB | {"recompute": "none"}
FIVE = [
    RUN | {"gpus": gpus, "tp": tp, "pp": pp}
    for gpus, tp, pp in [(8, 1, 1), (8, 4, 1), (16, 2, 2), (32, 2, 1), (64, 8, 1)]
]
OTHERS = [
    RUN | {"model": "qwen3-32b", "gpus": gpus, "tp": tp, "pp": pp, "seq_len": length}
    for gpus, tp, pp, length in [(32, 4, 1, 2048), (32, 8, 2, 8192), (64, 4, 4, 4096)]
]


def moved(**values):
    return lm.Calibration.from_dict(
        {"constants": [{"name": name, "value": value, "default": 1} for name, value in values.items()]}
    )


TRUTH = moved(matmul_hopper=0.68, network_efficiency=0.49, communicator_gib=1.6)


def measured(rows, factors=None, truth=TRUTH):
    runs = lm.predict_runs(rows, calibration=truth).runs
    return [
        row | {"step_s": run.step_s * factor, "peak_gib": run.peak_gib}
        for row, run, factor in zip(rows, runs, factors or [1] * len(rows), strict=True)
    ]


def errors_elsewhere(calibration):
    (errors,) = lm.predict_runs(measured(OTHERS), calibration=calibration).errors
    return errors.median_step_error, errors.median_peak_error


@pytest.fixture(scope="module")
def calibration():
    return lm.calibrate(measured(FIVE, [1.01, 0.99, 1, 1.01, 0.99]))


def test_five_runs_teach_it_other_models_and_layouts(calibration):
    (time_before, memory_before), (time_after, memory_after) = errors_elsewhere(None), errors_elsewhere(calibration)
    assert time_after < 0.03 < 0.12 < time_before
    assert memory_after < memory_before / 3
    assert calibration.step_error.helps
    assert calibration.peak_error.helps
    assert calibration.suspects == ()


@pytest.mark.parametrize(("index", "factor"), [(0, 3), (1, 0.6), (2, 10), (3, 2), (4, 3)])
def test_one_outlier_is_named_and_does_not_ruin_the_fit(index, factor):
    calibration = lm.calibrate(measured(FIVE, [factor if each == index else 1 for each in range(5)]))
    without_it = lm.calibrate(measured(FIVE[:index] + FIVE[index + 1 :]))
    assert errors_elsewhere(calibration)[0] < min(errors_elsewhere(None)[0] / 2, errors_elsewhere(without_it)[0] + 0.01)
    assert [(run.line, run.column) for run in calibration.suspects] == [(index + 1, "step_s")]
    assert f"line {index + 1}: step_s" in str(calibration)


def test_a_system_twice_as_slow_all_round_is_followed():
    calibration = lm.calibrate(measured(FIVE, [2.05, 1.95, 2, 2.1, 1.9], truth=None))
    (errors,) = lm.predict_runs(measured(OTHERS, [2] * 3, truth=None), calibration=calibration).errors
    assert errors.median_step_error < 0.08


def test_runs_that_only_scatter_move_little_and_it_says_so():
    calibration = lm.calibrate(measured(FIVE, [1.25, 0.8, 1, 0.85, 1.2], truth=None))
    assert calibration.step_error.helps is False
    assert "does not help" in str(calibration)
    (errors,) = lm.predict_runs(measured(OTHERS, truth=None), calibration=calibration).errors
    assert errors.median_step_error < 0.03
    assert calibration.dense_range[1] > 1.3


def test_repeats_of_one_run_do_not_check_each_other():
    calibration = lm.calibrate(measured(FIVE[:1] * 4))
    assert (calibration.step_error.after, calibration.dense_range) == (None, None)
    assert "too few runs to check" in str(calibration)


def test_runs_that_went_out_of_memory_raise_the_reserve():
    rows = [FIVE[0] | {"seq_len": length} for length in range(3072, 8192, 64)]
    near = [row for row, run in zip(rows, lm.predict_runs(rows).runs, strict=True) if run.fits][-2:]
    calibration = lm.calibrate([row | {"oom": "yes"} for row in near])
    assert not lm.predict_runs(near, calibration=calibration).runs[-1].fits
    assert (calibration.wrong_fit_calls.before, calibration.step_error) == (1, None)


def test_every_planner_takes_it_and_a_plan_keeps_it(calibration, tmp_path):
    calibration.save(path := tmp_path / "mine.json")
    plan = lm.plan_training("llama-3.1-8b", "16xH100", **JOB, calibration=path)
    arguments = ("llama-3.1-8b", "16xH100", plan.best.layout)
    assert lm.estimate_training(*arguments, **JOB, calibration=calibration.to_dict()) == plan.best
    assert lm.estimate_training(*arguments, **JOB).step_s < plan.best.step_s / 1.1
    assert lm.load_plan(plan.to_dict()).calibration == calibration
    assert "a calibration to 5 runs of megatron on 8 to 64 H100-SXM" in in_full(plan)


def outlook(model, cluster, calibration):
    plan = lm.plan_training(model, cluster, **JOB, top=1, calibration=calibration)
    low, high = plan.best.step_range_s
    return high / low, [line for line in plan.assumptions if line.startswith("no measured run")]


def test_the_range_narrows_only_for_what_the_runs_cover():
    calibration = lm.calibrate(measured(FIVE + OTHERS))
    width, gaps = outlook("llama-3.1-8b", "16xH100", calibration)
    assert 1.1 < width < outlook("llama-3.1-8b", "16xH100", None)[0]
    assert gaps == []
    assert outlook("qwen3-30b-a3b", "16xH100", calibration)[0] == pytest.approx(
        outlook("qwen3-30b-a3b", "16xH100", None)[0]
    )
    width, gaps = outlook("llama-3.1-8b", "16xA100", calibration)
    assert width > outlook("llama-3.1-8b", "16xA100", None)[0]
    assert gaps == ["no measured run covers A100-SXM-80GB with this calibration"]


def test_runs_on_a_gpu_that_nobody_published_cover_it():
    calibration = lm.calibrate(measured([row | {"gpu": "Ascend-910B"} for row in FIVE[1:]]))
    assert outlook("llama-3.1-8b", "16xAscend-910B", None)[1]
    assert not outlook("llama-3.1-8b", "16xAscend-910B", calibration)[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step_s": 0.1}, "line 2: step_s is 0.1, but even at their peak 8 H100-SXM need"),
        ({"step_s": 4200}, "line 2: step_s is 4200, .* in seconds"),
        ({"step_s": -1}, "line 2: step_s must be a number above zero"),
        ({"peak_gib": 61000}, "line 2: peak_gib is 61000, but the H100-SXM has"),
        ({"peak_gib": 0.6}, "line 2: peak_gib is 0.6, a sliver"),
        ({"seq_len": None}, "line 2: seq_len is empty"),
        ({"global_batch": 0}, "line 2: global_batch is empty"),
        ({"gpus": None}, "line 2: gpus is empty"),
    ],
)
def test_a_wrong_cell_is_named(change, message):
    first, second = measured(FIVE[:2])
    with pytest.raises(lm.InputError, match=f"runs, {message}"):
        lm.calibrate([first, second | change])


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        ([{"gpu": "H100", "model": "llama-3.1-8b", "step_s": 3}], {}, "no columns 'seq_len', 'global_batch'"),
        (FIVE, {}, "nothing measured: fill in the column step_s"),
        ([FIVE[0] | {"source": "ours"}], {"source": "our"}, "no source 'our': did you mean 'ours'"),
        (7, {}, "path of a CSV file, or a list of mappings"),
    ],
)
def test_a_table_that_cannot_be_used_says_why(runs, options, message):
    with pytest.raises(lm.InputError, match=message):
        lm.calibrate(runs, **options)


def test_only_the_chosen_source_is_used():
    rows = [row | {"source": source} for row, source in zip(measured(FIVE[:3]), "aba", strict=True)]
    assert lm.calibrate(rows, source="a") == lm.calibrate(rows[::2])


def test_it_is_a_value(calibration, tmp_path):
    calibration.save(path := tmp_path / "mine.json")
    assert json.loads(path.read_text()) == calibration.to_dict()
    assert len({lm.Calibration.load(path), pickle.loads(pickle.dumps(calibration)), calibration}) == 1
    with pytest.raises(AttributeError):
        calibration.runs = 1


def test_the_first_format_opens_whole_and_plans():
    path = Path(__file__).parents[1] / "saved/inputs/calibration-1.json"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the calibration's constant")
        calibration = lm.Calibration.load(path)
    assert calibration.to_dict().items() >= json.loads(path.read_text()).items()
    assert lm.plan_training("llama-3.1-8b", "8xH100", **JOB, calibration=calibration).calibration == calibration


def test_a_calibration_of_the_first_release_still_moves_the_cases_whose_constant_was_split_off():
    slow = lm.Calibration.from_dict({"constants": [{"name": "network_efficiency", "value": 0.1, "default": 0.454}]})
    row = [FIVE[3] | {"gpu": "A100", "tp": 1, "zero": 3}]
    step_s = [
        lm.predict_runs(row, calibration=each).runs[0].step_s for each in (None, moved(network_efficiency=0.1), slow)
    ]
    assert step_s[0] == step_s[1] < step_s[2] / 1.5


def test_constants_that_were_dropped_added_or_refitted_since_do_not_stop_it():
    with pytest.warns(lm.LoadmasterWarning, match="'matmul_hoper' is not in this version.*'matmul_hopper'"):
        old = moved(matmul_hoper=0.5, congestion=0.4)
    assert constants_of(old) == constants_of(moved()) | {"congestion": 0.4}
    assert old.is_stale
    assert "calibrate again" in str(old)
    assert "calibrate again" in str(lm.plan_training("llama-3.1-8b", "8xH100", **JOB, calibration=old))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "loadmaster.calibration/2", "new": 1}, "is newer"),
        ({"format": "loadmaster.training/1"}, "format must be"),
        ({"constant": []}, "did you mean 'constants'"),
        ({"constants": [{"name": "overlap", "value": 0, "default": 1}]}, r"constants\[0\].value"),
        ({"constants": [{"name": "overlap", "value": 1e9, "default": 1}]}, "overlap is 1e.09, but must be within"),
        ({"constants": [{"name": "overlap", "value": 1, "default": 1}] * 2}, "listed twice"),
        ({"dense_range": [1.2, 0.9]}, "dense_range must be"),
    ],
)
def test_a_broken_file_is_named(calibration, tmp_path, change, message):
    (path := tmp_path / "mine.json").write_text(json.dumps(calibration.to_dict() | change))
    with pytest.raises(lm.InputError, match=rf"mine\.json: .*{message}"):
        lm.Calibration.load(path)


def test_the_commands_pass_it_along(tmp_path, capsys):
    path = str(tmp_path / "mine.json")
    assert main(["calibrate", str(EXAMPLE), "-o", path, "--json"]) == 0
    assert lm.Calibration.from_dict(json.loads(capsys.readouterr().out)) == lm.Calibration.load(path)
    errors = []
    for flags in ([], ["--calibration", path]):
        assert main(["predict", str(EXAMPLE), "--json", *flags]) == 0
        errors.append(json.loads(capsys.readouterr().out)["errors"][0]["median_step_error"])
    assert errors[1] < errors[0] / 3
    assert main(["predict", str(EXAMPLE), "--calibration", str(EXAMPLE)]) == 2
    assert "is a table" in capsys.readouterr().err


def test_the_table_is_not_overwritten(tmp_path):
    (path := tmp_path / "runs.csv").write_bytes(EXAMPLE.read_bytes())
    assert main(["calibrate", str(path), "-o", str(path)]) == 2
    assert path.read_bytes() == EXAMPLE.read_bytes()


def test_five_published_runs_of_an_unusual_system_predict_the_rest(shared):
    """The defaults were not fitted to the times of this source."""
    header, *lines = (shared / "training/measured_runs.csv").read_text(encoding="utf-8").splitlines()
    rows = list(csv.DictReader([header, *(line for line in lines if line.startswith("sailor,"))]))
    rest, calibration = rows[1::3] + rows[2::3], lm.calibrate(rows[::3])
    before, after = (lm.predict_runs(rest, calibration=each).errors[0] for each in (None, calibration))
    assert after.median_step_error < before.median_step_error / 2


def test_timed_runs_with_a_technique_cover_it_and_nothing_more():
    tuned = {"framework": "deepspeed", "optimizer": "sgd"}
    mine = lm.calibrate(measured([RUN | tuned | {"gpus": gpus, "tp": 1, "pp": 1} for gpus in (4, 8, 16)]))
    plan = lm.plan_training("llama-3.1-8b", "8xH100", **JOB | tuned, freeze_layers=4, calibration=mine.to_dict())
    assert [line.split(": ")[1] for line in plan.assumptions if line.startswith("not checked")] == ["frozen parts"]
