"""Each row is what the planner gives for that point alone."""

import itertools
import json
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from processes import posix_only

import loadmaster as lm

LENGTHS = np.random.default_rng(0).integers(1, 500, 300)
GPT2 = {"model": "gpt2", "seq_len": 1024, "global_batch": 64}


def sweep(planner, fixed, grid, **options):
    return lm.sweep({"planner": planner, "fixed": fixed, "grid": grid}, **options)


def test_training_rows_are_the_single_plans_in_grid_order():
    grid = {"model": ["llama-3.1-8b", "gpt-17"], "cluster": ["1xA100", "16xH100", "8xA100+8xH100"], "tp": [1, 2]}
    job = {"seq_len": 4096, "global_batch": 32, "tokens": "10B"}
    table = sweep("training", job, grid)
    assert [tuple(row[key] for key in grid) for row in table] == list(itertools.product(*grid.values()))
    assert all(table.counts.values())
    for row in table:
        try:
            best = lm.plan_training(row["model"], row["cluster"], tp=row["tp"], **job).best
        except lm.LoadmasterError as error:
            assert row["status"] == ("infeasible" if isinstance(error, lm.InfeasibleError) else "error")  # noqa: PT017
            assert str(error).startswith(row["reason"])  # noqa: PT017
            assert row["step_s"] is None
            continue
        assert (row["status"], row["reason"], row["layout"]) == ("ok", None, str(best.layout))
        assert all(row[name] == getattr(best, name) for name in ("step_s", "mfu", "days", "peak_bytes", "gpus"))
        assert (row["step_low_s"], row["step_high_s"]) == best.step_range_s
        assert row["days_low"] / row["days"] == pytest.approx(row["step_low_s"] / row["step_s"])


@pytest.mark.parametrize("budgets", [{"tokens": ["1B", "3B"]}, {"epochs": [1, 2.5], "lengths": [LENGTHS]}])
def test_points_that_share_a_search_have_their_own_budgets(budgets):
    grid = {"price_per_gpu_hour": [1, 2.5], "cluster": ["2xA100", "8xH100"], "goodput": [0.5, 1], **budgets}
    table = sweep("training", GPT2, grid)
    for row, values in zip(table, itertools.product(*grid.values()), strict=True):
        plan = lm.plan_training(**GPT2, **dict(zip(grid, values, strict=True)))
        assert (row["layout"], row["baseline_step_s"]) == (str(plan.best.layout), plan.baseline.step_s)
        assert all(row[name] == getattr(plan.best, name) for name in ("step_s", "days", "cost", "energy_j"))


def test_points_that_share_a_search_share_its_failure():
    fixed = {"model": "llama-3.1-70b", "cluster": "2xH100", "seq_len": 4096, "global_batch": 8, "tokens": "1B"}
    table = sweep("training", fixed, {"price": [1, 2, 3]})
    assert table.column("status") == ("infeasible",) * 3
    assert len(set(table.column("reason"))) == 1


def test_a_point_that_does_not_fit_names_no_number_of_gpus():
    (row,) = sweep("training", {"model": "llama-3.1-70b", "seq_len": 4096, "global_batch": 8}, {"cluster": ["2xH100"]})
    assert row["reason"].endswith("too much")


@pytest.mark.parametrize("batches", ["48..64", range(48, 65), {"from": 48, "to": 64, "step": 4}, [56, 64]])
def test_an_odd_cluster_takes_the_batch_that_suits_it(batches):
    table = sweep("training", GPT2 | {"gpu": "H100", "global_batch": batches}, {"count": [56, 64]})
    assert table.column("batch") == (56, 64)
    assert table.rows[0]["step_s"] == lm.plan_training("gpt2", "56xH100", seq_len=1024, global_batch=56).best.step_s


def test_points_give_the_gpu_count_network_and_price(tmp_path):
    (tmp_path / "offers.csv").write_text("name,GPU,gpus,Network,price\na,H100,16,25Gbps,$2.50\nb,A100,16,,\n")
    spec = {"planner": "training", "fixed": GPT2 | {"tokens": "1B", "price": 1}, "points": "offers.csv"}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    table = lm.sweep(tmp_path / "spec.json")
    assert table.grid == ("name", "gpu", "count", "network", "price")
    clusters = [{"gpu": "H100", "nic": "25Gbps", "price_per_gpu_hour": 2.5}, {"gpu": "A100", "price_per_gpu_hour": 1}]
    for row, cluster in zip(table, clusters, strict=True):
        best = lm.plan_training(cluster=cluster | {"count": 16}, tokens="1B", **GPT2).best
        assert (row["step_s"], row["cost"], row["price"]) == (best.step_s, best.cost, cluster["price_per_gpu_hour"])
        assert row["cost_low"] < row["cost"] < row["cost_high"]


