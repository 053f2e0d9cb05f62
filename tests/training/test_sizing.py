"""Sizing a cluster, against planning every count."""

import contextlib
import functools
import json
import pickle
import re
from datetime import timedelta

import pytest
from printed import in_full

import loadmaster as lm
from loadmaster.cli import main
from loadmaster.units import parse_duration, parse_money

JOB = {"seq_len": 4096, "tokens": "20B"}
SMALL = JOB | {"global_batch": 96}
CASES = {
    "dense": ("llama-3.1-8b", "H100", (96,), {}),
    "batches": ("qwen3-32b", "A100", (64, 80), {"framework": "torchtitan"}),
    "experts": ("qwen3-30b-a3b", "H100", (64,), {"micro_batch": 1, "precision": "fp8"}),
    "pinned": ("llama-3.1-8b", "H100", (60,), {"pp": 3}),
    "data only": ("llama-3.1-8b", "A100", (120,), {"framework": "deepspeed"}),
    "offload": ("qwen3-32b", "H100", (48,), {"framework": "transformers", "offload": "parameters"}),
    "lengths": ("llama-3.1-8b", "H100", (48,), {"lengths": [50 + index**2 % 3000 for index in range(3000)]}),
    "qlora": ("llama-3.1-70b", "A100", (48,), {"framework": "transformers", "lora_rank": 16, "quantization": "nf4"}),
}


