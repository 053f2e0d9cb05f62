"""The manual's examples run, and the README shows what the command prints."""

import re
import shlex
from pathlib import Path

import pytest

from loadmaster.cli import main

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize("page", ["README.md", "docs/training.md", "docs/models.md"])
def test_python_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for code in blocks(page, "python"):
        exec(code, {})
    assert capsys.readouterr().out


def test_the_readme_shows_real_output(capsys):
    (console,) = blocks("README.md", "console")
    command, shown = console.removesuffix("...\n").split("\n", 1)
    assert main(shlex.split(command)[2:]) == 0
    assert capsys.readouterr().out.startswith(shown)
