import os
from pathlib import Path

import pytest
import sparse_checkpoints

pytest.register_assert_rewrite("manual", "processes")

os.environ["COLUMNS"] = "80"  # Whatever terminal the tests run in.
SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared():
    """The folder of published measurements and configs, which is kept beside the checkout and not in it."""
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the reference data in ../shared/data")
    return SHARED_DATA


@pytest.fixture(scope="session")
def sparse():
    """The writers of `sparse_checkpoints.py`: `write_safetensors`, `write_shard`, `write_gguf`, `write_raw_gguf`."""
    return sparse_checkpoints
