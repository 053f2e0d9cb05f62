"""The GPUs that keep up with a stream of requests."""

import contextlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, cast

import msgspec
from msgspec.structs import replace

from loadmaster import _core
from loadmaster.errors import InputError, named, naming
from loadmaster.options import DEFAULT_UTILIZATION, Option, checked, number, share
from loadmaster.record import Record
from loadmaster.results.document import Document, Figures, Listing, Stack, Stacks, Table, section
from loadmaster.results.wording import counted
from loadmaster.serving.evaluation import GroupLike, core_allocation, listed_groups
from loadmaster.serving.job import Job, Pricing, RulesChoice, ServingResult
from loadmaster.serving.metrics import (
    GpuUsage,
    Servers,
    gpus_by_stage,
    rented,
    servers_section,
    shorthand,
    stage_table,
    usage_line,
)
from loadmaster.serving.workflow import WorkflowLike
from loadmaster.serving.workflow.llm import rented_gpu, sized
from loadmaster.serving.workflow.spec import MAX_CHOICES, PRICING
from loadmaster.serving.workflow.stages import Config, FixedStage, mapping_of, parse_name
from loadmaster.units import format_money, format_seconds, parse_number, shown
from loadmaster.words import fold

if TYPE_CHECKING:
    from loadmaster.inference.plan import InferenceCandidate

_ASSUMED = (
    "Requests arrive evenly, and each runs as the allocation runs one.",
    "No queueing, so nothing is said of waits: leave room for bursts with a lower utilization.",
)
_BATCHED = "But a stage that names a model batches and queues requests, which arrive at random."


class StageCapacity(Record, frozen=True, kw_only=True):
    """What one stage needs of one type of GPU."""

    stage: str
    gpu: str
    devices: int | None
    """The GPUs of each replica. Like `replicas`, None under `rules="streamwise"`, which counts only GPUs."""
    replicas: int | None
    gpus: int
    base_gpus: int
    """The GPUs of one request."""
    time_s: float
    """How long one request keeps those busy."""
    utilization: float
    layout: str | None = None
    """Of each replica, for a stage that names a model; like the fields that follow."""
    ttft_s: float | None = None
    tpot_s: float | None = None
    launch: str | None = None
    """The engine's command, if it has an export."""


class ServingCapacity(ServingResult, frozen=True, kw_only=True):
    """A fleet for a rate of requests."""

    _KIND: ClassVar[str] = "serving_capacity"

    requests_per_minute: float
    utilization: float
    """The target, which no stage is above."""
    mix: tuple[tuple[str, str, float], ...]
    """Each variant, choice and share of the output, if requests differ."""
    stages: tuple[StageCapacity, ...]
    usage: tuple[GpuUsage, ...]
    servers: tuple[Servers, ...]
    cost_per_hour: float | None
    """Whole servers, or under `rules="streamwise"` the GPUs alone, and the stages with a price of their own."""

    def _usage(self) -> Sequence[GpuUsage]:
        return self.usage

    @property
    def rented(self) -> dict[str, int]:
        """The GPUs to rent, in whole servers."""
        return rented(self.usage)

    def __repr__(self) -> str:
        return f"<ServingCapacity {self.workflow.name}: {shorthand(self.rented)}>"

    def _view(self, detail: bool) -> Document:
        rate, hourly, needs = self.requests_per_minute, self.cost_per_hour, self.stages
        rows, busy = [], []
        for need in needs:
            replicas = f"{need.replicas:,}" if need.replicas else ""
            each_on = f"{need.devices}x{need.gpu}" if need.replicas else need.gpu
            share = f"{need.utilization:.0%}"
            rows.append([need.stage, replicas, each_on, f"{need.gpus:,}", format_seconds(need.time_s), share])
            busy.append(Stack(f"{need.stage} on {each_on}", [need.utilization], share, self.utilization))
        used, servers = sum(held.used for held in self.usage), sum(held.servers for held in self.usage)
        figures: Figures = {"GPUs in use": (f"{used:,}", f"in {counted(servers, 'server')}")}
        llms = [
            f"{one.stage} runs as {one.layout}: TTFT {format_seconds(one.ttft_s)}, TPOT {format_seconds(one.tpot_s)}."
            for one in needs
            if one.ttft_s and one.tpot_s
        ]
        launches = [
            section("", f"Each replica of {need.stage}:", Listing(need.launch)) for need in needs if need.launch
        ]
        if hourly is not None and rate:
            an_hour, a_request = format_money(hourly), format_money(hourly / 60 / rate)
            figures["Cost an hour"] = an_hour, f"for all of them{self._at_prices()}"
            figures["Cost a request"] = a_request, "at this rate"
        mix = "".join(f"{share:.0%} at {name}={choice}, " for name, choice, share in self.mix)
        held = [(need.stage, need.gpu, need.gpus) for need in needs]
        table = Table(["stage", "replicas", "each on", "GPUs", "busy a request", "utilization"], rows, left=(0, 2))
        return Document(
            kind="Serving capacity",
            title=f"{self.workflow.name} at {rate:,g} a minute",
            subtitle=f"{mix}at most {self.utilization:.0%} busy{self._terms()}",
            answer=f"Rent {shorthand(self.rented) or 'no GPU'} to keep up.",
            figures=figures,
            brief=[stage_table(held, self._about()), *llms],
            certainty=[
                "This scales one allocation up to the rate. It has no bound: another allocation may need fewer GPUs.",
                self._evidence(),
            ],
            sections=[
                self._stages(),
                section(
                    "GPUs of each stage",
                    gpus_by_stage(held) if detail else None,
                    table,
                    usage_line(self.usage),
                    *llms,
                ),
                section(
                    "How busy each stage is", Stacks(["share of the time"], busy, "the target") if detail else None
                ),
                servers_section(self.servers, self.usage, [need.stage for need in needs], detail) if detail else None,
            ],
            assumptions=self._assumed(),
            launch=section("Launch", *launches),
            version=self.version,
        )


