"""The engines: how each schedules and uses memory, its default batch limits, and its command.

Checked against vLLM 0.36 and SGLang 1.0.
"""

import json
from collections.abc import Mapping
from typing import NamedTuple

from loadmaster.errors import InputError, named
from loadmaster.files.writing import quote
from loadmaster.hardware.gpu import Gpu
from loadmaster.inference.replica import Deployment, Replica
from loadmaster.units import GIB

_NODE_RANK, _FIRST_NODE = '"${NODE_RANK:?}"', '"${MASTER_ADDR:?}"'


class Launch(NamedTuple):
    """What a command must state."""

    deployment: Deployment
    replica: Replica
    nodes: int
    max_tokens: int
    """Of a request."""
    static_share: float
    """Of a GPU's memory, for the weights and the cache alone."""

    @property
    def is_quantized_on_load(self) -> bool:
        return self.deployment.weights == "fp8" and not self.deployment.stored_weights

    @property
    def model(self) -> str:
        """As the shell must see it. Engines cannot make the other formats, so those take a checkpoint of their own."""
        own = self.deployment
        wanted = "" if own.weights in ("bf16", "fp16") or self.is_quantized_on_load else own.weights
        if own.checkpoint and wanted == own.stored_weights:
            return quote(own.checkpoint, *(("--revision", own.revision) if own.revision else ()))
        return f'"${{MODEL:?set it to a checkpoint in {wanted or "16 bits"}}}"'


class Engine:
    """One that can be estimated, but has no export."""

    title: str
    mixes_steps = True
    reserves_output = False
    shares_what_is_free = False
    logit_bytes = 8
    is_compiled = False
    any_ep = True
    """Whether `ep` may lie between 1 and `tp * dp`."""

    def batch_limits(self, gpu: Gpu) -> tuple[int, int]:
        """The defaults of `max_sequences` and `max_batch_tokens`."""
        raise NotImplementedError

    def command(self, launch: Launch) -> list[str]:
        """Its lines."""
        raise InputError(f"there is no export for {self.title}: for one, plan with {named('engine')} vllm or sglang")


class Vllm(Engine):
    title = "vLLM"
    # Its trial of the sampler sorts every sequence's logits. This is what start-up logs show for 1,024 sequences.
    logit_bytes = 39
    any_ep = False

    def batch_limits(self, gpu: Gpu) -> tuple[int, int]:
        if gpu.memory_bytes >= 160 * GIB:
            return 1024, 16384
        return (
            (1024, 8192) if gpu.memory_bytes >= 70 * GIB and not gpu.name.startswith(("A100", "GB10")) else (256, 2048)
        )

    def command(self, launch: Launch) -> list[str]:
        own, replica, is_spread = launch.deployment, launch.replica, launch.nodes > 1
        role = {"prefill": "kv_producer", "decode": "kv_consumer"}.get(replica.role)
        flags = {
            "tensor-parallel-size": replica.tp,
            "pipeline-parallel-size": replica.pp > 1 and replica.pp,
            "data-parallel-size": replica.dp > 1 and replica.dp,
            "enable-expert-parallel": replica.ep > 1,
            "max-num-seqs": replica.max_sequences,
            "max-num-batched-tokens": replica.max_batch_tokens,
            "max-model-len": launch.max_tokens,
            "gpu-memory-utilization": own.memory_utilization,
            "dtype": _DTYPES.get(own.weights),
            "quantization": launch.is_quantized_on_load and "fp8_per_tensor",  # Plain `fp8` is only for checkpoints.
            "kv-cache-dtype": own.kv_dtype,
            "enable-chunked-prefill": True,
            "enable-prefix-caching": own.cached_share > 0,
            "kv-transfer-config": role and quote(json.dumps({"kv_connector": "NixlConnector", "kv_role": role})),
            "nnodes": is_spread and launch.nodes,
            "node-rank": is_spread and _NODE_RANK,
            "master-addr": is_spread and _FIRST_NODE,
            "data-parallel-address": is_spread and replica.dp > 1 and _FIRST_NODE,
        }
        headless = ['$([ "$NODE_RANK" = 0 ] || echo --headless)'] * is_spread
        return [f"vllm serve {launch.model}", *_lines(flags), *headless]


class Sglang(Engine):
    title = "SGLang"
    mixes_steps = False

    def batch_limits(self, gpu: Gpu) -> tuple[int, int]:
        return 2048, 2048 << sum(gpu.memory_bytes >= size * GIB for size in (20, 60, 160))

    def command(self, launch: Launch) -> list[str]:
        own, replica, is_spread = launch.deployment, launch.replica, launch.nodes > 1
        # It divides its batch limits among attention ranks, which a dense model does not have.
        ranks = replica.dp if own.has_experts else 1
        flags = {
            "model-path": launch.model,
            "tp-size": replica.tp * ranks,
            "pp-size": replica.pp > 1 and replica.pp,
            "attn-dp-size" if own.has_experts else "dp-size": replica.dp > 1 and replica.dp,
            "enable-dp-lm-head": ranks > 1,
            "enable-dense-mlp-attn-tp": ranks > 1,
            "ep-size": replica.ep > 1 and replica.ep,
            "max-running-requests": (replica.max_sequences or 0) * ranks,
            "chunked-prefill-size": (replica.max_batch_tokens or 0) * ranks,
            "context-length": launch.max_tokens,
            "mem-fraction-static": launch.static_share,
            "dtype": _DTYPES.get(own.weights),
            "quantization": launch.is_quantized_on_load and "fp8",
            "kv-cache-dtype": "fp8_e4m3" if own.kv_dtype == "fp8" else "auto",
            "disaggregation-mode": replica.role != "both" and replica.role,
            "nnodes": is_spread and launch.nodes,
            "node-rank": is_spread and _NODE_RANK,
            "dist-init-addr": is_spread and f"{_FIRST_NODE}:29500",
        }
        return ["python -m sglang.launch_server", *_lines(flags)]


class TensorRtLlm(Engine):
    title = "TensorRT-LLM"
    reserves_output = shares_what_is_free = is_compiled = True

    def batch_limits(self, gpu: Gpu) -> tuple[int, int]:
        return 2048, 8192


ENGINES: dict[str, Engine] = {"vllm": Vllm(), "sglang": Sglang(), "trtllm": TensorRtLlm()}
_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


def _lines(flags: Mapping[str, object]) -> list[str]:
    return [f"--{name}" if value is True else f"--{name} {value}" for name, value in flags.items() if value]
