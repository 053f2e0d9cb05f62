"""Planning from the lengths of a user's samples, against the epochs that the returned sampler really has."""

import itertools
import json
import pickle

import numpy as np
import pytest
from printed import in_full

import loadmaster as lm
from loadmaster.cli import main

JOB = {"seq_len": 8192, "global_batch": 32}
LENGTHS = np.minimum(np.random.default_rng(0).lognormal(6.5, 1.2, 5000).astype(int) + 1, 8192)
HISTOGRAMS = [
    "arxiv_summarization_4096",
    "azure_conv_2023",
    "mooncake_conversation",
    "openchat_v1_2048",
    "wikipedia_bert_512",
]


def planned(lengths=LENGTHS, cluster="16xH100", model="llama-3.1-8b", **options):
    return lm.plan_training(model, cluster, lengths=lengths, **JOB | options)


def counted(plan, lengths, candidate=0):
    """Fill and imbalance, from the batches that each replica's sampler yields."""
    layout, cost = plan.candidates[candidate].layout, lm.CostModel.for_model(plan.model)
    batches = plan.sampler(0, candidate=candidate).plan.batches
    multiple = 1 if layout.cp == 1 else 2 * layout.cp * (layout.tp if layout.sequence_parallel else 1)
    costs = cost(-(-lengths // multiple) * multiple)
    loads = np.array([costs[batch].sum() for batch in batches]).reshape(-1, layout.dp)
    tokens = sum(int(lengths[batch].sum()) for batch in batches)
    return tokens / (len(batches) * layout.micro_batch * plan.seq_len), loads.max(axis=1).sum() / loads.mean(
        axis=1
    ).sum() - 1


@pytest.mark.parametrize(
    ("model", "cluster"), [("llama-3.1-70b", "32xH100"), ("gpt-oss-20b", "16xH100"), ("llama-3.1-8b", "8xH100+8xA100")]
)
@pytest.mark.parametrize("samples", [7, 1000])
def test_full_rows_give_the_plan_without_data(model, cluster, samples):
    # Packed samples rule out CUDA graphs and the overlap of the experts' traffic.
    plain, full = (
        planned(lengths, cluster, model, cuda_graphs="none", overlap_ep=False) for lengths in (None, [8192] * samples)
    )
    assert (full.candidates, full.baseline, full.balance) == (plain.candidates, plain.baseline, plain.balance)
    assert full.data.padded_tokens_per_s == full.data.unbalanced_tokens_per_s == plain.best.tokens_per_s


@pytest.mark.parametrize("pins", [{"dp": 16}, {"dp": 8, "micro_batch": 2}, {"cp": 2, "tp": 2}, {"dp": 1}], ids=str)
def test_fill_and_imbalance_are_those_of_the_epoch(pins):
    plan = planned(**pins)
    fill, imbalance = counted(plan, LENGTHS)
    assert (plan.best.fill, plan.best.imbalance) == (pytest.approx(fill), pytest.approx(imbalance, abs=0.01))
    assert plan.data.epoch_steps == plan.sampler(0).plan.steps


@pytest.mark.parametrize("name", HISTOGRAMS)
@pytest.mark.parametrize("pins", [{"dp": 128}, {"dp": 8, "cp": 4, "micro_batch": 2}], ids=str)
def test_the_same_on_real_lengths(shared, name, pins):
    lengths = lm.load_lengths(shared / f"batches/{name}.csv")
    lengths = np.random.default_rng(0).choice(lengths, min(len(lengths), 100_000), replace=False)
    row = 1 << int(lengths.max() - 1).bit_length()
    plan = planned(lengths, "256xB200", "llama-3.2-1b", seq_len=row, global_batch=256, **pins)
    assert (plan.best.fill, plan.best.imbalance) == pytest.approx(counted(plan, lengths), abs=0.01)


def test_the_ranking_misses_no_layout():
    fields, speeds = ("tp", "cp", "pp", "micro_batch", "sequence_parallel"), {}
    job = JOB | {"lengths": LENGTHS[:400], "seq_len": 16384, "global_batch": 8}
    pins = {"zero": 1, "vpp": 1, "recompute": "none"}
    for values in itertools.product((1, 2, 4, 8), (1, 2, 4, 8), (1, 2, 4, 8), (1, 2, 4, 8), (False, True)):
        try:
            layout = lm.Layout(**dict(zip(fields, values, strict=True)), **pins)
            estimate = lm.estimate_training("llama-3.2-3b", "8xH100", layout, **job)
        except lm.InputError:
            continue
        speeds[values[:4]] = max(speeds.get(values[:4], 0), estimate.tokens_per_s * estimate.fits)
    plan = lm.plan_training("llama-3.2-3b", "8xH100", **job, **pins, placement="even", top=6, headroom=0)
    assert [each.tokens_per_s for each in plan.candidates] == sorted(speeds.values(), reverse=True)[:6]


def test_packed_rows_attend_less_and_the_terms_still_add_up():
    plan = planned(tokens="1B", dp=16, zero=3)
    best, full = plan.best, lm.estimate_training("llama-3.1-8b", "16xH100", plan.best.layout, **JOB)
    assert best.time.compute_s < 0.95 * full.time.compute_s
    assert best.memory == full.memory
    assert best.tokens_per_s == pytest.approx(32 * 8192 * best.fill / best.step_s)
    assert best.days == pytest.approx(1e9 / best.tokens_per_s / 0.9 / 86_400)
    assert best.time.imbalance_s == pytest.approx(best.step_s * best.imbalance / (1 + best.imbalance))
    assert sum(getattr(best.time, name) for name in best.time.__struct_fields__) == pytest.approx(best.step_s)
    assert plan.timeline().step_s == pytest.approx(best.step_s)


def test_equal_samples_attend_as_rows_of_their_length():
    def compute_s(**job):
        return lm.estimate_training(
            "gemma-3-4b", "1xB200", lm.Layout(micro_batch=job["global_batch"]), **job
        ).time.compute_s

    assert compute_s(seq_len=8192, global_batch=1, lengths=[2048] * 8) == pytest.approx(
        compute_s(seq_len=2048, global_batch=4)
    )


def test_it_shows_the_gains():
    plan = planned(dp=16)
    data = plan.data
    assert data.padded_tokens_per_s == pytest.approx(planned(None, dp=16).best.tokens_per_s * LENGTHS.mean() / 8192)
    assert data.padded_tokens_per_s < data.unbalanced_tokens_per_s < plan.best.tokens_per_s
    unbalanced = plan.best.tokens_per_s * (1 + plan.best.imbalance) / data.unbalanced_tokens_per_s - 1
    assert unbalanced == pytest.approx(plan.sampler(0).plan.baseline_imbalance, abs=0.02)
    assert all(
        words in in_full(plan) for words in ("5,000 samples", "one sample a sequence, padded", "packed and balanced")
    )


def test_each_global_rank_gets_its_replica_s_batches():
    plan = planned(tp=2, cp=2, pp=2, micro_batch=2)
    batches = [list(plan.sampler(rank, seed=3)) for rank in range(16)]
    assert [batches.index(own) for own in batches] == [0] * 4 + [4] * 4 + [0] * 4 + [4] * 4
    assert sorted(itertools.chain(*batches[0], *batches[4])) == list(range(5000))
    assert len(batches[0]) == plan.data.epoch_steps * plan.best.micro_batches
    assert batches[0] != list(plan.sampler(0))


@pytest.mark.parametrize("oversize", ["drop", "truncate", "split"])
def test_long_samples_are_cut_as_the_sampler_cuts_them(oversize, recwarn):
    plan = planned([*LENGTHS, 8193, 16384, 30_000], oversize=oversize)
    sampler = plan.sampler(0)
    assert (plan.data.tokens, plan.data.tokens_lost) == (sampler.packing.tokens, sampler.packing.tokens_lost)
    assert plan.best.fill == pytest.approx(sampler.plan.efficiency)


def test_a_saved_plan_needs_its_lengths_again_and_a_pickled_one_does_not():
    plan = planned()
    loaded = lm.load_plan(json.loads(json.dumps(plan.to_dict())))
    assert (loaded, loaded.timeline().step_s) == (plan, plan.timeline().step_s)
    with pytest.raises(lm.InputError, match="keeps only their histogram"):
        loaded.sampler(0)
    expected = list(plan.sampler(9))
    assert list(loaded.sampler(9, lengths=LENGTHS)) == list(pickle.loads(pickle.dumps(plan)).sampler(9)) == expected


@pytest.mark.parametrize(
    "change", [{"counts": []}, {"lengths": [5, 3], "counts": [1, 1]}, {"lengths": [9000], "counts": [1]}]
)
def test_an_edited_histogram_is_refused(change):
    saved = planned().to_dict()
    with pytest.raises(lm.InputError, match=r"rising lengths|fit its sequences"):
        lm.load_plan(saved | {"data": saved["data"] | change})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": [5, 9000]}, r"lengths\[1\] is 9,000, longer than a sequence of 8,192: set oversize"),
        ({"lengths": []}, "lengths has no sample"),
        ({"lengths": [9000], "oversize": "drop"}, "no sample that fits"),
        ({"lengths": [3, 0]}, r"lengths\[1\] is 0"),
        ({"oversize": "alone"}, "oversize cannot be 'alone'"),
        ({"lengths": None, "oversize": "drop"}, "goes with lengths"),
    ],
)
def test_wrong_lengths_are_named(options, message):
    with pytest.raises(lm.InputError, match=message):
        planned(**options)


