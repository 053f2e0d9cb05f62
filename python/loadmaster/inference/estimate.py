"""What one replica does under a load."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import msgspec
from msgspec.structs import asdict

from loadmaster import _core, limits
from loadmaster.errors import InfeasibleError, InputError, named
from loadmaster.hardware.cluster import ClusterLike
from loadmaster.hardware.gpu import Gpu
from loadmaster.inference.engines import ENGINES, Launch
from loadmaster.inference.job import (
    INPUT_TOKENS,
    OUTPUT_TOKENS,
    REQUEST_RATE,
    EngineOptions,
    Job,
    Lengths,
    Offer,
    fitted,
    load_job,
    load_offers,
)
from loadmaster.inference.replica import Deployment, Replica
from loadmaster.models import ModelLike
from loadmaster.options import Option, checked, count
from loadmaster.record import Record
from loadmaster.results.document import (
    Document,
    Figures,
    Note,
    Section,
    Stack,
    Stacks,
    Table,
    export_step,
    launch_of,
    section,
)
from loadmaster.results.result import SavedResult
from loadmaster.results.wording import between, counted
from loadmaster.units import GIB, format_bytes, format_count, format_duration, shown
from loadmaster.words import parse_choice

if TYPE_CHECKING:
    from typing_extensions import Unpack


class StepBreakdown(Record, frozen=True, kw_only=True):
    """A step that only decodes. TPOT is longer by the prompts that steps also carry."""

    matmul_s: float
    experts_s: float
    attention_s: float
    communication_s: float
    overhead_s: float
    """Launching kernels, scheduling and sampling."""


class InferenceEstimate(SavedResult, frozen=True, kw_only=True):
    """One replica under a load. Times are means over its requests. If none fits, they are as if one did."""

    _KIND: ClassVar[str] = "inference_estimate"
    _DESCRIPTIONS: ClassVar[Mapping[str, Any]] = {}

    gpu: str
    replica: Replica
    """With its batch limits filled in."""
    saturated: bool
    """Whether requests arrive faster than it serves them."""
    # JSON has no infinity.
    _ttft_s: float | None = msgspec.field(name="ttft_s")
    _ttft_p99_s: float | None = msgspec.field(name="ttft_p99_s")
    tpot_s: float
    """The time for each token after the first, or 0 if there is none."""
    requests_per_s: float
    output_tokens_per_s: float
    max_request_rate: float
    """The rate at which it saturates."""
    batch_size: float
    """The sequences that decode together."""
    step: StepBreakdown
    kv_tokens: int
    """The room in the whole replica's cache, for requests of this length."""
    kv_bytes: int
    """Of its fullest GPU, like the sizes that follow."""
    weight_bytes: int
    reserve_bytes: int
    """Activations, logits and workspaces."""
    short_bytes: int
    """How much more the weights and the longest request need."""
    memory_bytes: int
    nodes: int
    load: dict[str, float]
    """Those of `request_rate`, `concurrency` and `requests` that apply."""
    deployment: Deployment
    likely_ranges: dict[str, tuple[float, float]]
    """The factors behind `likely`."""
    version: str
    refusal: str | None = None
    """Why the engine would not start on this GPU, if it would not."""

    @property
    def fits(self) -> bool:
        """Whether the weights and the longest request do."""
        return not self.short_bytes

    @property
    def ttft_s(self) -> float:
        """The time to the first token, which is infinite if it is saturated. A decode worker's is the hand-over."""
        return math.inf if self._ttft_s is None else self._ttft_s

    @property
    def ttft_p99_s(self) -> float:
        """The time that one request in a hundred exceeds."""
        return math.inf if self._ttft_p99_s is None else self._ttft_p99_s

    def likely(self, figure: str) -> tuple[float, float]:
        """The range that holds four runs in five, for `ttft_s`, `tpot_s` or `output_tokens_per_s`."""
        low, high = self.likely_ranges[parse_choice(figure, "the figure", self.likely_ranges)]
        return low * getattr(self, figure), high * getattr(self, figure)

    def export(self) -> str:
        """The shell command that starts this replica, with every setting that the estimate assumed."""
        if not self.fits:
            raise InfeasibleError(f"{self.replica} is {format_bytes(self.short_bytes)} short on each {self.gpu}")
        own = self.deployment
        if self.refusal:
            raise InputError(self.refusal)
        if own.longest_tokens > (own.context or math.inf):
            raise InputError(
                f"no engine takes a request of {own.longest_tokens:,} tokens while {own.model}'s context is "
                f"{own.context:,}: plan for shorter ones, or from a config with a longer context"
            )
        room = self.kv_tokens // self.replica.dp * 9 // 10  # An engine refuses to start with less than one request's.
        tokens = max(own.longest_tokens, min(own.context or 0, room))
        static_share = math.floor(1000 * (self.weight_bytes + self.kv_bytes) / self.memory_bytes) / 1000
        lines = ENGINES[own.engine].command(Launch(own, self.replica, self.nodes, tokens, static_share, self.kv_bytes))
        notes = [f"# Run it on each of {self.nodes} nodes, with NODE_RANK and MASTER_ADDR set.\n"] * (self.nodes > 1)
        return "".join(notes) + " \\\n  ".join(lines) + "\n"

    def __repr__(self) -> str:
        return f"<InferenceEstimate {self.replica} on {self.gpu}: TPOT {format_duration(self.tpot_s)}>"

    def _view(self, detail: bool) -> Document:
        words = {
            "request_rate": "{:,g} request{} a second",
            "concurrency": "{:,.0f} client{}",
            "requests": "{:,.0f} request{}",
        }
        answer = (
            f"It writes {format_count(self.output_tokens_per_s)} tokens a second, in batches of {self.batch_size:,.0f}."
        )
        if not self.fits:
            answer = f"It does not fit: each GPU is {format_bytes(self.short_bytes)} short."
            answer += " Smaller batch limits would make room." * (self.short_bytes < self.reserve_bytes - GIB)
        elif self.saturated:
            answer = f"It cannot keep up: it saturates at {self.max_request_rate:,.3g} requests a second."
        return Document(
            kind="Inference estimate",
            title=f"{served(self.deployment)}, {self.replica} on {self.gpu}",
            subtitle=", ".join(words[name].format(value, "s" * (value != 1)) for name, value in self.load.items()),
            answer=answer,
            figures=figures(self) if self.fits else {},
            certainty=[CERTAINTY] * self.fits,
            warnings=[*doubts(self)],
            sections=[*breakdowns(self, detail)],
            assumptions=[*assumed(self)],
            launch=launch_of(self.export, "The command that starts it.") if detail else None,
            next_step=export_step(self.export),
            version=self.version,
        )


