"""`BatchPlanner`: hard limits, costs, the gate, windows and custom algorithms."""

import copy
import itertools
import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import loadmaster as lm

LENGTHS = [4, 4, 1, 1]
LOPSIDED = [[1, 0], [3, 2]]
PADDINGS = (lambda tokens: 0.5 * tokens, lambda tokens: tokens**2, lambda tokens: 30.0 * (tokens > 0))


def drawn_step(draw, ranks, bins_per_rank, rounds, most):
    """Samples that are made bin by bin, so that a reference exists even if every bin is exactly full."""
    seq_len, full, alone = draw.choice([6, 17, 100]), draw.random() < 0.3, draw.random() < 0.2
    rows = []
    for _ in range(ranks * bins_per_rank * rounds):
        total = seq_len if full else draw.randint(1, seq_len)
        cuts = sorted(draw.sample(range(1, total), min(draw.randrange(most), total - 1)))
        too_long = alone and draw.random() < 0.3
        rows.append([2 * seq_len + 1] if too_long else [b - a for a, b in itertools.pairwise([0, *cuts, total])])
    lengths = [n for row in rows for n in row]
    indices = iter(draw.sample(range(len(lengths)), len(lengths)))
    reference = [[next(indices) for _ in row] for row in rows]
    lengths = [n for _, n in sorted(zip(itertools.chain(*reference), lengths, strict=True))]
    patches = [draw.randint(0, 5) for _ in lengths]
    budgets = draw.choice([{}, {}, {"patches": max(sum(patches[index] for index in row) for row in reference)}])
    limits = {"oversize": "alone" if alone else "error", "budgets": budgets}
    costs = draw.choice([lengths, [n * n + 0.1 for n in lengths], draw.costs(len(lengths))])
    footprints = dict.fromkeys(budgets, patches)
    return lengths, seq_len, limits, {"reference": reference, "costs": costs, "footprints": footprints}


@pytest.mark.parametrize("objective", ["makespan", "balance"])
@pytest.mark.parametrize("algorithm", ["refined", "lpt"])
def test_any_plan_is_valid_and_its_figures_are_true(objective, algorithm, draw, check):
    for _ in range(100):
        ranks, bins_per_rank, rounds = draw.randint(1, 5), draw.choice([1, 1, 2, 3]), draw.choice([1, 1, 2, 3])
        lengths, seq_len, limits, given = drawn_step(draw, ranks, bins_per_rank, rounds, 5)
        padding = draw.choice([None, None, *PADDINGS])
        options = {"objective": objective, "algorithm": algorithm, "padding_cost": padding}
        planner = lm.BatchPlanner(ranks, seq_len, bins_per_rank=bins_per_rank, **limits, **options)
        untouched = copy.deepcopy((lengths, given))
        plan = planner.plan(lengths, **given)
        assert (lengths, given) == untouched

        check.rows(list(plan.bins), lengths, seq_len, **limits, footprints=given["footprints"])
        assert len(plan.bins) == len(given["reference"])
        assert plan.bin_tokens.tolist() == [sum(lengths[index] for index in row) for row in plan.bins]
        after, before = (
            check.loads(bins, lengths, given["costs"], seq_len, bins_per_rank, padding or (lambda _: 0))
            for bins in (plan.bins, given["reference"])
        )
        assert [*plan.loads, *plan.reference_loads] == pytest.approx(after + before)
        scores = [check.score(loads, ranks, objective) for loads in (after, before)]
        assert [plan.score, plan.reference_score] == pytest.approx(scores)
        assert plan.lower_bound / (1 + 1e-12) <= plan.score <= plan.reference_score
        assert plan.accepted == (plan.gain > 0)
        assert plan.accepted or plan.bins == given["reference"]


