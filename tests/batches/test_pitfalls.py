"""Twelve ways in which packers and samplers are known to spoil a training run."""

import itertools
import math

import numpy as np
import pytest

import loadmaster as lm
from loadmaster import _core

LENGTHS = np.random.default_rng(0).integers(1, 60, 300).tolist()


def sampler_of(lengths=LENGTHS, ranks=4, rank=0, **options):
    return lm.PackedBatchSampler(lengths, 64, num_replicas=ranks, rank=rank, **options)


def test_ranks_take_equal_steps_by_splitting_rows_before_repeating_samples():
    assert sorted(len(batch) for rank in range(4) for batch in sampler_of([1] * 4, rank=rank)) == [1] * 4
    with pytest.warns(lm.LoadmasterWarning, match="1 repeat:"):
        sampler = sampler_of([1] * 3, rank="all")
    assert sorted(sampler) == sorted([[0], [1], [2], sampler.plan.repeated.tolist()])

    shards = [LENGTHS[:40], [1] * 40]
    agreed = max(lm.count_micro_batches(shard, 64) for shard in shards)
    assert [lm.micro_batches(shard, 64, min_count=agreed).count for shard in shards] == [agreed] * 2


def test_len_is_exact_before_iterating_and_in_every_epoch():
    sampler = sampler_of(rows_per_batch=2)
    promised = len(sampler)
    for epoch in range(10):
        sampler.set_epoch(epoch)
        assert sum(1 for _ in sampler) == len(sampler) == promised


def test_resuming_gives_exactly_the_batches_that_were_left():
    sampler = sampler_of()
    sampler.set_epoch(3)
    state, whole, seen = sampler.state_dict(), list(sampler), []
    for batches in (5, 7, None, None):
        sampler = sampler_of()
        sampler.load_state_dict(state)
        sampler.set_epoch(3)
        seen += itertools.islice(sampler, batches)
        state = sampler.state_dict()
    assert seen == whole
    with pytest.raises(lm.InputError, match="other lengths"):
        sampler_of([*LENGTHS, 1]).load_state_dict(state)


def test_a_loader_that_shards_the_all_ranks_order_loses_nothing():
    together = list(sampler_of(rank="all"))
    assert [together[rank::4] for rank in range(4)] == [list(sampler_of(rank=rank)) for rank in range(4)]
    assert sorted(itertools.chain(*together)) == list(range(len(LENGTHS)))


def test_balancing_never_bends_the_token_cap():
    assert lm.micro_batches([7] * 8, 8).tokens.tolist() == [7] * 8
    with pytest.raises(lm.InfeasibleError, match="take 8 bins"):
        lm.BatchPlanner(7, 8).plan([7] * 8, rounds=1)


@pytest.mark.parametrize("capacity", [3, 65, 257, 65537])
def test_long_samples_are_an_error_unless_a_policy_counts_their_loss(capacity, check):
    lengths = [1, capacity, capacity + 1, 3 * capacity + 2]
    with pytest.raises(lm.InputError, match=r"lengths\[2\] .* \(as are 1 more"):
        lm.pack(lengths, capacity)
    for oversize, lost in {"alone": 0, "drop": 4 * capacity + 3, "truncate": 2 * capacity + 3, "split": 0}.items():
        packing = lm.pack(lengths, capacity, oversize=oversize)
        check.packing(packing, lengths, capacity, oversize=oversize)
        assert (packing.oversized, packing.tokens_lost) == (2, lost)


def test_each_sample_is_rounded_for_context_parallelism_and_both_offsets_are_kept():
    collator = lm.PackedCollator(form="megatron", multiple=8, return_tensors="np")
    for batch in sampler_of(multiple=8):
        params = collator([{"input_ids": [1] * LENGTHS[index]} for index in batch])["packed_seq_params"]
        assert np.diff(params["cu_seqlens_q"]).tolist() == [LENGTHS[index] for index in batch]
        assert np.diff(params["cu_seqlens_q_padded"]).tolist() == [8 * math.ceil(LENGTHS[index] / 8) for index in batch]
        assert params["cu_seqlens_q_padded"][-1] <= 64


def test_long_samples_do_not_come_first_and_companions_change_each_epoch():
    sampler, pairs = sampler_of(rank="all"), []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        longest = [max(LENGTHS[index] for index in batch) for batch in sampler]
        assert abs(np.corrcoef(longest, range(len(longest)))[0, 1]) < 0.4
        pairs.append({pair for batch in sampler for pair in itertools.combinations(sorted(batch), 2)})
    assert len(pairs[0] & pairs[1]) < 0.3 * len(pairs[0])


def test_a_steps_totals_are_those_of_all_its_batches_on_all_ranks():
    sampler, collator = sampler_of(rank="all", batches_per_step=2), lm.PackedCollator(return_tensors="np")
    batches = [collator([{"input_ids": [1] * LENGTHS[index]} for index in batch]) for batch in sampler]
    for first in range(0, len(batches), 8):
        step = batches[first : first + 8]
        labels, segments = sum((b["labels"] != -100).sum() for b in step), sum(b["seq_idx"].max() + 1 for b in step)
        (totals,) = {sampler.totals(at) for at in range(first, first + 8)}
        assert (totals.loss_tokens, totals.samples) == (labels, segments)


def test_no_rank_waits_for_another_to_pack(monkeypatch, tmp_path, check):
    lm.pack(LENGTHS, 64, effort="thorough").save(tmp_path / "packing.json")
    monkeypatch.delattr(_core, "pack")
    samplers = [sampler_of(rank=rank, packing=lm.load_plan(tmp_path / "packing.json")) for rank in range(4)]
    assert all(sampler.packing.effort == "thorough" and sampler.plan == samplers[0].plan for sampler in samplers)
    assert check.epoch([list(sampler) for sampler in samplers], LENGTHS, 64) == dict.fromkeys(range(len(LENGTHS)), 1)


def test_equal_counts_stay_near_the_bound_on_long_tails():
    lengths = np.random.default_rng(0).lognormal(7, 1, 2048).clip(1, 16384).round()
    costs = 24576 * lengths + lengths**2
    plan = lm.balance(costs, 32, equal_counts=True)
    assert {len(group) for group in plan.indices} == {64}
    assert max(costs[group].sum() for group in plan.indices) < 1.0001 * costs.sum() / 32


@pytest.mark.parametrize(
    "regroup",
    [
        pytest.param(lambda lengths: lm.pack(lengths, 2**31 - 1).bins, id="pack"),
        pytest.param(lambda lengths: lm.BatchPlanner(1, 2**31 - 1).plan(lengths).bins, id="planner"),
        pytest.param(lambda lengths: lm.micro_batches(lengths, 2**31 - 1).indices, id="micro_batches"),
        pytest.param(lambda lengths: lm.PackedBatchSampler(lengths, 2**31 - 1, num_replicas=1), id="sampler"),
    ],
)
def test_awkward_lengths_are_read_or_named(regroup):
    for lengths in ([50, 70], np.array([50, 0, 70], np.uint8)[::2], np.array([50.0, 70.0])):
        assert [sorted(group) for group in regroup(lengths)] == [[0, 1]]
    assert sorted(regroup(np.full(3, 2**31 - 1, np.int32))) == [[0], [1], [2]]
    assert list(regroup([])) == []
    for wrong in (-1, 0, math.nan, math.inf, 2.5, 2**31, 2**63, 10**400, None, "5"):
        with pytest.raises(lm.InputError, match=r"lengths\[1\]"):
            regroup([5, wrong])
    with pytest.raises(lm.InputError, match="one dimension"):
        regroup([[5, 5]])
