"""Runs the code blocks of a page of the manual, in turn and in one folder, as its reader would.

| Block | What is done |
|---|---|
| `python` | Run, with the names of the page's earlier blocks. It must print the `text` block after it, if any |
| `sh` | Run by bash, and must succeed |
| `console` | Each line after `$ ` is run, and must print the lines below it |
| `yaml title=NAME`, and any other language | Saved as NAME, which a later block must use |

In shown output, a line of `...` stands for any lines. More words after the language:
`shared=FOLDER` links the files of that folder of the reference data, and `tested-in=FILE` leaves a block that needs a
setting of its own to that test.
"""

import contextlib
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))]


class Block(NamedTuple):
    language: str
    marks: dict
    text: str


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    found = re.findall(r"^```(\S*)(.*)\n((?s:.*?))^```", read(page), re.MULTILINE)
    return [Block(language, dict(mark.split("=") for mark in marks.split()), text) for language, marks, text in found]


def left_to(test_file, page):
    """The text of the page's blocks that are marked as tested in that file."""
    name = Path(test_file).relative_to(ROOT).as_posix()
    return [block.text for block in blocks(page) if block.marks.get("tested-in") == name]


def needs_torch(page):
    code = "".join(block.text for block in blocks(page) if block.language == "python")
    return bool(re.search(r"^(from|import) (torch|transformers|datasets)", code, re.MULTILINE))


def run_page(page, request):
    folder, monkeypatch = request.getfixturevalue("tmp_path"), request.getfixturevalue("monkeypatch")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    shutil.copytree(ROOT / "examples", "examples")
    _put_commands_on_path(folder / "bin", monkeypatch)
    names, printed, all_blocks = {}, None, blocks(page)
    for index, (language, marks, text) in enumerate(all_blocks):
        if "shared" in marks:
            for path in (request.getfixturevalue("shared") / marks["shared"]).iterdir():
                Path(path.name).symlink_to(path)
        if "tested-in" in marks:
            assert page in read(marks["tested-in"])
        elif re.search(r"\bray\b", text):
            raise AssertionError("Ray may be started only with no network: leave this block to tests/heavy/test_ray.py")
        elif "title" in marks:
            _save(Path(marks["title"]), text, later=all_blocks[index + 1 :])
        elif language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(text, names)
            printed = output.getvalue()
            continue
        elif language == "text":
            assert printed is not None, f"no code comes before this output:\n{text}"
            assert_shows(text, printed)
        elif language == "sh":
            shell(text)
        else:
            assert language == "console", f"this block needs a title, so that it can be saved and used:\n{text}"
            _run_console(text)
        printed = None
    return names


def shell(commands, **options):
    done = subprocess.run(["bash", "-euo", "pipefail", "-c", commands], capture_output=True, text=True, **options)
    assert done.returncode == 0, commands + done.stdout + done.stderr
    return done.stdout


def assert_shows(shown, printed):
    pattern = "".join(r"(?:.*\n)*?" if line.strip() == "..." else re.escape(line) for line in shown.splitlines(True))
    assert re.fullmatch(pattern, printed) or printed == shown  # The second is there for pytest's diff.


def _run_console(text):
    before, *commands = re.split(r"^\$ ((?:.*\\\n)*.*)\n", text, flags=re.MULTILINE)
    assert not before
    for command, shown in zip(commands[::2], commands[1::2], strict=True):
        assert_shows(shown, shell(command))


def _save(path, text, *, later):
    assert any(path.name in block.text for block in later), f"nothing uses {path}"
    if path.parts[0] == "examples":
        assert text in path.read_text(encoding="utf-8")
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


def _put_commands_on_path(folder, monkeypatch):
    """The environment with torch imports the package from the checkout, and so has no `loadmaster` of its own."""
    folder.mkdir()
    for name, arguments in {"python": "", "loadmaster": "-m loadmaster"}.items():
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