@pytest.mark.parametrize("padding", [None, *PADDINGS], ids=["free", "linear", "square", "flat"])
@pytest.mark.parametrize(("ranks", "bins_per_rank", "rounds"), [(2, 1, 1), (3, 1, 1), (2, 2, 1), (2, 1, 2)])
def test_the_bound_is_never_above_the_optimum(ranks, bins_per_rank, rounds, padding, draw, check, textbook):
    for _ in range(12):
        lengths, seq_len, limits, given = drawn_step(
            draw, ranks, bins_per_rank, rounds, 4 if ranks * bins_per_rank * rounds == 2 else 2
        )
        planner = lm.BatchPlanner(ranks, seq_len, bins_per_rank=bins_per_rank, padding_cost=padding, **limits)
        plan = planner.plan(lengths, **given)
        fits = check.fits(lengths, seq_len, **limits, footprints=given["footprints"])
        loads = [
            check.loads(rows, lengths, given["costs"], seq_len, 1, padding or (lambda _: 0))
            for rows in textbook.partitions(range(len(lengths)), fits)
            if len(rows) == len(plan.bins)
        ]
        # With two bins a rank, the heaviest is best paired with the lightest; with two rounds, with the next heaviest.
        falling = [sorted(one, reverse=True) for one in loads]
        slots = [[a + d, b + c] for a, b, c, d in falling] if bins_per_rank == 2 else falling
        best = min(check.score(one, ranks) for one in slots)
        assert plan.lower_bound <= best * (1 + 1e-12)
        if rounds == 1 and not padding:
            assert plan.score == pytest.approx(best, rel=1e-4)


@pytest.mark.parametrize("algorithm", ["refined", "lpt"])
def test_under_a_loose_cap_it_is_never_worse_than_lpt(algorithm, draw, textbook):
    for _ in range(60):
        ranks = draw.randint(1, 12)
        costs = draw.costs(ranks + draw.randint(0, 60))
        plan = lm.BatchPlanner(ranks, 100, algorithm=algorithm).plan([1] * len(costs), costs=costs)
        assert plan.score <= textbook.lpt(costs, [1] * ranks) * (1 + 1e-12)


def test_exactly_full_bins_are_still_regrouped():
    lengths = [5, 5, *[2] * 2, *[3] * 2] * 8
    reference = [row for at in range(0, 48, 6) for row in ([at, at + 1], list(range(at + 2, at + 6)))]
    plan = lm.BatchPlanner(16, 10, cost_model=lambda n: n * n).plan(lengths, reference=reference)
    assert (plan.reference_score, plan.loads.tolist()) == (50, [38] * 16)


def test_without_a_reference_it_takes_the_fewest_rounds(draw, check):
    for _ in range(40):
        lengths = draw.lengths(60, 40)
        plan = lm.BatchPlanner(2, 100, bins_per_rank=2, min_gain=0.99).plan(lengths)
        check.rows(list(plan.bins), lengths, 100)
        assert plan.accepted
        assert len(plan.rounds) <= math.ceil(lm.pack(lengths, 100).num_bins / 4)


def test_what_cannot_be_planned_is_infeasible():
    with pytest.raises(lm.InfeasibleError, match="1 sample cannot fill 2 bins"):
        lm.BatchPlanner(2, 8).plan([1])
    with pytest.raises(lm.InfeasibleError, match=r"take 3 bins of 8 tokens .* there is room for 2"):
        lm.BatchPlanner(2, 8).plan([5, 5, 5], rounds=1)


@pytest.mark.parametrize("reference", [None, []])
def test_no_samples_give_no_rounds(reference):
    plan = lm.BatchPlanner(2, 8).plan([], reference=reference)
    assert (plan.rounds, plan.bins, plan.score, plan.gap) == ((), [], 0, None)


def test_an_oversize_sample_is_alone_flagged_and_not_padded():
    plan = lm.BatchPlanner(2, 8, oversize="alone", padding_cost=100).plan([20, 1, 1])
    assert sorted(zip(plan.bins, plan.is_oversized, plan.loads, strict=True)) == [([0], True, 20), ([1, 2], False, 602)]


def test_it_exposes_its_sizes_and_survives_pickling():
    planner = pickle.loads(pickle.dumps(lm.BatchPlanner(4, 100, bins_per_rank=2, padding_cost=0.5)))
    assert (planner.bin_count, planner.token_budget, planner.padding_cost(10)) == (8, 800, 5)
    assert lm.BatchPlanner(4, 100).padding_cost(10) == 0


