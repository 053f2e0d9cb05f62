"""Epochs of so many samples that the sampler plans them shard by shard."""

import itertools
import pickle

import numpy as np
import pytest

import loadmaster as lm

LENGTHS = np.random.default_rng(0).lognormal(4.5, 0.8, 400_000).astype(np.int32).clip(1, 1024)


def make(lengths=LENGTHS, seq_len=4096, **options):
    return lm.PackedBatchSampler(lengths, seq_len, **{"num_replicas": 4, "rank": "all"} | options)


def companions(sampler):
    """The batch of each sample."""
    batch_of = np.empty(len(LENGTHS), int)
    batch_of[sampler.plan.order] = np.arange(len(sampler)).repeat(np.diff(sampler.plan.offsets))
    return batch_of


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": False},
        {"drop_last": True, "batches_per_step": 5},
        {"rows_per_batch": 3, "multiple": 16, "max_samples": 40},
        {"cost_model": lm.CostModel(quadratic=0.01)},
        {"budgets": {"images": 30}, "footprints": {"images": LENGTHS % 2}},
    ],
)
def test_an_epoch_is_valid_balanced_and_has_the_steps_of_its_packing(options):
    sampler = make(**options)
    assert sampler.state_dict()["algorithm"] == 2
    batches, rows, accumulated = list(sampler), options.get("rows_per_batch", 1), options.get("batches_per_step", 1)
    steps = sampler.packing.num_bins / (4 * rows * accumulated)
    assert len(batches) == len(sampler) == 4 * accumulated * (np.floor if "drop_last" in options else np.ceil)(steps)
    assert batches == list(sampler.plan.batches)

    order, starts = np.concatenate(batches), np.cumsum([0, *map(len, batches)])[:-1]
    assert np.array_equal(np.sort([*order, *sampler.plan.dropped]), np.arange(len(LENGTHS)))
    assert (len(sampler.plan.dropped) > 0) == ("drop_last" in options)
    sizes = -(-LENGTHS // (multiple := options.get("multiple", 1))) * multiple
    assert np.add.reduceat(sizes[order], starts).max() <= 4096 * rows
    assert max(map(len, batches)) <= rows * options.get("max_samples", 4096)
    assert "budgets" not in options or np.add.reduceat(LENGTHS[order] % 2, starts).max() <= 30
    loads = np.add.reduceat(options.get("cost_model", np.array)(sizes)[order], starts).reshape(-1, 4)
    assert np.allclose(sampler.plan.loads, loads)
    labels = np.add.reduceat(LENGTHS[order] - 1, starts[:: 4 * accumulated])
    assert [sampler.totals(at).loss_tokens for at in range(0, len(batches), 4 * accumulated)] == labels.tolist()
    sampler.load_state_dict(sampler.state_dict() | {"algorithm": 1})
    assert loads.max(axis=1).mean() / loads.mean() - 1 < sampler.plan.imbalance + 0.002


def test_a_rank_resumes_in_any_shard_and_survives_pickling():
    whole = list(make())[2::4]
    for position in (1, len(whole) // 3, len(whole) // 3 + 1, len(whole) - 1):
        sampler = make(rank=2)
        assert list(itertools.islice(sampler, position)) == whole[:position]
        resumed = pickle.loads(pickle.dumps(sampler))
        resumed.load_state_dict(sampler.state_dict())
        assert list(resumed) == whole[position:]


def test_the_first_batches_come_from_all_over_the_data_and_each_epoch_has_new_rows():
    sampler = make(lengths=np.sort(LENGTHS))
    tenths = np.bincount(np.concatenate(list(itertools.islice(sampler, 1000))) // 40_000)
    assert tenths.max() < 2 * tenths.min()
    before = companions(sampler)
    sampler.set_epoch(1)
    by_batch = np.argsort(before)
    were_together, are_together = (np.diff(batch_of[by_batch]) == 0 for batch_of in (before, companions(sampler)))
    assert are_together[were_together].mean() < 0.05


def test_an_unshuffled_epoch_follows_the_data():
    firsts = [min(batch) for batch in make(shuffle=False, num_replicas=1)]
    assert firsts == sorted(firsts)


def test_no_sample_is_repeated_while_any_row_can_be_split():
    sampler = make(lengths=[64] * 400_000 + [1] * 8, seq_len=64, num_replicas=8)
    assert np.array_equal(np.sort(sampler.plan.order), np.arange(400_008))


def test_a_run_keeps_the_algorithm_that_it_began_with():
    sampler = make()
    fresh, first = sampler.state_dict(), next(iter(sampler))
    sampler.load_state_dict(fresh | {"algorithm": 1})
    assert sampler.state_dict()["algorithm"] == 1
    assert next(iter(sampler)) != first
    sampler.load_state_dict(fresh)
    assert next(iter(sampler)) == first
