"""A table's files: as we write them, as other programs save them again, and as the first release wrote them."""

import csv
import io
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import loadmaster as lm

SAVED = Path(__file__).parents[1] / "saved" / "inputs"
PLANNERS = ("training", "batches", "serving", "placement")


@pytest.fixture(autouse=True)
def _apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def offers():
    return lm.Sweep.load(SAVED / "sweep-1-training.csv")


def lines_of(path):
    return list(csv.reader(io.StringIO(Path(path).read_text("utf-8"))))


def saved_again(change, *, encoding="utf-8", **dialect):
    with Path("t.csv").open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(change(lines_of(SAVED / "sweep-1-training.csv")))
    return lm.Sweep.load("t.csv")


def each_cell(change):
    return lambda lines: [list(map(change, line)) for line in lines]


def with_cell(column, text):
    def change(lines):
        lines[2][lines[0].index(column)] = text
        return lines

    return change


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_a_saved_table_reads_back_equal(table, names, name):
    table.save(name)
    assert lm.Sweep.load(name) == table
    assert table.column("name")[::2] == tuple(names)


def test_so_do_its_plain_values(table):
    Path("t.json").write_text(json.dumps(table.to_dict()))
    assert lm.Sweep.load(table.to_dict()) == lm.Sweep.load("t.json") == table
    assert lm.report("t.json") == lm.report(table)


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".json"])
def test_load_plan_points_to_the_right_function(suffix):
    with pytest.raises(lm.InputError, match=r"with Sweep\.load"):
        lm.load_plan((SAVED / "sweep-1-training").with_suffix(suffix))


def test_no_cell_of_the_csv_is_a_formula(table):
    table.save("t.csv")
    cells = [cell for line in lines_of("t.csv") for cell in line]
    assert "'=SUM(A1)" in cells
    assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]


def test_a_csv_opens_again_when_a_point_had_control_characters():
    fixed = {"model": "gpt2", "cluster": "8xH100", "seq_len": 1024, "global_batch": 8}
    lm.sweep({"planner": "training", "fixed": fixed, "grid": {"framework": ["megatron", "a\0b\x01"]}}).save("t.csv")
    rows = lm.Sweep.load("t.csv").rows
    assert [(row["framework"], row["status"]) for row in rows] == [("megatron", "ok"), (r"a\x00b\x01", "error")]


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda lines: [["My sweep"], [], *lines, ["Total", "", 12], [""] * 5], {"encoding": "utf-8-sig"}),
        (each_cell(lambda cell: re.sub(r"^(\d+)\.(\d+)$", r"\1,\2", cell)), {"delimiter": ";"}),
        (each_cell(lambda cell: f" {cell} "), {"delimiter": "\t", "encoding": "utf-16"}),
        (lambda lines: [[*lines[0][:7], *map(str.upper, lines[0][7:])], *lines[1:]], {}),
        (lambda lines: [[number or "", *line] for number, line in enumerate(lines)], {}),
        (lambda lines: [lines[0], lines[1], *lines[:1], *lines[2:]], {}),
    ],
    ids=["title and total", "decimal commas", "padded", "capitals", "pandas's index", "joined"],
)
def test_a_csv_that_was_saved_again_reads_back_equal(offers, change, options):
    assert saved_again(change, **options) == offers


@pytest.mark.parametrize(
    ("column", "text", "value"),
    [
        ("seq_len", "4,096", 4096),
        ("price", "$1.40", 1.4),
        ("price", "n/a", None),
        ("mfu", "61.8%", 0.618),
        ("cost", "57,647", 57647),
        ("peak_bytes", "8.43E+10", 843 * 10**8),
        ("days", "NA", None),
    ],
)
def test_a_number_may_have_been_formatted(column, text, value):
    assert saved_again(with_cell(column, text)).rows[1][column] == pytest.approx(value)


