"""`PackedBatchSampler`: what an epoch holds, and where it resumes."""

import itertools
import json
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import astuple

import loadmaster as lm

LENGTHS = np.random.default_rng(0).integers(1, 30, 90).tolist()
losses_allowed = pytest.mark.filterwarnings("ignore::loadmaster.LoadmasterWarning")


@pytest.fixture(autouse=True)
def one_process(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)


def make(epoch=None, **options):
    sampler = lm.PackedBatchSampler(**{"lengths": LENGTHS, "seq_len": 64, "num_replicas": 2, "rank": 1} | options)
    sampler.cut(range(sampler.packing.samples))
    if epoch is not None:
        sampler.set_epoch(epoch)
    return sampler


def take(sampler, batches):
    return list(itertools.islice(sampler, batches))


def resumed(sampler, **options):
    fresh = make(**options)
    fresh.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    return fresh


@losses_allowed
@pytest.mark.parametrize("drop_last", [False, True])
def test_any_epoch_is_valid_even_and_accounted_for(drop_last, draw, check):
    for _ in range(120):
        lengths, seq_len, rules = draw.packing(draw.choice([0, 1, 5, 30, 60]))
        ranks, rows, accumulated = draw.randint(1, 3), draw.randint(1, 3), draw.randint(1, 2)
        options = {
            "rows_per_batch": rows,
            "batches_per_step": accumulated,
            "drop_last": drop_last,
            "shuffle": draw.random() < 0.8,
            "window": draw.choice([1, 3, 64]),
            **draw.choice([{}, {"cost_model": lm.CostModel(quadratic=1)}, {"costs": draw.costs(len(lengths))}]),
        }
        epoch, common = draw.randrange(100), {"lengths": lengths, "seq_len": seq_len, **rules, **options}
        samplers = [make(epoch, num_replicas=ranks, rank=rank, **common) for rank in range(ranks)]
        by_rank, plan = [list(sampler) for sampler in samplers], samplers[0].plan
        seen, kept = check.epoch(by_rank, lengths, seq_len, rows, **rules), check.kept(lengths, seq_len, **rules)

        assert len(samplers[0]) == len(by_rank[0]) == plan.steps * accumulated
        assert set(seen) <= set(kept) if drop_last else set(seen) == set(kept)
        assert plan.dropped.tolist() == [index for index in range(len(plan.packing.bin_of)) if index not in seen]
        assert plan.repeated.tolist() == sorted(index for index in seen if seen[index] > 1)
        assert seen.total() - len(seen) == max(len(by_rank[0]) * ranks * rows - len(kept), 0)
        for at in range(len(by_rank[0])):
            first = at - at % accumulated
            step = [index for batches in by_rank for batch in batches[first : first + accumulated] for index in batch]
            assert astuple(samplers[-1].totals(at)) == (sum(kept[index] - 1 for index in step), len(step))


def test_steps_are_balanced_by_cost_and_the_plan_says_how_well():
    lengths = np.random.default_rng(0).lognormal(5, 1.2, 3000).astype(int).clip(1, 4096)
    sampler = make(lengths=lengths, seq_len=4096, num_replicas=8, rank="all", cost_model=lambda n: 4096 * n + n * n)
    loads = np.reshape([(4096 * lengths[batch] + lengths[batch] ** 2).sum() for batch in sampler], (-1, 8))
    plan = sampler.plan
    assert plan.loads.tolist() == loads.tolist()
    assert plan.imbalance == pytest.approx(loads.max(axis=1).sum() / loads.mean(axis=1).sum() - 1)
    assert plan.imbalance < 0.02 < 0.1 < plan.baseline_imbalance
    assert plan.efficiency == pytest.approx(lengths.sum() / (loads.size * 4096))


def test_a_given_cost_is_shared_among_the_pieces_of_its_sample():
    sampler = make(lengths=[25], seq_len=10, num_replicas=1, rank=0, oversize="split", costs=[50], shuffle=False)
    assert (list(sampler), sampler.plan.loads.tolist()) == ([[0], [1], [2]], [[20], [20], [10]])


@pytest.mark.parametrize(("oversize", "tokens"), [("truncate", 13), ("split", 28)])
@pytest.mark.filterwarnings("ignore::loadmaster.LoadmasterWarning")
def test_long_samples_are_cut_or_no_batch_is_given(oversize, tokens):
    sampler = lm.PackedBatchSampler([3, 25], 10, oversize=oversize)
    with pytest.raises(lm.InputError, match=r"sampler\.cut\(dataset\)"):
        iter(sampler)
    padded = sampler.cut([{"input_ids": [1] * 30, "attention_mask": [0] * (30 - n) + [1] * n} for n in (3, 25)])
    sizes = [sum(len(padded[index]["input_ids"]) for index in batch) for batch in sampler]
    assert (max(sizes), sum(sizes)) == (10, tokens)


