"""ZBV and DualPipeV against PyTorch's own order of work, and against what its split backward pass really runs."""

from itertools import accumulate

import numpy as np
import pytest
import torch
from torch.distributed.pipelining import _backward, schedules
from torch.utils.checkpoint import checkpoint

import loadmaster as lm

KINDS = {"zbv": schedules.ScheduleZBVZeroBubble, "dualpipev": schedules.ScheduleDualPipeV}


def replayed(schedule, forward_s, inputs_s, weights_s, micro_batches, delay_s):
    """Each rank's passes as (chunk, micro-batch, letter, start, end), when it runs PyTorch's list of actions."""
    stages = len(forward_s[0])
    own = object.__new__(KINDS[schedule])
    vars(own).update(pp_group_size=stages, num_stages=2 * stages, _n_microbatches=micro_batches)
    order = {rank: own._calculate_single_rank_operations(rank) for rank in range(stages)}
    waiting = schedules._add_send_recv(order, lambda stage: min(stage, 2 * stages - 1 - stage), 2 * stages)
    for rank, actions in waiting.items():
        waiting[rank] = [each for action in actions for each in action.sub_actions or [action]]
    clocks, arrived, passes = [0.0] * stages, {}, [[] for _ in range(stages)]
    while any(waiting.values()):
        for rank, actions in waiting.items():
            if not actions:
                continue
            kind, stage, batch = actions[0].computation_type.value, actions[0].stage_index, actions[0].microbatch_index
            if kind.startswith("SEND"):
                arrived[kind[-1], stage + (1 if kind == "SEND_F" else -1), batch] = clocks[rank] + delay_s
            elif kind in ("F", "I", "B", "W"):
                needed = ("F" if kind == "F" else "B", stage, batch)
                if kind != "W" and stage not in ((0, stages) if kind == "F" else (stages - 1, 2 * stages - 1)):
                    if needed not in arrived:
                        continue
                    clocks[rank] = max(clocks[rank], arrived[needed])
                for letter in kind.replace("B", "IW"):
                    end = clocks[rank] + {"F": forward_s, "I": inputs_s, "W": weights_s}[letter][stage // stages][rank]
                    passes[rank].append((stage // stages, batch, letter, clocks[rank], end))
                    clocks[rank] = end
            actions.pop(0)
    return passes


def assert_same(timeline, passes):
    for ours, theirs, in_flight in zip(timeline.passes, passes, timeline.in_flight, strict=True):
        assert ours[["chunk", "micro_batch", "forward"]].tolist() == [(*each[:2], each[2] == "F") for each in theirs]
        assert np.allclose(ours[["start_s", "end_s"]].tolist(), [each[3:] for each in theirs], rtol=1e-9, atol=0)
        assert in_flight == max(accumulate({"F": 1, "I": 0, "W": -1}[each[2]] for each in theirs))


@pytest.mark.parametrize("schedule", KINDS)
@pytest.mark.parametrize("stages", [2, 3, 4, 5, 8])
def test_every_pass_runs_when_pytorchs_order_has_it(schedule, stages):
    random = np.random.default_rng(stages)
    for count in range(1 if schedule == "zbv" else 2 * stages, 3 * stages + 2):
        forward, half, delay_s = *random.uniform(0.5, 2, (2, 2, stages)), random.choice([0, 0.3])
        ours = lm.simulate_pipeline(forward, 2 * half, micro_batches=count, schedule=schedule, delay_s=delay_s)
        assert_same(ours, replayed(schedule, forward, half, half, count, delay_s))


@pytest.mark.parametrize("schedule", KINDS)
@pytest.mark.parametrize("batch", [8, 512])
def test_an_estimate_is_that_order_on_its_own_times(schedule, batch):
    run = ("llama-3.1-8b", "4xH200", lm.Layout(pp=4, schedule=schedule))
    job = {"seq_len": 4096, "global_batch": batch, "framework": "torchtitan", "overlap": False}
    timeline = lm.simulate_training(*run, **job)
    firsts = [[row[(row["chunk"] == chunk) & (row["micro_batch"] == 0)] for row in timeline.passes] for chunk in (0, 1)]
    times = np.array([[own["end_s"] - own["start_s"] for own in row] for row in firsts]).transpose(2, 0, 1)
    assert_same(timeline, replayed(schedule, *times, batch, 0))
    assert lm.estimate_training(*run, **job).step_s == pytest.approx(timeline.step_s, rel=1e-3)


@pytest.mark.parametrize(("recomputes", "passes"), [(False, 1), (True, 1 + 6)])
def test_the_weights_pass_recomputes_a_layer_for_each_of_its_weights(recomputes, passes):
    """That is why these schedules are refused with recomputation."""
    layer = torch.nn.Sequential(*(part for _ in range(6) for part in (torch.nn.Linear(8, 8, False), torch.nn.Tanh())))
    inputs = torch.ones(4, 8, requires_grad=True)
    output = checkpoint(layer, inputs, use_reentrant=False) if recomputes else layer(inputs)
    _, groups = _backward.stage_backward_input([output], [torch.ones(4, 8)], [inputs], layer.parameters())
    with torch.profiler.profile() as profile:
        _backward.stage_backward_weight(layer.parameters(), groups)
    assert sum(each.count for each in profile.key_averages() if each.key == "aten::mm") == 6 * passes
