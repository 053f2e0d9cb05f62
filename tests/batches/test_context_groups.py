"""Context-parallel groups, against brute force and an independent validator."""

import itertools
import math

import numpy as np
import pytest

import loadmaster as lm

MODEL = lm.CostModel(linear=24_576, quadratic=1)


def time_of(samples, size, lengths, costs, traffic):
    return sum(costs[sample] + traffic * lengths[sample] * (size - 1) for sample in samples) / size


def validate(plan, lengths, costs, ranks, seq_len, traffic, sizes=None):
    step, seen = 0, []
    for batch in plan.indices:
        first, times = 0, []
        for samples, members in itertools.groupby(batch):
            size = len(list(members))
            assert size in (sizes or [2**power for power in range(12)])
            assert first % size == 0
            assert 0 < sum(lengths[sample] for sample in samples) <= size * seq_len
            first, seen = first + size, seen + samples
            times.append(time_of(samples, size, lengths, costs, traffic))
        assert first == ranks
        step += max(times)
    assert sorted(seen) == list(range(len(lengths)))
    assert (plan.count, plan.makespan) == (len(plan.indices), pytest.approx(step))
    least = [2 ** math.ceil(math.log2(max(length / seq_len, 1))) for length in lengths]
    floor = sum(size * time_of([at], size, lengths, costs, traffic) for at, size in enumerate(least)) / ranks
    assert (0 if sizes else floor * (1 - 1e-9)) <= plan.lower_bound <= plan.makespan


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_every_plan_is_valid(first_seed):
    for seed in range(first_seed, first_seed + 50):
        draw = np.random.default_rng(seed)
        ranks, multiple = int(draw.choice([1, 2, 6, 8, 24, 32])), int(draw.choice([1, 1, 3]))
        sizes = [2, 4, 8, 24] if ranks == 24 and seed % 2 else None
        longest = 100 * 2 ** int(math.log2(ranks) - (ranks in (6, 24)))
        lengths = draw.lognormal(4, draw.choice([0.2, 1.5]), draw.integers(6, 150)).clip(1, longest).astype(int)
        costs = lengths * (100.0 + lengths) if seed % 4 else draw.choice([0.0, 1, 5e4], len(lengths))
        traffic = draw.choice([0, 4, 500])
        plan = lm.context_groups(
            lengths, ranks, 100, costs=costs, traffic=traffic, count_multiple=multiple, group_sizes=sizes
        )
        validate(plan, lengths, costs, ranks, 100, traffic, sizes)
        assert plan.count % multiple == 0


def partitions(items):
    if not items:
        yield []
        return
    for rest in partitions(items[1:]):
        yield [items[:1], *rest]
        yield from ([*rest[:at], items[:1] + rest[at], *rest[at + 1 :]] for at in range(len(rest)))


def brute_force(lengths, costs, ranks, seq_len, traffic, counts):
    def least_time(batch):
        return min(
            (
                max(time_of(*group, lengths, costs, traffic) for group in zip(groups, sizes, strict=True))
                for groups in partitions(batch)
                for sizes in itertools.product((1, 2, 4), repeat=len(groups))
                if sum(sizes) == ranks
                and all(lengths[group].sum() <= size * seq_len for group, size in zip(groups, sizes, strict=True))
            ),
            default=math.inf,
        )

    steps = (batches for batches in partitions(list(range(len(lengths)))) if len(batches) in counts)
    return min((sum(map(least_time, batches)) for batches in steps), default=math.inf)


