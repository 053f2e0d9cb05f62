"""Today's features: their defaults by hardware, what excludes them, and what `--from` makes of them."""

import pytest
from run_files import run_in, stated

import loadmaster as lm

EXPERTS, JOB = "qwen3-30b-a3b", {"seq_len": 4096, "global_batch": 256}
RUN = (
    "pretrain_gpt.py --seq-length 4096 --global-batch-size 256 --micro-batch-size 1 --bf16 --moe-permute-fusion "
    "--use-distributed-optimizer --expert-model-parallel-size 8"
)
FLEX = "--moe-token-dispatcher-type flex --moe-flex-dispatcher-backend"


def plan(gpu="H100", model=EXPERTS, **options):
    return lm.plan_training(model, f"32x{gpu}", **JOB, top=1, **options)


def improved(flags, gpu="H100", **options):
    return run_in(f"{RUN} {flags}", f"32x{gpu}", model=EXPERTS, **options)


@pytest.mark.parametrize(
    ("gpu", "options", "defaults"),
    [
        ("H100", {}, ("deepep", True, "partial", "tensorwise")),
        ("H100", {"precision": "fp8"}, ("deepep", True, "partial", "blockwise")),
        ("B200", {}, ("hybridep", True, "partial", "tensorwise")),
        ("GB200", {"precision": "fp8"}, ("hybridep", True, "full", "mxfp8")),
        ("A100", {}, ("deepep", True, "none", "tensorwise")),
        ("L40S", {"precision": "fp8"}, ("alltoall", False, "none", "tensorwise")),
        ("MI300X", {}, ("alltoall", False, "none", "tensorwise")),
        # A default gives way to what the user asks for.
        ("GB200", {"precision": "fp8", "dispatcher": "alltoall"}, ("alltoall", True, "partial", "mxfp8")),
        ("H100", {"recompute_modules": "moe"}, ("deepep", False, "none", "tensorwise")),
        ("H100", {"overlap": False}, ("deepep", False, "partial", "tensorwise")),
        ("H100", {"precision": "fp16"}, ("alltoall", False, "none", "tensorwise")),
        ("H100", {"lengths": [100, 900] * 4000}, ("deepep", False, "none", "tensorwise")),
        ("B200", {"framework": "megatron@0.15"}, ("deepep", False, "none", "tensorwise")),
        ("GB200", {"framework": "megatron@0.15"}, ("alltoall", False, "none", "tensorwise")),
        ("H100", {"framework": "torchtitan"}, ("deepep", False, "none", "tensorwise")),
        ("H100", {"framework": "torchtitan", "precision": "fp8"}, ("hybridep", False, "none", "tensorwise")),
        ("B200", {"framework": "torchtitan", "precision": "fp8"}, ("hybridep", False, "none", "mxfp8")),
    ],
    ids=range(17),
)
def test_defaults_are_those_of_a_tuned_run(gpu, options, defaults):
    layout = lm.Layout(ep=8, micro_batch=1, recompute="none")
    got = lm.estimate_training(EXPERTS, f"32x{gpu}", layout, **JOB, **options).settings
    assert (got.dispatcher, got.overlap_ep, got.cuda_graphs, got.fp8_recipe) == defaults


@pytest.mark.parametrize(
    ("gpu", "options", "instead"),
    [
        ("A100", {"ep": 16}, {"dispatcher": "alltoall"}),
        ("A100", {"ep": 8, "tp": 2, "expert_tp": 2}, {"dispatcher": "alltoall"}),
        ("GB200", {"ep": 8, "tp": 2, "expert_tp": 2, "precision": "fp8", "zero": 1}, {"cuda_graphs": "partial"}),
    ],
)
def test_a_layout_is_estimated_without_what_it_cannot_start_with(gpu, options, instead):
    found, told = plan(gpu, **options), plan(gpu, **options, **instead)
    assert (found.best, found.assumptions, found.export()) == (told.best, told.assumptions, told.export())
    assert run_in(found.export(), f"32x{gpu}").current.step_s == pytest.approx(found.best.step_s)


def test_the_assumptions_claim_no_overlap_that_the_best_layout_lacks():
    assert "overlapped traffic: DP, TP, CP, EP, PP" in plan(ep=8, pp=2, vpp=2, recompute="none").assumptions
    assert "overlapped traffic: DP, TP, CP, PP" in plan(ep=8, pp=2, vpp=1).assumptions