def _parse_mix(mix: object, what: str) -> tuple[tuple[str, str, float], ...]:
    entries = list(mix.items()) if isinstance(mix, Mapping) else []
    if len(entries) != 1 or not isinstance(entries[0][1], Mapping):
        raise InputError(
            f"{what} must be the shares of one variant, as in {{'quality': {{'high': 1, 'low': 3}}}}, not {shown(mix)}"
        )
    name, choices = entries[0]
    name = parse_name(name, f"the variant of {what}")
    if fold(name) == PRICING:
        raise InputError(f"{what} cannot be of pricing, since requests share their servers: choose one price list")
    weights = mapping_of(partial(parse_number, least=0, most=1e18), "the share of", most=MAX_CHOICES)(choices, what)
    if not (total := sum(weights.values())):
        raise InputError(f"{what} gives no choice of {shown(name)} a share above zero")
    return tuple((name, choice, weight / total) for choice, weight in weights.items() if weight)


def _typed_mix(text: str, what: str) -> dict[str, dict[str, str]]:
    name, _, choices = text.partition("=")
    shares = [choice.strip().split(":") for choice in choices.split(",")]
    if any(len(share) != 2 for share in shares) or len(dict(shares)) < len(shares):
        raise InputError(f"{what} must give each choice one share, as in quality=high:1,low:3, not {shown(text)}")
    return {name.strip(): dict(shares)}


_RATE = number("the rate that the plan is scaled to keep up with", "N", least=1e-9, most=1e9)
_UTILIZATION = share("the largest share of the time for which a stage may be busy")
_MIX = Option("each choice's share, as in quality=high:1,low:3", "VARIANT=CHOICE:SHARE,...", _parse_mix, _typed_mix)


