"""A result of every kind that has a report, at a usual size and at an awkward one."""

import warnings
from pathlib import Path

import numpy as np

import loadmaster as lm

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = ("<script>alert(1)</script>", "=SUM(A1)", "\"><img src=x> & 'co'")
FLEET = {"A100": 256, "H100": 64}


def lengths(count, longest=8192):
    return np.random.default_rng(0).lognormal(6.5, 1, count).astype(int).clip(1, longest)


def training(model="llama-3.1-70b", cluster="64xH100", **options):
    return lm.plan_training(model, cluster, **{"seq_len": 8192, "global_batch": 128, "top": 5} | options)


def long_pipeline():
    config = {"model_type": "llama", "num_hidden_layers": 1024, "hidden_size": 1024, "num_attention_heads": 8}
    model = lm.Model.from_dict(config | {"intermediate_size": 4096, "vocab_size": 32000})
    return training(model, "512xH100", global_batch=1024, top=1, pp=512, vpp=1, micro_batch=1, placement="even")


def epoch(count=50_000):
    return lm.PackedBatchSampler(lengths(count), 8192, num_replicas=8, rank=0, cost_model="llama-3.1-8b").plan


def named_workflow(folder):
    """Its stages have names that a browser or a spreadsheet would run."""
    quoted = ['"' + name.replace('"', '""') + '"' for name in NAMES]
    rows = [f"{name},A100,1,{index + 1}" for index, name in enumerate(quoted)]
    (folder / "profiles.csv").write_text("\n".join(["stage,gpu,devices,latency_s", *rows]))
    stages = [{"name": name, "units": 8} for name in NAMES]
    described = {"profiles": str(folder / "profiles.csv"), "gpus": {"A100": {"price_per_hour": 1.5}}, "stages": stages}
    return lm.Workflow.from_dict({"name": NAMES[0], **described})


def swept(planner, fixed, **grid):
    return lm.sweep({"planner": planner, "fixed": fixed, "grid": grid})


def sweep_of(planner, grid, rows):
    """A table with made-up figures. Each row is its point, and its figures or else the reason that it has none."""

    def row(point, outcome):
        rest = {"status": "infeasible", "reason": outcome} if isinstance(outcome, str) else {"status": "ok", **outcome}
        return dict(zip(grid, point, strict=True)) | rest

    rows = [row(*each) for each in rows]
    return lm.Sweep.load({"format": "loadmaster.sweep/1", "planner": planner, "grid": grid, "rows": rows})


def wide_sweep(counts=300, prices=100):
    def outcome(gpus, cents):
        days = 4000 / gpus**0.85 * (1 + gpus * cents % 7 / 20)
        figures = {"days": days, "cost": days * 0.24 * gpus * cents, "step_s": 1, "step_low_s": 0.9, "step_high_s": 1.2}
        return figures if gpus > 160 else f"{gpus} GPUs are too few"

    points = ((8 * count, cents) for count in range(1, counts + 1) for cents in range(150, 150 + prices))
    return sweep_of("training", ["count", "cents"], ((point, outcome(*point)) for point in points))


def named_sweep():
    rows = [
        ((name, gpus), {"ttff_s": 60 / gpus + at, "gpus": gpus}) for at, name in enumerate(NAMES) for gpus in (1, 2)
    ]
    return sweep_of("serving", ["workflow", NAMES[0]], [*rows, ((NAMES[1], 0), NAMES[0])])


