"""The model, the traffic and the engine, from their arguments to what the core takes."""

import functools
import math
import os
from collections.abc import Iterable, Mapping
from numbers import Number
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeAlias, TypedDict, get_args

import msgspec
from msgspec.structs import replace

from loadmaster import _core, limits
from loadmaster.errors import InputError, named, naming, warn
from loadmaster.files import read_builtin
from loadmaster.hardware.cluster import Cluster, ClusterLike, names_a_cluster, parse_price
from loadmaster.hardware.gpu import Gpu, load_gpu
from loadmaster.inference.engines import ENGINES
from loadmaster.inference.replica import Deployment, EngineName, KvDtype, Weights
from loadmaster.models.model import Model, ModelLike, decoder, guess_in_words
from loadmaster.models.sources import find_checkpoint
from loadmaster.options import Option, Reader, as_list, choice, number, share
from loadmaster.record import Constant, Record
from loadmaster.units import parse_number, shown
from loadmaster.words import parse_choice, squeeze

Lengths: TypeAlias = float | Iterable[int] | str | os.PathLike[str]
Gpus: TypeAlias = ClusterLike | Iterable[ClusterLike]

_ALIASES = {
    "tensorrtllm": "trtllm",
    "bfloat16": "bf16",
    **dict.fromkeys(("float16", "half"), "fp16"),
    **dict.fromkeys(("fp8e4m3", "fp8e5m2", "e4m3", "e5m2"), "fp8"),
    **dict.fromkeys(("awq", "gptq", "w4a16"), "int4"),
}
_CACHE_ALIASES = _ALIASES | dict.fromkeys(("bf16", "bfloat16", "fp16", "float16", "half"), "auto")
_TEXT_ADVICE = "a trace has numbers of tokens, which load_lengths can count"


def trace_file(value: object, argument: str) -> tuple[str, str] | None:
    """The path and the column that `FILE:COLUMN` names. The column is by default named as the argument is."""
    if not isinstance(value, str | os.PathLike):
        return None
    path, colon, column = (text := os.fsdecode(value)).rpartition(":")
    if colon and not os.path.lexists(text):
        return path, column
    is_number = isinstance(value, str) and not os.path.lexists(text) and not Path(text).suffix[1:2].isalpha()
    return None if is_number else (text, argument)


def read_column(path: str, column: str) -> Any:
    """Only a trace pays for NumPy."""
    from loadmaster.batches.samples import read_lengths

    return read_lengths(path, column, None, "all", for_text=_TEXT_ADVICE).array


def _lengths(argument: str, help: str) -> Option:
    def read(value: Any, what: str) -> Any:
        if file := trace_file(value, argument):
            with naming(f"{what}, as FILE:COLUMN"):
                value = read_column(*file)
        elif isinstance(value, Number | str | None):
            return parse_number(value, what, least=1, most=limits.SEQ_LEN)
        from loadmaster.files.arrays import check_size, counts

        check_size(value, what, bytes_each=16)
        if not len(array := counts(value, what, most=limits.SEQ_LEN)):
            raise InputError(f"{what} is an empty trace: give at least one request, or a mean")
        return array

    return Option(f"{help}: a mean, or a trace as an array or FILE:COLUMN", "N", read)


def _spelt(literal: object, aliases: Mapping[str, str] = _ALIASES) -> Reader:
    def read(word: object, what: str) -> Any:
        return parse_choice(
            aliases.get(squeeze(word), word) if isinstance(word, str) else word, what, get_args(literal)
        )

    return read


INPUT_TOKENS = _lengths("input_tokens", "tokens in a prompt")
OUTPUT_TOKENS = _lengths("output_tokens", "tokens in an answer")
REQUEST_RATE = number("requests a second, which arrive at random", "N", least=1e-6, most=1e7)
ENGINE = choice("what serves it, by default vllm", EngineName, _spelt(EngineName))
WEIGHTS = choice("their format, by default the config's", Weights, _spelt(Weights))
KV_DTYPE = choice("the KV cache's format, where auto is 16 bits", KvDtype, _spelt(KvDtype, _CACHE_ALIASES))