@pytest.mark.parametrize(
    ("options", "message"), [({"rank": 16}, "rank must be at most 15"), ({"rank": 0, "multiple": 4}, "from the plan")]
)
def test_a_wrong_sampler_is_named(options, message):
    with pytest.raises(lm.InputError, match=message):
        planned().sampler(**options)


def test_the_command_line_reads_a_file(tmp_path, capsys):
    (tmp_path / "sizes.csv").write_text("id,size\n" + "".join(f"{n},{size}\n" for n, size in enumerate(LENGTHS)))
    flags = f"--cluster 16xH100 --seq-len 8192 --global-batch 32 --lengths {tmp_path}/sizes.csv --column size --json"
    assert main(["train", "llama-3.1-8b", *flags.split()]) == 0
    assert json.loads(capsys.readouterr().out) == planned().to_dict()


def test_a_run_of_today_is_priced_on_the_same_samples():
    source = __file__.replace("tests/training/test_data.py", "examples/megatron.sh")
    better = lm.improve_training(source, "H100", lengths=LENGTHS, oversize="truncate")
    assert better.current.fill < 1
    assert better.gain == pytest.approx(better.plan.best.tokens_per_s / better.current.tokens_per_s)


def test_the_best_layout_for_full_rows_never_beats_the_plan():
    # Here the search for full rows hits on the better placement.
    lengths = np.random.default_rng(0).lognormal(6, 1, 20_000).astype(int).clip(1, 4096)
    job = {"seq_len": 4096, "global_batch": 96, "framework": "mindformers", "lengths": lengths}
    plan = lm.plan_training("llama-3.1-8b", "8xH100+16xA100", **job)
    speeds = [each.tokens_per_s for each in plan.candidates]
    assert speeds == sorted(speeds, reverse=True)
    assert plan.data.best_for_full_rows.tokens_per_s <= speeds[0]
    assert plan.best == plan.mixed.together
    assert plan.best == lm.estimate_training("llama-3.1-8b", "8xH100+16xA100", plan.best.layout, **job)
    assert plan.balance.lower_bound_s <= plan.best.step_s <= plan.balance.even.step_s
