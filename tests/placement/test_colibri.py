"""The cases of colibri's own planner, and its settings. Where we differ on purpose, the test says how."""

import os
import random
import shutil
import subprocess

import pytest
from printed import in_full
from processes import posix_only

import loadmaster as lm

GB = 10**9


def settings(plan):
    return {one.name: one.value for one in plan.settings}


def test_the_toy_s_sizes(toy):
    checkpoint = lm.Checkpoint.load(toy)
    sizes = (checkpoint.dense_bytes, checkpoint.expert_bytes, checkpoint.expert_count)
    assert (*sizes, checkpoint.layers[1].typical_expert_bytes) == (300, 120, 2, 60)


@pytest.mark.parametrize(("gpus", "pipe"), [(1, "1"), (2, "2")])
def test_the_toy_s_budgets(toy, machine, gpus, pipe):
    described = machine(32, *[10] * gpus, cores=24, sockets=2)
    plan = lm.plan_placement(toy, described, ram_cap="16GB", vram_cap="20GB", context=32)
    ram, vram = plan.tiers.ram, plan.tiers.vram
    assert (ram.budget_bytes, plan.cache_slots_per_layer) == (16 * GB, 2)
    assert ram.runtime_bytes + ram.kv_bytes == 3_700_008_192  # We list the KV cache apart.
    assert (vram.budget_bytes, vram.expert_bytes) == (8 * GB * gpus, 120)
    assert vram.dense_bytes == ram.copy_bytes == 200  # colibri leaves them in RAM, though every token reads them.
    assert "clamped" in plan.warnings[0]
    assert (settings(plan)["COLI_CUDA_PIPE"], settings(plan)["CUDA_DENSE"]) == (pipe, "1")
    assert (plan.machine.cores, plan.machine.sockets, settings(plan)["OMP_NUM_THREADS"]) == (24, 2, "24")


def test_a_gpu_that_is_not_there_is_dropped(toy, machine):
    plan = lm.plan_placement(toy, machine(32, 10), gpus=[1])
    assert plan.devices == ()
    assert "not detected" in plan.warnings[0]
    assert not [name for name in plan.environment() if "CUDA" in name or "GPU" in name]


def test_two_sockets_and_no_gpu(toy, machine):
    plan = lm.plan_placement(toy, machine(64, sockets=2))
    assert (plan.bottleneck, plan.hit_rate) == ("compute", 1)
    assert plan.environment() == {
        **{"COLI_POLICY": "quality", "OMP_NUM_THREADS": "16", "RAM_GB": "56.320", "CTX": "4096"},
        **{"DRAFT": "0", "COLI_NUMA": "1", "PIN_GB": "all"},
    }  # No OMP_PROC_BIND or OMP_PLACES, which confined every thread to one core.
    assert "numactl --interleave=all" in plan.hints[0]
    assert "numactl" not in plan.export()
    assert not lm.plan_placement(toy, machine(64, 10, sockets=2)).hints


@pytest.mark.parametrize("fields", [{"sockets": 1}, {"sockets": 2, "os": "windows"}])
def test_numa_is_for_linux_on_several_sockets(toy, machine, fields):
    assert "COLI_NUMA" not in lm.plan_placement(toy, machine(64, **fields)).environment()


def test_the_user_s_variables_win_and_are_not_changed(toy, machine):
    user = {"DRAFT": "3", "COLI_NUMA": "0", "RAM_GB": "", "HOME": "/home/me"}
    before = dict(user)
    assert lm.plan_placement(toy, machine(64, sockets=2)).environment(user).items() > user.items()
    assert user == before


def test_four_large_experts_on_a_small_machine(experts, machine):
    """colibri takes 4 GB for 8, and calls it disk-bound. Its own runtime does not fit there, so we refuse."""
    checkpoint = experts(layers=1, count=4, expert_bytes=3 * GB, top_k=2, shards=4)
    with pytest.raises(lm.InfeasibleError, match="short of RAM") as refusal:
        lm.plan_placement(checkpoint, machine(4))
    needs = GB + 3.7 * GB + 64 * 3 * GB + 4096 * (2 * 6 + 2 * 8) * 4
    assert refusal.value.overshoot_bytes == needs - 0.88 * 4 * GB

    plan = lm.plan_placement(checkpoint, machine(230))
    assert (plan.bottleneck, plan.hit_rate, settings(plan)["DRAFT"]) == ("disk", 0.25, "0")


def test_cold_experts(moe, machine):
    plan = lm.plan_placement(moe, machine(16))
    assert (settings(plan)["PIPE"], settings(plan)["DRAFT"]) == ("1", "0")
    assert "are cold" in plan.warnings[0]
    assert "PIPE" not in settings(lm.plan_placement(moe, machine(16, 6)))


