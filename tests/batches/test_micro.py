"""One rank's samples into micro-batches."""

import math

import pytest

import loadmaster as lm


def test_any_samples_give_valid_micro_batches_of_the_promised_count(draw, check):
    for _ in range(150):
        lengths = draw.lengths(draw.randint(12, 60), 50)
        costs, counted = (
            draw.costs(len(lengths)),
            {"min_count": draw.randint(0, 8), "count_multiple": draw.randint(1, 4)},
        )
        plan = lm.micro_batches(lengths, 100, costs=costs, **counted)
        check.rows(plan.indices, lengths, 100)
        check.regrouping(plan, costs)
        assert plan.tokens.tolist() == [sum(lengths[index] for index in batch) for batch in plan.indices]
        fewest = max(lm.count_micro_batches(lengths, 100), counted["min_count"])
        assert plan.count == lm.count_micro_batches(lengths, 100, **counted)
        assert plan.count == math.ceil(fewest / counted["count_multiple"]) * counted["count_multiple"]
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
    assert sorted(lm.micro_batches([20, 3, 3, 2, 2, 2], 20, min_count=3).tokens) == [6, 6, 20]


def test_a_cost_model_is_balanced_in_place_of_tokens():
    lengths = [4, 2, 2, 1, 1, 1, 1]
    assert lm.micro_batches(lengths, 8).tokens.tolist() == [6, 6]
    assert lm.micro_batches(lengths, 8, cost_model=lambda n: n * n).loads.tolist() == [12, 16]


def test_no_samples_give_none():
    plan = lm.micro_batches([], 8, count_multiple=4)
    assert (plan.count, plan.indices, plan.makespan, lm.count_micro_batches([], 8)) == (0, [], 0, 0)


@pytest.mark.parametrize(
    ("lengths", "counted", "tokens", "message"),
    [
        ([3, 5], {"count_multiple": 4}, [0, 3, 5, 0], "2 samples for 4 micro-batches, which leaves 2 empty"),
        ([3], {"min_count": 2}, [0, 3], "1 sample for 2 micro-batches, which leaves 1 empty"),
        ([], {"min_count": 1}, [0], "0 samples for 1 micro-batch, which leaves 1 empty"),
    ],
)
def test_a_count_above_the_samples_gives_empty_ones_and_a_warning(lengths, counted, tokens, message, check):
    with pytest.warns(lm.LoadmasterWarning, match=message) as caught:
        plan = lm.micro_batches(lengths, 8, **counted)
    assert [warning.filename for warning in caught] == [__file__]
    assert (plan.tokens.tolist(), plan.count) == (tokens, lm.count_micro_batches(lengths, 8, **counted))
    check.regrouping(plan, lengths)
    assert plan.optimal
    assert lm.load_plan(plan.to_dict()) == plan


def test_the_gap_is_that_of_the_heaviest():
    plan = lm.micro_batches([4, 4, 3, 5], 8)
    assert (plan.gap, plan.optimal) == (0, True)
    loose = lm.load_plan(plan.to_dict() | {"lower_bound": 4})
    assert (loose.gap, loose.optimal) == (1, False)


@pytest.mark.parametrize("function", [lm.micro_batches, lm.count_micro_batches])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 4}, r"lengths\[1\] is 5, longer than max_tokens 4"),
        ({"max_tokens": 0}, "max_tokens must be at least 1"),
        ({"min_count": -1}, "min_count must be at least 0"),
        ({"min_count": 2**40}, "min_count must be at most"),
        ({"count_multiple": 0}, "count_multiple must be at least 1"),
    ],
)
def test_bad_arguments(function, options, message):
    with pytest.raises(lm.InputError, match=message):
        function([3, 5], **{"max_tokens": 8} | options)
