"""`plan_inference`, and a sweep's point of it."""

import math
import re
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import msgspec

from loadmaster import _core
from loadmaster import limits as bounds
from loadmaster.errors import InfeasibleError, InputError, as_given, named, warn
from loadmaster.inference import replica
from loadmaster.inference.engines import ENGINES
from loadmaster.inference.estimate import make_estimate
from loadmaster.inference.job import (
    INPUT_TOKENS,
    OUTPUT_TOKENS,
    REQUEST_RATE,
    EngineOptions,
    Gpus,
    Job,
    Lengths,
    Offer,
    load_job,
    load_offers,
    parse_prices,
    read_column,
    trace_file,
)
from loadmaster.inference.plan import (
    LIMIT_WORDS,
    FrontierPoint,
    InferenceCandidate,
    InferencePlan,
    Pool,
    RejectedReplica,
)
from loadmaster.inference.replica import Replica
from loadmaster.models import Model, ModelLike
from loadmaster.options import DEFAULT_UTILIZATION, Option, checked, count, share, some, switch
from loadmaster.registry import Arguments, Figure, Loader, Measure, Once, SweepPlanner, launch_figure
from loadmaster.units import format_bytes, format_duration, format_money, parse_duration, parse_number, shown
from loadmaster.words import fold, parse_choice, parse_pairs

if TYPE_CHECKING:
    from typing_extensions import Unpack

Pin: TypeAlias = int | Iterable[int] | None

_LIMIT_NAMES = {"ttft": "ttft_s", "ttft_p99": "ttft_p99_s", "p99_ttft": "ttft_p99_s", "tpot": "tpot_s", "itl": "tpot_s"}
_LARGE_STEPS = (4096, 8192, 16384)


def parse_limits(limits: object, what: str) -> dict[str, float]:
    """Seconds, from a mapping such as `{"ttft_s": 2, "tpot": "30ms"}`."""
    if not isinstance(limits, Mapping):
        raise InputError(f"{what} must be a mapping such as {{'ttft_s': 2, 'tpot_s': 0.03}}, not {shown(limits)}")
    parsed: dict[str, float] = {}
    for written, most in limits.items():
        stem, unit = re.split(r"(?:_(m?s))?$", fold(str(written)), maxsplit=1)[:2]
        name = _LIMIT_NAMES.get(stem) or parse_choice(written, f"a name in {what}", _LIMIT_NAMES.values())
        if name in parsed:
            raise InputError(f"{what} has {name} twice")
        place = f"{what}: {written}"
        if isinstance(most, timedelta) or (isinstance(most, str) and most.strip()[-1:].isalpha()):
            parsed[name] = parse_duration(most, place)
        elif unit:
            parsed[name] = parse_number(most, place, least=1e-6, most=1e9) / (1000 if unit == "ms" else 1)
        else:  # TTFT is spoken of in seconds, and TPOT in milliseconds.
            raise InputError(f"{place} must be a time with its unit, such as 2s or 30ms, not {shown(most)}")
    return parsed


class SearchOptions(EngineOptions, total=False):
    """Each of a replica's fields may be pinned to a value, or limited to several."""

    tp: Annotated[Pin, some(replica.TP)]
    pp: Annotated[Pin, some(replica.PP)]
    dp: Annotated[Pin, some(replica.DP)]
    ep: Annotated[Pin, some(replica.EP)]
    max_sequences: Annotated[Pin, some(replica.MAX_SEQUENCES)]
    max_batch_tokens: Annotated[Pin, some(replica.MAX_BATCH_TOKENS)]


PINS = tuple(name for name in SearchOptions.__annotations__ if name not in EngineOptions.__annotations__)
LIMITS = Option(
    "the most for ttft, ttft_p99 and tpot, as in ttft=2s,tpot=30ms", "NAME=TIME,...", parse_limits, parse_pairs
)
_GPUS = Option("types, such as H100,H200; or clusters", "GPU,...", from_text=lambda text, _: text.split(","))
_PRICES = Option("the rent of a GPU for an hour, as in H100=2.5,H200=3.2", "GPU=PRICE,...", parse_prices, parse_pairs)
_UTILIZATION = share("the limits hold up to the rate divided by this, which leaves room for peaks")