def test_no_dispatcher_is_assumed_where_no_tokens_travel():
    assumed = plan(framework="transformers", dispatcher="deepep").assumptions
    assert [line for line in assumed if "dispatcher" in line] == [
        "no expert parallelism, so no dispatcher; grouped products"
    ]


def test_several_types_of_gpu_get_what_all_of_them_have():
    layout = lm.Layout(ep=8, dp=8, stage_gpus=["H100", "L40S"])
    got = lm.estimate_training(EXPERTS, "8xH100+8xL40S", layout, **JOB, precision="fp8").settings
    assert (got.dispatcher, got.cuda_graphs, got.fp8_recipe) == ("alltoall", "none", "tensorwise")


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"gpu": "GB200", "dispatcher": "deepep"}, "does not run on the GB200: plan with hybridep or alltoall"),
        ({"gpu": "L40S", "dispatcher": "hybridep"}, "does not run on the L40S"),
        ({"dispatcher": "deepep", "precision": "fp16"}, "sends bf16, not fp16"),
        ({"dispatcher": "hybridep", "framework": "megatron@0.15"}, "needs version 0.16 or later"),
        ({"overlap_ep": True, "recompute_modules": "moe"}, "needs recompute_modules without moe"),
        ({"activation_offload": True, "recompute_modules": "moe"}, "needs recompute_modules without moe"),
        ({"cuda_graphs": "full"}, "needs Blackwell for experts"),
        ({"gpu": "B200", "cuda_graphs": "full", "dispatcher": "deepep"}, "needs dispatcher hybridep"),
        ({"cuda_graphs": "partial", "lengths": [100] * 20000}, "needs rows of one shape"),
        ({"precision": "fp8", "fp8_recipe": "delayed", "recompute_modules": "moe_act"}, "than delayed"),
        ({"precision": "fp8", "fp8_recipe": "delayed", "recompute": "selective"}, "this kind of recomputation"),
        ({"recompute_modules": "mla_up_proj"}, "needs latent attention"),
        ({"state_precision": "bf16", "optimizer": "muon"}, "needs adamw on the GPU"),
        ({"state_precision": "bf16", "zero": 0}, "ZeRO stage"),
        ({"model": "gpt-oss-20b", "cp_comm_type": "all_gather"}, "without attention sinks"),
        ({"model": "gemma-3-27b", "cp_comm_type": "a2a+p2p"}, "without sliding windows"),
        ({"framework": "torchtitan", "overlap_ep": True}, "torchtitan has no overlap_ep"),
        ({"framework": "torchtitan", "precision": "fp8", "dispatcher": "deepep"}, "cannot pad for fp8"),
        ({"framework": "torchtitan", "precision": "nvfp4", "gpu": "B200"}, "only for dense text models"),
        ({"framework": "transformers", "state_precision": "bf16", "grad_precision": "fp32"}, "grad_precision bf16"),
        ({"framework": "deepspeed", "state_precision": "bf16"}, "plan with state_precision mixed"),
        ({"framework": "mindformers", "cuda_graphs": "partial"}, "plan with cuda_graphs none"),
        ({"framework": "deepspeed", "precision": "mxfp8", "gpu": "B200"}, "has no precision mxfp8: plan with"),
        ({"overlap_ep": True, "lengths": [100] * 20000}, "needs whole sequences"),
    ],
    ids=range(24),
)
def test_what_excludes_each_other_is_refused(options, why):
    with pytest.raises(lm.InputError, match=why):
        plan(**options)


@pytest.mark.parametrize(("gpu", "ep", "values"), [("GB200", 32, ("32", "72", "1")), ("B200", 32, ("8", "8", "0"))])
def test_hybridep_is_told_of_the_nvlink_domains(gpu, ep, values):
    found = stated(plan(gpu, ep=ep).export())
    names = ("NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN", "NVLINK_DOMAIN_SIZE", "USE_MNNVL")
    assert tuple(found[name] for name in names) == values