def test_a_column_of_the_users_own_is_copied_with_a_warning(tmp_path):
    (tmp_path / "p.csv").write_text("Rack no.,cluster\nB7,8xH100\n")
    with pytest.warns(lm.LoadmasterWarning, match="no argument 'Rack no.'"):
        (row,) = lm.sweep({"planner": "training", "fixed": GPT2, "points": tmp_path / "p.csv"})
    assert (row["Rack no."], row["status"]) == ("B7", "ok")


def test_a_word_in_the_first_row_is_not_taken_for_a_unit(tmp_path):
    (tmp_path / "p.csv").write_text("sequence_parallel\nno\n0\n")
    table = lm.sweep({"planner": "training", "fixed": GPT2 | {"cluster": "1xH100"}, "points": tmp_path / "p.csv"})
    assert table.column("status") == ("ok", "ok")


def test_a_bad_cell_costs_only_its_row(tmp_path):
    (tmp_path / "p.csv").write_text("gpu;count;price\nH100;many;1,5\nH100;;1,5\nH101;8;1,5\nH100;1.024;2,5\n")
    fixed = GPT2 | {"tokens": "1B", "global_batch": 1024}
    table = lm.sweep({"planner": "training", "fixed": fixed, "points": tmp_path / "p.csv"})
    assert table.column("status") == ("error", "error", "error", "ok")
    assert (table.column("count"), table.rows[3]["price"]) == ((None, None, 8, 1024), 2.5)
    for reason, words in zip(table.column("reason"), ["line 2: count", "gpu and count", "H101"], strict=False):
        assert words in reason


def test_batch_rows_are_the_packing_and_the_samplers_first_epoch():
    table = sweep("batches", {"lengths": LENGTHS, "cost_model": "gpt2"}, {"capacity": [100, 512], "ranks": [2, 4]})
    assert table.column("status") == ("error", "error", "ok", "ok")
    for row in table.rows[2:]:
        plan = lm.PackedBatchSampler(LENGTHS, 512, num_replicas=row["ranks"], rank=0, cost_model="gpt2").plan
        assert (row["num_bins"], row["steps"], row["imbalance"]) == (plan.packing.num_bins, plan.steps, plan.imbalance)


def test_serving_rows_are_the_single_plans():
    grid = {"fleet.H100": [1, 16], "limits.ttff": ["1s", "10h"]}
    table = sweep("serving", {"workflow": "podcast", "objective": "cost", "fleet.A100": 0}, grid)
    assert table.column("status") == ("infeasible", "infeasible", "infeasible", "ok")
    plan, row = lm.plan_serving("podcast", "16xH100", objective="cost", limits={"ttff": "10h"}), table.rows[-1]
    assert (row["cost"], row["ttff_s"], row["gap"]) == (plan.metrics.cost, plan.metrics.ttff_s, plan.gap)


@pytest.mark.parametrize(
    ("given", "pricing"),
    [
        ({}, "spot"),
        ({"pricing": "reserved"}, "reserved"),
        ({"settings.pricing": "reserved"}, "reserved"),
        ({"price": 3}, None),
    ],
)
def test_a_serving_table_names_its_price_list(given, pricing, tmp_path):
    fixed = {"workflow": "podcast", "gpu": "H100", "objective": "cost"} | given
    sweep("serving", fixed, {"count": [16]}, output=tmp_path / "costs.csv")
    table = lm.Sweep.load(tmp_path / "costs.csv")
    assert ("pricing=" in str(table)) == bool(pricing)
    if pricing:
        assert f"pricing={pricing}" in str(table)
        plan = lm.plan_serving("podcast", "16xH100", objective="cost", pricing=pricing)
        assert table.column("cost") == (plan.metrics.cost,)