@checked()
def scale_serving(
    workflow: WorkflowLike,
    allocation: Iterable[GroupLike],
    requests_per_minute: Annotated[float, _RATE],
    *,
    utilization: Annotated[float, _UTILIZATION] = DEFAULT_UTILIZATION,
    mix: Annotated[Mapping[str, Mapping[str, float]] | None, _MIX] = None,
    rules: RulesChoice = "deployable",
    pricing: Pricing = None,
) -> ServingCapacity:
    """The replicas and servers that keep up with a rate of requests, each of which runs on `allocation`.

    Args:
        workflow: A `Workflow`, a built-in name or a path.
        allocation: The groups of one request, as `evaluate_serving` takes them. No group gets fewer replicas.
        mix: The shares of the output that each choice of one variant has: `{"quality": {"high": 1, "low": 3}}`.
        rules: "deployable" counts whole replicas and servers. "streamwise" counts GPUs, as the reference does.
    """
    job, groups = Job.load(workflow, rules, None, pricing), listed_groups(allocation, "an allocation")
    rate, shares = requests_per_minute, cast(tuple[tuple[str, str, float], ...], mix or ())
    kinds = [(_same_stages(job, name, choice), share) for name, choice, share in shares] or [(job, 1.0)]
    allocations = [core_allocation(kind, groups) for kind, _ in kinds]
    planned = {}
    for index, stage in enumerate(job.stages):
        if stage.llm:
            with naming(f"stage {stage.name!r}"):
                used = {stage.configs[group["config"]].gpu for group in allocations[0][index]}
                planned[index] = _planned(index, used, kinds, rate / 60, utilization)
    requests = [
        _core_request(kind, allocation, planned) | {"share": share}
        for (kind, share), allocation in zip(kinds, allocations, strict=True)
    ]
    found = msgspec.json.decode(_core.scale_serving(msgspec.json.encode(requests), rate, utilization))
    if found is None:
        raise InputError(
            f"{named('requests_per_minute')} is {rate:g}, which would take more than a million million GPUs"
        )
    stages = tuple(
        StageCapacity(
            **need | {"stage": job.stages[need["stage"]].name, "gpu": job.workflow.gpus[need["gpu"]].name},
            replicas=need["devices"] and need["gpus"] // need["devices"],
        )
        for need in found["needs"]
    )
    by_name = {job.stages[index].name: best for index, (_, best) in planned.items()}
    stages = tuple(_batched(need, by_name[need.stage]) if need.stage in by_name else need for need in stages)
    fixed_price = sum(
        share * stage.price for kind, share in kinds for stage in kind.workflow.stages if isinstance(stage, FixedStage)
    )
    is_priced = all(job.offers[need.gpu].price_per_hour for need in stages)
    return ServingCapacity(
        requests_per_minute=rate,
        utilization=utilization,
        mix=shares,
        stages=stages,
        usage=job.usage(found["gpus"]),
        servers=job.servers(found["gpus"]),
        cost_per_hour=found["cost_per_hour"] + 60 * rate * fixed_price if is_priced else None,
        workflow=job.workflow,
        rules=job.rules,
        assumptions=(*_ASSUMED, *[_BATCHED] * bool(planned)),
        version=_core.__version__,
    )


def _planned(
    index: int, used: Collection[str], kinds: Sequence[tuple[Job, float]], requests_per_s: float, utilization: float
) -> "tuple[str, InferenceCandidate]":
    """The replicas of a stage that names a model, on the best of the types of GPU that it has, and that type's name."""
    offers = {rented_gpu(name, offer.server_size): offer for name, offer in kinds[0][0].offers.items() if name in used}
    own = [(kind.stages[index], share) for kind, share in kinds]
    rates = [(stage.llm, requests_per_s * share * stage.units[0]) for stage, share in own if stage.llm]
    best = sized(rates, {gpu: offer.price_per_hour for gpu, offer in offers.items()}, utilization)
    return next(offer.name for gpu, offer in offers.items() if gpu.name == best.gpu), best


def _core_request(
    job: Job, allocation: list[list[dict[str, int]]], planned: "Mapping[int, tuple[str, InferenceCandidate]]"
) -> dict[str, Any]:
    """A stage that is planned already goes in as that many replicas that take no time, to be laid on the servers."""
    changed = {}
    for index, (gpu, best) in planned.items():
        stage = job.stages[index]
        config = Config(gpu=gpu, devices=best.replica.gpus, unit_s=(1e-30,))
        changed[stage.name] = replace(stage, configs=(config,), split=True, max_replicas=best.replicas)
        allocation[index] = [{"config": 0, "replicas": best.replicas}]
    stages = tuple(changed.get(stage.name, stage) for stage in job.workflow.stages)
    core = Job(replace(job.workflow, stages=stages), job.rules).core if planned else job.core
    return {"workflow": msgspec.Raw(core), "allocation": allocation}


def _batched(need: StageCapacity, best: "InferenceCandidate") -> StageCapacity:
    estimate, launch = best.estimate, None
    with contextlib.suppress(InputError):
        launch = estimate.export()
    return replace(
        need,
        base_gpus=best.replica.gpus,
        time_s=best.ttft_s + (estimate.deployment.output_tokens - 1) * best.tpot_s,
        utilization=estimate.requests_per_s / estimate.max_request_rate,
        layout=str(best.replica),
        ttft_s=best.ttft_s,
        tpot_s=best.tpot_s,
        launch=launch,
    )


def _same_stages(job: Job, name: str, choice: str) -> Job:
    with naming(named("mix")):
        varied = job.varied({name: choice})
        if [stage.name for stage in varied.stages] != [stage.name for stage in job.stages]:
            raise InputError(f"{name}={choice} has other stages, so it cannot share the replicas of this allocation")
    return varied
