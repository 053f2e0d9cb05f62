import csv
import errno
import json
import os
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

from loadmaster.errors import InputError
from loadmaster.files.columns import SUFFIXES, check_columns_path, write_columns


def read_back(path):
    """Each row as a mapping, by readers that share nothing with the writer."""
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix == ".npy":
        array = np.load(path)
        return [dict(zip(array.dtype.names, row, strict=True)) for row in array.tolist()]
    with path.open(newline="") as file:
        if path.suffix == ".jsonl":
            return [json.loads(line) for line in file]
        rows = csv.DictReader(file, delimiter="," if path.suffix == ".csv" else "\t")
        return [{name: int(cell) for name, cell in row.items()} for row in rows]


def extremes(dtype):
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.max, 0, 9, 10, 100], dtype)


TABLES = {
    "every type": {dtype: extremes(dtype) for dtype in ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8")},
    "no rows": {"bin": np.zeros(0, np.int32), "rank": np.zeros(0, np.int64)},
    "all zeros": {"bin": np.zeros(3, np.int32), "rank": np.zeros(3, np.int64)},
    "long and strided": {"sample": np.arange(40_000), "bin": np.arange(-5, 79_995, dtype=np.int32)[::-2]},
    "names that need quotes": {'a "b", c': np.arange(2), "d\te": np.arange(2)},
}


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("columns", TABLES.values(), ids=TABLES)
def test_other_readers_get_the_same_numbers(tmp_path, columns, suffix):
    write_columns(tmp_path / f"out{suffix}", columns)
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    assert read_back(tmp_path / f"out{suffix}") == [dict(zip(columns, row, strict=True)) for row in rows]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("out.CSV", b"sample,bin\n0,-1\n1,120\n"),
        ("out.tsv", b"sample\tbin\n0\t-1\n1\t120\n"),
        ("out.jsonl", b'{"sample":0,"bin":-1}\n{"sample":1,"bin":120}\n'),
    ],
)
def test_the_text_itself(tmp_path, name, text):
    write_columns(tmp_path / name, {"sample": np.arange(2), "bin": np.array([-1, 120])})
    assert (tmp_path / name).read_bytes() == text


def test_one_column_is_a_plain_array(tmp_path):
    write_columns(tmp_path / "out.npy", {"bin": np.array([2, 0, 1], np.int32)})
    array = np.load(tmp_path / "out.npy")
    assert (array.dtype, array.tolist()) == (np.int32, [2, 0, 1])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("out.xlsx", "must end in .csv, .tsv, .jsonl, .parquet or .npy"),
        ("out", "must end in"),
        ("gone/out.csv", "its folder does not exist"),
        ("folder.csv", "it is a folder"),
    ],
)
def test_bad_paths_are_refused_beforehand(tmp_path, name, message):
    (tmp_path / "folder.csv").mkdir()
    with pytest.raises(InputError, match=message):
        check_columns_path(tmp_path / name)


def test_only_parquet_needs_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    check_columns_path(tmp_path / "out.csv")
    with pytest.raises(InputError, match=r'pip install "pyarrow>='):
        check_columns_path(tmp_path / "out.parquet")


def test_columns_must_be_equally_long(tmp_path):
    with pytest.raises(InputError, match="equally long"):
        write_columns(tmp_path / "out.csv", {"sample": np.arange(2), "bin": np.arange(1)})


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, suffix):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / f"out{suffix}"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(InputError, match="no space left"):
        write_columns(path, {"bin": np.arange(5)})
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
