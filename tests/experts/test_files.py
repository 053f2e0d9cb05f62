"""Files of loads and of placements, the command, and saved and swept plans."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from expert_plans import drifted, skewed_loads

import loadmaster as lm
from loadmaster.cli import main

LOADS, LAYERS = skewed_loads(3, 8), [2, 3, 4]
SHAPE = {"gpus": 4, "slots": 12}
FLAGS = ["--gpus", "4", "--slots", "12"]
WIDE = "layer,e0,e1,e2,e3,e4,e5,e6,e7\n" + "".join(
    f"{layer},{','.join(f'{load:.0f}' for load in row)}\n" for layer, row in zip(LAYERS, LOADS, strict=True)
)
ENTRIES = [(LAYERS[row], expert, int(load)) for (row, expert), load in np.ndenumerate(LOADS)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("loads.csv").write_text(WIDE)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("loads.csv", lambda path: None),
        ("excel.csv", lambda path: path.write_text("Loads\r\n" + WIDE.replace(",", ";").upper(), "utf-16")),
        ("bare.tsv", lambda path: path.write_text(WIDE.replace(",e", ",").replace(",", "\t"))),
        ("long.csv", lambda path: np.savetxt(path, ENTRIES[::-1], "%d", ",", header="layer,expert,count")),
        ("named.csv", lambda path: path.write_text(WIDE.replace(",e", ",Expert ").replace("layer", "layer_id"))),
        ("ids.csv", lambda path: np.savetxt(path, ENTRIES, "%d", ",", header="layer_idx,expert_id,tokens")),
        ("layers.json", lambda path: path.write_text(json.dumps(dict(zip(LAYERS, LOADS.tolist(), strict=True))))),
        ("a.coli_usage", lambda path: np.savetxt(path, [(-1, 5, 8), *ENTRIES], "%d")),
        ("vllm.npz", lambda path: np.savez(path, counts=LOADS, layer_ids=LAYERS, topk=2)),
        ("loads.npy", lambda path: np.save(path, LOADS)),
        ("steps.json", lambda path: path.write_text(json.dumps({"logical_count": [(LOADS / 2).tolist()] * 2}))),
        ("plan.json", lambda path: lm.place_experts("loads.csv", gpus=2, slots=8).save(path)),
    ],
)
def test_every_kind_of_file_gives_the_same_plan(name, write):
    write(Path(name))
    assert lm.place_experts(name, first_layer=2, **SHAPE) == lm.place_experts(LOADS, first_layer=2, **SHAPE)


def test_an_experts_number_is_no_unit_of_its_load():
    Path("a.csv").write_text("layer,expert_0,expert_1\n0,5610,151\n1,0,1\n")
    assert lm.place_experts("a.csv", gpus=1, slots=2).loads.tolist() == [[5610, 151], [0, 1]]


def test_the_placement_planner_reads_the_same_files():
    loads = skewed_loads(48, 128)
    np.savez("loads.npz", counts=loads, layer_ids=np.arange(48))
    header = ",".join(["layer", *map(str, range(128))])
    np.savetxt("wide.csv", np.column_stack([range(48), loads]), "%d", ",", header=header)
    sources = (loads, "loads.npz", "wide.csv")
    first, *others = (lm.plan_placement("qwen3-30b-a3b:Q8_0", {"ram": "16GiB"}, usage=each) for each in sources)
    assert others == [first, first]


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.csv", lambda path: path.write_text("layer,e0,e1\n0,1,-1\n"), "line 2: e1 must be a number of zero or more"),
        ("a.csv", lambda path: path.write_text("layer,e0,e1\n0,nan,1\n"), "line 2: e0 has no number"),
        ("a.csv", lambda path: path.write_text("layer,e0\n0,1\n0,2\n"), "line 3: expert 0 of layer 0 is given twice"),
        ("a.csv", lambda path: path.write_text("layer,e1,e2\n0,1,2\n"), "has no column for expert 0"),
        ("a.csv", lambda path: path.write_text("e0,e1\n1,2\n"), "has no column 'layer'"),
        ("a.csv", lambda path: path.write_text("5,1\n2,2\n"), "give it the header layer,e0,e1"),
        ("a.json", lambda path: path.write_text("[[1, 2], [3, null]]"), r"\[1\]\[1\] must be a number .* not None"),
        ("a.json", lambda path: path.write_text('[[1, "n/a"]]'), r"\[0\]\[1\] must be a number .* not 'n/a'"),
        ("a.csv", lambda path: path.write_text("layer,expert,count\n0,99999,1\n"), "4,096 experts at most"),
        ("a.json", lambda path: path.write_text('{"count": 1}'), "must have one of logical_count, counts"),
        ("a.npz", lambda path: np.savez(path, counts=LOADS, layer_ids=[1, 1, 2]), "a different layer number"),
        ("a.npz", lambda path: np.savez(path, counts=np.array([{}])), "with no pickled objects"),
        ("a.npz", lambda path: path.write_bytes(b"PK\3\4 cut short"), "cut short or damaged"),
    ],
)
def test_a_broken_file_is_named(name, write, message):
    write(Path(name))
    with pytest.raises(lm.InputError, match=f"{name}.*{message}"):
        lm.place_experts(name, **SHAPE)


@pytest.mark.parametrize("name", ["for vllm.npz", "sglang.json", "saved.json"])
def test_a_placement_comes_back_from_each_file_as_the_running_one(name):
    plan = lm.place_experts("loads.csv", **SHAPE)
    flags = plan.save(name) if name == "saved.json" else plan.export(name)
    assert flags is None or any(name in word for word in shlex.split(flags))
    replan = lm.place_experts(drifted(LOADS), first_layer=2, previous=name, max_moves=0, **SHAPE)
    assert np.array_equal(replan.expert_of, plan.expert_of)
    with pytest.raises(lm.InputError, match=r"previous has no layer 5|previous must have the shape"):
        lm.place_experts(LOADS, first_layer=3, previous=name, **SHAPE)


def test_the_command_prints_saves_reports_and_exports(capsys):
    outputs = ["-o", "plan.json", "--report", "plan.html", "--export", "plan.npz"]
    for _ in range(2):
        assert main(["experts", "loads.csv", *FLAGS, "--nodes", "2", "--groups", "2", *outputs]) == 0
    plan, printed = lm.place_experts("loads.csv", nodes=2, groups=2, **SHAPE), capsys.readouterr().out
    assert lm.load_plan("plan.json") == plan
    assert f"{plan.imbalance:.2%} more load" in printed.splitlines()[2] in Path("plan.html").read_text()
    assert max(map(len, printed.splitlines())) <= 80
    assert main(["experts", "loads.csv", *FLAGS, "--previous", "plan.npz", "--max-moves", "4", "--json"]) == 0
    assert lm.load_plan(json.loads(capsys.readouterr().out)).previous_imbalance == plan.imbalance


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--export", "plan.pt"], "end its name in .npz for vLLM"),
        (["--export", "mine.json"], "it exists, and is not an engine's placement"),
        (["--nodes", "3"], "--nodes 3 does not divide --gpus 4"),
    ],
)
def test_the_command_refuses_by_its_flags(flags, message, capsys):
    Path("mine.json").write_text("{}")
    assert main(["experts", "loads.csv", *FLAGS, *flags]) == 2
    assert message in capsys.readouterr().err


def test_a_sweep_has_the_figures_of_single_plans():
    lm.place_experts(drifted(LOADS), first_layer=2, **SHAPE).export("running.npz")
    fixed = {"loads": "loads.csv", "previous": "running.npz", **SHAPE}
    table = lm.sweep({"planner": "experts", "fixed": fixed, "grid": {"max_moves": [0, 9]}}, output="table.csv")
    plans = [lm.place_experts(**fixed, max_moves=most) for most in (0, 9)]
    assert [(row["imbalance"], row["moved"]) for row in table] == [(p.imbalance, len(p.moves) / 36) for p in plans]
    assert lm.Sweep.load("table.csv") == table
    assert "share of slots moved" in lm.report(table)
    fresh = lm.sweep({"planner": "experts", "fixed": {"loads": "loads.csv", "gpus": 4}, "grid": {"slots": [8, 12]}})
    assert "number of spare slots" in lm.report(fresh)
