"""Expert placement and context groups under extreme and malformed values."""

from types import SimpleNamespace

import pytest
from odd_calls import check_arguments, check_document

import loadmaster as lm

JOB = {"loads": [[1, 2, 3, 9]], "gpus": 2, "slots": 6, "previous": [[0, 1, 2, 3, 0, 1]]}
STEP = {"lengths": [3, 5, 9], "ranks": 4, "seq_len": 8}


@pytest.fixture(autouse=True)
def apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def policy(loads=JOB["loads"], old=JOB["previous"], **options):
    stats = SimpleNamespace(global_expert_load_window=loads, num_replicas=6, num_groups=1, num_nodes=1, num_gpus=2)
    return lm.VllmPolicy(**options).rebalance_experts(stats, old)


@pytest.mark.parametrize(
    ("call", "needed", "optional"),
    [
        (lm.place_experts, JOB, ["nodes", "groups", "max_away", "max_moves", "first_layer"]),
        (
            lambda load=1, expert=0: lm.place_experts([[load, 2]], gpus=1, slots=2, previous=[[expert, 1]]),
            {},
            ["load", "expert"],
        ),
        (
            lm.rebalance_experts,
            {"weight": [[1, 2]], "num_replicas": 2, "num_groups": 1, "num_nodes": 1, "num_gpus": 1},
            [],
        ),
        (policy, {}, ["loads", "old", "max_moves", "max_away"]),
        (lm.context_groups, STEP, ["cost_model", "costs", "traffic", "max_count", "count_multiple", "group_sizes"]),
    ],
)
def test_arguments(call, needed, optional):
    check_arguments(call, needed, optional)


def test_an_export_s_path():
    check_arguments(lm.place_experts(**JOB).export, {"path": "plan.npz"})


@pytest.mark.parametrize("plan", [lambda: lm.place_experts(**JOB), lambda: lm.context_groups(**STEP)])
def test_saved_plans(plan):
    check_document(lambda saved: (loaded := lm.load_plan(saved), str(loaded), lm.report(loaded)), plan().to_dict())