@pytest.mark.parametrize(("min_gain", "accepted"), [(0, True), (0.374, True), (0.375, False), (0.9, False)])
def test_the_gain_must_be_strictly_above_the_threshold(min_gain, accepted):
    plan = lm.BatchPlanner(2, 8, min_gain=min_gain).plan(LENGTHS, reference=LOPSIDED)
    assert (plan.reference_score, plan.candidate_score, plan.gain, plan.min_gain) == (8, 5, 0.375, min_gain)
    assert (plan.accepted, plan.score, plan.bins == LOPSIDED) == (accepted, 5 if accepted else 8, not accepted)
    assert ("is used" if accepted else "the reference is kept") in str(plan)
    assert plan.costs.tolist() == LENGTHS


@pytest.mark.parametrize("objective", ["makespan", "balance"])
def test_a_reference_that_scores_zero_is_kept(objective):
    plan = lm.BatchPlanner(2, 8, objective=objective).plan(LENGTHS, reference=LOPSIDED, costs=[0] * 4)
    assert (plan.accepted, plan.gain, plan.score, plan.bins) == (False, 0, 0, LOPSIDED)


@pytest.mark.parametrize("objective", ["makespan", "balance"])
def test_rounding_alone_never_moves_a_sample(objective, draw):
    for _ in range(100):
        costs = [draw.random() for _ in range(6)]
        planner = lm.BatchPlanner(6, 8, objective=objective)
        assert not planner.plan([1] * 6, costs=costs, reference=[[index] for index in range(6)]).accepted
        planner = lm.BatchPlanner(1, 8, bins_per_rank=3, objective=objective)
        assert not planner.plan([1] * 6, costs=costs, reference=[[0, 1], [2, 3], [4, 5]]).accepted
        planner = lm.BatchPlanner(2, 8, objective=objective)
        assert not planner.plan([1] * 6, costs=costs[:3] + costs[2::-1], reference=[[0, 1, 2], [3, 4, 5]]).accepted


def test_the_balance_objective_does_not_overflow():
    plan = lm.BatchPlanner(2, 8, objective="balance").plan([1, 1], costs=[1e150, 3e149])
    assert plan.score == pytest.approx((0.35 / 0.65) ** 2)


def test_a_window_puts_heavy_bins_in_one_round_and_numbers_its_steps():
    plan = lm.BatchPlanner(2, 8).plan([8] * 4, costs=[9, 1, 9, 1], reference=[[0], [1], [2], [3]], step=7)
    assert (plan.reference_score, plan.score) == (18, 10)
    rounds = [(one.step, sorted(one.bins), one.loads) for one in plan.rounds]
    assert rounds == [(7, [[[0]], [[2]]], [9, 9]), (8, [[[1]], [[3]]], [1, 1])]


def test_a_windows_bound_allows_for_costly_samples_that_share_a_bin():
    plan = lm.BatchPlanner(2, 100).plan([4, 2, 2, 1, 1], reference=[[0], [1, 2], [3], [4]])
    assert plan.lower_bound <= plan.score == 5


def test_bins_are_numbered_by_round_then_rank():
    plan = lm.BatchPlanner(3, 20, bins_per_rank=2).plan(range(1, 21), rounds=3)
    places = {
        index: (at, rank)
        for at, one in enumerate(plan.rounds)
        for rank, bins in enumerate(one.bins)
        for index in itertools.chain(*bins)
    }
    assert [row for one in plan.rounds for bins in one.bins for row in bins] == list(plan.bins)
    assert places == dict(enumerate(zip(plan.round_of, plan.rank_of, strict=True)))


def test_a_padding_cost_changes_the_best_layout():
    lengths, costs = [6, 1, 1, 1], [3, 3, 2, 2]
    assert lm.BatchPlanner(2, 10).plan(lengths, costs=costs).loads.tolist() == [5, 5]
    plan = lm.BatchPlanner(2, 10, padding_cost=10).plan(lengths, costs=costs)
    assert (sorted(plan.bins), sorted(plan.loads)) == ([[0], [1, 2, 3]], [43, 77])


