"""One rank's samples into micro-batches."""

import math

import pytest

import loadmaster as lm


def test_any_samples_give_valid_micro_batches_of_the_promised_count(draw, check):
    for _ in range(150):
        lengths = draw.lengths(draw.randint(12, 60), 50)
        costs, counted = draw.costs(len(lengths)), {"least": draw.randint(0, 8), "multiple": draw.randint(1, 4)}
        plan = lm.micro_batches(lengths, 100, costs=costs, **counted)
        check.rows(plan.indices, lengths, 100)
        check.regrouping(plan, costs)
        assert plan.tokens.tolist() == [sum(lengths[index] for index in batch) for batch in plan.indices]
        fewest = max(lm.count_micro_batches(lengths, 100), counted["least"])
        assert plan.count == lm.count_micro_batches(lengths, 100, **counted)
        assert plan.count == math.ceil(fewest / counted["multiple"]) * counted["multiple"]
        assert plan.makespan <= plan.baseline_makespan * (1 + 1e-12)


def test_a_few_samples_get_the_fewest_and_the_best_balanced(draw, check, textbook):
    for _ in range(100):
        lengths = draw.lengths(draw.randint(1, 7), 20)
        costs = draw.costs(len(lengths))
        every = textbook.partitions(range(len(lengths)), check.fits(lengths, 20))
        fewest, best = min((len(rows), max(check.loads(rows, lengths, costs, 20))) for rows in every)
        plan = lm.micro_batches(lengths, 20, costs=costs)
        assert plan.count == fewest
        assert plan.lower_bound <= best * (1 + 1e-12)
        assert plan.makespan == pytest.approx(best, rel=1e-4)


def test_the_lightest_come_first_and_last():
    assert lm.micro_batches([8, 6, 10, 7, 9], 10).tokens.tolist() == [6, 8, 10, 9, 7]


def test_the_others_are_evened_out_beside_one_that_is_heavier():
    assert sorted(lm.micro_batches([20, 3, 3, 2, 2, 2], 20, least=3).tokens) == [6, 6, 20]


def test_a_cost_model_is_balanced_in_place_of_tokens():
    lengths = [4, 2, 2, 1, 1, 1, 1]
    assert lm.micro_batches(lengths, 8).tokens.tolist() == [6, 6]
    assert lm.micro_batches(lengths, 8, cost_model=lambda n: n * n).loads.tolist() == [12, 16]


def test_no_samples_give_none():
    plan = lm.micro_batches([], 8, multiple=4)
    assert (plan.count, plan.indices, plan.makespan, lm.count_micro_batches([], 8)) == (0, [], 0, 0)


def test_a_count_above_the_samples_is_infeasible():
    with pytest.raises(lm.InfeasibleError, match="2 samples cannot fill 4"):
        lm.micro_batches([1, 1], 8, multiple=4)


@pytest.mark.parametrize("function", [lm.micro_batches, lm.count_micro_batches])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 4}, r"lengths\[1\] is 5, longer than max_tokens 4"),
        ({"max_tokens": 0}, "max_tokens must be at least 1"),
        ({"least": -1}, "least must be at least 0"),
        ({"least": 2**40}, "least must be at most"),
        ({"multiple": 0}, "multiple must be at least 1"),
    ],
)
def test_bad_arguments(function, options, message):
    with pytest.raises(lm.InputError, match=message):
        function([3, 5], **{"max_tokens": 8} | options)
