"""Expert placements, through the code of the engines that use them."""

import os
import shlex
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import engines
import manual
import numpy as np
import pytest
import torch
from expert_plans import away, drifted, imbalances, skewed_loads

import loadmaster as lm

LOADS = skewed_loads(4, 64)
SHAPE = {"gpus": 8, "slots": 72, "nodes": 2, "groups": 4}


def in_vllm(flags, plugin):
    config = engines.vllm_parser().parse_args(flags).eplb_config
    from vllm.distributed.eplb import initial_placement
    from vllm.distributed.eplb.eplb_state import EplbState
    from vllm.distributed.eplb.policy import DefaultEplbPolicy, EplbStats
    from vllm.distributed.eplb.policy_process import EplbPolicyProcess

    file = initial_placement.load(config.initial_placement)
    found = {"spare": file.num_redundant_experts(64, 8), "rows": [file.row(at, 64, 72, 8) for at in range(3, 7)]}
    exec(plugin, names := {})
    names["register"]()
    policy = EplbState.create_policy(SimpleNamespace(parallel_config=SimpleNamespace(eplb_config=config)))

    def stats(loads, slots=72, gpus=8):
        return EplbStats(torch.tensor(loads, dtype=torch.int32), slots, 4, 2, gpus)

    start = torch.tensor([EplbState.build_initial_global_physical_to_logical_map(64, 8)] * 4)
    first = found["first"] = policy.rebalance_experts(stats(LOADS), start)
    found["idle"] = policy.rebalance_experts(stats(0 * LOADS), start) - start
    found["fewer_gpus"] = policy.rebalance_experts(stats(LOADS, 66, 6), first)
    found["theirs"] = DefaultEplbPolicy().rebalance_experts(stats(drifted(LOADS)), first)
    process = EplbPolicyProcess(policy, timeout=300)  # As vLLM plans by default.
    try:
        found["ours"] = process.rebalance_experts(stats(drifted(LOADS)), first)
    finally:
        process.close()
    assert found["ours"].dtype == found["theirs"].dtype
    return {name: np.asarray(value).tolist() for name, value in found.items()}


def test_vllm_starts_from_the_file_and_replans_with_the_policy_of_the_manual(offline, tmp_path):
    plan = lm.place_experts(LOADS, first_layer=3, **SHAPE)
    (plugin,) = manual.left_to(__file__, "docs/experts.md")
    found = offline("vllm", in_vllm, shlex.split(plan.export(tmp_path / "my plan.npz")), plugin)
    assert (found["spare"], found["rows"], found["first"]) == (8, plan.expert_of.tolist(), plan.expert_of.tolist())
    assert (np.any(found["idle"]), np.shape(found["fewer_gpus"])) == (False, (4, 66))
    later, ours, theirs = drifted(LOADS), np.array(found["ours"]), np.array(found["theirs"])
    replan = lm.place_experts(later, previous=plan, **SHAPE)
    assert imbalances(later, ours, 8).mean() <= imbalances(later, theirs, 8).mean() + 1e-9
    assert 3 * (ours != plan.expert_of).sum() < (theirs != plan.expert_of).sum()
    assert replan.baseline_imbalances == pytest.approx(imbalances(later, theirs, 8))
    assert [away(*layer, 2, 4) for layer in zip(later, ours, strict=True)] == pytest.approx([0] * 4)


def in_sglang(flags):
    options = engines.sglang_parser().parse_args(["--model-path", "model", *flags])
    from sglang.srt.eplb import expert_location

    # Its own loader, up to where it needs a GPU and a model.
    with (
        patch.object(expert_location, "get_exec", lambda: SimpleNamespace(moe=options)),
        patch.object(expert_location.ExpertLocationMetadata, "init_by_mapping", autospec=True) as start,
    ):
        expert_location.compute_initial_expert_location_metadata(None, 0)
    return options.ep_num_redundant_experts, start.call_args.kwargs["physical_to_logical_map"]


def test_sglang_starts_from_the_file_which_has_rows_for_dense_layers(offline, tmp_path):
    plan = lm.place_experts(LOADS, first_layer=3, **SHAPE)
    spare, rows = offline("sglang", in_sglang, shlex.split(plan.export(tmp_path / "my plan.json")))
    assert (spare, rows) == (8, [[*range(64), *range(8)]] * 3 + plan.expert_of.tolist())


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32, torch.bfloat16])
def test_eplb_s_signature_gives_tensors_for_a_tensor(dtype):
    weight = torch.tensor(LOADS).to(dtype)
    found, expected = lm.rebalance_experts(weight, 72, 4, 2, 8), lm.rebalance_experts(weight.tolist(), 72, 4, 2, 8)
    assert [(each.dtype, each.tolist()) for each in found] == [(torch.int64, each.tolist()) for each in expected]


def test_a_dump_of_sglang_s_recorder_is_summed_over_its_steps(tmp_path):
    steps = torch.tensor(np.array([LOADS - 5, 0 * LOADS + 5]), dtype=torch.int32)
    dump = {"rank": 0, "logical_count": steps, "average_utilization_rate_over_window": None}
    torch.save(dump, tmp_path / "dump.pt")
    assert lm.place_experts(tmp_path / "dump.pt", **SHAPE) == lm.place_experts(LOADS, **SHAPE)


def test_a_pickle_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"logical_count": MakesAFolder()}, tmp_path / "dump.pt")
    with pytest.raises(lm.InputError, match="with no pickled objects"):
        lm.place_experts(tmp_path / "dump.pt", **SHAPE)
    assert not Path(tmp_path, "made").exists()
