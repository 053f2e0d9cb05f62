"""What the results have in common, and how they read."""

import pickle
import re

import pytest
import report_examples
from printed import in_full

import loadmaster as lm


def test_a_lone_sample_reads_the_same_in_a_packing_and_a_plan():
    lengths = [3, 20, 8, 11, 4]
    for result in (lm.pack(lengths, 8, oversize="alone"), lm.BatchPlanner(4, 8, oversize="alone").plan(lengths)):
        assert result.oversized == 2
        bins = sorted(zip(result.bin_tokens, result.is_oversized, result.bins, strict=True))
        assert bins == [(7, False, [0, 4]), (8, False, [2]), (11, True, [3]), (20, True, [1])]


@pytest.mark.parametrize("rounds", [1, 2])
def test_a_plan_lists_the_samples_behind_each_load(rounds):
    reference = [[2 * at + 1, 2 * at] for at in reversed(range(4 * rounds))]
    plan = lm.BatchPlanner(2, 8, bins_per_rank=2).plan([4] * 8 * rounds, reference=reference)
    assert plan.indices == [first + second for first, second in zip(reference[::2], reference[1::2], strict=True)]
    assert plan.order[plan.inverse].tolist() == list(range(8 * rounds))


def test_a_plan_is_optimal_only_where_that_is_proved():
    class Keep:
        def assign(self, problem):
            return problem.reference

        def objective(self, _):
            return 0

    assert lm.BatchPlanner(2, 8).plan([1, 2, 3]).optimal
    assert not lm.BatchPlanner(2, 8, min_gain=0.9).plan([1, 2, 3], reference=[[0], [1, 2]]).optimal
    assert not lm.BatchPlanner(2, 8, algorithm=Keep()).plan([1, 2, 3]).optimal


@pytest.mark.parametrize("objective", ["makespan", "balance"])
def test_an_empty_plan_scores_a_plain_zero(objective):
    plan = lm.BatchPlanner(2, 8, objective=objective).plan([])
    assert (str(plan.score), str(plan.reference_score), plan.indices) == ("0.0", "0.0", [])


def test_one_of_anything_is_singular():
    sampler, planner = lm.PackedBatchSampler([1], 1), lm.BatchPlanner(1, 1)
    results = [sampler, sampler.plan, sampler.packing, sampler.packing.bins, planner, planner.plan([1])]
    for result in (*results, lm.balance([1], 1), lm.micro_batches([1], 1)):
        assert not re.findall(r"\b1 [a-z-]+s\b", f"{result} {result!r}")


def test_the_decision_names_no_gain_of_zero():
    planner = lm.BatchPlanner(2, 8)
    assert "No reference was given, so the new layout is used." in in_full(planner.plan([4, 4]))
    slight = planner.plan([1] * 3, costs=[1e6, 1, 1], reference=[[0, 1], [2]])
    assert "The gain of under 0.01% is used." in in_full(slight)


def test_the_report_and_the_warning_count_the_same_repeats():
    with pytest.warns(lm.LoadmasterWarning, match="5 repeats"):
        sampler = lm.PackedBatchSampler([3, 4, 5], 8, num_replicas=8, rank=0)
    assert "5 repeats of 3 samples, to fill the last step." in in_full(sampler.plan)


@pytest.mark.parametrize("index", [2, -3])
def test_a_bin_out_of_range_is_named(index):
    bins = lm.pack([8, 7], 8).bins
    assert (bins[-2], bins[-1]) == ([0], [1])
    with pytest.raises(IndexError, match=f"bin {index} is out of range for 2 bins"):
        bins[index]


def test_results_are_either_equal_or_unequal(tmp_path):
    results = report_examples.results(tmp_path)
    results = [*results.values(), results["training"].timeline(), results["packing"].bins]
    for result, other in zip(results, [*results[1:], results[0]], strict=True):
        again = pickle.loads(pickle.dumps(result))
        assert (result == again, result != again, result == other, result != other) == (True, False, False, True)


def test_the_rounds_of_equal_plans_are_equal():
    first, second = (lm.BatchPlanner(2, 8).plan([3, 4, 5]).rounds for _ in range(2))
    assert first == second
