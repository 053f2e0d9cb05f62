"""The `llama-server` command. `tests/heavy/test_llama_cpp.py` has the engine itself price it."""

import shlex
import subprocess

import msgspec
import pytest
from processes import posix_only

import loadmaster as lm

MIB = 2**20


def flags(plan):
    return {one.name: one.value for one in plan.settings}


def held_mib(plan):
    return [((gpu.dense_bytes + gpu.expert_bytes) // MIB, gpu.kv_bytes // MIB) for gpu in plan.devices]


def test_figures_that_the_engine_printed(gguf, machine):
    one = lm.plan_placement(gguf, machine(64, 6.9), context=8192)
    assert (flags(one)["-ncmoe"], held_mib(one), one.tiers.ram.weight_bytes // MIB) == ("36", [(4457, 768)], 11699)
    two = lm.plan_placement(gguf, machine(64, 6.8, 5.4), context=8192)
    assert (flags(two)["-ncmoe"], flags(two)["-ts"], held_mib(two)) == ("24", "37,12", [(4624, 592), (3721, 176)])


def test_the_whole_command(gguf, machine):
    plan = lm.plan_placement(gguf, machine(64, 6.9), context=8192, kv_type="f16")
    rest = "-c 8192 -np 1 -t 16 -ctk f16 -ctv f16 -fa on -ub 512 -fit off -ngl 49 -ncmoe 36 -sm none -mg 0"
    assert plan.command == ("llama-server", "-m", str(gguf), *rest.split())
    assert shlex.split(plan.export()) == list(plan.command)
    assert plan.speed.tokens_per_s > plan.baseline_tokens_per_s


@pytest.mark.parametrize(
    ("vram_gb", "options", "expected"),
    [
        ((), {}, {"-ngl": "0", "-dev": "none", "-ncmoe": None}),
        ((24,), {"gpus": "none"}, {"-ngl": "0", "-dev": "none"}),
        ((24,), {}, {"-ngl": "49", "-ncmoe": None, "-mg": "0"}),
        ((8, 24), {}, {"-ngl": "49", "-ncmoe": None, "-mg": "1", "-ts": None}),
        ((12, 12), {}, {"-ngl": "49", "-ncmoe": None, "-ts": "30,19"}),
        ((12, 12, 12), {"gpus": [2, 1]}, {"-ts": "0,30,19"}),
        ((1.6,), {}, {"-ngl": "16", "-ncmoe": "48"}),
    ],
)
def test_offloading(gguf, machine, vram_gb, options, expected):
    given = flags(lm.plan_placement(gguf, machine(64, *vram_gb), **options))
    assert {name: given.get(name) for name in expected} == expected


def test_the_fastest_gpu_that_holds_it_all_is_used_alone(gguf):
    plan = lm.plan_placement(gguf, {"ram": "32GB", "gpus": "RTX 3090 + RTX 5090 + RTX 4090"})
    assert [gpu.layer_count for gpu in plan.devices] == [0, 49, 0]


def test_one_maker_s_gpus_are_used(gguf):
    plan = lm.plan_placement(gguf, {"ram": "32GB", "gpus": "RTX 3060 + RX 7900 XTX"})
    assert [gpu.name for gpu in plan.devices] == ["RX 7900 XTX"]
    assert "0:RTX 3060 is left out" in plan.warnings[0]
    assert flags(plan)["-mg"] == "0"  # A build for AMD's GPUs does not count NVIDIA's.


def test_the_faster_maker_is_chosen_though_it_has_less_memory():
    plan = lm.plan_placement("phi-4:Q4_K_M", {"ram": "32GB", "gpus": "RX 9060 XT 16GB + RTX 3080 Ti"})
    assert [gpu.name for gpu in plan.devices] == ["RTX 3080 Ti"]


def test_a_fast_card_is_filled_before_a_slow_one_that_could_hold_it_all():
    plan = lm.plan_placement("phi-4:Q6_K", {"ram": "64GiB", "gpus": "RTX 4060 Ti 16GB + RTX 3080 Ti"}, context=8192)
    slow, fast = plan.devices
    assert 0 < slow.layer_count < fast.layer_count / 2


@pytest.mark.parametrize("ram_gib", [6, 16, 64])
def test_context_checkpoints_and_cached_prompts_fit_the_ram(ram_gib):
    plan = lm.plan_placement("gemma-3-27b:Q4_K_M", {"ram": f"{ram_gib}GiB", "gpus": "RTX 4090"}, context=32768)
    ram, given = plan.tiers.ram, flags(plan)
    kept_bytes = int(given["-ctxcp"]) * 416 * MIB + int(given.get("-cram", 8192)) * MIB
    left_bytes = ram.budget_bytes - ram.weight_bytes - ram.kv_bytes - ram.runtime_bytes - kept_bytes
    assert 0 <= left_bytes < MIB or (left_bytes > 0 and given["-ctxcp"] == "32" and "-cram" not in given)
    assert 0 < int(given["-ctxcp"]) <= 32
    assert plan.largest_context <= 131_072


@pytest.mark.parametrize(
    ("shapes", "gpus", "kv_type", "cause"),
    [
        ({"head_dim": 80}, [], "q8_0", "do not divide the model's head size of 80"),
        ({"head_dim": 160}, "RTX 4090", "q8_0", "CUDA has no flash attention for heads of 160"),
        ({}, "RTX 4090", "iq4_nl", "CUDA has no attention kernel"),
        ({}, "RX 7900 XTX", "iq4_nl", "HIP has no attention kernel"),
        ({}, "M4 Max", "f8_e4m3", "Metal has no attention kernel"),
        ({"architecture": "deepseek2"}, [], "f8_e4m3", "no such cache for latent"),
    ],
)
def test_a_cache_that_the_engine_cannot_run_is_refused(sparse, tmp_path, shapes, gpus, kv_type, cause):
    path, machine = sparse.write_gguf(tmp_path / "model.gguf", layers=4, **shapes), {"ram": "32GB", "gpus": gpus}
    with pytest.raises(lm.InputError, match=f"kv_type is {kv_type}, but .*{cause}"):
        lm.plan_placement(path, machine, kv_type=kv_type)
    assert flags(lm.plan_placement(path, machine))["-fa"] == ("off" if "flash" in cause else "on")


def test_an_fp8_cache_takes_a_byte_an_element(gguf, machine):
    assert lm.plan_placement(gguf, machine(64), kv_type="f8_e4m3").tiers.ram.kv_bytes == 48 * 4096 * 1024


@pytest.mark.parametrize(
    ("family", "rows", "is_lazy"), [("gemma4", 2**17, True), ("gemma4", 2**16, False), ("gemma3n", 2**17, False)]
)
def test_a_table_of_over_4_gib_stays_in_the_file_in_some_families(sparse, tmp_path, machine, family, rows, is_lazy):
    tensors = {"per_layer_token_embd.weight": ("F16", 2**15, rows), "blk.0.attn_norm.weight": ("F32", 8)}
    tiers = lm.plan_placement(
        sparse.write_raw_gguf(tmp_path / "a.gguf", family, {"{}.block_count": 1}, tensors), machine(64)
    ).tiers
    assert (tiers.disk.weight_bytes, tiers.ram.weight_bytes) == (
        (rows * 2**16, 32) if is_lazy else (0, rows * 2**16 + 32)
    )


def test_cold_experts_stay_in_the_file_and_leave_no_room_for_prompts(gguf, machine):
    assert flags(lm.plan_placement(gguf, machine(8))).items() >= {"--no-repack": None, "-cram": "0"}.items()
    tight = lm.plan_placement(gguf, machine(24))
    ram = tight.tiers.ram
    assert int(flags(tight)["-cram"]) == (ram.budget_bytes - ram.weight_bytes - ram.kv_bytes - ram.runtime_bytes) // MIB


def test_unified_memory_is_counted_once(gguf):
    for ram_gib in (16, 24, 64):
        plan = lm.plan_placement(gguf, {"ram": f"{ram_gib}GiB", "gpus": "M4 Pro"})
        tiers = (plan.tiers.vram, plan.tiers.ram)
        assert (
            sum(t.weight_bytes + t.copy_bytes + t.kv_bytes + t.runtime_bytes for t in tiers) <= 0.88 * ram_gib * 2**30
        )
        assert bool(plan.tiers.disk.expert_count) == (ram_gib == 16)


def test_layers_that_are_not_loaded_are_still_numbered(gguf, machine):
    checkpoint = msgspec.structs.replace(lm.Checkpoint.load(gguf), unused_layer_count=1)
    given = flags(lm.plan_placement(checkpoint, machine(64, 12, 12)))
    assert (given["-ngl"], given["-ts"]) == ("50", "30,20")


def test_a_checkpoint_on_the_hub_is_named_by_its_repository(gguf, machine):
    there = {"location": "hub", "source": "org/name", "hub_file": "Q4/model.gguf"}
    checkpoint = msgspec.structs.replace(lm.Checkpoint.load(gguf), **there)
    plan = lm.plan_placement(checkpoint, machine(64, disk_free="1GB"))
    assert plan.command[1:6] == ("-hf", "org/name", "-hff", "Q4/model.gguf", "--no-mmproj")
    assert (
        "-hf" not in lm.plan_placement(msgspec.structs.replace(checkpoint, source="org/name@v2"), machine(64)).command
    )
    assert "the download takes 15.8 GiB" in plan.warnings[0]


def test_it_says_what_the_engine_cannot_run(gguf, moe, machine):
    newer = msgspec.structs.replace(lm.Checkpoint.load(gguf), family="novel")
    assert "cannot run novel" in lm.plan_placement(newer, machine(64)).warnings[0]
    assert "reads GGUF only" in lm.plan_placement(moe, machine(64), engine="llama.cpp").warnings[0]
    assert not lm.plan_placement(gguf, machine(64)).warnings


@pytest.mark.parametrize("name", ["N_CPU_MOE", "N_CPU_FFN", "MOE_CACHE_MIB", "LOAD_MODE", "LAZY_MODE"])
def test_a_twin_that_would_undo_the_plan_is_warned_of(gguf, machine, name):
    plan = lm.plan_placement(gguf, machine(64, 8))
    assert plan.environment({"LLAMA_ARG_CTX_SIZE": "1"}) == {"LLAMA_ARG_CTX_SIZE": "1"}
    with pytest.warns(lm.LoadmasterWarning, match=f"LLAMA_ARG_{name}"):
        plan.environment({f"LLAMA_ARG_{name}": "36"})


@posix_only
def test_any_path_reaches_the_server_unchanged(sparse, machine, tmp_path):
    path = sparse.write_gguf(tmp_path / 'it\'s $(touch x) `touch x`; "*" &.gguf', layers=2)
    plan = lm.plan_placement(path, machine(64, 8, environment={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}))
    server = tmp_path / "llama-server"
    server.write_text('#!/bin/sh\nprintf "%s\\n" "$CUDA_DEVICE_ORDER" "$@"\n')
    server.chmod(0o755)
    command = ["sh", "-c", 'PATH=".:$PATH"; unset CUDA_DEVICE_ORDER; eval "$1"', "sh", plan.export()]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == ["PCI_BUS_ID", *plan.command[1:]]
    assert not (tmp_path / "x").exists()


def test_a_slow_gpu_is_left_idle_if_the_fast_ones_hold_it_all():
    fast, mixed = (
        lm.plan_placement("llama-3.1-70b:Q4_K_M", {"ram": "64GB", "gpus": gpus})
        for gpus in ("2x RTX 5090", "T4 + 2x RTX 5090")
    )
    assert (mixed.speed, flags(mixed)["-ts"]) == (fast.speed, f"0,{flags(fast)['-ts']}")


@pytest.mark.parametrize("vram_gb", [(20, 20), (12, 12), (7,), (5, 4), (1.6,)], ids=str)
def test_the_same_flags_serve_the_longest_context_as_placed(gguf, machine, vram_gb):
    def placing(context):
        given = flags(lm.plan_placement(gguf, machine(64, *vram_gb), context=context))
        return [given.get(name) for name in ("-ngl", "-ncmoe", "-sm", "-mg", "-ts")]

    longest = lm.plan_placement(gguf, machine(64, *vram_gb)).largest_context_as_placed
    assert placing(4096) == placing(longest) != placing(longest + 1)


@pytest.mark.parametrize(("name", "value"), [("--no-repack", "--metrics"), ("-m", None), ("-m", "a\0b")])
def test_an_edited_plan_cannot_add_a_flag(gguf, machine, name, value):
    saved = lm.plan_placement(gguf, machine(64)).to_dict()
    with pytest.raises(lm.InputError, match=f"the setting {name} takes|printable"):
        lm.load_plan(saved | {"settings": [{"name": name, "value": value, "reason": ""}]})


@pytest.mark.parametrize("cap_gb", [20, 40])
def test_a_cap_does_not_spread_over_many_gpus_what_one_holds(gguf, machine, cap_gb):
    plan = lm.plan_placement(gguf, machine(64, 24, 24, 24), vram_cap=f"{cap_gb}GB")
    assert [gpu.layer_count for gpu in plan.devices] == [49, 0, 0]
    assert (plan.tiers.vram.budget_bytes, plan.warnings) == (cap_gb * 10**9, ())


def test_a_policy_is_said_to_change_nothing(gguf, machine):
    usual, fast = (lm.plan_placement(gguf, machine(64), policy=name) for name in ("quality", "experimental-fast"))
    assert (fast.command, fast.quality_preserving) == (usual.command, True)
    assert "changes no setting" in fast.warnings[0]
