"""The examples in docs/dataloader.md run, one after the other."""

import re
from pathlib import Path

import pytest

for package in ("accelerate", "datasets", "torchdata", "transformers"):
    pytest.importorskip(package)

pytestmark = pytest.mark.filterwarnings(
    "ignore:'set_vital' is deprecated",  # torchdata calls it.
    "ignore:'pin_memory' argument is set as true but no accelerator",
)

PAGE = Path(__file__).parents[2] / "docs" / "dataloader.md"


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(r"^```python\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE):
        exec(code, names)
    assert names["trainer"].state.epoch == 1
