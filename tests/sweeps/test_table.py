"""The result: its Pareto filter, and the command that prints it."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import loadmaster as lm
from loadmaster.cli import main
from loadmaster.sweeps import progress, rows
from loadmaster.sweeps.pareto import undominated

ROOT = Path(__file__).parents[2]


def test_it_is_immutable_picklable_and_printable(table):
    assert pickle.loads(pickle.dumps(table)) == table
    with pytest.raises(TypeError):
        table.rows[0]["status"] = "ok"
    with pytest.raises(AttributeError):
        table.planner = "serving"
    assert str(table).startswith("16 batches points: 14 ok, 2 error")
    assert "<script>" not in table._repr_html_()
    assert json.loads(json.dumps(table.to_dict()))["rows"][-1] == table.rows[-1]


def test_rows_on_disk_are_indexed_as_a_list_is(monkeypatch):
    monkeypatch.setattr(rows, "_MOST_BYTES_IN_MEMORY", 100)
    many = rows.Rows(["n"], ([n] for n in range(3000)))
    assert [many[at]["n"] for at in (0, 2048, 1023, -1)] == [0, 2048, 1023, 2999]
    assert [row["n"] for row in many[1020:1030:4]] == [1020, 1024, 1028]
    with pytest.raises(IndexError):
        many[3000]


@given(st.integers(1, 4).flatmap(lambda n: st.lists(st.lists(st.integers(-2, 3), min_size=n, max_size=n), min_size=1)))
def test_the_frontier_is_what_brute_force_finds(points):
    beaten = [any(other != one and all(map(int.__le__, other, one)) for other in points) for one in points]
    assert undominated(np.array(points, float)).tolist() == [not each for each in beaten]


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
    monkeypatch.setattr(progress, "_REDRAW_S", 0)
    lm.sweep({"planner": "batches", "fixed": {"lengths": [1]}, "grid": {"capacity": [1, 2]}}, progress=shown)
    out, err = capsys.readouterr()
    assert not out
    assert re.search(r"\r\[#+\] 2 of 2 points *\r +\r$", err) if drawn else not err