class EngineOptions(TypedDict, total=False):
    """The engine."""

    engine: Annotated[EngineName | None, ENGINE]
    weights: Annotated[Weights | None, WEIGHTS]
    kv_dtype: Annotated[KvDtype | None, KV_DTYPE]
    cached_share: Annotated[float | None, share("of each prompt, which the prefix cache has (default 0)", least=0)]
    memory_utilization: Annotated[float | None, share("of a GPU's memory, which the engine may use (default 0.9)")]


class Fitted(Record, frozen=True, kw_only=True):
    """The contents of `data/inference.json`."""

    fitted_by: str
    likely_ranges: dict[str, tuple[float, float]]
    """What measured over predicted lies between, for about four in five runs of a source left out of the fit."""
    constants: dict[str, Constant]


@functools.cache
def fitted() -> Fitted:
    """Those that come with the package."""
    return msgspec.convert(read_builtin("inference.json"), Fitted)


class Offer(Record, frozen=True):
    """A type of GPU that a plan may use."""

    gpu: Gpu
    price_per_gpu_hour: float | None = None
    count: int | None = None
    """None for as many as are needed."""


def load_offers(gpus: object, prices: Mapping[str, float] | None = None) -> tuple[Offer, ...]:
    """From names and clusters."""
    offers: list[Offer] = []
    for source in as_list(gpus):
        if isinstance(source, Offer):
            offers.append(source)
        elif names_a_cluster(source):
            groups = Cluster.load(source).groups  # type: ignore[arg-type]
            offers += (Offer(group.gpu, group.price_per_gpu_hour, group.count) for group in groups)
        else:
            offers.append(Offer(load_gpu(source)))
    if not 0 < len(offers := list(dict.fromkeys(offers))) <= limits.SIZED_TYPES:
        raise InputError(f"{named('gpu')} must name from 1 to {limits.SIZED_TYPES} types of GPU, not {len(offers):,}")
    names = [offer.gpu.name for offer in offers]
    for written, price in (prices or {}).items():
        with naming(named("prices")):
            if (name := written if written in names else load_gpu(written).name) not in names:
                raise InputError(f"{name} is not among the GPUs, which are {', '.join(names)}")
        offers = [Offer(one.gpu, price, one.count) if one.gpu.name == name else one for one in offers]
    if 0 < len(free := [offer.gpu.name for offer in offers if offer.price_per_gpu_hour is None]) < len(offers):
        raise InputError(f"{named('prices')} has none for {' or '.join(free)}: price every type of GPU, or none")
    return tuple(offers)


def parse_prices(prices: object, what: str) -> dict[str, float]:
    """By the GPUs' names."""
    if not isinstance(prices, Mapping):
        raise InputError(f"{what} must be a mapping such as {{'H100': 2.5}}, not {shown(prices)}")
    if len(prices) > limits.SIZED_TYPES:
        raise InputError(f"{what} may have at most {limits.SIZED_TYPES} types of GPU, not {len(prices):,}")
    return {name: parse_price(price, f"{what}: {shown(name)}") for name, price in prices.items()}


class Job(NamedTuple):
    """All that is the same for every GPU and replica."""

    model: Model
    deployment: Deployment
    core: dict[str, Any]

    def device(self, gpu: Gpu) -> dict[str, Any]:
        """A GPU with the engine's defaults on it."""
        sequences, tokens = (engine := ENGINES[self.deployment.engine]).batch_limits(gpu)
        tokens = max(tokens, engine.least_batch_tokens(self.model))
        return {"gpu": gpu, "max_sequences": sequences, "max_batch_tokens": tokens}

    def on(self, gpu: Gpu) -> Deployment:
        """Without bf16, weights in it run as fp16."""
        is_recast = self.deployment.weights == "bf16" and not gpu.has_bf16
        return replace(self.deployment, weights="fp16") if is_recast else self.deployment

    def refusal(self, gpu: Gpu, max_batch_tokens: float = math.inf) -> str | None:
        """Why the engine would not start, if it would not."""
        engine = ENGINES[self.deployment.engine]
        if max_batch_tokens < (least := engine.least_batch_tokens(self.model)):
            return f"{engine.title} needs {named('max_batch_tokens')} of at least {least:,} for {self.model.name}"
        return engine.refusal(self.model, self.on(gpu), gpu)

    def warn_if_recast(self, chosen: Deployment, gpu: str) -> None:
        """Of what the caller is given, and not of every GPU that was tried."""
        if chosen.weights != self.deployment.weights:
            warn(f"{gpu} has no bf16, so the weights run as fp16, in which some models overflow")