def makers(folder):
    """By name, a function that plans it."""
    machine, prices = EXAMPLES / "machine.yaml", {"H100": 2.5, "A100": 1.4}
    own_workflow = EXAMPLES / "workflow/workflow.yaml"
    sizing = {"seq_len": 4096, "global_batch": 512, "tokens": "500B", "deadline": "7 days", "budget": "60k"}
    traffic = {"input_tokens": 2000, "output_tokens": 400, "request_rate": 10}
    named_gpus = {"gpu": {"base": "H100", "name": NAMES[0] + "x" * 30}, "count": 8}
    return {
        "training": lambda: training(tokens="1T", price_per_gpu_hour=2.5, pp=4, vpp=1, global_batch=32),
        "mixed": lambda: training("llama-3.1-8b", "8xH100+16xA100", seq_len=4096, global_batch=96),
        "samples": lambda: training("llama-3.1-8b", "16xH100", lengths=lengths(20_000)),
        "long-pipeline": long_pipeline,
        "named-gpus": lambda: training("llama-3.2-1b", named_gpus),
        "improvement": lambda: lm.improve_training(EXAMPLES / "megatron.sh", "64xH100", top=3),
        "sizing": lambda: lm.size_cluster("llama-3.1-8b", prices, max_searches=8, **sizing),
        "predictions": lambda: lm.predict_runs(EXAMPLES / "logged_runs.csv"),
        "unmeasured": lambda: lm.predict_runs(EXAMPLES / "runs.csv"),
        "calibration": lambda: lm.calibrate(EXAMPLES / "logged_runs.csv"),
        "packing": lambda: lm.pack(lengths(100_000), 4096, oversize="truncate"),
        "epoch": epoch,
        "balance": lambda: lm.balance(lengths(100), 16),
        "batches": lambda: lm.BatchPlanner(ranks=16, seq_len=16384).plan(lengths(160), costs=lengths(160) ** 2.0),
        "micro-batches": lambda: lm.micro_batches(lengths(200), 16384, cost_model="llama-3.1-8b"),
        "inference": lambda: lm.plan_inference(
            "qwen3-235b-a22b", [*prices], prices=prices, disaggregate=True, **traffic
        ),
        "replica": lambda: lm.estimate_inference("qwen3-8b", named_gpus, lm.Replica(tp=2), **traffic),
        "rag": lambda: lm.plan_serving(EXAMPLES / "rag.yaml", "16xH100").scale(600),
        "inference-sweep": lambda: swept("inference", {"model": "qwen3-32b", **traffic}, gpu=[*prices], tp=[1, 2, 8]),
        "context-groups": lambda: lm.context_groups(lengths(200), 16, 4096, cost_model="llama-3.1-8b"),
        "experts": lambda: lm.place_experts(EXAMPLES / "expert_loads.csv", gpus=8, slots=40, nodes=2, groups=4),
        "serving": lambda: lm.plan_serving("podcast", FLEET, solver="greedy"),
        "named-stages": lambda: lm.plan_serving(named_workflow(folder), {"A100": 16}),
        "frontier": lambda: lm.serving_frontier(own_workflow, {"A100": 32, "H100": 16}),
        "capacity": lambda: lm.plan_serving("podcast", FLEET, solver="greedy").scale(60),
        "placement": lambda: lm.plan_placement("deepseek-v3", machine, quantization="Q4_K_M"),
        "quantizations": lambda: lm.compare_quantizations("qwen3-235b-a22b", machine),
        "training-sweep": lambda: lm.sweep(EXAMPLES / "sweep.yaml"),
        "batches-sweep": lambda: swept(
            "batches", {"lengths": lengths(2000)}, capacity=[4096, 8192, 16384], ranks=[2, 8]
        ),
        "serving-sweep": lambda: swept("serving", {"workflow": own_workflow}, gpu=["A100", "H100"], count=[1, 8, 16]),
        "placement-sweep": lambda: swept(
            "placement",
            {"machine": machine},
            checkpoint=["qwen3-32b", "qwen3-235b-a22b"],
            quantization=["Q8_0", "Q4_K_M", "Q2_K"],
        ),
        "wide-sweep": wide_sweep,
        "named-sweep": named_sweep,
    }


def results(folder):
    """Each by its name."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lm.LoadmasterWarning)
        return {name: make() for name, make in makers(folder).items()}
