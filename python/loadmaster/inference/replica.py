"""One instance of an engine, and what all of a plan's replicas have in common."""

from typing import Annotated, Literal

from loadmaster import limits
from loadmaster.options import Checked, choice, count
from loadmaster.record import Record

Role = Literal["both", "prefill", "decode"]
Weights = Literal["bf16", "fp16", "fp8", "nvfp4", "mxfp4", "int4"]
KvDtype = Literal["auto", "fp8"]
EngineName = Literal["vllm", "sglang", "trtllm"]

WIDTHS = ("tp", "pp", "dp", "ep")
TP = count("tensor parallelism", most=limits.REPLICA_WIDTH)
PP = count("pipeline stages", most=limits.REPLICA_WIDTH)
DP = count("data-parallel attention ranks, each with its own requests and KV cache", most=limits.REPLICA_WIDTH)
EP = count("expert parallelism, which divides tp x dp", most=limits.REPLICA_WIDTH)
MAX_SEQUENCES = count("requests that run at once on an attention rank; by default the engine's", most=limits.DEGREE)
MAX_BATCH_TOKENS = count("tokens in a step of an attention rank; by default the engine's", most=limits.SEQ_LEN)


class Replica(Checked, frozen=True, kw_only=True):
    """One instance of the engine, on `tp * pp * dp` GPUs."""

    tp: Annotated[int, TP] = 1
    pp: Annotated[int, PP] = 1
    dp: Annotated[int, DP] = 1
    ep: Annotated[int, EP] = 1
    max_sequences: Annotated[int | None, MAX_SEQUENCES] = None
    max_batch_tokens: Annotated[int | None, MAX_BATCH_TOKENS] = None
    role: Annotated[Role, choice("the phases of a request that it runs", Role)] = "both"

    @property
    def gpus(self) -> int:
        """How many it takes."""
        return self.tp * self.pp * self.dp

    def __str__(self) -> str:
        widths = [f"{name}={getattr(self, name)}" for name in WIDTHS if getattr(self, name) > 1]
        return " ".join(widths or ["tp=1"]) + ("" if self.role == "both" else f" {self.role}")


class Deployment(Record, frozen=True, kw_only=True):
    """What is served and how, with every default filled in."""

    model: str
    checkpoint: str | None
    """The folder or the Hub id that has the weights, if one is known."""
    revision: str | None
    weights: Weights
    stored_weights: str
    """How that checkpoint is quantized, if it is."""
    kv_dtype: KvDtype
    engine: EngineName
    memory_utilization: float
    input_tokens: float
    """The mean, like `output_tokens`."""
    output_tokens: float
    longest_tokens: int
    """The longest prompt with its answer."""
    traced_requests: int
    """The length of the trace, or 0 if only means were given."""
    cached_share: float
    context: int | None
    """The most tokens that the model's config allows."""
    has_experts: bool
    has_state: bool
    """Whether some layers are recurrent."""
    caveats: tuple[str, ...]
    state_bytes: int = 0
    """The recurrent state of one request, on all GPUs."""
