"""What each benchmark says of itself, which `tools/bench_tables.py` turns into the tables of the manual."""

import contextlib
from importlib import metadata
from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture
def shared():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the reference data in ../shared/data")
    return SHARED_DATA


@pytest.fixture
def case(benchmark):
    """Names what is timed, and who runs it. Those of one name are compared with loadmaster's."""

    def describe(name, runner="loadmaster"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            runner += "" if runner == "loadmaster" else f" {metadata.version(runner)}"
        benchmark.group, benchmark.extra_info["runner"] = name, runner

    return describe


@pytest.fixture
def note(benchmark):
    """Says how good the answer was."""
    return benchmark.extra_info.setdefault("notes", []).append


def pytest_benchmark_update_machine_info(machine_info):
    machine_info["real_data"] = SHARED_DATA.is_dir()