@pytest.mark.parametrize(
    ("flags", "gpu", "settings"),
    [
        (f"{FLEX} hybridep", "GB200", {"dispatcher": "hybridep"}),
        (f"{FLEX} hybridep", "H100", {"dispatcher": "hybridep"}),
        ("--fp8-format e4m3 --fp8-recipe mxfp8", "B200", {"precision": "mxfp8"}),
        ("--fp8-format hybrid", "H100", {"precision": "fp8", "fp8_recipe": "delayed"}),
        ("--fp4-format e2m1", "B200", {"precision": "nvfp4"}),
        ("--cuda-graph-impl local --cuda-graph-scope attn", "A100", {"cuda_graphs": "partial"}),
        (
            "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16",
            "H100",
            {"state_precision": "bf16"},
        ),
        ("--fine-grained-activation-offloading --offload-modules moe_act", "H100", {"activation_offload": True}),
        ("--recompute-granularity selective --recompute-modules moe", "H100", {"recompute_modules": ("moe",)}),
    ],
)
def test_a_script_keeps_its_own_settings(flags, gpu, settings):
    result = improved(flags, gpu, recompute=["none", "selective"], ep=8)
    for estimate in (result.current, result.plan.best):
        assert {name: getattr(estimate.settings, name) for name in settings} == settings
    kept = {word for word in flags.split() if word.startswith("--") and "recompute" not in word and "scope" not in word}
    assert not kept & {change.name for change in result.changes}


def test_a_silent_script_has_megatrons_defaults_and_is_told_of_the_tuned_ones():
    result = improved("--moe-shared-expert-overlap", "GB200", ep=8, pp=1, precision="fp8", recompute="none")
    today, changes = result.current.settings, {change.name: change.new for change in result.changes}
    assert (today.dispatcher, today.overlap_ep, today.cuda_graphs) == ("alltoall", False, "none")
    wanted = {
        "--moe-flex-dispatcher-backend": "hybridep",
        "USE_MNNVL": "1",
        "--overlap-moe-expert-parallel-comm": "on",
        "--moe-shared-expert-overlap": "off",
        "--fp8-recipe": "mxfp8",
        "--cuda-graph-impl": "transformer_engine",
        "--cuda-graph-modules": "attn moe_router moe_preprocess",
        "--moe-mlp-glu-interleave-size": None,
    }
    assert {name: changes.get(name) for name in wanted} == wanted


def test_a_dispatcher_that_the_cluster_lacks_is_replaced():
    assert improved(f"{FLEX} deepep", "GB200").plan.settings.dispatcher == "hybridep"


@pytest.mark.parametrize(("kind", "kept"), [("a2a+p2p", "a2a+p2p"), ("a2a", "a2a"), ("all_gather", "p2p")])
def test_context_traffic_is_replaced_only_by_faster(kind, kept):
    model, tp = ("qwen3-30b-a3b", 1) if kind == kept else ("llama-3.1-70b", 8)  # Only the second crosses nodes.
    job = {"seq_len": 4096 if kind == kept else 65_536, "global_batch": 64, "tp": tp, "cp": 4}
    result = run_in(lm.plan_training(model, "64xH100", **job, cp_comm_type=kind).export(), "64xH100", **job)
    assert (result.plan.settings.cp_comm_type, result.gain >= 1) == (kept, True)


def test_fsdp_beside_the_experts_overlap_is_estimated_and_exported_without_graphs():
    layout = {"tp": 1, "cp": 1, "pp": 1, "ep": 8, "micro_batch": 1, "zero": 3, "dp_shard": 32, "recompute": "none"}
    default, ungraphed = plan("H200", **layout), plan("H200", **layout, cuda_graphs="none")
    assert (default.settings.cuda_graphs, default.best.settings.overlap_ep) == ("none", True)
    assert (default.best, default.export()) == (ungraphed.best, ungraphed.export())
    assert plan("H200", **layout, overlap_ep=False).best.settings.cuda_graphs == "partial"


@pytest.mark.parametrize(("zero", "overlaps"), [(1, False), (2, True), (3, True)])
def test_fsdp_overlaps_its_traffic_whatever_is_asked(zero, overlaps):
    layout = {"tp": 1, "cp": 1, "pp": 1, "micro_batch": 1, "zero": zero, "dp_shard": 32, "recompute": "none"}
    off, on = (plan(model="llama-3.1-8b", **layout, overlap=asked) for asked in (False, True))
    assert (off.best.step_s == on.best.step_s) == ("--overlap-grad-reduce" in off.export()) == overlaps
