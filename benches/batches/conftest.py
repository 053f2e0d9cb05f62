"""Lengths to run on."""

from pathlib import Path

import numpy as np
import pytest

DATA = Path(__file__).resolve().parents[3] / "shared" / "data" / "batches"
# For each histogram: the median and the largest of the log-normal lengths that stand in where it is absent.
STAND_INS = {
    "wikipedia_bert_512": (200, 512),
    "arxiv_summarization_4096": (2800, 4096),
    "azure_conv_2023": (1200, 14_000),
    "mooncake_conversation": (7000, 126_000),
}


@pytest.fixture(scope="session")
def titles():
    return dict(zip(STAND_INS, ("Wikipedia", "arXiv", "Azure", "Mooncake"), strict=True))


@pytest.fixture(scope="session")
def draw():
    def lengths(name, count, seed=0):
        rng = np.random.default_rng(seed)
        if not DATA.is_dir():
            median, most = STAND_INS[name]
            return np.ceil(rng.lognormal(np.log(median), 0.8, count)).clip(max=most).astype(np.int64)
        values, counts = np.loadtxt(DATA / f"{name}.csv", delimiter=",", skiprows=1, dtype=np.int64).T
        return rng.choice(values, count, p=counts / counts.sum())

    return lengths


@pytest.fixture
def data(shared):
    return shared / "batches"