@checked(SearchOptions)
def plan_inference(
    model: ModelLike,
    gpu: Annotated[Gpus, _GPUS],
    *,
    input_tokens: Annotated[Lengths, INPUT_TOKENS],
    output_tokens: Annotated[Lengths, OUTPUT_TOKENS],
    request_rate: Annotated[float, REQUEST_RATE],
    limits: Annotated[Mapping[str, float | str] | None, LIMITS] = None,
    prices: Annotated[Mapping[str, float] | None, _PRICES] = None,
    utilization: Annotated[float, _UTILIZATION] = DEFAULT_UTILIZATION,
    disaggregate: Annotated[bool, switch("also try separate prefill and decode workers")] = False,
    top: Annotated[int, count("how many layouts to rank", most=bounds.CANDIDATES)] = 10,
    **options: "Unpack[SearchOptions]",
) -> InferencePlan:
    """The cheapest replicas that serve a rate of requests within limits on latency, or without prices the fewest GPUs.

    A GPU's name stands for as many as are needed. A cluster brings its own count, links and price.

    Raises:
        InfeasibleError: If nothing meets the limits. Its `nearest` is the estimate of what came closest.
    """
    offers = load_offers(gpu, prices)
    job = load_job(model, input_tokens, output_tokens, options)
    pins, engine = _pins(options, job), ENGINES[job.deployment.engine]
    refusals = {
        one: words for one in offers if (words := job.refusal(one.gpu, max(pins.get("max_batch_tokens", [math.inf]))))
    }
    if not (offers := tuple(one for one in offers if one not in refusals)):
        raise InputError(next(iter(refusals.values())))
    for words in refusals.values():
        warn(f"{words}, so that GPU is left out")
    terms = [job.device(one.gpu) | {"price": one.price_per_gpu_hour or 1, "most_gpus": one.count} for one in offers]
    most: dict[str, Any] = dict(limits or {})
    request = {
        "job": job.core,
        "offers": terms,
        "request_rate": request_rate,
        "utilization": utilization,
        "limits": most,
        "pins": pins,
        "any_ep": engine.any_ep,
        "blocks": engine.fp8_blocks if job.deployment.weights == job.deployment.stored_weights == "fp8" else None,
        "disaggregate": disaggregate,
        "top": top,
    }
    found = msgspec.json.decode(_core.plan_inference(msgspec.json.encode(request)))
    if not found["candidates"]:
        raise _infeasible(found["rejected"], found["nearest"], job, offers, most)

    def placed(entry: dict[str, Any]) -> dict[str, Any]:
        return {"gpu": offers[entry["offer"]].gpu.name, "replica": Replica(**entry["replica"])}

    def point(entry: dict[str, Any]) -> FrontierPoint:
        place, price = placed(entry), offers[entry.pop("offer")].price_per_gpu_hour
        gpus = entry["replicas"] * place["replica"].gpus
        return FrontierPoint(**entry | place, gpus=gpus, cost_per_hour=price and price * gpus)

    candidates = tuple(_candidate(one, job, offers, request_rate) for one in found["candidates"])
    job.warn_if_recast(candidates[0].estimate.deployment, candidates[0].gpu)
    return InferencePlan(
        candidates=candidates,
        baseline=found["baseline"] and _candidate(found["baseline"], job, offers, request_rate),
        baseline_tp=found["baseline_tp"],
        frontier=tuple(map(point, found["frontier"])),
        searched=found["searched"],
        rejected=tuple(
            RejectedReplica(**placed(one), reason=one.get("limit", one["reason"])) for one in found["rejected"]
        ),
        request_rate=request_rate,
        utilization=utilization,
        limits=most,
        offers=offers,
        version=_core.__version__,
        model=job.model,
    )


def _pins(options: Mapping[str, Any], job: Job) -> dict[str, Any]:
    """Less the steps that are too small for the sequences, or for the engine to start."""
    pins = {name: value for name, value in options.items() if name in PINS}
    if (tried := math.prod(map(len, pins.values()))) > bounds.PINNED_REPLICAS:
        raise InputError(f"the pins allow {tried:,} replicas, but at most {bounds.PINNED_REPLICAS:,} are tried")
    least = ENGINES[job.deployment.engine].least_batch_tokens(job.model)
    if steps := pins.get("max_batch_tokens", _LARGE_STEPS if least > 1 else ()):
        if (sequences := min(pins.get("max_sequences", [1]))) > max(steps):
            raise InputError(
                f"{named('max_sequences')} is {sequences:,}, but a step has room for only {max(steps):,} tokens"
            )
        pins["max_batch_tokens"] = [tokens for tokens in steps if tokens >= max(least, sequences)] or steps
    return pins


