"""A small job for each planner. Run as a script, it prints a digest of their results, and needs only loadmaster."""

import hashlib
import json

import loadmaster as lm

LENGTHS = [1 + index * index % 499 for index in range(3000)]
MACHINE = {"ram": "64GB", "cores": 16, "gpus": "2x RTX 3060"}


def training():
    plan = lm.plan_training("qwen3-8b", "16xH100+8xA100", seq_len=4096, global_batch=48, top=2)
    from_data = lm.plan_training("llama-3.2-1b", "4xA100", seq_len=512, global_batch=16, lengths=LENGTHS, top=1)
    return plan.to_dict(), from_data.to_dict(), from_data.export()


def batches():
    sampler = lm.PackedBatchSampler(LENGTHS, 512, num_replicas=4, rank=1)
    rows = [{"input_ids": [1] * LENGTHS[index]} for index in next(iter(sampler))]
    plans = (
        lm.pack(LENGTHS * 40, 512),
        lm.pack(LENGTHS[:100], 512, effort="thorough"),
        lm.balance(LENGTHS, 64),
        lm.BatchPlanner(8, 4096, cost_model="gpt2").plan(LENGTHS[:500]),
        lm.micro_batches(LENGTHS[:100], 2048),
        sampler.plan,
    )
    positions = lm.PackedCollator(return_tensors="np")(rows)["position_ids"].tolist()
    return [plan.to_dict() for plan in plans], sampler.state_dict(), positions


def inference():
    job = {"input_tokens": LENGTHS, "output_tokens": 200, "limits": {"ttft_p99_s": 1}, "disaggregate": True}
    plan = lm.plan_inference("qwen3-30b-a3b", ["H100", "L40S"], request_rate=40, **job)
    return plan.to_dict(), plan.export()


def serving():
    plan = lm.plan_serving("podcast", "12xA100+4xH100")
    return plan.to_dict(), plan.scale(5).to_dict(), lm.serving_frontier("chat", "8xA100", points=6).to_dict()


def placement():
    plan = lm.plan_placement("qwen3-30b-a3b:Q4_K_M", MACHINE)
    return plan.to_dict(), plan.export(), lm.report(plan)


def sweep(workers=2):
    fixed = {"model": "gpt2", "seq_len": 1024}
    grid = {"cluster": ["2xA100", "8xH100"], "global_batch": [16, 32, 48, 64, 96, 128]}
    return lm.sweep({"planner": "training", "fixed": fixed, "grid": grid}, workers=workers).to_dict()


JOBS = (training, batches, inference, serving, placement, sweep)


def digest(*, first=0):
    """Of every job's results, whichever is run first."""
    results = {job.__name__: job() for job in JOBS[first:] + JOBS[:first]}
    return hashlib.sha256(json.dumps(results, sort_keys=True).encode()).hexdigest()


if __name__ == "__main__":
    print(digest())
