"""Reads the text of a user's run as `--from` does."""

import tempfile
from pathlib import Path

from loadmaster.training.frameworks.parse import read_run

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/megatron.sh"
SCRIPT, LOG, YAML = (
    ROOT / "tests/saved/inputs" / name for name in ("megatron-1.sh", "megatron-1.log", "mindformers-1.yaml")
)


def run_in(text, name="run.sh"):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(text.encode())
        return read_run(path)


def stated(text):
    """Each flag or dotted key with its value."""
    return run_in(text).settings