def test_a_cost_model_may_bring_its_padding_cost():
    def cost(tokens):
        return tokens

    cost.padding_cost = lambda tokens: {"llm": 2 * tokens, "memory": 1}
    plan = lm.BatchPlanner(1, 10, cost_model=cost).plan([4])
    assert (plan.parts, plan.part_loads.tolist()) == (("llm", "memory"), [[16], [1]])
    assert lm.BatchPlanner(1, 10, cost_model=cost, padding_cost=0).plan([4]).loads.tolist() == [4]


def test_other_parts_are_summed_but_not_balanced():
    io = [100, 0, 7, 0]
    plan = lm.BatchPlanner(2, 8).plan(LENGTHS, costs={"io": io, "llm": LENGTHS})
    assert plan.bins == lm.BatchPlanner(2, 8).plan(LENGTHS).bins
    assert (plan.parts, plan.part_costs.tolist()) == (("llm", "io"), [LENGTHS, io])
    assert plan.part_loads[1].tolist() == [sum(io[index] for index in row) for row in plan.bins]


def test_a_callback_is_called_once_a_sample_with_its_features():
    calls = []

    def cost(tokens, images):
        calls.append((tokens, images))
        return {"llm": tokens, "encoder": images} if images else tokens

    plan = lm.BatchPlanner(2, 8, cost_model=cost).plan(LENGTHS, features={"images": np.array([0, 2, 0, 1])})
    assert calls == [(4, 0), (4, 2), (1, 0), (1, 1)]
    assert plan.part_costs.tolist() == [LENGTHS, [0, 2, 0, 1]]


def plan_with_feature(value):
    return lm.BatchPlanner(1, 8, cost_model=lambda tokens, extra: tokens).plan([1, 2], features={"extra": [0, value]})


@pytest.mark.parametrize("value", [None, True, "text", 1.5, np.float32(2), np.eye(2), [(1, 2)], {"a": [{"b": None}]}])
def test_plain_features_are_taken(value):
    assert plan_with_feature(value).score == 3


ENDLESS = []
ENDLESS.append(ENDLESS)


@pytest.mark.parametrize(
    "value", [math.nan, [1, [math.inf]], {"a": math.nan}, np.array([math.nan]), {1, 2}, b"x", 1j, object(), ENDLESS]
)
def test_other_features_are_refused(value):
    with pytest.raises(lm.InputError, match=r"features\['extra'\]\[1\] must be a finite number, text"):
        plan_with_feature(value)


def answering(bins, **more):
    return SimpleNamespace(assign=lambda _: bins, **more)


def test_a_custom_algorithm_sees_the_problem_and_its_order_is_kept():
    seen = []
    algorithm = SimpleNamespace(assign=lambda problem: seen.append(problem) or [[2, 0], [3, 1]])
    planner = lm.BatchPlanner(2, 8, algorithm=algorithm, budgets={"a": 3}, padding_cost=0.5)
    plan = planner.plan(LENGTHS, reference=LOPSIDED, footprints={"a": [0, 1, 2, 1]})
    assert (plan.accepted, plan.bins, plan.score, plan.lower_bound) == (True, [[2, 0], [3, 1]], 6.5, 6.5)
    (problem,) = seen
    assert (problem.reference, problem.budgets) == (LOPSIDED, {"a": 3})
    assert (problem.seq_len, problem.ranks, problem.rounds, problem.bins_per_rank) == (8, 2, 1, 1)
    arrays = (problem.lengths, problem.costs["llm"], problem.footprints["a"], problem.padding_costs["llm"][:2])
    assert [array.tolist() for array in arrays] == [LENGTHS, LENGTHS, [0, 1, 2, 1], [0, 0.5]]
    assert not any(array.flags.writeable for array in arrays)


def test_a_worse_custom_layout_is_not_used_even_if_it_edits_the_reference():
    def assign(problem):
        problem.reference[:] = LOPSIDED
        return problem.reference

    plan = lm.BatchPlanner(2, 8, algorithm=SimpleNamespace(assign=assign)).plan(LENGTHS, reference=[[0, 2], [1, 3]])
    assert (plan.accepted, plan.gain, plan.bins) == (False, -0.6, [[0, 2], [1, 3]])


