"""Whole searches over three types of GPU, and one estimate."""

import numpy as np
import pytest

import loadmaster as lm

PRICES = {"H100": 2.5, "H200": 3.2, "MI300X": 2.2}
MEANS = {"input_tokens": 4000, "output_tokens": 500}
_DRAW = np.random.default_rng(0)
TRACE = {name: _DRAW.lognormal(np.log(mean), 0.7, 100_000).astype(int) for name, mean in MEANS.items()}


@pytest.mark.parametrize(
    ("model", "lengths"), [("llama-3.1-70b", MEANS), ("deepseek-v3", MEANS), ("deepseek-v3", TRACE)]
)
def test_search(benchmark, case, note, model, lengths):
    case(model + (", a trace of 100,000" if lengths is TRACE else ""))
    job = {"request_rate": 20, "limits": {"ttft_s": 2, "tpot_s": 0.03}, "weights": "fp8", "prices": PRICES, **lengths}
    plan = benchmark(lm.plan_inference, model, [*PRICES], **job)
    assert plan.best.tpot_s <= 0.03
    note(f"{plan.searched} layouts")