def test_a_point_marks_thousands_where_commas_mark_decimals():
    def german(lines):
        return with_cell("cost", "57.647")(each_cell(lambda cell: re.sub(r"^(\d+)\.(\d+)$", r"\1,\2", cell))(lines))

    assert saved_again(german, delimiter=";").rows[1]["cost"] == 57647


def test_columns_may_be_moved_added_and_deleted(offers):
    def change(lines):
        return [[*reversed(line[:-2]), "mine" if line is lines[0] else "x"] for line in lines]

    with pytest.warns(lm.LoadmasterWarning, match="t.csv has no reason and no warnings"):
        table = saved_again(change)
    assert table.grid == (*reversed(offers.grid), "mine")
    assert (table.column("cost"), set(table.column("reason"))) == (offers.column("cost"), {None})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_cell("status", "fine"), "t.csv, line 3: status cannot be 'fine'"),
        (with_cell("days", "inf"), "t.csv, line 3: days must be a number of zero or more, not 'inf'"),
        (with_cell("gpus", "1.5"), "t.csv, line 3: gpus must be a whole number"),
        (lambda lines: [*lines, [*lines[1], "more"]], "cells under a header of"),
        (lambda lines: [[*line, line[0]] for line in lines], "has the column 'gpu' twice"),
    ],
)
def test_a_wrong_cell_is_named(change, message):
    with pytest.raises(lm.InputError, match=message):
        saved_again(change)


def test_an_open_quote_does_not_swallow_the_rows_below():
    header, first, *rest = (SAVED / "sweep-1-batches.csv").read_text().splitlines()
    Path("t.csv").write_text("\n".join([header, f'{first}"', *rest]))
    with pytest.raises(lm.InputError, match=r"line 2: .* quote is never closed"):
        lm.Sweep.load("t.csv")


def test_parquet_that_a_data_frame_saved_again_reads_back_equal(offers):
    columns = pq.read_table(SAVED / "sweep-1-training.parquet").to_pydict()
    columns["gpus"] = [float("nan" if count is None else count) for count in columns["gpus"]]
    columns["gpu"] = pa.array(columns["gpu"]).dictionary_encode()
    columns["count"] = pa.array(columns["count"], pa.int16())
    pq.write_table(pa.table(columns | {"__index_level_0__": range(len(offers))}), "t.parquet")
    table = lm.Sweep.load("t.parquet")
    assert (table, type(table.rows[1]["gpus"])) == (offers, int)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "a,b\n1,2\n", "not those of a sweep"),
        ("t.parquet", "a,b\n", "not Parquet"),
        ("t.csv", "", "empty"),
        ("t.json", '{"format": "loadmaster.sweep/2"}', "upgrade"),
    ],
)
def test_another_file_is_refused(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(lm.InputError, match=message):
        lm.Sweep.load(name)


@pytest.mark.parametrize("planner", PLANNERS)
def test_the_first_format_of_each_planner_s_table_opens_whole(planner):
    table, (header, *lines) = (
        lm.Sweep.load(SAVED / f"sweep-1-{planner}.csv"),
        lines_of(SAVED / f"sweep-1-{planner}.csv"),
    )
    assert (table.planner, table.grid) == (planner, tuple(header[: header.index("status")]))
    assert [["" if row[name] is None else str(row[name]) for name in header] for row in table] == lines
    assert lm.report(table)


@pytest.mark.parametrize("suffix", [".parquet", ".json"])
def test_the_first_format_of_the_other_files_opens_whole(offers, suffix):
    table = lm.Sweep.load((SAVED / "sweep-1-training").with_suffix(suffix))
    assert table == offers
    assert table.pareto(minimize="days").column("gpu") == ("H100",)


def test_the_first_format_of_a_spec_and_its_points_still_sweeps(offers):
    table = lm.sweep(SAVED / "sweep_spec-1.yaml")
    assert table.grid == offers.grid
    for name in (*offers.grid, "status", "fixed"):
        assert table.column(name) == offers.column(name)