def load_job(source: ModelLike, inputs: Any, outputs: Any, options: EngineOptions) -> Job:
    """`inputs` and `outputs` are as their options read them."""
    model = decoder(Model.load(source))
    if (weights := options.get("weights") or model.quantization or "bf16") not in get_args(Weights):
        raise InputError(
            f"{model.name} is quantized as {shown(weights)}: give the nearest format as {named('weights')}"
        )
    traffic, requests = _traffic(inputs, outputs)
    checkpoint, revision = find_checkpoint(source if isinstance(source, str | os.PathLike) else model.name)
    has_state = any(layer.recurrent for layer in model.layer_kinds)
    deployment = Deployment(
        model=model.name,
        checkpoint=checkpoint,
        revision=revision,
        weights=weights,  # type: ignore[arg-type]
        stored_weights=model.quantization,
        kv_dtype=options.get("kv_dtype") or "auto",
        engine=options.get("engine") or "vllm",
        memory_utilization=options.get("memory_utilization") or 0.9,
        input_tokens=sum(one["share"] * one["input_tokens"] for one in traffic["bins"]),
        output_tokens=sum(one["share"] * one["output_tokens"] for one in traffic["bins"]),
        longest_tokens=traffic["longest_tokens"],
        traced_requests=requests,
        cached_share=options.get("cached_share") or 0.0,
        context=_context(model),
        has_experts=any(layer.experts for layer in model.layer_kinds),
        has_state=has_state,
        state_bytes=2 * model.cache_bytes(0) if has_state else 0,  # Engines keep it in fp32.
        caveats=tuple(guess_in_words(model)),
    )
    if deployment.context and deployment.longest_tokens > deployment.context:
        warn(
            f"a request has {deployment.longest_tokens:,} tokens, and {model.name}'s context is {deployment.context:,}"
        )
    engine = ENGINES[deployment.engine]
    traits = ("mixes_steps", "reserves_output", "shares_what_is_free", "logit_bytes", "is_compiled")
    core = {
        "model": model,
        "traffic": traffic | {"cached_share": deployment.cached_share},
        "weights": weights,
        "kv_bytes": 1 if deployment.kv_dtype == "fp8" else 2,
        "memory_utilization": deployment.memory_utilization,
        "engine": {name: getattr(engine, name) for name in traits},
        "constants": {name: constant.value for name, constant in fitted().constants.items()},
    }
    return Job(model, deployment, core)


def _context(model: Model) -> int | None:
    """Linear and dynamic scaling stretch the config's positions. With the other kinds, those are stretched already."""
    if not (design := model.design) or not design.max_positions:
        return None
    rotary = design.rotary
    is_stretched = rotary and rotary.scaling in ("linear", "dynamic") and not model.family.startswith("gemma3")
    return int(design.max_positions * ((rotary and is_stretched and rotary.factor) or 1))


def _traffic(inputs: Any, outputs: Any) -> tuple[dict[str, Any], int]:
    if isinstance(inputs, float) and isinstance(outputs, float):
        bins = [{"share": 1, "input_tokens": inputs, "output_tokens": outputs, "output_square": outputs**2}]
        longest, longest_output, requests = inputs + outputs, outputs, 0
    else:
        import numpy as np

        if np.ndim(inputs) and np.ndim(outputs) and len(inputs) != len(outputs):
            raise InputError(
                f"{named('input_tokens')} has {len(inputs):,} requests, but {named('output_tokens')} {len(outputs):,}"
            )
        inputs, outputs = (np.ascontiguousarray(one, np.int32) for one in np.broadcast_arrays(inputs, outputs))
        bins = msgspec.json.decode(_core.bin_requests(inputs, outputs))
        longest, longest_output, requests = (inputs + outputs).max(), outputs.max(), len(inputs)
    ends = {"longest_tokens": math.ceil(longest), "longest_output_tokens": math.ceil(longest_output)}
    return {"bins": bins, **ends}, requests