@pytest.mark.parametrize(("ranks", "multiple"), [(2, 1), (3, 1), (4, 1), (4, 2), (6, 1)])
def test_a_small_step_equals_brute_force(ranks, multiple):
    for seed in range(12):
        lengths = np.random.default_rng(seed).integers(1, 21 if ranks < 4 else 35, 3 + seed % 3)
        costs, traffic = lengths * (20.0 + lengths), [0, 3, 60][seed // 4]
        best = brute_force(lengths, costs, ranks, 10, traffic, range(multiple, 4, multiple))
        options = {"costs": costs, "traffic": traffic, "max_count": 3, "count_multiple": multiple}
        if best == math.inf:
            with pytest.raises(lm.LoadmasterError, match="max_count"):
                lm.context_groups(lengths, ranks, 10, **options)
        else:
            plan = lm.context_groups(lengths, ranks, 10, **options)
            assert (plan.makespan, plan.gap) == (pytest.approx(best), 0)


@pytest.fixture(scope="module")
def lengths():
    return np.random.default_rng(0).lognormal(8.8, 1.1, 512).clip(500, 131_072).astype(int)


def test_a_step_of_long_samples_is_near_its_bound_and_prints_briefly(lengths):
    plan = lm.context_groups(lengths, 64, 16_384, cost_model=MODEL)
    validate(plan, lengths, MODEL(lengths), 64, 16_384, traffic=1024)
    assert plan.gap < 0.04 < 0.07 < plan.baseline_makespan / plan.lower_bound - 1
    assert plan.count <= math.ceil(lengths.sum() / 64 / 16_384) + 1
    assert (
        plan == lm.context_groups(lengths, 64, 16_384, cost_model=MODEL, traffic=1024) == lm.load_plan(plan.to_dict())
    )
    assert lm.context_groups(lengths, 64, 16_384, cost_model=MODEL, traffic=0).gap < 1e-9
    lines = str(lm.context_groups(lengths, 8, 16_384, cost_model=MODEL)).splitlines()
    assert len(lines) <= 25
    assert max(map(len, lines)) <= 80


def test_few_samples_on_many_ranks_get_groups_of_their_own(lengths):
    plan = lm.context_groups(lengths[:40], 4096, 16_384, cost_model=MODEL)
    validate(plan, lengths[:40], MODEL(lengths[:40]), 4096, 16_384, traffic=1024)
    assert plan.gap < 0.15


def test_the_default_count_grows_where_samples_cannot_share():
    assert lm.context_groups([11] * 20, 2, 10).count == 20
    with pytest.raises(lm.InfeasibleError, match="raise max_count"):
        lm.context_groups([11] * 20, 2, 10, max_count=19)


def test_no_rank_is_empty_with_fewer_samples_than_ranks():
    assert lm.context_groups([5], 4, 10).indices == [[[0], [0], [0], [0]]]
    assert lm.context_groups([5, 9], 3, 10).indices == [[[1], [1], [0]]]
    with pytest.raises(lm.InfeasibleError, match="with one on every rank"):
        lm.context_groups([5], 3, 10)


def test_a_sweep_has_the_figures_of_single_plans(lengths):
    fixed = {"lengths": lengths, "seq_len": 16_384, "cost_model": "llama-3.1-8b"}
    table = lm.sweep({"planner": "context_groups", "fixed": fixed, "grid": {"ranks": [16, 64]}})
    plans = [lm.context_groups(ranks=ranks, **fixed) for ranks in (16, 64)]
    assert [(row["makespan"], row["micro_batches"]) for row in table] == [(p.makespan, p.count) for p in plans]
    assert "micro-batches" in lm.report(table)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lengths": [5, 41]}, r"lengths\[1\] is 41, longer than the largest group holds, 4 ranks of 10"),
        ({"lengths": []}, "lengths must have 1 to 65,536 samples"),
        ({"lengths": range(1, 2**17)}, "at most 65,536 entries"),
        ({"lengths": [40] * 4, "max_count": 2}, "max_count is 2, but the tokens and count_multiple need 3"),
        ({"group_sizes": [2, 3]}, r"group_sizes \[2, 3\] cannot fill 6 ranks"),
        ({"count_multiple": 2**20}, "more than 1,048,576 in all"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(lm.InputError, match=message):
        lm.context_groups(**{"lengths": [5, 9], "ranks": 6, "seq_len": 10} | change)
