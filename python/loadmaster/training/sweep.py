"""A sweep's point of `plan_training`, which may leave the batch open within a range."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from loadmaster._core import batches_for
from loadmaster.batches.sweep import LENGTHS
from loadmaster.errors import InfeasibleError, InputError, LoadmasterError
from loadmaster.hardware.cluster import Cluster, GpuGroup
from loadmaster.hardware.gpu import changed_gpu, load_gpu
from loadmaster.models import Model
from loadmaster.options import as_is, read_arguments
from loadmaster.registry import Arguments, Figure, Loader, Measure, SweepPlanner, taken
from loadmaster.results.wording import days_text, money_text
from loadmaster.training.calibration import load_calibration
from loadmaster.training.estimate import SAFE_MARGIN, TrainingEstimate
from loadmaster.training.job import Task, job_of
from loadmaster.training.options import DEFAULT_FRAMEWORK, DEFAULT_TOP, read_batches
from loadmaster.training.planner import plan_training
from loadmaster.training.search import Ranking, rank
from loadmaster.units import format_count, parse_count, parse_rate

_LINKS = ("nic", "scale_up", "gpus_per_node")


class _Point(NamedTuple):
    best: TrainingEstimate
    batch: int
    baseline: TrainingEstimate | None


def _cluster(arguments: Arguments) -> Cluster:
    links = taken(arguments, *_LINKS)
    if "cluster" in arguments:
        groups = arguments.pop("cluster").groups
    else:
        groups = [GpuGroup(arguments.pop("gpu"), arguments.pop("count"))]
    if "nic" in links:  # Under the name that a spec gives it.
        parse_rate(links["nic"], "network")
    if links:
        groups = [GpuGroup(changed_gpu(group.gpu, links), group.count, group.price_per_gpu_hour) for group in groups]
    return Cluster(tuple(groups))


def _read(arguments: Arguments) -> tuple[Callable[[int], Task], Arguments, Cluster]:
    """The task for any batch, and the other options."""
    cluster, options = _cluster(arguments), read_arguments(plan_training, arguments)
    model, seq_len, framework = (
        options.pop("model"),
        options.pop("seq_len"),
        options.pop("framework", DEFAULT_FRAMEWORK),
    )
    return lambda batch: Task.read(model, cluster, seq_len, batch, framework, options), options, cluster


def _fastest(arguments: Arguments) -> Ranking:
    """Over the batches that are worth trying on this cluster."""
    batches = read_batches(arguments.pop("global_batch"), "global_batch")
    task_of, options, cluster = _read(arguments)
    top = options.pop("top", DEFAULT_TOP)
    rankings: list[Ranking] = []
    errors: list[LoadmasterError] = []
    for batch in batches_for(cluster.gpus, cluster.groups[0].gpu.gpus_per_node, batches):
        try:
            rankings.append(rank(task_of(batch), options, top))
        except (InfeasibleError, InputError) as error:
            errors.append(error)
    if not rankings:
        raise min(errors, key=lambda error: isinstance(error, InputError))
    return max(
        rankings, key=lambda ranking: (min(ranking.job.margins[0], SAFE_MARGIN), ranking.candidates[0].tokens_per_s)
    )


def _plan(arguments: Arguments) -> _Point:
    ranking = _fastest(arguments)
    return _Point(ranking.candidates[0], ranking.job.global_batch, ranking.baseline)


def _with_budget(arguments: Arguments, found: _Point) -> _Point:
    del arguments["global_batch"]
    task_of, options, _ = _read(arguments)
    job, layout = job_of(task_of(found.batch), found.best.layout, options)
    return found._replace(best=job.estimate(layout))


def _at_end(name: str, end: int) -> Callable[[_Point], float | None]:
    """A figure that grows with the step's time, at the low or the high end of its likely range."""

    def get(point: _Point) -> float | None:
        amount: float | None = getattr(point.best, name)
        return amount and amount * point.best.step_range_s[end] / point.best.step_s

    return get


_HOW = "Run loadmaster train --export with the point's arguments, and these flags in place of its batch and any pins."
_DAYS = Measure(("days",), "time to train", days_text, unit="days")
_SPEED = Measure(("tokens_per_s",), "speed", lambda speed: f"{format_count(speed)} tokens/s", -1, "tokens a second")

SWEEP = SweepPlanner(
    plan=_plan,
    figures=(
        Figure("best.gpus", int),
        Figure("batch", int, is_headline=True),
        Figure("best.step_s", is_headline=True),
        Figure("step_low_s", get=lambda point: point.best.step_range_s[0]),
        Figure("step_high_s", get=lambda point: point.best.step_range_s[1]),
        Figure("best.tokens_per_s", is_headline=True),
        Figure("best.mfu", is_headline=True, is_share=True),
        Figure("best.peak_bytes", int),
        Figure("best.days", is_headline=True),
        Figure("days_low", get=_at_end("days", 0), is_headline=True),
        Figure("days_high", get=_at_end("days", 1), is_headline=True),
        Figure("best.gpu_hours"),
        Figure("best.cost", is_headline=True),
        Figure("cost_low", get=_at_end("cost", 0)),
        Figure("cost_high", get=_at_end("cost", 1)),
        Figure("best.energy_j"),
        Figure("baseline_step_s", get=lambda point: point.baseline and point.baseline.step_s),
        Figure("layout", str, lambda point: str(point.best.layout)),
        Figure("flags", str, lambda point: f"--global-batch {point.batch} {point.best.layout._flags()}", launches=_HOW),
    ),
    trades=[
        (_DAYS, Measure(("cost",), "cost", money_text)),
        (_DAYS, Measure(("gpu_hours",), "GPU time", lambda hours: f"{format_count(hours)} h", unit="hours")),
        (_SPEED, Measure(("gpus",), "number of GPUs", "{:,.0f}".format)),
    ],
    loaders=(
        Loader.of("model", Model.load),
        Loader.of("cluster", Cluster.load),
        Loader.of("gpu", load_gpu),
        Loader.of("calibration", load_calibration),
        LENGTHS,
    ),
    subjects=("model", "lengths"),
    builtin_names=Model.builtin_names,
    keys={
        **dict.fromkeys(("gpu", "scale_up", "gpus_per_node"), as_is),
        "count": partial(parse_count, most=2**63),
        "nic": lambda rate, _: parse_rate(rate, "network"),
        "global_batch": read_batches,
    },
    aliases={"network": "nic", "price": "price_per_gpu_hour"},
    stand_ins={"cluster": ("gpu", "count")},
    likely=("time", "step_s", "step_low_s", "step_high_s"),
    late=(frozenset(("price_per_gpu_hour", "tokens", "epochs", "goodput")), _with_budget),
)
