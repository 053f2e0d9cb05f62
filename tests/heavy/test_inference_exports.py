"""Exports of inference, through the engines' own parsers and checks."""

import json
import os
import subprocess

import engines
import pytest

import loadmaster as lm
from loadmaster.models.sources import builtin_config

ARCHITECTURES = {
    "llama-3.1-70b": "LlamaForCausalLM",
    "qwen3-30b-a3b": "Qwen3MoeForCausalLM",
    "gemma-3-4b": "Gemma3ForCausalLM",
}
CASES = [
    ("llama-3.1-70b", {"tp": 4}, {"weights": "fp8", "kv_dtype": "fp8", "cached_share": 0.5}),
    ("llama-3.1-70b", {"tp": 8, "pp": 2}, {"weights": "fp16", "memory_utilization": 0.8}),
    ("llama-3.1-70b", {"tp": 4, "role": "prefill"}, {}),
    ("llama-3.1-70b", {"tp": 4, "dp": 2, "max_sequences": 48}, {"weights": "int4"}),
    ("qwen3-30b-a3b", {"tp": 2, "dp": 8, "ep": 16, "role": "decode", "max_batch_tokens": 2048}, {}),
    ("qwen3-30b-a3b", {"tp": 2}, {}),
    ("gemma-3-4b", {"tp": 4}, {}),
    ("llama-3.1-70b", {"tp": 8, "pp": 3}, {"kv_dtype": "fp8_e5m2"}),
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {name: tmp_path_factory.mktemp(name) for name in ARCHITECTURES}
    for name, folder in made.items():
        config = builtin_config(name).get("text_config") or builtin_config(name)  # A tower would need torchvision.
        (folder / "config.json").write_text(json.dumps(config | {"architectures": [ARCHITECTURES[name]]}))
    return made


def launched(folders, engine):
    """Each case's estimate, and the arguments that its last node's shell passes on."""
    for name, fields, options in CASES:
        job = {"input_tokens": 900, "output_tokens": 90, "concurrency": 1, "engine": engine, **options}
        one = lm.estimate_inference(folders[name], "H100", lm.Replica(**fields), **job)
        stubs = 'vllm() { shift; printf "%s\\0" "$@"; }; python() { shift; vllm "$@"; }\n'
        variables = {"MODEL": str(folders[name]), "NODE_RANK": str(one.nodes - 1), "MASTER_ADDR": "127.0.0.1"}
        words = subprocess.check_output(["sh", "-c", stubs + one.export()], env=os.environ | variables, text=True)
        yield one, words.split("\0")[:-1]


def as_vllm_reads(commands):
    parser = engines.vllm_parser()
    from vllm.config import CacheConfig, ParallelConfig
    from vllm.engine.arg_utils import EngineArgs

    def read(model, *flags):
        own = EngineArgs.from_cli_args(parser.parse_args(["--model", model, "--skip-tokenizer-init", *flags]))
        CacheConfig(cache_dtype=own.kv_cache_dtype, gpu_memory_utilization=own.gpu_memory_utilization)
        names = ("tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel", "nnodes")
        layout = ParallelConfig(**{name: getattr(own, name) for name in names}, distributed_executor_backend="mp")
        own.create_model_config().verify_with_parallel_config(layout)
        widths = [own.tensor_parallel_size, own.pipeline_parallel_size, own.data_parallel_size]
        role = own.kv_transfer_config and own.kv_transfer_config.kv_role
        return [*widths, own.enable_expert_parallel, own.max_num_seqs, own.max_num_batched_tokens, own.nnodes, role]

    return [_or_refusal(read, [word for word in words if word != "--headless"]) for words in commands]


def as_sglang_reads(commands):
    def read(*flags):
        own = engines.sglang_parser().parse_args(flags)
        ranks = own.attn_dp_size or 1
        limits = [own.max_running_requests / ranks, own.chunked_prefill_size / ranks]
        widths = [own.tp_size / ranks, own.pp_size, ranks * own.dp_size, own.ep_size]
        return [*widths, *limits, own.nnodes, own.disaggregation_mode, own.mem_fraction_static]

    return [_or_refusal(read, words) for words in commands]


def _or_refusal(read, words):
    try:
        return read(*words)
    except (ValueError, SystemExit):
        return "refused"


def test_vllm_reads_what_was_estimated(offline, folders):
    estimates, commands = zip(*launched(folders, "vllm"), strict=True)
    wrong = ["--tensor-parallel-size 3", "--kv-cache-dtype int3", "--enable-expert-parallel", "--quantization fp9"]
    wrong += ["--max-model-len 131073", f"--model {folders['gemma-3-4b']} --dtype float16"]
    found = offline("vllm", as_vllm_reads, [*commands, *(commands[0] + flags.split() for flags in wrong)])
    roles = {"prefill": "kv_producer", "decode": "kv_consumer"}
    expected = [
        [own.tp, own.pp, own.dp, own.ep > 1, own.max_sequences, own.max_batch_tokens, one.nodes, roles.get(own.role)]
        for one in estimates
        for own in [one.replica]
    ]
    assert found == expected + ["refused"] * len(wrong)
    assert ["--headless" in words for words in commands] == [one.nodes > 1 for one in estimates]


def test_sglang_reads_what_was_estimated(offline, folders):
    estimates, commands = zip(*launched(folders, "sglang"), strict=True)
    wrong = ["--kv-cache-dtype fp8", "--enable-dp-attention", "--disaggregation-mode both"]
    found = offline("sglang", as_sglang_reads, [*commands, *(commands[0] + flags.split() for flags in wrong)])
    for one, read in zip(estimates, found, strict=False):
        own, role = one.replica, one.replica.role.replace("both", "null")
        assert read[:-1] == [own.tp, own.pp, own.dp, own.ep, own.max_sequences, own.max_batch_tokens, one.nodes, role]
        assert read[-1] * one.memory_bytes == pytest.approx(one.weight_bytes + one.kv_bytes, rel=0.002)
    assert found[len(estimates) :] == ["refused"] * len(wrong)