def test_serving_takes_a_workflows_settings_and_a_price():
    name, usual = next((name, value) for name, value in lm.Workflow.load("podcast").settings.items() if value == 600)
    fixed = {"workflow": "podcast", "gpu": "H100", "count": 16, "price": 3}
    (row,) = sweep("serving", fixed, {f"settings.{name}": [usual // 2]})
    fleet = lm.Cluster.load({"gpu": "H100", "count": 16, "price_per_gpu_hour": 3})
    assert row["value"] == lm.plan_serving(lm.Workflow.load("podcast", **{name: usual // 2}), fleet).value


@pytest.mark.filterwarnings("ignore::loadmaster.LoadmasterWarning")
def test_placement_rows_are_the_single_plans():
    grid = {"quantization": ["Q4_K_M", "Q8_0", "Q99"], "machine.ram": ["1GiB", "64GiB"]}
    table = sweep("placement", {"checkpoint": "llama-3.1-8b", "machine": {"gpus": "RTX 3060"}, "gpus": "none"}, grid)
    assert table.column("status") == ("infeasible", "ok", "infeasible", "ok", "error", "error")
    machine = {"ram": "64GiB", "gpus": "RTX 3060"}
    plan, row = lm.plan_placement("llama-3.1-8b", machine, quantization="Q8_0", gpus="none"), table.rows[3]
    assert (row["tokens_per_s"], row["ram_bytes"]) == (plan.speed.tokens_per_s, plan.tiers.ram.weight_bytes)
    assert row["warnings"] == (" | ".join(plan.warnings) or None)


def test_the_number_of_workers_changes_nothing():
    grid = {"capacity": range(500, 900), "multiple": [1, 8]}
    one, many = (sweep("batches", {"lengths": LENGTHS}, grid, workers=workers) for workers in (1, 5))
    assert one == many
    assert len(one) == 800


@posix_only
def test_an_input_is_read_once(tmp_path):
    reading, writing = os.pipe()  # A second reader would find it empty.
    os.write(writing, b"a,b\n1,2\n")
    os.close(writing)
    (tmp_path / "p.csv").write_text("lengths,capacity\n" + f"/dev/fd/{reading},512\n" * 5)
    spec = {"planner": "batches", "fixed": {"column": "a"}, "points": tmp_path / "p.csv", "grid": {"multiple": [1, 2]}}
    assert lm.sweep(spec).counts["ok"] == 10
    os.close(reading)


def test_a_file_beside_the_spec_does_not_hide_a_built_in_name(tmp_path):
    (tmp_path / "gpt2").write_text("notes")
    fixed = {"lengths": [3, 5], "cost_model": "gpt2", "ranks": 1}
    (tmp_path / "spec.json").write_text(json.dumps({"planner": "batches", "fixed": fixed, "grid": {"capacity": [8]}}))
    assert lm.sweep(tmp_path / "spec.json").column("status") == ("ok",)


def test_a_fault_at_one_point_is_a_row(before_each_point):
    before_each_point(lambda capacity: 1 / (capacity - 600))
    table = sweep("batches", {"lengths": LENGTHS}, {"capacity": [600, 700]})
    assert table.column("status") == ("error", "ok")
    assert "ZeroDivisionError" in table.rows[0]["reason"]


def test_a_warning_is_in_its_rows_and_is_issued_once():
    with pytest.warns(lm.LoadmasterWarning, match="in 3 rows: goodput and price") as caught:
        table = sweep("training", GPT2 | {"gpu": "H100", "price": 2}, {"count": [1, 2, 4], "tokens": [None, "1B"]})
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert [bool(cell) for cell in table.column("warnings")] == [True, False] * 3


def test_each_row_says_in_brief_what_was_fixed():
    table = sweep("batches", {"lengths": [3] * 2000, "multiple": 2}, {"capacity": [1, 8]})
    assert table.column("fixed") == ("lengths=2,000 values | multiple=2",) * 2


def test_many_distinct_warnings_are_summed_up():
    fixed = {"model": "gpt2", "cluster": "1xH100", "seq_len": 1024, "tp": 7}
    with pytest.warns(lm.LoadmasterWarning) as caught:
        table = sweep("training", fixed, {"global_batch": range(2**20, 2**20 + 20)})
    assert (len(caught), len(set(table.column("warnings")))) == (6, 20)
    assert "other warnings are in 15 rows" in str(caught[-1].message)


def test_sweeps_side_by_side_leave_the_warning_machinery_as_it_was():
    before = warnings.showwarning, list(warnings.filters), threading.active_count()
    with ThreadPoolExecutor(3) as pool:
        tables = list(pool.map(lambda _: sweep("batches", {"lengths": LENGTHS}, {"capacity": range(500, 600)}), "abc"))
    assert tables[0] == tables[1] == tables[2]
    assert (warnings.showwarning, warnings.filters, threading.active_count()) == before
