"""Packing, against the validator, best-fit decreasing and brute force."""

import math

import numpy as np
import pytest

import loadmaster as lm

EFFORTS = pytest.mark.parametrize("effort", ["default", "thorough"])
# Best-fit decreasing starts with 5 + 4 and needs a third row.
TRAP = [5, 4, 3, 3, 3, 2]


def test_a_known_answer():
    packing = lm.pack([2, 7, 5, 3, 4], 10)
    assert packing.bins == [[1, 3], [2, 4], [0]]
    assert (packing.num_bins, packing.lower_bound, packing.optimal, packing.gap) == (3, 3, True, 0)
    assert (packing.efficiency, packing.bin_tokens.tolist()) == (0.7, [10, 9, 2])
    assert repr(packing) == "<Packing 5 samples in 3 rows of 10, optimal>"


def test_any_rules_give_valid_rows_and_no_more_than_best_fit_decreasing(draw, check, textbook):
    for _ in range(250):
        lengths, capacity, rules = draw.packing(draw.randint(0, 40))
        packing = lm.pack(lengths, capacity, **rules)
        check.packing(packing, lengths, capacity, **rules)
        multiple, kept = rules["multiple"], check.kept(lengths, capacity, **rules)
        sizes = {index: min(math.ceil(n / multiple), capacity // multiple) for index, n in kept.items()}
        assert packing.num_bins <= textbook.best_fit_decreasing(sizes, check.fits(lengths, capacity, **rules))


def test_thorough_rows_are_valid_and_never_more(draw, check):
    for _ in range(60):
        lengths, capacity, rules = draw.packing(draw.randint(0, 40))
        quick, thorough = (lm.pack(lengths, capacity, effort=effort, **rules) for effort in ("default", "thorough"))
        check.packing(thorough, lengths, capacity, **rules)
        assert quick.lower_bound <= thorough.lower_bound <= thorough.num_bins <= quick.num_bins


@EFFORTS
def test_the_bound_is_never_above_the_optimum(effort, draw, check, textbook):
    for _ in range(150):
        lengths, capacity, rules = draw.packing(draw.randint(1, 7))
        every = textbook.partitions(check.kept(lengths, capacity, **rules), check.fits(lengths, capacity, **rules))
        packing = lm.pack(lengths, capacity, effort=effort, **rules)
        assert packing.lower_bound <= min(map(len, every)) <= packing.num_bins


def test_thorough_finds_rows_that_were_cut_from_full_ones(draw):
    for rows in (2, 5, 10, 20):
        pairs = [(draw.randint(26, 37), draw.randint(26, 37)) for _ in range(rows)]
        lengths = [n for a, b in pairs for n in (a, b, 100 - a - b)]
        packing = lm.pack(lengths, 100, effort="thorough")
        assert (packing.num_bins, packing.optimal, packing.efficiency) == (rows, True, 1)


def test_thorough_escapes_the_trap_of_best_fit():
    assert lm.pack(TRAP, 10, effort="thorough").bin_tokens.tolist() == [10, 10]


@pytest.mark.parametrize(
    ("lengths", "rules", "bound"),
    [
        ([6] * 10, {}, 10),
        ([4] * 10, {}, 5),
        ([1] * 10, {"max_samples": 3}, 4),
        ([1] * 10, {"multiple": 4}, 5),
        ([1] * 10, {"budgets": {"patches": 4}, "footprints": {"patches": [2] * 10}}, 5),
    ],
)
def test_the_bound_sees_more_than_the_sum_of_tokens(lengths, rules, bound):
    assert lm.pack(lengths, 10, **rules).lower_bound == bound


@pytest.mark.parametrize("capacity", [64, 70_000, 2**31 - 1])
def test_many_samples_are_packed_validly_at_any_capacity(capacity, check):
    lengths = np.random.default_rng(0).integers(1, capacity, 5000, endpoint=True)
    check.packing(lm.pack(lengths, capacity), lengths.tolist(), capacity)


@pytest.mark.parametrize(
    ("oversize", "bins", "lost", "words"),
    [
        ("alone", [[1], [0, 2]], 0, "1 too long and left alone in a row: 0 tokens lost"),
        ("drop", [[0, 2]], 23, "1 too long and dropped: 23 tokens lost"),
        ("truncate", [[1], [0, 2]], 13, "1 too long and truncated: 13 tokens lost"),
        ("split", [[1], [3], [0, 2, 4]], 0, "1 too long and split: 0 tokens lost"),
    ],
)
def test_each_oversize_policy(oversize, bins, lost, words):
    packing = lm.pack([4, 23, 3], 10, oversize=oversize)
    assert (sorted(packing.bins), packing.oversized, packing.tokens_lost) == (sorted(bins), 1, lost)
    assert packing.pieces.tolist() == ([[1, 10, 20], [1, 20, 23]] if oversize == "split" else [])
    assert words in str(packing)


def test_dropping_every_sample_leaves_no_rows():
    packing = lm.pack([11, 12], 10, oversize="drop")
    assert (packing.bins, packing.bin_of.tolist(), packing.gap) == ([], [-1, -1], 0)
    assert "23 tokens lost" in str(packing)


def test_a_footprint_with_no_budget_is_ignored():
    assert lm.pack([1, 1], 10, budgets={"a": 2}, footprints={"a": [1, 1], "b": "unread"}).bins == [[0, 1]]


@pytest.mark.parametrize(("seconds", "cap"), [([0.1, 0.2, 0.3], 0.6), ([0.1] * 3, 0.3), ([1.1, 2.2], 3.3)])
def test_decimal_footprints_may_fill_their_budget_exactly(seconds, cap):
    assert lm.pack([1] * len(seconds), 10, budgets={"s": cap}, footprints={"s": seconds}).num_bins == 1
    assert lm.pack([1] * len(seconds), 10, budgets={"s": cap - 1e-12}, footprints={"s": seconds}).num_bins == 2


def test_bins_read_as_a_list_does():
    bins = lm.pack(np.arange(1, 10_001), 10_000).bins
    listed = list(bins)
    assert [bins[at] for at in range(len(bins))] == listed
    assert (bins[-1], bins[5:1:-2], bins[np.int64(3)]) == (listed[-1], listed[5:1:-2], listed[3])
    with pytest.raises(IndexError):
        bins[len(bins)]


def test_a_packing_does_not_share_or_freeze_the_callers_array():
    lengths = np.array(TRAP, np.int32)
    packing = lm.pack(lengths, 10)
    lengths[:] = 1
    assert packing == lm.pack(TRAP, 10)
    with pytest.raises(ValueError, match="read-only"):
        packing.bin_of[0] = 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 0}, "capacity must be at least 1, not 0"),
        ({"capacity": True}, "capacity must be a whole number, not True"),
        ({"capacity": 2**31}, "capacity must be at most"),
        ({"capacity": 4}, r"lengths\[0\] is 5, longer than a row of 4: set oversize"),
        ({"capacity": 7, "multiple": 4}, r"lengths\[0\] is 5, .* once rounded up to a multiple of 4"),
        ({"multiple": 11}, "multiple must be at most 10"),
        ({"max_samples": 0}, "max_samples must be at least 1"),
        ({"effort": "thorogh"}, "did you mean 'thorough'"),
        ({"oversize": "cut"}, "oversize.*'cut'"),
        ({"budgets": [4]}, "budgets must map names to caps"),
        ({"budgets": {"": 4}}, "each budget needs a name"),
        ({"budgets": {"a": -1}}, r"budgets\['a'\] must be at least 0"),
        ({"budgets": {"a": math.inf}}, r"budgets\['a'\] must be a finite number"),
        ({"budgets": {"a": 4}}, "footprints has no 'a'"),
        ({"budgets": {"patches": 4}, "footprints": {"patch": [0, 0]}}, "did you mean 'patch'"),
        ({"budgets": {"a": 4}, "footprints": {"a": [0]}}, "each of the 2 samples, not 1"),
        ({"budgets": {"a": 4}, "footprints": {"a": [0, -1]}}, r"footprints\['a'\]\[1\] must be a number from 0"),
        ({"budgets": {"a": 4}, "footprints": {"a": [0, 5]}, "oversize": "alone"}, r"\[1\] is 5, which alone is over"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(lm.InputError, match=message):
        lm.pack([5, 3], **{"capacity": 10} | options)


@pytest.mark.parametrize("budgets", [None, {}])
def test_footprints_with_no_budgets_at_all_are_refused(budgets):
    with pytest.raises(lm.InputError, match=r"footprints has \['a'\], but there are no budgets"):
        lm.pack([3, 2], 8, budgets=budgets, footprints={"a": [1, 2]})


@pytest.mark.parametrize("lengths", [[5, True], (5.0, np.True_), [5, False, *[5] * 20]])
def test_a_boolean_among_numbers_is_refused(lengths):
    with pytest.raises(lm.InputError, match=r"lengths\[1\] must be a number"):
        lm.pack(lengths, 8)
