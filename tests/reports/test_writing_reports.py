"""`lm.report`, `loadmaster report` and `--report`: which files they write, and which they refuse to."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

import loadmaster as lm
from loadmaster.cli import main

ROOT = Path(__file__).parents[2]
TRAIN = "train gpt2 --cluster 8xA100 --seq-len 1024 --global-batch 64"
SERVE = "serve examples/workflow/workflow.yaml --fleet 8xA100"


def without_its_origin(page):
    """Nor the flags in its advice, which a page made in Python spells as arguments."""
    return re.sub(r'<p class="command">.*?</p>|, by report\(\) in Python[^<]*|`[\w-]+`', "", page)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    Path("lengths.txt").write_text("\n".join(map(str, range(1, 200))))
    return lambda line: (main(shlex.split(line)), *capsys.readouterr())


@pytest.mark.parametrize(
    "line",
    [
        TRAIN,
        f"{TRAIN} --export",
        "train --from examples/megatron.sh --cluster 64xH100 --top 1",
        "size gpt2 --gpus H100=2 --seq-len 1024 --global-batch 64 --tokens 1B --deadline 1d --max-searches 2",
        "pack lengths.txt --capacity 256 --json",
        "pack lengths.txt --capacity 256 --ranks 4",
        SERVE,
        f"{SERVE} --requests-per-minute 10",
        f"{SERVE} --frontier --points 3",
        "place llama-3.2-1b --machine examples/machine.yaml",
        "place llama-3.2-1b --machine examples/machine.yaml --quantization Q8_0 --export",
        "calibrate examples/logged_runs.csv",
    ],
)
def test_the_flag_writes_the_page_of_what_is_saved_and_changes_no_output(run, line):
    assert run(f"{line} --verbose -o saved.json") == run(f"{line} --verbose --report now.html")
    assert run("report saved.json -o later.html") == (0, "Wrote later.html.\n", "")
    assert without_its_origin(Path("now.html").read_text("utf-8")) == without_its_origin(
        Path("later.html").read_text("utf-8")
    )


@pytest.mark.parametrize(
    ("line", "heading"),
    [("predict examples/runs.csv", "Each run"), ("pack lengths.txt --capacity 256 --ranks 8", "Waiting")],
)
def test_the_page_has_what_was_printed(run, line, heading):
    assert run(f"{line} --report page.html")[0] == 0
    assert heading in Path("page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        (f"{TRAIN} --report plan.json", 2, "plan.json: a report is a web page, so end its name in .html"),
        (f"{TRAIN} -o plan.json --report missing/page.html", 2, "its folder does not exist"),
        (f"{TRAIN} -o page.html --report ./page.html", 2, "it is an input or another output"),
        ("pack input.html --capacity 8 --report link.html", 2, "link.html: it is an input"),
        ("report input.html -o input.html", 2, "it is an input"),
        ("report missing.json -o page.html", 2, "missing.json"),
        ("report examples/machine.yaml -o page.html", 2, "not from a planner's input"),
        ("report examples/runs.csv -o page.html", 2, "runs.csv: its columns are not those of a sweep"),
        ("report input.html", 2, "required: -o"),
        ("report input.html --report page.html", 2, "did you mean -o?"),
        ("serve --init --report page.html", 2, "leave out --report"),
        ("detect --report page.html", 2, "unknown argument"),
        (f"{TRAIN.replace('gpt2', 'llama-3.1-70b')} --report page.html", 1, "fewest GPUs"),
    ],
)
def test_a_refusal_writes_nothing(run, line, status, message):
    Path("input.html").write_text("3\n")
    Path("link.html").symlink_to("input.html")
    before = set(Path().iterdir())
    got, out, err = run(line)
    assert (got, out, len(err.splitlines())) == (status, "", 1)
    assert message in err
    assert (set(Path().iterdir()), Path("input.html").read_text()) == (before, "3\n")


def test_a_sweep_has_the_page_of_its_saved_table(run):
    assert run("sweep examples/sweep.yaml -o table.parquet --report now.html")[0] == 0
    assert without_its_origin(lm.report("table.parquet")) == without_its_origin(Path("now.html").read_text("utf-8"))


def test_the_function_returns_what_it_writes(tmp_path):
    plan = lm.pack([3, 5], 8)
    assert lm.report(plan, tmp_path / "a.html") == (tmp_path / "a.html").read_text("utf-8") == lm.report(plan.to_dict())
    with pytest.raises(lm.InputError, match=r"there is no report of 7: .* TrainingPlan"):
        lm.report(7)
    with pytest.raises(lm.InputError, match="path must be the name of a file"):
        lm.report(plan, 7)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("command", [TRAIN, "pack lengths.txt --capacity 256", "calibrate examples/logged_runs.csv"])
def test_a_result_that_another_tool_saved_again_has_the_same_page(run, command, encoding):
    run(f"{command} -o saved.json")
    again = json.dumps(json.loads(Path("saved.json").read_text()), indent="\t", sort_keys=True)
    Path("again.txt").write_text(again, encoding=encoding, newline="\r\n")
    assert lm.report("again.txt") == lm.report("saved.json")
