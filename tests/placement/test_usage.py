"""Usage profiles: their forms, and the hit rates that follow from them."""

import csv
import itertools
import random
from collections import defaultdict

import numpy as np
import pytest
from printed import in_full

import loadmaster as lm

ROWS = [[5, 0, 1, 2], [1, 1, 9, 0], [0, 0, 0, 0]]
TRIPLES = [(layer, expert, n) for layer, row in enumerate(ROWS) for expert, n in enumerate(row) if n]
SLOT = 10**6


@pytest.fixture(scope="module")
def small(experts):
    return lm.Checkpoint.load(experts(layers=3, count=4, expert_bytes=SLOT, top_k=1))


def with_room(checkpoint, room_bytes, usage):
    ram = lm.plan_placement(checkpoint, {"ram": "1TB"}).tiers.ram
    cap = ram.dense_bytes + ram.kv_bytes + ram.runtime_bytes + room_bytes
    return lm.plan_placement(checkpoint, {"ram": "1TB"}, ram_cap=cap, usage=usage)


def test_a_worked_example(small):
    plan = with_room(small, 3 * SLOT, ROWS)
    assert plan.layer_experts == ((0, 2, 2), (0, 1, 3), (0, 0, 4))
    assert (plan.resident_share, plan.hit_rate) == (0.25, pytest.approx((7 / 8 + 9 / 11) / 3))
    assert plan.likely_hit_rate == plan.hit_rate
    assert "by the profile" in in_full(plan)
    assert "1 missing layer" in in_full(plan)
    assert lm.load_plan(plan.to_dict()) == plan == with_room(small, 3 * SLOT, plan.usage)


def test_with_no_profile_the_hit_rate_is_the_share_and_more_is_an_estimate(moe, machine):
    plan = lm.plan_placement(moe, machine(16))
    assert plan.hit_rate == plan.resident_share < plan.likely_hit_rate < 1
    assert "an estimated" in in_full(plan)


@pytest.mark.parametrize("seed", range(10))
def test_no_choice_of_experts_has_a_higher_hit_rate(small, seed):
    draw = random.Random(seed)
    rows, slots = [[draw.random() ** 3 for _ in range(4)] for _ in range(3)], draw.randint(0, 12)
    shares = [weight / sum(row) / 3 for row in rows for weight in row]
    best = max(map(sum, itertools.combinations(shares, slots)))
    assert with_room(small, slots * SLOT, rows).hit_rate == pytest.approx(best)


def test_the_busiest_go_on_the_gpu(small, machine):
    plan = lm.plan_placement(small, machine(64, 8), vram_cap=2 * SLOT, usage=ROWS)
    assert plan.layer_experts == ((1, 3, 0), (1, 3, 0), (0, 4, 0))


@pytest.mark.parametrize(
    "usage",
    [
        np.array(ROWS),
        dict(enumerate(ROWS)),
        {(layer, expert): n for layer, expert, n in TRIPLES},
        {"0": {"0": 5, "2": 1, "3": 2}, "1": [1, 1, 9]},
        "layer,expert,weight\n" + "".join(f"{layer},{expert},{n}\n" for layer, expert, n in TRIPLES) + "2,0,0\n",
        "Note;Layer;Expert;Count\r\n" + "".join(f"x;{layer};{expert};{n},0\r\n" for layer, expert, n in TRIPLES),
        "\ufeffProfile of 3 May\n\nlayer\texpert\tweight\n" + "".join(f"{i}\t{e}\t{n:.2f}\n" for i, e, n in TRIPLES),
        "".join(f"{layer}\t{expert}\t{n} \r\n\r\n" for layer, expert, n in TRIPLES),
        "-1 3 4\n-2 1 4000000000\n" + "".join(f"{layer} {expert} {n}\n" for layer, expert, n in TRIPLES) + "3 1 50\n",
    ],
)
def test_every_form_gives_the_same_plan(small, tmp_path, usage):
    if isinstance(usage, str):
        (tmp_path / "usage").write_bytes(usage.encode())
        usage = tmp_path / "usage"
    assert with_room(small, 3 * SLOT, usage) == with_room(small, 3 * SLOT, ROWS)


@pytest.mark.parametrize(
    ("usage", "message"),
    [
        ("layer,expert,weight\n0,4,1\n", "line 2: layer 0 has 4 routed experts, so none is number 4"),
        ("layer,expert,weight\n9,0,1\n", "there is no layer 9"),
        ("layer,expert,weight\n0,0,1\n0,0,2\n", "line 3: expert 0 of layer 0 is also in line 2"),
        ("layer,expert,weight\n0,0,-1\n", "weight must be a number of zero or more"),
        ("layer,expert,uses\n0,0,1\n", "no figures in a column named 'weight' or 'count'"),
        ("layer,experts,weight\n0,0,1\n", "is 'experts' meant to be 'expert'"),
        ("0 0 1\n0 1\n", "line 2: expected a layer, an expert and a count"),
        ("-1 78 256\n0 0 1\n", "line 1: it is of 78 layers with 256 experts"),
        ("layer,expert,weight,count\n0,0,0.5,500\n0,1,,500\n", "line 3: weight has no number"),
        ([[1] * 5] * 3, r"usage\[0\] must be a row of at most 4 weights"),
        (ROWS[:2], "2 rows, for 3 layers"),
        ([[0] * 4] * 3, "no expert of this checkpoint a weight above zero"),
        ({0: [1, float("nan")]}, r"usage\[0\]\[1\]: the weight must be a finite number"),
    ],
)
def test_a_wrong_profile_is_named(small, tmp_path, usage, message):
    if isinstance(usage, str):
        (tmp_path / "usage").write_text(usage)
        usage = tmp_path / "usage"
    with pytest.raises(lm.InputError, match=message):
        with_room(small, 0, usage)


def test_a_model_without_experts_takes_no_profile():
    with pytest.raises(lm.InputError, match="this checkpoint has none"):
        lm.plan_placement("gpt2:Q8_0", {"ram": "8GB"}, usage=ROWS)


@pytest.mark.parametrize(
    ("model", "least", "most"), [("Mixtral", 0.26, 0.31), ("OLMoE", 0.37, 0.61), ("ESFT", 0.44, 0.66)]
)
def test_the_busiest_quarter_of_published_profiles(shared, experts, model, least, most):
    profiles = defaultdict(lambda: defaultdict(dict))
    with (shared / "placement/expert_usage.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            if model in row["model"]:
                profiles[row["workload"]][row["layer"]][int(row["expert"])] = float(row["weight"])
    assert profiles
    for layers in profiles.values():
        count = 1 + max(map(max, layers.values()))
        checkpoint = lm.Checkpoint.load(experts(layers=len(layers), count=count, expert_bytes=SLOT))
        assert least < with_room(checkpoint, checkpoint.expert_bytes // 4, list(layers.values())).hit_rate < most