def _candidate(found: dict[str, Any], job: Job, offers: tuple[Offer, ...], rate: float) -> InferenceCandidate:
    offer = offers[found["offer"]]

    def pool(own: dict[str, Any]) -> dict[str, Any]:
        estimate = make_estimate(own["estimate"], job, offer, {"request_rate": rate / own["replicas"]})
        return {"replicas": own["replicas"], "limited_by": own["limited_by"], "estimate": estimate}

    pools = [pool(own) for own in (found, found["prefill"]) if own]
    gpus = sum(own["replicas"] * own["estimate"].replica.gpus for own in pools)
    hourly = offer.price_per_gpu_hour and offer.price_per_gpu_hour * gpus
    return InferenceCandidate(
        **pools[0],
        prefill=Pool(**pools[1]) if pools[1:] else None,
        gpus=gpus,
        cost_per_hour=hourly,
        cost_per_million_tokens=hourly and hourly / 3600 / (rate * job.deployment.output_tokens) * 1e6,
    )


def _infeasible(
    rejected: list[dict[str, Any]], found: dict[str, Any], job: Job, offers: tuple[Offer, ...], limits: dict[str, float]
) -> InfeasibleError:
    offer = offers[(rejection := rejected[0])["offer"]]
    narrower = f", or {as_given('weights', 'fp8')}" if job.deployment.weights in ("bf16", "fp16") else ""
    nearest = make_estimate(found, job, offer, {"concurrency": 1})
    layout = f"{nearest.replica} on {nearest.gpu}"
    if rejection["reason"] == "memory":
        return InfeasibleError(
            f"{job.model.name} and one request fit no replica: the nearest, {layout}, is "
            f"{format_bytes(rejection['short_bytes'])} short on each GPU. Try wider replicas or larger GPUs{narrower}",
            nearest=nearest,
            overshoot_bytes=rejection["short_bytes"],
        )
    if rejection["reason"] == "gpus":
        have = f"the cluster has {offer.count:,}" if offer.count else "too many to count"
        within = " within these limits" if limits else ""
        message = f"this rate{within} takes at least {rejection['gpus']:,} GPUs, as {layout}, but {have}"
        fitting = (one for one in rejected if one["reason"] != "memory" and one["offer"] == rejection["offer"])
        if (fewest := min(Replica(**one["replica"]).gpus for one in fitting)) > (offer.count or math.inf):
            message = (
                f"{job.model.name} and one request take {fewest:,} {offer.gpu.name} at any rate, but {have}. "
                f"Try more or larger GPUs{narrower}"
            )
        return InfeasibleError(message, nearest=nearest, fewest_gpus=rejection["gpus"])
    name = rejection["limit"]
    return InfeasibleError(
        f"no replica meets the limit of {format_duration(limits[name])} on {LIMIT_WORDS[name]}: the nearest, "
        f"{layout}, takes {format_duration(getattr(nearest, name))} even for a lone request",
        nearest=nearest,
    )


def _trace_loader(key: str) -> Loader:
    def load(given: Arguments, once: Once) -> Arguments:
        file = trace_file(given[key], key)
        return {key: once(read_column, file[0], column=file[1]) if file else given[key]}

    return Loader((key,), load)


_COST = Measure(("cost_per_hour",), "cost an hour", format_money)
_TPOT = Measure(("tpot_s",), "TPOT", format_duration, unit="ms", scale=1e-3)

SWEEP = SweepPlanner(
    plan=lambda arguments: plan_inference(**arguments),
    figures=(
        Figure("chosen_gpu", str, lambda plan: plan.best.gpu),
        Figure("layout", str, lambda plan: str(plan.best), is_headline=True),
        Figure("chosen_sequences", int, lambda plan: plan.best.replica.max_sequences),
        Figure("chosen_batch_tokens", int, lambda plan: plan.best.replica.max_batch_tokens),
        Figure("best.replicas", int),
        Figure("best.gpus", int, is_headline=True),
        Figure("best.cost_per_hour", is_headline=True),
        Figure("best.cost_per_million_tokens"),
        Figure("best.ttft_s", is_headline=True),
        Figure("best.tpot_s", is_headline=True),
        Figure("tpot_low_s", get=lambda plan: plan.best.estimate.likely("tpot_s")[0]),
        Figure("tpot_high_s", get=lambda plan: plan.best.estimate.likely("tpot_s")[1]),
        Figure("best.limited_by", str),
        Figure("baseline_gpus", int, lambda plan: plan.baseline and plan.baseline.gpus),
        launch_figure(),
    ),
    trades=[(_TPOT, _COST), (_TPOT, Measure(("gpus",), "number of GPUs", "{:,.0f}".format))],
    loaders=(
        Loader.of("model", Model.load),
        Loader.of("gpu", load_offers),
        *map(_trace_loader, ("input_tokens", "output_tokens")),
    ),
    subjects=("model", "request_rate", "input_tokens", "output_tokens"),
    builtin_names=Model.builtin_names,
    nested=("limits", "prices"),
    likely=("TPOT", "tpot_s", "tpot_low_s", "tpot_high_s"),
)
