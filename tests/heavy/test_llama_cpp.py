"""llama.cpp itself prices our flags, on GPUs that a software Vulkan driver pretends to be."""

import bisect
import json
import os
import socket
import subprocess
import urllib.request
from pathlib import Path
from typing import NamedTuple

import pytest

import loadmaster as lm

MIB = 2**20
# What the plan keeps free for the driver, which llama.cpp does not count.
DRIVER_MIB = 768
# This driver leaves any tensor of over 128 MiB on the host, so all are smaller.
MODELS = {
    "grouped-query experts": ("qwen3moe", {}),
    "latent experts": ("deepseek2", {}),
    "sliding experts": ("gpt-oss", {"layers": 36, "expert_width": 2048}),
    "sliding and tied": ("gemma3", {"hidden": 5376}),
    "recurrent experts": ("qwen3next", {"layers": 48, "experts": 128}),
    "with a drafting layer": ("glm4moe", {}),
}


class Price(NamedTuple):
    weights: int
    kv: int
    compute: int


@pytest.fixture(scope="module")
def llama():
    folder = Path(os.environ.get("LOADMASTER_LLAMA", ""))
    if not (folder / "bin/llama-fit-params").exists():
        pytest.skip("needs llama.cpp, which `make test-all` installs")
    return folder


