"""Timelines against the closed forms, and against the rules that any schedule must keep."""

import json
import pickle

import numpy as np
import pytest

import loadmaster as lm


@pytest.mark.parametrize(("schedule", "chunks"), [("gpipe", 1), ("1f1b", 1), ("interleaved", 3)])
@pytest.mark.parametrize(("stages", "micro_batches"), [(1, 3), (2, 2), (4, 16), (5, 100)])
def test_equal_stages_have_the_closed_forms(schedule, chunks, stages, micro_batches):
    timeline = lm.simulate_pipeline(np.ones((chunks, stages)), micro_batches=micro_batches, schedule=schedule)
    assert timeline.step_s == 3 * (chunks * micro_batches + stages - 1)
    assert timeline.bubble_s == 3 * (stages - 1)
    later = np.arange(stages)[::-1]
    warm_up = {"gpipe": later + np.inf, "1f1b": later + 1, "interleaved": 2 * later + (chunks - 1) * stages + 1}
    assert timeline.in_flight == tuple(np.minimum(warm_up[schedule], chunks * micro_batches))


@pytest.mark.parametrize("seed", range(30))
def test_each_pass_starts_as_soon_as_its_stage_and_its_input_allow(seed):
    rng = np.random.default_rng(seed)
    stages, chunks, rounds = rng.integers(1, [6, 4, 4])
    forward_s, backward_s = rng.uniform(0.5, 3, (2, chunks, stages))
    schedule = "gpipe" if chunks == 1 and seed % 2 else None
    timeline = lm.simulate_pipeline(
        forward_s, backward_s, micro_batches=rounds * stages, schedule=schedule, delay_s=0.1
    )
    passes, delay_s = timeline.passes.tolist(), 0.1 * (stages > 1)
    ends = {
        (forward, chunk * stages + stage, batch): end for row in passes for stage, chunk, batch, forward, _, end in row
    }
    assert len(ends) == 2 * chunks * stages * rounds * stages
    assert timeline.step_s == max(ends.values())
    for row, in_flight in zip(passes, timeline.in_flight, strict=True):
        free = 0
        for stage, chunk, batch, forward, start, end in row:
            slot = chunk * stages + stage
            assert start == pytest.approx(
                max(free, ends.get((forward, slot + (-1 if forward else 1), batch), -1) + delay_s)
            )
            assert forward or start >= ends[True, slot, batch]
            assert end - start == pytest.approx((forward_s if forward else backward_s)[chunk, stage])
            free = end
        assert np.cumsum([1 if each[3] else -1 for each in row]).max() == in_flight


def test_a_plans_timeline_is_the_step_that_it_reports():
    job = {"seq_len": 8192, "global_batch": 128, "precision": "fp8"}
    plan = lm.plan_training("llama-3.1-70b", "64xH100", **job)
    for rank, candidate in enumerate(plan.candidates):
        assert plan.timeline(rank).step_s == pytest.approx(candidate.step_s, rel=1e-9)
    alone = lm.simulate_training("llama-3.1-70b", "64xH100", plan.best.layout, **job)
    assert (alone.passes == pickle.loads(pickle.dumps(plan.timeline())).passes).all()


def test_the_chart_and_the_trace(monkeypatch):
    monkeypatch.setenv("COLUMNS", "106")  # It leaves 80 for the chart.
    timeline = lm.simulate_pipeline([1, 1], [1, 1], micro_batches=1)
    assert f"{'F' * 20}{'.' * 40}{'B' * 20}  50.0%" in str(timeline)
    events = json.loads(json.dumps(timeline.to_trace()))["traceEvents"]
    assert [(each["name"], each["tid"], each["ts"]) for each in events] == [
        ("F0", 0, 0),
        ("B0", 0, 3e6),
        ("F0", 1, 1e6),
        ("B0", 1, 2e6),
    ]


@pytest.mark.parametrize(
    ("times", "options", "message"),
    [
        ([[]], {}, "an entry for each stage"),
        ([[[1, 2], [1]]], {}, "equal rows"),
        ([[1, -1]], {}, "forward_s.1. must be"),
        ([[1, np.nan]], {}, "forward_s.1. must be"),
        ([[0, 0]], {}, "all zero"),
        ([[1, 1], [2]], {}, "the shape of forward_s"),
        ([[1, 1]], {"schedule": "interleaved"}, "only interleaved has"),
        ([[[1] * 4] * 2], {"micro_batches": 9}, "12 would do"),
        ([[1, 1]], {"micro_batches": 2**26}, "a timeline has at most"),
    ],
)
def test_bad_input_is_named(times, options, message):
    with pytest.raises(lm.InputError, match=message):
        lm.simulate_pipeline(*times, **{"micro_batches": 4} | options)