@functools.cache
def every_count(case):
    """(GPUs, days, cost) of each count and batch that has a plan."""
    model, gpu, batches, options = CASES[case]
    found = []
    for count in [*range(1, 8), *range(8, 97, 8)]:
        for batch in batches:
            with contextlib.suppress(lm.LoadmasterError):
                cluster = {"gpu": gpu, "count": count, "price_per_gpu_hour": 2}
                best = lm.plan_training(model, cluster, **JOB, global_batch=batch, top=1, **options).best
                found.append((count, best.days, best.cost))
    return found


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("objective", "column"), [("fewest", 0), ("fastest", 1), ("cheapest", 2)])
def test_it_finds_what_planning_every_count_finds(case, objective, column):
    (model, gpu, batches, options), every = CASES[case], every_count(case)
    days, costs = (sorted(size[index] for size in every) for index in (1, 2))
    deadline = days[len(days) // 2] * 1.0001
    budget = costs[len(costs) // 2] * 1.0001 if objective == "fastest" else None
    goal = {"budget": budget} if budget else {"deadline": timedelta(days=deadline)}
    sizing = lm.size_cluster(model, f"96x{gpu}=2", **JOB, global_batch=batches, objective=objective, **goal, **options)
    meeting = [size for size in every if (size[2] <= budget if budget else size[1] <= deadline)]
    best = sizing.best
    assert (best.gpus, best.days, best.cost) == min(meeting, key=lambda size: (size[column], size[1]))
    assert sizing.types[0].optimal


@pytest.mark.parametrize("case", CASES)
def test_the_bound_never_skips_the_first_count_that_would_do(case):
    (model, gpu, batches, options), every = CASES[case], every_count(case)
    for _, days, _ in every[-6::2]:
        deadline = timedelta(days=days * 1.0001)
        best = lm.size_cluster(model, gpu, **JOB, global_batch=batches, deadline=deadline, max_gpus=96, **options).best
        assert best.gpus == min(count for count, its, _ in every if its <= days * 1.0001)


def test_more_gpus_can_be_slower():
    times = [days for _, days, _ in every_count("dense")]
    assert times != sorted(times, reverse=True)


@pytest.fixture(scope="module")
def sizing():
    return lm.size_cluster("llama-3.1-8b", {"A100": 1.5, "H100": 2.5}, **SMALL, deadline="20h", max_gpus=128)


def test_each_type_has_its_plan_and_the_cheapest_is_first(sizing):
    assert [each.gpu for each in sizing.types] == ["H100-SXM", "A100-SXM-80GB"]
    for each, plan in zip(sizing.types, sizing.plans, strict=True):
        assert (plan.cluster.gpus, plan.best.layout, plan.best.cost) == (
            each.size.gpus,
            each.size.layout,
            each.size.cost,
        )
        assert each.size.days_range[0] < each.size.days <= 20 / 24
    assert sizing.best.cost < sizing.types[1].size.cost
    assert "--tensor-model-parallel-size" in sizing.plan.export()


def test_along_the_frontier_time_falls_and_cost_rises(sizing):
    assert len(sizing.frontier) > 3
    for slower, faster in zip(sizing.frontier, sizing.frontier[1:], strict=False):
        assert faster.days < slower.days
        assert faster.cost > slower.cost


def test_it_comes_back_equal(sizing, tmp_path):
    sizing.save(path := tmp_path / "sizing.json")
    assert json.loads(path.read_text()) == sizing.to_dict()
    assert lm.load_plan(path) == pickle.loads(pickle.dumps(sizing)) == sizing


@pytest.mark.parametrize("change", [{"plans": []}, {"plans": [1]}, {"types": []}, {"goal": {}}])
def test_an_edited_file_is_refused(sizing, change):
    with pytest.raises(lm.InputError):
        lm.load_plan(sizing.to_dict() | change)


def test_a_range_of_batches_opens_the_odd_counts():
    one, many = (
        lm.size_cluster("llama-3.1-8b", "H100", **JOB, global_batch=batch, deadline="5.5h", framework="deepspeed").best
        for batch in (256, "200..256")
    )
    assert many.gpus < one.gpus
    assert many.global_batch % many.gpus == 0


def test_caution_and_a_slower_calibration_each_take_more_gpus(sizing):
    size = functools.partial(lm.size_cluster, "llama-3.1-8b", "H100", **SMALL, max_gpus=128)
    deadline = timedelta(days=sizing.best.days * 1.01)
    cautious = size(deadline=deadline, cautious=True).best
    assert cautious.gpus > sizing.best.gpus
    assert timedelta(days=cautious.days_range[1]) <= deadline
    slow = {"constants": [{"name": "matmul_hopper", "value": 0.5, "default": 0.9}]}
    assert size(deadline=deadline, calibration=slow).best.gpus > sizing.best.gpus


def test_with_little_work_it_says_what_it_left():
    sizing = lm.size_cluster("llama-3.1-8b", "H100", **JOB, global_batch=960, deadline="3h", max_searches=1)
    (outcome,) = sizing.types
    full = lm.size_cluster("llama-3.1-8b", "H100", **JOB, global_batch=960, deadline="3h")
    assert outcome.promising_counts
    assert outcome.lower_bound <= full.best.gpus < sizing.best.gpus
    assert "raise max_searches" in in_full(sizing)


def test_a_type_that_cannot_do_it_is_listed_with_its_reason():
    sizing = lm.size_cluster("llama-3.1-8b", "64xA100+8xH200+64xH100", **SMALL, deadline="15h", precision="fp8")
    assert [each.size is None for each in sizing.types] == [False, True, True]
    assert "the nearest, 8xH200, takes" in in_full(sizing)
    assert "precision is fp8, which the A100" in in_full(sizing)


@pytest.mark.parametrize(
    ("goal", "pattern"), [("deadline", r"allow ([\d.]+ h)"), ("budget", r"budget of ([\d,]+), or")]
)
def test_when_nothing_does_the_remedies_do(goal, pattern):
    size = functools.partial(lm.size_cluster, "llama-3.1-8b", "16xH100=2", **SMALL)
    limit = {"deadline": "2h", "budget": 100}[goal]
    with pytest.raises(lm.InfeasibleError, match=f"times the {goal}") as caught:
        size(**{goal: limit})
    message = str(caught.value)
    assert size(**{goal: re.search(pattern, message)[1]}).best.gpus >= caught.value.nearest.gpus
    assert size(**{goal: limit}, tokens=re.search(r"train on (\S+) tokens", message)[1]).best
    assert ("more than 16 GPUs" in message) == (goal == "deadline")


def test_a_model_that_fits_no_allowed_count_names_the_fewest():
    with pytest.raises(lm.InfeasibleError, match="does not fit") as caught:
        lm.size_cluster("llama-3.1-70b", "8xH100", **SMALL, deadline="1 year")
    assert caught.value.fewest_gpus > 8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"deadline": None}, "give a deadline"),
        ({"deadline": 14}, "deadline must be a time above zero with its unit"),
        ({"budget": 100}, "H100-SXM has none"),
        ({"tokens": None}, "give the run's tokens, or its epochs"),
        ({"global_batch": "1M"}, "1000000 or 1048576"),
        ({"global_batch": "96..90"}, "runs backwards"),
        ({"gpus": "H10O"}, "unknown GPU"),
        ({"gpus": "H100=free"}, "H100-SXM: price_per_gpu_hour"),
        ({"gpus": "H100,h100"}, "twice"),
        ({"gpus": []}, "gpus is empty"),
        ({"gpus": 8}, "gpus must be"),
        ({"global_batch": []}, "global_batch is empty"),
        ({"global_batch": range(1, 10**30)}, "narrow the range"),
        ({"objective": "cheap"}, "did you mean 'cheapest'"),
        ({"tp": 0}, "tp must be"),
        ({"tp": 7}, "no layout is legal"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(lm.InputError, match=message):
        lm.size_cluster("llama-3.1-8b", **SMALL | {"gpus": "H100", "deadline": "1 day", "max_gpus": 64} | change)


def test_a_misspelt_option_is_named():
    with pytest.raises(TypeError, match="did you mean 'deadline'"):
        lm.size_cluster("llama-3.1-8b", "H100", **SMALL, dedline="1 day")


@pytest.mark.parametrize("text", ["14 days", "14d", "2 Weeks", "336h", "336 hrs", timedelta(weeks=2)])
def test_times_as_people_write_them(text):
    assert parse_duration(text, "deadline") == 14 * 86_400


@pytest.mark.parametrize("text", ["250,000", "$250k", "0.25M", "2.5e5", "250 000 \u20ac", 250_000])
def test_money_as_people_write_it(text):
    assert parse_money(text, "budget") == 250_000


def test_the_command_gives_the_same(sizing, tmp_path, capsys):
    command = "size llama-3.1-8b --seq-len 4096 --tokens 20B --max-gpus 128 --gpus A100=1,5,H100=2.5 --global-batch"
    assert main([*command.split(), "96", "--deadline", "20h", "--json", "-o", str(tmp_path / "s.json")]) == 0
    assert lm.load_plan(json.loads(capsys.readouterr().out)) == lm.load_plan(tmp_path / "s.json") == sizing
    assert main([*command.split(), "90..96", "--deadline", "1h", "--tp", "1,2"]) == 1
    assert main([*command.split(), "96..90", "--deadline", "1h"]) == 2


def test_the_command_reads_lengths(tmp_path, capsys):
    lengths = CASES["lengths"][3]["lengths"]
    (path := tmp_path / "lengths.txt").write_text("\n".join(map(str, lengths)))
    command = "size llama-3.1-8b --gpus 32xH100 --seq-len 4096 --global-batch 96 --tokens 20B --deadline 2d --json"
    assert main([*command.split(), "--lengths", str(path)]) == 0
    sizing = lm.size_cluster("llama-3.1-8b", "32xH100", **SMALL, deadline="2d", lengths=lengths)
    assert lm.load_plan(json.loads(capsys.readouterr().out)) == sizing
    assert len(sizing.plan.sampler(0))


def test_a_middle_batch_that_the_samples_fill_is_not_ruled_out():
    # These make 96 rows, so the steps of the other two batches are a quarter empty.
    job = {"seq_len": 4096, "tokens": "1B", "lengths": [2048] * 192}
    days = lm.plan_training("llama-3.1-8b", "6xH100", global_batch=96, **job).best.days
    sizing = lm.size_cluster("llama-3.1-8b", "H100", global_batch=[64, 96, 128], deadline=f"{days * 1.01} days", **job)
    assert (sizing.best.gpus, sizing.best.global_batch) == (6, 96)
