"""The figures of allocations that are given."""

import random

import numpy as np
import pytest

import loadmaster as lm

GROUPS = [("script", "A100", 1, 1), ("video", "A100", 4, 2), ("upscale", "H100", 1, 2)]
COLUMNS = [group[:3] for group in GROUPS]


def one_stage(units, configs, size=8, **stage):
    rows = [{"gpu": "g", "devices": devices, "unit_s": [1], **row} for devices, row in configs.items()]
    return {
        "frames": 2,
        "gpus": {"g": {"server_size": size, "price_per_hour": 1, "idle_w": 10}},
        "stages": [{"name": "s", "units": [units], "configs": rows, **stage}],
    }


def test_a_worked_example(film):
    metrics = lm.evaluate_serving(film, GROUPS)
    assert [(stage.name, stage.time_s, stage.first_s, stage.gpus) for stage in metrics.stages] == [
        ("script", 6, 6, 1),
        ("speech", 2, 0.5, 0),
        ("video", 6 * 13, 13, 8),
        ("upscale", 120 / 8, 1 / 8, 2),
    ]
    assert (metrics.time_s, metrics.first_chunk_s, metrics.ttff_s, metrics.slowest_stage_s) == (101, 19.625, 41, 78)
    assert (metrics.rented, metrics.cost_per_hour) == ({"A100": 16, "H100": 8}, 48)
    assert metrics.cost == pytest.approx(101 / 3600 * 48 + 0.01)
    assert metrics.energy_j == (6 * 300 + 95 * 50) + 2 * (78 * 1300 + 23 * 200) + 2 * (15 * 400 + 86 * 70)
    assert "Uses 9 A100 in 2 servers, 2 H100 in 1 server." in str(metrics)


@pytest.mark.parametrize("awkward", [False, True])
def test_it_equals_a_second_evaluator_singly_and_in_bulk(model, rules, awkward):
    checked = 0
    for seed in range(60):
        ours, draw = model.random(seed, rules, awkward=awkward, stages=5, units=40), random.Random(seed)
        allocations = list(filter(None, [ours.any_allocation(draw) for _ in range(4)]))
        if not allocations:
            continue
        columns = sorted({group[:3] for one in allocations for group in one}, reverse=True)
        rows = [[sum(group[3] for group in one if group[:3] == column) for column in columns] for one in allocations]
        many = lm.evaluate_serving_many(ours.workflow, columns, rows, rules=rules)
        for index, allocation in enumerate(allocations):
            metrics = lm.evaluate_serving(ours.workflow, allocation, rules=rules)
            ours.check(metrics)
            assert [array[index] for array in many.values()] == [getattr(metrics, name) for name in many]
            assert sum(stage.energy_j for stage in metrics.stages) == pytest.approx(metrics.energy_j)
            assert sum(group.cost_gpus for group in metrics.groups) == pytest.approx(metrics.cost_gpus)
            checked += 1
    assert checked > 200


@pytest.mark.parametrize("seed", range(10))
def test_units_are_dealt_as_split_work_deals_them(seed):
    draw = random.Random(seed)
    units = draw.choice([5, 171, 10**6])
    shapes = {devices: (draw.uniform(0.1, 9), draw.randint(1, 9)) for devices in (1, 2, 3, 4, 8)}
    workflow = one_stage(units, {devices: {"unit_s": [unit_s]} for devices, (unit_s, _) in shapes.items()})
    metrics = lm.evaluate_serving(workflow, [("s", "g", devices, count) for devices, (_, count) in shapes.items()])
    shares = iter(lm.split_work(units, [1 / unit_s for unit_s, count in shapes.values() for _ in range(count)]))
    assert [group.units for group in metrics.groups] == [
        sum(next(shares) for _ in range(n)) for _, n in shapes.values()
    ]


@pytest.mark.parametrize(("rules", "time_s"), [("deployable", 2), ("streamwise", 171 / 170)])
def test_171_units_on_170_replicas(rules, time_s):
    assert lm.evaluate_serving(one_stage(171, {1: {}}), [("s", "g", 1, 170)], rules=rules).time_s == time_s


