"""A stage that names a model. The inference planner stands in for its profile, and is imported only for one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from loadmaster import limits
from loadmaster.errors import NoLegalLayoutError, warn
from loadmaster.hardware.gpu import Gpu, changed_gpu, load_gpu
from loadmaster.models import Model
from loadmaster.options import Option, number, read_arguments
from loadmaster.record import Record

if TYPE_CHECKING:
    from loadmaster.inference.plan import InferenceCandidate

OPTIONS = ("weights", "kv_dtype", "engine")
_MOST_DEVICES, _MIXED_REQUESTS = 64, 1000


def _limits(value: object, what: str) -> dict[str, float]:
    from loadmaster.inference.planner import parse_limits

    return parse_limits(value, what)


def _as_inference_reads(name: str) -> Option:
    def read(value: object, _: str) -> object:
        from loadmaster.inference.planner import plan_inference

        return read_arguments(plan_inference, {name: value})[name]

    return Option("as `plan_inference` takes it", read=read)


MODEL = Option(
    "an LLM, in place of profiles: a built-in name, a config or a Hub id", read=lambda one, _: Model.load(one)
)
Limits = Annotated[dict[str, float] | None, Option("on its ttft_s, ttft_p99_s and tpot_s", "MAPPING", _limits)]
Weights = Annotated[str | None, _as_inference_reads("weights")]
KvDtype = Annotated[str | None, _as_inference_reads("kv_dtype")]
EngineName = Annotated[str | None, _as_inference_reads("engine")]


class Llm(Record, frozen=True, kw_only=True):
    """The model of a stage. Each of the stage's units is one request to it."""

    model: Annotated[Model, MODEL]
    input_tokens: Annotated[float, number("in a prompt", "N", least=1, most=limits.SEQ_LEN)]
    output_tokens: Annotated[float, number("in an answer", "N", least=1, most=limits.SEQ_LEN)]
    weights: Weights = None
    kv_dtype: KvDtype = None
    engine: EngineName = None
    limits: Limits = None

    def __hash__(self) -> int:
        return hash((self.model, self.input_tokens, self.output_tokens))

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("input_tokens", "output_tokens", *OPTIONS)}


def rented_gpu(name: str, server_size: int) -> Gpu:
    """The catalogue's, in servers of the workflow's size."""
    return changed_gpu(load_gpu(name), {"gpus_per_node": server_size})


def lone_requests(llm: Llm, gpu: Gpu) -> Iterator[tuple[int, float, float]]:
    """Each number of devices on which one request fits and keeps the limits, with its time and its TTFT.

    A replica spans servers, as a pipeline, only if one will not do.
    """
    from loadmaster.inference.estimate import estimate_inference
    from loadmaster.inference.replica import Replica

    has_any, widest = False, min(gpu.gpus_per_node, gpu.scale_up_domain)
    for devices in (2**power for power in range(_MOST_DEVICES.bit_length())):
        tp = min(devices, 2 ** (widest.bit_length() - 1))
        if devices > gpu.gpus_per_node and has_any:
            return
        try:
            replica = Replica(tp=tp, pp=devices // tp, max_sequences=1)
            one = estimate_inference(llm.model, gpu, replica, concurrency=1, **llm._arguments())
        except NoLegalLayoutError:
            continue
        if one.refusal:
            warn(f"{one.refusal}, so that GPU is left out")
            return
        if one.fits and all(getattr(one, name) < most for name, most in (llm.limits or {}).items()):
            has_any = True
            yield devices, one.ttft_s + (llm.output_tokens - 1) * one.tpot_s, one.ttft_s


def sized(
    kinds: Sequence[tuple[Llm, float]], prices: Mapping[Gpu, float | None], utilization: float
) -> "InferenceCandidate":
    """The cheapest replicas for some kinds of request, each with its rate, which differ only in their lengths."""
    from loadmaster.inference.job import Offer
    from loadmaster.inference.planner import plan_inference

    llm, rate = kinds[0][0], sum(own for _, own in kinds)
    arguments = llm._arguments()
    if any(one != llm for one, _ in kinds):
        trace = [one for one, own in kinds for _ in range(max(1, round(_MIXED_REQUESTS * own / rate)))]
        arguments |= {name: [round(getattr(one, name)) for one in trace] for name in ("input_tokens", "output_tokens")}
    offers: Any = [Offer(gpu, price if all(prices.values()) else None) for gpu, price in prices.items()]
    return plan_inference(
        llm.model, offers, request_rate=max(rate, 1e-6), limits=llm.limits, utilization=utilization, top=1, **arguments
    ).best
