"""A default plan leaves memory to spare, on the GPU and on its host, through every way of asking for one."""

import itertools

import pytest
from printed import in_full

import loadmaster as lm

GIB = 2**30
JOB = {"seq_len": 8192, "global_batch": 128}
ONE_LAYOUT = {"seq_len": 1024, "global_batch": 1, "framework": "deepspeed", "zero": 1, "recompute": "full"}


def spare(estimate):
    return 1 - estimate.peak_bytes / estimate.capacity_bytes


def leaving(share, count=1, job=ONE_LAYOUT):
    """A cluster on which one GPU's only layout leaves so much free."""
    need = lm.plan_training("llama-3.2-1b", "1xA100", **job).best.peak_bytes
    return {"gpu": {"base": "A100", "visible_memory": f"{int(need / (1 - share))}B"}, "count": count}


@pytest.mark.parametrize("framework", ["megatron", "torchtitan", "deepspeed", "mindformers"])
@pytest.mark.parametrize("cluster", ["64xH100", "64xH100+64xA100-40GB"])
def test_every_listed_layout_leaves_eight_percent_of_each_gpu(framework, cluster):
    plan = lm.plan_training("llama-3.1-70b", cluster, **JOB, framework=framework)
    memory = {group.gpu.name: group.gpu.memory_bytes for group in plan.cluster.groups}
    for each in filter(None, (*plan.candidates, plan.baseline)):
        gpus = each.layout.stage_gpus or ["H100-SXM"] * each.layout.pp
        assert all(stage.total_bytes <= 0.92 * memory[gpu] for stage, gpu in zip(each.memory, gpus, strict=True))
    assert plan.margin == 0.08
    assert "only just" not in in_full(plan)


def test_it_is_the_fastest_layout_that_does():
    grid = {"tp": [1, 2, 4], "pp": [1, 2], "micro_batch": [1, 2, 4], "recompute": ["none", "full"]}
    job, pins = {"seq_len": 6144, "global_batch": 32}, {"zero": 1, "cp": 1, "vpp": 1, "sequence_parallel": False}
    layouts = (
        lm.Layout(**dict(zip(grid, values, strict=True)), **pins) for values in itertools.product(*grid.values())
    )
    every = [lm.estimate_training("llama-3.1-8b", "8xH100", layout, **job) for layout in layouts]
    best, brimming = (
        lm.plan_training("llama-3.1-8b", "8xH100", **job, **grid, **pins, placement="even", headroom=headroom).best
        for headroom in (None, 0)
    )
    assert best.step_s == min(each.step_s for each in every if spare(each) >= 0.08)
    assert brimming.step_s == min(each.step_s for each in every if each.fits)


@pytest.mark.parametrize(("share", "margin"), [(0.09, 0.08), (0.06, 0.05), (0.03, 0.02), (0.001, 0)])
def test_a_job_that_leaves_less_is_planned_and_says_so(share, margin):
    plan = lm.plan_training("llama-3.2-1b", leaving(share), **ONE_LAYOUT)
    assert (plan.margin, plan.best.fits) == (margin, True)
    assert ("only just fits" in str(plan.best)) == ("only just fits" in plan.assumptions[0]) == (share < 0.05)
    assert lm.load_plan(plan.to_dict()) == plan


def test_a_slower_layout_with_five_percent_beats_a_faster_one_with_less():
    job = ONE_LAYOUT | {"seq_len": 256}
    cluster = leaving(0.055, job=job)
    best, brimming = (
        lm.plan_training("llama-3.2-1b", cluster, **job | {"recompute": None}, headroom=headroom).best
        for headroom in (None, "0")
    )
    assert spare(brimming) < 0.05 < spare(best)
    assert brimming.step_s < best.step_s


def test_a_given_headroom_wins():
    plan = lm.plan_training("llama-3.1-70b", "64xH100", **JOB, headroom="1GiB")
    assert GIB <= plan.best.capacity_bytes - plan.best.peak_bytes < 0.08 * plan.best.capacity_bytes
    with pytest.raises(lm.InfeasibleError, match=r"too much to leave 1\.0 GiB free"):
        lm.plan_training("llama-3.2-1b", leaving(0.01), **ONE_LAYOUT, headroom="1GiB")


def test_sizing_takes_more_gpus_before_it_takes_a_tight_fit():
    job = ONE_LAYOUT | {"global_batch": 8, "micro_batch": 1}

    def sized(count, **options):
        return lm.size_cluster("llama-3.2-1b", leaving(0.01, count, job), **job, tokens="1M", deadline="9d", **options)

    assert (sized(8).best.gpus, sized(8, headroom=0).best.gpus, sized(1).best.gpus) == (2, 1, 1)
    assert spare(sized(8).plan.best) >= 0.05
    assert "only just fits" in str(sized(1))


