"""Extreme and malformed values at everything public of inference."""

import pytest
from odd_calls import check_arguments, check_document

import loadmaster as lm

JOB = {"model": "gpt2", "gpu": "H100", "input_tokens": 100, "output_tokens": 10}
ENGINE = ("engine", "weights", "kv_dtype", "cached_share", "memory_utilization")
FIELDS = ("tp", "pp", "dp", "ep", "max_sequences", "max_batch_tokens")


@pytest.fixture(autouse=True)
def _apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def used(result):
    assert lm.load_plan(result.to_dict()) == result
    return str(result), result.export()


def test_estimate_inference():
    def estimated(**options):
        return used(lm.estimate_inference(**options))

    check_arguments(estimated, JOB | {"replica": lm.Replica(), "concurrency": 4}, ("requests", *ENGINE))
    check_arguments(lambda **rate: estimated(**JOB, replica=lm.Replica(), **rate), {"request_rate": 1})
    check_arguments(lambda **fields: estimated(**JOB, replica=lm.Replica(**fields), requests=9), {}, (*FIELDS, "role"))


def test_plan_inference():
    def planned(ttft_s=1, price=1, **options):
        return used(lm.plan_inference(**{"limits": {"ttft_s": ttft_s}, "prices": {"H100": price}} | options))

    others = ("limits", "ttft_s", "prices", "price", "utilization", "disaggregate", "top")
    check_arguments(planned, JOB | {"request_rate": 5}, (*others, *ENGINE, *FIELDS))


def test_a_saved_plan():
    def opened(saved):
        plan = lm.load_plan(saved)
        return str(plan), lm.report(plan), plan.export()

    saved = lm.plan_inference(**JOB, request_rate=5, top=1, tp=1, pp=1, limits={"tpot_s": 1}).to_dict()
    check_document(opened, saved, cases=300)


def test_a_stage_that_names_a_model():
    def scaled(**keys):
        return lm.plan_serving(
            {"gpus": {"H100": {}}, "stages": [{"name": "a", **keys}]}, "1xH100", objective="time"
        ).scale(9)

    check_arguments(scaled, {"model": "gpt2", "input_tokens": 9, "output_tokens": 9}, ("weights", "engine", "limits"))