def test_nothing_is_pinned_whole_while_any_expert_is_cold(moe, machine):
    roomy = lm.plan_placement(moe, machine(64)).tiers.ram
    needed = roomy.weight_bytes + roomy.kv_bytes + roomy.runtime_bytes
    assert settings(lm.plan_placement(moe, machine(64), ram_cap=needed))["PIN_GB"] == "all"
    short = lm.plan_placement(moe, machine(64), ram_cap=needed - 1)
    assert (short.hit_rate > 0.99, short.tiers.disk.expert_count, "PIN_GB" in settings(short)) == (True, 1, False)


def test_drafting_stays_on_when_memory_is_the_limit(moe, machine):
    plan = lm.plan_placement(moe, machine(64, ram_bandwidth="5GB/s"))
    assert (plan.bottleneck, "DRAFT" in settings(plan)) == ("memory", False)


def test_warnings_come_in_order(moe, machine):
    plan = lm.plan_placement(moe, machine(7.3, 4), gpus="0,3", vram_cap="9GB")
    for warning, words in zip(plan.warnings[:4], ("no room", "not detected", "clamped", "cold"), strict=True):
        assert words in warning


@pytest.mark.parametrize(
    ("policy", "preserving", "repin"),
    [("quality", "yes", None), ("balanced", "yes", "64"), ("experimental-fast", "no", None)],
)
def test_policies_change_no_budget(moe, machine, policy, preserving, repin):
    plan = lm.plan_placement(moe, machine(16, 12), policy=policy)
    assert plan.tiers == lm.plan_placement(moe, machine(16, 12)).tiers
    assert (settings(plan)["COLI_POLICY"], settings(plan).get("REPIN")) == (policy, repin)
    assert plan.quality_preserving == (preserving == "yes")
    for words in (f"quality-preserving {preserving}", "0:card0", "hit rate", "auto-tune", "Warnings:"):
        assert words in in_full(plan)


def test_an_unknown_policy(toy, machine):
    with pytest.raises(ValueError, match="unknown policy 'fast'"):
        lm.plan_placement(toy, machine(16), policy="fast")


def test_the_gpu_block(moe, machine):
    one, two = lm.plan_placement(moe, machine(16, 12)), lm.plan_placement(moe, machine(16, 1, 12, 12))
    block = {"COLI_CUDA": "1", "CUDA_DENSE": "1", "CUDA_RELEASE_HOST": "1"}
    assert one.environment().items() >= (block | {"COLI_GPU": "0", "CUDA_EXPERT_GB": "9.500"}).items()
    assert two.environment().items() >= (block | {"COLI_GPUS": "1,2", "CUDA_EXPERT_GB": "19.500"}).items()
    assert "COLI_GPUS" not in two.environment({"COLI_GPU": "2"})
    assert "COLI_GPU" not in one.environment({"COLI_GPUS": "2"})
    assert ("PIN_GB" in one.environment(), one.environment({"PIN": "stats.txt"})["PIN_GB"]) == (False, "9.500")
    for without in (one.environment(cuda=False), one.environment({"COLI_CUDA": "0"})):
        assert without["RAM_GB"] == "14.080"
        assert not [name for name, value in without.items() if ("CUDA" in name or "GPU" in name) and value != "0"]


def test_a_gpu_with_no_room_gets_no_block(moe, machine):
    assert "COLI_CUDA" not in lm.plan_placement(moe, machine(16, 2)).environment()


def test_dense_weights_that_do_not_fit_leave_the_gpu_to_experts(moe, machine):
    plan = lm.plan_placement(moe, machine(16, 2.3))
    assert (plan.tiers.vram.dense_bytes, plan.tiers.vram.expert_count, "CUDA_DENSE" in settings(plan)) == (0, 12, False)


