"""The result: its Pareto filter, and the command that prints it."""

import json
import pickle
import re
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import loadmaster as lm
from loadmaster.cli import main

ROOT = Path(__file__).parents[2]


def test_it_is_immutable_picklable_and_printable(table):
    assert pickle.loads(pickle.dumps(table)) == table
    with pytest.raises(TypeError):
        table.rows[0]["status"] = "ok"
    with pytest.raises(AttributeError):
        table.planner = "serving"
    assert all(words in str(table) for words in ("16 batches points", "14 can be planned", "2 points had an error"))
    assert "<script>" not in table._repr_html_()
    assert json.loads(json.dumps(table.to_dict()))["rows"][-1] == table.rows[-1]


def table_of(points):
    rows = [point | {"status": "ok"} for point in points]
    return lm.Sweep.load({"format": "loadmaster.sweep/1", "planner": "batches", "grid": [*points[0]], "rows": rows})


def test_rows_on_disk_are_indexed_as_a_list_is():
    many = table_of([{"n": n, "long": "x" * 2000} for n in range(3000)]).rows
    assert [many[at]["n"] for at in (0, 2048, 1023, -1)] == [0, 2048, 1023, 2999]
    assert [row["n"] for row in many[1020:1030:4]] == [1020, 1024, 1028]
    with pytest.raises(IndexError):
        many[3000]


@given(st.integers(1, 4).flatmap(lambda n: st.lists(st.lists(st.integers(-2, 3), min_size=n, max_size=n), min_size=1)))
def test_the_frontier_is_what_brute_force_finds(points):
    beaten = [any(other != one and all(map(int.__le__, other, one)) for other in points) for one in points]
    names = "abcd"[: len(points[0])]
    table = table_of([dict(zip(names, point, strict=True), n=n) for n, point in enumerate(points)])
    assert list(table.pareto(minimize=[*names]).column("n")) == [n for n, each in enumerate(beaten) if not each]


def test_the_filter_takes_any_columns_and_only_planned_rows(table):
    assert set(table.pareto(minimize="capacity").column("capacity")) == {80}
    assert set(table.pareto(maximize=["capacity"]).column("capacity")) == {320}
    assert len(table.pareto(minimize=["capacity", "num_bins"])) == 14


@pytest.mark.parametrize(
    ("goals", "message"),
    [
        ({}, "needs a column"),
        ({"minimize": "num_bin"}, "did you mean 'num_bins'"),
        ({"minimize": "name"}, "is text"),
        ({"minimize": "gap", "maximize": "gap"}, "keep one"),
    ],
)
def test_a_bad_filter_is_refused(table, goals, message):
    with pytest.raises(lm.InputError, match=message):
        table.pareto(**goals)


def test_the_command_saves_every_row_and_prints_the_frontier(tmp_path, capsys):
    spec, output, best = str(ROOT / "examples/sweep.yaml"), str(tmp_path / "t.parquet"), str(tmp_path / "best.csv")
    assert main(["sweep", spec, "-o", output, "--minimize", "dys"]) == 2
    assert not list(tmp_path.iterdir())
    assert main(["sweep", spec, "-o", output, "--minimize", "days,cost", "--json"]) == 0
    frontier = lm.Sweep.load(output).pareto(minimize=["days", "cost"])
    assert json.loads(capsys.readouterr().out) == frontier.to_dict()
    assert main(["sweep", output, "--minimize", "days", "--minimize", "cost", "-o", best]) == 0
    assert lm.Sweep.load(best) == frontier


@pytest.mark.parametrize(
    ("is_terminal", "shown", "drawn"), [(True, None, True), (False, None, False), (True, False, False)]
)
def test_progress_is_drawn_on_a_terminal_and_taken_away(is_terminal, shown, drawn, monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    threads = threading.active_count()
    lm.sweep({"planner": "batches", "fixed": {"lengths": [1]}, "grid": {"capacity": [1, 2]}}, progress=shown)
    out, err = capsys.readouterr()
    assert not out
    assert re.search(r"\| 0/2 .*\r +\r$", err) if drawn else not err
    assert threading.active_count() == threads


def test_a_log_gets_a_line_of_progress_now_and_then(monkeypatch, capsys):
    clock = iter(range(0, 10**9, 6))
    monkeypatch.setattr("time.monotonic", lambda: next(clock))
    lm.sweep({"planner": "batches", "fixed": {"lengths": [1]}, "grid": {"capacity": [1, 2, 3]}}, progress=True)
    assert re.search(r"^\d of 3 points, .* left$", capsys.readouterr().err.replace("\r", ""), re.MULTILINE)


def test_a_sweep_loads_only_its_own_planner():
    code = """import sys, loadmaster as lm
lm.sweep({"planner": "serving", "fixed": {"workflow": "chat", "solver": "naive"}, "grid": {"fleet": ["8xA100"]}})
print({"loadmaster.training", "loadmaster.batches", "loadmaster.placement", "tqdm"} & set(sys.modules))"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"


def test_printing_a_long_table_finds_its_best_row_and_keeps_none():
    def table_of(count):
        return lm.sweep(
            {"planner": "batches", "fixed": {"lengths": [count - 900, 50]}, "grid": {"capacity": range(1, count)}},
            workers=1,
        )

    def peak_bytes(table):
        tracemalloc.start()
        try:
            assert re.search(rf"Highest fill of the rows +100.00% +capacity {len(table) - 849:,}", str(table))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(table_of(30_000)) < 1.2 * peak_bytes(table_of(10_000))