def test_sweeps_and_improvements_follow_the_same_rule():
    best = lm.plan_training("llama-3.1-70b", "64xH100", **JOB).best
    fixed = {"model": "llama-3.1-70b", "cluster": "64xH100", **JOB}
    (row,) = lm.sweep({"planner": "training", "fixed": fixed, "grid": {"top": [1]}}).rows
    assert row["peak_bytes"] == best.peak_bytes
    assert spare(lm.improve_training("examples/megatron.sh", "H100").plan.best) >= 0.08


def test_offloading_must_fit_the_ram_of_a_node():
    job = {"seq_len": 2048, "global_batch": 8, "framework": "deepspeed", "offload": "parameters"}
    node_bytes = 8 * lm.estimate_training("llama-3.1-405b", "8xH100", lm.Layout(), **job).memory[0].host_bytes
    enough, too_little = ({"gpu": "H100", "count": 8, "ram": f"{int(node_bytes / use)}B"} for use in (0.89, 0.91))
    best = lm.plan_training("llama-3.1-405b", enough, **job).best
    for cluster in ("8xH100", too_little):
        assert not lm.estimate_training("llama-3.1-405b", cluster, best.layout, **job).fits
        with pytest.raises(lm.InfeasibleError, match=r"needs 7,559\.6 GiB of RAM in a node"):
            lm.plan_training("llama-3.1-405b", cluster, **job)


def test_more_nodes_bring_more_ram():
    job = {"seq_len": 2048, "global_batch": 64, "framework": "deepspeed", "offload": "parameters"}
    with pytest.raises(lm.InfeasibleError) as refusal:
        lm.plan_training("llama-3.1-405b", "8xH100", **job)
    assert refusal.value.fewest_gpus == 64
    assert 8 * lm.plan_training("llama-3.1-405b", "64xH100", **job).best.memory[0].host_bytes < 2048 * GIB


@pytest.mark.parametrize(
    ("model", "cluster", "options", "named"),
    [
        ("llama-3.1-8b", "1xRTX-4090", {"seq_len": 16384, "lora_rank": 8, "quantization": 4}, {"loss": "chunked"}),
        ("llama-3.1-8b", "1xRTX-4090", {"seq_len": 16384, "lora_rank": 8, "quantization": 4}, {"seq_len": 8192}),
        ("qwen3-32b", "1xL40S", {"lora_rank": 8}, {"quantization": "nf4"}),
        ("llama-3.1-8b", "8xA100", {"optimizer": "adamw-8bit"}, {"optimizer": "adamw"}),
        ("llama-3.1-8b", "1xL40S", {"framework": "deepspeed"}, {"offload": "optimizer"}),
        ("llama-3.2-1b", "1xA100", {"seq_len": 16384, "attention": "plain"}, {"attention": "flash2"}),
        (
            "llama-3.1-8b",
            "8xL40S",
            {"seq_len": 32768, "framework": "torchtitan", "precision": "fp32"},
            {"precision": "bf16"},
        ),
        (
            "mistral-7b",
            "1xH200",
            {"seq_len": 1024, "framework": "megatron", "headroom": "20GiB"},
            {"grad_precision": "bf16"},
        ),
    ],
)
def test_what_does_not_fit_names_changes_that_do(model, cluster, options, named):
    job = {"seq_len": 2048, "global_batch": 8, "framework": "transformers"} | options
    with pytest.raises(lm.InfeasibleError) as refusal:
        lm.plan_training(model, cluster, **job)
    ((name, value),) = named.items()
    need = lm.plan_training(model, cluster, **job | named).best.peak_bytes
    assert f"with {name}={value} ({need / GIB:.1f} GiB)" in str(refusal.value)
    assert ("adamw-8bit, transformers cannot shard" in str(refusal.value)) == ("optimizer" in options)


def test_a_gpu_that_shares_the_ram_has_none_to_offload_to():
    with pytest.raises(lm.InfeasibleError, match="has none beside its GPUs' memory"):
        lm.plan_training(
            "llama-3.2-1b", "1xGB10", seq_len=512, global_batch=8, framework="deepspeed", offload="optimizer"
        )


def test_more_gpus_are_no_remedy_for_a_model_that_the_framework_lacks():
    with pytest.raises(lm.InputError, match="nanotron cannot build mixtral-8x22b"):
        lm.plan_training("mixtral-8x22b", "8xA100+8xH100", seq_len=4096, global_batch=16, framework="nanotron")