def test_unified_memory_is_one_pool(moe):
    plan = lm.plan_placement(moe, {"ram": "32GiB", "gpus": "M2 Max"})
    assert (plan.tiers.vram.weight_bytes, plan.tiers.ram.budget_bytes) == (0, 32 * 2**30 * 2 // 3)
    assert (settings(plan)["COLI_METAL"], settings(plan)["COLI_NO_OMP_TUNE"]) == ("1", "1")
    assert "COLI_CUDA" not in settings(plan)


def test_an_fp8_cache(moe, machine):
    full, small = (lm.plan_placement(moe, machine(16, 12), kv_type=kind) for kind in ("f32", "fp8"))
    assert small.tiers.ram.kv_bytes == pytest.approx(full.tiers.ram.kv_bytes / 3.9, rel=0.01)
    assert (settings(small)["KV8"], "COLI_CUDA_PIPE" in settings(small)) == ("1", False)


@pytest.mark.parametrize(
    ("checkpoint", "words"),
    [("mixtral-8x7b:fp8", "cannot run mixtral"), ("qwen3-30b-a3b:bf16", "ignores most"), ("phi-4:Q8_0", "this GGUF")],
)
def test_a_family_that_it_cannot_run_still_gets_its_tiers(machine, checkpoint, words):
    plan = lm.plan_placement(checkpoint, machine(128), engine="colibri")
    assert words in plan.warnings[0]
    assert plan.tiers.ram.weight_bytes == plan.checkpoint.model_bytes


@posix_only
@pytest.mark.parametrize("shell", ["sh", "bash", "dash", "zsh"])
@pytest.mark.parametrize("template", ['eval "$1"', "eval $1"])
def test_a_shell_gets_from_the_export_what_environment_gives(moe, machine, tmp_path, shell, template):
    if not (program := shutil.which(shell)):
        pytest.skip(f"needs {shell}")
    nasty = {"CUDA_VISIBLE_DEVICES": "0,1'\"};$(touch x)`touch x`\\"}
    plans = [lm.plan_placement(moe, machine(16, *vram, environment=nasty)) for vram in ((), (12,), (12, 12))]
    choices = [("COLI_CUDA", "0"), ("COLI_GPU", "1"), ("COLI_GPUS", ""), ("PIN", "a b"), ("PIN_GB", "2"), ("DRAFT", "")]
    draw = random.Random(0)
    for _ in range(15):
        plan, user = draw.choice(plans), dict(draw.sample(choices, draw.randint(0, 3))) | {"PATH": os.environ["PATH"]}
        command = [program, "-euc", f"{template}; env", shell, plan.export()]
        lines = subprocess.run(command, env=user, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
        found = dict(line.split("=", 1) for line in lines.splitlines())
        shell_s_own = ("PWD", "OLDPWD", "SHLVL", "_", "LOGNAME", "HOME")
        assert {name: value for name, value in found.items() if name not in shell_s_own} == plan.environment(user)
    assert not list(tmp_path.iterdir())


def test_each_binary_gets_its_own_context_and_limits(machine):
    plan = lm.plan_placement("qwen3-30b-a3b:bf16", machine(128), context=8192)
    assert (settings(plan)["Q36_MAXT"], "CTX" in settings(plan)) == ("8192", False)
    for options, cause in ({"kv_type": "fp8"}, "keeps its cache in f32"), ({"context": 2**18 + 1}, "at most 262,144"):
        with pytest.raises(lm.InputError, match=cause):
            lm.plan_placement("qwen3-30b-a3b:bf16", machine(128), **options)


@pytest.mark.parametrize(
    ("config", "elements"),
    [
        # The draft layer has latents, and only the layers with their own indexer have its keys.
        (
            {"model_type": "glm_moe_dsa", "kv_lora_rank": 512, "indexer_types": ["full", "shared"]},
            4096 * (3 * 576 + 128),
        ),
        ({"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": None}, 4096 * 3 * 576),
        (
            {
                "model_type": "flint",
                "num_attention_heads": 2,
                "head_dim": 8,
                "sliding_window": 16,
                "index_head_dim": None,
            },
            4096 * 2 * 32,  # No window, and no draft layer.
        ),
    ],
)
def test_the_cache_is_the_binary_s(sparse, tmp_path, machine, config, elements):
    folder = sparse.write_safetensors(
        tmp_path, {"embed_tokens.weight": 8}, {"num_hidden_layers": 2, "index_head_dim": 128} | config
    )
    assert lm.plan_placement(folder, machine(64)).tiers.ram.kv_bytes == 4 * elements


def test_tables_of_n_grams_stay_on_the_disk(sparse, tmp_path, machine):
    tensors = {"embed.weight": GB, "layers.0.engram.embed.weight": 200 * GB, "layers.0.attn.wo.weight": GB}
    folder = sparse.write_safetensors(tmp_path, tensors, {"model_type": "deepseek_v41", "num_hidden_layers": 1})
    tiers = lm.plan_placement(folder, machine(16)).tiers
    assert (tiers.ram.weight_bytes, tiers.disk.weight_bytes) == (2 * GB, 200 * GB)


def test_each_gpu_must_hold_an_equal_share_of_the_dense_weights(moe, machine):
    even, uneven = (lm.plan_placement(moe, machine(64, 24, small)) for small in (4, 2.1))
    assert [gpu.dense_bytes for gpu in even.devices] == [GB // 4, GB // 4]
    assert (settings(uneven)["COLI_GPU"], uneven.devices[0].dense_bytes) == ("0", GB // 2)