def test_the_seed_and_the_epoch_choose_the_order():
    orders = [list(make(epoch, seed=seed)) for seed, epoch in [(0, 0), (0, 1), (1, 0), (-1, 0)]]
    assert all(a != b for a, b in itertools.combinations(orders, 2))
    sampler = make()
    assert list(sampler) == list(sampler) == orders[0]
    assert list(make(3, shuffle=False, seed=5)) == list(make(shuffle=False))


def test_drop_last_leaves_out_other_samples_each_epoch():
    first, second = (make(epoch, num_replicas=5, drop_last=True).plan.dropped.tolist() for epoch in range(2))
    assert first
    assert first != second


def test_all_ranks_come_in_turn_with_the_same_totals():
    options = {"num_replicas": 3, "batches_per_step": 2}
    ranks, together = [make(2, rank=rank, **options) for rank in range(3)], make(2, rank="all", **options)
    assert list(together) == [batch for batches in zip(*ranks, strict=True) for batch in batches]
    assert [together.totals(at) for at in range(len(together))] == [
        ranks[0].totals(at // 3) for at in range(3 * len(ranks[0]))
    ]


def test_totals_count_the_given_loss_tokens_and_follow_the_epoch():
    sampler = make(num_replicas=1, rank=0, loss_tokens=[n // 2 for n in LENGTHS])
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for at, batch in enumerate(sampler):
            assert astuple(sampler.totals(at)) == (sum(LENGTHS[index] // 2 for index in batch), len(batch))
    with pytest.raises(lm.InputError, match="batch must be at most"):
        sampler.totals(len(sampler))


@pytest.mark.parametrize("rank", [1, "all"])
def test_it_resumes_at_every_position_and_then_starts_afresh(rank):
    whole = list(make(4, rank=rank))
    for position in range(len(whole) + 1):
        sampler = make(4, rank=rank)
        take(sampler, position)
        sampler = resumed(sampler, rank=rank)
        assert (sampler.epoch, len(sampler)) == (4, len(whole))
        assert list(sampler) == whole[position:]
        assert list(sampler) == whole


def test_any_chain_of_resumes_gives_each_batch_once(draw):
    whole = list(make(4))
    for _ in range(30):
        sampler, seen = make(4), []
        for batches in (*draw.choices([0, 1, 5], k=3), None):
            sampler = resumed(sampler, epoch=draw.choice([None, 4]))
            if draw.random() < 0.5:
                sampler.set_epoch(4)
            seen += take(sampler, batches)
        assert seen == whole


@pytest.mark.parametrize("position", [3, len(make(num_replicas=2))])
def test_a_later_epoch_forgets_the_loaded_position(position):
    take(sampler := make(4), position)
    sampler = resumed(sampler)
    sampler.set_epoch(5)
    assert list(resumed(sampler)) == list(sampler) == list(make(5))


def test_a_finished_epoch_loaded_after_the_next_was_set_starts_the_next():
    list(sampler := make(4))
    assert list(resumed(sampler, epoch=5)) == list(make(5))


def test_a_pass_that_is_opened_and_not_drawn_from_keeps_the_position():
    take(sampler := make(4), 3)
    iter(sampler := resumed(sampler))
    assert list(resumed(sampler)) == list(sampler) == list(make(4))[3:]


def test_the_state_is_small_and_the_same_on_every_rank():
    samplers = [make(4, rank=rank, lengths=LENGTHS * 50) for rank in range(2)]
    for sampler in samplers:
        take(sampler, 3)
    assert samplers[0].state_dict() == samplers[1].state_dict()
    assert len(json.dumps(samplers[0].state_dict())) < 600


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": LENGTHS[::-1]}, "other lengths"),
        ({"costs": LENGTHS[::-1]}, "other costs"),
        ({"cost_model": lm.CostModel(quadratic=1)}, "other costs"),
        ({"budgets": {"a": 99}, "footprints": {"a": LENGTHS}}, "other budgets"),
        ({"rank": "all"}, "all_ranks=False, not True"),
        ({"num_replicas": 3}, "num_replicas=2, not 3"),
        ({"seq_len": 65}, "seq_len=64, not 65"),
        ({"seed": 1}, "seed=0, not 1"),
        ({"shuffle": False}, "shuffle=True, not False"),
        ({"drop_last": True}, "drop_last=False, not True"),
        ({"rows_per_batch": 2}, "rows_per_batch=1, not 2"),
        ({"batches_per_step": 2}, "batches_per_step=1, not 2"),
        ({"window": 1}, "window=64, not 1"),
        ({"multiple": 2}, "multiple=1, not 2"),
        ({"max_samples": 3}, "max_samples=None, not 3"),
        ({"oversize": "drop"}, "oversize='error', not 'drop'"),
    ],
)
def test_a_state_saved_with_other_settings_is_refused(options, message):
    with pytest.raises(lm.InputError, match=f"saved with {message}"):
        resumed(make(), **options)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: [state], "must be what state_dict gave"),
        (lambda state: {}, "format must be"),
        (lambda state: state | {"algorithm": 99}, "upgrade loadmaster"),
        (lambda state: state | {"position": 99}, "position must be at most"),
        (lambda state: state | {"epoch": -1}, "epoch must be at least 0"),
        (lambda state: state | {"postion": 1}, "did you mean 'position'"),
        (lambda state: {key: state[key] for key in state if key != "seed"}, "has no 'seed'"),
    ],
)
def test_a_broken_state_is_refused_and_changes_nothing(edit, message):
    sampler = make(4)
    with pytest.raises(lm.InputError, match=f"the sampler's state: .*{message}"):
        sampler.load_state_dict(edit(make(7).state_dict()))
    assert list(sampler) == list(make(4))