def test_a_slow_replica_hurts_only_under_streamwise_s_rules():
    def lip_sync(rules, slow):
        groups = [("ft", "H100", 8, 100), ("ft", "A100", 1, slow)]
        return lm.evaluate_serving("podcast", groups, stages="ft", rules=rules)

    assert [round(lip_sync("streamwise", slow).time_s) for slow in (0, 1)] == [39, 130]
    without, beside = lip_sync("deployable", 0), lip_sync("deployable", 1)
    assert beside.time_s == without.time_s
    assert [(group.units, group.first_s) for group in beside.groups if group.gpu == "A100"] == [(0, None)]
    assert "idle" in str(beside)


def test_no_further_replica_slows_a_stage(model):
    for seed in range(40):
        ours, draw = model.random(seed, "deployable", units=40), random.Random(seed)
        groups = ours.any_allocation(draw)
        split = {stage["name"] for stage in ours.stages if stage["split"]}
        more = [(*group[:3], group[3] + (group[0] in split) * draw.randint(0, 2)) for group in groups]
        before, after = (lm.evaluate_serving(ours.workflow, one).stages for one in (groups, more))
        assert all(new.time_s <= old.time_s for old, new in zip(before, after, strict=True))


def test_an_idle_replica_gives_no_first_output():
    workflow = one_stage(2, {1: {"first_s": 1}, 2: {"unit_s": [50], "first_s": 0.5}})
    assert lm.evaluate_serving(workflow, [("s", "g", 1, 1), ("s", "g", 2, 1)]).first_chunk_s == 1


@pytest.mark.parametrize(
    ("replicas", "servers", "fewest_gpus"),
    [
        ({5: 3}, 3, 21),
        ({3: 5}, 3, 19),
        ({5: 2, 3: 2}, 2, 16),
        ({5: 2, 3: 1, 1: 1}, 2, 14),
        ({4: 1, 3: 2, 2: 3}, 2, 16),
        ({16: 2, 5: 1}, 5, 37),
    ],
)
def test_awkward_widths_are_billed_as_they_pack(model, replicas, servers, fewest_gpus):
    ours = model(one_stage(100, {devices: {"power_w": 100} for devices in replicas}))
    groups = [("s", "g", *shape) for shape in replicas.items()]
    metrics = lm.evaluate_serving(ours.workflow, groups, fleet={"g": fewest_gpus})
    ours.check(metrics, {"g": fewest_gpus})
    assert metrics.rented == {"g": 8 * servers}
    with pytest.raises(lm.InputError, match=f"{fewest_gpus} .*but the fleet has {fewest_gpus - 1}"):
        lm.evaluate_serving(ours.workflow, groups, fleet={"g": fewest_gpus - 1})


def test_only_streamwise_s_rules_let_a_replica_straddle_servers():
    workflow, groups = one_stage(4, {10: {}}), [("s", "g", 10, 2)]
    assert lm.evaluate_serving(workflow, groups, rules="streamwise").rented == {"g": 24}
    with pytest.raises(lm.InputError, match="10 g would take part of a second server of 8"):
        lm.evaluate_serving(workflow, groups)


def test_overlapping_stages_take_the_slowest_and_the_fill(film):
    assert lm.evaluate_serving(film | {"overlap": True}, GROUPS).time_s == 78 + 6 + 0.5 + 0.125


@pytest.mark.parametrize(
    ("stages", "time_s", "usage"),
    [("video", 78, "8 A100 in 1 server"), (["Upscale", "speech"], 17, "2 H100 in 1 server"), (["speech"], 2, "no GPU")],
)
def test_some_stages_can_be_scored_alone(film, stages, time_s, usage):
    metrics = lm.evaluate_serving(film, GROUPS, stages=stages)
    assert metrics.time_s == time_s
    assert str(metrics).endswith(f"Uses {usage}.")


