"""The examples of the pages on calibration and sizing print what is shown."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from loadmaster.cli import main

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["calibration", "sizing"])
def test_the_output_is_real(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    text = (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    command, shown = blocks["console"].split("\n", 1)
    assert main(shlex.split(command)[2:]) == 0
    assert capsys.readouterr().out == shown
    exec(blocks["python"], {})
    assert capsys.readouterr().out == blocks["text"]