def test_it_survives_pickling_with_its_position_and_any_cost_model():
    sampler = make(4, cost_model=lambda n: n * n)
    whole = list(sampler)
    next(iter(sampler))
    assert pickle.loads(pickle.dumps(sampler)).state_dict() == sampler.state_dict()
    sampler.load_state_dict(sampler.state_dict())
    assert list(pickle.loads(pickle.dumps(sampler))) == whole[1:]


def test_later_changes_to_the_callers_arrays_do_not_reach_it():
    lengths, costs, loss_tokens = np.array(LENGTHS, np.int32), np.array(LENGTHS, float), np.ones(90, np.int32)
    sampler = make(lengths=lengths, costs=costs, loss_tokens=loss_tokens)
    lengths[:] = costs[:] = loss_tokens[:] = 0
    assert list(sampler) == list(make())
    assert sampler.totals(0).loss_tokens == sampler.totals(0).samples


@losses_allowed
def test_any_packing_of_the_same_samples_is_taken(draw):
    for _ in range(100):
        lengths, seq_len, rules = draw.packing(draw.randint(0, 30))
        rules["budgets"] = {name: cap / 10 for name, cap in rules["budgets"].items()}
        rules["footprints"] = {name: np.divide(used, 10) for name, used in rules["footprints"].items()}
        options = {"lengths": lengths, "seq_len": seq_len, **rules}
        assert list(make(packing=lm.pack(lengths, seq_len, **rules), **options)) == list(make(**options))


def test_the_order_in_which_budgets_are_written_does_not_matter():
    footprints = {"a": LENGTHS, "b": LENGTHS[::-1]}
    one, other = ({"budgets": dict.fromkeys(names, 50), "footprints": footprints} for names in ("ab", "ba"))
    assert list(resumed(make(**one), packing=lm.pack(LENGTHS, 64, **one), **other)) == list(make(**one))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"oversize": "drop", "lengths": [64, 64, 70]}, "oversize='drop' lost 70 of 198 tokens"),
        ({"oversize": "truncate", "lengths": [64, 70]}, "oversize='truncate' lost 6 of 134 tokens"),
        ({"lengths": [5]}, "each epoch has 1 repeat:"),
        ({"lengths": [5], "drop_last": True}, "the sampler yields nothing"),
    ],
)
def test_a_loss_is_warned_of_at_the_callers_line(options, message):
    with pytest.warns(lm.LoadmasterWarning, match=message) as caught:
        make(**options)
    assert [warning.filename for warning in caught] == [__file__]


def test_its_place_comes_from_torch_distributed_and_is_never_guessed(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(lm.InputError, match="WORLD_SIZE is set"):
        lm.PackedBatchSampler(LENGTHS, 64)
    group = SimpleNamespace(
        is_available=lambda: True, is_initialized=lambda: True, get_world_size=lambda: 4, get_rank=lambda: 3
    )
    monkeypatch.setitem(sys.modules, "torch.distributed", group)
    sampler = lm.PackedBatchSampler(LENGTHS, 64)
    assert (sampler.num_replicas, sampler.rank) == (4, 3)
    assert (make().num_replicas, make().rank) == (2, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": None}, "rank is needed with 2 replicas"),
        ({"rank": 2}, "rank must be at most 1"),
        ({"num_replicas": 0}, "num_replicas must be at least 1"),
        ({"rows_per_batch": 0}, "rows_per_batch must be at least 1"),
        ({"rows_per_batch": 2**20, "batches_per_step": 2**20}, "a step may have at most"),
        ({"window": 0}, "window must be at least 1"),
        ({"seed": 0.5}, "seed must be a whole number"),
        ({"epoch": -1}, "epoch must be at least 0"),
        ({"seq_len": 20}, "longer than a row of 20"),
        ({"loss_tokens": [1]}, "each of the 90 samples"),
        ({"loss_tokens": [30] * 90}, r"loss_tokens\[0\] is 30, but the sample has 25"),
        ({"loss_tokens": [1] * 90, "seq_len": 20, "oversize": "split"}, "cut the dataset first"),
        ({"packing": [[0]]}, "packing must be what pack gave"),
        ({"packing": lm.pack(LENGTHS, 65)}, "made with capacity=65, but here it is 64"),
        ({"packing": lm.pack(LENGTHS[1:], 64)}, "made for other lengths"),
        ({"packing": lm.pack(LENGTHS[::-1], 64)}, "in another order"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(lm.InputError, match=message):
        make(**options)
