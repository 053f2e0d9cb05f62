"""One GPU under several names."""

import pytest

import loadmaster as lm

DRIVERS = "NVIDIA H100 80GB HBM3"


def workflow(rows, gpus=("H100",)):
    profiles = [dict(zip(("stage", "gpu", "devices", "latency_s"), ("video", *row), strict=True)) for row in rows]
    offers = {name: {"price_per_hour": 3} for name in gpus}
    return {"profiles": profiles, "gpus": offers, "stages": [{"name": "video", "units": 12}]}


@pytest.mark.parametrize("other", [DRIVERS, "H100-SXM", "h100 sxm5"])
@pytest.mark.parametrize("gpus", [["H100"], [DRIVERS], []])
def test_rows_under_any_name_are_used(other, gpus):
    assert lm.plan_serving(workflow([("H100", 2, 30), (other, 1, 18)], gpus), "16xH100", objective="time").value == 18


def test_so_are_those_of_the_resolved_form():
    configs = [{"gpu": "H100", "devices": 2, "unit_s": [30]}, {"gpu": DRIVERS, "devices": 1, "unit_s": [18]}]
    resolved = {"stages": [{"name": "video", "units": [12], "configs": configs}]}
    assert lm.plan_serving(resolved, "16xH100", objective="time").value == 18


def test_another_gpu_stays_another():
    assert [gpu.name for gpu in lm.Workflow.load(workflow([("H100", 1, 18), ("H100 PCIe", 1, 25)])).gpus] == [
        "H100",
        "H100 PCIe",
    ]


def test_a_file_changes_its_bases_rows_and_prices_under_any_name():
    row = {"stage": "flux", "devices": 1, "latency_s": 0.01}

    def changed(in_rows, in_gpus):
        gpus = {in_gpus: {"price_per_hour": 2}}
        return lm.Workflow.load({"base": "chat", "profiles": [row | {"gpu": in_rows}], "gpus": gpus})

    assert changed(DRIVERS, "H100-SXM") == changed("H100", "H100")


def test_two_rows_for_one_replica_are_refused_unless_both_names_are_listed():
    rows = [("H100", 1, 18), ("H100-SXM", 1, 20)]
    with pytest.raises(lm.InputError, match="1xH100 and 1xH100-SXM, which are one GPU"):
        lm.Workflow.load(workflow(rows))
    assert lm.plan_serving(workflow(rows, ["H100", "H100-SXM"]), "16xH100-SXM", objective="time").value == 20
    with pytest.raises(lm.InputError, match="could be 'H100' or 'H100-SXM'"):
        lm.Workflow.load(workflow([*rows, (DRIVERS, 2, 10)], ["H100", "H100-SXM"]))


@pytest.mark.parametrize("column", ["first_latency_ms", "First power (kW)", "first_latency"])
def test_a_figure_in_another_unit_is_refused_and_not_left_out(tmp_path, column):
    (tmp_path / "rows.csv").write_text(f"stage,gpu,devices,latency_s,{column}\nvideo,H100,1,18,700\n")
    with pytest.raises(lm.InputError, match="convert it"):
        lm.Workflow.load(workflow([]) | {"profiles": tmp_path / "rows.csv"})
