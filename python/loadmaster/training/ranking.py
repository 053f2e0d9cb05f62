"""One search of the core, and the ranking over all the ways to use a cluster's types of GPU."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any, NamedTuple

import msgspec

from loadmaster import _core
from loadmaster.records.errors import InfeasibleError, InputError, LoadmasterError
from loadmaster.records.estimate import Rejection, StageBalance, TrainingEstimate
from loadmaster.records.layout import Layout
from loadmaster.records.mixed import MixedUse, TypeAlone
from loadmaster.records.units import format_bytes
from loadmaster.training import gpu_types
from loadmaster.training.choices import Pins, read_choices
from loadmaster.training.job import Job, Task

_SLOWER = "slower", "is not faster than the ranked layouts, whether or not it fits"


class Ranking(NamedTuple):
    """The fastest layouts, and what is known of the first."""

    job: Job
    """That of the first."""
    pins: Pins
    candidates: tuple[TrainingEstimate, ...]
    baseline: TrainingEstimate | None
    balance: StageBalance
    legal_layouts: int
    rejected: tuple[Rejection, ...]
    epoch: tuple[int, float] | None
    """With samples: the first's steps in an epoch, and its imbalance had the rows not been balanced."""
    is_proved: bool = False
    mixed: MixedUse | None = None


def rank(task: Task, options: Mapping[str, Any], top: int) -> Ranking:
    """The `top` fastest layouts on any of the cluster's types. Raises if there is none."""
    names = tuple(gpu_types.named(task.cluster))
    pinned = options.get("stage_gpus")
    if not task.is_mixed or pinned is not None:
        return _search(task, names if pinned is None else task.types_of(Layout(stage_gpus=pinned)), options, top)
    # Each set of types has a search of its own, so that adding a type cannot take away what was found without it.
    found = {types: _attempt(task, types, options, top) for types in _subsets(names)}
    rankings = [ranking for ranking in found.values() if isinstance(ranking, Ranking)]
    if not rankings:
        raise _refusal(task, [error for error in found.values() if isinstance(error, LoadmasterError)])
    rankings.sort(key=lambda ranking: -ranking.candidates[0].tokens_per_s)
    candidates = [candidate for ranking in rankings for candidate in ranking.candidates]
    baselines = [ranking.baseline for ranking in rankings if ranking.baseline]
    return rankings[0]._replace(
        candidates=tuple(sorted(candidates, key=lambda candidate: -candidate.tokens_per_s)[:top]),
        baseline=max(baselines, key=lambda baseline: baseline.tokens_per_s, default=None),
        legal_layouts=sum(ranking.legal_layouts for ranking in rankings),
        rejected=_all_rejected(rankings, len(candidates[top:])),
        mixed=_mixed_use(task, options, found, [ranking for ranking in rankings if ranking.job.is_mixed]),
    )