@pytest.fixture(scope="module")
def files(sparse, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    return {name: sparse.write_gguf(folder / f"{name}.gguf", kind, **shapes) for name, (kind, shapes) in MODELS.items()}


def environment(llama, gpus):
    (driver,) = llama.glob("share/vulkan/icd.d/lvp_icd.*json")
    ours = {"VK_DRIVER_FILES": str(driver), "GGML_VK_VISIBLE_DEVICES": ",".join("0" * max(gpus, 1))}
    return {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")} | ours


def priced(llama, plan, **changes):
    """MiB on each device. The caches of prompts and checkpoints are the server's alone."""
    flags = {one.name: one.value for one in plan.settings if one.name not in ("-cram", "-ctxcp")}
    flags |= {f"-{name}": str(value) for name, value in changes.items()}
    words = [word for flag in flags.items() for word in flag if word is not None]
    command = [llama / "bin/llama-fit-params", *words, "-fitp", "on"]
    done = subprocess.run(command, env=environment(llama, len(plan.machine.gpus)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {name: Price(*map(int, sizes)) for name, *sizes in map(str.split, done.stdout.splitlines())}


def planned(path, vram_gb, ram="64GB", **options):
    gpus = [{"memory": f"{size}GB"} for size in vram_gb]
    return lm.plan_placement(path, {"ram": ram, "cores": 2, "gpus": gpus}, **{"context": 8192} | options)


def assert_agrees(prices, plan):
    def near(size):
        return pytest.approx(size / MIB, rel=0.01, abs=1)

    for device in plan.devices:
        price = prices.get(f"Vulkan{device.index}", Price(0, 0, 0))
        assert price.weights == near(device.dense_bytes + device.expert_bytes + device.copy_bytes)
        assert price.kv == near(device.kv_bytes)
        assert (price.weights + price.kv) * MIB <= device.budget_bytes
        assert not device.layer_count or (sum(price) + DRIVER_MIB) * MIB <= device.free_bytes
    ram, host = plan.tiers.ram, prices["Host"]
    assert host.weights == near(ram.weight_bytes + plan.tiers.disk.expert_bytes)
    assert host.kv == near(ram.kv_bytes)
    assert host.compute * MIB <= ram.runtime_bytes


@pytest.mark.parametrize("vram_gb", [(), (2,), (6,), (5, 4), (3, 6), (40,), (4, 40), (0.5, 4, 4)], ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_each_device_holds_what_was_planned(llama, files, model, vram_gb):
    plan = planned(files[model], vram_gb)
    assert_agrees(priced(llama, plan), plan)


@pytest.mark.parametrize(("kv_type", "context"), [("q8_0", 30_000), ("q4_0", 100), ("f32", 1537)])
@pytest.mark.parametrize("model", MODELS)
def test_other_caches_are_sized_right(llama, files, model, kv_type, context):
    plan = planned(files[model], (5, 4), kv_type=kv_type, context=context)
    assert_agrees(priced(llama, plan), plan)


@pytest.mark.parametrize("vram_gb", [(6,), (5, 4), (3, 6)], ids=str)
@pytest.mark.parametrize("model", [name for name in MODELS if name != "sliding and tied"])
def test_no_further_layer_of_experts_fits_with_any_split(llama, files, model, vram_gb):
    plan = planned(files[model], vram_gb)
    flags = {one.name: one.value for one in plan.settings}
    slots, fewer = int(flags["-ngl"]), int(flags["-ncmoe"]) - 1

    def is_over(gpu, first):
        split = {"sm": "layer", "ts": f"{first},{slots - first}"} if len(vram_gb) > 1 else {}
        price = priced(llama, plan, ncmoe=fewer, **split)[f"Vulkan{gpu}"]
        return (price.weights + price.kv + 2) * MIB > plan.devices[gpu].budget_bytes  # Both figures are rounded down.

    if len(vram_gb) == 1:
        assert is_over(0, slots)
    else:
        most_on_first = bisect.bisect_left(range(slots + 1), True, key=lambda first: is_over(0, first)) - 1
        assert is_over(1, most_on_first)


def test_a_split_file_and_cold_experts(llama, sparse, tmp_path):
    first = sparse.write_gguf(tmp_path / "split.gguf", tensors_a_part=200)
    plan = planned(sorted(tmp_path.iterdir())[-1], (4,), ram="8GB")
    assert plan.command[1:3] == ("-m", str(first))
    assert plan.tiers.disk.expert_count
    assert_agrees(priced(llama, plan), plan)


@pytest.mark.parametrize("vram_gb", [(), (6,), (5, 4)], ids=str)
@pytest.mark.parametrize("model", ["grouped-query experts", "sliding and tied"])
def test_the_server_takes_every_flag_of_the_export(llama, files, model, vram_gb):
    """`--version` ends it once the flags before it have been parsed."""
    plan = planned(files[model], vram_gb, ram="8GB")
    variables = environment(llama, len(vram_gb)) | {"PATH": f"{llama / 'bin'}:{os.environ['PATH']}"}

    def status(ending):
        script = f"{plan.export().rstrip()} {ending}"
        return subprocess.run(["sh", "-c", script], env=variables, capture_output=True, timeout=60).returncode

    assert status("--version") == 0
    assert status("--no-such-flag --version") != 0


@pytest.mark.parametrize(
    ("vram_gb", "flag"), [((), "-dev"), ((1,), "-mg"), ((0.84,), "-ncmoe"), ((0.836, 0.836), "-ts")], ids=str
)
def test_the_export_starts_a_server_that_decodes(llama, sparse, tmp_path, vram_gb, flag):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    metadata = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": tokens}
    metadata["tokenizer.ggml.token_type"] = [2, 3, 3] + [6] * 256
    shapes = {"layers": 8, "hidden": 256, "heads": 2, "kv_heads": 2, "experts": 32, "top_k": 2, "expert_width": 256}
    path = sparse.write_gguf(tmp_path / "tiny.gguf", metadata=metadata, vocab=len(tokens), **shapes)
    plan = planned(path, vram_gb, ram="4GB", context=512, kv_type="q8_0")
    assert flag in plan.command
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    script = f"exec {llama / 'bin'}/{plan.export().rstrip()} --host 127.0.0.1 --port {port}"
    options = {"env": environment(llama, len(vram_gb)), "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["sh", "-c", script], text=True, errors="replace", **options) as server:
        try:
            assert any("is listening" in line for line in server.stdout)
            # The weights are zeros, so a bias picks a token that is valid text.
            asked = {"prompt": "a", "n_predict": 3, "temperature": 0, "logit_bias": [[tokens.index("<0x61>"), 10]]}
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://127.0.0.1:{port}/completion", json.dumps(asked).encode(), timeout=120) as answer:
                assert json.load(answer)["content"] == "aaa"
        finally:
            server.kill()
