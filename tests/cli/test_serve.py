"""`loadmaster serve`, from a starter workflow to a plan, a frontier and a fleet for a rate."""

import json
import shlex
from pathlib import Path

import pytest

import loadmaster as lm
from loadmaster.cli import main

CHAT = "serve chat --fleet 8xA100"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(shlex.split(line)), *capsys.readouterr())


def chat(**options):
    return lm.plan_serving("chat", "8xA100", **options)


def test_it_prints_the_allocation_the_gap_the_baseline_and_what_is_left_out(run):
    status, out, err = run(f"{CHAT} --verbose")
    assert (status, out, err) == (0, f"{chat().details()}\n", "")
    for words in (
        "each on",
        "time to first frame",
        "no plan is better",
        "The naive plan's",
        "Servers:",
        "No model loading",
    ):
        assert words in out


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--objective cost --limits 'ttff<=2h,cost=40' --limits gpus=8",
            lambda: chat(objective="cost", limits={"ttff": 7200, "cost": 40, "gpus": 8}),
        ),
        ("--solver greedy --rules streamwise", lambda: chat(solver="greedy", rules="streamwise")),
        ("--pricing reserved --effort thorough", lambda: chat(pricing="reserved", effort="thorough")),
        ("--search-variants", lambda: chat(search_variants=True)),
        ("--set quality=low", lambda: lm.plan_serving(lm.Workflow.load("chat", quality="low"), "8xA100")),
        ("--requests-per-minute 3 --utilization 50%", lambda: chat().scale(3, utilization=0.5)),
        (
            "--requests-per-minute 3 --mix quality=high:1,low:3",
            lambda: chat().scale(3, mix={"quality": {"high": 1, "low": 3}}),
        ),
        (
            "--frontier --axes 'time, energy' --points 3",
            lambda: lm.serving_frontier("chat", "8xA100", axes=("time", "energy"), points=3),
        ),
    ],
)
def test_json_and_the_saved_file_are_what_python_gives(run, flags, expected):
    status, out, err = run(f"{CHAT} {flags} --json -o plan.json")
    assert (status, err) == (0, "")
    assert json.loads(out) == expected().to_dict() == lm.load_plan("plan.json").to_dict()


def test_a_rate_prints_the_fleet_and_the_plan_behind_it(run):
    status, out, err = run(f"{CHAT} --requests-per-minute 3 --verbose")
    assert (status, err) == (0, "")
    assert all(
        part in out for part in (*chat().scale(3).details().split("\n\n")[2:], *chat().details().split("\n\n")[2:5])
    )


@pytest.mark.parametrize("name", ["", "'my film.yaml'"])
def test_the_starter_plans_with_the_command_that_init_prints(run, name):
    status, out, _ = run(f"serve --init {name}")
    assert status == 0
    status, out, err = run(out.splitlines()[-1].strip().removeprefix("loadmaster "))
    assert (status, err) == (0, "")
    assert "on 16xA100+8xH100" in out


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("serve --init", "workflow.csv"),
        ("serve chat --fleet ours.json -o ours.json", "ours.json"),
        (f"{CHAT} -o p.csv", "p.csv"),
    ],
)
def test_no_input_is_written_over(run, line, name):
    Path(name).write_text(text := json.dumps({"gpu": "A100", "count": 8}))
    assert run(line)[:2] == (2, "")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {name: text}


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("serve chat --fleet 3xA100 --json", 1, "the 7 stages need at least 7 GPUs"),
        (f"{CHAT} --limits ttff=1s -o plan.json", 1, "with ttff_s within 1 s: the least possible is"),
        (f"{CHAT} --rate 3", 2, "did you mean --requests-per-minute"),
        ("serve", 2, "name a WORKFLOW"),
        ("serve chat", 2, "give --fleet"),
        ("serve podcst --fleet 8xA100", 2, "did you mean 'podcast'"),
        (f"{CHAT} --limits ttff", 2, "--limits must be a name, = and a value"),
        (f"{CHAT} --set quality=low --set quality=high", 2, "'quality' twice"),
        (f"{CHAT} --set pricing=spot --pricing reserved", 2, "both give the price list"),
        (f"{CHAT} --points 3", 2, "--points goes with --frontier"),
        (f"{CHAT} --frontier --requests-per-minute 3", 2, "--requests-per-minute is for a single plan"),
        (f"{CHAT} --utilization 0.5", 2, "--utilization goes with --requests-per-minute"),
        (f"{CHAT} --requests-per-minute 3 --mix high:1", 2, "as in quality=high:1,low:3"),
        (f"{CHAT} -o missing/plan.json", 2, "its folder does not exist"),
        ("serve --init --fleet 8xA100", 2, "leave out --fleet"),
        ("serve --init ours.txt", 2, "ends in .yaml"),
    ],
)
def test_a_refusal_is_one_line_with_its_status_and_writes_nothing(run, line, status, message):
    found, out, err = run(line)
    assert (found, out, len(err.splitlines()), list(Path().iterdir())) == (status, "", 1, [])
    assert message in err