def test_groups_come_in_any_form_and_empty_ones_are_ignored(film):
    metrics = lm.evaluate_serving(film, GROUPS)
    mappings = [dict(zip(("stage", "gpu", "devices", "replicas"), group, strict=True)) for group in GROUPS]
    spelt = [(stage.upper(), gpu.lower(), str(devices), np.int64(count)) for stage, gpu, devices, count in GROUPS]
    for groups in (mappings, spelt, metrics.groups, reversed(GROUPS), [*GROUPS, ("video", "H100", 7, 0)]):
        assert lm.evaluate_serving(film, groups) == metrics


def test_what_the_workflow_lacks_is_none_and_not_zero(film):
    del film["frames"], film["playback_s"], film["gpus"]["H100"]["price_per_hour"], film["profiles"][0]["power_w"]
    metrics = lm.evaluate_serving(film, GROUPS)
    assert (metrics.tbf_s, metrics.cost, metrics.cost_gpus, metrics.cost_per_hour, metrics.energy_j) == (None,) * 5
    assert metrics.ttff_s == metrics.time_s
    assert [group.cost_gpus is None for group in metrics.groups] == [False, False, True]
    assert [group.energy_j is None for group in metrics.groups] == [True, False, False]
    assert list(lm.evaluate_serving_many(film, COLUMNS, [[1, 2, 2]])) == ["time_s", "first_chunk_s", "ttff_s", "gpus"]


@pytest.mark.parametrize(
    ("groups", "options", "message"),
    [
        (GROUPS[1:], {}, "stage 'script' has no replica"),
        ([*GROUPS, ("script", "H100", 1, 1)], {}, "'script' cannot be split, so it takes one replica, not 2"),
        ([*GROUPS, GROUPS[1]], {}, "group 4: stage 'video' already has a group on 4 A100"),
        (
            [*GROUPS, ("video", "H100", 2, 1)],
            {},
            "stage 'video': its profile has no row for 2 H100: it has rows for 1, 4",
        ),
        ([*GROUPS, ("vidoe", "H100", 1, 1)], {}, "did you mean 'video'"),
        ([*GROUPS, ("speech", "H100", 1, 1)], {}, "'speech' uses no GPU"),
        ([*GROUPS, ("video", "H100", 1, -1)], {}, "group 4: replicas must be"),
        ([{"stage": "script", "gpu": "A100"}], {}, "it has no devices and no replicas"),
        (COLUMNS, {}, "group 1: it must be a mapping or a tuple of stage, gpu, devices, replicas"),
        ({"script": 1}, {}, "must be a list of groups"),
        (GROUPS, {"fleet": "8xA100+8xH100"}, "uses 9 A100, but the fleet has 8"),
        (GROUPS, {"fleet": "16xA100"}, "uses 2 H100, but the fleet has 0"),
        (GROUPS, {"stages": []}, "at least one of script, speech"),
        (GROUPS, {"rules": "streamwize"}, "did you mean 'streamwise'"),
    ],
)
def test_a_wrong_allocation_is_named(film, groups, options, message):
    with pytest.raises(lm.InputError, match=message):
        lm.evaluate_serving(film, groups, **options)


@pytest.mark.parametrize(
    ("columns", "replicas", "message"),
    [
        (COLUMNS, [1, 1, 1], "a column for each of the 3 groups"),
        (COLUMNS, [[1, 1, 1], [1, 1]], "rows of equal length"),
        (COLUMNS, [[1, 1, 1], [1, 0, 1]], r"replicas\[1\]: stage 'video' has no replica"),
        (COLUMNS, [[2, 1, 1]], r"replicas\[0\]: stage 'script' cannot be split"),
        (COLUMNS, [[1, 1.5, 1]], "whole number"),
        (COLUMNS[:2], [[1, 1]], "stage 'upscale' has no replica"),
        ([*COLUMNS, COLUMNS[1]], [[1, 1, 1, 1]], "group 4: it repeats group 2"),
    ],
)
def test_a_wrong_table_of_replicas_is_named(film, columns, replicas, message):
    with pytest.raises(lm.InputError, match=message):
        lm.evaluate_serving_many(film, columns, replicas)