def _subsets(names: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    return (types for size in range(1, len(names) + 1) for types in combinations(names, size))


def _attempt(task: Task, types: tuple[str, ...], options: Mapping[str, Any], top: int) -> Ranking | LoadmasterError:
    try:
        return _search(task, types, options, top)
    except LoadmasterError as error:
        return error


def _search(task: Task, stages: tuple[str, ...], options: Mapping[str, Any], top: int) -> Ranking:
    """On the types among `stages`, each of which takes at least one stage."""
    job = task.on(stages, options)
    pins, choices = read_choices(job, options)
    if options.get("stage_gpus") is not None:
        if len(stages) not in choices.get("pp", [len(stages)]):
            raise InputError(f"stage_gpus names {len(stages)} stages, which pp excludes")
        pins["stage_gpus"], choices["pp"], choices["team"] = (stages,), [len(stages)], job.team(stages) or None
    needs_no_remedy = task.is_mixed or options.get("needs_no_remedy", False)
    choices |= {"needs_no_remedy": needs_no_remedy, "is_baseline": options.get("is_baseline", False)}
    found = msgspec.json.decode(_core.plan_training(*job.for_core(), msgspec.json.encode(choices), top))
    if found.get("outcome") == "infeasible":
        raise _nothing_fits(job, found, choices, pinned=bool(pins))
    if not found["candidates"]:
        if not found["legal"]:
            raise InputError(f"{job.framework} has no legal pipeline with stages on each of {job.cluster}")
        raise InfeasibleError(f"{job.model.name} does not fit on {job.cluster} with stages of each type")
    balance, ranked = found["balance"], len(found["candidates"])
    unranked = [{"rule": _SLOWER[0], "count": found["legal"] - ranked, "reason": _SLOWER[1]}]
    return Ranking(
        job=job,
        pins=pins,
        candidates=tuple(map(job.estimate_from, found["candidates"])),
        baseline=found.get("baseline") and job.estimate_from(found["baseline"]),
        balance=StageBalance(
            lower_bound_s=balance.pop("lower_bound_s"),
            **{name: figures and job.estimate_from(figures) for name, figures in balance.items()},
        ),
        legal_layouts=max(found["legal"], ranked),
        rejected=tuple(Rejection(**each) for each in found.get("rejected", unranked) if each["count"] > 0),
        epoch=found["candidates"][0]["epoch"],
        is_proved=found.get("is_proved", False),
    )


def _mixed_use(
    task: Task,
    options: Mapping[str, Any],
    found: Mapping[tuple[str, ...], Ranking | LoadmasterError],
    together: list[Ranking],
) -> MixedUse:
    def alone(name: str, gpus: int) -> TypeAlone:
        ranking = found[name,]
        if isinstance(ranking, Ranking):
            return TypeAlone(gpu=name, gpus=gpus, best=ranking.candidates[0])
        return TypeAlone(gpu=name, gpus=gpus, best=None, why_none=str(ranking))

    even = {name: value for name, value in options.items() if not name.endswith("_counts")}
    even |= {"placement": "even", "is_baseline": True}
    attempts = [_attempt(task, ranking.job.names, even, 1) for ranking in together]
    evenly = [ranking.candidates[0] for ranking in attempts if isinstance(ranking, Ranking)]
    return MixedUse(
        together=together[0].candidates[0] if together else None,
        evenly=max(evenly, key=lambda estimate: estimate.tokens_per_s, default=None),
        alone=tuple(alone(name, group.count) for name, group in gpu_types.named(task.cluster).items()),
        optimal=bool(together) and all(ranking.is_proved for ranking in together),
    )


def _all_rejected(rankings: list[Ranking], outranked: int) -> tuple[Rejection, ...]:
    counts = Counter({_SLOWER: outranked})
    for rejection in (rejection for ranking in rankings for rejection in ranking.rejected):
        counts[rejection.rule, rejection.reason] += rejection.count
    return tuple(Rejection(rule=rule, count=count, reason=why) for (rule, why), count in counts.most_common() if count)


def _refusal(task: Task, errors: list[LoadmasterError]) -> LoadmasterError:
    """For a mixed cluster on which no set of types has a plan."""
    too_large = [error for error in errors if isinstance(error, InfeasibleError)]
    if not too_large:
        return errors[0]
    nearest = min(too_large, key=lambda error: error.overshoot_bytes or 2**64)
    return InfeasibleError(
        f"{task.model.name} fits neither on {task.cluster} nor on one type of it, so add GPUs. {nearest}",
        nearest=nearest.nearest,
        overshoot_bytes=nearest.overshoot_bytes,
    )


def _nothing_fits(job: Job, found: dict[str, Any], choices: Mapping[str, Any], *, pinned: bool) -> InfeasibleError:
    nearest = job.estimate_from(found["nearest"])
    overshoot = nearest.peak_bytes + choices["headroom_bytes"] - nearest.capacity_bytes
    fewest, in_nodes = found["fewest_gpus"], found["fewest_in_whole_nodes"]
    if choices["needs_no_remedy"]:
        remedy = ""
    elif fewest is None:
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
    if remedy and job.cluster.gpus <= job.gpu.gpus_per_node and not job.recipe.lora_rank:
        remedy += ". To fine-tune it here, try lora_rank with the transformers framework"
    return InfeasibleError(
        f"{job.model.name} does not fit on {job.cluster}: the nearest layout ({nearest.layout}) needs "
        f"{format_bytes(nearest.peak_bytes)} a GPU, {format_bytes(overshoot)} too much{'; ' * bool(remedy)}{remedy}",
        nearest=nearest,
        overshoot_bytes=overshoot,
        fewest_gpus=fewest,
    )