def test_a_custom_objective_scores_each_round_from_any_part():
    seen = []

    def objective(loads):
        seen.append((loads, loads.parts))
        return np.float32(max(loads.parts["io"]))

    algorithm = answering([[0], [2], [1], [3]], objective=objective, objective_name="slowest read")
    costs = {"llm": LENGTHS, "io": [9, 1, 8, 2]}
    plan = lm.BatchPlanner(2, 8, algorithm=algorithm).plan(LENGTHS, reference=[[0], [1], [2], [3]], costs=costs)
    assert seen[:2] == [([4, 4], {"llm": [4, 4], "io": [9, 1]}), ([1, 1], {"llm": [1, 1], "io": [8, 2]})]
    assert (plan.reference_score, plan.score, plan.accepted) == (17, 11, True)
    assert (plan.objective, plan.lower_bound, plan.gap) == ("slowest read", None, None)


@pytest.mark.parametrize("score", [-1, math.nan, math.inf, "1", None, True, [1]])
def test_a_custom_objective_must_give_a_finite_number(score):
    with pytest.raises(lm.InputError, match="the algorithm's objective must be"):
        lm.BatchPlanner(2, 8, algorithm=answering(LOPSIDED, objective=lambda _: score)).plan(LENGTHS)


@pytest.mark.parametrize("whose", ["reference", "the layout of SimpleNamespace"])
@pytest.mark.parametrize(
    ("bins", "message"),
    [
        ([[0], [1], [2], [3]], "4 bins, where there must be 2"),
        ([[0, 2], []], "bin 1 is empty"),
        ([[0, 2], [1]], "sample 3 is in no bin"),
        ([[0, 2], [1, 2]], "sample 2 is in bin 0 and again in bin 1"),
        ([[0, 2], [1, 4]], "bin 1 has sample 4"),
        ([[0, 2], [1, -1]], "bin 1 has sample -1"),
        ([[0, 1, 2], [3]], "bin 0 has 9 tokens, more than seq_len 8"),
        ([[0, 1], [2, 3]], "bin 1 has 4 of patches, more than the budget of 3"),
        ([[0, 2], [1, 3.0]], "must be a list of bins"),
        ([[0, 2], [1, 2**70]], "must be a list of bins"),
        ([0, 1], "must be a list of bins"),
        ("01", "must be a list of bins"),
    ],
)
def test_a_bad_layout_raises_whoever_made_it(whose, bins, message):
    good = [[0, 2], [1, 3]]
    reference, answer = (bins, good) if whose == "reference" else (good, bins)
    planner = lm.BatchPlanner(2, 8, budgets={"patches": 3}, algorithm=answering(answer))
    with pytest.raises(lm.InputError, match=f"^{whose}.*{message}"):
        planner.plan(LENGTHS, reference=reference, footprints={"patches": [0, 0, 2, 2]}, rounds=1)


@pytest.mark.parametrize(
    "reference", [np.array(LOPSIDED), iter([(1, 0), range(3, 1, -1)]), [np.array(row, np.uint8) for row in LOPSIDED]]
)
def test_a_reference_may_be_any_sequences(reference):
    assert lm.BatchPlanner(2, 8, min_gain=0.9).plan(LENGTHS, reference=reference).bins == LOPSIDED


