"""Lengths to run on, and a table of how good each answer was, to read beside the table of times."""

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
QUALITY = pytest.StashKey[list]()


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
def data():
    if not DATA.is_dir():
        pytest.skip("needs the reference data in ../shared/data")
    return DATA


@pytest.fixture
def note(request):
    return lambda text: request.config.stash.setdefault(QUALITY, []).append(f"{request.node.name:<66}{text}")


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("quality" if DATA.is_dir() else "quality, on log-normal stand-ins for the real lengths")
    for line in config.stash.get(QUALITY, []):
        terminalreporter.line(line)
