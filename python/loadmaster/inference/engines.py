"""The engines: how each schedules and uses memory, its default batch limits, and its command.

Checked against vLLM 0.36 and SGLang 1.0.
"""

import json
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from loadmaster.errors import InputError, named
from loadmaster.files.writing import quote
from loadmaster.hardware.gpu import Gpu
from loadmaster.inference.replica import Deployment, Replica
from loadmaster.models import Model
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
    kv_bytes: int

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
    fp8_blocks = (128, 128)
    """The narrowest slices of an MLP and of an expert, where a checkpoint has a scale for each block of 128."""
    lacks: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """The formats that it has no kernels for, by the GPU's architecture."""

    def refusal(self, model: Model, deployment: Deployment, gpu: Gpu) -> str | None:
        """Why no replica would start on this GPU, if none would."""
        used = (f"{deployment.weights} weights", f"an {deployment.kv_dtype} cache")
        lacked = next((one for one in used if one in self.lacks.get(gpu.architecture, ())), None)
        return lacked and f"{self.title} cannot run {lacked} on {gpu.name}"

    def least_batch_tokens(self, model: Model) -> int:
        """With fewer, it would not start."""
        return 1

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
    fp8_blocks = (128, 32)
    lacks: ClassVar = {
        "volta": ("fp8 weights", "nvfp4 weights", "mxfp4 weights", "an fp8 cache"),
        "turing": ("mxfp4 weights", "an fp8 cache"),
    }

    def refusal(self, model: Model, deployment: Deployment, gpu: Gpu) -> str | None:
        if model.family in _UNSTABLE_IN_FP16 and (deployment.weights == "fp16" or not gpu.has_bf16):
            return f"vLLM refuses fp16 for {model.name}" + f", and {gpu.name} has no bf16" * (not gpu.has_bf16)
        return super().refusal(model, deployment, gpu)

    def least_batch_tokens(self, model: Model) -> int:
        """Gemma 4 attends both ways within a video, so its 32 frames of 78 tokens must fit in one step."""
        return 2496 if model.vision and model.family.startswith("gemma4") else 1

    def batch_limits(self, gpu: Gpu) -> tuple[int, int]:
        if gpu.memory_bytes >= 160 * GIB:
            return 1024, 16384
        return (
            (1024, 8192) if gpu.memory_bytes >= 70 * GIB and not gpu.name.startswith(("A100", "GB10")) else (256, 2048)
        )

    def command(self, launch: Launch) -> list[str]:
        own, replica, is_spread = launch.deployment, launch.replica, launch.nodes > 1
        if replica.ep not in (1, stage := replica.tp * replica.dp):
            raise InputError(f"ep is {replica.ep}, but vLLM takes only 1 or tp x dp = {stage}: SGLang takes this one")
        sequences = replica.max_sequences or 1
        if own.state_bytes:  # It refuses more than the cache has states for, which is more than could ever run.
            sequences = max(1, min(sequences, launch.kv_bytes * replica.tp * replica.pp // own.state_bytes))
        role = {"prefill": "kv_producer", "decode": "kv_consumer"}.get(replica.role)
        flags = {
            "tensor-parallel-size": replica.tp,
            "pipeline-parallel-size": replica.pp > 1 and replica.pp,
            "data-parallel-size": replica.dp > 1 and replica.dp,
            "enable-expert-parallel": replica.ep > 1,
            "max-num-seqs": sequences,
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
    lacks: ClassVar = {"turing": ("fp8 weights", "nvfp4 weights", "mxfp4 weights")}

    def refusal(self, model: Model, deployment: Deployment, gpu: Gpu) -> str | None:
        is_too_old = gpu.architecture == "volta"
        return f"SGLang does not run on {gpu.name}" if is_too_old else super().refusal(model, deployment, gpu)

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
_UNSTABLE_IN_FP16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")
_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


def _lines(flags: Mapping[str, object]) -> list[str]:
    return [f"--{name}" if value is True else f"--{name} {value}" for name, value in flags.items() if value]