CERTAINTY = "Four in five published runs lie within the likely ranges, when their source is left out of the fit."


def served(deployment: Deployment) -> str:
    """Such as `llama-3.1-70b in fp8 with vLLM`."""
    return f"{deployment.model} in {deployment.weights} with {ENGINES[deployment.engine].title}"


def likely_words(estimate: InferenceEstimate, figure: str, before_s: float = 0) -> str:
    """Of a time, after another that is taken as it is."""
    return f"likely {between(*(format_duration(before_s + end) for end in estimate.likely(figure)))}"


def figures(estimate: InferenceEstimate) -> Figures:
    """Its latencies and its cache."""
    tail = "" if estimate.saturated else f"; p99 {format_duration(estimate.ttft_p99_s)}"
    return {
        "First token (TTFT)": None
        if estimate.saturated
        else (format_duration(estimate.ttft_s), likely_words(estimate, "ttft_s") + tail),
        "Each later token (TPOT)": (format_duration(estimate.tpot_s), likely_words(estimate, "tpot_s")),
        "KV cache": (f"{format_count(estimate.kv_tokens)} tokens", f"{format_bytes(estimate.kv_bytes)} on each GPU"),
    }


def breakdowns(estimate: InferenceEstimate, detail: bool) -> Iterator[Section]:
    """Where the time between tokens goes, and a GPU's memory."""
    times = {name.removesuffix("_s"): time_s for name, time_s in asdict(estimate.step).items()}
    times["others' prompts"] = estimate.tpot_s - sum(times.values())
    times = {name: time_s for name, time_s in times.items() if time_s > 1e-3 * estimate.tpot_s}
    sizes = {"weights": estimate.weight_bytes, "working memory": estimate.reserve_bytes, "KV cache": estimate.kv_bytes}
    used = format_bytes(sum(sizes.values()))
    tpot = Stacks([*times], [Stack("TPOT", [*times.values()], format_duration(estimate.tpot_s))])
    memory = Stacks([*sizes], [Stack(estimate.gpu, [*sizes.values()], used, estimate.memory_bytes)], "its memory")
    rows = [[name, format_duration(time_s)] for name, time_s in times.items()]
    others = "Overhead is the engine's own work. Others' prompts are the prefills that share its steps."
    yield section("The time for a token", tpot if detail else None, Note(others), Table((), rows))
    rows = [[name, format_bytes(size)] for name, size in sizes.items()]
    yield section("The memory of a GPU", memory if detail else None, Table((), rows))


def assumed(estimate: InferenceEstimate) -> Iterator[str]:
    """About its requests."""
    own = estimate.deployment
    lengths = f"{own.input_tokens:,.0f} tokens in and {own.output_tokens:,.0f} out"
    yield f"a trace with means of {lengths}" if own.traced_requests else f"every request has {lengths}"
    if own.cached_share:
        yield f"{own.cached_share:.0%} of each prompt is cached, in a copy of its own"


