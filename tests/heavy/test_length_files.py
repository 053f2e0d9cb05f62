"""Lengths from files as pandas, `datasets` and Megatron write them."""

import os
import subprocess
import sys
from pathlib import Path

import datasets
import pandas as pd
import pytest

import loadmaster as lm

LENGTHS = [5, 17, 40, 5, 9]
TOKENS = [[7] * length for length in LENGTHS]
PADDED = {"input_ids": [[7] * 40] * 5, "attention_mask": [[0] * (40 - n) + [1] * n for n in LENGTHS]}
FRAMES = {
    "lengths": pd.DataFrame({"length": LENGTHS}),
    "filtered": pd.DataFrame({"text": list("abcde"), "n_tokens": LENGTHS}, index=[9, 2, 4, 30, 7]),
    "padded": pd.DataFrame(PADDED),
    "histogram": pd.DataFrame({"length": [5, 17, 40, 3, 5, 9], "count": [1, 1, 1, 0, 1, 1]}),
    "series": pd.Series(LENGTHS),
    "series of ids": pd.Series(TOKENS, name="input_ids"),
}
BUILD = f"""
import numpy, torch, typing, typing_extensions
typing.override = typing_extensions.override  # Megatron takes Python 3.12 for granted.
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
for name, dtype, multimodal in ("text", numpy.uint16, False), ("mixed", numpy.int32, True):
    builder = IndexedDatasetBuilder(name + ".bin", dtype, multimodal)
    builder.add_document(torch.ones(22), [5, 17])
    for length in {LENGTHS[2:]}:
        builder.add_item(torch.ones(length))
        builder.end_document()
    builder.finalize(name + ".idx")
"""


@pytest.mark.parametrize("name", FRAMES)
def test_every_orient_of_pandas(name, tmp_path):
    frame, path = FRAMES[name], tmp_path / "a.json"
    for orient in None, "records", "index", "split", "table":
        frame.to_json(path, orient=orient)
        assert lm.load_lengths(path).tolist() == LENGTHS, orient


def test_a_frames_values(tmp_path):
    for name, column in ("lengths", None), ("filtered", "2"):
        FRAMES[name].to_json(tmp_path / "a.json", orient="values")
        assert lm.load_lengths(tmp_path / "a.json", column=column).tolist() == LENGTHS


@pytest.mark.parametrize("orient", [None, "index", "split"])
def test_counts_of_values_never_pass_for_lengths(orient, tmp_path):
    counts = FRAMES["lengths"]["length"].value_counts()
    for saved in counts, counts.to_frame():
        saved.to_json(tmp_path / "a.json", orient=orient)
        with pytest.raises(lm.InputError, match=r"histogram|but no lengths"):
            lm.load_lengths(tmp_path / "a.json")


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz"])
def test_what_pandas_compresses(suffix, tmp_path):
    FRAMES["padded"].to_csv(tmp_path / f"a.csv{suffix}")
    assert lm.load_lengths(tmp_path / f"a.csv{suffix}").tolist() == LENGTHS


def test_what_datasets_saves(tmp_path):
    dataset = datasets.Dataset.from_dict(PADDED)
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "one", num_shards={"train": 2})
    datasets.DatasetDict(train=dataset, test=dataset).save_to_disk(tmp_path / "two")
    for index in range(3):
        dataset.shard(3, index).to_json(tmp_path / "text" / f"part-{index + 9}.json.gz", compression="gzip")
    assert lm.load_lengths(tmp_path / "one").tolist() == lm.load_lengths(tmp_path / "text").tolist() == LENGTHS
    with pytest.raises(lm.InputError, match="'train', 'test'"):
        lm.load_lengths(tmp_path / "two")


def test_what_megatron_builds(tmp_path):
    validator = Path(os.environ["LOADMASTER_VALIDATORS"]).expanduser() / "megatron-0.21"
    environment = os.environ | {"PYTHONPATH": str(validator)}
    subprocess.run([sys.executable, "-c", BUILD], cwd=tmp_path, env=environment, check=True)
    assert (
        lm.load_lengths(tmp_path / "text.idx").tolist() == lm.load_lengths(tmp_path / "mixed.idx").tolist() == LENGTHS
    )
