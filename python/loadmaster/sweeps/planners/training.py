"""A point of `plan_training`, which may leave the batch open within a range."""

from collections.abc import Callable
from functools import partial
from typing import Any, get_args

from loadmaster import limits
from loadmaster.errors import InfeasibleError, InputError, LoadmasterError
from loadmaster.hardware.cluster import Cluster, GpuGroup
from loadmaster.hardware.gpu import changed_gpu, load_gpu
from loadmaster.models import Model
from loadmaster.spans import read_span
from loadmaster.sweeps.columns import Cells
from loadmaster.sweeps.planners.batches import LENGTHS
from loadmaster.sweeps.planners.planner import Arguments, Planner, loading, taken
from loadmaster.sweeps.ranges import is_range, read_range
from loadmaster.training.calibration.result import load_calibration
from loadmaster.training.choices import Effort, parse_headroom
from loadmaster.training.data import Cutting
from loadmaster.training.data_use import beside_full_rows
from loadmaster.training.estimate import SAFE_MARGIN
from loadmaster.training.frameworks import load_framework
from loadmaster.training.job import Task
from loadmaster.training.layout import as_list, parse_field
from loadmaster.training.planner import USUAL_FRAMEWORK, USUAL_TOP, PlanOptions
from loadmaster.training.ranking import Ranking, rank
from loadmaster.training.runtime import CHOICES
from loadmaster.training.sizing.counts import batches_for, read_batches
from loadmaster.units import parse_count, parse_number, parse_rate
from loadmaster.words import parse_choice

_LINKS = ("nic", "scale_up", "gpus_per_node")


def _cluster(arguments: Arguments) -> Cluster:
    links = taken(arguments, _LINKS)
    if "cluster" in arguments:
        groups = arguments.pop("cluster").groups
    else:
        groups = [GpuGroup(arguments.pop("gpu"), arguments.pop("count"))]
    if "nic" in links:  # Under the name that a spec gives it.
        parse_rate(links["nic"], "network")
    if links:
        groups = [GpuGroup(changed_gpu(group.gpu, links), group.count, group.price_per_gpu_hour) for group in groups]
    return Cluster(tuple(groups))


def _allowed_batches(value: Any) -> tuple[Any, ...]:
    if isinstance(value, str):
        value = read_span(value, "global_batch") or value
    elif is_range(value):
        value = read_range(value, "global_batch")
    # A single one is left to the planner, which is stricter about how it is written.
    return (value,) if isinstance(value, int | str) else read_batches(value)


def _fastest(arguments: Arguments) -> Ranking:
    """Over the batches that are worth trying on this cluster."""
    cluster, batches = _cluster(arguments), _allowed_batches(arguments.pop("global_batch"))
    model, seq_len = arguments.pop("model"), arguments.pop("seq_len")
    framework = arguments.pop("framework", USUAL_FRAMEWORK)
    top = parse_count(arguments.pop("top", USUAL_TOP), "top", most=limits.CANDIDATES)
    options: Any = arguments | {"needs_no_remedy": True}
    rankings: list[Ranking] = []
    errors: list[LoadmasterError] = []
    for batch in batches_for(cluster.gpus, cluster.groups[0].gpu.gpus_per_node, batches):
        try:
            task = Task.read(model, cluster, seq_len, batch, framework, options)
            ranking = rank(task, options, top)
            rankings.append(beside_full_rows(task, task.samples, options, ranking, top)[0] if task.samples else ranking)
        except (InfeasibleError, InputError) as error:
            errors.append(error)
    if not rankings:
        raise min(errors, key=lambda error: isinstance(error, InputError))
    return max(
        rankings, key=lambda ranking: (min(ranking.job.margins[0], SAFE_MARGIN), ranking.candidates[0].tokens_per_s)
    )


def _figures(arguments: Arguments) -> Cells:
    ranking = _fastest(arguments)
    best, baseline = ranking.candidates[0], ranking.baseline

    def with_range(amount: float | None) -> list[float | None]:
        return [amount, *(amount and amount * end / best.step_s for end in best.step_range_s)]

    return (
        best.gpus,
        ranking.job.global_batch,
        best.step_s,
        *best.step_range_s,
        best.tokens_per_s,
        best.mfu,
        best.peak_bytes,
        *with_range(best.days),
        best.gpu_hours,
        *with_range(best.cost),
        best.energy_j,
        baseline.step_s if baseline else None,
        str(best.layout),
    )


def _check_pin(name: str, value: object) -> None:
    for each in as_list(value) or [value]:
        parse_field(name, each)


_WORDS: dict[str, Any] = {**CHOICES, "effort": get_args(Effort), "oversize": get_args(Cutting)}
_MOST = {"seq_len": limits.SEQ_LEN, "tokens": limits.TOKENS, "top": limits.CANDIDATES, "count": 2**63}
_CHECKS: dict[str, Callable[[Any], object]] = {
    **{name: partial(parse_choice, what=name, choices=choices) for name, choices in _WORDS.items()},
    **{name: partial(parse_count, what=name, most=most) for name, most in _MOST.items()},
    **{name: partial(_check_pin, name) for name in (*limits.LAYOUT, "sequence_parallel", "schedule")},
    "global_batch": lambda value: read_batches(_allowed_batches(value)),
    "framework": load_framework,
    "goodput": partial(parse_number, what="goodput", least=0.01, most=1),
    "headroom": parse_headroom,
    "nic": partial(parse_rate, what="network"),
    "price_per_gpu_hour": lambda price: GpuGroup(load_gpu("H100"), 1, price),
}

PLANNER = Planner(
    keys=(
        *("model", "cluster", "gpu", "count", *_LINKS, "seq_len", "global_batch", "framework", "top", "column"),
        *PlanOptions.__annotations__,
    ),
    required=(("model",), ("cluster", "gpu and count"), ("seq_len",), ("global_batch",)),
    aliases={"network": "nic", "price": "price_per_gpu_hour"},
    nested=(),
    loaders=(
        loading("model", Model.load),
        loading("cluster", Cluster.load),
        loading("gpu", load_gpu),
        loading("calibration", load_calibration),
        LENGTHS,
    ),
    checks=_CHECKS,
    figures=_figures,
)