def doubts(estimate: InferenceEstimate) -> Iterator[str]:
    """What no measured run stands behind, and what the estimate cannot follow."""
    own, replica = estimate.deployment, estimate.replica
    unmeasured = {
        "pipelines": replica.pp > 1,
        "recurrent layers": own.has_state,
        "prefill workers or cache transfer": replica.role != "both",
    }
    if names := [name for name, applies in unmeasured.items() if applies]:
        yield f"no measured run checks {', '.join(names)}"
    yield from filter(None, (estimate.refusal, *own.caveats))


def make_estimate(found: dict[str, Any], job: Job, offer: Offer, load: Mapping[str, float]) -> InferenceEstimate:
    """From what the core gave."""
    fields, replica = dict(found), Replica(**found["replica"])
    fields |= {"replica": replica, "step": StepBreakdown(**found["step"])}
    fields |= {f"_{name}": fields.pop(name) for name in ("ttft_s", "ttft_p99_s")}
    # Engines give each node equally many of a replica's GPUs.
    nodes = next(n for n in itertools.count(-(-replica.gpus // offer.gpu.gpus_per_node)) if not replica.gpus % n)
    return InferenceEstimate(
        **fields,
        gpu=offer.gpu.name,
        memory_bytes=offer.gpu.memory_bytes,
        nodes=nodes,
        load=dict(load),
        deployment=job.on(offer.gpu),
        refusal=job.refusal(offer.gpu, replica.max_batch_tokens or math.inf),
        likely_ranges=fitted().likely_ranges,
        version=_core.__version__,
    )


def _replica(replica: object, what: str) -> Replica:
    if not isinstance(replica, Replica):
        raise InputError(f"{what} must be a Replica, such as Replica(tp=4), not {shown(replica)}")
    return Replica(**asdict(replica))  # msgspec's `replace` does not check what it is given on every version.


CONCURRENCY = count("clients, who each send again when they are answered", most=limits.REQUESTS)
REQUESTS = count("how many are sent in all: at once, or by those clients, as a benchmark does", most=limits.REQUESTS)


@checked(EngineOptions)
def estimate_inference(
    model: ModelLike,
    gpu: ClusterLike | Gpu,
    replica: Annotated[Replica, Option("its layout and batch limits", read=_replica)],
    *,
    input_tokens: Annotated[Lengths, INPUT_TOKENS],
    output_tokens: Annotated[Lengths, OUTPUT_TOKENS],
    request_rate: Annotated[float | None, REQUEST_RATE] = None,
    concurrency: Annotated[int | None, CONCURRENCY] = None,
    requests: Annotated[int | None, REQUESTS] = None,
    **options: "Unpack[EngineOptions]",
) -> InferenceEstimate:
    """The latency, throughput and KV cache of one replica, on a GPU's name or on a cluster of one type."""
    offer, *others = load_offers(gpu)
    if others:
        raise InputError(f"a replica has one type of GPU, but {named('gpu')} gives {len(others) + 1}")
    if replica.gpus > (offer.count or math.inf):
        raise InputError(f"{replica} takes {counted(replica.gpus, 'GPU')}, but the cluster has {offer.count:,}")
    if (request_rate is None) == (concurrency is None and requests is None):
        clients = f"{named('concurrency')} and {named('requests')}"
        raise InputError(f"give the load either as {named('request_rate')}, or as one or both of {clients}")
    job = load_job(model, input_tokens, output_tokens, options)
    given = {"request_rate": request_rate, "concurrency": concurrency, "requests": requests}
    load = {name: value for name, value in given.items() if value}
    found = _core.estimate_inference(msgspec.json.encode(core_request(job, offer, replica, load)))
    estimate = make_estimate(msgspec.json.decode(found), job, offer, load)
    job.warn_if_recast(estimate.deployment, estimate.gpu)
    return estimate


def core_request(job: Job, offer: Offer, replica: Replica, load: Mapping[str, float]) -> dict[str, Any]:
    """With the engine's batch limits filled in."""
    device = job.device(offer.gpu)
    tokens = replica.max_batch_tokens or max(device["max_batch_tokens"], replica.max_sequences or 0)
    if (sequences := replica.max_sequences or min(device["max_sequences"], tokens)) > tokens:
        raise InputError(f"{named('max_sequences')} is {sequences:,}, but a step has room for only {tokens:,} tokens")
    return {
        "job": job.core,
        "gpu": offer.gpu,
        "replica": asdict(replica) | {"max_sequences": sequences, "max_batch_tokens": tokens},
        "load": {"concurrency": load.get("requests"), **load},
    }
