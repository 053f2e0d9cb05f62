"""Odd values in every argument of a sweep, and anywhere in its spec or its table."""

import sys

import pytest
from odd_calls import check_arguments, check_document

import loadmaster as lm

WORKFLOW = {
    "profiles": [{"stage": "only", "gpu": "H100", "devices": 1, "latency_s": 1}],
    "parameters": {"clips": 2},
    "gpus": {"H100": {"price_per_hour": 2}},
    "stages": [{"name": "only", "units": "clips"}],
}
SPECS = {
    "training": {
        "fixed": {"model": "gpt2", "gpu": "H100", "seq_len": 128, "global_batch": {"from": 1, "to": 2}, "tp": 1},
        "grid": {"count": [1], "network": ["100Gbps"], "tokens": {"from": "1B", "to": "1B", "times": 2}},
    },
    "batches": {
        "fixed": {"lengths": [3, 5, 4], "ranks": 1},
        "grid": {"capacity": {"from": 8, "to": 9, "step": 2}, "shuffle": [True]},
    },
    "serving": {
        "fixed": {"workflow": lm.Workflow.from_dict(WORKFLOW), "limits.time": 9, "settings": {"clips": 3}},
        "grid": {"fleet.H100": [1], "objective": ["time"]},
    },
    "placement": {
        "fixed": {"checkpoint": "gpt2", "machine": {"ram": "8GiB"}, "context": 128},
        "grid": {"quantization": ["Q8_0"], "machine.cores": [4]},
    },
}
# The arguments that a sweep reads itself. It only passes the others on.
READ = {
    "training": "model gpu count network global_batch top price",
    "batches": "lengths column capacity ranks cost_model budgets.images",
    "serving": "workflow settings settings.clips pricing fleet.H100 limits.cost",
    "placement": "checkpoint quantization usage machine machine.ram",
}


@pytest.fixture(autouse=True)
def _apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setitem(sys.modules, "ray", None)


def spec(planner):
    return {"planner": planner, **SPECS[planner]}


def swept(spec, **options):
    """A sweep turns any fault at a point into a row, which would hide it here."""
    table = lm.sweep(spec, **options)
    for reason in filter(None, table.column("reason")):
        assert not reason.startswith("loadmaster failed"), reason
    return table


def test_sweep():
    check_arguments(swept, {"spec": spec("batches")}, ("output", "executor", "address", "workers", "progress"))


@pytest.mark.parametrize("planner", SPECS)
def test_a_spec(planner):
    assert swept(spec(planner)).counts["ok"] == 1
    check_document(swept, {"format": "loadmaster.sweep_spec/1", "points": None, **spec(planner)}, cases=300)


@pytest.mark.parametrize("planner", SPECS)
def test_the_values_of_axes(planner):
    def with_axes(**axes):
        rest = {part: {k: v for k, v in SPECS[planner][part].items() if k not in axes} for part in ("fixed", "grid")}
        table = swept({"planner": planner, **rest, "grid": rest["grid"] | {key: [one] for key, one in axes.items()}})
        assert str(table)
        # A label or a reason may repeat the nan that was given, but no figure may be one.
        return [[row[name] for name in table.columns[len(table.grid) : -3]] for row in table]

    check_arguments(with_axes, {}, READ[planner].split())


def test_methods():
    table = lm.sweep(spec("batches"))
    check_arguments(lambda source: lm.Sweep.load(source), {"source": table.to_dict()})
    check_arguments(table.column, {"name": "gap"})
    check_arguments(table.pareto, {"minimize": "gap"}, ("maximize",))
    check_arguments(table.save, {"path": "table.csv"})


@pytest.mark.parametrize("planner", SPECS)
def test_a_table_that_opens_can_be_saved_and_has_a_page(planner):
    def read(document):
        table = lm.Sweep.load(document)
        table.save("table.csv")
        return table, lm.Sweep.load("table.csv"), lm.report(table)

    check_document(read, lm.sweep(spec(planner)).to_dict(), cases=200)
