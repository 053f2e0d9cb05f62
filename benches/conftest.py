"""A table of how good each answer was, to read beside the table of times."""

from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
QUALITY = pytest.StashKey[list]()


@pytest.fixture
def shared():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the reference data in ../shared/data")
    return SHARED_DATA


@pytest.fixture
def note(request):
    return lambda text: request.config.stash.setdefault(QUALITY, []).append(f"{request.node.name:<66}{text}")


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("quality" if SHARED_DATA.is_dir() else "quality, with any lengths drawn log-normal")
    for line in config.stash.get(QUALITY, []):
        terminalreporter.line(line)
