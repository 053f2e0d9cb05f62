"""Ranks the layouts of a training run, or estimates one."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import msgspec

from loadmaster import _core
from loadmaster.inputs.cluster import ClusterLike
from loadmaster.inputs.model import ModelLike
from loadmaster.records import limits
from loadmaster.records.errors import InfeasibleError, InputError, did_you_mean
from loadmaster.records.estimate import Rejection, StageBalance, TrainingEstimate
from loadmaster.records.layout import Layout, Schedule
from loadmaster.records.timeline import PipelineTimeline
from loadmaster.records.units import format_bytes, parse_count, shown
from loadmaster.training.assumptions import assumptions
from loadmaster.training.choices import Effort, Placement, RecomputeChoice, read_choices
from loadmaster.training.job import Job, JobOptions
from loadmaster.training.plan import TrainingPlan
from loadmaster.training.simulation import timeline_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

USUAL_FRAMEWORK, USUAL_TOP = "megatron", 10

T = TypeVar("T")
Pin: TypeAlias = T | Iterable[T] | None


class PlanOptions(JobOptions, total=False):
    """Those options, each field of `Layout` as one value or a list of allowed ones, and how to place the layers."""

    dp: Pin[int]
    tp: Pin[int]
    pp: Pin[int]
    vpp: Pin[int]
    cp: Pin[int]
    ep: Pin[int]
    expert_tp: Pin[int]
    micro_batch: Pin[int]
    zero: Pin[int]
    dp_shard: Pin[int]
    sequence_parallel: Pin[bool]
    recompute: Pin[RecomputeChoice]
    schedule: Pin[Schedule]
    layer_counts: Sequence[Sequence[int]] | Sequence[int] | None
    recompute_counts: Sequence[Sequence[int]] | Sequence[int] | None
    recompute_layers: int | None
    placement: Placement | None
    effort: Effort | None
    headroom: str | None


def plan_training(
    model: ModelLike,
    cluster: ClusterLike,
    *,
    seq_len: int,
    global_batch: int,
    framework: str = USUAL_FRAMEWORK,
    top: int = USUAL_TOP,
    **options: "Unpack[PlanOptions]",
) -> TrainingPlan:
    """The `top` fastest layouts that fit, among those that the framework accepts.

    `global_batch` counts rows of `seq_len` tokens. Any field of `Layout` can be pinned (`tp=8`), and any scalar
    one limited (`tp=[4, 8]`). Layers, and how many of them are recomputed, are balanced over the stages. `placement`
    can instead be "even", or a `PipelinePlacement` to adapt to each candidate. `recompute="full"` recomputes every
    layer, "some" as many as is best, and `recompute_layers` so many in every slot. `effort="thorough"` balances for
    seconds, not milliseconds. `headroom`, such as "4GiB", is memory that every GPU must have to spare.
    The other options are those of `estimate_training`.

    Raises InputError if an input is wrong or no layout is legal, and InfeasibleError if none fits.
    """
    _refuse_unknown("plan_training", options, [*PlanOptions.__annotations__, "top"])
    job = Job.read(model, cluster, seq_len, global_batch, framework, options)
    pins, choices = read_choices(job, options)
    wanted = parse_count(top, "top", most=limits.CANDIDATES)
    found = msgspec.json.decode(_core.plan_training(*job.for_core(), msgspec.json.encode(choices), wanted))
    if found["outcome"] == "infeasible":
        raise _nothing_fits(job, found, choices["headroom_bytes"], pinned=bool(pins))
    balance = found["balance"]
    return TrainingPlan(
        candidates=tuple(map(job.estimate_from, found["candidates"])),
        baseline=found["baseline"] and job.estimate_from(found["baseline"]),
        balance=StageBalance(
            lower_bound_s=balance.pop("lower_bound_s"),
            **{name: figures and job.estimate_from(figures) for name, figures in balance.items()},
        ),
        legal_layouts=found["legal"],
        rejected=tuple(Rejection(**rejection) for rejection in found["rejected"]),
        assumptions=assumptions(job),
        model=job.model,
        cluster=job.cluster,
        seq_len=job.seq_len,
        global_batch=job.global_batch,
        framework=str(job.framework),
        image_patches=job.image_patches,
        tokens=job.tokens,
        goodput=job.goodput,
        pins=tuple(pins.items()),
        calibration=None if options.get("calibration") is None else job.calibration,
        version=_core.__version__,
    )


def estimate_training(
    model: ModelLike,
    cluster: ClusterLike,
    layout: Layout,
    *,
    seq_len: int,
    global_batch: int,
    framework: str = USUAL_FRAMEWORK,
    **options: "Unpack[JobOptions]",
) -> TrainingEstimate:
    """The time and memory of one layout, whether or not it fits.

    `precision`, `attention`, `loss`, `grad_precision`, `dispatcher`, `overlap` and `expert_imbalance` default to
    the framework's. `image_patches` is the vision tower's work for each row. With a budget of `tokens`, the
    estimate has days, cost and energy, at `goodput` (0.9) and `price_per_gpu_hour` (the cluster's).

    Raises InputError if an input is wrong or the framework would not accept the layout.
    """
    _refuse_unknown("estimate_training", options, JobOptions.__annotations__)
    checked = _checked(layout)
    job = Job.read(model, cluster, seq_len, global_batch, framework, options)
    return job.estimate_from(
        msgspec.json.decode(_core.estimate_training(*job.for_core(), msgspec.json.encode(checked)))
    )


def simulate_training(
    model: ModelLike,
    cluster: ClusterLike,
    layout: Layout,
    *,
    seq_len: int,
    global_batch: int,
    framework: str = USUAL_FRAMEWORK,
    **options: "Unpack[JobOptions]",
) -> PipelineTimeline:
    """Every pass of the step that `estimate_training` times for the same arguments."""
    _refuse_unknown("simulate_training", options, JobOptions.__annotations__)
    checked = _checked(layout)
    return timeline_of(Job.read(model, cluster, seq_len, global_batch, framework, options), checked)


def _checked(layout: object) -> Layout:
    if not isinstance(layout, Layout):
        raise InputError(f"layout must be a Layout, such as Layout(tp=8, pp=4), not {shown(layout)}")
    # Built again, since msgspec's `replace` does not check what it is given on every version.
    return Layout(**msgspec.structs.asdict(layout))


def _refuse_unknown(function: str, options: Mapping[str, object], known: Iterable[str]) -> None:
    if name := min(options.keys() - set(known), default=None):
        raise TypeError(f"{function}() got an unexpected keyword argument {name!r}: {did_you_mean(name, known)}")


def _nothing_fits(job: Job, found: dict[str, Any], headroom: int, *, pinned: bool) -> InfeasibleError:
    nearest = job.estimate_from(found["nearest"])
    overshoot = nearest.peak_bytes + headroom - nearest.capacity_bytes
    fewest, in_nodes = found["fewest_gpus"], found["fewest_in_whole_nodes"]
    if fewest is None:
        change = "free a pinned field, " if pinned else ""
        remedy = (
            f"no number of GPUs was found that would do with global_batch={job.global_batch}, "
            f"so {change}raise the batch, shorten the rows or change the framework"
        )
    elif found["skipped_counts"]:
        remedy = f"{fewest:,} GPUs would do, and perhaps a few less"
    else:
        rounded = f" ({in_nodes:,} in whole nodes)" if in_nodes and in_nodes != fewest else ""
        remedy = f"the fewest GPUs that would do are {fewest:,}{rounded}"
    return InfeasibleError(
        f"{job.model.name} does not fit on {job.cluster}: the nearest layout ({nearest.layout}) needs "
        f"{format_bytes(nearest.peak_bytes)} a GPU, {format_bytes(overshoot)} too much; {remedy}",
        nearest=nearest,
        overshoot_bytes=overshoot,
        fewest_gpus=fewest,
    )
