"""Packing beside seqpacker, lightbinpack and TRL, in one run."""

import csv
import subprocess
import sys

import datasets
import lightbinpack
import numpy as np
import pyarrow as pa
import pytest
import seqpacker
import trl

import loadmaster as lm

CAPACITIES = {"wikipedia_bert_512": 512, "arxiv_summarization_4096": 8192}
# Each takes what it reads fastest, made outside the time, and gives its number of rows.
PACKERS = {
    "loadmaster": (np.asarray, lambda lengths, capacity: lm.pack(lengths, capacity).num_bins),
    "seqpacker": (np.asarray, lambda lengths, capacity: seqpacker.Packer(capacity, "obfd").pack(lengths).num_bins),
    "lightbinpack": (np.ndarray.tolist, lambda lengths, capacity: len(lightbinpack.obfd(lengths, capacity))),
}
MEMORY = """
import re, sys, numpy as np, loadmaster as lm
def kib(field): return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
lengths = np.resize(np.load(sys.argv[1]), int(sys.argv[2]))
before = kib("VmRSS")
lm.pack(lengths, 512)
print(1024 * (kib("VmHWM") - before) / len(lengths))
"""


@pytest.mark.parametrize("packer", PACKERS)
@pytest.mark.parametrize("name", CAPACITIES)
def test_ten_million(benchmark, case, titles, draw, note, name, packer):
    case(f"`pack`: ten million of {titles[name]}", packer)
    convert, pack = PACKERS[packer]
    lengths = draw(name, 10**7)
    rows = benchmark.pedantic(pack, (convert(lengths), CAPACITIES[name]), rounds=10 if packer == "loadmaster" else 2)
    assert rows * CAPACITIES[name] >= lengths.sum()
    if packer == "loadmaster":
        fills = np.bincount(lm.pack(lengths, CAPACITIES[name]).bin_of, lengths)
        assert (len(fills), fills.max() <= CAPACITIES[name]) == (rows, True)
    note(f"{rows:,} rows")


@pytest.mark.parametrize("name", CAPACITIES)
def test_two_numpy_passes(benchmark, case, titles, draw, name):
    """The floor for any packer that counts the lengths and then writes a number for each sample."""
    case(f"`pack`: ten million of {titles[name]}", "two NumPy passes")
    lengths = draw(name, 10**7)
    looked_up = benchmark.pedantic(lambda: np.bincount(lengths).astype(np.int32)[lengths], rounds=10)
    assert looked_up.all()


@pytest.mark.parametrize("millions", [1, 100])
def test_growth(benchmark, case, draw, note, tmp_path, millions):
    case(f"`pack`: {millions} million of Wikipedia")
    million = draw("wikipedia_bert_512", 10**6)
    assert benchmark.pedantic(lm.pack, (np.tile(million, millions), 512), rounds=5).efficiency > 0.9
    if sys.platform == "linux":
        np.save(tmp_path / "million.npy", million)
        command = [sys.executable, "-c", MEMORY, tmp_path / "million.npy", str(millions * 10**6)]
        note(f"{float(subprocess.check_output(command)):.1f} bytes a sample")


@pytest.mark.parametrize("name", CAPACITIES)
def test_thorough_on_a_whole_dataset(benchmark, case, titles, data, note, name):
    case(f"Thorough: all of {titles[name]}")
    lengths = lm.load_lengths(data / f"{name}.csv")
    packing = benchmark.pedantic(lm.pack, (lengths, CAPACITIES[name]), {"effort": "thorough"})
    peer = PACKERS["seqpacker"][1](lengths.astype(np.int64), CAPACITIES[name])
    assert packing.lower_bound <= packing.num_bins <= peer
    note(f"{packing.num_bins:,} rows, bound {packing.lower_bound:,}, seqpacker {peer:,}")


@pytest.mark.parametrize("packer", ["loadmaster", "seqpacker"])
def test_classic_instances(benchmark, case, data, note, packer):
    case("Thorough: the classic instances", packer)
    instances, optima = [], []
    for row in csv.DictReader((data / "bin_packing_optima.csv").read_text().splitlines()):
        sizes, copies = np.array([[*item.split("x"), "1"][:2] for item in row["sizes"].split()], dtype=np.int64).T
        instances.append((np.repeat(sizes, copies), int(row["capacity"])))
        optima.append(int(row["optimum"]))
    pack = PACKERS[packer][1] if packer == "seqpacker" else lambda *job: lm.pack(*job, effort="thorough").num_bins
    extra = np.array(benchmark.pedantic(lambda: [pack(*instance) for instance in instances])) - optima
    assert extra.min() >= 0
    note(f"{np.count_nonzero(extra == 0)} of {len(extra)} optimal, {extra.sum():,} extra bins")


@pytest.mark.parametrize("packer", ["loadmaster", "trl"])
@pytest.mark.parametrize("kept", ["in memory", "on disk"])
def test_pack_dataset(benchmark, case, draw, note, tmp_path, kept, packer):
    case(f"`pack_dataset`: 1 GB of tokens, {kept}", packer)
    lengths = draw("wikipedia_bert_512", 10**6)
    tokens = pa.ListArray.from_arrays(np.r_[0, lengths.cumsum()], np.ones(lengths.sum(), np.int32))
    dataset = datasets.Dataset(pa.table({"input_ids": tokens}), fingerprint="lengths")
    if kept == "on disk":
        dataset.save_to_disk(tmp_path)
        dataset = datasets.load_from_disk(tmp_path)

    def forget_the_last_round():
        dataset.cleanup_cache_files()

    pack, rounds = (lm.pack_dataset, 7) if packer == "loadmaster" else (trl.pack_dataset, 2)
    packed = benchmark.pedantic(pack, (dataset, 512), setup=forget_the_last_round, rounds=rounds)
    assert len(packed) * 512 >= lengths.sum()
    note(f"{len(packed):,} rows")
    forget_the_last_round()


def test_a_plain_copy_of_the_tokens(benchmark, case, draw):
    """The floor for a dataset in memory. Where fresh pages are slow to come by, this shows it."""
    case("`pack_dataset`: 1 GB of tokens, in memory", "a plain copy")
    tokens = np.ones(draw("wikipedia_bert_512", 10**6).sum(), np.int32)
    assert len(benchmark.pedantic(tokens.copy, rounds=7)) == len(tokens)