def test_a_plan_under_fractional_budgets_passes_its_own_audit(draw):
    planner = lm.BatchPlanner(4, 100, budgets={"seconds": 0.6})
    for _ in range(100):
        lengths = draw.lengths(20, 20)
        footprints = {"seconds": draw.choices([0.1, 0.2, 0.3], k=20)}
        plan = planner.plan(lengths, footprints=footprints)
        assert planner.plan(lengths, footprints=footprints, reference=plan.bins).score <= plan.score


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 0}, "ranks must be at least 1"),
        ({"ranks": True}, "ranks must be a whole number, not True"),
        ({"seq_len": 8.5}, "seq_len must be a whole number"),
        ({"bins_per_rank": -1}, "bins_per_rank must be at least 1"),
        ({"min_gain": 1}, "min_gain must be below 1"),
        ({"min_gain": -0.1}, "min_gain must be at least 0"),
        ({"min_gain": math.nan}, "min_gain must be a finite number"),
        ({"oversize": "drop"}, "oversize.*'drop'"),
        ({"objective": "makespam"}, "did you mean 'makespan'"),
        ({"algorithm": "kk"}, "algorithm.*'kk'"),
        ({"algorithm": max}, "an object with assign"),
        ({"algorithm": answering([], objective="max")}, "objective must be a function"),
        ({"budgets": {" ": 1}}, "each budget needs a name"),
        ({"budgets": {"a": math.nan}}, r"budgets\['a'\] must be a finite number"),
        ({"cost_model": [1, 2]}, "a number for each sample goes in costs"),
        ({"padding_cost": -1}, "padding_cost must be at least 0"),
        ({"padding_cost": [1]}, "padding_cost must be a cost a token"),
        ({"padding_cost": lambda tokens: 3 - tokens}, r"padding_cost's answers\[4\]"),
        ({"padding_cost": 1, "seq_len": 2**30}, "with a padding cost"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(lm.InputError, match=message):
        lm.BatchPlanner(**{"ranks": 2, "seq_len": 8} | options)


@pytest.mark.parametrize(
    ("cost_model", "given", "message"),
    [
        (None, {"lengths": [4, 9]}, r"lengths\[1\] is 9, longer than seq_len 8"),
        (None, {"reference": [[0], [1], [2, 3]]}, "3 bins, which is not whole rounds of 2"),
        (None, {"rounds": 0}, "rounds must be at least 1"),
        (None, {"step": -1}, "step must be at least 0"),
        (None, {"costs": [1, 2, 3]}, "each of the 4 samples, not 3"),
        (None, {"costs": [1, 2, -3, 4]}, r"costs\[2\] must be a number from 0"),
        (None, {"costs": {"io": LENGTHS}}, "costs has no 'llm'"),
        (None, {"costs": {"llm": LENGTHS, "encodr": LENGTHS}}, "did you mean 'encoder'"),
        (None, {"features": {"a": LENGTHS}}, "features are read by a cost_model"),
        (float, {"costs": LENGTHS}, "costs or a cost_model, not both"),
        (float, {"features": {"a": [1]}}, "one entry for each of the 4 samples"),
        (float, {"features": {"a": np.array(1)}}, "one entry for each of the 4 samples"),
        (float, {"features": [1]}, "features must map names"),
        (lm.CostModel(), {"features": {"tails": LENGTHS}}, "did you mean 'tail'"),
        (str, {}, r"answers\[0\] must be a number, not '4'"),
        (lambda n: None, {}, r"answers\[0\] must be a number, not None"),
        (lambda n: n - 2, {}, r"answers\[2\] must be a number from 0"),
        (lambda n: {"llm": n, "io": math.inf}, {}, "the io part of"),
        (lambda n: {"lmm": n}, {}, "did you mean 'llm'"),
    ],
)
def test_bad_steps(cost_model, given, message):
    with pytest.raises(lm.InputError, match=message):
        lm.BatchPlanner(2, 8, cost_model=cost_model).plan(**{"lengths": LENGTHS} | given)


def test_a_cost_model_must_answer_with_the_part_that_is_balanced():
    with pytest.raises(lm.InputError, match="none of the cost_model's answers has 'llm'"):
        lm.BatchPlanner(2, 8, cost_model=lambda n: {"encoder": n}).plan([4, 4, 4])
    planner = lm.BatchPlanner(
        2, 8, cost_model=lambda n: {"llm" if n > 3 else "io": n}, padding_cost=lambda n: {"io": n}
    )
    assert planner.plan([4, 3]).costs.tolist() == [4, 0]


@pytest.mark.parametrize("option", ["cost_model", "padding_cost"])
def test_a_class_is_refused_as_a_cost(option):
    with pytest.raises(lm.InputError, match=f"{option} is the class CostModel: give an instance"):
        lm.BatchPlanner(2, 8, **{option: lm.CostModel})


def test_without_a_reference_the_balance_is_no_worse_than_that_of_bins_in_order():
    plan = lm.BatchPlanner(2, 64, objective="balance").plan([15, 38, 7, 53, 42, 43])
    assert plan.score <= plan.reference_score
