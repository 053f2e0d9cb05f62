import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadmaster.errors import InputError
from loadmaster.files import read_table

COLUMNS = ("gpu", "seq_len", "step_s", "flash", "recompute")
CLEAN = "gpu,seq_len,step_s,flash,recompute\nH100,8192,1.234,1,none\nA100,512,12.5,0,\n"
VALUES = [("H100", 8192, 1.234, True, "none"), ("A100", 512, 12.5, False, None)]


def read(folder, content, required=("gpu",)):
    path = folder / "runs.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, columns=COLUMNS, required=required)


def values(table):
    return [
        (
            row.text("gpu"),
            row.count("seq_len", most=10**6),
            row.number("step_s"),
            row.flag("flash"),
            row.choice("recompute", ("none", "full")),
        )
        for row in table.rows
    ]


SPELLINGS = {
    "clean": CLEAN,
    "tabs in UTF-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("1.234", '"1,234"').replace("12.5", '"12,5"'),
    "points for thousands": CLEAN.replace(",", ";").replace(".", ",").replace("8192", "8.192"),
    "commas for thousands": CLEAN.replace("8192", '"8,192"'),
    "spaces for thousands": CLEAN.replace("8192", "8\u202f192"),
    "declared delimiter": "sep=:\n" + CLEAN.replace(",", ":"),
    "titles": 'Runs; by GPU,,\n"Unclosed\ngpu,H100\n\n' + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,,,\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "short rows": CLEAN.replace("0,\n", "0"),
    "index column": "".join(f"{index or ''},{line}\n" for index, line in enumerate(CLEAN.splitlines())),
    "header styles": CLEAN.replace("gpu,seq_len,step_s", "# GPU,Seq-Len,Step (s)"),
    "padding": CLEAN.replace(",", " , ").replace("H100", '"H100"'),
    "floats for counts": CLEAN.replace("8192", "8192.0").replace("512", "5.12E+02"),
    "full-width digits": CLEAN.replace("12.5", "\uff11\uff12\uff0e\uff15"),
    "units in cells": CLEAN.replace("12.5", "12.5 s"),
    "percent": CLEAN.replace("12.5", "1250%"),
    "words": CLEAN.replace("1,none", "TRUE,None").replace("0,\n", "no,N/A\n"),
    "comments": CLEAN + "# A100,1,1,1\n",
    "repeated header": CLEAN.replace("A100", "\ufeff" + CLEAN.splitlines()[0] + "\nA100"),
    "total row": CLEAN + "Total,8704,13.734,1\n",
}


@pytest.mark.parametrize("content", SPELLINGS.values(), ids=SPELLINGS)
def test_as_people_save_it(tmp_path, content):
    table = read(tmp_path, content)
    assert values(table) == VALUES
    assert table.other_columns == ()


def test_absent_and_other_columns(tmp_path):
    table = read(tmp_path, "gpu,steps,Owner\nH100,1000,me\n")
    assert values(table) == [("H100", None, None, None, None)]
    assert table.other_columns == ("steps", "Owner")


def test_rows_know_their_lines(tmp_path):
    rows = read(tmp_path, 'Title\ngpu\n\n"H\n100"\nA100\n').rows
    assert [row.line for row in rows] == [4, 6]
    assert rows[1].where == f"{tmp_path / 'runs.csv'}, line 6"


@pytest.mark.parametrize(
    ("content", "seq_len", "step_s"),
    [
        ("gpu,seq_len,step_s\nH100,8.000,1.234", 8, 1.234),
        ('gpu,seq_len,step_s\nH100,"8,000","1,234"', 8000, 1234),
        ("gpu;seq_len;step_s\nH100;8.192;", 8192, None),
        ("gpu;seq_len;step_s\nH100;8.000;0,5", 8000, 0.5),
        ("gpu;seq_len;step_s\nH100;8.0;1.234", 8, 1.234),
        ("gpu;seq_len;step_s\nH100;1.000.000;1.234", 10**6, 1234),
    ],
)
def test_the_file_settles_points_and_commas(tmp_path, content, seq_len, step_s):
    assert values(read(tmp_path, content))[0][1:3] == (seq_len, step_s)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("gpu;step_s\nH100;1.234", "line 2: step_s is '1.234'.*thousands or decimals: write 1234 or 1.2340"),
        ("gpu\tstep_s\nH100\t1,234", "thousands or decimals"),
        ("gpu;seq_len\nH100;8.000", "thousands or decimals"),
        ("gpu;step_s\nH100;1,234\nH100;0,5\nH100;0.5", "thousands or decimals"),
        ("gpu,seq_len\nH100,8.192", "line 2: seq_len must be a whole number"),
        ("gpu,seq_len\nH100,0", "seq_len must be at least 1, not '0'"),
        ("gpu,seq_len\nH100,1e7", "seq_len must be at most 1,000,000"),
        ("gpu,seq_len\nH100,8k", "8000 or 8192"),
        ("gpu,step_s\nH100,0", "step_s must be a number above zero, not '0'"),
        ("gpu,step_s\nH100,1e999", "above zero"),
        ("gpu,step_s\nH100,#DIV/0!", "above zero"),
        ("gpu,step_s\nH100,850 ms", "above zero"),
        ("gpu,flash\nH100,2", "flash must be true or false"),
        ("gpu,recompute\nH100,ful", "recompute cannot be 'ful': did you mean 'full'"),
        ("gpu,step_s\nH100,1,5", "line 2: 3 cells under a header of 2"),
        ('gpu,step_s\nH100,1\n"A100,2\nH200,3\n', "line 3: a quote is opened and never closed"),
        ("gpu,GPU\nH100,A100", "column 'gpu' twice"),
        ("gpus,seq_len\nH100,1", "no column 'gpu': is 'gpus' meant to be 'gpu'"),
        ("H100,1\n", "no column 'gpu'"),
        ("gpu,seq_len\n,\n", "no rows"),
    ],
)
def test_bad_tables(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"\A.*runs\.csv.*{message}.*\Z"):
        values(read(tmp_path, content))


def test_a_header_is_needed_even_when_no_column_is(tmp_path):
    with pytest.raises(InputError, match="no header with any of the columns gpu, seq_len"):
        read(tmp_path, "1,2\n3,4\n", required=())


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 10**6), st.integers(1, 10**9), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_survive_any_locale(tmp_path_factory, seq_len, hundredths, marks):
    row = f"H100;{seq_len:,};{hundredths / 100:,.2f}".translate(str.maketrans(",.", marks))
    table = read(tmp_path_factory.getbasetemp(), f"gpu;seq_len;step_s\n{row}")
    assert values(table)[0][1:3] == (seq_len, hundredths / 100)


def test_agrees_with_the_csv_module_on_published_runs(shared):
    path = shared / "training" / "measured_runs.csv"
    with path.open(newline="", encoding="utf-8") as file:
        expected = [
            (run["gpu"], int(run["seq_len"]), float(run["step_s"]) if run["step_s"] else None)
            for run in csv.DictReader(file)
        ]
    rows = read_table(path, columns=COLUMNS, required=COLUMNS).rows
    assert [(row.text("gpu"), row.count("seq_len"), row.number("step_s")) for row in rows] == expected
