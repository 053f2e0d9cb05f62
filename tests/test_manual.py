"""The manual's examples run, the output that it shows is real, and its links lead somewhere."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loadmaster.cli import main

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize(
    "page", ["README.md", "docs/training.md", "docs/models.md", "docs/exports.md", "docs/megatron.md"]
)
def test_python_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    for code in blocks(page, "python"):
        exec(code, {})
    assert capsys.readouterr().out


@pytest.mark.parametrize(
    "page", ["README.md", "docs/serving.md", "docs/placement.md", "docs/mixed.md", "docs/samples.md"]
)
def test_the_output_of_a_command_is_real(page, request, monkeypatch, capsys):
    monkeypatch.chdir(request.getfixturevalue("shared") / "batches" if page == "docs/samples.md" else ROOT)
    assert blocks(page, "console")
    for console in blocks(page, "console"):
        command, shown = console.removesuffix("...\n").split("\n", 1)
        assert main(shlex.split(command)[2:]) == 0
        assert capsys.readouterr().out.startswith(shown)


@pytest.mark.parametrize(
    "page",
    [
        f"docs/{name}.md"
        for name in ("packing", "balancing", "pipelines", "serving", "placement", "checkpoints", "samples", "mixed")
    ],
)
def test_examples_run_in_turn_and_print_what_is_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names, printed = {}, []
    for code in blocks(page, "python"):
        exec(code, names)
        printed.append(capsys.readouterr().out)
    assert list(filter(None, printed)) == blocks(page, "text")


def test_the_packing_page_shows_the_commands_real_output(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (console,) = blocks("docs/packing.md", "console")
    setup, command, shown = console.removesuffix("...\n").split("\n", 2)
    assert setup == "$ seq 1000 > lengths.txt"
    Path("lengths.txt").write_text("\n".join(map(str, range(1, 1001))))
    assert main(shlex.split(command)[2:]) == 0
    assert capsys.readouterr().out.startswith(shown)


def test_the_lengths_example_reads_its_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lengths.csv").write_text("length\n3\n")
    Path("data/train").mkdir(parents=True)
    pq.write_table(pa.table({"labels": [[1, 2], [3]]}), "data/train/0.parquet")
    (code,), names = blocks("docs/lengths.md", "python"), {}
    exec(code, names)
    assert names["lengths"].tolist() == [2, 1]


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_gains_of_balancing_are_those_of_the_commands(capsys):
    rows = re.findall(r"\| `(.*--cluster.*)` \| (.*) s \| (.*) s \|", (ROOT / "docs/pipelines.md").read_text("utf-8"))
    assert rows
    for arguments, *shown in rows:
        for flags, step_s in zip((" --placement even", ""), shown, strict=True):
            assert main(f"train {arguments}{flags} --json".split()) == 0
            assert f"{json.loads(capsys.readouterr().out)['candidates'][0]['step_s']:.2f}" == step_s
