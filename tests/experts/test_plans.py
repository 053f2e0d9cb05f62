"""Expert placements, against brute force, EPLB's method and an independent validator."""

import itertools

import numpy as np
import pytest
from expert_plans import away, drifted, eplb_plan, imbalance, imbalances, most_alike, served, skewed_loads

import loadmaster as lm

NEAR = 1e-9


def random_job(seed):
    draw = np.random.default_rng(seed)
    nodes, node_groups, group_size, node_gpus = (int(draw.integers(1, most)) for most in (4, 3, 7, 6))
    gpu_slots = -(-node_groups * group_size // node_gpus) + int(draw.integers(3))
    groups, gpus = nodes * node_groups, nodes * node_gpus
    loads = draw.lognormal(0, draw.choice([0.1, 1, 3]), (3, groups * group_size))
    if seed % 3 == 0:
        loads[draw.random(loads.shape) < 0.3] = 0
    return loads, {"gpus": gpus, "slots": gpus * gpu_slots, "nodes": nodes, "groups": groups}


def validate(plan, loads, *, gpus, slots, nodes=1, groups=1, max_away=0):
    loaded = max(loads.any(1).sum(), 1)
    found = imbalances(loads, plan.expert_of, gpus)
    assert plan.expert_of.shape == (len(loads), slots)
    assert plan.imbalances == pytest.approx(found, abs=NEAR)
    assert plan.imbalance == pytest.approx(found.sum() / loaded, abs=NEAR)
    assert 0 <= plan.lower_bound <= plan.imbalance
    assert np.array_equal(plan.copies, [np.bincount(row) for row in plan.expert_of])
    layers = list(zip(loads, plan.expert_of, strict=True))
    assert plan.away == pytest.approx(sum(away(*layer, nodes, groups) for layer in layers) / loaded, abs=NEAR)
    assert plan.away <= max_away + NEAR
    for layer in layers:
        table = served(*layer, nodes, groups)
        # A group that two nodes serve alike may be at home on either.
        is_clear = (table > table.max(1, keepdims=True) - 1e-15).sum(1) == 1
        assert np.bincount(table.argmax(1)[is_clear], minlength=1).max() <= groups // nodes
    return found


@pytest.mark.parametrize("first_seed", range(0, 120, 30))
def test_every_plan_is_valid_and_no_worse_than_eplb_s_or_the_running_one(first_seed):
    for seed in range(first_seed, first_seed + 30):
        loads, shape = random_job(seed)
        strict = lm.place_experts(loads, **shape)
        assert (validate(strict, loads, **shape) <= strict.baseline_imbalances + NEAR).all()
        running = eplb_plan(loads, **shape)
        if loads.all():  # EPLB breaks ties as it likes.
            assert strict.baseline_imbalances == pytest.approx(imbalances(loads, running, shape["gpus"]), abs=NEAR)
        shape["max_away"] = 0.1 * (seed % 2)
        assert (validate(lm.place_experts(loads, **shape), loads, **shape) <= strict.imbalances + NEAR).all()

        later = loads * np.random.default_rng(seed).lognormal(0, 0.5, loads.shape)
        for max_moves in (0, seed % 7 + 1, None):
            plan = lm.place_experts(later, previous=running, max_moves=max_moves, **shape)
            assert (validate(plan, later, **shape) <= imbalances(later, running, shape["gpus"]) + NEAR).all()
            moved = running.copy()
            moved[plan.moves[:, 0], plan.moves[:, 1]] = plan.moves[:, 2]
            assert np.array_equal(moved, plan.expert_of)
            assert len(plan.moves) == (moved != running).sum() <= (running.size if max_moves is None else max_moves)
        assert plan.imbalance <= plan.baseline_imbalance + NEAR


def all_rows(experts, slots):
    rows = np.array(list(itertools.product(range(experts), repeat=slots)))
    return rows[np.all([(rows == expert).any(1) for expert in range(experts)], axis=0)]


def all_imbalances(loads, rows, gpus):
    copies = (rows[:, :, None] == rows[:, None, :]).sum(2)
    return (loads[rows] / copies).reshape(len(rows), gpus, -1).sum(2).max(1) * gpus / loads.sum() - 1


def are_apart(rows, gpus):
    return np.diff(np.sort(rows.reshape(len(rows), gpus, -1))).all((1, 2))


@pytest.mark.parametrize(
    ("experts", "slots", "gpus", "nodes", "groups"),
    [(4, 6, 3, 1, 1), (5, 6, 2, 1, 1), (4, 8, 4, 1, 1), (6, 6, 2, 1, 1), (4, 8, 4, 2, 4), (4, 6, 6, 2, 2)],
)
def test_a_small_plan_equals_brute_force(experts, slots, gpus, nodes, groups):
    rows = all_rows(experts, slots)
    node_groups = rows.reshape(len(rows), nodes, -1) // (experts // groups)
    is_on_node = np.array([(node_groups == group).any(2) for group in range(groups)])
    rows = rows[(is_on_node.sum(2) == 1).all(0) & (is_on_node.sum(0) == groups // nodes).all(1)]
    for loads in skewed_loads(15, experts):
        plan = lm.place_experts([loads], gpus=gpus, slots=slots, nodes=nodes, groups=groups)
        every = all_imbalances(loads, rows, gpus)
        best_apart = every[are_apart(rows, gpus)].min()
        assert plan.lower_bound <= every.min() + NEAR
        if best_apart <= plan.baseline_imbalance + NEAR:
            assert (plan.imbalance, most_alike(plan.expert_of[0], gpus)) == (pytest.approx(best_apart, abs=NEAR), 1)
        else:
            assert plan.imbalance <= plan.baseline_imbalance


def test_a_small_replan_equals_brute_force_for_every_number_of_moves():
    rows = all_rows(4, 6)
    rows = rows[are_apart(rows, 3)]
    for seed, loads in enumerate(skewed_loads(10, 4)):
        running, every = rows[37 * seed], all_imbalances(loads, rows, 3)
        moves = (rows != running).sum(1)
        for most in range(7):
            plan = lm.place_experts([loads], gpus=3, slots=6, previous=[running], max_moves=most)
            assert plan.imbalance == pytest.approx(min(every[moves <= most]), abs=NEAR)
        plan = lm.place_experts([loads], gpus=3, slots=6, previous=[running])
        assert len(plan.moves) <= min(moves[every <= plan.baseline_imbalance + NEAR], default=6)


@pytest.mark.parametrize(
    ("shape", "most"),
    [
        ({"gpus": 32, "slots": 288}, 0.001),
        ({"gpus": 72, "slots": 288}, 0.02),
        ({"gpus": 144, "slots": 288}, 0.3),
        ({"gpus": 8, "slots": 256}, 0.001),
        ({"gpus": 32, "slots": 288, "nodes": 4, "groups": 8, "max_away": 0.1}, 0.002),
    ],
)
def test_at_full_size_replicas_are_apart_and_a_replan_moves_little(shape, most):
    loads = skewed_loads(4, 256, spread=0.8)
    plan = lm.place_experts(loads, **shape)
    validate(plan, loads, **shape)
    assert plan.imbalance < min(most, plan.baseline_imbalance)
    assert {most_alike(row, shape["gpus"]) for row in plan.expert_of} == {1}
    assert plan == lm.place_experts(loads, **shape)
    later = drifted(loads)
    replan = lm.place_experts(later, previous=plan, **shape)
    assert replan.imbalance <= replan.baseline_imbalance + NEAR
    assert len(replan.moves) < replan.baseline_moves / 2


def test_a_replan_moves_little_far_beyond_any_models_size():
    loads, shape = skewed_loads(2, 2048, spread=0.8), {"gpus": 256, "slots": 2304}
    plan = lm.place_experts(later := drifted(loads), previous=lm.place_experts(loads, **shape), **shape)
    validate(plan, later, **shape)
    assert plan.imbalance <= plan.baseline_imbalance + NEAR
    assert len(plan.moves) < plan.baseline_moves / 4


def test_a_replan_moves_little_even_where_eplb_s_plan_is_all_but_perfect():
    loads = skewed_loads(8, 512)
    plan = lm.place_experts(drifted(loads), gpus=2, slots=512, previous=eplb_plan(loads, 2, 512))
    assert plan.imbalance <= plan.baseline_imbalance + NEAR < 1e-3
    assert len(plan.moves) < 100


def test_two_replicas_share_a_gpu_only_to_match_eplb():
    assert sorted(lm.place_experts([[3, 2, 1]], gpus=2, slots=4).expert_of[0]) == [0, 0, 1, 2]
    plan = lm.place_experts([[100, 1, 1, 1]], gpus=2, slots=8)
    assert (plan.imbalance, plan.copies.tolist()) == (0, [[2, 2, 2, 2]])


def test_a_replan_moves_whole_groups_where_that_is_what_it_takes():
    loads, shape = np.ones((1, 64)), {"gpus": 8, "slots": 72, "nodes": 2, "groups": 8}
    running = lm.place_experts(loads, **shape).expert_of
    loads[0, np.unique(running[0, :36] // 8)[:2, None] * 8 + np.arange(8)] = 5
    plan = lm.place_experts(loads, previous=running, **shape)
    assert plan.imbalance <= plan.baseline_imbalance + NEAR < 0.1 < plan.previous_imbalance
    assert (plan.away, len(plan.moves) < 45) == (0, True)


def test_a_running_placement_that_breaks_the_groups_gets_no_worse_and_a_warning():
    loads, shape = skewed_loads(2, 32), {"gpus": 8, "slots": 40, "nodes": 2, "groups": 4}
    running = lm.place_experts(loads, gpus=8, slots=40).expert_of
    with pytest.warns(lm.LoadmasterWarning, match="previous serves more load away from home than max_away=0"):
        plan = lm.place_experts(later := drifted(loads), previous=running, max_moves=20, **shape)
    assert plan.imbalance < plan.previous_imbalance
    assert plan.away <= np.mean([away(*layer, 2, 4) for layer in zip(later, running, strict=True)]) + NEAR


def test_a_layer_without_load_is_placed_but_is_in_no_mean():
    loads = skewed_loads(1, 16)
    plan = lm.place_experts([np.zeros(16), *loads], gpus=4, slots=20)
    assert 0 < plan.imbalance == pytest.approx(imbalance(loads[0], plan.expert_of[1], 4))
    assert (set(plan.expert_of[0]), most_alike(plan.expert_of[0], 4)) == (set(range(16)), 1)


@pytest.mark.parametrize("scale", [2.0**-1060, 2.0**70])
def test_the_unit_of_the_loads_does_not_matter(scale):
    loads = skewed_loads(2, 16) % 1000
    plans = [lm.place_experts(each, gpus=4, slots=20) for each in (loads, loads * scale)]
    assert np.array_equal(plans[0].expert_of, plans[1].expert_of)


@pytest.mark.parametrize(("nodes", "gpus"), [(2, 8), (3, 6)])
def test_eplb_s_signature_gives_three_maps_that_agree(nodes, gpus):
    loads = skewed_loads(3, 16)
    expert_of, slots_of, copies = lm.rebalance_experts(loads, 24, 4, nodes, gpus)
    groups = {"nodes": 2, "groups": 4} if nodes == 2 else {}
    assert np.array_equal(expert_of, lm.place_experts(loads, gpus=gpus, slots=24, **groups).expert_of)
    assert {expert_of.dtype, slots_of.dtype, copies.dtype} == {np.dtype(np.int64)}
    for (layer, expert), count in np.ndenumerate(copies):
        slots = np.flatnonzero(expert_of[layer] == expert).tolist()
        assert slots_of[layer, expert].tolist() == slots + [-1] * (copies.max() - count)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loads": [[1, -2, 3, 4]]}, r"loads\[0\]\[1\] must be a number from 0 to 1e\+30, not -2"),
        ({"loads": [[1, 2, np.nan, 4]]}, r"loads\[0\]\[2\] must be a number .* not nan"),
        ({"loads": [1, 2, 3, 4]}, "loads must have a row of numbers for each layer"),
        ({"loads": [[1, 2, 3, 4], [1]]}, "equally many numbers in each row"),
        ({"loads": np.broadcast_to(1, (2**20, 2**20))}, "loads must have at most 524,288 entries"),
        ({"loads": np.ones((4096, 4)), "slots": 256}, "4,096 layers of 256 slots are more than 524,288"),
        ({"slots": 7}, "gpus=2 does not divide slots=7"),
        ({"slots": 2}, "slots=2 is too few: each of the 4 experts needs one"),
        ({"nodes": 3}, "nodes=3 does not divide gpus=2"),
        ({"nodes": 2}, "nodes=2 does not divide groups=1"),
        ({"groups": 3}, "groups=3 does not divide the 4 experts"),
        ({"max_moves": 3}, "give previous too"),
        ({"previous": [[0, 1, 2, 3]]}, r"previous must have the shape \(1, 6\), .* not \(1, 4\)"),
        ({"previous": [[0, 1, 2, 3, 4, 0]]}, r"previous\[0\]\[4\] must be an expert from 0 to 3, not 4"),
        ({"previous": [[0, 1, 2, 2, 1, 0]]}, r"previous\[0\] has no slot for expert 3"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(lm.InputError, match=message):
        lm.place_experts(**{"loads": [[1, 2, 3, 4]], "gpus": 2, "slots": 6} | change)
